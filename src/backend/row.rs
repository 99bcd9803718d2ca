//! A row of the pg backend.
//!
//! An open transaction stalls the engines, and keeping a copy may call Vault. So the row is read, judged and kept
//! with no lock, and a change goes through only if the row is still that one under the lock.

#![expect(clippy::disallowed_methods, reason = "rows are changed here alone")]

use std::sync::Arc;

use super::{Backend, HistoryEntry, HistorySource, KeepOld, Stores, Write, changed};
use crate::checkout::short_hash;
use crate::error::{Error, Result};
use crate::model::{Address, Found, Row, Version};
use crate::notice::warning;
use crate::pg::{Catalog, Creation, Keep, Server, Swap, Table, history, locks, rows, schema};

pub(super) struct PostgresRow<'a> {
    stores: Stores<'a>,
    row: Row,
    catalog: Catalog,
}

impl<'a> PostgresRow<'a> {
    pub fn new(stores: Stores<'a>, row: &Row) -> Self {
        Self {
            stores,
            row: row.clone(),
            catalog: Catalog::default(),
        }
    }

    fn address(&self) -> Address {
        Address::Row(self.row.clone())
    }

    fn server(&self) -> Result<Arc<Server>> {
        self.stores.databases.of_row(&self.row, self.stores.target)
    }

    fn wait<T>(&self, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        self.stores.checkout.lock_timeout.wait(attempt)
    }

    fn creation(&self) -> Creation {
        let stack = self.stores.target.stack.as_ref();
        if let Some(pg) = stack.and_then(|stack| stack.pg()) {
            return pg.creation.clone();
        }
        Creation::of_all(&self.row.table)
    }

    fn swap(&self, from: &Found, to: Option<&str>, keep: Keep) -> Result<()> {
        let (server, table, workspace) = (self.server()?, &self.row.table, &self.row.workspace);
        let keep = from.real().map_or(Keep::No, |_| keep);
        let swap = Swap {
            table,
            name: workspace,
            from: from.text(),
            to,
            keep,
        };
        let mut waited = false;
        let swapped = self.wait(|| {
            // Asking is cheaper for everyone than locking the table to find out.
            if std::mem::replace(&mut waited, true)
                && let Some(holder) = locks::holders(&server, table, workspace)?.first()
            {
                let row = format!("the row `{workspace}` of {table}");
                return Err(Error::locked(row, holder));
            }
            rows::swap(&server, &swap, &self.catalog)
        })?;
        if !swapped {
            return Err(changed(&self.address()));
        }
        Ok(())
    }

    /// The live row if `id` is `None`, else a displaced one.
    fn history_entry(&self, server: &Arc<Server>, id: Option<i64>, time: i64) -> HistoryEntry<'a> {
        let (server, row, encryption) = (server.clone(), self.row.clone(), self.stores.encryption);
        let is_own = self.address() == self.stores.target.address;
        let mut name = "pg-".to_owned();
        if !is_own {
            name += &(short_hash(&format!("{}{}", row.table, row.server.label()), 2) + "-");
        }
        let load = move |label: &str| {
            let text = match id {
                Some(id) => history::read_displaced(&server, &row.table, id)?,
                None => rows::read(&server, &row.table, &row.workspace)?.unwrap_or_default(),
            };
            encryption.open(text, label)
        };
        HistoryEntry {
            id: name + &id.map_or("current".into(), |id| id.to_string()),
            source: HistorySource::Postgres,
            time,
            author: None,
            live: is_own && id.is_none(),
            load: Box::new(load),
        }
    }
}

impl<'a> Backend<'a> for PostgresRow<'a> {
    fn read(&mut self, to_write: bool) -> Result<Found> {
        let server = self.server()?;
        if to_write {
            self.catalog = schema::catalog(&server, &self.row.table)?;
            if !self.catalog.table {
                return Ok(Found::Nothing);
            }
        }
        let text = self.wait(|| rows::read(&server, &self.row.table, &self.row.workspace))?;
        self.stores.interpret(&self.address(), text)
    }

    fn holder(&self) -> Result<Option<String>> {
        let (server, row) = (self.server()?, &self.row);
        let holders = locks::holders(&server, &row.table, &row.workspace)?;
        let own = holders.iter().find(|holder| !holder.is_database_wide());
        Ok(own.map(ToString::to_string))
    }

    fn workspaces(&self) -> Result<Vec<String>> {
        self.wait(|| rows::names(&*self.server()?, &self.row.table))
    }

    fn history(&self) -> Result<Vec<HistoryEntry<'a>>> {
        let (server, mut entries) = (self.server()?, Vec::new());
        if self.workspaces()?.contains(&self.row.workspace) {
            entries.push(self.history_entry(&server, None, jiff::Timestamp::now().as_second()));
        }
        let displaced = history::displaced(&server, &self.row.table, &self.row.workspace);
        if let Err(error) = &displaced {
            let id = &self.stores.target.id;
            warning!("{id}: the database's earlier versions are not listed: {error}");
        }
        for old in displaced.unwrap_or_default() {
            // Whoever displaced one version wrote the next.
            if let Some(next) = entries.last_mut() {
                next.author = Some(old.by);
            }
            entries.push(self.history_entry(&server, Some(old.id), old.time));
        }
        Ok(entries)
    }

    fn plan(&mut self, write: &Write) -> Result<bool> {
        if write.unchanged().is_some() {
            return Ok(false);
        }
        let table = &self.row.table;
        let catalog = schema::catalog(&*self.server()?, table)?;
        self.creation().check(table, &catalog)?;
        Ok(true)
    }

    fn write(&mut self, write: &Write, keep: KeepOld<'_>) -> Result<Option<Version>> {
        if write.unchanged().is_some() {
            return Ok(None);
        }
        let (server, table) = (self.server()?, &self.row.table);
        schema::create(&server, table, &self.catalog, &self.creation())?;
        if write.old.is_nothing() {
            extend_history(&server, table, &self.catalog);
        }
        keep()?;
        let mut in_database = Keep::IfAllowed;
        if write.overrides {
            in_database = Keep::Must;
        }
        self.swap(&write.old, Some(write.new.text()), in_database)?;
        Ok(Some(write.new.clone()))
    }

    fn remove(&mut self, seen: &Found) -> Result<()> {
        self.swap(seen, None, Keep::Must)
    }
}

/// Gives a table the history trigger if the database's other tables have it.
pub fn extend_history(server: &Server, table: &Table, catalog: &Catalog) {
    if catalog.trigger_elsewhere
        && !catalog.trigger
        && let Err(error) = history::enable(server, table, catalog)
    {
        warning!(
            "{table} has no history trigger: {error}; its owner can run `tgstate history --enable`"
        );
    }
}
