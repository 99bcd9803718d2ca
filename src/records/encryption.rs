//! States to ciphertext and back. Who a state is encrypted to comes from the settings, never from the old file.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::checkout::Checkout;
use crate::config::Config;
use crate::error::{Context, Error, Kind, Problem, Result, error};
use crate::model::Version;
use crate::notice::warning;
use crate::sops::{
    self, Decrypted, Envelope, Keyring, Previous, RULES_FILE, Recipient, Recipients, Rules, Wrapped,
};
use crate::stack::Target;
use crate::state::{Id, Provenance, State, VersionId};
use crate::threads::Memo;
use crate::vault::{TransitKey, Vault};
use crate::{env, fs};

const REKEYED: &str = "rekeyed";

/// When an encrypted file is written although its state is the same.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Reencrypt {
    #[default]
    Never,
    /// If its recipients are not the configured ones.
    Recipients,
    Always,
    /// Always, under a new data key, and even if that drops a Transit key.
    Rekey,
}

/// A version's ancestry, as an encrypted file's record and a base hold it.
#[derive(Serialize, Deserialize)]
pub(super) struct AncestryRecord {
    pub id: Id,
    pub ancestors: Vec<VersionId>,
}

impl AncestryRecord {
    pub fn of(state: &State) -> Self {
        let (id, ancestors) = (state.id(), state.ancestry.ancestors.clone());
        Self { id, ancestors }
    }
}

pub struct Encryption {
    pub keyring: Keyring,
    checkout: Arc<Checkout>,
    config: Arc<Config>,
    vault: Arc<Vault>,
    /// Vault is being rebuilt, so its denials count as its absence.
    without_vault: bool,
    rules: Memo<PathBuf, Result<Arc<Rules>>>,
}

impl Encryption {
    pub fn new(
        checkout: Arc<Checkout>,
        config: Arc<Config>,
        vault: Arc<Vault>,
        without_vault: bool,
    ) -> Self {
        Self {
            keyring: Keyring::new(vault.clone()),
            checkout,
            config,
            vault,
            without_vault,
            rules: Memo::default(),
        }
    }

    /// Reads a state that may be a plaintext or encrypted.
    pub fn open(&self, text: String, label: &str) -> Result<Version> {
        let encrypted = sops::is_encrypted(&text);
        self.parse(text, encrypted, label)
    }

    pub fn open_file(&self, path: &Path) -> Result<Version> {
        let text = fs::read_text(path, fs::STATE_LIMIT)?;
        let text = text.ok_or_else(|| error!("{} does not exist", path.display()))?;
        self.open(text, &self.checkout.show(path))
    }

    /// The same for what was once a stack's own file.
    pub fn open_stored(&self, text: String, label: &str) -> Result<Version> {
        self.open(text, label).map(as_stored)
    }

    pub fn decrypt_stored(&self, text: String, label: &str) -> Result<Version> {
        self.parse(text, true, label).map(as_stored)
    }

    pub fn parse(&self, text: String, encrypted: bool, label: &str) -> Result<Version> {
        if sops::has_conflict_markers(&text) {
            let error = error!("{label} has git conflict markers").corrupt();
            return Err(error.hint("run `tgstate merge` to keep the work of both sides"));
        }
        let version = if encrypted {
            self.decrypt(text, label)
        } else {
            State::parse(text).map(|state| Version::new(state, label))
        };
        version.map_err(|error| error.within(label))
    }

    fn decrypt(&self, text: String, label: &str) -> Result<Version> {
        let (plaintext, file) = Envelope::parse(text)?.open(&self.keyring)?;
        let mut state = State::parse(plaintext)?;
        // Given a state that is cut short, stock sops drops the unfinished key and reports success.
        if !file.exact && !state.opaque && !state.has_resources_key() {
            let error =
                error!("it has no `resources`, so it was cut short before it was encrypted");
            return Err(error.corrupt());
        }
        if let Some(record) = &file.record
            && let Ok(ancestry) = AncestryRecord::deserialize(&record.note)
        {
            state.assume_id(ancestry.id);
            state.ancestry.ancestors = ancestry.ancestors;
        }
        state.rounded = !file.exact;
        let mut version = Version::new(state, label);
        version.encrypted = Some(Arc::new(file));
        Ok(version)
    }

    /// The nearest `.sops.yaml` above a state, so that the working directory makes no difference.
    pub fn rules_file(&self, plaintext: &Path) -> Option<PathBuf> {
        let root = &self.checkout.root;
        let start = if plaintext.starts_with(root) {
            fs::parent(plaintext)
        } else {
            root
        };
        let mut above = start.ancestors().map(|dir| dir.join(RULES_FILE));
        let named = env::var("SOPS_CONFIG").map(|file| fs::resolve(&self.checkout.cwd.join(file)));
        named.or_else(|| above.find(|file| file.symlink_metadata().is_ok()))
    }

    /// The recipients of the matching rule, if there is such a file.
    pub fn rule_recipients(&self, plaintext: &Path) -> Result<Option<Recipients>> {
        let Some(file) = self.rules_file(plaintext) else {
            return Ok(None);
        };
        let load = || Rules::load(&file).map(Arc::new);
        let rules = self.rules.get(file.clone(), load)?;
        let encrypted = fs::with_suffix(plaintext, ".enc");
        rules.recipients(&[plaintext, &encrypted]).map(Some)
    }

    fn transit(&self, target: &Target) -> Result<Option<Recipient>> {
        // A state that no stack claims gets no key made for it.
        let (Some(pattern), Some(stack)) = (&self.config.vault.transit_key, &target.stack) else {
            return Ok(None);
        };
        let key = TransitKey::parse(&pattern.fill(stack.folder()));
        let key = key.map_err(|error| error.within("vault.transit_key"))?;
        Ok(Some(Recipient::Transit(key, None)))
    }

    /// The recipients of a kept copy. With none configured at all, it is kept in clear.
    pub fn copy_recipients(&self, target: &Target) -> Result<Option<Recipients>> {
        let by_rule = self.rule_recipients(&target.plaintext)?;
        match (by_rule, self.transit(target)?) {
            (Some(rule), Some(transit)) => rule.with(transit).map(Some).ok_or_else(|| {
                error!("vault.transit_key would bypass the key groups of {RULES_FILE}")
                    .hint("name the key in one of the groups instead")
            }),
            (rule, transit) => Ok(rule.or(transit.map(Recipients::only))),
        }
    }

    pub fn recipients(&self, target: &Target) -> Result<Recipients> {
        let cause = || error!("there is no {RULES_FILE}, so there is nobody to encrypt to");
        let missing = || cause().hint("run `tgstate init`");
        let rule = self.rule_recipients(&target.plaintext)?;
        let rule = rule.ok_or_else(missing)?;
        if self.config.vault.transit_key.is_none() {
            return Ok(rule);
        }
        self.copy_recipients(target)?.ok_or_else(missing)
    }

    /// The recipients that the encrypted file lists, which takes no key.
    pub fn listed_recipients(target: &Target) -> Result<Option<Recipients>> {
        let text = fs::read_text(&target.encrypted_file(), fs::STATE_LIMIT)?;
        let text = text.filter(|text| !sops::has_conflict_markers(text));
        Ok(text.and_then(|text| Some(Envelope::parse(text).ok()?.recipients())))
    }

    /// The recipients of a write over `old`, unless that would drop a Transit key.
    pub fn recipients_over(&self, target: &Target, old: Option<&Decrypted>) -> Result<Recipients> {
        let recipients = self.recipients(target)?;
        let listed = old.map(|old| old.envelope.recipients());
        let mut keys = listed.iter().flat_map(Recipients::transit_keys);
        let Some(key) = keys.find(|key| !recipients.transit_keys().any(|kept| kept == *key)) else {
            return Ok(recipients);
        };
        let error = error!(
            "the file has the Transit key {key}, which the settings do not name, and writing would drop it"
        );
        let rekey = target.id.command("rekey", "");
        let hint = format!("run `tgstate init` to adopt the key, or {rekey} to drop it");
        Err(error.refused(Problem::Recipients).hint(hint))
    }

    /// The data key for a write over `old`.
    pub fn key(&self, recipients: &Recipients, old: Option<&Decrypted>) -> Result<Wrapped> {
        self.draw_key(recipients, old, self.without_vault)
    }

    /// Asks whether `key` would be allowed. Calling it could create a Transit key.
    pub fn check_key(&self, recipients: &Recipients, old: Option<&Decrypted>) -> Result<()> {
        if self.reusable_key(recipients, old).is_some() {
            return Ok(());
        }
        let mut keys = recipients.transit_keys();
        match keys.try_for_each(|key| key.require(&self.vault, &["encrypt"])) {
            Err(cause) if self.without_vault || self.is_vault_absent(&cause) => Ok(()),
            allowed => allowed,
        }
    }

    fn reusable_key(&self, recipients: &Recipients, old: Option<&Decrypted>) -> Option<Wrapped> {
        old?.reusable_key(recipients, self.config.encryption.key_max_age)
    }

    fn is_vault_absent(&self, cause: &Error) -> bool {
        cause.kind == Kind::Unavailable || self.vault.address().is_err()
    }

    /// With Vault down, or with `denied` even if it says no, the age recipients alone are better than no write.
    fn draw_key(&self, to: &Recipients, old: Option<&Decrypted>, denied: bool) -> Result<Wrapped> {
        let key_for = |recipients| match self.reusable_key(recipients, old) {
            Some(key) => Ok(key),
            None => self.keyring.generate(recipients),
        };
        match (key_for(to), &to.without_transit()) {
            (Err(cause), Some(local)) if denied || self.is_vault_absent(&cause) => {
                let key = key_for(local)?;
                warning!(
                    "encrypting with age alone, without Transit: {cause}; a later `tgstate encrypt` adds Transit"
                );
                Ok(key)
            }
            (key, _) => key,
        }
    }

    /// A row has no key of its own, so only this tells its backup to draw a new one.
    pub fn note_rekey(&self) -> Result<()> {
        let mark = self.checkout.make_clone_dir()?.join(REKEYED);
        fs::set_mark(&mark, false).and_then(|()| fs::set_mark(&mark, true))
    }

    /// When this clone last ran `rekey`, in Unix seconds.
    pub fn last_rekey(&self) -> Option<i64> {
        Some(
            self.checkout
                .clone_dir()
                .join(REKEYED)
                .metadata()
                .ok()?
                .mtime(),
        )
    }

    /// A version as a kept copy holds it.
    pub fn encrypt_copy(&self, target: &Target, version: &Version) -> Result<Version> {
        if version.encrypted.is_none()
            && let Some(recipients) = self.copy_recipients(target)?
        {
            return Self::encrypt(version, None, &self.draw_key(&recipients, None, true)?);
        }
        Ok(version.clone())
    }

    /// Values that `old` has too, under the same key, keep their ciphertext.
    pub fn encrypt(new: &Version, old: Option<&Version>, key: &Wrapped) -> Result<Version> {
        let previous = old.and_then(|old| {
            let decrypted = old.encrypted.as_deref().filter(|file| file.has_key(key))?;
            Some(Previous {
                plaintext: old.text(),
                decrypted,
                owners: old.parts().owners(),
                new_owners: new.parts().owners(),
            })
        });
        let record =
            || serde_json::to_value(AncestryRecord::of(new)).context("cannot write the record");
        let mut version = new.clone();
        version.encrypted = Some(Arc::new(sops::encrypt(new.text(), key, previous, record)?));
        Ok(as_stored(version))
    }
}

fn as_stored(mut version: Version) -> Version {
    if version.encrypted.is_some() {
        version.state.ancestry.provenance = Provenance::Stored;
    }
    version
}
