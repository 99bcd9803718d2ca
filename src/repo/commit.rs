//! `--commit`: one commit of the encrypted states that a command worked on and the ledger, with the rules that say
//! whom they are for if that has changed. Nothing else goes in.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Entry, Outcome, Push, Repo, Report, former};
use crate::error::Result;
use crate::fs;
use crate::git::Git;
use crate::model::StateId;
use crate::notice::{note, warning};
use crate::sops::Envelope;
use crate::threads::LockTimeout;

/// The subject that pipelines know from the `tg` script.
pub const UPDATE: &str = "update encrypted state";
/// Git does not wait for its index. Other runs of ours take turns, and any other git command is waited out.
pub(super) const INDEX_WAIT: Duration = Duration::from_secs(20);

/// What a command has a say in, whether or not it has changed.
pub(super) struct Scope {
    pub ids: BTreeSet<StateId>,
    /// Their encrypted files, and those that they have left.
    pub states: BTreeSet<PathBuf>,
    /// Their `.sops.yaml` files, and whether the command has put each into effect as the work tree has it.
    pub rules: BTreeMap<PathBuf, bool>,
    pub subject: String,
}

pub fn commit(repo: &Repo, report: &Report, summary: &str, push: Option<&Push<'_>>) -> Result<()> {
    let Some(git) = &repo.checkout.git else {
        warning!("nothing was committed, since this is not a git repository");
        return Ok(());
    };
    let _turn = repo.checkout.lock_briefly(&git.top.join("\0commit"))?;
    let changed = git.uncommitted()?;
    let scope = Scope::of(repo, git, report, summary, &changed)?;
    let rules = scope
        .rules
        .iter()
        .filter_map(|(file, is_in_effect)| is_in_effect.then_some(file));
    let files = scope.states.iter().chain(rules).chain([&repo.ledger.path]);
    let files = Vec::from_iter(files.filter(|file| changed.contains(*file)).cloned());
    let committed = LockTimeout::new(INDEX_WAIT).wait(|| {
        let committed = commit_files(git, &files, &scope.subject);
        committed.or_else(|error| git.check_index_free().and(Err(error)))
    });
    let hint = "the state is safe in the work tree; `--commit` on the next command for that stack commits it";
    let committed = committed.map_err(|error| error.or_hint(hint));
    // A hook that refuses the commit must not keep a runner's work from the remote.
    if let Some(push) = push {
        return push.send(&scope).and(committed.map(drop));
    }
    if committed? {
        note!(
            "committed `{}`; push it so that others build on it",
            scope.subject
        );
    }
    Ok(())
}

/// Returns whether it has made a commit.
fn commit_files(git: &Git, files: &[PathBuf], subject: &str) -> Result<bool> {
    if files.is_empty() {
        return Ok(false);
    }
    git.check_index_free()?;
    if git.incoming().is_some() {
        note!("git is in the middle of a merge or rebase, so the state is staged for its commit");
        return git.stage(files).map(|()| false);
    }
    git.commit(files, subject).map(|()| true)
}

impl Scope {
    fn of(
        repo: &Repo,
        git: &Git,
        report: &Report,
        summary: &str,
        changed: &HashSet<PathBuf>,
    ) -> Result<Self> {
        let (mut ids, mut states, mut names) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        let mut rules = BTreeMap::from_iter(report.rules.iter().map(|file| (file.clone(), true)));
        // Nothing says that what a failed stack has in its file is right.
        let is_done = |entry: &&Entry| entry.error.is_none() && entry.outcome != Outcome::Skipped;
        for entry in report.stacks.iter().filter(is_done) {
            let Some(target) = &entry.target else {
                continue;
            };
            let former = former::addresses(repo, target)?;
            let former = former.iter().filter_map(|address| repo.file(address));
            for file in former
                .filter(|file| !file.exists())
                .chain(repo.file(&target.address))
            {
                if changed.contains(&file) {
                    names.insert(entry.name.as_str());
                }
                states.insert(file);
            }
            ids.insert(target.id.clone());
            // Without the rules, the next write of any clone would bring back a recipient that this one has dropped.
            if let Some(file) = repo.encryption.rules_file(&target.plaintext) {
                let is_in_effect =
                    changed.contains(&file) && has_other_recipients(git, &target.encrypted_file());
                *rules.entry(file).or_default() |= is_in_effect;
            }
        }
        states.retain(|file| file.starts_with(&git.top));
        rules.retain(|file, _| file.starts_with(&git.top));
        let subject = match (names.len(), &report.stacks[..]) {
            (0, _) if !changed.contains(&repo.ledger.path) => format!("state: {summary}"),
            (0, [only]) => format!("state({}): update the ledger", only.name),
            (0, _) => "state: update the ledger".into(),
            (1..=3, _) => format!("state({}): {summary}", Vec::from_iter(names).join(",")),
            (count, _) => format!("state({count} stacks): {summary}"),
        };
        Ok(Self {
            ids,
            states,
            rules,
            subject,
        })
    }
}

/// Whether an encrypted file lists others than it does in the last commit.
fn has_other_recipients(git: &Git, file: &Path) -> bool {
    let listed =
        |text: Result<Option<String>>| Some(Envelope::parse(text.ok()??).ok()?.recipients());
    let versions =
        listed(git.file_in("HEAD", file)).zip(listed(fs::read_text(file, fs::STATE_LIMIT)));
    versions.is_some_and(|(old, new)| old != new)
}
