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
        archive.ledger = ledger::parse(&text.unwrap_or_default()).unwrap_or_default();
        for entry in archive.entries().to_vec() {
            if let Some(stack) = &entry.stack {
                let id = StateId::new(stack, &entry.workspace);
                archive.listed.insert(id, entry);
            }
        }
        Ok(Some(archive))
    }

    fn text(&self, path: &Path) -> Result<Option<String>> {
        match (&self.content, path.strip_prefix(&self.repo.checkout.root)) {
            (Content::Commit(git, blobs), _) => blobs.get(path).map(|id| git.blob(id)).transpose(),
            (Content::Checkout(dir), Ok(path)) => fs::read_text(&dir.join(path), fs::STATE_LIMIT),
            _ => Ok(None),
        }
    }

    /// The names of the folders in one.
    fn folders(&self, dir: &Path) -> Result<Vec<String>> {
        match (&self.content, dir.strip_prefix(&self.repo.checkout.root)) {
            (Content::Commit(_, blobs), _) => {
                let later = blobs.range(dir.to_owned()..);
                let inside = later.map_while(|(path, _)| path.strip_prefix(dir).ok());
                let folder = |path: &Path| Some(path.parent()?.file_name()?.to_str()?.into());
                Ok(inside.filter_map(folder).collect())
            }
            (Content::Checkout(copy), Ok(dir)) => fs::folder_names(&copy.join(dir)),
            _ => Ok(Vec::new()),
        }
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
        let file = dir.join(&entry.file);
        self.repo.encryption.open_file(&file).map(Some)
    }

    /// The paths that the stack has had, newest first.
    fn paths(&self, target: &Target) -> Result<Vec<String>> {
        let (ledger, stack) = (self.repo.ledger.saved()?, &target.id.stack);
        let former = ledger::formerly(&ledger, stack).map(|former| &former.stack);
        Ok([stack].into_iter().chain(former).cloned().collect())
    }

    fn layouts(&self, target: &Target) -> Result<Vec<Files>> {
        let own = target.stack.as_ref().and_then(|stack| stack.files());
        let mut layouts = Vec::from_iter(own.cloned());
        for path in self.paths(target)? {
            let in_stack = self.repo.checkout.path(&path).join(STATE_FILE);
            layouts.extend([self.repo.usual_files(&path), Files::beside(in_stack)]);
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
        let (repo, workspace) = (self.repo, &target.id.workspace);
        let mut plaintexts = indexmap::IndexSet::new();
        for path in self.paths(target)? {
            let id = StateId::new(&path, workspace);
            if let Some(entry) = self.listed.get(&id) {
                return self.read_entry(entry);
            }
            let recorded = self.ledger.get(&id).and_then(|entry| entry.address.path());
            plaintexts.extend(recorded.map(|path| repo.checkout.path(path)));
        }
        plaintexts.extend(self.layouts(target)?.iter().map(|them| them.of(workspace)));
        let pair = |path: &PathBuf| Address::pair(&repo.checkout.root, path);
        let mut versions = Vec::new();
        for address in plaintexts.iter().flat_map(pair) {
            let text = self.text(&repo.file(&address).unwrap_or_default())?;
            if let Some(text) = text.filter(|text| !text.is_empty() || address.is_encrypted()) {
                let label = format!("{address} in {}", self.name);
                versions.push(repo.encryption.open_stored(text, &label)?);
            }
        }
        Ok(versions.into_iter().rev().max_by_key(|it| it.serial))
    }
}
