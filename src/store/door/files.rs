//! The door's writes to encrypted files and plaintexts.

use std::path::Path;

use super::{Door, Intent, Receipt, keep};
use crate::error::Result;
use crate::fs::{self, Staged};
use crate::notice::warning;
use crate::state::Verdict;
use crate::store::kept::Reason;
use crate::store::{Found, Place, Refresh, Version, backups, refusal};
use crate::threads;

impl Door<'_> {
    pub(super) fn write_sealed(
        &mut self,
        path: &Path,
        incoming: &Version,
        intent: Intent,
    ) -> Result<Receipt> {
        let (slot, place) = (self.slot, Place::Sealed(path.to_owned()));
        if place == slot.sealed() {
            slot.check_reaches_git()?;
        }
        let found = self.read(&place).map_err(|error| {
            error.or_hint("nothing was written; restore the file from git, or move it away")
        })?;
        let (current, old) = (
            found.current(),
            found
                .current()
                .and_then(|current| current.sealed.as_deref()),
        );
        let verdict = self.admit(incoming, current, intent)?;
        let unchanged = current.filter(|_| verdict == Verdict::Same);
        let leave = |current: &Version| {
            if intent.from_plaintext && !self.dry_run() {
                slot.record_base(&slot.plaintext_path(), current)?;
            }
            Ok(Receipt::new(verdict, false, current.clone()))
        };
        if let (Some(current), Some(old)) = (unchanged, old)
            && (intent.refresh == Refresh::Never
                || intent.refresh == Refresh::Recipients && old.is_for(&slot.recipients()?))
        {
            return leave(current);
        }

        let mut next = unchanged
            .filter(|current| incoming.rounded && !current.rounded)
            .unwrap_or(incoming)
            .clone();
        match current.filter(|current| current.lineage == next.lineage) {
            Some(current) if unchanged.is_some() => {
                next.state.ancestry.inherit(&current.ancestry.ancestors)
            }
            Some(current) => next.state.add_parent(current),
            None => {}
        }
        let Some(key) = slot.key_for(old, intent.refresh)? else {
            return Ok(Receipt::new(verdict, true, next));
        };
        // With Vault still down, the best key to be had may be the one that the file has.
        if let (Some(current), Some(old), Refresh::Recipients) = (unchanged, old, intent.refresh)
            && old.is_for(&key.recipients())
        {
            return leave(current);
        }
        let stored = Version {
            file: Some(path.to_owned()),
            ..slot.seal_over(&next, current, &key)?
        };
        let text = stored
            .sealed
            .as_ref()
            .map_or("", |sealed| &sealed.envelope.text);
        let record = || {
            keep(slot, current, intent.overrides(verdict))?;
            if intent.from_plaintext {
                slot.record_base(&slot.plaintext_path(), &stored)
            } else {
                Ok(())
            }
        };
        let (mut staged, ()) =
            threads::both(|| Staged::new(path, &[text.as_bytes()], fs::SHARED), record)?;
        staged.replace()?;
        Ok(Receipt::new(verdict, true, stored))
    }

    pub(super) fn write_plain(
        &mut self,
        path: &Path,
        incoming: &Version,
        intent: Intent,
    ) -> Result<Receipt> {
        let slot = self.slot;
        let found = self.read(&Place::Plain(path.to_owned()));
        let found = found.map_err(|error| {
            error.or_hint("nothing was written; move the file away if it holds nothing of value")
        })?;
        let verdict = self.admit(incoming, found.current(), intent)?;
        match found
            .current()
            .is_none()
            .then(|| slot.unheeded_base(incoming))
            .flatten()
        {
            Some((Verdict::Forked, base)) if intent.accept != Some(Verdict::Forked) => {
                return Err(refusal(Verdict::Forked, incoming, Some(&base), None));
            }
            Some((Verdict::Behind, base)) => {
                warning!(
                    "{}: {}; `tgstate history` lists that one",
                    slot.stack.path,
                    refusal(Verdict::Behind, incoming, Some(&base), None)
                );
            }
            _ => {}
        }
        let unchanged = found
            .current()
            .filter(|current| verdict == Verdict::Same && !incoming.is_more_exact_than(current));
        if !self.dry_run() {
            self.protect(path)?;
            if unchanged.is_some() {
                slot.record_base(path, incoming)?;
            } else {
                keep(slot, found.current(), intent.overrides(verdict))?;
                let staged = Staged::empty(path, fs::PRIVATE)?;
                let inode = staged.inode()?;
                let (staged, ()) = threads::both(
                    || staged.fill(&[incoming.text().as_bytes()]),
                    || slot.prepare_base(path, incoming, inode),
                )?;
                self.locked(path)?.replace(staged)?;
                slot.settle_base(path)?;
            }
        }
        Ok(Receipt::new(
            verdict,
            unchanged.is_none(),
            unchanged.unwrap_or(incoming).clone(),
        ))
    }

    /// Keeps a plaintext and its backups from git and from other users.
    pub fn protect(&self, path: &Path) -> Result<()> {
        if self.dry_run() {
            return Ok(());
        }
        self.slot.repo.hide(path)?;
        backups(path)?
            .iter()
            .map(|file| file.as_path())
            .chain([path])
            .try_for_each(fs::make_private)
    }

    /// Keeps the sides of a git conflict, and has the next write to the file take `sides[0]` for what it holds.
    pub fn set_conflict_aside(&mut self, place: &Place, sides: &[&Version]) -> Result<()> {
        let as_found = self.read(place).unwrap_or(Found::Nothing);
        if !self.dry_run() {
            sides
                .iter()
                .copied()
                .chain(as_found.current())
                .try_for_each(|side| self.slot.keep(side, Reason::Overridden))?;
        }
        self.known.extend(
            sides
                .first()
                .map(|side| (place.clone(), Found::State(Version::clone(side).into()))),
        );
        Ok(())
    }
}
