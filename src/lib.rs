//! Encrypts, migrates and verifies Terraform and OpenTofu state in Terragrunt monorepos.
//!
//! The command line is the interface; `docs/design.md` has the invariants. A module imports only from the groups
//! above its own.

mod env;
mod error;
mod notice;

mod threads;

mod fs;
mod json;
mod net;
mod yaml;

mod git;
mod hcl;
mod state;

mod config;
mod pg;
mod stack;
mod vault;

mod sops;

mod store;

mod ops;

mod cli;

pub use cli::main;
