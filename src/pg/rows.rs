//! Reading rows, and the one statement sequence that changes one.
//!
//! A change locks the table, so that no engine can read or write it; checks that no engine holds the row's lock or
//! a creation lock; and compares the row with what the caller judged. It never takes a creation lock itself, since
//! that would stop every Terraform run in the database.

use sha2::{Digest, Sha256};
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;

use super::connection::{Connection, Fault, Step};
use super::locks::HELD;
use super::{Catalog, Server, Table};
use crate::error::{Error, Problem, Result, error};
use crate::fs::crash_point;
use crate::notice::warning;

const DIGEST: &str = "sha256(convert_to(coalesce(data, ''), 'UTF8'))";
const ABSENT: [SqlState; 2] = [SqlState::UNDEFINED_TABLE, SqlState::INVALID_SCHEMA_NAME];

/// Whether the row that a change displaces goes into the history table.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    No,
    IfAllowed,
    Must,
}

/// A change of one row, from text that the caller has read to new text. `None` is no row.
pub struct Swap<'a> {
    pub table: &'a Table,
    pub name: &'a str,
    pub from: Option<&'a str>,
    pub to: Option<&'a str>,
    pub keep: Keep,
}

enum Attempt {
    Done,
    Changed,
    Blocked((i64, i32)),
    Garbled,
}

impl Server {
    /// Queries a table that may not exist yet, and then has no rows.
    pub(super) fn select(&self, table: &Table, sql: &str, params: &[&str]) -> Result<Vec<Row>> {
        table.check()?;
        self.rows_of(table, self.try_query(sql, params)?)
    }

    pub(super) fn rows_of(
        &self,
        table: &Table,
        result: Result<Vec<Row>, Fault>,
    ) -> Result<Vec<Row>> {
        result.or_else(|fault| {
            if fault.is(&ABSENT) {
                Ok(Vec::new())
            } else {
                Err(self.explain_on(table, fault))
            }
        })
    }

    pub fn names(&self, table: &Table) -> Result<Vec<String>> {
        Ok(self
            .select(table, &names_sql(table), &[])?
            .iter()
            .map(|row| row.get(0))
            .collect())
    }

    pub fn read(&self, table: &Table, name: &str) -> Result<Option<String>> {
        only(table, self.select(table, &data_sql(table), &[name])?)
    }

    /// Carries a change out and reads it back. Returns `false`, with nothing changed, if the row is no longer `from`.
    pub fn swap(&self, swap: &Swap<'_>, catalog: &Catalog) -> Result<bool> {
        let Swap { table, name, .. } = *swap;
        let keeper = if swap.keep == Keep::No {
            None
        } else {
            self.keeper(table, catalog)?
        };
        match (&keeper, swap.keep) {
            (None, Keep::Must) => {
                return Err(error!(
                    "this role cannot keep the row in {}, so it may not retire or override it",
                    table.history()
                )
                .refused(Problem::Denied)
                .hint(format!(
                    "run this as the owner of {table}, with CREATE on its schema"
                )));
            }
            (None, Keep::IfAllowed) => {
                warning!(
                    "this role cannot write {}, so the old row is kept in this clone only",
                    table.history()
                )
            }
            _ => {}
        }
        let digests =
            [swap.from, swap.to].map(|text| text.map(|text| Sha256::digest(text).to_vec()));
        let compression = self.compression()?;
        let attempt = self.session(|connection| {
            self.attempt(connection, swap, &digests, keeper.as_deref(), compression)
        })?;
        match attempt.map_err(|fault| self.explain_on(table, fault))? {
            Attempt::Done => Ok(true),
            Attempt::Changed => Ok(false),
            Attempt::Blocked(blocker) => {
                Err(Error::locked(format_args!("the row `{name}` of {table}"), self.holder(blocker)?))
            }
            Attempt::Garbled => Err(error!(
                "the row `{name}` of {table} did not read back as written; someone else may have changed it"
            )
            .hint("the source is untouched; `tgstate status` shows what is there now")),
        }
    }

    /// lz4 stores a state several times faster than the default, where the server has it.
    fn compression(&self) -> Result<&'static str> {
        if self.has_lz4.get().is_none() {
            let sql = "SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)";
            let found = !self.query(sql, &[])?.is_empty();
            self.has_lz4.get_or_init(|| found);
        }
        Ok(if self.has_lz4.get() == Some(&true) {
            "SET LOCAL default_toast_compression = lz4;"
        } else {
            ""
        })
    }

    fn attempt(
        &self,
        connection: &Connection,
        swap: &Swap<'_>,
        [from, to]: &[Option<Vec<u8>>; 2],
        keeper: Option<&str>,
        compression: &str,
    ) -> Result<Attempt, Fault> {
        let (table, key) = (swap.table.sql(), [swap.name]);
        // The source is retired on the strength of this commit, so it must reach the disk whatever the default is.
        let begin = format!(
            "{}; {compression} SET LOCAL idle_in_transaction_session_timeout = '10min'; \
             SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'; \
             LOCK TABLE {table} IN ACCESS EXCLUSIVE MODE",
            self.begin
        );
        let inspect = format!(
            "SELECT {DIGEST}, id::bigint, pg_try_advisory_xact_lock(id::bigint) FROM {table} WHERE name = $1"
        );
        let digest = |rows: &[Row]| rows.first().map(|row| row.get::<_, Vec<u8>>(0));
        let unlocked = |rows: &[Row]| {
            rows.first()
                .filter(|row| !row.get::<_, bool>(2))
                .map(|row| (row.get(1), 0))
        };
        let give_up = |attempt| connection.batch([Step::Run("ROLLBACK")]).map(|_| attempt);

        let [_, held, found] = connection.batch([
            Step::Run(&begin),
            Step::Query(HELD, &[]),
            Step::Query(&inspect, &key),
        ])?;
        // This is also how a second attempt finds that the first one's answer was lost after its commit.
        if digest(&found) == *to {
            return give_up(Attempt::Done);
        }
        if let Some(blocker) = swap
            .table
            .blockers(found.first().map(|row| row.get(1)), &held)
            .first()
            .copied()
            .or(unlocked(&found))
        {
            return give_up(Attempt::Blocked(blocker));
        }
        if digest(&found) != *from {
            return give_up(Attempt::Changed);
        }

        let (change, params) = match (swap.from, swap.to) {
            (None, Some(data)) => (
                format!("INSERT INTO {table} (name, data) VALUES ($1, $2)"),
                vec![swap.name, data],
            ),
            (Some(_), Some(data)) => (
                format!("UPDATE {table} SET data = $2 WHERE name = $1"),
                vec![swap.name, data],
            ),
            (_, None) => (
                format!("DELETE FROM {table} WHERE name = $1"),
                vec![swap.name],
            ),
        };
        let keep = keeper.map_or(Step::Run(""), |sql| Step::Query(sql, &key));
        let [_, _, written] = connection.batch([
            keep,
            Step::Query(&change, &params),
            Step::Query(&inspect, &key),
        ])?;
        if let Some(blocker) = unlocked(&written) {
            return give_up(Attempt::Blocked(blocker));
        }
        if digest(&written) != *to {
            return give_up(Attempt::Garbled);
        }

        crash_point();
        let read_back = format!("SELECT {DIGEST} FROM {table} WHERE name = $1");
        let next = format!("COMMIT; {}; SET LOCAL lock_timeout = '8s'", self.begin);
        let [_, stored, _] = connection.batch([
            Step::Run(&next),
            Step::Query(&read_back, &key),
            Step::Run("COMMIT"),
        ])?;
        crash_point();
        Ok(if digest(&stored) == *to {
            Attempt::Done
        } else {
            Attempt::Garbled
        })
    }
}

pub(super) fn names_sql(table: &Table) -> String {
    format!(
        "SELECT name::text FROM {} WHERE name IS NOT NULL ORDER BY name",
        table.sql()
    )
}

pub(super) fn data_sql(table: &Table) -> String {
    format!(
        "SELECT coalesce(data, '')::text FROM {} WHERE name = $1",
        table.sql()
    )
}

pub(super) fn only(table: &Table, rows: Vec<Row>) -> Result<Option<String>> {
    if rows.len() > 1 {
        return Err(error!("{table} has {} rows for one workspace", rows.len()).corrupt());
    }
    Ok(rows.first().map(|row| row.get(0)))
}
