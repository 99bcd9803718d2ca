//! The command line as typed. Help, completions, the man page and the reference all come from here.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::state::Verdict;
use crate::state::merge::Side;

pub const GROUPS: [(&str, &[&str]); 6] = [
    ("Daily use", &["run", "status", "list", "diff"]),
    ("Tier 0 in git", &["encrypt", "decrypt", "merge", "rekey"]),
    ("Moving state", &["migrate", "retire"]),
    ("CI", &["bootstrap", "verify"]),
    ("Recovery", &["history", "backup", "restore", "unlock"]),
    ("Set-up", &["init", "doctor", "completions", "man"]),
];

const AFTER_HELP: &str = "\
Examples:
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

#[derive(Args)]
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

#[derive(Args, Default)]
pub struct Stacks {
    /// Paths, folder names or globs [default: the stack here, else all below]
    #[arg(value_name = "STACK")]
    pub patterns: Vec<String>,
    /// Cover this workspace only; for `run`, select it
    #[arg(long, value_name = "NAME")]
    pub workspace: Option<String>,
}

#[derive(Args, Default, Clone, Copy)]
pub struct Write {
    /// Show the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// How long to wait for a lock; 0 fails at once [default: TG_LOCK_TIMEOUT, else 5m]
    #[arg(long, value_name = "DURATION", value_parser = |text: &str| crate::config::parse_duration(text).map_err(|error| error.message))]
    pub lock_timeout: Option<Duration>,
}

#[derive(Args, Default, Clone, Copy)]
pub struct Commit {
    /// Commit the encrypted states and the ledger, and nothing else
    #[arg(long)]
    pub commit: bool,
}

#[derive(Args, Default, Clone, Copy)]
pub struct Accept {
    /// Override this one refusal, for the stacks named
    #[arg(long, value_name = "VERDICT")]
    accept: Option<Refusal>,
}

#[derive(ValueEnum, Clone, Copy)]
enum Refusal {
    Behind,
    Forked,
    Unrelated,
}

impl Accept {
    pub fn verdict(self) -> Option<Verdict> {
        self.accept.map(|refusal| match refusal {
            Refusal::Behind => Verdict::Behind,
            Refusal::Forked => Verdict::Forked,
            Refusal::Unrelated => Verdict::Unrelated,
        })
    }
}

/// The options of a command that writes a state and the files that git tracks.
#[derive(Args)]
pub struct Change {
    #[command(flatten)]
    pub stacks: Stacks,
    #[command(flatten)]
    pub accept: Accept,
    #[command(flatten)]
    pub commit: Commit,
    #[command(flatten)]
    pub write: Write,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command with state and credentials ready, and encrypt afterwards
    #[command(
        after_help = "Examples:\n  tgstate run -- terragrunt plan\n  tgstate run vault --commit -- terragrunt apply\n  tgstate run -- terragrunt run --all plan"
    )]
    Run {
        #[command(flatten)]
        stacks: Stacks,
        /// Go on without Vault's lock, as when Vault itself is being rebuilt
        #[arg(long)]
        local_lock: bool,
        #[command(flatten)]
        commit: Commit,
        #[command(flatten)]
        write: Write,
        /// The command. An engine starts in the stack, if exactly one is named
        #[arg(last = true, required = true, value_name = "COMMAND")]
        command: Vec<OsString>,
    },
    /// Show every copy of each state, and what to do next
    Status(Stacks),
    /// Show each stack's tier, backend and location
    List(Stacks),
    /// Compare two versions by resource address
    #[command(
        after_help = "A VERSION is a git revision, a file, a backup folder, an id from `history`, `base` or `errored`.\n\nExamples:\n  tgstate diff vault\n  tgstate diff redis --from pg-41"
    )]
    Diff {
        #[command(flatten)]
        stacks: Stacks,
        /// The older side [default: the stored state]
        #[arg(long, value_name = "VERSION")]
        from: Option<String>,
        /// The newer side [default: the working copy, else the stored state]
        #[arg(long, value_name = "VERSION")]
        to: Option<String>,
        /// Show values, except those that the state marks sensitive
        #[arg(long)]
        show_values: bool,
    },
    /// Encrypt Tier 0 plaintexts to their .enc files
    #[command(after_help = "Example:\n  tgstate encrypt vault --remove --commit")]
    Encrypt {
        /// Delete the plaintext and its backups once the result is proved
        #[arg(long)]
        remove: bool,
        #[command(flatten)]
        change: Change,
    },
    /// Decrypt Tier 0 .enc files to their plaintexts
    Decrypt {
        #[command(flatten)]
        stacks: Stacks,
        #[command(flatten)]
        accept: Accept,
        #[command(flatten)]
        write: Write,
    },
    /// Resolve a git conflict on a .enc file, or a forked plaintext
    #[command(
        after_help = "In a git conflict the sides are git's, which a rebase swaps. Otherwise ours is the plaintext.\n\nExample:\n  tgstate merge vault --take vault_mount.kv=theirs"
    )]
    Merge {
        #[command(flatten)]
        stacks: Stacks,
        /// Settle an address that both sides changed
        #[arg(long, value_name = "ADDRESS=ours|theirs", value_parser = take)]
        take: Vec<(String, Side)>,
        #[command(flatten)]
        commit: Commit,
        #[command(flatten)]
        write: Write,
    },
    /// Give files a new data key and exactly the configured recipients
    Rekey {
        #[command(flatten)]
        stacks: Stacks,
        #[command(flatten)]
        commit: Commit,
        #[command(flatten)]
        write: Write,
    },
    /// Move each state to where its HCL now says it belongs
    #[command(
        after_help = "Examples:\n  tgstate migrate --commit\n  tgstate migrate cache --from stacks/redis"
    )]
    Migrate {
        /// Leave the sources in place
        #[arg(long)]
        keep_source: bool,
        /// Retire a named stack's sources, and leave the destination as it is
        #[arg(long, conflicts_with = "keep_source")]
        discard_source: bool,
        /// The path that the stack had before a rename, a state file, or pg:SCHEMA
        #[arg(long, value_name = "OLD_PATH")]
        from: Option<String>,
        #[command(flatten)]
        change: Change,
    },
    /// Keep and remove the state of a stack that is gone for good
    #[command(
        after_help = "For a stack that still exists, this only drops the ledger's entry of a state that is missing.\n\nExample:\n  tgstate retire stacks/old"
    )]
    Retire {
        /// An orphan as `status` names it: a stack's path, a state file, or pg:SCHEMA
        orphan: String,
        /// Cover this workspace only
        #[arg(long, value_name = "NAME")]
        workspace: Option<String>,
        #[command(flatten)]
        commit: Commit,
        #[command(flatten)]
        write: Write,
    },
    /// Log in, check Vault and the database, and decrypt Tier 0
    #[command(
        after_help = "Example:\n  tgstate bootstrap --env-file /tmp/tgstate.env && . /tmp/tgstate.env"
    )]
    Bootstrap {
        #[command(flatten)]
        stacks: Stacks,
        /// Write the credentials to FILE for a shell to source [default: GITHUB_ENV under GitHub Actions]
        #[arg(long, value_name = "FILE")]
        env_file: Option<PathBuf>,
        #[command(flatten)]
        write: Write,
    },
    /// Check every state strictly
    #[command(
        after_help = "Examples:\n  tgstate verify --tier 0\n  tgstate verify --against v1.4.0"
    )]
    Verify {
        /// Check this tier only
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(0..=1))]
        tier: Option<u8>,
        /// Audit today's states against those of a git revision, a checkout or a backup
        #[arg(long, value_name = "REV|DIR")]
        against: Option<String>,
        /// Enter what is found in the ledger
        #[arg(long)]
        record: bool,
        /// Check the staged files instead: no plaintext state, no empty or conflicted .enc
        #[arg(long, conflicts_with_all = ["tier", "against", "record", "patterns"])]
        staged: bool,
        #[command(flatten)]
        change: Change,
    },
    /// List a state's versions in git, the database and the kept copies
    #[command(after_help = "Examples:\n  tgstate history redis\n  tgstate history --enable")]
    History {
        #[command(flatten)]
        stacks: Stacks,
        /// Install the trigger that keeps each row that anyone replaces or deletes
        #[arg(long)]
        enable: bool,
        /// Remove the trigger, and leave what it has kept
        #[arg(long, conflicts_with = "enable")]
        disable: bool,
        #[command(flatten)]
        write: Write,
    },
    /// Write every state to a folder of SOPS files
    Backup {
        #[command(flatten)]
        stacks: Stacks,
        /// The folder, which may hold an earlier backup
        #[arg(long, value_name = "DIR")]
        to: PathBuf,
        #[command(flatten)]
        accept: Accept,
        #[command(flatten)]
        write: Write,
    },
    /// Bring states back from a backup, a file, git or the history
    #[command(
        after_help = "Examples:\n  tgstate restore --from ../backup\n  tgstate restore redis --from pg-41 --accept behind"
    )]
    Restore {
        /// A backup folder, a state file, a git revision, an id from `history`, `base` or `errored`
        #[arg(long, value_name = "VERSION")]
        from: String,
        #[command(flatten)]
        change: Change,
    },
    /// Show who holds a stack's lock, and end it
    Unlock {
        #[command(flatten)]
        stacks: Stacks,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
        /// Forget the serial that a run left in the Vault lock and never pushed
        #[arg(long)]
        clear_serial: bool,
        #[command(flatten)]
        write: Write,
    },
    /// Set a repository up, or adopt one, without overwriting anything
    Init {
        /// Show the plan, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Check each link of the set-up, and change nothing
    Doctor(Stacks),
    /// Print shell completions
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man,
    /// Summarise an encrypted file for `git diff`
    #[command(hide = true)]
    Textconv {
        #[arg(allow_hyphen_values = true)]
        file: PathBuf,
    },
}

fn take(text: &str) -> Result<(String, Side), &'static str> {
    match text.rsplit_once('=') {
        Some((address, "ours")) => Ok((address.into(), Side::Ours)),
        Some((address, "theirs")) => Ok((address.into(), Side::Theirs)),
        _ => Err("expected ADDRESS=ours or ADDRESS=theirs"),
    }
}
