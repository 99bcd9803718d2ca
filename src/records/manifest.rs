//! The list of the states in a backup.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result, error};
use crate::fs;
use crate::model::{Address, split_variant};

/// Format 2 adds `server` and variants. A manifest with neither is written as format 1, which every release reads.
const NEWEST_FORMAT: u32 = 2;

#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub states: Vec<ManifestEntry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ManifestEntry {
    /// From the backup's folder.
    pub file: String,
    /// `None` for a row that no stack claims.
    pub stack: Option<String>,
    /// For such a row, a stack on the same server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub beside: Option<String>,
    pub workspace: String,
    #[serde(flatten)]
    pub address: Address,
    pub lineage: String,
    pub serial: u64,
}

impl Manifest {
    pub const FILE: &str = "manifest.json";

    pub fn load(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(Self::FILE);
        let Some(text) = fs::read_text(&path, fs::STATE_LIMIT)? else {
            return Ok(None);
        };
        let path = path.display();
        let mut manifest: Self = serde_json::from_str(&text)
            .context(format_args!("{path} is not a backup's manifest"))?;
        if !(1..=NEWEST_FORMAT).contains(&manifest.format) {
            return Err(Error::newer_format(path));
        }
        for entry in &mut manifest.states {
            let mut parts = Path::new(&entry.file).components();
            if !parts.all(|part| matches!(part, Component::Normal(_))) {
                return Err(error!("{path} names a file outside its folder").corrupt());
            }
            entry.address = entry.address.in_workspace(&entry.workspace);
        }
        Ok(Some(manifest))
    }

    /// Adds or replaces entries. None is ever dropped, since its file may be the last copy. The caller has locked
    /// the folder.
    pub fn update(dir: &Path, entries: Vec<ManifestEntry>) -> Result<()> {
        let old = Self::load(dir)?;
        let all = old.iter().flat_map(|old| old.states.clone()).chain(entries);
        let by_file: BTreeMap<_, _> = all.map(|entry| (entry.file.clone(), entry)).collect();
        let states: Vec<_> = by_file.into_values().collect();
        if old.is_some_and(|old| old.states == states) {
            return Ok(());
        }
        let mut stacks = states.iter().flat_map(|entry| &entry.stack);
        let has_variant = stacks.any(|stack| split_variant(stack).1.is_some());
        let format =
            1 + u32::from(has_variant || states.iter().any(|entry| entry.address.has_own_server()));
        let text =
            serde_json::to_string_pretty(&Self { format, states }).context("the manifest")?;
        fs::write(&dir.join(Self::FILE), &(text + "\n"), fs::SHARED)
    }
}
