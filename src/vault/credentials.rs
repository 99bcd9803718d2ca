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

impl Vault {
    /// The login at `path`. If the database has just rejected its password, it may have been rotated, and is fetched
    /// once more.
    pub fn credentials(&self, path: &str, rejected: Option<&Secret>) -> Result<Credentials> {
        let mut cached = lock(&self.credentials);
        let stale = matches!(&*cached, Some(Ok(known)) if Some(&known.password) == rejected && !known.fetched_again);
        if stale {
            *cached = None;
        }
        cached
            .get_or_insert_with(|| self.fetch(path.trim_matches('/'), stale))
            .clone()
    }

    fn api_path(&self, path: &str) -> Result<(String, bool)> {
        let from_database = matches!(path.rsplit('/').nth(1), Some("creds" | "static-creds"))
            && path.starts_with("database/");
        if from_database {
            Ok((path.into(), false))
        } else {
            self.secret_path(path)
        }
    }

    fn fetch(&self, path: &str, fetched_again: bool) -> Result<Credentials> {
        let read = || {
            let (path, versioned) = self.api_path(path)?;
            let answer = self.request(&path, None).map_err(|failure| match failure {
                Failure::Status(400, _) => failure
                    .explain("read", &path)
                    .hint("check `postgres.vault_credentials`"),
                failure => failure.explain("read", &path),
            })?;
            let outer = &answer["data"];
            let data = if versioned { &outer["data"] } else { outer };
            let field = |name| {
                data[name]
                    .as_str()
                    .ok_or_else(|| error!("the secret at {path} has no `{name}` field"))
            };
            let id = answer["lease_id"].as_str().map(String::from);
            let lasts = answer["lease_duration"].as_u64().map(Duration::from_secs);
            let renewable = answer["renewable"] == true;
            let lease = if renewable { id.zip(lasts) } else { None };
            Ok(Credentials {
                username: field("username")?.into(),
                password: Secret::new(field("password")?),
                lease,
                fetched_again,
            })
        };
        read().map_err(|error: crate::error::Error| {
            error.within("cannot get the database credentials")
        })
    }

    pub fn require_credentials(&self, path: &str) -> Result<()> {
        self.require(&self.api_path(path.trim_matches('/'))?.0, &["read"])
    }

    /// The lease of the login in use, and how long it lasts.
    pub fn lease(&self) -> Option<(String, Duration)> {
        let credentials = lock(&self.credentials);
        credentials.as_ref()?.as_ref().ok()?.lease.clone()
    }

    /// Extends a lease, and returns the time left to it.
    pub fn renew_lease(&self, lease: &str) -> Result<Duration> {
        let path = "sys/leases/renew";
        let answer = self
            .request(path, Some(json!({ "lease_id": lease })))
            .map_err(|failure| failure.explain("update", path))?;
        Ok(Duration::from_secs(
            answer["lease_duration"].as_u64().unwrap_or_default(),
        ))
    }
}
