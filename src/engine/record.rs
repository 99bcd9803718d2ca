//! An engine's record of the backend that the last `init` in a folder set up.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::error::Result;
use crate::fs;
use crate::hcl::{self, BackendBlock};
use crate::stack::{BackendConfig, STATE_FILE, Stack};

pub struct BackendRecord {
    pub block: BackendBlock,
    /// Whether `-backend-config` had a part in it.
    pub has_overrides: bool,
}

impl BackendRecord {
    /// `data_dir` is `.terraform`, or what `TF_DATA_DIR` names.
    pub fn read(data_dir: &Path) -> Option<Self> {
        let text = fs::read_text(&data_dir.join(STATE_FILE), fs::CONFIG_LIMIT).ok()??;
        let record: Value = serde_json::from_str(&text).ok()?;
        let backend = &record["backend"];
        let kind = backend["type"].as_str().filter(|kind| !kind.is_empty())?;
        let config = backend["config"].as_object()?;
        let is_of_block = |hash: u64| hash == 0 || hash == u64::from(block_hash(kind, config));
        Some(Self {
            block: Self::block(kind, config.clone()),
            has_overrides: !backend["hash"].as_u64().is_some_and(is_of_block),
        })
    }

    pub fn of_folder(dir: &Path) -> Option<Self> {
        Self::read(&dir.join(".terraform"))
    }

    /// Settings as an engine stores them, where one that is not set is null.
    pub(super) fn block(kind: &str, config: Map<String, Value>) -> BackendBlock {
        let set = config.into_iter().filter(|(_, value)| !value.is_null());
        BackendBlock::new(kind, set.map(|(key, value)| (key, value.into())).collect())
    }

    /// Whether it has these settings and no others.
    pub fn is_of(&self, block: &BackendBlock) -> bool {
        let texts = |block: &BackendBlock| {
            let set = block
                .config
                .iter()
                .filter(|(_, value)| **value != hcl::Value::Null);
            Vec::from_iter(set.map(|(key, value)| (key.clone(), value.string())))
        };
        self.block.kind == block.kind && texts(&self.block) == texts(block)
    }

    /// The default workspace's file for an engine in `dir`, were the backend local.
    pub fn path(&self, dir: &Path) -> PathBuf {
        let path = self
            .block
            .config
            .get("path")
            .and_then(|path| path.string().ok());
        fs::clean(&dir.join(path.as_deref().unwrap_or(STATE_FILE)))
    }

    /// Records a backend as `init` would, with no question asked and no state moved. The engine compares it with the
    /// HCL, so a wrong record only makes it stop, and then puts in the hash.
    pub fn write(data_dir: &Path, block: &BackendBlock, has_overrides: bool) -> Result<()> {
        // If the engine fails first, this is what `read` goes by.
        let hash = u8::from(has_overrides);
        let record = json!({"version": 3, "backend": {"type": block.kind, "config": Self::settings(block)?, "hash": hash}});
        fs::write(&data_dir.join(STATE_FILE), &record.to_string(), fs::PRIVATE)
    }

    pub fn settings(block: &BackendBlock) -> Result<Map<String, Value>> {
        let setting = |(key, value): (&String, &hcl::Value)| Ok((key.clone(), value.to_json()?));
        block.config.iter().map(setting).collect()
    }

    pub fn remove(data_dir: &Path) -> Result<()> {
        fs::remove(&data_dir.join(STATE_FILE))
    }

    fn agrees_with(&self, stack: &Stack, dir: &Path) -> bool {
        let is = |key: &str, value: &str| {
            self.block
                .config
                .get(key)
                .is_none_or(|it| *it == value.into())
        };
        match (&stack.backend, self.block.kind.as_str()) {
            (BackendConfig::Other(_) | BackendConfig::Unknown(_), _) => true,
            (BackendConfig::Local(files), "local") => self.path(dir) == files.path,
            (BackendConfig::Pg(pg), "pg") => {
                is("schema_name", &pg.table.schema)
                    && is("table_name", &pg.table.name)
                    && pg.server.conn_str().is_none_or(|text| is("conn_str", text))
            }
            _ => false,
        }
    }

    /// Removes the records of another backend, which would make an `init` outside the gate stop and ask. The caller
    /// has found the state where the HCL has it.
    pub fn remove_outdated(stack: &Stack, dirs: &[PathBuf]) -> Result<()> {
        let kind = crate::stack::backend::block_of(&stack.backend).map(|block| block.kind);
        for dir in dirs {
            let Some(record) = Self::of_folder(dir) else {
                continue;
            };
            let may_be_sibling =
                (record.has_overrides && *dir == stack.dir) || stack.variant().is_some();
            if record.agrees_with(stack, dir) || may_be_sibling && kind == Some(record.block.kind) {
                continue;
            }
            if *dir != stack.dir {
                fs::append(&dir.join(".terragrunt-init-required"), "")?;
            }
            Self::remove(&dir.join(".terraform"))?;
        }
        Ok(())
    }
}

/// The engines' hash of a backend block, which leaves out what `-backend-config` adds. Where ours differs for another
/// reason, the record is believed as it stands.
fn block_hash(kind: &str, config: &Map<String, Value>) -> u32 {
    let mut settings: Vec<_> = config.iter().collect();
    settings.sort_by_key(|(key, _)| *key);
    let text = |(_, value): (_, &Value)| match value {
        Value::Null => "~;".into(),
        Value::Bool(true) => "T;".into(),
        Value::Bool(false) => "F;".into(),
        text => format!("{text};"),
    };
    let values: String = settings.into_iter().map(text).collect();
    crc32fast::hash(format!("<\"{kind}\";<{values}>;>").as_bytes())
}
