//! Encrypting a document in one pass. The result is decrypted and compared before it is returned.
//!
//! Each plaintext is the text that stock sops would write back for it. sops reuses a value's nonce when it rewrites a
//! file, so any other text would end up under one nonce with sops's version of it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use sha2::{Digest, Sha256};

use super::cipher::Cipher;
use super::metadata::{Metadata, RECORD_FORMAT, Record, digest_text};
use super::path::{Mac, Path, bool_text};
use super::{Decrypted, Envelope, Wrapped};
use crate::error::{Context, Result};
use crate::fs;
use crate::json::{self, Kind, Layout, Reader, Spacing, Token, Writer};

/// The oldest sops that is known to read these files.
const SOPS_VERSION: &str = "3.10.0";

/// Ascending offsets in a plaintext, each with the name of the part that begins there.
pub type Owners = Vec<(usize, String)>;

/// The version being replaced, under the same data key. A value that it has too, on the same path and with the same
/// owner, keeps its ciphertext.
pub struct Previous<'a> {
    pub plaintext: &'a str,
    pub decrypted: &'a Decrypted,
    pub owners: Owners,
    pub new_owners: Owners,
}

pub fn encrypt(
    plaintext: &str,
    key: &Wrapped,
    previous: Option<Previous<'_>>,
    note: impl FnOnce() -> Result<serde_json::Value> + Send,
) -> Result<Decrypted> {
    let layout = Layout::detect(plaintext);
    let mut cipher = Cipher::new(&key.key);
    let ((mut writer, mac, literals), (digest, note)) = crate::threads::both(
        || encrypt_values(plaintext, &layout, &mut cipher, previous.as_ref()),
        || Ok((digest_text(Sha256::new_with_prefix(plaintext)), note()?)),
    )?;
    drop(previous);
    let lastmodified = format!("{:.0}", jiff::Timestamp::now());
    let mut metadata = Metadata {
        keys: key.keys.clone(),
        encrypted_regex: Some(".*".into()),
        mac: cipher.encrypt_text(&mac, &lastmodified)?,
        lastmodified,
        version: SOPS_VERSION.into(),
        ..Metadata::default()
    };
    let (recipients, key_created) = (key.recipients().digest(), key.created);

    let mut record = Record {
        format: RECORD_FORMAT,
        layout,
        spacing: Spacing::default(),
        literals,
        recipients,
        key_created,
        digest,
        note,
    };
    writer.token(Kind::Key, "\"sops\"");
    let text = String::from_utf8(std::mem::take(&mut writer.out)).context("cannot encrypt")?;
    let body = text.len();
    metadata.tgstate = Some(record.encrypt(&mut cipher)?);
    let mut envelope = with_metadata(text, body, &metadata)?;
    // Engines keep to their layout, so departures from it are looked for only now.
    if envelope.decrypt(&key.key, false).is_err() {
        record.spacing = Spacing::of(plaintext, &record.layout)?;
        metadata.tgstate = Some(record.encrypt(&mut cipher)?);
        envelope = with_metadata(envelope.text, body, &metadata)?;
        let failure = "the encrypted result failed its check, so nothing was written";
        envelope.decrypt(&key.key, false).context(failure)?;
    }
    Ok(Decrypted {
        envelope,
        record: Some(record),
        exact: true,
        key: key.key.clone(),
    })
}

/// Ends the first `body` bytes of a document with its metadata.
fn with_metadata(mut text: String, body: usize, metadata: &Metadata) -> Result<Envelope> {
    let tail = serde_json::to_string(metadata).context("cannot encrypt")?;
    let tail = json::reformat(&tail, &Layout::indented("\t"))?;
    text.truncate(body);
    text.extend([&tail.trim_end().replace('\n', "\n\t"), "\n}\n"]);
    check_size(text.len())?;
    Envelope::parse(text)
}

#[inline]
fn check_size(size: usize) -> Result<()> {
    fs::check_size(size as u64, fs::STATE_LIMIT).map_err(|error| error.within("once encrypted"))
}

type Literals = Vec<(usize, String)>;

/// Encrypts all but the closing brace.
fn encrypt_values(
    plaintext: &str,
    layout: &Layout,
    cipher: &mut Cipher,
    previous: Option<&Previous<'_>>,
) -> Result<(Writer, String, Literals)> {
    let mut reusable = previous.map(Reusable::index).transpose()?;
    let mut writer = Writer::new(&Layout::indented("\t"), plaintext.len() * 2 + 4096);
    let (mut reader, mut path, mut mac) =
        (Reader::new(plaintext), Path::default(), Mac::new(false));
    let (mut literals, mut leaves) = (Literals::new(), 0);
    let (mut unescaped, mut respelled) = (String::new(), Vec::new());
    while let Some(token) = reader.next()?
        && reader.depth() > 0
    {
        path.follow(&token, |_| false);
        if !is_secret(&token) {
            writer.token(token.kind, token.raw);
            continue;
        }
        let number;
        let (value, kind, survives) = match token.kind {
            Kind::String if !token.escaped => (token.inner().as_bytes(), "str", true),
            Kind::String => {
                unescaped.clear();
                respelled.clear();
                json::unescape_into(&mut unescaped, token.inner());
                json::escape(&mut respelled, unescaped.as_bytes(), layout.escape_html);
                let survives = respelled == token.raw.as_bytes();
                (unescaped.as_bytes(), "str", survives)
            }
            Kind::Bool => (bool_text(token.raw == "true"), "bool", true),
            _ if token.raw != "-0" && token.raw.parse::<i64>().is_ok() => {
                (token.raw.as_bytes(), "int", true)
            }
            _ => {
                number = json::rounded(token.raw).unwrap_or_default();
                // To sops a float 0 and -0 are one value, which it would put under one nonce.
                let kind = if number == "0" { "int" } else { "float" };
                (number.as_bytes(), kind, number == token.raw)
            }
        };
        if !survives {
            literals.push((leaves, token.raw.into()));
        }
        leaves += 1;
        mac.add(value);
        let out = writer.begin(Kind::String);
        let offset = json::offset(plaintext, token.raw);
        let reusable = reusable.as_mut();
        if let Some(old) = reusable.and_then(|all| all.take(offset, &path, token)) {
            out.extend_from_slice(old.as_bytes());
        } else {
            out.push(b'"');
            cipher.encrypt(out, value, path.aad(), kind)?;
            out.push(b'"');
        }
        check_size(out.len())?;
    }
    Ok((writer, mac.finish(), literals))
}

/// sops leaves null and the empty string as they are.
#[inline(always)]
fn is_secret(token: &Token<'_>) -> bool {
    matches!(token.kind, Kind::String | Kind::Number | Kind::Bool) && token.raw != "\"\""
}

/// The old ciphertexts by owner, path and value. Each is handed out once, so that equal values never look equal.
struct Reusable<'a> {
    /// Each chain's first entry in `ciphertexts`.
    heads: HashMap<(u64, Cow<'a, str>), usize>,
    /// With the next entry of the same chain.
    ciphertexts: Vec<(&'a str, Option<usize>)>,
    hasher: RandomState,
    new_owners: &'a Owners,
}

impl<'a> Reusable<'a> {
    /// Walks the old plaintext and its ciphertext in step, since they have one shape.
    fn index(previous: &'a Previous<'a>) -> Result<Self> {
        let mut plain = Reader::new(previous.plaintext);
        let mut encrypted = Reader::new(&previous.decrypted.envelope.text);
        let (hasher, mut path, mut leaves) = (RandomState::new(), Path::default(), Vec::new());
        while let Some(token) = plain.next()?
            && plain.depth() > 0
        {
            let mut old = encrypted.expect()?;
            if old.kind == Kind::Key && encrypted.depth() == 1 && old.inner() == "sops" {
                let first = encrypted.expect()?;
                encrypted.rest_of(first)?;
                old = encrypted.expect()?;
            }
            path.follow(&token, |_| false);
            // A value that the old file left in clear must not stay so.
            if is_secret(&token) && old.raw != token.raw {
                let offset = json::offset(previous.plaintext, token.raw);
                let owner = owner(&previous.owners, offset);
                leaves.push((key(&hasher, owner, &path, token), old.raw));
            }
        }
        let mut heads = HashMap::with_capacity(leaves.len());
        let mut ciphertexts = Vec::with_capacity(leaves.len());
        for (key, ciphertext) in leaves.into_iter().rev() {
            ciphertexts.push((ciphertext, heads.insert(key, ciphertexts.len())));
        }
        Ok(Self {
            heads,
            ciphertexts,
            hasher,
            new_owners: &previous.new_owners,
        })
    }

    fn take(&mut self, offset: usize, path: &Path, token: Token<'a>) -> Option<&'a str> {
        use std::collections::hash_map::Entry;
        let key = key(&self.hasher, owner(self.new_owners, offset), path, token);
        let Entry::Occupied(mut head) = self.heads.entry(key) else {
            return None;
        };
        let (ciphertext, next) = self.ciphertexts[*head.get()];
        match next {
            Some(next) => head.insert(next),
            None => head.remove(),
        };
        Some(ciphertext)
    }
}

/// A string is the same value however it is escaped.
fn key<'a>(by: &RandomState, owner: &str, path: &Path, token: Token<'a>) -> (u64, Cow<'a, str>) {
    let is_string = token.kind == Kind::String;
    let text = is_string.then(|| json::unescape(token.raw));
    let place = by.hash_one((owner, path.aad(), is_string));
    (place, text.unwrap_or(token.raw.into()))
}

fn owner(owners: &Owners, offset: usize) -> &str {
    let begun = owners.partition_point(|(start, _)| *start <= offset);
    owners[..begun].last().map_or("", |(_, name)| name)
}
