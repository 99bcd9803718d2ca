//! How work in progress speaks to whoever is watching. The library itself never prints.

use std::fmt::Display;
use std::sync::OnceLock;

use crate::env::Secret;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Warning,
    Note,
    Debug,
}

pub trait Observer: Send + Sync {
    fn say(&self, level: Level, message: &dyn Display);
    /// Reports that `done` of `total` stacks are finished.
    fn progress(&self, done: usize, total: usize);
    /// Asks the user, and tells whether they agree.
    fn confirm(&self, question: &str) -> Result<bool>;
    /// Has the CI service hide a secret in its log.
    fn mask(&self, secret: &Secret);
}

static OBSERVER: OnceLock<Box<dyn Observer>> = OnceLock::new();

pub fn observe(observer: impl Observer + 'static) {
    OBSERVER.get_or_init(|| Box::new(observer));
}

/// The terminal. There is none in unit tests.
pub fn observer() -> Option<&'static dyn Observer> {
    OBSERVER.get().map(Box::as_ref)
}

pub fn say(level: Level, message: impl Display) {
    observer().inspect(|observer| observer.say(level, &message));
}

pub fn confirm(question: &str) -> Result<bool> {
    observer().map_or(Ok(false), |observer| observer.confirm(question))
}

macro_rules! warning {
    ($($format:tt)*) => { $crate::notice::say($crate::notice::Level::Warning, format_args!($($format)*)) };
}
macro_rules! note {
    ($($format:tt)*) => { $crate::notice::say($crate::notice::Level::Note, format_args!($($format)*)) };
}
macro_rules! debug {
    ($($format:tt)*) => { $crate::notice::say($crate::notice::Level::Debug, format_args!($($format)*)) };
}
pub(crate) use {debug, note, warning};
