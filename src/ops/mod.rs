//! A file for each command. Each plans, acts through the store's door, and returns a report. None prints.

pub mod backup;
pub mod bootstrap;
mod claims;
mod commit;
pub mod decrypt;
pub mod diff;
pub mod doctor;
pub mod encrypt;
pub mod history;
pub mod init;
mod marks;
pub mod merge;
pub mod migrate;
mod orphans;
mod report;
pub mod restore;
pub mod retire;
pub mod run;
mod source;
pub mod staged;
pub mod status;
pub mod textconv;
pub mod unlock;
pub mod verify;

use std::sync::atomic::{AtomicUsize, Ordering};

pub use report::{Entry, Report};

use crate::error::{Result, error};
use crate::stack::{Backend, DEFAULT_WORKSPACE, Stack};
use crate::state::Verdict;
use crate::store::{Origin, Repo, Slot};
use crate::{notice, threads};

/// What a command was asked to work on.
pub struct Job<'a> {
    pub repo: &'a Repo,
    pub stacks: Vec<Stack>,
    /// Whether the user named the stacks.
    pub named: bool,
    pub workspace: Option<String>,
    pub accept: Option<Verdict>,
    pub commit: bool,
    pub origin: Option<Origin>,
}

impl<'a> Job<'a> {
    pub fn new(repo: &'a Repo, stacks: Vec<Stack>) -> Self {
        Self {
            repo,
            stacks,
            named: false,
            workspace: None,
            accept: None,
            commit: false,
            origin: None,
        }
    }

    pub fn select(repo: &'a Repo, patterns: &[String]) -> Result<Self> {
        Ok(Self {
            named: !patterns.is_empty(),
            ..Self::new(repo, repo.finder.select(&repo.cwd, patterns)?)
        })
    }

    /// An option that can drop a state works only on stacks that the user has named.
    pub fn require_named(&self, option: &str) -> Result<()> {
        if self.named {
            Ok(())
        } else {
            Err(error!(
                "{option} needs the stacks named on the command line"
            ))
        }
    }

    fn require_one(&self, what: &str) -> Result<()> {
        if self.stacks.len() == 1 {
            Ok(())
        } else {
            Err(error!(
                "{what} is for one stack, and {} are selected",
                self.stacks.len()
            )
            .hint("name the stack"))
        }
    }

    fn is_whole_repository(&self) -> bool {
        !self.named && self.workspace.is_none() && self.repo.cwd == self.repo.root
    }

    /// Leaves out the stacks of other tiers. One that was named stays, to be reported as skipped.
    fn only_tier(mut self, tier: u8) -> Self {
        let named = self.named;
        self.stacks.retain(|stack| {
            named || stack.tier() == Some(tier) || matches!(stack.backend, Backend::Unknown(_))
        });
        self
    }

    fn workspaces(&self, stack: &Stack, rows: bool) -> Result<Vec<String>> {
        self.workspace.clone().map_or_else(
            || self.repo.workspaces(stack, self.origin.as_ref(), rows),
            |name| Ok(vec![name]),
        )
    }

    /// The workspaces that have files. A Tier 1 stack that is not migrated yet has some too.
    fn file_workspaces(&self, stack: &Stack) -> Result<Vec<String>> {
        let mut workspaces = self.workspaces(stack, false)?;
        workspaces.retain(|name| {
            stack.tier() == Some(0)
                || self
                    .slot(stack, name)
                    .sealed()
                    .file()
                    .is_some_and(crate::fs::present)
        });
        Ok(workspaces)
    }

    fn slot(&'a self, stack: &'a Stack, workspace: &str) -> Slot<'a> {
        Slot {
            origin: self.origin.as_ref(),
            ..Slot::new(self.repo, stack, workspace)
        }
    }

    /// Works on all stacks in parallel. A stack with no tier is only reported.
    fn each_stack(&self, work: impl Fn(&Stack) -> Result<Vec<Entry>> + Sync) -> Report {
        let done = AtomicUsize::new(0);
        let entries = threads::map(&self.stacks, threads::WORKERS, |stack| {
            let entries = match &stack.backend {
                Backend::Unknown(error) => Err(error.clone()),
                Backend::Other(_) => {
                    let slot = self.slot(stack, DEFAULT_WORKSPACE);
                    let left = slot.entry().ok().flatten().map(|_| {
                        format!(
                            "the ledger still has a state for it; {} drops that",
                            slot.command("retire", "")
                        )
                    });
                    Ok(vec![Entry {
                        detail: left,
                        ..Entry::new(&slot).with("skipped")
                    }])
                }
                Backend::Local(_) | Backend::Pg(_) => work(stack),
            };
            notice::progress(done.fetch_add(1, Ordering::Relaxed) + 1, self.stacks.len());
            entries.unwrap_or_else(|error| {
                vec![Entry::new(&self.slot(stack, DEFAULT_WORKSPACE)).failed(error)]
            })
        });
        let mut report = Report {
            stacks: entries.into_iter().flatten().collect(),
            dry_run: self.repo.options.dry_run,
            ..Report::default()
        };
        report.errors.extend(self.repo.save_ledger().err());
        if let Some(name) = self
            .workspace
            .as_ref()
            .filter(|name| *name != DEFAULT_WORKSPACE)
            && report
                .stacks
                .iter()
                .all(|entry| matches!(entry.outcome, "new" | "skipped"))
        {
            report.errors.push(error!(
                "none of these stacks has a state in the workspace `{name}`"
            ));
        }
        report
    }

    /// Works on a stack's workspaces in turn. One that fails does not stop the others.
    fn each_of(
        &self,
        stack: &Stack,
        workspaces: &[String],
        work: impl Fn(&Slot<'_>, &mut Entry) -> Result<()>,
    ) -> Vec<Entry> {
        let one = |workspace: &String| {
            let slot = self.slot(stack, workspace);
            let mut entry = Entry::new(&slot);
            match slot.check_name().and_then(|()| work(&slot, &mut entry)) {
                Ok(()) => entry,
                Err(error) => entry.failed(error),
            }
        };
        workspaces.iter().map(one).collect()
    }

    fn each_slot(&self, work: impl Fn(&Slot<'_>, &mut Entry) -> Result<()> + Sync) -> Report {
        self.each_stack(|stack| {
            Ok(self.each_of(
                stack,
                &self.workspaces(stack, stack.tier() == Some(1))?,
                &work,
            ))
        })
    }

    /// The same for the commands that have nothing to do in Tier 1.
    fn each_local_slot(&self, work: impl Fn(&Slot<'_>, &mut Entry) -> Result<()> + Sync) -> Report {
        self.each_stack(|stack| {
            if stack.tier() == Some(0) {
                return Ok(self.each_of(stack, &self.workspaces(stack, false)?, &work));
            }
            let entry = Entry::new(&self.slot(stack, DEFAULT_WORKSPACE)).with("skipped");
            Ok(vec![Entry {
                detail: Some("its state lives in PostgreSQL".into()),
                ..entry
            }])
        })
    }

    /// The default workspace of each stack that has a tier.
    fn default_slots(&'a self) -> Vec<Slot<'a>> {
        self.stacks
            .iter()
            .filter(|stack| stack.tier().is_some())
            .map(|stack| self.slot(stack, DEFAULT_WORKSPACE))
            .collect()
    }

    pub fn list(&self) -> Report {
        let entry = |stack: &Stack| {
            let entry = Entry::new(&self.slot(
                stack,
                self.workspace.as_deref().unwrap_or(DEFAULT_WORKSPACE),
            ));
            if let Backend::Unknown(error) = &stack.backend {
                entry.failed(error.clone())
            } else {
                entry
            }
        };
        Report {
            stacks: self.stacks.iter().map(entry).collect(),
            ..Report::default()
        }
    }
}

/// Extends a list of workspaces, in order and without repeats.
fn add_new(workspaces: &mut Vec<String>, more: impl IntoIterator<Item = String>) {
    for name in more {
        if !workspaces.contains(&name) {
            workspaces.push(name);
        }
    }
}

/// What to make of a slot with no state: an error if the ledger or a former place says that there should be one.
fn absent(slot: &Slot<'_>, entry: &mut Entry) -> Result<()> {
    entry.outcome = "new";
    slot.survey(|place| slot.read(place))?
        .dangers
        .into_iter()
        .next()
        .map_or(Ok(()), Err)
}
