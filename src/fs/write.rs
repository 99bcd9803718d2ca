//! Every change to a file. A reader, or a restart after a power cut, finds the whole old content or the whole new.

#![allow(clippy::disallowed_methods, reason = "the raw writes live here")]

use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::{name, parent};
use crate::error::{Context, Result};

pub const PRIVATE: u32 = 0o600;
pub const SHARED: u32 = 0o666;

/// Marks a step of a write. In a test build, `TGSTATE_CRASH_AT=N` kills the process at its Nth step.
pub fn crash_point() {
    #[cfg(all(feature = "crash-points", debug_assertions))]
    {
        use std::sync::atomic::{AtomicUsize, Ordering};
        static STEPS: AtomicUsize = AtomicUsize::new(1);
        let step = STEPS.fetch_add(1, Ordering::Relaxed);
        if crate::env::var("TGSTATE_CRASH_AT").is_some_and(|at| at.parse() == Ok(step)) {
            let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
        }
    }
}

/// New content that is on the disk and read back, but not yet under its name.
pub struct Staged {
    file: File,
    path: PathBuf,
    /// Whether the content has the temporary name. Where the system allows, it has none, and a kill leaves nothing.
    named: bool,
}

impl Staged {
    /// The caller holds a lock that covers `path`, since each path has one temporary name.
    pub fn new(path: &Path, parts: &[&[u8]], mode: u32) -> Result<Self> {
        Self::empty(path, mode)?.fill(parts)
    }

    pub fn empty(path: &Path, mode: u32) -> Result<Self> {
        let real = path.is_symlink().then(|| super::resolve(path));
        let path = real.unwrap_or_else(|| path.to_owned());
        create_dirs(parent(&path), 0o777)?;
        Self::create(path.clone(), mode).context(format_args!("cannot write {}", path.display()))
    }

    pub fn fill(self, parts: &[&[u8]]) -> Result<Self> {
        let write = |part: &&[u8]| (&self.file).write_all(part);
        let written = parts.iter().try_for_each(write);
        let synced = written.and_then(|()| self.file.sync_all());
        let stored = synced.and_then(|()| self.read_back(parts));
        stored.context(format_args!("cannot write {}", self.path.display()))?;
        crash_point();
        Ok(self)
    }

    fn create(path: PathBuf, mode: u32) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).mode(mode);
        let _ = std::fs::remove_file(temporary(&path));
        #[cfg(target_os = "linux")]
        let (dir, unnamed) = (parent(&path), nix::libc::O_TMPFILE);
        #[cfg(target_os = "linux")]
        if let Ok(file) = options.clone().custom_flags(unnamed).open(dir) {
            let named = false;
            return Ok(Self { file, path, named });
        }
        let (file, named) = (options.create_new(true).open(temporary(&path))?, true);
        Ok(Self { file, path, named })
    }

    fn read_back(&self, parts: &[&[u8]]) -> io::Result<()> {
        let mut buffer = [0; 1 << 16];
        let mut offset = 0;
        for chunk in parts.iter().flat_map(|part| part.chunks(1 << 16)) {
            let stored = &mut buffer[..chunk.len()];
            self.file.read_exact_at(stored, offset)?;
            if stored != chunk {
                let cause = "the disk returned other bytes than were written";
                return Err(io::Error::other(cause));
            }
            offset += chunk.len() as u64;
        }
        Ok(())
    }

    pub(super) fn file(&self) -> &File {
        &self.file
    }

    pub fn inode(&self) -> Result<u64> {
        Ok(self.file.metadata().context(self.path.display())?.ino())
    }

    /// Gives the content its name, in the place of any file that has it.
    pub fn replace(&mut self) -> Result<()> {
        self.publish(true).map(drop)
    }

    /// Gives the content its name, or returns `false` where a file has it and `replace` is not set.
    pub(super) fn publish(&mut self, replace: bool) -> Result<bool> {
        let temporary = temporary(&self.path);
        let mut publish = || {
            let taken = match self.link(&self.path) {
                Ok(()) => false,
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => true,
                // Some file systems have no hard links.
                Err(_) if self.named && (replace || !self.path.exists()) => {
                    std::fs::rename(&temporary, &self.path)?;
                    false
                }
                Err(cause) => return Err(cause),
            };
            if taken && !replace {
                return Ok(false);
            }
            if taken {
                if !self.named {
                    self.link(&temporary)?;
                    self.named = true;
                    crash_point();
                }
                std::fs::rename(&temporary, &self.path)?;
            }
            crash_point();
            sync_parent(&self.path).map(|()| true)
        };
        publish().context(format_args!("cannot write {}", self.path.display()))
    }

    fn link(&self, to: &Path) -> io::Result<()> {
        use nix::fcntl::{AT_FDCWD, AtFlags};
        use std::os::fd::AsRawFd;
        let unnamed = || PathBuf::from(format!("/proc/self/fd/{}", self.file.as_raw_fd()));
        let from = self.named.then(|| temporary(&self.path));
        let from = from.unwrap_or_else(unnamed);
        let follow = AtFlags::AT_SYMLINK_FOLLOW;
        Ok(nix::unistd::linkat(AT_FDCWD, &from, AT_FDCWD, to, follow)?)
    }

    /// Moves a durable file over another. A power cut may undo the move, so the file must be valid under both names.
    pub fn promote(from: &Path, to: &Path) -> Result<()> {
        let moved = std::fs::rename(from, to);
        crash_point();
        moved.context(format_args!("cannot write {}", to.display()))
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if self.named {
            let _ = std::fs::remove_file(temporary(&self.path));
        }
    }
}

pub(super) fn temporary(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.tgstate-tmp", name(path)))
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

pub fn write(path: &Path, content: &str, mode: u32) -> Result<()> {
    Staged::new(path, &[content.as_bytes()], mode)?.replace()
}

/// Adds lines to a text file, which others may be writing to as well.
pub fn append(path: &Path, lines: &str) -> Result<()> {
    create_dirs(parent(path), 0o777)?;
    let add = || {
        let mut options = OpenOptions::new();
        let mut file = options.read(true).append(true).create(true).open(path)?;
        let mut last = [b'\n'];
        file.read_at(&mut last, file.metadata()?.len().saturating_sub(1))?;
        file.write_all(format!("{}{lines}", if last == [b'\n'] { "" } else { "\n" }).as_bytes())?;
        file.sync_all()
    };
    add().context(format_args!("cannot write {}", path.display()))
}

pub fn remove(path: &Path) -> Result<()> {
    let _ = std::fs::remove_file(temporary(path));
    let removed = match std::fs::remove_file(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(()),
        removed => removed.and_then(|()| sync_parent(path)),
    };
    crash_point();
    removed.context(format_args!("cannot remove {}", path.display()))
}

/// Adds a line to a file that a running process is to read, and tells whether the file was still there.
pub fn tell(path: &Path, line: &str) -> bool {
    let file = OpenOptions::new().append(true).open(path);
    file.and_then(|mut file| file.write_all(line.as_bytes()))
        .is_ok()
}

/// Creates a folder and its parents so that they survive a power cut.
pub fn create_dirs(dir: &Path, mode: u32) -> Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    if dir.is_dir() || dir.parent().is_none() {
        return Ok(());
    }
    create_dirs(parent(dir), mode)?;
    let mut builder = std::fs::DirBuilder::new();
    let created = builder.recursive(true).mode(mode).create(dir);
    let created = created.and_then(|()| sync_parent(dir));
    created.context(format_args!("cannot create {}", dir.display()))
}

/// Makes a file, if there is one, readable by its owner alone.
pub fn make_private(path: &Path) -> Result<()> {
    match path.metadata() {
        Ok(meta) if meta.is_file() && meta.mode() & 0o177 != 0 => {
            std::fs::set_permissions(path, Permissions::from_mode(PRIVATE))
                .context(format_args!("cannot make {} private", path.display()))
        }
        _ => Ok(()),
    }
}

/// Makes `path` a symbolic link to `target`, whatever is there, while others may be doing the same.
pub fn link(path: &Path, target: &Path) -> Result<()> {
    if path.read_link().is_ok_and(|present| present == target) {
        return Ok(());
    }
    create_dirs(parent(path), 0o777)?;
    let temporary = super::with_suffix(&temporary(path), &std::process::id().to_string());
    let _ = std::fs::remove_file(&temporary);
    let linked = std::os::unix::fs::symlink(target, &temporary);
    let linked = linked.and_then(|()| std::fs::rename(&temporary, path));
    linked.context(format_args!("cannot link {}", path.display()))
}

/// Makes or removes an empty file, which it does no harm to lose or to find again after a power cut.
pub fn set_mark(path: &Path, is_set: bool) -> Result<()> {
    if !is_set {
        let _ = std::fs::remove_file(path);
        return Ok(());
    }
    create_dirs(parent(path), 0o777)?;
    super::lock::open_lock_file(path).map(drop)
}
