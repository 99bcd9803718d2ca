//! Files: bounded reads, atomic and durable writes, and locks.

mod inherited;
mod lock;
mod write;

use std::fs::File;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

pub use inherited::InheritedLocks;
pub use lock::{LockFile, LockGuard, LockedState, lock_folder, state_holder};
pub use write::{
    PRIVATE, SHARED, Staged, append, crash_point, create_dirs, link, make_private, remove,
    set_mark, tell, write,
};

use crate::error::{Context, Result, error};
use crate::threads::Memo;

/// The most that a state file may hold, plain or encrypted.
pub const STATE_LIMIT: u64 = 1 << 30;
/// The most that a configuration or key file may hold.
pub const CONFIG_LIMIT: u64 = 4 << 20;

pub fn check_size(size: u64, limit: u64) -> Result<()> {
    let shown = match limit >> 30 {
        0 => format!("{} MiB", limit >> 20),
        gibibytes => format!("{gibibytes} GiB"),
    };
    if size <= limit {
        return Ok(());
    }
    Err(error!(
        "too large: {size} bytes is over the limit of {shown}"
    ))
}

/// Opens a file to read. Only a file that is not there is `None`: an unreadable one is an error.
pub fn open(path: &Path) -> Result<Option<File>> {
    match File::open(path) {
        Err(cause) if cause.kind() == NotFound => Ok(None),
        opened => opened
            .map(Some)
            .context(format_args!("cannot read {}", path.display())),
    }
}

pub fn read_text(path: &Path, limit: u64) -> Result<Option<String>> {
    let read = open(path)?.map(|file| read_file(&file, limit)).transpose();
    read.map_err(|error| error.within(path.display()))
}

/// Reads a small file that a setting names, and that must therefore exist.
pub fn read_required(path: &Path) -> Result<String> {
    read_text(path, CONFIG_LIMIT)?.ok_or_else(|| error!("{} does not exist", path.display()))
}

pub fn read_file(mut file: &File, limit: u64) -> Result<String> {
    let size = file.metadata().context("cannot read")?.len();
    check_size(size, limit)?;
    let mut bytes = Vec::new();
    let reserved = bytes.try_reserve_exact(size as usize + 1);
    reserved.context("cannot read")?;
    // A regular file is read whole, in one call. Only a pipe or a device can be longer than it said.
    let read = match size {
        0 => file.take(limit + 1).read_to_end(&mut bytes),
        _ => file.read_to_end(&mut bytes),
    };
    read.context("cannot read")?;
    check_size(bytes.len() as u64, limit)?;
    decode(bytes)
}

/// Turns a file as people save it into UTF-8 with LF line ends and no byte order mark.
pub fn decode(bytes: Vec<u8>) -> Result<String> {
    if bytes.starts_with(b"\0GITCRYPT") {
        return Err(error!("the file is still locked by git-crypt").hint("run `git-crypt unlock`"));
    }
    let text = match String::from_utf8(bytes) {
        // Most files are already clean, and a large one is not worth copying.
        Ok(text) if !text.starts_with('\u{feff}') => text,
        other => {
            let bytes = other.map_or_else(|error| error.into_bytes(), String::into_bytes);
            let (text, _, false) = encoding_rs::UTF_8.decode(&bytes) else {
                let error = error!("not text in UTF-8, or in UTF-16 with a byte order mark");
                return Err(error.corrupt());
            };
            text.into_owned()
        }
    };
    match memchr::memchr(b'\r', text.as_bytes()) {
        Some(_) => Ok(text.replace("\r\n", "\n")),
        None => Ok(text),
    }
}

/// The entries of a folder, sorted. A folder that is not there has none.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let listed =
        std::fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = match listed {
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => Vec::new(),
        listed => listed.context(format_args!("cannot list {}", dir.display()))?,
    };
    paths.sort();
    Ok(paths)
}

/// The names of the folders in one.
pub fn folder_names(dir: &Path) -> Result<Vec<String>> {
    let folders = list(dir)?.into_iter().filter(|entry| entry.is_dir());
    Ok(folders.map(|folder| name(&folder).into()).collect())
}

/// Whether something may be at `path`. What cannot be looked at counts as there, so that reading it reports why.
pub fn present(path: &Path) -> bool {
    !matches!(path.metadata(), Err(cause) if matches!(cause.kind(), NotFound | NotADirectory))
}

pub fn name(path: &Path) -> &str {
    let name = path.file_name().unwrap_or_default();
    name.to_str().unwrap_or_default()
}

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut text = path.as_os_str().to_owned();
    text.push(suffix);
    text.into()
}

/// Removes `.` and `..` by the text alone, as the engines do.
pub fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir if cleaned.file_name().is_some() => drop(cleaned.pop()),
            Component::ParentDir if cleaned.has_root() => {}
            part => cleaned.push(part),
        }
    }
    cleaned
}

/// Follows the symbolic links in as much of an absolute path as exists.
pub fn resolve(path: &Path) -> PathBuf {
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(real), ..) => real,
        (_, Some(parent), Some(name)) => resolve(parent).join(name),
        _ => clean(path),
    }
}

/// The same for many paths with parents in common, each of which is looked at once.
#[derive(Default)]
pub struct Links(Memo<PathBuf, PathBuf>);

impl Links {
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.0.get(path.to_owned(), || {
            match (path.parent(), path.file_name()) {
                (Some(parent), Some(name)) if !path.is_symlink() => self.resolve(parent).join(name),
                _ => resolve(path),
            }
        })
    }
}

/// The way from one absolute folder to an absolute path.
pub fn relative(from: &Path, to: &Path) -> String {
    let way = pathdiff::diff_paths(to, from).unwrap_or_else(|| to.to_owned());
    if way.as_os_str().is_empty() {
        return ".".into();
    }
    way.to_string_lossy().into_owned()
}
