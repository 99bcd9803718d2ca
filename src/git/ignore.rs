//! git's ignore rules, evaluated in this process.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, RwLock};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::Git;
use crate::error::Result;
use crate::fs;
use crate::threads::Memo;

pub struct Ignore {
    top: PathBuf,
    exclude_file: Option<PathBuf>,
    folders: Memo<PathBuf, Arc<Gitignore>>,
    exclude: RwLock<Gitignore>,
    global: OnceLock<Gitignore>,
}

fn load(root: &Path, file: &Path) -> Gitignore {
    let Ok(Some(text)) = fs::read_text(file, fs::CONFIG_LIMIT) else {
        return Gitignore::empty();
    };
    let mut builder = GitignoreBuilder::new(root);
    // As in git, a line that is no valid pattern matches nothing.
    text.lines()
        .for_each(|line| drop(builder.add_line(Some(file.to_owned()), line)));
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}

impl Ignore {
    pub fn new(root: &Path, git: Option<&Git>) -> Self {
        let top = git.map_or(root, |git| &git.top).to_owned();
        let exclude_file = git.map(|git| git.common.join("info/exclude"));
        let rules = exclude_file.as_ref().map(|file| load(&top, file));
        let exclude = RwLock::new(rules.unwrap_or_else(Gitignore::empty));
        Self {
            top,
            exclude_file,
            folders: Memo::default(),
            exclude,
            global: OnceLock::new(),
        }
    }

    /// The rule that ignores this entry itself, whatever holds for its parents.
    pub fn own_rule(&self, path: &Path, is_dir: bool) -> Option<String> {
        let verdict = |rules: &Gitignore| {
            let glob = *rules.matched(path, is_dir).inner()?;
            let file = fs::relative(&self.top, glob.from()?);
            Some((!glob.is_whitelist()).then(|| format!("`{}` in {file}", glob.original())))
        };
        let global = || match ignore::gitignore::gitconfig_excludes_path() {
            Some(file) if self.exclude_file.is_some() => load(&self.top, &file),
            _ => Gitignore::empty(),
        };
        self.folders_above(path)
            .find_map(|rules| verdict(&rules))
            .or_else(|| verdict(&*self.exclude.read().ok()?))
            .or_else(|| verdict(self.global.get_or_init(global)))?
    }

    /// The rule that keeps a file out of git, if one does.
    pub fn rule(&self, file: &Path) -> Option<String> {
        let is_inside = |path: &&Path| path.starts_with(&self.top) && *path != self.top;
        let mut entries = file.ancestors().take_while(is_inside);
        entries.find_map(|path| self.own_rule(path, path != file))
    }

    /// Whether a `!` rule of a .gitignore, which nothing in the clone's own exclude file outranks, lets a file in.
    pub fn lets_in(&self, file: &Path) -> bool {
        let folders = self.folders_above(file);
        let mut matches = folders.map(|rules| rules.matched(file, false).map(drop));
        matches.any(|matched| matched.is_whitelist()) && self.rule(file).is_none()
    }

    /// The rules of each folder above a path, the nearest first.
    fn folders_above(&self, path: &Path) -> impl Iterator<Item = Arc<Gitignore>> {
        let inside = |dir: &&Path| dir.starts_with(&self.top);
        let folders = path.ancestors().skip(1).take_while(inside);
        folders.map(|dir| {
            self.folders.get(dir.to_owned(), || {
                Arc::new(load(dir, &dir.join(".gitignore")))
            })
        })
    }

    /// Adds the patterns that it lacks to the clone's own exclude file.
    pub fn exclude(&self, patterns: &[String]) -> Result<()> {
        let (Some(file), Ok(mut rules)) = (&self.exclude_file, self.exclude.write()) else {
            return Ok(());
        };
        let present = fs::read_text(file, fs::CONFIG_LIMIT)?.unwrap_or_default();
        let is_missing = |pattern: &&String| !present.lines().any(|line| line == *pattern);
        let missing = patterns.iter().filter(is_missing);
        let lines: String = missing.map(|pattern| format!("{pattern}\n")).collect();
        if !lines.is_empty() {
            fs::append(file, &lines)?;
        }
        *rules = load(&self.top, file);
        Ok(())
    }

    /// A pattern that matches this path alone.
    pub fn literal(&self, path: &Path) -> String {
        let escape = |c: char| {
            if "\\*?[]{}!# ".contains(c) {
                format!("\\{c}")
            } else {
                c.into()
            }
        };
        let path = fs::relative(&self.top, path);
        format!("/{}", String::from_iter(path.chars().map(escape)))
    }
}
