//! What a caller tells a transaction about a write or a removal, and what it hears back.

use super::Strictness;
use crate::model::Version;
use crate::records::Reencrypt;
use crate::state::Verdict;

/// What a write does to the ledger.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum LedgerUpdate {
    /// Nothing, although a new file must meet it.
    #[default]
    Leave,
    /// Enters a state that it lacks.
    Enter,
    /// Raises the entry to the state.
    Raise,
}

#[derive(Clone, Copy, Default)]
pub struct WriteOptions {
    /// The one refusal to override.
    pub accept: Option<Verdict>,
    pub ledger: LedgerUpdate,
    pub reencrypt: Reencrypt,
    /// The user has chosen this state over another, as in a rollback under a new serial. So it is an override,
    /// whatever the verdict.
    pub rollback: bool,
    pub strictness: Strictness,
    /// Whether `put` makes a plaintext where there is none.
    pub creates_plaintext: bool,
}

impl WriteOptions {
    pub fn new(accept: Option<Verdict>, ledger: LedgerUpdate) -> Self {
        Self {
            accept,
            ledger,
            ..Self::default()
        }
    }
}

/// Why a copy may go.
#[derive(Clone, Copy)]
pub enum Removal<'v> {
    /// This version contains it, and is contained in the stored state.
    ContainedIn(&'v Version),
    NamedByUser,
}

/// What a commit did, or in a dry run would do.
#[derive(Default)]
pub struct WriteResult {
    pub wrote: bool,
    /// The verdict on the first write, and what its address holds now.
    pub stored: Option<(Verdict, Version)>,
    pub removed: Vec<String>,
}
