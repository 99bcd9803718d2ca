//! `--commit`: one commit of the encrypted states that a command worked on, and the ledger. Nothing else goes in.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use super::{Job, Report};
use crate::error::Result;
use crate::notice::{note, warning};
use crate::store::Place;

impl Job<'_> {
    pub(super) fn commits(&self) -> bool {
        self.commit || self.repo.config.git.commit
    }

    /// Commits if that was asked for, and adds any failure to the report.
    pub(super) fn committing(&self, mut report: Report, summary: &str) -> Report {
        if self.commits() && !self.repo.options.dry_run {
            let committed = self.commit_files(&report, summary);
            report.errors.extend(committed.err().map(|error| {
                error.or_hint("the state is safe in the work tree; commit it by hand")
            }));
        }
        report
    }

    fn commit_files(&self, report: &Report, summary: &str) -> Result<()> {
        let Some(git) = &self.repo.git else {
            warning!("nothing was committed, since this is not a git repository");
            return Ok(());
        };
        let changed: HashSet<PathBuf> = git.uncommitted()?.into_iter().collect();
        let (mut files, mut names) = (Vec::new(), BTreeSet::new());
        // What a failed stack has in its file is not vouched for.
        for entry in report
            .stacks
            .iter()
            .filter(|entry| entry.error.is_none() && entry.outcome != "skipped")
        {
            let Some(stack) = self.stacks.iter().find(|stack| stack.path == entry.path) else {
                continue;
            };
            let slot = self.slot(stack, &entry.workspace);
            let retired = slot
                .former_places(true)?
                .into_iter()
                .filter(|place| place.file().is_some_and(|file| !file.exists()));
            for place in retired.chain([slot.home()]) {
                if let Place::Sealed(file) | Place::Plain(file) = place
                    && changed.contains(&file)
                {
                    files.push(file);
                    names.insert(stack.name());
                }
            }
        }
        files.extend(changed.get(&self.repo.ledger.path).cloned());
        if files.is_empty() {
            return Ok(());
        }
        if git.incoming().is_some() {
            note!(
                "git is in the middle of a merge or rebase, so the state is staged for its commit"
            );
            return git.stage(&files);
        }
        let subject = match (names.len(), &self.stacks[..]) {
            (0, [only]) => format!("state({}): update the ledger", only.name()),
            (0, _) => "state: update the ledger".into(),
            (1..=3, _) => format!("state({}): {summary}", Vec::from_iter(names).join(",")),
            (count, _) => format!("state({count} stacks): {summary}"),
        };
        git.commit(&files, &subject)?;
        note!("committed `{subject}`; push it so that others build on it");
        Ok(())
    }
}

/// The subject that pipelines know from the `tg` script.
pub(super) const UPDATE: &str = "update encrypted state";
