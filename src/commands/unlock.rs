//! `unlock`: end whoever really holds a stack's lock, and confirm that it is free.

use std::time::Duration;

use super::options::{Stacks, Writing};
use crate::error::{Error, Problem, Result, error};
use crate::model::Row;
use crate::pg::locks;
use crate::repo::{Entry, Listing, Outcome, Repo, Report, RunLocks};
use crate::stack::Target;
use crate::threads::LockTimeout;
use crate::{fs, notice};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    /// Forget the serial that a run left in the Vault lock and never pushed
    #[arg(long)]
    clear_serial: bool,
    #[command(flatten)]
    writing: Writing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let selection = args.stacks.select(repo)?;
    if selection.stacks.len() > 1 {
        args.stacks.require_named("unlock")?;
    }
    Ok(selection.each_state(Listing::Current, |target, entry| {
        entry.outcome = Outcome::Free;
        // The kernel frees these with their process, so their holder is alive, and its other locks must stand too.
        let mut holder = fs::state_holder(&target.plaintext);
        if !target.address.is_remote() {
            holder = holder.or(repo.checkout.lock_holder(&repo.stack_dir(target)));
        }
        if let Some(holder) = holder {
            return Err(Error::locked("the state", holder)
                .hint("that process is alive on this machine; stop it"));
        }
        match target.address.as_row() {
            Some(row) => unlock_row(repo, args, row, entry),
            None => {
                RunLocks::none(repo).check_no_orphan(&target.id.stack)?;
                unlock_journal(repo, args, target, entry)
            }
        }
    }))
}

/// Returns whether to go ahead, which a dry run does not.
fn ask(args: &Args, entry: &mut Entry, what: String, warning: &str) -> Result<bool> {
    let question = format!("the lock of {}: {what}. {warning}", entry.name);
    entry.remark(what);
    entry.outcome = Outcome::Unlocked;
    if args.writing.dry_run || args.yes || notice::confirm(&question)? {
        return Ok(!args.writing.dry_run);
    }
    Err(error!("nothing was unlocked").refused(Problem::Declined))
}

fn unlock_row(repo: &Repo, args: &Args, row: &Row, entry: &mut Entry) -> Result<()> {
    let server = repo.databases.server(&row.server)?;
    let holders = || locks::holders(&server, &row.table, &row.workspace);
    let warning = "Ending that session does not stop its program, which may still write without the lock: stop it first.";
    let mut ended = false;
    for holder in holders()? {
        if ask(args, entry, format!("held by {holder}"), warning)? {
            locks::terminate(&server, &holder)?;
            ended = true;
        }
    }
    if !ended {
        return Ok(());
    }
    // A session takes a moment to end.
    LockTimeout::new(Duration::from_secs(5)).wait(|| match holders()?.first() {
        Some(holder) => Err(Error::locked("the row", holder)),
        None => Ok(()),
    })
}

fn unlock_journal(repo: &Repo, args: &Args, target: &Target, entry: &mut Entry) -> Result<()> {
    let Some(mut lock) = repo.journal.fetch(&target.id.stack)? else {
        return Ok(());
    };
    let (workspace, mut change) = (&target.id.workspace, false);
    if let Some(holder) = &lock.holder {
        let warning = "If that run is still applying, another can fork the state.";
        change |= ask(args, entry, format!("held by {holder}"), warning)?;
    }
    if let Some(latest) = lock.latest.get(workspace) {
        let serial = latest.serial();
        let left = format!("a run left serial {serial} in the workspace {workspace}");
        if args.clear_serial {
            let warning = "Whatever it applied and never pushed will be unknown to the state.";
            change |= ask(args, entry, left, warning)?;
            lock.latest.remove(workspace);
        } else {
            entry.hint = Some(format!("{left}; --clear-serial forgets it"));
        }
    }
    if change { lock.force_release() } else { Ok(()) }
}
