//! A state as read from somewhere.

use std::sync::Arc;

use super::Address;
use crate::error::{Result, error};
use crate::sops::Decrypted;
use crate::state::State;

/// Clones share the text.
#[derive(Clone)]
pub struct Version {
    pub state: State,
    /// The ciphertext that it came from.
    pub encrypted: Option<Arc<Decrypted>>,
    /// Where it lies, unless it came from the history.
    pub address: Option<Address>,
    /// What messages call it.
    pub label: String,
}

impl Version {
    pub fn new(state: State, label: &str) -> Self {
        Self {
            state,
            encrypted: None,
            address: None,
            label: label.into(),
        }
    }

    /// When its data key was drawn, in Unix seconds, unless stock sops wrote it.
    pub fn key_created(&self) -> Option<i64> {
        Some(self.encrypted.as_ref()?.record.as_ref()?.key_created)
    }

    /// Whether this file can take the place of another: it has all its work, and would undo no rekey.
    pub fn supersedes(&self, other: &Self) -> bool {
        let recipients = |side: &Self| Some(side.encrypted.as_ref()?.envelope.recipients());
        let has_same_key =
            self.key_created() == other.key_created() && recipients(self) == recipients(other);
        self.contains(other) && (has_same_key || self.key_created() > other.key_created())
    }

    pub fn ciphertext(&self) -> Option<&str> {
        Some(&self.encrypted.as_ref()?.envelope.text)
    }
}

impl std::ops::Deref for Version {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

/// What an address holds.
#[derive(Clone)]
pub enum Found {
    Nothing,
    /// Zero bytes, under this label: no state to protect, and none to take.
    Empty(String),
    State(Box<Version>),
}

impl Found {
    pub fn of(version: Version) -> Self {
        Self::State(version.into())
    }

    pub fn is_nothing(&self) -> bool {
        matches!(self, Self::Nothing)
    }

    /// What a write would displace.
    pub fn version(&self) -> Option<&Version> {
        match self {
            Self::State(version) => Some(version),
            _ => None,
        }
    }

    /// The same, unless it is only an engine's placeholder.
    pub fn real(&self) -> Option<&Version> {
        self.version().filter(|version| !version.is_placeholder())
    }

    /// What can be taken from here. Zero bytes are an error, since a state was lost to make them.
    pub fn not_empty(&self) -> Result<Option<&Version>> {
        let Self::Empty(label) = self else {
            return Ok(self.version());
        };
        let hint = "`tgstate history` lists the versions that `tgstate restore` can bring back";
        Err(error!("{label} is empty (zero bytes)").corrupt().hint(hint))
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Nothing => None,
            Self::Empty(_) => Some(""),
            Self::State(version) => Some(version.text()),
        }
    }
}
