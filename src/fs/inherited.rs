//! Locks that a command inherits, so that they stand while it lives even if tgstate is killed.
//!
//! They only say that something is in use. Any number of processes may hold one, and none waits for it.

use std::fs::File;
use std::path::{Path, PathBuf};

#[cfg(not(target_os = "linux"))]
use nix::fcntl::FcntlArg::{F_GETLK as GET, F_SETLK as SET};
#[cfg(target_os = "linux")]
use nix::fcntl::FcntlArg::{F_OFD_GETLK as GET, F_OFD_SETLK as SET};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK};

use super::lock::{open_lock_file, range_of, request};
use crate::error::{Context, Result};

pub struct InheritedLocks {
    pub path: PathBuf,
    file: File,
}

impl InheritedLocks {
    pub fn open(path: &Path) -> Result<Self> {
        let (path, file) = (path.to_owned(), open_lock_file(path)?);
        Ok(Self { path, file })
    }

    /// Those of another clone, to look at.
    pub fn of_other(path: &Path) -> Option<Self> {
        let file = path.is_file().then(|| File::open(path))?.ok()?;
        let path = path.to_owned();
        Some(Self { path, file })
    }

    pub fn hold(&self, name: &str) -> Result<()> {
        let held = fcntl(&self.file, SET(&request(F_RDLCK, range_of(name))));
        held.map(drop).context("cannot take a file lock")
    }

    /// Frees it for the command too, and for whatever that has left running.
    pub fn release(&self, name: &str) {
        let _ = fcntl(&self.file, SET(&request(F_UNLCK, range_of(name))));
    }

    pub fn is_held_by_others(&self, name: &str) -> bool {
        let mut probe = request(F_WRLCK, range_of(name));
        fcntl(&self.file, GET(&mut probe)).is_ok() && i64::from(probe.l_type) != i64::from(F_UNLCK)
    }

    /// Lets the programs that are started from now on inherit them.
    pub fn pass_on(&self) -> Result<()> {
        let passed = fcntl(&self.file, FcntlArg::F_SETFD(FdFlag::empty()));
        passed.map(drop).context("cannot pass on a file lock")
    }
}
