//! The checks of Vault and the databases that `doctor` and `bootstrap` share. Each adds its lines to a report.

use std::sync::Arc;

use indexmap::IndexMap;

use super::{Outcome, Repo, Report};
use crate::backend::Variables;
use crate::env::{self, Secret};
use crate::error::Result;
use crate::model::{ServerId, shared_refusal};
use crate::pg::Server;
use crate::stack::{Stack, Target};
use crate::vault::auth;

pub use super::gather::{check_lock_path, check_reaches_git};

/// Fails if another stack has the target's address, or PostgreSQL would cut its name to one that another may have.
pub fn check_unshared(repo: &Repo, target: &Target) -> Result<()> {
    if let Some(row) = target.address.as_row() {
        row.table.check()?;
    }
    let other = repo.owners()?.sharing(repo, target);
    other.map_or(Ok(()), |other| Err(shared_refusal(&target.address, &other)))
}

pub fn uses_vault_login(repo: &Repo, stacks: &[Arc<Stack>]) -> bool {
    let server = |stack: &Arc<Stack>| repo.databases.server(&stack.pg()?.server).ok();
    let mut servers = stacks.iter().filter_map(server);
    servers.any(|server| server.uses_login())
}

pub fn uses_vault(repo: &Repo, stacks: &[Arc<Stack>]) -> bool {
    let settings = &repo.config.vault;
    settings.login.is_some()
        || settings.lock.is_some()
        || settings.transit_key.is_some()
        || uses_vault_login(repo, stacks)
}

/// Returns whether Vault can be used.
pub fn vault(repo: &Repo, report: &mut Report) -> bool {
    let vault = &repo.vault;
    let origin = |address: &str| match url::Url::parse(address) {
        Ok(url) if url.has_host() => url.origin().ascii_serialization(),
        _ => "set".into(),
    };
    let lasts = |left| match left {
        Some(left) => format!("valid for {}", humantime::format_duration(left)),
        None => "valid".into(),
    };
    let is_open = |()| "reachable and unsealed".into();
    report.check("vault address", vault.address().map(origin))
        && report.check("vault seal", vault.check_health().map(is_open))
        && report.check("vault token", auth::check_token(vault).map(lasts))
}

/// Connects to each server of the Tier 1 stacks, and returns those that answer, with their stacks.
pub fn databases<'a>(
    repo: &Repo,
    stacks: &'a [Arc<Stack>],
    vault_works: bool,
    report: &mut Report,
) -> Vec<(Arc<Server>, Vec<&'a Stack>)> {
    let (mut by_label, mut reached) = (IndexMap::new(), Vec::new());
    for (stack, pg) in stacks.iter().filter_map(|stack| Some((stack, stack.pg()?))) {
        let group = by_label.entry(repo.databases.label(&pg.server));
        group.or_insert((&pg.server, Vec::new())).1.push(&**stack);
    }
    for (id, stacks) in by_label.into_values() {
        match repo.databases.server(id) {
            Err(error) => _ = report.check("database", Err(error)),
            Ok(server) if server.uses_login() && !vault_works => report.note(
                "database",
                Outcome::Skipped,
                "its credentials come from Vault",
            ),
            Ok(server) if connects(&server, report) => reached.push((server, stacks)),
            Ok(_) => {}
        }
    }
    reached
}

fn connects(server: &Server, report: &mut Report) -> bool {
    let mut tls = format!(
        "sslmode={}",
        server.info.get("sslmode").unwrap_or("require")
    );
    if server.info.is_socket() {
        tls = "a Unix socket".into();
    }
    let described = |_| format!("{}, {tls}, primary, UTF8", server.info.label());
    let user = server.credentials(None).map(|(user, _)| user);
    report.check("credentials", user.map(|user| format!("user {user}")))
        && report.check("database", server.is_pooled().map(described))
}

/// The variables that let another program use these stacks, and this one's Vault session.
pub fn variables(repo: &Repo, stacks: &[&Stack]) -> Result<Variables> {
    let servers = stacks.iter().filter_map(|stack| Some(&stack.pg()?.server));
    variables_of_servers(repo, &Vec::from_iter(servers))
}

pub fn variables_of_servers(repo: &Repo, servers: &[&ServerId]) -> Result<Variables> {
    let database = repo.databases.variables(servers)?;
    let address = env::var("VAULT_ADDR").or(repo.config.vault.address.as_deref());
    let mut variables = Vec::from_iter(address.map(|address| ("VAULT_ADDR", Secret::new(address))));
    variables.extend(auth::login_token(&repo.vault).map(|token| ("VAULT_TOKEN", token)));
    variables.extend(database);
    Ok(variables)
}
