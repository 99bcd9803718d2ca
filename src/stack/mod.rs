//! Stacks, and where their HCL says that their state lives. The HCL is the only source, and nothing is guessed.

pub mod backend;
mod cache;
mod find;
pub mod locate;
pub mod select;
mod target;
pub mod terragrunt;
pub mod variant;

use std::path::{Path, PathBuf};

pub use cache::{CACHE, cache_dirs, cache_name};
pub use find::{Finder, Folder};
pub use target::Target;

use crate::error::{Error, Result};
use crate::fs;
use crate::model::{Address, DEFAULT_WORKSPACE, ServerId, split_variant};
use crate::pg::{Creation, Table};

pub const STATE_FILE: &str = "terraform.tfstate";
pub const WORKSPACE_DIR: &str = "terraform.tfstate.d";

#[derive(Clone)]
pub struct Stack {
    /// From the root of the repository. A variant's is followed by what selects it.
    pub path: String,
    pub dir: PathBuf,
    pub backend: BackendConfig,
    /// Where Terragrunt makes its working folders. `None` for a plain root module.
    pub cache: Option<PathBuf>,
    /// For a variant that has no state yet, the path under which the state that it is to take is known.
    pub replaces: Option<String>,
}

#[derive(Clone)]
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

#[derive(Clone)]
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

    /// Whether any workspace has a file, in clear or encrypted.
    pub fn exist(&self) -> bool {
        [
            &self.path,
            &fs::with_suffix(&self.path, ".enc"),
            &self.workspace_dir,
        ]
        .iter()
        .any(|path| fs::present(path))
    }

    pub fn of(&self, workspace: &str) -> PathBuf {
        if workspace == DEFAULT_WORKSPACE {
            return self.path.clone();
        }
        self.workspace_dir.join(workspace).join(STATE_FILE)
    }
}

impl BackendConfig {
    /// Whether `-backend-config` could make it of the other, as far as that is known.
    pub fn is_like(&self, other: &Self) -> bool {
        matches!(
            (self, other),
            (Self::Local(_), Self::Local(_))
                | (Self::Pg(_), Self::Pg(_))
                | (Self::Local(_) | Self::Pg(_), Self::Unknown(_))
        )
    }

    pub fn tier(&self) -> Option<Tier> {
        match self {
            Self::Local(_) => Some(Tier::Zero),
            Self::Pg(_) => Some(Tier::One),
            Self::Other(_) | Self::Unknown(_) => None,
        }
    }

    pub fn address(&self, root: &Path, workspace: &str) -> Option<Address> {
        match self {
            Self::Local(files) => Some(Address::encrypted(root, &files.of(workspace))),
            Self::Pg(pg) => Some(Address::row(&pg.server, &pg.table, workspace)),
            Self::Other(_) | Self::Unknown(_) => None,
        }
    }
}

impl Stack {
    /// Its path without the variant.
    pub fn folder(&self) -> &str {
        split_variant(&self.path).0
    }

    pub fn variant(&self) -> Option<&str> {
        split_variant(&self.path).1
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self.backend, BackendConfig::Unknown(_))
    }

    pub fn with_backend(&self, backend: BackendConfig) -> Self {
        Self {
            backend,
            ..self.clone()
        }
    }

    pub fn name(&self) -> &str {
        fs::name(&self.dir)
    }

    pub fn tier(&self) -> Option<Tier> {
        self.backend.tier()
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
        self.backend.address(root, workspace)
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
