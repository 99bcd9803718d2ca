//! What a module's expressions can name before anything is planned: `var`, `path` and `terraform`.

use std::path::{Path, PathBuf};

use hcl_edit::structure::Block;

use super::Severity::{Invalid, Unsupported};
use super::eval::{Evaluator, Role};
use super::{Map, Module, Outcome, Value};
use crate::{env, fs};

/// Where a module's variables get their values, beside their defaults.
#[derive(Default)]
pub struct Variables {
    pub inputs: Inputs,
    /// From the command line, in its order.
    pub flags: Vec<VariableFlag>,
    pub workspace: Option<String>,
}

#[derive(Default)]
pub enum Inputs {
    /// A root module that is run as it is.
    #[default]
    Environment,
    /// Terragrunt's `inputs`, which it passes where the environment has no value. Only Terragrunt evaluates them.
    Terragrunt(Option<Map>),
    /// Those of a `module` block.
    Arguments(Map),
}

#[derive(Clone)]
pub enum VariableFlag {
    /// `NAME=VALUE`
    Value(String),
    File(PathBuf),
}

impl Variables {
    pub(super) fn for_child(&self, parent: &Evaluator<'_>, arguments: Map) -> Self {
        let whole = |(name, value)| (name, Value::deferred(parent.deep(value)));
        Self {
            inputs: Inputs::Arguments(arguments.into_iter().map(whole).collect()),
            flags: Vec::new(),
            workspace: self.workspace.clone(),
        }
    }
}

pub(super) fn object(ev: &Evaluator<'_>, module: &Module<'_>, name: &str) -> Outcome<Value> {
    let (dir, workspace) = (module.dir.as_path(), &module.variables.workspace);
    let is_child = matches!(module.variables.inputs, Inputs::Arguments(_));
    let entries = match (name, workspace) {
        ("var", _) => {
            ev.has_read_variables.set(true);
            return variables(ev, module).map(Value::Map);
        }
        ("path", _) if is_child => vec![("module", dir.into()), ("root", ".".into())],
        ("path", _) => vec![
            ("module", ".".into()),
            ("root", ".".into()),
            ("cwd", dir.into()),
        ],
        ("terraform" | "tofu", Some(workspace)) => vec![("workspace", workspace.as_str().into())],
        _ => return Err(Unsupported.because(format!("tgstate does not evaluate `{name}`"))),
    };
    let entries = entries.into_iter().map(|(key, value)| (key.into(), value));
    Ok(Value::Map(entries.collect()))
}

fn variables(ev: &Evaluator<'_>, module: &Module<'_>) -> Outcome<Map> {
    let (mut values, assigned) = (Map::new(), assigned(ev, module)?);
    for file in module.mentioning("variable")?.into_iter().rev() {
        let scope = ev.enter(file.clone(), &module.dir, Role::Read);
        for block in file.body.get_blocks("variable") {
            let name = block.labels.first().map_or("", |label| label.as_str());
            let default = || match block.body.get_attribute("default") {
                Some(default) => ev.eval(scope.at(), &default.value),
                None => Err(Invalid.because(format!("the variable `{name}` has no value"))),
            };
            let given = match assigned.get(name) {
                Some(value) => Some(Ok(value.clone())),
                None => input(&module.variables.inputs, name),
            };
            let value = given.unwrap_or_else(default);
            values.insert(
                name.into(),
                Value::deferred(value.and_then(|it| typed(ev, block, it))),
            );
        }
    }
    Ok(values)
}

fn input(inputs: &Inputs, name: &str) -> Option<Outcome<Value>> {
    match (inputs, env::raw(&format!("TF_VAR_{name}"))) {
        (Inputs::Arguments(given), _) | (Inputs::Terragrunt(Some(given)), None) => {
            given.get(name).cloned().map(Ok)
        }
        (_, Some(text)) => Some(Ok(text.into())),
        (Inputs::Terragrunt(None), None) => Some(Err(
            Unsupported.because("tgstate does not evaluate `inputs`")
        )),
        (Inputs::Environment, None) => None,
    }
}

/// Text from the environment or a flag is an expression, if the variable is not a string.
fn typed(ev: &Evaluator<'_>, variable: &Block, value: Value) -> Outcome<Value> {
    let kind = variable.body.get_attribute("type").map(|kind| &kind.value);
    let is_text = kind.is_none_or(|kind| {
        kind.as_variable()
            .is_some_and(|it| it.as_str() != "bool" && it.as_str() != "number")
    });
    match value {
        Value::String(text) if !is_text => {
            let expression = hcl_edit::parser::parse_expr(&text);
            let expression =
                expression.map_err(|_| Invalid.because("a variable does not have its type"))?;
            ev.eval(ev.scope(0).at(), &expression)
        }
        value => Ok(value),
    }
}

/// The values from files and flags, which outrank the environment.
fn assigned(ev: &Evaluator<'_>, module: &Module<'_>) -> Outcome<Map> {
    let mut values = Map::new();
    if let Inputs::Arguments(_) = module.variables.inputs {
        return Ok(values);
    }
    let files = fs::list(&module.dir)?;
    let stem = |file: &Path| fs::name(file).trim_end_matches(".json").to_owned();
    let usual = files.iter().filter(|file| stem(file) == "terraform.tfvars");
    for file in usual.chain(
        files
            .iter()
            .filter(|file| stem(file).ends_with(".auto.tfvars")),
    ) {
        values.extend(read_values(ev, file)?);
    }
    for flag in &module.variables.flags {
        match flag {
            VariableFlag::File(file) => values.extend(read_values(ev, &module.dir.join(file))?),
            VariableFlag::Value(pair) => {
                values.extend(
                    pair.split_once('=')
                        .map(|(name, text)| (name.into(), text.into())),
                );
            }
        }
    }
    Ok(values)
}

/// A file of plain assignments: a `.tfvars` file, one for `-backend-config`, or a unit's values.
pub(super) fn read_values(ev: &Evaluator<'_>, path: &Path) -> Outcome<Map> {
    if fs::name(path).ends_with(".json") {
        let json = ev.loader.json(path, &ev.loader.text(path)?)?;
        return Value::from(json).map().cloned();
    }
    let scope = ev.enter(ev.loader.load(path)?, fs::parent(path), Role::Read);
    ev.attributes(scope.at(), &scope.file.body)
}
