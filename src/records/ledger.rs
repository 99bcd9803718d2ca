//! The committed record of where each state lives, its lineage and its lowest acceptable serial.
//!
//! Changes wait in memory and are saved together, onto whatever the file holds by then.

use std::collections::{BTreeMap, HashMap};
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
use crate::state::merge::Side;
use crate::threads::lock;
use crate::{fs, sops, yaml};

pub const FILE: &str = ".tgstate.ledger.yaml";
/// Version 2 adds `server` and variants. A ledger with neither is written as version 1, which every release reads.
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

/// The states of a folder's variants.
pub fn of_variants<'a>(
    all: &'a Entries,
    folder: &'a str,
) -> impl Iterator<Item = (&'a StateId, &'a Entry)> {
    let range =
        all.range(StateId::new(&format!("{folder}@"), "")..StateId::new(&format!("{folder}A"), ""));
    range.filter(move |(id, _)| id.folder() == folder)
}

/// The states of a folder: its own, and those of its variants.
pub fn of_folder<'a>(
    all: &'a Entries,
    folder: &'a str,
) -> impl Iterator<Item = (&'a StateId, &'a Entry)> {
    of_stack(all, folder).chain(of_variants(all, folder))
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

/// The file as it was last read, and what has been parsed of it.
#[derive(Default)]
struct Read {
    stamp: Stamp,
    text: String,
    whole: Option<Result<Arc<Entries>>>,
    excerpts: HashMap<String, Option<Arc<Entries>>>,
}

impl Read {
    fn of(stamp: Stamp, entries: Result<Entries>) -> Self {
        Self {
            stamp,
            whole: Some(entries.map(Arc::new)),
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct Ledger {
    pub path: PathBuf,
    /// Whether the command is about a few states, so that its time should not grow with the others.
    in_excerpts: bool,
    cached: Mutex<Option<Read>>,
    pending: Mutex<BTreeMap<StateId, Edit>>,
    saving: Mutex<()>,
}

impl Ledger {
    pub fn new(root: &Path, in_excerpts: bool) -> Self {
        Self {
            path: root.join(FILE),
            in_excerpts,
            ..Self::default()
        }
    }

    fn stamp(&self) -> Stamp {
        let meta = self.path.metadata().ok()?;
        Some((meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec()))
    }

    fn with_file<T>(&self, work: impl FnOnce(&mut Read) -> T) -> T {
        let mut cached = lock(&self.cached);
        let stamp = self.stamp();
        cached.take_if(|read| read.stamp != stamp);
        work(
            cached.get_or_insert_with(|| match fs::read_text(&self.path, SIZE_LIMIT) {
                Ok(Some(text)) => Read {
                    stamp,
                    text,
                    ..Read::default()
                },
                absent => Read::of(stamp, absent.map(|_| Entries::new())),
            }),
        )
    }

    /// The entries that the file has now.
    pub fn saved(&self) -> Result<Arc<Entries>> {
        self.with_file(|read| {
            read.whole
                .get_or_insert_with(|| parse(&read.text).map(Arc::new))
                .clone()
        })
    }

    /// At least those of the stacks that have this name, path or place.
    pub fn about(&self, word: &str) -> Result<Arc<Entries>> {
        let excerpt = self.with_file(|read| {
            if !self.in_excerpts || read.whole.is_some() {
                return None;
            }
            let parsed = || parse(&excerpt(&read.text, word)?).ok().map(Arc::new);
            read.excerpts
                .entry(word.into())
                .or_insert_with(parsed)
                .clone()
        });
        excerpt.map_or_else(|| self.saved(), Ok)
    }

    /// The states that are at an address.
    pub fn at(&self, address: &Address) -> Result<Vec<StateId>> {
        let word = match (address.as_row(), address.path()) {
            (Some(row), _) if row.table.name == "states" => row.table.schema.clone(),
            (Some(row), _) => row.table.name.clone(),
            (None, path) => path.unwrap_or(&self.path).to_string_lossy().into(),
        };
        let entries = self.about(&word)?;
        let found = entries
            .iter()
            .filter(|(_, entry)| entry.address == *address);
        Ok(found.map(|(id, _)| id.clone()).collect())
    }

    pub fn entry(&self, id: &StateId) -> Result<Option<Entry>> {
        // Taken first, since a save moves changes from memory to the file.
        let edit = lock(&self.pending).get(id).cloned();
        let saved = self.about(id.folder())?.get(id).cloned();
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
            warning!(
                "{FILE} now names a server or a variant, so everyone who uses it needs this release"
            );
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
        *cached = Some(Read::of(self.stamp(), Ok(entries)));
        Ok(())
    }

    /// Goes on as if the file held these entries.
    pub fn assume(&self, entries: Entries) {
        *lock(&self.cached) = Some(Read::of(self.stamp(), Ok(entries)));
    }
}

/// Merges the sides of a git conflict. Where both changed an entry, the higher serial stands, and of two
/// lineages that of the side to `keep`.
pub fn merge(
    base: &Entries,
    ours: &Entries,
    theirs: &Entries,
    keep: Option<Side>,
) -> Result<Entries> {
    let mut merged = Entries::new();
    for id in ours.keys().chain(theirs.keys()) {
        let entry = match [base, ours, theirs].map(|side| side.get(id)) {
            [base, ours, theirs] if ours == base => theirs,
            [base, ours, theirs] if theirs == base => ours,
            [_, Some(a), Some(b)] if a.lineage != b.lineage && keep.is_some() => {
                Some(if keep == Some(Side::Ours) { a } else { b })
            }
            [_, Some(a), Some(b)] if a.lineage != b.lineage || a.address != b.address => {
                let error =
                    error!("{FILE}: the two sides give {id} different lineages or locations");
                let mut hint = "edit the file to keep the right entry, and `git add` it".to_owned();
                if a.lineage != b.lineage {
                    hint = keep_hint(id);
                }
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

/// For two first applies, which cannot be merged.
pub fn keep_hint(id: &StateId) -> String {
    format!(
        "{}, or `--keep theirs`; it lists what to import from the other",
        id.run("merge", "--keep ours")
    )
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

/// The head of the file, and the paragraph of each stack that has a word. `None` where only parsing it all can tell.
fn excerpt(text: &str, word: &str) -> Option<String> {
    use memchr::memmem::{find, find_iter, rfind};
    const BREAK: &[u8] = b"\n\n  ";
    let (bytes, mut end) = (text.as_bytes(), find(text.as_bytes(), BREAK)?);
    if !word.bytes().all(is_plain) || sops::has_conflict_markers(text) {
        return None;
    }
    // A blank line that someone has put inside a stack's entry parts nothing.
    let starts_stack = |at: &usize| {
        bytes
            .get(at + BREAK.len())
            .is_some_and(|byte| !b" #\n".contains(byte))
    };
    if !find_iter(bytes, BREAK).all(|at| starts_stack(&at)) {
        return None;
    }
    let mut excerpt = text[..end].to_owned();
    for at in find_iter(bytes, word) {
        if at >= end
            && !bytes
                .get(at + word.len())
                .is_some_and(|next| is_plain(*next))
        {
            let start = rfind(&bytes[..at], BREAK)?;
            end = find(&bytes[at..], BREAK).map_or(text.len(), |length| at + length);
            excerpt += &text[start..end];
        }
    }
    Some(excerpt)
}

fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_./".contains(&byte)
}

fn version(entries: &Entries) -> u32 {
    let mut addresses = entries.values().flat_map(Entry::addresses);
    let has_variant = entries.keys().any(|id| id.folder() != id.stack);
    1 + u32::from(has_variant || addresses.any(Address::has_own_server))
}

pub fn render(entries: &Entries) -> String {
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
    let is_word = ["null", "true", "false", "yes", "no", "on", "off", "y", "n"].contains(&text);
    if text.starts_with(char::is_lowercase) && text.bytes().all(is_plain) && !is_word {
        return text.into();
    }
    Value::from(text).to_string()
}
