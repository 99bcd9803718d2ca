//! Reading and changing what one address holds. Each kind of address has a file here, and a line in [`open`].
//!
//! A backend judges nothing. Only a transaction calls `write` and `remove`, once it has.

mod databases;
mod encrypted;
mod plaintext;
mod row;

use std::path::Path;

pub use databases::{Databases, Variables};
pub use row::extend_history;

use crate::checkout::Checkout;
use crate::error::{Error, Kind, Result, error};
use crate::git::Revision;
use crate::model::{Address, Found, Version};
use crate::records::{Base, Encryption, KeptCopies, Reason, Reencrypt};
use crate::sops::Decrypted;
use crate::stack::Target;
use crate::state::Verdict;
use crate::{engine, fs};

pub trait Backend<'a> {
    /// With `to_write`, engines are kept out from here on, or else `write` and `remove` notice what they did.
    fn read(&mut self, to_write: bool) -> Result<Found>;

    /// Whoever holds the engines' lock.
    fn holder(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// The workspaces that have a state beside this one, where the address tells.
    fn workspaces(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Its versions so far, newest first. Listing them decrypts nothing.
    fn history(&self) -> Result<Vec<HistoryEntry<'a>>>;

    /// Fails where `write` would, and tells whether there is anything to write. Changes nothing.
    fn plan(&mut self, write: &Write) -> Result<bool>;

    /// Replaces `write.old` durably and reads the result back, calling `keep` before anything is displaced.
    /// Returns what is stored, or `None` if that is still the old state.
    fn write(&mut self, write: &Write, keep: KeepOld<'_>) -> Result<Option<Version>>;

    /// Removes what was `seen`.
    fn remove(&mut self, seen: &Found) -> Result<()>;
}

pub type KeepOld<'a> = &'a (dyn Fn() -> Result<()> + Sync);

pub fn open<'a>(stores: Stores<'a>, address: &Address) -> Box<dyn Backend<'a> + 'a> {
    match address {
        Address::Encrypted { path } => Box::new(encrypted::EncryptedFile::new(stores, path)),
        Address::Plaintext { path } => Box::new(plaintext::PlaintextFile::new(stores, path)),
        Address::Row(row) => Box::new(row::PostgresRow::new(stores, row)),
    }
}

/// A write that has been judged.
pub struct Write {
    pub old: Found,
    pub new: Version,
    pub verdict: Verdict,
    /// Whether the user has asked for `old` to be dropped.
    pub overrides: bool,
    pub reencrypt: Reencrypt,
}

impl Write {
    /// The old state, if the new one is the same.
    fn unchanged(&self) -> Option<&Version> {
        let is_same = self.verdict == Verdict::Same;
        if is_same { self.old.version() } else { None }
    }

    /// The old file, if the new one may go on with its data key.
    fn key_source(&self) -> Option<&Decrypted> {
        if self.reencrypt == Reencrypt::Rekey {
            return None;
        }
        self.old.version()?.encrypted.as_deref()
    }
}

pub struct HistoryEntry<'a> {
    /// What `--from` takes.
    pub id: String,
    pub source: HistorySource,
    /// When the source took the version, in Unix seconds.
    pub time: i64,
    pub author: Option<String>,
    /// Whether it is what the address holds now.
    pub live: bool,
    /// Takes the label to give it.
    pub load: Box<Load<'a>>,
}

type Load<'a> = dyn Fn(&str) -> Result<Version> + Sync + 'a;

#[derive(Clone, Copy, PartialEq, serde::Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum HistorySource {
    Git,
    Postgres,
    Kept,
}

/// What the backends work with, for one state.
#[derive(Clone, Copy)]
pub struct Stores<'a> {
    pub checkout: &'a Checkout,
    pub encryption: &'a Encryption,
    pub databases: &'a Databases,
    pub target: &'a Target,
}

impl<'a> Stores<'a> {
    pub fn base(self, plaintext: &Path) -> Base {
        Base::of(self.checkout, &self.target.id, plaintext)
    }

    pub fn kept(self) -> KeptCopies {
        KeptCopies::of(self.checkout, &self.target.id)
    }

    pub fn keep(self, version: &Version, reason: Reason) -> Result<()> {
        if version.is_placeholder() {
            return Ok(());
        }
        let copy = self.encryption.encrypt_copy(self.target, version);
        let failure = format!("cannot keep a copy of {}", version.label);
        let copy = copy.map_err(|error| error.within(failure))?;
        let (id, kept) = (KeptCopies::id(copy.id(), copy.rounded), self.kept());
        let text = copy.ciphertext().unwrap_or(copy.text());
        kept.store(&copy.lineage, &id, text, copy.encrypted.is_some(), reason)
    }

    /// Keeps a plaintext and its backups from git and from other users.
    pub fn make_private(self, plaintext: &Path) -> Result<()> {
        self.checkout.ensure_ignored(plaintext)?;
        for backup in engine::backups(plaintext)? {
            fs::make_private(&backup)?;
        }
        fs::make_private(plaintext)
    }

    /// Makes sense of the text that an address holds.
    pub fn interpret(self, address: &Address, text: Option<String>) -> Result<Found> {
        let label = address.to_string();
        let mut version = match text {
            None => return Ok(Found::Nothing),
            Some(text) if text.is_empty() => return Ok(Found::Empty(label)),
            Some(text) if address.is_encrypted() => self.encryption.decrypt_stored(text, &label)?,
            Some(text) => self.encryption.parse(text, false, &label)?,
        };
        if *address == self.target.address && address.is_encrypted() {
            version.label = "the encrypted state".into();
        } else if self.target.is_plaintext(address) {
            version.label = "the plaintext".into();
        }
        version.address = Some(address.clone());
        Ok(Found::State(version.into()))
    }

    /// The committed versions of a file.
    fn commits(self, file: &Path) -> Result<Vec<HistoryEntry<'a>>> {
        let git = self.checkout.git_of(file);
        let Some(git) = git.filter(|git| git.resolve("HEAD").is_some()) else {
            return Ok(Vec::new());
        };
        // A rename or a merge shows a version again; it dates from its first commit.
        let mut first_commits = indexmap::IndexMap::new();
        for revision in git.log("HEAD", file, true)?.into_iter().rev() {
            let blob = revision.blob.clone();
            first_commits.entry(blob).or_insert(revision);
        }
        let encryption = self.encryption;
        let entry = |revision: Revision| HistoryEntry {
            id: format!("git-{:.12}", revision.commit),
            source: HistorySource::Git,
            time: revision.time,
            author: Some(revision.author),
            live: false,
            load: Box::new(move |label| encryption.open_stored(git.blob(&revision.blob)?, label)),
        };
        Ok(first_commits.into_values().rev().map(entry).collect())
    }

    /// Removes one of a local state's two files. Its base, and its workspace's folder, go with the last.
    fn remove_file(self, plaintext: &Path, remove: impl FnOnce() -> Result<()>) -> Result<()> {
        if fs::present(plaintext) && fs::present(&fs::with_suffix(plaintext, ".enc")) {
            return remove();
        }
        self.base(plaintext).remove()?;
        remove()?;
        // To the engines, an empty folder is still a workspace.
        let (id, dir) = (&self.target.id, fs::parent(plaintext));
        if !id.is_default() && fs::name(dir) == id.workspace {
            let _ = std::fs::remove_dir(dir);
        }
        Ok(())
    }
}

pub fn changed(address: &Address) -> Error {
    let error = error!("{address} changed meanwhile, and was left");
    error.kind(Kind::Changed).hint("run the command again")
}
