//! `diff`: what differs between two versions, by default from the stored state to the working copy.

use super::options::{Stacks, open_to_read};
use crate::error::{Result, error};
use crate::model::Version;
use crate::repo::{
    Entry, Listing, Outcome, Reader, Report, Source, dropped, errored, former, work_on,
};
use crate::state::{State, diff};

#[derive(clap::Args)]
#[command(after_help = "\
A VERSION is a git revision, a file, a backup folder, an id from `history`, `base` or `errored`.

Examples:
  tgstate diff vault
  tgstate diff redis --from pg-41")]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    /// The older side [default: the stored state]
    #[arg(long, value_name = "VERSION")]
    from: Option<String>,
    /// The newer side [default: the working copy, else the stored state]
    #[arg(long, value_name = "VERSION")]
    to: Option<String>,
    /// Show values, except those that the state marks sensitive
    #[arg(long)]
    show_values: bool,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = open_to_read()?;
    let selection = args.stacks.select(repo)?;
    let parse = |text: &Option<String>| {
        let source = text.as_ref().map(|text| Source::parse(repo, text));
        source.transpose()
    };
    let sources = [parse(&args.from)?, parse(&args.to)?];
    let mut named = sources.iter().flatten();
    let of_one = named.find(|source| source.is_for_one_stack());
    if of_one.is_some() {
        selection.require_one("a file or an id")?;
    }
    let mut report = selection.each_stack(|default| {
        let targets = match of_one.or(sources.iter().flatten().next()) {
            Some(source) => source.targets(&selection, default)?,
            None => selection.targets(default, Listing::Offline, [])?,
        };
        Ok(work_on(&targets, |target, entry| {
            match sides(&mut Reader::unlocked(repo, target), &sources)? {
                Some([before, after]) => {
                    compare(before.as_deref(), after.as_deref(), args.show_values, entry)
                }
                None => entry.outcome = Outcome::Skipped,
            }
            Ok(())
        }))
    });
    if let Some(name) = args.from.as_ref().or(args.to.as_ref())
        && report.all_are(&[Outcome::Skipped])
    {
        let error = error!("`{name}` holds no state of this stack");
        report.add(Err(error.hint("`tgstate history` lists the ids")));
    }
    Ok(report)
}

/// `None` if a source is of another workspace. An archive with no state shows that there was none then.
fn sides(
    reader: &mut Reader<'_>,
    sources: &[Option<Source<'_>>; 2],
) -> Result<Option<[Option<Version>; 2]>> {
    let (repo, target) = (reader.repo, reader.target);
    let before = match &sources[0] {
        Some(source) => source.read(repo, target)?,
        None => reader.stored()?.not_empty()?.cloned(),
    };
    let after = match &sources[1] {
        Some(source) => source.read(repo, target)?,
        None => match working_copy(reader, before.as_ref())? {
            None => reader.stored()?.not_empty()?.cloned(),
            working => working,
        },
    };
    let sides = [before, after];
    let lacks = |(source, side): (&Option<Source<'_>>, &Option<Version>)| {
        side.is_none() && !matches!(source, None | Some(Source::Archive(_)))
    };
    let is_whole = !sources.iter().zip(&sides).any(lacks);
    Ok(is_whole.then_some(sides))
}

/// The copy that stands beside the stored state: an errored one, the plaintext, a leftover, or a base that forked.
fn working_copy(reader: &mut Reader<'_>, stored: Option<&Version>) -> Result<Option<Version>> {
    let (repo, target) = (reader.repo, reader.target);
    let errored = errored(repo, target)?.into_iter();
    for address in errored.chain(target.address.plaintext()) {
        if let Some(version) = reader.read(&address)?.version() {
            return Ok(Some(version.clone()));
        }
    }
    if target.address.is_remote() {
        let mut versions = Vec::new();
        for copy in former::leftovers(reader, former::Reach::Everywhere)? {
            versions.extend(copy.found?.version().cloned());
        }
        return Ok(versions.into_iter().max_by_key(|version| version.serial));
    }
    Ok(stored.and_then(|stored| dropped::unmerged(repo, target, stored)))
}

fn compare(before: Option<&State>, after: Option<&State>, show_values: bool, entry: &mut Entry) {
    if let Some(state) = after.or(before) {
        entry.describe(state);
    }
    let same = match (before, after) {
        (Some(a), Some(b)) => a.same_as(b),
        (a, b) => a.is_none() && b.is_none(),
    };
    entry.outcome = Outcome::Differs;
    if same {
        entry.outcome = Outcome::Same;
    }
    entry.changes = Some(Vec::new());
    if same {
        return;
    }
    let serial = |state: Option<&State>| {
        state.map_or("nothing".into(), |state| format!("serial {}", state.serial))
    };
    entry.remark(format!("{} to {}", serial(before), serial(after)));
    if let Some((a, b)) = before.zip(after).filter(|(a, b)| a.lineage != b.lineage) {
        entry.remark(format!("lineage {} to {}", a.lineage, b.lineage));
    }
    if before.iter().chain(&after).any(|state| state.opaque) {
        return entry.remark("OpenTofu's own encryption hides the resources");
    }
    entry.changes = Some(diff::diff(before, after, show_values));
}
