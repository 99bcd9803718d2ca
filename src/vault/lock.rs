//! The Tier 0 lock between machines: a KV version 2 secret, changed only by check-and-set.
//!
//! Its fields `locked`, `holder` and `acquired` are those of the `tg` script, which can share the lock. A free lock
//! keeps the lineage and serial that its last holder left, so that a clone which has not pulled can tell.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Failure, Vault};
use crate::env;
use crate::error::{Error, Result, error};
use crate::notice::warning;
use crate::state::LineageSerial;

/// A lock that has not been renewed for this long is free.
const STALE_SECONDS: i64 = 30 * 60;

/// What the last holder left in a workspace.
#[derive(Clone)]
pub enum Latest {
    State(LineageSerial),
    /// It has left Tier 0, at this serial.
    Moved(u64),
}

impl Latest {
    pub fn serial(&self) -> u64 {
        match self {
            Self::State(state) => state.serial,
            Self::Moved(serial) => *serial,
        }
    }
}

/// Stored in the place of a lineage for [`Latest::Moved`].
const MOVED: &str = "moved to PostgreSQL";

#[derive(Clone, PartialEq)]
pub struct Holder {
    name: String,
    acquired: i64,
    /// Tells containers with one host name apart.
    namespace: Option<String>,
}

/// The secret as last seen.
#[derive(Clone)]
pub struct Lock {
    vault: Arc<Vault>,
    pub path: String,
    version: u64,
    pub holder: Option<Holder>,
    /// By workspace.
    pub latest: BTreeMap<String, Latest>,
    /// The process that wrote this version.
    writer: Option<String>,
}

impl Holder {
    fn this_process() -> Self {
        let namespace = std::fs::read_link("/proc/self/ns/pid")
            .ok()
            .map(|link| link.display().to_string());
        Self {
            name: format!("{}-{}", env::hostname(), std::process::id()),
            acquired: Timestamp::now().as_second(),
            namespace,
        }
    }

    fn is_gone(&self) -> bool {
        let here = Self::this_process();
        let rest = self.name.strip_prefix(&env::hostname());
        let pid = rest.and_then(|rest| rest.strip_prefix(['-', ':'])?.parse().ok());
        let dead = |pid| {
            nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None)
                == Err(nix::errno::Errno::ESRCH)
        };
        here.acquired.saturating_sub(self.acquired) > STALE_SECONDS
            || (self.namespace.is_none() || self.namespace == here.namespace)
                && pid.is_some_and(|pid| pid > 0 && dead(pid))
    }
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let since = Timestamp::from_second(self.acquired).unwrap_or_default();
        write!(f, "{} since {since}", self.name)
    }
}

impl Lock {
    pub const RENEW_EVERY: Duration = Duration::from_mins(5);

    pub fn read(vault: &Arc<Vault>, path: &str) -> Result<Self> {
        let (path, versioned) = vault.secret_path(path.trim_matches('/'))?;
        if !versioned {
            return Err(error!("{path} is not in a KV version 2 engine")
                .hint("`vault.lock` needs check-and-set"));
        }
        let mut lock = Self {
            vault: vault.clone(),
            path,
            version: 0,
            holder: None,
            latest: BTreeMap::new(),
            writer: None,
        };
        lock.refresh()?;
        Ok(lock)
    }

    pub fn check_capabilities(&self) -> Result<()> {
        self.vault
            .require(&self.path, &["create", "read", "update"])
    }

    fn refresh(&mut self) -> Result<()> {
        // A soft-deleted secret, which is how the script releases, is a 404 whose body has the version to name next.
        let read = self.vault.call(&self.path, async |client| {
            match super::raw_with_status(client, &self.path).await? {
                (200 | 404, answer) => Ok(answer),
                (code, answer) => Err(vaultrs::error::ClientError::APIError {
                    code,
                    errors: vec![answer["errors"].to_string()],
                }),
            }
        });
        let answer = read.map_err(|failure| failure.explain("read", &self.path))?;
        let text = |key: &str| match &answer["data"]["data"][key] {
            Value::Null => None,
            value => Some(crate::json::text_of(value)),
        };
        self.version = answer["data"]["metadata"]["version"]
            .as_u64()
            .unwrap_or_default();
        self.writer = text("written_by");
        let seconds = text("acquired").and_then(|seconds| seconds.parse().ok());
        self.holder = (text("locked").as_deref() == Some("true")).then(|| Holder {
            name: text("holder").unwrap_or_else(|| "an unknown holder".into()),
            acquired: seconds.unwrap_or_default(),
            namespace: text("pid_namespace"),
        });
        let latest = |key: &String| {
            let (suffix, lineage) = (key.strip_prefix("lineage")?, text(key)?);
            let serial = text(&format!("serial{suffix}"))?.parse().ok()?;
            let latest = match lineage.as_str() {
                MOVED => Latest::Moved(serial),
                _ => Latest::State(LineageSerial { lineage, serial }),
            };
            Some((suffix.strip_prefix(':').unwrap_or("default").into(), latest))
        };
        let fields = answer["data"]["data"].as_object().into_iter().flatten();
        self.latest = fields.filter_map(|(key, _)| latest(key)).collect();
        Ok(())
    }

    /// Writes the lock, unless it has changed since it was read. Then it is read again.
    fn write(&mut self, holder: Option<Holder>) -> Result<bool> {
        let writer = Holder::this_process().name;
        let mut data = json!({ "locked": holder.is_some().to_string(), "written_by": writer });
        if let Some(holder) = &holder {
            (data["holder"], data["acquired"]) =
                (json!(holder.name), json!(holder.acquired.to_string()));
            (data["user"], data["pid_namespace"]) =
                (json!(env::username()), json!(holder.namespace));
        }
        for (workspace, latest) in &self.latest {
            let (lineage, serial) = match latest {
                Latest::State(state) => (state.lineage.as_str(), state.serial),
                Latest::Moved(serial) => (MOVED, *serial),
            };
            let suffix = match workspace.as_str() {
                "default" => String::new(),
                name => format!(":{name}"),
            };
            data[format!("lineage{suffix}")] = json!(lineage);
            data[format!("serial{suffix}")] = json!(serial.to_string());
        }
        let body = json!({ "options": { "cas": self.version }, "data": data });
        match self.vault.request(&self.path, Some(body)) {
            Ok(answer) => {
                self.version = answer["data"]["version"].as_u64().unwrap_or_default();
                self.holder = holder;
                Ok(true)
            }
            // If a retry met its own first attempt, the lock is as it was meant to be.
            Err(Failure::Status(400, reason)) if reason.contains("check-and-set") => self
                .refresh()
                .map(|()| self.holder == holder && self.writer == Some(writer)),
            Err(failure) => Err(failure.explain("update", &self.path)),
        }
    }

    /// Whether nobody has ever taken this lock.
    pub fn is_unused(&self) -> bool {
        self.version == 0
    }

    /// Fails if a run that may still be alive holds the lock.
    pub fn check_free(&self) -> Result<()> {
        match &self.holder {
            Some(holder) if !holder.is_gone() => {
                Err(Error::locked(format!("{} in Vault", self.path), holder))
            }
            _ => Ok(()),
        }
    }

    pub fn acquire(&mut self) -> Result<()> {
        loop {
            self.check_free()?;
            if let Some(holder) = &self.holder {
                warning!("taking over {}, abandoned by {holder}", self.path);
            }
            if self.write(Some(Holder::this_process()))? {
                return Ok(());
            }
        }
    }

    pub fn renew(&mut self) -> Result<()> {
        self.hand_to(Some(Holder::this_process()))
    }

    pub fn release(&mut self) -> Result<()> {
        self.hand_to(None)
    }

    /// Writes a lock that this process holds.
    fn hand_to(&mut self, holder: Option<Holder>) -> Result<()> {
        let name = self.holder.as_ref().map(|holder| &holder.name);
        let ours = name == Some(&Holder::this_process().name);
        if ours && self.write(holder)? {
            return Ok(());
        }
        Err(error!(
            "the lock {} was taken from this run, so another may have changed the state meanwhile",
            self.path
        ))
    }

    /// Frees the lock, whoever holds it.
    pub fn force_release(&mut self) -> Result<()> {
        if !self.write(None)? {
            return Err(error!("{} changed meanwhile", self.path).hint("run the command again"));
        }
        Ok(())
    }
}
