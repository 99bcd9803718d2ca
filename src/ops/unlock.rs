//! `unlock`: end whoever really holds a stack's lock, and confirm that it is free.

use std::sync::Mutex;
use std::time::Duration;

use super::{Entry, Job, Report};
use crate::error::{Error, Result, error};
use crate::store::{Place, Slot};
use crate::threads::{LockTimeout, lock};

/// Shows a question to the user, and tells whether they agree.
pub type Confirm<'a> = &'a (dyn Fn(&str) -> Result<bool> + Sync);

pub fn unlock(job: &Job<'_>, clear_serial: bool, confirm: Confirm<'_>) -> Result<Report> {
    if job.stacks.len() > 1 {
        job.require_named("unlock")?;
    }
    let terminal = Mutex::new(());
    Ok(job.each_slot(|slot, entry| {
        let _one_question_at_a_time = lock(&terminal);
        let agree = |entry: &mut Entry, what: String, warning: &str| {
            entry.remark(what.clone());
            entry.outcome = "unlocked";
            if slot.repo.options.dry_run {
                return Ok(false);
            }
            let declined = || error!("nothing was unlocked").refused("declined");
            confirm(&format!(
                "the lock of {}: {what}. {warning}",
                slot.stack.name()
            ))?
            .then_some(true)
            .ok_or_else(declined)
        };
        entry.outcome = "free";
        // The kernel frees these with their process, so their holder is alive, and its other locks must stand too.
        if let Some(holder) = crate::fs::state_holder(&slot.plaintext_path()).or_else(|| {
            slot.repo
                .lock_holder(&slot.stack.dir)
                .filter(|_| slot.stack.tier() == Some(0))
        }) {
            return Err(Error::locked("the state", holder)
                .hint("that process is alive on this machine; stop it"));
        }
        match slot.home() {
            Place::Row(table) => unlock_row(slot, &table, entry, &agree),
            _ => unlock_vault(job, slot, entry, clear_serial, &agree),
        }
    }))
}

type Agree<'a> = &'a dyn Fn(&mut Entry, String, &str) -> Result<bool>;

fn unlock_row(
    slot: &Slot<'_>,
    table: &crate::pg::Table,
    entry: &mut Entry,
    agree: Agree<'_>,
) -> Result<()> {
    let server = slot.server()?;
    let holders = server.holders(table, &slot.workspace)?;
    for holder in &holders {
        let warning = "Ending that session does not stop its program, which may still write without the lock: stop it first.";
        if agree(entry, format!("held by {holder}"), warning)? {
            server.terminate(holder)?;
        }
    }
    if holders.is_empty() || slot.repo.options.dry_run {
        return Ok(());
    }
    // A session takes a moment to end.
    LockTimeout::new(Duration::from_secs(5)).wait(|| {
        server
            .holders(table, &slot.workspace)?
            .first()
            .map_or(Ok(()), |holder| Err(Error::locked("the row", holder)))
    })
}

fn unlock_vault(
    job: &Job<'_>,
    slot: &Slot<'_>,
    entry: &mut Entry,
    clear_serial: bool,
    agree: Agree<'_>,
) -> Result<()> {
    let Some(mut lock) = super::marks::read(slot).transpose()? else {
        return Ok(());
    };
    let mut change = false;
    if let Some(holder) = &lock.holder {
        change |= agree(
            entry,
            format!("held by {holder}"),
            "If that run is still applying, another can fork the state.",
        )?;
    }
    // The lock may know of workspaces that this clone does not.
    let known = job.workspaces(slot.stack, false)?;
    for (workspace, mark) in lock.marks.clone().into_iter().filter(|(name, _)| {
        *name == slot.workspace || !known.contains(name) && job.workspace.is_none()
    }) {
        let left = format!(
            "a run left serial {} in the workspace {workspace}",
            mark.serial
        );
        if clear_serial {
            change |= agree(
                entry,
                left,
                "Whatever it applied and never pushed will be unknown to the state.",
            )?;
            lock.marks.remove(&workspace);
        } else if workspace == slot.workspace {
            entry.hint = Some(format!("{left}; --clear-serial forgets it"));
        }
    }
    if change { lock.force_release() } else { Ok(()) }
}
