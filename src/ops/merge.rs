//! `merge`: resolve a git conflict on an encrypted file, a forked plaintext, or one on top of the other.
//!
//! The whole result is worked out before anything is written.

use std::sync::Mutex;

use super::{Entry, Job, Report};
use crate::error::{Result, error};
use crate::fs;
use crate::git::Stages;
use crate::notice::{note, warning};
use crate::state::Verdict;
use crate::state::merge::{self, Merged, Takes};
use crate::store::{
    Door, Found, HISTORY_DEPTH, Intent, LEDGER_FILE, Recording, Refresh, Repo, Slot, Version,
    encrypted_path,
};
use crate::threads::lock;

pub fn merge(job: &Job<'_>, takes: &Takes) -> Result<Report> {
    let git = job.repo.git.as_ref();
    let unmerged = git
        .map(|git| git.unmerged())
        .transpose()?
        .unwrap_or_default();
    merge_ledger(
        job.repo,
        unmerged
            .get(&job.repo.ledger.path)
            .cloned()
            .unwrap_or_default(),
    )?;
    let resolved = Mutex::new(Vec::new());
    let mut report = job.each_stack(|stack| {
        Ok(
            job.each_of(stack, &job.file_workspaces(stack)?, |slot, entry| {
                let file = encrypted_path(&slot.plaintext_path());
                if merge_slot(
                    slot,
                    entry,
                    unmerged.get(&file).cloned().unwrap_or_default(),
                    takes,
                )? && !job.repo.options.dry_run
                {
                    entry.remark(
                        "staged; finish with `git commit` or `git rebase --continue`".into(),
                    );
                    lock(&resolved).push(file);
                }
                Ok(())
            }),
        )
    });
    let resolved = std::mem::take(&mut *lock(&resolved));
    report.errors.extend(
        git.filter(|_| !resolved.is_empty())
            .and_then(|git| git.stage(&resolved).err()),
    );
    Ok(job.committing(report, "merge encrypted state"))
}

fn merge_ledger(repo: &Repo, stages: Stages) -> Result<()> {
    let (Some(git), [_, Some(_), Some(_)]) = (&repo.git, &stages) else {
        return Ok(());
    };
    let [base, ours, theirs] =
        stages.map(|blob| blob.map(|blob| fs::decode(repo.blob(&blob)?)).transpose());
    let _lock = repo.lock(&repo.ledger.path)?;
    repo.ledger
        .resolve([base?, ours?, theirs?], repo.options.dry_run)?;
    note!("merged {LEDGER_FILE}");
    if repo.options.dry_run {
        Ok(())
    } else {
        git.stage(std::slice::from_ref(&repo.ledger.path))
    }
}

/// Returns whether it resolved a git conflict.
fn merge_slot(slot: &Slot<'_>, entry: &mut Entry, stages: Stages, takes: &Takes) -> Result<bool> {
    let (repo, sealed) = (slot.repo, slot.sealed());
    let mut door = Door::open(slot)?;
    let conflict = match stages {
        [base, Some(ours), Some(theirs)] => {
            let base =
                base.and_then(|blob| repo.version_of_blob(&blob, "the merge base".into()).ok());
            Some((
                base,
                repo.version_of_blob(&ours, "our side".into())?,
                repo.version_of_blob(&theirs, "their side".into())?,
            ))
        }
        _ => None,
    };
    let stored = match &conflict {
        Some((base, ours, theirs)) => Some(combine(slot, ours, theirs, base.clone(), takes)?),
        None => {
            let again = format!(
                "if git no longer has both sides, run {}",
                slot.command("history", "")
            );
            let found = door.read(&sealed).map_err(|error| {
                if error.message.contains("conflict") {
                    error.hint(again)
                } else {
                    error
                }
            })?;
            found.incoming()?.cloned()
        }
    };
    let Some(stored) = stored else {
        entry.outcome = "new";
        return Ok(false);
    };
    let plaintext = door.read(&slot.plain())?.current().cloned();
    let working = plaintext.clone().or_else(|| {
        slot.unheeded_base(&stored)
            .filter(|(verdict, _)| *verdict == Verdict::Forked)
            .map(|(_, base)| base)
    });
    let merged = working.as_ref().map_or_else(
        || Ok(stored.clone()),
        |working| combine(slot, working, &stored, None, takes),
    )?;

    let mut intent = Intent {
        recording: if slot.stack.tier() == Some(0) {
            Recording::Enter
        } else {
            Recording::Leave
        },
        ..Intent::default()
    };
    if let Some((_, ours, theirs)) = &conflict {
        // The side with the newer data key stands in for the file, so that a merge never undoes a rekey.
        let mut sides = [ours, theirs];
        sides.sort_by_key(|side| {
            std::cmp::Reverse(
                side.sealed
                    .as_ref()
                    .and_then(|sealed| Some(sealed.record.as_ref()?.key_created)),
            )
        });
        door.set_conflict_aside(&sealed, &sides)?;
        intent.refresh = Refresh::Always;
    }
    let mut receipt = door.write(&sealed, &merged, intent)?;
    if !matches!(door.read(&slot.plain())?, Found::Nothing) {
        receipt.wrote |= door
            .write(&slot.plain(), &receipt.stored, Intent::default())?
            .wrote;
    }
    entry.conclude(&receipt, "merged");
    Ok(conflict.is_some())
}

/// The version that holds the work of both: the newer one, or else their merge.
fn combine(
    slot: &Slot<'_>,
    ours: &Version,
    theirs: &Version,
    base: Option<Version>,
    takes: &Takes,
) -> Result<Version> {
    for (newer, older) in [(ours, theirs), (theirs, ours)] {
        // Without a known descent, a higher serial and no missing resource may still hide a changed one.
        let descends = older.is_placeholder() || descends(slot, newer, older);
        if descends || newer.same_as(older) && (!newer.rounded || older.rounded) {
            let mut newer = newer.clone();
            if descends {
                newer.state.add_parent(older)
            } else {
                newer.state.ancestry.inherit(&older.ancestry.ancestors)
            }
            return Ok(newer);
        }
    }
    let base = base
        .filter(|base| base.lineage == ours.lineage)
        .or_else(|| common_ancestor(slot, ours, theirs));
    if base.is_none() && ours.lineage == theirs.lineage {
        warning!(
            "{}: no common ancestor is at hand, so an instance that one side lacks is kept",
            slot.stack.path
        );
    }
    match merge::merge(base.as_ref().map(|base| &base.state), ours, theirs, takes) {
        Ok(Merged::Clean(state)) => Ok(Version::new(state, "the merged state")),
        Ok(Merged::Conflicts(addresses)) => {
            let takes: Vec<_> = addresses
                .iter()
                .take(3)
                .map(|address| format!("--take {}", shell_words::quote(&format!("{address}=ours"))))
                .collect();
            let choice = format!("ours is {}, theirs is {}", ours.label, theirs.label);
            Err(error!("both sides changed {}", addresses.join(", "))
                .refused("forked")
                .hint(format!(
                    "settle each as ours or theirs, as in {}; {choice}",
                    slot.command("merge", &takes.join(" "))
                )))
        }
        Err(error) => Err(error.or_hint(
            "keep one side with `--accept` on `encrypt` or `decrypt`, and import what it lacks",
        )),
    }
}

fn descends(slot: &Slot<'_>, newer: &Version, older: &Version) -> bool {
    newer.lineage == older.lineage
        && (newer.ancestry.ancestors.contains(&older.version_id())
            || slot.history_has(newer, older))
}

/// The newest version at hand that both are known to descend from.
fn common_ancestor(slot: &Slot<'_>, ours: &Version, theirs: &Version) -> Option<Version> {
    let shared =
        |candidate: &Version| descends(slot, ours, candidate) && descends(slot, theirs, candidate);
    let best = ours
        .ancestry
        .ancestors
        .iter()
        .find(|mark| theirs.ancestry.ancestors.contains(mark));
    let earlier = std::iter::once_with(|| {
        slot.timeline(false)
            .map(|(moments, _)| moments)
            .unwrap_or_default()
    })
    .flatten();
    let earlier = earlier
        .take(HISTORY_DEPTH)
        .filter_map(|moment| slot.load(&moment).ok());
    let candidates = slot
        .base_version(&slot.plaintext_path())
        .into_iter()
        .chain(earlier);
    let mut found: Option<Version> = None;
    for candidate in candidates {
        if Some(&candidate.version_id()) == best {
            return Some(candidate);
        }
        if found
            .as_ref()
            .is_none_or(|found| found.serial < candidate.serial)
            && shared(&candidate)
        {
            found = Some(candidate);
        }
    }
    found
}
