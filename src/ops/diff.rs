//! `diff`: what differs between two versions, by default from the stored state to the working copy.

use super::source::Source;
use super::{Job, Report};
use crate::error::{Result, error};
use crate::state::diff;
use crate::store::{Found, Slot, Version};

pub fn diff(
    job: &Job<'_>,
    from: Option<&str>,
    to: Option<&str>,
    show_values: bool,
) -> Result<Report> {
    let parse = |text: Option<&str>| text.map(|text| Source::parse(job.repo, text)).transpose();
    let sources = [parse(from)?, parse(to)?];
    let of_one = sources
        .iter()
        .flatten()
        .find(|source| matches!(source, Source::File(_) | Source::Moment(_)));
    of_one.map_or(Ok(()), |_| job.require_one("a file or an id"))?;
    let mut report = job.each_stack(|stack| {
        let workspaces = of_one.or(sources.iter().flatten().next()).map_or_else(
            || job.workspaces(stack, false),
            |source| source.workspaces(job, stack),
        )?;
        Ok(job.each_of(stack, &workspaces, |slot, entry| {
            let stored = || -> Result<_> { Ok(slot.read(&slot.home())?.incoming()?.cloned()) };
            let side = |source: &Source| -> Result<_> {
                Ok(source.read(slot)?.map(|(version, _)| version))
            };
            let before: Option<Version> = sources[0].as_ref().map_or_else(stored, side)?;
            let after = match (&sources[1], working_copy(slot, before.as_ref())?) {
                (Some(source), _) => side(source)?,
                (None, None) if from.is_none() => before.clone(),
                (None, None) => stored()?,
                (None, working) => working,
            };
            if sources
                .iter()
                .zip([&before, &after])
                .any(|(source, found)| {
                    found.is_none()
                        && source
                            .as_ref()
                            .is_some_and(|source| !matches!(source, Source::Archive(_)))
                })
            {
                entry.outcome = "skipped";
                return Ok(());
            }
            let [before, after] =
                [&before, &after].map(|version| version.as_ref().map(|version| &version.state));
            after
                .or(before)
                .iter()
                .for_each(|state| entry.describe(state));
            let same = before
                .zip(after)
                .map_or(before.is_none() && after.is_none(), |(a, b)| a.same_as(b));
            entry.outcome = if same { "same" } else { "differs" };
            let serial = |state: Option<&crate::state::State>| {
                state.map_or("nothing".into(), |state| format!("serial {}", state.serial))
            };
            if !same {
                entry.remark(format!("{} to {}", serial(before), serial(after)));
            }
            if let Some((a, b)) = before.zip(after).filter(|(a, b)| a.lineage != b.lineage) {
                entry.remark(format!("lineage {} to {}", a.lineage, b.lineage));
            }
            let opaque = before.iter().chain(&after).any(|state| state.opaque);
            if opaque && !same {
                entry.remark("OpenTofu's own encryption hides the resources".into());
            }
            entry.changes = Some(if same || opaque {
                Vec::new()
            } else {
                diff::diff(before, after, show_values)
            });
            Ok(())
        }))
    });
    if report.stacks.iter().all(|entry| entry.outcome == "skipped")
        && let Some(name) = from.or(to)
    {
        report.errors.push(
            error!("`{name}` holds no state of this stack").hint("`tgstate history` lists the ids"),
        );
    }
    Ok(report)
}

/// The local copy that stands beside the stored state: an errored one, the plaintext, a leftover, or a base that forked.
fn working_copy(slot: &Slot<'_>, stored: Option<&Version>) -> Result<Option<Version>> {
    let errored = slot.errored()?.into_iter().map(crate::store::Place::Plain);
    let leftovers = if slot.stack.tier() == Some(1) {
        slot.strays()?
    } else {
        Vec::new()
    };
    for place in errored.chain([slot.plain()]).chain(leftovers) {
        if let Found::State(version) = slot.read(&place)? {
            return Ok(Some(*version));
        }
    }
    Ok(stored
        .filter(|_| slot.stack.tier() == Some(0))
        .and_then(|stored| slot.unheeded_base(stored))
        .map(|(_, base)| base))
}
