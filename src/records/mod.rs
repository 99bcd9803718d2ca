//! What tgstate stores beside the states. Each format has a version, and a fixture that every later release opens.

mod base;
mod encryption;
mod journal;
mod kept;
mod last_write;
pub mod ledger;
mod manifest;

pub use base::Base;
pub use encryption::{Encryption, Reencrypt};
pub use journal::Journal;
pub use kept::{KeptCopies, Reason};
pub use last_write::LastWrites;
pub use ledger::Ledger;
pub use manifest::{Manifest, ManifestEntry};
