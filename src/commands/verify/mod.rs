//! `verify`: the strict check. What could not be checked is a failure.

mod audit;
mod staged;

use super::options::{Accept, Commit, Stacks, Writing, open_to_read};
use crate::error::{Against, Error, Kind, Problem, Result, error};
use crate::model::{Purpose, first_blocking, health};
use crate::records::ledger;
use crate::repo::recorded::LedgerChange;
use crate::repo::{
    Archive, Entry, Listing, Reader, Repo, Report, Selection, Transaction, gather, orphans, work_on,
};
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
    commit: Commit,
    #[command(flatten)]
    writing: Writing,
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
    let tier = args
        .tier
        .map(|number| [Tier::Zero, Tier::One][usize::from(number)]);
    selection
        .stacks
        .retain(|stack| tier.is_none() || stack.tier().is_none() || stack.tier() == tier);
    let record = |target: &Target| {
        if args.record {
            record(repo, target, accept)
        } else {
            Ok(())
        }
    };
    let mut report = match &args.against {
        Some(name) => against(&selection, name, record)?,
        None => selection.each_state(Listing::Current, |target, entry| {
            record(target)
                .and_then(|()| check(repo, target, entry))
                .map_err(as_refusal)
        }),
    };
    if args.against.is_none() && selection.is_whole_repository() {
        report
            .errors
            .extend(stranded(repo, tier).unwrap_or_default());
    }
    Ok(if args.record {
        args.commit.finish(repo, report, "record state")
    } else {
        report
    })
}

/// Here a corrupt file is a finding, and no failure of the command.
fn as_refusal(error: Error) -> Error {
    if error.kind == Kind::Corrupt {
        error.refused(Problem::Corrupt)
    } else {
        error
    }
}

fn check(repo: &Repo, target: &Target, entry: &mut Entry) -> Result<()> {
    // A plaintext that an engine is writing cannot be judged.
    repo.checkout
        .lock_timeout
        .wait(|| match crate::fs::state_holder(&target.plaintext) {
            Some(holder) => Err(Error::locked(repo.checkout.show(&target.plaintext), holder)),
            None => Ok(()),
        })?;
    let facts = gather(&mut Reader::new(repo, target), Purpose::Verify)?;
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
        let mut findings = health(
            &target.id,
            &gather(&mut transaction.reader, Purpose::Backup)?,
        );
        findings.retain(|finding| finding.problem == Problem::Behind(Against::LastWrite));
        first_blocking(findings, Purpose::Verify)?;
    }
    transaction.check_ledger(stored, accept).map_err(|error| {
        let Some((verdict, _)) = Verdict::of(&error) else {
            return error;
        };
        let adopt = target
            .id
            .command("verify", &format!("--record --accept {verdict}"));
        error.hint(format!("if that state is the right one, run {adopt}"))
    })?;
    transaction.change_ledger(LedgerChange::Set(stored.clone()));
    transaction.commit().map(drop)
}

fn against(
    selection: &Selection<'_>,
    name: &str,
    record: impl Fn(&Target) -> Result<()> + Sync,
) -> Result<Report> {
    let unknown = || {
        error!("`{name}` is neither a folder nor a git revision")
            .hint("a shallow clone needs `git fetch --unshallow`")
    };
    let archive = Archive::open(selection.repo, name)?.ok_or_else(unknown)?;
    let mut report = selection.each_stack(|default| {
        // An audit covers what was there then, so it need not ask the database what is there now.
        let workspaces =
            selection.workspaces(default, Listing::Offline, archive.workspaces(default)?)?;
        Ok(work_on(
            &selection.targets(default, workspaces),
            |target, entry| {
                audit::run(selection.repo, target, &archive, entry)
                    .and_then(|()| record(target))
                    .map_err(as_refusal)
            },
        ))
    });
    if report.found_nothing() {
        let error = error!("{name} holds no state of these stacks, so nothing was compared");
        report.errors.push(
            error
                .refused(Problem::Missing)
                .hint("name a revision from before the migration, or a backup"),
        );
    }
    Ok(report)
}

/// An error for each state of this tier that manages something, and has no stack.
fn stranded(repo: &Repo, tier: Option<Tier>) -> Result<Vec<Error>> {
    let ledger = repo.ledger.saved()?;
    let is_of_tier = |path: &&String| {
        ledger::of_stack(&ledger, path).any(|(_, entry)| {
            tier.is_none_or(|tier| (tier == Tier::One) == entry.address.is_remote())
        })
    };
    let refusal = |path| {
        error!("the ledger has a state for {path}, which is no longer a stack")
            .refused(Problem::Orphan)
            .hint(orphans::hint(path))
    };
    Ok(orphans::stranded(repo)?
        .iter()
        .filter(is_of_tier)
        .map(|path| refusal(path))
        .collect())
}
