//! What the ledger, and this clone's own memory, say of a state, and how a transaction changes that.

use super::{Reader, Repo};
use crate::error::Result;
use crate::model::{Address, LastWrite, StateId, Version};
use crate::records::ledger::{Edit, Entry, Former};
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

/// The state's entry, which after a rename is still under the old path.
pub fn entry(repo: &Repo, target: &Target) -> Result<Option<Entry>> {
    Ok(entry_with_id(repo, target)?.map(|(_, entry)| entry))
}

fn entry_with_id(repo: &Repo, target: &Target) -> Result<Option<(StateId, Entry)>> {
    for stack in [&target.id.stack].into_iter().chain(&target.renamed_from) {
        let id = StateId::new(stack, &target.id.workspace);
        if let Some(mut entry) = repo.ledger.entry(&id)? {
            entry.address = true_address(repo, target, &entry);
            return Ok(Some((id, entry)));
        }
    }
    Ok(None)
}

/// An entry's server may be the target's under another name, and an entry of version 1 does not say that its stack
/// has one of its own. So where the two differ, a server is believed only if its row has the entry's lineage.
fn true_address(repo: &Repo, target: &Target, entry: &Entry) -> Address {
    let (Some(recorded), Some(own)) = (entry.address.as_row(), target.address.as_row()) else {
        return entry.address.clone();
    };
    if recorded.server == own.server {
        return entry.address.clone();
    }
    let mut moved = recorded.clone();
    moved.server = own.server.clone();
    let has_lineage = |address: &Address| {
        let found = Reader::new(repo, target).read(address);
        found.is_ok_and(|found| {
            found
                .version()
                .is_some_and(|state| state.lineage == entry.lineage)
        })
    };
    let on_own_server = repo.known.on_own_server.get(target.id.clone(), || {
        if has_lineage(&entry.address) {
            return repo
                .databases
                .same_row(recorded, &moved, target)
                .unwrap_or(false);
        }
        recorded.server.is_shared() || has_lineage(&Address::Row(moved.clone()))
    });
    if on_own_server {
        Address::Row(moved)
    } else {
        entry.address.clone()
    }
}

/// Whether an address is the target's row, under whatever name for its server.
pub fn is_own_row(repo: &Repo, target: &Target, address: &Address) -> Result<bool> {
    let (Some(own), Some(row)) = (target.address.as_row(), address.as_row()) else {
        return Ok(false);
    };
    repo.databases.same_row(own, row, target)
}

/// Whether this branch's ledger knows that a lineage is, or once was, at an address.
pub fn is_known(repo: &Repo, lineage: &str, address: &Address) -> Result<bool> {
    let ledger = repo.ledger.saved()?;
    let mut entries = ledger.values().filter(|entry| entry.lineage == lineage);
    Ok(entries.any(|entry| entry.addresses().any(|known| known == address)))
}

/// What this clone last wrote, if this branch does not know of it.
pub fn last_write(
    repo: &Repo,
    target: &Target,
    entry: Option<&Entry>,
) -> Result<Option<LastWrite>> {
    let Some(last) = repo.last_writes.get(&target.id)? else {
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
    let old = entry_with_id(repo, target)?;
    match (change, old) {
        (LedgerChange::Enter(_), Some(_)) | (LedgerChange::CloseFormer, None) => Ok(()),
        (LedgerChange::Enter(state) | LedgerChange::Set(state), None) if state.is_placeholder() => {
            Ok(())
        }
        (LedgerChange::Enter(state) | LedgerChange::Set(state), old) => {
            set(repo, target, &state, old, removed)
        }
        (LedgerChange::Forget(state), _) => forget(repo, target, state.as_ref()),
        (LedgerChange::CloseFormer, Some((id, mut entry))) => {
            entry
                .formerly
                .iter_mut()
                .for_each(|former| former.retired = true);
            repo.ledger.edit(id, Edit::Set(entry));
            Ok(())
        }
    }
}

fn set(
    repo: &Repo,
    target: &Target,
    state: &Version,
    old: Option<(StateId, Entry)>,
    removed: &[&Address],
) -> Result<()> {
    let (id, address) = (&target.id, &target.address);
    let entry = Entry {
        address: address.clone(),
        lineage: state.lineage.clone(),
        serial: state.serial,
        formerly: formerly(repo, target, old.as_ref(), removed),
    };
    let mut left = old
        .iter()
        .map(|(_, old)| &old.address)
        .chain(removed.iter().copied());
    let left = left.find(|left| left.is_encrypted() && *left != address);
    let earlier = repo
        .last_writes
        .get(id)?
        .filter(|last| last.address == *address);
    let mut last = written(target, state);
    last.moved_from = left.cloned().or(earlier.and_then(|last| last.moved_from));
    if let Some((old_id, _)) = old.as_ref().filter(|(old_id, _)| old_id != id) {
        repo.ledger.edit(old_id.clone(), Edit::Remove);
        repo.last_writes.set(old_id.clone(), last.clone())?;
    }
    repo.ledger.edit(
        id.clone(),
        if old.is_some() {
            Edit::Set(entry)
        } else {
            Edit::Enter(entry)
        },
    );
    repo.last_writes.set(id.clone(), last)
}

/// The earlier addresses to list, once the state is where the target belongs.
fn formerly(
    repo: &Repo,
    target: &Target,
    old: Option<&(StateId, Entry)>,
    removed: &[&Address],
) -> Vec<Former> {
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
    let usual = Address::encrypted(
        &repo.checkout.root,
        &repo.usual_files(&id.stack).of(&id.workspace),
    );
    let mut formerly = old.formerly.clone();
    if *id != target.id || old.address != target.address && old.address != usual {
        formerly.retain(|known| known.stack != id.stack || known.address != old.address);
        formerly.push(former(&id.stack, &old.address));
    }
    formerly
}

fn forget(repo: &Repo, target: &Target, state: Option<&Version>) -> Result<()> {
    repo.ledger.edit(target.id.clone(), Edit::Remove);
    if state.is_none() && !repo.dry_run {
        repo.stores(target).base(&target.plaintext).remove()?;
    }
    let last = match state {
        Some(state) => Some(written(target, state)),
        None => repo.last_writes.get(&target.id)?,
    };
    let Some(last) = last else { return Ok(()) };
    repo.last_writes.set(
        target.id.clone(),
        LastWrite {
            retired: true,
            moved_from: None,
            ..last
        },
    )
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
