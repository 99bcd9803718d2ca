//! The work tree: its root, what git sees of it, and the clone's private folder and locks.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::error::{Problem, Result, error};
use crate::fs::{self, InheritedLocks, LockFile, LockGuard};
use crate::git::{Git, Ignore};
use crate::threads::LockTimeout;

/// Every name under which an engine, or tgstate, writes a plaintext called `*.tfstate`.
pub const PLAINTEXT_PATTERNS: [&str; 5] = [
    "*.tfstate",
    "*.tfstate.backup",
    "*.tfstate.*.backup",
    ".*.lock.info",
    ".*.tgstate-tmp",
];

const BRIEF: Duration = Duration::from_mins(1);

pub struct Checkout {
    pub root: PathBuf,
    pub cwd: PathBuf,
    pub git: Option<Git>,
    pub ignore: Arc<Ignore>,
    pub lock_timeout: LockTimeout,
    locks: OnceLock<Result<LockFile>>,
    turns: OnceLock<Result<LockFile>>,
    inherited: OnceLock<InheritedLocks>,
}

pub fn short_hash(text: &str, bytes: usize) -> String {
    hex::encode(&Sha256::digest(text)[..bytes])
}

impl Checkout {
    pub fn new(root: PathBuf, cwd: PathBuf, git: Option<Git>, lock_timeout: Duration) -> Self {
        let ignore = Arc::new(Ignore::new(&root, git.as_ref()));
        Self {
            root,
            cwd,
            git,
            ignore,
            lock_timeout: LockTimeout::new(lock_timeout),
            locks: OnceLock::new(),
            turns: OnceLock::new(),
            inherited: OnceLock::new(),
        }
    }

    /// The absolute form of a path from the root.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        fs::clean(&self.root.join(path))
    }

    /// A path as messages give it: from the root, where it lies inside.
    pub fn show(&self, path: &Path) -> String {
        let shown = path.strip_prefix(&self.root).unwrap_or(path);
        shown.to_string_lossy().into()
    }

    /// The git repository, if the path lies in it.
    pub fn git_of(&self, path: &Path) -> Option<&Git> {
        self.git.as_ref().filter(|git| path.starts_with(&git.top))
    }

    pub fn is_tracked(&self, file: &Path) -> Result<bool> {
        self.git_of(file)
            .map_or(Ok(false), |git| git.is_tracked(file))
    }

    /// Whether git has this file or folder, and a sparse checkout leaves it out.
    pub fn leaves_out(&self, path: &Path) -> Result<bool> {
        self.git_of(path)
            .map_or(Ok(false), |git| git.leaves_out(path))
    }

    /// The private folder of this work tree.
    pub fn private_dir(&self) -> PathBuf {
        match &self.git {
            Some(git) => git.dir.join("tgstate"),
            None => self.root.join(".tgstate"),
        }
    }

    /// The private folder that the clone's work trees share.
    pub fn clone_dir(&self) -> PathBuf {
        match &self.git {
            Some(git) => git.common.join("tgstate"),
            None => self.private_dir(),
        }
    }

    /// Tells this work tree from any other, also from a copy of it, and outlasts a new host name and a reboot.
    pub fn identity(&self) -> String {
        let dir = self.git.as_ref().map_or(&self.root, |git| &git.dir);
        let made = dir
            .metadata()
            .ok()
            .map(|meta| (meta.ino(), meta.created().ok()));
        short_hash(&format!("{} {made:?}", self.root.display()), 12)
    }

    /// A name for a path that is the same in every work tree of the clone.
    pub fn clone_wide(&self, path: &Path) -> String {
        fs::relative(self.git.as_ref().map_or(&self.root, |git| &git.top), path)
    }

    pub fn make_clone_dir(&self) -> Result<PathBuf> {
        let folder = self.clone_dir();
        fs::create_dirs(&folder, 0o700)?;
        // The folder may yet become part of a repository.
        if self.git.is_none() && !folder.join(".gitignore").exists() {
            fs::append(&folder.join(".gitignore"), "*\n")?;
        }
        Ok(folder)
    }

    fn locks(&self) -> Result<&LockFile> {
        let open = || LockFile::open(&self.make_clone_dir()?.join("clone"));
        self.locks.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    pub fn inherited_locks(&self) -> &InheritedLocks {
        self.inherited
            .get_or_init(|| InheritedLocks::in_folder(&self.clone_dir().join("in-use")))
    }

    /// Waits for a moment's turn at a path. Turns have a file of their own, since the other may have thousands of locks.
    pub fn take_turn(&self, path: &Path) -> Result<LockGuard<'_>> {
        let open = || LockFile::open(&self.make_clone_dir()?.join("turns"));
        let turns = self
            .turns
            .get_or_init(open)
            .as_ref()
            .map_err(Clone::clone)?;
        LockTimeout::new(BRIEF).wait(|| turns.take(&self.clone_wide(path), false))
    }

    /// Takes the clone's lock on a path if it is free.
    pub fn try_lock(&self, path: &Path) -> Result<LockGuard<'_>> {
        self.locks()?.take(&self.clone_wide(path), false)
    }

    pub fn lock(&self, path: &Path) -> Result<LockGuard<'_>> {
        self.lock_timeout.wait(|| self.try_lock(path))
    }

    /// For a lock that each holder soon lets go of, which even `--lock-timeout 0` waits for.
    pub fn lock_briefly(&self, path: &Path) -> Result<LockGuard<'_>> {
        LockTimeout::new(BRIEF).wait(|| self.try_lock(path))
    }

    /// Takes a lock that others may hold at the same time.
    pub fn lock_shared(&self, path: &Path) -> Result<LockGuard<'_>> {
        self.lock_timeout.wait(|| self.try_lock_shared(path))
    }

    pub fn try_lock_shared(&self, path: &Path) -> Result<LockGuard<'_>> {
        self.locks()?.take(&self.clone_wide(path), true)
    }

    /// Whether a process above this one has the lock on a path.
    pub fn is_locked_above(&self, path: &Path) -> bool {
        crate::env::parents().next().is_some()
            && self
                .locks()
                .is_ok_and(|locks| locks.is_held_above(&self.clone_wide(path)))
    }

    /// Whether one below it is still working under this one's.
    pub fn is_locked_below(&self, path: &Path) -> bool {
        self.locks()
            .is_ok_and(|locks| locks.is_held_below(&self.clone_wide(path)))
    }

    pub fn lock_holder(&self, path: &Path) -> Option<String> {
        if !self.clone_dir().join("clone").exists() {
            return None;
        }
        self.locks().ok()?.holder(&self.clone_wide(path))
    }

    /// The ignore patterns that a plaintext needs beside the usual ones, if it has an unusual name.
    pub fn own_patterns(&self, plaintext: &Path) -> Vec<String> {
        if fs::name(plaintext).ends_with(".tfstate") {
            return Vec::new();
        }
        let pattern = |suffix| self.ignore.literal(plaintext) + suffix;
        ["", ".backup", ".*.backup"].map(pattern).into()
    }

    /// Makes sure that git ignores a plaintext and its backups, by the clone's own exclude file if need be.
    pub fn ensure_ignored(&self, plaintext: &Path) -> Result<()> {
        let backup = fs::with_suffix(plaintext, ".backup");
        if self.is_ignored(plaintext) && self.is_ignored(&backup) {
            return Ok(());
        }
        let usual = PLAINTEXT_PATTERNS.map(String::from).into();
        self.ignore
            .exclude(&[usual, self.own_patterns(plaintext)].concat())?;
        self.check_ignorable(plaintext)
    }

    /// The same for any other file of secrets.
    pub fn ensure_file_ignored(&self, file: &Path) -> Result<()> {
        if self.is_ignored(file) {
            return Ok(());
        }
        self.ignore.exclude(&[self.ignore.literal(file)])?;
        self.check_ignorable(file)
    }

    pub fn is_ignored(&self, file: &Path) -> bool {
        self.git_of(file).is_none() || self.ignore.rule(file).is_some()
    }

    pub fn check_ignorable(&self, file: &Path) -> Result<()> {
        if self.git_of(file).is_none() || !self.ignore.lets_in(file) {
            return Ok(());
        }
        let file = self.show(file);
        let error = error!("a `!` rule in a .gitignore would let {file} into git in clear");
        let hint = "narrow that rule to the .enc files";
        Err(error.refused(Problem::Exposed).hint(hint))
    }

    /// Fails if a rule keeps a file out of git. `pattern` is what would let it in.
    pub fn check_not_ignored(&self, file: &Path, pattern: &str) -> Result<()> {
        let Some(rule) = self.ignore.rule(file) else {
            return Ok(());
        };
        if self.git_of(file).is_none() || self.is_tracked(file)? {
            return Ok(());
        }
        let hint = format!(
            "add `!{pattern}` to .gitignore after that rule; if it ignores a whole folder, ignore `*.tfstate` instead"
        );
        let error = error!("git ignores {} by the rule {rule}", self.show(file));
        Err(error.refused(Problem::Ignored).hint(hint))
    }
}
