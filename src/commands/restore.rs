//! `restore`: bring a state back from a backup, a file, git or the history.

use super::options::{Accept, Commit, Stacks, Writing};
use crate::error::{Against, Error, Kind, Problem, Result, error};
use crate::model::{StateId, Version};
use crate::records::ManifestEntry;
use crate::repo::{
    Archive, Entry, LedgerUpdate, Outcome, Removal, Repo, Report, Selection, Source, StateName,
    Transaction, WriteOptions, checks, recorded, work_on,
};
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
    commit: Commit,
    #[command(flatten)]
    writing: Writing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let options = WriteOptions {
        accept: args.accept.verdict(&args.stacks)?,
        ledger: LedgerUpdate::Raise,
        ..WriteOptions::default()
    };
    let mut restore = Restore {
        repo,
        args,
        source: Source::parse(repo, &args.from)?,
        options,
    };
    let mut report = match args.stacks.select(repo) {
        Ok(selection) => restore.stacks(&selection)?,
        Err(no_match) => {
            let Some((name, targets)) = args.stacks.without_stack(repo)? else {
                return Err(no_match);
            };
            if !matches!(name, StateName::Stack(_)) {
                restore.options.ledger = LedgerUpdate::Leave;
            }
            // Only what this clone has kept under that name shows that it is no typing error.
            if !matches!(restore.source, Source::History(_)) {
                return Err(no_match);
            }
            Report::saving(
                repo,
                work_on(&targets, |target, entry| restore.state(target, entry)),
            )
        }
    };
    if !matches!(restore.source, Source::Errored) && report.all_are(&[Outcome::Skipped]) {
        let error = error!("`{}` holds no state of these stacks", args.from);
        report
            .errors
            .push(error.hint("`tgstate history STACK` lists what can be restored"));
    }
    Ok(args.commit.finish(repo, report, "restore state"))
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
            let restored = threads::map(backup.entries(), threads::WORKERS, |listed| {
                self.unclaimed(backup, listed)
            });
            for entries in restored {
                match entries {
                    Ok(entries) => report.stacks.extend(entries),
                    Err(error) => report.errors.push(error),
                }
            }
        }
        Ok(report)
    }

    fn state(&self, target: &Target, entry: &mut Entry) -> Result<()> {
        checks::check_unshared(self.repo, target)?;
        let Some(version) = self.source.read(self.repo, target)? else {
            return self.skip(target, entry);
        };
        match self.write(target, version, entry) {
            // Tier 0 lives in git, and has usually moved on since the backup that rebuilds a database.
            Err(error)
                if error.kind == Kind::Refused(Problem::Behind(Against::State))
                    && self.backup().is_some()
                    && self.args.stacks.patterns.is_empty()
                    && !target.address.is_remote() =>
            {
                entry.outcome = Outcome::Skipped;
                entry.remark("newer than the backup");
                Ok(())
            }
            result => result.map_err(with_hint),
        }
    }

    fn skip(&self, target: &Target, entry: &mut Entry) -> Result<()> {
        let from = &self.args.from;
        entry.outcome = Outcome::Skipped;
        entry.remark(match self.source {
            Source::Errored => "no errored state".into(),
            _ => format!("not in {from}"),
        });
        // Restoring a whole database must not pass over a state that stays lost.
        if self.backup().is_some()
            && recorded::entry(self.repo, target)?.is_some()
            && self
                .repo
                .backend(target, &target.address)
                .read(false)?
                .version()
                .is_none()
        {
            return Err(error!("the state is missing, and {from} does not have it")
                .refused(Problem::Missing));
        }
        Ok(())
    }

    fn write(&self, target: &Target, version: Version, entry: &mut Entry) -> Result<()> {
        let errored = self.source.errored(self.repo, target)?;
        let mut transaction = Transaction::begin(self.repo, target)?;
        entry.describe(&version);
        let (version, rollback) = self.on_top(&mut transaction, version, entry)?;
        transaction.put(
            &version,
            WriteOptions {
                rollback,
                ..self.options
            },
            false,
        )?;
        if let Some(errored) = errored {
            transaction.remove(&errored, Removal::NamedByUser)?;
        }
        entry.conclude(transaction.commit()?, Outcome::Restored);
        Ok(())
    }

    /// A rollback goes on top of what it replaces, so that it is never mistaken for a stale copy. Returns the version
    /// to write, and whether it is one.
    fn on_top(
        &self,
        transaction: &mut Transaction<'_>,
        version: Version,
        entry: &mut Entry,
    ) -> Result<(Version, bool)> {
        let found = [
            transaction.reader.stored()?,
            transaction.reader.plaintext()?,
        ];
        let present = found.iter().filter_map(|found| found.real());
        let newest = present
            .clone()
            .filter(|current| current.lineage == version.lineage)
            .max_by_key(|current| current.serial);
        let Some(newest) = newest.filter(|newest| {
            newest.serial >= version.serial && !newest.same_as(&version) && !version.opaque
        }) else {
            return Ok((version, false));
        };
        if self.options.accept.is_some() && version.with_serial(newest.serial)?.same_as(newest) {
            return Ok((newest.clone(), false));
        }
        transaction.check_write(&version, Some(newest), self.options)?;
        let recorded =
            recorded::entry(self.repo, transaction.reader.target)?.map_or(0, |entry| entry.serial);
        let serial = newest.serial.max(recorded).saturating_add(1);
        entry.remark(format!("serial {} stored as {serial}", version.serial));
        let mut renumbered = Version::new(version.with_serial(serial)?, &version.label);
        present.for_each(|current| renumbered.state.add_parent(current));
        Ok((renumbered, true))
    }

    /// Puts back a row of the backup that belongs to no stack of today.
    fn unclaimed(&self, backup: &Archive<'_>, listed: &ManifestEntry) -> Result<Vec<Entry>> {
        let (repo, owners) = (self.repo, self.repo.owners()?);
        let mut address = listed.address.clone();
        match &listed.stack {
            _ if !address.is_remote() => return Ok(Vec::new()),
            // The row of a stack that was retired or renamed since stays out, unless the ledger still waits for it.
            Some(stack) => match repo.ledger.entry(&StateId::new(stack, &listed.workspace))? {
                Some(entry) if !owners.stacks.contains_key(stack) && entry.address.is_remote() => {
                    address = entry.address
                }
                _ => return Ok(Vec::new()),
            },
            None => {
                let beside = listed
                    .beside
                    .as_ref()
                    .and_then(|path| owners.stacks.get(path)?.pg());
                if let (crate::model::Address::Row(row), Some(pg)) = (&mut address, beside)
                    && (row.server.is_shared() || row.server == pg.server)
                {
                    row.server = pg.server.clone();
                }
            }
        }
        let target = StateName::stand_in(repo, &address)?;
        if owners.sharing(repo, &target).is_some() {
            return Ok(Vec::new());
        }
        Ok(work_on(&[target], |target, entry| {
            let Some(version) = backup.read_entry(listed)? else {
                return Ok(());
            };
            let mut transaction = Transaction::begin(repo, target)?;
            transaction.put(&version, WriteOptions::default(), false)?;
            entry.conclude(transaction.commit()?, Outcome::Restored);
            Ok(())
        }))
    }
}

fn with_hint(error: Error) -> Error {
    let Some((verdict, _)) = Verdict::of(&error) else {
        return error;
    };
    error.hint(format!(
        "with the stack named, `--accept {verdict}` goes ahead, and keeps whatever it displaces"
    ))
}
