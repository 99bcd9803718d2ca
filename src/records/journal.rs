//! What clones tell each other about a Tier 0 state: who is writing it, and what the last writer left.
//!
//! It lives in Vault, under `vault.lock`. Tier 0 must be able to repair Vault, so one that is down stops nothing.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::checkout::Checkout;
use crate::config::Pattern;
use crate::error::{Error, Kind, Result, error};
use crate::model::StateId;
use crate::notice::warning;
use crate::threads::{Memo, lock};
use crate::vault::{Latest, Lock, Vault};

pub struct Journal {
    checkout: Arc<Checkout>,
    vault: Arc<Vault>,
    pattern: Option<Pattern>,
    /// By stack, the locks that this process holds, and the others as it first saw them.
    held: Mutex<BTreeMap<String, Lock>>,
    seen: Memo<String, Result<Option<Lock>>>,
}

impl Journal {
    pub fn new(checkout: Arc<Checkout>, vault: Arc<Vault>, pattern: Option<Pattern>) -> Self {
        Self {
            checkout,
            vault,
            pattern,
            held: Mutex::default(),
            seen: Memo::default(),
        }
    }

    /// A stack's lock as it is now, if one is configured.
    pub fn fetch(&self, stack: &str) -> Result<Option<Lock>> {
        let path = self.pattern.as_ref().map(|pattern| pattern.fill(stack));
        path.map(|path| Lock::read(&self.vault, &path, self.checkout.identity()))
            .transpose()
    }

    /// The same for a reader, who asks once.
    pub fn read(&self, stack: &str) -> Result<Option<Lock>> {
        if let Some(held) = lock(&self.held).get(stack) {
            return Ok(Some(held.clone()));
        }
        self.seen
            .get(stack.into(), || self.fetch(stack).or_else(without_vault))
    }

    /// Takes a stack's lock if it is free, unless this process or one above it has it.
    pub fn try_lock(&self, stack: &str) -> Result<()> {
        if lock(&self.held).contains_key(stack) {
            return Ok(());
        }
        let acquire = || {
            let Some(mut remote) = self.fetch(stack)?.filter(|remote| !remote.is_held_above())
            else {
                return Ok(None);
            };
            remote
                .acquire(self.checkout.inherited_locks())
                .map(|()| Some(remote))
        };
        let acquired = acquire().or_else(without_vault)?;
        lock(&self.held).extend(acquired.map(|remote| (stack.into(), remote)));
        Ok(())
    }

    /// Sets what a lock that this process holds will say once it is released.
    pub fn publish(&self, id: &StateId, latest: Option<Latest>) {
        if let Some(remote) = lock(&self.held).get_mut(&id.stack) {
            remote.latest.remove(&id.workspace);
            let entry = latest.map(|latest| (id.workspace.clone(), latest));
            remote.latest.extend(entry);
        }
    }

    /// The stacks whose locks this process has.
    pub fn held(&self) -> Vec<String> {
        lock(&self.held).keys().cloned().collect()
    }

    /// One that fails does not keep the others from being renewed.
    pub fn renew(&self) {
        for (stack, remote) in lock(&self.held).iter_mut() {
            if let Err(error) = remote.renew() {
                warning!("{stack}: cannot renew the lock: {error}");
            }
        }
    }

    /// Notes a version that was written with no lock held, unless the journal has one that `replaces` says must stay.
    pub fn announce(
        &self,
        id: &StateId,
        latest: Latest,
        replaces: impl Fn(&Latest) -> bool,
    ) -> Result<()> {
        if lock(&self.held).contains_key(&id.stack) {
            return Ok(());
        }
        let Some(mut remote) = self
            .fetch(&id.stack)?
            .filter(|remote| !remote.is_held_above())
        else {
            return Ok(());
        };
        if !remote.latest.get(&id.workspace).is_none_or(replaces) {
            return Err(error!(
                "it names a version that this one does not descend from"
            ));
        }
        remote.acquire(self.checkout.inherited_locks())?;
        remote.latest.insert(id.workspace.clone(), latest);
        remote.release()
    }

    pub fn release(&self, stack: &str) -> Result<()> {
        let Some(mut remote) = lock(&self.held).remove(stack) else {
            return Ok(());
        };
        let stays = |error: Error| {
            error.within(format!("{stack}: the lock stays, and stops other clones until this one writes the stack again"))
        };
        match remote.release() {
            Err(error) if error.kind == Kind::Unavailable => {
                warning!("{}", stays(error));
                Ok(())
            }
            Err(error) if remote.is_ours() => Err(stays(error)),
            released => released.map_err(|error| error.within(stack)),
        }
    }
}

fn without_vault(error: Error) -> Result<Option<Lock>> {
    if error.kind == Kind::Unavailable {
        warning!("going on under the local lock alone: {error}");
        return Ok(None);
    }
    if matches!(error.kind, Kind::Locked | Kind::Refused(_)) {
        return Err(error);
    }
    let first = error.hint.clone().map_or(String::new(), |hint| hint + "; ");
    let hint = "while Vault is being rebuilt, use `run --local-lock` or TGSTATE_LOCAL_LOCK=1";
    Err(error.hint(first + hint))
}
