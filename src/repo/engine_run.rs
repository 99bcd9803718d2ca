//! One state around one command: checked and prepared before it, and stored after it, however it ends.
//!
//! No transaction is open meanwhile, since the engine needs the file's lock.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::loan::Loan;
use super::recorded::{self, LedgerChange};
use super::{Entry, LedgerUpdate, Outcome, Repo, Transaction, WriteOptions};
use super::{check, errored, gather, working_copy};
use crate::backend::extend_history;
use crate::error::{Error, Problem, Result, error};
use crate::model::{Facts, Found, Purpose, Role, Version, errored_refusal, first_blocking, health};
use crate::notice::warning;
use crate::pg::schema;
use crate::records::Reason;
use crate::stack::Target;
use crate::state::LineageSerial;
use crate::vault::Latest;
use crate::{engine, env, fs};

/// Tells the later steps of a pipeline that `bootstrap` has prepared them.
pub const BOOTSTRAPPED: &str = "TGSTATE_BOOTSTRAPPED";

/// Tells the calls below an engine that may write which plaintext is that engine's.
pub const WRITING: &str = "TGSTATE_WRITING";

/// What a command does with a state.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// It may read it at some time, and holds no lock meanwhile.
    Dependency,
    /// It reads it, beside other readers.
    Read,
    Write,
}

/// Who encrypts a plaintext after the command.
#[derive(PartialEq)]
enum Storing {
    Here,
    LeftToCallAbove,
    LeftToUser,
}

pub struct EngineRun<'a> {
    repo: &'a Repo,
    pub target: Target,
    pub access: Access,
    storing: Storing,
    /// The rest is how the state looked before the command.
    pub state: Option<LineageSerial>,
    is_empty: bool,
    /// The encrypted state, which need not be decrypted again while its file is the same. A `run` has too many to hold.
    stored: Option<Version>,
    /// The engines' backups that are the user's, with their times.
    backups: Vec<(PathBuf, Option<SystemTime>)>,
    /// Who held the row's lock.
    holder: Option<String>,
}

impl<'a> EngineRun<'a> {
    /// Until it is prepared, that of a workspace which the command has made.
    pub fn new(repo: &'a Repo, target: &Target, access: Access) -> Self {
        Self {
            repo,
            target: target.clone(),
            access,
            storing: Storing::Here,
            state: None,
            is_empty: true,
            stored: None,
            backups: Vec::new(),
            holder: None,
        }
    }

    /// Refuses unless the engine will see the right state and its result can be stored, then decrypts.
    pub fn prepare(
        repo: &'a Repo,
        target: &Target,
        access: Access,
        entry: &mut Entry,
    ) -> Result<Self> {
        let mut run = Self::new(repo, target, access);
        run.make_ready(entry).map(|()| run)
    }

    fn make_ready(&mut self, entry: &mut Entry) -> Result<()> {
        let (repo, target) = (self.repo, &self.target.clone());
        let mut purpose = Purpose::Read;
        if self.access == Access::Write {
            purpose = Purpose::Write;
        }
        if target.address.is_remote() {
            let mut transaction = Transaction::outside(repo, target);
            let facts = check(&mut transaction.reader, purpose)?;
            // The row has all that the base has, which no later call need prove again.
            if facts.version(Role::Leftover).is_none() {
                transaction.retire_bases()?;
                let _ = transaction.commit();
            }
            self.remember(&facts);
            if self.access != Access::Dependency {
                self.holder = self.row_holder();
            }
            return Ok(());
        }
        // A provisioner reads the state that the engine above it is writing, as it is.
        if self.access != Access::Write
            && env::var(WRITING).is_some_and(|file| target.plaintext == Path::new(file))
        {
            self.storing = Storing::LeftToCallAbove;
            return Ok(());
        }
        let loan = Loan::of(repo, target);
        let _turn = loan.take_turn()?;
        let mut transaction = Transaction::begin(repo, target)?;
        let facts = gather(&mut transaction.reader, purpose)?;
        let mut findings = health(&target.id, &facts);
        if !loan.is_open() && self.lacks_key_after_bootstrap(&facts) {
            self.storing = Storing::LeftToUser;
            findings.retain(|finding| finding.problem != Problem::Unreadable);
            return first_blocking(findings, Purpose::Read);
        }
        first_blocking(findings, purpose)?;
        let stored = facts.version(Role::Stored);
        let file = stored.and_then(|stored| stored.encrypted.as_deref());
        match &facts.recipients {
            Some(recipients) if repo.dry_run => repo.encryption.check_key(recipients, file)?,
            Some(recipients) => drop(repo.encryption.key(recipients, file)?),
            None => {}
        }
        transaction.make_private()?;
        self.remember(&facts);
        if repo.is_focused {
            self.stored = stored.cloned();
        }
        if !loan.is_open() {
            let backups = engine::backups(&target.plaintext)?.into_iter();
            self.backups = backups.map(with_time).collect();
        }
        loan.join(facts.version(Role::Plaintext).is_none())?;
        if let Some(stored) = stored
            && facts.needs_decrypt()
        {
            working_copy::decrypt(&mut transaction, stored, None, entry)?;
        }
        Ok(())
    }

    /// A pipeline may give its key only to the steps that run `bootstrap` and `encrypt`.
    fn lacks_key_after_bootstrap(&self, facts: &Facts) -> bool {
        let (None, Some(plaintext)) = (facts.version(Role::Stored), facts.version(Role::Plaintext))
        else {
            return false;
        };
        env::var(BOOTSTRAPPED).is_some()
            && self
                .repo
                .base(&self.target)
                .connects(&self.target.encrypted_file(), plaintext)
    }

    fn remember(&mut self, facts: &Facts) {
        self.state = facts.state().map(|state| state.lineage_serial());
        self.is_empty = !facts.state().is_some_and(|state| state.has_objects());
    }

    /// Keeps a copy of the state, ahead of a command that would drop it and leave none.
    pub fn keep(&self, reason: Reason) -> Result<()> {
        let mut transaction = Transaction::outside(self.repo, &self.target);
        let found = [
            transaction.reader.stored()?,
            transaction.reader.plaintext()?,
        ];
        let (stored, plaintext) = (found[0].real(), found[1].real());
        if let Some(version) = plaintext.or(stored) {
            transaction.keep(version, reason);
        }
        transaction.commit().map(drop)
    }

    /// Stores what the command changed, and removes the plaintext if it was lent and no other command uses it.
    ///
    /// `code` is `None` if the command never started.
    pub fn finish(&self, code: Option<u8>, entry: &mut Entry) -> Result<()> {
        let (repo, target) = (self.repo, &self.target);
        let has_run = code.is_some() && self.access != Access::Dependency;
        if !target.address.is_remote() {
            self.finish_file(has_run, entry)?;
        }
        if !has_run {
            return Ok(());
        }
        if let Some(address) = errored(repo, target)?.pop() {
            let file = repo.file(&address).unwrap_or_default();
            repo.stores(target).make_private(&file)?;
            return Err(errored_refusal(&target.id, &address));
        }
        if !target.address.is_remote() {
            return Ok(());
        }
        // The engine's own message describes the caller. A session that held the lock throughout is why it failed.
        if let (Some(before), Some(1)) = (&self.holder, code)
            && self.row_holder() == self.holder
        {
            let hint = format!("if that run is dead, {}", target.id.run("unlock", ""));
            return Err(Error::locked("the row", before).hint(hint));
        }
        if self.access == Access::Write && !recorded::is_entered(repo, target)? {
            self.record_row(entry)?;
        }
        Ok(())
    }

    fn finish_file(&self, has_run: bool, entry: &mut Entry) -> Result<()> {
        let (repo, target) = (self.repo, &self.target);
        let loan = Loan::of(repo, target);
        loan.leave();
        if self.storing == Storing::LeftToUser && self.access == Access::Write {
            warning!(
                "{}: this step has no key, so {} where there is one",
                target.id,
                target.id.run("encrypt", "")
            );
        }
        // A call that has outlived the command stores its own result.
        if self.storing != Storing::Here || repo.checkout.is_locked_below(&repo.stack_dir(target)) {
            return Ok(());
        }
        if !has_run && !loan.wait_to_end() {
            return Ok(());
        }
        let stays = |error: Error| {
            let file = repo.checkout.show(&target.plaintext);
            let error = error.within(format!("the state is not encrypted, and stays in {file}"));
            error.or_hint(format!("mend that, then {}", target.id.run("encrypt", "")))
        };
        let _turn = loan.take_turn().map_err(stays)?;
        let (mut transaction, ends) = (
            Transaction::begin(repo, target).map_err(stays)?,
            loan.can_end(),
        );
        if let Some(stored) = &self.stored
            && fs::read_text(&target.encrypted_file(), fs::STATE_LIMIT)
                .is_ok_and(|text| text.as_deref() == stored.ciphertext())
        {
            transaction
                .reader
                .assume(&target.address, Ok(Found::of(stored.clone())));
        }
        entry.outcome = Outcome::Same;
        self.store(&mut transaction, ends, entry).map_err(stays)?;
        let is_users = |file: &PathBuf| self.backups.contains(&with_time(file.clone()));
        let (users, made) = engine::backups(&target.plaintext)?
            .into_iter()
            .partition::<Vec<_>, _>(is_users);
        match transaction.reader.plaintext()? {
            Found::State(_) if ends => transaction.remove_plaintext(&users)?,
            Found::State(_) => transaction.remove_backups(made),
            _ if ends => transaction.remove_empty_plaintext(&users)?,
            _ => {}
        }
        transaction.commit()?;
        if ends {
            loan.end()?;
        }
        Ok(())
    }

    fn store(
        &self,
        transaction: &mut Transaction<'_>,
        to_remove: bool,
        entry: &mut Entry,
    ) -> Result<()> {
        let (repo, target) = (self.repo, &self.target);
        repo.stores(target).make_private(&target.plaintext)?;
        let state = match transaction.reader.plaintext()? {
            Found::State(state) => state,
            Found::Empty(_) if self.state.is_some() => {
                return Err(error!("the command left it empty").corrupt());
            }
            _ => return self.note_no_plaintext(transaction),
        };
        let stored = transaction.reader.stored().unwrap_or(Found::Nothing);
        let is_news = !stored
            .version()
            .is_some_and(|stored| stored.same_as(&state));
        // Other clones must hear of it even if it cannot be encrypted.
        if is_news || self.access == Access::Write {
            self.publish(&state);
        }
        // A command that changed nothing changes no tracked file.
        let mut options = WriteOptions::default();
        if is_news || self.access == Access::Write && !Loan::of(repo, target).is_open() {
            options.ledger = LedgerUpdate::Enter;
        }
        working_copy::encrypt(transaction, &state, options, to_remove, entry)
    }

    /// The command has encrypted the state itself, or deleted it.
    fn note_no_plaintext(&self, transaction: &mut Transaction<'_>) -> Result<()> {
        if self.access != Access::Write {
            return Ok(());
        }
        match transaction.reader.stored() {
            Ok(Found::State(stored)) => self.publish(&stored),
            Ok(Found::Nothing) if self.state.is_some() => {
                self.repo.journal.publish(&self.target.id, None);
                self.repo.base(&self.target).remove()?;
                self.note_deleted(transaction)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// For a command that may have deleted a workspace in Tier 1.
    pub fn notice_deleted_row(&self) -> Result<()> {
        let mut transaction = Transaction::outside(self.repo, &self.target);
        if self.state.is_some() && transaction.reader.stored()?.is_nothing() {
            self.note_deleted(&mut transaction)?;
        }
        Ok(())
    }

    /// A workspace with nothing in it is forgotten. Any other state stays in the ledger, which then misses it.
    fn note_deleted(&self, transaction: &mut Transaction<'_>) -> Result<()> {
        let id = &self.target.id;
        if self.is_empty && !id.is_default() {
            transaction.change_ledger(LedgerChange::Forget(None));
            return transaction.commit().map(drop);
        }
        let retire = id.run("retire", "");
        warning!(
            "{id}: the command deleted the state, which `tgstate history` still lists; if that was meant, {retire}"
        );
        Ok(())
    }

    fn publish(&self, state: &Version) {
        let (journal, id, now) = (&self.repo.journal, &self.target.id, state.lineage_serial());
        let has_fallen = self
            .state
            .as_ref()
            .is_some_and(|before| now.check_at_least(before).is_err());
        // A reader has no lock yet, and nor has a call whose `run` has ended.
        if !state.is_placeholder() && !has_fallen && journal.try_lock(&id.stack).is_ok() {
            journal.publish(id, Some(Latest::of(state)));
        }
    }

    fn record_row(&self, entry: &mut Entry) -> Result<()> {
        let (repo, target) = (self.repo, &self.target);
        let mut transaction = Transaction::outside(repo, target);
        let found = transaction.reader.stored();
        let found =
            found.map_err(|error| error.within("the state could not be entered in the ledger"))?;
        let has_changed = |state: &&Version| self.state != Some(state.lineage_serial());
        let Some(state) = found.real().filter(has_changed) else {
            return Ok(());
        };
        transaction.change_ledger(LedgerChange::Enter(state.clone()));
        transaction.commit()?;
        entry.describe(state);
        entry.outcome = Outcome::Recorded;
        if let Some(row) = target.address.as_row() {
            let server = repo.databases.server(&row.server)?;
            extend_history(&server, &row.table, &schema::catalog(&server, &row.table)?);
        }
        Ok(())
    }

    fn row_holder(&self) -> Option<String> {
        self.repo
            .backend(&self.target, &self.target.address)
            .holder()
            .ok()?
    }
}

fn with_time(file: PathBuf) -> (PathBuf, Option<SystemTime>) {
    let time = file.metadata().and_then(|meta| meta.modified());
    (file, time.ok())
}
