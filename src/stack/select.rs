//! From what the user typed, or where they stand, to stacks.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::find::{Folder, globs, is_tools};
use super::{Finder, Stack, locate};
use crate::error::{Error, Result, error, some_of};
use crate::{fs, threads};

/// The stacks that `patterns` name. With none: the stack that holds `cwd`, else every stack below it.
pub fn select(
    finder: &Finder,
    cwd: &Path,
    patterns: &[String],
    ask_terragrunt: bool,
) -> Result<Vec<Arc<Stack>>> {
    let mut folders = Vec::new();
    if patterns.is_empty() {
        folders = around(finder, cwd)?;
    }
    for pattern in patterns {
        folders.extend(matching(finder, cwd, pattern)?);
    }
    if folders.is_empty() {
        return Err(error!("there is no stack in or below {}", cwd.display()).hint(
            "a stack is a folder with a terragrunt.hcl, or a root module with a backend block or a local state",
        ));
    }
    folders.sort_by(|a, b| a.dir.as_os_str().cmp(b.dir.as_os_str()));
    folders.dedup_by(|a, b| a.dir == b.dir);
    Ok(locate_all(finder, &folders, ask_terragrunt))
}

/// Every stack in or below a folder. Without `ask_terragrunt`, one that needs it has an unknown backend.
pub fn below(finder: &Finder, dir: &Path, ask_terragrunt: bool) -> Result<Vec<Arc<Stack>>> {
    let folders = folders_below(finder, dir)?;
    Ok(locate_all(finder, &folders, ask_terragrunt))
}

/// The stack in exactly this folder, if it is one.
pub fn at(finder: &Finder, dir: &Path) -> Result<Option<Arc<Stack>>> {
    let folder = finder.folder(dir)?;
    Ok(finder
        .is_stack(&folder)
        .then(|| locate::locate(finder, &folder, true)))
}

/// The paths of all stacks, which takes no evaluation of their backends.
fn paths(finder: &Finder) -> Result<Vec<String>> {
    let path = |folder: &Folder| fs::relative(&finder.root, &folder.dir);
    let folders = folders_below(finder, &finder.root)?;
    Ok(folders.iter().map(path).collect())
}

fn locate_all(finder: &Finder, folders: &[Folder], ask_terragrunt: bool) -> Vec<Arc<Stack>> {
    threads::compute(folders, |folder| {
        locate::locate(finder, folder, ask_terragrunt)
    })
}

fn folders_below(finder: &Finder, dir: &Path) -> Result<Vec<Folder>> {
    stacks_where(finder, |folder| folder.dir.starts_with(dir))
}

fn stacks_where(finder: &Finder, wanted: impl Fn(&Folder) -> bool) -> Result<Vec<Folder>> {
    let folders = Vec::from_iter(finder.candidates()?.iter().filter(|one| wanted(one)));
    let stacks = threads::compute(&folders, |folder| {
        finder.is_stack(folder).then(|| (*folder).clone())
    });
    Ok(stacks.into_iter().flatten().collect())
}

fn folder_holding(finder: &Finder, dir: &Path) -> Result<Option<Folder>> {
    // Terragrunt's cache holds copies of the stack's own files.
    let hidden = |dir: &Path| fs::relative(&finder.root, dir).split('/').any(is_tools);
    let inside = dir
        .ancestors()
        .take_while(|dir| dir.starts_with(&finder.root));
    for dir in inside.filter(|dir| !hidden(dir)) {
        let folder = finder.folder(dir)?;
        if finder.is_stack(&folder) {
            return Ok(Some(folder));
        }
    }
    Ok(None)
}

/// A stack at the root holds every folder, so it stands for none that has stacks of its own.
fn around(finder: &Finder, dir: &Path) -> Result<Vec<Folder>> {
    let holder = folder_holding(finder, dir)?;
    if let Some(folder) = holder.clone().filter(|folder| folder.dir != finder.root) {
        return Ok(vec![folder]);
    }
    let below = folders_below(finder, dir)?;
    Ok(if below.is_empty() {
        Vec::from_iter(holder)
    } else {
        below
    })
}

fn matching(finder: &Finder, cwd: &Path, pattern: &str) -> Result<Vec<Folder>> {
    if pattern.is_empty() {
        return Err(no_match(finder, pattern, &[])?);
    }
    let paths = [cwd, &finder.root].map(|base| fs::resolve(&base.join(pattern)));
    let is_inside = |dir: &&PathBuf| dir.starts_with(&finder.root);
    let mut dirs: Vec<_> = paths.iter().filter(is_inside).collect();
    for dir in &dirs {
        let folder = finder.folder(dir)?;
        if finder.is_stack(&folder) {
            return Ok(vec![folder]);
        }
    }
    dirs.retain(|dir| dir.is_dir());
    let name = pattern.trim_end_matches('/');
    let mut found = match name {
        "" => Vec::new(),
        name => finder.candidates_named(name)?,
    };
    found.retain(|folder| finder.is_stack(folder));
    // Some file systems report two links for every folder.
    if found.is_empty() {
        let is_named = |folder: &Folder| !name.is_empty() && folder.dir.ends_with(name);
        found = stacks_where(finder, is_named)?;
    }
    if found.len() > 1 {
        let paths = Vec::from_iter(found.iter().map(|one| fs::relative(&finder.root, &one.dir)));
        return Err(error!("`{pattern}` is ambiguous: {}", some_of(&paths, 8))
            .hint("give the stack's path"));
    }
    if found.is_empty()
        && let Some(dir) = dirs.first()
    {
        found = folders_below(finder, dir)?;
    }
    if found.is_empty() && pattern.contains(['*', '?', '[', '{']) {
        let glob = globs(&[pattern.trim_start_matches("./")])?;
        let matches = |dir: &Path| {
            let mut bases = [cwd, &finder.root, fs::parent(dir)].into_iter();
            bases.any(|base| glob.is_match(fs::relative(base, dir)))
        };
        found = stacks_where(finder, |folder| matches(&folder.dir))?;
    }
    if found.is_empty() {
        return Err(no_match(finder, pattern, &dirs)?);
    }
    Ok(found)
}

fn no_match(finder: &Finder, pattern: &str, dirs: &[&PathBuf]) -> Result<Error> {
    let all = finder.candidates()?.iter().map(|folder| &folder.dir);
    let mut named = all
        .filter(|dir| dir.ends_with(pattern))
        .chain(dirs.iter().copied());
    if named.any(|dir| finder.is_excluded(dir)) {
        return Ok(error!(
            "`{pattern}` is left out by `exclude` in the settings"
        ));
    }
    let mut paths = paths(finder)?;
    let distance = |text: &str| strsim::damerau_levenshtein(text, pattern);
    paths.sort_by_cached_key(|path| distance(path).min(distance(fs::name(Path::new(path)))));
    paths.truncate(3);
    let error = error!("no stack matches `{pattern}`");
    if paths.is_empty() {
        return Ok(error);
    }
    Ok(error.hint(format!("the nearest are {}", paths.join(", "))))
}
