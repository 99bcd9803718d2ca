//! Kept copies: whatever a write displaced or a migration retired, in the clone's private folder.
//!
//! Each is an ordinary SOPS file, or a private plaintext where nobody is configured to encrypt to. Its name is
//! `WORKSPACE@MILLISECONDS-REASON-LINEAGE-ID`. Copies are counted within a lineage, so its last is never evicted.

use std::path::PathBuf;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use super::{Slot, Version};
use crate::error::Result;
use crate::fs;
use crate::notice::debug;
use crate::state::Id;

/// How many copies stay for each workspace, lineage and reason.
const COPIES: usize = 20;

/// Daily writes are counted apart, so that they never push out what an override or a migration displaced.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    Advanced,
    Overridden,
}

pub(super) struct Identity<'a> {
    pub lineage: &'a str,
    pub id: Id,
    pub rounded: bool,
}

pub(super) struct Kept {
    pub path: PathBuf,
    pub milliseconds: i64,
    /// The reason and the lineage.
    series: String,
    /// With an `r` after it if stock sops had rounded the numbers, so that it never replaces the exact copy.
    pub id: String,
}

pub(super) fn short_hash(text: &str, bytes: usize) -> String {
    Sha256::digest(text)[..bytes]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

impl Slot<'_> {
    fn kept_dir(&self, stack: &str) -> PathBuf {
        let dir = fs::clean(&self.repo.root.join(stack));
        let name: String = fs::name(&dir).chars().take(40).collect();
        self.repo.private(true).join("kept-v1").join(format!(
            "{name}-{}",
            short_hash(&self.repo.clone_wide(&dir), 6)
        ))
    }

    fn kept_prefix(&self) -> String {
        format!(
            "{}@",
            utf8_percent_encode(&self.workspace, NON_ALPHANUMERIC)
        )
    }

    /// The copies made while the stack had this path, newest first.
    pub(super) fn kept(&self, stack: &str) -> Result<Vec<Kept>> {
        let prefix = self.kept_prefix();
        let parse = |path: PathBuf| {
            let (stem, _) = fs::name(&path).strip_prefix(&prefix)?.split_once('.')?;
            let ((time, _), (_, id)) = (stem.split_once('-')?, stem.rsplit_once('-')?);
            let series = stem.get(time.len()..stem.len() - id.len())?.into();
            Some(Kept {
                milliseconds: time.parse().ok()?,
                series,
                id: id.into(),
                path,
            })
        };
        Ok(fs::list(&self.kept_dir(stack))?
            .into_iter()
            .rev()
            .filter_map(parse)
            .collect())
    }

    pub(super) fn has_kept(&self, id: Id) -> Result<bool> {
        Ok(self
            .kept(&self.stack.path)?
            .iter()
            .any(|kept| kept.id.starts_with(&id.to_string())))
    }

    pub(super) fn keep(&self, version: &Version, reason: Reason) -> Result<()> {
        if version.is_placeholder() {
            return Ok(());
        }
        let sealed = match &version.sealed {
            Some(sealed) => Some(sealed.clone()),
            None => self.seal_copy(version).map_err(|error| {
                error.within(format_args!("cannot keep a copy of {}", version.label))
            })?,
        };
        let identity = Identity {
            lineage: &version.lineage,
            id: version.id(),
            rounded: version.rounded,
        };
        self.store_kept(
            &identity,
            sealed
                .as_ref()
                .map_or(version.text(), |sealed| &sealed.envelope.text),
            sealed.is_some(),
            reason,
        )
    }

    pub(super) fn store_kept(
        &self,
        identity: &Identity<'_>,
        text: &str,
        encrypted: bool,
        reason: Reason,
    ) -> Result<()> {
        let (dir, earlier) = (
            self.kept_dir(&self.stack.path),
            self.kept(&self.stack.path)?,
        );
        let reason = match reason {
            Reason::Advanced => "advanced",
            Reason::Overridden => "overridden",
        };
        let series = format!("-{reason}-{}-", short_hash(identity.lineage, 4));
        let id = format!("{}{}", identity.id, if identity.rounded { "r" } else { "" });
        // The order must hold even if the clock goes back.
        let time = jiff::Timestamp::now()
            .as_millisecond()
            .max(earlier.first().map_or(0, |last| last.milliseconds + 1));
        let path = dir.join(format!(
            "{}{time:013}{series}{id}.tfstate{}",
            self.kept_prefix(),
            if encrypted { ".enc" } else { "" }
        ));
        fs::create_dirs(&dir, 0o700)?;
        fs::write(&path, text, fs::PRIVATE)?;
        debug!("{}: kept {}", self.stack.path, self.repo.show(&path));
        let (twins, others): (Vec<_>, Vec<_>) = earlier
            .iter()
            .filter(|kept| kept.series == series)
            .partition(|kept| kept.id == id);
        twins
            .into_iter()
            .chain(others.into_iter().skip(COPIES - 1))
            .try_for_each(|kept| fs::remove(&kept.path))
    }
}
