//! Reads all that `health` needs to know about one state.

use std::collections::HashMap;
use std::path::PathBuf;

use super::former::{self, Reach};
use super::{Reader, Repo, ancestry, dropped, orphans, recorded};
use crate::checkout::short_hash;
use crate::error::{Problem, Result, error};
use crate::hcl::GENERATED;
use crate::model::{
    Address, Facts, Found, Purpose, Role, StateId, Version, blocks, first_blocking, health,
};
use crate::records::ledger;
use crate::stack::Target;
use crate::state::{Verdict, judge};
use crate::{engine, fs};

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
    let mut facts = Facts::default();
    if let Some(entry) = &entry {
        facts.ledger = Some(entry.lowest());
        facts.ledger_has_address = entry.address == target.address;
    }
    facts.last_write = recorded::last_write(repo, &target.id, entry.as_ref())?;
    add_copies(reader, &mut facts)?;
    if target.address.is_encrypted() {
        add_local(repo, target, purpose, &mut facts)?;
    }
    if let Some(row) = facts.state()
        && target.address.is_remote()
        && facts.version(Role::Leftover).is_none()
    {
        facts.base = dropped::beside_row(repo, target, row);
    }
    if facts.state().is_none() && facts.is_readable() {
        add_traces(repo, target, &mut facts)?;
    }
    if blocks(Problem::Shared, purpose) && !stands_alone(repo, target)? {
        facts.other_owner = repo.owners()?.sharing(repo, target);
    }
    let duplicate = entry.map_or(Problem::Copied, |_| Problem::Duplicate);
    if let Some(state) = facts.state()
        && blocks(duplicate, purpose)
    {
        facts.duplicate = repo.duplicate_of(target, state);
    }
    Ok(facts)
}

/// For one call of an engine: whether the ledger gives the state its address and its lock, and gives them to no other.
/// A stack that has come to share them has no such entry, so its own calls look at all stacks and are refused.
fn stands_alone(repo: &Repo, target: &Target) -> Result<bool> {
    if !repo.is_focused || repo.ledger.at(&target.address)? != [target.id.clone()] {
        return Ok(false);
    }
    let Some(pattern) = repo
        .config
        .vault
        .lock
        .as_ref()
        .filter(|pattern| !pattern.is_unique())
    else {
        return Ok(true);
    };
    let (stack, namesakes) = (
        &target.id.stack,
        repo.ledger.about(fs::name(target.id.folder().as_ref()))?,
    );
    let mut files = namesakes
        .iter()
        .filter(|(_, entry)| !entry.address.is_remote());
    let has_same_lock =
        |id: &StateId| id.stack != *stack && pattern.fill(&id.stack) == pattern.fill(stack);
    Ok(target.address.is_remote() || !files.any(|(id, _)| has_same_lock(id)))
}

fn add_copies(reader: &mut Reader<'_>, facts: &mut Facts) -> Result<()> {
    let (repo, target) = (reader.repo, reader.target);
    let roles = [Role::Stored, Role::Plaintext].into_iter();
    for (role, address) in roles.zip(target.own_addresses()) {
        facts.copies.push(reader.copy(role, address));
    }
    // Tier 0 works with the database down, once the ledger has it where it is.
    let mut reach = Reach::Everywhere;
    if !target.address.is_remote() && facts.meets_ledger() {
        reach = Reach::Files;
    }
    facts.copies.extend(former::leftovers(reader, reach)?);
    for address in errored(repo, target)? {
        facts.copies.push(reader.copy(Role::Errored, address));
    }

    let (own, others) = facts.copies.split_at_mut(1);
    let Ok(Found::State(stored)) = &mut own[0].found else {
        return Ok(());
    };
    for copy in others {
        if let Some(other) = copy.version()
            && (copy.is_leftover() || is_doubtful(stored, other))
        {
            **stored = ancestry::trace(repo, target, stored, other);
        }
    }
    Ok(())
}

/// Whether git's history might change the verdict.
fn is_doubtful(stored: &Version, other: &Version) -> bool {
    match judge(stored, Some(other)) {
        Verdict::Forked => true,
        Verdict::Advance => stored.encrypted.is_some() && !stored.descends_from(other),
        _ => false,
    }
}

fn add_local(repo: &Repo, target: &Target, purpose: Purpose, facts: &mut Facts) -> Result<()> {
    let stored = facts.version(Role::Stored).cloned();
    if let (Some(stored), None) = (&stored, facts.version(Role::Plaintext)) {
        facts.base = dropped::unmerged(repo, target, stored);
    }
    facts.on_branch = dropped::on_branch(repo, target, stored.as_ref());
    if let (Some(stored), Purpose::Verify) = (&stored, purpose) {
        facts.dropped = dropped::by_commit(repo, target, stored);
    }
    let ignorable = |()| repo.checkout.check_ignorable(&target.plaintext);
    facts.ignore_failure = check_reaches_git(repo, target).and_then(ignorable).err();
    if blocks(Problem::Unwritable, purpose) {
        let file = stored.and_then(|stored| stored.encrypted);
        match repo.encryption.recipients_over(target, file.as_deref()) {
            Ok(recipients) => facts.recipients = Some(recipients),
            Err(error) => facts.unwritable = Some(error),
        }
    }
    if blocks(Problem::Exposed, purpose) {
        facts.plaintext_tracked = repo.checkout.is_tracked(&target.plaintext)?;
    }
    if purpose != Purpose::Backup {
        let mut own_lock = Ok(());
        if !stands_alone(repo, target)? {
            own_lock = check_lock_path(repo, &target.id.stack);
        }
        match own_lock.and_then(|()| repo.journal.read(&target.id.stack)) {
            Ok(Some(mut lock)) => facts.latest = lock.latest.remove(&target.id.workspace),
            read => facts.journal_failure = read.err(),
        }
    }
    Ok(())
}

/// Looks for signs that a stack with no state once had one.
fn add_traces(repo: &Repo, target: &Target, facts: &mut Facts) -> Result<()> {
    let file = repo.file(&target.address);
    if let Some(file) = &file {
        facts.not_checked_out = repo.checkout.leaves_out(file)?;
    }
    if (file.is_some() || facts.last_write.is_some())
        && let Some(base) = repo
            .base_version(target)
            .filter(|base| !base.is_placeholder())
        && !recorded::is_known(repo, &base.lineage, &target.address)?
    {
        facts.base = Some(base);
    }
    if facts.ledger.is_none() && has_ended(repo, target, facts) {
        (facts.base, facts.last_write) = (None, None);
    }
    let mut plaintexts = vec![target.plaintext.clone()];
    for copy in facts.with_role(Role::Leftover) {
        plaintexts.extend(copy.address.path().map(|path| repo.checkout.path(path)));
    }
    facts.engine_backup = engine_backup(repo, &plaintexts)?;
    if target.id.is_default() && facts.ledger.is_none() && target.renamed_from.is_none() {
        facts.stranded = orphans::stranded_beside(repo, &target.id.stack)?;
    }
    Ok(())
}

/// Whether the state that this clone remembers has since been destroyed, or retired by a colleague.
fn has_ended(repo: &Repo, target: &Target, facts: &Facts) -> bool {
    let last = facts.last_write.as_ref();
    // Git can drop an entry by accident, but not the row with it.
    if let Some(last) = last.filter(|last| last.address.is_remote()) {
        return last.address == target.address
            && ancestry::was_recorded(repo, &target.id, &last.lineage);
    }
    let (lineage, lowest) = match (last, &facts.base) {
        (Some(last), _) => (&last.lineage, last.version.0),
        (None, Some(base)) => (&base.lineage, base.serial),
        (None, None) => return false,
    };
    let newest = orphans::last_version(repo, target);
    newest.is_some_and(|it| it.lineage == *lineage && it.serial >= lowest && !it.has_objects())
}

/// The latest backup beside any of these, if it has resources. Its path is from the working directory.
fn engine_backup(repo: &Repo, plaintexts: &[PathBuf]) -> Result<Option<String>> {
    let mut backups = Vec::new();
    for plaintext in plaintexts {
        backups.extend(engine::backups(plaintext)?);
    }
    let open = |file: PathBuf| Some((repo.encryption.open_file(&file).ok()?, file));
    let versions = backups.into_iter().filter_map(open);
    let latest = versions.max_by_key(|(version, _)| version.serial);
    let latest = latest.filter(|(version, _)| version.has_objects());
    Ok(latest.map(|(_, file)| fs::relative(&repo.checkout.cwd, &file)))
}

/// Where the gate puts an errored state that the engine has left in a folder which may not be seen again.
pub fn rescued_file(repo: &Repo, id: &StateId) -> PathBuf {
    let name = short_hash(
        &format!(
            "{}\0{}",
            repo.checkout.clone_wide(&repo.checkout.path(&id.stack)),
            id.workspace
        ),
        12,
    );
    repo.checkout
        .private_dir()
        .join("errored")
        .join(name)
        .join(engine::ERRORED)
}

/// The errored states that are this one's: by lineage, else by the workspace selected beside them.
pub fn errored(repo: &Repo, target: &Target) -> Result<Vec<Address>> {
    let Some(stack) = &target.stack else {
        return Ok(Vec::new());
    };
    let mut files =
        Vec::from_iter(Some(rescued_file(repo, &target.id)).filter(|file| fs::present(file)));
    for file in engine::errored_files(stack)? {
        let ledger = repo.ledger.about(stack.folder())?;
        let lineage = repo.encryption.open_file(&file).map(|it| it.state.lineage);
        let mut entries = ledger::of_folder(&ledger, stack.folder());
        let is_own = match entries.find(|(_, entry)| Ok(&entry.lineage) == lineage.as_ref()) {
            Some((id, _)) => {
                id.workspace == target.id.workspace
                    && recorded::paths(repo, target)?.contains(&id.stack)
            }
            None => {
                engine::selected_workspace(&fs::parent(&file).join(".terraform"))
                    == target.id.workspace
            }
        };
        if is_own {
            files.push(file);
        }
    }
    let address = |file: &PathBuf| Address::encrypted(&repo.checkout.root, file).plaintext();
    Ok(files.iter().filter_map(address).collect())
}

/// Fails unless git would take the target's encrypted file, and the ledger.
pub fn check_reaches_git(repo: &Repo, target: &Target) -> Result<()> {
    let Some(file) = repo.file(&target.address) else {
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
    let mut reaches_git = repo.checkout.check_not_ignored(&file, "*.enc");
    if file.iter().any(|name| name == GENERATED) {
        let hint = "run `tgstate init`, which lets in a state that is outside the generated folder";
        reaches_git = reaches_git.map_err(|error| error.hint(hint));
    }
    reaches_git?;
    repo.checkout
        .check_not_ignored(&repo.ledger.path, ledger::FILE)
}

/// Fails if `vault.lock` gives another Tier 0 stack the lock of this one.
pub fn check_lock_path(repo: &Repo, stack: &str) -> Result<()> {
    let pattern = repo.config.vault.lock.as_ref();
    let Some(pattern) = pattern.filter(|pattern| !pattern.is_unique()) else {
        return Ok(());
    };
    let (stacks, path) = (&repo.owners()?.stacks, pattern.fill(stack));
    let users = repo.known.lock_users.get_or_init(|| {
        let mut users: HashMap<_, Vec<_>> = HashMap::new();
        for stack in stacks.values().filter(|stack| stack.files().is_some()) {
            users
                .entry(pattern.fill(&stack.path))
                .or_default()
                .push(stack.path.clone());
        }
        users
    });
    let Some(other) = users
        .get(&path)
        .into_iter()
        .flatten()
        .find(|other| *other != stack)
    else {
        return Ok(());
    };
    let error = error!("{other} and {stack} would share the lock {path}");
    Err(error.hint("use {path} in `vault.lock`"))
}
