//! `backup`: every state as a SOPS file, with a manifest.
//!
//! An earlier backup is a destination like any other, so a lost or rolled-back state cannot replace it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::options::{Accept, Stacks, Writing};
use crate::error::{Problem, Result, error, some_of};
use crate::fs;
use crate::model::{Address, Facts, Purpose, Role, Row, ServerId, StateCopy, Version};
use crate::model::{Finding, first_blocking, health};
use crate::notice::warning;
use crate::pg::Snapshot;
use crate::records::{Manifest, ManifestEntry, Reencrypt};
use crate::repo::{Entry, LedgerUpdate, Listing, Outcome, Reader, Repo, Report};
use crate::repo::{StateName, Strictness, Transaction, WriteOptions};
use crate::repo::{contains, gather, orphans, other_server, work_on};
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
    let accept = args.accept.verdict(&args.stacks)?;
    let selection = args.stacks.select(repo)?;
    let dir = fs::resolve(&repo.checkout.cwd.join(&args.to));
    // Other clones may back up to the same folder, so the lock is on the folder itself.
    let lock_folder = || {
        fs::create_dirs(&dir, 0o777)?;
        repo.checkout.lock_timeout.wait(|| fs::lock_folder(&dir))
    };
    let _lock = (!repo.dry_run).then(lock_folder).transpose()?;
    Manifest::load(&dir)?;

    let backup = Backup {
        repo,
        dir: &dir,
        accept,
        snapshots: Memo::default(),
        saved: Mutex::default(),
    };
    let mut report = selection.each_stack(|default| {
        let targets = selection.targets(default, Listing::Offline, backup.rows(default)?)?;
        Ok(work_on(&targets, |target, entry| {
            backup.save(target, None, entry)
        }))
    });
    if selection.is_whole_repository() {
        for (server, beside) in orphans::servers(repo)? {
            backup.add_unclaimed(server, beside, &mut report);
        }
    }
    if !repo.dry_run {
        let saved = std::mem::take(&mut *lock(&backup.saved));
        report.errors.extend(Manifest::update(&dir, saved).err());
    }
    Ok(report)
}

struct Backup<'a> {
    repo: &'a Repo,

    dir: &'a Path,
    accept: Option<Verdict>,
    /// By the server's label.
    snapshots: Memo<String, Result<Arc<Snapshot>>>,
    saved: Mutex<Vec<ManifestEntry>>,
}

impl Backup<'_> {
    fn snapshot(&self, row: &Row) -> Result<Arc<Snapshot>> {
        let server = self.repo.databases.server(&row.server)?;
        let label = server.info.label();
        let take = || Snapshot::take(server).map(Arc::new);
        self.snapshots.get(label, take)
    }

    /// The workspaces that have a row beside this one.
    fn rows(&self, default: &Target) -> Result<Vec<String>> {
        match default.address.as_row() {
            Some(row) => self.snapshot(row)?.names(&row.table),
            None => Ok(Vec::new()),
        }
    }

    /// `beside` is a stack on that server.
    fn add_unclaimed(&self, server: &ServerId, beside: &Stack, report: &mut Report) {
        let tables = match orphans::unclaimed_tables(self.repo, server) {
            Ok(tables) => tables,
            Err(error) if beside.pg().is_some() => return report.errors.push(error),
            Err(error) => return warning!("rows that no stack claims are not backed up: {error}"),
        };
        let save_table = |table: &Target| {
            let stand_in =
                |name: &String| StateName::stand_in(self.repo, &table.address.in_workspace(name));
            let targets: Result<Vec<_>> = self.rows(table)?.iter().map(stand_in).collect();
            let mut entries = work_on(&targets?, |row, entry| self.save(row, Some(beside), entry));
            entries.retain(|entry| entry.outcome != Outcome::New);
            Ok(entries)
        };
        for entries in threads::map(&tables, threads::WORKERS, save_table) {
            report.add(entries);
        }
    }

    fn save(&self, target: &Target, beside: Option<&Stack>, entry: &mut Entry) -> Result<()> {
        let (mut reader, address) = (Reader::unlocked(self.repo, target), &target.address);
        if let Some(row) = address.as_row() {
            let text = self.snapshot(row)?.read(&row.table, &row.workspace)?;
            reader.assume(address, self.repo.stores(target).interpret(address, text));
        }
        let facts = gather(&mut reader, Purpose::Backup)?;
        let (live, mut findings) = (live_state(&facts), health(&target.id, &facts));
        // An errored or unmigrated state fails the command if the backup lacks it, but the rest is still saved.
        let is_unsaved = |finding: &mut Finding| match finding.problem {
            Problem::Unmigrated => live.is_none(),
            problem => problem == Problem::Errored,
        };
        let unsaved = findings.extract_if(.., is_unsaved).last();
        findings
            .retain(|it| Verdict::of(&it.error).is_none_or(|(how, _)| Some(how) != self.accept));
        first_blocking(findings, Purpose::Backup)?;
        let file = file_of(self.repo, target)?;
        self.write(target, &file, live, entry)?;
        lock(&self.saved).extend(live.map(|live| ManifestEntry {
            file: format!("{}.enc", file.display()),
            stack: beside.is_none().then(|| target.id.stack.clone()),
            beside: beside.map(|stack| stack.path.clone()),
            workspace: target.id.workspace.clone(),
            address: address.clone(),
            lineage: live.lineage.clone(),
            serial: live.serial,
        }));
        unsaved.map_or(Ok(()), |finding| Err(finding.error))
    }

    fn write(
        &self,
        target: &Target,
        file: &Path,
        live: Option<&Version>,
        entry: &mut Entry,
    ) -> Result<()> {
        let address = Address::encrypted(&self.repo.checkout.root, &self.dir.join(file));
        let mut transaction = Transaction::outside(self.repo, target);
        let earlier = transaction.reader.read(&address)?;
        let Some(live) = live else {
            entry.outcome = Outcome::New;
            let Some(serial) = earlier.real().map(|earlier| earlier.serial) else {
                return Ok(());
            };
            let error = error!(
                "the state is missing, and the backup has serial {serial}; that file is left"
            );
            return Err(error.refused(Problem::Missing));
        };
        entry.describe(live);
        let mut options = WriteOptions::new(self.accept, LedgerUpdate::Leave);
        (options.strictness, options.reencrypt) = (Strictness::OverBackup, Reencrypt::Recipients);
        // A row comes back byte for byte, so even another layout of the same state is saved.
        if earlier.text() != Some(live.text()) {
            options.reencrypt = Reencrypt::Always;
        }
        if earlier
            .version()
            .is_some_and(|earlier| may_predate_rekey(self.repo, earlier, live))
        {
            options.reencrypt = Reencrypt::Rekey;
        }
        if let Some(earlier) = earlier.real()
            && transaction.check_write(live, Some(earlier), options) == Ok(Verdict::Advance)
        {
            self.set_aside(target, file, earlier, live, entry)?;
        }
        let hint = |verdict| {
            let flags = format!("--to DIR --accept {verdict}");
            let accept = target.id.run("backup", &flags);
            format!("the backup is left as it was; if the live state is right, {accept}")
        };
        let planned = transaction.put_at(&address, live, options);
        planned.map_err(|error| Verdict::hint(error, hint))?;
        entry.conclude(transaction.commit()?, Outcome::Saved);
        Ok(())
    }

    /// Where an instance would vanish and nothing proves that it was destroyed, the earlier file stays beside the new.
    fn set_aside(
        &self,
        target: &Target,
        file: &Path,
        earlier: &Version,
        live: &Version,
        entry: &mut Entry,
    ) -> Result<()> {
        let lost = earlier.missing_from(live);
        if lost.is_empty() || contains(self.repo, target, live, earlier) {
            return Ok(());
        }
        let file = file.with_extension(format!("serial-{}.tfstate", earlier.serial));
        let address = Address::encrypted(&self.repo.checkout.root, &self.dir.join(&file));
        let mut transaction = Transaction::outside(self.repo, target);
        transaction.put_at(
            &address,
            earlier,
            WriteOptions::new(Some(Verdict::Behind), LedgerUpdate::Leave),
        )?;
        transaction.commit()?;
        entry.remark(format!(
            "{}.enc keeps the earlier version, which has {}",
            file.display(),
            some_of(&lost, 3)
        ));
        Ok(())
    }
}

/// Whether a backup's data key may be from before the last `rekey`, in this clone or by the state's own key.
fn may_predate_rekey(repo: &Repo, backup: &Version, live: &Version) -> bool {
    let last = repo.encryption.last_rekey();
    live.key_created() > backup.key_created() || last.is_some() && last >= backup.key_created()
}

/// The state to save, which before a migration is still at its former address.
fn live_state(facts: &Facts) -> Option<&Version> {
    let leftovers = facts.with_role(Role::Leftover).flat_map(StateCopy::version);
    let unmigrated = leftovers.max_by_key(|copy| copy.serial);
    facts.state().or(unmigrated).or(facts.newest())
}

/// A state's file in the backup, without its `.enc`.
fn file_of(repo: &Repo, target: &Target) -> Result<PathBuf> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    let encode = |name: &str| utf8_percent_encode(name, ESCAPED).to_string();
    let mut folder = target.id.stack.clone();
    if let (None, Some(row)) = (&target.stack, target.address.as_row()) {
        let (schema, table) = (encode(&row.table.schema), encode(&row.table.name));
        folder = format!("_unclaimed/{schema}/{table}");
        if let Some(label) = other_server(repo, row)? {
            folder += &format!("@{}", encode(&label));
        }
    }
    let name = encode(&target.id.workspace) + ".tfstate";
    Ok(fs::clean(&Path::new(&folder).join(name)))
}
