//! What `--from` and `--to` name: a folder, a file, an id from `history`, a keyword or a git revision.

use std::path::PathBuf;

use super::former::Reach;
use super::{Archive, Listing, Repo, Selection, errored, history, recorded};
use crate::error::{Result, error, some_of};
use crate::fs;
use crate::model::{Address, Version};
use crate::stack::Target;

pub enum Source<'a> {
    Archive(Box<Archive<'a>>),
    File(PathBuf),
    /// The errored state, wherever the engine left it.
    Errored,
    /// The version that this work tree last decrypted or encrypted.
    Base,
    History(String),
}

impl<'a> Source<'a> {
    pub fn parse(repo: &'a Repo, text: &str) -> Result<Self> {
        let path = fs::resolve(&repo.checkout.cwd.join(text));
        match text {
            _ if path.exists() && !path.is_dir() => return Ok(Self::File(path)),
            "errored" if !path.exists() => return Ok(Self::Errored),
            "base" if !path.exists() => return Ok(Self::Base),
            _ => {}
        }
        if let Some(archive) = Archive::open(repo, text)? {
            return Ok(Self::Archive(archive.into()));
        }
        if let Some(("git" | "pg" | "kept", _)) = text.split_once('-') {
            return Ok(Self::History(text.into()));
        }
        let kinds = "a folder, a file, a git revision or an id from `tgstate history`";
        Err(error!("`{text}` is not {kinds}"))
    }

    pub fn is_for_one_stack(&self) -> bool {
        matches!(self, Self::File(_) | Self::History(_))
    }

    /// The workspaces of `default`'s stack that the source has a state for, or may have.
    pub fn targets(&self, selection: &Selection<'_>, default: &Target) -> Result<Vec<Target>> {
        let (listing, more) = match self {
            Self::Archive(archive) => (Listing::Offline, archive.workspaces(default)?),
            Self::History(_) => (Listing::Reachable, Vec::new()),
            _ => (Listing::Offline, Vec::new()),
        };
        let mut targets = selection.targets(default, listing, more)?;
        // A file names no workspace, but the ledger may know its lineage.
        if let Self::File(path) = self {
            let repo = selection.repo;
            let version = repo.encryption.open_file(path)?;
            let is_its = |target: &Target| {
                let entry = recorded::entry(repo, target).ok().flatten();
                entry.is_some_and(|entry| entry.lineage == version.lineage)
                    || matches!(self.errored(repo, target), Ok(Some(_)))
            };
            targets = vec![targets.swap_remove(targets.iter().position(is_its).unwrap_or(0))];
        }
        Ok(targets)
    }

    /// The errored state that the source names, if it does.
    pub fn errored(&self, repo: &Repo, target: &Target) -> Result<Option<Address>> {
        let mut all = errored(repo, target)?;
        match self {
            Self::File(path) => all.retain(|address| repo.file(address).as_ref() == Some(path)),
            Self::Errored => {}
            _ => all.clear(),
        }
        if all.len() > 1 {
            let error = error!("there are several errored states: {}", some_of(&all, 8));
            return Err(error.hint("name one with --from"));
        }
        Ok(all.pop())
    }

    pub fn read(&self, repo: &Repo, target: &Target) -> Result<Option<Version>> {
        match self {
            Self::File(path) => repo.encryption.open_file(path).map(Some),
            Self::Errored => match self.errored(repo, target)?.and_then(|at| repo.file(&at)) {
                Some(file) => repo.encryption.open_file(&file).map(Some),
                None => Ok(None),
            },
            Self::Archive(archive) => archive.read(target),
            Self::Base => Ok(repo.base_version(target)),
            Self::History(id) => {
                let reach = match id.split_once('-') {
                    Some(("pg", _)) => Reach::Everywhere,
                    _ => Reach::Files,
                };
                let (entries, mut failures) = history(repo, target, reach)?;
                match entries.iter().find(|entry| entry.id == *id) {
                    Some(entry) => (entry.load)(id).map(Some),
                    None => failures.pop().map_or(Ok(None), Err),
                }
            }
        }
    }
}
