//! The copies that a migration starts from, and which of them is the newest.

use std::cmp::Reverse;
use std::path::Path;

use indexmap::IndexSet;

use super::{Args, Migration};
use crate::error::{Error, Problem, Result, error};
use crate::model::{Address, Role, StateCopy, StateId, Version, refusal, split_variant};
use crate::pg::schema;
use crate::records::ledger;
use crate::repo::former::{self, Reach};
use crate::repo::{Claim, Reader, Repo, Selection, StateName, Strictness, judge, recorded, stacks};
use crate::stack::{Files, Target};
use crate::state::{Relation, Verdict};
use crate::{engine, fs};

/// What to migrate, each part with its `--from`. After a rename, each variant of the old folder goes to its namesake.
pub fn with_variants<'a>(
    selection: Selection<'a>,
    args: &Args,
) -> Result<Vec<(Selection<'a>, Option<String>)>> {
    let (repo, stacks) = (selection.repo, &args.stacks);
    let is_picked = stacks.picks_variant() || !engine::init_overrides().is_empty();
    let from = args
        .from
        .as_ref()
        .map(|text| StateName::parse(repo, text, None))
        .transpose()?;
    let (Some(StateName::Stack(from)), Some(first), false) =
        (from, selection.stacks.first(), is_picked)
    else {
        return Ok(vec![(selection, args.from.clone())]);
    };
    let (ledger, (old_folder, variant)) = (repo.ledger.saved()?, split_variant(&from));
    let old = ledger::of_folder(&ledger, old_folder).map(|(id, _)| &id.stack);
    let old: IndexSet<_> = old
        .filter(|path| variant.is_none() || **path == from)
        .collect();
    if old.iter().all(|path| *path == old_folder)
        || selection.stacks.iter().any(|stack| stack.dir != first.dir)
    {
        return Ok(vec![(selection, args.from.clone())]);
    }
    let mut parts = Vec::new();
    for path in old {
        let new = first.folder().to_owned() + &path[old_folder.len()..];
        let Some(stack) = stacks::at_path(repo, &new, true)? else {
            let hint = format!(
                "run `tgstate migrate {} --from {} --backend-config KEY=VALUE`",
                shell_words::quote(first.folder()),
                shell_words::quote(path)
            );
            return Err(error!(
                "the backend is now of another kind, so nothing says where {path} is to go"
            )
            .hint(hint));
        };
        let mut part = Selection::new(repo, vec![stack]);
        part.workspace.clone_from(&selection.workspace);
        parts.push((part, Some(path.clone())));
    }
    Ok(parts)
}

/// Reads `--from`, and fails unless there is or was such a state.
pub fn parse_from(selection: &Selection<'_>, text: &str) -> Result<StateName> {
    let (repo, stack) = (selection.repo, selection.require_one("--from")?);
    let from = StateName::parse(repo, text, stack.pg().map(|pg| &pg.server))?;
    let has_file = |path: &Path| path.exists() || fs::with_suffix(path, ".enc").exists();
    let exists = match &from {
        StateName::File(path) => has_file(path),
        StateName::Table(address) => {
            let row = address.as_row().ok_or_else(|| no_state_under(text))?;
            let server = repo.databases.server(&row.server)?;
            schema::catalog(&server, &row.table)?.table
        }
        StateName::Stack(path) => {
            let (dir, ledger) = (repo.checkout.path(path), repo.ledger.saved()?);
            if (stack.folder() != path || stack.variant().is_none())
                && stacks::at_path(repo, path, false)?.is_some()
                || repo.checkout.leaves_out(&dir)?
            {
                let error = error!("{path} is still a stack, and its state is its own");
                return Err(error.hint("--from takes the path that a stack had before"));
            }
            let has_files = |files: &Files| has_file(&files.path) || files.workspace_dir.exists();
            let layouts = former::layouts(repo, path, Some(stack))?;
            ledger::of_stack(&ledger, path).next().is_some()
                || ledger::formerly(&ledger, &stack.path).any(|former| former.stack == *path)
                || layouts.iter().any(has_files)
        }
    };
    exists.then_some(from).ok_or_else(|| no_state_under(text))
}

/// The path that the stack had, if `--from` gives it, or the table of a stack that is gone.
pub fn former_path(repo: &Repo, from: &StateName) -> Result<Option<String>> {
    let (ledger, gone) = (repo.ledger.saved()?, &repo.owners()?.gone);
    let mut orphans = ledger.iter().filter(|(id, _)| gone.contains(&id.stack));
    Ok(match from {
        StateName::Stack(path) => Some(path.clone()),
        StateName::Table(row) => {
            let entry = orphans.find(|(id, old)| old.address == row.in_workspace(&id.workspace));
            entry.map(|(id, _)| id.stack.clone())
        }
        StateName::File(_) => None,
    })
}

pub fn no_state_under(name: &str) -> Error {
    error!("no state was found under `{name}`").hint("`tgstate status` lists what no stack claims")
}

/// The workspaces that lie where `--from` points.
pub fn named_workspaces(migration: &Migration<'_>, default: &Target) -> Result<Vec<String>> {
    match &migration.from {
        Some(StateName::Table(address)) => migration.repo.backend(default, address).workspaces(),
        Some(StateName::File(path)) => fs::folder_names(&Files::beside(path.clone()).workspace_dir),
        _ => Ok(Vec::new()),
    }
}

/// The copies at the state's former addresses and at those that `--from` names, the oldest first.
pub fn find(migration: &Migration<'_>, reader: &mut Reader<'_>) -> Result<Vec<StateCopy>> {
    let (repo, target) = (reader.repo, reader.target);
    let mut sources = former::leftovers(reader, Reach::Everywhere)?;
    for address in named_addresses(migration, target)? {
        let is_listed = sources.iter().any(|source| source.address == address);
        if is_listed || recorded::is_own(repo, target, &address)? {
            continue;
        }
        // A file outside the stack's own places is the user's: it is neither locked nor removed.
        sources.push(match address.path() {
            Some(_) => Reader::unlocked(repo, target).copy(Role::Named, address),
            None => reader.copy(Role::Leftover, address),
        });
    }
    for source in &sources {
        check_may_take(migration, target, source)?;
        let found = source.found.clone()?;
        // An engine's own migration leaves an empty plaintext, but nothing leaves an empty `.enc` for a good reason.
        if source.address.is_encrypted() && !migration.args.discard_source {
            found.not_empty()?;
        }
        if source.address.is_remote() && migration.args.discard_source {
            check_discard(reader, source)?;
        }
    }
    sources.retain(|source| !source.is_nothing());
    sources.sort_by_key(|source| source.version().map(|version| version.serial));
    Ok(sources)
}

fn named_addresses(migration: &Migration<'_>, target: &Target) -> Result<Vec<Address>> {
    let (repo, workspace) = (migration.repo, &target.id.workspace);
    let files = |path: &Path| Address::pair(&repo.checkout.root, path).into();
    Ok(match &migration.from {
        Some(StateName::Table(address)) => vec![address.in_workspace(workspace)],
        Some(StateName::File(path)) if migration.selection.workspace.is_some() => files(path),
        Some(StateName::File(path)) => files(&Files::beside(path.clone()).of(workspace)),
        // The former addresses lack the old path's row where the new path has an entry of its own.
        Some(StateName::Stack(path)) if repo.ledger.entry(&target.id)?.is_some() => {
            let entry = repo.ledger.entry(&StateId::new(path, workspace))?;
            Vec::from_iter(entry.map(|old| old.address).filter(Address::is_remote))
        }
        _ => Vec::new(),
    })
}

fn check_may_take(migration: &Migration<'_>, target: &Target, source: &StateCopy) -> Result<()> {
    let (repo, address) = (migration.repo, &source.address);
    match repo.owners()?.true_owner(repo, target, source)? {
        Some((Claim::Usual, other)) if migration.from.is_none() => {
            let error = error!("{address} could as well be the state of {other}");
            Err(error
                .refused(Problem::Shared)
                .hint("use {path} in `local_state`"))
        }
        Some((Claim::Own | Claim::Recorded, other)) => {
            Err(error!("{address} is the state of {other}").refused(Problem::Claimed))
        }
        _ if address.is_remote() && !migration.selection.named => {
            let error =
                error!("the state is in {address}, and leaves it only for a stack that is named");
            let hint = target.id.run("migrate", "");
            Err(error.refused(Problem::Unmigrated).hint(hint))
        }
        _ => Ok(()),
    }
}

/// A row of a lineage that neither the state nor the ledger has may be a stranger's.
fn check_discard(reader: &mut Reader<'_>, source: &StateCopy) -> Result<()> {
    if let Some(row) = source.version().filter(|row| row.has_objects())
        && reader
            .state()?
            .is_some_and(|own| own.lineage != row.lineage)
        && !recorded::is_known(reader.repo, &row.lineage, &source.address)?
    {
        let name = StateName::of(reader.repo, &source.address)?;
        let error = error!("{name} has another lineage, and may be in use elsewhere");
        let hint = format!("if not, run `tgstate retire {}`", shell_words::quote(&name));
        return Err(error.refused(Problem::Claimed).hint(hint));
    }
    Ok(())
}

/// The copy that may replace each of the others. It comes with that verdict as its proof of containing them.
pub fn newest(
    migration: &Migration<'_>,
    target: &Target,
    mut copies: Vec<&Version>,
) -> Result<Version> {
    // Of equal copies the exact one goes first, and then a plaintext, which has the engine's own bytes.
    copies.sort_by_key(|copy| Reverse((copy.serial, !copy.rounded, copy.encrypted.is_none())));
    let objection = |copy: &Version, accept: Option<Verdict>| {
        copies.iter().find_map(|other| {
            let verdict = judge(migration.repo, target, copy, other, Strictness::Usual);
            (verdict.refuses() && accept != Some(verdict)).then(|| refusal(verdict, copy, other))
        })
    };
    let unopposed = |accept| copies.iter().find(|copy| objection(copy, accept).is_none());
    let best = unopposed(None).or_else(|| unopposed(migration.accept));
    let mut newest = Version::clone(best.unwrap_or(&copies[0]));
    if let Some(error) = objection(&newest, migration.accept) {
        let merge = target.id.run("merge", "");
        return Err(error.hint(format!(
            "no copy succeeds the others: {merge}, or move the wrong copy away"
        )));
    }
    copies.retain(|copy| copy.serial < newest.serial);
    for older in copies {
        newest.state.ancestry.prove(older, Relation::Descendant);
    }
    Ok(newest)
}
