//! `verify --against`: compares today's state with an earlier one.

use crate::error::{Error, Problem, Result, error, some_of};
use crate::model::{Purpose, Version, refusal};
use crate::repo::{Archive, Entry, Outcome, Reader, Repo, gather, trace};
use crate::stack::Target;
use crate::state::{Verdict, diff, judge_later};

pub fn run(repo: &Repo, target: &Target, archive: &Archive<'_>, entry: &mut Entry) -> Result<()> {
    let Some(earlier) = archive.read(target)? else {
        entry.outcome = Outcome::New;
        return Ok(());
    };
    let from = format!("--from {}", shell_words::quote(&archive.name));
    let restore = |flags: &str| {
        let command = target.id.command("restore", &format!("{from}{flags}"));
        format!("{command} brings the earlier state back")
    };
    let replace =
        |verdict| restore(&format!(" --accept {verdict}")) + ", and keeps today's in the history";
    let now = match today(&mut Reader::unlocked(repo, target))? {
        Some(now) if !now.is_placeholder() || earlier.is_placeholder() => now,
        _ if earlier.is_placeholder() => return Ok(()),
        _ => return Err(missing(&earlier, &archive.name).hint(restore(""))),
    };
    entry.describe(&now);
    let is_readable = !now.opaque && !earlier.opaque;
    entry.outcome = match judge_later(&trace(repo, target, &now, &earlier), &earlier) {
        Verdict::Same => Outcome::Same,
        Verdict::Create | Verdict::Advance => Outcome::Advance,
        Verdict::Unrelated if is_readable && earlier.missing_from(&now).is_empty() => {
            let lineage = &earlier.lineage;
            let remark = format!("the same resources under a reset lineage; it was {lineage}");
            entry.remark(remark);
            Outcome::Reset
        }
        Verdict::Forked if now.serial == earlier.serial => {
            return Err(differs(&now, &earlier).hint(replace(Verdict::Forked)));
        }
        Verdict::Behind => return Err(refusal(Verdict::Behind, &now, &earlier).hint(restore(""))),
        verdict => return Err(refusal(verdict, &now, &earlier).hint(replace(verdict))),
    };
    Ok(())
}

fn today(reader: &mut Reader<'_>) -> Result<Option<Version>> {
    if reader.target.address.is_remote() {
        return Ok(reader.stored()?.not_empty()?.cloned());
    }
    let facts = gather(reader, Purpose::Backup)?;
    for copy in facts.copies.iter().filter(|copy| !copy.is_leftover()) {
        copy.found.clone()?;
    }
    Ok(facts.newest().cloned())
}

fn missing(earlier: &Version, name: &str) -> Error {
    let parts = earlier.parts();
    let addresses: Vec<_> = parts.instances().map(|item| &item.address).collect();
    let (serial, addresses) = (earlier.serial, some_of(&addresses, 20));
    error!("the state is missing; in {name} it has serial {serial} and {addresses}")
        .refused(Problem::Missing)
}

fn differs(now: &Version, earlier: &Version) -> Error {
    let changes = diff::diff(Some(earlier), Some(now), false);
    let addresses: Vec<_> = changes.iter().map(|change| &change.address).collect();
    let (serial, addresses) = (now.serial, some_of(&addresses, 20));
    let label = &earlier.label;
    let error = error!("the state differs from {label} at the same serial {serial}: {addresses}");
    error.refused(Problem::Forked)
}
