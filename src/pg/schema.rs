//! The engines' tables: their names, creating them as the engines do, and the privileges that they take.

use std::fmt;

use tokio_postgres::error::SqlState;

use super::connection::Fault;
use super::{Server, history, quote};
use crate::error::{Result, error};

const SEQUENCE: &str = "public.global_states_id_seq";
pub(super) const NAME_LIMIT: usize = 63;

#[derive(Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Table {
    pub schema: String,
    #[serde(rename = "table")]
    pub name: String,
}

/// What the backend's `skip_*` settings allow to be created.
#[derive(Clone)]
pub struct Creation {
    pub schema: bool,
    pub table: bool,
    pub index: Option<String>,
}

impl Creation {
    /// For a table that no HCL speaks of.
    pub fn of_all(table: &Table) -> Self {
        Self {
            schema: true,
            table: true,
            index: Some(format!("{}_by_name", table.name)),
        }
    }

    /// Fails if something is missing that may not be created.
    pub fn check(&self, table: &Table, catalog: &Catalog) -> Result<()> {
        let (setting, name) = match catalog {
            Catalog { table: false, .. } if !self.table => ("table", table.to_string()),
            Catalog { schema: false, .. } if !self.schema => ("schema", table.schema.clone()),
            _ => return Ok(()),
        };
        let error =
            error!("the {setting} {name} does not exist, and skip_{setting}_creation is set");
        Err(error.hint("have an administrator create it; `tgstate doctor` prints the statements"))
    }
}

/// What exists around a table, and what the role may do with it.
#[derive(Default)]
pub struct Catalog {
    pub(super) schema: bool,
    pub(super) sequence: bool,
    pub table: bool,
    pub history: bool,
    pub(super) may_keep: bool,
    pub(super) may_prune: bool,
    pub trigger: bool,
    /// Some table of the database has the history trigger, so new ones get it too.
    pub trigger_elsewhere: bool,
}

impl Table {
    /// Refuses a name that PostgreSQL would cut, since two stacks could then share a row unseen.
    pub fn check(&self) -> Result<()> {
        for name in [&self.schema, &self.name] {
            if name.len() > NAME_LIMIT {
                return Err(error!("the name `{name}` is longer than {NAME_LIMIT} bytes, and PostgreSQL would cut it")
                    .hint("choose a shorter schema_name or table_name"));
            }
        }
        if self.schema.starts_with("pg_") {
            let error = error!("PostgreSQL reserves the schema name `{}`", self.schema);
            return Err(error.hint("choose one without the prefix pg_"));
        }
        Ok(())
    }

    pub(super) fn sql(&self) -> String {
        format!("{}.{}", quote(&self.schema), quote(&self.name))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

pub fn catalog(server: &Server, table: &Table) -> Result<Catalog> {
    table.check()?;
    let sql = "SELECT n.nspname = $1, c.relname::text, c.relhastriggers, \
            has_table_privilege(c.oid, 'INSERT'), has_table_privilege(c.oid, 'DELETE') AND has_table_privilege(c.oid, 'SELECT'), \
            ARRAY(SELECT tgrelid = c.oid FROM pg_trigger WHERE tgname = 'tgstate_history' AND (tgrelid = c.oid) IS NOT NULL \
                ORDER BY 1 DESC LIMIT 1) \
        FROM pg_namespace n LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = ANY (ARRAY[$2, $3, $4]::name[]) \
        WHERE n.nspname = ANY (ARRAY[$1, 'public']::name[])";
    let history = history::history(table);
    let mut catalog = Catalog::default();
    let sequence = "global_states_id_seq";
    for row in server.query(sql, &[&table.schema, &table.name, &history.name, sequence])? {
        let (ours, name, trigger): (bool, Option<&str>, Vec<bool>) =
            (row.get(0), row.get(1), row.get(5));
        catalog.schema |= ours;
        catalog.sequence |=
            name == Some("global_states_id_seq") && (!ours || table.schema == "public");
        catalog.trigger_elsewhere |= !trigger.is_empty();
        if ours && name == Some(&table.name) {
            (catalog.table, catalog.trigger) = (true, trigger == [true]);
        }
        if ours && name == Some(&history.name) {
            (catalog.history, catalog.may_keep, catalog.may_prune) = (true, row.get(3), row.get(4));
        }
    }
    Ok(catalog)
}

/// Creates what `catalog` lacks.
pub fn create(server: &Server, table: &Table, catalog: &Catalog, allowed: &Creation) -> Result<()> {
    if catalog.table {
        return Ok(());
    }
    allowed.check(table, catalog)?;
    // The row's own commit comes later in the log, and makes this one durable with it.
    let definition = definition(table, catalog, allowed.index.as_deref());
    let sql = format!("SET LOCAL synchronous_commit = off; {definition}");
    define(server, &sql)?.map_err(|fault| server.explain(fault))
}

/// Runs statements that create things. `IF NOT EXISTS` fails when another session is creating the same thing.
pub(super) fn define(server: &Server, sql: &str) -> Result<Result<(), Fault>> {
    const RACED: [SqlState; 6] = [
        SqlState::UNIQUE_VIOLATION,
        SqlState::DUPLICATE_OBJECT,
        SqlState::DUPLICATE_TABLE,
        SqlState::DUPLICATE_SCHEMA,
        SqlState::T_R_DEADLOCK_DETECTED,
        SqlState::LOCK_NOT_AVAILABLE,
    ];
    for _ in 0..4 {
        match server.try_run(sql)? {
            Err(fault) if fault.is(&RACED) => {}
            result => return Ok(result),
        }
    }
    server.try_run(sql)
}

/// Every table of the engines' shape that the role can read.
pub fn tables(server: &Server) -> Result<Vec<Table>> {
    let sql = "SELECT n.nspname::text, c.relname::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
        WHERE c.relkind = 'r' AND c.relpersistence <> 't' AND c.relnatts = 3 \
            AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') \
            AND 3 = (SELECT count(*) FROM pg_attribute a WHERE a.attrelid = c.oid \
                AND (a.attname = 'id' OR a.attname IN ('name', 'data') AND a.atttypid = 'text'::regtype)) ORDER BY 1, 2";
    let table = |row: &tokio_postgres::Row| {
        let (schema, name) = (row.get(0), row.get(1));
        Table { schema, name }
    };
    Ok(server.query(sql, &[])?.iter().map(table).collect())
}

/// The statements that an administrator must run before tgstate and the engines can use the table.
pub fn missing_grants(server: &Server, table: &Table, allowed: &Creation) -> Result<Vec<String>> {
    let sql = "WITH n AS (SELECT oid FROM pg_namespace WHERE nspname = $1), \
            c AS (SELECT c.oid, c.relowner FROM pg_class c, n WHERE c.relnamespace = n.oid AND c.relname = $2), \
            s AS (SELECT oid FROM pg_class WHERE relname = 'global_states_id_seq' AND relnamespace = 'public'::regnamespace) \
        SELECT quote_ident(current_user), quote_ident(current_database()), has_database_privilege(current_database(), 'CREATE'), \
            has_schema_privilege('public', 'CREATE'), \
            (SELECT has_schema_privilege(oid, 'USAGE') FROM n), (SELECT has_schema_privilege(oid, 'CREATE') FROM n), \
            (SELECT bool_and(has_table_privilege(oid, p)) FROM c, unnest('{SELECT,INSERT,UPDATE}'::text[]) p), \
            (SELECT pg_has_role(relowner, 'USAGE') FROM c), (SELECT has_sequence_privilege(oid, 'USAGE') FROM s)";
    let catalog = catalog(server, table)?;
    let Some(row) = server.query(sql, &[&table.schema, &table.name])?.pop() else {
        return Ok(Vec::new());
    };
    let (role, database, schema, name): (&str, &str, _, _) =
        (row.get(0), row.get(1), quote(&table.schema), table.sql());
    let lacks = |column| row.get::<_, Option<bool>>(column) == Some(false);
    let by_hand = allowed.check(table, &catalog).is_err();
    let grant = |what: &str, object: &str| format!("GRANT {what} {object} TO {role}");
    let create = definition(table, &catalog, Some("states_by_name"));
    let needs_schema = !catalog.schema && !by_hand && lacks(2);
    let needs_owner = allowed.index.is_some() && lacks(7);
    let rows = "SELECT, INSERT, UPDATE ON";
    let needed = [
        (by_hand, create),
        (needs_schema, grant("CREATE ON DATABASE", database)),
        (
            allowed.table && lacks(3),
            grant("CREATE ON", "SCHEMA public"),
        ),
        (lacks(4) || by_hand, grant("USAGE ON SCHEMA", &schema)),
        (
            allowed.table && lacks(5),
            grant("CREATE ON SCHEMA", &schema),
        ),
        (lacks(6) || by_hand, grant(rows, &name)),
        (needs_owner, format!("ALTER TABLE {name} OWNER TO {role}")),
        (lacks(8) || by_hand, grant("USAGE ON SEQUENCE", SEQUENCE)),
    ];
    let needed = needed.into_iter().filter(|(missing, _)| *missing);
    Ok(needed.map(|(_, statement)| statement + ";").collect())
}

/// Statements for what is missing. Even with `IF NOT EXISTS`, naming what exists takes a privilege.
fn definition(table: &Table, catalog: &Catalog, index: Option<&str>) -> String {
    let name = table.sql();
    let columns = format!(
        "id bigint NOT NULL DEFAULT nextval('{SEQUENCE}') PRIMARY KEY, name text UNIQUE, data text"
    );
    let (schema, index) = (quote(&table.schema), index.map(quote));
    let statements = [
        (!catalog.schema).then(|| format!("CREATE SCHEMA IF NOT EXISTS {schema}")),
        (!catalog.sequence).then(|| format!("CREATE SEQUENCE IF NOT EXISTS {SEQUENCE} AS bigint")),
        Some(format!("CREATE TABLE IF NOT EXISTS {name} ({columns})")),
        index.map(|index| format!("CREATE UNIQUE INDEX IF NOT EXISTS {index} ON {name} (name)")),
    ];
    Vec::from_iter(statements.into_iter().flatten()).join("; ")
}
