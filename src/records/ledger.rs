//! The committed record of where each state lives, its lineage and its lowest acceptable serial.
//!
//! Changes wait in memory and are saved together, onto whatever the file holds by then.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::checkout::Checkout;
use crate::error::{Against, Error, Problem, Result, error};
use crate::model::{Address, StateId};
use crate::notice::warning;
use crate::state::LineageSerial;
use crate::threads::lock;
use crate::{fs, sops, yaml};

pub const FILE: &str = ".tgstate.ledger.yaml";
/// Version 2 adds `server`. A ledger with none is written as version 1, which every release reads.
const NEWEST_VERSION: u32 = 2;
const SIZE_LIMIT: u64 = 64 << 20;

#[derive(Clone, PartialEq, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub address: Address,
    pub lineage: String,
    pub serial: u64,
    /// Earlier addresses that the settings would not lead to, oldest first.
    #[serde(default)]
    pub formerly: Vec<Former>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Former {
    pub stack: String,
    #[serde(flatten)]
    pub address: Address,
    /// Until this is set, a copy may still lie there.
    pub retired: bool,
}

impl Entry {
    pub fn lowest(&self) -> LineageSerial {
        let (lineage, serial) = (self.lineage.clone(), self.serial);
        LineageSerial { lineage, serial }
    }

    /// The earlier addresses at which a copy may still lie.
    pub fn unretired(&self) -> impl Iterator<Item = &Address> {
        let open = self.formerly.iter().filter(|former| !former.retired);
        open.map(|former| &former.address)
    }

    /// Whether the state has been at this address, and left nothing there.
    pub fn has_retired(&self, address: &Address) -> bool {
        let is_it =
            |known: &Address| known == address || known.plaintext().as_ref() == Some(address);
        self.addresses().any(is_it) && !is_it(&self.address) && !self.unretired().any(is_it)
    }

    /// Where the state is, and then where it has been.
    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        let former = self.formerly.iter().map(|former| &former.address);
        [&self.address].into_iter().chain(former)
    }
}

pub type Entries = BTreeMap<StateId, Entry>;

/// The part of a map that belongs to one stack.
pub fn of_stack<'a, T>(
    all: &'a BTreeMap<StateId, T>,
    stack: &'a str,
) -> impl Iterator<Item = (&'a StateId, &'a T)> {
    all.range(StateId::new(stack, "")..)
        .take_while(move |(id, _)| id.stack == stack)
}

/// The earlier places of a stack's states.
pub fn formerly<'a>(all: &'a Entries, stack: &'a str) -> impl Iterator<Item = &'a Former> {
    of_stack(all, stack).flat_map(|(_, entry)| entry.formerly.iter().rev())
}

#[derive(Clone, PartialEq)]
pub enum Edit {
    /// Yields to an entry that another process has made meanwhile.
    Enter(Entry),
    Set(Entry),
    Remove,
}

impl Edit {
    fn apply(self, entry: Option<Entry>) -> Option<Entry> {
        match self {
            Self::Enter(new) => entry.or(Some(new)),
            Self::Set(new) => Some(new),
            Self::Remove => None,
        }
    }
}

/// Tells whether the file has changed: inode, size and change time.
type Stamp = Option<(u64, u64, i64, i64)>;

#[derive(Default)]
pub struct Ledger {
    pub path: PathBuf,
    cached: Mutex<Option<(Stamp, Result<Arc<Entries>>)>>,
    pending: Mutex<BTreeMap<StateId, Edit>>,
    saving: Mutex<()>,
}

impl Ledger {
    pub fn new(root: &Path) -> Self {
        Self {
            path: root.join(FILE),
            ..Self::default()
        }
    }

    fn stamp(&self) -> Stamp {
        let meta = self.path.metadata().ok()?;
        Some((meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec()))
    }

    /// The entries that the file has now.
    pub fn saved(&self) -> Result<Arc<Entries>> {
        let read = || match fs::read_text(&self.path, SIZE_LIMIT)? {
            Some(text) => parse(&text).map(Arc::new),
            None => Ok(Arc::default()),
        };
        let mut cached = lock(&self.cached);
        let stamp = self.stamp();
        cached.take_if(|(known, _)| *known != stamp);
        cached.get_or_insert_with(|| (stamp, read())).1.clone()
    }

    pub fn entry(&self, id: &StateId) -> Result<Option<Entry>> {
        // Taken first, since a save moves changes from memory to the file.
        let edit = lock(&self.pending).get(id).cloned();
        let saved = self.saved()?.get(id).cloned();
        Ok(match edit {
            Some(edit) => edit.apply(saved),
            None => saved,
        })
    }

    pub fn edit(&self, id: StateId, edit: Edit) {
        lock(&self.pending).insert(id, edit);
    }

    /// Threads that arrive during one save share the next.
    pub fn save(&self, checkout: &Checkout) -> Result<()> {
        let _saving = lock(&self.saving);
        let edits = lock(&self.pending).clone();
        if edits.is_empty() {
            return Ok(());
        }
        let _lock = checkout.lock_briefly(&self.path)?;
        let saved = self.saved()?;
        let mut entries = Entries::clone(&saved);
        for (id, edit) in edits.clone() {
            let entry = edit.apply(entries.remove(&id));
            entries.extend(entry.map(|entry| (id, entry)));
        }
        if version(&entries) > version(&saved) {
            warning!("{FILE} now names a server, so everyone who uses it needs this release");
        }
        if entries != *saved {
            self.replace(entries)?;
        }
        lock(&self.pending).retain(|id, edit| edits.get(id) != Some(edit));
        Ok(())
    }

    pub fn replace(&self, entries: Entries) -> Result<()> {
        let mut staged = fs::Staged::new(&self.path, &[render(&entries).as_bytes()], fs::SHARED)?;
        let mut cached = lock(&self.cached);
        staged.replace()?;
        drop(staged);
        *cached = Some((self.stamp(), Ok(Arc::new(entries))));
        Ok(())
    }

    /// Goes on as if the file held these entries.
    pub fn assume(&self, entries: Entries) {
        *lock(&self.cached) = Some((self.stamp(), Ok(Arc::new(entries))));
    }
}

/// Merges the sides of a git conflict. Where both changed an entry, the higher serial stands.
pub fn merge(base: &Entries, ours: &Entries, theirs: &Entries) -> Result<Entries> {
    let mut merged = Entries::new();
    for id in ours.keys().chain(theirs.keys()) {
        let entry = match [base, ours, theirs].map(|side| side.get(id)) {
            [base, ours, theirs] if ours == base => theirs,
            [base, ours, theirs] if theirs == base => ours,
            [_, Some(a), Some(b)] if a.lineage != b.lineage || a.address != b.address => {
                let error =
                    error!("{FILE}: the two sides give {id} different lineages or locations");
                let hint = "edit the file to keep the right entry, and `git add` it";
                let problem = Problem::Unrelated(Against::Ledger);
                return Err(error.refused(problem).hint(hint));
            }
            [_, Some(a), Some(b)] if a.serial > b.serial => Some(a),
            [_, ours, theirs] => theirs.or(ours),
        };
        merged.extend(entry.map(|entry| (id.clone(), entry.clone())));
    }
    Ok(merged)
}

pub fn parse(text: &str) -> Result<Entries> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    #[derive(Deserialize)]
    struct Document {
        version: u32,
        stacks: Option<BTreeMap<String, BTreeMap<String, Entry>>>,
    }

    if sops::has_conflict_markers(text) {
        let error = error!("{FILE} has git conflict markers").corrupt();
        return Err(error.hint("run `tgstate merge`"));
    }
    let is_newer = |header: Header| header.version > NEWEST_VERSION;
    let stacks = match yaml::parse::<Document>(text) {
        Ok(read) if (1..=NEWEST_VERSION).contains(&read.version) => read.stacks.unwrap_or_default(),
        Err(error) if !yaml::parse(text).is_ok_and(is_newer) => {
            let error = error.within(FILE).corrupt();
            return Err(error.hint("restore the file from git"));
        }
        _ => return Err(Error::newer_format(FILE)),
    };
    let mut entries = Entries::new();
    for (stack, workspaces) in stacks {
        for (workspace, mut entry) in workspaces {
            entry.address = entry.address.in_workspace(&workspace);
            for former in &mut entry.formerly {
                former.address = former.address.in_workspace(&workspace);
            }
            entries.insert(StateId::new(&stack, &workspace), entry);
        }
    }
    Ok(entries)
}

fn version(entries: &Entries) -> u32 {
    let mut addresses = entries.values().flat_map(Entry::addresses);
    1 + u32::from(addresses.any(Address::has_own_server))
}

fn render(entries: &Entries) -> String {
    let version = version(entries);
    let mut text = format!(
        "# Written by tgstate; commit it. It holds no secret.\nversion: {version}\nstacks:\n"
    );
    let mut stack = None;
    for (id, entry) in entries {
        // A blank line between stacks keeps git from seeing changes to neighbours as one.
        if stack.replace(&id.stack) != Some(&id.stack) {
            text += &format!("\n  {}:\n", scalar(&id.stack));
        }
        text += &format!("    {}:\n", scalar(&id.workspace));
        for (key, value) in json!(entry.address).as_object().into_iter().flatten() {
            let value = scalar(value.as_str().unwrap_or_default());
            text += &format!("      {key}: {value}\n");
        }
        let (lineage, serial) = (json!(entry.lineage), entry.serial);
        text += &format!("      lineage: {lineage}\n      serial: {serial}\n");
        if !entry.formerly.is_empty() {
            text += &format!("      formerly: {}\n", json!(entry.formerly));
        }
    }
    text
}

fn scalar(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte);
    let is_word = ["null", "true", "false", "yes", "no", "on", "off", "y", "n"].contains(&text);
    if text.starts_with(char::is_lowercase) && text.bytes().all(is_plain) && !is_word {
        return text.into();
    }
    Value::from(text).to_string()
}
