//! The engines' advisory locks: which keys guard a row, and who really holds them.

use std::fmt;

use tokio_postgres::Row;
use tokio_postgres::error::SqlState;

use super::connection::Fault;
use super::{Server, Table, rows};
use crate::error::{Error, Result, error};

/// Each advisory lock held in this database, as its key and its holder's pid.
pub(super) const HELD: &str = "SELECT (classid::bigint << 32) | objid::bigint, pid FROM pg_locks \
    WHERE locktype = 'advisory' AND granted AND objsubid = 1 \
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";

/// What Terraform and OpenTofu before 1.10 hold, for any stack, until a workspace has a row.
const SHARED_CREATION_KEY: i64 = -1;

pub struct Holder {
    pub key: i64,
    pub pid: i32,
    who: String,
}

impl Holder {
    /// Whether the lock may belong to another stack's first apply.
    pub fn is_database_wide(&self) -> bool {
        self.key == SHARED_CREATION_KEY
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lock = match self.key {
            SHARED_CREATION_KEY => {
                "the creation lock, which a first apply of any stack in the database takes"
            }
            ..0 => "the table's creation lock",
            _ => "the row lock",
        };
        write!(f, "{}, holding {lock}", self.who)
    }
}

/// What later OpenTofu holds until a workspace has a row: minus the FNV-1 hash of the names.
fn creation_key(table: &Table) -> i64 {
    let bytes = table.schema.bytes().chain([0]).chain(table.name.bytes());
    -i64::from(bytes.fold(0x811c_9dc5_u32, |hash, byte| {
        hash.wrapping_mul(0x0100_0193) ^ u32::from(byte)
    }))
}

/// Those of the rows of [`HELD`] that stand in the way of a write, the most particular first.
pub(super) fn blockers(table: &Table, id: Option<i64>, held: &[Row]) -> Vec<(i64, i32)> {
    let keys = id
        .into_iter()
        .chain([creation_key(table), SHARED_CREATION_KEY]);
    let held = held
        .iter()
        .map(|row| (row.get(0), row.get::<_, Option<i32>>(1).unwrap_or_default()));
    keys.flat_map(|key| held.clone().filter(move |(held, _)| *held == key))
        .collect()
}

/// Everyone who holds a lock that would stop a write to this row.
pub fn holders(server: &Server, table: &Table, name: &str) -> Result<Vec<Holder>> {
    let held = server.query(HELD, &[])?;
    if held.is_empty() {
        return Ok(Vec::new());
    }
    let sql = format!("SELECT id::bigint FROM {} WHERE name = $1", table.sql());
    let id = rows::select(server, table, &sql, &[name])?;
    let blockers = blockers(table, id.first().map(|row| row.get(0)), &held);
    let holders = blockers.into_iter().map(|one| holder(server, one));
    holders.collect()
}

pub(super) fn holder(server: &Server, (key, pid): (i64, i32)) -> Result<Holder> {
    let who = describe(server, pid)?;
    Ok(Holder { key, pid, who })
}

fn describe(server: &Server, pid: i32) -> Result<String> {
    // Without pg_read_all_stats, only the user of another role's session shows.
    let sql = "SELECT concat_ws(', ', 'user ' || usename, nullif(application_name, ''), 'from ' || host(client_addr), \
        'since ' || to_char(backend_start AT TIME ZONE 'UTC', 'YYYY-MM-DD\"T\"HH24:MI:SS\"Z\"')) \
        FROM pg_stat_activity WHERE pid = $1::int";
    let row = server.query(sql, &[&pid.to_string()])?.pop();
    let details = row.map(|row| format!(" ({})", row.get::<_, &str>(0)));
    Ok(format!("pid {pid}{}", details.unwrap_or_default()))
}

/// Words the failure of a statement on a table, naming the holder if it waited for one in vain.
pub(super) fn explain_on(server: &Server, table: &Table, fault: Fault) -> Error {
    let deadlock = SqlState::T_R_DEADLOCK_DETECTED;
    if !fault.is(&[SqlState::LOCK_NOT_AVAILABLE, deadlock]) {
        return server.explain(fault);
    }
    let sql = "SELECT pid FROM pg_locks WHERE relation = to_regclass($1) AND granted AND pid <> pg_backend_pid()";
    let rows = server.query(sql, &[&table.sql()]).unwrap_or_default();
    let pid = rows.first().and_then(|row| row.get::<_, Option<i32>>(0));
    let holder = pid
        .and_then(|pid| describe(server, pid).ok())
        .unwrap_or_else(|| "another session".into());
    let holder = holder + ", in an open transaction";
    Error::locked(format_args!("the table {table}"), holder)
}

/// Ends a holder's session, which is the only way to free its lock, unless it has let go meanwhile.
pub fn terminate(server: &Server, holder: &Holder) -> Result<()> {
    let sql = format!(
        "SELECT pg_terminate_backend(pid) FROM ({HELD}) held (key, pid) WHERE key = $1::bigint AND pid = $2::int"
    );
    match server.try_query(&sql, &[&holder.key.to_string(), &holder.pid.to_string()])? {
        Err(fault) if fault.is(&[SqlState::INSUFFICIENT_PRIVILEGE]) => {
            Err(error!("this role may not end the session of pid {}", holder.pid)
                .hint("it needs pg_signal_backend, or a superuser must run `SELECT pg_terminate_backend(PID)`"))
        }
        ended => ended.map(drop).map_err(|fault| server.explain(fault)),
    }
}

#[cfg(test)]
#[test]
fn the_creation_key_is_opentofus() {
    for (schema, key) in [
        ("terraform_remote_state", 3_797_183_428),
        ("prod", 3_441_187_796),
    ] {
        let (schema, name) = (schema.into(), "states".into());
        assert_eq!(creation_key(&Table { schema, name }), -key);
    }
}
