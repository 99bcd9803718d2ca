//! Which stacks use which rows and files. Two stacks on one state destroy each other's resources.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use super::{Repo, stacks};
use crate::error::Result;
use crate::fs;
use crate::model::{Address, DEFAULT_WORKSPACE, StateCopy, StateId, split_variant};
use crate::pg::Table;
use crate::records::ledger;
use crate::stack::{BackendConfig, Stack, Target, cache_name};

/// How firmly an address is a stack's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Claim {
    /// `local_state` says that its state was there.
    Usual,
    /// The ledger has its state there, or the file lies in its part of a cache.
    Recorded,
    /// Its HCL says so.
    Own,
}

pub type Owner<'a> = (Claim, &'a str);

/// An address, for all workspaces at once.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// With the server's label.
    Table(String, Table),
    /// The default workspace's file, or the folder of the others.
    Path(PathBuf),
}

#[derive(Default)]
pub struct Owners {
    /// Every stack, by path. One that is not selected and needs Terragrunt has an unknown backend.
    pub stacks: BTreeMap<String, Arc<Stack>>,
    /// The paths in the ledger that are no longer stacks.
    pub gone: BTreeSet<String>,
    /// The stacks with a tier that the ledger does not have, sorted.
    pub unrecorded: Vec<String>,
    claims: HashMap<Key, Vec<(Claim, String)>>,
    /// By the name of its folder in Terragrunt's cache.
    units: HashMap<String, String>,
}

impl Owners {
    pub(super) fn find(repo: &Repo) -> Result<Self> {
        let (mut owners, ledger) = (Self::default(), repo.ledger.saved()?);
        for stack in stacks::all(repo, false)? {
            owners.add_stack(repo, &stack);
            if stack.tier().is_some() && ledger::of_stack(&ledger, &stack.path).next().is_none() {
                owners.unrecorded.push(stack.path.clone());
            }
            owners.stacks.insert(stack.path.clone(), stack);
        }
        owners.unrecorded.sort();
        for (id, entry) in ledger.iter() {
            let claim = match owners.stacks.get(&id.stack).map(|stack| &stack.backend) {
                Some(BackendConfig::Unknown(_)) => Claim::Own,
                None if is_gone(repo, &id.stack)? => {
                    owners.gone.insert(id.stack.clone());
                    continue;
                }
                _ => Claim::Recorded,
            };
            owners.add(repo, id, &entry.address, claim);
        }
        Ok(owners)
    }

    fn add_stack(&mut self, repo: &Repo, stack: &Arc<Stack>) {
        let unit = cache_name(&stack.dir);
        self.units.insert(unit, stack.folder().into());
        // Any other name stands for all the named workspaces.
        for workspace in [DEFAULT_WORKSPACE, "other"] {
            let target = repo.target(stack, workspace);
            let Some(target) = target.filter(|target| !target.is_in_cache()) else {
                continue;
            };
            self.add(repo, &target.id, &target.address, Claim::Own);
            if target.address.is_remote() {
                let usual = Address::encrypted(&repo.checkout.root, &target.plaintext);
                self.add(repo, &target.id, &usual, Claim::Usual);
            }
        }
    }

    fn add(&mut self, repo: &Repo, id: &StateId, address: &Address, claim: Claim) {
        let claims = self.claims.entry(key(repo, id, address)).or_default();
        claims.push((claim, id.stack.clone()));
    }

    /// The firmest claim of another stack on one of the target's addresses.
    pub fn other_owner(&self, repo: &Repo, target: &Target, at: &Address) -> Option<Owner<'_>> {
        let claims = self.claims.get(&key(repo, &target.id, at));
        let claims = claims.into_iter().flatten();
        let folders = at.path().into_iter().flatten();
        let units = folders.filter_map(|name| self.units.get(name.to_str()?));
        // A state in a stack's own folder is that stack's, whatever its HCL says now.
        let depth = if target.id.is_default() { 1 } else { 3 };
        let folder = at.path().and_then(|path| path.ancestors().nth(depth));
        let home = folder.and_then(|folder| self.stacks.get(folder.to_str()?));
        let units = units.chain(home.map(|stack| &stack.path));
        let units = units.filter(|folder| *folder != target.id.folder());
        let all = claims.map(|(claim, stack)| (*claim, stack.as_str()));
        let all = all.chain(units.map(|stack| (Claim::Recorded, stack.as_str())));
        let is_own = |stack: &str| {
            stack == target.id.stack || target.replaces().is_some_and(|old| old == stack)
        };
        all.filter(|(_, stack)| !is_own(stack))
            .max_by_key(|(claim, _)| *claim)
    }

    /// The same for a row that is to be taken or removed, which a stack may reach under another name for its server.
    pub fn true_owner(
        &self,
        repo: &Repo,
        of: &Target,
        it: &StateCopy,
    ) -> Result<Option<Owner<'_>>> {
        let named = self.other_owner(repo, of, &it.address);
        let (None, Some(row), Some(state)) = (named, it.address.as_row(), it.version()) else {
            return Ok(named);
        };
        for (path, stack) in &self.stacks {
            let Some(pg) = stack.pg().filter(|pg| pg.table == row.table) else {
                continue;
            };
            // A stack that is known to have another lineage is not asked, so that its server need not be up.
            let entry = repo.ledger.entry(&StateId::new(path, &row.workspace))?;
            if *path == of.id.stack || entry.is_some_and(|entry| entry.lineage != state.lineage) {
                continue;
            }
            let theirs = Address::row(&pg.server, &pg.table, &row.workspace);
            let is_same = repo.databases.same_row(&theirs, &it.address, of);
            if is_same
                .map_err(|error| error.within(format!("cannot tell whether {path} uses it")))?
            {
                return Ok(Some((Claim::Own, path)));
            }
        }
        Ok(None)
    }

    /// Another stack whose HCL leads to the target's own address.
    pub fn sharing(&self, repo: &Repo, target: &Target) -> Option<String> {
        let (claim, stack) = self.other_owner(repo, target, &target.address)?;
        (claim == Claim::Own).then(|| stack.into())
    }
}

fn key(repo: &Repo, id: &StateId, address: &Address) -> Key {
    if let Some(row) = address.as_row() {
        return Key::Table(repo.databases.label(&row.server), row.table.clone());
    }
    let file = repo.checkout.path(address.path().unwrap_or("".as_ref()));
    let mut path = file.as_path();
    if !id.is_default() {
        path = fs::parent(fs::parent(path));
    }
    Key::Path(repo.known.links.resolve(path))
}

/// A stack that is excluded, hidden or not checked out is still there.
fn is_gone(repo: &Repo, stack: &str) -> Result<bool> {
    let dir = repo.checkout.path(split_variant(stack).0);
    Ok(!repo.finder.is_excluded(&dir)
        && !repo.checkout.leaves_out(&dir)?
        && stacks::at_path(repo, stack, false)?.is_none())
}
