//! A state taken apart into resource instances and outputs, each a slice of its text.

use std::collections::BTreeMap;

use crate::json::{self, Members, get, get_string};

pub struct Parts<'a> {
    text: &'a str,
    pub(super) root: Members<'a>,
    pub resources: Vec<Resource<'a>>,
    /// Each under the address `output.NAME`.
    pub outputs: Vec<Item<'a>>,
}

pub struct Resource<'a> {
    pub address: String,
    managed: bool,
    text: &'a str,
    pub(super) members: Members<'a>,
    pub instances: Vec<Item<'a>>,
}

/// A resource instance or an output.
pub struct Item<'a> {
    pub address: String,
    pub text: &'a str,
}

const DEPOSED: &str = " (deposed ";

impl Item<'_> {
    /// The address that a deposed object shares with the instance that replaces it.
    pub fn live_address(&self) -> &str {
        match self.address.rsplit_once(DEPOSED) {
            Some((live, _)) if self.address.ends_with(')') => live,
            _ => &self.address,
        }
    }
}

// The text is valid JSON, so these cannot fail. A part of another shape than expected simply holds nothing.
pub(super) fn members(text: Option<&str>) -> Members<'_> {
    text.and_then(|text| json::members(text).ok())
        .unwrap_or_default()
}

pub(super) fn items(text: Option<&str>) -> Vec<&str> {
    text.and_then(|text| json::items(text).ok())
        .unwrap_or_default()
}

impl<'a> Parts<'a> {
    pub fn of(text: &'a str) -> Self {
        let root = members(Some(text));
        let resources = items(get(&root, "resources")).into_iter();
        let resources = resources.map(Resource::of).collect();
        let (outputs, modules) = (get(&root, "outputs"), items(get(&root, "modules")));
        let mut parts = Self {
            text,
            root,
            resources,
            outputs: Vec::new(),
        };
        parts.add_outputs("", outputs);
        modules
            .into_iter()
            .for_each(|module| parts.add_version_3_module(module));
        parts
    }

    fn add_outputs(&mut self, module: &str, outputs: Option<&'a str>) {
        let item = |(name, text)| Item {
            address: format!("{module}output.{name}"),
            text,
        };
        self.outputs.extend(members(outputs).into_iter().map(item));
    }

    /// Addresses are given in today's form, so that an engine's upgrade of the format removes none.
    fn add_version_3_module(&mut self, module: &'a str) {
        let module = members(Some(module));
        let path = items(get(&module, "path")).into_iter().skip(1);
        let path = path.filter(|name| name.starts_with('"'));
        let prefix: String = path
            .map(|name| format!("module.{}.", json::unescape(name)))
            .collect();
        self.add_outputs(&prefix, get(&module, "outputs"));
        for (key, text) in members(get(&module, "resources")) {
            let address = match key.rsplit_once('.') {
                Some((resource, index)) if index.parse::<u64>().is_ok() => {
                    format!("{prefix}{resource}[{index}]")
                }
                _ => format!("{prefix}{key}"),
            };
            let instances = vec![Item {
                address: address.clone(),
                text,
            }];
            self.resources.push(Resource {
                address,
                managed: !key.starts_with("data."),
                text,
                members: Vec::new(),
                instances,
            });
        }
    }

    pub fn instances(&self) -> impl Iterator<Item = &Item<'a>> {
        self.resources.iter().flat_map(|each| &each.instances)
    }

    /// The instances and outputs, if there is a state.
    pub fn by_address(parts: Option<&Self>) -> BTreeMap<&str, &str> {
        let parts = parts.into_iter();
        let all = parts.flat_map(|parts| parts.instances().chain(&parts.outputs));
        all.map(|item| (&*item.address, item.text)).collect()
    }

    /// A name for each real object that the state manages, which stays when the object changes or moves.
    pub fn objects(&self) -> Vec<String> {
        self.objects_by_address()
            .into_iter()
            .map(|(_, object)| object)
            .collect()
    }

    pub fn objects_by_address(&self) -> Vec<(&str, String)> {
        let managed = self.resources.iter().filter(|resource| resource.managed);
        managed
            .flat_map(|resource| {
                resource
                    .instances
                    .iter()
                    .map(|item| (&*item.address, resource.object(item)))
            })
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.resources.is_empty() && self.outputs.is_empty()
    }

    pub fn has_key(&self, key: &str) -> bool {
        get(&self.root, key).is_some()
    }

    /// The offsets at which the text passes to another resource or instance, with its address. Outside them it is "".
    pub fn owners(&self) -> Vec<(usize, String)> {
        let mut owners = Vec::new();
        for resource in &self.resources {
            let start = json::offset(self.text, resource.text);
            owners.push((start, resource.address.clone()));
            for instance in &resource.instances {
                let start = json::offset(self.text, instance.text);
                owners.push((start, instance.address.clone()));
                owners.push((start + instance.text.len(), resource.address.clone()));
            }
            owners.push((start + resource.text.len(), String::new()));
        }
        owners
    }
}

impl<'a> Resource<'a> {
    fn of(text: &'a str) -> Self {
        let fields = members(Some(text));
        let field = |key| get_string(&fields, key).unwrap_or_default();
        let module = get_string(&fields, "module")
            .map(|module| format!("{module}."))
            .unwrap_or_default();
        let mode = if field("mode") == "data" { "data." } else { "" };
        let address = format!("{module}{mode}{}.{}", field("type"), field("name"));
        let instance = |text| {
            let fields = members(Some(text));
            let index = match get(&fields, "index_key") {
                Some(key) if key.starts_with('"') => {
                    format!("[{}]", serde_json::Value::from(json::unescape(key)))
                }
                Some("null") | None => String::new(),
                Some(number) => format!("[{number}]"),
            };
            let deposed = get_string(&fields, "deposed")
                .map(|key| format!("{DEPOSED}{key})"))
                .unwrap_or_default();
            let address = format!("{address}{index}{deposed}");
            Item { address, text }
        };
        let instances = items(get(&fields, "instances")).into_iter();
        let instances = instances.map(instance).collect();
        Self {
            address,
            managed: mode.is_empty(),
            text,
            members: fields,
            instances,
        }
    }

    fn object(&self, instance: &Item<'_>) -> String {
        let attributes = members(get(&members(Some(instance.text)), "attributes"));
        let kind = get_string(&self.members, "type").unwrap_or_default();
        match get_string(&attributes, "id").as_deref() {
            // Some providers give every object one id.
            None | Some("" | "-" | "none" | "static") => {
                format!("{} {}", instance.address, instance.text)
            }
            Some(id) => format!("{kind} {id}"),
        }
    }
}
