//! The command line as typed. Help, completions, the man page and the reference all come from here.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use crate::commands::options::Stacks;
use crate::commands::*;

pub const GROUPS: [(&str, &[&str]); 6] = [
    ("Daily use", &["activate", "run", "status", "list", "diff"]),
    ("Tier 0 in git", &["encrypt", "decrypt", "merge", "rekey"]),
    ("Moving state", &["migrate", "retire"]),
    ("CI", &["bootstrap", "verify"]),
    ("Recovery", &["history", "backup", "restore", "unlock"]),
    ("Set-up", &["init", "doctor", "guard", "completions", "man"]),
];

const AFTER_HELP: &str = "\
Examples:
  eval \"$(tgstate activate)\"               then use terragrunt as ever
  tgstate status                           every state, and what to do next
  tgstate run vault -- terragrunt apply    decrypt, apply, encrypt
  tgstate migrate --dry-run                what would move into PostgreSQL

Exit codes: 0 done, 1 error, 3 refused or verification failed, 4 locked.
`run` passes on its command's code.";

/// Encrypt, migrate and verify Terraform and OpenTofu state in Terragrunt monorepos
#[derive(Parser)]
#[command(name = "tgstate", version, after_help = AFTER_HELP, arg_required_else_help = true, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Work as if started in DIR
    #[arg(short = 'C', value_name = "DIR", global = true)]
    pub dir: Option<PathBuf>,
    /// Print the report as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
    /// Print only results that were asked for, warnings and errors
    #[arg(short, long, global = true, conflicts_with = "verbose")]
    pub quiet: bool,
    /// Print each step
    #[arg(short, long, global = true)]
    pub verbose: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Turn the gate on in a shell, so that plain terragrunt, tofu and terraform are safe
    Activate(activate::Args),
    /// Run one command with the gate on
    Run(run::Args),
    /// Show every copy of each state, and what to do next
    Status(Stacks),
    /// Show each stack's tier, backend and location
    List(Stacks),
    /// Compare two versions by resource address
    Diff(diff::Args),
    /// Encrypt Tier 0 plaintexts to their .enc files
    Encrypt(encrypt::Args),
    /// Decrypt Tier 0 .enc files to their plaintexts
    Decrypt(decrypt::Args),
    /// Resolve a git conflict on a .enc file, a forked plaintext, or a file beside a row
    Merge(merge::Args),
    /// Give files a new data key and exactly the configured recipients
    Rekey(rekey::Args),
    /// Move each state to where its HCL now says it belongs
    Migrate(migrate::Args),
    /// Keep and remove the state of a stack that is gone for good
    Retire(retire::Args),
    /// Log in, check Vault and the database, and decrypt Tier 0
    Bootstrap(bootstrap::Args),
    /// Check every state strictly
    Verify(verify::Args),
    /// List a state's versions in git, the database and the kept copies
    History(history::Args),
    /// Write every state to a folder of SOPS files
    Backup(backup::Args),
    /// Bring states back from a backup, a file, git or the history
    Restore(restore::Args),
    /// Show who holds a stack's lock, and end it
    Unlock(unlock::Args),
    /// Set a repository up, or adopt one, without overwriting anything
    Init(init::Args),
    /// Check each link of the set-up, and change nothing
    Doctor(Stacks),
    /// As a Terragrunt hook, stop a call outside the gate that would do harm
    Guard(guard::Args),
    /// Print shell completions
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man,
    /// Merge an encrypted file or the ledger for git
    #[command(hide = true)]
    MergeDriver(merge_driver::Args),
    /// Summarise an encrypted file for `git diff`
    #[command(hide = true)]
    Textconv {
        #[arg(allow_hyphen_values = true)]
        file: PathBuf,
    },
}
