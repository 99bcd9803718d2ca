//! The process's environment, read once, and the type that keeps secrets out of messages.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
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

/// The CI job that this is, as its service names it.
pub fn pipeline() -> Option<String> {
    let on_github = || {
        Some(format!(
            "{} run {}",
            var("GITHUB_REPOSITORY")?,
            var("GITHUB_RUN_ID")?
        ))
    };
    let links = [
        "CI_JOB_URL",
        "CI_PIPELINE_URL",
        "BUILDKITE_BUILD_URL",
        "CIRCLE_BUILD_URL",
        "BUILD_URL",
    ];
    links
        .into_iter()
        .find_map(var)
        .map(String::from)
        .or_else(on_github)
}

/// The tgstate processes above this one, the nearest first. It works under their locks.
pub const PARENTS: &str = "TGSTATE_RUN_PIDS";

pub fn parents() -> impl Iterator<Item = i32> {
    let pids = var(PARENTS).unwrap_or_default().split(' ');
    pids.filter_map(|pid| pid.parse().ok())
}

pub fn is_parent(pid: i32) -> bool {
    parents().any(|parent| parent == pid)
}

/// Whether a program is tgstate under another name, of this release or any other.
pub fn is_tgstate(program: &Path) -> bool {
    let Ok(real) = program.canonicalize() else {
        return false;
    };
    real.ends_with("tgstate") || std::env::current_exe().is_ok_and(|own| own == real)
}

/// Whether a shell would find one of the gate's links under this name.
pub fn is_gated(name: impl AsRef<std::ffi::OsStr>) -> bool {
    which::which(name).is_ok_and(|path| is_tgstate(&path))
}

/// `PATH`, with a folder put first.
pub fn path_with(dir: &Path) -> OsString {
    let mut path = OsString::from(dir);
    if let Some(rest) = std::env::var_os("PATH") {
        path.extend([":".as_ref(), rest.as_os_str()]);
    }
    path
}

/// A program as a shell would find it, were it not for the gate's links.
pub fn real_program(name: impl AsRef<std::ffi::OsStr>) -> Option<PathBuf> {
    which::which_all(name).ok()?.find(|path| !is_tgstate(path))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    OpenTofu,
    Terraform,
}

impl Engine {
    /// By the name of its program.
    pub fn of(program: &Path) -> Self {
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        if name.contains("terraform") {
            return Self::Terraform;
        }
        Self::OpenTofu
    }

    /// The one that Terragrunt would run, unless a unit names another.
    pub fn usual() -> Self {
        static USUAL: LazyLock<Engine> = LazyLock::new(|| match var("TG_TF_PATH") {
            Some(program) => Engine::of(program.as_ref()),
            None if real_program("tofu").is_none() && real_program("terraform").is_some() => {
                Engine::Terraform
            }
            None => Engine::OpenTofu,
        });
        *USUAL
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::OpenTofu => "tofu",
            Self::Terraform => "terraform",
        }
    }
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
