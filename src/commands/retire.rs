//! `retire`: let go of a state that no stack will use again. A copy is kept first.

use super::options::Committing;
use crate::error::{Problem, Result, error};
use crate::model::{Address, Role, StateCopy, StateId, Version};
use crate::notice;
use crate::records::KeptCopies;
use crate::repo::former::{self, Reach};
use crate::repo::recorded::{self, LedgerChange};
use crate::repo::{Entry, Listing, Outcome, Reader, Removal, Repo, Report, Selection};
use crate::repo::{StateName, Transaction, work_on};
use crate::stack::{BackendConfig, Target};

#[derive(clap::Args)]
#[command(after_help = "\
For a stack that still exists, this only drops the ledger's entry of a state that is missing.

Example:
  tgstate retire stacks/old")]
pub struct Args {
    /// An orphan as `status` names it: a stack's path, a state file, or pg:SCHEMA
    orphan: String,
    /// Cover this workspace only
    #[arg(long, value_name = "NAME")]
    workspace: Option<String>,
    /// Remove a row with resources that the ledger does not know, without asking
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    writing: Committing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let mut stacks = crate::repo::stacks::all(repo, true)?;
    for stack in &stacks {
        if let (BackendConfig::Unknown(_), path) = (&stack.backend, &stack.path) {
            let error =
                error!("the backend of {path} cannot be told, so it may be using that state");
            return Err(error.hint("`tgstate list` says why"));
        }
    }
    let name = StateName::parse(repo, &args.orphan, None)?;
    stacks.retain(|stack| matches!(&name, StateName::Stack(path) if *path == stack.path));
    // A variant lasts only as long as its state, so one that manages nothing can go while its folder stays.
    if stacks.iter().any(|stack| stack.variant().is_some())
        && !manages_something(repo, &name, args)?
    {
        stacks.clear();
    }
    let mut selection = Selection::new(repo, stacks);
    selection.workspace.clone_from(&args.workspace);
    let retirement = Retirement { repo, args, name };
    let (mut entries, nothing_done) = match selection.defaults().first() {
        Some(default) => {
            let targets = selection.targets(default, Listing::Offline, [])?;
            let forget = |target: &Target, entry: &mut Entry| retirement.forget(target, entry);
            let error = error!("{} is a stack, and has its state", default.id);
            (work_on(&targets, forget), error.refused(Problem::Claimed))
        }
        None => {
            let workspace = args.workspace.as_deref();
            let targets = retirement.name.targets(repo, workspace, Listing::Current)?;
            let entries = work_on(&targets, |target, entry| retirement.retire(target, entry));
            (entries, error!("there is no state under `{}`", args.orphan))
        }
    };
    entries.retain(|entry| entry.outcome != Outcome::Skipped);
    if entries.is_empty() {
        let hint = "`tgstate status` lists what no stack claims; \
            first remove a stack's folder, or destroy a variant's resources";
        return Err(nothing_done.hint(hint));
    }
    let report = Report::saving(repo, entries);
    Ok(args.writing.finish(repo, report, "retire state"))
}

fn manages_something(repo: &Repo, name: &StateName, args: &Args) -> Result<bool> {
    for target in name.targets(repo, args.workspace.as_deref(), Listing::Current)? {
        if Reader::unlocked(repo, &target)
            .state()?
            .is_some_and(|state| state.has_objects())
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// What this work tree merely lacks or excludes is not gone.
fn check_gone(repo: &Repo, target: &Target) -> Result<()> {
    let (dir, is_orphan) = (
        repo.checkout.path(target.id.folder()),
        target.stack.is_none(),
    );
    if is_orphan && dir.is_dir() && repo.finder.is_excluded(&dir) {
        let error = error!("its folder is still there, and the settings only exclude it");
        return Err(error.refused(Problem::Claimed).hint("remove the folder"));
    }
    let is_left_out = |path| repo.checkout.leaves_out(path);
    if is_orphan && is_left_out(&dir)? || is_left_out(&target.encrypted_file())? {
        let error = error!("git still has it, and the sparse checkout only leaves it out");
        let hint = "add its folder with `git sparse-checkout add`";
        return Err(error.refused(Problem::Claimed).hint(hint));
    }
    Ok(())
}

struct Retirement<'a> {
    repo: &'a Repo,
    args: &'a Args,
    name: StateName,
}

impl Retirement<'_> {
    /// For a stack that still exists, only the memory of a deleted workspace or a lost state can go.
    fn forget(&self, target: &Target, entry: &mut Entry) -> Result<()> {
        let (repo, mut transaction) = (self.repo, Transaction::begin(self.repo, target)?);
        entry.outcome = Outcome::Skipped;
        if transaction.reader.state()?.is_some() {
            return Ok(());
        }
        check_gone(repo, target)?;
        for copy in former::leftovers(&mut transaction.reader, Reach::Everywhere)? {
            if copy.found.is_err() && self.args.yes {
                continue;
            }
            let hint = "--yes goes on without it";
            let found = copy.found.map_err(|error| error.hint(hint))?;
            if found.real().is_some() {
                let error = error!("the state is not missing, but in {}", copy.address);
                let hint = target.id.run("migrate", "");
                return Err(error.refused(Problem::Unmigrated).hint(hint));
            }
        }
        let last = recorded::last_write(repo, &target.id, None)?;
        let is_remembered =
            repo.base_version(target).is_some() || last.is_some_and(|it| !it.retired);
        if is_remembered || recorded::entry(repo, target)?.is_some() {
            transaction.change_ledger(LedgerChange::Forget(None));
            transaction.commit()?;
            entry.outcome = Outcome::Retired;
            entry.remark("the record of the missing state");
        } else if !target.id.is_default() {
            entry.outcome = Outcome::Same;
        }
        Ok(())
    }

    fn retire(&self, target: &Target, entry: &mut Entry) -> Result<()> {
        let repo = self.repo;
        check_gone(repo, target)?;
        let mut transaction = Transaction::begin(repo, target)?;
        let lineage = recorded::entry(repo, target)?.map(|entry| entry.lineage);
        let mut versions = Vec::new();
        for StateCopy { address, found, .. } in self.copies(&mut transaction, entry)? {
            if let Some(version) = found?.real() {
                if lineage.as_ref().is_some_and(|own| *own != version.lineage) {
                    entry.remark(format!("{address} has another lineage, and is left"));
                    continue;
                }
                if address.is_remote() {
                    self.check_row(target, &address, version)?;
                }
                versions.push(version.clone());
            }
            transaction.remove(&address, Removal::NamedByUser)?;
        }
        let newest = versions.into_iter().max_by_key(|version| version.serial);
        entry.removed = transaction.commit()?.removed;
        // The entry goes last, since it is what leads a second run to the rest.
        transaction.change_ledger(LedgerChange::Forget(newest.clone()));
        transaction.commit()?;
        entry.outcome = Outcome::Retired;
        if let Some(state) = &newest {
            self.describe(state, entry);
        } else if entry.removed.is_empty() && lineage.is_none() {
            entry.outcome = Outcome::Same;
            if repo.stores(target).kept().list()?.is_empty() {
                entry.outcome = Outcome::Skipped;
            }
        }
        Ok(())
    }

    /// What the name covers, but for what another stack uses.
    fn copies(
        &self,
        transaction: &mut Transaction<'_>,
        entry: &mut Entry,
    ) -> Result<Vec<StateCopy>> {
        let (repo, reader) = (self.repo, &mut transaction.reader);
        let is_stack = matches!(self.name, StateName::Stack(_));
        let (target, mut copies, mut free) = (reader.target, Vec::new(), Vec::new());
        if is_stack {
            copies = former::leftovers(reader, Reach::Everywhere)?;
        }
        for address in target.own_addresses() {
            copies.push(reader.copy(Role::Stored, address));
        }
        for copy in copies {
            let Some((_, owner)) = repo.owners()?.true_owner(repo, target, &copy)? else {
                free.push(copy);
                continue;
            };
            let error = error!("{} is the state of {owner}", copy.address);
            if !is_stack {
                return Err(error.refused(Problem::Claimed));
            }
            if copy.address == target.address {
                let record =
                    StateId::new(owner, &target.id.workspace).command("verify", "--record");
                entry.remark(error.message);
                entry.hint = Some(format!("{record} enters it under that name"));
            }
        }
        Ok(free)
    }

    /// Every branch shares the database, so a row that looks like an orphan here may be in use elsewhere.
    fn check_row(&self, target: &Target, address: &Address, row: &Version) -> Result<()> {
        let (repo, ledger) = (self.repo, self.repo.ledger.saved()?);
        for (id, entry) in ledger.iter() {
            let is_live = id.stack != target.id.stack && !repo.owners()?.gone.contains(&id.stack);
            if is_live
                && entry.lineage == row.lineage
                && (!entry.address.is_remote() || recorded::is_own(repo, target, &entry.address)?)
            {
                let error = error!("{address} has the lineage of {id}").refused(Problem::Claimed);
                let hint = "run `git pull`: another clone may have migrated that stack";
                return Err(error.hint(hint));
            }
        }
        if self.args.yes || !row.has_objects() || recorded::is_known(repo, &row.lineage, address)? {
            return Ok(());
        }
        let count = row.parts().instances().count();
        let question = format!(
            "{address} has resources ({count}) that the ledger does not know, and another branch may be using it."
        );
        match notice::confirm(&question) {
            Ok(true) => Ok(()),
            Ok(false) => Err(error!("nothing was retired").refused(Problem::Declined)),
            Err(error) => Err(error.refused(Problem::Declined)),
        }
    }

    fn describe(&self, state: &Version, entry: &mut Entry) {
        entry.describe(state);
        entry.remark(format!("resources: {}", state.parts().instances().count()));
        let from = format!("--from kept-{}", KeptCopies::id(state.id(), state.rounded));
        let mut id = entry.id();
        if let StateName::Table(_) = self.name {
            id.stack.clone_from(&self.args.orphan);
        }
        entry.hint = Some(format!("{} undoes this", id.command("restore", &from)));
    }
}
