//! From a stack's configuration to its backend, by our own evaluation or else by Terragrunt's.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use super::find::Folder;
use super::{
    BackendConfig, CACHE, Files, Finder, Pg, STATE_FILE, Stack, WORKSPACE_DIR, cache_dirs,
};
use crate::env;
use crate::error::{Error, Result};
use crate::fs;
use crate::hcl::Severity::{Fatal, Unsupported};
use crate::hcl::{self, BackendBlock, Map, Outcome, Value};
use crate::model::ServerId;
use crate::notice::debug;
use crate::pg::{Creation, Table};
use crate::threads::lock;

impl Finder {
    pub(super) fn locate(&self, folder: &Folder, ask_terragrunt: bool) -> Arc<Stack> {
        if let Some(known) = lock(&self.located).get(&folder.dir) {
            return known.clone();
        }
        let stack = Arc::new(self.evaluate(folder, ask_terragrunt));
        if ask_terragrunt || !matches!(stack.backend, BackendConfig::Unknown(_)) {
            lock(&self.located).insert(folder.dir.clone(), stack.clone());
        }
        stack
    }

    fn evaluate(&self, folder: &Folder, ask_terragrunt: bool) -> Stack {
        let located = match &folder.config {
            Some(config) => self.rendered(config, ask_terragrunt, |config| {
                self.terragrunt_backend(folder, config)
            }),
            None => {
                let block = self.module_backend(&folder.module_files);
                let config =
                    block.and_then(|block| backend(block, |path| Ok(folder.dir.join(path))));
                config.map(|config| (config, None)).map_err(Error::from)
            }
        };
        let (backend, cache) =
            located.unwrap_or_else(|error| (BackendConfig::Unknown(error), None));
        Stack {
            path: fs::relative(&self.root, &folder.dir),
            dir: folder.dir.clone(),
            backend,
            cache,
        }
    }

    /// The stacks whose outputs this one reads, and with `ordering_too` those that merely run before it.
    pub fn dependencies(&self, stack: &Stack, ordering_too: bool) -> Result<Vec<Arc<Stack>>> {
        let Some(config) = Folder::read(&stack.dir)?.config else {
            return Ok(Vec::new());
        };
        let dirs = self.rendered(&config, true, |config| {
            let mut dirs = Vec::new();
            for dependency in config.each("dependency")? {
                // A switch that cannot be evaluated may be on.
                if dependency.get_bool("enabled") != Ok(Some(false))
                    && (ordering_too || dependency.get_bool("skip_outputs") != Ok(Some(true)))
                {
                    let path = dependency.get_string("config_path")?;
                    dirs.extend(path.map(|path| fs::resolve(&stack.dir.join(path))));
                }
            }
            if ordering_too && let Some(paths) = config.block("dependencies")?.get("paths")? {
                for path in paths.list()? {
                    dirs.push(fs::resolve(&stack.dir.join(path.string()?)));
                }
            }
            Ok(dirs)
        })?;
        let dirs = dirs.iter().map(|path| {
            if path.is_file() {
                fs::parent(path)
            } else {
                path
            }
        });
        dirs.filter(|dir| dir.starts_with(&self.root))
            .filter_map(|dir| self.at(dir).transpose())
            .collect()
    }

    /// Answers a question about a configuration, and asks Terragrunt where our evaluation falls short.
    fn rendered<T>(
        &self,
        config: &Path,
        ask_terragrunt: bool,
        question: impl Fn(&Value) -> Outcome<T>,
    ) -> Result<T> {
        let config_read = self.loader.render(config);
        let problem = match config_read.and_then(|config| question(&config)) {
            Err(problem) if ask_terragrunt && problem.severity != Fatal => Error::from(problem),
            answer => return Ok(answer?),
        };
        debug!("asking terragrunt, because {problem}");
        let config = ask(fs::parent(config))
            .map_err(|cause| problem.hint(format!("`terragrunt render` {cause}")))?;
        Ok(question(&config)?)
    }

    fn terragrunt_backend(
        &self,
        folder: &Folder,
        config: &Value,
    ) -> Outcome<(BackendConfig, Option<PathBuf>)> {
        let download_dir = config
            .get_string("download_dir")?
            .filter(|dir| !dir.is_empty());
        let download_dir = env::var("TG_DOWNLOAD_DIR").or(download_dir.as_deref());
        let cache = fs::clean(&folder.dir.join(download_dir.unwrap_or(CACHE)));
        let block = match config.get("remote_state")? {
            Some(remote) => {
                let kind = remote.get_string("backend")?.unwrap_or_default();
                if kind != "local" && kind != "pg" {
                    return Ok((BackendConfig::Other(kind), Some(cache)));
                }
                // Without `generate`, the settings are laid over those of the module's own block.
                let own = if remote.get("generate")?.is_some() {
                    None
                } else {
                    self.declared(folder, config, &cache).ok().flatten()
                };
                let mut settings = own
                    .filter(|own| own.kind == kind)
                    .map(|own| own.config)
                    .unwrap_or_default();
                settings.extend(
                    remote
                        .get("config")?
                        .map(Value::map)
                        .transpose()?
                        .cloned()
                        .unwrap_or_default(),
                );
                Some(BackendBlock {
                    kind,
                    config: settings,
                })
            }
            None => self.declared(folder, config, &cache)?,
        };
        let terraform = config.get("terraform")?.unwrap_or(&Value::Null);
        let backend = backend(block, |path| {
            if path.is_absolute() {
                Ok(path.into())
            } else {
                in_cache(&cache, &folder.dir, terraform, path)
            }
        })?;
        let extra = format!("{:?}", terraform.get("extra_arguments")?);
        let overriding = [
            "backend-config",
            "PG_SCHEMA_NAME",
            "PG_TABLE_NAME",
            "PG_CONN_STR",
        ]
        .into_iter()
        .find(|word| extra.contains(word));
        match (overriding, &backend) {
            (Some(word), BackendConfig::Local(_) | BackendConfig::Pg(_)) => Err(Fatal.because(format!(
                "`extra_arguments` sets {word}, which hides the state's place; move it into the backend's config"
            ))),
            _ => Ok((backend, Some(cache))),
        }
    }

    /// The backend in the files that the engine will see: generated ones, the stack's, then the source's.
    fn declared(
        &self,
        folder: &Folder,
        config: &Value,
        cache: &Path,
    ) -> Outcome<Option<BackendBlock>> {
        for generated in config.each("generate")? {
            if generated.get_bool("disable")? != Some(true)
                && let Some(path) = generated.get_string("path")?
                && hcl::is_module_file(&path)
                && let Some(text) = generated.get_string("contents")?
                && let Some(block) = hcl::backend_in(&self.loader, &folder.dir.join(&path), &text)?
            {
                let own = folder.dir.join(path);
                let skipped =
                    generated.get_string("if_exists")?.as_deref() == Some("skip") && own.exists();
                if skipped {
                    return self.module_backend(&[own]);
                }
                return Ok(Some(block));
            }
        }
        let own = self.module_backend(&folder.module_files)?;
        let source = config.block("terraform")?.get_string("source")?;
        if own.is_some() || source.is_none() {
            return Ok(own);
        }
        let unfetched = || {
            Fatal.because(
                "no backend is set here, and the source that may set one is not downloaded; run `terragrunt init`",
            )
        };
        let module = local_source(&folder.dir, config)?
            .or(cache_dirs(cache, &folder.dir)?.pop())
            .ok_or_else(unfetched)?;
        self.module_backend(&Folder::read(&module)?.module_files)
    }

    pub(super) fn module_backend(&self, files: &[PathBuf]) -> Outcome<Option<BackendBlock>> {
        let mut found = None;
        for file in files {
            let stem = fs::name(file).split('.').next().unwrap_or_default();
            let overrides = stem == "override" || stem.ends_with("_override");
            if found.is_none() || overrides {
                found = hcl::backend_in(&self.loader, file, &fs::read_required(file)?)?.or(found);
            }
        }
        Ok(found)
    }
}

/// The folder of a `terraform` block's source, where that is a path.
pub(super) fn local_source(dir: &Path, config: &Value) -> Outcome<Option<PathBuf>> {
    let source = config.block("terraform")?.get_string("source")?;
    Ok(source
        .map(|source| fs::clean(&dir.join(source)))
        .filter(|module| module.is_dir()))
}

/// Where a relative path leads from the folder in which Terragrunt runs the engine.
fn in_cache(cache: &Path, unit: &Path, terraform: &Value, path: &Path) -> Outcome<PathBuf> {
    if path.starts_with("..") {
        let source = terraform.get_string("source")?.unwrap_or_default();
        let url = source.split('?').next().unwrap_or_default();
        let address = url.split("://").last().unwrap_or_default();
        let below = address
            .split_once("//")
            .map_or("", |(_, below)| below.trim_start_matches('/'));
        let outside = fs::clean(&cache.join("*/*").join(below).join(path));
        if !outside.starts_with(cache.join("*")) {
            return Ok(outside);
        }
    }
    let dirs = cache_dirs(cache, unit)?;
    let holding = dirs.iter().find(|dir| dir.join(path).exists());
    let dir = holding.or(dirs.last());
    Ok(dir
        .map_or_else(|| cache.join("*/*"), PathBuf::clone)
        .join(path))
}

/// Applies the engines' defaults and variables. With no block, the backend is local.
fn backend(
    block: Option<BackendBlock>,
    place: impl Fn(&Path) -> Outcome<PathBuf>,
) -> Outcome<BackendConfig> {
    let implicit = ("local".into(), Map::new());
    let (kind, config) = block.map_or(implicit, |block| (block.kind, block.config));
    let config = Value::Map(config);
    let text =
        |key: &str| Ok::<_, hcl::Problem>(config.get_string(key)?.filter(|text| !text.is_empty()));
    let variable = |key: &str| env::var(&format!("PG_{}", key.to_uppercase()));
    let name = |key, default: &str| {
        text(key).map(|text| text.unwrap_or_else(|| variable(key).unwrap_or(default).into()))
    };
    let skips = |key| {
        config
            .get_bool(key)
            .map(|flag| flag.unwrap_or_else(|| variable(key).is_some_and(env::is_true)))
    };
    let path = |key, default: &str| {
        place(Path::new(text(key)?.as_deref().unwrap_or(default))).map(|path| fs::clean(&path))
    };
    Ok(match kind.as_str() {
        "local" => BackendConfig::Local(Files {
            path: path("path", STATE_FILE)?,
            workspace_dir: path("workspace_dir", WORKSPACE_DIR)?,
        }),
        "pg" => BackendConfig::Pg(Pg {
            server: ServerId::of(text("conn_str")?.as_deref()),
            table: Table {
                schema: name("schema_name", "terraform_remote_state")?,
                name: name("table_name", "states")?,
            },
            creation: Creation {
                schema: !skips("skip_schema_creation")?,
                table: !skips("skip_table_creation")?,
                index: (!skips("skip_index_creation")?)
                    .then_some(name("index_name", "states_by_name")?),
            },
        }),
        "" => return Err(Unsupported.because("`remote_state` names no backend")),
        _ => BackendConfig::Other(kind),
    })
}

/// Runs `terragrunt render`. Its messages quote the configuration, secrets and all, so none is passed on.
fn ask(dir: &Path) -> Result<Value, String> {
    let mut command = Command::new("terragrunt");
    command.args(["render", "--json", "--non-interactive", "--no-color"]);
    command.stdin(Stdio::null());
    command.current_dir(dir).env("PWD", dir);
    command.env_remove("TG_WORKING_DIR").env_remove("TG_ALL");
    let output = command
        .output()
        .map_err(|cause| format!("could tell, but cannot be run: {cause}"))?;
    // It can log an error, leave out what failed, and still exit 0.
    let complained = String::from_utf8_lossy(&output.stderr)
        .lines()
        .any(|line| line.split(' ').take(2).any(|word| word == "ERROR"));
    match serde_json::from_slice::<serde_json::Value>(&output.stdout) {
        Ok(config) if output.status.success() && !complained => Ok(config.into()),
        _ => Err("fails too; run it in the stack's folder to see why".into()),
    }
}
