//! What git sees: every encrypted file and the ledger, and never a plaintext.

use std::path::{Path, PathBuf};

use super::{Repo, Slot, encrypted_path};
use crate::error::{Result, error};
use crate::fs;

/// Every name under which an engine, or tgstate, writes a plaintext called `*.tfstate`.
pub const PLAINTEXT_PATTERNS: [&str; 5] = [
    "*.tfstate",
    "*.tfstate.backup",
    "*.tfstate.*.backup",
    ".*.lock.info",
    ".*.tgstate-tmp",
];

impl Repo {
    /// The ignore patterns that cover a plaintext and the files made beside it.
    pub fn plaintext_patterns(&self, path: &Path) -> Vec<String> {
        let mut patterns: Vec<String> = PLAINTEXT_PATTERNS.map(String::from).into();
        if !fs::name(path).ends_with(".tfstate") {
            patterns.extend(
                ["", ".backup", ".*.backup"].map(|suffix| self.ignore.literal(path) + suffix),
            );
        }
        patterns
    }

    /// Makes sure that git ignores a state's plaintext, by the clone's own exclude file if need be.
    pub fn hide(&self, path: &Path) -> Result<()> {
        let exposed = || {
            [path, &fs::with_suffix(path, ".backup")]
                .iter()
                .any(|file| self.ignore.rule(file).is_none())
        };
        self.hide_with(path, exposed, || self.plaintext_patterns(path))
    }

    /// The same for any other file of secrets.
    pub fn hide_file(&self, path: &Path) -> Result<()> {
        self.hide_with(
            path,
            || self.ignore.rule(path).is_none(),
            || vec![self.ignore.literal(path)],
        )
    }

    fn hide_with(
        &self,
        path: &Path,
        exposed: impl Fn() -> bool,
        patterns: impl Fn() -> Vec<String>,
    ) -> Result<()> {
        if self.git_of(path).is_none() || self.options.dry_run || !exposed() {
            return Ok(());
        }
        self.ignore.exclude(&patterns())?;
        if self.ignore.rule(path).is_some() {
            return Ok(());
        }
        Err(error!(
            "a `!` rule in a .gitignore would let {} into git in clear",
            self.show(path)
        )
        .refused("exposed")
        .hint("narrow that rule to the .enc files"))
    }

    /// The rule that keeps a file out of git. None does once the file is tracked.
    pub fn blocking_rule(&self, path: &Path) -> Option<String> {
        let git = self.git_of(path)?;
        self.ignore.rule(path).filter(|_| !git.is_tracked(path))
    }
}

impl Slot<'_> {
    pub fn is_in_cache(&self) -> bool {
        self.stack
            .cache
            .as_ref()
            .is_some_and(|cache| self.plaintext_path().starts_with(cache))
    }

    pub fn check_reaches_git(&self) -> Result<()> {
        if self.is_in_cache() {
            return Err(error!(
                "the state lies inside .terragrunt-cache, where git cannot keep it"
            )
            .refused("ignored")
            .hint(format!(
                "give the local backend an absolute `path` and `workspace_dir`, then run {}",
                self.command("migrate", "")
            )));
        }
        let files = [
            encrypted_path(&self.plaintext_path()),
            self.repo.ledger.path.clone(),
        ];
        let Some((file, rule)) = files
            .iter()
            .find_map(|file| Some((file, self.repo.blocking_rule(file)?)))
        else {
            return Ok(());
        };
        Err(error!("git ignores {} by the rule {rule}", self.repo.show(file)).refused("ignored").hint(format!(
            "add `!{}` to .gitignore after that rule; if it ignores a whole folder, ignore `*.tfstate` instead",
            if file.ends_with(super::LEDGER_FILE) { super::LEDGER_FILE } else { "*.enc" }
        )))
    }
}

/// The backups that engines have left beside a plaintext: `NAME.backup` and `NAME.SECONDS.backup`.
pub fn backups(plaintext: &Path) -> Result<Vec<PathBuf>> {
    let is_backup = |file: &PathBuf| {
        let middle = fs::name(file)
            .strip_prefix(fs::name(plaintext))
            .and_then(|rest| rest.strip_suffix(".backup"));
        middle.is_some_and(|middle| {
            middle.is_empty()
                || middle
                    .strip_prefix('.')
                    .is_some_and(|time| time.parse::<u64>().is_ok())
        })
    };
    Ok(fs::list(fs::parent(plaintext))?
        .into_iter()
        .filter(is_backup)
        .collect())
}
