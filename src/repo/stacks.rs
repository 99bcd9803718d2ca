//! The stacks of a repository: those that the HCL gives, and the variants that the ledger and the engines' flags add.

use std::path::Path;
use std::sync::Arc;

use indexmap::IndexMap;

use super::Repo;
use crate::engine::{self, BackendRecord};
use crate::env::Engine;
use crate::error::{Result, error};
use crate::fs;
use crate::model::{Address, DEFAULT_WORKSPACE, ServerId, StateId, split_variant};
use crate::pg::Creation;
use crate::records::ledger;
use crate::stack::{BackendConfig, Files, Pg, Stack, backend, locate, select, variant};

/// The stacks that `patterns` name. Values of `-backend-config` in `overrides` pick one state of each folder.
pub fn select(repo: &Repo, patterns: &[String], overrides: &[String]) -> Result<Vec<Arc<Stack>>> {
    let find =
        |patterns: &[String]| select::select(&repo.finder, &repo.checkout.cwd, patterns, true);
    let has_variant = |pattern: &String| split_variant(pattern).1.is_some();
    let (variants, folders): (Vec<_>, Vec<_>) = patterns.iter().cloned().partition(has_variant);
    let mut stacks = Vec::new();
    if variants.is_empty() || !folders.is_empty() {
        for base in find(&folders)? {
            match overridden(repo, &base, overrides)? {
                Some(stack) => stacks.push(stack),
                None => stacks.extend(of_folder(repo, base)?),
            }
        }
    }
    for pattern in &variants {
        for base in find(&[split_variant(pattern).0.into()])? {
            let Some(stack) = variant::named(&base, pattern)? else {
                return Err(error!("no stack matches `{pattern}`")
                    .hint("its folder now has another kind of backend"));
            };
            stacks.push(with_predecessor(repo, &base, stack)?);
        }
    }
    stacks.sort_by(|a, b| a.path.cmp(&b.path));
    stacks.dedup_by(|a, b| a.path == b.path);
    Ok(stacks)
}

/// Without `ask_terragrunt`, a stack that needs it has an unknown backend.
pub fn all(repo: &Repo, ask_terragrunt: bool) -> Result<Vec<Arc<Stack>>> {
    with_variants(
        repo,
        select::below(&repo.finder, &repo.checkout.root, ask_terragrunt)?,
    )
}

/// The stack that holds a folder, else all below it.
pub fn around(repo: &Repo, dir: &Path) -> Result<Vec<Arc<Stack>>> {
    with_variants(repo, select::select(&repo.finder, dir, &[], true)?)
}

fn with_variants(repo: &Repo, bases: Vec<Arc<Stack>>) -> Result<Vec<Arc<Stack>>> {
    let mut stacks = Vec::new();
    for base in bases {
        stacks.extend(of_folder(repo, base)?);
    }
    Ok(stacks)
}

/// The stack that has this path, if there still is one.
pub fn at_path(repo: &Repo, path: &str, ask_terragrunt: bool) -> Result<Option<Arc<Stack>>> {
    let (folder, name) = split_variant(path);
    let folder = repo.finder.folder(&repo.checkout.path(folder))?;
    if !repo.finder.is_stack(&folder) {
        return Ok(None);
    }
    let base = locate::locate(&repo.finder, &folder, ask_terragrunt);
    if name.is_none() {
        return Ok(Some(base));
    }
    Ok(variant::named(&base, path)?.map(Arc::new))
}

/// The stack of `base`'s folder whose workspace lies where `backend` has it.
pub fn at_backend(
    repo: &Repo,
    base: &Stack,
    backend: &BackendConfig,
    workspace: &str,
) -> Result<Arc<Stack>> {
    let root = &repo.checkout.root;
    let backend = with_usual_server(repo, base, backend);
    let address = backend.address(root, workspace);
    for known in recorded_variants(repo, base)? {
        if known.address(root, workspace) == address {
            // Only the caller's settings may have a password.
            let has_login = known.pg().is_some();
            return Ok(Arc::new(if has_login {
                known.with_backend(backend)
            } else {
                known
            }));
        }
    }
    if base.address(root, workspace) == address {
        return Ok(Arc::new(base.clone()));
    }
    with_predecessor(repo, base, variant::at(base, &backend)?)
}

/// An engine's record has the connection string of the day, which may be another name for the stack's server.
fn with_usual_server(repo: &Repo, base: &Stack, backend: &BackendConfig) -> BackendConfig {
    let BackendConfig::Pg(pg) = backend else {
        return backend.clone();
    };
    let usual = base
        .pg()
        .map_or(ServerId::Shared, |usual| usual.server.clone());
    let databases = &repo.databases;
    let identity = |server| databases.server(server).ok()?.identity().ok()?;
    let is_alias = || identity(&usual).is_some_and(|own| Some(own) == identity(&pg.server));
    let mut pg = pg.clone();
    if pg.server != usual && (databases.label(&pg.server) == databases.label(&usual) || is_alias())
    {
        pg.server = usual;
    }
    BackendConfig::Pg(pg)
}

/// Every state of a folder. The HCL's own is left out where only its variants are in use.
fn of_folder(repo: &Repo, base: Arc<Stack>) -> Result<Vec<Arc<Stack>>> {
    // A ledger that cannot be read is reported with each state.
    let Ok(ledger) = repo.ledger.about(&base.path) else {
        return Ok(vec![base]);
    };
    let recorded = ledger.get(&StateId::new(&base.path, DEFAULT_WORKSPACE));
    if let Some(entry) = recorded
        && base.is_unknown()
        && !base.dir.exists()
    {
        return Ok(vec![Arc::new(
            base.with_backend(backend_at(repo, &entry.address)),
        )]);
    }
    let mut found = Vec::from_iter(recorded_variants(repo, &base)?.into_iter().map(Arc::new));
    found.extend(initialised(repo, &base)?);
    // The variable is for one folder at a time, and may name a file that only some have.
    found.extend(overridden(repo, &base, &engine::init_overrides()).unwrap_or_default());
    let mut stacks = IndexMap::new();
    for stack in found {
        stacks.entry(stack.path.clone()).or_insert(stack);
    }
    let is_replaced = stacks
        .values()
        .any(|stack| stack.replaces.as_ref() == Some(&base.path));
    let has_state = || {
        ledger::of_stack(&ledger, &base.path).next().is_some()
            || base.files().is_some_and(Files::exist)
    };
    if stacks.is_empty() || !is_replaced && has_state() {
        stacks.insert(base.path.clone(), base);
    }
    stacks.sort_keys();
    Ok(stacks.into_values().collect())
}

fn recorded_variants(repo: &Repo, base: &Stack) -> Result<Vec<Stack>> {
    let (ledger, mut stacks) = (repo.ledger.about(&base.path)?, Vec::new());
    for (id, _) in ledger::of_variants(&ledger, &base.path) {
        stacks.extend(variant::named(base, &id.stack)?);
    }
    Ok(stacks)
}

/// The variant that the last `init` in a plain root module has selected.
fn initialised(repo: &Repo, base: &Stack) -> Result<Option<Arc<Stack>>> {
    if base.cache.is_some() {
        return Ok(None);
    }
    let Some(record) = BackendRecord::of_folder(&base.dir).filter(|record| record.has_overrides)
    else {
        return Ok(None);
    };
    let backend = backend::in_dir(&record.block, Engine::usual(), &base.dir)?;
    let has_own_server = matches!(&backend, BackendConfig::Pg(pg) if !pg.server.is_shared());
    // Telling which server that is could take a connection, which a list does not make.
    if !backend.is_like(&base.backend) || has_own_server {
        return Ok(None);
    }
    at_backend(repo, base, &backend, DEFAULT_WORKSPACE).map(Some)
}

fn overridden(repo: &Repo, base: &Stack, values: &[String]) -> Result<Option<Arc<Stack>>> {
    let (Some(block), false) = (backend::block_of(&base.backend), values.is_empty()) else {
        return Ok(None);
    };
    let settings = backend::overrides(&repo.finder.loader, &base.dir, values)?;
    let backend = variant::overridden(base, &block.kind, &settings)?;
    at_backend(repo, base, &backend, DEFAULT_WORKSPACE).map(Some)
}

/// A variant that the ledger lacks takes over the folder's state that the HCL no longer leads to, if there is just one.
fn with_predecessor(repo: &Repo, base: &Stack, mut stack: Stack) -> Result<Arc<Stack>> {
    let ledger = repo.ledger.about(&base.path)?;
    if stack.variant().is_none() || ledger::of_stack(&ledger, &stack.path).next().is_some() {
        return Ok(Arc::new(stack));
    }
    let mut leaving = Vec::new();
    for (id, entry) in ledger::of_folder(&ledger, &base.path) {
        let is_leaving = match split_variant(&id.stack).1 {
            Some(_) => variant::named(base, &id.stack)?.is_none(),
            None => base
                .address(&repo.checkout.root, &id.workspace)
                .is_some_and(|own| own != entry.address),
        };
        if is_leaving && !leaving.contains(&id.stack) {
            leaving.push(id.stack.clone());
        }
    }
    // A local state that was never encrypted has no entry.
    if base.pg().is_some()
        && leaving.is_empty()
        && ledger::of_stack(&ledger, &base.path).next().is_none()
    {
        leaving.push(base.path.clone());
    }
    if leaving.len() == 1 {
        stack.replaces = leaving.pop();
    }
    Ok(Arc::new(stack))
}

/// The backend of a unit that cannot be evaluated until it is generated, by where its state is.
fn backend_at(repo: &Repo, address: &Address) -> BackendConfig {
    let Some(row) = address.as_row() else {
        let path = address.path().unwrap_or("".as_ref());
        return BackendConfig::Local(Files::beside(fs::clean(&repo.checkout.root.join(path))));
    };
    BackendConfig::Pg(Pg {
        server: row.server.clone(),
        table: row.table.clone(),
        creation: Creation::of_all(&row.table),
    })
}
