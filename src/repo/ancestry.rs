//! Ancestry that a version's own record lacks: a row has no record, and stock sops drops a file's. Git fills in.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::Repo;
use crate::error::Result;
use crate::git::Git;
use crate::model::{Address, Version};
use crate::records::ledger::{self, Entries};
use crate::stack::Target;
use crate::state::{self, Relation, State, Verdict, relation};
use crate::threads::Memo;

/// How many of a file's commits are searched.
pub const HISTORY_DEPTH: usize = 1000;

/// The verdict, after asking git about what looks like a fork.
pub fn judge(repo: &Repo, incoming: &Version, current: &Version) -> Verdict {
    match state::judge(incoming, Some(current), None) {
        Verdict::Forked if history_has(repo, incoming, current) => Verdict::Advance,
        Verdict::Forked if history_has(repo, current, incoming) => Verdict::Behind,
        verdict => verdict,
    }
}

pub fn contains(repo: &Repo, target: &Target, outer: &Version, inner: &Version) -> bool {
    outer.contains(inner) || trace(repo, target, outer, inner).contains(inner)
}

/// `newer`, with whatever can be proved of what it is to `older`.
pub fn trace(repo: &Repo, target: &Target, newer: &Version, older: &State) -> Version {
    let mut traced = newer.clone();
    if newer.lineage != older.lineage || newer.serial <= older.serial || newer.descends_from(older)
    {
        return traced;
    }
    let proved = if history_has(repo, newer, older) {
        Relation::Descendant
    } else {
        let mut row = newer.clone();
        add_origin(repo, target, &mut row);
        // The row may have passed through any version after the last one that is known.
        let last_known = row.ancestry.ancestors.first().map(|version| version.0);
        if last_known < Some(older.serial) {
            return traced;
        }
        relation(&row, older)
    };
    traced
        .state
        .ancestry
        .proved
        .push((older.version_id(), proved));
    traced
}

/// Whether an earlier commit of the file of `newer` holds `older`, behind a gap that stock sops has left in the records.
fn history_has(repo: &Repo, newer: &Version, older: &State) -> bool {
    let Some(address) = newer
        .address
        .as_ref()
        .filter(|address| address.is_encrypted())
    else {
        return false;
    };
    let file = address.file(&repo.checkout.root).unwrap_or_default();
    let Some(git) = repo.checkout.git_of(&file) else {
        return false;
    };
    if newer.serial <= older.serial {
        return false;
    }
    let has_gap = |version: &Version| !version.ancestry.reaches(older.serial);
    let mut gap = has_gap(newer);
    for blob in line_of_blobs(git, &file, newer).iter().take(HISTORY_DEPTH) {
        let Ok(version) = git
            .blob(blob)
            .and_then(|text| repo.encryption.open(text, ""))
        else {
            continue;
        };
        gap |= version.serial > older.serial && has_gap(&version) && newer.descends_from(&version);
        if gap && version.same_as(older) {
            return true;
        }
    }
    false
}

/// The blobs that led to a file. During a merge it may be the other side's, which does not descend from ours.
fn line_of_blobs(git: &Git, file: &Path, version: &Version) -> Vec<String> {
    let blobs = |start| -> Vec<String> {
        let log = git.log(start, file, false).unwrap_or_default();
        log.into_iter().map(|revision| revision.blob).collect()
    };
    let theirs = git.incoming().map(blobs).unwrap_or_default();
    let their_text = theirs.first().and_then(|blob| git.blob(blob).ok());
    if their_text.is_some() && their_text.as_deref() == version.ciphertext() {
        return theirs;
    }
    blobs("HEAD")
}

/// Gives the target's row the ancestors that it is known to have: what this clone wrote to it, and the encrypted
/// file that was migrated into it.
pub fn add_origin(repo: &Repo, target: &Target, row: &mut Version) {
    if !target.address.is_remote() || row.address.as_ref() != Some(&target.address) {
        return;
    }
    if let Ok(Some(last)) = repo.last_writes.get(&target.id)
        && last.address == target.address
        && last.lineage == row.lineage
        && last.version.0 < row.serial
    {
        row.state.ancestry.inherit(&[last.version]);
    }
    if let Ok(Some(file)) = migrated_file(repo, target)
        && file.lineage == row.lineage
        && (file.serial < row.serial || file.same_as(row))
    {
        row.state.add_parent(&file);
    }
}

/// The encrypted file as it was in the commit that first has the state at its address. Any later version of the file
/// comes from a clone that had not pulled.
fn migrated_file(repo: &Repo, target: &Target) -> Result<Option<Version>> {
    let (Some(git), history) = (
        repo.checkout.git_of(&repo.ledger.path),
        &repo.known.ledger_history,
    ) else {
        return Ok(None);
    };
    let entry_in = |commit: &str| history.at(repo, git, commit).get(&target.id).cloned();
    for commit in history.commits(repo, git) {
        let (parent, Some(entry)) = (format!("{commit}^"), entry_in(commit)) else {
            continue;
        };
        let before = entry_in(&parent);
        if !entry.address.is_remote()
            || before
                .as_ref()
                .is_some_and(|before| before.address.is_remote())
        {
            continue;
        }
        let former = before
            .iter()
            .map(|before| &before.address)
            .chain(entry.addresses());
        let path = former
            .filter_map(Address::path)
            .last()
            .unwrap_or(&target.plaintext);
        let file = crate::fs::with_suffix(&repo.checkout.path(path), ".enc");
        // A shallow clone lacks the parent, but has the file if the migration kept its source.
        let (text, lowest) = match git.file_in(&parent, &file)? {
            Some(text) => (Some(text), 0),
            None => (git.file_in(commit, &file)?, entry.serial),
        };
        let version = text
            .map(|text| repo.encryption.open_stored(text, "the migrated file"))
            .transpose()?;
        return Ok(version.filter(|version| (lowest..=entry.serial).contains(&version.serial)));
    }
    Ok(None)
}

/// The ledger as each commit has it.
#[derive(Default)]
pub struct LedgerHistory {
    commits: OnceLock<Vec<String>>,
    ledgers: Memo<String, Arc<Entries>>,
}

impl LedgerHistory {
    /// Those that changed it, on the side that is being merged too.
    fn commits(&self, repo: &Repo, git: &Git) -> &[String] {
        self.commits.get_or_init(|| {
            let starts = git.incoming().into_iter().chain(["HEAD"]);
            let lists = starts.flat_map(|start| git.commits_to(start, &repo.ledger.path));
            lists.flatten().take(HISTORY_DEPTH).collect()
        })
    }

    fn at(&self, repo: &Repo, git: &Git, commit: &str) -> Arc<Entries> {
        self.ledgers.get(commit.into(), || {
            let text = git.file_in(commit, &repo.ledger.path).ok().flatten();
            Arc::new(
                text.and_then(|text| ledger::parse(&text).ok())
                    .unwrap_or_default(),
            )
        })
    }
}
