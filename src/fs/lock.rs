//! POSIX record locks: the engines' lock on a local state, and tgstate's own.
//!
//! The kernel frees them when a process dies, so none is ever stale. It also frees them when the process closes any
//! descriptor of the file, so a locked file is read through its lock and opened nowhere else.

#![allow(clippy::disallowed_methods, reason = "lock notes are only advisory")]

use std::collections::HashSet;
use std::fs::{File, Metadata, OpenOptions, TryLockError};
use std::io::{ErrorKind, Seek};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, F_WRLCK, flock};
use sha2::{Digest, Sha256};

use super::{PRIVATE, STATE_LIMIT, Staged, name};
use crate::env;
use crate::error::{Context, Error, Result, error};
use crate::threads::lock;

/// A first byte and a length. Length 0 means the whole file.
type Range = (i64, i64);
const WHOLE: Range = (0, 0);

pub(super) fn request(kind: impl Into<i64>, (start, len): Range) -> flock {
    flock {
        l_type: kind.into() as _,
        l_whence: 0,
        l_start: start,
        l_len: len,
        l_pid: 0,
    }
}

fn try_lock(file: &File, request: flock) -> Result<bool> {
    match fcntl(file, FcntlArg::F_SETLK(&request)) {
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        taken => taken.map(|_| true).context("cannot take a file lock"),
    }
}

/// Another process that holds any lock on the range.
fn holder(file: &File, range: Range) -> Option<i32> {
    let mut probe = request(F_WRLCK, range);
    fcntl(file, FcntlArg::F_GETLK(&mut probe)).ok()?;
    (i64::from(probe.l_type) != i64::from(F_UNLCK)).then_some(probe.l_pid)
}

fn describe(pid: Option<i32>) -> String {
    let Some(pid) = pid.filter(|pid| *pid > 0) else {
        return "another process".into();
    };
    let program =
        std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_else(|_| "a process".into());
    format!("{} (pid {pid})", program.trim())
}

fn note_path(state: &Path) -> PathBuf {
    state.with_file_name(format!(".{}.lock.info", name(state)))
}

fn describe_engine(file: &File, path: &Path) -> String {
    let note = std::fs::read(note_path(path)).unwrap_or_default();
    let note: serde_json::Value = serde_json::from_slice(&note).unwrap_or_default();
    let process = describe(holder(file, WHOLE));
    match (note["Who"].as_str(), note["Created"].as_str()) {
        (Some(who), Some(since)) => format!("{process}, {who}, since {since}"),
        _ => process,
    }
}

/// Who holds the engines' lock on a local state.
pub fn state_holder(path: &Path) -> Option<String> {
    let file = File::open(path).ok()?;
    holder(&file, WHOLE).map(|_| describe_engine(&file, path))
}

/// The path of a local state, with the engines' lock on the file that is there.
pub struct LockedState {
    pub path: PathBuf,
    file: Option<File>,
    published: Option<Staged>,
    noted: bool,
}

impl LockedState {
    pub fn take(path: &Path) -> Result<Self> {
        let mut locked = Self {
            path: path.to_owned(),
            file: None,
            published: None,
            noted: false,
        };
        let _ = std::fs::remove_file(super::write::temporary(path));
        loop {
            let (file, request) = match OpenOptions::new().read(true).write(true).open(path) {
                Ok(file) => (file, request(F_WRLCK, WHOLE)),
                // A read lock keeps the engines out of a read-only file just as well.
                Err(cause) => match super::open(path)? {
                    Some(_) if cause.kind() == ErrorKind::NotFound => continue,
                    Some(file) => (file, request(F_RDLCK, WHOLE)),
                    None => return Ok(locked),
                },
            };
            if !try_lock(&file, request)? {
                return Err(Error::locked(path.display(), describe_engine(&file, path)));
            }
            // Whoever held the lock may have replaced the file.
            let inode = |meta: std::io::Result<Metadata>| meta.ok().map(|meta| meta.ino());
            if inode(file.metadata()) == inode(path.metadata()) {
                locked.file = Some(file);
                locked.leave_note();
                return Ok(locked);
            }
        }
    }

    /// An engine with `-lock-timeout` only waits for a lock that has such a note.
    fn leave_note(&mut self) {
        let who = serde_json::Value::from(format!("{}@{}", env::username(), env::hostname()));
        let now = jiff::Timestamp::now();
        let note =
            format!(r#"{{"ID":"tgstate","Operation":"tgstate","Who":{who},"Created":"{now:.0}"}}"#);
        self.noted = true;
        let _ = std::fs::write(note_path(&self.path), note);
    }

    fn remove_note(&mut self) {
        if std::mem::take(&mut self.noted) {
            let _ = std::fs::remove_file(note_path(&self.path));
        }
    }

    fn current(&self) -> Option<&File> {
        let published = self.published.as_ref().map(Staged::file);
        published.or(self.file.as_ref())
    }

    pub fn read(&self) -> Result<Option<String>> {
        let Some(mut file) = self.current() else {
            return Ok(None);
        };
        file.rewind().context(self.path.display())?;
        let text = super::read_file(file, STATE_LIMIT).map(Some);
        text.map_err(|error| error.within(self.path.display()))
    }

    /// Publishes new content, which is locked from its first instant.
    pub fn replace(&mut self, mut staged: Staged) -> Result<()> {
        try_lock(staged.file(), request(F_WRLCK, WHOLE))?;
        if !staged.publish(self.current().is_some())? {
            return Err(error!("{} was created meanwhile", self.path.display())
                .hint("run the command again"));
        }
        self.abandon();
        self.published = Some(staged);
        Ok(())
    }

    pub fn remove(&mut self) -> Result<()> {
        // With the file gone, no later run would come by to clear a note that a kill left.
        self.remove_note();
        if self.current().is_some() {
            let real = super::resolve(&self.path);
            super::remove(&real)?;
            if real != self.path {
                super::remove(&self.path)?;
            }
        }
        self.abandon();
        Ok(())
    }

    /// An engine that waits for the lock has the old file open, and would apply into it unseen. This stops it.
    fn abandon(&mut self) {
        let is_unlinked = |file: &&File| file.metadata().is_ok_and(|meta| meta.nlink() == 0);
        if let Some(file) = self.current().filter(is_unlinked) {
            let text = b"tgstate moved this state while you waited for its lock\n";
            let _ = file.write_all_at(text, 0);
        }
        (self.file, self.published) = (None, None);
    }
}

impl Drop for LockedState {
    fn drop(&mut self) {
        self.remove_note();
    }
}

/// Locks a folder against any process that asks the same, in whatever clone, until the result is dropped.
pub fn lock_folder(dir: &Path) -> Result<File> {
    let folder = File::open(dir).context(dir.display())?;
    match folder.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::locked(dir.display(), "another process")),
        taken => taken.map(|()| folder).context(dir.display()),
    }
}

pub(super) fn open_lock_file(path: &Path) -> Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(PRIVATE);
    let file = options.truncate(false).open(path);
    file.context(format_args!("cannot open {}", path.display()))
}

/// A name's byte in a lock file.
pub(super) fn range_of(name: &str) -> Range {
    let bytes = Sha256::digest(name).into_iter().take(7).map(i64::from);
    (bytes.fold(0, |offset, byte| offset << 8 | byte), 1)
}

fn below(name: &str, pid: i32) -> Range {
    range_of(&format!("{name}\0{pid}"))
}

/// One empty file in which each name has a byte to lock. It excludes processes, not threads.
pub struct LockFile {
    file: File,
    held: Mutex<HashSet<Range>>,
}

pub struct LockGuard<'a>(Option<(&'a LockFile, Range)>);

impl LockFile {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, held) = (open_lock_file(path)?, Mutex::default());
        Ok(Self { file, held })
    }

    /// Takes the lock, unless this process already has it. Where a process above this one has it, those below that
    /// one share it, and take turns by a lock of their own.
    pub fn take(&self, name: &str, shared: bool) -> Result<LockGuard<'_>> {
        let (mut range, kind) = (range_of(name), if shared { F_RDLCK } else { F_WRLCK });
        loop {
            if lock(&self.held).contains(&range) {
                return Ok(LockGuard(None));
            }
            if try_lock(&self.file, request(kind, range))? {
                lock(&self.held).insert(range);
                return Ok(LockGuard(Some((self, range))));
            }
            match holder(&self.file, range) {
                Some(pid) if env::is_parent(pid) && range != below(name, pid) => {
                    range = below(name, pid)
                }

                pid => return Err(Error::locked(name, describe(pid) + " in this clone")),
            }
        }
    }

    pub fn is_held_above(&self, name: &str) -> bool {
        holder(&self.file, range_of(name)).is_some_and(env::is_parent)
    }

    /// Whether a process below this one is working under a lock that this one has.
    pub fn is_held_below(&self, name: &str) -> bool {
        holder(&self.file, below(name, std::process::id().cast_signed())).is_some()
    }

    pub fn holder(&self, name: &str) -> Option<String> {
        holder(&self.file, range_of(name)).map(|pid| describe(Some(pid)))
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        if let Some((locks, range)) = self.0 {
            let _ = try_lock(&locks.file, request(F_UNLCK, range));
            lock(&locks.held).remove(&range);
        }
    }
}
