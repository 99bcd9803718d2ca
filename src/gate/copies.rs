//! For a `source` such as `..//module`, Terragrunt copies a whole tree into its cache, with any plaintext that lies in it
//! at the time. The copy would outlast the original.

use std::path::Path;

use super::Placement;
use crate::error::Result;
use crate::stack::Target;
use crate::{engine, fs};

/// Removes the copies around the call's folder. A file is one if the repository has an encrypted state at its path.
pub(super) fn remove(placement: &Placement<'_>, own: &Target) -> Result<()> {
    let download = placement
        .site
        .cache
        .as_ref()
        .and_then(|cache| cache.download.as_ref());
    let (Some(download), Some(stack)) = (download, &own.stack) else {
        return Ok(());
    };
    // A clone has only what is committed.
    if download.join(".git").exists() {
        return Ok(());
    }
    let root = &placement.repo.checkout.root;
    let sources = Vec::from_iter(
        stack
            .dir
            .ancestors()
            .take_while(|dir| dir.starts_with(root)),
    );
    let is_copy = |file: &Path| {
        let encrypted = fs::relative(download, file) + ".enc";
        sources
            .iter()
            .any(|source| source.join(&encrypted).exists())
    };
    let mut pending = vec![download.clone()];
    while let Some(dir) = pending.pop() {
        // The engine's own folder may hold the only copy of an older state.
        if dir == placement.call.dir {
            continue;
        }
        for entry in fs::list(&dir)? {
            let name = fs::name(&entry);
            if name.ends_with(".tfstate") && is_copy(&entry) {
                engine::backups(&entry)?
                    .iter()
                    .try_for_each(|file| fs::remove(file))?;
                fs::remove(&entry)?;
            } else if !name.starts_with(".terraform") && entry.is_dir() && !entry.is_symlink() {
                pending.push(entry);
            }
        }
    }
    Ok(())
}
