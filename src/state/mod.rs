//! A state's identity, and the pure functions that compare and combine states. No I/O.
//!
//! A [`State`] is valid JSON that an engine could have written, and its text is never altered.

mod ancestry;
pub mod diff;
pub mod merge;
mod parts;
mod verdict;

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

pub use ancestry::{Ancestry, Id, Provenance, Relation, VersionId, relation};
use parts::Item;
pub use parts::Parts;
#[cfg(test)]
pub use verdict::tests::state as sample;
pub use verdict::{LineageSerial, Verdict, judge, judge_backup, judge_later};

use crate::error::{Result, error};
use crate::json;

#[derive(Clone)]
pub struct State {
    text: Arc<String>,
    pub lineage: String,
    pub serial: u64,
    /// OpenTofu's own encryption hides all but the lineage and serial.
    pub opaque: bool,
    /// Stock sops has been over it, so its numbers may have lost digits.
    pub rounded: bool,
    pub ancestry: Ancestry,
    /// Shared with clones, since it costs a pass over the text.
    id: Arc<OnceLock<Id>>,
}

impl State {
    pub fn parse(text: String) -> Result<Self> {
        if text.is_empty() {
            return Err(error!("the file is empty (zero bytes)").corrupt());
        }
        let root = json::members(&text)?;
        let has = |key| json::get(&root, key).is_some();
        let invalid = |why| Err(error!("not a Terraform or OpenTofu state: {why}").corrupt());
        if has("sops") {
            return invalid("it has a `sops` key, so it is already encrypted");
        }
        let opaque = has("encrypted_data") && has("encryption_version");
        let version = json::get(&root, "version").unwrap_or_default();
        if !opaque && version.parse::<u64>().is_err() {
            return invalid("it has no format `version`");
        }
        if !opaque && !["resources", "modules", "lineage"].into_iter().any(has) {
            return invalid("it has neither resources nor a lineage");
        }
        if json::get(&root, "resources").is_some_and(|resources| !resources.starts_with(['[', 'n']))
        {
            return invalid("its `resources` is not a list");
        }
        let Some(serial) = json::get(&root, "serial").map_or(Some(0), |serial| serial.parse().ok())
        else {
            return invalid("its serial is not a whole number");
        };
        let lineage = String::from(json::get_string(&root, "lineage").unwrap_or_default());
        Ok(Self {
            text: text.into(),
            lineage,
            serial,
            opaque,
            rounded: false,
            ancestry: Ancestry::default(),
            id: Arc::default(),
        })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn id(&self) -> Id {
        *self.id.get_or_init(|| Id::of(&self.text))
    }

    /// Takes the id from a record that is known to describe this text, which saves a pass over it.
    pub fn assume_id(&self, id: Id) {
        self.id.get_or_init(|| id);
    }

    pub fn version_id(&self) -> VersionId {
        VersionId(self.serial, self.id())
    }

    pub fn lineage_serial(&self) -> LineageSerial {
        let (lineage, serial) = (self.lineage.clone(), self.serial);
        LineageSerial { lineage, serial }
    }

    pub fn parts(&self) -> Parts<'_> {
        Parts::of(&self.text)
    }

    pub fn has_resources_key(&self) -> bool {
        json::members(&self.text).is_ok_and(|root| {
            root.iter()
                .any(|(key, _)| key == "resources" || key == "modules")
        })
    }

    /// Whether it manages anything, as far as can be told.
    pub fn has_objects(&self) -> bool {
        self.opaque || !self.parts().objects().is_empty()
    }

    /// Whether an engine wrote this only to claim a workspace. At a higher serial, an empty state was destroyed.
    pub fn is_placeholder(&self) -> bool {
        self.serial <= 1 && !self.opaque && self.text.len() < 4096 && self.parts().is_empty()
    }

    /// Whether the content is equal, whatever the layout or `terraform_version`.
    pub fn same_as(&self, other: &Self) -> bool {
        let content = |text| {
            let mut members = json::members(text).unwrap_or_default();
            members.retain(|(key, _)| key != "terraform_version");
            members
        };
        let as_f64 = self.rounded || other.rounded;
        let is_equal = || json::equal_members(content(&self.text), content(&other.text), as_f64);
        let is_same_serial = self.serial == other.serial && self.lineage == other.lineage;
        is_same_serial && (self.text == other.text || is_equal())
    }

    pub fn add_parent(&mut self, parent: &Self) {
        self.ancestry
            .add_parent(parent.version_id(), &parent.ancestry.ancestors);
    }

    pub fn descends_from(&self, other: &Self) -> bool {
        self.lineage == other.lineage
            && self.ancestry.known_relation(other) == Some(Relation::Descendant)
    }

    /// Whether its line is known to have another version at that one's serial, and not that one.
    pub fn passes_by(&self, version: VersionId) -> bool {
        let line = self
            .ancestry
            .ancestors
            .iter()
            .copied()
            .chain([self.version_id()]);
        let beside: Vec<_> = line.filter(|own| own.0 == version.0).collect();
        !beside.is_empty() && !beside.contains(&version)
    }

    /// Whether `other` has nothing to give: it is this state, or its proved ancestor. A lower serial proves nothing.
    pub fn contains(&self, other: &Self) -> bool {
        other.is_placeholder() || self.same_as(other) || self.descends_from(other)
    }

    /// Of two states that are the same, whether this one has digits that stock sops took from the other.
    pub fn is_more_exact_than(&self, other: &Self) -> bool {
        let mut exact = other.clone();
        exact.rounded = false;
        !self.rounded && other.rounded && !self.same_as(&exact)
    }

    /// The addresses of the resource instances that this state has and `other` lacks.
    pub fn missing_from(&self, other: &Self) -> Vec<String> {
        if other.opaque {
            return Vec::new();
        }
        let (ours, theirs) = (self.parts(), other.parts());
        let present: HashSet<_> = theirs.instances().map(Item::live_address).collect();
        let mut missing: Vec<_> = ours.instances().map(Item::live_address).collect();
        missing.dedup();
        missing.retain(|address| !present.contains(address));
        missing.into_iter().map(String::from).collect()
    }

    /// The same text under another serial.
    pub fn with_serial(&self, serial: u64) -> Result<Self> {
        let old = match json::get(&json::members(&self.text)?, "serial") {
            Some(old) if !self.opaque => old,
            _ => return Err(error!("this state cannot be given a new serial")),
        };
        let (before, rest) = self.text.split_at(json::offset(&self.text, old));
        let text = format!("{before}{serial}{}", &rest[old.len()..]).into();
        let mut renumbered = self.clone();
        (renumbered.text, renumbered.serial, renumbered.id) = (text, serial, Arc::default());
        Ok(renumbered)
    }
}
