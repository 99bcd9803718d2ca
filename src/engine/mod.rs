//! Terraform, OpenTofu and Terragrunt as programs: their arguments, their process, and the files that they leave.

mod call;
mod child;
mod files;
mod in_use;
mod links;
mod plan;
mod record;
mod relay;
pub mod terragrunt;

pub use call::{Call, Use, add_flag, init_overrides, pass_lock_timeout};
pub use child::{Signals, replace_process};
pub use files::{ERRORED, backups, errored_files, selected_workspace};
pub use in_use::{BackendInUse, Origin};
pub use links::{Link, Links, ROOT, pass_paths};
pub use record::BackendRecord;
pub use relay::Relays;
