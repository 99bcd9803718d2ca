//! Where a copy of a state lies: all that tells it from any other. Serialized, an address holds no secret.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::env::{self, Secret};
use crate::error::Error;
use crate::fs;
use crate::pg::{ConnInfo, Table};

/// A `path` is the plaintext's, from the root of the repository where it lies inside.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "backend")]
pub enum Address {
    #[serde(rename = "local")]
    Encrypted { path: PathBuf },
    #[serde(skip)]
    Plaintext { path: PathBuf },
    #[serde(rename = "pg")]
    Row(Row),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    #[serde(default, skip_serializing_if = "ServerId::is_shared")]
    pub server: ServerId,
    #[serde(flatten)]
    pub table: Table,
    /// Stored files give it beside the address.
    #[serde(skip)]
    pub workspace: String,
}

impl Row {
    /// Its table, as the command line names it.
    pub fn name(&self) -> String {
        match (&self.table.schema, self.table.name.as_str()) {
            (schema, "states") if !schema.contains(':') => format!("pg:{schema}"),
            (schema, table) => format!("pg:{schema}:{table}"),
        }
    }
}

impl Address {
    pub fn encrypted(root: &Path, plaintext: &Path) -> Self {
        let path = plaintext.strip_prefix(root).unwrap_or(plaintext).into();
        Self::Encrypted { path }
    }

    /// The encrypted file and the plaintext of one local state.
    pub fn pair(root: &Path, plaintext: &Path) -> [Self; 2] {
        let path: PathBuf = plaintext.strip_prefix(root).unwrap_or(plaintext).into();
        let encrypted = Self::Encrypted { path: path.clone() };
        [encrypted, Self::Plaintext { path }]
    }

    pub fn row(server: &ServerId, table: &Table, workspace: &str) -> Self {
        Self::Row(Row {
            server: server.clone(),
            table: table.clone(),
            workspace: workspace.into(),
        })
    }

    pub fn as_row(&self) -> Option<&Row> {
        match self {
            Self::Row(row) => Some(row),
            _ => None,
        }
    }

    /// The plaintext's path, for either file of a local state.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Encrypted { path } | Self::Plaintext { path } => Some(path),
            _ => None,
        }
    }

    /// The file itself.
    pub fn file(&self, root: &Path) -> Option<PathBuf> {
        let suffix = if self.is_encrypted() { ".enc" } else { "" };
        let plaintext = fs::clean(&root.join(self.path()?));
        Some(fs::with_suffix(&plaintext, suffix))
    }

    /// The copy that an engine works on, where it cannot use this one.
    pub fn plaintext(&self) -> Option<Self> {
        match self {
            Self::Encrypted { path } => Some(Self::Plaintext { path: path.clone() }),
            _ => None,
        }
    }

    /// As the HCL calls it.
    pub fn backend_name(&self) -> &'static str {
        match self {
            Self::Encrypted { .. } | Self::Plaintext { .. } => "local",
            Self::Row(_) => "pg",
        }
    }

    pub fn is_encrypted(&self) -> bool {
        matches!(self, Self::Encrypted { .. })
    }

    pub fn is_plaintext(&self) -> bool {
        matches!(self, Self::Plaintext { .. })
    }

    /// Whether it lies on a server, where other branches and other repositories write too.
    pub fn is_remote(&self) -> bool {
        self.path().is_none()
    }

    /// Whether it names a server, which the first version of the stored formats cannot.
    pub fn has_own_server(&self) -> bool {
        self.as_row().is_some_and(|row| !row.server.is_shared())
    }

    /// The same place for another workspace. A file's path names its workspace already.
    pub fn in_workspace(&self, workspace: &str) -> Self {
        match self {
            Self::Row(row) => Self::row(&row.server, &row.table, workspace),
            other => other.clone(),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Encrypted { path } => write!(f, "{}.enc", path.display()),
            Self::Plaintext { path } => write!(f, "{}", path.display()),
            Self::Row(row) if row.server.is_shared() => write!(f, "the row in {}", row.table),
            Self::Row(row) => write!(f, "the row in {} on {}", row.table, row.server.label()),
        }
    }
}

/// A database. Hosts have aliases, so two ids that differ may still be one database.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum ServerId {
    /// The repository's connection, which has other host names from CI and from a laptop.
    #[default]
    Shared,
    /// A stack's own. Its `conn_str` is at hand only while the HCL still has it, and is never stored.
    Own {
        recorded: ConnInfo,
        conn_str: Option<Secret>,
    },
}

impl ServerId {
    /// A `conn_str` that the stack took from `PG_CONN_STR` is not its own. A malformed one fails when it is used.
    pub fn of(conn_str: Option<&str>) -> Self {
        let Some(text) = conn_str.filter(|text| Some(*text) != env::var("PG_CONN_STR")) else {
            return Self::Shared;
        };
        let info = ConnInfo::parse(text).and_then(ConnInfo::with_environment);
        let recorded = info.unwrap_or_default().without_secrets();
        let conn_str = Some(Secret::new(text));
        Self::Own { recorded, conn_str }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Shared)
    }

    pub fn conn_str(&self) -> Option<&str> {
        match self {
            Self::Own { conn_str, .. } => conn_str.as_ref().map(Secret::expose),
            Self::Shared => None,
        }
    }

    /// `HOST:PORT/DATABASE`, or nothing for the shared one.
    pub fn label(&self) -> String {
        match self {
            Self::Own { recorded, .. } => recorded.label(),
            Self::Shared => String::new(),
        }
    }
}

impl PartialEq for ServerId {
    fn eq(&self, other: &Self) -> bool {
        self.label() == other.label()
    }
}

impl From<ServerId> for String {
    fn from(server: ServerId) -> Self {
        match server {
            ServerId::Own { recorded, .. } => recorded.to_url(),
            ServerId::Shared => Self::new(),
        }
    }
}

impl TryFrom<String> for ServerId {
    type Error = Error;

    fn try_from(url: String) -> Result<Self, Error> {
        let (recorded, conn_str) = (ConnInfo::parse(&url)?.without_secrets(), None);
        Ok(Self::Own { recorded, conn_str })
    }
}

#[cfg(test)]
mod tests;
