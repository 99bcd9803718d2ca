//! `merge`: combine the copies of a state that have forked: the sides of a git conflict, a plaintext and its
//! encrypted file, or a row and a file that was applied after the migration.
//!
//! The whole result is worked out before anything is written.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use super::options::{Commit, Stacks, Writing};
use crate::error::{Kind, Problem, Result, error};
use crate::git::Stages;
use crate::model::{Address, Found, Version};
use crate::notice::{note, warning};
use crate::records::{Reencrypt, ledger};
use crate::repo::{
    Entry, HISTORY_DEPTH, LedgerUpdate, Listing, Outcome, Removal, Repo, Report, Transaction,
    WriteOptions, add_origin, former, history, trace, work_on,
};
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
    commit: Commit,
    #[command(flatten)]
    writing: Writing,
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
    let unmerged = git
        .map(|git| git.unmerged())
        .transpose()?
        .unwrap_or_default();
    let (takes, resolved) = (args.take.iter().cloned().collect(), Mutex::new(Vec::new()));
    if let Some(stages @ [_, Some(_), Some(_)]) = unmerged.get(&repo.ledger.path) {
        merge_ledger(repo, stages)?;
        lock(&resolved).push(repo.ledger.path.clone());
    }
    let mut report = selection.each_stack(|default| {
        let mut entries = work_on(
            &selection.listed(default, Listing::Offline)?,
            |target, entry| {
                let merge = Merge {
                    repo,
                    target,
                    takes: &takes,
                };
                lock(&resolved).extend(merge.run(&unmerged, entry)?);
                Ok(())
            },
        );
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
    Ok(args.commit.finish(repo, report, "merge encrypted state"))
}

fn merge_ledger(repo: &Repo, stages: &Stages) -> Result<()> {
    let [base, ours, theirs] = stages
        .each_ref()
        .map(|blob| match (blob, &repo.checkout.git) {
            (Some(blob), Some(git)) => ledger::parse(&git.blob(blob)?),
            _ => Ok(ledger::Entries::new()),
        });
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
    /// Returns the file whose git conflict it has ended.
    fn run(
        &self,
        unmerged: &HashMap<PathBuf, Stages>,
        entry: &mut Entry,
    ) -> Result<Option<PathBuf>> {
        let mut transaction = Transaction::begin(self.repo, self.target)?;
        let file = self.target.encrypted_file();
        let stages = unmerged.get(&file).cloned().unwrap_or_default();
        let conflict = self.combine_sides(&mut transaction, &stages)?;
        let ends_conflict = if self.target.address.is_remote()
            && self.plan_into_row(&mut transaction, conflict.as_ref())?
        {
            unmerged.contains_key(&file)
        } else if self.plan_files(&mut transaction, conflict.as_ref())? {
            conflict.is_some()
        } else {
            entry.outcome = if self.target.address.is_remote() {
                Outcome::Skipped
            } else {
                Outcome::New
            };
            return Ok(None);
        };
        entry.conclude(transaction.commit()?, Outcome::Merged);
        Ok(ends_conflict.then_some(file))
    }

    fn files(&self) -> [Address; 2] {
        Address::pair(&self.repo.checkout.root, &self.target.plaintext)
    }

    /// Merges the sides of a git conflict on the encrypted file, and has one of them stand in for that file.
    fn combine_sides(
        &self,
        transaction: &mut Transaction<'_>,
        stages: &Stages,
    ) -> Result<Option<Version>> {
        let (Some(git), [base, Some(ours), Some(theirs)]) = (&self.repo.checkout.git, stages)
        else {
            return Ok(None);
        };
        let read = |blob, label| self.repo.encryption.open_stored(git.blob(blob)?, label);
        let (ours, theirs) = (read(ours, "our side")?, read(theirs, "their side")?);
        let base = base
            .as_ref()
            .and_then(|blob| read(blob, "the merge base").ok());
        let merged = self.combine(&ours, &theirs, base)?;
        let [file, _] = self.files();
        let as_found = transaction.reader.read(&file).unwrap_or(Found::Nothing);
        transaction.keep([&ours, &theirs].into_iter().chain(as_found.version()));
        // That is the side with the newer data key, so that a merge never undoes a rekey.
        let key_age = |side: &Version| Some(side.encrypted.as_ref()?.record.as_ref()?.key_created);
        let stand_in = if key_age(&theirs) > key_age(&ours) {
            theirs
        } else {
            ours
        };
        transaction
            .reader
            .assume(&file, Ok(Found::State(stand_in.into())));
        Ok(Some(merged))
    }

    /// Plans to give the encrypted file and the plaintext the work of both. Returns whether there is such a file.
    fn plan_files(
        &self,
        transaction: &mut Transaction<'_>,
        conflict: Option<&Version>,
    ) -> Result<bool> {
        let [file, plaintext] = self.files();
        let found = transaction
            .reader
            .read(&file)
            .map_err(|error| match error.kind {
                Kind::Corrupt => error.hint(format!(
                    "if git no longer has both sides, run {}",
                    self.target.id.command("history", "")
                )),
                _ => error,
            })?;
        let Some(stored) = conflict.or(found.usable()?) else {
            return Ok(false);
        };
        let working = transaction.reader.read(&plaintext)?;
        let base = self.repo.stores(self.target).base(&self.target.plaintext);
        let forked_base = || {
            base.unmerged(stored, &self.repo.encryption)
                .filter(|base| relation(stored, base) == Relation::Diverged)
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
        transaction.put_at(&file, &merged, options)?;
        if !working.is_nothing() {
            transaction.put_at(&plaintext, &merged, WriteOptions::default())?;
        }
        Ok(true)
    }

    /// Plans to merge the files of a migrated state into its row, and to remove them. Returns whether there are both.
    fn plan_into_row(
        &self,
        transaction: &mut Transaction<'_>,
        conflict: Option<&Version>,
    ) -> Result<bool> {
        let leftovers = former::leftovers(&mut transaction.reader, false)?;
        if leftovers.is_empty() {
            return Ok(false);
        }
        let Some(mut merged) = transaction.reader.state()? else {
            return Ok(false);
        };
        add_origin(self.repo, self.target, &mut merged);
        let mut copies = Vec::from_iter(conflict.cloned());
        for copy in &leftovers {
            copies.extend(copy.found.clone()?.real().cloned());
        }
        copies.sort_by_key(|copy| std::cmp::Reverse(copy.serial));
        for copy in &copies {
            merged = self.combine(copy, &merged, None)?;
        }
        transaction.put(
            &merged,
            WriteOptions {
                ledger: LedgerUpdate::Raise,
                ..WriteOptions::default()
            },
            false,
        )?;
        for copy in &leftovers {
            transaction.remove(&copy.address, Removal::ContainedIn(&merged))?;
        }
        Ok(true)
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
        let base = base
            .filter(|base| base.lineage == ours.lineage)
            .or_else(|| self.common_ancestor(ours, theirs));
        if base.is_none() && ours.lineage == theirs.lineage {
            warning!(
                "{}: no common ancestor is at hand, so an instance that one side lacks is kept",
                self.target.id
            );
        }
        let hint =
            "keep one side with `--accept` on `encrypt` or `decrypt`, and import what it lacks";
        match merge::merge(base.as_deref(), ours, theirs, self.takes)
            .map_err(|error| error.or_hint(hint))?
        {
            Merged::Clean(state) => Ok(Version::new(state, "the merged state")),
            Merged::Conflicts(addresses) => {
                let take =
                    |address| format!("--take {}", shell_words::quote(&format!("{address}=ours")));
                let takes: Vec<_> = addresses.iter().take(3).map(take).collect();
                let command = self.target.id.command("merge", &takes.join(" "));
                let hint = format!(
                    "settle each as ours or theirs, as in {command}; ours is {}, theirs is {}",
                    ours.label, theirs.label
                );
                Err(error!("both sides changed {}", addresses.join(", "))
                    .refused(Problem::Forked)
                    .hint(hint))
            }
        }
    }

    fn descends(&self, newer: &Version, older: &Version) -> bool {
        trace(self.repo, self.target, newer, older).descends_from(older)
    }

    /// The newest version at hand that both are known to descend from.
    fn common_ancestor(&self, ours: &Version, theirs: &Version) -> Option<Version> {
        let (repo, target) = (self.repo, self.target);
        let best = ours
            .ancestry
            .ancestors
            .iter()
            .find(|id| theirs.ancestry.ancestors.contains(id));
        let listed = std::iter::once_with(|| history(repo, target, false))
            .flatten()
            .flat_map(|(entries, _)| entries);
        let earlier = listed
            .take(HISTORY_DEPTH)
            .flat_map(|entry| (entry.load)(&entry.id));
        let base = repo
            .stores(target)
            .base(&target.plaintext)
            .version(&repo.encryption);
        let mut found: Option<Version> = None;
        for candidate in base.into_iter().chain(earlier) {
            if Some(&candidate.version_id()) == best {
                return Some(candidate);
            }
            let is_newer = found
                .as_ref()
                .is_none_or(|found| found.serial < candidate.serial);
            if is_newer && self.descends(ours, &candidate) && self.descends(theirs, &candidate) {
                found = Some(candidate);
            }
        }
        found
    }
}
