//! The functions of Terraform's language that locations use. Any case not matched exactly is left to Terragrunt.

use std::path::Path;

use hcl_edit::expr::FuncCall;
use regex::Regex;

use super::Severity::{Invalid, Unsupported};
use super::Value::{Bool, List, Number, String as Text};
use super::eval::{At, Evaluator, Role};
use super::{Map, Outcome, Problem, Value, template, terragrunt};
use crate::{fs, yaml};

pub(super) fn unsupported(name: &str) -> Problem {
    Unsupported.because(format!("tgstate does not evaluate this call of `{name}`"))
}

pub(super) fn call(ev: &Evaluator<'_>, at: At<'_>, call: &FuncCall) -> Outcome<Value> {
    let name = call.name.name.as_str();
    if !call.name.namespace.is_empty() {
        return Err(unsupported(name));
    }
    if matches!(name, "try" | "can") {
        return attempt(ev, at, call, name == "can");
    }
    let evaluated = |arg| ev.shallow(ev.eval(at, arg)?);
    let mut args: Vec<_> = call.args.iter().map(evaluated).collect::<Outcome<_>>()?;
    if call.args.expand_final() {
        let last = args.pop().unwrap_or(Value::Null);
        args.extend_from_slice(last.list()?);
    }
    let value = on_text(ev, at, name, &args)?;
    ev.spend(value.weight())?;
    Ok(value)
}

fn attempt(ev: &Evaluator<'_>, at: At<'_>, call: &FuncCall, only_ask: bool) -> Outcome<Value> {
    for arg in call.args.iter() {
        // A failure inside a collection fails the whole argument, but a configuration is not looked into.
        let whole = |value| match value {
            List(_) | Value::Map(_) => ev.deep(value),
            _ => Ok(value),
        };
        match ev.eval(at, arg).and_then(whole) {
            Err(problem) if problem.severity == Invalid => {}
            Ok(_) if only_ask => return Ok(Value::Bool(true)),
            outcome => return outcome,
        }
    }
    if only_ask {
        return Ok(Bool(false));
    }
    Err(Invalid.because("no argument of `try` succeeds"))
}

/// Of the functions below, each passes a call that is not its own on to the next.
fn on_text(ev: &Evaluator<'_>, at: At<'_>, name: &str, args: &[Value]) -> Outcome<Value> {
    Ok(match (name, args) {
        ("lower", [text]) => Text(text.string()?.to_lowercase()),
        ("upper", [text]) if text.string()?.is_ascii() => Text(text.string()?.to_uppercase()),
        ("trimspace", [text]) => text.string()?.trim().into(),
        ("chomp", [text]) => text.string()?.trim_end_matches(['\r', '\n']).into(),
        ("trimprefix", [Text(text), Text(prefix)]) => {
            text.strip_prefix(prefix).unwrap_or(text).into()
        }
        ("trimsuffix", [Text(text), Text(suffix)]) => {
            text.strip_suffix(suffix).unwrap_or(text).into()
        }
        ("trim", [Text(text), Text(cut)]) => text.trim_matches(|c| cut.contains(c)).into(),
        ("startswith", [Text(text), Text(prefix)]) => Bool(text.starts_with(prefix)),
        ("endswith", [Text(text), Text(suffix)]) => Bool(text.ends_with(suffix)),
        ("strcontains", [Text(text), Text(part)]) => Bool(text.contains(part)),
        ("tostring", [value]) => Text(value.string()?),
        ("split", [Text(separator), Text(text)]) if !separator.is_empty() => {
            ev.spend(text.matches(separator).count() * 32)?;
            List(text.split(separator).map(Value::from).collect())
        }
        ("join", [Text(separator), list]) => {
            ev.spend(separator.len().saturating_mul(list.list()?.len()))?;
            Text(strings(list)?.join(separator))
        }
        ("format", [Text(spec), values @ ..]) => Text(format(spec, values)?),
        ("replace", [text, Text(from), to]) => {
            Text(replace(ev, &text.string()?, from, &to.string()?)?)
        }
        ("regex", [Text(pattern), text]) => regex(ev, pattern, &text.string()?)?,
        ("basename", [Text(path)]) => match path.trim_end_matches('/').rsplit('/').next() {
            _ if path.is_empty() => ".".into(),
            None | Some("") => "/".into(),
            Some(last) => last.into(),
        },
        ("dirname", [Text(path)]) => {
            match fs::clean(Path::new(&path[..path.rfind('/').map_or(0, |at| at + 1)])) {
                dir if dir.as_os_str().is_empty() => ".".into(),
                dir => dir.as_path().into(),
            }
        }
        ("abspath", [Text(path)]) if path.starts_with('/') || at.scope.role == Role::Module => {
            fs::clean(&at.scope.dir.join(path)).as_path().into()
        }
        _ => on_collection(ev, at, name, args)?,
    })
}

fn on_collection(ev: &Evaluator<'_>, at: At<'_>, name: &str, args: &[Value]) -> Outcome<Value> {
    Ok(match (name, args) {
        ("length", [List(items)]) => Number(items.len() as f64),
        ("length", [Value::Map(entries)]) => Number(entries.len() as f64),
        ("length", [Text(text)]) if text.is_ascii() => Number(text.len() as f64),
        ("contains", [list, value]) => {
            let (list, value) = (ev.deep(list.clone())?, ev.deep(value.clone())?);
            Bool(list.list()?.contains(&value))
        }
        ("element", [List(items), index]) if !items.is_empty() && index.integer()? >= 0 => items
            [index.integer()? as usize % items.len()]
        .clone()
        .raise()?,
        ("slice", [List(items), from, to]) => {
            let range = from.integer()? as usize..to.integer()? as usize;
            List(items.get(range).ok_or_else(|| unsupported(name))?.into())
        }
        ("reverse", [List(items)]) => List(items.iter().rev().cloned().collect()),
        ("compact", [list]) => {
            let kept = strings(list)?.into_iter().filter(|text| !text.is_empty());
            List(kept.map(Text).collect())
        }
        ("concat", lists) => {
            let lists: Outcome<Vec<_>> = lists.iter().map(Value::list).collect();
            List(lists?.concat())
        }
        // A set is only ever gone through, and then each element is its own key.
        ("toset", [list]) if at.scope.role == Role::Module => Value::Map(
            strings(list)?
                .into_iter()
                .map(|it| (it.clone(), Text(it)))
                .collect(),
        ),
        ("keys", [map]) => List(map.map()?.keys().cloned().map(Text).collect()),
        ("values", [map]) => List(map.map()?.values().cloned().collect()),
        ("lookup", [map, key, default]) => {
            let found = map.map()?.get(&key.string()?);
            found.unwrap_or(default).clone().raise()?
        }
        ("coalesce", values) => {
            let mut set = values
                .iter()
                .filter(|value| **value != Value::Null && **value != "".into());
            set.next().cloned().ok_or_else(|| unsupported(name))?
        }
        ("merge", maps) => {
            let maps = maps.iter().filter(|map| **map != Value::Null);
            let maps = maps.map(Value::map).collect::<Outcome<Vec<_>>>()?;
            Value::Map(maps.into_iter().flat_map(Map::clone).collect())
        }
        _ => on_file(ev, at, name, args)?,
    })
}

fn on_file(ev: &Evaluator<'_>, at: At<'_>, name: &str, args: &[Value]) -> Outcome<Value> {
    let dir = fs::parent(&at.scope.file.path);
    let file = |path: &Value| path.string().map(|path| fs::clean(&dir.join(path)));
    Ok(match (name, args) {
        ("file", [path]) => Text(ev.loader.text(&file(path)?)?),
        ("fileexists", [path]) => Bool(file(path)?.is_file()),
        ("templatefile", [path, variables]) => {
            let text = ev.loader.text(&file(path)?)?;
            let template =
                hcl_edit::parser::parse_template(&text).map_err(|_| unsupported(name))?;
            let rendered =
                template::template(ev, at.scope.at().with(variables.map()?), &template, true);
            // The template's own positions mean nothing in the calling file.
            let place = None;
            rendered.map_err(|problem| Problem { place, ..problem })?
        }
        ("jsondecode", [Text(text)]) => serde_json::from_str::<serde_json::Value>(text)
            .map_err(|_| unsupported(name))?
            .into(),
        ("yamldecode", [Text(text)]) => {
            yaml::check_limits(text)?;
            let value = yaml::parse::<serde_json::Value>(text);
            unambiguous(value.map_err(|_| unsupported(name))?.into())
        }
        _ => terragrunt::builtin(ev, at.scope, name, args)?,
    })
}

fn compile(ev: &Evaluator<'_>, pattern: &str, text: &str) -> Outcome<Regex> {
    // Go's character classes are ASCII, and ours are not.
    let comparable = text.is_ascii() || !pattern.contains('\\');
    let compile = || Regex::new(pattern).ok();
    let compiled = ev.loader.patterns.get(pattern.into(), compile);
    match compiled {
        Some(regex) if comparable => Ok(regex),
        _ => Err(Unsupported.because("tgstate does not evaluate this pattern")),
    }
}

fn replace(ev: &Evaluator<'_>, text: &str, from: &str, to: &str) -> Outcome<String> {
    let Some(pattern) = from
        .strip_prefix('/')
        .and_then(|rest| rest.strip_suffix('/'))
    else {
        ev.spend(text.matches(from).count().saturating_mul(to.len()))?;
        return Ok(text.replace(from, to));
    };
    ev.spend((text.len() + 1).saturating_mul(to.len()))?;
    let pattern = compile(ev, pattern, text)?;
    Ok(pattern.replace_all(text, to).into_owned())
}

fn regex(ev: &Evaluator<'_>, pattern: &str, text: &str) -> Outcome<Value> {
    let regex = compile(ev, pattern, text)?;
    let captures = regex
        .captures(text)
        .ok_or_else(|| Invalid.because("the pattern of `regex` does not match"))?;
    let group =
        |found: Option<regex::Match<'_>>| found.map_or(Value::Null, |found| found.as_str().into());
    let entry = |name: &str| (name.into(), group(captures.name(name)));
    let named: Map = regex.capture_names().flatten().map(entry).collect();
    Ok(match captures.len() {
        1 => group(captures.get(0)),
        _ if named.is_empty() => Value::List(captures.iter().skip(1).map(group).collect()),
        _ => Value::Map(named),
    })
}

fn format(spec: &str, values: &[Value]) -> Outcome<String> {
    let (mut text, mut values, mut spec) = (String::new(), values.iter(), spec.chars());
    while let Some(character) = spec.next() {
        let mut value = || values.next().ok_or_else(|| unsupported("format"));
        match (character, (character == '%').then(|| spec.next())) {
            (_, None | Some(Some('%'))) => text.push(character),
            (_, Some(Some('s' | 'v'))) => text.push_str(&value()?.string()?),
            (_, Some(Some('d'))) => text.push_str(&value()?.integer()?.to_string()),
            _ => return Err(unsupported("format")),
        }
    }
    Ok(text)
}

/// Withholds the scalars that Terragrunt's YAML 1.1 may read otherwise: its extra booleans, octals and dates.
fn unambiguous(value: Value) -> Value {
    let doubtful = |text: &str| {
        let is_numeral = |c: char| c.is_ascii_digit() || "-_:TZ ".contains(c);
        ["y", "n", "yes", "no", "on", "off"].contains(&text.to_lowercase().as_str())
            || text.starts_with(|c: char| c.is_ascii_digit()) && text.chars().all(is_numeral)
    };
    match value {
        Value::String(text) if doubtful(&text) => Value::Failed(unsupported("yamldecode").into()),
        Value::List(items) => Value::List(items.into_iter().map(unambiguous).collect()),
        Value::Map(entries) => {
            let entry = |(key, value)| (key, unambiguous(value));
            Value::Map(entries.into_iter().map(entry).collect())
        }
        value => value,
    }
}

fn strings(list: &Value) -> Outcome<Vec<String>> {
    list.list()?.iter().map(Value::string).collect()
}
