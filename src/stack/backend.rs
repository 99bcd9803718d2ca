//! From a backend's settings to the place of its state, with the engines' defaults and variables.

use std::path::{Path, PathBuf};

use super::{BackendConfig, Files, Pg, STATE_FILE, WORKSPACE_DIR};
use crate::env::{self, Engine};
use crate::fs;
use crate::hcl::Severity::Unsupported;
use crate::hcl::{self, BackendBlock, Loader, Map, Outcome, Value};
use crate::model::ServerId;
use crate::pg::{Creation, Table};

pub const DEFAULT_SCHEMA: &str = "terraform_remote_state";
pub const DEFAULT_TABLE: &str = "states";

/// With no block, the backend is local.
pub fn or_implicit(block: Option<BackendBlock>) -> BackendBlock {
    block.unwrap_or_else(|| BackendBlock::new("local", Map::new()))
}

/// For an engine that runs in `dir`.
pub fn in_dir(block: &BackendBlock, engine: Engine, dir: &Path) -> Outcome<BackendConfig> {
    config(block, engine, &Value::Null, |path| Ok(dir.join(path)))
}

/// `variables` are those that the engine gets beside ours, and `place` tells where a path leads from its folder.
pub(super) fn config(
    block: &BackendBlock,
    engine: Engine,
    variables: &Value,
    place: impl Fn(&Path) -> Outcome<PathBuf>,
) -> Outcome<BackendConfig> {
    let config = Value::Map(block.config.clone());
    let text =
        |key: &str| Ok::<_, hcl::Problem>(config.get_string(key)?.filter(|text| !text.is_empty()));
    let variable = |key: &str| -> Outcome<Option<String>> {
        // Terraform has one name for the table and one for its index.
        if engine == Engine::Terraform && ["table_name", "index_name"].contains(&key) {
            return Ok(None);
        }
        let name = format!("PG_{}", key.to_uppercase());
        Ok(variables
            .get_string(&name)?
            .or(env::var(&name).map(String::from)))
    };
    let name = |key, default: &str| -> Outcome<String> {
        Ok(text(key)?.or(variable(key)?).unwrap_or(default.into()))
    };
    let skips = |key| -> Outcome<bool> {
        let by_variable = variable(key)?.is_some_and(|text| env::is_true(&text));
        Ok(config.get_bool(key)?.unwrap_or(by_variable))
    };
    let path = |key, default: &str| {
        place(Path::new(text(key)?.as_deref().unwrap_or(default))).map(|path| fs::clean(&path))
    };
    Ok(match block.kind.as_str() {
        "local" => BackendConfig::Local(Files {
            path: path("path", STATE_FILE)?,
            workspace_dir: path("workspace_dir", WORKSPACE_DIR)?,
        }),
        "pg" => BackendConfig::Pg(Pg {
            server: ServerId::of(text("conn_str")?.or(variable("conn_str")?).as_deref()),
            table: Table {
                schema: name("schema_name", DEFAULT_SCHEMA)?,
                name: name("table_name", DEFAULT_TABLE)?,
            },
            creation: Creation {
                schema: !skips("skip_schema_creation")?,
                table: !skips("skip_table_creation")?,
                index: (!skips("skip_index_creation")?)
                    .then_some(name("index_name", "states_by_name")?),
            },
        }),
        "" => return Err(Unsupported.because("`remote_state` names no backend")),
        kind => BackendConfig::Other(kind.into()),
    })
}

/// The settings that values of `-backend-config` give: each is `KEY=VALUE`, or a file in `dir`.
pub fn overrides(loader: &Loader, dir: &Path, values: &[String]) -> Outcome<Map> {
    let mut settings = Map::new();
    for value in values.iter().filter(|value| !value.is_empty()) {
        match value.split_once('=') {
            Some((key, text)) => _ = settings.insert(key.into(), text.into()),
            None => settings.extend(loader.values(&dir.join(value))?),
        }
    }
    Ok(settings)
}

/// The settings that lead an engine to a backend's state.
pub fn block_of(backend: &BackendConfig) -> Option<BackendBlock> {
    let (kind, settings) = match backend {
        BackendConfig::Local(files) => {
            let paths = [
                ("path", &files.path),
                ("workspace_dir", &files.workspace_dir),
            ];
            (
                "local",
                paths
                    .map(|(key, path)| (key, Value::from(path.as_path())))
                    .to_vec(),
            )
        }
        BackendConfig::Pg(pg) => {
            let mut settings = vec![("schema_name", pg.table.schema.as_str().into())];
            if pg.table.name != DEFAULT_TABLE {
                settings.push(("table_name", pg.table.name.as_str().into()));
            }
            settings.extend(pg.server.conn_str().map(|text| ("conn_str", text.into())));
            ("pg", settings)
        }
        BackendConfig::Other(_) | BackendConfig::Unknown(_) => return None,
    };
    let settings = settings.into_iter().map(|(key, value)| (key.into(), value));
    Some(BackendBlock::new(kind, settings.collect()))
}
