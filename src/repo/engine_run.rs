//! One state around one command: checked and prepared before it, and stored after it, however it ends.
//!
//! No transaction is open meanwhile, since the engine needs the file's lock.

use std::path::PathBuf;

use super::recorded::{self, LedgerChange};
use super::run_locks::READING;
use super::{Entry, LedgerUpdate, Outcome, Reader, Repo, Transaction, WriteOptions};
use super::{check, errored, working_copy};
use crate::backend::extend_history;
use crate::error::{Error, Result, error};
use crate::model::{Facts, Found, Purpose, Role, Version, errored_refusal};
use crate::notice::{note, warning};
use crate::pg::schema;
use crate::stack::Target;
use crate::state::LineageSerial;
use crate::vault::Latest;
use crate::{engine, fs};

/// How the state looked before the command. The default is that of a workspace which the command made.
#[derive(Clone, Default)]
pub struct EngineRun {
    pub state: Option<LineageSerial>,
    had_plaintext: bool,
    backups: Vec<PathBuf>,
    /// Who held the row's lock.
    holder: Option<String>,
}

impl EngineRun {
    /// Refuses unless the engine will see the right state and its result can be stored, then decrypts.
    pub fn prepare(repo: &Repo, target: &Target, to: Purpose, entry: &mut Entry) -> Result<Self> {
        let state = |facts: &Facts| facts.state().map(|state| state.lineage_serial());
        let mut before = Self::default();
        if target.address.is_remote() {
            before.state = state(&check(&mut Reader::unlocked(repo, target), to)?);
            before.holder = holder(repo, target);
            return Ok(before);
        }
        let mut transaction = Transaction::begin(repo, target)?;
        let facts = check(&mut transaction.reader, to)?;
        let stored = facts.version(Role::Stored);
        let file = stored.and_then(|stored| stored.encrypted.as_deref());
        match &facts.recipients {
            Some(recipients) if repo.dry_run => repo.encryption.check_key(recipients, file)?,
            Some(recipients) => drop(repo.encryption.key(recipients, file)?),
            None => {}
        }
        transaction.make_private()?;
        before.state = state(&facts);
        before.had_plaintext = facts.version(Role::Plaintext).is_some();
        before.backups = engine::backups(&target.plaintext)?;
        if let Some(stored) = stored
            && facts.needs_decrypt()
        {
            working_copy::decrypt(&mut transaction, stored, None, entry)?;
        }
        Ok(before)
    }

    /// Removes a plaintext that was made for a command which only read it, or never started, unless another run uses it.
    pub fn undo(&self, repo: &Repo, target: &Target, entry: &mut Entry) -> Result<()> {
        if self.had_plaintext || target.address.is_remote() {
            return Ok(());
        }
        let (id, dir) = (&target.id, repo.stack_dir(target));
        let lock = repo.checkout.try_lock(&dir);
        if lock.is_err() || repo.checkout.lock_holder(&dir.join(READING)).is_some() {
            note!("{id}: another run is using the plaintext, so it stays");
            return Ok(());
        }
        self.store_file(repo, target, entry)
    }

    /// Stores what the command changed, and leaves no plaintext that was not there before.
    pub fn finish(&self, repo: &Repo, target: &Target, code: u8, entry: &mut Entry) -> Result<()> {
        if !target.address.is_remote() {
            self.store_file(repo, target, entry)?;
        }
        if let Some(address) = errored(repo, target)?.pop() {
            let file = repo.file(&address).unwrap_or_default();
            repo.stores(target).make_private(&file)?;
            return Err(errored_refusal(&target.id, &address));
        }
        // The engine's own message describes the caller. A session that held the lock throughout is why it failed.
        if let (Some(before), 1) = (&self.holder, code)
            && holder(repo, target) == self.holder
        {
            let hint = format!("if that run is dead, {}", target.id.run("unlock", ""));
            return Err(Error::locked("the row", before).hint(hint));
        }
        if target.address.is_remote() && recorded::entry(repo, target)?.is_none() {
            self.record_row(repo, target, entry)?;
        }
        Ok(())
    }

    fn store_file(&self, repo: &Repo, target: &Target, entry: &mut Entry) -> Result<()> {
        entry.outcome = Outcome::Same;
        let stays = |error: Error| {
            let file = repo.checkout.show(&target.plaintext);
            let error = error.within(format!("the state is not encrypted, and stays in {file}"));
            error.or_hint(format!("mend that, then {}", target.id.run("encrypt", "")))
        };
        let mut transaction = Transaction::begin(repo, target).map_err(stays)?;
        let Some(state) = self.read_result(&mut transaction.reader).map_err(stays)? else {
            return Ok(());
        };
        // Other clones must hear of it even if it cannot be encrypted.
        let now = state.lineage_serial();
        let has_not_fallen = |before| now.check_at_least(before).is_ok();
        if !state.is_placeholder() && self.state.as_ref().is_none_or(has_not_fallen) {
            let latest = Latest::State(now.clone());
            repo.journal.publish(&target.id, Some(latest));
        }
        // A run that changed nothing changes no tracked file.
        let mut options = WriteOptions::default();
        if self.had_plaintext || self.state != Some(now) {
            options.ledger = LedgerUpdate::Enter;
        }
        let to_remove = !self.had_plaintext;
        working_copy::encrypt(&mut transaction, &state, options, to_remove, entry)
            .map_err(stays)?;
        if to_remove {
            transaction.remove_plaintext(&self.backups)?;
            transaction.commit()?;
        }
        Ok(())
    }

    /// The plaintext that the command left, if there is one to store.
    fn read_result(&self, reader: &mut Reader<'_>) -> Result<Option<Version>> {
        let (repo, target) = (reader.repo, reader.target);
        repo.stores(target).make_private(&target.plaintext)?;
        let is_deleted = || !fs::present(&target.encrypted_file());
        match reader.plaintext()? {
            Found::State(state) => return Ok(Some(*state)),
            Found::Empty(_) if self.state.is_some() => {
                return Err(error!("the command left it empty").corrupt());
            }
            Found::Nothing if self.state.is_some() && is_deleted() => {
                repo.journal.publish(&target.id, None);
                repo.base(target).remove()?;
                let (id, retire) = (&target.id, target.id.run("retire", ""));
                warning!(
                    "{id}: the command deleted the state, which `tgstate history` still lists; if that was meant, {retire}"
                );
            }
            _ => {}
        }
        Ok(None)
    }

    fn record_row(&self, repo: &Repo, target: &Target, entry: &mut Entry) -> Result<()> {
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
}

fn holder(repo: &Repo, target: &Target) -> Option<String> {
    repo.backend(target, &target.address).holder().ok()?
}
