//! `migrate`: move each state to where its HCL now says that it belongs.
//!
//! For each state: find the copies at its former addresses, pick the one that contains the others, and have a
//! transaction put it at the new address and remove the copies. Cut short anywhere, a second run finds the
//! destination the same as a source, and goes on from there.

mod sources;

use std::collections::HashSet;
use std::path::PathBuf;

use super::options::{Accept, Committing, Stacks};
use crate::engine::{self, BackendRecord};
use crate::error::{Against, Error, Problem, Result, error, some_of};
use crate::model::{Purpose, StateCopy, Version, errored_refusal};
use crate::notice::warning;
use crate::records::ledger;
use crate::repo::recorded::{self, LedgerChange};
use crate::repo::{Entry, LedgerUpdate, Listing, Outcome, Removal, Repo, Report, Selection};
use crate::repo::{StateName, Strictness, Transaction, WriteOptions};
use crate::repo::{check, checks, contains, errored, work_on};
use crate::stack::Target;
use crate::state::Verdict;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tgstate migrate --commit
  tgstate migrate cache --from stacks/redis")]
pub struct Args {
    /// Leave the sources in place
    #[arg(long)]
    keep_source: bool,
    /// Retire a named stack's sources, and leave the destination as it is
    #[arg(long, conflicts_with = "keep_source")]
    discard_source: bool,
    /// The path that the stack had before a rename, a state file, or pg:SCHEMA
    #[arg(long, value_name = "OLD_PATH")]
    from: Option<String>,
    #[command(flatten)]
    stacks: Stacks,
    #[command(flatten)]
    accept: Accept,
    #[command(flatten)]
    writing: Committing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let accept = args.accept.verdict(&args.stacks)?;
    if args.discard_source {
        args.stacks.require_named("--discard-source")?;
    }
    if let Some(push) = args.writing.push(repo)?
        && let Some(file) = first_hcl(repo, &push.unpublished()?)
    {
        let error = error!(
            "{file} is not pushed, so other clones would look for the states in their old places"
        );
        return Err(error.hint("push the HCL first, or use --commit and push both together"));
    }
    // A state goes where the next `init` will look for it.
    let selection = args.stacks.select_with(repo, engine::init_overrides())?;
    let has_rows = selection.stacks.iter().any(|stack| stack.pg().is_some());
    let mut report = Report::saving(repo, Vec::new());
    for (mut selection, text) in sources::with_variants(selection, args)? {
        let mut from = None;
        if let Some(text) = &text {
            let name = sources::parse_from(&selection, text)?;
            selection.renamed_from = sources::former_path(repo, &name)?;
            (from, selection.named) = (Some(name), true);
        }
        let migration = Migration {
            repo,
            args,
            selection,
            accept,
            from,
        };
        let part = migration
            .selection
            .each_stack(|default| migration.migrate_stack(default));
        report.stacks.extend(part.stacks);
        report.errors.extend(part.errors);
    }
    if let Some(from) = &args.from
        && report.all_are(&[Outcome::New])
    {
        report.errors.push(sources::no_state_under(from));
    }
    let is_idle = report.all_are(&[Outcome::Same, Outcome::New, Outcome::Skipped]);

    if is_idle && args.from.is_none() && !has_rows {
        warning!("no stack here selects the pg backend in its HCL, so nothing moves to PostgreSQL");
    }
    if !is_idle
        && args.writing.commits(repo)
        && let Some(file) = uncommitted_hcl(repo)
    {
        warning!(
            "{file} is not committed; push the HCL with the state, or other clones will look in the old place"
        );
    }
    Ok(args.writing.finish(repo, report, "migrate state"))
}

fn uncommitted_hcl(repo: &Repo) -> Option<String> {
    first_hcl(repo, &repo.checkout.git.as_ref()?.uncommitted().ok()?)
}

fn first_hcl(repo: &Repo, files: &HashSet<PathBuf>) -> Option<String> {
    let names = files.iter().map(|file| repo.checkout.show(file));
    let is_hcl = |name: &String| name.ends_with(".hcl") || name.ends_with(".tf");
    let names = names.filter(|name| !name.ends_with(".lock.hcl"));
    names.filter(is_hcl).min()
}

struct Migration<'a> {
    repo: &'a Repo,
    args: &'a Args,
    selection: Selection<'a>,
    accept: Option<Verdict>,
    from: Option<StateName>,
}

impl Migration<'_> {
    /// Migrates every workspace of the stack whose default workspace this is.
    fn migrate_stack(&self, default: &Target) -> Result<Vec<Entry>> {
        // Workspaces that exist only in the destination have nothing to move, so it is not asked.
        let named = sources::named_workspaces(self, default)?;
        let targets = self.selection.targets(default, Listing::Former, named)?;
        let entries = work_on(&targets, |target, entry| self.migrate_state(target, entry));
        let has_failed = entries.iter().any(|entry| entry.error.is_some());
        let has_state = entries.iter().any(|entry| entry.serial.is_some());
        if has_state && !has_failed && !self.repo.dry_run {
            self.tidy_up(&targets)?;
        }
        Ok(entries)
    }

    /// Once all workspaces have moved, nothing need look in the old tables again.
    fn tidy_up(&self, targets: &[Target]) -> Result<()> {
        let is_complete = !self.args.keep_source && self.selection.workspace.is_none();
        for target in targets {
            let entry = recorded::entry(self.repo, target)?;
            if is_complete && entry.is_some_and(|entry| entry.unretired().next().is_some()) {
                let mut transaction = Transaction::begin(self.repo, target)?;
                transaction.change_ledger(LedgerChange::CloseFormer);
                transaction.commit()?;
            }
        }
        let Some(stack) = targets.first().and_then(|target| target.stack.as_ref()) else {
            return Ok(());
        };
        BackendRecord::remove_outdated(stack, &stack.working_dirs()?)
    }

    fn migrate_state(&self, target: &Target, entry: &mut Entry) -> Result<()> {
        checks::check_unshared(self.repo, target)?;
        if let Some(file) = errored(self.repo, target)?.first() {
            return Err(errored_refusal(&target.id, file));
        }
        let mut transaction = Transaction::begin(self.repo, target)?;
        let sources = sources::find(self, &mut transaction.reader)?;
        let Some(newest) = self.plan_destination(&mut transaction, &sources, entry)? else {
            // There is no state anywhere. If there should be one, an emptied source is the likeliest cause.
            entry.outcome = Outcome::New;
            let Err(error) = check(&mut transaction.reader, Purpose::Read) else {
                return Ok(());
            };
            for source in &sources {
                source.found.clone()?.not_empty()?;
            }
            return Err(error);
        };
        entry.describe(&newest);
        let mut why = Removal::ContainedIn(&newest);
        if self.args.discard_source || self.accept.is_some() {
            why = Removal::NamedByUser;
        }
        for source in &sources {
            if source.is_leftover() && !self.args.keep_source {
                transaction.remove(&source.address, why)?;
            }
        }
        if self.args.discard_source {
            transaction.retire_bases()?;
        }
        entry.conclude(transaction.commit()?, Outcome::Migrated);
        if entry.outcome == Outcome::Migrated {
            entry.remark(format!("from {}", newest.label));
        } else if !entry.removed.is_empty() {
            entry.outcome = Outcome::Retired;
        }
        Ok(())
    }

    /// Plans what the destination needs. Returns the version that contains the sources, if there is a state at all.
    fn plan_destination(
        &self,
        transaction: &mut Transaction<'_>,
        sources: &[StateCopy],
        entry: &mut Entry,
    ) -> Result<Option<Version>> {
        let (repo, target) = (self.repo, transaction.reader.target);
        let stored = transaction.reader.state()?;
        let copies: Vec<_> = sources.iter().filter_map(StateCopy::version).collect();
        if self.args.discard_source && stored.is_none() && !copies.is_empty() {
            let address = &target.address;
            let error = error!("there is no state in {address}, so the source is the only copy");
            return Err(error.refused(Problem::Missing));
        }
        // Once the ledger has the state at its address, engines work on it there.
        let recorded = recorded::entry(repo, target)?.filter(|old| old.address == target.address);
        let in_use = recorded.as_ref().and(stored.as_ref());
        let is_spare =
            |copy: &Version| in_use.is_some_and(|used| contains(repo, target, used, copy));
        if self.args.discard_source || copies.iter().all(|copy| is_spare(copy)) {
            self.adopt(transaction, stored.as_ref(), sources)?;
            return Ok(stored);
        }
        let newest = sources::newest(self, target, copies)?;
        entry.describe(&newest);
        if is_spare(&newest) {
            self.adopt(transaction, stored.as_ref(), sources)?;
            return Ok(Some(newest));
        }
        let mut options = WriteOptions::new(self.accept, LedgerUpdate::Raise);
        // A higher serial proves nothing if the destination has been applied since, or the source's line passes it by.
        let is_doubtful = |(used, old): (&Version, ledger::Entry)| {
            used.serial > old.serial || newest.ancestry.reaches(used.serial)
        };
        if in_use.zip(recorded).is_some_and(is_doubtful) {
            options.strictness = Strictness::NeedsProof;
        }
        let is_plaintext = |copy: &StateCopy| copy.is_leftover() && copy.address.is_plaintext();
        options.creates_plaintext = sources.iter().any(is_plaintext);
        self.put(transaction, &newest, options, entry)?;
        Ok(Some(newest))
    }

    fn put(
        &self,
        transaction: &mut Transaction<'_>,
        newest: &Version,
        mut options: WriteOptions,
        entry: &mut Entry,
    ) -> Result<()> {
        let (target, stored) = (transaction.reader.target, transaction.reader.state()?);
        // Until the ledger has a copy of another stack's state, no engine starts on it.
        let is_import = stored.is_none() && matches!(self.from, Some(StateName::File(_)));
        if is_import && let Some(other) = self.repo.duplicate_of(target, newest) {
            let remark = format!("not recorded, since it shares objects with {other}");
            entry.remark(remark);
            options.ledger = LedgerUpdate::Leave;
        }
        transaction.announce_move(newest)?;
        let planned = transaction.put(newest, options);
        planned.map_err(|error| self.explain(target, error, newest, stored.as_ref()))
    }

    /// Checks a destination that needs no write against the ledger, and records it if it has moved or sources will go.
    fn adopt(
        &self,
        transaction: &mut Transaction<'_>,
        stored: Option<&Version>,
        sources: &[StateCopy],
    ) -> Result<()> {
        let Some(stored) = stored else { return Ok(()) };
        let target = transaction.reader.target;
        let hint = |verdict| {
            let flags = format!("--discard-source --accept {verdict}");
            let adopt = target.id.command("migrate", &flags);
            format!("restore the right state, or adopt this one with {adopt}")
        };
        let checked = transaction.check_ledger(stored, self.accept);
        let accepted = checked.map_err(|error| Verdict::hint(error, hint))?;
        let entry = recorded::entry(self.repo, target)?;
        let has_moved = entry.map_or(!sources.is_empty(), |entry| entry.address != target.address);
        if accepted.is_some() || has_moved || self.from.is_some() {
            transaction.change_ledger(LedgerChange::Set(stored.clone()));
        }
        Ok(())
    }

    /// Adds to a refusal what the destination lacks, and the ways out.
    fn explain(
        &self,
        target: &Target,
        mut error: Error,
        source: &Version,
        stored: Option<&Version>,
    ) -> Error {
        let Some((verdict, against)) = Verdict::of(&error) else {
            return error;
        };
        let (id, from) = (&target.id, self.args.from.as_deref());
        let from = from.map_or(String::new(), |from| {
            format!("--from {} ", shell_words::quote(from))
        });
        let again = |flags: &str| id.run("migrate", &format!("{from}{flags}"));
        let restore = id.command("restore", "--from BACKUP");
        let mut hint = format!("bring the state back with {restore}");
        if let (Some(stored), Against::State) = (stored, against) {
            hint = format!("if the destination is right, {}", again("--discard-source"));
            let lacking = source.missing_from(stored);
            if !lacking.is_empty() {
                error.message += &format!("; {} lacks {}", stored.label, some_of(&lacking, 20));
            }
            let is_file = source.address.as_ref().is_some_and(|at| !at.is_remote());
            if verdict != Verdict::Unrelated && from.is_empty() && is_file {
                hint = format!("{} to keep the work of both; {hint}", id.run("merge", ""));
            }
        }
        let accept = again(&format!("--accept {verdict}"));
        error.or_hint(format!("{hint}; if the source is right, {accept}"))
    }
}
