//! `run`: one command with the gate on, under one login, and with one report and commit for all its calls.
//!
//! An engine or Terragrunt leaves all to the gate. Any other command may use a state in ways that the gate never sees,
//! so the stacks in its scope are locked and prepared ahead.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use super::options::{Committing, LOCAL_LOCK, Stacks};
use crate::backend::Variables;
use crate::engine::{self, Call, Link, Links, ROOT, Signals, terragrunt};
use crate::env;
use crate::error::{Kind, Problem, Result, error};
use crate::gate::CallLog;
use crate::model::{DEFAULT_WORKSPACE, StateId, split_variant};
use crate::notice::warning;
use crate::records::ledger::of_stack;
use crate::repo::{Access, EngineRun, Entry, Listing, Outcome, Repo, Report, RunLocks, Selection};
use crate::repo::{UPDATE, checks, stacks, work_on};
use crate::stack::{Stack, Target, locate, select};
use crate::threads::lock;
use crate::vault::auth;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tgstate run -- terragrunt plan
  tgstate run vault --commit -- terragrunt apply
  tgstate run -- terragrunt run --all plan")]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    /// Go on without Vault's lock, as when Vault itself is being rebuilt [default: TGSTATE_LOCAL_LOCK]
    #[arg(long)]
    local_lock: bool,
    #[command(flatten)]
    writing: Committing,
    /// The command. An engine starts in the stack, if exactly one is named
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<Report> {
    let local_lock = args.local_lock || env::var(LOCAL_LOCK).is_some_and(env::is_true);
    let repo = args.writing.open_with(local_lock)?;
    let run = Run::new(repo, args)?;
    if !run.selection.stacks.is_empty() {
        // The other stacks are looked at while these wait for Vault and the database.
        let _ = std::thread::Builder::new().spawn(|| repo.owners());
    }
    let mut signals = Signals::catch()?;
    let defaults = run.selection.defaults();
    let locks = RunLocks::take(
        repo,
        defaults
            .iter()
            .map(|it| (it, run.access[&it.id.stack]))
            .collect(),
    )?;
    let mut report = run.selection.each_stack(|default| run.prepare(default));

    let command = report
        .failures()
        .next()
        .is_none()
        .then(|| run.command(local_lock));
    if repo.dry_run {
        report.errors.extend(command.and_then(Result::err));
        return Ok(report);
    }
    let supervise = |mut command: Command| {
        let log = CallLog::start(repo, &mut command)?;
        Ok((locks.supervise(&mut signals, command)?, log))
    };
    match command.map(|command| command.and_then(supervise)) {
        Some(Ok((code, log))) => {
            report = run.finish(Some(code));
            report.command_code = Some(code);
            match log.read(repo) {
                Ok(calls) => run.add_calls(&mut report, calls),
                Err(error) => report.errors.push(error),
            }
            report = args.writing.finish(repo, report, UPDATE);
        }
        not_started => {
            run.finish(None);
            report.stacks.retain(|entry| entry.error.is_some());
            report.errors.extend(not_started.and_then(Result::err));
        }
    }
    report.errors.extend(locks.release().err());
    Ok(report)
}

struct Run<'a> {
    repo: &'a Repo,
    args: &'a Args,
    /// What the command is, if it is an engine or Terragrunt.
    link: Option<Link>,
    /// Where it starts.
    dir: PathBuf,
    /// The stacks that are prepared ahead, and by their paths what for.
    selection: Selection<'a>,
    access: BTreeMap<String, Access>,
    prepared: Mutex<BTreeMap<StateId, Arc<EngineRun<'a>>>>,
}

impl<'a> Run<'a> {
    fn new(repo: &'a Repo, args: &'a Args) -> Result<Self> {
        let mut run = Self {
            repo,
            args,
            link: Link::of(args.command[0].as_ref()),
            dir: repo.checkout.cwd.clone(),
            selection: Selection::new(repo, Vec::new()),
            access: BTreeMap::new(),
            prepared: Mutex::default(),
        };

        let mut named = Vec::new();
        if !args.stacks.patterns.is_empty() || run.link.is_none() {
            named = args.stacks.select(repo)?.stacks;
        }
        if run.link.is_some() {
            run.check_no_variant()?;
            run.start_in(&named);
        }
        if run.is_left_to_gate() {
            // Which of a folder's states is meant, only the call can tell.
            named.retain(|stack| stack.variant().is_none() && !stack.is_unknown());
            run.access.extend(
                named
                    .iter()
                    .map(|stack| (stack.path.clone(), Access::Dependency)),
            );
            run.selection.stacks = named;
            return Ok(run);
        }
        if named.is_empty() {
            named = stacks::around(repo, &run.working_dir())?;
        }

        run.add_with_dependencies(named)?;
        Ok(run)
    }

    /// A dry run starts no call, so it checks the stacks in scope as if the command were to write them all.
    fn is_left_to_gate(&self) -> bool {
        self.link.is_some() && !self.repo.dry_run
    }

    fn check_no_variant(&self) -> Result<()> {
        let Stacks {
            patterns,
            backend_config,
            ..
        } = &self.args.stacks;
        if backend_config.is_empty() && patterns.iter().all(|it| split_variant(it).1.is_none()) {
            return Ok(());
        }
        let error = error!("an engine uses the state of a folder that its own `init` has selected");
        Err(error.hint("name the folder alone, and give `init` its -backend-config"))
    }

    /// An engine would find nothing to run outside a stack, so it starts in the one that was named.
    fn start_in(&mut self, named: &[Arc<Stack>]) {
        let stays = self.working_dir() == self.dir && !terragrunt::runs_all(&self.args.command);
        if let Some(first) = named.first()
            && stays
            && named.iter().all(|stack| stack.dir == first.dir)
        {
            self.dir.clone_from(&first.dir);
        }
    }

    /// Where the command's own arguments send it.
    fn working_dir(&self) -> PathBuf {
        let words = &self.args.command[1..];
        match self.link {
            Some(Link::Terragrunt) => {
                terragrunt::working_dir(&self.dir, words).unwrap_or(self.dir.clone())
            }
            Some(_) => Call::parse(&self.dir, words).dir,
            None => self.dir.clone(),
        }
    }

    fn add_with_dependencies(&mut self, mut pending: Vec<Arc<Stack>>) -> Result<()> {
        self.access.extend(
            pending
                .iter()
                .map(|stack| (stack.path.clone(), Access::Write)),
        );
        self.selection.stacks.clone_from(&pending);
        while let Some(stack) = pending.pop() {
            if stack.is_unknown() {
                continue;
            }
            let read = locate::dependencies(&self.repo.finder, &stack);
            for other in read.map_err(|error| error.within(&stack.path))? {
                if !self.access.contains_key(&other.path) {
                    self.access.insert(other.path.clone(), Access::Dependency);
                    self.selection.stacks.push(other.clone());
                    pending.push(other);
                }
            }
        }
        self.selection.stacks.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(())
    }

    /// Unless one is named, a command that the gate cannot follow gets every workspace, since it may select any.
    fn targets(&self, default: &Target, listing: Listing) -> Result<Vec<Target>> {
        let (named, selected) = (
            self.args.stacks.workspace.as_deref(),
            env::var("TF_WORKSPACE"),
        );
        if named.is_none() && !self.is_left_to_gate() {
            return self
                .selection
                .targets(default, listing, selected.map(String::from));
        }
        let workspace = named.or(selected).unwrap_or(DEFAULT_WORKSPACE);
        Ok(Vec::from_iter(
            default
                .stack
                .as_ref()
                .and_then(|stack| self.repo.target(stack, workspace)),
        ))
    }

    fn prepare(&self, default: &Target) -> Result<Vec<Entry>> {
        let (id, access) = (&default.id, self.access[&default.id.stack]);
        // Tier 0 must run with the database down, and then its command says for itself what it cannot read.
        let is_optional = default.address.is_remote() && !self.needs_rows();
        let targets = self.targets(
            default,
            if is_optional {
                Listing::Reachable
            } else {
                Listing::Current
            },
        )?;
        Ok(work_on(&targets, |target, entry| {
            // A workspace that only another branch has is nothing to a command that is given a different one.
            let is_other = targets.len() > 1
                && env::var("TF_WORKSPACE").is_some_and(|name| name != target.id.workspace);
            let is_foreign = is_other && self.repo.ledger.entry(&target.id)?.is_none();
            let prepared = match EngineRun::prepare(self.repo, target, access, entry) {
                Err(error) if is_foreign && error.kind == Kind::Refused(Problem::Missing) => {
                    return Ok(());
                }
                Err(error) if is_optional && !matches!(error.kind, Kind::Refused(_)) => {
                    warning!("{id}: this dependency cannot be checked: {error}");
                    return Ok(());
                }
                prepared => prepared?,
            };
            lock(&self.prepared).insert(target.id.clone(), Arc::new(prepared));
            Ok(())
        }))
    }

    /// Whether a Tier 1 stack is more than a dependency.
    fn needs_rows(&self) -> bool {
        let mut rows = self.selection.stacks.iter().filter(|it| it.pg().is_some());
        self.is_left_to_gate() || rows.any(|stack| self.access[&stack.path] == Access::Write)
    }

    fn command(&self, local_lock: bool) -> Result<Command> {
        let (repo, variables) = (self.repo, self.variables()?);
        let (program, words) = (Path::new(&self.args.command[0]), &self.args.command[1..]);
        let mut command = Command::new(program);
        if repo.dry_run {
            return Ok(command);
        }
        let links = Links::of_clone(&repo.checkout)?;
        match self.link {
            Some(Link::Terragrunt) => terragrunt::pass_arguments(&mut command, words, &links),
            Some(_) => {
                let (link, variable) = links.standing_for(Some(program));
                command = Command::new(link);
                command.args(words).envs(variable);
            }
            None => _ = command.args(words),
        }
        command.env("PATH", env::path_with(&links.dir));
        command
            .current_dir(&self.dir)
            .env("PWD", &self.dir)
            .env(ROOT, &repo.checkout.root);
        command.envs(
            self.args
                .stacks
                .workspace
                .iter()
                .map(|name| ("TF_WORKSPACE", name)),
        );
        command.envs(local_lock.then_some((LOCAL_LOCK, "1")));
        command.envs(variables.iter().map(|(name, value)| (name, value.expose())));
        engine::pass_paths(&mut command);
        engine::pass_lock_timeout(&mut command, repo.checkout.lock_timeout.timeout);
        Ok(command)
    }

    fn variables(&self) -> Result<Variables> {
        if self.is_left_to_gate() {
            return self.variables_for_calls();
        }
        let (repo, prepared) = (self.repo, lock(&self.prepared));
        let mut stacks: Vec<_> = self.selection.stacks.iter().map(|stack| &**stack).collect();
        stacks.retain(|stack| of_stack(&prepared, &stack.path).next().is_some());
        checks::variables(repo, &stacks)
    }

    /// One login for all calls. Where that fails, each call that needs it says so, and the others go on.
    fn variables_for_calls(&self) -> Result<Variables> {
        let (repo, mut likely) = (self.repo, self.selection.stacks.clone());
        if likely.is_empty() || terragrunt::runs_all(&self.args.command) {
            likely =
                select::select(&repo.finder, &self.working_dir(), &[], false).unwrap_or_default();
        }
        if repo.config.vault.login.is_some() && checks::uses_vault(repo, &likely) {
            let _ = auth::token(&repo.vault);
        }
        let likely: Vec<_> = likely.iter().map(|stack| &**stack).collect();
        let mut variables = repo.databases.variables_at_hand().unwrap_or_default();
        variables
            .extend(checks::variables(repo, &likely).or_else(|_| checks::variables(repo, &[]))?);
        Ok(variables)
    }

    /// `code` is `None` if the command never started.
    fn finish(&self, code: Option<u8>) -> Report {
        self.selection.each_stack(|default| {
            let access = self.access[&default.id.stack];
            let has_written = code.is_some() && access == Access::Write;
            if default.address.is_remote() && !has_written {
                return Ok(Vec::new());
            }
            // The command has its own word on a database that is down; a state in a file is what must not go unsaid.
            let targets = self.targets(default, Listing::Reachable)?;
            Ok(work_on(&targets, |target, entry| {
                let prepared = lock(&self.prepared).get(&target.id).cloned();
                match prepared {
                    Some(run) => run.finish(code, entry),
                    None if has_written => {
                        EngineRun::new(self.repo, target, access).finish(code, entry)
                    }
                    None => Ok(()),
                }
            }))
        })
    }

    fn add_calls(&self, report: &mut Report, mut calls: Report) {
        // An engine's call has just said why it failed, and a script may have dealt with it.
        let code = report.command_code.unwrap_or(0);
        let is_terragrunt = self.link == Some(Link::Terragrunt);
        if code == 1 || code == 0 && is_terragrunt {
            report.command_code = calls.command_code.or(Some(code));
        }
        if is_terragrunt {
            report.errors.append(&mut calls.errors);
        }
        let mut entries: BTreeMap<_, _> = report
            .stacks
            .drain(..)
            .map(|entry| (entry.id(), entry))
            .collect();
        for mut call in calls.stacks {
            if call.error.is_some() && !is_terragrunt {
                (call.error, call.outcome) = (None, Outcome::Skipped);
            }
            let has_news = |own: &Entry| own.error.is_some() || own.outcome.is_stored();
            if !entries.get(&call.id()).is_some_and(has_news) {
                entries.insert(call.id(), call);
            }
        }
        report.stacks = entries.into_values().collect();
    }
}
