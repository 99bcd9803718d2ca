//! A state file as the engines use it, under their own lock.

use std::path::{Path, PathBuf};

use super::{Backend, HistoryEntry, KeepOld, Stores, Write};
use crate::error::Result;
use crate::fs::{self, LockedState, Staged};
use crate::model::{Address, Found, Version};
use crate::stack::STATE_FILE;
use crate::threads;

pub(super) struct PlaintextFile<'a> {
    stores: Stores<'a>,
    address: Address,
    file: PathBuf,
    locked: Option<LockedState>,
}

impl<'a> PlaintextFile<'a> {
    pub fn new(stores: Stores<'a>, path: &Path) -> Self {
        Self {
            stores,
            address: Address::Plaintext { path: path.into() },
            file: stores.checkout.path(path),
            locked: None,
        }
    }

    fn locked(&mut self) -> Result<&mut LockedState> {
        let timeout = &self.stores.checkout.lock_timeout;
        let locked = match self.locked.take() {
            Some(locked) => locked,
            None => timeout.wait(|| LockedState::take(&self.file))?,
        };
        Ok(self.locked.insert(locked))
    }
}

fn is_current(write: &Write) -> bool {
    let old = write.unchanged();
    old.is_some_and(|old| !write.new.is_more_exact_than(old))
}

impl<'a> Backend<'a> for PlaintextFile<'a> {
    fn read(&mut self, to_write: bool) -> Result<Found> {
        let text = if to_write {
            self.locked()?.read()?
        } else {
            fs::read_text(&self.file, fs::STATE_LIMIT)?
        };
        let mut found = self.stores.interpret(&self.address, text)?;
        if let Found::State(version) = &mut found {
            // No engine indents with tabs; `sops -d` does.
            version.state.rounded = version.text().starts_with("{\n\t");
            let base = self.stores.base(&self.file);
            base.give_ancestry(&mut version.state);
        }
        Ok(found)
    }

    fn holder(&self) -> Result<Option<String>> {
        // Opening the file again would free our own lock.
        if self.locked.is_some() {
            return Ok(None);
        }
        Ok(fs::state_holder(&self.file))
    }

    fn history(&self) -> Result<Vec<HistoryEntry<'a>>> {
        // A committed plaintext is a version too, where engines put one.
        let stack = self.stores.checkout.path(&self.stores.target.id.stack);
        if self.file != stack.join(STATE_FILE) {
            return Ok(Vec::new());
        }
        self.stores.commits(&self.file)
    }

    fn plan(&mut self, write: &Write) -> Result<bool> {
        self.stores.checkout.check_ignorable(&self.file)?;
        Ok(!is_current(write))
    }

    fn write(&mut self, write: &Write, keep: KeepOld<'_>) -> Result<Option<Version>> {
        let base = self.stores.base(&self.file);
        self.stores.make_private(&self.file)?;
        if is_current(write) {
            base.record(&write.new)?;
            return Ok(None);
        }
        keep()?;
        let staged = Staged::empty(&self.file, fs::PRIVATE)?;
        let inode = staged.inode()?;
        let (staged, ()) = threads::both(
            || staged.fill(&[write.new.text().as_bytes()]),
            || base.prepare(&write.new, inode),
        )?;
        self.locked()?.replace(staged)?;
        base.finish()?;
        Ok(Some(write.new.clone()))
    }

    fn remove(&mut self, _seen: &Found) -> Result<()> {
        let (stores, file) = (self.stores, self.file.clone());
        stores.remove_file(&file, || self.locked()?.remove())
    }
}
