//! Where copies of a state may lie besides its own address.

use std::collections::HashSet;

use super::{Claim, Reader, Repo, recorded};
use crate::engine::BackendRecord;
use crate::error::Result;
use crate::fs;
use crate::model::{Address, Found, Role, StateCopy, StateId, split_variant};
use crate::records::ledger;
use crate::stack::{CACHE, Files, STATE_FILE, Stack, Target, cache_dirs};

/// Every arrangement of files that the stack at `path` may have had. `stack` is what it is now, perhaps elsewhere.
pub fn layouts(repo: &Repo, path: &str, stack: Option<&Stack>) -> Result<Vec<Files>> {
    // A variant has only the files that its name and the ledger give.
    if split_variant(path).1.is_some() {
        return Ok(Vec::new());
    }
    let dir = repo.checkout.path(path);
    let mut dirs = vec![dir.clone()];
    // Terragrunt copies the stack's folder into its cache, so a state that lives there is found there too.
    let files = stack.and_then(Stack::files);
    let is_copied = files.is_some_and(|files| files.path.starts_with(&dir));
    let own_cache = stack.and_then(|stack| {
        let cache = stack.cache.clone()?;
        (stack.dir == dir || !cache.starts_with(&stack.dir)).then_some(cache)
    });
    let cache = own_cache.unwrap_or(dir.join(CACHE));
    if !is_copied {
        dirs.extend(cache_dirs(&cache, &dir)?);
    }
    let mut layouts = vec![repo.usual_files(path)];
    for working in &dirs {
        layouts.push(Files::beside(working.join(STATE_FILE)));
        // A copied stack's record can name another stack's state, so only its own folders are believed.
        let Some(record) = BackendRecord::of_folder(working) else {
            continue;
        };
        let path = record.path(working);
        let is_variants = record.has_overrides
            && *working == dir
            && (files.is_some()
                || !repo
                    .ledger
                    .at(&Address::encrypted(&repo.checkout.root, &path))?
                    .is_empty());
        if !is_variants && (path.starts_with(&dir) || path.starts_with(working)) {
            layouts.push(Files::beside(path));
        }
    }
    Ok(layouts)
}

/// The same for a target, under its present path and the one that it was renamed from.
pub fn target_layouts(repo: &Repo, target: &Target) -> Result<Vec<Files>> {
    let mut all = Vec::new();
    for path in recorded::paths(repo, target)? {
        all.extend(layouts(repo, &path, target.stack.as_deref())?);
    }
    Ok(all)
}

/// The rows that the target would have in the tables that its stack is leaving. A workspace may be in one of those
/// and not in the ledger. A table is believed unless the row that leads to it turns out to be a stranger's.
pub fn rows_beside(repo: &Repo, target: &Target) -> Result<Vec<Address>> {
    let (ledger, mut rows) = (repo.ledger.saved()?, Vec::new());
    let paths = recorded::paths(repo, target)?;
    for (id, _) in paths.iter().flat_map(|old| ledger::of_stack(&ledger, old)) {
        let mut sibling = target.clone();
        sibling.id = StateId::new(&target.id.stack, &id.workspace);
        sibling.address = target.address.in_workspace(&id.workspace);
        let Some(entry) = recorded::entry(repo, &sibling)? else {
            continue;
        };
        let is_strangers =
            |found: Found| found.real().is_some_and(|row| row.lineage != entry.lineage);
        for address in entry.unretired().chain([&entry.address]) {
            let read = || Reader::unlocked(repo, &sibling).read(address);
            if address.is_remote() && *address != sibling.address && !read().is_ok_and(is_strangers)
            {
                rows.push(address.in_workspace(&target.id.workspace));
            }
        }
    }
    Ok(rows)
}

/// Every address but its own at which the state may have been, whether or not anything is there now.
pub fn addresses(repo: &Repo, target: &Target) -> Result<Vec<Address>> {
    let mut layouts = target_layouts(repo, target)?;
    let mut stored = Vec::new();
    match recorded::entry(repo, target)? {
        Some(entry) => {
            stored.extend(entry.addresses().cloned());
            for former in entry.formerly {
                if !repo.checkout.path(split_variant(&former.stack).0).exists() {
                    layouts.push(repo.usual_files(&former.stack));
                }
            }
        }
        None => stored = rows_beside(repo, target)?,
    }
    let files = layouts.iter().map(|files| files.of(&target.id.workspace));
    stored.extend(files.map(|file| Address::encrypted(&repo.checkout.root, &file)));
    let mut addresses = Vec::new();
    for address in stored {
        if address != target.address && !addresses.contains(&address) {
            addresses.extend([address.clone()].into_iter().chain(address.plaintext()));
        }
    }
    Ok(addresses)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Files,
    Everywhere,
}

/// Reads the former addresses that hold something of this state's.
pub fn leftovers(reader: &mut Reader<'_>, reach: Reach) -> Result<Vec<StateCopy>> {
    let (repo, target) = (reader.repo, reader.target);
    let (entry, mut addresses) = (recorded::entry(repo, target)?, addresses(repo, target)?);
    let is_retired = |address: &Address| entry.iter().any(|entry| entry.has_retired(address));
    // A row that was retired stays gone. A file may come back, with a merge or in another clone.
    addresses.retain(|address| match repo.file(address) {
        Some(file) => fs::present(&file),
        None => reach == Reach::Everywhere && !is_retired(address),
    });
    // Through a symbolic link, two paths are one file.
    let real_file = |address: &Address| Some(fs::resolve(&repo.file(address)?));
    let (mut seen, mut copies) = (HashSet::new(), Vec::new());
    if !addresses.is_empty() {
        seen.extend(target.own_addresses().iter().filter_map(real_file));
    }
    for address in addresses {
        let is_repeat = real_file(&address).is_some_and(|file| !seen.insert(file))
            || recorded::is_own(repo, target, &address) == Ok(true);
        let owner = repo.owners()?.other_owner(repo, target, &address);
        let is_theirs = |(claim, _)| claim > Claim::Usual || is_retired(&address);
        if is_repeat || owner.is_some_and(is_theirs) {
            continue;
        }
        // Anyone may have used a table or a retired path since, so there the place alone proves nothing.
        let is_open_to_all = address.is_remote() || is_retired(&address);
        let copy = reader.copy(Role::Leftover, address);
        let lineages = copy.version().zip(entry.as_ref());
        let differs = lineages.is_some_and(|(found, entry)| found.lineage != entry.lineage);
        if !(is_open_to_all && differs || copy.is_nothing()) {
            copies.push(copy);
        }
    }
    Ok(copies)
}
