//! The arguments that several commands take, and opening the repository by them.

use std::time::Duration;

use clap::{Args, ValueEnum};

use crate::config::parse_duration;
use crate::env;
use crate::error::{Result, error};
use crate::repo::{Listing, Options, Repo, Report, Selection, StateName};
use crate::stack::{Target, select};
use crate::state::Verdict;

/// Opens the repository for a command that changes nothing.
pub fn open_to_read() -> Result<&'static Repo> {
    open(Options::default())
}

fn open(options: Options) -> Result<&'static Repo> {
    // It lives until the process ends, which frees it faster than dropping would.
    Ok(Box::leak(Box::new(Repo::open(options)?)))
}

#[derive(Args)]
pub struct Stacks {
    /// Paths, folder names or globs [default: the stack here, else all below]
    #[arg(value_name = "STACK")]
    pub patterns: Vec<String>,
    /// Cover this workspace only; for `run`, select it
    #[arg(long, value_name = "NAME")]
    pub workspace: Option<String>,
}

impl Stacks {
    pub fn select<'a>(&self, repo: &'a Repo) -> Result<Selection<'a>> {
        let stacks = select::select(&repo.finder, &repo.checkout.cwd, &self.patterns)?;
        let mut selection = Selection::new(repo, stacks);
        selection.named = !self.patterns.is_empty();
        selection.workspace.clone_from(&self.workspace);
        Ok(selection)
    }

    /// An option that can drop a state works only on stacks that the user has named.
    pub fn require_named(&self, option: &str) -> Result<()> {
        if self.patterns.is_empty() {
            let error = error!("{option} needs the stacks named on the command line");
            return Err(error);
        }
        Ok(())
    }

    /// Where the one name given is no stack: the state that it names instead, and its workspaces.
    pub fn without_stack(&self, repo: &Repo) -> Result<Option<(StateName, Vec<Target>)>> {
        let [text] = &self.patterns[..] else {
            return Ok(None);
        };
        let name = StateName::parse(repo, text, None)?;
        let targets = name.targets(repo, self.workspace.as_deref(), Listing::Offline)?;
        Ok(Some((name, targets)))
    }
}

#[derive(Args, Default)]
pub struct Writing {
    /// Show the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// How long to wait for a lock; 0 fails at once [default: TG_LOCK_TIMEOUT, else 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub lock_timeout: Option<Duration>,
}

impl Writing {
    pub fn open(&self) -> Result<&'static Repo> {
        self.open_with(false)
    }

    pub fn open_with(&self, without_vault: bool) -> Result<&'static Repo> {
        let by_variable =
            || env::var("TG_LOCK_TIMEOUT").map_or(Ok(Duration::from_mins(5)), parse_duration);
        let lock_timeout = self.lock_timeout.map_or_else(by_variable, Ok);
        let lock_timeout = lock_timeout.map_err(|error| error.within("TG_LOCK_TIMEOUT"))?;
        let repo = open(Options {
            dry_run: self.dry_run,
            lock_timeout,
            without_vault,
        })?;
        let _ = std::thread::Builder::new().spawn(|| repo.read_ahead());
        Ok(repo)
    }
}

#[derive(Args)]
pub struct Committing {
    /// Commit the encrypted states and the ledger, and nothing else
    #[arg(long)]
    commit: bool,
    #[command(flatten)]
    pub basic: Writing,
}

impl Committing {
    pub fn open(&self) -> Result<&'static Repo> {
        self.basic.open()
    }

    pub fn commits(&self, repo: &Repo) -> bool {
        self.commit || repo.config.git.commit
    }

    /// Commits what a command has done, if the user or the settings ask for it.
    pub fn finish(&self, repo: &Repo, mut report: Report, summary: &str) -> Report {
        if self.commits(repo) && !repo.dry_run {
            let committed = crate::repo::commit(repo, &report, summary);
            report.errors.extend(committed.err());
        }
        report
    }
}

#[derive(Args)]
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
    pub fn verdict(&self, stacks: &Stacks) -> Result<Option<Verdict>> {
        if self.accept.is_some() {
            stacks.require_named("--accept")?;
        }
        Ok(self.accept.map(|refusal| match refusal {
            Refusal::Behind => Verdict::Behind,
            Refusal::Forked => Verdict::Forked,
            Refusal::Unrelated => Verdict::Unrelated,
        }))
    }
}
