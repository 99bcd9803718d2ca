//! A state that has no stack, as the user names it.

use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use super::{Listing, Repo, former, orphans, selection};
use crate::error::Result;
use crate::fs;
use crate::model::{Address, DEFAULT_WORKSPACE, Row, ServerId, StateId, split_variant};
use crate::pg::Table;
use crate::stack::Target;

pub enum StateName {
    /// The path that a stack had.
    Stack(String),
    /// A plaintext's path.
    File(PathBuf),
    /// The default workspace's row.
    Table(Address),
}

impl StateName {
    /// Reads `pg:SCHEMA[:TABLE][@HOST:PORT/DATABASE]`, or the path of a file or of a former stack. A table with no
    /// database is on `server`, else on the first one in use.
    pub fn parse(repo: &Repo, text: &str, server: Option<&ServerId>) -> Result<Self> {
        if let Some(names) = text.strip_prefix("pg:") {
            return parse_table(repo, names, server).map(Self::Table);
        }
        let (root, cwd) = (&repo.checkout.root, &repo.checkout.cwd);
        let paths = [root, cwd].map(|base| fs::resolve(&base.join(text)));
        let is_state =
            text.trim_end_matches(".enc").ends_with(".tfstate") && split_variant(text).1.is_none();
        let existing = paths.iter().find(|path| path.is_file());
        if let Some(file) = existing.or(is_state.then_some(&paths[0])) {
            let name = fs::name(file).trim_end_matches(".enc");
            return Ok(Self::File(file.with_file_name(name)));
        }
        let ledger = repo.ledger.saved()?;
        let mut recorded: IndexSet<_> = ledger.keys().map(|id| &id.stack).collect();
        let paths = paths.map(|path| fs::relative(root, &path));
        let by_path = paths.iter().find(|path| recorded.contains(path));
        recorded.retain(|path| Path::new(path).ends_with(text));
        let by_name = (recorded.len() == 1).then(|| recorded[0]);
        let path = by_path.or(by_name).unwrap_or(&paths[0]);
        Ok(Self::Stack(path.clone()))
    }

    /// What `parse` reads as this address.
    pub fn of(repo: &Repo, address: &Address) -> Result<String> {
        let Some(row) = address.as_row() else {
            return Ok(address.to_string());
        };
        let server = other_server(repo, row)?.map(|label| format!("@{label}"));
        Ok(row.name() + &server.unwrap_or_default())
    }

    /// The target for a row that no stack claims. Its path lies beside a real stack's, to get the same recipients.
    pub fn stand_in(repo: &Repo, address: &Address) -> Result<Target> {
        let servers = orphans::servers(repo)?;
        let beside = servers.first().map_or("", |(_, stack)| &stack.path);
        let path = Path::new(beside).with_file_name(Self::of(repo, address)?.replace('/', "_"));
        let row = address.as_row();
        let workspace = row.map_or(DEFAULT_WORKSPACE, |row| &row.workspace);
        let id = StateId::new(&path.to_string_lossy(), workspace);
        Ok(repo.target_at(id, address.clone()))
    }

    /// A target for the one workspace, or else for each that is known.
    pub fn targets(&self, repo: &Repo, only: Option<&str>, list: Listing) -> Result<Vec<Target>> {
        let names = match only {
            Some(name) => IndexSet::from([name.into()]),
            None => selection::workspaces(repo, &self.target(repo, DEFAULT_WORKSPACE)?, list)?,
        };
        names.iter().map(|name| self.target(repo, name)).collect()
    }

    fn target(&self, repo: &Repo, workspace: &str) -> Result<Target> {
        let root = &repo.checkout.root;
        let id = match self {
            Self::Table(address) => return Self::stand_in(repo, &address.in_workspace(workspace)),
            Self::File(path) => {
                let id = StateId::new(&repo.checkout.show(path), workspace);
                let files = crate::stack::Files::beside(path.clone());
                return Ok(repo.target_at(id, Address::encrypted(root, &files.of(workspace))));
            }
            Self::Stack(path) => StateId::new(path, workspace),
        };
        let usual = repo.usual_address(&id);
        let recorded = repo.ledger.entry(&id)?.map(|entry| entry.address);
        let beside = former::rows_beside(repo, &repo.target_at(id.clone(), usual.clone()))?.pop();
        let retired = repo.last_writes.get(&id)?.filter(|last| last.retired);
        let known = recorded.or(beside).or(retired.map(|last| last.address));
        Ok(repo.target_at(id, known.unwrap_or(usual)))
    }
}

/// The label of a row's server, unless that is the first one in use.
pub fn other_server(repo: &Repo, row: &Row) -> Result<Option<String>> {
    let label = repo.databases.label(&row.server);
    let first = orphans::servers(repo)?.first();
    let is_other = first.is_some_and(|(first, _)| repo.databases.label(first) != label);
    Ok(is_other.then_some(label))
}

fn parse_table(repo: &Repo, text: &str, server: Option<&ServerId>) -> Result<Address> {
    let servers = orphans::servers(repo)?.iter().map(|(server, _)| server);
    let mut servers = servers.chain([&ServerId::Shared]);
    let usual = server.or(servers.clone().next());
    let named = servers.find_map(|server| {
        let names = text.strip_suffix(&format!("@{}", repo.databases.label(server)))?;
        Some((names, server))
    });
    let (names, server) = named.unwrap_or((text, usual.unwrap_or(&ServerId::Shared)));
    let (schema, name) = names.rsplit_once(':').unwrap_or((names, "states"));
    let (schema, name) = (schema.into(), name.into());
    let table = Table { schema, name };
    Ok(Address::row(server, &table, DEFAULT_WORKSPACE))
}
