//! The two steps between a Tier 0 state's encrypted file and its plaintext, which several commands take.

use super::{Entry, LedgerUpdate, Outcome, Reader, Transaction, WriteOptions, check, recorded};
use crate::error::{Problem, Result};
use crate::model::{Direction, Found, Purpose, Version};
use crate::records::Reencrypt;
use crate::state::Verdict;

pub fn decrypt(
    transaction: &mut Transaction<'_>,
    stored: &Version,
    accept: Option<Verdict>,
    entry: &mut Entry,
) -> Result<()> {
    let (repo, target) = (transaction.reader.repo, transaction.reader.target);
    let Some(plaintext) = target.address.plaintext() else {
        return Ok(());
    };
    entry.describe(stored);
    let mut options = WriteOptions::new(accept, LedgerUpdate::Leave);
    // Only an override touches the ledger, which is a tracked file.
    if accept.is_some() && recorded::entry(repo, target)?.is_some() {
        options.ledger = LedgerUpdate::Enter;
    }
    let planned = transaction.put_at(&plaintext, stored, options);
    planned.map_err(|error| Direction::Decrypt.hint(&target.id, error))?;
    entry.conclude(transaction.commit()?, Outcome::Decrypted);
    Ok(())
}

/// With `to_remove`, the plaintext is about to go, so no digit may be left in it alone.
pub fn encrypt(
    transaction: &mut Transaction<'_>,
    state: &Version,
    mut options: WriteOptions,
    to_remove: bool,
    entry: &mut Entry,
) -> Result<()> {
    let target = transaction.reader.target;
    entry.describe(state);
    let found = transaction.reader.stored().unwrap_or(Found::Nothing);
    let has_more_digits = |stored: &Version| state.is_more_exact_than(stored);
    if to_remove && found.version().is_some_and(has_more_digits) {
        options.reencrypt = Reencrypt::Always;
    }
    let planned = transaction.put_at(&target.address, state, options);
    planned.map_err(|error| Direction::Encrypt.hint(&target.id, error))?;
    entry.conclude(transaction.commit()?, Outcome::Encrypted);
    Ok(())
}

/// What to make of a stack with no state: an error if anything says that there should be one.
pub fn absent(reader: &mut Reader<'_>, entry: &mut Entry) -> Result<()> {
    entry.outcome = Outcome::New;
    check(reader, Purpose::Read).map(drop)
}

pub fn note_unencrypted(plaintext: &Version, entry: &mut Entry) {
    entry.describe(plaintext);
    entry.outcome = Outcome::Problem(Problem::Unencrypted);
    entry.hint = Some(entry.id().run("encrypt", ""));
}
