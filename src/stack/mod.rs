//! Stacks, and where their HCL says that their state lives. The HCL is the only source, and nothing is guessed.

mod find;
mod locate;
mod select;

use std::path::{Path, PathBuf};

pub use find::Finder;

use crate::env::Secret;
use crate::error::{Error, Result};
use crate::fs;

pub const DEFAULT_WORKSPACE: &str = "default";
pub const STATE_FILE: &str = "terraform.tfstate";
pub const WORKSPACE_DIR: &str = "terraform.tfstate.d";
pub const CACHE: &str = ".terragrunt-cache";

#[derive(Clone)]
pub struct Stack {
    /// From the root of the repository.
    pub path: String,
    pub dir: PathBuf,
    pub backend: Backend,
    /// Where Terragrunt makes its working folders. `None` for a plain root module.
    pub cache: Option<PathBuf>,
}

#[derive(Clone)]
pub enum Backend {
    Local(Files),
    Pg(Pg),
    /// Has no tier, and is left alone.
    Other(String),
    Unknown(Error),
}

/// The plaintext files of the local backend.
#[derive(Clone, PartialEq)]
pub struct Files {
    pub path: PathBuf,
    pub workspace_dir: PathBuf,
}

#[derive(Clone)]
pub struct Pg {
    pub conn_str: Option<Secret>,
    pub schema: String,
    pub table: String,
    /// `None` under `skip_index_creation`.
    pub index: Option<String>,
    pub create_schema: bool,
    pub create_table: bool,
}

impl Files {
    /// The engines' defaults around the default workspace's file.
    pub fn beside(path: PathBuf) -> Self {
        Self {
            workspace_dir: path.with_file_name(WORKSPACE_DIR),
            path,
        }
    }

    pub fn of(&self, workspace: &str) -> PathBuf {
        if workspace == DEFAULT_WORKSPACE {
            self.path.clone()
        } else {
            self.workspace_dir.join(workspace).join(STATE_FILE)
        }
    }

    /// The names that have a folder, whether or not it holds a state.
    pub fn workspaces(&self) -> Result<Vec<String>> {
        let named = fs::list(&self.workspace_dir)?
            .into_iter()
            .filter(|dir| dir.is_dir())
            .map(|dir| fs::name(&dir).into());
        Ok(named.chain([DEFAULT_WORKSPACE.into()]).collect())
    }
}

impl Stack {
    /// A stack that no HCL describes any more.
    pub fn gone(root: &Path, path: &str) -> Self {
        let dir = fs::clean(&root.join(path));
        Self {
            path: path.into(),
            backend: Backend::Other("none".into()),
            cache: Some(dir.join(CACHE)),
            dir,
        }
    }

    pub fn name(&self) -> &str {
        fs::name(&self.dir)
    }

    pub fn tier(&self) -> Option<u8> {
        match self.backend {
            Backend::Local(_) => Some(0),
            Backend::Pg(_) => Some(1),
            Backend::Other(_) | Backend::Unknown(_) => None,
        }
    }

    /// The stack as a word of a shell command.
    pub fn argument(&self) -> String {
        shell_words::quote(&format!(
            "{}{}",
            if self.path.starts_with('-') { "./" } else { "" },
            self.path
        ))
        .into()
    }

    /// The folders in which Terragrunt has run an engine for this stack.
    pub fn cache_dirs(&self) -> Result<Vec<PathBuf>> {
        self.cache.as_deref().map_or(Ok(Vec::new()), cache_dirs)
    }
}

/// Each download is two levels down. With a `//` in the source, the engine runs in a folder below that.
fn cache_dirs(cache: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    let mut pending = vec![(cache.to_owned(), 0)];
    while let Some((dir, depth)) = pending.pop() {
        let entries = fs::list(&dir)?;
        let marked = |entry: &PathBuf| {
            matches!(
                fs::name(entry),
                ".terraform" | ".terragrunt-module-manifest" | "errored.tfstate"
            )
        };
        if depth == 2 || depth > 2 && entries.iter().any(marked) {
            found.push(dir);
        }
        let below = entries
            .into_iter()
            .filter(|entry| depth < 2 || !fs::name(entry).starts_with('.'));
        pending.extend(
            below
                .filter(|entry| entry.symlink_metadata().is_ok_and(|meta| meta.is_dir()))
                .map(|dir| (dir, depth + 1)),
        );
    }
    found.sort();
    Ok(found)
}
