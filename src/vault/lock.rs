//! The Tier 0 lock between machines: a KV version 2 secret, changed only by check-and-set.
//!
//! Its fields `locked`, `holder` and `acquired` are those of the `tg` script, which can share the lock. A free lock
//! keeps the lineage and serial that its last holder left, so that a clone which has not pulled can tell.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Failure, Vault};
use crate::env;
use crate::error::{Error, Result, error};
use crate::fs::InheritedLocks;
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
    /// The holder's [`InheritedLocks`], which tell whether its command outlives it.
    in_use: Option<PathBuf>,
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
            in_use: None,
        }
    }

    /// Its process, if that ran where this one does.
    fn pid(&self) -> Option<i32> {
        if self.namespace.is_some() && self.namespace != Self::this_process().namespace {
            return None;
        }
        let rest = self.name.strip_prefix(&env::hostname())?;
        rest.strip_prefix(['-', ':'])?
            .parse()
            .ok()
            .filter(|pid| *pid > 0)
    }

    fn is_dead(&self) -> bool {
        let probe = |pid| nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None);
        self.pid().map(probe) == Some(Err(nix::errno::Errno::ESRCH))
    }

    /// Whether this process is one of those that its command has started.
    fn is_above(&self) -> bool {
        self.pid()
            .is_some_and(|pid| env::parents().any(|parent| parent == pid))
    }

    fn is_gone(&self) -> bool {
        if self.is_dead() && !self.is_above() {
            let locks = self.in_use.as_deref().and_then(InheritedLocks::of_other);
            return !locks.is_some_and(|locks| locks.is_held_by_others(&self.name));
        }
        self.is_dead() || Timestamp::now().as_second().saturating_sub(self.acquired) > STALE_SECONDS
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
            in_use: text("in_use").map(PathBuf::from),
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
            data["in_use"] = json!(holder.in_use.as_ref().map(|path| path.to_string_lossy()));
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

    /// Whether a process above this one has it, and will publish what this one writes.
    pub fn is_held_above(&self) -> bool {
        self.holder
            .as_ref()
            .is_some_and(|holder| holder.is_above() && !holder.is_gone())
    }

    /// Fails if a run that may still be alive holds the lock.
    pub fn check_free(&self) -> Result<()> {
        match &self.holder {
            Some(holder) if !holder.is_gone() && !holder.is_above() => {
                Err(Error::locked(format!("{} in Vault", self.path), holder))
            }
            _ => Ok(()),
        }
    }

    pub fn acquire(&mut self, in_use: &InheritedLocks) -> Result<()> {
        let mut own = Holder::this_process();
        in_use.hold(&own.name)?;
        own.in_use = Some(in_use.path.clone());
        loop {
            self.check_free()?;
            if let Some(holder) = self.holder.as_ref().filter(|holder| !holder.is_above()) {
                warning!("taking over {}, abandoned by {holder}", self.path);
            }
            if self.write(Some(own.clone()))? {
                return Ok(());
            }
        }
    }

    pub fn renew(&mut self) -> Result<()> {
        let acquired = Timestamp::now().as_second();
        self.hand_to(
            self.holder
                .clone()
                .map(|holder| Holder { acquired, ..holder }),
        )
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
