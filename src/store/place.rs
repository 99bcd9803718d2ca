//! The three kinds of place that hold a state, and a state as read from one.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Location, Repo};
use crate::error::{Error, Result, error};
use crate::fs;
use crate::pg::Table;
use crate::sops::{self, Decrypted, Envelope};
use crate::state::{Ancestry, Id, Provenance, State, VersionId};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Row(Table),
    /// By the path of the encrypted file itself.
    Sealed(PathBuf),
    Plain(PathBuf),
}

pub fn encrypted_path(plaintext: &Path) -> PathBuf {
    fs::with_suffix(plaintext, ".enc")
}

impl Place {
    /// The encrypted file and the plaintext of one local state.
    pub fn pair(plaintext: &Path) -> [Self; 2] {
        [
            Self::Sealed(encrypted_path(plaintext)),
            Self::Plain(plaintext.to_owned()),
        ]
    }

    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::Row(_) => None,
            Self::Sealed(path) | Self::Plain(path) => Some(path),
        }
    }

    pub fn plaintext_path(&self) -> Option<PathBuf> {
        self.file().map(|path| {
            if matches!(self, Self::Sealed(_)) {
                path.with_extension("")
            } else {
                path.to_owned()
            }
        })
    }
}

impl Repo {
    pub fn show_place(&self, place: &Place) -> String {
        match place {
            Place::Row(table) => format!("the row in {table}"),
            Place::Sealed(path) | Place::Plain(path) => self.show(path),
        }
    }

    pub fn location(&self, place: &Place) -> Location {
        match place {
            Place::Row(table) => Location::Pg {
                schema: table.schema.clone(),
                table: table.name.clone(),
            },
            file => Location::Local {
                path: self.show(&file.plaintext_path().unwrap_or_default()),
            },
        }
    }

    pub fn places(&self, location: &Location) -> Vec<Place> {
        match location {
            Location::Pg { schema, table } => vec![Place::Row(Table {
                schema: schema.clone(),
                name: table.clone(),
            })],
            Location::Local { path } => Place::pair(&fs::clean(&self.root.join(path))).into(),
        }
    }

    /// Reads text that may be a plaintext or an encrypted state.
    pub fn version(&self, text: String, label: String) -> Result<Version> {
        let encrypted = sops::is_encrypted(&text);
        self.parse(text, encrypted, &label)
    }

    pub fn version_of_blob(&self, blob: &str, label: String) -> Result<Version> {
        self.version(
            self.blob(blob)
                .and_then(fs::decode)
                .map_err(|error| error.within(&label))?,
            label,
        )
    }

    pub fn version_of_file(&self, path: &Path) -> Result<Version> {
        let text = fs::read_text(path, fs::STATE_LIMIT)?
            .ok_or_else(|| error!("{} does not exist", path.display()))?;
        self.version(text, self.show(path))
    }

    pub(super) fn parse(&self, text: String, encrypted: bool, label: &str) -> Result<Version> {
        if sops::has_conflict_markers(&text) {
            return Err(error!("{label} has git conflict markers")
                .corrupt()
                .hint("run `tgstate merge` to keep the work of both sides"));
        }
        let parse = || {
            if !encrypted {
                return Ok(Version::new(State::parse(text)?, label));
            }
            let (plaintext, opened) = Envelope::parse(text)?.open(&self.keyring)?;
            let mut state = State::parse(plaintext)?;
            // Given a state that is cut short, stock sops drops the unfinished key and reports success.
            if !opened.exact && !state.opaque && !state.has_resources_key() {
                return Err(error!(
                    "it has no `resources`, so it was cut short before it was encrypted"
                )
                .corrupt());
            }
            let note = opened
                .record
                .as_ref()
                .and_then(|record| Note::deserialize(&record.note).ok());
            note.iter().for_each(|note| state.assume_id(note.id));
            state.rounded = !opened.exact;
            state.ancestry = Ancestry {
                ancestors: note.map(|note| note.ancestors).unwrap_or_default(),
                provenance: Provenance::Stored,
            };
            Ok(Version {
                sealed: Some(Arc::new(opened)),
                ..Version::new(state, label)
            })
        };
        parse().map_err(|error: Error| error.within(label))
    }
}

/// A version's descent, as an encrypted file's record and a base hold it.
#[derive(Serialize, Deserialize)]
pub(super) struct Note {
    pub id: Id,
    pub ancestors: Vec<VersionId>,
}

impl Note {
    pub fn of(state: &State) -> Self {
        Self {
            id: state.id(),
            ancestors: state.ancestry.ancestors.clone(),
        }
    }
}

/// A state with its provenance. Clones share the text.
#[derive(Clone)]
pub struct Version {
    pub state: State,
    /// The ciphertext that it came from.
    pub sealed: Option<Arc<Decrypted>>,
    /// The encrypted file in the work tree that it came from, whose git history may show its ancestors.
    pub(super) file: Option<PathBuf>,
    /// What messages call it.
    pub label: String,
}

impl Version {
    pub fn new(state: State, label: &str) -> Self {
        Self {
            state,
            sealed: None,
            file: None,
            label: label.into(),
        }
    }
}

impl Deref for Version {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

#[derive(Clone)]
pub enum Found {
    Nothing,
    /// Zero bytes, under this label: no state to protect, and none to take.
    Empty(String),
    State(Box<Version>),
}

impl Found {
    /// What a write would displace.
    pub fn current(&self) -> Option<&Version> {
        if let Self::State(version) = self {
            Some(version)
        } else {
            None
        }
    }

    /// What can be taken from here.
    pub fn incoming(&self) -> Result<Option<&Version>> {
        match self {
            Self::Empty(label) => Err(error!("{label} is empty (zero bytes)").corrupt().hint(
                "`tgstate history` lists the versions that `tgstate restore` can bring back",
            )),
            found => Ok(found.current()),
        }
    }
}
