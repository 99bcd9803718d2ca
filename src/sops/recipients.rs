//! Who can open a file: groups of keys, of which a threshold must take part.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::metadata::{Group, Keys, digest_text};
use crate::vault::TransitKey;

#[derive(Clone)]
pub enum Recipient {
    Age(String),
    /// With the address to write into files, where it is not the configured one.
    Transit(TransitKey, Option<String>),
    /// PGP or a cloud KMS, as a file lists it.
    Foreign(String),
}

impl Recipient {
    /// What tells recipients apart: neither an SSH key's comment nor Vault's address does.
    fn name(&self) -> String {
        match self {
            Self::Age(text) => Vec::from_iter(text.split_whitespace().take(2)).join(" "),
            Self::Transit(key, _) => key.to_string(),
            Self::Foreign(name) => name.clone(),
        }
    }
}

#[derive(Clone)]
pub struct Recipients {
    pub(super) groups: Vec<Vec<Recipient>>,
    pub(super) threshold: usize,
}

impl PartialEq for Recipients {
    fn eq(&self, other: &Self) -> bool {
        self.canonical() == other.canonical()
    }
}

impl Recipients {
    pub(super) fn new(mut groups: Vec<Vec<Recipient>>, threshold: usize) -> Self {
        for group in &mut groups {
            let mut seen = BTreeSet::new();
            group.retain(|recipient| seen.insert(recipient.name()));
        }
        Self { groups, threshold }
    }

    pub fn only(recipient: Recipient) -> Self {
        Self::new(vec![vec![recipient]], 1)
    }

    pub(super) fn listed(keys: &Keys) -> Self {
        let group = |group: &Group| {
            let age = group.age.iter().flatten();
            let age = age.map(|entry| Recipient::Age(entry.recipient.clone()));
            let transit = group.hc_vault.iter().flatten();
            let transit = transit.map(|entry| Recipient::Transit(entry.key(), None));
            let foreign = group.foreign().map(Recipient::Foreign);
            age.chain(transit).chain(foreign).collect()
        };
        Self::new(keys.groups().iter().map(group).collect(), keys.threshold())
    }

    /// Adds a recipient who can open the file alone. That has no meaning among several groups.
    pub fn with(mut self, recipient: Recipient) -> Option<Self> {
        let [group] = &mut self.groups[..] else {
            return None;
        };
        group.push(recipient);
        Some(Self::new(self.groups, self.threshold))
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.groups.iter().flatten().map(Recipient::name).collect()
    }

    /// The recipients that `other` lacks, with long keys cut short.
    pub fn beyond(&self, other: &Self) -> Vec<String> {
        let shorten = |name: &String| {
            if name.len() > 100 {
                format!("{}...", &name[..name.floor_char_boundary(60)])
            } else {
                name.clone()
            }
        };
        let (ours, theirs) = (self.names(), other.names());
        ours.difference(&theirs).map(shorten).collect()
    }

    pub fn transit_keys(&self) -> impl Iterator<Item = &TransitKey> {
        self.groups.iter().flatten().filter_map(|recipient| {
            if let Recipient::Transit(key, _) = recipient {
                Some(key)
            } else {
                None
            }
        })
    }

    pub fn age_keys(&self) -> impl Iterator<Item = &str> {
        self.groups.iter().flatten().filter_map(|recipient| {
            if let Recipient::Age(text) = recipient {
                Some(&**text)
            } else {
                None
            }
        })
    }

    /// The same without Transit, if every group then still has a key.
    pub fn without_transit(&self) -> Option<Self> {
        let mut local = self.clone();
        local.groups.iter_mut().for_each(|group| {
            group.retain(|recipient| !matches!(recipient, Recipient::Transit(..)))
        });
        (!local.groups.iter().any(Vec::is_empty)).then_some(local)
    }

    fn canonical(&self) -> String {
        let group = |group: &Vec<Recipient>| {
            Vec::from_iter(group.iter().map(Recipient::name).collect::<BTreeSet<_>>()).join(",")
        };
        let groups = Vec::from_iter(self.groups.iter().map(group)).join(";");
        format!("{};{groups}", self.threshold)
    }

    pub(super) fn digest(&self) -> String {
        digest_text(Sha256::new_with_prefix(self.canonical()))
    }
}
