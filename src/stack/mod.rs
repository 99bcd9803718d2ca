//! Stacks, and where their HCL says that their state lives. The HCL is the only source, and nothing is guessed.

mod cache;
mod find;
pub mod locate;
pub mod select;
mod target;

use std::path::{Path, PathBuf};

pub use cache::{CACHE, cache_dirs, cache_name};
pub use find::Finder;
pub use target::Target;

use crate::error::{Error, Result};
use crate::fs;
use crate::model::{Address, DEFAULT_WORKSPACE, ServerId};
use crate::pg::{Creation, Table};

pub const STATE_FILE: &str = "terraform.tfstate";
pub const WORKSPACE_DIR: &str = "terraform.tfstate.d";

pub struct Stack {
    /// From the root of the repository.
    pub path: String,
    pub dir: PathBuf,
    pub backend: BackendConfig,
    /// Where Terragrunt makes its working folders. `None` for a plain root module.
    pub cache: Option<PathBuf>,
}

pub enum BackendConfig {
    Local(Files),
    Pg(Pg),
    /// Has no tier, and is left alone.
    Other(String),
    Unknown(Error),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tier {
    Zero,
    One,
}

/// The plaintext files of the local backend.
#[derive(Clone, PartialEq)]
pub struct Files {
    pub path: PathBuf,
    pub workspace_dir: PathBuf,
}

pub struct Pg {
    pub server: ServerId,
    pub table: Table,
    pub creation: Creation,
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
            return self.path.clone();
        }
        self.workspace_dir.join(workspace).join(STATE_FILE)
    }
}

impl Stack {
    pub fn name(&self) -> &str {
        fs::name(&self.dir)
    }

    pub fn tier(&self) -> Option<Tier> {
        match self.backend {
            BackendConfig::Local(_) => Some(Tier::Zero),
            BackendConfig::Pg(_) => Some(Tier::One),
            BackendConfig::Other(_) | BackendConfig::Unknown(_) => None,
        }
    }

    pub fn files(&self) -> Option<&Files> {
        match &self.backend {
            BackendConfig::Local(files) => Some(files),
            _ => None,
        }
    }

    pub fn pg(&self) -> Option<&Pg> {
        match &self.backend {
            BackendConfig::Pg(pg) => Some(pg),
            _ => None,
        }
    }

    /// Where a workspace's state is stored, if tgstate looks after it.
    pub fn address(&self, root: &Path, workspace: &str) -> Option<Address> {
        match &self.backend {
            BackendConfig::Local(files) => Some(Address::encrypted(root, &files.of(workspace))),
            BackendConfig::Pg(pg) => Some(Address::row(&pg.server, &pg.table, workspace)),
            BackendConfig::Other(_) | BackendConfig::Unknown(_) => None,
        }
    }

    /// The folders in which Terragrunt has run an engine for this stack.
    pub fn cache_dirs(&self) -> Result<Vec<PathBuf>> {
        match &self.cache {
            Some(cache) => cache_dirs(cache, &self.dir),
            None => Ok(Vec::new()),
        }
    }

    /// The same, after the stack's own folder.
    pub fn working_dirs(&self) -> Result<Vec<PathBuf>> {
        Ok([vec![self.dir.clone()], self.cache_dirs()?].concat())
    }
}
