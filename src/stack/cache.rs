//! Terragrunt's working folders, `CACHE/UNIT/SOURCE`. Each belongs to one unit, or to none.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha1::{Digest, Sha1};

use crate::error::Result;
use crate::fs;

pub const CACHE: &str = ".terragrunt-cache";
/// Terragrunt leaves this in each folder that it has copied a unit to.
pub const MANIFEST: &str = ".terragrunt-module-manifest";

/// The name that Terragrunt gives a unit's folder in a cache.
pub fn cache_name(unit: &Path) -> String {
    URL_SAFE_NO_PAD.encode(Sha1::digest(unit.as_os_str().as_encoded_bytes()))
}

/// The folders of a cache in which an engine has run for a unit.
pub fn cache_dirs(cache: &Path, unit: &Path) -> Result<Vec<PathBuf>> {
    // A cache inside the unit has moved with it, so it may hold folders under the names of earlier paths.
    let mut start = (cache.to_owned(), 0);
    if !cache.starts_with(unit) {
        start = (cache.join(cache_name(unit)), 1);
    }
    let (mut found, mut pending) = (Vec::new(), vec![start]);
    while let Some((dir, depth)) = pending.pop() {
        let entries = fs::list(&dir)?;
        // With a `//` in the source, the engine runs in a folder below the download.
        if depth == 2 || depth > 2 && entries.iter().any(|entry| shows_a_run(entry)) {
            found.push(dir);
        }
        for entry in entries {
            let hidden = depth >= 2 && fs::name(&entry).starts_with('.');
            if !hidden && entry.symlink_metadata().is_ok_and(|meta| meta.is_dir()) {
                pending.push((entry, depth + 1));
            }
        }
    }
    found.sort();
    Ok(found)
}

fn shows_a_run(entry: &Path) -> bool {
    [".terraform", MANIFEST, "errored.tfstate"].contains(&fs::name(entry))
}
