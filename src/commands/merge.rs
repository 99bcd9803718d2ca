//! `merge`: combine the copies of a state that have forked: the sides of a git conflict, a plaintext and its
//! encrypted file, or a state and a file that was applied at its former address.
//!
//! The whole result is worked out before anything is written.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use super::options::{Committing, Stacks};
use crate::error::{Kind, Problem, Result, error};
use crate::git::Stages;
use crate::model::{Address, Found, Version};
use crate::notice::{note, warning};
use crate::records::{Reencrypt, ledger};
use crate::repo::former::{self, Reach};
use crate::repo::{Entry, LedgerUpdate, Listing, Outcome, Removal, Repo, Report, Transaction};
use crate::repo::{HISTORY_DEPTH, WriteOptions, add_origin, checks, history, trace, work_on};
use crate::stack::Target;
use crate::state::merge::{self, Merged, Side, Takes};
use crate::state::{Relation, relation};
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
    #[command(flatten)]
    writing: Committing,
}

fn take(text: &str) -> Result<(String, Side), &'static str> {
    match text.rsplit_once('=') {
        Some((address, "ours")) => Ok((address.into(), Side::Ours)),
        Some((address, "theirs")) => Ok((address.into(), Side::Theirs)),
        _ => Err("expected ADDRESS=ours or ADDRESS=theirs"),
    }
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let (selection, git) = (args.stacks.select(repo)?, repo.checkout.git.as_ref());
    let unmerged = git.map_or(Ok(HashMap::new()), |git| git.unmerged())?;
    let takes: &Takes = &args.take.iter().cloned().collect();
    let resolved = Mutex::new(Vec::new());
    if let Some(stages @ [_, Some(_), Some(_)]) = unmerged.get(&repo.ledger.path) {
        merge_ledger(repo, stages)?;
        lock(&resolved).push(repo.ledger.path.clone());
    }
    let mut report = selection.each_stack(|default| {
        let targets = selection.targets(default, Listing::Offline, [])?;
        let mut entries = work_on(&targets, |target, entry| {
            let merge = Merge {
                repo,
                target,
                takes,
            };
            let files = merge.run(&unmerged, entry)?;
            lock(&resolved).extend(files);
            Ok(())
        });
        entries.retain(|entry| entry.outcome != Outcome::Skipped);
        Ok(entries)
    });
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

fn merge_ledger(repo: &Repo, stages: &Stages) -> Result<()> {
    let read = |blob: &Option<String>| match (blob, &repo.checkout.git) {
        (Some(blob), Some(git)) => ledger::parse(&git.blob(blob)?),
        _ => Ok(ledger::Entries::new()),
    };
    let [base, ours, theirs] = stages.each_ref().map(read);
    Transaction::replace_ledger(repo, ledger::merge(&base?, &ours?, &theirs?)?)?;
    note!("merged {}", ledger::FILE);
    Ok(())
}

struct Merge<'a> {
    repo: &'a Repo,
    target: &'a Target,
    takes: &'a Takes,
}

impl Merge<'_> {
    /// Returns the files to stage, if it has ended a git conflict.
    fn run(&self, unmerged: &HashMap<PathBuf, Stages>, entry: &mut Entry) -> Result<Vec<PathBuf>> {
        let mut transaction = Transaction::begin(self.repo, self.target)?;
        let file = self.target.encrypted_file();
        let stages = unmerged.get(&file).cloned().unwrap_or_default();
        let conflict = self.combine_sides(&mut transaction, &stages)?;
        let mut files = self.plan_leftovers(&mut transaction, conflict.as_ref())?;
        if files.is_empty() && !self.plan_files(&mut transaction, conflict.as_ref())? {
            entry.outcome = Outcome::New;
            if self.target.address.is_remote() {
                entry.outcome = Outcome::Skipped;
            }
            return Ok(files);
        }
        entry.conclude(transaction.commit()?, Outcome::Merged);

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

    /// Merges the sides of a git conflict on the encrypted file, and has one of them stand in for that file.
    fn combine_sides(&self, tx: &mut Transaction<'_>, stages: &Stages) -> Result<Option<Version>> {
        let (Some(git), [base, Some(ours), Some(theirs)]) = (&self.repo.checkout.git, stages)
        else {
            return Ok(None);
        };
        let read = |blob, label| self.repo.encryption.open_stored(git.blob(blob)?, label);
        let (ours, theirs) = (read(ours, "our side")?, read(theirs, "their side")?);
        let base = base.as_ref().and_then(|id| read(id, "the merge base").ok());
        let merged = self.combine(&ours, &theirs, base)?;
        let [file, _] = self.files();
        let as_found = tx.reader.read(&file).unwrap_or(Found::Nothing);
        tx.keep([&ours, &theirs].into_iter().chain(as_found.version()));
        // That is the side with the newer data key, so that a merge never undoes a rekey.
        let key_age = |side: &Version| Some(side.encrypted.as_ref()?.record.as_ref()?.key_created);
        let stand_in = std::cmp::max_by_key(theirs, ours, key_age);
        tx.reader.assume(&file, Ok(Found::of(stand_in)));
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
        let (working, base) = (tx.reader.read(&plaintext)?, self.repo.base(self.target));
        let has_forked = |base: &Version| relation(stored, base) == Relation::Diverged;
        let forked_base = || {
            base.unmerged(stored, &self.repo.encryption)
                .filter(has_forked)
        };
        let merged = match working.version().cloned().or_else(forked_base) {
            Some(ours) => self.combine(&ours, stored, None)?,
            None => stored.clone(),
        };
        let mut options = WriteOptions::default();
        if file == self.target.address {
            options.ledger = LedgerUpdate::Enter;
        }
        if conflict.is_some() {
            options.reencrypt = Reencrypt::Always;
        }
        tx.put_at(&file, &merged, options)?;
        if !working.is_nothing() {
            tx.put_at(&plaintext, &merged, WriteOptions::default())?;
        }
        Ok(true)
    }

    /// Plans to merge the files at former addresses into the state, and to remove them. Returns those files.
    fn plan_leftovers(
        &self,
        tx: &mut Transaction<'_>,
        conflict: Option<&Version>,
    ) -> Result<Vec<PathBuf>> {
        let (repo, target) = (self.repo, self.target);
        let mut leftovers = former::leftovers(&mut tx.reader, Reach::Files)?;
        if leftovers.is_empty() || conflict.is_some() && !target.address.is_remote() {
            return Ok(Vec::new());
        }
        let Some(mut merged) = tx.reader.state()? else {
            return Ok(Vec::new());
        };
        if !target.address.is_remote() {
            leftovers.retain(|copy| {
                copy.version()
                    .is_some_and(|it| it.lineage == merged.lineage)
            });
        }
        let owners = repo.owners()?;
        leftovers.retain(|it| owners.other_owner(repo, target, &it.address).is_none());
        if leftovers.is_empty() {
            return Ok(Vec::new());
        }
        checks::check_unshared(repo, target)?;
        add_origin(repo, target, &mut merged);
        let mut copies = Vec::from_iter(conflict.cloned());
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
        Ok(files)
    }

    /// The version that holds the work of both: the newer one, or else their merge.
    fn combine(&self, ours: &Version, theirs: &Version, base: Option<Version>) -> Result<Version> {
        for (newer, older) in [(ours, theirs), (theirs, ours)] {
            let mut result = newer.clone();
            // Without a known ancestry, a higher serial and no missing resource may still hide a changed one.
            if older.is_placeholder() || self.descends(newer, older) {
                result.state.add_parent(older);
                return Ok(result);
            }
            if newer.same_as(older) && (!newer.rounded || older.rounded) {
                result.state.ancestry.inherit(&older.ancestry.ancestors);
                return Ok(result);
            }
        }
        let id = &self.target.id;
        let base = base.filter(|base| base.lineage == ours.lineage);
        let base = base.or_else(|| self.common_ancestor(ours, theirs));
        if base.is_none() && ours.lineage == theirs.lineage {
            warning!(
                "{id}: no common ancestor is at hand, so an instance that one side lacks is kept"
            );
        }
        let hint =
            "keep one side with `--accept` on `encrypt` or `decrypt`, and import what it lacks";
        let merged = merge::merge(base.as_deref(), ours, theirs, self.takes);
        let addresses = match merged.map_err(|error| error.or_hint(hint))? {
            Merged::Clean(state) => return Ok(Version::new(state, "the merged state")),
            Merged::Conflicts(addresses) => addresses,
        };
        let take = |address| format!("--take {}", shell_words::quote(&format!("{address}=ours")));
        let takes: Vec<_> = addresses.iter().take(3).map(take).collect();
        let command = id.command("merge", &takes.join(" "));
        let sides = format!("ours is {}, theirs is {}", ours.label, theirs.label);
        let hint = format!("settle each as ours or theirs, as in {command}; {sides}");
        let error = error!("both sides changed {}", addresses.join(", "));
        Err(error.refused(Problem::Forked).hint(hint))
    }

    fn descends(&self, newer: &Version, older: &Version) -> bool {
        trace(self.repo, self.target, newer, older).descends_from(older)
    }

    /// The newest version at hand that both are known to descend from.
    fn common_ancestor(&self, ours: &Version, theirs: &Version) -> Option<Version> {
        let (repo, target) = (self.repo, self.target);
        let mut ancestors = ours.ancestry.ancestors.iter();
        let best = ancestors.find(|id| theirs.ancestry.ancestors.contains(id));
        let listed = std::iter::once_with(|| history(repo, target, Reach::Files)).flatten();
        let listed = listed.flat_map(|(entries, _)| entries).take(HISTORY_DEPTH);
        let earlier = listed.flat_map(|entry| (entry.load)(&entry.id));
        let mut found: Option<Version> = None;
        for candidate in repo.base_version(target).into_iter().chain(earlier) {
            if Some(&candidate.version_id()) == best {
                return Some(candidate);
            }
            let is_newer = found.as_ref().map(|found| found.serial) < Some(candidate.serial);
            if is_newer && self.descends(ours, &candidate) && self.descends(theirs, &candidate) {
                found = Some(candidate);
            }
        }
        found
    }
}
