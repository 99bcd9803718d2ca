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

mod config;
mod git;
mod hcl;
mod state;

mod checkout;
mod pg;
mod vault;

mod sops;

mod model;

mod stack;

mod engine;
mod records;

mod backend;

mod repo;

mod commands;

mod cli;

pub use cli::main;
