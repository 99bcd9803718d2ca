//! The door's removals. They come last: after the write is read back, the ledger is saved and a copy is kept.

#![expect(clippy::disallowed_methods, reason = "this is the door")]

use std::path::{Path, PathBuf};

use super::{Door, Receipt};
use crate::error::{Result, error};
use crate::fs;
use crate::notice::warning;
use crate::pg::{Keep, Swap};
use crate::store::kept::Reason;
use crate::store::{Found, Place, backups};

impl Door<'_> {
    /// Removes a source, as it was when `seen`, whose successor is stored.
    pub fn retire(&mut self, place: &Place, seen: &Found, _stored: &Receipt) -> Result<()> {
        self.slot.repo.save_ledger()?;
        self.discard(place, seen)
    }

    /// Removes a state, as it was when `seen`, because the user has named it.
    pub fn discard(&mut self, place: &Place, seen: &Found) -> Result<()> {
        let slot = self.slot;
        if self.dry_run() || matches!(seen, Found::Nothing) {
            return Ok(());
        }
        let changed = || {
            error!(
                "{} changed meanwhile, and was left",
                slot.repo.show_place(place)
            )
            .refused("forked")
            .hint("run the command again")
        };
        if place.file().is_some() && self.read(place)?.text() != seen.text() {
            return Err(changed());
        }
        seen.current()
            .map_or(Ok(()), |version| slot.keep(version, Reason::Overridden))?;
        match place {
            Place::Row(table) => {
                let server = slot.server()?;
                self.until_settled(&server, table, |catalog, found| {
                    let keep = if seen
                        .current()
                        .is_some_and(|version| !version.is_placeholder())
                    {
                        Keep::Must
                    } else {
                        Keep::No
                    };
                    let swap = Swap {
                        table,
                        name: &slot.workspace,
                        from: seen.text(),
                        to: None,
                        keep,
                    };
                    match found {
                        Found::Nothing => Ok(Some(())),
                        found if found.text() != seen.text() => Err(changed()),
                        _ => Ok(server.swap(&swap, catalog)?.then_some(())),
                    }
                })?;
            }
            Place::Sealed(path) => {
                let plaintext = path.with_extension("");
                // A plaintext that stays still needs its base.
                if !fs::present(&plaintext) {
                    self.remove_backups(&plaintext, &[])?;
                    slot.drop_base(&plaintext)?;
                }
                fs::remove(path)?;
            }
            Place::Plain(path) => {
                self.remove_backups(path, &[])?;
                slot.drop_base(path)?;
                self.locked(path)?.remove()?;
            }
        }
        // To the engines, an empty folder is still a workspace.
        let folder = place.file().map(fs::parent).filter(|dir| {
            slot.workspace != crate::stack::DEFAULT_WORKSPACE && fs::name(dir) == slot.workspace
        });
        let _ = folder.map(std::fs::remove_dir);
        self.known.remove(place);
        Ok(())
    }

    /// Removes the slot's plaintext, which `stored` holds encrypted, with all backups but the `spared` ones.
    pub fn remove_plaintext(&mut self, stored: &Receipt, spared: &[PathBuf]) -> Result<()> {
        let (path, place) = (self.slot.plaintext_path(), self.slot.plain());
        if self.dry_run() {
            return Ok(());
        }
        let proved = self
            .read(&place)?
            .current()
            .is_none_or(|plaintext| plaintext.same_as(&stored.stored));
        let sealed = stored
            .stored
            .sealed
            .as_ref()
            .filter(|_| proved)
            .ok_or_else(|| error!("the plaintext is not what was encrypted"))?;
        sealed
            .check_access(&self.slot.repo.keyring)
            .map_err(|error| {
                error.within("the plaintext stays, since you could not get it back")
            })?;
        self.slot.repo.save_ledger()?;
        self.remove_backups(&path, spared)?;
        // Terragrunt copies the stack's folder into its cache, with any state that lies in it.
        if let Ok(inside) = path.strip_prefix(&self.slot.stack.dir) {
            for copy in self
                .slot
                .stack
                .cache_dirs()?
                .iter()
                .map(|dir| dir.join(inside))
            {
                self.remove_copies(
                    [
                        backups(&copy)?,
                        Vec::from_iter(copy.exists().then_some(copy)),
                    ]
                    .concat(),
                )?;
            }
        }
        self.known.remove(&place);
        self.locked(&path)?.remove()
    }

    /// Keeps the last known version of a Tier 0 state that something else has deleted.
    pub fn keep_deleted(&self) -> Result<()> {
        self.slot.drop_base(&self.slot.plaintext_path())
    }

    fn remove_backups(&self, plaintext: &Path, spared: &[PathBuf]) -> Result<()> {
        self.remove_copies(
            backups(plaintext)?
                .into_iter()
                .filter(|file| !spared.contains(file))
                .collect(),
        )
    }

    fn remove_copies(&self, files: Vec<PathBuf>) -> Result<()> {
        for file in &files {
            match self.slot.repo.version_of_file(file) {
                Ok(version) if !self.slot.has_kept(version.id())? => {
                    self.slot.keep(&version, Reason::Advanced)?
                }
                Err(error) if file.metadata().is_ok_and(|meta| meta.len() > 0) => {
                    warning!("leaving a backup that cannot be kept: {error}");
                    continue;
                }
                _ => {}
            }
            fs::remove(file)?;
        }
        Ok(())
    }
}
