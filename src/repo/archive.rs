//! Earlier states in bulk: a git revision, a copy of the repository, or a backup.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Repo;
use crate::error::Result;
use crate::fs;
use crate::git::Git;
use crate::model::{Address, StateId, Version};
use crate::records::ledger::{self, Entries};
use crate::records::{Manifest, ManifestEntry};
use crate::stack::{Files, STATE_FILE, Target};

pub struct Archive<'a> {
    pub name: String,
    repo: &'a Repo,
    content: Content<'a>,
    /// The ledger as it was then, which knows where each state lay.
    ledger: Entries,
    /// A backup's states, by the id of each that had a stack.
    listed: BTreeMap<StateId, ManifestEntry>,
}

enum Content<'a> {
    Backup(PathBuf, Manifest),
    /// By the path that each file has in the work tree: its blob.
    Commit(&'a Git, BTreeMap<PathBuf, String>),
    Checkout(PathBuf),
}

impl<'a> Archive<'a> {
    /// Opens a folder, else a revision. `None` if the name is neither.
    pub fn open(repo: &'a Repo, name: &str) -> Result<Option<Self>> {
        let dir = repo.checkout.cwd.join(name);
        let content = if dir.is_dir() {
            match Manifest::load(&dir)? {
                Some(manifest) => Content::Backup(dir, manifest),
                None => Content::Checkout(dir),
            }
        } else if let Some(git) = &repo.checkout.git
            && let Some(commit) = git.resolve(name)
        {
            Content::Commit(git, git.tree(&commit)?)
        } else {
            return Ok(None);
        };
        let mut archive = Self {
            name: name.into(),
            repo,
            content,
            ledger: Entries::new(),
            listed: BTreeMap::new(),
        };
        let text = archive.text(&repo.ledger.path)?;
        archive.ledger = text
            .and_then(|text| ledger::parse(&text).ok())
            .unwrap_or_default();
        let with_id = |entry: &ManifestEntry| {
            Some((
                StateId::new(entry.stack.as_ref()?, &entry.workspace),
                entry.clone(),
            ))
        };
        archive.listed = archive.entries().iter().filter_map(with_id).collect();
        Ok(Some(archive))
    }

    fn text(&self, path: &Path) -> Result<Option<String>> {
        match (&self.content, path.strip_prefix(&self.repo.checkout.root)) {
            (Content::Commit(git, blobs), _) => {
                blobs.get(path).map(|blob| git.blob(blob)).transpose()
            }
            (Content::Checkout(dir), Ok(path)) => fs::read_text(&dir.join(path), fs::STATE_LIMIT),
            _ => Ok(None),
        }
    }

    /// The names of the folders in one.
    fn folders(&self, dir: &Path) -> Result<Vec<String>> {
        Ok(
            match (&self.content, dir.strip_prefix(&self.repo.checkout.root)) {
                (Content::Commit(_, blobs), _) => {
                    let inside = blobs
                        .range(dir.to_owned()..)
                        .map_while(|(path, _)| path.strip_prefix(dir).ok());
                    inside
                        .filter_map(|path| Some(path.parent()?.file_name()?.to_str()?.into()))
                        .collect()
                }
                (Content::Checkout(copy), Ok(dir)) => fs::folder_names(&copy.join(dir))?,
                _ => Vec::new(),
            },
        )
    }

    /// A backup's entries.
    pub fn entries(&self) -> &[ManifestEntry] {
        match &self.content {
            Content::Backup(_, manifest) => &manifest.states,
            _ => &[],
        }
    }

    pub fn read_entry(&self, entry: &ManifestEntry) -> Result<Option<Version>> {
        let Content::Backup(dir, _) = &self.content else {
            return Ok(None);
        };
        self.repo
            .encryption
            .open_file(&dir.join(&entry.file))
            .map(Some)
    }

    /// The paths that the stack has had, newest first.
    fn paths(&self, target: &Target) -> Result<Vec<String>> {
        let (ledger, stack) = (self.repo.ledger.saved()?, &target.id.stack);
        let formerly =
            ledger::of_stack(&ledger, stack).flat_map(|(_, entry)| entry.formerly.iter().rev());
        Ok([stack]
            .into_iter()
            .chain(formerly.map(|former| &former.stack))
            .cloned()
            .collect())
    }

    fn layouts(&self, target: &Target) -> Result<Vec<Files>> {
        let mut layouts = Vec::from_iter(
            target
                .stack
                .as_ref()
                .and_then(|stack| stack.files().cloned()),
        );
        for path in self.paths(target)? {
            layouts.push(self.repo.usual_files(&path));
            layouts.push(Files::beside(
                self.repo.checkout.path(path).join(STATE_FILE),
            ));
        }
        Ok(layouts)
    }

    /// The workspaces that the target's stack had.
    pub fn workspaces(&self, target: &Target) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for path in self.paths(target)? {
            names.extend(ledger::of_stack(&self.listed, &path).map(|(id, _)| id.workspace.clone()));
            names.extend(ledger::of_stack(&self.ledger, &path).map(|(id, _)| id.workspace.clone()));
        }
        for files in self.layouts(target)? {
            names.extend(self.folders(&files.workspace_dir)?);
        }
        Ok(names)
    }

    /// The target's state as it was then. Of several copies, the one with the highest serial.
    pub fn read(&self, target: &Target) -> Result<Option<Version>> {
        let (root, workspace) = (&self.repo.checkout.root, &target.id.workspace);
        let ids: Vec<_> = self
            .paths(target)?
            .iter()
            .map(|path| StateId::new(path, workspace))
            .collect();
        if let Some(entry) = ids.iter().find_map(|id| self.listed.get(id)) {
            return self.read_entry(entry);
        }
        let recorded = ids
            .iter()
            .filter_map(|id| self.ledger.get(id)?.address.path());
        let mut plaintexts: indexmap::IndexSet<_> =
            recorded.map(|path| self.repo.checkout.path(path)).collect();
        plaintexts.extend(
            self.layouts(target)?
                .iter()
                .map(|files| files.of(workspace)),
        );
        let mut newest: Option<Version> = None;
        for address in plaintexts.iter().flat_map(|path| Address::pair(root, path)) {
            let text = self.text(&address.file(root).unwrap_or_default())?;
            let Some(text) = text.filter(|text| !text.is_empty() || address.is_encrypted()) else {
                continue;
            };
            let version = self
                .repo
                .encryption
                .open_stored(text, &format!("{address} in {}", self.name))?;
            if newest
                .as_ref()
                .is_none_or(|newest| newest.serial < version.serial)
            {
                newest = Some(version);
            }
        }
        Ok(newest)
    }
}
