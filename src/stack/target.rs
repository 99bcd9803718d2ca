//! One state that a command works on.

use std::path::PathBuf;
use std::sync::Arc;

use super::Stack;
use crate::model::{Address, StateId};

#[derive(Clone)]
pub struct Target {
    pub id: StateId,
    /// Where the state belongs: by the HCL, or with no stack by what was last recorded.
    pub address: Address,
    /// Where its plaintext is, or was before it became Tier 1. This picks the rule in `.sops.yaml`.
    pub plaintext: PathBuf,
    pub stack: Option<Arc<Stack>>,
    /// The path that the user says the stack had before.
    pub renamed_from: Option<String>,
}

impl Target {
    /// The stored state's address, and the plaintext's if it has one.
    pub fn own_addresses(&self) -> Vec<Address> {
        let stored = [self.address.clone()].into_iter();
        stored.chain(self.address.plaintext()).collect()
    }

    pub fn is_plaintext(&self, address: &Address) -> bool {
        self.address.plaintext().as_ref() == Some(address)
    }

    /// The path of the state that a new variant takes over.
    pub fn replaces(&self) -> Option<&String> {
        self.stack.as_ref()?.replaces.as_ref()
    }

    pub fn encrypted_file(&self) -> PathBuf {
        crate::fs::with_suffix(&self.plaintext, ".enc")
    }

    pub fn is_in_cache(&self) -> bool {
        let cache = self.stack.as_ref().and_then(|stack| stack.cache.as_ref());
        cache.is_some_and(|cache| self.plaintext.starts_with(cache))
    }
}
