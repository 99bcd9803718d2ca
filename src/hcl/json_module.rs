//! A `.tf.json` file in native syntax, as far as tgstate reads modules. Its strings are templates too.

use serde_json::{Map, Value};

pub(super) fn to_native(root: &Value) -> String {
    let mut text = String::new();
    for terraform in blocks(&root["terraform"]) {
        for kind in ["cloud", "state_store"]
            .into_iter()
            .filter(|kind| terraform.contains_key(*kind))
        {
            text += &format!("terraform {{\n{kind} {{}}\n}}\n");
        }
        for (kind, body) in terraform.get("backend").into_iter().flat_map(labelled) {
            text += &format!(
                "terraform {{\nbackend {} {{\n{}}}\n}}\n",
                quoted(kind),
                attributes(body)
            );
        }
    }
    for body in blocks(&root["locals"]) {
        text += &format!("locals {{\n{}}}\n", attributes(body));
    }
    for (name, body) in labelled(&root["variable"]) {
        // A default is no template.
        let default = body
            .get("default")
            .map(|value| format!("default = {}\n", without_templates(&value.to_string())));
        text += &format!(
            "variable {} {{\n{}}}\n",
            quoted(name),
            default.unwrap_or_default()
        );
    }
    for (name, body) in labelled(&root["module"]) {
        text += &format!("module {} {{\n{}}}\n", quoted(name), attributes(body));
    }
    let sources = blocks(&root["data"]).filter_map(|data| data.get("terraform_remote_state"));
    for (name, body) in sources.flat_map(labelled) {
        text += &format!(
            "data \"terraform_remote_state\" {} {{\n{}}}\n",
            quoted(name),
            attributes(body)
        );
    }
    text
}

/// A block is an object, or a list of them.
fn blocks(value: &Value) -> impl Iterator<Item = &Map<String, Value>> {
    let list = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    list.iter().filter_map(Value::as_object)
}

fn labelled(value: &Value) -> impl Iterator<Item = (&String, &Map<String, Value>)> {
    blocks(value)
        .flatten()
        .flat_map(|(label, bodies)| blocks(bodies).map(move |body| (label, body)))
}

fn attributes(body: &Map<String, Value>) -> String {
    let named = body
        .iter()
        .filter(|(key, _)| hcl_edit::Ident::try_new(key.as_str()).is_ok());
    named
        .map(|(key, value)| format!("{key} = {}\n", expression(value)))
        .collect()
}

fn expression(value: &Value) -> String {
    match value {
        Value::String(text) => template(text),
        Value::Array(items) => format!(
            "[{}]",
            Vec::from_iter(items.iter().map(expression)).join(", ")
        ),
        Value::Object(entries) => {
            let entry = |(key, value): (&String, &Value)| {
                format!("{} = {}", template(key), expression(value))
            };
            format!(
                "{{ {} }}",
                Vec::from_iter(entries.iter().map(entry)).join(", ")
            )
        }
        other => other.to_string(),
    }
}

/// Quotes the literal parts, and leaves what is between `${` or `%{` and its `}` as it is.
fn template(text: &str) -> String {
    let (mut native, mut depth) = (String::from('"'), 0);
    for (index, char) in text.char_indices() {
        let before = &text[..index];
        let opens =
            before.ends_with(['$', '%']) && !before.ends_with("$$") && !before.ends_with("%%");
        match char {
            '{' if depth > 0 || opens => depth += 1,
            '}' if depth > 0 => depth -= 1,
            _ => {}
        }
        match char {
            '"' | '\\' | '\n' | '\r' if depth == 0 => native.extend(char.escape_default()),
            _ => native.push(char),
        }
    }
    native + "\""
}

fn quoted(text: &str) -> String {
    without_templates(&Value::from(text).to_string())
}

fn without_templates(json: &str) -> String {
    json.replace("${", "$${").replace("%{", "%%{")
}
