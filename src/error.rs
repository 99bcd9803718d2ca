//! Errors that say what failed, why, and what to run next.
//!
//! No message holds a state value, password, token or key.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an error, which decides the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    Failed,
    /// Stored bytes are not what they claim to be.
    Corrupt,
    /// A server is unreachable or sealed, as opposed to saying no.
    Unavailable,
    /// Going on would be unsafe.
    Refused(Problem),
    Locked,
    /// A state changed between the plan and its commit, so the work starts over.
    Changed,
}

/// What is wrong with a state, or why a command will not go on. Reports give its name as the outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Problem {
    Behind(Against),
    Forked,
    Unrelated(Against),
    Missing,
    Errored,
    Unmigrated,
    /// A copy lies in a former place, and adds nothing to the stored state.
    Leftover,
    Unencrypted,
    Recipients,
    /// Git would leave the encrypted file out, or let the plaintext in.
    Ignored,
    Exposed,
    Shared,
    /// Another stack's state has the same lineage and objects.
    Duplicate,
    /// The same, in a state that the ledger does not have yet.
    Copied,
    Orphan,
    Claimed,
    Denied,
    Declined,
    Staged,
    Corrupt,
    Unreadable,
    Unwritable,
    /// The journal cannot be read, so a later state elsewhere would go unseen.
    Unchecked,
    /// The gate cannot tell which state a call would use.
    Unplaced,
    /// An engine outside the gate would not see the state.
    Ungated,
}

/// What a state fell short of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Against {
    State,
    Ledger,
    Journal,
    LastWrite,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Error {
    #[serde(skip)]
    pub kind: Kind,
    pub message: String,
    pub hint: Option<String>,
}

/// Builds an [`Error`] of kind `Failed` from a format string.
macro_rules! error {
    ($($format:tt)*) => { $crate::error::Error::new(format!($($format)*)) };
}
pub(crate) use error;

impl Error {
    pub fn new(message: String) -> Self {
        Self {
            kind: Kind::Failed,
            message,
            hint: None,
        }
    }

    /// Pipelines match the phrase `is locked by`, so every lock error is worded here.
    pub fn locked(what: impl Display, holder: impl Display) -> Self {
        error!("{what} is locked by {holder}").kind(Kind::Locked)
    }

    pub fn newer_format(what: impl Display) -> Self {
        error!("{what} has a newer format than this tgstate reads").hint("upgrade tgstate")
    }

    pub fn kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn corrupt(self) -> Self {
        self.kind(Kind::Corrupt)
    }

    pub fn refused(self, problem: Problem) -> Self {
        self.kind(Kind::Refused(problem))
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        let hint = Some(hint.into());
        Self { hint, ..self }
    }

    /// Adds a hint unless the cause brought a more exact one.
    pub fn or_hint(self, hint: impl Into<String>) -> Self {
        let hint = self.hint.or(Some(hint.into()));
        Self { hint, ..self }
    }

    /// Names the file or step that the error belongs to.
    pub fn within(self, subject: impl Display) -> Self {
        let message = format!("{subject}: {}", self.message);
        Self { message, ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Turns a library's error into ours.
pub trait Context<T> {
    fn context(self, subject: impl Display) -> Result<T>;
}

impl<T, E: std::error::Error> Context<T> for Result<T, E> {
    fn context(self, subject: impl Display) -> Result<T> {
        self.map_err(|cause| error!("{subject}: {cause}"))
    }
}

/// The innermost cause, which is the one that network libraries word usefully.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Joins the first few items and counts the rest.
pub fn some_of<T: Display>(items: &[T], limit: usize) -> String {
    let shown = Vec::from_iter(items.iter().take(limit).map(T::to_string)).join(", ");
    match items.len().saturating_sub(limit) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
