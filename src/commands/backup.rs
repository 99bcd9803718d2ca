//! `backup`: every state as a SOPS file, with a manifest.
//!
//! An earlier backup is a destination like any other, so a lost or rolled-back state cannot replace it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::options::{Accept, Stacks, Writing};
use crate::error::{Error, Problem, Result, error};
use crate::fs;
use crate::model::{Address, Facts, Purpose, Role, Row, ServerId, Version, first_blocking, health};
use crate::notice::warning;
use crate::pg::Snapshot;
use crate::records::{Manifest, ManifestEntry, Reencrypt};
use crate::repo::{
    Entry, Listing, Outcome, Reader, Repo, Report, Selection, StateName, Transaction, WriteOptions,
    gather, orphans, work_on,
};
use crate::stack::{Stack, Target};
use crate::state::Verdict;
use crate::threads::{self, Memo, lock};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    /// The folder, which may hold an earlier backup
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    #[command(flatten)]
    accept: Accept,
    #[command(flatten)]
    writing: Writing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let (accept, selection) = (
        args.accept.verdict(&args.stacks)?,
        args.stacks.select(repo)?,
    );
    let dir = fs::resolve(&repo.checkout.cwd.join(&args.to));
    // Other clones may back up to the same folder, so the lock is on the folder itself.
    let lock_folder = || {
        fs::create_dirs(&dir, 0o777)
            .and_then(|()| repo.checkout.lock_timeout.wait(|| fs::lock_folder(&dir)))
    };
    let _lock = (!repo.dry_run).then(lock_folder).transpose()?;
    Manifest::load(&dir)?;

    let backup = Backup {
        repo,
        selection: &selection,
        dir: &dir,
        accept,
        snapshots: Memo::default(),
        saved: Mutex::default(),
    };
    let mut report = selection.each_stack(|default| backup.stack(default, None));
    if selection.is_whole_repository() {
        for (server, beside) in orphans::servers(repo)? {
            backup.add_unclaimed(&server, &beside, &mut report);
        }
    }
    if !repo.dry_run {
        report
            .errors
            .extend(Manifest::update(&dir, std::mem::take(&mut lock(&backup.saved))).err());
    }
    Ok(report)
}

struct Backup<'a> {
    repo: &'a Repo,
    selection: &'a Selection<'a>,
    dir: &'a Path,
    accept: Option<Verdict>,
    /// By the server's label.
    snapshots: Memo<String, Result<Arc<Snapshot>>>,
    saved: Mutex<Vec<ManifestEntry>>,
}

impl Backup<'_> {
    fn snapshot(&self, row: &Row) -> Result<Arc<Snapshot>> {
        let server = self.repo.databases.server(&row.server)?;
        self.snapshots
            .get(server.info.label(), || Snapshot::take(server).map(Arc::new))
    }

    fn add_unclaimed(&self, server: &ServerId, beside: &Stack, report: &mut Report) {
        let tables = match orphans::unclaimed_tables(self.repo, server) {
            Ok(tables) => tables,
            Err(error) if beside.pg().is_some() => return report.errors.push(error),
            Err(error) => return warning!("rows that no stack claims are not backed up: {error}"),
        };
        for entries in threads::map(&tables, threads::WORKERS, |table| {
            self.stack(table, Some(beside))
        }) {
            match entries {
                Ok(entries) => report.stacks.extend(
                    entries
                        .into_iter()
                        .filter(|entry| entry.outcome != Outcome::New),
                ),
                Err(error) => report.errors.push(error),
            }
        }
    }

    /// With `beside`, a stack on the same server, `default` stands in for an unclaimed table.
    fn stack(&self, default: &Target, beside: Option<&Stack>) -> Result<Vec<Entry>> {
        let rows = match default.address.as_row() {
            Some(row) => self.snapshot(row)?.names(&row.table)?,
            None => Vec::new(),
        };
        let workspaces = self.selection.workspaces(default, Listing::Offline, rows)?;
        let stand_in =
            |name: &String| StateName::stand_in(self.repo, &default.address.in_workspace(name));
        let targets = match beside {
            Some(_) => workspaces.iter().map(stand_in).collect::<Result<_>>()?,
            None => self.selection.targets(default, workspaces),
        };
        Ok(work_on(&targets, |target, entry| {
            self.state(target, beside, entry)
        }))
    }

    fn state(&self, target: &Target, beside: Option<&Stack>, entry: &mut Entry) -> Result<()> {
        let mut reader = Reader::new(self.repo, target);
        if let Some(row) = target.address.as_row() {
            let text = self.snapshot(row)?.read(&row.table, &row.workspace)?;
            reader.assume(
                &target.address,
                self.repo.stores(target).interpret(&target.address, text),
            );
        }
        let facts = gather(&mut reader, Purpose::Backup)?;
        let live = live_state(&facts);
        // An errored or unmigrated state fails the command if the backup lacks it, but the rest is still saved.
        let is_unsaved = |problem| {
            problem == Problem::Errored || problem == Problem::Unmigrated && live.is_none()
        };
        let (mut unsaved, mut findings): (Vec<_>, Vec<_>) = health(&target.id, &facts)
            .into_iter()
            .partition(|finding| is_unsaved(finding.problem));
        findings.retain(|finding| {
            self.accept.is_none()
                || Verdict::of(&finding.error).map(|(verdict, _)| verdict) != self.accept
        });
        first_blocking(findings, Purpose::Backup)?;
        self.save(target, live, beside, entry)?;
        unsaved.pop().map_or(Ok(()), |finding| Err(finding.error))
    }

    fn save(
        &self,
        target: &Target,
        live: Option<&Version>,
        beside: Option<&Stack>,
        entry: &mut Entry,
    ) -> Result<()> {
        let file = file_of(target);
        let address = Address::encrypted(&self.repo.checkout.root, &self.dir.join(&file));
        let mut transaction = Transaction::outside(self.repo, target);
        let earlier = transaction.reader.read(&address)?;
        let Some(live) = live else {
            entry.outcome = Outcome::New;
            let Some(earlier) = earlier.real() else {
                return Ok(());
            };
            return Err(error!(
                "the state is missing, and the backup has serial {}; that file is left",
                earlier.serial
            )
            .refused(Problem::Missing));
        };
        entry.describe(live);
        // A row comes back byte for byte, so even another layout of the same state is saved.
        let reencrypt = if earlier.text() == Some(live.text()) {
            Reencrypt::Recipients
        } else {
            Reencrypt::Always
        };
        let options = WriteOptions {
            accept: self.accept,
            reencrypt,
            over_backup: true,
            ..WriteOptions::default()
        };
        transaction
            .put_at(&address, live, options)
            .map_err(|error| with_hint(target, error))?;
        entry.conclude(transaction.commit()?, Outcome::Saved);
        lock(&self.saved).push(ManifestEntry {
            file: format!("{}.enc", file.display()),
            stack: beside.is_none().then(|| target.id.stack.clone()),
            beside: beside.map(|stack| stack.path.clone()),
            workspace: target.id.workspace.clone(),
            address: target.address.clone(),
            lineage: live.lineage.clone(),
            serial: live.serial,
        });
        Ok(())
    }
}

/// The state to save, which before a migration is still at its former address.
fn live_state(facts: &Facts) -> Option<&Version> {
    let leftovers = facts
        .with_role(Role::Leftover)
        .filter_map(|copy| copy.version());
    facts
        .state()
        .or(leftovers.max_by_key(|copy| copy.serial))
        .or(facts.newest())
}

/// A state's file in the backup, without its `.enc`.
fn file_of(target: &Target) -> PathBuf {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    let encode = |name: &str| utf8_percent_encode(name, ESCAPED).to_string();
    let mut folder = target.id.stack.clone();
    if let (None, Some(row)) = (&target.stack, target.address.as_row()) {
        folder = format!(
            "_unclaimed/{}/{}",
            encode(&row.table.schema),
            encode(&row.table.name)
        );
        // Its name says so where its database is not the first.
        if !row.server.is_shared() && target.id.stack.contains('@') {
            folder += &format!("@{}", encode(&row.server.label()));
        }
    }
    fs::clean(&Path::new(&folder).join(encode(&target.id.workspace) + ".tfstate"))
}

fn with_hint(target: &Target, error: Error) -> Error {
    let Some((verdict, _)) = Verdict::of(&error) else {
        return error;
    };
    let accept = target
        .id
        .command("backup", &format!("--to DIR --accept {verdict}"));
    error.or_hint(format!(
        "the backup is left as it was; if the live state is right, run {accept}"
    ))
}
