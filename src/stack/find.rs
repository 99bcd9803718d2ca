//! Tells which folders are stacks. A folder is looked at alone wherever that settles it.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use globset::{GlobBuilder, GlobSet};

use super::{CACHE, STATE_FILE, Stack, WORKSPACE_DIR, terragrunt};
use crate::env::Engine;
use crate::error::{Context, Error, Result, error};
use crate::fs;
use crate::git::Ignore;
use crate::hcl::{self, CONFIG_NAMES, Config, GENERATED, Loader, Module, STACK_FILE, Unit, module};

/// A folder with one of these entries is another project, or Terragrunt's copy of a unit.
const BOUNDARIES: [&str; 3] = [".git", crate::config::FILE, super::cache::MANIFEST];

/// Whether a folder of this name belongs to git, an engine, Terragrunt or tgstate.
pub(super) fn is_tools(name: &str) -> bool {
    [".git", ".tgstate", CACHE].contains(&name) || name.starts_with(".terraform")
}

type Visit<'a> = &'a mut dyn FnMut(&Path, &[PathBuf]) -> bool;

pub struct Finder {
    pub root: PathBuf,
    pub loader: Loader,
    exclude: GlobSet,
    ignore: Arc<Ignore>,
    candidates: OnceLock<Result<Vec<Folder>>>,
    included: OnceLock<HashSet<PathBuf>>,
    called: OnceLock<HashSet<PathBuf>>,
    pub(super) located: Mutex<HashMap<PathBuf, Arc<Stack>>>,
}

/// What the names in a folder say about it.
#[derive(Clone)]
pub struct Folder {
    pub dir: PathBuf,
    pub config: Option<Config>,
    pub module_files: Vec<PathBuf>,
    has_state: bool,
    /// Why nothing can be told of a unit that is not generated.
    pub(super) not_generated: Option<Error>,
}

impl Folder {
    fn of(dir: &Path, entries: &[PathBuf]) -> Self {
        let is_state =
            |name: &str| name == WORKSPACE_DIR || name.trim_end_matches(".enc") == STATE_FILE;
        let named =
            |wanted: fn(&str) -> bool| entries.iter().filter(move |entry| wanted(fs::name(entry)));
        Self {
            dir: dir.to_owned(),
            config: named(|name| CONFIG_NAMES.contains(&name))
                .next()
                .map(|file| Config {
                    file: file.clone(),
                    values: None,
                }),
            module_files: named(hcl::is_module_file).cloned().collect(),
            has_state: named(is_state).next().is_some(),
            not_generated: None,
        }
    }

    pub fn read(dir: &Path) -> Result<Self> {
        Ok(Self::of(dir, &fs::list(dir)?))
    }

    /// As it will be once it is generated.
    fn of_unit(unit: Unit) -> Result<Self> {
        let mut folder = Self::read(unit.source.as_ref().unwrap_or(&unit.dir))?;
        folder.dir = unit.dir;
        match &mut folder.config {
            Some(config) => config.values = Some(unit.values),
            None => {
                folder.not_generated =
                    Some(not_generated(error!("its source is not a folder here")))
            }
        }
        Ok(folder)
    }

    fn has_hcl(&self) -> bool {
        self.config.is_some() || !self.module_files.is_empty() || self.not_generated.is_some()
    }
}

fn not_generated(why: Error) -> Error {
    why.hint("run `terragrunt stack generate`")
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

    /// Visits each folder of the project with its entries, but no ignored or generated one, and none below one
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
        let generates = entries.iter().any(|entry| entry.ends_with(STACK_FILE));
        below.retain(|dir| {
            let is_made = is_tools(fs::name(dir)) || generates && dir.ends_with(GENERATED);
            !is_made && enter(dir) && self.ignore.own_rule(dir, true).is_none()
        });
        let walk = |dir: &PathBuf| self.walk_where(dir, enter, visit);
        below.iter().try_for_each(walk)
    }

    /// Every folder that holds HCL, sorted.
    pub fn candidates(&self) -> Result<&[Folder]> {
        let found = self.candidates.get_or_init(|| self.find(|_| true));
        found.as_deref().map_err(Clone::clone)
    }

    /// Those whose path ends with `name`. A folder with two links has no folder in it, and need not be listed.
    pub(super) fn candidates_named(&self, name: &str) -> Result<Vec<Folder>> {
        let is_leaf = |dir: &Path| dir.metadata().is_ok_and(|meta| meta.nlink() == 2);
        let mut found =
            self.find(|dir| dir.ends_with(name) || !is_leaf(dir) || dir.join(STACK_FILE).exists())?;
        found.retain(|folder| folder.dir.ends_with(name));
        Ok(found)
    }

    fn find(&self, enter: impl Fn(&Path) -> bool) -> Result<Vec<Folder>> {
        let (mut folders, mut generating) = (Vec::new(), Vec::new());
        self.walk_where(&self.root, &enter, &mut |dir, entries| {
            if entries.iter().any(|entry| entry.ends_with(STACK_FILE)) {
                generating.push(dir.to_owned());
            }
            folders.push(Folder::of(dir, entries));
            true
        })?;
        // Hidden folders hold the modules of other tools, and Terragrunt runs the units in them.
        let is_hidden = |folder: &Folder| {
            let inside = folder.dir.strip_prefix(&self.root).unwrap_or(&folder.dir);
            inside
                .iter()
                .any(|name| name.as_encoded_bytes().starts_with(b"."))
        };
        folders
            .retain(|it| it.has_hcl() && (it.config.is_some() || it.has_state || !is_hidden(it)));
        let (mut all, mut templates) = (Vec::new(), HashSet::new());
        let units: Vec<_> = generating
            .iter()
            .map(|dir| (dir, self.units(dir, &mut templates)))
            .collect();
        for (_, units) in units
            .into_iter()
            .filter(|(dir, _)| !templates.contains(*dir))
        {
            all.extend(units?);
        }
        all.extend(
            folders
                .into_iter()
                .filter(|folder| !templates.contains(&folder.dir)),
        );
        all.sort_by(|a, b| a.dir.as_os_str().cmp(b.dir.as_os_str()));
        all.dedup_by(|a, b| a.dir == b.dir);
        Ok(all)
    }

    /// The units of the `terragrunt.stack.hcl` in a folder. Where it cannot be evaluated, those that were generated.
    fn units(&self, dir: &Path, templates: &mut HashSet<PathBuf>) -> Result<Vec<Folder>> {
        let problem = match hcl::units(&self.loader, dir) {
            Ok(found) => {
                templates.extend(found.templates);
                return found.units.into_iter().map(Folder::of_unit).collect();
            }
            Err(problem) => problem,
        };
        let (generated, mut folders) = (dir.join(GENERATED), Vec::new());
        let mut pending = vec![generated.clone()];
        while let Some(dir) = pending.pop() {
            let entries = fs::list(&dir)?;
            folders.extend(Some(Folder::of(&dir, &entries)).filter(|it| it.config.is_some()));
            pending.extend(
                entries
                    .into_iter()
                    .filter(|it| it.is_dir() && !it.is_symlink() && !is_tools(fs::name(it))),
            );
        }
        if folders.is_empty() {
            folders.push(Folder::of(&generated, &[]));
            folders[0].not_generated = Some(not_generated(problem.into()));
        }
        Ok(folders)
    }

    /// One folder, which may be a unit that is not generated yet.
    pub fn folder(&self, dir: &Path) -> Result<Folder> {
        let above = dir
            .ancestors()
            .skip(1)
            .take_while(|above| above.starts_with(&self.root));
        let generating: Vec<_> = above
            .filter(|above| above.join(STACK_FILE).exists())
            .collect();
        for above in generating.iter().rev() {
            let units = self.units(above, &mut HashSet::new())?;
            if let Some(unit) = units.into_iter().find(|unit| unit.dir == dir) {
                return Ok(unit);
            }
        }
        // What is left of a unit that is no longer declared is no stack.
        if generating
            .iter()
            .any(|above| dir.starts_with(above.join(GENERATED)))
        {
            return Ok(Folder::of(dir, &[]));
        }
        Folder::read(dir)
    }

    /// What cannot be read counts as a stack, so that its error is reported.
    pub fn is_stack(&self, folder: &Folder) -> bool {
        if self.is_excluded(&folder.dir) {
            return false;
        }
        if folder.not_generated.is_some() {
            return true;
        }
        let has_module = !folder.module_files.is_empty();
        let Some(config) = &folder.config else {
            let module = || {
                Module::new(
                    &self.loader,
                    &folder.dir,
                    Engine::usual(),
                    &folder.module_files,
                )
            };
            let declares_backend = || !matches!(module().backend(), Ok(None));
            return has_module
                && (folder.has_state
                    || declares_backend() && !self.called().contains(&folder.dir));
        };
        // `run --all` runs a configuration that has a module beside it, even if others include it.
        if has_module || self.loader.has_include(&config.file) == Ok(true) {
            return true;
        }
        let may_run = folder.dir != self.root || self.loader.has_source(&config.file) == Ok(true);
        may_run && !self.included().contains(&config.file)
    }

    fn configs(&self) -> impl Iterator<Item = (&Folder, &Config)> {
        let folders = self.candidates().unwrap_or_default().iter();
        folders.filter_map(|folder| Some((folder, folder.config.as_ref()?)))
    }

    /// The files that some configuration includes.
    pub fn included(&self) -> &HashSet<PathBuf> {
        let includes = |(_, config): (_, &Config)| {
            hcl::included_files(&self.loader, &config.file).unwrap_or_default()
        };
        self.included
            .get_or_init(|| self.configs().flat_map(includes).collect())
    }

    /// The folders that are some stack's source, or some module's child.
    fn called(&self) -> &HashSet<PathBuf> {
        self.called.get_or_init(|| {
            let source = |(folder, config): (&Folder, &Config)| {
                let config = hcl::render(&self.loader, &folder.dir, config).ok()?;
                terragrunt::local_source(&folder.dir, &config).ok()?
            };
            let folders = self.candidates().unwrap_or_default().iter();
            let files = folders.flat_map(|folder| &folder.module_files);
            let children = files.flat_map(|file| module::module_sources(&self.loader, file));
            self.configs().filter_map(source).chain(children).collect()
        })
    }
}
