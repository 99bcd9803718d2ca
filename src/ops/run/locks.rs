//! What a run holds while its command works: the clone's locks, Vault's locks, and the token and lease.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::error::{Kind, Result, error};
use crate::fs::{LockFile, LockGuard};
use crate::notice::{note, warning};
use crate::stack::Stack;
use crate::state::LineageSerial;
use crate::store::{Repo, Slot};
use crate::threads::lock;
use crate::vault::{Lock, Marks};

pub(super) struct Locks<'a> {
    repo: &'a Repo,
    _in_scope: Vec<LockGuard<'a>>,
    /// A dependency is locked only while it is decrypted, and after that merely shared.
    decrypting: Mutex<Vec<LockGuard<'a>>>,
    _shared: Vec<LockGuard<'a>>,
    /// By stack.
    remote: Mutex<BTreeMap<String, Lock<'a>>>,
}

pub fn check_lock_paths(repo: &Repo) -> Result<()> {
    let Some(pattern) = repo
        .config
        .vault
        .lock
        .as_ref()
        .filter(|pattern| !pattern.is_unique())
    else {
        return Ok(());
    };
    let mut users: HashMap<String, Vec<String>> = HashMap::new();
    repo.finder
        .paths()?
        .into_iter()
        .for_each(|path| users.entry(pattern.fill(&path)).or_default().push(path));
    for (path, mut stacks) in users.into_iter().filter(|(_, stacks)| stacks.len() > 1) {
        stacks.retain(|stack| {
            repo.finder
                .at(&repo.root.join(stack))
                .is_ok_and(|stack| stack.is_some_and(|stack| stack.tier() == Some(0)))
        });
        if stacks.len() > 1 {
            return Err(
                error!("{} would share the lock {path}", stacks.join(" and "))
                    .hint("use {path} in `vault.lock`"),
            );
        }
    }
    Ok(())
}

impl<'a> Locks<'a> {
    pub fn take(repo: &'a Repo, stacks: &[Stack], dependencies: &[String]) -> Result<Self> {
        let mut locks = Self {
            repo,
            _in_scope: Vec::new(),
            decrypting: Mutex::default(),
            _shared: Vec::new(),
            remote: Mutex::default(),
        };
        let local: Vec<_> = stacks
            .iter()
            .filter(|stack| stack.tier() == Some(0) && !repo.options.dry_run)
            .collect();
        if !local.is_empty() {
            check_lock_paths(repo)?;
        }
        for stack in local {
            let mut take = || {
                let guard = repo.lock(&stack.dir)?;
                if dependencies.contains(&stack.path) {
                    lock(&locks.decrypting).extend(guard);
                    locks._shared.push(repo.share(stack)?);
                    return Ok(());
                }
                // A run inside another run's command works under that one's locks.
                let nested = crate::env::var(LockFile::PARENTS).is_some()
                    && repo.lock_holder(&stack.dir).is_some();
                locks._in_scope.extend(guard);
                if nested {
                    Ok(())
                } else {
                    locks.take_remote(stack)
                }
            };
            if let Err(error) = take() {
                let _ = locks.release();
                return Err(error.within(&stack.path));
            }
        }
        Ok(locks)
    }

    fn take_remote(&self, stack: &Stack) -> Result<()> {
        let repo = self.repo;
        let Some(pattern) = repo
            .config
            .vault
            .lock
            .as_ref()
            .filter(|_| !repo.options.without_vault)
        else {
            return Ok(());
        };
        let acquire = || {
            repo.vault
                .read_lock(&pattern.fill(&stack.path))
                .and_then(|mut remote| remote.acquire().map(|()| remote))
        };
        match repo.patience.wait(acquire) {
            Ok(remote) => drop(lock(&self.remote).insert(stack.path.clone(), remote)),
            Err(error) if error.kind == Kind::Unavailable => {
                warning!("going on under the local lock alone: {error}")
            }
            Err(error) if error.kind == Kind::Locked => {
                return Err(error.hint(format!(
                    "if that run is dead, run `tgstate unlock {}`",
                    stack.argument()
                )));
            }
            Err(error) => {
                let hint = error
                    .hint
                    .iter()
                    .map(|hint| format!("{hint}; "))
                    .collect::<String>();
                return Err(error.hint(format!(
                    "{hint}while Vault itself is being rebuilt, use --local-lock"
                )));
            }
        }
        Ok(())
    }

    pub fn release_dependencies(&self) {
        lock(&self.decrypting).clear();
    }

    /// Locks a dependency again to remove its plaintext, unless another run is using it.
    pub fn reclaim(&self, stack: &Stack) -> Option<LockGuard<'a>> {
        let guard = self
            .repo
            .try_lock(&stack.dir)
            .ok()
            .flatten()
            .filter(|_| !self.repo.is_shared(stack));
        if guard.is_none() {
            note!(
                "{}: another run is using the plaintext, so it stays",
                stack.path
            );
        }
        guard
    }

    pub fn marks(&self, stack: &Stack) -> Marks {
        lock(&self.remote)
            .get(&stack.path)
            .map(|remote| remote.marks.clone())
            .unwrap_or_default()
    }

    pub fn set_mark(&self, slot: &Slot<'_>, state: Option<LineageSerial>) {
        if let Some(remote) = lock(&self.remote).get_mut(&slot.stack.path) {
            remote.marks.remove(&slot.workspace);
            remote
                .marks
                .extend(state.map(|state| (slot.workspace.clone(), state)));
        }
    }

    /// Runs `work`, and meanwhile renews the token, the lease and the locks, each well before it lapses.
    pub fn renewing<T>(&self, work: impl FnOnce() -> T) -> T {
        let (working, done) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let vault = &self.repo.vault;
                let renewals: [&dyn Fn() -> Result<Option<Duration>>; 3] = [
                    &|| {
                        if vault.in_use() && vault.check_token()?.is_some() {
                            vault.renew_token().map(Some)
                        } else {
                            Ok(None)
                        }
                    },
                    &|| {
                        vault
                            .lease()
                            .map(|(lease, _)| vault.renew_lease(&lease))
                            .transpose()
                    },
                    &|| {
                        lock(&self.remote)
                            .values_mut()
                            .try_for_each(|remote| remote.keep(true))
                            .map(|()| Some(Lock::RENEW_EVERY * 3))
                    },
                ];
                // A short command is over before the first of these.
                let soon = Instant::now() + Duration::from_millis(400);
                let mut due = [Some(soon), Some(soon), Some(soon + Lock::RENEW_EVERY)];
                while let Some((time, index)) = due
                    .iter()
                    .zip(0..)
                    .filter_map(|(time, index)| Some(((*time)?, index)))
                    .min()
                {
                    if done.recv_timeout(time.saturating_duration_since(Instant::now()))
                        != Err(RecvTimeoutError::Timeout)
                    {
                        return;
                    }
                    let left = renewals[index]().unwrap_or_else(|error| {
                        warning!("cannot renew with Vault: {error}");
                        (error.kind == Kind::Unavailable).then_some(Duration::from_secs(30))
                    });
                    due[index] = left
                        .map(|left| Instant::now() + (left / 3).max(Duration::from_millis(200)));
                }
            });
            let result = work();
            drop(working);
            result
        })
    }

    /// Frees Vault's locks, and leaves the marks in them.
    pub fn release(&self) -> Result<()> {
        let mut result = Ok(());
        for (path, mut remote) in std::mem::take(&mut *lock(&self.remote)) {
            match remote.keep(false) {
                Err(error) if error.kind == Kind::Unavailable => {
                    warning!("{path}: the lock stays until it is stale or reclaimed: {error}")
                }
                Err(error) => result = Err(error.within(path)),
                Ok(()) => {}
            }
        }
        result
    }
}
