//! `decrypt`: write a Tier 0 state's plaintext.

use super::{Entry, Job, Report, absent};
use crate::error::Result;
use crate::state::Verdict;
use crate::store::{Door, Intent, Recording, Slot};

pub fn decrypt(job: Job<'_>) -> Report {
    let job = job.only_tier(0);
    job.each_local_slot(|slot, entry| decrypt_slot(slot, entry, job.accept))
}

pub(super) fn decrypt_slot(
    slot: &Slot<'_>,
    entry: &mut Entry,
    accept: Option<Verdict>,
) -> Result<()> {
    let mut door = Door::open(slot)?;
    let sealed = door.read(&slot.sealed())?;
    let Some(stored) = sealed.incoming()? else {
        let plain = door.read(&slot.plain())?;
        let Some(plaintext) = plain.current() else {
            return absent(slot, entry);
        };
        entry.describe(plaintext);
        (entry.outcome, entry.hint) = (
            "unencrypted",
            Some(format!("run {}", slot.command("encrypt", ""))),
        );
        return door.protect(&slot.plaintext_path());
    };
    entry.describe(stored);
    // Only an override touches the ledger, which is a tracked file.
    let recording = if accept.is_some() && slot.entry()?.is_some() {
        Recording::Enter
    } else {
        Recording::Leave
    };
    let receipt = door.write(
        &slot.plain(),
        stored,
        Intent {
            accept,
            recording,
            ..Intent::default()
        },
    );
    entry.conclude(
        &receipt.map_err(|error| slot.with_cure(error, "decrypt"))?,
        "decrypted",
    );
    Ok(())
}
