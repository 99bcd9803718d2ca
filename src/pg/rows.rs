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
use super::{Catalog, Server, Table, history, locks};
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

/// Queries a table that may not exist yet, and then has no rows.
pub(super) fn select(
    server: &Server,
    table: &Table,
    sql: &str,
    params: &[&str],
) -> Result<Vec<Row>> {
    table.check()?;
    rows_of(server, table, server.try_query(sql, params)?)
}

pub(super) fn rows_of(
    server: &Server,
    table: &Table,
    result: Result<Vec<Row>, Fault>,
) -> Result<Vec<Row>> {
    match result {
        Err(fault) if fault.is(&ABSENT) => Ok(Vec::new()),
        result => result.map_err(|fault| locks::explain_on(server, table, fault)),
    }
}

pub fn names(server: &Server, table: &Table) -> Result<Vec<String>> {
    let rows = select(server, table, &names_sql(table), &[])?;
    Ok(rows.iter().map(|row| row.get(0)).collect())
}

pub fn read(server: &Server, table: &Table, name: &str) -> Result<Option<String>> {
    only(table, select(server, table, &data_sql(table), &[name])?)
}

/// Carries a change out and reads it back. Returns `false`, with nothing changed, if the row is no longer `from`.
pub fn swap(server: &Server, swap: &Swap<'_>, catalog: &Catalog) -> Result<bool> {
    let Swap { table, name, .. } = *swap;
    let keeper = keeper_for(server, swap, catalog)?;
    let digest = |text: &str| Sha256::digest(text).to_vec();
    let change = Change {
        swap,
        from: swap.from.map(digest),
        to: swap.to.map(digest),
        keeper,
    };
    let begin = begin_exclusively(server, table)?;
    let attempt = server.session(|connection| {
        if let Some(stopped) = change.prepare(connection, &begin)? {
            connection.batch([Step::Run("ROLLBACK")])?;
            return Ok(stopped);
        }
        change.commit(connection, &server.begin)
    })?;
    let row = format!("the row `{name}` of {table}");
    match attempt.map_err(|fault| locks::explain_on(server, table, fault))? {
        Attempt::Done => Ok(true),
        Attempt::Changed => Ok(false),
        Attempt::Blocked(blocker) => Err(Error::locked(row, locks::holder(server, blocker)?)),
        Attempt::Garbled => Err(error!(
            "{row} did not read back as written; someone else may have changed it"
        )
        .hint("the source is untouched; `tgstate status` shows what is there now")),
    }
}

/// The statement that keeps the displaced row, if it is to be kept and this role can.
fn keeper_for(server: &Server, swap: &Swap<'_>, catalog: &Catalog) -> Result<Option<String>> {
    if swap.keep == Keep::No {
        return Ok(None);
    }
    let (table, history) = (swap.table, history::history(swap.table));
    let keeper = history::keeper(server, table, catalog)?;
    if keeper.is_none() && swap.keep == Keep::Must {
        let error = error!(
            "this role cannot keep the row in {history}, so it may not retire or override it"
        );
        let hint = format!("run this as the owner of {table}, with CREATE on its schema");
        return Err(error.refused(Problem::Denied).hint(hint));
    }
    if keeper.is_none() {
        warning!("this role cannot write {history}, so the old row is kept in this clone only");
    }
    Ok(keeper)
}

/// The source is retired on the strength of this commit, so it must reach the disk whatever the default is.
fn begin_exclusively(server: &Server, table: &Table) -> Result<String> {
    let (begin, compression, table) = (&server.begin, compression(server)?, table.sql());
    Ok(format!(
        "{begin}; {compression} SET LOCAL idle_in_transaction_session_timeout = '10min'; \
         SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'; \
         LOCK TABLE {table} IN ACCESS EXCLUSIVE MODE"
    ))
}

/// lz4 stores a state several times faster than the default, where the server has it.
fn compression(server: &Server) -> Result<&'static str> {
    if server.has_lz4.get().is_none() {
        let sql = "SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY (enumvals)";
        let found = !server.query(sql, &[])?.is_empty();
        server.has_lz4.get_or_init(|| found);
    }
    match server.has_lz4.get() {
        Some(true) => Ok("SET LOCAL default_toast_compression = lz4;"),
        _ => Ok(""),
    }
}

/// A swap, with the digests of its two texts.
struct Change<'a> {
    swap: &'a Swap<'a>,
    from: Option<Vec<u8>>,
    to: Option<Vec<u8>>,
    keeper: Option<String>,
}

impl Change<'_> {
    /// Does all but commit. Returns why it stopped, if it did.
    fn prepare(&self, connection: &Connection, begin: &str) -> Result<Option<Attempt>, Fault> {
        let (table, name) = (self.swap.table.sql(), self.swap.name);
        let inspect = format!(
            "SELECT {DIGEST}, id::bigint, pg_try_advisory_xact_lock(id::bigint) FROM {table} WHERE name = $1"
        );
        let (key, held) = ([name], Step::Query(HELD, &[]));
        let inspect = || Step::Query(&inspect, &key);
        let [_, held, found] = connection.batch([Step::Run(begin), held, inspect()])?;
        // This is also how a second attempt finds that the first one's answer was lost after its commit.
        if digest_in(&found) == self.to {
            return Ok(Some(Attempt::Done));
        }
        let id = found.first().map(|row| row.get(1));
        let blocker = locks::blockers(self.swap.table, id, &held).first().copied();
        if let Some(blocker) = blocker.or(lock_missed(&found)) {
            return Ok(Some(Attempt::Blocked(blocker)));
        }
        if digest_in(&found) != self.from {
            return Ok(Some(Attempt::Changed));
        }

        let sql = match (&self.from, &self.to) {
            (None, Some(_)) => format!("INSERT INTO {table} (name, data) VALUES ($1, $2)"),
            (Some(_), Some(_)) => format!("UPDATE {table} SET data = $2 WHERE name = $1"),
            (_, None) => format!("DELETE FROM {table} WHERE name = $1"),
        };
        let params = Vec::from_iter([name].into_iter().chain(self.swap.to));
        let keeper = self.keeper.as_ref();
        let keep = keeper.map_or(Step::Run(""), |sql| Step::Query(sql, &key));
        let [_, _, written] = connection.batch([keep, Step::Query(&sql, &params), inspect()])?;
        if let Some(blocker) = lock_missed(&written) {
            return Ok(Some(Attempt::Blocked(blocker)));
        }
        Ok((digest_in(&written) != self.to).then_some(Attempt::Garbled))
    }

    /// Commits, and reads the row back in a new transaction.
    fn commit(&self, connection: &Connection, begin: &str) -> Result<Attempt, Fault> {
        let (table, key) = (self.swap.table.sql(), [self.swap.name]);
        let read = format!("SELECT {DIGEST} FROM {table} WHERE name = $1");
        let next = format!("COMMIT; {begin}; SET LOCAL lock_timeout = '8s'");
        let (next, read) = (Step::Run(&next), Step::Query(&read, &key));
        crash_point();
        let [_, stored, _] = connection.batch([next, read, Step::Run("COMMIT")])?;
        crash_point();
        if digest_in(&stored) != self.to {
            return Ok(Attempt::Garbled);
        }
        Ok(Attempt::Done)
    }
}

fn digest_in(rows: &[Row]) -> Option<Vec<u8>> {
    rows.first().map(|row| row.get(0))
}

/// The row's lock, if someone else has it.
fn lock_missed(rows: &[Row]) -> Option<(i64, i32)> {
    let row = rows.first().filter(|row| !row.get::<_, bool>(2))?;
    Some((row.get(1), 0))
}

pub(super) fn names_sql(table: &Table) -> String {
    let table = table.sql();
    format!("SELECT name::text FROM {table} WHERE name IS NOT NULL ORDER BY name")
}

pub(super) fn data_sql(table: &Table) -> String {
    let table = table.sql();
    format!("SELECT coalesce(data, '')::text FROM {table} WHERE name = $1")
}

pub(super) fn only(table: &Table, rows: Vec<Row>) -> Result<Option<String>> {
    if rows.len() > 1 {
        return Err(error!("{table} has {} rows for one workspace", rows.len()).corrupt());
    }
    Ok(rows.first().map(|row| row.get(0)))
}
