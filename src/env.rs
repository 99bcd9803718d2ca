//! The process's environment, read once, and the type that keeps secrets out of messages.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use zeroize::Zeroizing;

static VARIABLES: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect()
});

/// A variable that is set, even to nothing.
pub fn raw(name: &str) -> Option<&'static str> {
    VARIABLES.get(name).map(String::as_str)
}

/// A variable that is set and not empty.
pub fn var(name: &str) -> Option<&'static str> {
    raw(name).filter(|value| !value.is_empty())
}

/// Reads a boolean as Go programs do.
pub fn is_true(text: &str) -> bool {
    matches!(text, "1" | "t" | "T" | "true" | "True" | "TRUE")
}

pub fn in_home(path: &str) -> Option<PathBuf> {
    var("HOME").map(|home| PathBuf::from(home).join(path))
}

pub fn hostname() -> String {
    let name = nix::unistd::gethostname().unwrap_or_else(|_| "unknown".into());
    name.to_string_lossy().into_owned()
}

pub fn username() -> String {
    let account = || {
        let user = nix::unistd::User::from_uid(nix::unistd::getuid());
        Some(user.ok()??.name)
    };
    let name = var("USER").map(String::from).or_else(account);
    name.unwrap_or_else(|| "unknown".into())
}

/// Text that has no `Display` and no `Debug`, and is wiped when dropped.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Zeroizing<String>);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(Zeroizing::new(text.into()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}
