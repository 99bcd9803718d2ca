//! `rekey`: encrypt each file again, under a new data key and for exactly the configured recipients.

use super::options::{Committing, Stacks};
use crate::error::Result;
use crate::model::{Address, Version};
use crate::records::Reencrypt;
use crate::repo::{
    Entry, LedgerUpdate, Listing, Outcome, Repo, Report, Transaction, WriteOptions, work_on,
    working_copy,
};
use crate::stack::Target;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    #[command(flatten)]
    writing: Committing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let selection = args.stacks.select(repo)?;
    let mut report = selection.each_stack(|default| {
        let mut targets = selection.targets(default, Listing::Offline, [])?;
        // A Tier 1 stack that is not migrated yet has files too.
        targets.retain(|target| {
            !target.address.is_remote() || crate::fs::present(&target.encrypted_file())
        });
        Ok(work_on(&targets, |target, entry| {
            rekey(repo, target, entry)
        }))
    });
    // A stack's backups and kept copies go by the rules too, even if it has no file.
    if report.failures().next().is_none() {
        let rules = |default: &Target| repo.encryption.rules_file(&default.plaintext);
        report.rules = selection.defaults().iter().filter_map(rules).collect();
    }
    if !repo.dry_run {
        report.errors.extend(repo.encryption.note_rekey().err());
    }
    Ok(args.writing.finish(repo, report, "rekey encrypted state"))
}

fn rekey(repo: &Repo, target: &Target, entry: &mut Entry) -> Result<()> {
    let mut transaction = Transaction::begin(repo, target)?;
    let address = Address::encrypted(&repo.checkout.root, &target.plaintext);
    let found = transaction.reader.read(&address)?;
    let Some(old) = found.not_empty()? else {
        return working_copy::absent(&mut transaction.reader, entry);
    };
    let mut options = WriteOptions::new(None, LedgerUpdate::Leave);
    options.reencrypt = Reencrypt::Rekey;
    transaction.put_at(&address, old, options)?;
    entry.conclude(transaction.commit()?, Outcome::Rekeyed);

    let listed = |version: &Version| Some(version.encrypted.as_ref()?.envelope.recipients());
    let Some(before) = listed(old) else {
        return Ok(());
    };
    // With Vault down, the file may have fewer recipients than the settings.
    let new = transaction.reader.read(&address)?;
    let after = match new.version().and_then(listed) {
        Some(after) if !repo.dry_run => after,
        _ => repo.encryption.recipients(target)?,
    };
    let (gained, lost) = (after.beyond(&before), before.beyond(&after));
    for (verb, names) in [("gained", gained), ("lost", lost)] {
        if !names.is_empty() {
            entry.remark(format!("{verb} access: {}", names.join(", ")));
        }
    }
    Ok(())
}
