//! The arguments that several commands take, and opening the repository by them.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use crate::config::parse_duration;
use crate::error::{Result, error};
use crate::model::split_variant;
use crate::repo::{Listing, Options, Push, Repo, Report, Selection, StateName, commit, stacks};
use crate::stack::Target;
use crate::state::Verdict;
use crate::{engine, env};

/// The variable for `--local-lock`.
pub const LOCAL_LOCK: &str = "TGSTATE_LOCAL_LOCK";

pub fn usual_local_lock() -> bool {
    env::var(LOCAL_LOCK).is_some_and(env::is_true)
}

/// Opens the repository for a command that changes nothing.
pub fn open_to_read() -> Result<&'static Repo> {
    open(Options::default())
}

/// Opens the repository for one call of an engine, which has variables in the place of flags.
pub fn open_for_call(root: PathBuf) -> Result<&'static Repo> {
    open(Options {
        dry_run: false,
        lock_timeout: usual_lock_timeout()?,
        without_vault: usual_local_lock(),
        focus: Some(root),
    })
}

fn usual_lock_timeout() -> Result<Duration> {
    let timeout = env::var("TG_LOCK_TIMEOUT").map_or(Ok(Duration::from_mins(5)), parse_duration);
    timeout.map_err(|error| error.within("TG_LOCK_TIMEOUT"))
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
    /// Cover the state that this `-backend-config` of the engine selects
    #[arg(long, value_name = "KEY=VALUE|FILE")]
    pub backend_config: Vec<String>,
}

impl Stacks {
    /// Whether the user has picked one of a folder's several states.
    pub fn picks_variant(&self) -> bool {
        let names_one = |pattern: &String| split_variant(pattern).1.is_some();
        self.patterns.iter().any(names_one) || !self.backend_config.is_empty()
    }

    pub fn select<'a>(&self, repo: &'a Repo) -> Result<Selection<'a>> {
        self.select_with(repo, Vec::new())
    }

    /// `overrides` are values of `-backend-config`, which count even if the user gives none.
    pub fn select_with<'a>(
        &self,
        repo: &'a Repo,
        mut overrides: Vec<String>,
    ) -> Result<Selection<'a>> {
        if !self.backend_config.is_empty() {
            overrides = [engine::init_overrides(), self.backend_config.clone()].concat();
        }
        let stacks = stacks::select(repo, &self.patterns, &overrides)?;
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
        let repo = open(Options {
            dry_run: self.dry_run,
            lock_timeout: self.lock_timeout.map_or_else(usual_lock_timeout, Ok)?,
            without_vault,
            focus: None,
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
    /// Commit, and push the states alone to BRANCH [default: the current one]
    #[arg(long, value_name = "BRANCH", num_args = 0..=1, require_equals = true)]
    push: Option<Option<String>>,
    #[command(flatten)]
    basic: Writing,
}

impl Committing {
    pub fn open(&self) -> Result<&'static Repo> {
        self.open_with(false)
    }

    /// Fails at once if the result could not be pushed.
    pub fn open_with(&self, without_vault: bool) -> Result<&'static Repo> {
        let repo = self.basic.open_with(without_vault)?;

        self.push(repo)?.iter().try_for_each(Push::check)?;
        Ok(repo)
    }

    pub fn push<'a>(&self, repo: &'a Repo) -> Result<Option<Push<'a>>> {
        self.push
            .as_ref()
            .map(|branch| Push::new(repo, branch.as_deref()))
            .transpose()
    }

    pub fn commits(&self, repo: &Repo) -> bool {
        self.commit || self.push.is_some() || repo.config.git.commit
    }

    /// Commits what a command has done, if the user or the settings ask for it.
    pub fn finish(&self, repo: &Repo, mut report: Report, summary: &str) -> Report {
        if self.commits(repo) && !repo.dry_run {
            let committed = self
                .push(repo)
                .and_then(|push| commit(repo, &report, summary, push.as_ref()));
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
