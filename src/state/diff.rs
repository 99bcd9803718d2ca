//! What differs between two states, by address. A value appears only on request, and a sensitive one never.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::Serialize;

use super::State;
use super::parts::{Parts, items, members};
use crate::json::{self, get};

#[derive(Serialize)]
pub struct Change {
    pub address: String,
    pub action: Action,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attributes: Vec<Attribute>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Added,
    Removed,
    Changed,
}

#[derive(Serialize, PartialEq)]
pub struct Attribute {
    pub path: String,
    /// JSON text, or `(sensitive)`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Key(String),
    Index(usize),
}

type Path = Vec<Step>;

pub fn diff(before: Option<&State>, after: Option<&State>, show_values: bool) -> Vec<Change> {
    let as_f64 = before.iter().chain(&after).any(|state| state.rounded);
    let sides = [before, after].map(|state| state.map(State::parts));
    let [before, after] = sides.each_ref().map(Option::as_ref).map(Parts::by_address);
    // Providers copy a sensitive value into attributes that carry no mark.
    let texts = before.values().chain(after.values());
    let secrets = show_values.then(|| texts.flat_map(|text| secrets(text)).collect());
    let addresses: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let change = |address: &&str| {
        let pair = [before.get(address).copied(), after.get(address).copied()];
        let action = match pair {
            [Some(a), Some(b)] if json::equal(a, b, as_f64) => return None,
            [Some(_), Some(_)] => Action::Changed,
            [None, _] => Action::Added,
            [_, None] => Action::Removed,
        };
        let listed = show_values || action == Action::Changed;
        let attributes = listed.then(|| attributes(pair, as_f64, secrets.as_ref()));
        let attributes = attributes.unwrap_or_default();
        Some(Change {
            address: address.to_string(),
            action,
            attributes,
        })
    };
    addresses.into_iter().filter_map(change).collect()
}

fn attributes(
    pair: [Option<&str>; 2],
    as_f64: bool,
    secrets: Option<&HashSet<String>>,
) -> Vec<Attribute> {
    let marks = Vec::from_iter(pair.into_iter().flatten().flat_map(sensitive_paths));
    let [before, after] = pair.map(|text| text.map(leaves).unwrap_or_default());
    let mut found = Vec::new();
    for path in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
        let values = [before.get(path), after.get(path)];
        if matches!(values, [Some(a), Some(b)] if json::equal(a, b, as_f64)) {
            continue;
        }
        if values.iter().flatten().all(|value| **value == "[]")
            && *path == [Step::Key("sensitive_attributes".into())]
        {
            continue;
        }
        let hidden_from = marks.iter().filter_map(|mark| covers(mark, path)).min();
        let [before, after] = values.map(|value| {
            let (value, secrets) = (value?, secrets?);
            let plain = plain(value);
            let is_inside = |secret: &String| secret.len() > 5 && plain.contains(secret);
            let copied = secrets.contains(&plain) || secrets.iter().any(is_inside);
            let hidden = hidden_from.is_some() || copied;
            Some(if hidden { "(sensitive)" } else { value }.to_string())
        });
        found.push(Attribute {
            path: render(&path[..hidden_from.unwrap_or(path.len())]),
            before,
            after,
        });
    }
    found.dedup();
    found
}

fn plain(value: &str) -> String {
    if value.starts_with('"') {
        json::unescape(value).into_owned()
    } else {
        value.into()
    }
}

fn leaves(text: &str) -> BTreeMap<Path, &str> {
    fn collect<'a>(text: &'a str, path: &mut Path, leaves: &mut BTreeMap<Path, &'a str>) {
        let keyed = members(Some(text)).into_iter();
        let keyed = keyed.map(|(key, value)| (Step::Key(key.into()), value));
        let indexed = (0..).map(Step::Index).zip(items(Some(text)));
        let children: Vec<_> = keyed.chain(indexed).collect();
        if children.is_empty() {
            leaves.insert(path.clone(), text);
        }
        for (step, value) in children {
            path.push(step);
            collect(value, path, leaves);
            path.pop();
        }
    }
    let mut leaves = BTreeMap::new();
    collect(text, &mut Vec::new(), &mut leaves);
    leaves
}

/// The paths under which an instance or output holds sensitive values.
fn sensitive_paths(text: &str) -> Vec<Path> {
    let fields = members(Some(text));
    let key = |name: &str| Step::Key(name.into());
    // Providers keep what they like in `private`, and a mark may name a map key that is itself secret.
    let mut marks = vec![vec![key("private")], vec![key("sensitive_attributes")]];
    if get(&fields, "sensitive") == Some("true") {
        marks.extend([vec![key("value")], vec![key("type")]]);
    }
    for mark in items(get(&fields, "sensitive_attributes")) {
        // A step that is neither a name nor a position, as into a set, hides all that is below it.
        let steps = items(Some(mark)).into_iter().map_while(|step| {
            let value = get(&members(Some(step)), "value")?;
            match get(&members(Some(value)), "value").unwrap_or(value) {
                name if name.starts_with('"') => Some(key(&json::unescape(name))),
                number => number.parse().ok().map(Step::Index),
            }
        });
        marks.push([key("attributes")].into_iter().chain(steps).collect());
    }
    marks
}

/// How many steps of `path` lead to the marked value, if it lies there. Dynamic types add steps that marks omit.
fn covers(mark: &[Step], path: &[Step]) -> Option<usize> {
    let mut wanted = mark.iter().peekable();
    for (index, step) in path.iter().enumerate() {
        if wanted.next_if_eq(&step).is_none() && (index < 2 || *step != Step::Key("value".into())) {
            return None;
        }
        if wanted.peek().is_none() {
            return Some(index + 1);
        }
    }
    None
}

fn secrets(text: &str) -> Vec<String> {
    let value_marks =
        |mark: &Path| matches!(&mark[0], Step::Key(key) if key == "attributes" || key == "value");
    let marks = Vec::from_iter(sensitive_paths(text).into_iter().filter(value_marks));
    if marks.is_empty() {
        return Vec::new();
    }
    let leaves = leaves(text);
    let is_marked = |path: &Path| marks.iter().any(|mark| covers(mark, path).is_some());
    let marked = leaves.into_iter().filter(|(path, _)| is_marked(path));
    let is_text = |value: &&str| value.starts_with(|c: char| c == '"' || c.is_ascii_digit());
    let values = marked.map(|(_, value)| value);
    values.filter(is_text).map(plain).collect()
}

fn render(path: &[Step]) -> String {
    let path = match path {
        [Step::Key(first), rest @ ..] if first == "attributes" && !rest.is_empty() => rest,
        path => path,
    };
    let step = |step: &Step| match step {
        Step::Key(key) => format!(".{}", key.escape_debug()),
        Step::Index(index) => format!("[{index}]"),
    };
    let text = String::from_iter(path.iter().map(step));
    text.trim_start_matches('.').into()
}
