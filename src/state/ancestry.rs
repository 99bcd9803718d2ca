//! Which version came from which. A higher serial proves nothing, so versions carry their ancestors.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::State;
use crate::json::{self, Kind, Reader};

/// How many ancestors a version remembers.
const ANCESTORS: usize = 32;

/// A digest of a state's content that layout, escapes, `terraform_version` and rounding by sops leave alone.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id([u8; 12]);

impl Id {
    pub(super) fn of(text: &str) -> Self {
        let (mut hash, mut pending) = (Sha256::new(), String::with_capacity(1 << 15));
        let mut reader = Reader::new(text);
        while let Ok(Some(token)) = reader.next() {
            match token.kind {
                Kind::Key if reader.depth() == 1 && token.inner() == "terraform_version" => {
                    let _ = reader.expect().and_then(|first| reader.rest_of(first));
                    continue;
                }
                Kind::Key | Kind::String if token.escaped => {
                    pending.push('"');
                    json::unescape_into(&mut pending, token.inner());
                    pending.push('"');
                }
                Kind::Number => pending.push_str(&json::rounded(token.raw).unwrap_or_default()),
                _ => pending.push_str(token.raw),
            }
            pending.push('\0');
            if pending.len() > 1 << 14 {
                hash.update(&pending);
                pending.clear();
            }
        }
        let digest = hash.chain_update(pending).finalize();
        Self(std::array::from_fn(|index| digest[index]))
    }
}

/// Twelve hex digits: enough to name a version among those of one stack.
impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.0[..6]))
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        URL_SAFE_NO_PAD.encode(id.0)
    }
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = URL_SAFE_NO_PAD.decode(text).unwrap_or_default();
        bytes.try_into().map(Self).map_err(|_| "not a version id")
    }
}

/// A version's serial and id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VersionId(pub u64, pub Id);

/// Whether other versions would know of this one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Provenance {
    /// Nothing is known of where it came from.
    #[default]
    Unknown,
    /// It has been stored encrypted, so the record of any descendant lists it.
    Stored,
    /// A plaintext that has changed since its base, so no stored version descends from it.
    Edited,
}

#[derive(Clone, Default)]
pub struct Ancestry {
    /// Newest first.
    pub ancestors: Vec<VersionId>,
    pub provenance: Provenance,
    /// What this version is to older ones, where something other than its own record shows that. Never stored.
    proved: Vec<(VersionId, Relation)>,
}

impl Ancestry {
    pub fn add_parent(&mut self, parent: VersionId, its_ancestors: &[VersionId]) {
        self.ancestors.push(parent);
        self.inherit(its_ancestors);
    }

    pub fn prove(&mut self, older: &State, relation: Relation) {
        self.proved.push((older.version_id(), relation));
    }

    /// Adds ancestors, and forgets the oldest.
    pub fn inherit(&mut self, ancestors: &[VersionId]) {
        self.ancestors.extend(ancestors);
        self.ancestors.sort_unstable_by(|a, b| b.cmp(a));
        self.ancestors.dedup();
        self.ancestors.truncate(ANCESTORS);
    }

    /// Whether the ancestors go back far enough to include any version of this serial.
    pub fn reaches(&self, serial: u64) -> bool {
        self.ancestors.iter().any(|version| version.0 <= serial)
    }

    /// What the record or a proof says that this version is to `other`.
    pub(super) fn known_relation(&self, other: &State) -> Option<Relation> {
        // The serial is compared first, since an id costs a pass over the text.
        let is_other = |version: &VersionId| version.0 == other.serial && version.1 == other.id();
        if self.ancestors.iter().any(is_other) {
            return Some(Relation::Descendant);
        }
        let proof = self.proved.iter().find(|(version, _)| is_other(version));
        proof.map(|(_, relation)| *relation)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    Descendant,
    Ancestor,
    Diverged,
    Unknown,
}

/// What `state` is to `other`, a different version of the same lineage.
pub fn relation(state: &State, other: &State) -> Relation {
    if let Some(known) = state.ancestry.known_relation(other) {
        return known;
    }
    match other.ancestry.known_relation(state) {
        Some(Relation::Descendant) => return Relation::Ancestor,
        Some(known) => return known,
        None => {}
    }
    let (low, high) = if state.serial <= other.serial {
        (state, &other.ancestry)
    } else {
        (other, &state.ancestry)
    };
    // The line of the higher one passed through another version at that very serial.
    let passed_by = high.ancestors.iter().any(|version| version.0 == low.serial);
    match (low.ancestry.provenance, high.provenance) {
        (Provenance::Edited, Provenance::Stored) => Relation::Diverged,
        (Provenance::Stored, _) if high.reaches(low.serial) => Relation::Diverged,
        _ if passed_by => Relation::Diverged,
        _ => Relation::Unknown,
    }
}
