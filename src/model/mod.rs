//! What tells states apart, and what is known about one. No I/O.

mod address;
mod facts;
mod health;
mod id;
mod refusal;
mod version;

pub use address::{Address, Row, ServerId};
pub use facts::{Facts, LastWrite, Role, StateCopy, Stranded};
pub use health::{Finding, Purpose, blocks, check_journal, first_blocking, health};
pub use id::{DEFAULT_WORKSPACE, StateId, split_variant};
pub use refusal::{Direction, errored_refusal, refusal, shared_refusal, short_of_ledger};
pub use version::{Found, Version};
