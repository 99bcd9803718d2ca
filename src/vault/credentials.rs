//! The database login: static, dynamic or from a KV secret. It is fetched once and shared.

use std::time::Duration;

use serde_json::json;

use super::{Failure, Vault};
use crate::env::Secret;
use crate::error::{Result, error};
use crate::threads::lock;

#[derive(Clone)]
pub struct Credentials {
    pub username: String,
    pub password: Secret,
    /// A dynamic login's lease, and how long it lasts.
    lease: Option<(String, Duration)>,
    fetched_again: bool,
}

/// The login at `path`. If the database has just rejected its password, it may have been rotated, and is fetched
/// once more.
pub fn get(vault: &Vault, path: &str, rejected: Option<&Secret>) -> Result<Credentials> {
    let mut cached = lock(&vault.credentials);
    let stale = matches!(&*cached, Some(Ok(known)) if Some(&known.password) == rejected && !known.fetched_again);
    if stale {
        *cached = None;
    }
    let fetch = || fetch(vault, path.trim_matches('/'), stale);
    let fetched = cached.get_or_insert_with(fetch).clone();
    fetched.map_err(|error| error.within("cannot get the database credentials"))
}

/// Starts with a login that a process above has fetched, and renews.
pub fn assume(vault: &Vault, username: &str, password: Secret) {
    lock(&vault.credentials).get_or_insert(Ok(Credentials {
        username: username.into(),
        password,
        lease: None,
        fetched_again: false,
    }));
}

fn api_path(vault: &Vault, path: &str) -> Result<(String, bool)> {
    let is_login = matches!(path.rsplit('/').nth(1), Some("creds" | "static-creds"));
    if is_login && path.starts_with("database/") {
        return Ok((path.into(), false));
    }
    vault.secret_path(path)
}

fn fetch(vault: &Vault, path: &str, fetched_again: bool) -> Result<Credentials> {
    let (path, versioned) = api_path(vault, path)?;
    let hint = "check `postgres.vault_credentials`";
    let answer = vault
        .request(&path, None)
        .map_err(|failure| match failure {
            Failure::Status(400, _) => failure.explain("read", &path).hint(hint),
            failure => failure.explain("read", &path),
        })?;
    let outer = &answer["data"];
    let data = if versioned { &outer["data"] } else { outer };
    let lacks = |name| error!("the secret at {path} has no `{name}` field");
    let field = |name| data[name].as_str().ok_or_else(|| lacks(name));
    let id = answer["lease_id"].as_str().map(String::from);
    let lasts = answer["lease_duration"].as_u64().map(Duration::from_secs);
    let renewable = answer["renewable"] == true;
    Ok(Credentials {
        username: field("username")?.into(),
        password: Secret::new(field("password")?),
        lease: if renewable { id.zip(lasts) } else { None },
        fetched_again,
    })
}

pub fn require(vault: &Vault, path: &str) -> Result<()> {
    vault.require(&api_path(vault, path.trim_matches('/'))?.0, &["read"])
}

/// The lease of the login in use, and how long it lasts.
pub fn lease(vault: &Vault) -> Option<(String, Duration)> {
    let credentials = lock(&vault.credentials);
    credentials.as_ref()?.as_ref().ok()?.lease.clone()
}

/// Extends a lease, and returns the time left to it.
pub fn renew_lease(vault: &Vault, lease: &str) -> Result<Duration> {
    let answer = vault.update("sys/leases/renew", json!({ "lease_id": lease }))?;
    let seconds = answer["lease_duration"].as_u64();
    Ok(Duration::from_secs(seconds.unwrap_or_default()))
}
