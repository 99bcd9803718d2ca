//! Transit, which wraps data keys. A key's path may come from an untrusted file, so it can reach no other API.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use vaultrs::transit::data::{decrypt, encrypt};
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
        if !self.engine.split('/').all(plain) || !plain(&self.name) {
            return Err(error!("the file's Transit key path is not valid"));
        }
        Ok(())
    }

    fn path(&self, operation: &str) -> String {
        format!("{}/{operation}/{}", self.engine, self.name)
    }

    pub fn wrap(&self, vault: &Vault, plaintext: &[u8]) -> Result<String> {
        let path = self.path("encrypt");
        let encoded = Zeroizing::new(STANDARD.encode(plaintext));
        let answer = vault.call(&path, async |client| {
            encrypt(client, &self.engine, &self.name, &encoded, None).await
        });
        let answer = answer.map_err(|failure| failure.explain("update", &path))?;
        Ok(answer.ciphertext)
    }

    pub fn unwrap(&self, vault: &Vault, ciphertext: &str) -> Result<Zeroizing<Vec<u8>>> {
        self.check()?;
        let (engine, mount) = (&self.engine, vault.mount(&self.engine)?);
        if mount.kind != "transit" || mount.path.trim_end_matches('/') != engine {
            return Err(error!(
                "the file names `{engine}` as a Transit engine, which it is not"
            ));
        }
        let path = self.path("decrypt");
        let answer = vault.call(&path, async |client| {
            decrypt(client, engine, &self.name, ciphertext, None).await
        });
        let answer = answer.map_err(|failure| failure.explain("update", &path))?;
        let encoded = Zeroizing::new(answer.plaintext);
        let invalid = |_| error!("Vault's answer at {path} is not base64");
        Ok(Zeroizing::new(STANDARD.decode(&*encoded).map_err(invalid)?))
    }

    /// Fails unless the token may use the key for each operation.
    pub fn require(&self, vault: &Vault, operations: &[&str]) -> Result<()> {
        let require = |operation: &&str| vault.require(&self.path(operation), &["update"]);
        operations.iter().try_for_each(require)
    }
}

impl std::fmt::Display for TransitKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.path("keys"))
    }
}
