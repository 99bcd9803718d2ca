//! `run`: start a command with state and credentials ready, and encrypt whatever it changed, however it ends.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use super::options::{Commit, Stacks, Writing};
use crate::engine::{BackendRecord, Scope, Signals};
use crate::env;
use crate::error::Result;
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
const LOCKING: [&str; 11] = [
    "init",
    "plan",
    "apply",
    "destroy",
    "import",
    "refresh",
    "taint",
    "untaint",
    "state_mv",
    "state_rm",
    "state_push",
];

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
    commit: Commit,
    #[command(flatten)]
    writing: Writing,
    /// The command. An engine starts in the stack, if exactly one is named
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open_with(args.local_lock)?;
    let scope = Scope::find(
        &repo.finder,
        &repo.checkout.cwd,
        &args.stacks.patterns,
        &args.command,
    )?;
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
    match command.map(|command| locks.renewing(|| signals.supervise(&mut command?))) {
        Some(Ok(code)) => {
            let finished = run
                .selection
                .each_stack(|default| run.finish(default, Some(code)));
            report = args.commit.finish(repo, finished, UPDATE);
            report.command_code = Some(code);
        }
        not_started => {
            run.selection
                .each_stack(|default| run.finish(default, None));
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
        let (purpose, selected) = match self.is_dependency(default) {
            true => (Purpose::Read, None),
            false => (
                Purpose::Write,
                self.args
                    .stacks
                    .workspace
                    .as_deref()
                    .or(env::var("TF_WORKSPACE")),
            ),
        };
        let workspaces = match self.selection.workspaces(
            default,
            Listing::Current,
            selected.map(String::from),
        ) {
            // Tier 0 must run with the database down, and then its command says for itself what it cannot read.
            Err(error) if default.address.is_remote() && !self.writes_rows() => {
                warning!(
                    "{}: this dependency cannot be checked, and may yield its mock_outputs: {error}",
                    default.id
                );
                return Ok(Vec::new());
            }
            workspaces => workspaces?,
        };
        Ok(work_on(
            &self.selection.targets(default, workspaces),
            |target, entry| {
                let prepared = EngineRun::prepare(self.repo, target, purpose, entry)?;
                lock(&self.prepared).insert(target.id.clone(), prepared);
                Ok(())
            },
        ))
    }

    fn writes_rows(&self) -> bool {
        self.scope
            .stacks
            .iter()
            .any(|stack| stack.pg().is_some() && !self.scope.dependencies.contains(&stack.path))
    }

    fn command(&self) -> Result<Command> {
        let (repo, prepared) = (self.repo, lock(&self.prepared));
        let stacks = self.scope.stacks.iter().map(|stack| &**stack);
        let stacks: Vec<_> = stacks
            .filter(|stack| of_stack(&prepared, &stack.path).next().is_some())
            .collect();
        let variables = checks::variables(repo, &stacks)?;
        // A checkout remembers the connection string, with whatever password it had then.
        let conn_str = variables
            .iter()
            .find(|(name, _)| *name == "PG_CONN_STR")
            .map(|(_, text)| text.expose());
        for stack in stacks {
            if !repo.dry_run && of_stack(&prepared, &stack.path).any(|(_, run)| run.state.is_some())
            {
                BackendRecord::remove_outdated(stack, &stack.cache_dirs()?, conn_str)?;
            }
        }
        repo.databases.disconnect();

        let mut command = Command::new(&self.args.command[0]);
        command
            .args(&self.args.command[1..])
            .current_dir(&self.scope.dir)
            .env("PWD", &self.scope.dir);
        command.envs(
            self.args
                .stacks
                .workspace
                .iter()
                .map(|name| ("TF_WORKSPACE", name)),
        );
        command.envs(variables.iter().map(|(name, value)| (name, value.expose())));
        command.envs(lock_timeout_variables(repo.checkout.lock_timeout.timeout));
        let parents = env::var(LockFile::PARENTS).unwrap_or_default();
        command.env(
            LockFile::PARENTS,
            format!("{} {parents}", std::process::id()),
        );
        Ok(command)
    }

    /// `code` is `None` if the command never started.
    fn finish(&self, default: &Target, code: Option<u8>) -> Result<Vec<Entry>> {
        let may_have_written = code.is_some() && !self.is_dependency(default);
        if default.address.is_remote() && !may_have_written {
            return Ok(Vec::new());
        }
        // The command has its own word on a database that is down; a state in a file is what must not go unsaid.
        Ok(work_on(
            &self.selection.listed(default, Listing::Reachable)?,
            |target, entry| {
                let prepared = lock(&self.prepared).get(&target.id).cloned();
                match prepared {
                    _ if may_have_written => prepared.unwrap_or_default().finish(
                        self.repo,
                        target,
                        code == Some(1),
                        entry,
                    ),
                    Some(prepared) => prepared.undo(self.repo, target, entry),
                    None => Ok(()),
                }
            },
        ))
    }
}

/// Has the engines wait for a lock as long as tgstate would, unless the user has said otherwise.
fn lock_timeout_variables(timeout: Duration) -> Vec<(String, String)> {
    let timeout = match (timeout.as_secs(), timeout.subsec_millis()) {
        (seconds @ 1.., 0) if seconds % 60 == 0 => format!("{}m", seconds / 60),
        (seconds, 0) => format!("{seconds}s"),
        _ => format!("{}ms", timeout.as_millis()),
    };
    let is_set = |name: &str| env::var(name).is_some_and(|args| args.contains("-lock-timeout"));
    let names = LOCKING
        .map(|verb| format!("TF_CLI_ARGS_{verb}"))
        .into_iter();
    let with_timeout = |name: String| {
        let value = format!(
            "-lock-timeout={timeout} {}",
            env::var(&name).unwrap_or_default()
        );
        (name, value.trim_end().into())
    };
    names
        .filter(|name| !is_set(name) && !is_set("TF_CLI_ARGS"))
        .map(with_timeout)
        .collect()
}
