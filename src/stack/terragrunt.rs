//! What Terragrunt makes of a unit: the files that the engine will see, its folder, and the settings of its `init`.

use std::path::{Path, PathBuf};

use super::{BackendConfig, CACHE, Finder, Folder, backend, cache_dirs};
use crate::env::{self, Engine};
use crate::flags::Flags;
use crate::fs;
use crate::hcl::Severity::Fatal;
use crate::hcl::{BackendBlock, Content, Inputs, Map, Module, Outcome, Value};

/// A unit's backend, and the folder in which Terragrunt makes its working folders.
pub(super) fn backend(
    finder: &Finder,
    folder: &Folder,
    config: &Value,
) -> Outcome<(BackendConfig, PathBuf)> {
    let download_dir = config.get_string("download_dir")?;
    let download_dir = download_dir.as_deref().filter(|dir| !dir.is_empty());
    let download_dir = env::var("TG_DOWNLOAD_DIR").or(download_dir);
    let cache = fs::clean(&folder.dir.join(download_dir.unwrap_or(CACHE)));
    let engine = match (
        env::var("TG_TF_PATH"),
        config.get_string("terraform_binary"),
    ) {
        (None, Ok(Some(program))) if !program.is_empty() => Engine::of(program.as_ref()),
        _ => Engine::usual(),
    };
    let unit = Unit {
        finder,
        folder,
        config,
        cache: &cache,
        engine,
    };
    let (mut block, mut variables) = (unit.block()?, Map::new());
    if block.has_tier() {
        unit.add_extra_arguments(&mut block, &mut variables)?;
    }
    let backend = backend::config(&block, engine, &Value::Map(variables), |path| {
        unit.place(path)
    })?;
    Ok((backend, cache))
}

/// The folder of a `terraform` block's source, where that is a path.
pub(super) fn local_source(dir: &Path, config: &Value) -> Outcome<Option<PathBuf>> {
    let source = config.block("terraform")?.get_string("source")?;
    let module = source.map(|source| fs::clean(&dir.join(source)));
    Ok(module.filter(|module| module.is_dir()))
}

struct Unit<'a> {
    finder: &'a Finder,
    folder: &'a Folder,
    config: &'a Value,
    cache: &'a Path,
    engine: Engine,
}

impl Unit<'_> {
    fn block(&self) -> Outcome<BackendBlock> {
        let Some(remote) = self.config.get("remote_state")? else {
            return self.declared();
        };
        let kind = remote.get_string("backend")?.unwrap_or_default();
        let mut block = BackendBlock::new(&kind, Map::new());
        if let (true, Some(settings)) = (block.has_tier(), remote.get("config")?) {
            block.config = settings.map()?.clone();
        }
        if let Some(generate) = remote.get("generate")? {
            // A source that cannot be told is taken to have no backend of its own.
            let mut module = self.module(self.source().unwrap_or_default())?;
            self.generate(&mut module, generate, Content::Backend(block.clone()))?;
            return Ok(module.backend()?.unwrap_or(block));
        }
        // Without `generate`, the settings are laid over those of the module's own block.
        if let Ok(mut own) = self.declared()
            && own.kind == kind
        {
            own.config.extend(block.config);
            return Ok(own);
        }
        Ok(block)
    }

    /// The backend in the files that the engine will see.
    fn declared(&self) -> Outcome<BackendBlock> {
        let source = self.source();
        let mut module = self.module(source.clone().unwrap_or_default())?;
        for generate in self.config.each("generate")? {
            if generate.get_bool("disable")? != Some(true)
                && generate
                    .get_string("path")?
                    .is_some_and(|path| crate::hcl::is_module_file(&path))
                && let Some(text) = generate.get_string("contents")?
            {
                self.generate(&mut module, generate, Content::Generated(text))?;
            }
        }
        match module.backend()? {
            Some(block) => Ok(block),
            None => source.map(|_| backend::or_implicit(None)),
        }
    }

    /// The files of the unit's source, if it has one.
    fn source(&self) -> Outcome<Vec<PathBuf>> {
        if self.config.block("terraform")?.get("source")?.is_none() {
            return Ok(Vec::new());
        }
        if let Some(module) = local_source(&self.folder.dir, self.config)? {
            return Ok(fs::list(&module)?);
        }
        let Some(downloaded) = cache_dirs(self.cache, &self.folder.dir)?.pop() else {
            let cause = "no backend is set here, and the source that may set one is not downloaded; run `terragrunt init`";
            return Err(Fatal.because(cause));
        };
        Ok(fs::list(&downloaded)?)
    }

    fn module(&self, mut files: Vec<PathBuf>) -> Outcome<Module<'_>> {
        files.extend_from_slice(&self.folder.module_files);
        let mut module = Module::new(&self.finder.loader, &self.folder.dir, self.engine, &files);
        let inputs = self.config.map()?.get("inputs");
        let inputs = inputs.map(|inputs| inputs.map().cloned().unwrap_or_default());
        module.variables.inputs = Inputs::Terragrunt(inputs);
        Ok(module)
    }

    fn generate(&self, module: &mut Module<'_>, settings: &Value, content: Content) -> Outcome<()> {
        let path = settings.get_string("path")?.unwrap_or_default();
        let skips = settings.get_string("if_exists")?.as_deref() == Some("skip");
        if !(skips && module.has(fs::name(path.as_ref()))) {
            module.add(self.folder.dir.join(path), content);
        }
        Ok(())
    }

    /// Adds the `-backend-config` flags and the variables that `extra_arguments` give to `init`.
    fn add_extra_arguments(&self, block: &mut BackendBlock, variables: &mut Map) -> Outcome<()> {
        for extra in self.config.block("terraform")?.each("extra_arguments")? {
            // One of Terragrunt's functions may list the commands, and all that matter have `init`.
            let commands = extra.block("commands").and_then(Value::list);
            if commands.is_ok_and(|commands| !commands.contains(&"init".into())) {
                continue;
            }
            if let Some(given) = extra.get("env_vars")? {
                variables.extend(given.map()?.clone());
            }
            let Some(arguments) = extra.get("arguments")? else {
                continue;
            };
            let words: Vec<_> = arguments
                .list()?
                .iter()
                .map(Value::string)
                .collect::<Outcome<_>>()?;
            let values = Flags::parse(&words).all("backend-config");
            block.config.extend(backend::overrides(
                &self.finder.loader,
                &self.folder.dir,
                &values,
            )?);
        }
        Ok(())
    }

    /// Where a path leads from the folder in which Terragrunt runs the engine.
    fn place(&self, path: &Path) -> Outcome<PathBuf> {
        let cache = self.cache;
        if path.is_absolute() {
            return Ok(path.into());
        }
        if path.starts_with("..") {
            let source = self
                .config
                .block("terraform")?
                .get_string("source")?
                .unwrap_or_default();
            let url = source.split('?').next().unwrap_or_default();
            let address = url.split("://").last().unwrap_or_default();
            let (_, below) = address.split_once("//").unwrap_or_default();
            let below = below.trim_start_matches('/');
            let outside = fs::clean(&cache.join("*/*").join(below).join(path));
            if !outside.starts_with(cache.join("*")) {
                return Ok(outside);
            }
        }
        let dirs = cache_dirs(cache, &self.folder.dir)?;
        let holding = dirs.iter().find(|dir| dir.join(path).exists());
        let dir = holding.or(dirs.last());
        Ok(dir.unwrap_or(&cache.join("*/*")).join(path))
    }
}
