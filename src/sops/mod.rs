//! The SOPS JSON format: bytes in, bytes out. Knows nothing of Terraform.
//!
//! Stock sops opens all that is written here. What it would lose (layout, long numbers, odd escapes) is held in an
//! encrypted record that it ignores. Recipients and rules for writing never come from an encrypted file.

mod cipher;
mod decrypt;
mod encrypt;
mod identities;
mod keys;
mod metadata;
mod path;
mod recipients;
mod rules;
mod shamir;

pub use decrypt::{Decrypted, Envelope};
pub use encrypt::{Previous, encrypt};
pub use identities::{Identities, default_key_file};
pub use keys::{Keyring, Wrapped};
pub use metadata::{has_conflict_markers, is_encrypted};
pub use recipients::{Recipient, Recipients};
pub use rules::{FILE as RULES_FILE, Rules};
