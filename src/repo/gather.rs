//! Reads all that `health` needs to know about one state.

use std::collections::HashMap;
use std::path::PathBuf;

use super::{Reader, Repo, ancestry, former, orphans, recorded};
use crate::engine;
use crate::error::{Problem, Result, error};
use crate::fs;
use crate::model::{Address, Copy, Facts, Found, Purpose, Role, blocks, first_blocking, health};
use crate::records::ledger;
use crate::stack::Target;
use crate::state::{Verdict, judge};

/// The facts, unless a finding stops this purpose.
pub fn check(reader: &mut Reader<'_>, purpose: Purpose) -> Result<Facts> {
    let facts = gather(reader, purpose)?;
    first_blocking(health(&reader.target.id, &facts), purpose)?;
    Ok(facts)
}

/// Leaves out the costly facts that could not stop this purpose.
pub fn gather(reader: &mut Reader<'_>, purpose: Purpose) -> Result<Facts> {
    let (repo, target) = (reader.repo, reader.target);
    let entry = recorded::entry(repo, target)?;
    let mut facts = Facts {
        ledger: entry.as_ref().map(ledger::Entry::lowest),
        ledger_has_address: entry
            .as_ref()
            .is_some_and(|entry| entry.address == target.address),
        last_write: recorded::last_write(repo, target, entry.as_ref())?,
        ..Facts::default()
    };
    add_copies(reader, &mut facts)?;
    if target.address.plaintext().is_some() {
        add_local_facts(repo, target, purpose, &mut facts)?;
    }
    if facts.state().is_none() && facts.is_readable() {
        add_traces(repo, target, &mut facts)?;
    }
    if blocks(Problem::Shared, purpose) {
        facts.other_owner = repo.owners()?.sharing(repo, target);
    }
    let duplicate = if entry.is_some() {
        Problem::Duplicate
    } else {
        Problem::Copied
    };
    if let Some(stored) = facts.version(Role::Stored)
        && blocks(duplicate, purpose)
    {
        facts.duplicate = repo.known.duplicates.find(repo, target, stored);
    }
    Ok(facts)
}

fn add_copies(reader: &mut Reader<'_>, facts: &mut Facts) -> Result<()> {
    let (repo, target) = (reader.repo, reader.target);
    let mut read = |role, address: Address| Copy {
        role,
        found: reader.read(&address),
        address,
    };
    facts
        .copies
        .push(read(Role::Stored, target.address.clone()));
    facts.copies.extend(
        target
            .address
            .plaintext()
            .map(|address| read(Role::Plaintext, address)),
    );
    let errored: Vec<_> = errored(repo, target)?
        .into_iter()
        .map(|address| read(Role::Errored, address))
        .collect();
    // Tier 0 works with the database down, once the ledger has it where it is.
    let with_remote = target.address.is_remote() || !facts.meets_ledger();
    facts.copies.extend(former::leftovers(reader, with_remote)?);
    facts.copies.extend(errored);

    let [
        Copy {
            found: Ok(Found::State(stored)),
            ..
        },
        others @ ..,
    ] = &mut facts.copies[..]
    else {
        return Ok(());
    };
    for copy in others {
        if let Some(other) = copy.version()
            && (copy.role == Role::Leftover || judge(stored, Some(other), None) == Verdict::Forked)
        {
            **stored = ancestry::trace(repo, target, stored, other);
        }
    }
    Ok(())
}

fn add_local_facts(
    repo: &Repo,
    target: &Target,
    purpose: Purpose,
    facts: &mut Facts,
) -> Result<()> {
    let stored = facts.version(Role::Stored).cloned();
    if let (Some(stored), None) = (&stored, facts.version(Role::Plaintext)) {
        facts.base = repo
            .stores(target)
            .base(&target.plaintext)
            .unmerged(stored, &repo.encryption);
    }
    let ignorable = || repo.checkout.check_ignorable(&target.plaintext);
    facts.ignore_failure = check_reaches_git(repo, target)
        .and_then(|()| ignorable())
        .err();
    if blocks(Problem::Unwritable, purpose) {
        let file = stored
            .as_ref()
            .and_then(|stored| stored.encrypted.as_deref());
        match repo.encryption.recipients_over(target, file) {
            Ok(recipients) => facts.recipients = Some(recipients),
            Err(error) => facts.unwritable = Some(error),
        }
    }
    if blocks(Problem::Exposed, purpose) {
        facts.plaintext_tracked = repo.checkout.is_tracked(&target.plaintext)?;
    }
    if purpose != Purpose::Backup {
        match check_lock_paths(repo).and_then(|()| repo.journal.read(&target.id.stack)) {
            Ok(lock) => {
                facts.latest = lock.and_then(|mut lock| lock.latest.remove(&target.id.workspace))
            }
            Err(error) => facts.journal_failure = Some(error),
        }
    }
    Ok(())
}

/// Looks for signs that a stack with no state once had one.
fn add_traces(repo: &Repo, target: &Target, facts: &mut Facts) -> Result<()> {
    if let Some(file) = target.address.file(&repo.checkout.root) {
        facts.not_checked_out = repo.checkout.leaves_out(&file)?;
        if let Some(base) = repo
            .stores(target)
            .base(&target.plaintext)
            .version(&repo.encryption)
            && !recorded::is_known(repo, &base.lineage, &target.address)?
        {
            facts.base = Some(base);
        }
    }
    let mut plaintexts = vec![target.plaintext.clone()];
    plaintexts.extend(
        facts
            .with_role(Role::Leftover)
            .filter_map(|copy| Some(repo.checkout.path(copy.address.path()?))),
    );
    facts.engine_backup = engine_backup(repo, &plaintexts)?;
    if target.id.is_default() && facts.ledger.is_none() {
        facts.stranded = orphans::stranded_beside(repo, &target.id.stack)?;
    }
    Ok(())
}

/// The latest backup beside any of these, if it has resources. Its path is from the working directory.
fn engine_backup(repo: &Repo, plaintexts: &[PathBuf]) -> Result<Option<String>> {
    let mut backups = Vec::new();
    for plaintext in plaintexts {
        backups.extend(engine::backups(plaintext)?);
    }
    let versions = backups
        .iter()
        .filter_map(|file| Some((file, repo.encryption.open_file(file).ok()?)));
    let latest = versions.max_by_key(|(_, version)| version.serial);
    Ok(latest
        .filter(|(_, version)| version.has_objects())
        .map(|(file, _)| fs::relative(&repo.checkout.cwd, file)))
}

/// The errored states that are this workspace's: by lineage, else by the workspace selected beside them.
pub fn errored(repo: &Repo, target: &Target) -> Result<Vec<Address>> {
    let Some(stack) = &target.stack else {
        return Ok(Vec::new());
    };
    let (ledger, mut addresses) = (repo.ledger.saved()?, Vec::new());
    for file in engine::errored_files(stack)? {
        let lineage = repo
            .encryption
            .open_file(&file)
            .map(|version| version.lineage.clone())
            .ok();
        let known = ledger::of_stack(&ledger, &stack.path)
            .find(|(_, entry)| Some(&entry.lineage) == lineage.as_ref());
        let workspace = match known {
            Some((id, _)) => id.workspace.clone(),
            None => engine::selected_workspace(fs::parent(&file)),
        };
        if workspace == target.id.workspace {
            addresses.extend(Address::encrypted(&repo.checkout.root, &file).plaintext());
        }
    }
    Ok(addresses)
}

/// Fails unless git would take the target's encrypted file, and the ledger.
pub fn check_reaches_git(repo: &Repo, target: &Target) -> Result<()> {
    let Some(file) = target.address.file(&repo.checkout.root) else {
        return Ok(());
    };
    if target.is_in_cache() {
        let error = error!("the state lies inside .terragrunt-cache, where git cannot keep it");
        let migrate = target.id.command("migrate", "");
        let hint = format!(
            "give the local backend an absolute `path` and `workspace_dir`, then run {migrate}"
        );
        return Err(error.refused(Problem::Ignored).hint(hint));
    }
    repo.checkout.check_not_ignored(&file, "*.enc")?;
    repo.checkout
        .check_not_ignored(&repo.ledger.path, ledger::FILE)
}

/// Fails if `vault.lock` gives two Tier 0 stacks one lock.
pub fn check_lock_paths(repo: &Repo) -> Result<()> {
    let Some(pattern) = repo
        .config
        .vault
        .lock
        .as_ref()
        .filter(|pattern| !pattern.is_unique())
    else {
        return Ok(());
    };
    let check = || {
        let mut users = HashMap::new();
        for stack in repo
            .owners()?
            .stacks
            .values()
            .filter(|stack| stack.files().is_some())
        {
            let path = pattern.fill(&stack.path);
            if let Some(other) = users.insert(path.clone(), &stack.path) {
                return Err(
                    error!("{other} and {} would share the lock {path}", stack.path)
                        .hint("use {path} in `vault.lock`"),
                );
            }
        }
        Ok(())
    };
    repo.known.lock_paths.get_or_init(check).clone()
}
