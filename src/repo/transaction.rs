//! The only writer of states and of the ledger.
//!
//! `put`, `remove` and the rest judge and plan. `commit` then keeps what is displaced, writes, reads back, records,
//! and removes last. A dry run plans the same, and stops there.

use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use super::recorded::{self, LedgerChange};
use super::{
    LedgerUpdate, Reader, Removal, Repo, WriteOptions, WriteResult, ancestry, dropped, gather,
};
use crate::backend::Write;
use crate::error::{Error, Kind, Problem, Result, error};
use crate::fs::LockGuard;
use crate::model::{Address, Found, Version, check_journal, refusal, short_of_ledger};
use crate::notice::{debug, warning};
use crate::records::{Base, Reason, ledger};
use crate::stack::Target;
use crate::state::{Verdict, judge};
use crate::vault::Latest;
use crate::{backend, engine, fs};

#[derive(Default)]
struct Plan {
    kept: Vec<(Version, Reason)>,
    /// Bases that become kept copies.
    bases: Vec<Base>,
    /// Of one version: any write after the first takes what the first stored.
    writes: Vec<(Address, Write)>,
    ledger: Option<LedgerChange>,
    latest: Option<Latest>,
    engine_backups: IndexSet<PathBuf>,
    removals: Vec<(Address, Found)>,
    /// The user has agreed to drop what was read, and not whatever has replaced it since.
    is_final: bool,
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
            transaction._lock = Some(repo.checkout.lock(&repo.stack_dir(target))?);
            transaction.reader.to_write = true;
        }
        Ok(transaction)
    }

    /// For files that are not the stack's own, which the caller has locked.
    pub fn outside(repo: &'a Repo, target: &'a Target) -> Self {
        Self {
            reader: Reader::unlocked(repo, target),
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
        let (repo, target) = (self.repo, self.target);
        let verdict = match old {
            Some(old) => ancestry::judge(repo, target, new, old, options.strictness),
            None => Verdict::Create,
        };
        let (id, label, serial) = (&target.id, &new.label, new.serial);
        debug!("{id}: {label} (serial {serial}): {verdict}");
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
    pub fn check_ledger(&self, new: &Version, accept: Option<Verdict>) -> Result<Option<Verdict>> {
        let Some(entry) = recorded::entry(self.repo, self.target)? else {
            return Ok(None);
        };
        let lowest = entry.lowest();
        match new.lineage_serial().check_at_least(&lowest) {
            Err(verdict) if accept != Some(verdict) => Err(short_of_ledger(verdict, new, &lowest)),
            checked => Ok(checked.err()),
        }
    }

    /// Plans to write a state to one address.
    pub fn put_at(&mut self, at: &Address, new: &Version, options: WriteOptions) -> Result<()> {
        if *at == self.target.address {
            gather::check_reaches_git(self.repo, self.target)?;
        }
        let hint = "nothing was written; restore it, or move it away if it holds nothing of value";
        let old = match self.reader.read(at) {
            Err(error) if !at.is_remote() => return Err(error.or_hint(hint)),
            old => old?,
        };
        let verdict = self.check_write(new, old.version(), options);
        if matches!(verdict, Ok(Verdict::Same) | Err(_)) {
            self.wait_for_engines(at)?;
        }
        let verdict = verdict?;
        if old.version().is_none() && self.target.is_plaintext(at) {
            self.check_base(new, options.accept)?;
        }
        self.plan_ledger(new, verdict, options)?;
        self.reader.assume(at, Ok(Found::of(new.clone())));
        let write = Write {
            old,
            new: new.clone(),
            verdict,
            overrides: options.rollback || verdict.refuses(),
            reencrypt: options.reencrypt,
        };
        self.plan.writes.push((at.clone(), write));
        Ok(())
    }

    /// Plans to write a state where it belongs. The plaintext follows, if there is one.
    pub fn put(&mut self, new: &Version, options: WriteOptions) -> Result<()> {
        let (mut new, plaintext) = (new.clone(), self.reader.plaintext()?);
        let mut for_plaintext = options;
        for_plaintext.ledger = LedgerUpdate::Leave;
        if let Some(working) = plaintext.version()
            && self.check_write(&new, Some(working), for_plaintext)? != Verdict::Same
            && working.lineage == new.lineage
        {
            new.state.add_parent(working);
        }
        self.put_at(&self.target.address, &new, options)?;
        let follows = options.creates_plaintext || !plaintext.is_nothing();
        match self.target.address.plaintext() {
            Some(address) if follows => self.put_at(&address, &new, for_plaintext),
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
            return Err(backend::changed(address));
        }
        Ok(())
    }

    /// With no plaintext, its base stands for this clone's work.
    fn check_base(&self, new: &Version, accept: Option<Verdict>) -> Result<()> {
        let id = &self.target.id;
        let Some(base) = dropped::unmerged(self.repo, self.target, new) else {
            return Ok(());
        };
        let verdict = judge(new, Some(&base));
        let error = refusal(verdict, new, &base);
        if verdict == Verdict::Forked && accept != Some(verdict) {
            return Err(error);
        }
        warning!("{id}: {error}; `tgstate history` lists that one");
        Ok(())
    }

    fn plan_ledger(&mut self, new: &Version, verdict: Verdict, how: WriteOptions) -> Result<()> {
        if how.ledger == LedgerUpdate::Leave {
            return Ok(());
        }
        let enters = how.ledger == LedgerUpdate::Enter;
        match self.check_ledger(new, how.accept) {
            Ok(None) if enters => self.change_ledger(LedgerChange::Enter(new.clone())),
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

    /// Where runs have used Vault's lock on the stack: takes it, checks that no run left a later state, and plans to
    /// leave word there of where the state went. Vault is no condition for a migration, so without it the move goes on.
    pub fn announce_move(&mut self, state: &Version) -> Result<()> {
        let (repo, id) = (self.repo, &self.target.id);
        let take = || match repo.journal.fetch(&id.stack)? {
            Some(lock) if lock.is_unused() => Ok(None),
            Some(_) if !repo.dry_run => {
                repo.journal.try_lock(&id.stack)?;
                repo.journal.read(&id.stack)
            }
            lock => Ok(lock),
        };
        let lock = match repo.checkout.lock_timeout.wait(take) {
            Err(error) if !matches!(error.kind, Kind::Locked | Kind::Refused(_)) => {
                warning!("going on without Vault's lock: {error}");
                None
            }
            taken => taken?,
        };
        let Some(lock) = lock else { return Ok(()) };
        self.holds_journal = true;
        if let Some(latest @ Latest::State(..)) = lock.latest.get(&id.workspace) {
            check_journal(id, latest, Some(state))?;
        }
        self.plan.latest = Some(match self.target.address.path() {
            Some(_) => Latest::of(state),
            None => Latest::Moved(state.serial),
        });
        Ok(())
    }

    /// Tells other clones of a new version of an encrypted file. It is stored whether or not they can be told.
    fn announce(&self, written: &Version, overrides: bool) {
        let (repo, id) = (self.repo, &self.target.id);
        if repo.dry_run || self.target.address.is_remote() || self.target.stack.is_none() {
            return;
        }
        let replaces = |old: &Latest| overrides || check_journal(id, old, Some(written)).is_ok();
        if let Err(error) = repo.journal.announce(id, Latest::of(written), replaces) {
            warning!("{id}: the lock in Vault does not name this version: {error}");
        }
    }

    fn release_journal(&mut self) {
        if std::mem::take(&mut self.holds_journal)
            && let Err(error) = self.repo.journal.release(&self.target.id.stack)
        {
            warning!("{error}");
        }
    }

    /// Plans to keep a copy of what an address holds, and then to remove it with the engines' backups beside it.
    pub fn remove(&mut self, address: &Address, why: Removal<'_>) -> Result<()> {
        let (repo, target) = (self.repo, self.target);
        let found = self.reader.read(address)?;
        if found.is_nothing() {
            return Ok(());
        }
        let is_stored = *address == target.address;
        let is_alias =
            !is_stored && address.is_remote() && recorded::is_own(repo, target, address)?;
        let is_proved = match why {
            Removal::ContainedIn(newer) => {
                let stored = self.reader.state()?.unwrap_or_else(|| newer.clone());
                let contains = |outer, inner| ancestry::contains(repo, target, outer, inner);
                let is_spare = found.version().is_none_or(|copy| contains(newer, copy));
                !is_stored && is_spare && contains(&stored, newer)
            }
            Removal::NamedByUser => true,
        };
        if is_alias || !is_proved {
            let error = error!("{address} is not shown to be a spare copy, and was left");
            return Err(error.refused(Problem::Forked));
        }
        if found.real().is_some_and(|copy| copy.encrypted.is_none()) {
            repo.encryption.copy_recipients(target)?;
        }
        if let Some(path) = address.path() {
            let backups = engine::backups(&repo.checkout.path(path))?;
            self.plan.engine_backups.extend(backups);
        }
        self.plan.is_final |= matches!(why, Removal::NamedByUser);
        self.plan.removals.push((address.clone(), found));
        Ok(())
    }

    /// Plans to remove the plaintext of the encrypted state, with all backups but the `spared` ones.
    pub fn remove_plaintext(&mut self, spared: &[PathBuf]) -> Result<()> {
        let (stored, target) = (self.reader.stored()?, self.target);
        let (Some(stored), Some(address)) = (stored.version(), target.address.plaintext()) else {
            return Ok(());
        };
        if let Some(file) = &stored.encrypted
            && let Err(error) = file.check_access(&self.repo.encryption.keyring)
        {
            return Err(error.within("the plaintext stays, since you could not get it back"));
        }
        self.remove(&address, Removal::ContainedIn(stored))?;
        let backups = &mut self.plan.engine_backups;
        backups.retain(|file| !spared.contains(file));
        // Terragrunt copies the stack's folder into its cache, with any state that lies in it.
        if let Some(stack) = &target.stack
            && let Ok(inside) = target.plaintext.strip_prefix(&stack.dir)
        {
            for copy in stack.cache_dirs()?.iter().map(|dir| dir.join(inside)) {
                backups.extend(engine::backups(&copy)?);
                backups.extend(copy.exists().then_some(copy));
            }
        }
        Ok(())
    }

    /// The same for the empty file that an engine leaves where it had no state to write.
    pub fn remove_empty_plaintext(&mut self, spared: &[PathBuf]) -> Result<()> {
        if let (Some(address), Found::Empty(_)) =
            (self.target.address.plaintext(), self.reader.plaintext()?)
        {
            self.remove(&address, Removal::NamedByUser)?;
        }
        self.plan
            .engine_backups
            .retain(|file| !spared.contains(file));
        Ok(())
    }

    /// Plans to keep backups that an engine has made, and to remove them.
    pub fn remove_backups(&mut self, files: Vec<PathBuf>) {
        self.plan.engine_backups.extend(files);
    }

    /// Plans to keep a version that no write or removal would, such as a side of a git conflict.
    pub fn keep(&mut self, version: &Version, reason: Reason) {
        self.plan.kept.push((version.clone(), reason));
    }

    /// Plans to turn the bases of a state that has become a row into kept copies.
    pub fn retire_bases(&mut self) -> Result<()> {
        let (repo, target) = (self.repo, self.target);
        if target.address.is_remote()
            && !repo.dry_run
            && let Some(row) = self.reader.state()?
        {
            let bases = dropped::bases_of_row(repo, target, &row).into_iter();
            self.plan.bases.extend(bases.map(|(base, _)| base));
        }
        Ok(())
    }

    /// Keeps the plaintext, and any that is made later, from git and from other users.
    pub fn make_private(&self) -> Result<()> {
        let (repo, plaintext) = (self.repo, &self.target.plaintext);
        if repo.dry_run {
            return repo.checkout.check_ignorable(plaintext);
        }
        repo.stores(self.target).make_private(plaintext)
    }

    /// Carries out what is planned so far, and may then plan more. A dry run only asks the backends whether it could.
    pub fn commit(&mut self) -> Result<WriteResult> {
        let plan = std::mem::take(&mut self.plan);
        let is_final = plan.is_final;
        match self.carry_out(plan) {
            Err(error) if is_final && error.kind == Kind::Changed => Err(error.kind(Kind::Failed)),
            result => result,
        }
    }

    fn carry_out(&mut self, plan: Plan) -> Result<WriteResult> {
        let (repo, target, mut result) = (self.repo, self.target, WriteResult::default());
        for (version, reason) in &plan.kept {
            self.keep_now(version, *reason)?;
        }
        for (address, mut write) in plan.writes {
            if let Some((_, stored)) = &result.stored {
                write.new = stored.clone();
            }
            let written = self.write(&address, &write)?;
            result.wrote |= written.is_some();
            if let Some(written) = &written
                && address == target.address
                && (write.verdict != Verdict::Same || write.overrides)
            {
                self.announce(written, write.overrides);
            }
            let unchanged = write.old.version().cloned();
            let stored = written.or(unchanged).unwrap_or(write.new);
            self.reader.assume(&address, Ok(Found::of(stored.clone())));
            result.stored.get_or_insert((write.verdict, stored));
        }
        if let Some(change) = plan.ledger {
            let removed: Vec<_> = plan.removals.iter().map(|(address, _)| address).collect();
            recorded::apply(repo, target, change, &removed)?;
        }
        if plan.latest.is_some() {
            repo.journal.publish(&target.id, plan.latest);
            self.release_journal();
        }
        if !plan.removals.is_empty() && !repo.dry_run {
            repo.ledger.save(&repo.checkout)?;
            repo.last_writes.save()?;
        }
        for file in &plan.engine_backups {
            if repo.dry_run || self.remove_engine_backup(file)? {
                result.removed.push(repo.checkout.show(file));
            }
        }
        for (address, found) in &plan.removals {
            self.keep_and_remove(address, found)?;
            self.reader.assume(address, Ok(Found::Nothing));
            result.removed.push(address.to_string());
        }
        plan.bases.iter().try_for_each(Base::remove)?;
        Ok(result)
    }

    fn keep_now(&self, version: &Version, reason: Reason) -> Result<()> {
        if self.repo.dry_run {
            return Ok(());
        }
        self.repo.stores(self.target).keep(version, reason)
    }

    fn write(&mut self, address: &Address, write: &Write) -> Result<Option<Version>> {
        let (stores, backend) = (self.repo.stores(self.target), self.reader.backend(address));
        if self.repo.dry_run {
            return Ok(backend.plan(write)?.then(|| write.new.clone()));
        }
        let keep = || match write.old.version() {
            Some(old) if write.overrides => stores.keep(old, Reason::Overridden),
            Some(old) => stores.keep(old, Reason::Advanced),
            None => Ok(()),
        };
        backend.write(write, &keep)
    }

    fn keep_and_remove(&mut self, address: &Address, found: &Found) -> Result<()> {
        if self.repo.dry_run {
            return Ok(());
        }
        let is_encrypted_beside = self.target.stack.is_some() && self.target.is_plaintext(address);
        if let Some(version) = found.version()
            && !is_encrypted_beside
        {
            self.keep_now(version, Reason::Overridden)?;
        }
        self.reader.backend(address).remove(found)
    }

    /// Returns whether the file could be kept, and so is gone.
    fn remove_engine_backup(&self, file: &Path) -> Result<bool> {
        let kept = self.repo.stores(self.target).kept();
        match self.repo.encryption.open_file(file) {
            Ok(version) if !kept.has(version.id())? => self.keep_now(&version, Reason::Advanced)?,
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
        self.release_journal();
    }
}
