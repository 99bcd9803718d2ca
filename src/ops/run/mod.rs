//! `run`: start a command with state and credentials ready, and encrypt whatever it changed, however it ends.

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
use super::{Entry, Job, Report, add_new, decrypt, encrypt};
use crate::env;
use crate::error::{Error, Result, error};
use crate::fs::{self, LockFile};
use crate::notice::{note, warning};
use crate::stack::Stack;
use crate::state::Floor;
use crate::store::{self, Door, Found, Intent, Place, Recording, Repo, Role, Slot};
use crate::threads::lock;

/// The commands of the engines that take a state lock, as `TF_CLI_ARGS_*` names them.
const LOCKING: [&str; 11] =
    ["init", "plan", "apply", "destroy", "import", "refresh", "taint", "untaint", "state_mv", "state_rm", "state_push"];

/// What a workspace looked like before the command.
#[derive(Clone, Default)]
struct Before {
    state: Option<Floor>,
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
    let (program, args) = command.split_first().ok_or_else(|| error!("there is no command after `--`"))?;
    let scope = scope::find(repo, patterns, command)?;
    let run = Run {
        job: Job { commit, ..Job::new(repo, scope.stacks) },
        dependencies: scope.dependencies,
        selected: workspace.clone().or(env::var("TF_WORKSPACE").map(String::from)),
        before: Mutex::default(),
    };
    let mut signals = child::Signals::catch()?;
    let locks = Locks::take(repo, &run.job.stacks, &run.dependencies)?;
    let mut prepared = run.job.each_stack(|stack| run.prepare(stack, &locks));
    locks.release_dependencies();

    let mut child = Command::new(program);
    child.args(args).current_dir(&scope.dir).env("PWD", &scope.dir);
    // Every workspace is prepared all the same, since the command may select another.
    child.envs(workspace.map(|name| ("TF_WORKSPACE", name)));
    let ready = if prepared.exit_code() == 0 { run.environment(&mut child).map(|()| true) } else { Ok(false) };
    let ran = ready.and_then(|ready| {
        (ready && !repo.options.dry_run).then(|| locks.renewing(|| signals.supervise(&mut child))).transpose()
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
    let changed = finished.stacks.iter().any(|entry| matches!(entry.outcome, "encrypted" | "recorded"));
    let mut finished = if changed { run.job.committing(finished, UPDATE) } else { finished };
    finished.errors.extend(locks.release().err());
    // 2 reads as drift, which must not hide a state that is not stored.
    let code = if matches!(code, 0 | 2) && finished.exit_code() != 0 { finished.exit_code() } else { code };
    Ok((finished, code))
}

impl Run<'_> {
    fn is_dependency(&self, stack: &Stack) -> bool {
        self.dependencies.contains(&stack.path)
    }

    fn prepare(&self, stack: &Stack, locks: &Locks<'_>) -> Result<Vec<Entry>> {
        let (job, dependency, local) = (&self.job, self.is_dependency(stack), stack.tier() == Some(0));
        let workspaces = job.workspaces(stack, !local);
        // Tier 0 must run with the database down, and then its command says for itself what it cannot read.
        let only_local = job.stacks.iter().all(|other| other.tier() != Some(1) || self.is_dependency(other));
        let mut workspaces = match workspaces {
            Err(error) if dependency && !local && only_local => {
                warning!("{}: this dependency cannot be checked, and may yield its mock_outputs: {error}", stack.path);
                return Ok(Vec::new());
            }
            workspaces => workspaces?,
        };
        let unseen: Vec<_> =
            locks.marks(stack).into_keys().chain(self.selected.clone().filter(|_| !dependency)).collect();
        add_new(&mut workspaces, unseen);
        Ok(job.each_of(stack, &workspaces, |slot, entry| {
            let mut door = Door::open(slot)?;
            let survey =
                slot.survey(|place| if *place == slot.plain() && local { door.read(place) } else { slot.read(place) })?;
            drop(door);
            let state = survey.newest.as_ref().filter(|newest| !newest.is_placeholder()).map(|newest| newest.floor());
            survey.dangers.first().map_or(Ok(()), |danger| Err(danger.clone()))?;
            check_unshared(slot)?;
            super::marks::check(slot, &locks.marks(stack), state.as_ref())?;
            let mut before = Before { state, holder: holder(slot).map(|holder| holder.pid), ..Before::default() };
            if local {
                if !dependency {
                    slot.check_sealable(survey.version(Role::Stored))?;
                }
                let path = slot.plaintext_path();
                slot.repo.hide(&path)?;
                (before.had_plaintext, before.backups) =
                    (survey.version(Role::Plaintext).is_some(), store::backups(&path)?);
            }
            lock(&self.before).insert((stack.path.clone(), slot.workspace.clone()), before.clone());
            if local
                && survey.version(Role::Stored).is_some()
                && (survey.stale
                    || survey.version(Role::Plaintext).is_none_or(|plain| {
                        plain.rounded && !survey.faults.iter().any(|fault| fault.outcome() == "unencrypted")
                    }))
            {
                decrypt::decrypt_slot(slot, entry, None)?;
            }
            if before.state.is_none() && !dependency && slot.workspace == crate::stack::DEFAULT_WORKSPACE {
                warn_of_renames(slot);
            }
            Ok(())
        }))
    }

    fn environment(&self, child: &mut Command) -> Result<()> {
        let repo = self.job.repo;
        let prepared = |stack: &&Stack| lock(&self.before).keys().any(|(path, _)| *path == stack.path);
        let database = repo.database_variables(&self.job.stacks.iter().filter(prepared).collect::<Vec<_>>())?;
        // A checkout remembers the connection string, with whatever password it had then.
        let conn_str = database.first().map(|(_, text)| text.expose());
        for stack in &self.job.stacks {
            if lock(&self.before).iter().any(|((path, _), before)| *path == stack.path && before.state.is_some()) {
                repo.forget_old_backend(stack, store::own_conn_str(stack).or(conn_str))?;
            }
        }
        child.envs([repo.vault_variables(), database].concat().iter().map(|(name, value)| (name, value.expose())));
        let is_set = |name: &str| env::var(name).is_some_and(|args| args.contains("-lock-timeout"));
        for name in LOCKING
            .map(|verb| format!("TF_CLI_ARGS_{verb}"))
            .iter()
            .filter(|name| !is_set(name) && !is_set("TF_CLI_ARGS"))
        {
            let timeout = go_duration(repo.patience.timeout);
            child.env(name, format!("-lock-timeout={timeout} {}", env::var(name).unwrap_or_default()).trim_end());
        }
        child.env(
            LockFile::PARENTS,
            format!("{} {}", std::process::id(), env::var(LockFile::PARENTS).unwrap_or_default()),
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

    /// Stores what the command changed, if it ran and has a `code`, and removes the plaintexts that were not there before.
    fn finish(&self, stack: &Stack, code: Option<u8>, locks: &Locks<'_>) -> Result<Vec<Entry>> {
        let ran = code.is_some();
        let (job, dependency) = (&self.job, self.is_dependency(stack));
        let before = |slot: &Slot<'_>| lock(&self.before).get(&(stack.path.clone(), slot.workspace.clone())).cloned();
        if stack.tier() == Some(1) {
            if dependency || !ran {
                return Ok(Vec::new());
            }
            // The command has its own word on a database that is down; a state in a file is what must not go unsaid.
            let workspaces =
                job.repo.workspaces(stack, None, true).or_else(|_| job.repo.workspaces(stack, None, false))?;
            return Ok(job.each_of(stack, &workspaces, |slot, entry| {
                finish_row(slot, entry, before(slot).unwrap_or_default(), code == Some(1))
            }));
        }
        let _reading = if dependency {
            let Some(guard) = locks.reclaim(stack) else { return Ok(Vec::new()) };
            Some(guard)
        } else {
            None
        };
        let mut workspaces = job.workspaces(stack, false)?;
        add_new(&mut workspaces, locks.marks(stack).into_keys());
        Ok(job.each_of(stack, &workspaces, |slot, entry| {
            entry.outcome = "same";
            // A workspace that was not prepared is new, unless the command never started.
            let Some(before) = before(slot).or_else(|| ran.then(Before::default)) else {
                return Ok(());
            };
            if before.had_plaintext && (dependency || !ran) {
                return Ok(());
            }
            finish_file(slot, entry, &before, ran.then_some(locks))?;
            if ran { check_errored(slot) } else { Ok(()) }
        }))
    }
}

/// With `locks`, leaves word of the state in Vault's lock, even if it cannot be encrypted.
fn finish_file(slot: &Slot<'_>, entry: &mut Entry, before: &Before, locks: Option<&Locks<'_>>) -> Result<()> {
    let path = slot.plaintext_path();
    let found = Door::open(slot).and_then(|mut door| door.protect(&path).and_then(|()| door.read(&slot.plain())));
    let kept = |error: Error| {
        let again = format!("mend that, then run {}", slot.command("encrypt", ""));
        error.within(format_args!("the state is not encrypted, and stays in {}", slot.repo.show(&path))).or_hint(again)
    };
    let state = match found.map_err(kept)? {
        Found::State(state) => state,
        Found::Empty(_) if before.state.is_some() => return Err(kept(error!("the command left it empty").corrupt())),
        Found::Nothing if before.state.is_some() && !slot.sealed().file().is_some_and(fs::present) => {
            locks.iter().for_each(|locks| locks.set_mark(slot, None));
            Door::open(slot)?.keep_deleted()?;
            warning!(
                "{}: the command deleted the state, which `tgstate history` still lists; if that was meant, run {}",
                slot.stack.path,
                slot.command("retire", "")
            );
            return Ok(());
        }
        Found::Empty(_) | Found::Nothing => return Ok(()),
    };
    if !state.is_placeholder() && before.state.as_ref().is_none_or(|floor| floor.objection(&state.floor()).is_none()) {
        locks.iter().for_each(|locks| locks.set_mark(slot, Some(state.floor())));
    }
    // A run that changed nothing changes no tracked file.
    let recording =
        if before.state == Some(state.floor()) && !before.had_plaintext { Recording::Leave } else { Recording::Enter };
    drop(state);
    let intent = Intent { recording, from_plaintext: true, ..Intent::default() };
    let result = encrypt::encrypt_slot(slot, entry, intent, (!before.had_plaintext).then_some(&before.backups));
    entry.detail = None;
    result.map_err(|error| if entry.outcome == "encrypted" { error } else { kept(error) })
}

fn finish_row(slot: &Slot<'_>, entry: &mut Entry, before: Before, failed: bool) -> Result<()> {
    check_errored(slot)?;
    // The engine's own message describes the caller. A session that held the lock throughout is why it failed.
    if failed
        && before.holder.is_some()
        && let Some(holder) = holder(slot).filter(|holder| Some(holder.pid) == before.holder)
    {
        return Err(
            Error::locked("the row", holder).hint(format!("if that run is dead, run {}", slot.command("unlock", "")))
        );
    }
    if slot.entry()?.is_some() {
        return Ok(());
    }
    let found =
        slot.read(&slot.home()).map_err(|error| error.within("the state could not be entered in the ledger"))?;
    if let Some(state) = found.current().filter(|state| !state.is_placeholder() && before.state != Some(state.floor()))
    {
        slot.enter(state)?;
        entry.describe(state);
        entry.outcome = "recorded";
        if let (Place::Row(table), server) = (slot.home(), slot.server()?) {
            store::extend_history(&server, &table, &server.catalog(&table)?);
        }
    }
    Ok(())
}

fn holder(slot: &Slot<'_>) -> Option<crate::pg::Holder> {
    let Place::Row(table) = slot.home() else { return None };
    slot.server().ok()?.holders(&table, &slot.workspace).ok()?.into_iter().find(|holder| !holder.is_database_wide())
}

fn check_errored(slot: &Slot<'_>) -> Result<()> {
    let Some(file) = slot.errored()?.pop() else { return Ok(()) };
    fs::restrict(&file)?;
    slot.repo.hide(&file)?;
    Err(slot.errored_refusal(&file))
}

/// Refuses a place that the ledger gives to another stack, whose resources an apply here would destroy.
fn check_unshared(slot: &Slot<'_>) -> Result<()> {
    let (repo, home) = (slot.repo, slot.home());
    let (ledger, location) = (repo.ledger.saved()?, repo.location(&home));
    let others = ledger.iter().filter(|(path, all)| {
        **path != slot.stack.path && all.get(&slot.workspace).is_some_and(|entry| entry.location == location)
    });
    for (path, _) in others {
        let other = repo.finder.at(&repo.root.join(path))?;
        super::claims::Claims::among(repo, other.iter()).check_home(slot)?;
    }
    Ok(())
}

fn warn_of_renames(slot: &Slot<'_>) {
    let ledger = slot.repo.ledger.saved().unwrap_or_default();
    for path in ledger
        .keys()
        .filter(|path| slot.repo.finder.at(&slot.repo.root.join(path)).is_ok_and(|stack| stack.is_none()))
        .take(3)
    {
        if !slot.repo.finder.is_excluded(&slot.repo.root.join(path)) {
            let migrate = slot.command("migrate", &format!("--from {}", shell_words::quote(path)));
            note!(
                "{} has no state, and the state of {path} has no stack; after a rename, run {migrate}",
                slot.stack.path
            );
        }
    }
}

fn go_duration(duration: std::time::Duration) -> String {
    match (duration.as_secs(), duration.subsec_millis()) {
        (seconds @ 1.., 0) if seconds % 60 == 0 => format!("{}m", seconds / 60),
        (seconds, 0) => format!("{seconds}s"),
        _ => format!("{}ms", duration.as_millis()),
    }
}
