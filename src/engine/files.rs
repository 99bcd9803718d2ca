//! What an engine leaves behind: backups, the selected workspace, and a state that it could not store.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::fs;
use crate::model::DEFAULT_WORKSPACE;
use crate::stack::{CACHE, Stack, cache_dirs};

pub const ERRORED: &str = "errored.tfstate";

/// The backups beside a plaintext: `NAME.backup` and `NAME.SECONDS.backup`.
pub fn backups(plaintext: &Path) -> Result<Vec<PathBuf>> {
    let is_backup = |file: &PathBuf| {
        let rest = fs::name(file).strip_prefix(fs::name(plaintext))?;
        let time = rest.strip_suffix(".backup")?;
        Some(time.is_empty() || time.strip_prefix('.')?.parse::<u64>().is_ok())
    };
    let mut files = fs::list(fs::parent(plaintext))?;
    files.retain(|file| is_backup(file) == Some(true));
    Ok(files)
}

/// The states that engines wrote beside themselves when they could not store them.
pub fn errored_files(stack: &Stack) -> Result<Vec<PathBuf>> {
    let (mut dirs, usual) = (stack.working_dirs()?, stack.dir.join(CACHE));
    if stack.cache.as_ref().is_some_and(|cache| *cache != usual) {
        dirs.extend(cache_dirs(&usual, &stack.dir)?);
    }
    let files = dirs.iter().map(|dir| dir.join(ERRORED));
    Ok(files.filter(|file| fs::present(file)).collect())
}

pub fn selected_workspace(data_dir: &Path) -> String {
    let selected = std::fs::read_to_string(data_dir.join("environment")).unwrap_or_default();
    match selected.trim() {
        "" => DEFAULT_WORKSPACE.into(),
        name => name.into(),
    }
}
