//! `run`: start a command with state and credentials ready, and encrypt whatever it changed, however it ends.

mod after;
mod before;
mod child;
mod locks;
mod scope;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use locks::Locks;
pub(super) use locks::check_lock_paths;

use super::commit::UPDATE;
use super::{Job, Report};
use crate::env;
use crate::error::{Result, error};
use crate::fs::LockFile;
use crate::stack::Stack;
use crate::state::LineageSerial;
use crate::store::{self, Place, Repo, Slot};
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

/// What a workspace looked like before the command.
#[derive(Clone, Default)]
struct Before {
    state: Option<LineageSerial>,
    had_plaintext: bool,
    backups: Vec<PathBuf>,
    /// The session that held the row's lock.
    holder: Option<i32>,
}

struct Run<'a> {
    /// The stacks in scope, and the dependencies whose outputs they read.
    job: Job<'a>,
    dependencies: Vec<String>,
    /// The workspace that the engine is told to use, which may be a new one.
    selected: Option<String>,
    /// By stack and workspace, once it is prepared.
    before: Mutex<BTreeMap<(String, String), Before>>,
}

/// Returns the report and the exit code.
pub fn run(
    repo: &Repo,
    patterns: &[String],
    command: &[OsString],
    workspace: Option<String>,
    commit: bool,
) -> Result<(Report, u8)> {
    let (program, args) = command
        .split_first()
        .ok_or_else(|| error!("there is no command after `--`"))?;
    let scope = scope::find(repo, patterns, command)?;
    let run = Run {
        job: Job {
            commit,
            ..Job::new(repo, scope.stacks)
        },
        dependencies: scope.dependencies,
        selected: workspace
            .clone()
            .or(env::var("TF_WORKSPACE").map(String::from)),
        before: Mutex::default(),
    };
    let mut signals = child::Signals::catch()?;
    let locks = Locks::take(repo, &run.job.stacks, &run.dependencies)?;
    let mut prepared = run.job.each_stack(|stack| run.prepare(stack, &locks));
    locks.release_dependencies();

    let mut child = Command::new(program);
    child
        .args(args)
        .current_dir(&scope.dir)
        .env("PWD", &scope.dir);
    // Every workspace is prepared all the same, since the command may select another.
    child.envs(workspace.map(|name| ("TF_WORKSPACE", name)));
    let ready = if prepared.exit_code() == 0 {
        run.environment(&mut child).map(|()| true)
    } else {
        Ok(false)
    };
    let ran = ready.and_then(|ready| {
        (ready && !repo.options.dry_run)
            .then(|| locks.renewing(|| signals.supervise(&mut child)))
            .transpose()
    });
    let code = ran.unwrap_or_else(|error| {
        prepared.errors.push(error);
        None
    });
    if repo.options.dry_run {
        let code = prepared.exit_code();
        return Ok((prepared, code));
    }

    let finished = run.job.each_stack(|stack| run.finish(stack, code, &locks));
    let Some(code) = code else {
        prepared.stacks.retain(|entry| entry.error.is_some());
        prepared.errors.extend(locks.release().err());
        let code = prepared.exit_code();
        return Ok((prepared, code));
    };
    let changed = finished
        .stacks
        .iter()
        .any(|entry| matches!(entry.outcome, "encrypted" | "recorded"));
    let mut finished = if changed {
        run.job.committing(finished, UPDATE)
    } else {
        finished
    };
    finished.errors.extend(locks.release().err());
    // 2 reads as drift, which must not hide a state that is not stored.
    let code = if matches!(code, 0 | 2) && finished.exit_code() != 0 {
        finished.exit_code()
    } else {
        code
    };
    Ok((finished, code))
}

impl Run<'_> {
    fn is_dependency(&self, stack: &Stack) -> bool {
        self.dependencies.contains(&stack.path)
    }

    fn environment(&self, child: &mut Command) -> Result<()> {
        let repo = self.job.repo;
        let prepared = |stack: &&Stack| {
            lock(&self.before)
                .keys()
                .any(|(path, _)| *path == stack.path)
        };
        let database =
            repo.database_variables(&self.job.stacks.iter().filter(prepared).collect::<Vec<_>>())?;
        // A checkout remembers the connection string, with whatever password it had then.
        let conn_str = database.first().map(|(_, text)| text.expose());
        for stack in &self.job.stacks {
            if lock(&self.before)
                .iter()
                .any(|((path, _), before)| *path == stack.path && before.state.is_some())
            {
                repo.refresh_cache(stack, store::own_conn_str(stack).or(conn_str))?;
            }
        }
        child.envs(
            [repo.vault_variables(), database]
                .concat()
                .iter()
                .map(|(name, value)| (name, value.expose())),
        );
        let is_set = |name: &str| env::var(name).is_some_and(|args| args.contains("-lock-timeout"));
        for name in LOCKING
            .map(|verb| format!("TF_CLI_ARGS_{verb}"))
            .iter()
            .filter(|name| !is_set(name) && !is_set("TF_CLI_ARGS"))
        {
            let timeout = go_duration(repo.patience.timeout);
            child.env(
                name,
                format!(
                    "-lock-timeout={timeout} {}",
                    env::var(name).unwrap_or_default()
                )
                .trim_end(),
            );
        }
        child.env(
            LockFile::PARENTS,
            format!(
                "{} {}",
                std::process::id(),
                env::var(LockFile::PARENTS).unwrap_or_default()
            ),
        );
        // An idle session would outlive a rotated password, and count against the role's limit.
        self.job
            .stacks
            .iter()
            .filter(|stack| stack.tier() == Some(1))
            .filter_map(|stack| repo.server(stack).ok())
            .for_each(|server| server.disconnect());
        Ok(())
    }
}

fn holder(slot: &Slot<'_>) -> Option<crate::pg::Holder> {
    let Place::Row(table) = slot.home() else {
        return None;
    };
    slot.server()
        .ok()?
        .holders(&table, &slot.workspace)
        .ok()?
        .into_iter()
        .find(|holder| !holder.is_database_wide())
}

fn go_duration(duration: std::time::Duration) -> String {
    match (duration.as_secs(), duration.subsec_millis()) {
        (seconds @ 1.., 0) if seconds % 60 == 0 => format!("{}m", seconds / 60),
        (seconds, 0) => format!("{seconds}s"),
        _ => format!("{}ms", duration.as_millis()),
    }
}
