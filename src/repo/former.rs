//! Where copies of a state may lie besides its own address.

use std::collections::HashSet;

use super::{Claim, Reader, Repo, recorded};
use crate::engine::BackendRecord;
use crate::error::Result;
use crate::fs;
use crate::model::{Address, Copy, Role, StateId};
use crate::records::ledger;
use crate::stack::{CACHE, Files, STATE_FILE, Stack, Target, cache_dirs};

/// Every arrangement of files that the stack at `path` may have had. `stack` is what it is now, perhaps elsewhere.
pub fn layouts(repo: &Repo, path: &str, stack: Option<&Stack>) -> Result<Vec<Files>> {
    let dir = repo.checkout.path(path);
    let mut dirs = vec![dir.clone()];
    // Terragrunt copies the stack's folder into its cache, so a state that lives there is found there too.
    let is_copied = stack
        .and_then(Stack::files)
        .is_some_and(|files| files.path.starts_with(&dir));
    let cache = match stack {
        Some(Stack {
            cache: Some(cache),
            dir: now,
            ..
        }) if *now == dir || !cache.starts_with(now) => cache.clone(),
        _ => dir.join(CACHE),
    };
    if !is_copied {
        dirs.extend(cache_dirs(&cache, &dir)?);
    }
    let mut layouts = vec![repo.usual_files(path)];
    for working in &dirs {
        layouts.push(Files::beside(working.join(STATE_FILE)));
        // A copied stack's record can name another stack's state, so only its own folders are believed.
        if let Some(path) = BackendRecord::read(working).map(|record| record.path())
            && (path.starts_with(&dir) || path.starts_with(working))
        {
            layouts.push(Files::beside(path));
        }
    }
    Ok(layouts)
}

/// The same for a target, under its present path and the one that it was renamed from.
pub fn target_layouts(repo: &Repo, target: &Target) -> Result<Vec<Files>> {
    let mut all = layouts(repo, &target.id.stack, target.stack.as_deref())?;
    if let Some(path) = &target.renamed_from {
        all.extend(layouts(repo, path, target.stack.as_deref())?);
    }
    Ok(all)
}

/// The rows that the target would have in the tables that its stack is leaving. A workspace may be in one of those
/// and not in the ledger. A table is believed unless the row that leads to it turns out to be a stranger's.
pub fn rows_beside(repo: &Repo, target: &Target) -> Result<Vec<Address>> {
    let (ledger, mut rows) = (repo.ledger.saved()?, Vec::new());
    let paths = [&target.id.stack].into_iter().chain(&target.renamed_from);
    for (id, _) in paths.flat_map(|path| ledger::of_stack(&ledger, path)) {
        let mut sibling = target.clone();
        sibling.id = StateId::new(&target.id.stack, &id.workspace);
        sibling.address = target.address.in_workspace(&id.workspace);
        let Some(entry) = recorded::entry(repo, &sibling)? else {
            continue;
        };
        let open = entry
            .formerly
            .iter()
            .filter(|former| !former.retired)
            .map(|former| &former.address);
        for address in open.chain([&entry.address]) {
            if !address.is_remote() || *address == sibling.address {
                continue;
            }
            let found = Reader::new(repo, &sibling).read(address);
            if !found.is_ok_and(|found| {
                found
                    .real()
                    .is_some_and(|state| state.lineage != entry.lineage)
            }) {
                rows.push(address.in_workspace(&target.id.workspace));
            }
        }
    }
    Ok(rows)
}

/// Every address but its own at which the state may have been, whether or not anything is there now.
pub fn addresses(repo: &Repo, target: &Target, retired_too: bool) -> Result<Vec<Address>> {
    let mut layouts = target_layouts(repo, target)?;
    let mut stored = Vec::new();
    match recorded::entry(repo, target)? {
        Some(entry) => {
            stored.push(entry.address);
            for former in entry
                .formerly
                .into_iter()
                .filter(|former| retired_too || !former.retired)
            {
                if !repo.checkout.path(&former.stack).exists() {
                    layouts.push(repo.usual_files(&former.stack));
                }
                stored.push(former.address);
            }
        }
        None => stored = rows_beside(repo, target)?,
    }
    let root = &repo.checkout.root;
    stored.extend(
        layouts
            .iter()
            .map(|files| Address::encrypted(root, &files.of(&target.id.workspace))),
    );
    let mut addresses = Vec::new();
    for address in stored {
        if address != target.address && !addresses.contains(&address) {
            let plaintext = address.plaintext();
            addresses.push(address);
            addresses.extend(plaintext);
        }
    }
    Ok(addresses)
}

/// Reads the former addresses that hold something of this state's.
pub fn leftovers(reader: &mut Reader<'_>, with_remote: bool) -> Result<Vec<Copy>> {
    let (repo, target) = (reader.repo, reader.target);
    let root = &repo.checkout.root;
    let mut addresses = addresses(repo, target, false)?;
    addresses.retain(|address| {
        address
            .file(root)
            .map_or(with_remote, |file| fs::present(&file))
    });
    if addresses.is_empty() {
        return Ok(Vec::new());
    }
    // Through a symbolic link, two paths are one file.
    let real_file = |address: &Address| Some(fs::resolve(&address.file(root)?));
    let mut files: HashSet<_> = target
        .own_addresses()
        .iter()
        .filter_map(real_file)
        .collect();
    let (owners, entry, mut copies) = (repo.owners()?, recorded::entry(repo, target)?, Vec::new());
    for address in addresses {
        let is_repeat = real_file(&address).is_some_and(|file| !files.insert(file))
            || recorded::is_own_row(repo, target, &address).unwrap_or(false);
        let owner = owners.other_owner(repo, target, &address);
        if is_repeat || owner.is_some_and(|(claim, _)| claim > Claim::Usual) {
            continue;
        }
        let copy = Copy {
            role: Role::Leftover,
            found: reader.read(&address),
            address,
        };
        // Anyone may have used a table since, so there the place alone proves nothing.
        let lineages = copy.version().zip(entry.as_ref());
        let is_strangers = copy.address.is_remote()
            && lineages.is_some_and(|(found, entry)| found.lineage != entry.lineage);
        if !is_strangers && !copy.found.as_ref().is_ok_and(|found| found.is_nothing()) {
            copies.push(copy);
        }
    }
    Ok(copies)
}
