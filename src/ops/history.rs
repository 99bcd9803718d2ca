//! `history`: one timeline of a state's versions, and the switch for the database's trigger.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::report::Version;
use super::{Entry, Job, Report};
use crate::error::{Error, Result};
use crate::stack::{Backend, Stack};
use crate::store::{Moment, Origin, Repo, Slot, creation, table_of};
use crate::threads;

/// A stack that is gone still has kept copies and commits.
pub fn of_gone(
    repo: &Repo,
    name: &str,
    workspace: Option<String>,
    no_match: Error,
) -> Result<Report> {
    let stack = match Origin::parse(repo, name)? {
        Origin::Stack(path) => Stack::gone(&repo.root, &path),
        origin => super::retire::stand_in(repo, &origin),
    };
    let job = Job {
        workspace,
        ..Job::new(repo, Vec::new())
    };
    let stacks = job.each_of(&stack, &job.workspaces(&stack, false)?, list);
    if stacks
        .iter()
        .all(|entry| entry.versions.as_ref().is_none_or(Vec::is_empty))
    {
        Err(no_match)
    } else {
        Ok(Report {
            stacks,
            ..Report::default()
        })
    }
}

pub fn history(job: &Job<'_>) -> Report {
    job.each_stack(|stack| {
        let workspaces = job
            .workspaces(stack, stack.tier() == Some(1))
            .or_else(|_| job.workspaces(stack, false))?;
        Ok(job.each_of(stack, &workspaces, list))
    })
}

fn list(slot: &Slot<'_>, entry: &mut Entry) -> Result<()> {
    let (moments, failures) = slot.timeline(true)?;
    let describe = |moment: &Moment| {
        let loaded = slot.load(moment);
        let state = loaded.as_ref().ok();
        Version {
            id: moment.id.clone(),
            source: moment.source,
            serial: state.map(|state| state.serial),
            lineage: state.map(|state| state.lineage.clone()),
            time: jiff::Timestamp::from_second(moment.time)
                .unwrap_or_default()
                .to_string(),
            author: moment.author.clone(),
            resources: state
                .filter(|state| !state.opaque)
                .map(|state| state.parts().instances().count()),
            error: loaded.err(),
        }
    };
    let mut versions = threads::compute(&moments, describe);
    // Sources take a version at different times, so the serial orders them, within lineages by their latest use.
    let mut latest = HashMap::new();
    for (index, version) in versions
        .iter()
        .enumerate()
        .filter(|(_, version)| version.error.is_none())
    {
        // The live row and a commit say that a lineage was in use; a displaced copy says only when that ended.
        let used = (
            version.id == "pg-current",
            version.source == "git",
            version.time.clone(),
            Reverse(index),
        );
        let known = latest
            .entry(version.lineage.clone())
            .or_insert_with(|| used.clone());
        *known = used.max(known.clone());
    }
    versions.sort_by_cached_key(|version| {
        Reverse((
            version.id == "pg-current",
            latest.get(&version.lineage).cloned(),
            version.serial,
        ))
    });
    if let Some(newest) = versions.first() {
        (entry.lineage, entry.serial) = (newest.lineage.clone(), newest.serial);
    }
    entry.versions = Some(versions);
    // Tier 0 needs no database, even if it was in one before.
    for failure in failures {
        if slot.stack.tier() == Some(1) {
            return Err(failure);
        }
        crate::notice::warning!(
            "{}: some versions are not listed: {failure}",
            slot.stack.path
        );
    }
    Ok(())
}

pub fn switch(job: Job<'_>, enable: bool) -> Report {
    let job = job.only_tier(1);
    job.each_stack(|stack| {
        let entry = Entry::new(&job.slot(stack, crate::stack::DEFAULT_WORKSPACE));
        let Backend::Pg(pg) = &stack.backend else {
            return Ok(vec![entry.with("skipped")]);
        };
        let (server, table, dry_run) = (
            job.repo.server(stack)?,
            table_of(pg),
            job.repo.options.dry_run,
        );
        let catalog = server.catalog(&table)?;
        if catalog.trigger == enable {
            return Ok(vec![entry.with("same")]);
        }
        if enable {
            server.create(&table, &catalog, &creation(pg), dry_run)?;
        }
        if !dry_run {
            job.repo.patience.wait(|| {
                if enable {
                    server.enable_history(&table, &catalog)
                } else {
                    server.disable_history(&table)
                }
            })?;
        }
        Ok(vec![entry.with(if enable {
            "enabled"
        } else {
            "disabled"
        })])
    })
}
