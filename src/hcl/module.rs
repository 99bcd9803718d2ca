//! Terraform's own files: the backend that a module declares, the states that it reads, and the modules that it calls.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hcl_edit::structure::Block;

use super::eval::{At, Evaluator, Role};
use super::variables::Variables;
use super::{File, Loader, Map, Outcome, Value, json_module};
use crate::env::Engine;
use crate::fs;

/// The blocks that say where a state lives. Only the first has the backend's kind as its label.
const BACKEND_BLOCKS: [&str; 3] = ["backend", "cloud", "state_store"];

#[derive(Clone)]
pub struct BackendBlock {
    pub kind: String,
    pub config: Map,
    /// Whether another call, with other variables, may read it otherwise.
    pub uses_variables: bool,
}

impl BackendBlock {
    pub fn new(kind: &str, config: Map) -> Self {
        Self {
            kind: kind.into(),
            config,
            uses_variables: false,
        }
    }

    /// Whether tgstate looks after this kind of backend.
    pub fn has_tier(&self) -> bool {
        self.kind == "local" || self.kind == "pg"
    }
}

/// A `terraform_remote_state` data source.
pub struct RemoteState {
    pub backend: BackendBlock,
    pub workspace: Option<String>,
}

pub enum Content {
    OnDisk,
    Generated(String),
    /// The file that Terragrunt makes of `remote_state`.
    Backend(BackendBlock),
}

/// The files that an engine will see in one folder, some of which Terragrunt may have yet to put there.
pub struct Module<'a> {
    pub loader: &'a Loader,
    pub(super) dir: PathBuf,
    pub engine: Engine,
    pub variables: Variables,
    files: BTreeMap<String, (PathBuf, Content)>,
}

pub fn is_module_file(name: &str) -> bool {
    let suffixes = [".tf", ".tofu", ".tf.json", ".tofu.json"];
    !name.starts_with('.') && suffixes.iter().any(|suffix| name.ends_with(suffix))
}

fn is_override(path: &Path) -> bool {
    let name = fs::name(path).trim_end_matches(".json");
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    stem == "override" || stem.ends_with("_override")
}

fn is_json(path: &Path) -> bool {
    fs::name(path).ends_with(".json")
}

impl<'a> Module<'a> {
    pub fn new(loader: &'a Loader, dir: &Path, engine: Engine, files: &[PathBuf]) -> Self {
        let mut module = Self {
            loader,
            dir: dir.to_owned(),
            engine,
            variables: Variables::default(),
            files: BTreeMap::new(),
        };
        for file in files {
            module.add(file.clone(), Content::OnDisk);
        }
        module
    }

    pub fn read(loader: &'a Loader, dir: &Path, engine: Engine) -> Outcome<Self> {
        Ok(Self::new(loader, dir, engine, &fs::list(dir)?))
    }

    /// Adds a file, in the place of any that has its name.
    pub fn add(&mut self, path: PathBuf, content: Content) {
        if is_module_file(fs::name(&path)) {
            self.files.insert(fs::name(&path).into(), (path, content));
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// OpenTofu takes a `.tofu` file instead of the `.tf` file beside it. Terraform does not know them.
    fn is_read(&self, name: &str) -> bool {
        let (stem, json) = name.split_at(name.trim_end_matches(".json").len());
        match (stem.strip_suffix(".tf"), self.engine) {
            (Some(stem), Engine::OpenTofu) => !self.has(&format!("{stem}.tofu{json}")),
            (Some(_), Engine::Terraform) | (None, Engine::OpenTofu) => true,
            (None, Engine::Terraform) => false,
        }
    }

    /// Those that win come first: the overrides from the last, then what is generated, which needs no reading.
    fn files(&self) -> Vec<&(PathBuf, Content)> {
        let read = self.files.iter().filter(|(name, _)| self.is_read(name));
        let mut files: Vec<_> = read.rev().map(|(_, file)| file).collect();
        files.sort_by_key(|(path, content)| {
            (!is_override(path), matches!(content, Content::OnDisk))
        });
        files
    }

    fn text(&self, (path, content): &(PathBuf, Content)) -> Outcome<String> {
        match content {
            Content::OnDisk => self.loader.text(path),
            Content::Generated(text) => Ok(text.clone()),
            Content::Backend(_) => Ok(String::new()),
        }
    }

    fn parse(&self, (path, content): &(PathBuf, Content), text: &str) -> Outcome<Arc<File>> {
        if is_json(path) {
            let native = json_module::to_native(&self.loader.json(path, text)?);
            return File::parse(path, self.loader.label(path), &native).map(Arc::new);
        }
        match content {
            Content::OnDisk => self.loader.load(path),
            _ => File::parse(path, self.loader.label(path), text).map(Arc::new),
        }
    }

    /// The files that have a word. Most have not, and are not parsed.
    pub(super) fn mentioning(&self, word: &str) -> Outcome<Vec<Arc<File>>> {
        let mut found = Vec::new();
        for file in self.files() {
            let text = self.text(file)?;
            if text.contains(word) {
                found.push(self.parse(file, &text)?);
            }
        }
        Ok(found)
    }

    pub fn backend(&self) -> Outcome<Option<BackendBlock>> {
        for file in self.files() {
            if let Some(block) = self.backend_in(file)? {
                return Ok(Some(block));
            }
        }
        Ok(None)
    }

    fn backend_in(&self, file: &(PathBuf, Content)) -> Outcome<Option<BackendBlock>> {
        if let Content::Backend(block) = &file.1 {
            return Ok(Some(block.clone()));
        }
        let text = self.text(file)?;
        if !text.contains("terraform") || !BACKEND_BLOCKS.iter().any(|word| text.contains(word)) {
            return Ok(None);
        }
        let file = self.parse(file, &text)?;
        let blocks = file.body.get_blocks("terraform");
        let mut settings = blocks.flat_map(|terraform| terraform.body.blocks());
        let Some(block) = settings.find(|it| BACKEND_BLOCKS.contains(&it.ident.as_str())) else {
            return Ok(None);
        };
        let evaluator = Evaluator::of_module(self);
        let scope = evaluator.enter(file.clone(), &self.dir, Role::Module);
        let kind = match block.labels.first() {
            Some(label) if block.has_ident("backend") => label.as_str(),
            _ => block.ident.as_str(),
        };
        let mut backend = BackendBlock::new(kind, evaluator.attributes(scope.at(), &block.body)?);
        backend.uses_variables = evaluator.has_read_variables.get();
        Ok(Some(backend))
    }

    /// The states that it and the local modules below it read, as far as their places can be evaluated.
    pub fn remote_states(&self) -> Vec<RemoteState> {
        self.remote_states_within(8).unwrap_or_default()
    }

    fn remote_states_within(&self, depth: usize) -> Outcome<Vec<RemoteState>> {
        const KIND: &str = "terraform_remote_state";
        let (evaluator, mut states) = (Evaluator::of_module(self), Vec::new());
        for file in self.mentioning(KIND)? {
            let scope = evaluator.enter(file.clone(), &self.dir, Role::Module);
            let is_it = |block: &&Block| block.labels.first().is_some_and(|it| it.as_str() == KIND);
            let checks = file.body.get_blocks("check").map(|check| &check.body);
            let bodies = checks.chain([&file.body]);
            for block in bodies
                .flat_map(|body| body.get_blocks("data"))
                .filter(is_it)
            {
                let all = instances(&evaluator, scope.at(), block).unwrap_or_default();
                states.extend(all.into_iter().flat_map(remote_state));
            }
        }
        if depth == 0 {
            return Ok(states);
        }
        for file in self.mentioning("source")? {
            let scope = evaluator.enter(file.clone(), &self.dir, Role::Module);
            for block in file.body.get_blocks("module") {
                let Some(dir) = local_source(&self.dir, block) else {
                    continue;
                };
                for arguments in instances(&evaluator, scope.at(), block).unwrap_or_default() {
                    let mut child = Self::read(self.loader, &dir, self.engine)?;
                    child.variables = self.variables.for_child(&evaluator, arguments);
                    states.extend(child.remote_states_within(depth - 1)?);
                }
            }
        }
        Ok(states)
    }
}

/// A block's attributes, once for each element of its `for_each`.
fn instances(ev: &Evaluator<'_>, at: At<'_>, block: &Block) -> Outcome<Vec<Map>> {
    let Some(collection) = block.body.get_attribute("for_each") else {
        return Ok(vec![ev.attributes(at, &block.body)?]);
    };
    let instance = |each: Map| {
        let bound = Map::from([("each".into(), Value::Map(each))]);
        ev.attributes(at.with(&bound), &block.body)
    };
    let turns = ev.turns(at, Some("key"), "value", &collection.value)?;
    turns.into_iter().map(instance).collect()
}

fn remote_state(settings: Map) -> Outcome<RemoteState> {
    let settings = Value::Map(settings);
    let kind = settings.get_string("backend")?.unwrap_or_default();
    let config = settings.get("config")?.map(Value::map).transpose()?;
    Ok(RemoteState {
        backend: BackendBlock::new(&kind, config.cloned().unwrap_or_default()),
        workspace: settings.get_string("workspace")?,
    })
}

fn local_source(dir: &Path, module: &Block) -> Option<PathBuf> {
    let source = module.body.get_attribute("source")?.value.as_str()?;
    source
        .starts_with('.')
        .then(|| fs::clean(&dir.join(source)))
}

/// The local folders that a file's `module` blocks name.
pub fn module_sources(loader: &Loader, path: &Path) -> Vec<PathBuf> {
    let Ok(file) = loader.load(path) else {
        return Vec::new();
    };
    let modules = file.body.get_blocks("module");
    Vec::from_iter(modules.filter_map(|block| local_source(fs::parent(path), block)))
}
