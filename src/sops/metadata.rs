//! The `sops` object of a file, and tgstate's record inside it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::cipher::Cipher;
use crate::error::{Context, Result, error};
use crate::json::{self, Layout, Spacing};

pub const RECORD_FORMAT: u32 = 1;
const RECORD_AAD: &str = "sops:tgstate:";

/// The fields are in the order in which sops writes them.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Metadata {
    #[serde(flatten)]
    pub keys: Keys,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encrypted_regex: Option<String>,
    pub lastmodified: String,
    pub mac: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tgstate: Option<String>,
    pub version: String,
    #[serde(skip_serializing)]
    pub mac_only_encrypted: bool,
    #[serde(skip_serializing)]
    pub unencrypted_suffix: Option<String>,
    #[serde(skip_serializing)]
    pub encrypted_suffix: Option<String>,
    #[serde(skip_serializing)]
    pub unencrypted_regex: Option<String>,
    #[serde(skip_serializing)]
    pub unencrypted_comment_regex: Option<String>,
    #[serde(skip_serializing)]
    pub encrypted_comment_regex: Option<String>,
}

/// The data key, wrapped for each recipient: in one group, or as shares in several.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Keys {
    #[serde(flatten)]
    pub flat: Group,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_groups: Option<Vec<Group>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shamir_threshold: Option<usize>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Group {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub age: Option<Vec<AgeEntry>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hc_vault: Option<Vec<TransitEntry>>,
    #[serde(skip_serializing)]
    pgp: Option<Vec<Value>>,
    #[serde(skip_serializing)]
    kms: Option<Vec<Value>>,
    #[serde(skip_serializing)]
    gcp_kms: Option<Vec<Value>>,
    #[serde(skip_serializing)]
    azure_kv: Option<Vec<Value>>,
    #[serde(skip_serializing)]
    hckms: Option<Vec<Value>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct AgeEntry {
    pub enc: String,
    pub recipient: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TransitEntry {
    pub created_at: String,
    pub enc: String,
    pub engine_path: String,
    pub key_name: String,
    pub vault_address: String,
}

impl Keys {
    pub fn groups(&self) -> &[Group] {
        let groups = self.key_groups.as_deref().filter(|all| !all.is_empty());
        groups.unwrap_or(std::slice::from_ref(&self.flat))
    }

    /// How many groups it takes to open the file.
    pub fn threshold(&self) -> usize {
        self.shamir_threshold
            .filter(|count| *count > 0 && self.groups().len() > 1)
            .unwrap_or(self.groups().len())
    }
}

impl Group {
    /// The names of the keys of kinds that tgstate does not use.
    pub fn foreign(&self) -> impl Iterator<Item = String> {
        let lists = [
            ("pgp", &self.pgp, "fp"),
            ("kms", &self.kms, "arn"),
            ("gcp_kms", &self.gcp_kms, "resource_id"),
            ("azure_kv", &self.azure_kv, "name"),
            ("hckms", &self.hckms, "key_id"),
        ];
        lists.into_iter().flat_map(|(kind, list, id)| {
            list.iter()
                .flatten()
                .map(move |entry| format!("{kind} {}", entry[id].as_str().unwrap_or_default()))
        })
    }
}

/// Which values of a file are encrypted: those under a key that matches, or all others.
pub struct Rule {
    test: Test,
    pub encrypts_matches: bool,
}

enum Test {
    Nothing,
    Suffix(String),
    Pattern(Regex),
}

impl Rule {
    #[inline]
    pub fn matches(&self, key: &str) -> bool {
        match &self.test {
            Test::Nothing => false,
            Test::Suffix(suffix) => key.ends_with(suffix),
            Test::Pattern(pattern) => pattern.is_match(key),
        }
    }
}

impl Metadata {
    /// Finds the `sops` member of a document, and returns it with its text.
    pub fn find(text: &str) -> Result<(Self, &str)> {
        if text.is_empty() {
            return Err(error!("the file is empty (zero bytes)").corrupt());
        }
        let value = match last_member(text) {
            Some(value) => value,
            None => json::get(&json::members(text)?, "sops")
                .ok_or_else(|| error!("not a SOPS file: it has no `sops` key").corrupt())?,
        };
        // serde's own message could quote a value of a file that only looks encrypted.
        let metadata = serde_json::from_str(value)
            .map_err(|_| error!("the `sops` metadata is malformed").corrupt())?;
        Ok((metadata, value))
    }

    pub fn rule(&self) -> Rule {
        let set = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
        // As in sops, a pattern that does not compile matches nothing.
        let pattern = |text: String| Regex::new(&text).map_or(Test::Nothing, Test::Pattern);
        let (encrypted, clear) = (set(&self.encrypted_regex), set(&self.unencrypted_regex));
        let clear_suffix = set(&self.unencrypted_suffix).unwrap_or_else(|| "_unencrypted".into());
        let (test, encrypts_matches) = match (encrypted, clear, set(&self.encrypted_suffix)) {
            (Some(all), ..) if all == ".*" => (Test::Nothing, false),
            (Some(text), ..) => (pattern(text), true),
            (_, Some(text), _) => (pattern(text), false),
            (_, _, Some(suffix)) => (Test::Suffix(suffix), true),
            // JSON has no comments for these to match.
            _ if set(&self.encrypted_comment_regex).is_some() => (Test::Nothing, true),
            _ if set(&self.unencrypted_comment_regex).is_some() => (Test::Nothing, false),
            _ => (Test::Suffix(clear_suffix), false),
        };
        Rule {
            test,
            encrypts_matches,
        }
    }

    /// `lastmodified` as Go prints it after parsing, which authenticates the MAC.
    pub fn mac_aad(&self) -> String {
        let (time, rest) = self.lastmodified.split_at_checked(19).unwrap_or_default();
        let zone = rest.trim_start_matches(|c: char| c == '.' || c.is_ascii_digit());
        let is_utc = matches!(zone, "+00:00" | "-00:00");
        format!("{time}{}", if is_utc { "Z" } else { zone })
    }

    pub fn record(&self, cipher: &mut Cipher) -> Result<Option<Record>> {
        let Some(text) = &self.tgstate else {
            return Ok(None);
        };
        let damaged = || error!("the file's tgstate record is damaged").corrupt();
        let decrypted = cipher.decrypt(text, RECORD_AAD.as_bytes());
        let (plaintext, _) = decrypted.ok_or_else(damaged)?;
        let record: Value = serde_json::from_slice(plaintext).map_err(|_| damaged())?;
        if record["format"] != RECORD_FORMAT {
            return Err(crate::error::Error::newer_format("the file"));
        }
        let record = serde_json::from_value(record).map_err(|_| damaged())?;
        Ok(Some(record))
    }
}

/// The value of a final `sops` member, which is where sops puts it. This spares a pass over the document.
fn last_member(text: &str) -> Option<&str> {
    let at = memchr::memmem::rfind(text.as_bytes(), b"\"sops\"")
        .filter(|at| !text[..*at].ends_with('\\'))?;
    let rest = text[at + 6..].trim_start().strip_prefix(':')?;
    let value = rest.trim_end().strip_suffix('}')?.trim();
    let has_members = json::members(value).is_ok_and(|members| !members.is_empty());
    has_members.then_some(value)
}

pub fn is_encrypted(text: &str) -> bool {
    memchr::memmem::rfind(text.as_bytes(), b"\"sops\"").is_some() && Metadata::find(text).is_ok()
}

pub fn has_conflict_markers(text: &str) -> bool {
    text.starts_with("<<<<<<<") || memchr::memmem::find(text.as_bytes(), b"\n<<<<<<<").is_some()
}

/// What sops would lose, and what the next write needs to know.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub(super) format: u32,
    pub(super) layout: Layout,
    pub(super) spacing: Spacing,
    /// Tokens that decrypting would spell otherwise, by their place among the strings and numbers.
    pub(super) literals: Vec<(usize, String)>,
    /// A digest of the recipients that the data key was wrapped for.
    pub(super) recipients: String,
    /// When the data key was drawn, in Unix seconds.
    pub key_created: i64,
    /// SHA-256 of the plaintext.
    pub(super) digest: String,
    /// Whatever the caller wants to find again.
    pub note: Value,
}

impl Record {
    pub(super) fn encrypt(&self, cipher: &mut Cipher) -> Result<String> {
        let text = serde_json::to_string(self).context("cannot write the record")?;
        cipher.encrypt_text(&text, RECORD_AAD)
    }
}

pub fn digest_text(hash: Sha256) -> String {
    STANDARD_NO_PAD.encode(hash.finalize())
}
