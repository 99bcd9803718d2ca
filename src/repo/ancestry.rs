//! Ancestry that a version's own record lacks: a row has no record, and stock sops drops a file's. Git fills in.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use super::Repo;
use crate::error::Result;
use crate::git::Git;
use crate::model::{Address, StateId, Version};
use crate::records::ledger::{self, Entries};
use crate::stack::Target;
use crate::state::{self, Relation, State, Verdict, relation};
use crate::threads::Memo;

/// How many of a file's commits are searched.
pub const HISTORY_DEPTH: usize = 1000;

/// What a higher serial counts for, where nothing is known of the ancestry.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Strictness {
    /// An advance, unless it drops a resource.
    #[default]
    Usual,
    /// Nothing, since the two may have been applied apart.
    NeedsProof,
    /// An advance, since what it replaces is a backup that may be many versions old.
    OverBackup,
}

/// The verdict, with what git can prove.
pub fn judge(
    repo: &Repo,
    target: &Target,
    new: &Version,
    old: &Version,
    strictness: Strictness,
) -> Verdict {
    if strictness == Strictness::OverBackup {
        return state::judge_backup(new, old);
    }
    let needs_proof = strictness == Strictness::NeedsProof;
    match state::judge(new, Some(old)) {
        Verdict::Advance if needs_proof && !contains(repo, target, new, old) => Verdict::Forked,
        Verdict::Advance if is_passed_by(repo, new, old) => Verdict::Forked,
        Verdict::Forked if history_has(repo, new, old) => Verdict::Advance,
        Verdict::Forked if history_has(repo, old, new) => Verdict::Behind,
        verdict => verdict,
    }
}

pub fn contains(repo: &Repo, target: &Target, outer: &Version, inner: &Version) -> bool {
    outer.contains(inner) || trace(repo, target, outer, inner).contains(inner)
}

/// `newer`, with whatever can be proved of what it is to `older`.
pub fn trace(repo: &Repo, target: &Target, newer: &Version, older: &State) -> Version {
    let mut traced = newer.clone();
    let may_descend = newer.lineage == older.lineage && newer.serial > older.serial;
    if !may_descend || newer.descends_from(older) {
        return traced;
    }
    let mut proved = Relation::Descendant;
    if is_passed_by(repo, newer, older) {
        proved = Relation::Diverged;
    } else if !history_has(repo, newer, older) {
        let mut row = newer.clone();
        add_origin(repo, target, &mut row);
        // The row may have passed through any version after the last one that is known.
        if row.ancestry.ancestors.first().map(|last| last.0) < Some(older.serial) {
            return traced;
        }
        proved = relation(&row, older);
    }
    traced.state.ancestry.prove(older, proved);
    traced
}

/// Whether an earlier commit of the file of `newer` holds `older`, behind a gap that stock sops has left in the records.
fn history_has(repo: &Repo, newer: &Version, older: &State) -> bool {
    let address = newer.address.iter().find(|address| address.is_encrypted());
    let Some(file) = address.and_then(|address| repo.file(address)) else {
        return false;
    };
    let Some(git) = repo.checkout.git_of(&file) else {
        return false;
    };
    if newer.serial <= older.serial {
        return false;
    }
    let has_gap = |version: &Version| !version.ancestry.reaches(older.serial);
    let mut gap = has_gap(newer);
    let open = |blob: &String| repo.encryption.open(git.blob(blob)?, "");
    let blobs = line_of_blobs(git, &file, newer);
    for version in blobs.iter().take(HISTORY_DEPTH).flat_map(open) {
        gap |= version.serial > older.serial && has_gap(&version) && newer.descends_from(&version);
        if gap && version.same_as(older) {
            return true;
        }
    }
    false
}

/// Whether git has `older` on one side of a merge, and the line of `newer`, whose record does not tell, on the other.
fn is_passed_by(repo: &Repo, newer: &Version, older: &State) -> bool {
    let file = newer
        .address
        .as_ref()
        .filter(|address| address.is_encrypted());
    let Some(file) = file.and_then(|address| repo.file(address)) else {
        return false;
    };
    let Some(git) = repo.checkout.git_of(&file) else {
        return false;
    };
    if newer.lineage != older.lineage || relation(newer, older) != Relation::Unknown {
        return false;
    }
    let is_older = |blob: &String| {
        git.blob(blob)
            .and_then(|text| repo.encryption.open(text, ""))
            .is_ok_and(|it| it.same_as(older))
    };
    let line = line_of_blobs(git, &file, newer);
    let all = git
        .log("HEAD", &file, true)
        .unwrap_or_default()
        .into_iter()
        .map(|it| it.blob);
    let mut beside = all.filter(|blob| !line.contains(blob)).take(HISTORY_DEPTH);
    let is_committed = || {
        line.first()
            .is_some_and(|blob| git.blob(blob).ok().as_deref() == newer.ciphertext())
    };
    is_committed()
        && beside.any(|blob| is_older(&blob))
        && !line.iter().take(HISTORY_DEPTH).any(is_older)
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
    if let Ok(Some(last)) = repo.last_writes.get(&target.id)
        && last.address.is_remote()
        && row.address == Some(last.address)
        && last.lineage == row.lineage
        && last.version.0 < row.serial
    {
        row.state.ancestry.inherit(&[last.version]);
    }
    if !target.address.is_remote() || row.address.as_ref() != Some(&target.address) {
        return;
    }
    if let Ok(Some(file)) = migrated_file(repo, target)
        && file.lineage == row.lineage
        && (file.serial < row.serial || file.same_as(row))
    {
        row.state.add_parent(&file);
    } else if let Some(file) = committed_file(repo, target).filter(|file| file.same_as(row)) {
        row.state.add_parent(&file);
    }
}

/// The encrypted file that HEAD still has, until the migration is committed.
fn committed_file(repo: &Repo, target: &Target) -> Option<Version> {
    let file = target.encrypted_file();
    let text = repo.checkout.git_of(&file)?.file_in("HEAD", &file).ok()??;
    repo.encryption.open_stored(text, "").ok()
}

/// The encrypted file as it was in the commit that first has the state at its address. Any later version of the file
/// comes from a clone that had not pulled.
fn migrated_file(repo: &Repo, target: &Target) -> Result<Option<Version>> {
    let Some(git) = repo.checkout.git_of(&repo.ledger.path) else {
        return Ok(None);
    };
    let history = &repo.known.ledger_history;
    let (ledger, id) = (repo.ledger.saved()?, &target.id);
    let mut ids = vec![id.clone()];
    let former = ledger::formerly(&ledger, &id.stack);
    ids.extend(former.map(|old| StateId::new(&old.stack, &id.workspace)));
    let entry_in = |commit: &str| {
        let entries = history.at(repo, git, commit);
        ids.iter().find_map(|id| entries.get(id).cloned())
    };
    for commit in history.commits(repo, git) {
        let (parent, Some(entry)) = (format!("{commit}^"), entry_in(commit)) else {
            continue;
        };
        let before = entry_in(&parent).map(|before| before.address);
        if !entry.address.is_remote() || before.as_ref().is_some_and(Address::is_remote) {
            continue;
        }
        let former = before.iter().chain(entry.addresses());
        let path = former.filter_map(Address::path).last();
        let path = path.unwrap_or(&target.plaintext);
        let file = crate::fs::with_suffix(&repo.checkout.path(path), ".enc");
        // A shallow clone lacks the parent, but has the file if the migration kept its source.
        let (text, lowest) = match git.file_in(&parent, &file)? {
            Some(text) => (Some(text), 0),
            None => (git.file_in(commit, &file)?, entry.serial),
        };
        let Some(text) = text else { return Ok(None) };
        let version = Some(repo.encryption.open_stored(text, "the migrated file")?);
        return Ok(version.filter(|version| (lowest..=entry.serial).contains(&version.serial)));
    }
    Ok(None)
}

/// Whether a commit of this branch has had this lineage in the ledger for a state.
pub fn was_recorded(repo: &Repo, id: &StateId, lineage: &str) -> bool {
    let Some(git) = repo.checkout.git_of(&repo.ledger.path) else {
        return false;
    };
    let history = &repo.known.ledger_history;
    let entry_in = |commit: &String| history.at(repo, git, commit).get(id).cloned();
    let mut entries = history.commits(repo, git).iter().filter_map(entry_in);
    entries.any(|entry| entry.lineage == lineage)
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
            Arc::new(ledger::parse(&text.unwrap_or_default()).unwrap_or_default())
        })
    }
}
