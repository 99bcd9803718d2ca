//! `history`: one list of a state's versions, and the switch for the database's trigger.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::options::{Stacks, Writing, open_to_read};
use crate::backend::{HistoryEntry, HistorySource};
use crate::error::Result;
use crate::notice::warning;
use crate::pg::{history, schema};
use crate::repo::former::Reach;
use crate::repo::{Entry, Listing, Outcome, Repo, Report, VersionReport, history, work_on};
use crate::stack::{Pg, Target, Tier};
use crate::threads;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tgstate history redis\n  tgstate history --enable")]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    /// Install the trigger that keeps each row that anyone replaces or deletes
    #[arg(long)]
    enable: bool,
    /// Remove the trigger, and leave what it has kept
    #[arg(long, conflicts_with = "enable")]
    disable: bool,
    #[command(flatten)]
    writing: Writing,
}

impl Args {
    pub fn switches(&self) -> bool {
        self.enable || self.disable
    }
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = open_to_read()?;
    let list = |target: &Target, entry: &mut Entry| list(repo, target, entry);
    let no_match = match args.stacks.select(repo) {
        Ok(selection) => return Ok(selection.each_state(Listing::Reachable, list)),
        Err(no_match) => no_match,
    };
    // A stack that is gone still has kept copies and commits.
    let named = args.stacks.without_stack(repo)?;
    let targets = named.map(|(_, targets)| targets).unwrap_or_default();
    let stacks = work_on(&targets, list);
    let mut versions = stacks.iter().flat_map(|entry| &entry.versions);
    if versions.all(Vec::is_empty) {
        return Err(no_match);
    }
    Ok(Report::saving(repo, stacks))
}

fn list(repo: &Repo, target: &Target, entry: &mut Entry) -> Result<()> {
    let (entries, failures) = history(repo, target, Reach::Everywhere)?;
    let described = threads::compute(&entries, describe);
    let mut versions: Vec<_> = entries.iter().zip(described).collect();
    // Sources take a version at different times, so the serial orders them, within lineages by their latest use.
    let mut last_used = HashMap::new();
    let numbered = versions.iter().enumerate();
    for (index, (listed, version)) in numbered.filter(|(_, (_, it))| it.error.is_none()) {
        // The live row and a commit say that a lineage was in use; a displaced copy says only when that ended.
        let is_commit = listed.source == HistorySource::Git;
        let used = (listed.live, is_commit, listed.time, Reverse(index));
        let known = last_used.entry(version.lineage.clone()).or_insert(used);
        *known = used.max(*known);
    }
    versions.sort_by_key(|(listed, version)| {
        let used = last_used.get(&version.lineage).copied();
        Reverse((listed.live, used, version.serial))
    });
    if let Some((_, newest)) = versions.first() {
        (entry.lineage, entry.serial) = (newest.lineage.clone(), newest.serial);
    }
    entry.versions = Some(versions.into_iter().map(|(_, version)| version).collect());
    for failure in failures {
        // Tier 0 needs no database, even if it was in one before.
        if target.address.is_remote() {
            return Err(failure);
        }
        warning!("{}: some versions are not listed: {failure}", target.id);
    }
    Ok(())
}

fn describe(listed: &HistoryEntry<'_>) -> VersionReport {
    let loaded = (listed.load)(&listed.id);
    let state = loaded.as_ref().ok();
    let time = jiff::Timestamp::from_second(listed.time).unwrap_or_default();
    let readable = state.filter(|state| !state.opaque);
    VersionReport {
        id: listed.id.clone(),
        source: listed.source,
        serial: state.map(|state| state.serial),
        lineage: state.map(|state| state.lineage.clone()),
        time: time.to_string(),
        author: listed.author.clone(),
        resources: readable.map(|state| state.parts().instances().count()),
        error: loaded.err(),
    }
}

pub fn switch(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let selection = args.stacks.select(repo)?.only(Tier::One);
    Ok(selection.each_stack(|default| {
        let outcome = match default.stack.as_ref().and_then(|stack| stack.pg()) {
            Some(pg) => switch_table(repo, pg, args.enable)?,
            None => Outcome::Skipped,
        };
        Ok(vec![Entry::new(default).with(outcome)])
    }))
}

fn switch_table(repo: &Repo, pg: &Pg, enable: bool) -> Result<Outcome> {
    let (server, table) = (repo.databases.server(&pg.server)?, &pg.table);
    let catalog = schema::catalog(&server, table)?;
    if catalog.trigger == enable {
        return Ok(Outcome::Same);
    }
    pg.creation.check(table, &catalog)?;
    if !repo.dry_run {
        schema::create(&server, table, &catalog, &pg.creation)?;
        repo.checkout.lock_timeout.wait(|| {
            if enable {
                return history::enable(&server, table, &catalog);
            }
            history::disable(&server, table)
        })?;
    }
    if enable {
        return Ok(Outcome::Enabled);
    }
    Ok(Outcome::Disabled)
}
