//! `restore`: bring a state back from a backup, a file, git or the history.

use std::path::PathBuf;

use super::claims::Claims;
use super::source::Source;
use super::{Entry, Job, Report, orphans};
use crate::error::{Result, error};
use crate::pg::Table;
use crate::state::{Provenance, Verdict};
use crate::store::{Archive, Door, Intent, Location, Place, Slot, Version};
use crate::threads;

pub fn restore(job: &Job<'_>, from: &str) -> Result<Report> {
    let source = Source::parse(job.repo, from)?;
    if matches!(source, Source::File(_) | Source::Moment(_)) {
        job.require_one("a file or an id")?;
    }
    let claims = Claims::of(job)?;
    let is_backup = matches!(&source, Source::Archive(archive) if !archive.entries().is_empty());
    let mut report = job.each_stack(|stack| {
        let workspaces = source.workspaces(job, stack)?;
        if let Source::Moment(id) = &source
            && let holders = workspaces
                .iter()
                .filter(|name| {
                    source
                        .read(&job.slot(stack, name))
                        .is_ok_and(|found| found.is_some())
                })
                .count()
            && holders > 1
        {
            return Err(error!("{holders} workspaces have a version `{id}`")
                .hint("name one with --workspace"));
        }
        Ok(job.each_of(stack, &workspaces, |slot, entry| {
            claims.check_home(slot)?;
            let Some((version, errored)) = source.read(slot)? else {
                entry.outcome = "skipped";
                entry.remark(if matches!(source, Source::Errored) {
                    "no errored state".into()
                } else {
                    format!("not in {from}")
                });
                // Restoring a whole database must not pass over a state that stays lost.
                let lost = is_backup
                    && slot.entry()?.is_some()
                    && slot.read(&slot.home())?.current().is_none();
                return if lost {
                    Err(error!("the state is missing, and {from} does not have it")
                        .refused("missing"))
                } else {
                    Ok(())
                };
            };
            match restore_slot(slot, entry, version, errored, job.accept) {
                // Tier 0 lives in git, and has usually moved on since the backup that rebuilds a database.
                Err(error)
                    if error.outcome() == "behind"
                        && is_backup
                        && !job.named
                        && stack.tier() == Some(0)
                        && !crate::store::is_ledgers(&error) =>
                {
                    entry.outcome = "skipped";
                    entry.remark("newer than the backup".into());
                    Ok(())
                }
                result => result,
            }
        }))
    });
    if let (Source::Archive(archive), true) = (&source, job.is_whole_repository()) {
        report.stacks.extend(restore_unclaimed(job, archive));
    }
    if !matches!(source, Source::Errored)
        && report.stacks.iter().all(|entry| entry.outcome == "skipped")
    {
        report.errors.push(
            error!("`{from}` holds no state of these stacks")
                .hint("`tgstate history STACK` lists what can be restored"),
        );
    }
    Ok(job.committing(report, "restore state"))
}

fn restore_slot(
    slot: &Slot<'_>,
    entry: &mut Entry,
    mut version: Version,
    errored: Option<PathBuf>,
    accept: Option<Verdict>,
) -> Result<()> {
    let mut door = Door::open(slot)?;
    let errored = errored
        .map(Place::Plain)
        .map(|place| door.read(&place).map(|found| (place, found)))
        .transpose()?;
    // A backup's record lists earlier backups, not every version, so it proves no fork.
    version.state.ancestry.provenance = Provenance::Unknown;
    entry.describe(&version);
    let cure = |error: crate::error::Error| match error.outcome() {
        verdict @ ("behind" | "forked" | "unrelated") => error.hint(format!(
            "with the stack named, `--accept {verdict}` goes ahead, and keeps whatever it displaces"
        )),
        _ => error,
    };
    let places = if slot.stack.tier() == Some(0) {
        vec![slot.home(), slot.plain()]
    } else {
        vec![slot.home()]
    };
    let found = places
        .iter()
        .map(|place| door.read(place))
        .collect::<Result<Vec<_>>>()?;
    let present: Vec<&Version> = found
        .iter()
        .filter_map(|found| found.current())
        .filter(|current| !current.is_placeholder())
        .collect();
    let newest = present
        .iter()
        .filter(|current| current.lineage == version.lineage)
        .max_by_key(|current| current.serial);

    let mut intent = Intent {
        accept,
        ..Intent::default()
    };
    // A rollback goes on top of what it replaces, so that it is never mistaken for a stale copy.
    if let Some(newest) = newest.filter(|newest| {
        newest.serial >= version.serial && !newest.same_as(&version) && !version.opaque
    }) {
        let again = version.with_serial(newest.serial)?;
        if again.same_as(newest) && accept.is_some() {
            version = Version::clone(newest);
        } else {
            door.admit(&version, Some(newest), intent).map_err(cure)?;
            let serial = newest
                .serial
                .max(slot.lineage_serial()?.map_or(0, |floor| floor.serial))
                .saturating_add(1);
            entry.remark(format!("serial {} stored as {serial}", version.serial));
            let mut renumbered = Version::new(version.with_serial(serial)?, &version.label);
            present
                .iter()
                .for_each(|current| renumbered.state.add_parent(current));
            (version, intent.rollback) = (renumbered, true);
        }
    }
    let receipt = door.put(&version, intent, false).map_err(cure)?;
    entry.conclude(&receipt, "restored");
    slot.repo.save_ledger()?;
    errored.map_or(Ok(()), |(place, found)| {
        door.retire(&place, &found, &receipt)
    })
}

/// Puts back the backup's rows that belong to no stack of today.
fn restore_unclaimed(job: &Job<'_>, archive: &Archive) -> Vec<Entry> {
    let ledger = job.repo.ledger.saved().unwrap_or_default();
    let stack_at = |path: &Option<String>| {
        job.stacks
            .iter()
            .find(|stack| Some(&stack.path) == path.as_ref())
    };
    // The row of a stack that was retired or renamed since stays out, unless the ledger still waits for it.
    let wanted =
        |path: &String| ledger.contains_key(path) && stack_at(&Some(path.clone())).is_none();
    let entries: Vec<_> = archive
        .entries()
        .iter()
        .filter(|entry| entry.stack.as_ref().is_none_or(wanted))
        .collect();
    let restored = threads::map(&entries, threads::WORKERS, |listed| {
        let Location::Pg { schema, table } = listed.location.clone() else {
            return Vec::new();
        };
        let table = Table {
            schema,
            name: table,
        };
        if job
            .stacks
            .iter()
            .any(|stack| job.slot(stack, &listed.workspace).home() == Place::Row(table.clone()))
        {
            return Vec::new();
        }
        let stack = orphans::stand_in(
            job.repo,
            &table,
            stack_at(&listed.beside).or(job.stacks.first()),
        );
        job.each_of(
            &stack,
            std::slice::from_ref(&listed.workspace),
            |slot, entry| {
                let Some(version) = archive.read_entry(job.repo, listed)? else {
                    return Ok(());
                };
                entry.conclude(
                    &Door::open(slot)?.write(&slot.home(), &version, Intent::default())?,
                    "restored",
                );
                Ok(())
            },
        )
    });
    restored.into_iter().flatten().collect()
}
