//! After the command: store what it changed, and leave no plaintext that was not there before.

use super::{Before, Locks, Run, holder};
use crate::error::{Error, Result, error};
use crate::fs;
use crate::notice::warning;
use crate::ops::{Entry, add_new, encrypt};
use crate::stack::Stack;
use crate::store::{self, Door, Found, Intent, Place, Recording, Slot};
use crate::threads::lock;

impl Run<'_> {
    /// `code` is `None` if the command never started.
    pub(super) fn finish(
        &self,
        stack: &Stack,
        code: Option<u8>,
        locks: &Locks<'_>,
    ) -> Result<Vec<Entry>> {
        let ran = code.is_some();
        let (job, dependency) = (&self.job, self.is_dependency(stack));
        let before = |slot: &Slot<'_>| {
            lock(&self.before)
                .get(&(stack.path.clone(), slot.workspace.clone()))
                .cloned()
        };
        if stack.tier() == Some(1) {
            if dependency || !ran {
                return Ok(Vec::new());
            }
            // The command has its own word on a database that is down; a state in a file is what must not go unsaid.
            let workspaces = job
                .repo
                .workspaces(stack, None, true)
                .or_else(|_| job.repo.workspaces(stack, None, false))?;
            return Ok(job.each_of(stack, &workspaces, |slot, entry| {
                finish_row(
                    slot,
                    entry,
                    before(slot).unwrap_or_default(),
                    code == Some(1),
                )
            }));
        }
        let _reading = if dependency {
            let Some(guard) = locks.reclaim(stack) else {
                return Ok(Vec::new());
            };
            Some(guard)
        } else {
            None
        };
        let mut workspaces = job.workspaces(stack, false)?;
        add_new(&mut workspaces, locks.marks(stack).into_keys());
        Ok(job.each_of(stack, &workspaces, |slot, entry| {
            entry.outcome = "same";
            // A workspace that was not prepared is new, unless the command never started.
            let Some(before) = before(slot).or_else(|| ran.then(Before::default)) else {
                return Ok(());
            };
            if before.had_plaintext && (dependency || !ran) {
                return Ok(());
            }
            finish_file(slot, entry, &before, ran.then_some(locks))?;
            if ran { check_errored(slot) } else { Ok(()) }
        }))
    }
}

/// With `locks`, leaves word of the state in Vault's lock, even if it cannot be encrypted.
fn finish_file(
    slot: &Slot<'_>,
    entry: &mut Entry,
    before: &Before,
    locks: Option<&Locks<'_>>,
) -> Result<()> {
    let path = slot.plaintext_path();
    let found = Door::open(slot)
        .and_then(|mut door| door.protect(&path).and_then(|()| door.read(&slot.plain())));
    let kept = |error: Error| {
        let again = format!("mend that, then run {}", slot.command("encrypt", ""));
        error
            .within(format_args!(
                "the state is not encrypted, and stays in {}",
                slot.repo.show(&path)
            ))
            .or_hint(again)
    };
    let state = match found.map_err(kept)? {
        Found::State(state) => state,
        Found::Empty(_) if before.state.is_some() => {
            return Err(kept(error!("the command left it empty").corrupt()));
        }
        Found::Nothing
            if before.state.is_some() && !slot.sealed().file().is_some_and(fs::present) =>
        {
            locks.iter().for_each(|locks| locks.set_mark(slot, None));
            Door::open(slot)?.keep_deleted()?;
            warning!(
                "{}: the command deleted the state, which `tgstate history` still lists; if that was meant, run {}",
                slot.stack.path,
                slot.command("retire", "")
            );
            return Ok(());
        }
        Found::Empty(_) | Found::Nothing => return Ok(()),
    };
    if !state.is_placeholder()
        && before
            .state
            .as_ref()
            .is_none_or(|floor| floor.objection(&state.lineage_serial()).is_none())
    {
        locks
            .iter()
            .for_each(|locks| locks.set_mark(slot, Some(state.lineage_serial())));
    }
    // A run that changed nothing changes no tracked file.
    let recording = if before.state == Some(state.lineage_serial()) && !before.had_plaintext {
        Recording::Leave
    } else {
        Recording::Enter
    };
    drop(state);
    let intent = Intent {
        recording,
        from_plaintext: true,
        ..Intent::default()
    };
    let result = encrypt::encrypt_slot(
        slot,
        entry,
        intent,
        (!before.had_plaintext).then_some(&before.backups),
    );
    entry.detail = None;
    result.map_err(|error| {
        if entry.outcome == "encrypted" {
            error
        } else {
            kept(error)
        }
    })
}

fn finish_row(slot: &Slot<'_>, entry: &mut Entry, before: Before, failed: bool) -> Result<()> {
    check_errored(slot)?;
    // The engine's own message describes the caller. A session that held the lock throughout is why it failed.
    if failed
        && before.holder.is_some()
        && let Some(holder) = holder(slot).filter(|holder| Some(holder.pid) == before.holder)
    {
        return Err(Error::locked("the row", holder).hint(format!(
            "if that run is dead, run {}",
            slot.command("unlock", "")
        )));
    }
    if slot.entry()?.is_some() {
        return Ok(());
    }
    let found = slot
        .read(&slot.home())
        .map_err(|error| error.within("the state could not be entered in the ledger"))?;
    if let Some(state) = found
        .current()
        .filter(|state| !state.is_placeholder() && before.state != Some(state.lineage_serial()))
    {
        slot.enter(state)?;
        entry.describe(state);
        entry.outcome = "recorded";
        if let (Place::Row(table), server) = (slot.home(), slot.server()?) {
            store::extend_history(&server, &table, &server.catalog(&table)?);
        }
    }
    Ok(())
}

fn check_errored(slot: &Slot<'_>) -> Result<()> {
    let Some(file) = slot.errored()?.pop() else {
        return Ok(());
    };
    fs::make_private(&file)?;
    slot.repo.hide(&file)?;
    Err(slot.errored_refusal(&file))
}
