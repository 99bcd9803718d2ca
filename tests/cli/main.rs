//! The binary, run as users run it, against the real PostgreSQL, Vault, sops, git and engines on loopback.
//!
//! Names that start with `l1` to `l20` are ways in which wrapper scripts lose state; `docs/design.md` lists them.

#![allow(
    clippy::disallowed_methods,
    clippy::print_stdout,
    reason = "tests write files plainly, and report counts"
)]

mod backends;
mod branches;
mod connections;
mod crashes;
mod detection;
mod documentation;
mod encryption;
mod faults;
mod forks;
mod formats;
mod gate;
mod gate_calls;
mod gate_kills;
mod git_losses;
mod guard;
mod identity;
mod input;
mod keys;
mod leftovers;
mod listing;
mod migration;
mod pipelines;
mod properties;
mod races;
mod recovery;
mod renaming;
mod retiring;
mod running;
mod secrets;
mod setup;
mod support;
mod variants;
mod vault_lock;

#[test]
fn every_test_file_is_a_module() {
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli")).unwrap() {
        let name = file
            .unwrap()
            .path()
            .file_stem()
            .unwrap()
            .to_string_lossy()
            .into_owned();
        assert!(
            name == "main" || include_str!("main.rs").contains(&format!("mod {name};")),
            "{name} is not run"
        );
    }
}
