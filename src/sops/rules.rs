//! `.sops.yaml`. A rule that cannot be honoured in full is an error, never a file with fewer recipients.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use super::keys::age_recipient;
use super::{Recipient, Recipients};
use crate::error::{Context, Result, error};
use crate::vault::TransitKey;
use crate::{fs, yaml};

pub const FILE: &str = ".sops.yaml";

const FOREIGN: [&str; 7] = [
    "pgp",
    "kms",
    "gcp_kms",
    "azure_keyvault",
    "azure_kv",
    "hckms",
    "huaweicloud_kms",
];

#[derive(Default, Deserialize)]
pub struct Rules {
    #[serde(skip)]
    path: PathBuf,
    creation_rules: Option<Vec<Rule>>,
}

#[derive(Deserialize)]
struct Rule {
    path_regex: Option<String>,
    key_groups: Option<Vec<Group>>,
    shamir_threshold: Option<usize>,
    #[serde(flatten)]
    flat: Group,
    #[serde(skip)]
    pattern: OnceLock<Result<Regex>>,
    #[serde(skip)]
    recipients: OnceLock<Result<Recipients>>,
}

#[derive(Deserialize)]
struct Group {
    merge: Option<Vec<Group>>,
    #[serde(flatten)]
    fields: BTreeMap<String, Value>,
}

impl Rules {
    pub fn load(path: &Path) -> Result<Self> {
        let rules = yaml::parse::<Option<Self>>(&fs::read_required(path)?)
            .map_err(|error| error.within(path.display()))?;
        let (path, rules) = (path.to_owned(), rules.unwrap_or_default());
        Ok(Self { path, ..rules })
    }

    /// The recipients of the first rule that matches any of a file's names.
    pub fn recipients(&self, files: &[&Path]) -> Result<Recipients> {
        let dir = fs::parent(&self.path);
        let relative = files.iter().map(|f| f.strip_prefix(dir).unwrap_or(f));
        let names: Vec<_> = relative.map(Path::to_string_lossy).collect();
        for rule in self.creation_rules.iter().flatten() {
            let compile = || {
                Regex::new(rule.path_regex.as_deref().unwrap_or_default())
                    .context(format_args!("{FILE}: path_regex"))
            };
            let pattern = rule.pattern.get_or_init(compile);
            let pattern = pattern.as_ref().map_err(Clone::clone)?;
            if names.iter().any(|name| pattern.is_match(name)) {
                let read = || rule.read().map_err(|error| error.within(FILE));
                return rule.recipients.get_or_init(read).clone();
            }
        }
        Err(error!("no rule in {FILE} matches {}", names.join(" or "))
            .hint(format!("add a creation rule to {}", self.path.display())))
    }
}

impl Rule {
    fn read(&self) -> Result<Recipients> {
        let groups = self.key_groups.as_deref().filter(|all| !all.is_empty());
        let groups = groups.unwrap_or(std::slice::from_ref(&self.flat));
        let groups = groups.iter().map(Group::read).collect::<Result<Vec<_>>>()?;
        if groups.iter().any(Vec::is_empty) {
            return Err(error!(
                "the matching rule, or one of its key groups, names no age recipient and no Transit key"
            ));
        }
        let is_usable = |count: &usize| *count > 0 && groups.len() > 1;
        let given = self.shamir_threshold.filter(is_usable);
        let threshold = given.unwrap_or(groups.len());
        if groups.len() > 1 && !(2..=groups.len()).contains(&threshold) || groups.len() > 255 {
            let error = error!("shamir_threshold must be from 2 to the number of key groups");
            return Err(error);
        }
        Ok(Recipients::new(groups, threshold))
    }
}

impl Group {
    /// A field that is a list, or a string with commas.
    fn list(&self, field: &str) -> Vec<String> {
        let items = match self.fields.get(field) {
            Some(Value::Array(items)) => &items[..],
            Some(Value::Null) | None => &[],
            Some(single) => std::slice::from_ref(single),
        };
        let text = Vec::from_iter(items.iter().map(crate::json::text_of)).join(",");
        let items = text.split(',').map(str::trim).map(String::from);
        items.filter(|item| !item.is_empty()).collect()
    }

    fn read(&self) -> Result<Vec<Recipient>> {
        if let Some(kind) = FOREIGN.into_iter().find(|kind| !self.list(kind).is_empty()) {
            return Err(error!("the matching rule has a {kind} key, which tgstate cannot encrypt to")
                .hint("give state files a rule of their own, with age recipients and Vault Transit keys only"));
        }
        let merged: Result<Vec<_>> = self.merge.iter().flatten().map(Self::read).collect();
        let mut recipients = merged?.concat();
        for text in self.list("age") {
            // An SSH key's comment would swallow a recipient that follows it without a comma.
            if text.contains('\n') || text.contains(" age1") || text.contains(" ssh-") {
                return Err(error!("age recipients must be separated by commas"));
            }
            age_recipient(&text)?;
            recipients.push(Recipient::Age(text));
        }
        for uri in [self.list("hc_vault"), self.list("hc_vault_transit_uri")].concat() {
            let invalid = || error!("`{uri}` is not ADDRESS/v1/ENGINE/keys/NAME");
            let (address, path) = uri.split_once("/v1/").ok_or_else(invalid)?;
            let key = TransitKey::parse(path)?;
            recipients.push(Recipient::Transit(key, Some(address.into())));
        }
        Ok(recipients)
    }
}
