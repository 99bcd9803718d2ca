//! The Tier 0 lock between machines: a KV version 2 secret, changed only by check-and-set.
//!
//! Its fields `locked`, `holder` and `acquired` are those of the `tg` script, which can share the lock. A free lock
//! keeps the version that was last written, so that a clone which has not pulled can tell.

use std::collections::BTreeMap;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::holder::Holder;
use super::{Failure, Vault};
use crate::error::{Against, Error, Problem, Result, error};
use crate::fs::InheritedLocks;
use crate::notice::warning;
use crate::state::{Id, LineageSerial, State};

/// A lock that has not been renewed for this long is abandoned.
const STALE_SECONDS: i64 = 30 * 60;

/// What the last holder left in a workspace.
#[derive(Clone)]
pub enum Latest {
    /// The first release left no id.
    State(LineageSerial, Option<Id>),
    /// It has left Tier 0, at this serial.
    Moved(u64),
}

impl Latest {
    pub fn of(state: &State) -> Self {
        Self::State(state.lineage_serial(), Some(state.id()))
    }

    pub fn serial(&self) -> u64 {
        match self {
            Self::State(state, _) => state.serial,
            Self::Moved(serial) => *serial,
        }
    }
}

/// Stored in the place of a lineage for [`Latest::Moved`].
const MOVED: &str = "moved to PostgreSQL";

/// The secret as last seen.
#[derive(Clone)]
pub struct Lock {
    vault: Arc<Vault>,
    pub path: String,
    version: u64,
    /// When that version was written, by Vault's clock.
    written: Option<Timestamp>,
    /// The work tree that this process is in.
    work_tree: String,
    pub holder: Option<Holder>,
    /// By workspace.
    pub latest: BTreeMap<String, Latest>,
    /// The process that wrote this version.
    writer: Option<String>,
}

impl Lock {
    pub const RENEW_EVERY: Duration = Duration::from_mins(5);

    pub fn read(vault: &Arc<Vault>, path: &str, work_tree: String) -> Result<Self> {
        let (path, versioned) = vault.secret_path(path.trim_matches('/'))?;
        if !versioned {
            return Err(error!("{path} is not in a KV version 2 engine")
                .hint("`vault.lock` needs check-and-set"));
        }
        let mut lock = Self {
            vault: vault.clone(),
            path,
            version: 0,
            written: None,
            work_tree,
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
        let written = answer["data"]["metadata"]["created_time"].as_str();
        self.written = written.and_then(|time| time.parse().ok());
        let fields = answer["data"]["data"].as_object().into_iter().flatten();
        let texts = Value::from_iter(
            fields
                .clone()
                .filter_map(|(key, _)| Some((key.clone(), text(key)?))),
        );
        let is_locked = text("locked").as_deref() == Some("true");
        self.holder = is_locked.then(|| serde_json::from_value(texts).unwrap_or_default());
        let latest = |key: &String| {
            let (suffix, lineage) = (key.strip_prefix("lineage")?, text(key)?);
            let serial = text(&format!("serial{suffix}"))?.parse().ok()?;
            let latest = match lineage.as_str() {
                MOVED => Latest::Moved(serial),
                _ => {
                    let id = text(&format!("version{suffix}")).and_then(|id| id.try_into().ok());
                    Latest::State(LineageSerial { lineage, serial }, id)
                }
            };
            Some((suffix.strip_prefix(':').unwrap_or("default").into(), latest))
        };
        self.latest = fields.filter_map(|(key, _)| latest(key)).collect();
        Ok(())
    }

    /// Writes the lock, unless it has changed since it was read. Then it is read again.
    fn write(&mut self, holder: Option<Holder>) -> Result<bool> {
        let writer = Holder::this_process().holder;
        let mut data = holder.as_ref().map_or(json!({}), |holder| json!(holder));
        (data["locked"], data["written_by"]) = (json!(holder.is_some().to_string()), json!(writer));
        for (workspace, latest) in &self.latest {
            let (lineage, serial) = match latest {
                Latest::State(state, _) => (state.lineage.as_str(), state.serial),
                Latest::Moved(serial) => (MOVED, *serial),
            };
            let suffix = match workspace.as_str() {
                "default" => String::new(),
                name => format!(":{name}"),
            };
            data[format!("lineage{suffix}")] = json!(lineage);
            data[format!("serial{suffix}")] = json!(serial.to_string());
            if let Latest::State(_, Some(id)) = latest {
                data[format!("version{suffix}")] = json!(id);
            }
        }
        let body = json!({ "options": { "cas": self.version }, "data": data });
        match self.vault.request(&self.path, Some(body)) {
            Ok(answer) => {
                self.version = answer["data"]["version"].as_u64().unwrap_or_default();
                (self.holder, self.writer) = (holder, Some(writer));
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
            .is_some_and(|holder| holder.is_above() && !holder.is_dead())
    }

    /// Fails unless this process may take the lock. What a dead holder applied may lie in its work tree alone, so only
    /// that one takes the lock back.
    pub fn check_free(&self) -> Result<()> {
        let Some(holder) = self.holder.as_ref().filter(|holder| !holder.is_above()) else {
            return Ok(());
        };
        let locked = Err(Error::locked(format!("{} in Vault", self.path), holder));
        if holder.is_at_work() {
            return locked;
        }
        match &holder.work_tree {
            Some(own) if *own == self.work_tree => Ok(()),
            Some(_) if holder.is_dead() || self.is_stale() => {
                let error = error!(
                    "{} in Vault was abandoned by {holder}, which may have applied what it never stored",
                    self.path
                );
                Err(error.refused(Problem::Behind(Against::Journal)))
            }
            // The script frees its own locks by this rule.
            None if holder.is_dead()
                || Timestamp::now()
                    .as_second()
                    .saturating_sub(holder.acquired())
                    > STALE_SECONDS =>
            {
                Ok(())
            }
            _ => locked,
        }
    }

    fn is_stale(&self) -> bool {
        let times = self.written.zip(self.vault.now().ok());
        times.is_some_and(|(written, now)| now - written.as_second() > STALE_SECONDS)
    }

    pub fn acquire(&mut self, in_use: &InheritedLocks) -> Result<()> {
        let mut own = Holder::this_process();
        (own.in_use, own.work_tree) = (Some(in_use.dir.clone()), Some(self.work_tree.clone()));
        loop {
            self.check_free()?;
            in_use.hold(&own.holder)?;
            if let Some(holder) = self.holder.as_ref().filter(|holder| !holder.is_above()) {
                warning!("taking over {}, abandoned by {holder}", self.path);
            }
            if self.write(Some(own.clone()))? {
                return Ok(());
            }
        }
    }

    pub fn renew(&mut self) -> Result<()> {
        let mut holder = self.holder.clone();
        if let Some(holder) = &mut holder {
            holder.acquired = Holder::this_process().acquired;
        }
        self.hand_to(holder)
    }

    pub fn release(&mut self) -> Result<()> {
        self.hand_to(None)
    }

    pub fn is_ours(&self) -> bool {
        self.holder.is_some() && self.writer == Some(Holder::this_process().holder)
    }

    /// Writes a lock that this process holds.
    fn hand_to(&mut self, holder: Option<Holder>) -> Result<()> {
        if self.is_ours() && self.write(holder)? {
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
