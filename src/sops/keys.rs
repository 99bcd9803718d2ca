//! The data key: drawing one, wrapping it for each recipient, and unwrapping it.
//!
//! Local keys are tried before Vault, so a file that they open never waits on the network.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use age::armor::{ArmoredWriter, Format};
use jiff::Timestamp;
use zeroize::Zeroizing;

use super::cipher::{DataKey, random};
use super::metadata::{AgeEntry, Group, Keys, Record, TransitEntry};
use super::{Decrypted, Identities, Recipient, Recipients, shamir};
use crate::error::{Context, Error, Kind, Result, error, some_of};
use crate::threads::Memo;
use crate::vault::{TransitKey, Vault};

/// A data key with its wrapped forms.
#[derive(Clone)]
pub struct Wrapped {
    pub(super) key: DataKey,
    pub(super) keys: Keys,
    pub(super) created: i64,
}

impl Wrapped {
    pub fn recipients(&self) -> Recipients {
        Recipients::listed(&self.keys)
    }
}

impl Decrypted {
    /// The file's key, if another write may use it: tgstate drew it, for these recipients, less than `max_age` ago.
    pub fn reusable_key(&self, recipients: &Recipients, max_age: Duration) -> Option<Wrapped> {
        if !self.is_for(recipients) {
            return None;
        }
        let record = self.record.as_ref()?;
        // A key from a clock that runs a little ahead is new; one from far in the future would never expire.
        let age = Timestamp::now().as_second().abs_diff(record.key_created);
        let keys = self.envelope.metadata.keys.clone();
        let (key, created) = (self.key.clone(), record.key_created);
        (age < max_age.as_secs()).then_some(Wrapped { key, keys, created })
    }

    pub fn has_key(&self, key: &Wrapped) -> bool {
        self.key == key.key
    }

    /// Whether the file lists exactly these recipients, and its record, which only they can write, agrees.
    pub fn is_for(&self, recipients: &Recipients) -> bool {
        let agrees = |record: &Record| record.recipients == recipients.digest();
        self.envelope.recipients() == *recipients && self.record.as_ref().is_none_or(agrees)
    }

    /// Checks that this user's own keys open the file.
    pub fn check_access(&self, keyring: &Keyring) -> Result<()> {
        if keyring.unwrap(&self.envelope.metadata.keys)? == self.key {
            Ok(())
        } else {
            Err(error!("the data key unwraps wrongly"))
        }
    }
}

impl TransitEntry {
    pub(super) fn key(&self) -> TransitKey {
        let (engine, name) = (self.engine_path.clone(), self.key_name.clone());
        TransitKey { engine, name }
    }
}

pub struct Keyring {
    pub identities: Identities,
    vault: Arc<Vault>,
    /// By wrapped form. A file's versions share keys, and each unwrapping may cost a request or a touch.
    unwrapped: Memo<String, Result<DataKey>>,
}

impl Keyring {
    pub fn new(vault: Arc<Vault>) -> Self {
        Self {
            identities: Identities::default(),
            vault,
            unwrapped: Memo::default(),
        }
    }

    pub fn generate(&self, recipients: &Recipients) -> Result<Wrapped> {
        let mut key = DataKey::default();
        random(&mut *key)?;
        let keys = match &recipients.groups[..] {
            [group] => Keys {
                flat: self.wrap(group, &*key)?,
                ..Keys::default()
            },
            groups => {
                let shares = shamir::split(&*key, groups.len(), recipients.threshold)?;
                let shares = groups.iter().zip(shares);
                let groups =
                    Result::from_iter(shares.map(|(group, share)| self.wrap(group, &share)))?;
                Keys {
                    key_groups: Some(groups),
                    shamir_threshold: Some(recipients.threshold),
                    ..Keys::default()
                }
            }
        };
        let created = Timestamp::now().as_second();
        Ok(Wrapped { key, keys, created })
    }

    fn wrap(&self, recipients: &[Recipient], secret: &[u8]) -> Result<Group> {
        let mut group = Group::default();
        for recipient in recipients {
            match recipient {
                Recipient::Age(text) => {
                    let (enc, recipient) = (wrap_with_age(text, secret)?, text.clone());
                    let entry = AgeEntry { enc, recipient };
                    group.age.get_or_insert_default().push(entry);
                }
                Recipient::Transit(key, address) => {
                    let address = address.as_deref().map(Ok);
                    group.hc_vault.get_or_insert_default().push(TransitEntry {
                        created_at: format!("{:.0}", Timestamp::now()),
                        enc: key.wrap(&self.vault, secret)?,
                        engine_path: key.engine.clone(),
                        key_name: key.name.clone(),
                        vault_address: address.unwrap_or(self.vault.stable_address())?.into(),
                    })
                }
                Recipient::Foreign(name) => return Err(error!("tgstate cannot encrypt to {name}")),
            }
        }
        Ok(group)
    }

    pub(super) fn unwrap(&self, keys: &Keys) -> Result<DataKey> {
        let name = serde_json::to_string(keys).unwrap_or_default();
        self.unwrapped.get(name, || self.unwrap_anew(keys))
    }

    fn unwrap_anew(&self, keys: &Keys) -> Result<DataKey> {
        let (mut shares, mut unopened, mut vault_failure) = (Vec::new(), Vec::new(), None);
        for group in keys.groups() {
            if shares.len() < keys.threshold() {
                let entries = group.age.as_deref().unwrap_or_default();
                match self.identities.unwrap(entries) {
                    Some(share) => shares.push(share),
                    None => unopened.push(group),
                }
            }
        }
        for group in unopened {
            if shares.len() < keys.threshold() {
                let unwrap = |entry: &TransitEntry| entry.key().unwrap(&self.vault, &entry.enc);
                let mut tries = group.hc_vault.iter().flatten().map(unwrap);
                shares.extend(tries.find_map(|it| it.map_err(|e| vault_failure = Some(e)).ok()));
            }
        }
        if shares.len() < keys.threshold() {
            return Err(self.no_key(keys, shares.len(), vault_failure));
        }
        let key = match keys.groups().len() {
            1 => shares.remove(0),
            _ => shamir::combine(&shares),
        };
        let malformed = |_| error!("the wrapped data key is malformed").corrupt();
        key[..].try_into().map(Zeroizing::new).map_err(malformed)
    }

    fn no_key(&self, keys: &Keys, opened: usize, vault_failure: Option<Error>) -> Error {
        let mut reasons = self.identities.problems();
        if keys.groups().len() > 1 {
            let needed = keys.threshold();
            let reason = format!("{opened} of its key groups opened, and it takes {needed}");
            reasons.insert(0, reason);
        }
        reasons.extend(vault_failure.iter().map(Error::to_string));
        let recipients = Recipients::listed(keys).beyond(&Recipients::new(Vec::new(), 0));
        let names = some_of(&recipients, 4);
        let mut cure = format!("set SOPS_AGE_KEY_FILE to the key of a recipient ({names})");
        let unavailable = vault_failure.iter().any(|it| it.kind == Kind::Unavailable);
        if let Some(hint) = vault_failure.and_then(|failure| failure.hint) {
            cure += &format!(", or for Vault: {hint}");
        }
        let error = error!("no key opens the file: {}", reasons.join("; ")).hint(cure);
        if unavailable {
            return error.kind(Kind::Unavailable);
        }
        error
    }
}

#[expect(
    deprecated,
    reason = "age marks its classic recipients so, and sops users have them"
)]
pub(super) fn age_recipient(text: &str) -> Result<Box<dyn age::Recipient>> {
    fn parse<R: std::str::FromStr + age::Recipient + 'static>(
        text: &str,
    ) -> Option<Box<dyn age::Recipient>> {
        Some(Box::new(text.parse::<R>().ok()?))
    }
    let native = [
        parse::<age::x25519::Recipient>,
        parse::<age::pq::Recipient>,
        parse::<age::tag::Recipient>,
        parse::<age::tagpq::Recipient>,
        parse::<age::ssh::Recipient>,
    ];
    if let Some(recipient) = native.iter().find_map(|parse| parse(text)) {
        return Ok(recipient);
    }
    let Ok(plugin) = text.parse::<age::plugin::Recipient>() else {
        // It may be a private key pasted in the wrong place.
        let mut shown = format!("`{text:.24}...`");
        if text.to_uppercase().contains("AGE-") {
            shown = "a private key".into();
        }
        return Err(error!("{shown} is not an age recipient")
            .hint("recipients are public keys, separated by commas"));
    };
    let (all, callbacks) = (std::slice::from_ref(&plugin), age::cli_common::UiCallbacks);
    let plugin = age::plugin::RecipientPluginV1::new(plugin.plugin(), all, &[], callbacks);
    Ok(Box::new(plugin.context("cannot use an age plugin")?))
}

fn wrap_with_age(recipient: &str, secret: &[u8]) -> Result<String> {
    let recipient = age_recipient(recipient)?;
    let encryptor = age::Encryptor::with_recipients(std::iter::once(&*recipient))
        .context("cannot wrap the data key")?;
    let wrap = || {
        let mut writer =
            encryptor.wrap_output(ArmoredWriter::wrap_output(Vec::new(), Format::AsciiArmor)?)?;
        writer.write_all(secret)?;
        writer.finish()?.finish()
    };
    Ok(String::from_utf8_lossy(&wrap().context("cannot wrap the data key")?).into_owned())
}
