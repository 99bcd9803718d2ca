//! From a stack's configuration to its backend, by our own evaluation or else by Terragrunt's.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use tempfile::TempDir;

use super::{BackendConfig, Finder, Folder, Stack, backend, select, terragrunt};
use crate::env::{self, Engine};
use crate::error::{Context, Error, Result};
use crate::fs;
use crate::hcl::Severity::Fatal;
use crate::hcl::{self, Config, Module, Outcome, Value};
use crate::notice::debug;
use crate::threads::lock;

/// Tells tgstate that Terragrunt runs it in the place of an engine, only to render a configuration.
pub const RENDERING: &str = "TGSTATE_RENDERING";

/// The stack in a folder that has HCL. Without `ask_terragrunt`, one that needs it has an unknown backend.
pub fn locate(finder: &Finder, folder: &Folder, ask_terragrunt: bool) -> Arc<Stack> {
    if let Some(known) = lock(&finder.located).get(&folder.dir) {
        return known.clone();
    }
    let mut stack = Stack {
        path: fs::relative(&finder.root, &folder.dir),
        dir: folder.dir.clone(),
        backend: BackendConfig::Other(String::new()),
        cache: folder
            .config
            .as_ref()
            .map(|_| folder.dir.join(super::CACHE)),
        replaces: None,
    };
    if let Err(error) = evaluate(finder, folder, ask_terragrunt, &mut stack) {
        stack.backend = BackendConfig::Unknown(error);
    }
    let stack = Arc::new(stack);
    if ask_terragrunt || !stack.is_unknown() {
        lock(&finder.located).insert(folder.dir.clone(), stack.clone());
    }
    stack
}

fn evaluate(
    finder: &Finder,
    folder: &Folder,
    ask_terragrunt: bool,
    stack: &mut Stack,
) -> Result<()> {
    if let Some(error) = &folder.not_generated {
        return Err(error.clone());
    }
    let Some(config) = &folder.config else {
        let module = Module::new(
            &finder.loader,
            &folder.dir,
            Engine::usual(),
            &folder.module_files,
        );
        let block = backend::or_implicit(module.backend()?);
        stack.backend = backend::in_dir(&block, module.engine, &folder.dir)?;
        return Ok(());
    };
    let question = |config: &Value| terragrunt::backend(finder, folder, config);
    let (backend, cache) = rendered(finder, &folder.dir, config, ask_terragrunt, question)?;
    (stack.backend, stack.cache) = (backend, Some(cache));
    Ok(())
}

/// The stacks whose outputs this one reads through `dependency` blocks.
pub fn dependencies(finder: &Finder, stack: &Stack) -> Result<Vec<Arc<Stack>>> {
    let Some(config) = finder.folder(&stack.dir)?.config else {
        return Ok(Vec::new());
    };
    let dirs = rendered(finder, &stack.dir, &config, true, |config| {
        let mut dirs = Vec::new();
        for dependency in config.each("dependency")? {
            // A switch that cannot be evaluated may be on.
            if dependency.get_bool("enabled") != Ok(Some(false))
                && dependency.get_bool("skip_outputs") != Ok(Some(true))
            {
                let path = dependency.get_string("config_path")?;
                dirs.extend(path.map(|path| fs::resolve(&fs::clean(&stack.dir.join(path)))));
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

/// The `terraform_binary` of the unit in a folder, if it has one.
pub fn engine_program(finder: &Finder, dir: &Path) -> Result<Option<String>> {
    let Some(config) = Folder::read(dir)?.config else {
        return Ok(None);
    };
    // A configuration that only Terragrunt can read is taken to have none.
    let Ok(config) = hcl::render(&finder.loader, dir, &config) else {
        return Ok(None);
    };
    let program = config.get_string("terraform_binary");
    program.map_err(|problem| Error::from(problem).hint("set TG_TF_PATH to the engine"))
}

/// Answers a question about a configuration, and asks Terragrunt where our evaluation falls short.
fn rendered<T>(
    finder: &Finder,
    dir: &Path,
    config: &Config,
    ask_terragrunt: bool,
    question: impl Fn(&Value) -> Outcome<T>,
) -> Result<T> {
    let own = hcl::render(&finder.loader, dir, config);
    let needs_outputs = own
        .as_ref()
        .is_ok_and(|own| own.get("needs_outputs") != Ok(None));
    let problem = match own.and_then(|config| question(&config)) {
        Err(problem) if ask_terragrunt && problem.severity != Fatal => Error::from(problem),
        answer => return Ok(answer?),
    };
    if !dir.exists() {
        return Err(problem.hint("run `terragrunt stack generate`"));
    }
    debug!("asking terragrunt, because {problem}");
    let config = ask(dir, needs_outputs)
        .map_err(|cause| problem.hint(format!("`terragrunt render` {cause}")))?;
    Ok(question(&config)?)
}

/// Runs `terragrunt render`. Its messages quote the configuration, secrets and all, so none is passed on.
///
/// It reads the outputs of every dependency, for which an engine would make tables. So tgstate stands in for the
/// engine and gives none, unless the answer rests on them.
fn ask(dir: &Path, needs_outputs: bool) -> Result<Value, String> {
    let program = env::real_program("terragrunt");
    let mut command = Command::new(program.ok_or("could tell, but is not installed")?);
    command.args(["render", "--json", "--non-interactive", "--no-color"]);
    command.stdin(Stdio::null());
    command.current_dir(dir).env("PWD", dir);
    command.env_remove("TG_WORKING_DIR").env_remove("TG_ALL");
    command
        .env("TG_LOG_LEVEL", "warn")
        .env("TG_LOG_FORMAT", "pretty");
    let _links = (!needs_outputs)
        .then(|| stand_in_for(&mut command))
        .transpose()
        .map_err(|error| format!("could tell, but {error}"))?;
    let output = command.output();
    let output = output.map_err(|cause| format!("could tell, but cannot be run: {cause}"))?;
    // It can log an error, leave out what failed, and still exit 0. The inputs may fail, for lack of outputs.
    let log = String::from_utf8_lossy(&output.stderr);
    let mut lines = log
        .rsplit("Failed to decode inputs")
        .next()
        .unwrap_or_default()
        .lines();
    let complained = lines.any(|line| line.split(' ').take(2).any(|word| word == "ERROR"));
    match serde_json::from_slice::<serde_json::Value>(&output.stdout) {
        Ok(mut config) if output.status.success() && !complained => {
            // With a stand-in, this would name it.
            config["terraform_binary"] = serde_json::Value::Null;
            Ok(config.into())
        }
        _ => Err("fails too; run it in the stack's folder to see why".into()),
    }
}

/// Terragrunt tries the `tofu` on `PATH` whichever engine it is given. The link lasts as long as the result.
fn stand_in_for(command: &mut Command) -> Result<TempDir> {
    let dir = tempfile::tempdir().context("there is no temporary folder")?;
    let link = dir.path().join(Engine::OpenTofu.program());
    fs::link(
        &link,
        &std::env::current_exe().context("tgstate cannot find itself")?,
    )?;
    command
        .env("TG_TF_PATH", link)
        .env(RENDERING, "1")
        .env("PATH", env::path_with(dir.path()));
    Ok(dir)
}

/// What the stand-in prints for an engine's arguments.
pub fn stand_in(verb: &str) -> Option<&'static str> {
    env::var(RENDERING)?;
    match verb {
        "-version" | "--version" => Some("OpenTofu v1.11.5\n"),
        "init" => Some(""),
        "output" => Some("{}\n"),
        _ => None,
    }
}
