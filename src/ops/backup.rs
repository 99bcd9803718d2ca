//! `backup`: every state as a SOPS file, with a manifest.
//!
//! An earlier backup is a destination like any other, so a lost or rolled-back state cannot replace it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Entry, Job, Report, orphans};
use crate::error::{Result, error};
use crate::pg::{Server, Snapshot};
use crate::stack::Stack;
use crate::state::{Provenance, Relation};
use crate::store::{Door, Intent, Manifest, ManifestEntry, Place, Refresh, Role, Slot, Version};
use crate::threads::{self, lock};
use crate::{fs, notice};

struct Backup<'a> {
    job: &'a Job<'a>,
    dir: &'a Path,
    /// By the server's label.
    snapshots: HashMap<String, Result<Snapshot<'a>>>,
    entries: Mutex<Vec<ManifestEntry>>,
}

pub fn backup(job: &Job<'_>, to: &Path) -> Result<Report> {
    let (repo, dir) = (job.repo, fs::resolve(&job.repo.cwd.join(to)));
    let _lock = repo.lock(&dir)?;
    Manifest::load(&dir)?;
    let unclaimed = if job.is_whole_repository() {
        orphans::unclaimed_tables(job)
    } else {
        Vec::new()
    };
    let used = job
        .stacks
        .iter()
        .filter(|stack| stack.tier() == Some(1))
        .filter_map(|stack| repo.server(stack).ok());
    let servers: HashMap<String, Arc<Server>> = used
        .chain(unclaimed.iter().map(|(server, ..)| server.clone()))
        .map(|server| (server.info.label(), server))
        .collect();
    let snapshots = servers
        .iter()
        .map(|(label, server)| (label.clone(), server.snapshot()))
        .collect();
    let backup = Backup {
        job,
        dir: &dir,
        snapshots,
        entries: Mutex::default(),
    };

    let mut report = job.each_stack(|stack| backup.stack(stack, None));
    for (_, beside, tables) in &unclaimed {
        match tables {
            Ok(tables) => {
                let stand_ins: Vec<_> = tables
                    .iter()
                    .map(|table| orphans::stand_in(repo, table, Some(beside)))
                    .collect();
                for entries in threads::map(&stand_ins, threads::WORKERS, |stack| {
                    backup.stack(stack, Some(beside))
                }) {
                    entries.map_or_else(
                        |error| report.errors.push(error),
                        |entries| {
                            report
                                .stacks
                                .extend(entries.into_iter().filter(|entry| entry.outcome != "new"))
                        },
                    );
                }
            }
            Err(error) if beside.tier() == Some(1) => report.errors.push(error.clone()),
            Err(error) => notice::warning!("rows that no stack claims are not backed up: {error}"),
        }
    }
    if !repo.options.dry_run {
        report
            .errors
            .extend(Manifest::update(&dir, std::mem::take(&mut lock(&backup.entries))).err());
    }
    Ok(report)
}

impl Backup<'_> {
    fn snapshot(&self, stack: &Stack) -> Result<&Snapshot<'_>> {
        let snapshot = self
            .snapshots
            .get(&self.job.repo.server(stack)?.info.label());
        snapshot
            .ok_or_else(|| error!("the database has no snapshot"))?
            .as_ref()
            .map_err(Clone::clone)
    }

    /// With `beside`, the stack stands in for an unclaimed table.
    fn stack(&self, stack: &Stack, beside: Option<&Stack>) -> Result<Vec<Entry>> {
        let mut workspaces = self.job.workspaces(stack, false)?;
        if let (Place::Row(table), None) = (self.job.slot(stack, "").home(), &self.job.workspace) {
            super::add_new(&mut workspaces, self.snapshot(stack)?.names(&table)?);
        }
        Ok(self.job.each_of(stack, &workspaces, |slot, entry| {
            self.slot(slot, entry, beside)
        }))
    }

    fn slot(&self, slot: &Slot<'_>, entry: &mut Entry, beside: Option<&Stack>) -> Result<()> {
        const KEPT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
        let encode = |name: &str| utf8_percent_encode(name, KEPT).to_string();
        let folder = match (slot.home(), beside) {
            (Place::Row(table), Some(_)) => format!(
                "_unclaimed/{}/{}",
                encode(&table.schema),
                encode(&table.name)
            ),
            _ => slot.stack.path.clone(),
        };
        let file =
            fs::clean(&Path::new(&folder).join(format!("{}.tfstate.enc", encode(&slot.workspace))));
        let place = Place::Sealed(self.dir.join(&file));
        let mut door = Door::with_lock(slot, self.dir)?;
        let (live, warning) = self.live(slot)?;
        let earlier = door.read(&place)?;
        let Some(mut live) = live else {
            entry.outcome = "new";
            let lost = |earlier: &Version| {
                error!(
                    "the state is missing, and the backup has serial {}; that file is left",
                    earlier.serial
                )
                .refused("missing")
            };
            return earlier
                .current()
                .filter(|earlier| !earlier.is_placeholder())
                .map_or(Ok(()), |earlier| Err(lost(earlier)));
        };
        entry.describe(&live);
        let mut refresh = Refresh::Recipients;
        if let Some(earlier) = earlier.current() {
            // Backups skip versions, so a higher serial counts as a later state, a destroy included, unless Tier 0's
            // own record shows a fork that would drop something.
            let forked = live.relation_to(earlier) == Relation::Diverged
                && !earlier.missing_from(&live).is_empty();
            live.state.ancestry.provenance = Provenance::Unknown;
            if live.lineage == earlier.lineage && live.serial > earlier.serial && !forked {
                live.state.add_parent(earlier);
            }
            if live.text() != earlier.text() {
                refresh = Refresh::Always;
            }
        }
        let receipt = door
            .write(
                &place,
                &live,
                Intent {
                    accept: self.job.accept,
                    refresh,
                    ..Intent::default()
                },
            )
            .map_err(|error| {
                let accept =
                    slot.command("backup", &format!("--to DIR --accept {}", error.outcome()));
                if error.exit_code() == 3 {
                    error.or_hint(format!(
                        "the backup is left as it was; if the live state is right, run {accept}"
                    ))
                } else {
                    error
                }
            })?;
        entry.conclude(&receipt, "saved");
        lock(&self.entries).push(ManifestEntry {
            file: file.to_string_lossy().into(),
            stack: beside.is_none().then(|| slot.stack.path.clone()),
            beside: beside.map(|stack| stack.path.clone()),
            workspace: slot.workspace.clone(),
            location: slot.repo.location(&slot.home()),
            lineage: live.lineage.clone(),
            serial: live.serial,
        });
        warning.map_or(Ok(()), Err)
    }

    /// The state to save, and a danger that does not stop it from being saved but does fail the command.
    fn live(&self, slot: &Slot<'_>) -> Result<(Option<Version>, Option<crate::error::Error>)> {
        let survey = slot.survey(|place| match place {
            Place::Row(table) if *place == slot.home() => slot.interpret(
                place,
                self.snapshot(slot.stack)?.read(table, &slot.workspace)?,
            ),
            place => slot.read(place),
        })?;
        let unmigrated = || {
            survey
                .copies
                .iter()
                .filter(|copy| copy.role == Role::Leftover)
                .filter_map(|copy| copy.version())
                .max_by_key(|copy| copy.serial)
        };
        let stored = survey
            .newest
            .as_ref()
            .filter(|newest| !newest.is_placeholder());
        let (live, from_leftover) = (
            stored
                .or_else(unmigrated)
                .or(survey.newest.as_ref())
                .cloned(),
            stored.is_none() && unmigrated().is_some() && !slot.is_settled()?,
        );
        let mut later = None;
        for danger in survey.dangers {
            match danger.outcome() {
                "ignored" => {}
                "unmigrated" | "missing" if from_leftover => {}
                "errored" => later = Some(danger),
                "unmigrated" if stored.is_some() => {}
                outcome
                    if self
                        .job
                        .accept
                        .is_some_and(|accept| accept.name() == outcome) => {}
                _ => return Err(danger),
            }
        }
        Ok((live, later))
    }
}
