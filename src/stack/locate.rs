//! From a stack's configuration to its backend, by our own evaluation or else by Terragrunt's.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use super::find::Folder;
use super::{BackendConfig, Files, Finder, Pg, Stack, select};
use super::{CACHE, STATE_FILE, WORKSPACE_DIR, cache_dirs};
use crate::error::{Error, Result};
use crate::hcl::Severity::{Fatal, Unsupported};
use crate::hcl::{self, BackendBlock, Map, Outcome, Value};
use crate::model::ServerId;
use crate::notice::debug;
use crate::pg::{Creation, Table};
use crate::threads::lock;
use crate::{env, fs};

/// A backend, and the folder in which Terragrunt runs the engine on it.
type Located = (BackendConfig, Option<PathBuf>);
type Declared = Outcome<Option<BackendBlock>>;

pub(super) fn locate(finder: &Finder, folder: &Folder, ask_terragrunt: bool) -> Arc<Stack> {
    if let Some(known) = lock(&finder.located).get(&folder.dir) {
        return known.clone();
    }
    let stack = Arc::new(evaluate(finder, folder, ask_terragrunt));
    if ask_terragrunt || !matches!(stack.backend, BackendConfig::Unknown(_)) {
        lock(&finder.located).insert(folder.dir.clone(), stack.clone());
    }
    stack
}

fn evaluate(finder: &Finder, folder: &Folder, ask_terragrunt: bool) -> Stack {
    let located = match &folder.config {
        Some(config) => rendered(finder, config, ask_terragrunt, |config| {
            terragrunt_backend(finder, folder, config)
        }),
        None => {
            let block = module_backend(finder, &folder.module_files);
            let config = block.and_then(|block| backend(block, |path| Ok(folder.dir.join(path))));
            config.map(|config| (config, None)).map_err(Error::from)
        }
    };
    let (backend, cache) = located.unwrap_or_else(|error| (BackendConfig::Unknown(error), None));
    Stack {
        path: fs::relative(&finder.root, &folder.dir),
        dir: folder.dir.clone(),
        backend,
        cache,
    }
}

/// The stacks whose outputs this one reads, and with `ordering_too` those that merely run before it.
pub fn dependencies(finder: &Finder, stack: &Stack, ordering_too: bool) -> Result<Vec<Arc<Stack>>> {
    let Some(config) = Folder::read(&stack.dir)?.config else {
        return Ok(Vec::new());
    };
    let dirs = rendered(finder, &config, true, |config| {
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
    let mut stacks = Vec::new();
    for path in dirs.iter().filter(|path| path.starts_with(&finder.root)) {
        let is_file = path.is_file();
        let dir = if is_file { fs::parent(path) } else { path };
        stacks.extend(select::at(finder, dir)?);
    }
    Ok(stacks)
}

/// Answers a question about a configuration, and asks Terragrunt where our evaluation falls short.
fn rendered<T>(
    finder: &Finder,
    config: &Path,
    ask_terragrunt: bool,
    question: impl Fn(&Value) -> Outcome<T>,
) -> Result<T> {
    let config_read = hcl::render(&finder.loader, config);
    let problem = match config_read.and_then(|config| question(&config)) {
        Err(problem) if ask_terragrunt && problem.severity != Fatal => Error::from(problem),
        answer => return Ok(answer?),
    };
    debug!("asking terragrunt, because {problem}");
    let config = ask(fs::parent(config))
        .map_err(|cause| problem.hint(format!("`terragrunt render` {cause}")))?;
    Ok(question(&config)?)
}

fn terragrunt_backend(finder: &Finder, folder: &Folder, config: &Value) -> Outcome<Located> {
    let download_dir = config.get_string("download_dir")?;
    let download_dir = download_dir.as_deref().filter(|dir| !dir.is_empty());
    let download_dir = env::var("TG_DOWNLOAD_DIR").or(download_dir);
    let cache = fs::clean(&folder.dir.join(download_dir.unwrap_or(CACHE)));
    let declared = || declared(finder, folder, config, &cache);
    let block = match config.get("remote_state")? {
        Some(remote) => Some(remote_state(remote, declared)?),
        None => declared()?,
    };
    let terraform = config.block("terraform")?;
    let backend = backend(block, |path| in_cache(&cache, &folder.dir, terraform, path))?;
    if let BackendConfig::Local(_) | BackendConfig::Pg(_) = backend {
        let extra = format!("{:?}", terraform.get("extra_arguments")?);
        let mut words = "backend-config PG_SCHEMA_NAME PG_TABLE_NAME PG_CONN_STR".split(' ');
        if let Some(word) = words.find(|word| extra.contains(word)) {
            return Err(Fatal.because(format!("`extra_arguments` sets {word}, which hides the state's place; move it into the backend's config")));
        }
    }
    Ok((backend, Some(cache)))
}

/// The backend in the files that the engine will see: generated ones, the stack's, then the source's.
fn declared(finder: &Finder, folder: &Folder, config: &Value, cache: &Path) -> Declared {
    for generated in config.each("generate")? {
        if generated.get_bool("disable")? != Some(true)
            && let Some(path) = generated.get_string("path")?
            && hcl::is_module_file(&path)
            && let Some(text) = generated.get_string("contents")?
            && let Some(block) = hcl::backend_in(&finder.loader, &folder.dir.join(&path), &text)?
        {
            let own = folder.dir.join(path);
            let skipped =
                generated.get_string("if_exists")?.as_deref() == Some("skip") && own.exists();
            if skipped {
                return module_backend(finder, &[own]);
            }
            return Ok(Some(block));
        }
    }
    let own = module_backend(finder, &folder.module_files)?;
    let source = config.block("terraform")?.get_string("source")?;
    if own.is_some() || source.is_none() {
        return Ok(own);
    }
    let local = local_source(&folder.dir, config)?;
    let Some(module) = local.or(cache_dirs(cache, &folder.dir)?.pop()) else {
        let cause = "no backend is set here, and the source that may set one is not downloaded; run `terragrunt init`";
        return Err(Fatal.because(cause));
    };
    module_backend(finder, &Folder::read(&module)?.module_files)
}

pub(super) fn module_backend(finder: &Finder, files: &[PathBuf]) -> Declared {
    let mut found = None;
    for file in files {
        let stem = fs::name(file).split('.').next().unwrap_or_default();
        let overrides = stem == "override" || stem.ends_with("_override");
        if found.is_none() || overrides {
            found = hcl::backend_in(&finder.loader, file, &fs::read_required(file)?)?.or(found);
        }
    }
    Ok(found)
}

/// Without `generate`, the settings are laid over those of the module's own block.
fn remote_state(remote: &Value, declared: impl Fn() -> Declared) -> Outcome<BackendBlock> {
    let kind = remote.get_string("backend")?.unwrap_or_default();
    let mut config = Map::new();
    if kind == "local" || kind == "pg" {
        if remote.get("generate")?.is_none()
            && let Ok(Some(own)) = declared()
            && own.kind == kind
        {
            config = own.config;
        }
        if let Some(settings) = remote.get("config")? {
            config.extend(settings.map()?.clone());
        }
    }
    Ok(BackendBlock { kind, config })
}

/// The folder of a `terraform` block's source, where that is a path.
pub(super) fn local_source(dir: &Path, config: &Value) -> Outcome<Option<PathBuf>> {
    let source = config.block("terraform")?.get_string("source")?;
    let module = source.map(|source| fs::clean(&dir.join(source)));
    Ok(module.filter(|module| module.is_dir()))
}

/// Where a relative path leads from the folder in which Terragrunt runs the engine.
fn in_cache(cache: &Path, unit: &Path, terraform: &Value, path: &Path) -> Outcome<PathBuf> {
    if path.is_absolute() {
        return Ok(path.into());
    }
    if path.starts_with("..") {
        let source = terraform.get_string("source")?.unwrap_or_default();
        let url = source.split('?').next().unwrap_or_default();
        let address = url.split("://").last().unwrap_or_default();
        let (_, below) = address.split_once("//").unwrap_or_default();
        let below = below.trim_start_matches('/');
        let outside = fs::clean(&cache.join("*/*").join(below).join(path));
        if !outside.starts_with(cache.join("*")) {
            return Ok(outside);
        }
    }
    let dirs = cache_dirs(cache, unit)?;
    let holding = dirs.iter().find(|dir| dir.join(path).exists());
    let dir = holding.or(dirs.last());
    Ok(dir.unwrap_or(&cache.join("*/*")).join(path))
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
        let by_variable = variable(key).is_some_and(env::is_true);
        config.get_bool(key).map(|flag| flag.unwrap_or(by_variable))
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
    let output = command.output();
    let output = output.map_err(|cause| format!("could tell, but cannot be run: {cause}"))?;
    // It can log an error, leave out what failed, and still exit 0.
    let complained = String::from_utf8_lossy(&output.stderr)
        .lines()
        .any(|line| line.split(' ').take(2).any(|word| word == "ERROR"));
    match serde_json::from_slice::<serde_json::Value>(&output.stdout) {
        Ok(config) if output.status.success() && !complained => Ok(config.into()),
        _ => Err("fails too; run it in the stack's folder to see why".into()),
    }
}
