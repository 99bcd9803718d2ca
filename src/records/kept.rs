//! Kept copies: whatever a write displaced or a migration retired, in the clone's private folder.
//!
//! Each is an ordinary SOPS file, or a private plaintext where nobody is configured to encrypt to. Its name is
//! `WORKSPACE@MILLISECONDS-REASON-LINEAGE-ID`. Copies are counted within a lineage, so its last is never evicted.

use std::path::PathBuf;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::checkout::{Checkout, short_hash};
use crate::error::Result;
use crate::fs;
use crate::model::StateId;
use crate::notice::debug;
use crate::state::Id;

/// How many of the copies that have a descendant stay, for each workspace and lineage.
const COPIES: usize = 20;

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Reason {
    /// A later version has its work.
    Advanced,
    /// It may be the only copy of that work, and is never evicted.
    Overridden,
}

pub struct KeptCopy {
    pub path: PathBuf,
    pub milliseconds: i64,
    /// The reason and the lineage.
    series: String,
    pub id: String,
}

/// The copies of one state.
pub struct KeptCopies {
    dir: PathBuf,
    prefix: String,
}

impl KeptCopies {
    pub fn of(checkout: &Checkout, id: &StateId) -> Self {
        let stack = checkout.path(&id.stack);
        let name: String = fs::name(&stack).chars().take(40).collect();
        let hash = short_hash(&checkout.clone_wide(&stack), 6);
        let dir = checkout.clone_dir().join(format!("kept-v1/{name}-{hash}"));
        let prefix = format!("{}@", utf8_percent_encode(&id.workspace, NON_ALPHANUMERIC));
        Self { dir, prefix }
    }

    /// A copy that stock sops has rounded gets an id of its own, so that it never replaces the exact one.
    pub fn id(id: Id, rounded: bool) -> String {
        format!("{id}{}", if rounded { "r" } else { "" })
    }

    /// Newest first.
    pub fn list(&self) -> Result<Vec<KeptCopy>> {
        let parse = |path: PathBuf| {
            let name = fs::name(&path).strip_prefix(&self.prefix)?;
            let (stem, _) = name.split_once('.')?;
            let (time, rest) = stem.split_once('-')?;
            let (series, id) = rest.rsplit_once('-')?;
            Some(KeptCopy {
                milliseconds: time.parse().ok()?,
                series: series.into(),
                id: id.into(),
                path,
            })
        };
        let files = fs::list(&self.dir)?;
        Ok(files.into_iter().rev().filter_map(parse).collect())
    }

    pub fn has(&self, id: Id) -> Result<bool> {
        let id = id.to_string();
        Ok(self.list()?.iter().any(|kept| kept.id.starts_with(&id)))
    }

    pub fn store(
        &self,
        lineage: &str,
        id: &str,
        text: &str,
        encrypted: bool,
        reason: Reason,
    ) -> Result<()> {
        let mut earlier = self.list()?;
        let series = format!("{reason}-{}", short_hash(lineage, 4));
        // The order must hold even if the clock goes back.
        let last = earlier.first().map_or(0, |last| last.milliseconds);
        let time = jiff::Timestamp::now().as_millisecond().max(last + 1);
        let suffix = if encrypted { ".enc" } else { "" };
        let name = format!("{}{time:013}-{series}-{id}.tfstate{suffix}", self.prefix);
        let path = self.dir.join(name);
        fs::create_dirs(&self.dir, 0o700)?;
        fs::write(&path, text, fs::PRIVATE)?;
        debug!("kept {}", path.display());
        earlier.retain(|kept| kept.series == series);
        let (same, others): (Vec<_>, Vec<_>) = earlier.iter().partition(|kept| kept.id == id);
        let spared = if reason == Reason::Advanced {
            COPIES - 1
        } else {
            others.len()
        };
        for kept in same.iter().chain(others.iter().skip(spared)) {
            fs::remove(&kept.path)?;
        }
        Ok(())
    }
}
