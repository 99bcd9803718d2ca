//! Which stacks a command will touch, and where it starts.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::Result;
use crate::stack::{BackendConfig, Finder, Stack, locate, select};
use crate::{env, fs};

pub struct Scope {
    /// Sorted, so that all runs take locks in one order. The dependencies are among them.
    pub stacks: Vec<Arc<Stack>>,
    /// The paths of the stacks that are only read.
    pub dependencies: HashSet<String>,
    pub dir: PathBuf,
}

impl Scope {
    pub fn find(
        finder: &Finder,
        cwd: &Path,
        patterns: &[String],
        command: &[OsString],
    ) -> Result<Self> {
        let line = CommandLine::new(command);
        let (all, flagged) = (line.runs_all(), line.working_dir());
        let start = flagged.map_or_else(|| cwd.to_owned(), |dir| fs::resolve(&cwd.join(dir)));
        let mut stacks = Vec::new();
        if !patterns.is_empty() {
            stacks = select::select(finder, cwd, patterns)?;
        }
        let mut dir = cwd.to_owned();
        match (&stacks[..], line.is_engine()) {
            // An engine would find nothing to run outside a stack, so it starts in the one that was named.
            ([only], true) if flagged.is_none() && !all => dir.clone_from(&only.dir),
            // The engine goes where its own arguments say, whatever was named.
            (_, true) | ([], _) if all => stacks.extend(select::below(finder, &start, true)?),
            ([], _) => stacks = select::select(finder, &start, &[])?,
            (_, true) => stacks.extend(select::holding(finder, &start)?),
            _ => {}
        }
        if line.reaches_anywhere() {
            stacks.extend(select::below(finder, &finder.root, true)?);
        }
        Self::with_dependencies(finder, stacks, line.applies_dependencies(), dir)
    }

    fn with_dependencies(
        finder: &Finder,
        mut pending: Vec<Arc<Stack>>,
        applies_them: bool,
        dir: PathBuf,
    ) -> Result<Self> {
        let by_path = |stack: &Arc<Stack>| (stack.path.clone(), stack.clone());
        let mut stacks: BTreeMap<_, _> = pending.iter().map(by_path).collect();
        let mut dependencies = HashSet::new();
        while let Some(stack) = pending.pop() {
            if matches!(stack.backend, BackendConfig::Unknown(_)) {
                continue;
            }
            let read = locate::dependencies(finder, &stack, applies_them);
            for other in read.map_err(|error| error.within(&stack.path))? {
                if stacks.insert(other.path.clone(), other.clone()).is_some() {
                    continue;
                }
                if !applies_them {
                    dependencies.insert(other.path.clone());
                }
                pending.push(other);
            }
        }
        Ok(Self {
            stacks: stacks.into_values().collect(),
            dependencies,
            dir,
        })
    }
}

struct CommandLine<'a> {
    program: &'a str,
    words: Vec<&'a str>,
}

impl<'a> CommandLine<'a> {
    fn new(command: &'a [OsString]) -> Self {
        let words = command.iter().map(|word| word.to_str().unwrap_or_default());
        let words: Vec<_> = words.collect();
        let first = words.first().copied().unwrap_or_default();
        let program = fs::name(Path::new(first));
        Self { program, words }
    }

    fn is_engine(&self) -> bool {
        ["terragrunt", "tofu", "terraform"].contains(&self.program)
    }

    fn terragrunt_variable(&self, names: &[&str]) -> Option<&'static str> {
        if self.program != "terragrunt" {
            return None;
        }
        names.iter().find_map(|name| env::var(name))
    }

    fn runs_all(&self) -> bool {
        let flags = ["--all", "-all", "--all=true", "run-all"];
        let by_variable = self.terragrunt_variable(&["TG_ALL"]);
        self.words.iter().any(|word| flags.contains(word))
            || self.is_engine() && self.words.contains(&"-a")
            || by_variable.is_some_and(env::is_true)
    }

    /// Whether it reaches stacks that no folder or dependency leads to.
    fn reaches_anywhere(&self) -> bool {
        let filters = self.words.iter().any(|word| word.starts_with("--filter"));
        self.words.contains(&"--graph") || filters && self.program == "terragrunt"
    }

    fn applies_dependencies(&self) -> bool {
        let names = [
            "TG_QUEUE_INCLUDE_EXTERNAL",
            "TERRAGRUNT_INCLUDE_EXTERNAL_DEPENDENCIES",
        ];
        let has_flag = self.words.iter().any(|it| it.contains("include-external"));
        has_flag || self.terragrunt_variable(&names).is_some_and(env::is_true)
    }

    fn working_dir(&self) -> Option<&'a str> {
        for (index, word) in self.words.iter().enumerate().rev() {
            let next = self.words.get(index + 1).copied().unwrap_or_default();
            let (name, value) = word.split_once('=').unwrap_or((word, next));
            let is_dir = ["working-dir", "terragrunt-working-dir", "chdir"]
                .contains(&name.trim_start_matches('-'));
            if name.starts_with('-') && is_dir {
                return Some(value);
            }
        }
        self.terragrunt_variable(&["TG_WORKING_DIR", "TERRAGRUNT_WORKING_DIR"])
    }
}
