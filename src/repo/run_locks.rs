//! What is held while a command works: the clone's locks, the journal's, and Vault's token and lease.

use std::process::Command;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::{Access, Repo};
use crate::engine::Signals;
use crate::env;
use crate::error::{Error, Kind, Result};
use crate::fs::LockGuard;
use crate::model::{DEFAULT_WORKSPACE, StateId};
use crate::notice::warning;
use crate::stack::Target;
use crate::vault::{Lock, auth, credentials};

pub struct RunLocks<'a> {
    repo: &'a Repo,
    held: Vec<LockGuard<'a>>,
    /// The stacks that are locked to be written.
    written: Vec<String>,
}

impl<'a> RunLocks<'a> {
    pub fn none(repo: &'a Repo) -> Self {
        Self {
            repo,
            held: Vec::new(),
            written: Vec::new(),
        }
    }

    /// Takes the locks of the Tier 0 stacks, in one order for all.
    pub fn take(repo: &'a Repo, mut wanted: Vec<(&Target, Access)>) -> Result<Self> {
        let mut locks = Self::none(repo);
        wanted.retain(|(target, _)| !target.address.is_remote());
        wanted.sort_by_key(|(target, _)| &target.id);
        for (target, access) in wanted {
            let stack = &target.id.stack;
            if let Err(error) = locks.add(stack, access) {
                let _ = locks.release();
                return Err(error.within(stack));
            }
        }
        if !repo.journal.held().is_empty()
            && let Some(left) = auth::ends_soon(&repo.vault)
        {
            let left = humantime::format_duration(left);
            warning!(
                "the Vault token ends in {left}; a command that takes longer leaves its lock standing"
            );
        }
        Ok(locks)
    }

    fn add(&mut self, stack: &str, access: Access) -> Result<()> {
        let (checkout, journal) = (&self.repo.checkout, &self.repo.journal);
        let (dir, timeout) = (checkout.path(stack), &checkout.lock_timeout);
        if self.repo.dry_run {
            return timeout.wait(|| self.check_free(stack, access));
        }
        match access {
            Access::Dependency => return Ok(()),
            Access::Read => self.held.push(checkout.lock_shared(&dir)?),
            Access::Write => self.held.push(checkout.lock(&dir)?),
        }
        timeout.wait(|| self.check_no_orphan(stack))?;
        if access == Access::Read {
            return Ok(());
        }
        self.written.push(stack.into());
        for name in self.own_names(stack) {
            checkout.inherited_locks().hold(&name)?;
        }
        let unlock = StateId::new(stack, DEFAULT_WORKSPACE).command("unlock", "");
        let locked = timeout.wait(|| journal.try_lock(stack));
        let hint = format!(
            "if that run is dead, store and push its work from its clone, or else run {unlock}"
        );
        locked.map_err(|error| error.or_hint(hint))
    }

    /// An inherited lock which says that a stack is being written, by anyone or under one process.
    fn name(&self, stack: &str, pid: Option<i32>) -> String {
        let checkout = &self.repo.checkout;
        format!(
            "write {} {}",
            pid.unwrap_or(0),
            checkout.clone_wide(&checkout.path(stack))
        )
    }

    fn own_names(&self, stack: &str) -> [String; 2] {
        [None, Some(std::process::id().cast_signed())].map(|pid| self.name(stack, pid))
    }

    /// A writer that was killed has lost the stack's lock, while its command may go on.
    pub fn check_no_orphan(&self, stack: &str) -> Result<()> {
        let locks = self.repo.checkout.inherited_locks();
        let is_held = |pid| locks.is_held_by_others(&self.name(stack, pid));
        if !is_held(None) || env::parents().map(Some).any(is_held) {
            return Ok(());
        }
        let dir = shell_words::quote(&locks.dir.to_string_lossy()).into_owned();
        let error = Error::locked("the stack", "a command that has outlived its tgstate");
        Err(error.hint(format!("let it end; `lsof +d {dir}` finds it")))
    }

    fn check_free(&self, stack: &str, access: Access) -> Result<()> {
        let (checkout, dir) = (&self.repo.checkout, self.repo.checkout.path(stack));
        if let Some(holder) = checkout.lock_holder(&dir)
            && !checkout.is_locked_above(&dir)
        {
            return Err(Error::locked("the stack", holder));
        }
        match self.repo.journal.fetch(stack) {
            Ok(Some(lock)) if access == Access::Write => lock.check_free(),
            _ => Ok(()),
        }
    }

    /// Frees the journal's locks, and leaves in them what was published. A call that has outlived the command which
    /// started it frees its stack's lock itself.
    pub fn release(self) -> Result<()> {
        let checkout = &self.repo.checkout;
        for stack in &self.written {
            for name in self.own_names(stack) {
                checkout.inherited_locks().release(&name);
            }
        }
        let mut stacks = self.repo.journal.held();
        stacks.retain(|stack| !checkout.is_locked_below(&checkout.path(stack)));
        let released = stacks.iter().map(|stack| self.repo.journal.release(stack));
        released.fold(Ok(()), Result::and)
    }

    /// Runs a command under these locks, and meanwhile renews the token, the lease and the locks.
    pub fn supervise(&self, signals: &mut Signals, mut command: Command) -> Result<u8> {
        let (repo, (working, done)) = (self.repo, mpsc::channel());
        let parents = env::var(env::PARENTS).unwrap_or_default();
        command.env(env::PARENTS, format!("{} {parents}", std::process::id()));
        // If a `run` that only lends plaintexts is killed, the calls below it are their last users.
        if repo.is_focused || !self.written.is_empty() {
            repo.checkout.inherited_locks().pass_on()?;
        }
        repo.databases.disconnect();
        std::thread::scope(|scope| {
            scope.spawn(move || renew_until(repo, &done));
            let _working = working;
            signals.supervise(command)
        })
    }
}

/// Returns the time left, if it can be renewed again.
type Renewal<'a> = dyn Fn() -> Result<Option<Duration>> + 'a;

fn renew_until(repo: &Repo, done: &Receiver<()>) {
    let vault = &repo.vault;

    let token = || {
        if !auth::in_use(vault) || auth::check_token(vault)?.is_none() {
            return Ok(None);
        }
        auth::renew_token(vault).map(Some)
    };
    let lease = || {
        let lease =
            credentials::lease(vault).map(|(lease, _)| credentials::renew_lease(vault, &lease));
        lease.transpose()
    };
    let locks = || {
        repo.journal.renew();
        Ok(Some(Lock::RENEW_EVERY * 3))
    };
    // A short command is over before the first of these.
    let soon = Instant::now() + Duration::from_millis(400);
    let later = soon + Lock::RENEW_EVERY;
    let mut due: Vec<(_, &Renewal<'_>)> = vec![(later, &locks), (soon, &lease), (soon, &token)];
    while let Some((time, renew)) = due.pop() {
        let wait = time.saturating_duration_since(Instant::now());
        if done.recv_timeout(wait) != Err(RecvTimeoutError::Timeout) {
            return;
        }
        let left = renew().unwrap_or_else(|error| {
            warning!("cannot renew with Vault: {error}");
            (error.kind == Kind::Unavailable).then_some(Duration::from_secs(30))
        });
        due.extend(left.map(|left| {
            let pause = (left / 3).max(Duration::from_millis(200));
            (Instant::now() + pause, renew)
        }));
        due.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
    }
}
