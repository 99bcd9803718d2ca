//! What an engine leaves behind: its record of the backend, backups, and a state that it could not store.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::Result;
use crate::fs;
use crate::model::DEFAULT_WORKSPACE;
use crate::stack::{BackendConfig, STATE_FILE, Stack};

/// The backend that the last `init` in a folder set up.
pub struct BackendRecord {
    dir: PathBuf,
    backend: Value,
}

impl BackendRecord {
    const FILE: &str = ".terraform/terraform.tfstate";

    pub fn read(dir: &Path) -> Option<Self> {
        let text = fs::read_text(&dir.join(Self::FILE), fs::CONFIG_LIMIT).ok()??;
        let mut record: Value = serde_json::from_str(&text).ok()?;
        let backend = record.get_mut("backend")?.take();
        let dir = dir.to_owned();
        backend.is_object().then_some(Self { dir, backend })
    }

    /// The default workspace's file, were the backend local.
    pub fn path(&self) -> PathBuf {
        let path = self.backend["config"]["path"].as_str();
        fs::clean(&self.dir.join(path.unwrap_or(STATE_FILE)))
    }

    fn agrees_with(&self, stack: &Stack, conn_str: Option<&str>) -> bool {
        let kind = self.backend["type"].as_str().unwrap_or("local");
        let is = |key: &str, value: &str| {
            let recorded = self.backend["config"][key].as_str();
            recorded.is_none_or(|recorded| recorded == value)
        };
        match &stack.backend {
            BackendConfig::Local(files) => kind == "local" && self.path() == files.path,
            BackendConfig::Pg(pg) => {
                let conn_str = pg.server.conn_str().or(conn_str);
                kind == "pg"
                    && is("schema_name", &pg.table.schema)
                    && is("table_name", &pg.table.name)
                    && conn_str.is_none_or(|text| is("conn_str", text))
            }
            _ => true,
        }
    }

    /// Removes the records of another backend, which would make the next `init` stop and ask. The caller has found
    /// the state where the HCL has it.
    pub fn remove_outdated(stack: &Stack, dirs: &[PathBuf], conn_str: Option<&str>) -> Result<()> {
        for dir in dirs {
            if Self::read(dir).is_none_or(|record| record.agrees_with(stack, conn_str)) {
                continue;
            }
            if *dir != stack.dir {
                fs::append(&dir.join(".terragrunt-init-required"), "")?;
            }
            fs::remove(&dir.join(Self::FILE))?;
        }
        Ok(())
    }
}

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
    let dirs = stack.working_dirs()?;
    let files = dirs.iter().map(|dir| dir.join("errored.tfstate"));
    Ok(files.filter(|file| fs::present(file)).collect())
}

pub fn selected_workspace(dir: &Path) -> String {
    let selected = std::fs::read_to_string(dir.join(".terraform/environment"));
    let name = selected.as_deref().map(str::trim);
    name.unwrap_or(DEFAULT_WORKSPACE).into()
}
