//! Who holds a lock in Vault, and what this machine can tell of whether they are still at work.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::env;
use crate::fs::InheritedLocks;

/// The `tg` script writes only `holder` and `acquired`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    /// `HOST-PID`
    pub(super) holder: String,
    /// In Unix seconds, by the holder's own clock.
    pub(super) acquired: String,
    user: Option<String>,
    command: Option<String>,
    pipeline: Option<String>,
    /// These two tell machines, boots and containers with one host name apart.
    boot: Option<String>,
    pid_namespace: Option<String>,
    /// The work tree in which its result lies until it is stored.
    pub(super) work_tree: Option<String>,
    /// Its [`InheritedLocks`], which tell whether it or its command lives.
    pub(super) in_use: Option<PathBuf>,
}

impl Holder {
    pub(super) fn this_process() -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let namespace = std::fs::read_link("/proc/self/ns/pid").ok();
        // Later words may be secrets.
        let words = std::env::args_os()
            .take(2)
            .map(|word| crate::fs::name(word.as_ref()).to_owned());
        let words = words.take_while(|word| !word.starts_with('-'));
        Self {
            holder: format!("{}-{}", env::hostname(), std::process::id()),
            acquired: Timestamp::now().as_second().to_string(),
            user: Some(env::username()),
            command: Some(Vec::from_iter(words).join(" ")),
            pipeline: env::pipeline(),
            boot: boot.map(|id| id.trim().into()),
            pid_namespace: namespace.map(|link| link.display().to_string()),
            work_tree: None,
            in_use: None,
        }
    }

    pub(super) fn acquired(&self) -> i64 {
        self.acquired.parse().unwrap_or_default()
    }

    /// Its process, if that ran where this one does. Without a boot's id, only the host name tells.
    fn pid(&self) -> Option<i32> {
        let (own, (host, pid)) = (Self::this_process(), self.holder.rsplit_once(['-', ':'])?);
        let is_here = match &self.boot {
            Some(_) => self.boot == own.boot,
            None => host == env::hostname(),
        };
        let is_in_reach = self.pid_namespace.is_none() || self.pid_namespace == own.pid_namespace;
        pid.parse()
            .ok()
            .filter(|pid| *pid > 0 && is_here && is_in_reach)
    }

    pub(super) fn is_dead(&self) -> bool {
        let probe = |pid| nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), None);
        self.pid().map(probe) == Some(Err(nix::errno::Errno::ESRCH))
    }

    /// Whether this process is one of those that its command has started.
    pub(super) fn is_above(&self) -> bool {
        self.pid().is_some_and(env::is_parent)
    }

    /// Whether it or its command is seen to be alive on this machine.
    pub(super) fn is_at_work(&self) -> bool {
        let locks = self.in_use.as_deref().map(InheritedLocks::in_folder);
        locks.is_some_and(|locks| locks.is_held_by_others(&self.holder))
    }
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = if self.holder.is_empty() {
            "an unknown holder"
        } else {
            &self.holder
        };
        let details = [&self.user, &self.command, &self.pipeline]
            .into_iter()
            .flatten();
        let details = Vec::from_iter(details.map(String::as_str)).join(", ");
        let details = if details.is_empty() {
            details
        } else {
            format!(" ({details})")
        };
        let since = Timestamp::from_second(self.acquired()).unwrap_or_default();
        write!(f, "{name}{details} since {since}")
    }
}
