//! What sops tracks as it walks a document: the path of keys, which authenticates each value, and the MAC.

use sha2::{Digest, Sha256, Sha512};

use crate::json::{self, Kind, Token};

/// Each key from the root, followed by a colon. Arrays add nothing.
#[derive(Default)]
pub struct Path {
    text: String,
    /// For each open object: the path's length before it, and whether a key above it matched the rule.
    open: Vec<(usize, bool)>,
    /// Whether any key on the path matches the file's rule.
    pub matched: bool,
}

impl Path {
    #[inline(always)]
    pub fn follow(&mut self, token: &Token<'_>, rule: impl Fn(&str) -> bool) {
        match token.kind {
            Kind::BeginObject => self.open.push((self.text.len(), self.matched)),
            Kind::EndObject => {
                let (length, matched) = self.open.pop().unwrap_or_default();
                self.text.truncate(length);
                self.matched = matched;
            }
            Kind::Key => {
                let (length, matched) = self.open.last().copied().unwrap_or_default();
                self.text.truncate(length);
                if token.escaped {
                    json::unescape_into(&mut self.text, token.inner())
                } else {
                    self.text.push_str(token.inner())
                }
                self.matched = matched || rule(&self.text[length..]);
                self.text.push(':');
            }
            _ => {}
        }
    }

    pub fn aad(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

/// SHA-512 over the values in order. Most are a few bytes long, so they are hashed in batches.
pub struct Mac {
    hash: Sha512,
    pending: Vec<u8>,
}

impl Mac {
    pub fn new(only_encrypted: bool) -> Self {
        let prefix = only_encrypted.then(|| Sha256::digest("sops").to_vec());
        let (hash, pending) = (Sha512::new(), prefix.unwrap_or_default());
        Self { hash, pending }
    }

    #[inline(always)]
    pub fn add(&mut self, value: &[u8]) {
        self.pending.extend_from_slice(value);
        if self.pending.len() >= 1 << 14 {
            self.hash.update(&self.pending);
            self.pending.clear();
        }
    }

    pub fn finish(self) -> String {
        hex::encode_upper(self.hash.chain_update(self.pending).finalize())
    }
}

pub fn bool_text(value: bool) -> &'static [u8] {
    if value { b"True" } else { b"False" }
}
