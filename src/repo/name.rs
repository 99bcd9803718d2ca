//! A state that has no stack, as the user names it.

use std::path::{Path, PathBuf};

use indexmap::IndexSet;

use super::{Listing, Repo, former, orphans, selection};
use crate::error::Result;
use crate::fs;
use crate::model::{Address, DEFAULT_WORKSPACE, ServerId, StateId};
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
        let is_state = text.trim_end_matches(".enc").ends_with(".tfstate");
        if let Some(file) = paths
            .iter()
            .find(|path| path.is_file())
            .or(is_state.then_some(&paths[0]))
        {
            return Ok(Self::File(
                file.with_file_name(fs::name(file).trim_end_matches(".enc")),
            ));
        }
        let ledger = repo.ledger.saved()?;
        let recorded: IndexSet<_> = ledger.keys().map(|id| id.stack.clone()).collect();
        let paths = paths.map(|path| fs::relative(root, &path));
        let by_name: Vec<_> = recorded
            .iter()
            .filter(|path| Path::new(path).ends_with(text))
            .collect();
        let path = match (
            paths.iter().find(|path| recorded.contains(*path)),
            &by_name[..],
        ) {
            (Some(path), _) | (None, &[path]) => path,
            _ => &paths[0],
        };
        Ok(Self::Stack(path.clone()))
    }

    /// What `parse` reads as this address.
    pub fn of(repo: &Repo, address: &Address) -> Result<String> {
        let Some(row) = address.as_row() else {
            return Ok(address.to_string());
        };
        let mut name = format!("pg:{}", row.table.schema);
        if row.table.name != "states" || row.table.schema.contains(':') {
            name += &format!(":{}", row.table.name);
        }
        let label = repo.databases.label(&row.server);
        if orphans::servers(repo)?
            .first()
            .is_some_and(|(first, _)| repo.databases.label(first) != label)
        {
            name += &format!("@{label}");
        }
        Ok(name)
    }

    /// The target for a row that no stack claims. Its path lies beside a real stack's, to get the same recipients.
    pub fn stand_in(repo: &Repo, address: &Address) -> Result<Target> {
        let servers = orphans::servers(repo)?;
        let beside = servers.first().map_or("", |(_, stack)| &stack.path);
        let path = Path::new(beside).with_file_name(Self::of(repo, address)?.replace('/', "_"));
        let workspace = address
            .as_row()
            .map_or(DEFAULT_WORKSPACE, |row| &row.workspace);
        Ok(repo.target_at(
            StateId::new(&path.to_string_lossy(), workspace),
            address.clone(),
        ))
    }

    /// A target for the one workspace, or else for each that is known.
    pub fn targets(
        &self,
        repo: &Repo,
        workspace: Option<&str>,
        listing: Listing,
    ) -> Result<Vec<Target>> {
        let names = match workspace {
            Some(name) => IndexSet::from([name.into()]),
            None => selection::workspaces(repo, &self.target(repo, DEFAULT_WORKSPACE)?, listing)?,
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
        let usual = Address::encrypted(root, &repo.usual_files(&id.stack).of(workspace));
        let recorded = repo.ledger.entry(&id)?.map(|entry| entry.address);
        let beside = former::rows_beside(repo, &repo.target_at(id.clone(), usual.clone()))?.pop();
        let retired = repo
            .last_writes
            .get(&id)?
            .filter(|last| last.retired)
            .map(|last| last.address);
        Ok(repo.target_at(id, recorded.or(beside).or(retired).unwrap_or(usual)))
    }
}

fn parse_table(repo: &Repo, text: &str, server: Option<&ServerId>) -> Result<Address> {
    let servers: Vec<_> = orphans::servers(repo)?
        .into_iter()
        .map(|(server, _)| server)
        .collect();
    let named = servers
        .iter()
        .chain([&ServerId::Shared])
        .find_map(|server| {
            let names = text.strip_suffix(&format!("@{}", repo.databases.label(server)))?;
            Some((names, server))
        });
    let (names, server) = named.unwrap_or((
        text,
        server.or(servers.first()).unwrap_or(&ServerId::Shared),
    ));
    let (schema, name) = names.rsplit_once(':').unwrap_or((names, "states"));
    Ok(Address::row(
        server,
        &Table {
            schema: schema.into(),
            name: name.into(),
        },
        DEFAULT_WORKSPACE,
    ))
}
