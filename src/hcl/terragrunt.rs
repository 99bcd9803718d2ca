//! Terragrunt's part of the language: includes, its own functions, and the blocks that place a state.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use hcl_edit::expr::Expression;
use hcl_edit::structure::Block;

use super::Severity::{Invalid, Unsupported};
use super::eval::{Evaluator, Role, Scope};
use super::functions::unsupported;
use super::units::VALUES_FILE;
use super::{Loader, Map, Outcome, Value, variables};
use crate::{env, fs};

pub const CONFIG_NAMES: [&str; 2] = ["terragrunt.hcl", "terragrunt.hcl.json"];

/// A unit's configuration. One that is not generated yet has its file elsewhere, and brings its `values`.
#[derive(Clone)]
pub struct Config {
    pub file: PathBuf,
    pub values: Option<Map>,
}

struct Include {
    label: String,
    scope: Rc<Scope>,
    merged: bool,
}

/// A stack's configuration in the shape of `terragrunt render --json`, as far as it places the state.
pub fn render(loader: &Loader, dir: &Path, config: &Config) -> Outcome<Value> {
    let evaluator = Evaluator::with_values(loader, config.values.clone());
    let stack = evaluator.enter(loader.load(&config.file)?, dir, Role::Stack);
    let mut parents = includes(&evaluator, &stack)?;
    parents.retain(|include| include.merged);
    // Later includes override earlier ones, and the stack overrides them all.
    let mut config = Map::new();
    for scope in parents.iter().map(|parent| &parent.scope).chain([&stack]) {
        includes(&evaluator, scope)?;
        add_attributes(&evaluator, scope, &mut config)?;
        for block in scope.file.body.blocks() {
            add_block(&evaluator, scope, block, &mut config)?;
        }
    }
    Ok(Value::Map(config))
}

/// The files that a configuration includes.
pub fn included_files(loader: &Loader, config: &Path) -> Outcome<Vec<PathBuf>> {
    let evaluator = Evaluator::new(loader);
    let scope = evaluator.enter(loader.load(config)?, fs::parent(config), Role::Stack);
    let path = |include: &Include| include.scope.file.path.clone();
    Ok(includes(&evaluator, &scope)?.iter().map(path).collect())
}

fn label(block: &Block) -> String {
    let first = block.labels.first();
    first.map_or("", |label| label.as_str()).into()
}

/// The object under `key`, which is made if need be.
fn section<'a>(config: &'a mut Map, key: &str) -> Outcome<&'a mut Map> {
    match config.entry(key.into()).or_insert(Value::Map(Map::new())) {
        Value::Map(entries) => Ok(entries),
        _ => Err(Unsupported.because(format!("`{key}` is not an object"))),
    }
}

fn includes(ev: &Evaluator<'_>, scope: &Scope) -> Outcome<Vec<Include>> {
    let include = |block: &Block| {
        if scope.role == Role::Included {
            let name = &scope.file.label;
            let cause = format!("{name} is included, and has an include itself");
            return Err(Unsupported.because(cause));
        }
        let settings = Value::Map(ev.attributes(scope.at(), &block.body)?);
        let path = settings.get_string("path")?.unwrap_or_default();
        let path = fs::clean(&scope.dir.join(path));
        let file = ev.loader.load(&path);
        let file = file.map_err(|problem| problem.or_at(&scope.file, block))?;
        let merged = settings.get_string("merge_strategy")?.as_deref() != Some("no_merge");
        Ok(Include {
            label: label(block),
            scope: ev.enter(file, &scope.dir, Role::Included),
            merged,
        })
    };
    scope.file.body.get_blocks("include").map(include).collect()
}

pub(super) fn variable(ev: &Evaluator<'_>, scope: &Scope, name: &str) -> Outcome<Value> {
    match (name, &ev.values) {
        ("include", _) => include_variable(ev, scope),
        ("values", Some(values)) => Ok(Value::Map(values.clone())),
        ("values", None) => {
            let file = ev.scope(0).dir.join(VALUES_FILE);
            variables::read_values(ev, &file).map(Value::Map)
        }
        _ => Err(Unsupported.because(format!("tgstate does not evaluate `{name}`"))),
    }
}

fn include_variable(ev: &Evaluator<'_>, scope: &Scope) -> Outcome<Value> {
    Ok(match &includes(ev, scope)?[..] {
        [] => return Err(Unsupported.because("this file has no `include`")),
        [only] if only.label.is_empty() => Value::Config(only.scope.id),
        all => {
            let entry = |one: &Include| (one.label.clone(), Value::Config(one.scope.id));
            Value::Map(all.iter().map(entry).collect())
        }
    })
}

pub(super) fn config_attribute(ev: &Evaluator<'_>, scope: &Scope, name: &str) -> Outcome<Value> {
    let body = &scope.file.body;
    match (name, body.get_attribute(name), body.get_blocks(name).next()) {
        ("locals", ..) => Ok(Value::Locals(scope.id)),
        ("inputs" | "remote_state", Some(attribute), _) if !body.has_blocks("include") => {
            ev.eval(scope.at(), &attribute.value)
        }
        ("remote_state", _, Some(block)) => ev.attributes(scope.at(), &block.body).map(Value::Map),
        _ => Err(Unsupported.because(format!(
            "tgstate does not evaluate `{name}` of another configuration"
        ))),
    }
}

fn add_attributes(ev: &Evaluator<'_>, scope: &Scope, config: &mut Map) -> Outcome<()> {
    for attribute in scope.file.body.attributes() {
        let (key, value) = (attribute.key.as_str(), &attribute.value);
        if ["remote_state", "download_dir", "terraform_binary"].contains(&key) {
            config.insert(key.into(), ev.element(scope.at(), value)?);
        } else if key == "generate" {
            section(config, key)?.extend(ev.eval(scope.at(), value)?.map()?.clone());
        }
    }
    Ok(())
}

fn add_block(ev: &Evaluator<'_>, scope: &Scope, block: &Block, config: &mut Map) -> Outcome<()> {
    let (at, body, name) = (scope.at(), &block.body, block.ident.as_str());
    match name {
        "remote_state" => {
            let mut settings = ev.attributes(at, body)?;
            for generate in body.get_blocks("generate") {
                settings.insert(
                    "generate".into(),
                    Value::Map(ev.attributes(at, &generate.body)?),
                );
            }
            note_outputs(scope.source(block), config);
            config.insert(name.into(), Value::Map(settings));
        }
        "generate" => {
            if scope.source(block).contains("backend") {
                note_outputs(scope.source(block), config);
            }
            section(config, name)?.insert(label(block), generated(ev, scope, block)?);
        }
        "dependency" => {
            let dependency = section(section(config, name)?, &label(block))?;
            for item in body.attributes().filter(|it| !it.key.starts_with("mock_")) {
                dependency.insert(item.key.to_string(), ev.element(at, &item.value)?);
            }
        }
        "dependencies" => {
            let own = ev.attributes(at, body)?.remove("paths");
            let (all, paths) = (section(config, name)?, own.unwrap_or(Value::Null));
            let both = |earlier: Value| Ok(Value::List([earlier.list()?, paths.list()?].concat()));
            let merged = all.remove("paths").map(both).map(Value::deferred);
            all.insert("paths".into(), merged.unwrap_or(paths));
        }
        "terraform" => {
            let terraform = section(config, name)?;
            terraform.extend(ev.attributes(at, body)?);
            for extra in body.get_blocks("extra_arguments") {
                // Most only pass variables, and need not be evaluated.
                let text = scope.source(extra);
                if ["backend-config", "PG_"]
                    .iter()
                    .any(|word| text.contains(word))
                {
                    let settings = Value::Map(ev.attributes(at, &extra.body)?);
                    section(terraform, "extra_arguments")?.insert(label(extra), settings);
                }
            }
        }
        _ => {}
    }
    Ok(())
}

/// Sets `needs_outputs`, where a block that places the state takes something from a dependency.
fn note_outputs(block: &str, config: &mut Map) {
    if block.contains("dependency.") {
        config.insert("needs_outputs".into(), Value::Bool(true));
    }
}

/// A `generate` block. Provider files often need secrets, and are passed over when they plainly hold no backend.
fn generated(ev: &Evaluator<'_>, scope: &Scope, block: &Block) -> Outcome<Value> {
    use Expression::{HeredocTemplate, StringTemplate};
    let mut settings = ev.attributes(scope.at(), &block.body)?;
    let words = ["provider", "variable", "locals", "required_"];
    if let Some(Value::Failed(_)) = settings.get("contents")
        && let Some(contents) = block.body.get_attribute("contents")
        && let HeredocTemplate(_) | StringTemplate(_) = contents.value
        && let text = scope.source(contents)
        && words.iter().any(|word| text.contains(word))
        && !text.contains("backend")
    {
        settings.remove("contents");
    }
    Ok(Value::Map(settings))
}

pub(super) fn builtin(
    ev: &Evaluator<'_>,
    scope: &Scope,
    name: &str,
    args: &[Value],
) -> Outcome<Value> {
    let dir = scope.dir.as_path();
    let outside = || Invalid.because(format!("`{name}` needs a git repository"));
    let top = || ev.loader.git_top.as_deref().ok_or_else(outside);
    let parent = || parent_dir(ev, scope, name, args);
    let or_default = |found: Option<Value>, cause: String| match (found, args.get(1)) {
        (Some(value), _) => Ok(value),
        (None, Some(default)) => default.string().map(Value::String),
        (None, None) => Err(Invalid.because(cause)),
    };
    Ok(match (name, args) {
        ("get_terragrunt_dir", []) => dir.into(),
        ("get_original_terragrunt_dir", []) => ev.scope(0).dir.as_path().into(),
        ("get_repo_root", []) => top()?.into(),
        ("get_path_from_repo_root", []) => Value::String(fs::relative(top()?, dir)),
        ("get_path_to_repo_root", []) => Value::String(fs::relative(dir, top()?)),
        ("get_parent_terragrunt_dir", _) => parent()?.as_path().into(),
        ("path_relative_to_include", _) => Value::String(fs::relative(&parent()?, dir)),
        ("path_relative_from_include", _) => Value::String(fs::relative(dir, &parent()?)),
        ("get_env", [variable, ..]) => {
            let variable = variable.string()?;
            let value = env::raw(&variable).map(Value::from);
            or_default(value, format!("the variable {variable} is not set"))?
        }
        ("find_in_parent_folders", _) => {
            let wanted = args.first().map(Value::string).transpose()?;
            let wanted = wanted.unwrap_or(CONFIG_NAMES[0].into());
            let mut paths = dir.ancestors().skip(1).map(|dir| dir.join(&wanted));
            let found = paths.find(|path| path.exists());
            let found = found.map(|path| fs::clean(&path).as_path().into());
            or_default(found, format!("no parent folder has a {wanted}"))?
        }
        ("read_terragrunt_config", [path, default @ ..]) => {
            let mut path = fs::clean(&dir.join(path.string()?));
            if path.is_dir() {
                path.push(CONFIG_NAMES[0]);
            }
            if let Some(default) = default.first()
                && !path.exists()
            {
                return Ok(default.clone());
            }
            let file = ev.loader.load(&path)?;
            Value::Config(ev.enter(file, fs::parent(&path), Role::Read).id)
        }
        _ => return Err(unsupported(name)),
    })
}

/// The folder of the included file that a path function measures from.
fn parent_dir(ev: &Evaluator<'_>, scope: &Scope, name: &str, args: &[Value]) -> Outcome<PathBuf> {
    let includes = match scope.role {
        Role::Included => return Ok(fs::parent(&scope.file.path).to_owned()),
        Role::Read | Role::Module => return Err(unsupported(name)),
        Role::Stack => includes(ev, scope)?,
    };
    let chosen = match (&includes[..], args) {
        ([], _) => return Ok(scope.dir.clone()),
        ([only], _) => Some(only),
        (all, [Value::String(label)]) => all.iter().find(|include| include.label == *label),
        _ => None,
    };
    let file = &chosen.ok_or_else(|| unsupported(name))?.scope.file;
    Ok(fs::parent(&file.path).to_owned())
}
