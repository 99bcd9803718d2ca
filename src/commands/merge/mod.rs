//! `merge`: combine the copies of a state that have forked: the sides of a git conflict, a plaintext and its
//! encrypted file, or a state and a file that was applied at its former address.
//!
//! The whole result is worked out before anything is written.

mod sides;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Mutex;

use sides::Sides;

use super::options::{Committing, Stacks};
use crate::error::{Against, Kind, Problem, Result, error};
use crate::git::Stages;
use crate::model::{Address, Found, Version};
use crate::notice::{note, warning};
use crate::records::{Reason, Reencrypt, ledger};
use crate::repo::former::{self, Reach};
use crate::repo::{Entry, LedgerUpdate, Listing, Outcome, Removal, Repo, Report, Transaction};
use crate::repo::{WriteOptions, add_origin, checks, common_ancestor, dropped, trace, work_on};
use crate::stack::Target;
use crate::state::merge::{self, Merged, Side, Takes};
use crate::state::{Relation, Verdict, relation};
use crate::threads::lock;

#[derive(clap::Args)]
#[command(after_help = "\
In a git conflict the sides are git's, which a rebase swaps. Otherwise ours is the plaintext,
or the file beside a row.

Example:
  tgstate merge vault --take vault_mount.kv=theirs")]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    /// Settle an address that both sides changed
    #[arg(long, value_name = "ADDRESS=ours|theirs", value_parser = take)]
    take: Vec<(String, Side)>,
    /// Of two first applies, keep this side's state, and list what to import from the other
    #[arg(long, value_name = "ours|theirs", value_parser = side)]
    keep: Option<Side>,
    #[command(flatten)]
    writing: Committing,
}

fn side(text: &str) -> Result<Side, &'static str> {
    match text {
        "ours" => Ok(Side::Ours),
        "theirs" => Ok(Side::Theirs),
        _ => Err("expected ours or theirs"),
    }
}

fn take(text: &str) -> Result<(String, Side), &'static str> {
    let (address, name) = text
        .rsplit_once('=')
        .ok_or("expected ADDRESS=ours or ADDRESS=theirs")?;
    Ok((address.into(), side(name)?))
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let (selection, git) = (args.stacks.select(repo)?, repo.checkout.git.as_ref());
    let unmerged = git.map_or(Ok(HashMap::new()), |git| git.unmerged())?;
    let takes: &Takes = &args.take.iter().cloned().collect();
    if args.keep.is_some() {
        args.stacks.require_named("--keep")?;
    }
    let (resolved, settled) = (Mutex::new(Vec::new()), &Mutex::default());
    if let Some(stages @ [_, Some(_), Some(_)]) = unmerged.get(&repo.ledger.path) {
        merge_ledger(repo, stages, args.keep)?;
        lock(&resolved).push(repo.ledger.path.clone());
    }
    let each_state = |only_plans: bool| {
        selection.each_stack(|default| {
            let targets = selection.targets(default, Listing::Offline, [])?;
            let mut entries = work_on(&targets, |target, entry| {
                let merge = Merge {
                    repo,
                    target,
                    takes,
                    keep: args.keep,
                    settled,
                    only_plans,
                };
                let files = merge.run(&unmerged, entry)?;
                lock(&resolved).extend(files);
                Ok(())
            });
            entries.retain(|entry| entry.outcome != Outcome::Skipped);
            Ok(entries)
        })
    };
    // A choice that settles nothing is a slip, which must not be found only after the rest is written.
    if !takes.is_empty() {
        let plan = each_state(true);
        let is_sound = plan
            .failures()
            .all(|error| error.kind == Kind::Refused(Problem::Forked));
        if let Some(address) = takes
            .keys()
            .find(|it| is_sound && !lock(settled).contains(*it))
        {
            return Err(error!("--take names {address}, which is no conflict")
                .hint("`tgstate merge` alone lists the conflicts"));
        }
    }
    let mut report = each_state(false);
    let resolved = lock(&resolved);
    if let Some(git) = git
        && !resolved.is_empty()
        && !repo.dry_run
    {
        report.errors.extend(git.stage(&resolved).err());
        note!("staged; finish with `git commit` or `git rebase --continue`");
    }
    Ok(args.writing.finish(repo, report, "merge encrypted state"))
}

fn merge_ledger(repo: &Repo, stages: &Stages, keep: Option<Side>) -> Result<()> {
    let read = |blob: &Option<String>| match (blob, &repo.checkout.git) {
        (Some(blob), Some(git)) => ledger::parse(&git.blob(blob)?),
        _ => Ok(ledger::Entries::new()),
    };
    let [base, ours, theirs] = stages.each_ref().map(read);
    Transaction::replace_ledger(repo, ledger::merge(&base?, &ours?, &theirs?, keep)?)?;
    note!("merged {}", ledger::FILE);
    Ok(())
}

/// Whether this work tree has a base for a row, which takes no database to tell.
fn had_file(repo: &Repo, target: &Target) -> Result<bool> {
    let addresses = former::addresses(repo, target)?;
    let mut files = addresses
        .iter()
        .filter_map(Address::path)
        .map(|path| repo.checkout.path(path));
    Ok(files.any(|file| {
        repo.stores(target)
            .base(&file)
            .version(&repo.encryption)
            .is_some()
    }))
}

struct Merge<'a> {
    repo: &'a Repo,
    target: &'a Target,
    takes: &'a Takes,
    keep: Option<Side>,
    /// The addresses of `takes` that were conflicts.
    settled: &'a Mutex<HashSet<String>>,
    only_plans: bool,
}

impl Merge<'_> {
    /// Returns the files to stage, if it has ended a git conflict.
    fn run(&self, unmerged: &HashMap<PathBuf, Stages>, entry: &mut Entry) -> Result<Vec<PathBuf>> {
        let mut transaction = Transaction::begin(self.repo, self.target)?;
        let file = self.target.encrypted_file();
        let conflict = self.combine_sides(&mut transaction, unmerged.get(&file))?;
        let leftovers = self.plan_leftovers(&mut transaction, conflict.as_ref())?;
        if leftovers.is_none() && !self.plan_files(&mut transaction, conflict.as_ref())?
            || self.only_plans
        {
            entry.outcome = Outcome::New;
            if self.target.address.is_remote() {
                entry.outcome = Outcome::Skipped;
            }
            return Ok(Vec::new());
        }
        entry.conclude(transaction.commit()?, Outcome::Merged);

        let mut files = leftovers.unwrap_or_default();

        files.extend(conflict.map(|_| file));
        files.retain(|file| unmerged.contains_key(file));
        // The commit that ends the conflict must also have where the work went.
        if !files.is_empty() {
            files.extend(self.repo.file(&self.target.address));
            files.push(self.repo.ledger.path.clone());
        }
        Ok(files)
    }

    fn files(&self) -> [Address; 2] {
        Address::pair(&self.repo.checkout.root, &self.target.plaintext)
    }

    /// Merges the sides that git has for the encrypted file, and has one of them stand in for that file.
    fn combine_sides(
        &self,
        tx: &mut Transaction<'_>,
        stages: Option<&Stages>,
    ) -> Result<Option<Version>> {
        let Some(sides) = Sides::of(self.repo, &self.target.encrypted_file(), stages)? else {
            return Ok(None);
        };
        let merged = self.combine(&sides.ours, &sides.theirs, sides.base.clone())?;
        // Whatever was put in the file's place meanwhile may be nowhere else.
        let as_found = self
            .repo
            .encryption
            .open_file(&self.target.encrypted_file())
            .ok();
        for version in [&sides.ours, &sides.theirs].into_iter().chain(&as_found) {
            let reason = if merged.contains(version) {
                Reason::Advanced
            } else {
                Reason::Overridden
            };
            tx.keep(version, reason);
        }
        let [file, _] = self.files();
        tx.reader
            .assume(&file, Ok(Found::of(sides.with_newer_key())));
        Ok(Some(merged))
    }

    /// Plans to give the encrypted file and the plaintext the work of both. Returns whether there is such a file.
    fn plan_files(&self, tx: &mut Transaction<'_>, conflict: Option<&Version>) -> Result<bool> {
        let ([file, plaintext], history) = (self.files(), self.target.id.run("history", ""));
        let found = tx.reader.read(&file).map_err(|error| match error.kind {
            Kind::Corrupt => error.hint(format!("if git no longer has both sides, {history}")),
            _ => error,
        })?;
        let Some(stored) = conflict.or(found.not_empty()?) else {
            return Ok(false);
        };
        let working = tx.reader.read(&plaintext)?;
        let has_forked = |base: &Version| relation(stored, base) == Relation::Diverged;
        let forked_base = || dropped::unmerged(self.repo, self.target, stored).filter(has_forked);
        let mut ours = working.version().cloned().or_else(forked_base);
        // Git's sides have settled which lineage stays.
        ours.take_if(|ours| {
            conflict.is_some() && self.keep.is_some() && ours.lineage != stored.lineage
        });
        let mut merged = match ours {
            Some(ours) => self.combine(&ours, stored, None)?,
            None => stored.clone(),
        };
        let by_commit = dropped::by_commit(self.repo, self.target, stored);
        if let Some(dropped) = by_commit.filter(|dropped| !merged.contains(dropped)) {
            merged = self.combine(&merged, &dropped, None)?;
        }
        let accept = self.keep.and(Some(Verdict::Unrelated));
        let mut options = WriteOptions::new(accept, LedgerUpdate::Leave);
        options.rollback = self.keep.is_some();
        if file == self.target.address {
            options.ledger = LedgerUpdate::Enter;
        }
        if conflict.is_some() {
            options.reencrypt = Reencrypt::Always;
        }
        tx.put_at(&file, &merged, options)?;
        if !working.is_nothing() {
            tx.put_at(
                &plaintext,
                &merged,
                WriteOptions::new(accept, LedgerUpdate::Leave),
            )?;
        }
        Ok(true)
    }

    /// Plans to merge what lies at former addresses into the state, and to remove it. Returns those files, if there is any.
    fn plan_leftovers(
        &self,
        tx: &mut Transaction<'_>,
        conflict: Option<&Version>,
    ) -> Result<Option<Vec<PathBuf>>> {
        let (repo, target) = (self.repo, self.target);
        let mut leftovers = former::leftovers(&mut tx.reader, Reach::Files)?;
        let has_base =
            target.address.is_remote() && leftovers.is_empty() && had_file(repo, target)?;
        if leftovers.is_empty() && !has_base || conflict.is_some() && !target.address.is_remote() {
            return Ok(None);
        }
        let Some(mut merged) = tx.reader.state()? else {
            return Ok(None);
        };
        let base = has_base
            .then(|| dropped::beside_row(repo, target, &merged))
            .flatten();
        if !target.address.is_remote() {
            leftovers.retain(|copy| {
                copy.version()
                    .is_some_and(|it| it.lineage == merged.lineage)
            });
        }
        let owners = repo.owners()?;
        leftovers.retain(|it| owners.other_owner(repo, target, &it.address).is_none());
        if leftovers.is_empty() && base.is_none() {
            return Ok(None);
        }
        checks::check_unshared(repo, target)?;
        add_origin(repo, target, &mut merged);
        let mut copies = Vec::from_iter(conflict.cloned().into_iter().chain(base));
        copies.extend(tx.reader.plaintext()?.real().cloned());
        for copy in &leftovers {
            copies.extend(copy.found.clone()?.real().cloned());
        }
        copies.sort_by_key(|copy| std::cmp::Reverse(copy.serial));
        for copy in &copies {
            merged = self.combine(copy, &merged, None)?;
        }
        tx.put(&merged, WriteOptions::new(None, LedgerUpdate::Raise))?;
        let mut files = Vec::new();
        for copy in &leftovers {
            tx.remove(&copy.address, Removal::ContainedIn(&merged))?;
            files.extend(repo.file(&copy.address));
        }
        tx.retire_bases()?;
        Ok(Some(files))
    }

    /// The version that holds the work of both: the newer one, or else their merge.
    fn combine(&self, ours: &Version, theirs: &Version, base: Option<Version>) -> Result<Version> {
        for (newer, older) in [(ours, theirs), (theirs, ours)] {
            let mut result = newer.clone();
            // Without a known ancestry, a higher serial and no missing resource may still hide a changed one.
            if older.is_placeholder() || self.descends(newer, older) {
                result.state.add_parent(older);
                result.state.ancestry.prove(older, Relation::Descendant);
                return Ok(result);
            }
            if newer.same_as(older) && (!newer.rounded || older.rounded) {
                result.state.ancestry.inherit(&older.ancestry.ancestors);
                return Ok(result);
            }
        }
        let id = &self.target.id;
        if ours.lineage != theirs.lineage {
            return self.keep_one(ours, theirs);
        }
        let base = common_ancestor(self.repo, self.target, [ours, theirs], base);
        let hint =
            "keep one side with `--accept` on `encrypt` or `decrypt`, and import what it lacks";
        let merged = merge::merge(base.as_deref(), ours, theirs, self.takes);
        let addresses = match merged.map_err(|error| error.or_hint(hint))? {
            Merged::Clean(mut state, settled) => {
                lock(self.settled).extend(settled);
                // Its record may be too short to list both.
                state.ancestry.prove(ours, Relation::Descendant);
                state.ancestry.prove(theirs, Relation::Descendant);
                return Ok(Version::new(state, "the merged state"));
            }
            Merged::Conflicts(addresses, settled) => {
                lock(self.settled).extend(settled);
                addresses
            }
        };
        let take = |address| format!("--take {}", shell_words::quote(&format!("{address}=ours")));
        let takes: Vec<_> = addresses.iter().take(20).map(take).collect();
        let command = id.command("merge", &takes.join(" "));
        let sides = format!("ours is {}, theirs is {}", ours.label, theirs.label);
        let hint = format!("settle each as ours or theirs, as in {command}; {sides}");
        let why = if base.is_some() {
            "both sides changed"
        } else {
            "no common ancestor is at hand, and the sides differ in"
        };
        let error = error!("{why} {}", addresses.join(", "));
        Err(error.refused(Problem::Forked).hint(hint))
    }

    fn descends(&self, newer: &Version, older: &Version) -> bool {
        trace(self.repo, self.target, newer, older).descends_from(older)
    }

    /// Two lineages have nothing in common to merge by.
    fn keep_one(&self, ours: &Version, theirs: &Version) -> Result<Version> {
        let (kept, other) = match self.keep {
            Some(Side::Ours) => (ours, theirs),
            Some(Side::Theirs) => (theirs, ours),
            None => {
                let error = error!(
                    "the two sides have different lineages, as after two first applies; ours is {}, theirs is {}",
                    ours.label, theirs.label
                );
                return Err(error
                    .refused(Problem::Unrelated(Against::State))
                    .hint(ledger::keep_hint(&self.target.id)));
            }
        };
        let (managed, parts) = (kept.parts().objects(), other.parts());
        let mut lost = parts.objects_by_address();
        lost.retain(|(_, object)| !managed.contains(object));
        if !lost.is_empty() {
            let (id, lost) = (
                &self.target.id,
                Vec::from_iter(lost.into_iter().map(|(address, _)| address)).join(", "),
            );
            warning!(
                "{id}: import or destroy what only {} has: {lost}; {} lists its copy",
                other.label,
                id.command("history", "")
            );
        }
        Ok(kept.clone())
    }
}
