//! The committed record of where each state lives, its lineage and its lowest acceptable serial.
//!
//! Changes wait in memory and are saved together, onto whatever the file holds by then.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::error::{Result, error};
use crate::state::LineageSerial;
use crate::threads::lock;
use crate::{fs, sops, yaml};

pub const FILE: &str = ".tgstate.ledger.yaml";
const VERSION: u32 = 1;
const SIZE_LIMIT: u64 = 64 << 20;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "backend", rename_all = "lowercase")]
pub enum Location {
    /// The plaintext's path.
    Local {
        path: String,
    },
    Pg {
        schema: String,
        table: String,
    },
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub location: Location,
    pub lineage: String,
    pub serial: u64,
    /// Earlier homes that the settings would not lead to, oldest first.
    #[serde(default)]
    pub formerly: Vec<Former>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Former {
    pub stack: String,
    #[serde(flatten)]
    pub location: Location,
    /// Until this is set, a copy may still lie there.
    pub retired: bool,
}

impl Entry {
    pub fn lineage_serial(&self) -> LineageSerial {
        LineageSerial {
            lineage: self.lineage.clone(),
            serial: self.serial,
        }
    }
}

/// By stack, then by workspace.
pub type Entries = BTreeMap<String, BTreeMap<String, Entry>>;

#[derive(Clone)]
pub(super) enum Edit {
    /// Yields to an entry that another process has made meanwhile.
    Enter(Entry),
    Set(Entry),
    Remove,
}

type Change = (String, String, Edit);
/// Tells whether the file has changed: inode, size and change time.
type Stamp = Option<(u64, u64, i64, i64)>;

pub struct Ledger {
    pub path: PathBuf,
    cached: Mutex<Option<(Stamp, Result<Arc<Entries>>)>>,
    pending: Mutex<Vec<Change>>,
    saving: Mutex<()>,
}

impl Ledger {
    pub(super) fn new(root: &Path) -> Self {
        let (cached, pending, saving) = Default::default();
        Self {
            path: root.join(FILE),
            cached,
            pending,
            saving,
        }
    }

    fn stamp(&self) -> Stamp {
        self.path
            .metadata()
            .ok()
            .map(|meta| (meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec()))
    }

    /// The entries that the file has now.
    pub fn saved(&self) -> Result<Arc<Entries>> {
        let mut cached = lock(&self.cached);
        let stamp = self.stamp();
        cached.take_if(|(known, _)| *known != stamp);
        let read = || {
            fs::read_text(&self.path, SIZE_LIMIT)?
                .map_or(Ok(Entries::new()), |text| parse(&text))
                .map(Arc::new)
        };
        cached.get_or_insert_with(|| (stamp, read())).1.clone()
    }

    pub fn entry(&self, stack: &str, workspace: &str) -> Result<Option<Entry>> {
        // Taken first, since a save moves changes from the list to the file.
        let edits: Vec<_> = lock(&self.pending)
            .iter()
            .filter(|change| change.0 == stack && change.1 == workspace)
            .cloned()
            .collect();
        let saved = self
            .saved()?
            .get(stack)
            .and_then(|workspaces| workspaces.get(workspace))
            .cloned();
        Ok(edits
            .into_iter()
            .fold(saved, |entry, (.., edit)| edit.apply(entry)))
    }

    pub(super) fn change(&self, stack: &str, workspace: &str, edit: Edit) {
        lock(&self.pending).push((stack.into(), workspace.into(), edit));
    }

    /// Threads that arrive during one save share the next.
    pub(super) fn save<G>(&self, exclude_others: impl FnOnce() -> Result<G>) -> Result<()> {
        let _saving = lock(&self.saving);
        let changes = lock(&self.pending).clone();
        if changes.is_empty() {
            return Ok(());
        }
        let _guard = exclude_others()?;
        let saved = self.saved()?;
        let mut entries = Entries::clone(&saved);
        for (stack, workspace, edit) in changes.iter().cloned() {
            let workspaces = entries.entry(stack).or_default();
            let entry = edit.apply(workspaces.remove(&workspace));
            workspaces.extend(entry.map(|entry| (workspace, entry)));
        }
        entries.retain(|_, workspaces| !workspaces.is_empty());
        if entries != *saved {
            self.replace(entries)?;
        }
        lock(&self.pending).drain(..changes.len());
        Ok(())
    }

    fn replace(&self, entries: Entries) -> Result<()> {
        let mut staged = fs::Staged::new(&self.path, &[render(&entries).as_bytes()], fs::SHARED)?;
        let mut cached = lock(&self.cached);
        staged.replace()?;
        drop(staged);
        *cached = Some((self.stamp(), Ok(Arc::new(entries))));
        Ok(())
    }

    /// Merges the base, ours and theirs of a git conflict. Where both changed an entry, the higher serial stands.
    pub fn resolve(&self, texts: [Option<String>; 3], dry_run: bool) -> Result<()> {
        let [base, ours, theirs] =
            texts.map(|text| text.map_or(Ok(Entries::new()), |text| parse(&text)));
        let (sides, mut merged) = ([base?, ours?, theirs?], Entries::new());
        for (stack, workspace) in sides[1..]
            .iter()
            .flatten()
            .flat_map(|(stack, all)| all.keys().map(move |name| (stack, name)))
        {
            let entry = match sides
                .each_ref()
                .map(|side| side.get(stack).and_then(|all| all.get(workspace)))
            {
                [base, ours, theirs] if ours == base => theirs,
                [base, ours, theirs] if theirs == base => ours,
                [_, Some(ours), Some(theirs)]
                    if ours.lineage != theirs.lineage || ours.location != theirs.location =>
                {
                    return Err(error!(
                        "{FILE}: the two sides give {stack} different lineages or locations"
                    )
                    .refused("unrelated")
                    .hint("edit the file to keep the right entry, and `git add` it"));
                }
                [_, ours, theirs] => ours
                    .into_iter()
                    .chain(theirs)
                    .max_by_key(|entry| entry.serial),
            };
            if let Some(entry) = entry {
                merged
                    .entry(stack.clone())
                    .or_default()
                    .insert(workspace.clone(), entry.clone());
            }
        }
        if dry_run {
            *lock(&self.cached) = Some((self.stamp(), Ok(Arc::new(merged))));
            return Ok(());
        }
        self.replace(merged)
    }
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

pub(super) fn parse(text: &str) -> Result<Entries> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    #[derive(Deserialize)]
    struct File {
        version: u32,
        stacks: Option<Entries>,
    }
    if sops::has_conflict_markers(text) {
        return Err(error!("{FILE} has git conflict markers")
            .corrupt()
            .hint("run `tgstate merge`"));
    }
    match yaml::parse::<File>(text) {
        Ok(File {
            version: VERSION,
            stacks,
        }) => Ok(stacks.unwrap_or_default()),
        Err(error) if !yaml::parse::<Header>(text).is_ok_and(|header| header.version > VERSION) => {
            Err(error
                .within(FILE)
                .corrupt()
                .hint("restore the file from git"))
        }
        _ => {
            Err(error!("{FILE} has a newer format than this tgstate reads").hint("upgrade tgstate"))
        }
    }
}

/// A blank line between stacks keeps git from seeing changes to neighbours as one.
fn render(entries: &Entries) -> String {
    let scalar = |text: &str| {
        let plain = text.starts_with(|c: char| c.is_ascii_lowercase())
            && text
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
            && !["null", "true", "false", "yes", "no", "on", "off", "y", "n"].contains(&text);
        if plain {
            text.into()
        } else {
            json!(text).to_string()
        }
    };
    let mut text = format!(
        "# Written by tgstate; commit it. It holds no secret.\nversion: {VERSION}\nstacks:\n"
    );
    for (stack, workspaces) in entries {
        let _ = writeln!(text, "\n  {}:", scalar(stack));
        for (workspace, entry) in workspaces {
            let location = match &entry.location {
                Location::Local { path } => format!("local\n      path: {}", scalar(path)),
                Location::Pg { schema, table } => {
                    format!(
                        "pg\n      schema: {}\n      table: {}",
                        scalar(schema),
                        scalar(table)
                    )
                }
            };
            let _ = writeln!(
                text,
                "    {}:\n      backend: {location}",
                scalar(workspace)
            );
            let _ = writeln!(
                text,
                "      lineage: {}\n      serial: {}",
                json!(entry.lineage),
                entry.serial
            );
            if !entry.formerly.is_empty() {
                let _ = writeln!(text, "      formerly: {}", json!(entry.formerly));
            }
        }
    }
    text
}
