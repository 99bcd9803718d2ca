//! `retire`: let go of a state that no stack will use again. A copy is kept first.

use super::claims::Claims;
use super::{Entry, Job, Report, orphans};
use crate::error::{Result, error};
use crate::fs;
use crate::stack::Stack;
use crate::store::{Door, Found, Location, Origin, Place, Repo, Slot};

pub(super) fn stand_in(repo: &Repo, origin: &Origin) -> Stack {
    match origin {
        Origin::Stack(path) => Stack::gone(&repo.root, path),
        Origin::File(path) => Stack::gone(&repo.root, &repo.show(path)),
        Origin::Table(table) => {
            let stacks = repo.finder.below(&repo.root, false).unwrap_or_default();
            orphans::stand_in(
                repo,
                table,
                stacks
                    .iter()
                    .find(|stack| stack.tier() == Some(1))
                    .or(stacks.first()),
            )
        }
    }
}

pub fn retire(mut job: Job<'_>, name: &str) -> Result<Report> {
    let repo = job.repo;
    let origin = Origin::parse(repo, name)?;
    let all = repo.finder.below(&repo.root, true)?;
    if let Some(unknown) = all
        .iter()
        .find(|stack| matches!(stack.backend, crate::stack::Backend::Unknown(_)))
    {
        return Err(error!(
            "the backend of {} cannot be told, so it may be using that state",
            unknown.path
        )
        .hint("`tgstate list` says why"));
    }
    let claims = Claims::among(repo, all.iter());
    let live = all.iter().find(|stack| {
        stack.tier().is_some() && matches!(&origin, Origin::Stack(path) if *path == stack.path)
    });
    let stack = live.cloned().unwrap_or_else(|| stand_in(repo, &origin));
    let rows = !matches!(origin, Origin::File(_)) && live.is_none();
    job.origin = Some(origin).filter(|_| live.is_none());
    let mut stacks = job.each_of(&stack, &job.workspaces(&stack, rows)?, |slot, entry| {
        if live.is_some() {
            forget_missing(slot, entry)
        } else {
            retire_slot(&claims, slot, entry)
        }
    });
    let mut report = Report {
        dry_run: repo.options.dry_run,
        ..Report::default()
    };
    if stacks.iter().all(|entry| entry.outcome == "skipped") {
        let error = live.map_or_else(
            || error!("there is no state under `{name}`"),
            |live| error!("{} is a stack, and has its state", live.path).refused("claimed"),
        );
        return Err(error
            .hint("`tgstate status` lists what no stack claims; remove a stack's folder before retiring its state"));
    }
    stacks.retain(|entry| entry.outcome != "skipped");
    report.stacks = stacks;
    report.errors.extend(repo.save_ledger().err());
    job.stacks = vec![stack];
    Ok(job.committing(report, "retire state"))
}

/// For a stack that still exists, only the ledger's memory of a deleted workspace or a lost state can go.
fn forget_missing(slot: &Slot<'_>, entry: &mut Entry) -> Result<()> {
    entry.outcome = "skipped";
    let missing = Door::open(slot)?.confirm()?.is_none();
    if missing && slot.entry()?.is_none() && slot.workspace != crate::stack::DEFAULT_WORKSPACE {
        entry.outcome = "same";
    } else if missing && slot.entry()?.is_some() {
        slot.forget();
        entry.outcome = "retired";
        entry.remark("the ledger's entry".into());
    }
    Ok(())
}

fn retire_slot(claims: &Claims, slot: &Slot<'_>, entry: &mut Entry) -> Result<()> {
    let mut door = Door::open(slot)?;
    let mut places = slot.strays()?;
    match slot.origin {
        Some(Origin::Table(table)) => places = vec![Place::Row(table.clone())],
        Some(Origin::File(path)) => places.retain(|place| {
            place.plaintext_path().as_ref() == Some(path) && place.file().is_some_and(fs::present)
        }),
        _ => {}
    }
    entry.outcome = "skipped";
    let mut found = Vec::new();
    for place in places {
        if let Some((owner, _)) = claims.rival(slot, &place) {
            if matches!(slot.origin, Some(Origin::Stack(_))) {
                continue;
            }
            return Err(
                error!("{} is the state of {owner}", slot.repo.show_place(&place))
                    .refused("claimed"),
            );
        }
        let seen = door.read(&place)?;
        // To a clone that has not pulled, a row that a colleague has just migrated looks like an orphan.
        let ledger = slot.repo.ledger.saved()?;
        let same_line = |lineage: &str| {
            place.file().is_none() && seen.current().is_some_and(|state| state.lineage == lineage)
        };
        let mut live = ledger
            .iter()
            .filter(|(path, _)| slot.repo.root.join(path).exists() && **path != slot.stack.path);
        if let Some((owner, _)) = live.find(|(_, all)| {
            all.values().any(|entry| {
                matches!(entry.location, Location::Local { .. }) && same_line(&entry.lineage)
            })
        }) {
            return Err(error!(
                "{} has the lineage of {owner}",
                slot.repo.show_place(&place)
            )
            .refused("claimed")
            .hint("run `git pull`: another clone may have migrated that stack"));
        }
        found.push((seen, place));
    }
    for (seen, place) in found
        .iter()
        .filter(|(seen, _)| !matches!(seen, Found::Nothing))
    {
        door.discard(place, seen)?;
        seen.current()
            .iter()
            .for_each(|state| entry.describe(state));
        let resources = seen
            .current()
            .map_or(0, |state| state.parts().instances().count());
        entry.outcome = "retired";
        entry.remark(format!(
            "{}, resources: {resources}",
            slot.repo.show_place(place)
        ));
    }
    if slot.entry()?.is_some() {
        slot.forget();
        entry.outcome = "retired";
    } else if entry.outcome == "skipped"
        && slot
            .timeline(false)?
            .0
            .iter()
            .any(|moment| moment.source == "kept")
    {
        entry.outcome = "same";
    }
    Ok(())
}
