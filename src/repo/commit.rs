//! `--commit`: one commit of the encrypted states that a command worked on and the ledger, with the rules that say
//! who else they are for if that has changed. Nothing else goes in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indexmap::IndexSet;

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
/// Git does not wait for its index, so any other git command is waited out.
pub(super) const INDEX_WAIT: Duration = Duration::from_secs(20);

pub(super) struct Committed {
    /// The commit that was checked out, and the one made on it if anything had changed.
    pub before: Option<String>,
    pub made: Option<String>,
    pub subject: String,
    /// All but the ledger that the command has a say in, whether or not they changed. A state's file has its id.
    pub files: BTreeMap<PathBuf, Option<StateId>>,
}

pub fn commit(repo: &Repo, report: &Report, summary: &str, push: Option<&Push<'_>>) -> Result<()> {
    let Some(git) = &repo.checkout.git else {
        warning!("nothing was committed, since this is not a git repository");
        return Ok(());
    };
    let _turn = repo.checkout.lock_briefly(&git.top.join("\0commit"))?;
    let committed = LockTimeout::new(INDEX_WAIT).wait(|| {
        let committed = commit_files(repo, git, report, summary);
        committed.or_else(|error| git.check_index_free().and(Err(error)))
    });
    let hint = "the state is safe in the work tree; `--commit` on the next command commits it";
    let committed = committed.map_err(|error| error.or_hint(hint))?;
    if let Some(push) = push {
        let hint = "the state is committed here; `--push` on the next command pushes it";
        return push.send(&committed).map_err(|error| error.or_hint(hint));
    }
    if committed.made.is_some() {
        note!(
            "committed `{}`; push it so that others build on it",
            committed.subject
        );
    }
    Ok(())
}

fn commit_files(repo: &Repo, git: &Git, report: &Report, summary: &str) -> Result<Committed> {
    let (changed, root) = (git.uncommitted()?, &repo.checkout.root);
    let (mut files, mut names) = (BTreeMap::new(), IndexSet::new());
    // Nothing says that what a failed stack has in its file is right.
    for entry in report
        .stacks
        .iter()
        .filter(|entry: &&Entry| entry.error.is_none() && entry.outcome != Outcome::Skipped)
    {
        let Some(target) = &entry.target else {
            continue;
        };
        let former = former::addresses(repo, target)?;
        let former = former
            .iter()
            .filter(|address| address.is_encrypted())
            .filter_map(|address| address.file(root));
        for file in former
            .filter(|file| !file.exists())
            .chain(target.address.file(root))
        {
            if changed.contains(&file) {
                names.insert(entry.name.as_str());
            }
            files.insert(file, Some(target.id.clone()));
        }
        // Without the rules, the next write of any clone would bring back a recipient that this one has dropped.
        if let Some(rules) = repo
            .encryption
            .rules_file(&target.plaintext)
            .filter(|file| changed.contains(file))
            && has_other_recipients(git, &target.encrypted_file())
        {
            files.insert(rules, None);
        }
    }
    files.extend(report.rules.iter().map(|file| (file.clone(), None)));
    files.retain(|file, _| file.starts_with(&git.top));
    names.sort();
    let subject = match (names.len(), &report.stacks[..]) {
        (0, _) if !changed.contains(&repo.ledger.path) => format!("state: {summary}"),
        (0, [only]) => format!("state({}): update the ledger", only.name),
        (0, _) => "state: update the ledger".into(),
        (1..=3, _) => format!("state({}): {summary}", Vec::from_iter(names).join(",")),
        (count, _) => format!("state({count} stacks): {summary}"),
    };
    let all = files.keys().chain([&repo.ledger.path]);
    let to_commit = Vec::from_iter(all.filter(|file| changed.contains(*file)).cloned());
    let mut committed = Committed {
        before: git.resolve("HEAD"),
        made: None,
        subject,
        files,
    };
    if to_commit.is_empty() {
        return Ok(committed);
    }
    git.check_index_free()?;
    if git.incoming().is_some() {
        note!("git is in the middle of a merge or rebase, so the state is staged for its commit");
        return git.stage(&to_commit).map(|()| committed);
    }
    git.commit(&to_commit, &committed.subject)?;
    committed.made = git.resolve("HEAD");
    Ok(committed)
}

/// Whether an encrypted file lists others than it does in the last commit.
fn has_other_recipients(git: &Git, file: &Path) -> bool {
    let listed =
        |text: Result<Option<String>>| Some(Envelope::parse(text.ok()??).ok()?.recipients());
    let versions =
        listed(git.file_in("HEAD", file)).zip(listed(fs::read_text(file, fs::STATE_LIMIT)));
    versions.is_some_and(|(old, new)| old != new)
}
