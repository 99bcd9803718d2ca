//! Ledger entries, files and rows that no stack claims.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::Job;
use super::report::Orphan;
use crate::error::Result;
use crate::fs;
use crate::pg::{Server, Table};
use crate::stack::{Backend, Pg, Stack};
use crate::store::{Location, Origin, Repo, table_of};

/// The ledger's stacks that are gone. One that is only excluded is still there.
pub(super) fn in_ledger(job: &Job<'_>) -> Vec<String> {
    let live: HashSet<_> = job.stacks.iter().map(|stack| &stack.path).collect();
    let gone = |path: &&String| {
        !live.contains(path) && !job.repo.finder.is_excluded(&job.repo.root.join(path))
    };
    job.repo
        .ledger
        .saved()
        .unwrap_or_default()
        .keys()
        .filter(gone)
        .cloned()
        .collect()
}

pub(super) fn cure(name: &str) -> String {
    let name = shell_words::quote(name);
    format!(
        "pull first; after a rename run `tgstate migrate NEW_STACK --from {name}`; if it is gone for good, `tgstate retire {name}`"
    )
}

/// A server, one of its stacks, and the tables that none of them has.
type Unclaimed<'a> = (Arc<Server>, &'a Stack, Result<Vec<Table>>);

pub(super) fn unclaimed_tables<'a>(job: &'a Job<'_>) -> Vec<Unclaimed<'a>> {
    let mut servers: BTreeMap<String, (_, _, HashSet<Table>)> = BTreeMap::new();
    for stack in &job.stacks {
        if let (Backend::Pg(pg), Ok(server)) = (&stack.backend, job.repo.server(stack)) {
            servers
                .entry(server.info.label())
                .or_insert_with(|| (server, stack, HashSet::new()))
                .2
                .insert(table_of(pg));
        }
    }
    // With every stack back in Tier 0, rows may still be left in the usual database.
    if let (true, Ok(server), Some(stack)) = (
        servers.is_empty(),
        job.repo.default_server(),
        job.stacks.first(),
    ) {
        servers.insert(String::new(), (server, stack, HashSet::new()));
    }
    let unclaimed = |(server, stack, claimed): (Arc<Server>, _, HashSet<Table>)| {
        let tables = server.tables().map(|tables| {
            tables
                .into_iter()
                .filter(|table| !claimed.contains(table))
                .collect()
        });
        (server, stack, tables)
    };
    servers.into_values().map(unclaimed).collect()
}

/// A stand-in for the stack of an unclaimed table. It lies beside a real one, to get the same recipients and server.
pub(super) fn stand_in(repo: &Repo, table: &Table, beside: Option<&Stack>) -> Stack {
    let parent = beside
        .and_then(|stack| Path::new(&stack.path).parent())
        .unwrap_or(Path::new(""));
    let conn_str = beside.and_then(|stack| {
        if let Backend::Pg(pg) = &stack.backend {
            pg.conn_str.clone()
        } else {
            None
        }
    });
    let (schema, name) = (table.schema.clone(), table.name.clone());
    let index = Some(format!("{name}_by_name"));
    let backend = Backend::Pg(Pg {
        conn_str,
        schema,
        table: name,
        index,
        create_schema: true,
        create_table: true,
    });
    Stack {
        backend,
        ..Stack::gone(
            &repo.root,
            &parent
                .join(Origin::name_of(table).replace('/', "_"))
                .to_string_lossy(),
        )
    }
}

/// What cannot be reached is left out; the stacks' own lines say why.
pub(super) fn find(job: &Job<'_>) -> Vec<Orphan> {
    let (repo, ledger) = (job.repo, job.repo.ledger.saved().unwrap_or_default());
    let orphan = |kind, name: String| Orphan {
        kind,
        hint: cure(&name),
        name,
    };
    let mut orphans: Vec<_> = in_ledger(job)
        .into_iter()
        .map(|path| orphan("ledger", path))
        .collect();
    let recorded: Vec<&Location> = ledger
        .values()
        .flat_map(|all| all.values())
        .map(|entry| &entry.location)
        .collect();
    let owner = |location: &Location| {
        ledger
            .iter()
            .find(|(_, all)| all.values().any(|entry| entry.location == *location))
            .map(|(path, _)| path)
    };
    // What the ledger ties to a stack is cured through that stack, or is already shown as its leftover.
    let mut add = |kind, name: String, location: Location| match recorded
        .contains(&&location)
        .then(|| owner(&location))
        .flatten()
    {
        Some(path) if job.stacks.iter().any(|stack| stack.path == *path) => {}
        Some(path) => orphans.push(Orphan {
            kind,
            name,
            hint: cure(path),
        }),
        None => orphans.push(orphan(kind, name)),
    };

    let layouts = job.stacks.iter().flat_map(|stack| {
        repo.layouts(stack)
            .unwrap_or_default()
            .into_iter()
            .chain([repo.files(stack)])
    });
    let claimed: HashSet<_> = layouts
        .flat_map(|files| [files.path, files.workspace_dir])
        .map(|path| fs::resolve(&path))
        .collect();
    let _ = repo.finder.walk(&repo.root, &mut |dir, entries| {
        let is_backup = entries
            .iter()
            .any(|entry| fs::name(entry) == "manifest.json");
        for file in entries.iter().filter(|_| !repo.finder.is_excluded(dir)) {
            let plaintext = file.with_file_name(fs::name(file).trim_end_matches(".enc"));
            let is_state =
                fs::name(&plaintext).ends_with(".tfstate") && fs::name(file) != "errored.tfstate";
            if is_state
                && !plaintext
                    .ancestors()
                    .take(3)
                    .any(|path| claimed.contains(path))
            {
                add(
                    "file",
                    repo.show(file),
                    Location::Local {
                        path: repo.show(&plaintext),
                    },
                );
            }
        }
        !is_backup
    });
    for (server, _, tables) in unclaimed_tables(job) {
        for table in tables
            .unwrap_or_default()
            .into_iter()
            .filter(|table| server.names(table).is_ok_and(|names| !names.is_empty()))
        {
            add(
                "row",
                Origin::name_of(&table),
                Location::Pg {
                    schema: table.schema,
                    table: table.name,
                },
            );
        }
    }
    orphans
}
