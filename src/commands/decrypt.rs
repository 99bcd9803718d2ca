//! `decrypt`: write a Tier 0 state's plaintext.

use super::options::{Accept, Stacks, Writing};
use crate::error::Result;
use crate::repo::{Loan, Report, Transaction, working_copy};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    #[command(flatten)]
    accept: Accept,
    #[command(flatten)]
    writing: Writing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let accept = args.accept.verdict(&args.stacks)?;
    Ok(args.stacks.select(repo)?.each_file(|target, entry| {
        let mut transaction = Transaction::begin(repo, target)?;
        Loan::of(repo, target).give_to_user()?;
        if let Some(stored) = transaction.reader.stored()?.not_empty()? {
            return working_copy::decrypt(&mut transaction, stored, accept, entry);
        }
        let found = transaction.reader.plaintext()?;
        let Some(plaintext) = found.version() else {
            return working_copy::absent(&mut transaction.reader, entry);
        };
        working_copy::note_unencrypted(plaintext, entry);
        transaction.make_private()
    }))
}
