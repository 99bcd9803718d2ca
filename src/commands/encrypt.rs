//! `encrypt`: write a Tier 0 state's encrypted file.

use super::options::{Accept, Committing, Stacks};
use crate::error::Result;
use crate::records::{Encryption, Reencrypt};
use crate::repo::{
    Entry, LedgerUpdate, Outcome, Repo, Report, Transaction, UPDATE, WriteOptions, checks,
    working_copy,
};
use crate::stack::Target;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tgstate encrypt vault --remove --commit")]
pub struct Args {
    /// Delete the plaintext and its backups once the result is proved
    #[arg(long)]
    remove: bool,
    #[command(flatten)]
    stacks: Stacks,
    #[command(flatten)]
    accept: Accept,
    #[command(flatten)]
    writing: Committing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let mut options = WriteOptions::new(args.accept.verdict(&args.stacks)?, LedgerUpdate::Enter);
    options.reencrypt = Reencrypt::Recipients;
    let selection = args.stacks.select(repo)?;
    let report =
        selection.each_file(|target, entry| encrypt(repo, target, options, args.remove, entry));
    Ok(args.writing.finish(repo, report, UPDATE))
}

fn encrypt(
    repo: &Repo,
    target: &Target,
    options: WriteOptions,
    remove: bool,
    entry: &mut Entry,
) -> Result<()> {
    let mut transaction = Transaction::begin(repo, target)?;
    let found = transaction.reader.plaintext()?;
    let get_back = || target.id.run("decrypt", "") + " to get the state back";
    let Some(plaintext) = found.not_empty().map_err(|error| error.hint(get_back()))? else {
        return update_recipients(&mut transaction, options, entry);
    };
    transaction.make_private()?;
    working_copy::encrypt(&mut transaction, plaintext, options, remove, entry)?;
    if remove {
        transaction.remove_plaintext(&[])?;
        entry.removed = transaction.commit()?.removed;
    }
    Ok(())
}

/// Without a plaintext, a key is needed only where the recipients or the ledger must change.
fn update_recipients(
    transaction: &mut Transaction<'_>,
    options: WriteOptions,
    entry: &mut Entry,
) -> Result<()> {
    let (repo, target) = (transaction.reader.repo, transaction.reader.target);
    if let Some(listed) = Encryption::listed_recipients(target)?
        && listed == repo.encryption.recipients(target)?
        && repo.ledger.entry(&target.id)?.is_some()
    {
        entry.outcome = Outcome::Same;
        return checks::check_reaches_git(repo, target);
    }
    match transaction.reader.stored()?.not_empty()? {
        Some(stored) => working_copy::encrypt(transaction, stored, options, false, entry),
        None => working_copy::absent(&mut transaction.reader, entry),
    }
}
