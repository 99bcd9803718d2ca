//! Variants: the further states of one folder, which `-backend-config` selects.
//!
//! A variant is a stack of its own, named for the settings in which it differs from the HCL, as in
//! `stacks/app@schema_name=qa`. So its name is all that it takes to find it again.

use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::{BackendConfig, Files, STATE_FILE, Stack, backend};
use crate::env::Engine;
use crate::error::Result;
use crate::fs;
use crate::hcl::{BackendBlock, Map, Value};
use crate::model::{ServerId, split_variant};

/// A name is one component of a path, and its settings are parted by commas.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b',').add(b'%').add(b'?');

/// The state of `base`'s folder that lies at `backend`.
pub fn at(base: &Stack, backend: &BackendConfig) -> Result<Stack> {
    let mut settings: Vec<(&str, String)> = Vec::new();
    let mut note = |key, own: String, usual: String| {
        if own != usual {
            settings.push((key, own));
        }
    };
    let kind = backend::block_of(backend).map(|block| block.kind);
    match (backend, &usual(base, &kind.unwrap_or_default())?) {
        (BackendConfig::Local(own), BackendConfig::Local(usual)) => {
            let way = |path: &Path| fs::relative(&base.dir, path);
            note("path", way(&own.path), way(&usual.path));
            note(
                "workspace_dir",
                way(&own.workspace_dir),
                way(&usual.workspace_dir),
            );
        }
        (BackendConfig::Pg(own), BackendConfig::Pg(usual)) => {
            note(
                "schema_name",
                own.table.schema.clone(),
                usual.table.schema.clone(),
            );
            note(
                "table_name",
                own.table.name.clone(),
                usual.table.name.clone(),
            );
            if own.server != usual.server {
                note(
                    "conn_str",
                    own.server.clone().into(),
                    usual.server.clone().into(),
                );
            }
        }
        _ => {}
    }
    let mut stack = base.with_backend(backend.clone());
    if settings.is_empty() {
        return Ok(stack);
    }
    let pair =
        |(key, value): &(&str, String)| format!("{key}={}", utf8_percent_encode(value, ESCAPED));
    stack.path = format!(
        "{}@{}",
        base.path,
        Vec::from_iter(settings.iter().map(pair)).join(",")
    );
    if let BackendConfig::Local(files) = &mut stack.backend {
        let has = |key| settings.iter().any(|(known, _)| *known == key);
        keep_apart(files, has("path"), has("workspace_dir"));
    }
    Ok(stack)
}

/// The variant at a path, unless the HCL has since gone over to another kind of backend.
pub fn named(base: &Stack, path: &str) -> Result<Option<Stack>> {
    let (_, Some(name)) = split_variant(path) else {
        return Ok(None);
    };
    let pairs = name.split(',').filter_map(|pair| pair.split_once('='));
    let decode = |text| Value::from(&*percent_decode_str(text).decode_utf8_lossy());
    let settings: Map = pairs
        .map(|(key, value)| (key.into(), decode(value)))
        .collect();
    let [has_path, has_dir] = ["path", "workspace_dir"].map(|key| settings.contains_key(key));
    let kind = if has_path || has_dir { "local" } else { "pg" };
    if !base.is_unknown() && backend::block_of(&base.backend).is_none_or(|own| own.kind != kind) {
        return Ok(None);
    }
    let mut backend = overridden(base, kind, &settings)?;
    match (&mut backend, settings.get("conn_str")) {
        (BackendConfig::Local(files), _) => keep_apart(files, has_path, has_dir),
        // The name has no password, so this server is reached like one that only the ledger names.
        (BackendConfig::Pg(pg), Some(Value::String(url))) if !url.is_empty() => {
            pg.server = ServerId::try_from(url.clone())?;
        }
        _ => {}
    }
    let mut stack = base.with_backend(backend);
    stack.path = format!("{}@{name}", base.path);
    Ok(Some(stack))
}

/// The backend that the HCL gives with these settings laid over it.
pub fn overridden(base: &Stack, kind: &str, settings: &Map) -> Result<BackendConfig> {
    let usual = usual(base, kind)?;
    let mut block = backend::block_of(&usual).unwrap_or(BackendBlock::new(kind, Map::new()));
    block.config.extend(settings.clone());
    let mut backend = backend::in_dir(&block, Engine::usual(), &base.dir)?;
    if let (BackendConfig::Pg(own), BackendConfig::Pg(usual)) = (&mut backend, usual) {
        own.creation = usual.creation;
    }
    Ok(backend)
}

/// The HCL's backend, or the engines' defaults where that cannot be told.
fn usual(base: &Stack, kind: &str) -> Result<BackendConfig> {
    if !base.is_unknown() {
        return Ok(base.backend.clone());
    }
    Ok(backend::in_dir(
        &BackendBlock::new(kind, Map::new()),
        Engine::usual(),
        &base.dir,
    )?)
}

/// A variant that has only its own `path` shares the named workspaces with the folder, and they are the folder's.
/// The same goes for the default workspace where it has only its own `workspace_dir`.
fn keep_apart(files: &mut Files, has_path: bool, has_dir: bool) {
    if !has_dir {
        files.workspace_dir = fs::with_suffix(&files.path, ".d");
    }
    if !has_path {
        files.path = PathBuf::from(&files.workspace_dir).join(STATE_FILE);
    }
}
