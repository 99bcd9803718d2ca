//! A plaintext's base: the version that it was last decrypted from or encrypted to.
//!
//! The file is one line of JSON, then that version's ciphertext. A kill must neither invent descent nor lose it:
//! - `encrypt` records the base first, since the plaintext already is that version;
//! - `decrypt` first writes a `.next` base that names the new plaintext's inode. Engines write in place, so that base
//!   counts exactly when the plaintext has that inode.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::kept::{self, Reason};
use super::place::Note;
use super::{Slot, Version};
use crate::error::{Context, Result};
use crate::fs::{self, Staged};
use crate::state::{Provenance, Relation, State, Verdict, VersionId};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    lineage: String,
    serial: u64,
    rounded: bool,
    inode: Option<u64>,
    #[serde(flatten)]
    note: Note,
}

pub(super) struct Base {
    path: PathBuf,
    header: Header,
}

impl Base {
    fn read(path: PathBuf) -> Option<Self> {
        let mut line = String::new();
        BufReader::new(fs::open(&path).ok()??.take(1 << 20))
            .read_line(&mut line)
            .ok()?;
        serde_json::from_str(&line)
            .ok()
            .filter(|header: &Header| header.format == FORMAT)
            .map(|header| Self { path, header })
    }

    fn version_id(&self) -> VersionId {
        VersionId(self.header.serial, self.header.note.id)
    }

    /// Whether a state is this base or descends from it.
    fn leads_to(&self, state: &State) -> bool {
        state.ancestry.ancestors.contains(&self.version_id())
            || state.serial == self.header.serial && state.id() == self.header.note.id
    }

    fn ciphertext(&self) -> Result<String> {
        let mut text = fs::read_text(&self.path, 2 * fs::STATE_LIMIT)?.unwrap_or_default();
        text.drain(..text.find('\n').map_or(0, |end| end + 1));
        Ok(text)
    }
}

impl Slot<'_> {
    /// The paths of the base and of the next one.
    fn base_paths(&self, plaintext: &Path) -> (PathBuf, PathBuf) {
        let path = self
            .repo
            .private(false)
            .join("bases")
            .join(kept::short_hash(&self.repo.clone_wide(plaintext), 12));
        (path.clone(), path.with_extension("next"))
    }

    fn base(&self, plaintext: &Path) -> Option<Base> {
        let (path, next) = self.base_paths(plaintext);
        let published = |next: &Base| {
            plaintext
                .metadata()
                .is_ok_and(|meta| Some(meta.ino()) == next.header.inode)
        };
        Base::read(next)
            .filter(published)
            .or_else(|| Base::read(path))
    }

    pub fn base_version(&self, plaintext: &Path) -> Option<Version> {
        self.repo
            .parse(
                self.base(plaintext)?.ciphertext().ok()?,
                true,
                "the version last used in this work tree",
            )
            .ok()
    }

    /// Gives a plaintext its descent. One that is older than its base was put there by hand, and has none.
    pub(super) fn trace_from_base(&self, plaintext: &Path, state: &mut State) {
        let Some(base) = self
            .base(plaintext)
            .filter(|base| base.header.lineage == state.lineage)
        else {
            return;
        };
        if base.leads_to(state) {
            (state.ancestry.ancestors, state.ancestry.provenance) =
                (base.header.note.ancestors, Provenance::Stored);
        } else if state.serial >= base.header.serial {
            state
                .ancestry
                .add_parent(base.version_id(), &base.header.note.ancestors);
            state.ancestry.provenance = Provenance::Edited;
        }
    }

    /// With no plaintext, the base may be all that is left of work that `stored` is known to lack.
    pub fn unheeded_base(&self, stored: &Version) -> Option<(Verdict, Version)> {
        let plaintext = self.plaintext_path();
        self.base(&plaintext)
            .filter(|base| base.header.lineage == stored.lineage && !base.leads_to(stored))?;
        let base = self.base_version(&plaintext)?;
        match stored.relation_to(&base) {
            Relation::Diverged => Some((Verdict::Forked, base)),
            Relation::Ancestor => Some((Verdict::Behind, base)),
            Relation::Descendant | Relation::Unknown => None,
        }
    }

    /// Makes an encrypted version the base of a plaintext that already is that version.
    pub(super) fn record_base(&self, plaintext: &Path, version: &Version) -> Result<()> {
        let recorded = self.settle_base(plaintext)?.is_some_and(|base| {
            base.version_id() == version.version_id()
                && base.header.note.ancestors.len() >= version.ancestry.ancestors.len()
        });
        if recorded {
            Ok(())
        } else {
            self.write_base(plaintext, version, None)
        }
    }

    /// Makes a version the base of the plaintext with this inode, from the instant that it is published.
    pub(super) fn prepare_base(
        &self,
        plaintext: &Path,
        version: &Version,
        inode: u64,
    ) -> Result<()> {
        self.settle_base(plaintext)?;
        self.write_base(plaintext, version, Some(inode))
    }

    /// Finishes or undoes a change of base, and returns the base.
    pub(super) fn settle_base(&self, plaintext: &Path) -> Result<Option<Base>> {
        let (path, next) = self.base_paths(plaintext);
        match self.base(plaintext) {
            Some(base) if base.path == next => {
                Staged::promote(&next, &path).map(|()| Some(Base { path, ..base }))
            }
            base => fs::remove(&next).map(|()| base),
        }
    }

    fn write_base(&self, plaintext: &Path, version: &Version, inode: Option<u64>) -> Result<()> {
        let Some(sealed) = &version.sealed else {
            return self.drop_base(plaintext);
        };
        self.base(plaintext)
            .filter(|base| !base.leads_to(version))
            .map_or(Ok(()), |base| self.keep_base(&base))?;
        let (lineage, note) = (version.lineage.clone(), Note::of(version));
        let header = Header {
            format: FORMAT,
            lineage,
            serial: version.serial,
            rounded: version.rounded,
            inode,
            note,
        };
        let header = serde_json::to_string(&header).context("cannot write a base")? + "\n";
        let (path, next) = self.base_paths(plaintext);
        fs::create_dirs(fs::parent(&path), 0o700)?;
        Staged::new(
            if inode.is_some() { &next } else { &path },
            &[header.as_bytes(), sealed.envelope.text.as_bytes()],
            fs::PRIVATE,
        )?
        .replace()
    }

    /// Removes the base of a state that has left this place.
    pub(super) fn drop_base(&self, plaintext: &Path) -> Result<()> {
        let Some(base) = self.settle_base(plaintext)? else {
            return Ok(());
        };
        self.keep_base(&base)?;
        fs::remove(&base.path)
    }

    fn keep_base(&self, base: &Base) -> Result<()> {
        let Header {
            lineage,
            rounded,
            note,
            ..
        } = &base.header;
        if self.has_kept(note.id)? {
            return Ok(());
        }
        self.store_kept(
            &kept::Identity {
                lineage,
                id: note.id,
                rounded: *rounded,
            },
            &base.ciphertext()?,
            true,
            Reason::Overridden,
        )
    }
}
