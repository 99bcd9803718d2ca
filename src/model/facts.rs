//! All that is known about one state. A read that failed is a fact too.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Address, Found, StateId, Version};
use crate::error::{Error, Result};
use crate::sops::Recipients;
use crate::state::{LineageSerial, Verdict, VersionId, judge};
use crate::vault::Latest;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// The row, or the encrypted file.
    Stored,
    Plaintext,
    /// In a place that is no longer the state's.
    Leftover,
    /// Left by an engine that could not store it.
    Errored,
    /// A file that the user has named, which is only read.
    Named,
}

pub struct StateCopy {
    pub role: Role,
    pub address: Address,
    pub found: Result<Found>,
}

impl StateCopy {
    pub fn is_leftover(&self) -> bool {
        self.role == Role::Leftover
    }

    pub fn is_nothing(&self) -> bool {
        matches!(self.found, Ok(Found::Nothing))
    }

    pub fn version(&self) -> Option<&Version> {
        self.found.as_ref().ok()?.version()
    }
}

/// What this clone last entered in the ledger for a state, whichever branch that was on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LastWrite {
    pub address: Address,
    pub lineage: String,
    pub version: VersionId,
    /// The encrypted file that the state has left, which another branch may still have.
    pub moved_from: Option<Address>,
    pub retired: bool,
}

/// The stacks that are gone while their states still manage something.
pub struct Stranded {
    pub paths: Arc<[String]>,
    /// The one that this stack evidently was.
    pub likely: Option<String>,
}

#[derive(Default)]
pub struct Facts {
    /// The stored one first.
    pub copies: Vec<StateCopy>,
    pub ledger: Option<LineageSerial>,
    /// Whether the ledger has the state where the HCL does.
    pub ledger_has_address: bool,
    /// With no plaintext: the version that this work tree last used, unless the stored state descends from it.
    pub base: Option<Version>,
    /// A committed version whose work a later commit has dropped.
    pub dropped: Option<Version>,
    /// Under `--push`, another version that the branch has.
    pub on_branch: Option<Version>,
    /// Unless the ledger shows where that state went.
    pub last_write: Option<LastWrite>,
    pub latest: Option<Latest>,
    pub journal_failure: Option<Error>,
    /// Another stack that uses the same address.
    pub other_owner: Option<String>,
    /// Another state with this lineage and some of the same objects.
    pub duplicate: Option<StateId>,
    /// With no state: an engine's backup that has resources.
    pub engine_backup: Option<String>,
    /// With no state: whether a sparse checkout leaves its file out.
    pub not_checked_out: bool,
    /// With no state, and none in the ledger.
    pub stranded: Option<Stranded>,
    /// Those of the settings.
    pub recipients: Option<Recipients>,
    /// Why a changed state could not be encrypted.
    pub unwritable: Option<Error>,
    /// Why git would miss the encrypted file, or take the plaintext.
    pub ignore_failure: Option<Error>,
    pub plaintext_tracked: bool,
}

impl Facts {
    pub fn with_role(&self, role: Role) -> impl Iterator<Item = &StateCopy> {
        self.copies.iter().filter(move |copy| copy.role == role)
    }

    pub fn version(&self, role: Role) -> Option<&Version> {
        self.with_role(role).find_map(StateCopy::version)
    }

    /// What the engine should see: the plaintext if it is ahead, else the stored state.
    pub fn newest(&self) -> Option<&Version> {
        if self.is_ahead(Role::Plaintext, Role::Stored) {
            return self.version(Role::Plaintext);
        }
        self.version(Role::Stored)
    }

    /// The same, unless it is only an engine's placeholder.
    pub fn state(&self) -> Option<&Version> {
        self.newest().filter(|newest| !newest.is_placeholder())
    }

    /// Whether a plaintext is there and older than the encrypted state.
    pub fn is_stale(&self) -> bool {
        self.version(Role::Plaintext).is_some() && self.is_ahead(Role::Stored, Role::Plaintext)
    }

    /// Whether the plaintext is absent, stale, or short of digits that the encrypted state has.
    pub fn needs_decrypt(&self) -> bool {
        let (stored, plaintext) = match (self.version(Role::Stored), self.version(Role::Plaintext))
        {
            (Some(stored), Some(plaintext)) => (stored, plaintext),
            (stored, _) => return stored.is_some(),
        };
        self.is_stale() || stored.same_as(plaintext) && stored.is_more_exact_than(plaintext)
    }

    pub(super) fn is_ahead(&self, role: Role, other: Role) -> bool {
        let Some(version) = self.version(role) else {
            return false;
        };
        let other = self.version(other).map(|other| &other.state);
        let verdict = judge(version, other);
        verdict == Verdict::Advance || verdict == Verdict::Create
    }

    /// Whether the state is where the ledger has it, and meets its entry.
    pub fn meets_ledger(&self) -> bool {
        let (Some(state), Some(lowest)) = (self.state(), &self.ledger) else {
            return false;
        };
        self.ledger_has_address && state.lineage_serial().check_at_least(lowest).is_ok()
    }

    /// Whether the stored state and the plaintext could be read, so that what they lack means something.
    pub fn is_readable(&self) -> bool {
        let is_own = |copy: &&StateCopy| matches!(copy.role, Role::Stored | Role::Plaintext);
        let mut own = self.copies.iter().filter(is_own);
        own.all(|copy| copy.found.is_ok())
    }
}
