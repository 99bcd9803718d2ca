//! The encrypted file of a Tier 0 state, or of a backup. No engine touches it, so the caller's lock is enough.

use std::path::{Path, PathBuf};

use super::{Backend, HistoryEntry, KeepOld, Stores, Write};
use crate::error::{Problem, Result, error};
use crate::fs::{self, Staged};
use crate::model::{Address, Found, Version};
use crate::notice::warning;
use crate::records::{Encryption, Reencrypt};
use crate::threads;

pub(super) struct EncryptedFile<'a> {
    stores: Stores<'a>,
    address: Address,
    plaintext: PathBuf,
    file: PathBuf,
}

impl<'a> EncryptedFile<'a> {
    pub fn new(stores: Stores<'a>, path: &Path) -> Self {
        let plaintext = stores.checkout.path(path);
        Self {
            stores,
            address: Address::Encrypted { path: path.into() },
            file: fs::with_suffix(&plaintext, ".enc"),
            plaintext,
        }
    }

    /// Whether the file may stay as it is.
    fn is_current(&self, write: &Write) -> Result<bool> {
        let Some(file) = write.unchanged().and_then(|old| old.encrypted.as_ref()) else {
            return Ok(false);
        };
        let stores = self.stores;
        Ok(match write.reencrypt {
            Reencrypt::Never => true,
            Reencrypt::Recipients => file.is_for(&stores.encryption.recipients(stores.target)?),
            Reencrypt::Always | Reencrypt::Rekey => false,
        })
    }

    /// The new ciphertext, if there is to be one.
    fn encrypt(&self, write: &Write) -> Result<Option<Version>> {
        if self.is_current(write)? {
            return Ok(None);
        }
        let (encryption, target) = (self.stores.encryption, self.stores.target);
        let old_file = write.old.version().and_then(|old| old.encrypted.as_deref());
        let recipients = encryption.recipients_over(target, write.key_source())?;
        let key = encryption.key(&recipients, write.key_source())?;
        // With Vault still down, the best key to be had may be the one that the file has.
        let only_recipients =
            write.unchanged().is_some() && write.reencrypt == Reencrypt::Recipients;
        if only_recipients && old_file.is_some_and(|file| file.is_for(&key.recipients())) {
            return Ok(None);
        }
        let mut stored = Encryption::encrypt(&successor(write), write.old.version(), &key)?;
        stored.address = Some(self.address.clone());
        let lost = old_file.map(|file| file.envelope.recipients().beyond(&key.recipients()));
        if let Some(lost) = lost.filter(|lost| !lost.is_empty()) {
            warning!("{}: lost access: {}", target.id.stack, lost.join(", "));
        }
        Ok(Some(stored))
    }

    /// A plaintext that is being encrypted descends from the result from now on.
    fn record_base(&self, write: &Write, stored: &Version) -> Result<()> {
        if write.new.address != self.address.plaintext() {
            return Ok(());
        }
        self.stores.base(&self.plaintext).record(stored)
    }
}

/// The version to encrypt, with the old one in its record.
fn successor(write: &Write) -> Version {
    let mut next = write.new.clone();
    if let Some(old) = write.unchanged() {
        if next.rounded && !old.rounded {
            next = old.clone();
        }
        next.state.ancestry.inherit(&old.ancestry.ancestors);
    } else if let Some(old) = write.old.version()
        && old.lineage == next.lineage
    {
        next.state.add_parent(old);
    }
    next
}

impl<'a> Backend<'a> for EncryptedFile<'a> {
    fn read(&mut self, _to_write: bool) -> Result<Found> {
        let found = self
            .stores
            .interpret(&self.address, fs::read_text(&self.file, fs::STATE_LIMIT)?)?;
        // Without the merge driver, git leaves our side as it was, with no markers.
        if self
            .stores
            .checkout
            .git_of(&self.file)
            .is_some_and(|git| git.is_unmerged(&self.file))
        {
            let error = error!("git has an unresolved conflict on {}", self.address)
                .refused(Problem::Forked);
            return Err(error.hint("run `tgstate merge` to keep the work of both sides"));
        }
        Ok(found)
    }

    fn history(&self) -> Result<Vec<HistoryEntry<'a>>> {
        self.stores.commits(&self.file)
    }

    fn plan(&mut self, write: &Write) -> Result<bool> {
        if self.is_current(write)? {
            return Ok(false);
        }
        let (encryption, target) = (self.stores.encryption, self.stores.target);
        let recipients = encryption.recipients_over(target, write.key_source())?;
        encryption.check_key(&recipients, write.key_source())?;
        Ok(true)
    }

    fn write(&mut self, write: &Write, keep: KeepOld<'_>) -> Result<Option<Version>> {
        let Some(stored) = self.encrypt(write)? else {
            if let Some(old) = write.old.version() {
                self.record_base(write, old)?;
            }
            return Ok(None);
        };
        let text = stored.ciphertext().unwrap_or_default();
        let (mut staged, ()) = threads::both(
            || Staged::new(&self.file, &[text.as_bytes()], fs::SHARED),
            || keep().and_then(|()| self.record_base(write, &stored)),
        )?;
        staged.replace()?;
        Ok(Some(stored))
    }

    fn remove(&mut self, _seen: &Found) -> Result<()> {
        let remove = || fs::remove(&self.file);
        self.stores.remove_file(&self.plaintext, remove)
    }
}
