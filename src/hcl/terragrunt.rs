//! Terragrunt's part of the language: includes, its own functions, and the blocks that place a state.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use hcl_edit::Span;
use hcl_edit::expr::Expression;
use hcl_edit::structure::Block;

use super::Severity::{Invalid, Unsupported};
use super::eval::{Evaluator, Role, Scope};
use super::functions::unsupported;
use super::{Loader, Map, Outcome, Value};
use crate::{env, fs};

pub const CONFIG_NAMES: [&str; 2] = ["terragrunt.hcl", "terragrunt.hcl.json"];

struct Include {
    label: String,
    scope: Rc<Scope>,
    merged: bool,
}

impl Loader {
    fn evaluate<T>(
        &self,
        config: &Path,
        work: impl FnOnce(&Evaluator<'_>, Rc<Scope>) -> Outcome<T>,
    ) -> Outcome<T> {
        let evaluator = Evaluator::new(self);
        let scope = evaluator.enter(self.load(config)?, fs::parent(config), Role::Stack);
        work(&evaluator, scope)
    }

    /// A stack's configuration in the shape of `terragrunt render --json`, as far as it places the state.
    pub fn render(&self, config: &Path) -> Outcome<Value> {
        self.evaluate(config, |evaluator, scope| evaluator.merged(scope))
    }

    /// The files that a configuration includes.
    pub fn includes(&self, config: &Path) -> Outcome<Vec<PathBuf>> {
        self.evaluate(config, |evaluator, scope| {
            let path = |include: &Include| include.scope.file.path.clone();
            Ok(evaluator.includes(&scope)?.iter().map(path).collect())
        })
    }

    pub fn has_block(&self, config: &Path, name: &str) -> Outcome<bool> {
        Ok(self.load(config)?.body.has_blocks(name))
    }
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

impl Evaluator<'_> {
    fn includes(&self, scope: &Scope) -> Outcome<Vec<Include>> {
        let include = |block: &Block| {
            if scope.role == Role::Included {
                let name = &scope.file.label;
                let cause = format!("{name} is included, and has an include itself");
                return Err(Unsupported.because(cause));
            }
            let settings = Value::Map(self.attributes(scope.at(), &block.body)?);
            let path = settings.get_string("path")?.unwrap_or_default();
            let path = fs::clean(&scope.dir.join(path));
            let file = self.loader.load(&path);
            let file = file.map_err(|problem| problem.or_at(&scope.file, block))?;
            let merged = settings.get_string("merge_strategy")?.as_deref() != Some("no_merge");
            Ok(Include {
                label: label(block),
                scope: self.enter(file, &scope.dir, Role::Included),
                merged,
            })
        };
        scope.file.body.get_blocks("include").map(include).collect()
    }

    pub(super) fn include_variable(&self, scope: &Scope) -> Outcome<Value> {
        Ok(match &self.includes(scope)?[..] {
            [] => return Err(Unsupported.because("this file has no `include`")),
            [only] if only.label.is_empty() => Value::Config(only.scope.id),
            all => {
                let entry = |one: &Include| (one.label.clone(), Value::Config(one.scope.id));
                Value::Map(all.iter().map(entry).collect())
            }
        })
    }

    pub(super) fn config_attribute(&self, scope: &Scope, name: &str) -> Outcome<Value> {
        let body = &scope.file.body;
        match (name, body.get_attribute(name), body.get_blocks(name).next()) {
            ("locals", ..) => Ok(Value::Locals(scope.id)),
            ("inputs" | "remote_state", Some(attribute), _) if !body.has_blocks("include") => {
                self.eval(scope.at(), &attribute.value)
            }
            ("remote_state", _, Some(block)) => {
                self.attributes(scope.at(), &block.body).map(Value::Map)
            }
            _ => Err(Unsupported.because(format!(
                "tgstate does not evaluate `{name}` of another configuration"
            ))),
        }
    }

    /// Later includes override earlier ones, and the stack overrides them all.
    fn merged(&self, stack: Rc<Scope>) -> Outcome<Value> {
        let parents = self
            .includes(&stack)?
            .into_iter()
            .filter(|include| include.merged)
            .map(|include| include.scope);
        let mut config = Map::new();
        for scope in parents.chain([stack]) {
            let (at, body) = (scope.at(), &scope.file.body);
            self.includes(&scope)?;
            for attribute in body.attributes() {
                match attribute.key.as_str() {
                    key @ ("remote_state" | "download_dir") => {
                        drop(config.insert(key.into(), self.element(at, &attribute.value)?))
                    }
                    "generate" => section(&mut config, "generate")?
                        .extend(self.eval(at, &attribute.value)?.map()?.clone()),
                    _ => {}
                }
            }
            for block in body.blocks() {
                match block.ident.as_str() {
                    "remote_state" => {
                        let mut settings = self.attributes(at, &block.body)?;
                        settings.extend(
                            block
                                .body
                                .has_blocks("generate")
                                .then(|| ("generate".into(), Value::Bool(true))),
                        );
                        config.insert("remote_state".into(), Value::Map(settings));
                    }
                    "generate" => drop(
                        section(&mut config, "generate")?
                            .insert(label(block), self.generated(&scope, block)?),
                    ),
                    "dependency" => {
                        let dependency =
                            section(section(&mut config, "dependency")?, &label(block))?;
                        for attribute in block
                            .body
                            .attributes()
                            .filter(|attribute| !attribute.key.starts_with("mock_"))
                        {
                            dependency.insert(
                                attribute.key.to_string(),
                                self.element(at, &attribute.value)?,
                            );
                        }
                    }
                    "dependencies" => {
                        let paths = self
                            .attributes(at, &block.body)?
                            .remove("paths")
                            .unwrap_or(Value::Null);
                        let all = section(&mut config, "dependencies")?;
                        let both = |earlier: Value| {
                            Value::deferred(
                                earlier
                                    .list()
                                    .and_then(|a| Ok(Value::List([a, paths.list()?].concat()))),
                            )
                        };
                        let merged = all.remove("paths").map(both);
                        all.insert("paths".into(), merged.unwrap_or(paths));
                    }
                    "terraform" => {
                        let terraform = section(&mut config, "terraform")?;
                        terraform.extend(self.attributes(at, &block.body)?);
                        for extra in block.body.get_blocks("extra_arguments") {
                            let text = Value::from(scope.source(extra));
                            section(terraform, "extra_arguments")?.insert(label(extra), text);
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(Value::Map(config))
    }

    /// A `generate` block. Provider files often need secrets, and are passed over when they plainly hold no backend.
    fn generated(&self, scope: &Scope, block: &Block) -> Outcome<Value> {
        let mut settings = self.attributes(scope.at(), &block.body)?;
        if let (Some(Value::Failed(_)), Some(contents)) = (
            settings.get("contents"),
            block.body.get_attribute("contents"),
        ) && matches!(
            contents.value,
            Expression::HeredocTemplate(_) | Expression::StringTemplate(_)
        ) && let text = scope.source(contents)
            && ["provider", "variable", "locals", "required_"]
                .iter()
                .any(|word| text.contains(word))
            && !text.contains("backend")
        {
            settings.remove("contents");
        }
        Ok(Value::Map(settings))
    }

    pub(super) fn terragrunt_function(
        &self,
        scope: &Scope,
        name: &str,
        args: &[Value],
    ) -> Outcome<Value> {
        let dir = scope.dir.as_path();
        let top = || {
            let outside = || Invalid.because(format!("`{name}` needs a git repository"));
            self.loader.git_top.as_deref().ok_or_else(outside)
        };
        Ok(match (name, args) {
            ("get_terragrunt_dir", []) => dir.into(),
            ("get_original_terragrunt_dir", []) => self.scope(0).dir.as_path().into(),
            ("get_repo_root", []) => top()?.into(),
            ("get_path_from_repo_root", []) => Value::String(fs::relative(top()?, dir)),
            ("get_path_to_repo_root", []) => Value::String(fs::relative(dir, top()?)),
            ("get_parent_terragrunt_dir", _) => {
                self.parent_dir(scope, name, args)?.as_path().into()
            }
            ("path_relative_to_include", _) => {
                Value::String(fs::relative(&self.parent_dir(scope, name, args)?, dir))
            }
            ("path_relative_from_include", _) => {
                Value::String(fs::relative(dir, &self.parent_dir(scope, name, args)?))
            }
            ("get_env", [variable, default @ ..]) => {
                match (env::raw(&variable.string()?), default.first()) {
                    (Some(value), _) => value.into(),
                    (None, Some(default)) => Value::String(default.string()?),
                    (None, None) => {
                        return Err(Invalid
                            .because(format!("the variable {} is not set", variable.string()?)));
                    }
                }
            }
            ("find_in_parent_folders", _) => {
                let wanted = args
                    .first()
                    .map_or(Ok(CONFIG_NAMES[0].into()), Value::string)?;
                let mut paths = dir.ancestors().skip(1).map(|dir| dir.join(&wanted));
                match (paths.find(|path| path.exists()), args.get(1)) {
                    (Some(found), _) => fs::clean(&found).as_path().into(),
                    (None, Some(fallback)) => Value::String(fallback.string()?),
                    (None, None) => {
                        return Err(Invalid.because(format!("no parent folder has a {wanted}")));
                    }
                }
            }
            ("read_terragrunt_config", [path, default @ ..]) => {
                let mut path = fs::clean(&dir.join(path.string()?));
                if path.is_dir() {
                    path.push(CONFIG_NAMES[0]);
                }
                match default.first() {
                    Some(default) if !path.exists() => default.clone(),
                    _ => Value::Config(
                        self.enter(self.loader.load(&path)?, fs::parent(&path), Role::Read)
                            .id,
                    ),
                }
            }
            _ => return Err(unsupported(name)),
        })
    }

    /// The folder of the included file that a path function measures from.
    fn parent_dir(&self, scope: &Scope, name: &str, args: &[Value]) -> Outcome<PathBuf> {
        let includes = match scope.role {
            Role::Included => return Ok(fs::parent(&scope.file.path).to_owned()),
            Role::Read => return Err(unsupported(name)),
            Role::Stack => self.includes(scope)?,
        };
        let chosen = match (&includes[..], args) {
            ([], _) => return Ok(scope.dir.clone()),
            ([only], _) => Some(only),
            (all, [Value::String(label)]) => all.iter().find(|include| include.label == *label),
            _ => None,
        };
        chosen
            .map(|include| fs::parent(&include.scope.file.path).to_owned())
            .ok_or_else(|| unsupported(name))
    }
}

impl Scope {
    fn source(&self, item: &impl Span) -> &str {
        item.span()
            .and_then(|span| self.file.text.get(span))
            .unwrap_or_default()
    }
}
