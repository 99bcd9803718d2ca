//! The two versions that a git merge or rebase has brought together in one encrypted file.

use std::path::Path;

use crate::error::{Kind, Result};
use crate::fs;
use crate::git::{Git, Revision, Stages};
use crate::model::{Address, Version};
use crate::repo::Repo;

pub struct Sides {
    pub ours: Version,
    pub theirs: Version,
    /// What git took for their base, which after a cherry-pick is none.
    pub base: Option<Version>,
}

impl Sides {
    /// Those of a conflict, or of a file that git has merged by lines into one that does not open.
    pub fn of(repo: &Repo, file: &Path, stages: Option<&Stages>) -> Result<Option<Self>> {
        let Some(git) = repo.checkout.git_of(file) else {
            return Ok(None);
        };
        // With its address, git's history of the file can fill in what a side's record lacks.
        let address = Some(Address::encrypted(
            &repo.checkout.root,
            &file.with_extension(""),
        ));
        let read = |blob, label| {
            let version = repo.encryption.open_stored(git.blob(blob)?, label)?;
            Result::<_>::Ok(Version {
                address: address.clone(),
                ..version
            })
        };
        if let Some([base, Some(ours), Some(theirs)]) = stages {
            let base = base.as_ref().and_then(|id| read(id, "the merge base").ok());
            return Ok(Some(Self {
                ours: read(ours, "our side")?,
                theirs: read(theirs, "their side")?,
                base,
            }));
        }
        if stages.is_some()
            || !repo
                .encryption
                .open_file(file)
                .is_err_and(|error| error.kind == Kind::Corrupt)
        {
            return Ok(None);
        }
        let read = |commit: &str, label| {
            repo.encryption
                .open_stored(git.file_in(commit, file).ok()??, label)
                .ok()
        };
        let Some([ours, theirs]) = parents(git, file)? else {
            return Ok(None);
        };
        let sides = read(&ours, "our side").zip(read(&theirs, "their side"));
        Ok(sides.map(|(ours, theirs)| Self {
            ours,
            theirs,
            base: None,
        }))
    }

    /// The side with the newer data key, which the result goes on from, so that a merge never undoes a rekey.
    pub fn with_newer_key(self) -> Version {
        std::cmp::max_by_key(self.theirs, self.ours, Version::key_created)
    }
}

/// The commits whose files were spliced: in a merge under way, in one that is committed, or in a rebase.
fn parents(git: &Git, file: &Path) -> Result<Option<[String; 2]>> {
    if let Some(incoming) = git.incoming() {
        return Ok(Some(["HEAD".into(), incoming.into()]));
    }
    let last = git.log("HEAD", file, false)?.into_iter().next();
    // A file that was damaged after its commit has no sides.
    let is_as_committed =
        |last: &Revision| git.blob(&last.blob).map(Some) == fs::read_text(file, fs::STATE_LIMIT);
    let Some(Revision { commit, .. }) = last.filter(is_as_committed) else {
        return Ok(None);
    };
    let second = git
        .resolve(&format!("{commit}^2"))
        .unwrap_or("ORIG_HEAD".into());
    Ok(Some([format!("{commit}^"), second]))
}
