//! The gate, which every call of an engine passes: where the call is, which states it uses, and running it on them.

mod call_log;
mod copies;
mod own_state;
mod passage;
mod placement;
mod setup;
mod site;

pub use call_log::CallLog;
pub use passage::pass;
pub use placement::{Placement, unplaced};
pub use site::Site;
