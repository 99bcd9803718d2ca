//! Who a state is encrypted to, and under which data key. Both come from the settings, never from the old file.

use std::path::PathBuf;
use std::sync::Arc;

use super::place::Note;
use super::{Slot, Version, encrypted_path};
use crate::error::{Context, Error, Kind, Result, error};
use crate::notice::warning;
use crate::sops::{self, Decrypted, Previous, RULES_FILE, Recipient, Recipients, Rules, Wrapped};
use crate::state::{Provenance, State};
use crate::vault::TransitKey;
use crate::{env, fs};

/// When an encrypted file is written although its state is the same.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Refresh {
    #[default]
    Never,
    /// If its recipients are not the configured ones.
    Recipients,
    Always,
    /// Always, under a new data key, and even if that drops a Transit key.
    Rekey,
}

impl Slot<'_> {
    /// The nearest `.sops.yaml` above the state, so that the working directory makes no difference.
    fn rules_file(&self) -> Option<PathBuf> {
        let (plaintext, root) = (self.plaintext_path(), &self.repo.root);
        let start = if plaintext.starts_with(root) {
            fs::parent(&plaintext)
        } else {
            root
        };
        let nearest = || {
            start
                .ancestors()
                .map(|dir| dir.join(RULES_FILE))
                .find(|file| file.symlink_metadata().is_ok())
        };
        env::var("SOPS_CONFIG")
            .map(|file| fs::resolve(&self.repo.cwd.join(file)))
            .or_else(nearest)
    }

    fn transit(&self) -> Result<Option<Recipient>> {
        // A state that no stack claims gets no key made for it.
        let pattern = self
            .repo
            .config
            .vault
            .transit_key
            .as_ref()
            .filter(|_| self.stack.dir.exists());
        let key = pattern
            .map(|pattern| TransitKey::parse(&pattern.fill(&self.stack.path)))
            .transpose();
        Ok(key
            .map_err(|error| error.within("vault.transit_key"))?
            .map(|key| Recipient::Transit(key, None)))
    }

    /// The recipients of the matching rule, if there is a `.sops.yaml`.
    pub fn rule_recipients(&self) -> Result<Option<Recipients>> {
        let Some(file) = self.rules_file() else {
            return Ok(None);
        };
        let rules = self
            .repo
            .rules
            .get(file.clone(), || Rules::load(&file).map(Arc::new))?;
        let plaintext = self.plaintext_path();
        rules
            .recipients(&[&plaintext, &encrypted_path(&plaintext)])
            .map(Some)
    }

    pub fn recipients(&self) -> Result<Recipients> {
        let missing = || {
            error!("there is no {RULES_FILE}, so there is nobody to encrypt to")
                .hint("run `tgstate init`")
        };
        let recipients = self.rule_recipients()?.ok_or_else(missing)?;
        let Some(transit) = self.transit()? else {
            return Ok(recipients);
        };
        recipients.with(transit).ok_or_else(|| {
            error!("vault.transit_key would bypass the key groups of {RULES_FILE}")
                .hint("name the key in one of the groups instead")
        })
    }

    /// The recipients that the encrypted file lists, which takes no key.
    pub fn listed_recipients(&self) -> Result<Option<Recipients>> {
        let text = fs::read_text(&encrypted_path(&self.plaintext_path()), fs::STATE_LIMIT)?;
        let text = text.filter(|text| !sops::has_conflict_markers(text));
        Ok(text
            .and_then(|text| sops::Envelope::parse(text).ok())
            .map(|envelope| envelope.recipients()))
    }

    /// The recipients of a kept copy. With none configured at all, it is kept in clear.
    pub fn copy_recipients(&self) -> Result<Option<Recipients>> {
        if self.rules_file().is_some() {
            self.recipients().map(Some)
        } else {
            Ok(self.transit()?.map(Recipients::only))
        }
    }

    pub(super) fn seal_copy(&self, state: &State) -> Result<Option<Arc<Decrypted>>> {
        let Some(recipients) = self.copy_recipients()? else {
            return Ok(None);
        };
        seal(state, &self.draw_key(&recipients, None, true)?, None).map(Some)
    }

    /// Fails if the file could not be written. Short of a dry run, that takes drawing a key.
    pub fn check_sealable(&self, current: Option<&Version>) -> Result<()> {
        let old = current.and_then(|current| current.sealed.as_deref());
        self.check_reaches_git()?;
        self.key_for(old, Refresh::Never).map(drop)
    }

    /// The key for a write over `old`. `None` in a dry run.
    pub(super) fn key_for(
        &self,
        old: Option<&Decrypted>,
        refresh: Refresh,
    ) -> Result<Option<Wrapped>> {
        let recipients = self.recipients()?;
        let old = old.filter(|_| refresh != Refresh::Rekey);
        let listed = old.map(|old| old.envelope.recipients());
        if let Some(key) = listed
            .iter()
            .flat_map(Recipients::transit_keys)
            .find(|key| !recipients.transit_keys().any(|k| k == *key))
        {
            return Err(error!(
                "the file has the Transit key {key}, which the settings do not name, and writing would drop it"
            )
            .refused("recipients")
            .hint(format!("run `tgstate init` to adopt the key, or {} to drop it", self.command("rekey", ""))));
        }
        if !self.repo.options.dry_run {
            return self
                .draw_key(&recipients, old, self.repo.options.without_vault)
                .map(Some);
        }
        // Drawing a key could create a Transit key, so a dry run only asks whether it would be allowed.
        let reusable = old.is_some_and(|old| {
            old.reusable_key(&recipients, self.repo.config.encryption.key_max_age)
                .is_some()
        });
        match recipients
            .transit_keys()
            .filter(|_| !reusable)
            .try_for_each(|key| self.repo.vault.require_transit(key, &["encrypt"]))
        {
            Err(cause) if !self.does_without_vault(&cause, self.repo.options.without_vault) => {
                Err(cause)
            }
            _ => Ok(None),
        }
    }

    fn does_without_vault(&self, cause: &Error, despite_denial: bool) -> bool {
        cause.kind == Kind::Unavailable || despite_denial || self.repo.vault.address().is_err()
    }

    /// With Vault down, or `despite_denial`, the age recipients alone are better than no write.
    fn draw_key(
        &self,
        recipients: &Recipients,
        old: Option<&Decrypted>,
        despite_denial: bool,
    ) -> Result<Wrapped> {
        let key_for = |recipients: &Recipients| {
            let reusable = old.and_then(|old| {
                old.reusable_key(recipients, self.repo.config.encryption.key_max_age)
            });
            reusable.map_or_else(|| self.repo.keyring.generate(recipients), Ok)
        };
        match (key_for(recipients), recipients.without_transit()) {
            (Err(cause), Some(local)) if self.does_without_vault(&cause, despite_denial) => {
                let key = key_for(&local)?;
                warning!(
                    "encrypting with age alone, without Transit: {cause}; a later `tgstate encrypt` adds Transit"
                );
                Ok(key)
            }
            (key, _) => key,
        }
    }

    /// Encrypts `incoming` to take the place of `current`, and says who loses access by it.
    pub(super) fn seal_over(
        &self,
        incoming: &Version,
        current: Option<&Version>,
        key: &Wrapped,
    ) -> Result<Version> {
        let old = current.and_then(|current| Some((current, current.sealed.as_deref()?)));
        let previous = old
            .filter(|(_, opened)| opened.has_key(key))
            .map(|(current, opened)| Previous {
                plaintext: current.text(),
                decrypted: opened,
                owners: current.parts().owners(),
                new_owners: incoming.parts().owners(),
            });
        let mut sealed = Version {
            sealed: Some(seal(incoming, key, previous)?),
            ..incoming.clone()
        };
        sealed.state.ancestry.provenance = Provenance::Stored;
        let lost = old
            .map(|(_, opened)| opened.envelope.recipients().beyond(&key.recipients()))
            .unwrap_or_default();
        if !lost.is_empty() {
            warning!("{}: lost access: {}", self.stack.path, lost.join(", "));
        }
        Ok(sealed)
    }
}

fn seal(state: &State, key: &Wrapped, previous: Option<Previous<'_>>) -> Result<Arc<Decrypted>> {
    let note = || serde_json::to_value(Note::of(state)).context("cannot write the record");
    sops::encrypt(state.text(), key, previous, note).map(Arc::new)
}
