//! `rekey`: encrypt each file again, under a new data key and for exactly the configured recipients.

use super::options::{Commit, Stacks, Writing};
use crate::error::Result;
use crate::model::{Address, Version};
use crate::records::Reencrypt;
use crate::repo::{
    Entry, Listing, Outcome, Repo, Report, Transaction, WriteOptions, work_on, working_copy,
};
use crate::stack::Target;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    #[command(flatten)]
    commit: Commit,
    #[command(flatten)]
    writing: Writing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let selection = args.stacks.select(repo)?;
    let report = selection.each_stack(|default| {
        let mut targets = selection.listed(default, Listing::Offline)?;
        // A Tier 1 stack that is not migrated yet has files too.
        targets.retain(|target| {
            !target.address.is_remote() || crate::fs::present(&target.encrypted_file())
        });
        Ok(work_on(&targets, |target, entry| {
            rekey(repo, target, entry)
        }))
    });
    Ok(args.commit.finish(repo, report, "rekey encrypted state"))
}

fn rekey(repo: &Repo, target: &Target, entry: &mut Entry) -> Result<()> {
    let mut transaction = Transaction::begin(repo, target)?;
    let address = Address::encrypted(&repo.checkout.root, &target.plaintext);
    let found = transaction.reader.read(&address)?;
    let Some(old) = found.usable()? else {
        return working_copy::absent(&mut transaction.reader, entry);
    };
    transaction.put_at(
        &address,
        old,
        WriteOptions {
            reencrypt: Reencrypt::Rekey,
            ..WriteOptions::default()
        },
    )?;
    entry.conclude(transaction.commit()?, Outcome::Rekeyed);

    let listed = |version: &Version| Some(version.encrypted.as_ref()?.envelope.recipients());
    let Some(before) = listed(old) else {
        return Ok(());
    };
    // With Vault down, the file may have fewer recipients than the settings.
    let after = match transaction
        .reader
        .read(&address)?
        .version()
        .and_then(listed)
    {
        Some(after) if !repo.dry_run => after,
        _ => repo.encryption.recipients(target)?,
    };
    for (verb, names) in [
        ("gained", after.beyond(&before)),
        ("lost", before.beyond(&after)),
    ] {
        if !names.is_empty() {
            entry.remark(format!("{verb} access: {}", names.join(", ")));
        }
    }
    Ok(())
}
