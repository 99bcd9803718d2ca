//! Earlier states in bulk: a git revision, a copy of the repository, or a backup with its manifest.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::ledger::{self, Entries};
use super::{Location, Place, Repo, Slot, Version};
use crate::error::{Context, Result, error};
use crate::fs;
use crate::stack::{Files, STATE_FILE, Stack};

const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub states: Vec<ManifestEntry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ManifestEntry {
    /// From the backup's folder.
    pub file: String,
    /// `None` for a row that no stack claims.
    pub stack: Option<String>,
    /// For such a row, a stack on the same server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub beside: Option<String>,
    pub workspace: String,
    #[serde(flatten)]
    pub location: Location,
    pub lineage: String,
    pub serial: u64,
}

impl Manifest {
    const FILE: &str = "manifest.json";

    pub fn load(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(Self::FILE);
        let Some(text) = fs::read_text(&path, fs::STATE_LIMIT)? else {
            return Ok(None);
        };
        let manifest: Self = serde_json::from_str(&text).context(format_args!(
            "{} is not a backup's manifest",
            path.display()
        ))?;
        if manifest.format != FORMAT {
            return Err(error!(
                "{} has a newer format than this tgstate reads",
                path.display()
            )
            .hint("upgrade tgstate"));
        }
        if !manifest.states.iter().all(|entry| {
            Path::new(&entry.file)
                .components()
                .all(|part| matches!(part, Component::Normal(_)))
        }) {
            return Err(error!("{} names a file outside its folder", path.display()).corrupt());
        }
        Ok(Some(manifest))
    }

    /// Adds or replaces entries. None is ever dropped, since its file may be the last copy.
    pub fn update(dir: &Path, entries: Vec<ManifestEntry>) -> Result<()> {
        let old = Self::load(dir)?;
        let all = old
            .iter()
            .flat_map(|old| old.states.clone())
            .chain(entries)
            .map(|entry| (entry.file.clone(), entry));
        let new = Self {
            format: FORMAT,
            states: all.collect::<BTreeMap<_, _>>().into_values().collect(),
        };
        if old.as_ref() == Some(&new) {
            return Ok(());
        }
        fs::write(
            &dir.join(Self::FILE),
            &(serde_json::to_string_pretty(&new).context("the manifest")? + "\n"),
            fs::SHARED,
        )
    }
}

pub struct Archive {
    pub name: String,
    content: Content,
    /// The ledger as it was then, which knows where each state lay.
    ledger: Entries,
}

enum Content {
    Backup(PathBuf, Manifest),
    /// By the path that each file has in the work tree: its blob.
    Commit(BTreeMap<PathBuf, String>),
    Checkout(PathBuf),
}

impl Archive {
    /// Opens a folder, else a revision. `None` if the name is neither.
    pub fn open(repo: &Repo, name: &str) -> Result<Option<Self>> {
        let dir = repo.cwd.join(name);
        let content = if dir.is_dir() {
            Manifest::load(&dir)?.map_or_else(
                || Content::Checkout(dir.clone()),
                |manifest| Content::Backup(dir.clone(), manifest),
            )
        } else {
            let Some((git, commit)) = repo
                .git
                .as_ref()
                .and_then(|git| Some((git, git.resolve(name)?)))
            else {
                return Ok(None);
            };
            Content::Commit(git.tree(&commit)?)
        };
        let mut archive = Self {
            name: name.into(),
            content,
            ledger: Entries::new(),
        };
        archive.ledger = archive
            .text(repo, &repo.ledger.path)?
            .and_then(|text| ledger::parse(&text).ok())
            .unwrap_or_default();
        Ok(Some(archive))
    }

    fn text(&self, repo: &Repo, path: &Path) -> Result<Option<String>> {
        match (&self.content, path.strip_prefix(&repo.root)) {
            (Content::Commit(blobs), _) => blobs
                .get(path)
                .map(|blob| fs::decode(repo.blob(blob)?))
                .transpose(),
            (Content::Checkout(dir), Ok(path)) => fs::read_text(&dir.join(path), fs::STATE_LIMIT),
            _ => Ok(None),
        }
    }

    /// A backup's entries.
    pub fn entries(&self) -> &[ManifestEntry] {
        if let Content::Backup(_, manifest) = &self.content {
            &manifest.states
        } else {
            &[]
        }
    }

    pub fn read_entry(&self, repo: &Repo, entry: &ManifestEntry) -> Result<Option<Version>> {
        let Content::Backup(dir, _) = &self.content else {
            return Ok(None);
        };
        repo.version_of_file(&dir.join(&entry.file)).map(Some)
    }

    /// The paths that the stack has had, newest first.
    fn paths(repo: &Repo, stack: &Stack) -> Result<Vec<String>> {
        let ledger = repo.ledger.saved()?;
        let entries = ledger
            .get(&stack.path)
            .into_iter()
            .flat_map(|all| all.values());
        Ok([stack.path.clone()]
            .into_iter()
            .chain(entries.flat_map(|entry| {
                entry
                    .formerly
                    .iter()
                    .rev()
                    .map(|former| former.stack.clone())
            }))
            .collect())
    }

    fn layouts(repo: &Repo, stack: &Stack) -> Result<Vec<Files>> {
        let usual = |path: &String| {
            [
                repo.former_files(path),
                Files::beside(fs::clean(&repo.root.join(path).join(STATE_FILE))),
            ]
        };
        Ok([repo.files(stack)]
            .into_iter()
            .chain(Self::paths(repo, stack)?.iter().flat_map(usual))
            .collect())
    }

    pub fn workspaces(&self, repo: &Repo, stack: &Stack) -> Result<Vec<String>> {
        let paths = Self::paths(repo, stack)?;
        let listed = self.entries().iter().filter(|entry| {
            entry
                .stack
                .as_ref()
                .is_some_and(|path| paths.contains(path))
        });
        let mut names: Vec<String> = listed.map(|entry| entry.workspace.clone()).collect();
        names.extend(
            self.ledger
                .get(&stack.path)
                .into_iter()
                .flat_map(|all| all.keys().cloned()),
        );
        for dir in Self::layouts(repo, stack)?
            .into_iter()
            .map(|files| files.workspace_dir)
        {
            match (&self.content, dir.strip_prefix(&repo.root)) {
                (Content::Commit(blobs), _) => {
                    let inside = blobs
                        .range(dir.clone()..)
                        .map_while(|(path, _)| path.strip_prefix(&dir).ok());
                    names.extend(
                        inside
                            .filter_map(|path| Some(path.parent()?.to_str()?.to_owned()))
                            .filter(|name| !name.is_empty()),
                    );
                }
                (Content::Checkout(copy), Ok(dir)) => names.extend(
                    fs::list(&copy.join(dir))?
                        .iter()
                        .map(|dir| fs::name(dir).into()),
                ),
                _ => {}
            }
        }
        Ok(names)
    }

    /// The slot's state as it was then. Of several copies, the one with the highest serial.
    pub fn read(&self, slot: &Slot<'_>) -> Result<Option<Version>> {
        let (repo, paths) = (slot.repo, Self::paths(slot.repo, slot.stack)?);
        let listed = |path: &String| {
            self.entries().iter().find(|entry| {
                entry.stack.as_ref() == Some(path) && entry.workspace == slot.workspace
            })
        };
        if let Some(entry) = paths.iter().find_map(listed) {
            return self.read_entry(repo, entry);
        }
        let then = paths
            .iter()
            .filter_map(|path| self.ledger.get(path)?.get(&slot.workspace));
        let mut places: Vec<Place> = then
            .flat_map(|entry| repo.places(&entry.location))
            .collect();
        places.extend(
            Self::layouts(repo, slot.stack)?
                .iter()
                .flat_map(|files| Place::pair(&files.of(&slot.workspace))),
        );
        places.sort();
        places.dedup();
        let mut newest: Option<Version> = None;
        for (place, file) in places
            .iter()
            .filter_map(|place| Some((place, place.file()?)))
        {
            let Some(text) = self
                .text(repo, file)?
                .filter(|text| !text.is_empty() || matches!(place, Place::Sealed(_)))
            else {
                continue;
            };
            let version = repo.version(text, format!("{} in {}", repo.show(file), self.name))?;
            newest = newest
                .filter(|newest| newest.serial >= version.serial)
                .or(Some(version));
        }
        Ok(newest)
    }
}
