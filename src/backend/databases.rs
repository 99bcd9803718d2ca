//! The connection to each database, and how a command that tgstate starts reaches it too.
//!
//! A password goes to the server that it was given for, and to no other.

use std::path::PathBuf;
use std::sync::Arc;

use crate::config::Config;
use crate::env::{self, Secret};
use crate::error::{Result, error};
use crate::model::{Address, Row, ServerId};
use crate::pg::{ConnInfo, Login, SHARED_LOGIN, Server};
use crate::stack::Target;
use crate::threads::Memo;
use crate::vault::{Vault, credentials};

const CONN_STR: &str = "PG_CONN_STR";

pub type Variables = Vec<(&'static str, Secret)>;

pub struct Databases {
    root: PathBuf,
    config: Arc<Config>,
    vault: Arc<Vault>,
    /// By connection string. The shared one has none.
    servers: Memo<Option<String>, Result<Arc<Server>>>,
}

impl Databases {
    pub fn new(root: PathBuf, config: Arc<Config>, vault: Arc<Vault>) -> Self {
        Self {
            root,
            config,
            vault,
            servers: Memo::default(),
        }
    }

    pub fn server(&self, id: &ServerId) -> Result<Arc<Server>> {
        self.connect(id, None)
    }

    /// The server of one of a state's rows, which may be one that its HCL no longer names.
    pub fn of_row(&self, row: &Row, target: &Target) -> Result<Arc<Server>> {
        let own = target.address.as_row();
        self.connect(&row.server, own.and_then(|own| own.server.conn_str()))
    }

    fn connect(&self, id: &ServerId, other_conn_str: Option<&str>) -> Result<Arc<Server>> {
        let ServerId::Own { recorded, conn_str } = id else {
            return self.servers.get(None, || self.shared());
        };
        let key = id.conn_str().map_or(recorded.to_url(), String::from);
        self.servers.get(Some(key), || {
            let info = match conn_str {
                Some(text) => {
                    let mut info = ConnInfo::parse(text.expose())?;
                    if self.takes_shared_login(id) && env::var(SHARED_LOGIN).is_some() {
                        info.set_default("user", env::var("PGUSER").unwrap_or_default());
                        info.password = env::var("PGPASSWORD").map(Secret::new);
                    }
                    info.with_environment()?
                }
                None => self.with_known_login(recorded, other_conn_str)?,
            };
            Server::new(info, None).map(Arc::new)
        })
    }

    /// Whether a connection string of its own is for the shared connection's server and user, and has no password. One
    /// that the HCL derives from `PG_CONN_STR` is, once the password is taken out of that.
    pub fn takes_shared_login(&self, id: &ServerId) -> bool {
        let own = id.conn_str().and_then(|text| ConnInfo::parse(text).ok());
        let (Some(own), Ok(Some(shared))) = (own, self.shared_settings()) else {
            return false;
        };
        let is_same_user = own
            .get("user")
            .is_none_or(|user| Some(user) == env::var("PGUSER"));
        own.password.is_none() && own.same_server(&shared) && is_same_user
    }

    /// A recorded server has no password. It borrows that of a connection string for the same user on the same server.
    fn with_known_login(&self, recorded: &ConnInfo, other: Option<&str>) -> Result<ConnInfo> {
        let conn_strs = other.into_iter().chain(env::var(CONN_STR));
        let is_same = |info: &ConnInfo| {
            info.same_server(recorded) && info.get("user") == recorded.get("user")
        };
        let known = conn_strs.flat_map(ConnInfo::parse).find(is_same);
        if let (Some(mut info), Some(database)) = (known, recorded.get("dbname")) {
            info.set("dbname", database);
            return info.with_environment();
        }
        let mut info = recorded.clone().with_environment()?;
        // Where the shared connection has no password of its own, `PGPASSWORD` is that one's.
        if let Ok(Some(shared)) = self.shared_settings()
            && shared.password.is_none()
            && !shared.with_environment()?.same_server(recorded)
        {
            info.password = None;
        }
        Ok(info)
    }

    fn shared(&self) -> Result<Arc<Server>> {
        let variables = ["PGHOST", "PGPORT", "PGDATABASE"].map(env::var);
        let mut info = match self.shared_settings()? {
            Some(info) => info,
            None if variables.iter().any(Option::is_some) => ConnInfo::default(),
            None => {
                let hint = "set PG_CONN_STR, or `postgres.url` and `postgres.vault_credentials` in .tgstate.yaml";
                return Err(error!("no PostgreSQL connection is set").hint(hint));
            }
        };
        self.act_as_owner(&mut info);
        let login = self.login();
        if let (Some(_), Some(user), Some(password)) = (
            env::var(SHARED_LOGIN),
            env::var("PGUSER"),
            env::var("PGPASSWORD"),
        ) {
            if login.is_some() {
                credentials::assume(&self.vault, user, Secret::new(password));
            } else {
                info.set_default("user", user);
                info.password.get_or_insert(Secret::new(password));
            }
        }
        Server::new(info.with_environment()?, login).map(Arc::new)
    }

    fn act_as_owner(&self, info: &mut ConnInfo) {
        if let Some(owner) = &self.config.postgres.owner {
            info.set_default("role", owner);
        }
    }

    /// The user's `PG_CONN_STR`. One that tgstate has exported only repeats the settings.
    fn given(&self) -> Option<&'static str> {
        let text = env::var(CONN_STR)?;
        let Ok(Some(mut configured)) = self.configured() else {
            return Some(text);
        };
        self.act_as_owner(&mut configured);
        (configured.to_url() != text).then_some(text)
    }

    fn shared_settings(&self) -> Result<Option<ConnInfo>> {
        match self.given() {
            Some(text) => ConnInfo::parse(text).map(Some),
            None => self.configured(),
        }
    }

    /// `postgres.url`, spelled out so that no variable can send it elsewhere or weaken it.
    fn configured(&self) -> Result<Option<ConnInfo>> {
        let Some(url) = &self.config.postgres.url else {
            return Ok(None);
        };
        let mut info = ConnInfo::parse(url).map_err(|error| error.within("postgres.url"))?;
        if info.password.is_some() || info.get("host").is_none() {
            let hint = "take the password from `postgres.vault_credentials` or PGPASSWORD";
            return Err(error!("postgres.url must name a host, and hold no password").hint(hint));
        }
        info.set_default("port", "5432");
        if info.is_socket() {
            info.set_default("sslmode", "disable");
        }
        info.set_default("sslmode", "verify-full");
        if self.config.postgres.vault_credentials.is_some() {
            info.remove("user");
        }
        for key in ["sslrootcert", "sslcert", "sslkey"] {
            if let Some(file) = info.get(key).map(|file| self.root.join(file))
                && file.exists()
            {
                info.set(key, &file.to_string_lossy());
            }
        }
        Ok(Some(info))
    }

    fn login(&self) -> Option<Login> {
        if self.given().is_some() || self.config.postgres.url.is_none() {
            return None;
        }
        let path = self.config.postgres.vault_credentials.clone()?;
        let vault = self.vault.clone();
        Some(Box::new(move |rejected| {
            let login = credentials::get(&vault, &path, rejected)?;
            Ok((login.username, login.password))
        }))
    }

    /// `HOST:PORT/DATABASE`, which takes no connection.
    pub fn label(&self, id: &ServerId) -> String {
        if !id.is_shared() {
            return id.label();
        }
        let label = self.server(id).map(|server| server.info.label());
        label.unwrap_or_default()
    }

    /// Whether two addresses are one row, whatever names their servers go by.
    pub fn same_row(&self, a: &Address, b: &Address, target: &Target) -> Result<bool> {
        let (Some(a), Some(b)) = (a.as_row(), b.as_row()) else {
            return Ok(false);
        };
        if a.table != b.table || a.workspace != b.workspace {
            return Ok(false);
        }
        let identity = |row| self.of_row(row, target)?.identity();
        Ok(self.label(&a.server) == self.label(&b.server) || identity(a)? == identity(b)?)
    }

    /// Closes every session. An idle one would outlive a rotated password, and count against the role's limit.
    pub fn disconnect(&self) {
        for server in self.servers.values().iter().flatten() {
            server.disconnect();
        }
    }

    /// The shared connection as `PG_CONN_STR`, with no password, since the engines copy it into files.
    fn conn_str(&self) -> Result<Option<(&'static str, Secret)>> {
        let Some(mut info) = self.shared_settings()? else {
            return Ok(None);
        };
        let as_given = info.to_url();
        self.act_as_owner(&mut info);
        let text = match self.given() {
            Some(text) if info.password.is_none() && info.to_url() == as_given => text.into(),
            _ => info.to_url(),
        };
        Ok(Some((CONN_STR, Secret::new(text))))
    }

    /// The same with the password that the user's own string had, which takes no server.
    pub fn variables_at_hand(&self) -> Result<Variables> {
        match self.shared_settings()? {
            Some(info) if info.password.is_none() => Ok(Vec::from_iter(self.conn_str()?)),
            // The variable may be for a stack's own server.
            Some(_) if env::var("PGPASSWORD").is_none() => self.shared_variables(&[]),
            _ => Ok(Vec::new()),
        }
    }

    /// The variables that let an engine use these servers.
    pub fn variables(&self, servers: &[&ServerId]) -> Result<Variables> {
        if !servers.iter().any(|server| server.is_shared()) {
            return Ok(Vec::new());
        }
        self.shared_variables(servers)
    }

    fn shared_variables(&self, servers: &[&ServerId]) -> Result<Variables> {
        let server = self.server(&ServerId::Shared)?;
        let Some(conn_str) = self.conn_str()? else {
            return Ok(Vec::new());
        };
        let (user, password) = server.credentials(None)?;
        let mut variables = vec![conn_str, ("PGUSER", Secret::new(user))];
        if let Some(password) = password {
            if env::var(SHARED_LOGIN).is_some() || Some(password.expose()) != env::var("PGPASSWORD")
            {
                for other in servers {
                    check_password_stays(other, &server.info)?;
                }
                variables.push((SHARED_LOGIN, Secret::new("1")));
            }
            variables.push(("PGPASSWORD", password));
        }
        Ok(variables)
    }
}

/// Fails if an engine would send `PGPASSWORD` to another server than the shared one.
fn check_password_stays(other: &ServerId, shared: &ConnInfo) -> Result<()> {
    let Some(text) = other.conn_str() else {
        return Ok(());
    };
    let own = ConnInfo::parse(text)?;
    if own.password.is_some() || own.with_environment()?.same_server(shared) {
        return Ok(());
    }
    let (other, shared) = (other.label(), shared.label());
    let error = error!(
        "the HCL names its own server {other}, which would be sent the password of {shared}"
    );
    Err(error.hint("give that `conn_str` a password, or run its stack on its own"))
}
