//! `migrate`: move each state to where its HCL now says that it belongs.
//!
//! For each state: find the copies at its former addresses, pick the one that contains the others, and have a
//! transaction put it at the new address and remove the copies. Cut short anywhere, a second run finds the
//! destination the same as a source, and goes on from there.

use std::cmp::Reverse;

use super::options::{Accept, Commit, Stacks, Writing};
use crate::engine::BackendRecord;
use crate::error::{Against, Error, Problem, Result, error, some_of};
use crate::model::{Address, Found, Version, errored_refusal, refusal};
use crate::notice::warning;
use crate::repo::recorded::{self, LedgerChange};
use crate::repo::{
    Claim, Entry, LedgerUpdate, Listing, Outcome, Reader, Removal, Repo, Report, Selection,
    StateName, Transaction, WriteOptions, checks, contains, errored, former, judge, work_on,
    working_copy,
};
use crate::stack::{Files, Target, Tier};
use crate::state::{Relation, Verdict};
use crate::{fs, records::ledger};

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
    commit: Commit,
    #[command(flatten)]
    writing: Writing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let accept = args.accept.verdict(&args.stacks)?;
    if args.discard_source {
        args.stacks.require_named("--discard-source")?;
    }
    let mut selection = args.stacks.select(repo)?;
    let from = args
        .from
        .as_ref()
        .map(|text| parse_from(&selection, text))
        .transpose()?;
    if let Some(StateName::Stack(path)) = &from {
        selection.renamed_from = Some(path.clone());
    }
    selection.named |= from.is_some();
    let migration = Migration {
        repo,
        args,
        selection: &selection,
        accept,
        from,
    };
    let mut report = selection.each_stack(|default| migration.stack(default));

    if let Some(from) = &args.from
        && report.all_are(&[Outcome::New])
    {
        report.errors.push(no_state_under(from));
    }
    if !report.all_are(&[Outcome::Same, Outcome::New, Outcome::Skipped]) {
        if args.commit.is_wanted(repo) {
            warn_of_uncommitted_hcl(repo);
        }
    } else if args.from.is_none()
        && selection
            .stacks
            .iter()
            .all(|stack| stack.tier() != Some(Tier::One))
    {
        warning!("no stack here selects the pg backend in its HCL, so nothing moves to PostgreSQL");
    }
    Ok(args.commit.finish(repo, report, "migrate state"))
}

/// Reads `--from`, and fails unless there is or was such a state.
fn parse_from(selection: &Selection<'_>, text: &str) -> Result<StateName> {
    let (repo, stack) = (selection.repo, selection.require_one("--from")?);
    let from = StateName::parse(repo, text, stack.pg().map(|pg| &pg.server))?;
    let has_file = |path: &std::path::Path| {
        Address::pair(&repo.checkout.root, path)
            .iter()
            .any(|file| repo.checkout.path(file.to_string()).exists())
    };
    let exists = match &from {
        StateName::File(path) => has_file(path),
        StateName::Table(address) => {
            let row = address.as_row().ok_or_else(|| no_state_under(text))?;
            repo.databases
                .server(&row.server)?
                .catalog(&row.table)?
                .table
        }
        StateName::Stack(path) => {
            if repo.finder.at(&repo.checkout.path(path))?.is_some()
                || repo.checkout.leaves_out(&repo.checkout.path(path))?
            {
                return Err(error!("{path} is still a stack, and its state is its own")
                    .hint("--from takes the path that a stack had before"));
            }
            let ledger = repo.ledger.saved()?;
            let mut formerly =
                ledger::of_stack(&ledger, &stack.path).flat_map(|(_, entry)| &entry.formerly);
            ledger::of_stack(&ledger, path).next().is_some()
                || formerly.any(|former| former.stack == *path)
                || former::layouts(repo, path, Some(stack))?
                    .iter()
                    .any(|files| has_file(&files.path) || files.workspace_dir.exists())
        }
    };
    if exists {
        Ok(from)
    } else {
        Err(no_state_under(text))
    }
}

fn no_state_under(name: &str) -> Error {
    error!("no state was found under `{name}`").hint("`tgstate status` lists what no stack claims")
}

fn warn_of_uncommitted_hcl(repo: &Repo) {
    let files = repo
        .checkout
        .git
        .as_ref()
        .and_then(|git| git.uncommitted().ok())
        .unwrap_or_default();
    let is_hcl = |file: &String| {
        file.ends_with(".hcl") && !file.ends_with(".lock.hcl") || file.ends_with(".tf")
    };
    if let Some(file) = files
        .iter()
        .map(|file| repo.checkout.show(file))
        .filter(is_hcl)
        .min()
    {
        warning!(
            "{file} is not committed; push the HCL with the state, or other clones will look in the old place"
        );
    }
}

/// A copy of the state, somewhere else than where it belongs.
struct Source {
    address: Address,
    found: Found,
    /// Whether it is a file of the user's, outside the stack's own places, which is only read.
    stays: bool,
}

struct Migration<'a> {
    repo: &'a Repo,
    args: &'a Args,
    selection: &'a Selection<'a>,
    accept: Option<Verdict>,
    from: Option<StateName>,
}

impl Migration<'_> {
    fn stack(&self, default: &Target) -> Result<Vec<Entry>> {
        let named = match &self.from {
            Some(StateName::Table(address)) => self.repo.backend(default, address).workspaces()?,
            Some(StateName::File(path)) => {
                fs::folder_names(&Files::beside(path.clone()).workspace_dir)?
            }
            _ => Vec::new(),
        };
        // Workspaces that exist only in the destination have nothing to move, so it is not asked.

        let targets = self.selection.targets(
            default,
            self.selection.workspaces(default, Listing::Former, named)?,
        );
        let entries = work_on(&targets, |target, entry| self.state(target, entry));
        if entries.iter().all(|entry| entry.error.is_none())
            && entries.iter().any(|entry| entry.serial.is_some())
            && !self.repo.dry_run
        {
            self.tidy_up(&targets)?;
        }
        Ok(entries)
    }

    /// Once all workspaces have moved, nothing need look at the old addresses again.
    fn tidy_up(&self, targets: &[Target]) -> Result<()> {
        for target in targets {
            let is_open = recorded::entry(self.repo, target)?
                .is_some_and(|entry| entry.formerly.iter().any(|former| !former.retired));
            if is_open && !self.args.keep_source && self.selection.workspace.is_none() {
                let mut transaction = Transaction::begin(self.repo, target)?;
                transaction.change_ledger(LedgerChange::CloseFormer);
                transaction.commit()?;
            }
        }
        let Some(stack) = targets.first().and_then(|target| target.stack.as_ref()) else {
            return Ok(());
        };
        BackendRecord::remove_outdated(stack, &stack.working_dirs()?, None)
    }

    fn state(&self, target: &Target, entry: &mut Entry) -> Result<()> {
        checks::check_unshared(self.repo, target)?;
        if let Some(file) = errored(self.repo, target)?.first() {
            return Err(errored_refusal(&target.id, file));
        }
        let mut transaction = Transaction::begin(self.repo, target)?;
        let sources = self.sources(&mut transaction.reader)?;
        let Some(survivor) = self.plan_destination(&mut transaction, &sources, entry)? else {
            working_copy::absent(&mut transaction.reader, entry).or_else(|error| {
                sources
                    .iter()
                    .try_for_each(|source| source.found.usable().map(drop))
                    .and(Err(error))
            })?;
            return Ok(());
        };
        entry.describe(&survivor);
        let overrides = self.args.discard_source || self.accept.is_some();
        let why = if overrides {
            Removal::NamedByUser
        } else {
            Removal::ContainedIn(&survivor)
        };
        for source in sources
            .iter()
            .filter(|source| !source.stays && !self.args.keep_source)
        {
            transaction.remove(&source.address, why)?;
        }
        entry.conclude(transaction.commit()?, Outcome::Migrated);
        if entry.outcome == Outcome::Migrated {
            entry.remark(format!("from {}", survivor.label));
        } else if !entry.removed.is_empty() {
            entry.outcome = Outcome::Retired;
        }
        Ok(())
    }

    /// The copies at the state's former addresses and at the one that `--from` names, the oldest first.
    fn sources(&self, reader: &mut Reader<'_>) -> Result<Vec<Source>> {
        let (repo, target) = (self.repo, reader.target);
        let mut sources = Vec::new();
        for copy in former::leftovers(reader, true)? {
            self.check_may_take(target, &copy.address)?;
            sources.push(Source {
                address: copy.address,
                found: copy.found?,
                stays: false,
            });
        }
        for address in self.named_addresses(target) {
            if target.own_addresses().contains(&address)
                || recorded::is_own_row(repo, target, &address)?
                || sources.iter().any(|source| source.address == address)
            {
                continue;
            }
            self.check_may_take(target, &address)?;
            let stays = !address.is_remote();
            let found = if stays {
                Reader::new(repo, target).read(&address)?
            } else {
                reader.read(&address)?
            };
            sources.push(Source {
                address,
                found,
                stays,
            });
        }
        sources.retain(|source| !source.found.is_nothing());
        // An engine's own migration leaves an empty plaintext, but nothing leaves an empty `.enc` for a good reason.
        for source in &sources {
            if source.address.is_encrypted() && !self.args.discard_source {
                source.found.usable()?;
            }
        }
        sources.sort_by_key(|source| source.found.version().map(|version| version.serial));
        Ok(sources)
    }

    fn named_addresses(&self, target: &Target) -> Vec<Address> {
        let (root, workspace) = (&self.repo.checkout.root, &target.id.workspace);
        match &self.from {
            Some(StateName::Table(address)) => vec![address.in_workspace(workspace)],
            Some(StateName::File(path)) if self.selection.workspace.is_some() => {
                Address::pair(root, path).into()
            }
            Some(StateName::File(path)) => {
                Address::pair(root, &Files::beside(path.clone()).of(workspace)).into()
            }
            _ => Vec::new(),
        }
    }

    fn check_may_take(&self, target: &Target, address: &Address) -> Result<()> {
        match self.repo.owners()?.other_owner(self.repo, target, address) {
            Some((Claim::Usual, other)) if self.from.is_none() => {
                Err(error!("{address} could as well be the state of {other}")
                    .refused(Problem::Shared)
                    .hint("use {path} in `local_state`"))
            }
            Some((Claim::Own | Claim::Recorded, other)) => {
                Err(error!("{address} is the state of {other}").refused(Problem::Claimed))
            }
            _ if address.is_remote() && !self.selection.named => {
                let error = error!(
                    "the state is in {address}, and leaves it only for a stack that is named"
                );
                Err(error
                    .refused(Problem::Unmigrated)
                    .hint(format!("run {}", target.id.command("migrate", ""))))
            }
            _ => Ok(()),
        }
    }

    /// Plans any write that is needed. Returns the version that the sources give way to, if there is a state at all.
    fn plan_destination(
        &self,
        transaction: &mut Transaction<'_>,
        sources: &[Source],
        entry: &mut Entry,
    ) -> Result<Option<Version>> {
        let (repo, target) = (self.repo, transaction.reader.target);
        let copies: Vec<_> = sources
            .iter()
            .filter_map(|source| source.found.version())
            .collect();
        let stored = transaction.reader.state()?;
        let has_arrived =
            recorded::entry(repo, target)?.is_some_and(|entry| entry.address == target.address);
        let is_spare = |copy: &Version| {
            has_arrived
                && stored
                    .as_ref()
                    .is_some_and(|stored| contains(repo, target, stored, copy))
        };
        if self.args.discard_source && stored.is_none() && !copies.is_empty() {
            return Err(error!(
                "there is no state in {}, so the source is the only copy",
                target.address
            )
            .refused(Problem::Missing));
        }
        let mut survivor = stored.clone();
        if !self.args.discard_source && !copies.iter().all(|copy| is_spare(copy)) {
            let newest = self.newest(target, &copies)?;
            entry.describe(&newest);
            if !is_spare(&newest) {
                let options = WriteOptions {
                    accept: self.accept,
                    ledger: LedgerUpdate::Raise,
                    ..WriteOptions::default()
                };
                let had_plaintext = sources
                    .iter()
                    .any(|source| source.address.is_plaintext() && !source.stays);
                transaction.lock_journal(&newest)?;
                let planned = transaction.put(&newest, options, had_plaintext);
                planned.map_err(|error| self.explain(target, error, &newest, stored.as_ref()))?;
                return Ok(Some(newest));
            }
            survivor = Some(newest);
        }
        if let Some(stored) = &stored {
            self.adopt(transaction, stored, !sources.is_empty())?;
        }
        Ok(survivor)
    }

    /// Checks a destination that needs no write against the ledger, and records it if it has moved or sources will go.
    fn adopt(
        &self,
        transaction: &mut Transaction<'_>,
        stored: &Version,
        has_sources: bool,
    ) -> Result<()> {
        let target = transaction.reader.target;
        let accepted = transaction
            .check_ledger(stored, self.accept)
            .map_err(|error| {
                let Some((verdict, _)) = Verdict::of(&error) else {
                    return error;
                };
                let adopt = target
                    .id
                    .command("migrate", &format!("--discard-source --accept {verdict}"));
                error.hint(format!(
                    "restore the right state, or adopt this one with {adopt}"
                ))
            })?;
        let has_moved = recorded::entry(self.repo, target)?
            .map_or(has_sources, |entry| entry.address != target.address);
        if accepted.is_some() || has_moved || self.from.is_some() {
            transaction.change_ledger(LedgerChange::Set(stored.clone()));
        }
        Ok(())
    }

    /// The copy that may replace each of the others, and so contains them.
    fn newest(&self, target: &Target, copies: &[&Version]) -> Result<Version> {
        let mut ranked = copies.to_vec();
        // Of equal copies the exact one goes first, and then a plaintext, which has the engine's own bytes.
        ranked.sort_by_key(|copy| Reverse((copy.serial, !copy.rounded, copy.encrypted.is_none())));
        let check = |copy: &Version, accept| {
            ranked
                .iter()
                .try_for_each(|other| match judge(self.repo, copy, other) {
                    verdict if verdict.refuses() && accept != Some(verdict) => {
                        Err(refusal(verdict, copy, other))
                    }
                    _ => Ok(()),
                })
        };
        let unopposed = |accept| ranked.iter().find(|copy| check(copy, accept).is_ok());
        let mut newest = Version::clone(
            unopposed(None)
                .or_else(|| unopposed(self.accept))
                .unwrap_or(&ranked[0]),
        );
        let merge = target.id.command("merge", "");
        check(&newest, self.accept).map_err(|error| {
            error.hint(format!(
                "no copy succeeds the others: run {merge}, or move the wrong copy away"
            ))
        })?;
        let older: Vec<_> = copies
            .iter()
            .filter(|copy| copy.serial < newest.serial)
            .map(|copy| (copy.version_id(), Relation::Descendant))
            .collect();
        newest.state.ancestry.proved.extend(older);
        Ok(newest)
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
        let from = self
            .args
            .from
            .as_ref()
            .map(|from| format!("--from {} ", shell_words::quote(from)))
            .unwrap_or_default();
        let again = |flags: &str| target.id.command("migrate", &format!("{from}{flags}"));
        let mut hint = format!(
            "bring the state back with {}",
            target.id.command("restore", "--from BACKUP")
        );
        if let Some(stored) = stored
            && against == Against::State
        {
            hint = format!(
                "if the destination is right, run {}",
                again("--discard-source")
            );
            let lacking = source.missing_from(stored);
            if !lacking.is_empty() {
                error.message += &format!("; {} lacks {}", stored.label, some_of(&lacking, 20));
            }
            if verdict != Verdict::Unrelated
                && from.is_empty()
                && target.address.is_remote()
                && source
                    .address
                    .as_ref()
                    .is_some_and(|address| !address.is_remote())
            {
                hint = format!(
                    "run {} to keep the work of both; {hint}",
                    target.id.command("merge", "")
                );
            }
        }
        error.or_hint(format!(
            "{hint}; if the source is right, run {}",
            again(&format!("--accept {verdict}"))
        ))
    }
}
