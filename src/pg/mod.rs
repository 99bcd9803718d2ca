//! The engines' pg backend, spoken to directly: its tables, its locks, and the history table that tgstate adds.
//!
//! Names are quoted and values are parameters. A server that cannot be reached is tried once, for all stacks.

mod connection;
mod conninfo;
pub mod history;
pub mod locks;
pub mod rows;
pub mod schema;
mod snapshot;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use connection::{Connection, Fault, Step};
pub use conninfo::{ConnInfo, SHARED_LOGIN};
pub use rows::{Keep, Swap};
pub use schema::{Catalog, Creation, Table};
pub use snapshot::Snapshot;
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;

use crate::env::{self, Secret};
use crate::error::{Error, Kind, Result, error};
use crate::notice::debug;
use crate::threads::lock;

/// Gives a user and password. It is passed the password that the server has just rejected, if any.
pub type Login = Box<dyn Fn(Option<&Secret>) -> Result<(String, Secret)> + Send + Sync>;

pub struct Server {
    pub info: ConnInfo,
    login: Option<Login>,
    /// Opens a transaction, under the owner's role if there is one.
    begin: String,
    tls: Option<Arc<rustls::ClientConfig>>,
    idle: Mutex<Vec<Connection>>,
    open: AtomicUsize,
    unreachable: Mutex<Option<Error>>,
    has_lz4: OnceLock<bool>,
}

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A string constant, for the few statements that take no parameters.
fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

impl Server {
    pub fn new(info: ConnInfo, login: Option<Login>) -> Result<Self> {
        let set_role = |role| format!("; SET LOCAL ROLE {}", quote(role));
        let role = info.get("role").map(set_role).unwrap_or_default();
        let begin =
            format!("BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '2s'{role}");
        let tls = info.tls()?.map(|tls| tls.config()).transpose()?;
        let tls = tls.map(Arc::new);
        let (idle, open, unreachable, has_lz4) = Default::default();
        Ok(Self {
            info,
            login,
            begin,
            tls,
            idle,
            open,
            unreachable,
            has_lz4,
        })
    }

    /// The user and password that connections use.
    pub fn credentials(&self, rejected: Option<&Secret>) -> Result<(String, Option<Secret>)> {
        if let Some(login) = &self.login {
            return login(rejected).map(|(user, password)| (user, Some(password)));
        }
        let named = self.info.get("user");
        let user = named.map_or_else(env::username, String::from);
        let password = match self.info.password.clone() {
            None => self.info.filed_password(&user)?,
            known => known,
        };
        Ok((user, password))
    }

    pub fn uses_login(&self) -> bool {
        self.login.is_some()
    }

    /// Closes the connections and forgets any failure, ahead of a long pause.
    pub fn disconnect(&self) {
        let idle = std::mem::take(&mut *lock(&self.idle));
        idle.into_iter()
            .for_each(|connection| self.discard(connection));
        *lock(&self.unreachable) = None;
    }

    fn discard(&self, connection: Connection) {
        connection.close();
        self.open.fetch_sub(1, Ordering::Relaxed);
    }

    fn connection(&self) -> Result<Connection> {
        let mut full = false;
        loop {
            if let Some(connection) = lock(&self.idle).pop() {
                return Ok(connection);
            }
            lock(&self.unreachable).clone().map_or(Ok(()), Err)?;
            if full && self.open.load(Ordering::Relaxed) > 0 {
                std::thread::sleep(Duration::from_millis(2));
                continue;
            }
            let others = self.open.fetch_add(1, Ordering::Relaxed);
            let connected = self.connect();
            if !matches!(connected, Ok(Ok(_))) {
                self.open.fetch_sub(1, Ordering::Relaxed);
            }
            let error = match connected {
                Ok(Ok(connection)) => return Ok(connection),
                // Where the role may have few connections, ours are shared.
                Ok(Err(fault))
                    if fault.is(&[SqlState::TOO_MANY_CONNECTIONS]) && (others > 0 || !full) =>
                {
                    full = true;
                    continue;
                }
                Ok(Err(fault)) => self.explain(fault),
                Err(error) => error,
            };
            return Err(lock(&self.unreachable).insert(error).clone());
        }
    }

    fn connect(&self) -> Result<Result<Connection, Fault>> {
        debug!("postgres: connecting to {}", self.info.label());
        let open = |(user, password): &(String, Option<Secret>)| {
            Connection::open(&self.info, self.tls.as_ref(), user, password.as_ref())
        };
        let credentials = self.credentials(None)?;
        let mut opened = open(&credentials);
        if opened.as_ref().is_err_and(|fault| {
            fault.is(&[SqlState::INVALID_PASSWORD, SqlState::PROTOCOL_VIOLATION])
        }) && let fresh = self.credentials(credentials.1.as_ref())?
            && fresh != credentials
        {
            opened = open(&fresh);
        }
        let facts = "SELECT pg_is_in_recovery(), current_setting('server_encoding'), \
            current_setting('default_toast_compression', true) IS NOT NULL";
        let ask = |new: Connection| Ok((new.batch([Step::Query(facts, &[])])?, new));
        let (connection, row) = match opened.and_then(ask) {
            Ok(([mut rows], connection)) if !rows.is_empty() => (connection, rows.remove(0)),
            Ok(_) => return Ok(Err(Fault::Silent)),
            Err(fault) => return Ok(Err(fault)),
        };
        let label = self.info.label();
        if row.get(0) {
            let error = error!("PostgreSQL at {label} is a replica, whose locks exclude nobody");
            return Err(error.hint("connect to the primary"));
        }
        if let encoding = row.get::<_, &str>(1)
            && encoding != "UTF8"
        {
            return Err(error!(
                "the database {label} has the encoding {encoding}, and state needs UTF8"
            )
            .hint("create it with `CREATE DATABASE ... ENCODING 'UTF8' TEMPLATE template0`"));
        }
        if !row.get::<_, bool>(2) {
            self.has_lz4.get_or_init(|| false);
        }
        Ok(Ok(connection))
    }

    /// Runs `work`, which is safe to repeat, on a connection. If that is lost it runs once more on a new one.
    fn session<T>(
        &self,
        work: impl Fn(&Connection) -> Result<T, Fault>,
    ) -> Result<Result<T, Fault>> {
        let mut retried = false;
        loop {
            let connection = self.connection()?;
            let result = work(&connection);
            let usable = match &result {
                Ok(_) => true,
                Err(Fault::Sql(..)) => connection.batch([Step::Run("ROLLBACK")]).is_ok(),
                Err(_) => false,
            };
            if usable {
                lock(&self.idle).push(connection);
                return Ok(result);
            }
            self.discard(connection);
            // The others were opened to the same server, and have likely shared its fate.
            self.disconnect();
            match result {
                Err(Fault::Silent) => {
                    let error = self.explain(Fault::Silent);
                    return Err(lock(&self.unreachable).insert(error).clone());
                }
                result if retried => return Ok(result),
                _ => retried = true,
            }
        }
    }

    /// A transaction of one step.
    fn alone<'a>(&'a self, step: Step<'a>) -> [Step<'a>; 3] {
        [Step::Run(&self.begin), step, Step::Run("COMMIT")]
    }

    fn try_query(&self, sql: &str, params: &[&str]) -> Result<Result<Vec<Row>, Fault>> {
        self.session(|connection| {
            let [_, rows, _] = connection.batch(self.alone(Step::Query(sql, params)))?;
            Ok(rows)
        })
    }

    fn query(&self, sql: &str, params: &[&str]) -> Result<Vec<Row>> {
        self.try_query(sql, params)?
            .map_err(|fault| self.explain(fault))
    }

    /// Runs statements in one transaction.
    fn try_run(&self, sql: &str) -> Result<Result<(), Fault>> {
        self.session(|connection| {
            let sql = format!("{}; {sql}; COMMIT", self.begin);
            connection.batch([Step::Run(&sql)]).map(drop)
        })
    }

    fn explain(&self, fault: Fault) -> Error {
        let label = self.info.label();
        let unavailable = |why: &str| {
            let error = error!("cannot reach PostgreSQL at {label}: {why}").kind(Kind::Unavailable);
            error.hint("check the connection settings, and that the server is up")
        };
        match fault {
            Fault::Silent => unavailable("it did not answer in time"),
            Fault::Lost(why) if why.contains("password missing") => {
                error!("PostgreSQL at {label} wants a password")
                    .hint("set PGPASSWORD, or use a ~/.pgpass of mode 0600")
            }
            Fault::Lost(why) | Fault::Sql(SqlState::CANNOT_CONNECT_NOW, why) => unavailable(&why),
            Fault::Tls(why) => error!("TLS to PostgreSQL at {label} failed: {why}")
                .hint("check sslmode and sslrootcert; only sslmode=disable connects without TLS"),
            Fault::Sql(SqlState::INSUFFICIENT_PRIVILEGE, why) => {
                error!("PostgreSQL at {label}: {why}")
                    .hint("`tgstate doctor` prints the grants that are missing")
            }
            Fault::Sql(_, why) => error!("PostgreSQL at {label}: {why}"),
        }
    }

    /// What tells this database from any other, under whatever name it is reached.
    pub fn identity(&self) -> Result<Option<String>> {
        let sql =
            "SELECT extract(epoch FROM pg_postmaster_start_time()) || ' ' || current_database()";
        Ok(self.query(sql, &[])?.first().map(|row| row.get(0)))
    }

    /// Connects, and tells whether a pooler stands before the server.
    pub fn is_pooled(&self) -> Result<bool> {
        let pooled = self.session(|connection| {
            let query = Step::Query("SELECT pg_backend_pid()", &[]);
            let [_, rows, _] = connection.batch(self.alone(query))?;
            Ok(rows.first().map(|row| row.get(0)) != connection.announced_pid())
        });
        pooled?.map_err(|fault| self.explain(fault))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.disconnect();
    }
}
