//! `verify`: the strict check. What could not be checked is a failure.

mod audit;
mod staged;

use super::options::{Accept, Committing, Stacks, open_to_read};
use crate::error::{Against, Error, Kind, Problem, Result, error};
use crate::model::{Purpose, first_blocking, health};
use crate::records::ledger;
use crate::repo::recorded::LedgerChange;
use crate::repo::{Archive, Entry, Listing, Reader, Repo, Report, Selection, Transaction, Work};
use crate::repo::{gather, orphans, work_on};
use crate::stack::{Target, Tier};
use crate::state::Verdict;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tgstate verify --tier 0\n  tgstate verify --against v1.4.0")]
pub struct Args {
    /// Check this tier only
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(0..=1))]
    tier: Option<u8>,
    /// Audit today's states against those of a git revision, a checkout or a backup
    #[arg(long, value_name = "REV|DIR")]
    against: Option<String>,
    /// Enter what is found in the ledger
    #[arg(long)]
    record: bool,
    /// Check the staged files instead: no plaintext state, no empty or conflicted .enc
    #[arg(long, conflicts_with_all = ["tier", "against", "record", "patterns"])]
    staged: bool,
    #[command(flatten)]
    stacks: Stacks,
    #[command(flatten)]
    accept: Accept,
    #[command(flatten)]
    writing: Committing,
}

pub fn run(args: &Args) -> Result<Report> {
    if args.staged {
        return staged::run(open_to_read()?);
    }
    let accept = args.accept.verdict(&args.stacks)?;
    if accept.is_some() && !args.record {
        return Err(error!("--accept needs --record"));
    }
    let repo = args.writing.open()?;
    let mut selection = args.stacks.select(repo)?;
    let tiers = [Tier::Zero, Tier::One];
    let tier = args.tier.map(|number| tiers[usize::from(number)]);
    let is_wanted = |other: Option<Tier>| tier.zip(other).is_none_or(|(a, b)| a == b);
    selection.stacks.retain(|stack| is_wanted(stack.tier()));
    let record = |target: &Target, _: &mut Entry| {
        if args.record {
            record(repo, target, accept)?;
        }
        Ok(())
    };
    let mut report = match &args.against {
        Some(name) => against(&selection, name, record)?,
        None => selection.each_state(Listing::Current, |target, entry| {
            let checked = record(target, entry).and_then(|()| check(repo, target, entry));
            checked.map_err(as_refusal)
        }),
    };
    if args.against.is_none() && selection.is_whole_repository() {
        let errors = stranded(repo, tier).unwrap_or_default();
        report.errors.extend(errors);
    }
    if args.record {
        report = args.writing.finish(repo, report, "record state");
    }
    Ok(report)
}

/// Here a corrupt file is a finding, and no failure of the command.
fn as_refusal(error: Error) -> Error {
    match error.kind {
        Kind::Corrupt => error.refused(Problem::Corrupt),
        _ => error,
    }
}

fn check(repo: &Repo, target: &Target, entry: &mut Entry) -> Result<()> {
    // A plaintext that an engine is writing cannot be judged.
    let is_free = || match crate::fs::state_holder(&target.plaintext) {
        Some(holder) => Err(Error::locked(repo.checkout.show(&target.plaintext), holder)),
        None => Ok(()),
    };
    repo.checkout.lock_timeout.wait(is_free)?;
    let facts = gather(&mut Reader::unlocked(repo, target), Purpose::Verify)?;
    entry.describe_copies(&facts);
    first_blocking(health(&target.id, &facts), Purpose::Verify)
}

/// Enters the stored state in the ledger, or raises the entry to it.
fn record(repo: &Repo, target: &Target, accept: Option<Verdict>) -> Result<()> {
    let mut transaction = Transaction::begin(repo, target)?;
    let found = transaction.reader.stored()?;
    let Some(stored) = found.real() else {
        return Ok(());
    };
    if accept != Some(Verdict::Behind) {
        let facts = gather(&mut transaction.reader, Purpose::Backup)?;
        let mut findings = health(&target.id, &facts);
        findings.retain(|finding| finding.problem == Problem::Behind(Against::LastWrite));
        first_blocking(findings, Purpose::Verify)?;
    }
    let adopt = |how| target.id.run("verify", &format!("--record --accept {how}"));
    let hint = |verdict| format!("if that state is the right one, {}", adopt(verdict));
    let checked = transaction.check_ledger(stored, accept);
    checked.map_err(|error| Verdict::hint(error, hint))?;
    transaction.change_ledger(LedgerChange::Set(stored.clone()));
    transaction.commit().map(drop)
}

fn against(selection: &Selection<'_>, name: &str, record: impl Work + Sync) -> Result<Report> {
    let Some(archive) = Archive::open(selection.repo, name)? else {
        let error = error!("`{name}` is neither a folder nor a git revision");
        return Err(error.hint("a shallow clone needs `git fetch --unshallow`"));
    };
    let mut report = selection.each_stack(|default| {
        // An audit covers what was there then, so it need not ask the database what is there now.
        let targets = selection.targets(default, Listing::Offline, archive.workspaces(default)?)?;
        Ok(work_on(&targets, |target, entry| {
            audit::run(selection.repo, target, &archive, entry).map_err(as_refusal)?;
            record(target, entry).map_err(as_refusal)
        }))
    });
    if report.found_nothing() {
        let error = error!("{name} holds no state of these stacks, so nothing was compared");
        let error = error.hint("name a revision from before the migration, or a backup");
        report.errors.push(error.refused(Problem::Missing));
    }
    Ok(report)
}

/// An error for each state of this tier that manages something, and has no stack.
fn stranded(repo: &Repo, tier: Option<Tier>) -> Result<Vec<Error>> {
    let (ledger, mut errors) = (repo.ledger.saved()?, Vec::new());
    let is_of_tier = |is_remote| tier.is_none_or(|tier| (tier == Tier::One) == is_remote);
    for path in orphans::stranded(repo)?.iter() {
        if ledger::of_stack(&ledger, path).any(|(_, entry)| is_of_tier(entry.address.is_remote())) {
            let error = error!("the ledger has a state for {path}, which is no longer a stack");
            errors.push(error.refused(Problem::Orphan).hint(orphans::hint(path, "")));
        }
    }
    Ok(errors)
}
