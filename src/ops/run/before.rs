//! Before the command: refuse unless the engine will see the right state and its result can be stored, then decrypt.

use std::path::PathBuf;

use super::{Before, Locks, Run, holder};
use crate::error::{Result, error};
use crate::notice::warning;
use crate::ops::{Entry, add_new, decrypt, marks};
use crate::stack::Stack;
use crate::store::{self, Door, Role, Slot, Version};
use crate::threads::lock;

impl Run<'_> {
    pub(super) fn prepare(&self, stack: &Stack, locks: &Locks<'_>) -> Result<Vec<Entry>> {
        let (job, dependency, local) = (
            &self.job,
            self.is_dependency(stack),
            stack.tier() == Some(0),
        );
        let workspaces = job.workspaces(stack, !local);
        // Tier 0 must run with the database down, and then its command says for itself what it cannot read.
        let only_local = job
            .stacks
            .iter()
            .all(|other| other.tier() != Some(1) || self.is_dependency(other));
        let mut workspaces = match workspaces {
            Err(error) if dependency && !local && only_local => {
                warning!(
                    "{}: this dependency cannot be checked, and may yield its mock_outputs: {error}",
                    stack.path
                );
                return Ok(Vec::new());
            }
            workspaces => workspaces?,
        };
        let unseen: Vec<_> = locks
            .marks(stack)
            .into_keys()
            .chain(self.selected.clone().filter(|_| !dependency))
            .collect();
        add_new(&mut workspaces, unseen);
        Ok(job.each_of(stack, &workspaces, |slot, entry| {
            let mut door = Door::open(slot)?;
            let survey = slot.survey(|place| {
                if *place == slot.plain() && local {
                    door.read(place)
                } else {
                    slot.read(place)
                }
            })?;
            drop(door);
            let state = survey
                .newest
                .as_ref()
                .filter(|newest| !newest.is_placeholder())
                .map(|newest| newest.lineage_serial());
            survey
                .dangers
                .first()
                .map_or(Ok(()), |danger| Err(danger.clone()))?;
            check_unshared(slot)?;
            if state.is_none()
                && slot.workspace == crate::stack::DEFAULT_WORKSPACE
                && !job.repo.ledger.saved()?.contains_key(&stack.path)
            {
                check_not_renamed(slot)?;
            }
            marks::check(slot, &locks.marks(stack), state.as_ref())?;
            let mut before = Before {
                state,
                holder: holder(slot).map(|holder| holder.pid),
                ..Before::default()
            };
            if local {
                if !dependency {
                    slot.check_sealable(survey.version(Role::Stored))?;
                }
                let path = slot.plaintext_path();
                slot.repo.hide(&path)?;
                (before.had_plaintext, before.backups) = (
                    survey.version(Role::Plaintext).is_some(),
                    store::backups(&path)?,
                );
            }
            lock(&self.before).insert((stack.path.clone(), slot.workspace.clone()), before.clone());
            let outdone = |stored: &Version| {
                survey.version(Role::Plaintext).is_none_or(|plain| {
                    survey.stale || stored.same_as(plain) && stored.is_more_exact_than(plain)
                })
            };
            if local && survey.version(Role::Stored).is_some_and(outdone) {
                decrypt::decrypt_slot(slot, entry, None)?;
            }

            Ok(())
        }))
    }
}

/// Refuses a place that the ledger gives to another stack, whose resources an apply here would destroy.
fn check_unshared(slot: &Slot<'_>) -> Result<()> {
    let (repo, home) = (slot.repo, slot.home());
    let (ledger, location) = (repo.ledger.saved()?, repo.location(&home));
    let others = ledger.iter().filter(|(path, all)| {
        **path != slot.stack.path
            && all
                .get(&slot.workspace)
                .is_some_and(|entry| entry.location == location)
    });
    for (path, _) in others {
        let other = repo.finder.at(&repo.root.join(path))?;
        crate::ops::claims::Claims::among(repo, other.iter()).check_home(slot)?;
    }
    Ok(())
}

/// A stack with no state, beside a state with no stack, may be a rename. The engine would create everything again.
fn check_not_renamed(slot: &Slot<'_>) -> Result<()> {
    let (repo, ledger) = (slot.repo, slot.repo.ledger.saved()?);
    let is_gone = |dir: PathBuf| {
        !repo.finder.is_excluded(&dir) && repo.finder.at(&dir).is_ok_and(|stack| stack.is_none())
    };
    let Some(path) = ledger.keys().find(|path| is_gone(repo.root.join(path))) else {
        return Ok(());
    };
    let old = shell_words::quote(path);
    let migrate = slot.command("migrate", &format!("--from {old}"));
    Err(error!("it has no state, and the state of {path} has no stack")
        .refused("orphan")
        .hint(format!("after a rename run {migrate}; if {path} is gone for good, run `tgstate retire {old}`")))
}
