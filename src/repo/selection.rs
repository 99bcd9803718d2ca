//! The stacks that a command was asked to work on, and going through their states.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use indexmap::IndexSet;

use super::{Entry, Outcome, Repo, Report, former, recorded};
use crate::error::{Kind, Result, error};
use crate::model::DEFAULT_WORKSPACE;
use crate::records::ledger;
use crate::stack::{BackendConfig, Stack, Target, Tier};
use crate::{notice, threads};

/// How often work starts over, because its state has changed meanwhile, before it fails.
const ATTEMPTS: usize = 100;

/// Who is asked which workspaces a stack has.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    /// The ledger, this clone and the files.
    Offline,
    /// Its own backend and the journal too.
    Current,
    /// The same as far as they answer.
    Reachable,
    /// Offline, and the tables that it is leaving.
    Former,
}

pub struct Selection<'a> {
    pub repo: &'a Repo,
    pub stacks: Vec<Arc<Stack>>,
    /// Whether the user named the stacks.
    pub named: bool,
    pub workspace: Option<String>,
    pub renamed_from: Option<String>,
}

impl<'a> Selection<'a> {
    pub fn new(repo: &'a Repo, stacks: Vec<Arc<Stack>>) -> Self {
        Self {
            repo,
            stacks,
            named: false,
            workspace: None,
            renamed_from: None,
        }
    }

    pub fn require_one(&self, what: &str) -> Result<&Arc<Stack>> {
        match &self.stacks[..] {
            [only] => Ok(only),
            all => {
                let error = error!("{what} is for one stack, and {} are selected", all.len());
                Err(error.hint("name the stack"))
            }
        }
    }

    pub fn is_whole_repository(&self) -> bool {
        !self.named && self.workspace.is_none() && self.repo.checkout.cwd == self.repo.checkout.root
    }

    /// Leaves out the stacks of other tiers. One that was named stays, to be reported as skipped.
    pub fn only(mut self, tier: Tier) -> Self {
        let is_unknown = |stack: &Stack| matches!(stack.backend, BackendConfig::Unknown(_));
        let stays = |stack: &Arc<Stack>| stack.tier().map_or(is_unknown(stack), |own| own == tier);
        self.stacks.retain(|stack| self.named || stays(stack));
        self
    }

    /// The default workspace of each stack that has a tier.
    pub fn defaults(&self) -> Vec<Target> {
        let default = |stack| self.repo.target(stack, DEFAULT_WORKSPACE);
        self.stacks.iter().filter_map(default).collect()
    }

    /// The workspace that the user named, else all that `default`'s stack is known to have, and `more`.
    pub fn targets(
        &self,
        default: &Target,
        listing: Listing,
        more: impl IntoIterator<Item = String>,
    ) -> Result<Vec<Target>> {
        let mut names = IndexSet::from_iter(self.workspace.clone());
        if names.is_empty() {
            names = workspaces(self.repo, default, listing)?;
            names.extend(more);
        }
        let target = |name: &String| self.target(default.stack.as_ref()?, name);
        Ok(names.iter().filter_map(target).collect())
    }

    fn target(&self, stack: &Arc<Stack>, workspace: &str) -> Option<Target> {
        let mut target = self.repo.target(stack, workspace)?;
        target.renamed_from.clone_from(&self.renamed_from);
        Some(target)
    }

    /// Works on all stacks in parallel, each as its default workspace. A stack with no tier is only reported.
    pub fn each_stack(&self, work: impl Fn(&Target) -> Result<Vec<Entry>> + Sync) -> Report {
        let done = AtomicUsize::new(0);
        let entries = threads::map(&self.stacks, threads::WORKERS, |stack| {
            let entries = match &self.target(stack, DEFAULT_WORKSPACE) {
                Some(default) => {
                    work(default).unwrap_or_else(|error| vec![Entry::new(default).failed(error)])
                }
                None => vec![self.skipped(stack)],
            };
            let done = done.fetch_add(1, Ordering::Relaxed) + 1;
            notice::observer().inspect(|observer| observer.progress(done, self.stacks.len()));
            entries
        });
        let mut report = Report::saving(self.repo, entries.into_iter().flatten().collect());
        if let Some(name) = &self.workspace
            && name != DEFAULT_WORKSPACE
            && report.found_nothing()
        {
            let error = error!("none of these stacks has a state in the workspace `{name}`");
            report.errors.push(error);
        }
        report
    }

    fn skipped(&self, stack: &Stack) -> Entry {
        let mut entry = Entry::without_state(stack, DEFAULT_WORKSPACE);
        if entry.error.is_some() {
            return entry;
        }
        if let Ok(Some(_)) = self.repo.ledger.entry(&entry.id()) {
            let retire = entry.id().command("retire", "");
            let remark = format!("the ledger still has a state for it; {retire} drops that");
            entry.remark(remark);
        }
        entry.with(Outcome::Skipped)
    }

    pub fn each_state(&self, listing: Listing, work: impl Work + Sync) -> Report {
        self.each_stack(|default| Ok(work_on(&self.targets(default, listing, [])?, &work)))
    }

    /// The same for the commands that have nothing to do in Tier 1.
    pub fn each_file(self, work: impl Work + Sync) -> Report {
        let selection = self.only(Tier::Zero);
        selection.each_stack(|default| {
            if default.address.is_remote() {
                let mut entry = Entry::new(default).with(Outcome::Skipped);
                entry.remark("its state lives in PostgreSQL");
                return Ok(vec![entry]);
            }
            let targets = selection.targets(default, Listing::Offline, [])?;
            Ok(work_on(&targets, &work))
        })
    }
}

/// What a command does to one state, and notes in its line of the report.
pub trait Work: Fn(&Target, &mut Entry) -> Result<()> {}
impl<F: Fn(&Target, &mut Entry) -> Result<()>> Work for F {}

/// Works on states in turn. One that fails does not stop the others, and one that changed meanwhile starts over.
pub fn work_on(targets: &[Target], work: impl Work) -> Vec<Entry> {
    let until_done = |target: &Target| {
        let mut attempts = 0;
        loop {
            let mut entry = Entry::new(target);
            match target.id.check().and_then(|()| work(target, &mut entry)) {
                Ok(()) => return entry,
                Err(error) if error.kind == Kind::Changed && attempts < ATTEMPTS => attempts += 1,
                Err(error) => return entry.failed(error),
            }
        }
    };
    targets.iter().map(until_done).collect()
}

/// The workspaces of `default`'s stack, the default one first.
pub fn workspaces(repo: &Repo, default: &Target, listing: Listing) -> Result<IndexSet<String>> {
    let ledger = repo.ledger.saved()?;
    let mut names = repo.last_writes.workspaces(&default.id.stack)?;
    for path in recorded::paths(repo, default)? {
        names.extend(ledger::of_stack(&ledger, &path).map(|(id, _)| id.workspace.clone()));
    }
    let own = default.stack.as_ref().and_then(|stack| stack.files());
    for files in former::target_layouts(repo, default)?.iter().chain(own) {
        names.extend(crate::fs::folder_names(&files.workspace_dir)?);
    }
    match listing {
        Listing::Offline => {}
        Listing::Current => names.extend(current_workspaces(repo, default)?),
        Listing::Reachable => names.extend(current_workspaces(repo, default).unwrap_or_default()),
        Listing::Former => {
            for row in former::rows_beside(repo, default)? {
                names.extend(repo.backend(default, &row).workspaces()?);
            }
        }
    }
    names.sort();
    names.insert(0, DEFAULT_WORKSPACE.into());
    Ok(names.into_iter().collect())
}

fn current_workspaces(repo: &Repo, default: &Target) -> Result<Vec<String>> {
    if default.address.is_remote() {
        return repo.backend(default, &default.address).workspaces();
    }
    match repo.journal.read(&default.id.stack) {
        Ok(Some(lock)) => Ok(lock.latest.into_keys().collect()),
        // A journal that cannot be read is a finding of each state.
        _ => Ok(Vec::new()),
    }
}
