//! What a run holds while its command works: the clone's locks, the journal's, and Vault's token and lease.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::{Repo, gather};
use crate::engine::Scope;
use crate::error::{Error, Kind, Result};
use crate::fs::{LockFile, LockGuard};
use crate::model::{DEFAULT_WORKSPACE, StateId};
use crate::notice::warning;
use crate::stack::Stack;
use crate::vault::{Lock, auth, credentials};

/// Beside a stack's own lock, the one that tells other runs that its plaintext is being read.
pub(super) const READING: &str = "\0read";

pub struct RunLocks<'a> {
    repo: &'a Repo,
    held: Vec<LockGuard<'a>>,
    /// A dependency is locked only until it is decrypted, and after that merely shared.
    decrypting: Vec<LockGuard<'a>>,
    /// The stacks whose locks in the journal were asked for.
    journal: Vec<String>,
}

impl<'a> RunLocks<'a> {
    pub fn take(repo: &'a Repo, scope: &Scope) -> Result<Self> {
        let mut locks = Self {
            repo,
            held: Vec::new(),
            decrypting: Vec::new(),
            journal: Vec::new(),
        };
        for stack in scope.stacks.iter().filter(|stack| stack.files().is_some()) {
            let taken = gather::check_lock_paths(repo)
                .and_then(|()| locks.add(stack, scope.dependencies.contains(&stack.path)));
            if let Err(error) = taken {
                let _ = locks.release();
                return Err(error.within(&stack.path));
            }
        }
        Ok(locks)
    }

    fn add(&mut self, stack: &Stack, is_dependency: bool) -> Result<()> {
        let (checkout, journal) = (&self.repo.checkout, &self.repo.journal);
        // A run inside another run's command works under that one's locks.
        let has_parent = crate::env::var(LockFile::PARENTS).is_some();
        let is_nested = || has_parent && checkout.lock_holder(&stack.dir).is_some();
        if self.repo.dry_run {
            if is_nested() {
                return Ok(());
            }
            let check = || self.check_free(stack, is_dependency);
            return checkout.lock_timeout.wait(check);
        }
        let guard = checkout.lock(&stack.dir)?;
        if is_dependency {
            self.decrypting.push(guard);
            self.held
                .push(checkout.lock_shared(&stack.dir.join(READING))?);
            return Ok(());
        }
        self.held.push(guard);
        if is_nested() {
            return Ok(());
        }
        self.journal.push(stack.path.clone());
        let unlock = StateId::new(&stack.path, DEFAULT_WORKSPACE).command("unlock", "");
        let locked = checkout.lock_timeout.wait(|| journal.try_lock(&stack.path));
        locked.map_err(|error| error.or_hint(format!("if that run is dead, run {unlock}")))
    }

    fn check_free(&self, stack: &Stack, is_dependency: bool) -> Result<()> {
        if let Some(holder) = self.repo.checkout.lock_holder(&stack.dir) {
            return Err(Error::locked("the stack", holder));
        }
        match self.repo.journal.fetch(&stack.path) {
            Ok(Some(lock)) if !is_dependency => lock.check_free(),
            _ => Ok(()),
        }
    }

    pub fn release_dependencies(&mut self) {
        self.decrypting.clear();
    }

    /// Frees the journal's locks, and leaves in them what was published.
    pub fn release(&self) -> Result<()> {
        let release = |stack: &String| self.repo.journal.release(stack);
        self.journal.iter().map(release).fold(Ok(()), Result::and)
    }

    /// Runs `work`, and meanwhile renews the token, the lease and the locks, each well before it lapses.
    pub fn renewing<T>(&self, work: impl FnOnce() -> T) -> T {
        let (repo, (working, done)) = (self.repo, mpsc::channel());
        std::thread::scope(|scope| {
            scope.spawn(move || renew_until(repo, &done));
            let _working = working;
            work()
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
    let locks = || repo.journal.renew().map(|()| Some(Lock::RENEW_EVERY * 3));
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
