//! `restore`: bring a state back from a backup, a file, git or the history.

use super::options::{Accept, Committing, Stacks};
use crate::error::{Against, Kind, Problem, Result, error};
use crate::model::{Address, Found, StateId, Version};
use crate::records::ManifestEntry;
use crate::repo::{
    Archive, Entry, LedgerUpdate, Outcome, Reader, Removal, Repo, Report, Selection,
};
use crate::repo::{Source, StateName, Transaction, WriteOptions, checks, recorded, work_on};
use crate::stack::Target;
use crate::state::Verdict;
use crate::threads;

#[derive(clap::Args)]
#[command(after_help = "\
A STACK may also be an orphan that was retired, named as `retire` prints it.

Examples:
  tgstate restore --from ../backup
  tgstate restore redis --from pg-41 --accept behind")]
pub struct Args {
    /// A backup folder, a state file, a git revision, an id from `history`, `base` or `errored`
    #[arg(long, value_name = "VERSION")]
    from: String,
    #[command(flatten)]
    stacks: Stacks,
    #[command(flatten)]
    accept: Accept,
    #[command(flatten)]
    writing: Committing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let options = WriteOptions::new(args.accept.verdict(&args.stacks)?, LedgerUpdate::Raise);
    let mut restore = Restore {
        repo,
        args,
        source: Source::parse(repo, &args.from)?,
        options,
    };
    let mut report = match args.stacks.select(repo) {
        Ok(selection) => restore.stacks(&selection)?,
        Err(no_match) => {
            // Only what this clone has kept under that name shows that it is no typing error.
            let named = args.stacks.without_stack(repo)?;
            let (Some((name, targets)), Source::History(_)) = (named, &restore.source) else {
                return Err(no_match);
            };
            if !matches!(name, StateName::Stack(_)) {
                restore.options.ledger = LedgerUpdate::Leave;
            }
            let entries = work_on(&targets, |target, entry| restore.state(target, entry));
            Report::saving(repo, entries)
        }
    };
    if !matches!(restore.source, Source::Errored) && report.all_are(&[Outcome::Skipped]) {
        let error = error!("`{}` holds no state of these stacks", args.from);
        let hint = "`tgstate history STACK` lists what can be restored";
        report.errors.push(error.hint(hint));
    }
    Ok(args.writing.finish(repo, report, "restore state"))
}

struct Restore<'a> {
    repo: &'a Repo,
    args: &'a Args,
    source: Source<'a>,
    options: WriteOptions,
}

impl Restore<'_> {
    fn backup(&self) -> Option<&Archive<'_>> {
        match &self.source {
            Source::Archive(archive) if !archive.entries().is_empty() => Some(archive),
            _ => None,
        }
    }

    fn stacks(&self, selection: &Selection<'_>) -> Result<Report> {
        if self.source.is_for_one_stack() {
            selection.require_one("a file or an id")?;
        }
        let mut report = selection.each_stack(|default| {
            let targets = self.source.targets(selection, default)?;
            if let Source::History(id) = &self.source {
                let has_it =
                    |target: &&Target| matches!(self.source.read(self.repo, target), Ok(Some(_)));
                if let holders @ 2.. = targets.iter().filter(has_it).count() {
                    return Err(error!("{holders} workspaces have a version `{id}`")
                        .hint("name one with --workspace"));
                }
            }
            Ok(work_on(&targets, |target, entry| self.state(target, entry)))
        });
        if let Some(backup) = self.backup()
            && selection.is_whole_repository()
        {
            let restore = |listed: &ManifestEntry| self.unclaimed(backup, listed);
            for entries in threads::map(backup.entries(), threads::WORKERS, restore) {
                report.add(entries);
            }
        }
        Ok(report)
    }

    fn state(&self, target: &Target, entry: &mut Entry) -> Result<()> {
        checks::check_unshared(self.repo, target)?;
        let Some(version) = self.source.read(self.repo, target)? else {
            return self.skip(target, entry);
        };
        let Err(error) = self.write(target, version, entry) else {
            return Ok(());
        };
        // Tier 0 lives in git, and has usually moved on since the backup that rebuilds a database.
        let is_rebuild = self.backup().is_some() && self.args.stacks.patterns.is_empty();
        let has_moved_on = error.kind == Kind::Refused(Problem::Behind(Against::State));
        if is_rebuild && has_moved_on && !target.address.is_remote() {
            entry.outcome = Outcome::Skipped;
            entry.remark("newer than the backup");
            return Ok(());
        }
        Err(Verdict::hint(error, |verdict| {
            format!(
                "with the stack named, `--accept {verdict}` goes ahead, and keeps whatever it displaces"
            )
        }))
    }

    fn skip(&self, target: &Target, entry: &mut Entry) -> Result<()> {
        let (repo, from) = (self.repo, &self.args.from);
        entry.outcome = Outcome::Skipped;
        entry.remark(match self.source {
            Source::Errored => "no errored state".into(),
            _ => format!("not in {from}"),
        });
        // Restoring a whole database must not pass over a state that stays lost.
        if self.backup().is_some()
            && recorded::entry(repo, target)?.is_some()
            && Reader::unlocked(repo, target).stored()?.version().is_none()
        {
            let error = error!("the state is missing, and {from} does not have it");
            return Err(error.refused(Problem::Missing));
        }
        Ok(())
    }

    fn write(&self, target: &Target, mut version: Version, entry: &mut Entry) -> Result<()> {
        let errored = self.source.errored(self.repo, target)?;
        let (mut transaction, mut options) = (Transaction::begin(self.repo, target)?, self.options);
        entry.describe(&version);
        let reader = &mut transaction.reader;
        let found = [reader.stored()?, reader.plaintext()?];
        let present = found.iter().filter_map(Found::real);
        let related = present.clone().filter(|it| it.lineage == version.lineage);
        // A rollback goes on top of what it replaces, so that it is never mistaken for a stale copy.
        if let Some(newest) = related.max_by_key(|current| current.serial)
            && newest.serial >= version.serial
            && !newest.same_as(&version)
            && !version.opaque
        {
            if options.accept.is_some() && version.with_serial(newest.serial)?.same_as(newest) {
                version = newest.clone();
            } else {
                transaction.check_write(&version, Some(newest), options)?;
                let recorded = recorded::entry(self.repo, target)?.map_or(0, |entry| entry.serial);
                let serial = newest.serial.max(recorded).saturating_add(1);
                entry.remark(format!("serial {} stored as {serial}", version.serial));
                version = Version::new(version.with_serial(serial)?, &version.label);
                present.for_each(|current| version.state.add_parent(current));
                options.rollback = true;
            }
        }
        transaction.put(&version, options)?;
        if let Some(errored) = errored {
            transaction.remove(&errored, Removal::NamedByUser)?;
        }
        entry.conclude(transaction.commit()?, Outcome::Restored);
        Ok(())
    }

    /// Puts back a row of the backup that belongs to no stack of today.
    fn unclaimed(&self, backup: &Archive<'_>, listed: &ManifestEntry) -> Result<Vec<Entry>> {
        let (repo, owners) = (self.repo, self.repo.owners()?);
        let Address::Row(mut row) = listed.address.clone() else {
            return Ok(Vec::new());
        };
        if let Some(stack) = &listed.stack {
            // The row of a stack that was retired or renamed since stays out, unless the ledger still waits for it.
            let entry = repo.ledger.entry(&StateId::new(stack, &listed.workspace))?;
            match entry.map(|entry| entry.address) {
                Some(Address::Row(recorded)) if !owners.stacks.contains_key(stack) => {
                    row = recorded
                }
                _ => return Ok(Vec::new()),
            }
        } else if let Some(path) = &listed.beside
            && let Some(pg) = owners.stacks.get(path).and_then(|stack| stack.pg())
            && (row.server.is_shared() || row.server == pg.server)
        {
            row.server = pg.server.clone();
        }
        let target = StateName::stand_in(repo, &Address::Row(row))?;
        if owners.sharing(repo, &target).is_some() {
            return Ok(Vec::new());
        }
        Ok(work_on(&[target], |target, entry| {
            if let Some(version) = backup.read_entry(listed)? {
                let mut transaction = Transaction::begin(repo, target)?;
                transaction.put(&version, WriteOptions::default())?;
                entry.conclude(transaction.commit()?, Outcome::Restored);
            }
            Ok(())
        }))
    }
}
