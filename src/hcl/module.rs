//! Terraform's own files: the backend that a module declares, and the local modules that it calls.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::eval::{Evaluator, Role};
use super::{File, Loader, Map, Outcome, Severity, Value};
use crate::fs;

#[derive(Clone)]
pub struct BackendBlock {
    pub kind: String,
    pub config: Map,
}

pub fn is_module_file(name: &str) -> bool {
    let suffixes = [".tf", ".tofu", ".tf.json", ".tofu.json"];
    !name.starts_with('.') && suffixes.iter().any(|suffix| name.ends_with(suffix))
}

/// The backend that one file declares. Most files do not mention one, and are not parsed.
pub fn backend_in(loader: &Loader, path: &Path, text: &str) -> Outcome<Option<BackendBlock>> {
    if !text.contains("terraform") || !(text.contains("backend") || text.contains("cloud")) {
        return Ok(None);
    }
    if fs::name(path).ends_with(".json") {
        let invalid =
            |_| Severity::Fatal.because(format!("{} is not valid JSON", loader.label(path)));
        return Ok(json_backend(&serde_json::from_str(text).map_err(invalid)?));
    }
    let file = Arc::new(File::parse(path, loader.label(path), text)?);
    let blocks = file.body.get_blocks("terraform");
    let mut settings = blocks.flat_map(|terraform| terraform.body.blocks());
    let Some(block) = settings.find(|block| block.has_ident("backend") || block.has_ident("cloud"))
    else {
        return Ok(None);
    };
    let evaluator = Evaluator::new(loader);
    let scope = evaluator.enter(file.clone(), fs::parent(path), Role::Read);
    let config = evaluator.attributes(scope.at(), &block.body)?;
    let label = block.labels.first().map(|label| label.as_str());
    let kind = label.unwrap_or("cloud").into();
    Ok(Some(BackendBlock { kind, config }))
}

fn json_backend(root: &serde_json::Value) -> Option<BackendBlock> {
    // In JSON a block is an object, or a list of them.
    fn blocks(value: &serde_json::Value) -> &[serde_json::Value] {
        let list = value.as_array();
        list.map_or(std::slice::from_ref(value), Vec::as_slice)
    }
    let terraform = blocks(&root["terraform"]).iter();
    let mut backends = terraform.flat_map(|terraform| blocks(&terraform["backend"]));
    let (kind, config) = backends.find_map(|backend| backend.as_object()?.iter().next())?;
    let config = Value::from(blocks(config).first()?.clone());
    let (kind, config) = (kind.clone(), config.map().ok()?.clone());
    Some(BackendBlock { kind, config })
}

/// The local folders that a file's `module` blocks name.
pub fn module_sources(loader: &Loader, path: &Path) -> Vec<PathBuf> {
    let Ok(file) = loader.load(path) else {
        return Vec::new();
    };
    let modules = file.body.get_blocks("module");
    let sources = modules.filter_map(|block| block.body.get_attribute("source")?.value.as_str());
    let local = sources.filter(|source| source.starts_with('.'));
    Vec::from_iter(local.map(|source| fs::clean(&fs::parent(path).join(source))))
}
