//! `retire`: let go of a state that no stack will use again. A copy is kept first.

use super::options::{Commit, Writing};
use crate::error::{Problem, Result, error};
use crate::model::{Address, Copy, Role, StateId, Version};
use crate::notice;
use crate::records::KeptCopies;
use crate::repo::recorded::{self, LedgerChange};
use crate::repo::{
    Entry, Listing, Outcome, Removal, Repo, Report, Selection, StateName, Transaction, former,
    work_on,
};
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
    commit: Commit,
    #[command(flatten)]
    writing: Writing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let stacks = repo.finder.below(&repo.checkout.root, true)?;
    if let Some(unknown) = stacks
        .iter()
        .find(|stack| matches!(stack.backend, BackendConfig::Unknown(_)))
    {
        return Err(error!(
            "the backend of {} cannot be told, so it may be using that state",
            unknown.path
        )
        .hint("`tgstate list` says why"));
    }
    let name = StateName::parse(repo, &args.orphan, None)?;
    let is_named = |path: &String| matches!(&name, StateName::Stack(named) if named == path);
    let mut selection = Selection::new(
        repo,
        stacks
            .into_iter()
            .filter(|stack| is_named(&stack.path))
            .collect(),
    );
    selection.workspace.clone_from(&args.workspace);
    let (mut entries, nothing_done) = match selection.defaults().first() {
        Some(default) => (
            work_on(
                &selection.listed(default, Listing::Offline)?,
                |target, entry| forget_missing(repo, target, entry),
            ),
            error!("{} is a stack, and has its state", default.id).refused(Problem::Claimed),
        ),
        None => {
            let targets = name.targets(repo, args.workspace.as_deref(), Listing::Current)?;
            (
                work_on(&targets, |target, entry| {
                    Retirement {
                        repo,
                        args,
                        name: &name,
                        target,
                    }
                    .run(entry)
                }),
                error!("there is no state under `{}`", args.orphan),
            )
        }
    };
    entries.retain(|entry| entry.outcome != Outcome::Skipped);
    if entries.is_empty() {
        return Err(nothing_done.hint("`tgstate status` lists what no stack claims; remove a stack's folder before retiring its state"));
    }
    Ok(args
        .commit
        .finish(repo, Report::saving(repo, entries), "retire state"))
}

/// What git has, and this work tree merely lacks, is not gone.
fn check_checked_out(repo: &Repo, target: &Target) -> Result<()> {
    let stack = repo.checkout.path(&target.id.stack);
    let stack_is_hidden = target.stack.is_none() && repo.checkout.leaves_out(&stack)?;
    if !stack_is_hidden && !repo.checkout.leaves_out(&target.encrypted_file())? {
        return Ok(());
    }
    let error = error!("git still has it, and the sparse checkout only leaves it out");
    Err(error
        .refused(Problem::Claimed)
        .hint("add its folder with `git sparse-checkout add`"))
}

/// For a stack that still exists, only the memory of a deleted workspace or a lost state can go.
fn forget_missing(repo: &Repo, target: &Target, entry: &mut Entry) -> Result<()> {
    entry.outcome = Outcome::Skipped;
    let mut transaction = Transaction::begin(repo, target)?;
    if transaction.reader.state()?.is_some() {
        return Ok(());
    }
    check_checked_out(repo, target)?;
    let base = repo
        .stores(target)
        .base(&target.plaintext)
        .version(&repo.encryption);
    let is_remembered = base.is_some()
        || recorded::last_write(repo, target, None)?.is_some_and(|last| !last.retired);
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

struct Retirement<'a> {
    repo: &'a Repo,
    args: &'a Args,
    name: &'a StateName,
    target: &'a Target,
}

impl Retirement<'_> {
    fn run(&self, entry: &mut Entry) -> Result<()> {
        let (repo, target) = (self.repo, self.target);
        check_checked_out(repo, target)?;
        let mut transaction = Transaction::begin(repo, target)?;
        let recorded = recorded::entry(repo, target)?;
        let mut newest: Option<Version> = None;
        for copy in self.copies(&mut transaction)? {
            let version = copy.found?.real().cloned();
            if let (Some(version), Some(recorded)) = (&version, &recorded)
                && version.lineage != recorded.lineage
            {
                entry.remark(format!("{} has another lineage, and is left", copy.address));
                continue;
            }
            if let Some(version) = &version
                && copy.address.is_remote()
            {
                self.check_row(&copy.address, version)?;
            }
            transaction.remove(&copy.address, Removal::NamedByUser)?;
            newest = newest
                .into_iter()
                .chain(version)
                .max_by_key(|version| version.serial);
        }
        entry.removed = transaction.commit()?.removed;
        // The entry goes last, since it is what leads a second run to the rest.
        transaction.change_ledger(LedgerChange::Forget(newest.clone()));
        transaction.commit()?;
        entry.outcome = Outcome::Retired;
        if let Some(state) = &newest {
            self.describe(state, entry);
        } else if entry.removed.is_empty() && recorded.is_none() {
            let was_retired = !repo.stores(target).kept().list()?.is_empty();
            entry.outcome = if was_retired {
                Outcome::Same
            } else {
                Outcome::Skipped
            };
        }
        Ok(())
    }

    /// What the name covers, but for what another stack uses.
    fn copies(&self, transaction: &mut Transaction<'_>) -> Result<Vec<Copy>> {
        let (repo, target) = (self.repo, self.target);
        let is_stack = matches!(self.name, StateName::Stack(_));
        let mut copies = if is_stack {
            former::leftovers(&mut transaction.reader, true)?
        } else {
            Vec::new()
        };
        copies.extend(target.own_addresses().into_iter().map(|address| Copy {
            role: Role::Stored,
            found: transaction.reader.read(&address),
            address,
        }));
        let mut free = Vec::new();
        for copy in copies {
            match repo.owners()?.other_owner(repo, target, &copy.address) {
                Some((_, owner)) if !is_stack => {
                    return Err(error!("{} is the state of {owner}", copy.address)
                        .refused(Problem::Claimed));
                }
                Some(_) => {}
                None => free.push(copy),
            }
        }
        Ok(free)
    }

    /// Every branch shares the database, so a row that looks like an orphan here may be in use elsewhere.
    fn check_row(&self, address: &Address, row: &Version) -> Result<()> {
        let (repo, ledger) = (self.repo, self.repo.ledger.saved()?);
        let of_lineage: Vec<_> = ledger
            .iter()
            .filter(|(_, entry)| entry.lineage == row.lineage)
            .collect();
        let owners = repo.owners()?;
        for (id, entry) in of_lineage
            .iter()
            .filter(|(id, _)| !owners.gone.contains(&id.stack) && id.stack != self.target.id.stack)
        {
            if !entry.address.is_remote()
                || recorded::is_own_row(repo, self.target, &entry.address)?
            {
                let error = error!("{address} has the lineage of {id}").refused(Problem::Claimed);
                return Err(
                    error.hint("run `git pull`: another clone may have migrated that stack")
                );
            }
        }
        let is_recorded = of_lineage
            .iter()
            .any(|(_, entry)| entry.addresses().any(|known| known == address));
        if is_recorded || self.args.yes || !row.has_objects() {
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
        let name = if let StateName::Table(_) = self.name {
            &self.args.orphan
        } else {
            &self.target.id.stack
        };
        entry.hint = Some(format!(
            "{} undoes this",
            StateId::new(name, &self.target.id.workspace).command("restore", &from)
        ));
    }
}
