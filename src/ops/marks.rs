//! What the last holder of a stack's Vault lock left in it, which tells a clone that it has not pulled.

use crate::error::{Kind, Result, error};
use crate::notice::warning;
use crate::state::{LineageSerial, Verdict};
use crate::store::Slot;
use crate::vault::{Lock, MOVED, Marks};

/// The stack's Vault lock as it is now, if one is configured.
pub(super) fn read<'a>(slot: &Slot<'a>) -> Option<Result<Lock<'a>>> {
    slot.repo
        .config
        .vault
        .lock
        .as_ref()
        .map(|pattern| slot.repo.vault.read_lock(&pattern.fill(&slot.stack.path)))
}

pub(super) fn check(slot: &Slot<'_>, marks: &Marks, state: Option<&LineageSerial>) -> Result<()> {
    let Some(mark) = marks.get(&slot.workspace) else {
        return Ok(());
    };
    let Some(verdict) = state.map_or(Some(Verdict::Behind), |state| mark.objection(state)) else {
        return Ok(());
    };
    let ours = state.map_or("no state".into(), |state| {
        format!("serial {} of lineage {}", state.serial, state.lineage)
    });
    let error = if mark.lineage == MOVED {
        error!("another clone has moved this state to PostgreSQL").refused("behind")
    } else {
        error!(
            "the last run left serial {} of lineage {}, and this clone has {ours}",
            mark.serial, mark.lineage
        )
        .refused(verdict.name())
    };
    Err(error.hint(format!(
        "run `git pull`; if that will never be pushed, run {}",
        slot.command("unlock", "--clear-serial")
    )))
}

/// Moves a state under the Vault lock, where runs have used one, and leaves word of where it went. Vault is no
/// condition for a migration, so without it the move goes on.
pub(super) fn moving<T>(
    slot: &Slot<'_>,
    state: LineageSerial,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if slot.repo.options.dry_run {
        return work();
    }
    let acquire = || match read(slot).transpose()? {
        Some(mut lock) if !lock.is_unused() => lock.acquire().map(|()| Some(lock)),
        _ => Ok(None),
    };
    let mut lock = match slot.repo.patience.wait(acquire) {
        Ok(Some(lock)) => lock,
        Ok(None) => return work(),
        Err(error) if error.kind == Kind::Locked => return Err(error),
        Err(error) => {
            warning!("going on without Vault's lock: {error}");
            return work();
        }
    };
    let was_moved = lock
        .marks
        .get(&slot.workspace)
        .is_some_and(|mark| mark.lineage == MOVED);
    let result = if was_moved {
        Ok(())
    } else {
        check(slot, &lock.marks, Some(&state))
    }
    .and_then(|()| work());
    if result.is_ok() {
        let lineage = if slot.stack.tier() == Some(1) {
            MOVED.into()
        } else {
            state.lineage
        };
        lock.marks
            .insert(slot.workspace.clone(), LineageSerial { lineage, ..state });
    }
    if let Err(error) = lock.keep(false) {
        warning!("{}: {error}", slot.stack.path);
    }
    result
}
