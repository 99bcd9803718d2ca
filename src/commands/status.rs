//! `status`: every copy of each state, and what to do next. It shows what it can see, and never fails.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::options::{Stacks, open_to_read};
use crate::error::{Kind, Result};
use crate::model::{Purpose, first_blocking, health};
use crate::notice::warning;
use crate::repo::{Entry, Listing, Outcome, Reader, Repo, Report, gather, orphans};
use crate::stack::Target;

pub fn run(stacks: &Stacks) -> Result<Report> {
    let repo = open_to_read()?;
    let selection = stacks.select(repo)?;
    let pending = Pending::find(repo);
    let mut report = selection.each_state(Listing::Reachable, |target, entry| {
        describe(repo, target, &pending, entry)
    });
    for entry in &mut report.stacks {
        let Some(error) = entry.error.take() else {
            continue;
        };
        let remarks = entry.detail.replace(error.message);
        remarks.into_iter().for_each(|text| entry.remark(text));
        entry.hint = error.hint;
    }
    for error in report.errors.drain(..) {
        warning!("{error}");
    }
    if let Some((outcome, hint)) = pending.of(&repo.ledger.path) {
        warning!("the ledger is {}; {hint}", outcome.word());
    }
    if selection.is_whole_repository() {
        report.orphans = orphans::list(repo).unwrap_or_default();
    }
    Ok(report)
}

fn describe(repo: &Repo, target: &Target, pending: &Pending, entry: &mut Entry) -> Result<()> {
    entry.locked_by = holder(repo, target);
    let facts = gather(&mut Reader::unlocked(repo, target), Purpose::Verify)?;
    entry.describe_copies(&facts);
    if let Some((outcome, hint)) = repo.file(&target.address).and_then(|it| pending.of(&it)) {
        entry.remark(format!("the encrypted state is {}", outcome.word()));
        if entry.outcome == Outcome::Ok {
            (entry.outcome, entry.hint) = (outcome, Some(hint.into()));
        }
    }
    first_blocking(health(&target.id, &facts), Purpose::Verify)?;
    let lock = target
        .address
        .path()
        .and_then(|_| repo.journal.read(&target.id.stack).ok()?);
    match lock.map(|lock| lock.check_free()) {
        Some(Err(error)) if error.kind != Kind::Locked => Err(error.hint(format!(
            "store and push that work from its clone, or else {}",
            target.id.run("unlock", "")
        ))),
        _ => Ok(()),
    }
}

fn holder(repo: &Repo, target: &Target) -> Option<String> {
    let in_journal = || {
        target.address.plaintext()?;
        let lock = repo.journal.read(&target.id.stack).ok()??;
        Some(lock.holder?.to_string())
    };
    let addresses = target.own_addresses();
    let held = |address| repo.backend(target, address).holder().ok()?;
    let engine = addresses.iter().find_map(held);
    let in_clone = || repo.checkout.lock_holder(&repo.stack_dir(target));
    engine.or_else(in_clone).or_else(in_journal)
}

/// The files that other clones cannot have yet.
#[derive(Default)]
struct Pending {
    uncommitted: HashSet<PathBuf>,
    unpushed: HashSet<PathBuf>,
}

impl Pending {
    fn find(repo: &Repo) -> Self {
        let Some(git) = &repo.checkout.git else {
            return Self::default();
        };
        Self {
            uncommitted: git.uncommitted().unwrap_or_default(),
            unpushed: git.unpushed().unwrap_or_default(),
        }
    }

    fn of(&self, file: &Path) -> Option<(Outcome, &'static str)> {
        if self.uncommitted.contains(file) {
            return Some((Outcome::Uncommitted, "commit and push it"));
        }
        let is_unpushed = self.unpushed.contains(file);
        is_unpushed.then_some((Outcome::Unpushed, "run `git push`"))
    }
}
