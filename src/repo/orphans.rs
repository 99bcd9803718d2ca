//! Ledger entries, files and rows that no stack claims.

use std::collections::HashSet;
use std::sync::Arc;

use super::report::{Orphan, OrphanKind};
use super::{Claim, Reader, Repo, StateName, former, history};
use crate::error::Result;
use crate::fs;
use crate::model::{Address, DEFAULT_WORKSPACE, ServerId, StateId, Stranded, Version};
use crate::pg::Table;
use crate::records::{Manifest, ledger};
use crate::stack::{Stack, Target};

pub fn hint(name: &str) -> String {
    let name = shell_words::quote(name);
    format!(
        "pull first; after a rename run `tgstate migrate NEW_STACK --from {name}`; if it is gone for good, `tgstate retire {name}`"
    )
}

/// The stacks that are gone while their states still manage something, or may.
pub fn stranded(repo: &Repo) -> Result<Arc<[String]>> {
    let find = || {
        let ledger = repo.ledger.saved()?;
        let manages_something = |path: &&String| {
            ledger::of_stack(&ledger, path).any(|(id, entry)| {
                let last = last_version(repo, &repo.target_at(id.clone(), entry.address.clone()));
                last.is_none_or(|last| {
                    last.has_objects()
                        || last
                            .lineage_serial()
                            .check_at_least(&entry.lowest())
                            .is_err()
                })
            })
        };
        Ok(repo
            .owners()?
            .gone
            .iter()
            .filter(manages_something)
            .cloned()
            .collect())
    };
    repo.known.stranded.get_or_init(find).clone()
}

/// A file may have gone with its stack's folder, and then this clone or git still has it.
fn last_version(repo: &Repo, target: &Target) -> Option<Version> {
    let mut reader = Reader::new(repo, target);
    let present = [reader.stored().ok()?, reader.plaintext().ok()?];
    let mut versions: Vec<_> = present
        .iter()
        .filter_map(|found| found.version().cloned())
        .collect();
    if versions.is_empty() && !target.address.is_remote() {
        let (committed, _) = history(repo, target, false).ok()?;
        versions.extend(committed.first().and_then(|last| (last.load)("").ok()));
        versions.extend(
            repo.stores(target)
                .base(&target.plaintext)
                .version(&repo.encryption),
        );
    }
    versions.into_iter().max_by_key(|version| version.serial)
}

/// A stack with no state, beside a state with no stack, may be a rename.
pub fn stranded_beside(repo: &Repo, stack: &str) -> Result<Option<Stranded>> {
    let (paths, unrecorded) = (stranded(repo)?, &repo.owners()?.unrecorded);
    if paths.is_empty() || !unrecorded.iter().any(|path| path == stack) {
        return Ok(None);
    }
    let likely = former_path(stack, &paths, unrecorded).cloned();
    Ok(Some(Stranded { paths, likely }))
}

/// The old path that a stack evidently had: there is no other pair, or each is the other's best match.
fn former_path<'a>(stack: &str, old: &'a [String], new: &[String]) -> Option<&'a String> {
    if let ([only], [_]) = (old, new) {
        return Some(only);
    }
    best_match(stack, old).filter(|old| best_match(old, new).is_some_and(|new| new == stack))
}

/// The one path that ends in more of the same folders than any other.
fn best_match<'a>(path: &str, among: &'a [String]) -> Option<&'a String> {
    let score = |other: &String| {
        path.rsplit('/')
            .zip(other.rsplit('/'))
            .take_while(|(a, b)| a == b)
            .count()
    };
    let top = among.iter().map(score).max().filter(|top| *top > 0)?;
    let mut best = among.iter().filter(|other| score(other) == top);
    let first = best.next();
    if best.next().is_some() { None } else { first }
}

/// Each database in use with one of its stacks. The first is the one that `pg:SCHEMA` means.
pub fn servers(repo: &Repo) -> Result<Vec<(ServerId, Arc<Stack>)>> {
    let stacks = &repo.owners()?.stacks;
    let mut servers: Vec<_> = stacks
        .values()
        .filter_map(|stack| Some((stack.pg()?.server.clone(), stack.clone())))
        .collect();
    servers.sort_by_key(|(server, _)| !server.is_shared());
    let mut labels = HashSet::new();
    servers.retain(|(server, _)| labels.insert(repo.databases.label(server)));
    // With every stack back in Tier 0, rows may still be left in the usual database.
    if servers.is_empty() && repo.databases.server(&ServerId::Shared).is_ok() {
        servers.extend(
            stacks
                .values()
                .next()
                .map(|stack| (ServerId::Shared, stack.clone())),
        );
    }
    Ok(servers)
}

/// The default workspace of each table on a server that no stack's HCL names.
pub fn unclaimed_tables(repo: &Repo, server: &ServerId) -> Result<Vec<Target>> {
    let owners = repo.owners()?;
    let stand_in =
        |table: &Table| StateName::stand_in(repo, &Address::row(server, table, DEFAULT_WORKSPACE));
    let tables = repo.databases.server(server)?.tables()?;
    let is_free = |table: &&Table| {
        let target = repo.target_at(
            StateId::new("", DEFAULT_WORKSPACE),
            Address::row(server, table, DEFAULT_WORKSPACE),
        );
        !matches!(
            owners.other_owner(repo, &target, &target.address),
            Some((Claim::Own, _))
        )
    };
    tables.iter().filter(is_free).map(stand_in).collect()
}

/// What cannot be reached is left out; the stacks' own lines say why.
pub fn list(repo: &Repo) -> Result<Vec<Orphan>> {
    let (ledger, gone) = (repo.ledger.saved()?, &repo.owners()?.gone);
    let mut orphans = Vec::new();
    let mut add = |kind, name: String, address: Option<&Address>| {
        // What the ledger ties to a stack is dealt with through that stack.
        let recorded = ledger
            .iter()
            .find(|(_, entry)| Some(&entry.address.in_workspace(DEFAULT_WORKSPACE)) == address);
        match recorded {
            Some((id, _)) if !gone.contains(&id.stack) => {}
            Some((id, _)) => orphans.push(Orphan {
                kind,
                name,
                hint: hint(&id.stack),
            }),
            None => orphans.push(Orphan {
                kind,
                hint: hint(&name),
                name,
            }),
        }
    };
    gone.iter()
        .for_each(|path| add(OrphanKind::Ledger, path.clone(), None));
    for (file, address) in unclaimed_files(repo)? {
        add(OrphanKind::File, file, Some(&address));
    }
    for (server, _) in servers(repo)? {
        for target in unclaimed_tables(repo, &server).unwrap_or_default() {
            if repo
                .backend(&target, &target.address)
                .workspaces()
                .is_ok_and(|names| !names.is_empty())
            {
                add(
                    OrphanKind::Row,
                    StateName::of(repo, &target.address)?,
                    Some(&target.address),
                );
            }
        }
    }
    Ok(orphans)
}

fn unclaimed_files(repo: &Repo) -> Result<Vec<(String, Address)>> {
    let mut claimed = HashSet::new();
    for stack in repo.owners()?.stacks.values() {
        for files in former::layouts(repo, &stack.path, Some(stack))?
            .iter()
            .chain(stack.files())
        {
            claimed.extend(
                [&files.path, &files.workspace_dir].map(|path| repo.known.links.resolve(path)),
            );
        }
    }
    let (root, mut found) = (&repo.checkout.root, Vec::new());
    repo.finder.walk(root, &mut |dir, entries| {
        for file in entries {
            let plaintext = file.with_file_name(fs::name(file).trim_end_matches(".enc"));
            let is_state =
                fs::name(&plaintext).ends_with(".tfstate") && fs::name(file) != "errored.tfstate";
            if is_state
                && !plaintext
                    .ancestors()
                    .take(3)
                    .any(|path| claimed.contains(path))
                && !repo.finder.is_excluded(dir)
            {
                found.push((
                    repo.checkout.show(file),
                    Address::encrypted(root, &plaintext),
                ));
            }
        }
        !entries
            .iter()
            .any(|entry| fs::name(entry) == Manifest::FILE)
    })?;
    Ok(found)
}

#[cfg(test)]
#[test]
fn a_former_path_is_picked_only_where_it_is_evident() {
    for (stack, old, new, expected) in [
        ("cache", "redis", "cache", Some("redis")),
        ("cache", "redis", "cache web", None),
        ("eu/db", "app db", "eu/app eu/db", Some("db")),
        ("web", "db", "eu/db web", None),
        (
            "live/eu/vpc",
            "eu/vpc us/vpc",
            "live/eu/vpc live/us/vpc",
            Some("eu/vpc"),
        ),
        ("eu/vpc", "vpc", "eu/vpc us/vpc", None),
    ] {
        let [old, new] = [old, new].map(|paths| Vec::from_iter(paths.split(' ').map(String::from)));
        assert_eq!(former_path(stack, &old, &new).map(String::as_str), expected);
    }
}
