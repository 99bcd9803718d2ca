//! Errors that say what failed, why, and what to run next.
//!
//! No message holds a state value, password, token or key.

use std::fmt::{self, Display};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an error, which decides the exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Failed,
    /// Stored bytes are not what they claim to be.
    Corrupt,
    /// A server is unreachable or sealed, as opposed to saying no.
    Unavailable,
    /// Going on would be unsafe. Holds the word that reports give as the outcome.
    Refused(&'static str),
    Locked,
}

#[derive(Clone, Debug, serde::Serialize)]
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

    pub fn kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn corrupt(self) -> Self {
        self.kind(Kind::Corrupt)
    }

    pub fn refused(self, outcome: &'static str) -> Self {
        self.kind(Kind::Refused(outcome))
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    /// Adds a hint unless the cause brought a more exact one.
    pub fn or_hint(self, hint: impl Into<String>) -> Self {
        if self.hint.is_some() {
            self
        } else {
            self.hint(hint)
        }
    }

    /// Names the file or step that the error belongs to.
    pub fn within(self, subject: impl Display) -> Self {
        Self {
            message: format!("{subject}: {}", self.message),
            ..self
        }
    }

    pub fn outcome(&self) -> &'static str {
        match self.kind {
            Kind::Failed | Kind::Unavailable => "error",
            Kind::Corrupt => "corrupt",
            Kind::Refused(outcome) => outcome,
            Kind::Locked => "locked",
        }
    }

    pub fn exit_code(&self) -> u8 {
        match self.kind {
            Kind::Failed | Kind::Corrupt | Kind::Unavailable => 1,
            Kind::Refused(_) => 3,
            Kind::Locked => 4,
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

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
    let shown = items
        .iter()
        .take(limit)
        .map(T::to_string)
        .collect::<Vec<_>>()
        .join(", ");
    if items.len() > limit {
        format!("{shown} and {} more", items.len() - limit)
    } else {
        shown
    }
}
