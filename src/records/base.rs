//! A plaintext's base: the version that it was last decrypted from or encrypted to.
//!
//! The file is one line of JSON, then that version's ciphertext. A kill must neither invent ancestry nor lose it:
//! - `encrypt` records the base first, since the plaintext already is that version;
//! - `decrypt` first writes a `.next` base that names the new plaintext's inode. Engines write in place, so that base
//!   counts exactly when the plaintext has that inode.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::encryption::AncestryRecord;
use super::{Encryption, KeptCopies, Reason};
use crate::checkout::{Checkout, short_hash};
use crate::error::{Context, Result};
use crate::fs::{self, Staged};
use crate::model::{StateId, Version};

use crate::state::{Provenance, State, VersionId};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    lineage: String,
    serial: u64,
    rounded: bool,
    inode: Option<u64>,
    #[serde(flatten)]
    ancestry: AncestryRecord,
}

impl Header {
    fn read(path: &Path) -> Option<Self> {
        let (file, mut line) = (fs::open(path).ok()??, String::new());
        let mut reader = BufReader::new(file.take(1 << 20));
        reader.read_line(&mut line).ok()?;
        let header: Self = serde_json::from_str(&line).ok()?;
        (header.format == FORMAT).then_some(header)
    }

    fn version_id(&self) -> VersionId {
        VersionId(self.serial, self.ancestry.id)
    }

    /// Whether a state is this base or descends from it.
    fn leads_to(&self, state: &State) -> bool {
        state.ancestry.ancestors.contains(&self.version_id())
            || state.serial == self.serial && state.id() == self.ancestry.id
    }
}

pub struct Base {
    plaintext: PathBuf,
    path: PathBuf,
    next: PathBuf,
    kept: KeptCopies,
}

impl Base {
    pub fn of(checkout: &Checkout, id: &StateId, plaintext: &Path) -> Self {
        let name = short_hash(&checkout.clone_wide(plaintext), 12);
        let path = checkout.private_dir().join("bases").join(name);
        Self {
            plaintext: plaintext.to_owned(),
            next: path.with_extension("next"),
            path,
            kept: KeptCopies::of(checkout, id),
        }
    }

    /// The header that counts, and its file.
    fn current(&self) -> Option<(Header, &Path)> {
        let inode = self.plaintext.metadata().ok().map(|meta| meta.ino());
        if let Some(next) =
            Header::read(&self.next).filter(|next| inode.is_some() && inode == next.inode)
        {
            return Some((next, &self.next));
        }
        Some((Header::read(&self.path)?, &self.path))
    }

    pub fn version(&self, encryption: &Encryption) -> Option<Version> {
        let text = ciphertext(self.current()?.1).ok()?;
        let label = "the version last used in this work tree";
        encryption.decrypt_stored(text, label).ok()
    }

    /// The same, unless `stored` is known to be it or to descend from it, or is of another lineage.
    pub fn unless_before(&self, stored: &State, encryption: &Encryption) -> Option<Version> {
        let (header, _) = self.current()?;
        if header.lineage != stored.lineage || header.leads_to(stored) {
            return None;
        }
        self.version(encryption)
    }

    /// Whether the plaintext was decrypted from exactly this file, and has not fallen behind it. That takes no key.
    pub fn connects(&self, encrypted: &Path, plaintext: &State) -> bool {
        let Some((header, file)) = self.current() else {
            return false;
        };
        let is_later = header.lineage == plaintext.lineage && header.serial < plaintext.serial;
        (is_later || header.leads_to(plaintext))
            && ciphertext(file).map(Some) == fs::read_text(encrypted, fs::STATE_LIMIT)
    }

    /// Gives the plaintext its ancestry. One that is older than its base was put there by hand, and has none.
    pub fn give_ancestry(&self, state: &mut State) {
        let header = self.current().map(|(header, _)| header);
        let Some(base) = header.filter(|base| base.lineage == state.lineage) else {
            return;
        };
        if base.leads_to(state) {
            state.ancestry.ancestors = base.ancestry.ancestors;
            state.ancestry.provenance = Provenance::Stored;
        } else if state.serial >= base.serial {
            let ancestry = &mut state.ancestry;
            ancestry.add_parent(base.version_id(), &base.ancestry.ancestors);
            state.ancestry.provenance = Provenance::Edited;
        }
    }

    /// Makes an encrypted version the base of a plaintext that already is that version.
    pub fn record(&self, version: &Version) -> Result<()> {
        let is_recorded = self.finish_update()?.is_some_and(|base| {
            base.version_id() == version.version_id()
                && base.ancestry.ancestors.len() >= version.ancestry.ancestors.len()
        });
        if is_recorded {
            return Ok(());
        }
        self.write(version, None)
    }

    /// Makes a version the base of the plaintext with this inode, from the instant that it is published.
    pub fn prepare(&self, version: &Version, inode: u64) -> Result<()> {
        let is_same = |base: Header| {
            base.version_id() == version.version_id()
                && base.ancestry.ancestors.len() == version.ancestry.ancestors.len()
        };
        if self.finish_update()?.is_some_and(is_same)
            && ciphertext(&self.path).ok().as_deref() == version.ciphertext()
        {
            return Ok(());
        }
        self.write(version, Some(inode))
    }

    /// Finishes or undoes what `prepare` began.
    pub fn finish(&self) -> Result<()> {
        self.finish_update().map(drop)
    }

    fn finish_update(&self) -> Result<Option<Header>> {
        let current = self.current();
        match &current {
            Some((_, file)) if *file == self.next => Staged::promote(&self.next, &self.path)?,
            _ => fs::remove(&self.next)?,
        }
        Ok(current.map(|(header, _)| header))
    }

    fn write(&self, version: &Version, inode: Option<u64>) -> Result<()> {
        let Some(ciphertext) = version.ciphertext() else {
            return self.remove();
        };
        if let Some(old) = Header::read(&self.path).filter(|old| !old.leads_to(version)) {
            self.keep(&old)?;
        }
        let header = Header {
            format: FORMAT,
            lineage: version.lineage.clone(),
            serial: version.serial,
            rounded: version.rounded,
            inode,
            ancestry: AncestryRecord::of(version),
        };
        let header = serde_json::to_string(&header).context("cannot write a base")? + "\n";
        let path = inode.map_or(&self.path, |_| &self.next);
        fs::create_dirs(fs::parent(path), 0o700)?;
        let parts = [header.as_bytes(), ciphertext.as_bytes()];
        Staged::new(path, &parts, fs::PRIVATE)?.replace()
    }

    /// Turns the base of a state that has left this place into a kept copy.
    pub fn remove(&self) -> Result<()> {
        let Some(header) = self.finish_update()? else {
            return Ok(());
        };
        self.keep(&header)?;
        fs::remove(&self.path)
    }

    fn keep(&self, header: &Header) -> Result<()> {
        if self.kept.has(header.ancestry.id)? {
            return Ok(());
        }
        let id = KeptCopies::id(header.ancestry.id, header.rounded);
        let (kept, text) = (&self.kept, ciphertext(&self.path)?);
        kept.store(&header.lineage, &id, &text, true, Reason::Overridden)
    }
}

fn ciphertext(file: &Path) -> Result<String> {
    let mut text = fs::read_text(file, 2 * fs::STATE_LIMIT)?.unwrap_or_default();
    text.drain(..text.find('\n').map_or(0, |end| end + 1));
    Ok(text)
}
