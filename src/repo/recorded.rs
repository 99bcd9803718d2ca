//! What the ledger, and this clone's own memory, say of a state, and how a transaction changes that.

use super::{Reader, Repo};
use crate::error::Result;
use crate::model::{Address, LastWrite, StateId, Version};
use crate::records::ledger::{self, Edit, Entry, Former};
use crate::stack::Target;

pub enum LedgerChange {
    /// Enters this state, unless there is an entry.
    Enter(Version),
    /// Says that this state is where the target belongs.
    Set(Version),
    /// Drops the entry, of this state if it is at hand.
    Forget(Option<Version>),
    /// Notes that no copy is left at any earlier address.
    CloseFormer,
}

/// The paths that the stack's states may be recorded under: its own, and those of a rename that is not finished.
pub fn paths(repo: &Repo, target: &Target) -> Result<Vec<String>> {
    let (ledger, mut paths) = (
        repo.ledger.about(target.id.folder())?,
        vec![target.id.stack.clone()],
    );
    paths.extend(target.renamed_from.as_ref().or(target.replaces()).cloned());
    for former in ledger::formerly(&ledger, &target.id.stack) {
        let path = &former.stack;
        if !former.retired && !paths.contains(path) && repo.owners()?.gone.contains(path) {
            paths.push(path.clone());
        }
    }
    Ok(paths)
}

/// The state's entry, under any of those paths. Where it names another server than the HCL does, both are asked.
pub fn entry(repo: &Repo, target: &Target) -> Result<Option<Entry>> {
    Ok(entry_with_id(repo, target)?.map(|(_, entry)| entry))
}

/// Whether the ledger has the state, and for a variant under its own name.
pub fn is_entered(repo: &Repo, target: &Target) -> Result<bool> {
    Ok(entry_with_id(repo, target)?.is_some_and(|(id, _)| Some(&id.stack) != target.replaces()))
}

fn entry_with_id(repo: &Repo, target: &Target) -> Result<Option<(StateId, Entry)>> {
    for stack in paths(repo, target)? {
        let id = StateId::new(&stack, &target.id.workspace);
        if let Some(mut entry) = repo.ledger.entry(&id)? {
            entry.address = on_own_server(repo, target, &entry).unwrap_or(entry.address);
            return Ok(Some((id, entry)));
        }
    }
    Ok(None)
}

/// An entry's address on the server that the HCL names, if that is what it means. Its server may be that one under
/// another name, and an entry of version 1 does not say that its stack has one of its own.
fn on_own_server(repo: &Repo, target: &Target, entry: &Entry) -> Option<Address> {
    let (recorded, own) = (entry.address.as_row()?, target.address.as_row()?);
    if recorded.server == own.server {
        return None;
    }
    let moved = Address::row(&own.server, &recorded.table, &recorded.workspace);
    let has_lineage = |address: &Address| {
        let found = Reader::unlocked(repo, target).read(address)?;
        let lineage = found.version().map(|row| &row.lineage);
        Result::<_>::Ok(lineage == Some(&entry.lineage))
    };
    let decide = || match has_lineage(&entry.address) {
        Ok(true) => repo.databases.same_row(&entry.address, &moved, target) == Ok(true),
        // A server that is set and does not answer may well have the state.
        Err(_) if repo.databases.server(&recorded.server).is_ok() => {
            has_lineage(&moved) == Ok(true)
        }
        _ => recorded.server.is_shared() || has_lineage(&moved) == Ok(true),
    };
    let is_meant = repo.known.on_own_server.get(target.id.clone(), decide);
    is_meant.then_some(moved)
}

/// Whether an address is one of the target's own, under whatever name for its server.
pub fn is_own(repo: &Repo, target: &Target, address: &Address) -> Result<bool> {
    let is_named_alike = target.own_addresses().contains(address);
    Ok(is_named_alike || repo.databases.same_row(&target.address, address, target)?)
}

/// Whether this branch's ledger knows that a lineage is, or once was, at an address.
pub fn is_known(repo: &Repo, lineage: &str, address: &Address) -> Result<bool> {
    let ledger = repo.ledger.saved()?;
    let mut entries = ledger.values().filter(|entry| entry.lineage == lineage);
    Ok(entries.any(|entry| entry.addresses().any(|known| known == address)))
}

/// What this clone last wrote, if this branch, where the state has `entry`, does not know of it.
pub fn last_write(repo: &Repo, id: &StateId, entry: Option<&Entry>) -> Result<Option<LastWrite>> {
    let Some(last) = repo.last_writes.get(id)? else {
        return Ok(None);
    };
    let is_entered = entry.is_some_and(|entry| entry.address == last.address);
    let is_known = !last.retired && (is_entered || is_known(repo, &last.lineage, &last.address)?);
    Ok((!is_known).then_some(last))
}

/// `removed` are the addresses that the same transaction is about to empty.
pub(super) fn apply(
    repo: &Repo,
    target: &Target,
    change: LedgerChange,
    removed: &[&Address],
) -> Result<()> {
    use LedgerChange::*;
    match (change, entry_with_id(repo, target)?) {
        (Enter(_), Some(_)) if is_entered(repo, target)? => Ok(()),
        (CloseFormer, None) => Ok(()),
        (Enter(state) | Set(state), None) if state.is_placeholder() => Ok(()),
        (Enter(state) | Set(state), old) => set(repo, target, &state, old, removed),
        (Forget(state), _) => forget(repo, target, state.as_ref()),
        (CloseFormer, Some((id, mut entry))) => {
            for former in &mut entry.formerly {
                former.retired = true;
            }
            repo.ledger.edit(id, Edit::Set(entry));
            Ok(())
        }
    }
}

/// An entry, with the id that it stands under.
type Old = Option<(StateId, Entry)>;

fn set(repo: &Repo, target: &Target, state: &Version, old: Old, gone: &[&Address]) -> Result<()> {
    let (id, address) = (&target.id, &target.address);
    let entry = Entry {
        address: address.clone(),
        lineage: state.lineage.clone(),
        serial: state.serial,
        formerly: formerly(repo, target, &old, gone),
    };
    let recorded = old.iter().map(|(_, old)| &old.address);
    let mut left = recorded.chain(gone.iter().copied());
    let left = left.find(|left| left.is_encrypted() && *left != address);
    let earlier = repo.last_writes.get(id)?;
    let earlier = earlier.filter(|last| last.address == *address);
    let mut last = written(target, state);
    last.moved_from = left.cloned().or(earlier.and_then(|last| last.moved_from));
    for path in &paths(repo, target)?[1..] {
        let former = StateId::new(path, &id.workspace);
        let is_moved = old.as_ref().is_some_and(|(id, _)| *id == former);
        let has_ended = |it: Entry| it.lineage == state.lineage || gone.contains(&&it.address);
        if is_moved || repo.ledger.entry(&former)?.is_some_and(has_ended) {
            repo.ledger.edit(former.clone(), Edit::Remove);
            repo.last_writes.set(former, last.clone())?;
        }
    }
    let is_new = old.is_none();
    let edit = if is_new { Edit::Enter } else { Edit::Set };
    repo.ledger.edit(id.clone(), edit(entry));
    repo.last_writes.set(id.clone(), last)
}

/// The earlier addresses to list, once the state is where the target belongs.
fn formerly(repo: &Repo, target: &Target, old: &Old, removed: &[&Address]) -> Vec<Former> {
    let former = |stack: &str, address: &Address| Former {
        stack: stack.into(),
        address: address.clone(),
        retired: *address == target.address,
    };
    let Some((id, old)) = old else {
        let row = removed.iter().copied().find(|address| address.is_remote());
        return match (&target.renamed_from, row) {
            (Some(stack), row) => vec![former(stack, row.unwrap_or(&target.address))],
            (None, row) => Vec::from_iter(row.map(|row| former(&target.id.stack, row))),
        };
    };
    let mut formerly = old.formerly.clone();
    if *id != target.id || old.address != target.address && old.address != repo.usual_address(id) {
        formerly.retain(|known| known.stack != id.stack || known.address != old.address);
        formerly.push(former(&id.stack, &old.address));
    }
    formerly
}

fn forget(repo: &Repo, target: &Target, state: Option<&Version>) -> Result<()> {
    repo.ledger.edit(target.id.clone(), Edit::Remove);
    if state.is_none() && !repo.dry_run {
        repo.base(target).remove()?;
    }
    let last = match state {
        Some(state) => Some(written(target, state)),
        None => repo.last_writes.get(&target.id)?,
    };
    let Some(mut last) = last else { return Ok(()) };
    (last.retired, last.moved_from) = (true, None);
    repo.last_writes.set(target.id.clone(), last)
}

fn written(target: &Target, state: &Version) -> LastWrite {
    LastWrite {
        address: target.address.clone(),
        lineage: state.lineage.clone(),
        version: state.version_id(),
        moved_from: None,
        retired: false,
    }
}
