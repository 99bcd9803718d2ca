//! The connection to each database, and how a command that tgstate starts reaches it too.
//!
//! A password goes to the server that it was given for, and to no other.

use std::path::PathBuf;
use std::sync::Arc;

use crate::config::Config;
use crate::env::{self, Secret};
use crate::error::{Result, error};
use crate::model::{Address, Row, ServerId};
use crate::pg::{ConnInfo, Login, Server};
use crate::stack::{Stack, Target};
use crate::threads::Memo;
use crate::vault::{Vault, credentials};

const CONN_STR: &str = "PG_CONN_STR";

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
                Some(text) => ConnInfo::parse(text.expose())?.with_environment()?,
                None => self.with_known_login(recorded, other_conn_str)?,
            };
            Server::new(info, None).map(Arc::new)
        })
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
        Server::new(info.with_environment()?, self.login()).map(Arc::new)
    }

    fn act_as_owner(&self, info: &mut ConnInfo) {
        if let Some(owner) = &self.config.postgres.owner {
            info.set_default("role", owner);
        }
    }

    /// `PG_CONN_STR`, else `postgres.url` spelled out so that no variable can send it elsewhere or weaken it.
    fn shared_settings(&self) -> Result<Option<ConnInfo>> {
        if let Some(text) = env::var(CONN_STR) {
            return ConnInfo::parse(text).map(Some);
        }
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
        if env::var(CONN_STR).is_some() || self.config.postgres.url.is_none() {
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

    /// The variables that let an engine use these stacks. The password is kept out of `PG_CONN_STR`, which the engines
    /// copy into files.
    pub fn variables(&self, stacks: &[&Stack]) -> Result<Vec<(&'static str, Secret)>> {
        let mut servers = stacks.iter().filter_map(|stack| Some(&stack.pg()?.server));
        if !servers.any(ServerId::is_shared) {
            return Ok(Vec::new());
        }
        let server = self.server(&ServerId::Shared)?;
        let Some(mut info) = self.shared_settings()? else {
            return Ok(Vec::new());
        };
        let as_given = info.to_url();
        self.act_as_owner(&mut info);
        let conn_str = match env::var(CONN_STR) {
            Some(text) if info.password.is_none() && info.to_url() == as_given => text.into(),
            _ => info.to_url(),
        };
        let (user, password) = server.credentials(None)?;
        let mut variables = vec![(CONN_STR, Secret::new(conn_str))];
        variables.push(("PGUSER", Secret::new(user)));
        if let Some(password) = password {
            if Some(password.expose()) != env::var("PGPASSWORD") {
                for stack in stacks {
                    check_password_stays(stack, &server.info)?;
                }
            }
            variables.push(("PGPASSWORD", password));
        }
        Ok(variables)
    }
}

/// Fails if a stack's engine would send `PGPASSWORD` to another server than the shared one.
fn check_password_stays(stack: &Stack, shared: &ConnInfo) -> Result<()> {
    let Some(text) = stack.pg().and_then(|pg| pg.server.conn_str()) else {
        return Ok(());
    };
    let own = ConnInfo::parse(text)?;
    if own.password.is_some() || own.with_environment()?.same_server(shared) {
        return Ok(());
    }
    let (path, shared) = (&stack.path, shared.label());
    let error = error!("{path} has its own server, which would be sent the password of {shared}");
    Err(error.hint("run that stack on its own"))
}
