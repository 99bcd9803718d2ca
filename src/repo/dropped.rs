//! Work that git has dropped from the stored state, and that this work tree's base or git's history still has.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::OnceLock;

use indexmap::IndexMap;

use super::{Repo, ancestry, recorded};
use crate::fs;
use crate::git::Revision;
use crate::model::{Address, Version};
use crate::records::Base;
use crate::stack::Target;
use crate::state::{Relation, relation};

/// How many of a file's last committed versions are held against it.
const RECENT: usize = 4;

/// The base, if it has work that the encrypted state lacks. With no plaintext, it may be all that is left of that.
pub fn unmerged(repo: &Repo, target: &Target, stored: &Version) -> Option<Version> {
    let mut base = repo.base(target).unless_before(stored, &repo.encryption)?;
    match relation(&ancestry::trace(repo, target, stored, &base), &base) {
        Relation::Diverged => base.state.ancestry.prove(stored, Relation::Diverged),
        Relation::Ancestor => {}
        Relation::Descendant | Relation::Unknown => return None,
    }
    Some(base)
}

/// The bases that a state which has become a row has left in this work tree, with their versions.
pub fn bases_of_row(repo: &Repo, target: &Target, row: &Version) -> Vec<(Base, Version)> {
    let entry = recorded::entry(repo, target).ok().flatten();
    let former = entry
        .iter()
        .flat_map(|entry| entry.addresses().filter_map(Address::path));
    let mut files = BTreeSet::from_iter(former.map(|path| repo.checkout.path(path)));
    files.insert(target.plaintext.clone());
    // Where a file is left, that is what counts.
    files.retain(|file| !file.exists() && !fs::with_suffix(file, ".enc").exists());
    let open = |file: &PathBuf| {
        let base = repo.stores(target).base(file);
        let version = base.version(&repo.encryption)?;
        (version.lineage == row.lineage).then_some((base, version))
    };
    files.iter().filter_map(open).collect()
}

/// The one of those that was applied after the migration.
pub fn beside_row(repo: &Repo, target: &Target, row: &Version) -> Option<Version> {
    let migrated = recorded::entry(repo, target).ok()??.serial;
    let has_work = |base: &Version| {
        let traced = ancestry::trace(repo, target, row, base);
        let is_later = base.serial > migrated || base.serial >= row.serial;
        !traced.contains(base) && (is_later || relation(&traced, base) == Relation::Diverged)
    };
    let bases = bases_of_row(repo, target, row).into_iter();
    let mut base = bases.map(|(_, version)| version).find(has_work)?;
    base.state.ancestry.prove(row, Relation::Diverged);
    Some(base)
}

/// The commits to each encrypted file, newest first.
#[derive(Default)]
pub struct Commits(OnceLock<HashMap<PathBuf, Vec<Revision>>>);

/// A recent version whose work the committed state is proved to lack, as after a revert or a merge that took one side.
/// Its label is its id in the history.
pub fn by_commit(repo: &Repo, target: &Target, stored: &Version) -> Option<Version> {
    let file = target.encrypted_file();
    let git = repo.checkout.git_of(&file)?;
    let log = || {
        git.log_of_encrypted(ancestry::HISTORY_DEPTH)
            .unwrap_or_default()
    };
    let mut by_blob = IndexMap::new();
    for revision in repo.known.commits.0.get_or_init(log).get(&file)? {
        // `history` names a version for the commit that first had it.
        by_blob.insert(&revision.blob, &revision.commit);
    }
    if by_blob.len() < 2 || git.file_in("HEAD", &file).ok()?.as_deref() != stored.ciphertext() {
        return None;
    }
    let kept = repo.stores(target).kept();
    for (blob, commit) in by_blob.into_iter().take(RECENT) {
        let text = git
            .blob(blob)
            .ok()
            .filter(|text| Some(&**text) != stored.ciphertext());
        let open = |text| {
            repo.encryption
                .open_stored(text, &format!("git-{commit:.12}"))
                .ok()
        };
        let Some(mut other) = text.and_then(open) else {
            continue;
        };
        if other.lineage != stored.lineage || stored.contains(&other) {
            continue;
        }
        if other.serial > stored.serial && relation(stored, &other) != Relation::Diverged {
            return Some(other);
        }
        // One that this clone has set aside was dropped on purpose.
        if relation(&ancestry::trace(repo, target, stored, &other), &other) == Relation::Diverged
            && kept.has(other.id()) == Ok(false)
        {
            other.state.ancestry.prove(stored, Relation::Diverged);
            return Some(other);
        }
    }
    None
}

/// Under `--push`, the branch's version of an encrypted state, unless it is the one here.
pub fn on_branch(repo: &Repo, target: &Target, stored: Option<&Version>) -> Option<Version> {
    let (tip, file) = (repo.push_tip.get()?, target.encrypted_file());
    let text = repo.checkout.git_of(&file)?.file_in(tip, &file).ok()??;
    if stored.and_then(Version::ciphertext) == Some(&text) {
        return None;
    }
    repo.encryption
        .decrypt_stored(text, "the state on the branch to push to")
        .ok()
}
