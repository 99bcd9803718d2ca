//! Ledger entries, files and rows that no stack claims.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::former::{self, Reach};
use super::report::{Orphan, OrphanKind};
use super::{Reader, Repo, StateName, history};
use crate::error::Result;
use crate::fs;
use crate::model::{
    Address, DEFAULT_WORKSPACE, Found, ServerId, StateId, Stranded, Version, split_variant,
};
use crate::pg::schema;
use crate::records::{Manifest, ledger};
use crate::stack::{Stack, Target};

/// `flags` follow the name in both commands.
pub fn hint(name: &str, flags: &str) -> String {
    let name = shell_words::quote(name).into_owned() + flags;
    format!(
        "pull first; after a rename run `tgstate migrate NEW_STACK --from {name}`; if it is gone for good, `tgstate retire {name}`"
    )
}

/// The stacks that are gone while their states still manage something, or may.
pub fn stranded(repo: &Repo) -> Result<Arc<[String]>> {
    let manages_something = |(id, entry): (&StateId, &ledger::Entry)| {
        let last = last_version(repo, &repo.target_at(id.clone(), entry.address.clone()));
        let is_current = |last: &Version| last.lineage_serial().check_at_least(&entry.lowest());
        last.is_none_or(|last| last.has_objects() || is_current(&last).is_err())
    };
    let find = || {
        let (ledger, mut gone) = (repo.ledger.saved()?, repo.owners()?.gone.clone());
        gone.retain(|path| ledger::of_stack(&ledger, path).any(manages_something));
        gone.extend(unrecorded_paths(repo)?);
        Ok(gone.into_iter().collect())
    };
    repo.known.stranded.get_or_init(find).clone()
}

/// The paths that are no stacks and have no entry, while an encrypted state with resources lies where theirs would.
fn unrecorded_paths(repo: &Repo) -> Result<Vec<String>> {
    let (checkout, mut paths) = (&repo.checkout, Vec::new());
    let Some((before, after)) = repo.config.around_local_state() else {
        return Ok(paths);
    };
    let (top, after) = (checkout.path(&before), after + ".enc");
    if top == checkout.root || !top.is_dir() {
        return Ok(paths);
    }
    repo.finder.walk(&top, &mut |_, entries| {
        let path_of = |file: &PathBuf| {
            Some(
                checkout
                    .show(file)
                    .strip_prefix(&before)?
                    .strip_suffix(&after)?
                    .to_owned(),
            )
        };
        paths.extend(
            entries
                .iter()
                .filter_map(path_of)
                .filter(|path| !checkout.path(path).exists()),
        );
        true
    })?;
    if paths.is_empty() {
        return Ok(paths);
    }
    let (ledger, unclaimed) = (repo.ledger.saved()?, unclaimed_files(repo)?);
    let is_unknown = |state: Version| {
        state.has_objects() && ledger.values().all(|it| it.lineage != state.lineage)
    };
    paths.retain(|path| {
        let file = format!("{before}{path}{after}");
        unclaimed.iter().any(|(name, _)| *name == file)
            && checkout.leaves_out(&checkout.path(path)) == Ok(false)
            && repo
                .encryption
                .open_file(&checkout.path(&file))
                .is_ok_and(is_unknown)
    });
    Ok(paths)
}

/// A file may have gone with its stack's folder, and then this clone or git still has it.
pub(super) fn last_version(repo: &Repo, target: &Target) -> Option<Version> {
    let mut reader = Reader::unlocked(repo, target);
    let present = [reader.stored().ok()?, reader.plaintext().ok()?];
    let mut versions: Vec<_> = present.iter().filter_map(Found::version).cloned().collect();
    if versions.is_empty() && !target.address.is_remote() {
        let (committed, _) = history(repo, target, Reach::Files).ok()?;
        versions.extend(committed.first().and_then(|last| (last.load)("").ok()));
        versions.extend(repo.base_version(target));
    }
    versions.into_iter().max_by_key(|version| version.serial)
}

/// A stack with no state, beside a state with no stack, may be a rename.
pub fn stranded_beside(repo: &Repo, stack: &str) -> Result<Option<Stranded>> {
    let (paths, unrecorded) = (stranded(repo)?, &repo.owners()?.unrecorded);
    // A variant may be known only to the call that selects it.
    let is_new =
        split_variant(stack).1.is_some() || unrecorded.binary_search(&stack.into()).is_ok();
    if paths.is_empty() || !is_new {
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
        let folders = path.rsplit('/').zip(other.rsplit('/'));
        folders.take_while(|(a, b)| a == b).count()
    };
    let top = among.iter().map(score).max().filter(|top| *top > 0)?;
    let mut best = among.iter().filter(|other| score(other) == top);
    let first = best.next();
    if best.next().is_some() { None } else { first }
}

/// Each database in use with one of its stacks. The first is the one that `pg:SCHEMA` means.
pub fn servers(repo: &Repo) -> Result<&[(ServerId, Arc<Stack>)]> {
    let stacks = &repo.owners()?.stacks;
    Ok(repo.known.servers.get_or_init(|| {
        let with_server = |stack: &Arc<Stack>| Some((stack.pg()?.server.clone(), stack.clone()));
        let mut servers: Vec<_> = stacks.values().filter_map(with_server).collect();
        servers.sort_by_key(|(server, _)| !server.is_shared());
        let mut labels = HashSet::new();
        servers.retain(|(server, _)| labels.insert(repo.databases.label(server)));
        // With every stack back in Tier 0, rows may still be left in the usual database.
        if servers.is_empty() && repo.databases.server(&ServerId::Shared).is_ok() {
            let any = stacks.values().next();
            servers.extend(any.map(|stack| (ServerId::Shared, stack.clone())));
        }
        servers
    }))
}

/// The default workspace of each table on a server that no stack's HCL names.
pub fn unclaimed_tables(repo: &Repo, server: &ServerId) -> Result<Vec<Target>> {
    let mut targets = Vec::new();
    for table in schema::tables(&*repo.databases.server(server)?)? {
        let target = StateName::stand_in(repo, &Address::row(server, &table, DEFAULT_WORKSPACE))?;
        if repo.owners()?.sharing(repo, &target).is_none() {
            targets.push(target);
        }
    }
    Ok(targets)
}

/// What cannot be reached is left out; the stacks' own lines say why.
pub fn list(repo: &Repo) -> Result<Vec<Orphan>> {
    let (ledger, gone) = (repo.ledger.saved()?, &repo.owners()?.gone);
    let place = |address: &Address| address.in_workspace(DEFAULT_WORKSPACE).to_string();
    let places = ledger.iter().map(|(id, entry)| (place(&entry.address), id));
    let recorded: HashMap<_, _> = places.collect();
    let mut orphans = Vec::new();
    let mut add = |kind, name: String, address: Option<&Address>| {
        // What the ledger ties to a stack is dealt with through that stack.
        let hint = match address.and_then(|address| recorded.get(&place(address))) {
            Some(id) if !gone.contains(&id.stack) => return,
            Some(id) => hint(&id.stack, ""),
            None => hint(&name, &workspace_flag(&name).unwrap_or_default()),
        };
        orphans.push(Orphan { kind, name, hint });
    };
    for path in gone {
        add(OrphanKind::Ledger, path.clone(), None);
    }
    for (file, address) in unclaimed_files(repo)? {
        add(OrphanKind::File, file, Some(&address));
    }
    for (server, _) in servers(repo)? {
        for target in unclaimed_tables(repo, server).unwrap_or_default() {
            let address = &target.address;
            let rows = repo.backend(&target, address).workspaces();
            if rows.is_ok_and(|rows| !rows.is_empty()) {
                let name = StateName::of(repo, address)?;
                add(OrphanKind::Row, name, Some(address));
            }
        }
    }
    Ok(orphans)
}

/// For a file that lies where the engines keep a named workspace.
fn workspace_flag(file: &str) -> Option<String> {
    let (workspace, _) = file.split_once(".tfstate.d/")?.1.split_once('/')?;
    Some(format!(" --workspace {}", shell_words::quote(workspace)))
}

fn unclaimed_files(repo: &Repo) -> Result<Vec<(String, Address)>> {
    let (ledger, mut claimed) = (repo.ledger.saved()?, HashSet::new());
    for stack in repo.owners()?.stacks.values() {
        let mut layouts = former::layouts(repo, &stack.path, Some(stack))?;
        layouts
            .extend(ledger::formerly(&ledger, &stack.path).map(|it| repo.usual_files(&it.stack)));
        for files in layouts.iter().chain(stack.files()) {
            claimed.insert(repo.known.links.resolve(&files.path));
            claimed.insert(repo.known.links.resolve(&files.workspace_dir));
        }
    }
    let (root, mut found) = (&repo.checkout.root, Vec::new());
    let is_claimed = |file: &Path| file.ancestors().take(3).any(|path| claimed.contains(path));
    repo.finder.walk(root, &mut |dir, entries| {
        for file in entries {
            let name = fs::name(file).trim_end_matches(".enc");
            let is_state = name.ends_with(".tfstate") && fs::name(file) != "errored.tfstate";
            if is_state && !is_claimed(&dir.join(name)) && !repo.finder.is_excluded(dir) {
                let address = Address::encrypted(root, &dir.join(name));
                found.push((repo.checkout.show(file), address));
            }
        }
        !entries.iter().any(|file| fs::name(file) == Manifest::FILE)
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
        ("x/eu/a", "eu/a us/a", "x/eu/a x/us/a", Some("eu/a")),
        ("eu/vpc", "vpc", "eu/vpc us/vpc", None),
    ] {
        let [old, new] = [old, new].map(|paths| Vec::from_iter(paths.split(' ').map(String::from)));
        assert_eq!(former_path(stack, &old, &new).map(String::as_str), expected);
    }
}
