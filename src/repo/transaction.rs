//! The only writer of states and of the ledger.
//!
//! `put`, `remove` and the rest judge and plan. `commit` then keeps what is displaced, writes, reads back, records,
//! and removes last. A dry run plans the same, and stops there.

use std::path::PathBuf;

use indexmap::IndexSet;

use super::recorded::{self, LedgerChange};
use super::{Reader, Repo, ancestry, gather};
use crate::backend::Write;
use crate::error::{Error, Kind, Problem, Result, error};
use crate::fs::LockGuard;
use crate::model::{Address, Found, Version, check_journal, refusal, short_of_ledger};
use crate::notice::{debug, warning};
use crate::records::{Reason, Reencrypt, ledger};
use crate::stack::Target;
use crate::state::{Verdict, judge, judge_backup};
use crate::vault::Latest;
use crate::{backend, engine, fs};

/// What a write does to the ledger.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum LedgerUpdate {
    /// Nothing, although a new file must meet it.
    #[default]
    Leave,
    /// Enters a state that it lacks.
    Enter,
    /// Raises the entry to the state.
    Raise,
}

#[derive(Clone, Copy, Default)]
pub struct WriteOptions {
    /// The one refusal to override.
    pub accept: Option<Verdict>,
    pub ledger: LedgerUpdate,
    pub reencrypt: Reencrypt,
    /// The state is an accepted rollback under a new serial: an override, although it is judged to advance.
    pub rollback: bool,
    /// What is replaced is a backup, which may be many versions old.
    pub over_backup: bool,
}

/// Why a copy may go.
#[derive(Clone, Copy)]
pub enum Removal<'v> {
    /// This version contains it, and is contained in the stored state.
    ContainedIn(&'v Version),
    NamedByUser,
}

/// What a commit did, or in a dry run would do.
#[derive(Default)]
pub struct WriteResult {
    pub wrote: bool,
    /// The verdict on the first write, and what its address holds now.
    pub stored: Option<(Verdict, Version)>,
    pub removed: Vec<String>,
}

#[derive(Default)]
struct Plan {
    kept: Vec<Version>,
    /// Of one version: any write after the first takes what the first stored.
    writes: Vec<(Address, Write)>,
    ledger: Option<LedgerChange>,
    latest: Option<Latest>,
    engine_backups: IndexSet<PathBuf>,
    removals: Vec<(Address, Found)>,
}

pub struct Transaction<'a> {
    // Fields drop in order, so the engines' locks go before the stack's.
    pub reader: Reader<'a>,
    repo: &'a Repo,
    target: &'a Target,
    plan: Plan,
    holds_journal: bool,
    _lock: Option<LockGuard<'a>>,
}

impl<'a> Transaction<'a> {
    /// Takes the clone's lock on the stack.
    pub fn begin(repo: &'a Repo, target: &'a Target) -> Result<Self> {
        let mut transaction = Self::outside(repo, target);
        if !repo.dry_run {
            transaction._lock = Some(repo.checkout.lock(&repo.checkout.path(&target.id.stack))?);
            transaction.reader.to_write = true;
        }
        Ok(transaction)
    }

    /// For files that are not the stack's own, which the caller has locked.
    pub fn outside(repo: &'a Repo, target: &'a Target) -> Self {
        Self {
            reader: Reader::new(repo, target),
            repo,
            target,
            plan: Plan::default(),
            holds_journal: false,
            _lock: None,
        }
    }

    /// Ends a git conflict on the ledger.
    pub fn replace_ledger(repo: &Repo, entries: ledger::Entries) -> Result<()> {
        if repo.dry_run {
            repo.ledger.assume(entries);
            return Ok(());
        }
        let _lock = repo.checkout.lock_briefly(&repo.ledger.path)?;
        repo.ledger.replace(entries)
    }

    /// Fails unless `new` may replace `old`.
    pub fn check_write(
        &self,
        new: &Version,
        old: Option<&Version>,
        options: WriteOptions,
    ) -> Result<Verdict> {
        let verdict = match old {
            Some(old) if options.over_backup => judge_backup(new, old),
            Some(old) => ancestry::judge(self.repo, new, old),
            None => judge(new, None, None),
        };
        debug!(
            "{}: {} (serial {}): {verdict}",
            self.target.id, new.label, new.serial
        );
        if let Some(old) = old
            && verdict.refuses()
            && options.accept != Some(verdict)
        {
            return Err(refusal(verdict, new, old));
        }
        // An advance that still falls short of the ledger would be a success that `verify` fails.
        let raises = options.ledger == LedgerUpdate::Raise && options.accept.is_none();
        if verdict == Verdict::Create || raises {
            return Ok(self.check_ledger(new, options.accept)?.unwrap_or(verdict));
        }
        Ok(verdict)
    }

    /// Fails unless a state meets the ledger. Returns how it falls short, if that is accepted.
    pub fn check_ledger(
        &self,
        state: &Version,
        accept: Option<Verdict>,
    ) -> Result<Option<Verdict>> {
        let Some(entry) = recorded::entry(self.repo, self.target)? else {
            return Ok(None);
        };
        match state.lineage_serial().check_at_least(&entry.lowest()) {
            Err(verdict) if accept != Some(verdict) => {
                Err(short_of_ledger(verdict, state, &entry.lowest()))
            }
            checked => Ok(checked.err()),
        }
    }

    /// Plans to write a state to one address.
    pub fn put_at(
        &mut self,
        address: &Address,
        new: &Version,
        options: WriteOptions,
    ) -> Result<()> {
        if *address == self.target.address {
            gather::check_reaches_git(self.repo, self.target)?;
        }
        let hint = "nothing was written; restore it, or move it away if it holds nothing of value";
        let old = self.reader.read(address).map_err(|error| {
            if address.is_remote() {
                error
            } else {
                error.or_hint(hint)
            }
        })?;
        let verdict = self.check_write(new, old.version(), options);
        if matches!(verdict, Ok(Verdict::Same) | Err(_)) {
            self.wait_for_engines(address)?;
        }
        let verdict = verdict?;
        if old.version().is_none() && Some(address) == self.target.address.plaintext().as_ref() {
            self.check_base(new, options.accept)?;
        }
        self.plan_ledger(new, verdict, options)?;
        self.reader
            .assume(address, Ok(Found::State(new.clone().into())));
        let write = Write {
            old,
            new: new.clone(),
            verdict,
            overrides: options.rollback || verdict.refuses(),
            reencrypt: options.reencrypt,
        };
        self.plan.writes.push((address.clone(), write));
        Ok(())
    }

    /// Plans to write a state where it belongs. The plaintext follows, if there is one or is to be.
    pub fn put(
        &mut self,
        new: &Version,
        options: WriteOptions,
        with_plaintext: bool,
    ) -> Result<()> {
        let (mut new, plaintext) = (new.clone(), self.reader.plaintext()?);
        if let Some(working) = plaintext.version()
            && self.check_write(
                &new,
                Some(working),
                WriteOptions {
                    ledger: LedgerUpdate::Leave,
                    ..options
                },
            )? != Verdict::Same
            && working.lineage == new.lineage
        {
            new.state.add_parent(working);
        }
        self.put_at(&self.target.address, &new, options)?;
        match self.target.address.plaintext() {
            Some(address) if with_plaintext || !plaintext.is_nothing() => self.put_at(
                &address,
                &new,
                WriteOptions {
                    ledger: LedgerUpdate::Leave,
                    ..options
                },
            ),
            _ => Ok(()),
        }
    }

    /// An apply in progress may be about to change the verdict, so the work starts over once it has ended.
    fn wait_for_engines(&mut self, address: &Address) -> Result<()> {
        if !self.reader.to_write {
            return Ok(());
        }
        let (backend, mut waited) = (self.reader.backend(address), false);
        self.repo.checkout.lock_timeout.wait(|| {
            let Some(holder) = backend.holder()? else {
                return Ok(());
            };
            waited = true;
            Err(Error::locked(address, holder))
        })?;
        if waited {
            Err(backend::changed(address))
        } else {
            Ok(())
        }
    }

    /// With no plaintext, its base stands for this clone's work.
    fn check_base(&self, new: &Version, accept: Option<Verdict>) -> Result<()> {
        let base = self.repo.stores(self.target).base(&self.target.plaintext);
        let Some(base) = base.unmerged(new, &self.repo.encryption) else {
            return Ok(());
        };
        let verdict = judge(new, Some(&base), None);
        let error = refusal(verdict, new, &base);
        if verdict == Verdict::Forked && accept != Some(verdict) {
            return Err(error);
        }
        warning!(
            "{}: {error}; `tgstate history` lists that one",
            self.target.id
        );
        Ok(())
    }

    fn plan_ledger(
        &mut self,
        new: &Version,
        verdict: Verdict,
        options: WriteOptions,
    ) -> Result<()> {
        if options.ledger == LedgerUpdate::Leave {
            return Ok(());
        }
        match self.check_ledger(new, options.accept) {
            Ok(None) if options.ledger == LedgerUpdate::Enter => {
                self.change_ledger(LedgerChange::Enter(new.clone()))
            }
            Err(error) if Verdict::of(&error).is_none() => return Err(error),
            Err(error) if !verdict.refuses() => warning!("{}: {error}", self.target.id),
            _ => self.change_ledger(LedgerChange::Set(new.clone())),
        }
        Ok(())
    }

    /// The caller has checked any state that it names against the ledger.
    pub fn change_ledger(&mut self, change: LedgerChange) {
        self.plan.ledger = Some(change);
    }

    /// Moves a state under the journal's lock, where runs have used one, and leaves word of where it went. Vault is
    /// no condition for a migration, so without it the move goes on.
    pub fn lock_journal(&mut self, state: &Version) -> Result<()> {
        let (repo, id) = (self.repo, &self.target.id);
        let take = || {
            let lock = repo
                .journal
                .fetch(&id.stack)?
                .filter(|lock| !lock.is_unused());
            if lock.is_none() || repo.dry_run {
                return Ok(lock);
            }
            repo.journal.try_lock(&id.stack)?;
            repo.journal.read(&id.stack)
        };
        let lock = match repo.checkout.lock_timeout.wait(take) {
            Err(error) if error.kind != Kind::Locked => {
                warning!("going on without Vault's lock: {error}");
                None
            }
            taken => taken?,
        };
        self.holds_journal = lock.is_some();
        let state = state.lineage_serial();
        if let Some(latest @ Latest::State(_)) = lock
            .as_ref()
            .and_then(|lock| lock.latest.get(&id.workspace))
        {
            check_journal(id, latest, Some(&state))?;
        }
        self.plan.latest = Some(if self.target.address.is_remote() {
            Latest::Moved(state.serial)
        } else {
            Latest::State(state)
        });
        Ok(())
    }

    /// Plans to keep a copy of what an address holds, and then to remove it with the engines' backups beside it.
    pub fn remove(&mut self, address: &Address, why: Removal<'_>) -> Result<()> {
        let (repo, target) = (self.repo, self.target);
        let found = self.reader.read(address)?;
        if found.is_nothing() {
            return Ok(());
        }
        let is_alias = *address != target.address && recorded::is_own_row(repo, target, address)?;
        let is_proved = match why {
            Removal::ContainedIn(survivor) => {
                let stored = self.reader.state()?.unwrap_or_else(|| survivor.clone());
                let contains = |outer, inner| ancestry::contains(repo, target, outer, inner);
                *address != target.address
                    && contains(&stored, survivor)
                    && found.version().is_none_or(|copy| contains(survivor, copy))
            }
            Removal::NamedByUser => true,
        };
        if is_alias || !is_proved {
            return Err(
                error!("{address} is not shown to be a spare copy, and was left")
                    .refused(Problem::Forked),
            );
        }
        if found.real().is_some_and(|copy| copy.encrypted.is_none()) {
            repo.encryption.copy_recipients(target)?;
        }
        if let Some(path) = address.path() {
            self.plan
                .engine_backups
                .extend(engine::backups(&repo.checkout.path(path))?);
        }
        self.plan.removals.push((address.clone(), found));
        Ok(())
    }

    /// Plans to remove the plaintext of the encrypted state, with all backups but the `spared` ones.
    pub fn remove_plaintext(&mut self, spared: &[PathBuf]) -> Result<()> {
        let (stored, target) = (self.reader.stored()?, self.target);
        let (Some(stored), Some(address)) = (stored.version(), target.address.plaintext()) else {
            return Ok(());
        };
        if let Some(file) = &stored.encrypted {
            let opens = file.check_access(&self.repo.encryption.keyring);
            opens.map_err(|error| {
                error.within("the plaintext stays, since you could not get it back")
            })?;
        }
        self.remove(&address, Removal::ContainedIn(stored))?;
        self.plan
            .engine_backups
            .retain(|file| !spared.contains(file));
        // Terragrunt copies the stack's folder into its cache, with any state that lies in it.
        if let Some(stack) = &target.stack
            && let Ok(inside) = target.plaintext.strip_prefix(&stack.dir)
        {
            for copy in stack.cache_dirs()?.iter().map(|dir| dir.join(inside)) {
                self.plan.engine_backups.extend(engine::backups(&copy)?);
                self.plan
                    .engine_backups
                    .extend(copy.exists().then_some(copy));
            }
        }
        Ok(())
    }

    /// Plans to keep versions that no write or removal would, such as the sides of a git conflict.
    pub fn keep<'v>(&mut self, versions: impl Iterator<Item = &'v Version>) {
        self.plan.kept.extend(versions.cloned());
    }

    /// Keeps the plaintext, and any that is made later, from git and from other users.
    pub fn make_private(&self) -> Result<()> {
        if self.repo.dry_run {
            return self.repo.checkout.check_ignorable(&self.target.plaintext);
        }
        self.repo
            .stores(self.target)
            .make_private(&self.target.plaintext)
    }

    /// Carries out what is planned so far. A dry run only asks the backends whether it could.
    pub fn commit(&mut self) -> Result<WriteResult> {
        let (plan, mut result) = (std::mem::take(&mut self.plan), WriteResult::default());
        if !self.repo.dry_run {
            let stores = self.repo.stores(self.target);
            plan.kept
                .iter()
                .try_for_each(|version| stores.keep(version, Reason::Overridden))?;
        }
        for (address, mut write) in plan.writes {
            if let Some((_, stored)) = &result.stored {
                write.new = stored.clone();
            }
            let written = self.write(&address, &write)?;
            result.wrote |= written.is_some();
            let stored = written
                .or(write.old.version().cloned())
                .unwrap_or(write.new);
            self.reader
                .assume(&address, Ok(Found::State(stored.clone().into())));
            result.stored.get_or_insert((write.verdict, stored));
        }
        if let Some(change) = plan.ledger {
            let removed: Vec<_> = plan.removals.iter().map(|(address, _)| address).collect();
            recorded::apply(self.repo, self.target, change, &removed)?;
        }
        if plan.latest.is_some() {
            self.repo.journal.publish(&self.target.id, plan.latest);
        }
        if !plan.removals.is_empty() {
            self.repo.save_ledger()?;
        }
        for file in &plan.engine_backups {
            if self.repo.dry_run || self.remove_engine_backup(file)? {
                result.removed.push(self.repo.checkout.show(file));
            }
        }
        for (address, found) in &plan.removals {
            if !self.repo.dry_run {
                self.keep_and_remove(address, found)?;
            }
            self.reader.assume(address, Ok(Found::Nothing));
            result.removed.push(address.to_string());
        }
        Ok(result)
    }

    fn write(&mut self, address: &Address, write: &Write) -> Result<Option<Version>> {
        let (stores, backend) = (self.repo.stores(self.target), self.reader.backend(address));
        if self.repo.dry_run {
            return Ok(backend.plan(write)?.then(|| write.new.clone()));
        }
        let reason = if write.overrides {
            Reason::Overridden
        } else {
            Reason::Advanced
        };
        backend.write(write, &|| {
            write
                .old
                .version()
                .map_or(Ok(()), |old| stores.keep(old, reason))
        })
    }

    fn keep_and_remove(&mut self, address: &Address, found: &Found) -> Result<()> {
        let is_encrypted_beside = self.target.stack.is_some()
            && Some(address) == self.target.address.plaintext().as_ref();
        if let Some(version) = found.version()
            && !is_encrypted_beside
        {
            self.repo
                .stores(self.target)
                .keep(version, Reason::Overridden)?;
        }
        self.reader.backend(address).remove(found)
    }

    /// Returns whether the file could be kept, and so is gone.
    fn remove_engine_backup(&self, file: &std::path::Path) -> Result<bool> {
        let stores = self.repo.stores(self.target);
        match self.repo.encryption.open_file(file) {
            Ok(version) if !stores.kept().has(version.id())? => {
                stores.keep(&version, Reason::Advanced)?
            }
            Err(error) if file.metadata().is_ok_and(|meta| meta.len() > 0) => {
                warning!("leaving a backup that cannot be kept: {error}");
                return Ok(false);
            }
            _ => {}
        }
        fs::remove(file).map(|()| true)
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if self.holds_journal
            && let Err(error) = self.repo.journal.release(&self.target.id.stack)
        {
            warning!("{error}");
        }
    }
}
