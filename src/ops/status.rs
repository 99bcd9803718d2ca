//! `status`: every copy of each state, and what to do next. It shows what it can see, and never fails.

use std::collections::HashSet;
use std::path::PathBuf;

use super::report::Copy;
use super::{Entry, Job, Report, marks};
use crate::error::Result;
use crate::fs;
use crate::notice::warning;
use crate::store::{Found, Place, Role, Slot, Survey};

pub fn status(job: &Job<'_>) -> Report {
    let git = job.repo.git.as_ref();
    let files = |list: Option<Result<Vec<PathBuf>>>| {
        list.and_then(Result::ok)
            .into_iter()
            .flatten()
            .collect::<HashSet<_>>()
    };
    let (uncommitted, unpushed) = (
        files(git.map(|git| git.uncommitted())),
        files(git.map(|git| git.unpushed())),
    );
    let pending =
        |file: &std::path::Path| match (uncommitted.contains(file), unpushed.contains(file)) {
            (true, _) => Some(("uncommitted", "commit and push it")),
            (_, true) => Some(("unpushed", "run `git push`")),
            _ => None,
        };
    let mut report = job.each_stack(|stack| {
        let workspaces = job
            .workspaces(stack, stack.tier() == Some(1))
            .or_else(|_| job.workspaces(stack, false))?;
        Ok(job.each_of(stack, &workspaces, |slot, entry| {
            let remote = (stack.tier() == Some(0))
                .then(|| marks::read(slot)?.ok())
                .flatten();
            entry.locked_by =
                holder(slot).or_else(|| Some(remote.as_ref()?.holder.as_ref()?.to_string()));
            let survey = slot.survey(|place| slot.read(place))?;
            describe(slot, &survey, entry);
            if let Some((word, cure)) = slot.home().file().and_then(pending) {
                entry.remark(format!("the encrypted state is {word}"));
                if entry.outcome == "ok" {
                    (entry.outcome, entry.hint) = (word, Some(cure.into()));
                }
            }
            let state = survey.newest.as_ref().map(|newest| newest.lineage_serial());
            let unpulled =
                remote.and_then(|remote| marks::check(slot, &remote.marks, state.as_ref()).err());
            survey
                .dangers
                .into_iter()
                .chain(unpulled)
                .chain(survey.faults)
                .next()
                .map_or(Ok(()), Err)
        }))
    });
    for entry in &mut report.stacks {
        if let Some(error) = entry.error.take() {
            entry.hint = error.hint;
            entry.detail = Some(
                [Some(error.message), entry.detail.take()]
                    .into_iter()
                    .flatten()
                    .collect::<Vec<_>>()
                    .join("; "),
            );
        }
    }
    report
        .errors
        .drain(..)
        .for_each(|error| warning!("{error}"));
    if let Some((word, cure)) = pending(&job.repo.ledger.path) {
        warning!("the ledger is {word}; {cure}");
    }
    if job.is_whole_repository() {
        report.orphans = super::orphans::find(job);
    }
    report
}

/// Fills an entry in from a survey, but for what is wrong.
pub(super) fn describe(slot: &Slot<'_>, survey: &Survey, entry: &mut Entry) {
    let stored = survey.version(Role::Stored);
    for copy in survey
        .copies
        .iter()
        .filter(|copy| !matches!(copy.found, Ok(Found::Nothing)))
    {
        let version = copy.version();
        let role = match copy.role {
            Role::Stored => "stored",
            Role::Plaintext => "plaintext",
            Role::Leftover => "leftover",
            Role::Errored => "errored",
        };
        let verdict = match (&copy.found, version) {
            (Err(_), _) => Some("unreadable"),
            (_, None) => Some("empty"),
            (_, Some(version)) => {
                (copy.role != Role::Stored).then(|| slot.judge(version, stored, None).name())
            }
        };
        let (lineage, serial) = (
            version.map(|version| version.lineage.clone()),
            version.map(|version| version.serial),
        );
        entry.copies.push(Copy {
            role,
            location: slot.repo.show_place(&copy.place),
            lineage,
            serial,
            verdict,
        });
    }
    match survey
        .newest
        .as_ref()
        .or_else(|| survey.version(Role::Leftover))
    {
        Some(newest) => entry.describe(newest),
        None => entry.outcome = "new",
    }
    if survey.stale {
        entry.remark("the plaintext is behind the encrypted state".into());
        (entry.outcome, entry.hint) = (
            "stale",
            Some(format!("run {}", slot.command("decrypt", ""))),
        );
    }
}

fn holder(slot: &Slot<'_>) -> Option<String> {
    let repo = slot.repo;
    let remote = || match slot.home() {
        Place::Row(table) => slot
            .server()
            .ok()?
            .holders(&table, &slot.workspace)
            .ok()?
            .first()
            .map(ToString::to_string),
        _ => None,
    };
    fs::state_holder(&slot.plaintext_path())
        .or_else(|| repo.lock_holder(&slot.stack.dir))
        .or_else(remote)
}
