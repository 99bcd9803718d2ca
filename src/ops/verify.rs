//! `verify`: the strict check. What could not be checked is a failure.

use super::{Entry, Job, Report, orphans, status};
use crate::error::{Error, Kind, Result, error, some_of};
use crate::state::Verdict;
use crate::store::{Archive, Door, Role, Slot, Version, refusal};

pub struct Request<'a> {
    pub tier: Option<u8>,
    pub against: Option<&'a str>,
    pub record: bool,
}

pub fn verify(mut job: Job<'_>, request: &Request<'_>) -> Result<Report> {
    let repo = job.repo;
    let gone = if job.is_whole_repository() && request.against.is_none() {
        orphans::in_ledger(&job)
    } else {
        Vec::new()
    };
    if let Some(tier) = request.tier {
        job.stacks
            .retain(|stack| stack.tier().is_none_or(|own| own == tier));
    }
    let unknown = |name| {
        error!("`{name}` is neither a folder nor a git revision")
            .hint("a shallow clone needs `git fetch --unshallow`")
    };
    let archive = request
        .against
        .map(|name| Archive::open(repo, name)?.ok_or_else(|| unknown(name)))
        .transpose()?;
    let tracked = repo
        .git
        .as_ref()
        .filter(|_| archive.is_none())
        .map(|git| git.tracked())
        .transpose()?
        .unwrap_or_default();
    let mut report = job.each_stack(|stack| {
        // An audit covers what was there then, so it need not ask the database what is there now.
        let mut workspaces = job.workspaces(stack, stack.tier() == Some(1) && archive.is_none())?;
        if let Some(archive) = archive.as_ref().filter(|_| job.workspace.is_none()) {
            super::add_new(&mut workspaces, archive.workspaces(repo, stack)?);
        }
        Ok(job.each_of(stack, &workspaces, |slot, entry| {
            let checked = match &archive {
                Some(archive) => audit(slot, archive, entry).and_then(|()| {
                    if request.record {
                        record(slot, job.accept)
                    } else {
                        Ok(())
                    }
                }),
                None => if request.record {
                    record(slot, job.accept)
                } else {
                    Ok(())
                }
                .and_then(|()| check(slot, &tracked, entry)),
            };
            checked.map_err(|error| {
                if error.kind == Kind::Corrupt {
                    error.refused("corrupt")
                } else {
                    error
                }
            })
        }))
    });
    let ledger = repo.ledger.saved().unwrap_or_default();
    let of_tier = |path: &String| {
        ledger[path].values().any(|entry| {
            request.tier.is_none_or(|tier| {
                (tier == 0) == matches!(entry.location, crate::store::Location::Local { .. })
            })
        })
    };
    for path in gone
        .iter()
        .filter(|path| ledger.contains_key(*path) && of_tier(path))
    {
        report.errors.push(
            error!("the ledger has a state for {path}, which is no longer a stack")
                .refused("orphan")
                .hint(orphans::cure(path)),
        );
    }
    if let Some(archive) = archive.filter(|_| {
        report
            .stacks
            .iter()
            .all(|entry| matches!(entry.outcome, "new" | "skipped"))
    }) {
        let error = error!(
            "{} holds no state of these stacks, so nothing was compared",
            archive.name
        )
        .refused("missing");
        report
            .errors
            .push(error.hint("name a revision from before the migration, or a backup"));
    }
    Ok(if request.record {
        job.committing(report, "record state")
    } else {
        report
    })
}

fn check(slot: &Slot<'_>, tracked: &[std::path::PathBuf], entry: &mut Entry) -> Result<()> {
    let plaintext = slot.plaintext_path();
    // A plaintext that an engine is writing cannot be judged.
    slot.repo.patience.wait(|| {
        crate::fs::state_holder(&plaintext).map_or(Ok(()), |holder| {
            Err(Error::locked(slot.repo.show(&plaintext), holder))
        })
    })?;
    let survey = slot.survey(|place| slot.read(place))?;
    status::describe(slot, &survey, entry);
    let exposed = (slot.stack.tier() == Some(0) && tracked.contains(&plaintext)).then(|| {
        let hint = format!(
            "run `git rm --cached {}`, and rotate the secrets in it",
            shell_words::quote(&slot.repo.show(&plaintext))
        );
        error!("git tracks the plaintext")
            .refused("exposed")
            .hint(hint)
    });
    survey
        .dangers
        .into_iter()
        .chain(survey.faults)
        .chain(exposed)
        .next()
        .map_or(Ok(()), Err)
}

/// Enters the stored state in the ledger, or raises the entry to it.
fn record(slot: &Slot<'_>, accept: Option<Verdict>) -> Result<()> {
    let mut door = Door::open(slot)?;
    let found = door.read(&slot.home())?;
    let Some(stored) = found.current().filter(|stored| !stored.is_placeholder()) else {
        return Ok(());
    };
    let floor = slot.lineage_serial()?;
    match floor
        .as_ref()
        .and_then(|floor| floor.objection(&stored.lineage_serial()))
    {
        Some(verdict) if accept != Some(verdict) => {
            let adopt = slot.command("verify", &format!("--record --accept {}", verdict.name()));
            Err(refusal(verdict, stored, None, floor.as_ref())
                .hint(format!("if that state is the right one, run {adopt}")))
        }
        _ => slot.record(stored),
    }
}

/// Compares today's state with an earlier one.
fn audit(slot: &Slot<'_>, archive: &Archive, entry: &mut Entry) -> Result<()> {
    let Some(earlier) = archive.read(slot)? else {
        entry.outcome = "new";
        return Ok(());
    };
    let now: Option<Version> = if slot.stack.tier() == Some(1) {
        slot.read(&slot.home())?.incoming()?.cloned()
    } else {
        let survey = slot.survey(|place| slot.read(place))?;
        survey
            .copies
            .iter()
            .filter(|copy| copy.role != Role::Leftover)
            .try_for_each(|copy| copy.found.clone().map(drop))?;
        survey.newest
    };
    let restore = format!(
        "{} brings the earlier state back",
        slot.command(
            "restore",
            &format!("--from {}", shell_words::quote(&archive.name))
        )
    );
    let Some(now) = now.filter(|now| !now.is_placeholder() || earlier.is_placeholder()) else {
        let addresses: Vec<_> = earlier
            .parts()
            .instances()
            .map(|instance| instance.address.clone())
            .collect();
        let error = error!(
            "the state is missing; in {} it has serial {} and {}",
            archive.name,
            earlier.serial,
            some_of(&addresses, 20)
        );
        return if earlier.is_placeholder() {
            Ok(())
        } else {
            Err(error.refused("missing").hint(restore))
        };
    };
    entry.describe(&now);
    let verdict = match now.serial.cmp(&earlier.serial) {
        _ if now.same_as(&earlier) => Verdict::Same,
        _ if now.lineage != earlier.lineage => Verdict::Unrelated,
        std::cmp::Ordering::Less => Verdict::Behind,
        std::cmp::Ordering::Equal => Verdict::Forked,
        std::cmp::Ordering::Greater => Verdict::Advance,
    };
    entry.outcome = verdict.name();
    match verdict {
        Verdict::Unrelated
            if !now.opaque && !earlier.opaque && earlier.missing_from(&now).is_empty() =>
        {
            entry.outcome = "reset";
            entry.remark(format!(
                "the same resources under a reset lineage; it was {}",
                earlier.lineage
            ));
        }
        Verdict::Forked => {
            let changed: Vec<_> = crate::state::diff::diff(Some(&earlier), Some(&now), false)
                .into_iter()
                .map(|change| change.address)
                .collect();
            let error = error!(
                "the state differs from {} at the same serial {}: {}",
                earlier.label,
                now.serial,
                some_of(&changed, 20)
            );
            return Err(error.refused("forked").hint(restore));
        }
        verdict if verdict.refuses() => {
            return Err(refusal(verdict, &now, Some(&earlier), None).hint(restore));
        }
        _ => {}
    }
    Ok(())
}
