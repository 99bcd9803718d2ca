//! Terraform, OpenTofu and Terragrunt as programs: what a command reaches, its process, and the files that it leaves.

mod child;
mod files;
mod scope;

pub use child::Signals;
pub use files::{BackendRecord, backups, errored_files, selected_workspace};
pub use scope::Scope;
