//! Which database a stack uses, and how a command that tgstate starts reaches it too.
//!
//! Vault's password goes to the server of `postgres.url` and to no other.

use std::sync::Arc;

use super::Repo;
use crate::env::{self, Secret};
use crate::error::{Result, error};
use crate::pg::{ConnInfo, Login, Server};
use crate::stack::{Backend, Stack};

const CONN_STR: &str = "PG_CONN_STR";

/// A stack's own connection string. One that it took from `PG_CONN_STR` is not its own.
pub fn own(stack: &Stack) -> Option<&str> {
    let Backend::Pg(pg) = &stack.backend else {
        return None;
    };
    pg.conn_str
        .as_ref()
        .map(Secret::expose)
        .filter(|text| Some(*text) != env::var(CONN_STR))
}

impl Repo {
    pub fn server(&self, stack: &Stack) -> Result<Arc<Server>> {
        self.server_of(own(stack))
    }

    pub fn default_server(&self) -> Result<Arc<Server>> {
        self.server_of(None)
    }

    fn server_of(&self, own: Option<&str>) -> Result<Arc<Server>> {
        self.servers.get(own.map(String::from), || {
            let settings = &self.config.postgres;
            let (mut info, login) = match (own.or(env::var(CONN_STR)), &settings.url) {
                (Some(text), _) => (ConnInfo::parse(text)?, None),
                (None, Some(url)) => {
                    (self.configured(url)?, settings.vault_credentials.clone().map(|path| self.login(path)))
                }
                _ if ["PGHOST", "PGPORT", "PGDATABASE"].into_iter().any(|name| env::var(name).is_some()) => {
                    Default::default()
                }
                _ => {
                    return Err(error!("no PostgreSQL connection is set")
                        .hint("set PG_CONN_STR, or `postgres.url` and `postgres.vault_credentials` in .tgstate.yaml"));
                }
            };
            if let Some(owner) = settings.owner.as_ref().filter(|_| own.is_none()) {
                info.set_default("role", owner);
            }
            Server::new(info.with_environment()?, login).map(Arc::new)
        })
    }

    /// `postgres.url`, spelled out so that no variable can send it elsewhere or weaken it.
    fn configured(&self, url: &str) -> Result<ConnInfo> {
        let mut info = ConnInfo::parse(url).map_err(|error| error.within("postgres.url"))?;
        if info.password.is_some() || info.get("host").is_none() {
            return Err(
                error!("postgres.url must name a host, and hold no password")
                    .hint("take the password from `postgres.vault_credentials` or PGPASSWORD"),
            );
        }
        info.set_default("port", "5432");
        info.set_default(
            "sslmode",
            if info.is_socket() {
                "disable"
            } else {
                "verify-full"
            },
        );
        if self.config.postgres.vault_credentials.is_some() {
            info.remove("user");
        }
        for key in ["sslrootcert", "sslcert", "sslkey"] {
            if let Some(file) = info
                .get(key)
                .map(|file| self.root.join(file))
                .filter(|file| file.exists())
            {
                info.remove(key);
                info.set_default(key, &file.to_string_lossy());
            }
        }
        self.config
            .postgres
            .owner
            .iter()
            .for_each(|owner| info.set_default("role", owner));
        Ok(info)
    }

    fn login(&self, path: String) -> Login {
        let vault = self.vault.clone();
        Box::new(move |rejected| {
            vault
                .credentials(&path, rejected)
                .map(|login| (login.username, login.password))
        })
    }

    /// The variables that let an engine use these stacks. The password is kept out of `PG_CONN_STR`, which the engines
    /// copy into files.
    pub fn database_variables(&self, stacks: &[&Stack]) -> Result<Vec<(&'static str, Secret)>> {
        if !stacks
            .iter()
            .any(|stack| stack.tier() == Some(1) && own(stack).is_none())
        {
            return Ok(Vec::new());
        }
        let server = self.default_server()?;
        let conn_str = match (env::var(CONN_STR), &self.config.postgres.url) {
            (Some(text), _) => {
                let mut info = ConnInfo::parse(text)?;
                let owner = self
                    .config
                    .postgres
                    .owner
                    .as_ref()
                    .filter(|_| info.get("role").is_none());
                owner
                    .iter()
                    .for_each(|owner| info.set_default("role", owner));
                if info.password.is_some() || owner.is_some() {
                    info.to_url()
                } else {
                    text.into()
                }
            }
            (None, Some(url)) => self.configured(url)?.to_url(),
            (None, None) => return Ok(Vec::new()),
        };
        let (user, password) = server.credentials(None)?;
        let is_new = password
            .as_ref()
            .is_some_and(|password| Some(password.expose()) != env::var("PGPASSWORD"));
        for (stack, text) in stacks
            .iter()
            .filter_map(|stack| Some((stack, own(stack)?)))
            .filter(|_| is_new)
        {
            let (other, ours) = (&self.server(stack)?.info, &server.info);
            if ConnInfo::parse(text)?.password.is_none()
                && (other.host(), other.port()?) != (ours.host(), ours.port()?)
            {
                return Err(error!(
                    "{} has its own server, which would be sent the password of {}",
                    stack.path,
                    ours.label()
                )
                .hint("run that stack on its own"));
            }
        }
        let variables = [
            (CONN_STR, Some(Secret::new(conn_str))),
            ("PGUSER", Some(Secret::new(user))),
            ("PGPASSWORD", password),
        ];
        Ok(variables
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect())
    }

    /// The variables that let another program use the Vault session of this one.
    pub fn vault_variables(&self) -> Vec<(&'static str, Secret)> {
        let address = env::var("VAULT_ADDR")
            .or(self.config.vault.address.as_deref())
            .map(Secret::new);
        let variables = [
            ("VAULT_ADDR", address),
            ("VAULT_TOKEN", self.vault.login_token()),
        ];
        variables
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect()
    }
}
