//! Tells which folders are stacks. A folder is looked at alone wherever that settles it.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use globset::{GlobBuilder, GlobSet};

use super::{STATE_FILE, Stack, WORKSPACE_DIR, locate};
use crate::error::{Context, Result};
use crate::fs;
use crate::git::Ignore;
use crate::hcl::{self, CONFIG_NAMES, Loader, module};

/// A folder with one of these entries is another project.
const BOUNDARIES: [&str; 2] = [".git", crate::config::FILE];

type Visit<'a> = &'a mut dyn FnMut(&Path, &[PathBuf]) -> bool;

pub struct Finder {
    pub root: PathBuf,
    pub(super) loader: Loader,
    exclude: GlobSet,
    ignore: Arc<Ignore>,
    candidates: OnceLock<Result<Vec<Folder>>>,
    included: OnceLock<HashSet<PathBuf>>,
    called: OnceLock<HashSet<PathBuf>>,
    pub(super) located: Mutex<HashMap<PathBuf, Arc<Stack>>>,
}

/// What the names in a folder say about it.
#[derive(Clone)]
pub(super) struct Folder {
    pub dir: PathBuf,
    pub config: Option<PathBuf>,
    pub module_files: Vec<PathBuf>,
    has_state: bool,
}

impl Folder {
    fn of(dir: &Path, entries: &[PathBuf]) -> Self {
        let is_state =
            |name: &str| name == WORKSPACE_DIR || name.trim_end_matches(".enc") == STATE_FILE;
        let named =
            |wanted: fn(&str) -> bool| entries.iter().filter(move |entry| wanted(fs::name(entry)));
        Self {
            dir: dir.to_owned(),
            config: named(|name| CONFIG_NAMES.contains(&name)).next().cloned(),
            module_files: named(hcl::is_module_file).cloned().collect(),
            has_state: named(is_state).next().is_some(),
        }
    }

    pub fn read(dir: &Path) -> Result<Self> {
        Ok(Self::of(dir, &fs::list(dir)?))
    }
}

pub(super) fn globs<S: AsRef<str>>(patterns: &[S]) -> Result<GlobSet> {
    let glob = |pattern: &S| {
        let pattern = pattern.as_ref().trim_end_matches('/');
        GlobBuilder::new(pattern).literal_separator(true).build()
    };
    let globs: Result<Vec<_>, _> = patterns.iter().map(glob).collect();
    globs.and_then(GlobSet::new).context("invalid pattern")
}

impl Finder {
    pub fn new(
        root: &Path,
        loader: Loader,
        exclude: &[String],
        ignore: Arc<Ignore>,
    ) -> Result<Self> {
        let (candidates, included, called, located) = Default::default();
        Ok(Self {
            root: root.to_owned(),
            loader,
            exclude: globs(exclude)?,
            ignore,
            candidates,
            included,
            called,
            located,
        })
    }

    pub fn is_excluded(&self, dir: &Path) -> bool {
        dir.strip_prefix(&self.root)
            .is_ok_and(|path| path.ancestors().any(|path| self.exclude.is_match(path)))
    }

    /// Visits each folder of the project with its entries, but no hidden or ignored one, and none below one
    /// for which `visit` returns `false`.
    pub fn walk(&self, dir: &Path, visit: Visit<'_>) -> Result<()> {
        self.walk_where(dir, &|_| true, visit)
    }

    fn walk_where(&self, dir: &Path, enter: &dyn Fn(&Path) -> bool, visit: Visit) -> Result<()> {
        let (mut entries, mut below) = (Vec::new(), Vec::new());
        let unreadable = format_args!("cannot list {}", dir.display());
        for entry in std::fs::read_dir(dir).context(unreadable)? {
            let entry = entry.context(unreadable)?;
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                below.push(entry.path());
            }
            entries.push(entry.path());
        }
        let is_boundary = |entry: &PathBuf| BOUNDARIES.contains(&fs::name(entry));
        if dir != self.root && entries.iter().any(is_boundary) {
            return Ok(());
        }
        entries.sort();
        if !visit(dir, &entries) {
            return Ok(());
        }
        below.retain(|dir| {
            let is_visible = !fs::name(dir).starts_with('.');
            is_visible && enter(dir) && self.ignore.own_rule(dir, true).is_none()
        });
        let walk = |dir: &PathBuf| self.walk_where(dir, enter, visit);
        below.iter().try_for_each(walk)
    }

    /// Every folder that holds HCL, sorted.
    pub(super) fn candidates(&self) -> Result<&[Folder]> {
        let found = self.candidates.get_or_init(|| self.find(|_| true));
        found.as_deref().map_err(Clone::clone)
    }

    /// Those whose path ends with `name`. A folder with two links has no folder in it, and need not be listed.
    pub(super) fn candidates_named(&self, name: &str) -> Result<Vec<Folder>> {
        let is_leaf = |dir: &Path| dir.metadata().is_ok_and(|meta| meta.nlink() == 2);
        let mut found = self.find(|dir| dir.ends_with(name) || !is_leaf(dir))?;
        found.retain(|folder| folder.dir.ends_with(name));
        Ok(found)
    }

    fn find(&self, enter: impl Fn(&Path) -> bool) -> Result<Vec<Folder>> {
        let mut folders = Vec::new();
        self.walk_where(&self.root, &enter, &mut |dir, entries| {
            folders.push(Folder::of(dir, entries));
            true
        })?;
        folders.retain(|folder| folder.config.is_some() || !folder.module_files.is_empty());
        folders.sort_by(|a, b| a.dir.as_os_str().cmp(b.dir.as_os_str()));
        Ok(folders)
    }

    /// What cannot be read counts as a stack, so that its error is reported.
    pub(super) fn is_stack(&self, folder: &Folder) -> bool {
        if self.is_excluded(&folder.dir) {
            return false;
        }
        let Some(config) = &folder.config else {
            let declares_backend =
                || !matches!(locate::module_backend(self, &folder.module_files), Ok(None));
            return !folder.module_files.is_empty()
                && (folder.has_state
                    || declares_backend() && !self.called().contains(&folder.dir));
        };
        let has_block = |name| self.loader.has_block(config, name);
        let runnable = !folder.module_files.is_empty() || has_block("terraform") == Ok(true);
        has_block("include") == Ok(true)
            || (runnable || folder.dir != self.root) && !self.included().contains(config)
    }

    fn configs(&self) -> impl Iterator<Item = (&Folder, &PathBuf)> {
        let folders = self.candidates().unwrap_or_default().iter();
        folders.filter_map(|folder| Some((folder, folder.config.as_ref()?)))
    }

    /// The files that some configuration includes.
    fn included(&self) -> &HashSet<PathBuf> {
        let includes = |(_, config): (_, &PathBuf)| {
            hcl::included_files(&self.loader, config).unwrap_or_default()
        };
        self.included
            .get_or_init(|| self.configs().flat_map(includes).collect())
    }

    /// The folders that are some stack's source, or some module's child.
    fn called(&self) -> &HashSet<PathBuf> {
        self.called.get_or_init(|| {
            let source = |(folder, config): (&Folder, &PathBuf)| {
                super::locate::local_source(&folder.dir, &hcl::render(&self.loader, config).ok()?)
                    .ok()?
            };
            let folders = self.candidates().unwrap_or_default().iter();
            let files = folders.flat_map(|folder| &folder.module_files);
            let children = files.flat_map(|file| module::module_sources(&self.loader, file));
            self.configs().filter_map(source).chain(children).collect()
        })
    }
}
