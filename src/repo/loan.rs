//! A plaintext that was made for commands, and not for the user. Whichever command ends last removes it.
//!
//! A mark in the private folder says that it is lent, and outlasts a kill. Each user holds a lock that its command
//! inherits.

use std::path::PathBuf;
use std::time::Duration;

use super::Repo;
use crate::checkout::short_hash;
use crate::env;
use crate::error::Result;
use crate::fs::{self, LockGuard};
use crate::stack::Target;
use crate::threads::LockTimeout;

pub struct Loan<'a> {
    repo: &'a Repo,
    target: &'a Target,
    mark: PathBuf,
}

impl<'a> Loan<'a> {
    pub fn of(repo: &'a Repo, target: &'a Target) -> Self {
        let name = short_hash(&repo.checkout.clone_wide(&target.plaintext), 12);
        let mark = repo.checkout.private_dir().join("lent").join(name);
        Self { repo, target, mark }
    }

    /// The user has asked for the plaintext, so it stays. A command that asks under tgstate's locks is not the user.
    pub fn give_to_user(&self) -> Result<()> {
        if self.repo.dry_run || env::parents().next().is_some() && self.is_in_use() {
            return Ok(());
        }
        self.end()
    }

    pub(super) fn is_open(&self) -> bool {
        self.mark.exists()
    }

    fn is_in_use(&self) -> bool {
        let locks = self.repo.checkout.inherited_locks();
        locks.is_held_by_others(&self.mark.to_string_lossy())
    }

    /// Readers share the stack's lock, and take turns to change its files.
    pub(super) fn take_turn(&self) -> Result<Vec<LockGuard<'a>>> {
        if self.repo.dry_run {
            return Ok(Vec::new());
        }
        let (checkout, dir) = (&self.repo.checkout, self.repo.stack_dir(self.target));
        Ok(vec![checkout.lock_shared(&dir)?, checkout.take_turn(&dir)?])
    }

    /// `opens` says that there is no plaintext yet.
    pub(super) fn join(&self, opens: bool) -> Result<()> {
        if self.repo.dry_run {
            return Ok(());
        }
        if opens {
            fs::set_mark(&self.mark, true)?;
        }
        self.repo
            .checkout
            .inherited_locks()
            .hold(&self.mark.to_string_lossy())
    }

    pub(super) fn leave(&self) {
        let locks = self.repo.checkout.inherited_locks();
        locks.release(&self.mark.to_string_lossy());
    }

    pub(super) fn can_end(&self) -> bool {
        self.is_open() && !self.is_in_use()
    }

    /// Whether it is for this process to end. A writer that has the stack's lock is about to join, or has just left.
    pub(super) fn wait_to_end(&self) -> bool {
        let (checkout, dir) = (&self.repo.checkout, self.repo.stack_dir(self.target));
        let settled = LockTimeout::new(Duration::from_secs(5)).wait(|| {
            if !self.can_end() {
                return Ok(false);
            }
            checkout.try_lock_shared(&dir).map(|_lock| true)
        });
        settled.unwrap_or(false)
    }

    pub(super) fn end(&self) -> Result<()> {
        fs::set_mark(&self.mark, false)
    }
}
