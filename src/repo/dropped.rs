//! Work that git has dropped from the stored state, and that this work tree's base or git's history still has.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::OnceLock;

use super::{Repo, ancestry, recorded};
use crate::git::Revision;
use crate::model::Version;
use crate::stack::Target;
use crate::state::{Relation, relation};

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

/// The same for a state that has become a row, whose last file in this work tree was applied after the migration.
pub fn beside_row(repo: &Repo, target: &Target, row: &Version) -> Option<Version> {
    let mut base = repo
        .base_version(target)
        .filter(|base| base.lineage == row.lineage)?;
    let traced = ancestry::trace(repo, target, row, &base);
    let migrated = recorded::entry(repo, target).ok()??.serial;
    let is_later = base.serial > migrated || base.serial >= row.serial;
    if traced.contains(&base) || !is_later && relation(&traced, &base) != Relation::Diverged {
        return None;
    }
    base.state.ancestry.prove(row, Relation::Diverged);
    Some(base)
}

/// The commits to each encrypted file, newest first.
#[derive(Default)]
pub struct Commits(OnceLock<HashMap<PathBuf, Vec<Revision>>>);

/// The later version that a commit has taken back, as `git revert` does by bringing back the very file from before.
pub fn reverted(repo: &Repo, target: &Target, stored: &Version) -> Option<(String, u64)> {
    let file = target.encrypted_file();
    let git = repo.checkout.git_of(&file)?;
    let all = repo.known.commits.0.get_or_init(|| {
        git.log_of_encrypted(ancestry::HISTORY_DEPTH)
            .unwrap_or_default()
    });
    let (last, earlier) = all.get(&file)?.split_first()?;
    let between = &earlier[..earlier
        .iter()
        .rposition(|revision| revision.blob == last.blob)?];
    let open = |revision: &Revision| {
        repo.encryption
            .open_stored(git.blob(&revision.blob).ok()?, "")
            .ok()
    };
    open(last).filter(|committed| committed.same_as(stored))?;
    let later = between
        .iter()
        .filter_map(|revision| Some((revision, open(revision)?)));
    let later = later
        .filter(|(_, version)| version.lineage == stored.lineage && version.serial > stored.serial);
    let (revision, version) = later.max_by_key(|(_, version)| version.serial)?;
    Some((format!("git-{:.12}", revision.commit), version.serial))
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
