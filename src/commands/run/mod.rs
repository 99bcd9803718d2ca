//! `run`: one command with the gate on, under one login, and with one report and commit for all its calls.
//!
//! An engine or Terragrunt leaves all to the gate. Any other command may use a state in ways that the gate never sees,
//! so the stacks in its scope are locked and prepared ahead.

mod launch;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::{Arc, Mutex};

use launch::Launch;

use super::options::{Committing, Stacks, usual_local_lock};
use crate::backend::Variables;
use crate::engine::{Link, Signals};
use crate::env;
use crate::error::{Kind, Problem, Result};
use crate::gate::CallLog;
use crate::model::{DEFAULT_WORKSPACE, StateId};
use crate::notice::warning;
use crate::records::ledger::of_stack;
use crate::repo::{Access, EngineRun, Entry, Listing, Repo, Report, RunLocks, Selection};
use crate::repo::{UPDATE, checks, stacks, work_on};
use crate::stack::{Stack, Target, locate};
use crate::threads::lock;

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

impl Args {
    fn link(&self) -> Option<Link> {
        Link::of(self.command[0].as_ref())
    }
}

pub fn run(args: &Args) -> Result<Report> {
    let local_lock = args.local_lock || usual_local_lock();
    let repo = args.writing.open_with(local_lock)?;
    let run = Run::new(repo, args)?;
    if !run.selection.stacks.is_empty() {
        // The other stacks are looked at while these wait for Vault and the database.
        let _ = std::thread::Builder::new().spawn(|| repo.owners());
    }
    let (mut signals, defaults) = (Signals::catch()?, run.selection.defaults());
    let wanted = defaults.iter().map(|it| (it, run.access[&it.id.stack]));
    let locks = RunLocks::take(repo, wanted.collect())?;
    let mut report = run.selection.each_stack(|default| run.prepare(default));

    let is_ready = report.failures().next().is_none();
    let variables = is_ready.then(|| run.variables());
    if repo.dry_run {
        report.errors.extend(variables.and_then(Result::err));
        return Ok(report);
    }
    let supervise = |variables: Variables| {
        let mut command = run.launch.command(&variables)?;
        let log = CallLog::start(repo, &mut command)?;
        Ok((locks.supervise(&mut signals, command)?, log))
    };
    match variables.map(|variables| variables.and_then(supervise)) {
        Some(Ok((code, log))) => {
            report = run.finish(Some(code));
            report.command_code = Some(code);
            let added = log.add_to(repo, &mut report, args.link() == Some(Link::Terragrunt));
            report.errors.extend(added.err());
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
    launch: Launch<'a>,
    /// The stacks that are prepared ahead, and by their paths what for.
    selection: Selection<'a>,
    access: BTreeMap<String, Access>,
    prepared: Mutex<BTreeMap<StateId, Arc<EngineRun<'a>>>>,
}

impl<'a> Run<'a> {
    fn new(repo: &'a Repo, args: &'a Args) -> Result<Self> {
        let mut named = Vec::new();
        if !args.stacks.patterns.is_empty() || args.link().is_none() {
            named = args.stacks.select(repo)?.stacks;
        }
        let mut run = Self {
            repo,
            args,
            launch: Launch::new(repo, args, &named)?,
            selection: Selection::new(repo, Vec::new()),
            access: BTreeMap::new(),
            prepared: Mutex::default(),
        };
        if run.is_left_to_gate() {
            // Which of a folder's states is meant, only the call can tell.
            named.retain(|stack| stack.variant().is_none() && !stack.is_unknown());
            named
                .iter()
                .for_each(|stack| run.add(stack, Access::Dependency));
            return Ok(run);
        }
        if named.is_empty() {
            named = stacks::around(repo, &run.launch.working_dir())?;
        }
        run.add_with_dependencies(named)?;
        Ok(run)
    }

    fn add(&mut self, stack: &Arc<Stack>, access: Access) {
        self.access.insert(stack.path.clone(), access);
        self.selection.stacks.push(stack.clone());
    }

    /// A dry run starts no call, so it checks the stacks in scope as if the command were to write them all.
    fn is_left_to_gate(&self) -> bool {
        self.launch.link.is_some() && !self.repo.dry_run
    }

    fn add_with_dependencies(&mut self, mut pending: Vec<Arc<Stack>>) -> Result<()> {
        pending
            .iter()
            .for_each(|stack| self.add(stack, Access::Write));
        while let Some(stack) = pending.pop() {
            if stack.is_unknown() {
                continue;
            }
            let read = locate::dependencies(&self.repo.finder, &stack);
            for other in read.map_err(|error| error.within(&stack.path))? {
                if !self.access.contains_key(&other.path) {
                    self.add(&other, Access::Dependency);
                    pending.push(other);
                }
            }
        }
        self.selection.stacks.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(())
    }

    /// Unless one is named, a command that the gate cannot follow gets every workspace, since it may select any.
    fn targets(&self, default: &Target, listing: Listing) -> Result<Vec<Target>> {
        let named = self.args.stacks.workspace.as_deref();
        let selected = named.or(env::var("TF_WORKSPACE"));
        if named.is_none() && !self.is_left_to_gate() {
            let more = selected.map(String::from);
            return self.selection.targets(default, listing, more);
        }
        let target = |stack| {
            self.repo
                .target(stack, selected.unwrap_or(DEFAULT_WORKSPACE))
        };
        Ok(default.stack.iter().filter_map(target).collect())
    }

    fn prepare(&self, default: &Target) -> Result<Vec<Entry>> {
        let (id, access) = (&default.id, self.access[&default.id.stack]);
        // Tier 0 must run with the database down, and then its command says for itself what it cannot read.
        let is_optional = default.address.is_remote() && !self.needs_rows();
        let mut listing = Listing::Current;
        if is_optional {
            listing = Listing::Reachable;
        }
        let targets = self.targets(default, listing)?;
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

    fn variables(&self) -> Result<Variables> {
        if self.is_left_to_gate() {
            return self.launch.shared_login(&self.selection.stacks);
        }
        let (repo, prepared) = (self.repo, lock(&self.prepared));
        let mut stacks: Vec<_> = self.selection.stacks.iter().map(|stack| &**stack).collect();
        stacks.retain(|stack| of_stack(&prepared, &stack.path).next().is_some());
        checks::variables(repo, &stacks)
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
}
