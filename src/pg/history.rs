//! The table of displaced rows beside each state table, and the trigger that fills it for any writer.
//!
//! It belongs to the state table's owner and starts with no grants, so it shows nothing that the table hides.

use sha2::{Digest, Sha256};
use tokio_postgres::error::SqlState;

use super::schema::NAME_LIMIT;
use super::{Catalog, Server, Table, literal, locks, rows, schema};
use crate::error::{Result, error};

const FORMAT: &str = "tgstate history, format 1";
/// How many versions stay, for each workspace and lineage.
const VERSIONS: usize = 50;

/// A row that was replaced or deleted.
pub struct Displaced {
    pub id: i64,
    pub time: i64,
    pub by: String,
}

/// Keeps the rows of `source`, which has the columns `name` and `data`, and drops the oldest of their lineage.
fn keep_sql(history: &str, source: &str, prune: bool) -> String {
    let kept = format!(
        r#"WITH kept AS (SELECT name, data, coalesce(substring(left(data, 4096) FROM '"lineage": *"([^"]*)"'), '') AS lineage FROM {source})"#
    );
    let pruned = format!(
        ", pruned AS (DELETE FROM {history} WHERE id IN (SELECT stale.id FROM kept, LATERAL (SELECT h.id FROM {history} h \
         WHERE h.name = kept.name AND h.lineage = kept.lineage ORDER BY h.id DESC OFFSET {}) stale))",
        VERSIONS - 1
    );
    let pruned = if prune { &pruned } else { "" };
    format!("{kept}{pruned} INSERT INTO {history} (name, data, lineage) SELECT * FROM kept")
}

/// Hands an object to the owner of the state table, where the role may, and takes back what default privileges gave.
fn hand_over(table: &Table, kind: &str, object: &str) -> String {
    let (catalog, acl, owner, cast) = match kind {
        "TABLE" => ("pg_class", "relacl", "relowner", "regclass"),
        _ => ("pg_proc", "proacl", "proowner", "regprocedure"),
    };
    let id = format!("{}::{cast}", literal(object));
    let (object, states) = (literal(&format!("{kind} {object}")), literal(&table.sql()));
    let body = format!(
        "DECLARE who text; BEGIN \
            EXECUTE 'REVOKE ALL ON ' || {object} || ' FROM PUBLIC'; \
            FOR who IN SELECT DISTINCT a.grantee::regrole::text FROM {catalog} c, aclexplode(c.{acl}) a \
                WHERE c.oid = {id} AND a.grantee NOT IN (0, c.{owner}) \
            LOOP EXECUTE 'REVOKE ALL ON ' || {object} || ' FROM ' || who; END LOOP; \
            BEGIN EXECUTE 'ALTER ' || {object} || ' OWNER TO ' || (SELECT relowner::regrole::text FROM pg_class WHERE oid = {states}::regclass); \
            EXCEPTION WHEN insufficient_privilege THEN NULL; END; END"
    );
    format!("DO {}", literal(&body))
}

pub fn history(table: &Table) -> Table {
    const SUFFIX: &str = "_tgstate_history";
    let mut stem = table.name.clone();
    if stem.len() + SUFFIX.len() > NAME_LIMIT {
        let digest = Sha256::digest(&stem);
        stem.truncate(stem.floor_char_boundary(NAME_LIMIT - SUFFIX.len() - 8));
        stem += &hex::encode(&digest[..4]);
    }
    let (schema, name) = (table.schema.clone(), stem + SUFFIX);
    Table { schema, name }
}

fn history_definition(table: &Table) -> String {
    let history = history(table).sql();
    format!(
        "CREATE TABLE IF NOT EXISTS {history} (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name text, data text, \
            lineage text NOT NULL, replaced_at timestamptz NOT NULL DEFAULT clock_timestamp(), \
            replaced_by text NOT NULL DEFAULT session_user); \
         COMMENT ON TABLE {history} IS '{FORMAT}'; {}",
        hand_over(table, "TABLE", &history)
    )
}

/// The statement that keeps the row named `$1`, if this role can run it. Creates the history table if it may.
pub(super) fn keeper(server: &Server, table: &Table, catalog: &Catalog) -> Result<Option<String>> {
    if !catalog.history {
        match schema::define(server, &history_definition(table))? {
            Ok(()) => {}
            Err(fault) if fault.is(&[SqlState::INSUFFICIENT_PRIVILEGE]) => return Ok(None),
            Err(fault) => return Err(locks::explain_on(server, table, fault)),
        }
        let mut catalog = schema::catalog(server, table)?;
        catalog.history = true;
        return keeper(server, table, &catalog);
    }
    // The setting tells the trigger that this row is kept already.
    let source = table.sql() + " WHERE name = $1 AND set_config('tgstate.kept', 'on', true) = 'on'";
    Ok(catalog
        .may_keep
        .then(|| keep_sql(&history(table).sql(), &source, catalog.may_prune)))
}

/// Installs the trigger. It runs as its owner and swallows its own failures, so it can fail no write.
pub fn enable(server: &Server, table: &Table, catalog: &Catalog) -> Result<()> {
    let (states, history) = (table.sql(), history(table).sql());
    let body = format!(
        "BEGIN \
            IF TG_OP = 'TRUNCATE' THEN {}; \
            ELSIF current_setting('tgstate.kept', true) IS DISTINCT FROM 'on' AND (TG_OP = 'DELETE' OR OLD.data IS DISTINCT FROM NEW.data) \
            THEN {}; END IF; RETURN NULL; \
         EXCEPTION WHEN OTHERS OR query_canceled THEN \
            RAISE WARNING 'tgstate could not keep the old state (SQLSTATE %)', SQLSTATE; RETURN NULL; END",
        keep_sql(&history, &states, true),
        keep_sql(&history, "(SELECT OLD.name, OLD.data) displaced", true),
    );
    let definition = (!catalog.history).then(|| history_definition(table));
    let definition = definition.unwrap_or_default();
    let sql = format!(
        "{definition}; {}; \
         CREATE FUNCTION {history}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER \
            SET search_path = pg_catalog, pg_temp SET lock_timeout = '1s' AS {}; \
         CREATE TRIGGER tgstate_history AFTER UPDATE OR DELETE ON {states} FOR EACH ROW EXECUTE FUNCTION {history}(); \
         CREATE TRIGGER tgstate_history_truncate BEFORE TRUNCATE ON {states} EXECUTE FUNCTION {history}(); {}",
        drop_trigger(table),
        literal(&body),
        hand_over(table, "FUNCTION", &format!("{history}()")),
    );
    schema::define(server, &sql)?.map_err(|fault| locks::explain_on(server, table, fault))
}

/// Removes the trigger. What it has kept stays.
pub fn disable(server: &Server, table: &Table) -> Result<()> {
    schema::define(server, &drop_trigger(table))?
        .map_err(|fault| locks::explain_on(server, table, fault))
}

/// A workspace's displaced rows, newest first.
pub fn displaced(server: &Server, table: &Table, name: &str) -> Result<Vec<Displaced>> {
    let history = history(table);
    let sql = format!(
        "SELECT id, extract(epoch FROM replaced_at)::bigint, replaced_by, obj_description(tableoid, 'pg_class') \
         FROM {} WHERE name = $1 ORDER BY id DESC",
        history.sql()
    );
    let rows = rows::select(server, &history, &sql, &[name])?;
    let comment = rows.first().and_then(|row| row.get::<_, Option<&str>>(3));
    if comment.is_some_and(|text| text.starts_with("tgstate") && text != FORMAT) {
        return Err(crate::error::Error::newer_format(history));
    }
    let displaced = |row: &tokio_postgres::Row| {
        let (id, time, by) = (row.get(0), row.get(1), row.get(2));
        Displaced { id, time, by }
    };
    Ok(rows.iter().map(displaced).collect())
}

pub fn read_displaced(server: &Server, table: &Table, id: i64) -> Result<String> {
    let history = history(table);
    let name = history.sql();
    let sql = format!("SELECT coalesce(data, '') FROM {name} WHERE id = $1::bigint");
    let row = rows::select(server, &history, &sql, &[&id.to_string()])?.pop();
    row.map(|row| row.get(0))
        .ok_or_else(|| error!("{history} no longer has version {id}"))
}

fn drop_trigger(table: &Table) -> String {
    let name = history(table).sql();
    format!("DROP FUNCTION IF EXISTS {name}() CASCADE")
}
