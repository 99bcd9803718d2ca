//! `migrate`: move each state to where its HCL now says that it belongs.
//!
//! The order is write, read back, save the ledger, keep each source, remove it. Cut short anywhere, a second run
//! finds the destination the same as a source, and goes on from there.

use super::claims::Claims;
use super::{Entry, Job, Report, absent};
use crate::error::{Error, Result, error};
use crate::notice::warning;
use crate::state::Verdict;
use crate::store::{Door, Found, Intent, Origin, Place, Repo, Slot, Version, refusal};

#[derive(Clone, Copy, PartialEq)]
pub enum Sources {
    Retire,
    Keep,
    /// Retire them without writing, since the destination is right.
    Discard,
}

pub fn migrate(mut job: Job<'_>, sources: Sources, from: Option<&str>) -> Result<Report> {
    if sources == Sources::Discard {
        job.require_named("--discard-source")?;
    }
    if let Some(from) = from {
        job.require_one("--from")?;
        let origin = Origin::parse(job.repo, from)?;
        if let Origin::Stack(path) = &origin
            && job.repo.finder.at(&job.repo.root.join(path))?.is_some()
        {
            return Err(error!("{path} is still a stack, and its state is its own")
                .hint("--from takes the path that a stack had before"));
        }
        job.origin = Some(origin);
    }
    let claims = Claims::of(&job)?;
    let mut report = job.each_stack(|stack| {
        // Workspaces that exist only in the destination have nothing to move.
        let moves_rows = job.origin.is_some()
            || job
                .repo
                .ledger
                .saved()?
                .get(&stack.path)
                .is_some_and(|all| {
                    all.keys().any(|name| {
                        job.slot(stack, name)
                            .strays()
                            .is_ok_and(|places| places.iter().any(|place| place.file().is_none()))
                    })
                });
        let workspaces = job.workspaces(stack, moves_rows && job.named)?;
        let entries = job.each_of(stack, &workspaces, |slot, entry| {
            migrate_slot(&job, &claims, sources, slot, entry)
        });
        if entries.iter().all(|entry| entry.error.is_none())
            && entries.iter().any(|entry| entry.serial.is_some())
        {
            job.repo.forget_old_backend(stack)?;
        }
        Ok(entries)
    });
    let moved = report
        .stacks
        .iter()
        .any(|entry| matches!(entry.outcome, "migrated" | "retired") || entry.error.is_some());
    if !moved && from.is_none() && job.stacks.iter().all(|stack| stack.tier() != Some(1)) {
        warning!("no stack here selects the pg backend in its HCL, so nothing moves to PostgreSQL");
    }
    if let Some(from) = from.filter(|_| report.stacks.iter().all(|entry| entry.outcome == "new")) {
        report.errors.push(
            error!("no state was found under `{from}`")
                .hint("`tgstate status` lists what no stack claims"),
        );
    }
    if moved && job.commits() {
        warn_of_uncommitted_hcl(job.repo);
    }
    Ok(job.committing(report, "migrate state"))
}

fn warn_of_uncommitted_hcl(repo: &Repo) {
    let files = repo
        .git
        .as_ref()
        .and_then(|git| git.uncommitted().ok())
        .unwrap_or_default();
    if let Some(file) = files.iter().map(|file| repo.show(file)).find(|file| {
        file.ends_with(".hcl") && !file.ends_with(".lock.hcl") || file.ends_with(".tf")
    }) {
        warning!(
            "{file} is not committed; push the HCL with the state, or other clones will look in the old place"
        );
    }
}

fn migrate_slot(
    job: &Job<'_>,
    claims: &Claims,
    mode: Sources,
    slot: &Slot<'_>,
    entry: &mut Entry,
) -> Result<()> {
    claims.check_home(slot)?;
    let mut door = Door::open(slot)?;
    let sources = read_sources(job, claims, mode, slot, &mut door)?;
    let copies: Vec<&Version> = sources
        .iter()
        .filter_map(|(_, found)| found.current())
        .collect();
    if mode != Sources::Keep && copies.iter().any(|copy| copy.sealed.is_none()) {
        slot.copy_recipients()?;
    }
    let discard = slot.command("migrate", "--discard-source");
    let stored = if copies.is_empty() || mode == Sources::Discard || slot.is_settled()? {
        door.confirm()?
    } else {
        None
    };
    let spent = |stored: &Version| {
        copies.iter().try_fold(true, |all, copy| {
            Ok::<_, Error>(all && slot.is_spent(copy, stored)?)
        })
    };
    let receipt = match stored {
        Some(receipt) if mode == Sources::Discard || spent(&receipt.stored)? => {
            vouch(slot, &receipt.stored, !sources.is_empty(), job.accept)?;
            receipt
        }
        _ if mode == Sources::Discard && !copies.is_empty() => {
            return Err(error!(
                "there is no state in {}, so the source is the only copy",
                slot.repo.show_place(&slot.home())
            )
            .refused("missing"));
        }
        _ if copies.is_empty() => {
            sources
                .iter()
                .try_for_each(|(_, found)| found.incoming().map(drop))?;
            drop(door);
            return absent(slot, entry);
        }
        _ => {
            let newest = successor(slot, &copies, job.accept)?;
            entry.describe(newest);
            let from_plaintext = sources
                .iter()
                .any(|(place, _)| matches!(place, Place::Plain(_)));
            let receipt = super::marks::moving(slot, newest.lineage_serial(), || {
                door.put(
                    newest,
                    Intent {
                        accept: job.accept,
                        ..Intent::default()
                    },
                    from_plaintext,
                )
            })
            .map_err(|error| match error.outcome() {
                verdict @ ("behind" | "forked" | "unrelated") => {
                    let accept = slot.command("migrate", &format!("--accept {verdict}"));
                    let lost = format!(
                        "bring the state back with {}",
                        slot.command("restore", "--from BACKUP")
                    );
                    let usual = if crate::store::is_ledgers(&error) {
                        lost
                    } else {
                        format!("if the destination is right, run {discard}")
                    };
                    error.or_hint(format!("{usual}; if the source is right, run {accept}"))
                }
                _ => error,
            })?;
            if receipt.wrote {
                entry.remark(format!("from {}", newest.label));
            }
            receipt
        }
    };
    entry.conclude(&receipt, "migrated");
    if mode == Sources::Keep {
        return slot.repo.save_ledger();
    }
    for (place, found) in &sources {
        door.retire(place, found, &receipt)?;
        if !receipt.wrote {
            entry.outcome = "retired";
            entry.remark(slot.repo.show_place(place));
        }
    }
    slot.close_former_homes()
}

fn read_sources(
    job: &Job<'_>,
    claims: &Claims,
    mode: Sources,
    slot: &Slot<'_>,
    door: &mut Door<'_>,
) -> Result<Vec<(Place, Found)>> {
    slot.errored()?
        .first()
        .map_or(Ok(()), |file| Err(slot.errored_refusal(file)))?;
    let mut sources = Vec::new();
    for place in slot.strays()? {
        let name = slot.repo.show_place(&place);
        match claims.rival(slot, &place) {
            Some((_, true)) => continue,
            Some((other, _)) => {
                return Err(error!("{name} could as well be the state of {other}")
                    .refused("shared")
                    .hint("use {path} in `local_state`"));
            }
            None => {}
        }
        if place.file().is_none() && !job.named {
            return Err(error!(
                "the state is in {name}, and leaves it only for a stack that is named"
            )
            .refused("unmigrated")
            .hint(format!("run {}", slot.command("migrate", ""))));
        }
        let found = door.read(&place)?;
        // An engine's own migration leaves an empty plaintext, but nothing leaves an empty `.enc` for a good reason.
        if matches!(place, Place::Sealed(_)) && mode != Sources::Discard {
            found.incoming()?;
        }
        if !matches!(found, Found::Nothing) {
            sources.push((place, found));
        }
    }
    Ok(sources)
}

/// Confirms that the state at home meets the ledger, and records it if it has moved or sources will go.
fn vouch(slot: &Slot<'_>, stored: &Version, retiring: bool, accept: Option<Verdict>) -> Result<()> {
    let floor = slot.lineage_serial()?;
    let objection = floor
        .as_ref()
        .and_then(|floor| floor.objection(&stored.lineage_serial()));
    if let Some(verdict) = objection.filter(|verdict| accept != Some(*verdict)) {
        let adopt = slot.command(
            "migrate",
            &format!("--discard-source --accept {}", verdict.name()),
        );
        return Err(refusal(verdict, stored, None, floor.as_ref()).hint(format!(
            "restore the right state, or adopt this one with {adopt}"
        )));
    }
    if objection.is_some()
        || slot.origin.is_some()
        || !slot.is_settled()? && (retiring || floor.is_some())
    {
        slot.record(stored)?;
    }
    Ok(())
}

/// The copy that succeeds all the others.
fn successor<'a>(
    slot: &Slot<'_>,
    copies: &[&'a Version],
    accept: Option<Verdict>,
) -> Result<&'a Version> {
    let mut ranked = copies.to_vec();
    // Of equal copies the exact one goes first, and then a plaintext, which has the engine's own bytes.
    ranked
        .sort_by_key(|copy| std::cmp::Reverse((copy.serial, !copy.rounded, copy.sealed.is_none())));
    let objection = |copy: &Version, accept| {
        let verdicts = ranked
            .iter()
            .map(|other| (slot.judge(copy, Some(other), None), other));
        verdicts
            .into_iter()
            .find(|(verdict, _)| verdict.refuses() && accept != Some(*verdict))
            .map(|(verdict, other)| refusal(verdict, copy, Some(other), None))
    };
    let unopposed = |accept| {
        ranked
            .iter()
            .copied()
            .find(|copy| objection(copy, accept).is_none())
    };
    unopposed(None)
        .or_else(|| unopposed(accept))
        .ok_or_else(|| {
            let error = ranked
                .first()
                .and_then(|first| objection(first, None))
                .unwrap_or_else(|| error!("there is no state to move"));
            let hint = format!(
                "no copy succeeds the others: run {}, or move the wrong copy away",
                slot.command("merge", "")
            );
            error.hint(hint)
        })
}
