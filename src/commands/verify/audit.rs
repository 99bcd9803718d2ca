//! `verify --against`: compares today's state with an earlier one.

use crate::error::{Error, Problem, Result, error, some_of};
use crate::model::{Purpose, Role, Version, refusal};
use crate::repo::{Archive, Entry, Outcome, Reader, Repo, gather, trace};
use crate::stack::Target;
use crate::state::{Verdict, diff, judge_later};

pub fn run(repo: &Repo, target: &Target, archive: &Archive<'_>, entry: &mut Entry) -> Result<()> {
    let Some(earlier) = archive.read(target)? else {
        entry.outcome = Outcome::New;
        return Ok(());
    };
    let from = format!("--from {}", shell_words::quote(&archive.name));
    let restore = format!(
        "{} brings the earlier state back",
        target.id.command("restore", &from)
    );
    let now = match today(&mut Reader::new(repo, target))? {
        Some(now) if !now.is_placeholder() || earlier.is_placeholder() => now,
        _ if earlier.is_placeholder() => return Ok(()),
        _ => return Err(missing(&earlier, &archive.name).hint(restore)),
    };
    entry.describe(&now);
    entry.outcome = match judge_later(&trace(repo, target, &now, &earlier), &earlier) {
        Verdict::Same => Outcome::Same,
        Verdict::Create | Verdict::Advance => Outcome::Advance,
        Verdict::Unrelated
            if !now.opaque && !earlier.opaque && earlier.missing_from(&now).is_empty() =>
        {
            entry.remark(format!(
                "the same resources under a reset lineage; it was {}",
                earlier.lineage
            ));
            Outcome::Reset
        }
        Verdict::Forked if now.serial == earlier.serial => {
            return Err(differs(&now, &earlier).hint(restore));
        }
        verdict => return Err(refusal(verdict, &now, &earlier).hint(restore)),
    };
    Ok(())
}

fn today(reader: &mut Reader<'_>) -> Result<Option<Version>> {
    if reader.target.address.plaintext().is_none() {
        return Ok(reader.stored()?.usable()?.cloned());
    }
    let facts = gather(reader, Purpose::Backup)?;
    for copy in facts
        .copies
        .iter()
        .filter(|copy| copy.role != Role::Leftover)
    {
        copy.found.clone()?;
    }
    Ok(facts.newest().cloned())
}

fn missing(earlier: &Version, name: &str) -> Error {
    let parts = earlier.parts();
    let addresses: Vec<_> = parts
        .instances()
        .map(|instance| &instance.address)
        .collect();
    let (serial, addresses) = (earlier.serial, some_of(&addresses, 20));
    error!("the state is missing; in {name} it has serial {serial} and {addresses}")
        .refused(Problem::Missing)
}

fn differs(now: &Version, earlier: &Version) -> Error {
    let changes = diff::diff(Some(earlier), Some(now), false);
    let addresses: Vec<_> = changes.iter().map(|change| &change.address).collect();
    let (serial, addresses) = (now.serial, some_of(&addresses, 20));
    error!(
        "the state differs from {} at the same serial {serial}: {addresses}",
        earlier.label
    )
    .refused(Problem::Forked)
}
