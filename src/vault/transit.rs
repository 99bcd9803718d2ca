//! Transit, which wraps data keys. A key's path may come from an untrusted file, so it can reach no other API.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use zeroize::Zeroizing;

use super::Vault;
use crate::error::{Result, error};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransitKey {
    pub engine: String,
    pub name: String,
}

impl TransitKey {
    /// Reads `ENGINE/keys/NAME`.
    pub fn parse(path: &str) -> Result<Self> {
        let parts = path.trim_matches('/').rsplit_once("/keys/");
        let (engine, name) = parts.unwrap_or_default();
        let (engine, name) = (engine.into(), name.into());
        let key = Self { engine, name };
        key.check().map_err(|_| {
            error!("`{path}` is not a Transit key of the form ENGINE/keys/NAME, in letters, digits, `-`, `_` and `.`")
        })?;
        Ok(key)
    }

    fn check(&self) -> Result<()> {
        let plain = |segment: &str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
            !segment.trim_matches('.').is_empty() && segment.chars().all(is_allowed)
        };
        if self.engine.split('/').all(plain) && plain(&self.name) {
            Ok(())
        } else {
            Err(error!("the file's Transit key path is not valid"))
        }
    }

    fn path(&self, operation: &str) -> String {
        format!("{}/{operation}/{}", self.engine, self.name)
    }
}

impl std::fmt::Display for TransitKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.path("keys"))
    }
}

impl Vault {
    pub fn wrap(&self, key: &TransitKey, plaintext: &[u8]) -> Result<String> {
        let path = key.path("encrypt");
        let encoded = Zeroizing::new(STANDARD.encode(plaintext));
        let answer = self.call(&path, async |client| {
            vaultrs::transit::data::encrypt(client, &key.engine, &key.name, &encoded, None).await
        });
        Ok(answer
            .map_err(|failure| failure.explain("update", &path))?
            .ciphertext)
    }

    pub fn unwrap(&self, key: &TransitKey, ciphertext: &str) -> Result<Zeroizing<Vec<u8>>> {
        key.check()?;
        let mount = self.mount(&key.engine)?;
        if mount.kind != "transit" || mount.path.trim_end_matches('/') != key.engine {
            return Err(error!(
                "the file names `{}` as a Transit engine, which it is not",
                key.engine
            ));
        }
        let path = key.path("decrypt");
        let answer = self.call(&path, async |client| {
            vaultrs::transit::data::decrypt(client, &key.engine, &key.name, ciphertext, None).await
        });
        let answer = answer.map_err(|failure| failure.explain("update", &path))?;
        let encoded = Zeroizing::new(answer.plaintext);
        let invalid = |_| error!("Vault's answer at {path} is not base64");
        Ok(Zeroizing::new(STANDARD.decode(&*encoded).map_err(invalid)?))
    }

    pub fn require_transit(&self, key: &TransitKey, operations: &[&str]) -> Result<()> {
        operations
            .iter()
            .try_for_each(|operation| self.require(&key.path(operation), &["update"]))
    }
}
