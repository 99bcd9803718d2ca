//! `encrypt` and `rekey`: write a Tier 0 state's encrypted file.

use std::path::PathBuf;

use super::commit::UPDATE;
use super::{Entry, Job, Report, absent};
use crate::error::Result;
use crate::store::{Door, Found, Intent, Recording, Refresh, Slot};

pub fn encrypt(job: Job<'_>, remove: bool) -> Report {
    let job = job.only_tier(0);
    let intent = Intent {
        accept: job.accept,
        recording: Recording::Enter,
        refresh: Refresh::Recipients,
        from_plaintext: true,
        rollback: false,
    };
    let report =
        job.each_local_slot(|slot, entry| encrypt_slot(slot, entry, intent, remove.then_some(&[])));
    job.committing(report, UPDATE)
}

/// With `remove`, the plaintext and its backups go afterwards, but for the backups listed.
pub(super) fn encrypt_slot(
    slot: &Slot<'_>,
    entry: &mut Entry,
    mut intent: Intent,
    remove: Option<&[PathBuf]>,
) -> Result<()> {
    let mut door = Door::open(slot)?;
    let plain = door.read(&slot.plain())?;
    let cure = |error| slot.with_cure(error, "encrypt");
    let Some(plaintext) = plain.incoming().map_err(|error| {
        error.hint(format!(
            "run {} to get the state back",
            slot.command("decrypt", "")
        ))
    })?
    else {
        // Without a plaintext, a key is needed only where the recipients must change.
        if let Some(listed) = slot.listed_recipients()?
            && listed == slot.recipients()?
            && slot.entry()?.is_some()
        {
            slot.check_reaches_git()?;
            entry.outcome = "same";
            return Ok(());
        }
        let sealed = door.read(&slot.sealed())?;
        let Some(stored) = sealed.incoming()? else {
            return absent(slot, entry);
        };
        entry.conclude(
            &door
                .write(
                    &slot.sealed(),
                    stored,
                    Intent {
                        from_plaintext: false,
                        ..intent
                    },
                )
                .map_err(cure)?,
            "encrypted",
        );
        return Ok(());
    };
    entry.describe(plaintext);
    door.protect(&slot.plaintext_path())?;
    // The plaintext may be the only copy with all the digits that stock sops rounded.
    if remove.is_some()
        && let Ok(Found::State(stored)) = door.read(&slot.sealed())
        && plaintext.is_more_exact_than(&stored)
    {
        intent.refresh = Refresh::Always;
    }
    let receipt = door
        .write(&slot.sealed(), plaintext, intent)
        .map_err(cure)?;
    entry.conclude(&receipt, "encrypted");
    if let Some(spared) = remove {
        door.remove_plaintext(&receipt, spared)?;
        entry.remark("plaintext removed".into());
    }
    Ok(())
}

pub fn rekey(job: Job<'_>) -> Report {
    let report =
        job.each_stack(|stack| Ok(job.each_of(stack, &job.file_workspaces(stack)?, rekey_slot)));
    job.committing(report, "rekey encrypted state")
}

fn rekey_slot(slot: &Slot<'_>, entry: &mut Entry) -> Result<()> {
    let mut door = Door::open(slot)?;
    let sealed = door.read(&slot.sealed())?;
    let Some(stored) = sealed.incoming()? else {
        return absent(slot, entry);
    };
    let receipt = door.write(
        &slot.sealed(),
        stored,
        Intent {
            refresh: Refresh::Rekey,
            ..Intent::default()
        },
    )?;
    entry.conclude(&receipt, "rekeyed");
    let listed = |version: &crate::store::Version| {
        version
            .sealed
            .as_ref()
            .map(|sealed| sealed.envelope.recipients())
    };
    let after = listed(&receipt.stored)
        .filter(|_| !slot.repo.options.dry_run)
        .map_or_else(|| slot.recipients(), Ok)?;
    for (verb, names) in listed(stored).iter().flat_map(|before| {
        [
            ("gained", after.beyond(before)),
            ("lost", before.beyond(&after)),
        ]
    }) {
        if !names.is_empty() {
            entry.remark(format!("{verb} access: {}", names.join(", ")));
        }
    }
    Ok(())
}
