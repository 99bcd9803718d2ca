//! `run`: start a command with state and credentials ready, and encrypt whatever it changed, however it ends.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use super::options::{Committing, Stacks};
use crate::engine::{BackendRecord, Scope, Signals};
use crate::env;
use crate::error::{Kind, Problem, Result};
use crate::fs::LockFile;
use crate::model::{Purpose, StateId};
use crate::notice::warning;
use crate::records::ledger::of_stack;
use crate::repo::{
    EngineRun, Entry, Listing, Repo, Report, RunLocks, Selection, UPDATE, checks, work_on,
};
use crate::stack::Target;
use crate::threads::lock;

/// The commands of the engines that take a state lock, as `TF_CLI_ARGS_*` names them.
const LOCKING: &str =
    "init plan apply destroy import refresh taint untaint state_mv state_rm state_push";

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tgstate run -- terragrunt plan
  tgstate run vault --commit -- terragrunt apply
  tgstate run -- terragrunt run --all plan")]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    /// Go on without Vault's lock, as when Vault itself is being rebuilt
    #[arg(long)]
    local_lock: bool,
    #[command(flatten)]
    writing: Committing,
    /// The command. An engine starts in the stack, if exactly one is named
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.basic.open_with(args.local_lock)?;
    let (cwd, patterns) = (&repo.checkout.cwd, &args.stacks.patterns);
    let scope = Scope::find(&repo.finder, cwd, patterns, &args.command)?;
    // The other stacks are looked at while these wait for Vault and the database.
    let _ = std::thread::Builder::new().spawn(|| repo.owners());
    let run = Run {
        repo,
        args,
        selection: Selection::new(repo, scope.stacks.clone()),
        scope,
        prepared: Mutex::default(),
    };
    let mut signals = Signals::catch()?;
    let mut locks = RunLocks::take(repo, &run.scope)?;
    let mut report = run.selection.each_stack(|default| run.prepare(default));
    locks.release_dependencies();

    let command = report.failures().next().is_none().then(|| run.command());
    if repo.dry_run {
        report.errors.extend(command.and_then(Result::err));
        return Ok(report);
    }
    let finish = |code| run.selection.each_stack(|stack| run.finish(stack, code));
    match command.map(|command| locks.renewing(|| signals.supervise(&mut command?))) {
        Some(Ok(code)) => {
            report = args.writing.finish(repo, finish(Some(code)), UPDATE);
            report.command_code = Some(code);
        }
        not_started => {
            finish(None);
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
    scope: Scope,
    selection: Selection<'a>,
    prepared: Mutex<BTreeMap<StateId, EngineRun>>,
}

impl Run<'_> {
    fn is_dependency(&self, target: &Target) -> bool {
        self.scope.dependencies.contains(&target.id.stack)
    }

    /// Prepares every workspace, since the command may select another than the one that it is told to use.
    fn prepare(&self, default: &Target) -> Result<Vec<Entry>> {
        let (id, named) = (&default.id, self.args.stacks.workspace.as_deref());
        let (mut purpose, mut selected) = (Purpose::Write, named.or(env::var("TF_WORKSPACE")));
        if self.is_dependency(default) {
            (purpose, selected) = (Purpose::Read, None);
        }
        let more = selected.map(String::from);
        let targets = match self.selection.targets(default, Listing::Current, more) {
            // Tier 0 must run with the database down, and then its command says for itself what it cannot read.
            Err(error) if default.address.is_remote() && !self.writes_rows() => {
                warning!(
                    "{id}: this dependency cannot be checked, and may yield its mock_outputs: {error}"
                );
                return Ok(Vec::new());
            }
            targets => targets?,
        };
        Ok(work_on(&targets, |target, entry| {
            // A workspace that only another branch has is nothing to a command that is given a different one.
            let is_other = selected.is_some_and(|name| name != target.id.workspace);
            let is_foreign = is_other && self.repo.ledger.entry(&target.id)?.is_none();
            let prepared = match EngineRun::prepare(self.repo, target, purpose, entry) {
                Err(error) if is_foreign && error.kind == Kind::Refused(Problem::Missing) => {
                    return Ok(());
                }
                prepared => prepared?,
            };
            lock(&self.prepared).insert(target.id.clone(), prepared);
            Ok(())
        }))
    }

    fn writes_rows(&self) -> bool {
        let mut rows = self.scope.stacks.iter().filter(|it| it.pg().is_some());
        rows.any(|stack| !self.scope.dependencies.contains(&stack.path))
    }

    fn command(&self) -> Result<Command> {
        let (repo, prepared) = (self.repo, lock(&self.prepared));
        let mut stacks: Vec<_> = self.scope.stacks.iter().map(|stack| &**stack).collect();
        stacks.retain(|stack| of_stack(&prepared, &stack.path).next().is_some());
        let variables = checks::variables(repo, &stacks)?;
        // A checkout remembers the connection string, with whatever password it had then.
        let conn_str = variables.iter().find(|(name, _)| *name == "PG_CONN_STR");
        let conn_str = conn_str.map(|(_, text)| text.expose());
        for stack in stacks {
            let has_state = of_stack(&prepared, &stack.path).any(|(_, run)| run.state.is_some());
            if has_state && !repo.dry_run {
                BackendRecord::remove_outdated(stack, &stack.cache_dirs()?, conn_str)?;
            }
        }
        repo.databases.disconnect();

        let (mut command, dir) = (Command::new(&self.args.command[0]), &self.scope.dir);
        command.args(&self.args.command[1..]);
        command.current_dir(dir).env("PWD", dir);
        if let Some(name) = &self.args.stacks.workspace {
            command.env("TF_WORKSPACE", name);
        }
        command.envs(variables.iter().map(|(name, value)| (name, value.expose())));
        pass_lock_timeout(&mut command, repo.checkout.lock_timeout.timeout);
        let parents = env::var(LockFile::PARENTS).unwrap_or_default();
        let parents = format!("{} {parents}", std::process::id());
        command.env(LockFile::PARENTS, parents);
        Ok(command)
    }

    /// `code` is `None` if the command never started.
    fn finish(&self, default: &Target, code: Option<u8>) -> Result<Vec<Entry>> {
        // A dependency was only read.
        let only_read = self.is_dependency(default);
        let code = if only_read { None } else { code };
        if default.address.is_remote() && code.is_none() {
            return Ok(Vec::new());
        }
        // The command has its own word on a database that is down; a state in a file is what must not go unsaid.
        let repo = self.repo;
        let targets = self.selection.targets(default, Listing::Reachable, [])?;
        Ok(work_on(&targets, |target, entry| {
            let prepared = lock(&self.prepared).get(&target.id).cloned();
            match (code, prepared) {
                (Some(code), run) => run.unwrap_or_default().finish(repo, target, code, entry),
                (None, Some(run)) => run.undo(repo, target, entry),
                (None, None) => Ok(()),
            }
        }))
    }
}

/// Has the engines wait for a lock as long as tgstate would, unless the user has said otherwise.
fn pass_lock_timeout(command: &mut Command, timeout: Duration) {
    let timeout = match (timeout.as_secs(), timeout.subsec_millis()) {
        (seconds @ 1.., 0) if seconds % 60 == 0 => format!("{}m", seconds / 60),
        (seconds, 0) => format!("{seconds}s"),
        _ => format!("{}ms", timeout.as_millis()),
    };
    let is_set = |name: &str| env::var(name).is_some_and(|args| args.contains("-lock-timeout"));
    for name in LOCKING.split(' ').map(|verb| format!("TF_CLI_ARGS_{verb}")) {
        if !is_set(&name) && !is_set("TF_CLI_ARGS") {
            let given = env::var(&name).unwrap_or_default();
            command.env(name, format!("-lock-timeout={timeout} {given}").trim_end());
        }
    }
}
