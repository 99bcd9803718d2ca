//! From what the user typed, or where they stand, to stacks.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::find::{Folder, globs};
use super::{Finder, Stack};
use crate::error::{Error, Result, error, some_of};
use crate::{fs, threads};

impl Finder {
    /// The stacks that `patterns` name. With none: the stack that holds `cwd`, else every stack below it.
    pub fn select(&self, cwd: &Path, patterns: &[String]) -> Result<Vec<Arc<Stack>>> {
        let mut folders = Vec::new();
        if patterns.is_empty() {
            folders = self.around(cwd)?;
        }
        for pattern in patterns {
            folders.extend(self.matching(cwd, pattern)?);
        }
        if folders.is_empty() {
            return Err(error!("there is no stack in or below {}", cwd.display()).hint(
                "a stack is a folder with a terragrunt.hcl, or a root module with a backend block or a local state",
            ));
        }
        folders.sort_by(|a, b| a.dir.as_os_str().cmp(b.dir.as_os_str()));
        folders.dedup_by(|a, b| a.dir == b.dir);
        Ok(self.locate_all(&folders, true))
    }

    /// Every stack in or below a folder. Without `ask_terragrunt`, one that needs it has an unknown backend.
    pub fn below(&self, dir: &Path, ask_terragrunt: bool) -> Result<Vec<Arc<Stack>>> {
        Ok(self.locate_all(&self.folders_below(dir)?, ask_terragrunt))
    }

    /// The stack in exactly this folder, if it is one.
    pub fn at(&self, dir: &Path) -> Result<Option<Arc<Stack>>> {
        let folder = Folder::read(dir)?;
        Ok(self.is_stack(&folder).then(|| self.locate(&folder, true)))
    }

    pub fn holding(&self, dir: &Path) -> Result<Option<Arc<Stack>>> {
        Ok(self
            .folder_holding(dir)?
            .map(|folder| self.locate(&folder, true)))
    }

    /// The paths of all stacks, which takes no evaluation of their backends.
    fn paths(&self) -> Result<Vec<String>> {
        let path = |folder: &Folder| fs::relative(&self.root, &folder.dir);
        Ok(self.folders_below(&self.root)?.iter().map(path).collect())
    }

    fn locate_all(&self, folders: &[Folder], ask_terragrunt: bool) -> Vec<Arc<Stack>> {
        threads::compute(folders, |folder| self.locate(folder, ask_terragrunt))
    }

    fn folders_below(&self, dir: &Path) -> Result<Vec<Folder>> {
        self.stacks_where(|folder| folder.dir.starts_with(dir))
    }

    fn stacks_where(&self, wanted: impl Fn(&Folder) -> bool) -> Result<Vec<Folder>> {
        let folders = Vec::from_iter(self.candidates()?.iter().filter(|one| wanted(one)));
        let stacks = threads::compute(&folders, |folder| {
            self.is_stack(folder).then(|| (*folder).clone())
        });
        Ok(stacks.into_iter().flatten().collect())
    }

    fn folder_holding(&self, dir: &Path) -> Result<Option<Folder>> {
        // Terragrunt's cache holds copies of the stack's own files.
        let hidden = |dir: &Path| {
            fs::relative(&self.root, dir)
                .split('/')
                .any(|name| name.len() > 1 && name.starts_with('.'))
        };
        let inside = dir
            .ancestors()
            .take_while(|dir| dir.starts_with(&self.root));
        for dir in inside.filter(|dir| !hidden(dir)) {
            let folder = Folder::read(dir)?;
            if self.is_stack(&folder) {
                return Ok(Some(folder));
            }
        }
        Ok(None)
    }

    fn around(&self, dir: &Path) -> Result<Vec<Folder>> {
        self.folder_holding(dir)?
            .map_or_else(|| self.folders_below(dir), |folder| Ok(vec![folder]))
    }

    fn matching(&self, cwd: &Path, pattern: &str) -> Result<Vec<Folder>> {
        if pattern.is_empty() {
            return Err(self.no_match(pattern, &[])?);
        }
        let paths = [cwd, &self.root].map(|base| fs::resolve(&base.join(pattern)));
        let is_inside = |dir: &&PathBuf| dir.starts_with(&self.root) && dir.is_dir();
        let dirs: Vec<_> = paths.iter().filter(is_inside).collect();
        for dir in &dirs {
            let folder = Folder::read(dir)?;
            if self.is_stack(&folder) {
                return Ok(vec![folder]);
            }
        }
        let name = pattern.trim_end_matches('/');
        let mut found = if name.is_empty() {
            Vec::new()
        } else {
            self.candidates_named(name)?
        };
        found.retain(|folder| self.is_stack(folder));
        // Some file systems report two links for every folder.
        if found.is_empty() {
            found = self.stacks_where(|folder| !name.is_empty() && folder.dir.ends_with(name))?;
        }
        if found.len() > 1 {
            let paths = Vec::from_iter(found.iter().map(|one| fs::relative(&self.root, &one.dir)));
            return Err(error!("`{pattern}` is ambiguous: {}", some_of(&paths, 8))
                .hint("give the stack's path"));
        }
        if found.is_empty()
            && let Some(dir) = dirs.first()
        {
            found = self.folders_below(dir)?;
        }
        if found.is_empty() && pattern.contains(['*', '?', '[', '{']) {
            let glob = globs(&[pattern.trim_start_matches("./")])?;
            let matches = |dir: &Path| {
                [cwd, &self.root, fs::parent(dir)]
                    .iter()
                    .any(|base| glob.is_match(fs::relative(base, dir)))
            };
            found = self.stacks_where(|folder| matches(&folder.dir))?;
        }
        if found.is_empty() {
            Err(self.no_match(pattern, &dirs)?)
        } else {
            Ok(found)
        }
    }

    fn no_match(&self, pattern: &str, dirs: &[&PathBuf]) -> Result<Error> {
        let all = self.candidates()?.iter().map(|folder| &folder.dir);
        let mut named = all
            .filter(|dir| dir.ends_with(pattern))
            .chain(dirs.iter().copied());
        if named.any(|dir| self.is_excluded(dir)) {
            return Ok(error!(
                "`{pattern}` is left out by `exclude` in the settings"
            ));
        }
        let mut paths = self.paths()?;
        let distance = |text: &str| strsim::damerau_levenshtein(text, pattern);
        paths.sort_by_cached_key(|path| distance(path).min(distance(fs::name(Path::new(path)))));
        paths.truncate(3);
        let error = error!("no stack matches `{pattern}`");
        if paths.is_empty() {
            return Ok(error);
        }
        Ok(error.hint(format!("the nearest are {}", paths.join(", "))))
    }
}
