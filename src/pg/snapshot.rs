//! A view of all tables as of one instant, which takes no state lock.

use std::sync::{Arc, Mutex};

use tokio_postgres::Row;

use super::connection::{Connection, Fault, Step};
use super::rows::{data_sql, names_sql, only};
use super::{Server, Table, rows};
use crate::error::Result;
use crate::threads::lock;

pub struct Snapshot {
    server: Arc<Server>,
    connection: Mutex<Option<Connection>>,
}

impl Snapshot {
    pub fn take(server: Arc<Server>) -> Result<Self> {
        let connection = server.connection()?;
        let begin = server.begin.replace("'2s'", "'8s'");
        let begin = begin.replace("READ COMMITTED", "REPEATABLE READ READ ONLY");
        let begun = connection.batch([Step::Run(&format!("{begin}; SELECT 1; SAVEPOINT clean"))]);
        let connection = Mutex::new(Some(connection));
        let snapshot = Self { server, connection };
        begun.map_err(|fault| snapshot.server.explain(fault))?;
        Ok(snapshot)
    }

    fn select(&self, table: &Table, sql: &str, params: &[&str]) -> Result<Vec<Row>> {
        table.check()?;
        let mut connection = lock(&self.connection);
        // Going back to the savepoint clears any error, and frees the table for writers.
        let steps = [Step::Query(sql, params), Step::Run("ROLLBACK TO clean")];
        let result = connection.as_ref().map(|open| open.batch(steps));
        let result = result.unwrap_or(Err(Fault::Silent));
        if matches!(result, Err(Fault::Silent))
            && let Some(silent) = connection.take()
        {
            self.server.discard(silent);
        }
        drop(connection);
        rows::rows_of(&self.server, table, result.map(|[rows, _]| rows))
    }

    pub fn names(&self, table: &Table) -> Result<Vec<String>> {
        let rows = self.select(table, &names_sql(table), &[])?;
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    pub fn read(&self, table: &Table, name: &str) -> Result<Option<String>> {
        only(table, self.select(table, &data_sql(table), &[name])?)
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if let Some(connection) = lock(&self.connection).take() {
            let _ = connection.batch([Step::Run("ROLLBACK")]);
            self.server.discard(connection);
        }
    }
}
