//! `terragrunt.stack.hcl`: the units that Terragrunt generates from it, whether or not it has yet.

use std::path::{Path, PathBuf};

use super::Severity::{Fatal, Invalid};
use super::eval::{Evaluator, Role};
use super::{Loader, Map, Outcome, Value};
use crate::fs;

pub const STACK_FILE: &str = "terragrunt.stack.hcl";
/// The folder that they are generated in.
pub const GENERATED: &str = ".terragrunt-stack";
/// Beside a generated file, what it sees as `values`.
pub(super) const VALUES_FILE: &str = "terragrunt.values.hcl";
const NESTING_LIMIT: usize = 16;

pub struct Unit {
    pub dir: PathBuf,
    /// The folder that it is copied from, unless that has to be downloaded.
    pub source: Option<PathBuf>,
    pub values: Map,
}

#[derive(Default)]
pub struct Units {
    pub units: Vec<Unit>,
    /// The sources of the units and of the nested stacks, which are no stacks themselves.
    pub templates: Vec<PathBuf>,
}

/// Those of the file in a folder.
pub fn units(loader: &Loader, dir: &Path) -> Outcome<Units> {
    let mut found = Units::default();
    add_units(loader, dir, dir, None, NESTING_LIMIT, &mut found)?;
    Ok(found)
}

/// Evaluates the file in `source` as if it lay in `dir`.
fn add_units(
    loader: &Loader,
    source: &Path,
    dir: &Path,
    values: Option<Map>,
    depth: usize,
    found: &mut Units,
) -> Outcome<()> {
    if depth == 0 {
        return Err(Fatal.because(format!(
            "stacks nest deeper than the limit of {NESTING_LIMIT}"
        )));
    }
    let evaluator = Evaluator::with_values(loader, values);
    let scope = evaluator.enter(loader.load(&source.join(STACK_FILE))?, dir, Role::Stack);
    let blocks = scope.file.body.blocks();
    for block in blocks.filter(|block| block.has_ident("unit") || block.has_ident("stack")) {
        let settings = Value::Map(evaluator.attributes(scope.at(), &block.body)?);
        let unit = unit(&evaluator, dir, &settings).map_err(|it| it.or_at(&scope.file, block))?;
        found.templates.extend(unit.source.clone());
        let source = unit.source.as_ref().unwrap_or(&unit.dir);
        if block.has_ident("stack") && source.join(STACK_FILE).exists() {
            add_units(
                loader,
                source,
                &unit.dir,
                Some(unit.values),
                depth - 1,
                found,
            )?;
        } else {
            found.units.push(unit);
        }
    }
    Ok(())
}

fn unit(ev: &Evaluator<'_>, dir: &Path, settings: &Value) -> Outcome<Unit> {
    let path = settings.get_string("path")?;
    let path = path.ok_or_else(|| Invalid.because("a unit has no `path`"))?;
    let mut parent = dir.join(GENERATED);
    if settings.get_bool("no_dot_terragrunt_stack")? == Some(true) {
        parent = dir.to_owned();
    }
    let source = settings.get_string("source").ok().flatten();
    let source = source.map(|source| fs::clean(&dir.join(source.trim_start_matches("file://"))));
    let values = settings
        .get("values")
        .and_then(|values| ev.shallow(values.cloned().unwrap_or(Value::Null)));
    // They are read in another evaluation, where nothing may refer back to this one.
    let whole =
        |(name, value): (&String, &Value)| (name.clone(), Value::deferred(ev.deep(value.clone())));
    let values = match values? {
        Value::Null => Map::new(),
        values => values.map()?.iter().map(whole).collect(),
    };
    Ok(Unit {
        dir: fs::clean(&parent.join(path)),
        source: source.filter(|source| source.is_dir()),
        values,
    })
}
