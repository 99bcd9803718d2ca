//! Encrypts, migrates and verifies Terraform and OpenTofu state in Terragrunt monorepos.
//!
//! The command line is the interface; `docs/design.md` has the invariants, and the order in which modules may
//! import each other. To follow a command, start at its file in `commands`.

mod backend;
mod checkout;
mod cli;
mod commands;
mod config;
mod engine;
mod env;
mod error;
mod flags;
mod fs;
mod gate;
mod git;
mod hcl;
mod json;
mod model;
mod net;
mod notice;
mod pg;
mod records;
mod repo;
mod sops;
mod stack;
mod state;
mod threads;
mod vault;
mod yaml;

pub use cli::main;
