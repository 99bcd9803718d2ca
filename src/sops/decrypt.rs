//! Decrypting a document in one pass. Nothing is returned unless the MAC, and the record's digest if any, match.

use std::ops::Range;

use sha2::{Digest, Sha256};

use super::cipher::{Cipher, DataKey};
use super::metadata::{Metadata, Record, digest_text};
use super::path::{Mac, Path, bool_text};
use super::{Keyring, Recipients};
use crate::error::{Error, Result, error};
use crate::json::{self, Kind, Layout, Reader, Token, Writer};

/// An encrypted document, of which only the metadata has been read.
pub struct Envelope {
    pub text: String,
    pub(super) metadata: Metadata,
    span: Range<usize>,
}

/// An encrypted document that has been decrypted and found whole.
pub struct Decrypted {
    pub envelope: Envelope,
    pub record: Option<Record>,
    /// Whether the plaintext has every digit that was encrypted. Stock sops rounds numbers, except in its binary store.
    pub exact: bool,
    pub(super) key: DataKey,
}

impl Envelope {
    pub fn parse(text: String) -> Result<Self> {
        let (metadata, value) = Metadata::find(&text)?;
        let start = json::offset(&text, value);
        Ok(Self {
            span: start..start + value.len(),
            metadata,
            text,
        })
    }

    /// The recipients that the file claims. Anyone can edit that list, so it is only ever compared and shown.
    pub fn recipients(&self) -> Recipients {
        Recipients::listed(&self.metadata.keys)
    }

    /// Returns the plaintext.
    pub fn open(self, keyring: &Keyring) -> Result<(String, Decrypted)> {
        let key = keyring.unwrap(&self.metadata.keys)?;
        let (bytes, record) = self.decrypt(&key, true)?;
        let mut plaintext = String::from_utf8(bytes)
            .map_err(|_| error!("the decrypted content is not UTF-8").corrupt())?;
        // Nothing in a file names its store. The binary one has a single string, under `data`.
        let binary = record.is_none() && plaintext.starts_with("{\n  \"data\": \"");
        let content = binary.then(|| match json::members(&plaintext).ok()?[..] {
            [(_, content)] => Some(json::unescape(content).into_owned()),
            _ => None,
        });
        let exact = record.is_some() || matches!(content, Some(Some(_)));
        if let Some(content) = content.flatten() {
            plaintext = crate::fs::decode(content.into_bytes())?;
        }
        let file = Decrypted {
            envelope: self,
            record,
            exact,
            key,
        };
        Ok((plaintext, file))
    }

    /// Decrypts and checks. Without `collect` the plaintext is only hashed, and takes no memory.
    pub(super) fn decrypt(
        &self,
        key: &DataKey,
        collect: bool,
    ) -> Result<(Vec<u8>, Option<Record>)> {
        let mut cipher = Cipher::new(key);
        let record = self.metadata.record(&mut cipher)?;
        let usual = Layout::indented("  ");
        let layout = record.as_ref().map_or(&usual, |record| &record.layout);
        let mut literals = record.iter().flat_map(|record| &record.literals).peekable();
        let rule = self.metadata.rule();
        let spacing = record.as_ref().map(|record| &record.spacing);
        let irregular = spacing.filter(|spacing| !spacing.is_empty());
        let mut pass = Pass {
            writer: Writer::new(layout, if collect { self.text.len() } else { 1 << 16 }),
            mac: Mac::new(self.metadata.mac_only_encrypted),
            html: layout.escape_html,
            cipher,
            path: Path::default(),
        };
        let (mut reader, mut digest) = (Reader::new(&self.text), Sha256::new());
        let (mut hashed, mut leaves) = (0, 0);
        while let Some(token) = reader.next()? {
            if token.kind == Kind::Key && reader.depth() == 1 && token.inner() == "sops" {
                self.skip_metadata(&mut reader)?;
                continue;
            }
            pass.path.follow(&token, |key| rule.matches(key));
            let is_leaf = matches!(token.kind, Kind::String | Kind::Number | Kind::Bool);
            if !is_leaf || token.raw == "\"\"" {
                pass.writer.token(token.kind, token.raw);
                continue;
            }
            let start = pass.writer.begin(token.kind).len();
            if pass.path.matched == rule.encrypts_matches {
                pass.encrypted(token)
                    .ok_or_else(|| self.damaged_at(token))?;
            } else {
                pass.clear(token, !self.metadata.mac_only_encrypted);
            }
            let out = &mut pass.writer.out;
            if let Some((_, literal)) = literals.next_if(|(index, _)| *index == leaves) {
                out.truncate(start);
                out.extend_from_slice(literal.as_bytes());
            }
            leaves += 1;
            if out.len() - hashed >= 1 << 15 && record.is_some() && irregular.is_none() {
                digest.update(&out[hashed..]);
                out.truncate(if collect { out.len() } else { 0 });
                hashed = out.len();
            }
        }
        self.check_mac(pass.cipher, pass.mac)?;
        let mut out = pass.writer.finish();
        if let Some(spacing) = irregular {
            out = spacing.apply(&out).unwrap_or_default();
        }
        let found = digest_text(digest.chain_update(&out[hashed..]));
        if record.as_ref().is_some_and(|record| record.digest != found) {
            return Err(tampered("digest"));
        }
        Ok((out, record))
    }

    fn skip_metadata(&self, reader: &mut Reader<'_>) -> Result<()> {
        let first = reader.expect()?;
        if json::offset(&self.text, reader.rest_of(first)?) != self.span.start {
            return Err(error!("the file has two `sops` keys").corrupt());
        }
        Ok(())
    }

    fn check_mac(&self, mut cipher: Cipher, found: Mac) -> Result<()> {
        let aad = self.metadata.mac_aad();
        match cipher.decrypt(&self.metadata.mac, aad.as_bytes()) {
            Some((stored, _)) if stored == found.finish().as_bytes() => Ok(()),
            _ => Err(tampered("MAC")),
        }
    }

    fn damaged_at(&self, token: Token<'_>) -> Error {
        let before = &self.text[..json::offset(&self.text, token.raw)];
        let line = before.matches('\n').count() + 1;
        error!("the value on line {line} does not decrypt, so the MAC cannot match: the file was changed").corrupt()
    }
}

fn tampered(what: &str) -> Error {
    error!("the {what} does not match: the file was changed after it was encrypted").corrupt()
}

struct Pass {
    cipher: Cipher,
    path: Path,
    mac: Mac,
    writer: Writer,
    html: bool,
}

impl Pass {
    /// sops hashes a value as it would print it, not as it was stored.
    #[inline]
    fn encrypted(&mut self, token: Token<'_>) -> Option<()> {
        let unescaped = token.escaped.then(|| json::unescape(token.raw));
        let plain = (token.kind == Kind::String).then(|| token.inner());
        let text = unescaped.as_deref().or(plain)?;
        let (plaintext, kind) = self.cipher.decrypt(text, self.path.aad())?;
        let (out, text) = (&mut self.writer.out, || std::str::from_utf8(plaintext).ok());
        let number = match kind {
            "str" | "time" => {
                self.mac.add(plaintext);
                json::escape(out, plaintext, self.html);
                return Some(());
            }
            "bool" => {
                let value = text()?.to_lowercase().parse().ok()?;
                self.mac.add(bool_text(value));
                out.extend_from_slice(if value { b"true" } else { b"false" });
                return Some(());
            }
            "int" => text()?.parse::<i64>().ok()?.to_string().into(),
            "float" => json::rounded(text()?)?,
            _ => return None,
        };
        self.mac.add(number.as_bytes());
        out.extend_from_slice(number.as_bytes());
        Some(())
    }

    fn clear(&mut self, token: Token<'_>, authenticated: bool) {
        self.writer.out.extend_from_slice(token.raw.as_bytes());
        let mac = &mut self.mac;
        match token.kind {
            _ if !authenticated => {}
            Kind::String => mac.add(json::unescape(token.raw).as_bytes()),
            Kind::Bool => mac.add(bool_text(token.raw == "true")),
            _ => mac.add(json::rounded(token.raw).unwrap_or_default().as_bytes()),
        }
    }
}
