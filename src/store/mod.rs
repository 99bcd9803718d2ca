//! The places where a state lives, the ledger, and the one door through which every write goes.
//!
//! Raw writes to a state are private to this module. Anyone may read; only a [`Door`] changes or removes.

mod archive;
mod base;
mod connect;
mod door;
mod kept;
mod ledger;
mod place;
mod reach;
mod repo;
mod sealing;
mod slot;
mod sources;
mod survey;
mod timeline;

pub use archive::{Archive, Manifest, ManifestEntry};
pub use connect::own as own_conn_str;
pub use door::{Door, Intent, Receipt, Recording, extend_history};
pub use ledger::{FILE as LEDGER_FILE, Location};
pub use place::{Found, Place, Version, encrypted_path};
pub use reach::{PLAINTEXT_PATTERNS, backups};
pub use repo::{Options, Repo};
pub use sealing::Refresh;
pub use slot::{HISTORY_DEPTH, Slot, creation, is_ledgers, refusal, table_of};
pub use sources::Origin;
pub use survey::{Role, Survey};
pub use timeline::Moment;
