//! What an engine needs to reach the state that the gate has prepared: a login, a current record, and a few flags.

use std::process::Command;

use tempfile::TempDir;

use super::Placement;
use crate::engine::{self, BackendRecord, Origin};
use crate::error::{Context, Kind, Result};
use crate::hcl::Value;
use crate::model::ServerId;
use crate::pg::{SHARED_LOGIN, schema};
use crate::repo::{WRITING, checks};
use crate::stack::{Files, Pg, STATE_FILE, Target, backend};
use crate::{env, fs};

/// Gives the engine the database login, and the session with Vault.
pub(super) fn pass_login(placement: &Placement<'_>, command: &mut Command) -> Result<()> {
    let (repo, servers) = (placement.repo, Vec::from_iter(&placement.servers));
    let takes_login =
        |server: &&ServerId| server.is_shared() || repo.databases.takes_shared_login(server);
    // The shared password must not reach another server.
    if env::var(SHARED_LOGIN).is_some() && !servers.is_empty() && !servers.iter().any(takes_login) {
        command
            .env_remove("PGUSER")
            .env_remove("PGPASSWORD")
            .env_remove(SHARED_LOGIN);
    }
    let own = placement.own.as_ref().and_then(|own| own.address.as_row());
    let own_server = own
        .map(|row| &row.server)
        .filter(|server| server.is_shared());
    let variables = match checks::variables_of_servers(repo, &servers) {
        // Tier 0 must run with Vault down, and its engine says for itself what it cannot read.
        Err(error)
            if own_server.is_none()
                && (error.kind == Kind::Unavailable || servers.iter().all(takes_login)) =>
        {
            checks::variables_of_servers(repo, &[])?
        }
        variables => variables?,
    };
    command.envs(variables.iter().map(|(name, value)| (name, value.expose())));
    // For an empty `conn_str`, OpenTofu does not look at `PG_CONN_STR`.
    if let Some(server) = own_server
        && placement.in_use.block.config.get("conn_str") == Some(&Value::from(""))
    {
        command.envs(repo.databases.server(server)?.info.to_variables());
    }
    Ok(())
}

/// An engine would ask for the right to create a table that is there already.
pub(super) fn skip_creation(
    placement: &Placement<'_>,
    pg: &Pg,
    has_state: bool,
    command: &mut Command,
) -> Result<()> {
    let server = placement.repo.databases.server(&pg.server)?;
    let exists = has_state || schema::catalog(&server, &pg.table)?.table;
    for name in ["SCHEMA", "TABLE", "INDEX"].map(|object| format!("PG_SKIP_{object}_CREATION")) {
        if exists {
            command.env(name, "true");
        } else if env::var(WRITING).is_some() {
            // A provisioner's call has inherited it from the call above.
            command.env_remove(name);
        }
    }
    Ok(())
}

/// Brings the folder's record up to the HCL, where the engine would otherwise stop and offer to move a state.
pub(super) fn update_record(
    placement: &Placement<'_>,
    own: &Target,
    has_state: bool,
    command: &mut Command,
) -> Result<()> {
    let (call, in_use) = (placement.call, &placement.in_use);
    let is_outdated = match &in_use.record {
        Some(record) => {
            !record.is_of(&in_use.block) && (has_state || leads_to(placement, record, own)?)
        }
        None => false,
    };
    // A first `init` takes a state in its own folder for a leftover, and empties it even if it is the backend's.
    let files = Files::beside(call.dir.join(STATE_FILE));
    let is_first = in_use.record.is_none() || call.flags.is_on("reconfigure");
    let would_move =
        call.is_init() && is_first && (files.path.exists() || files.workspace_dir.exists());
    match in_use.origin {
        _ if call.migrates() => {}
        Origin::Implicit if in_use.record.is_some() && has_state => {
            BackendRecord::remove(&call.data_dir())?
        }
        Origin::Block if is_outdated || would_move => {
            BackendRecord::write(&call.data_dir(), &in_use.block, in_use.has_overrides)?;
            if call.flags.is_on("reconfigure") {
                command.arg("-reconfigure=false");
            }
        }
        _ => {}
    }
    Ok(())
}

/// Whether a record differs only in how it spells the way to the state.
fn leads_to(placement: &Placement<'_>, record: &BackendRecord, own: &Target) -> Result<bool> {
    let repo = placement.repo;
    let recorded = placement
        .backend(&record.block)?
        .address(&repo.checkout.root, &own.id.workspace);
    Ok(
        match (
            recorded.as_ref().and_then(|it| it.as_row()),
            own.address.as_row(),
        ) {
            (Some(old), Some(new)) => {
                old.table == new.table
                    && repo.databases.label(&old.server) == repo.databases.label(&new.server)
            }
            _ => recorded.as_ref() == Some(&own.address),
        },
    )
}

/// Runs the call in a folder that has nothing but the stack's present backend.
pub(super) fn redirect(own: &Target, command: &mut Command) -> Result<Option<TempDir>> {
    let Some(block) = own
        .stack
        .as_ref()
        .and_then(|stack| backend::block_of(&stack.backend))
    else {
        return Ok(None);
    };
    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let dir = scratch.path();
    let settings = BackendRecord::settings(&block)?;
    let module = serde_json::json!({"terraform": {"backend": {&block.kind: settings}}});

    fs::write(
        &dir.join("backend.tf.json"),
        &module.to_string(),
        fs::PRIVATE,
    )?;
    BackendRecord::write(&dir.join(".terraform"), &block, false)?;
    command
        .current_dir(dir)
        .env_remove("TF_DATA_DIR")
        .env("TF_WORKSPACE", &own.id.workspace);
    Ok(Some(scratch))
}

/// The flags that a call on a local state gets, unless the user gives others.
pub(super) fn add_local_flags(placement: &Placement<'_>, command: &mut Command) {
    let verb = &placement.call.verb;
    // The stack's lock keeps writers out, and the engine's would keep other readers out too.
    if verb == "plan" {
        engine::add_flag(command, verb, "-lock=false");
    }
    // Its own backup would lie in clear in the working folder. The gate keeps an encrypted one.
    if placement.call.edits_state() {
        engine::add_flag(command, verb, "-backup=/dev/null");
    }
}
