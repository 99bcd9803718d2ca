//! Which stacks use which rows and files. Two stacks on one state destroy each other's resources.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::Job;
use crate::error::{Result, error};
use crate::pg::Table;
use crate::stack::{Backend, DEFAULT_WORKSPACE, Stack};
use crate::store::{Place, Repo, Slot, table_of};

#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// With the server's label.
    Table(String, Table),
    /// The default workspace's file, or the folder of the others.
    Path(PathBuf),
}

/// By place: the stacks that claim it, and whether it is their home or where `local_state` says that they were.
pub(super) struct Claims(HashMap<Key, Vec<(String, bool)>>);

impl Claims {
    /// Covers the job's stacks, and those of the others that can be evaluated without Terragrunt.
    pub fn of(job: &Job<'_>) -> Result<Self> {
        let repo = job.repo;
        let others = if job.is_whole_repository() {
            Vec::new()
        } else {
            repo.finder.below(&repo.root, false)?
        };
        let others = others.iter().filter(|other| {
            !job.stacks
                .iter()
                .any(|stack| stack.path == other.path && stack.tier().is_some())
        });
        Ok(Self::among(repo, job.stacks.iter().chain(others)))
    }

    pub fn among<'a>(repo: &Repo, stacks: impl Iterator<Item = &'a Stack>) -> Self {
        let mut claims: HashMap<_, Vec<_>> = HashMap::new();
        for stack in stacks.filter(|stack| stack.tier().is_some()) {
            let (files, local) = (repo.files(stack), stack.tier() == Some(0));
            let mut keys = vec![
                (path_key(&files.path), local),
                (path_key(&files.workspace_dir), local),
            ];
            if let Backend::Pg(pg) = &stack.backend {
                keys.push((table_key(repo, stack, table_of(pg)), true));
            }
            keys.into_iter().for_each(|(key, home)| {
                claims
                    .entry(key)
                    .or_default()
                    .push((stack.path.clone(), home))
            });
        }
        Self(claims)
    }

    /// Another stack that claims this place, and whether as its home.
    pub fn rival(&self, slot: &Slot<'_>, place: &Place) -> Option<&(String, bool)> {
        let key = match (place, place.plaintext_path()) {
            (Place::Row(table), _) => table_key(slot.repo, slot.stack, table.clone()),
            (_, path) if slot.workspace == DEFAULT_WORKSPACE => path_key(&path?),
            (_, path) => path_key(path?.ancestors().nth(2)?),
        };
        self.0
            .get(&key)?
            .iter()
            .filter(|(path, _)| *path != slot.stack.path)
            .max_by_key(|(_, home)| *home)
    }

    pub fn check_home(&self, slot: &Slot<'_>) -> Result<()> {
        let home = slot.home();
        if let Place::Row(table) = &home {
            table.check()?;
        }
        let Some((other, _)) = self.rival(slot, &home).filter(|(_, home)| *home) else {
            return Ok(());
        };
        Err(error!(
            "it would share {} with {other}",
            slot.repo.show_place(&home)
        )
        .refused("shared")
        .hint("give each stack its own schema_name or path"))
    }
}

fn path_key(path: &Path) -> Key {
    Key::Path(crate::fs::resolve(path))
}

fn table_key(repo: &Repo, stack: &Stack, table: Table) -> Key {
    Key::Table(
        repo.server(stack)
            .map(|server| server.info.label())
            .unwrap_or_default(),
        table,
    )
}
