//! `--commit`: one commit of the encrypted states that a command worked on, and the ledger. Nothing else goes in.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Entry, Outcome, Repo, Report, former};
use crate::error::Result;
use crate::git::Git;
use crate::notice::{note, warning};
use crate::threads::LockTimeout;

/// The subject that pipelines know from the `tg` script.
pub const UPDATE: &str = "update encrypted state";

pub fn commit(repo: &Repo, report: &Report, summary: &str) -> Result<()> {
    let Some(git) = &repo.checkout.git else {
        warning!("nothing was committed, since this is not a git repository");
        return Ok(());
    };
    // Git does not wait for its index. Other runs of ours take turns, and any other git command is waited out.
    let _turn = repo.checkout.lock_briefly(&git.top.join("\0commit"))?;
    let committed = LockTimeout::new(Duration::from_secs(20)).wait(|| {
        let committed = commit_files(repo, git, report, summary);
        committed.or_else(|error| git.check_index_free().and(Err(error)))
    });
    let hint = "the state is safe in the work tree; `--commit` on the next command commits it";
    committed.map_err(|error| error.or_hint(hint))
}

fn commit_files(repo: &Repo, git: &Git, report: &Report, summary: &str) -> Result<()> {
    let (changed, root) = (git.uncommitted()?, &repo.checkout.root);
    let (mut files, mut names) = (Vec::new(), BTreeSet::new());
    // Nothing says that what a failed stack has in its file is right.
    let is_done = |entry: &&Entry| entry.error.is_none() && entry.outcome != Outcome::Skipped;
    let done = report.stacks.iter().filter(is_done);
    let named = done.filter_map(|entry| Some((entry.target.as_ref()?, entry.name.as_str())));
    for (target, name) in named {
        let former = former::addresses(repo, target)?;
        let former = former.iter().filter_map(|address| address.file(root));
        let removed = former.filter(|file| !file.exists());
        let touched = removed.chain(target.address.file(root));
        for file in touched.filter(|file| changed.contains(file)) {
            files.push(file);
            names.insert(name);
        }
    }
    files.extend(changed.get(&repo.ledger.path).cloned());
    if files.is_empty() {
        return Ok(());
    }
    git.check_index_free()?;
    if git.incoming().is_some() {
        note!("git is in the middle of a merge or rebase, so the state is staged for its commit");
        return git.stage(&files);
    }
    let subject = match (names.len(), &report.stacks[..]) {
        (0, [only]) => format!("state({}): update the ledger", only.name),
        (0, _) => "state: update the ledger".into(),
        (1..=3, _) => format!("state({}): {summary}", Vec::from_iter(names).join(",")),
        (count, _) => format!("state({count} stacks): {summary}"),
    };
    git.commit(&files, &subject)?;
    note!("committed `{subject}`; push it so that others build on it");
    Ok(())
}
