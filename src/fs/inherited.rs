//! Locks that a command inherits, so that they stand while it lives even if tgstate is killed.
//!
//! They only say that something is in use. Any number of processes may hold one, and none waits for it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

#[cfg(not(target_os = "linux"))]
use nix::fcntl::FcntlArg::{F_GETLK as GET, F_SETLK as SET};
#[cfg(target_os = "linux")]
use nix::fcntl::FcntlArg::{F_OFD_GETLK as GET, F_OFD_SETLK as SET};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK};

use super::create_dirs;
use super::lock::{open_lock_file, range_of, request};
use crate::error::{Context, Result};

/// The kernel searches all locks on a file at each call, so thousands of them are spread over several.
const FILES: usize = 32;

pub struct InheritedLocks {
    pub dir: PathBuf,
    files: [OnceLock<File>; FILES],
}

impl InheritedLocks {
    /// Nothing is made in the folder until a lock is held.
    pub fn in_folder(dir: &Path) -> Self {
        Self {
            dir: dir.to_owned(),
            files: Default::default(),
        }
    }

    fn place(&self, name: &str) -> (&OnceLock<File>, PathBuf) {
        let index = range_of(name).0 as usize % FILES;
        (&self.files[index], self.dir.join(index.to_string()))
    }

    pub fn hold(&self, name: &str) -> Result<()> {
        let (slot, path) = self.place(name);
        let file = match slot.get() {
            Some(file) => file,
            None => {
                create_dirs(&self.dir, 0o700)?;
                let opened = open_lock_file(&path)?;
                slot.get_or_init(|| opened)
            }
        };
        let held = fcntl(file, SET(&request(F_RDLCK, range_of(name))));
        held.map(drop).context("cannot take a file lock")
    }

    /// Frees it for the command too, and for whatever that has left running.
    pub fn release(&self, name: &str) {
        if let Some(file) = self.place(name).0.get() {
            let _ = fcntl(file, SET(&request(F_UNLCK, range_of(name))));
        }
    }

    pub fn is_held_by_others(&self, name: &str) -> bool {
        let ((slot, path), mut probe) = (self.place(name), request(F_WRLCK, range_of(name)));
        let opened = slot
            .get()
            .is_none()
            .then(|| File::open(path).ok())
            .flatten();
        let Some(file) = slot.get().or(opened.as_ref()) else {
            return false;
        };
        fcntl(file, GET(&mut probe)).is_ok() && i64::from(probe.l_type) != i64::from(F_UNLCK)
    }

    /// Lets the programs that are started from now on inherit them.
    pub fn pass_on(&self) -> Result<()> {
        for file in self.files.iter().filter_map(OnceLock::get) {
            fcntl(file, FcntlArg::F_SETFD(FdFlag::empty()))
                .context("cannot pass on a file lock")?;
        }
        Ok(())
    }
}
