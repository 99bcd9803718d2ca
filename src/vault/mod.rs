//! The Vault client. Every request goes to the configured address, and nothing is set up until one is made.
//!
//! A Vault that is unreachable or sealed gives errors of kind `Unavailable`, at once after the first.

pub mod auth;
pub mod credentials;
mod holder;
mod http;
mod lock;
mod transit;

use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

pub use auth::Login;
pub use credentials::Credentials;
pub use lock::{Latest, Lock};
use rustify::enums::{RequestMethod, RequestType, ResponseType};
use rustify::errors::ClientError as RestError;
use serde_json::Value;
pub use transit::TransitKey;
use vaultrs::client::VaultClient;
use vaultrs::error::ClientError;

use crate::env::{self, Secret};
use crate::error::{Error, Kind, Result, error, root_cause};
use crate::net;
use crate::notice::debug;
use crate::threads::{Memo, lock};

/// How long a failure to reach Vault stands before it is tried again.
const DOWN_FOR: Duration = Duration::from_secs(30);

pub struct Vault {
    /// `vault.address` of the settings.
    configured: Option<String>,
    login: Option<Login>,
    http: OnceLock<Result<http::Http>>,
    token: Mutex<Option<auth::Token>>,
    down: Mutex<Option<(Instant, Error)>>,
    mounts: Memo<String, Result<Mount>>,
    credentials: Mutex<Option<Result<Credentials>>>,
}

#[derive(Clone)]
struct Mount {
    /// With its final slash.
    path: String,
    kind: String,
    versioned: bool,
}

/// Why a request failed.
enum Failure {
    Status(u16, String),
    Other(Error),
}

impl Vault {
    pub fn new(address: Option<String>, login: Option<Login>) -> Self {
        let (http, token, down, mounts, credentials) = Default::default();
        Self {
            configured: address,
            login,
            http,
            token,
            down,
            mounts,
            credentials,
        }
    }

    /// Where requests go.
    pub fn address(&self) -> Result<&str> {
        let variable = env::var("VAULT_AGENT_ADDR").or(env::var("VAULT_ADDR"));
        let hint = "set VAULT_ADDR, or `vault.address` in .tgstate.yaml";
        let address = variable.or(self.configured.as_deref());
        address.ok_or_else(|| error!("no Vault address is set").hint(hint))
    }

    /// The address to write into files, which holds outside this machine.
    pub fn stable_address(&self) -> Result<&str> {
        let stable = self.configured.as_deref().or(env::var("VAULT_ADDR"));
        let address = stable.map_or_else(|| self.address(), Ok)?;
        Ok(address.trim_end_matches('/'))
    }

    /// Fails unless Vault answers and is unsealed.
    pub fn check_health(&self) -> Result<()> {
        let path = "sys/seal-status";
        let status = self.send(None, path, &async |client| raw(client, path, None).await);
        if status.map_err(|failure| failure.explain("read", path))?["sealed"] == false {
            return Ok(());
        }
        let error = error!("Vault is sealed").kind(Kind::Unavailable);
        Err(error.hint("unseal it"))
    }

    /// Vault's own time, in Unix seconds.
    fn now(&self) -> Result<i64> {
        let path = "sys/health";
        let answer = self.send(None, path, &async |client| {
            raw_with_status(client, path).await
        });
        let (_, answer) = answer.map_err(|failure| failure.explain("read", path))?;
        answer["server_time_utc"]
            .as_i64()
            .ok_or_else(|| error!("Vault does not tell its time"))
    }

    /// Reads a path, or with a body writes it.
    fn request(&self, path: &str, body: Option<Value>) -> Result<Value, Failure> {
        self.call(path, async |client| raw(client, path, body.clone()).await)
    }

    fn update(&self, path: &str, body: Value) -> Result<Value> {
        let answer = self.request(path, Some(body));
        answer.map_err(|failure| failure.explain("update", path))
    }

    /// Makes a request with the token, and logs in first or anew where there is no valid one.
    fn call<T>(
        &self,
        path: &str,
        request: impl AsyncFn(&VaultClient) -> Result<T, ClientError>,
    ) -> Result<T, Failure> {
        let token = auth::token(self)?;
        match self.send(token.as_ref(), path, &request) {
            Err(Failure::Status(403, _)) if auth::replace_invalid(self, token.as_ref())? => {
                self.send(auth::token(self)?.as_ref(), path, &request)
            }
            Err(Failure::Status(403, _)) if token.is_none() => {
                let hint =
                    "run `vault login`, set VAULT_TOKEN, or set `vault.login` in .tgstate.yaml";
                Err(error!("there is no Vault token").hint(hint).into())
            }
            answer => answer,
        }
    }

    fn send<T>(
        &self,
        token: Option<&Secret>,
        path: &str,
        request: &impl AsyncFn(&VaultClient) -> Result<T, ClientError>,
    ) -> Result<T, Failure> {
        if path.split('/').any(|part| matches!(part, "" | "." | "..")) {
            return Err(Failure::Other(error!("`{path}` is not a Vault path")));
        }
        let http = self.http.get_or_init(|| http::Http::new(self.address()?));
        let http = http.as_ref().map_err(Error::clone)?;
        let mut attempt = 0;
        loop {
            if let Some((since, error)) = &*lock(&self.down)
                && since.elapsed() < DOWN_FOR
            {
                return Err(Failure::Other(error.clone()));
            }
            debug!("vault: {path}");
            let client = http.client(token);
            let (failure, transient) = match net::block_on(request(&client)) {
                Ok(answer) => return Ok(answer),
                Err(error) => classify(error, &http.shown),
            };
            if !transient || attempt >= http.retries {
                if let Failure::Other(error) = &failure
                    && error.kind == Kind::Unavailable
                {
                    *lock(&self.down) = Some((Instant::now(), error.clone()));
                }
                return Err(failure);
            }
            let quota = matches!(failure, Failure::Status(429, _));
            let pause = Duration::from_millis(if quota { 1000 } else { 50 });
            std::thread::sleep(pause * (1 << attempt.min(3)));
            attempt += 1;
        }
    }

    /// The secrets engine that serves a path. Any token with some right under the mount may ask.
    fn mount(&self, path: &str) -> Result<Mount> {
        self.mounts.get(path.into(), || {
            let answer = self.request(&format!("sys/internal/ui/mounts/{path}"), None);
            let data = &answer.map_err(|failure| match failure {
                Failure::Status(403, _) => error!("Vault denied the token all access to {path} (permission denied)").hint(
                    format!("log in again if the token has expired; its policy needs path {path:?} {{ capabilities = [\"read\"] }}, with `data/` after a KV version 2 mount"),
                ),
                failure => failure.explain("read", path),
            })?["data"];
            let text = |key: &str| data[key].as_str().unwrap_or_default().to_owned();
            Ok(Mount { path: text("path"), kind: text("type"), versioned: data["options"]["version"] == "2" })
        })
    }

    /// The path by which the API knows a secret: in KV version 2, `data/` follows the mount.
    fn secret_path(&self, path: &str) -> Result<(String, bool)> {
        let mount = self.mount(path)?;
        Ok(match path.strip_prefix(&mount.path) {
            Some(rest) if mount.versioned && !rest.starts_with("data/") => {
                (format!("{}data/{rest}", mount.path), true)
            }
            _ => (path.into(), mount.versioned),
        })
    }

    /// Fails unless the token has each capability on the path.
    fn require(&self, path: &str, needed: &[&str]) -> Result<()> {
        let body = serde_json::json!({ "paths": [path] });
        let answer = self.update("sys/capabilities-self", body)?;
        let held = answer["capabilities"].as_array().into_iter().flatten();
        let has = |capability: &str| held.clone().any(|c| c == capability || c == "root");
        if needed.iter().all(|capability| has(capability)) {
            return Ok(());
        }
        let hint = format!("add to its policy: path {path:?} {{ capabilities = {needed:?} }}");
        Err(error!("the Vault token lacks a capability on {path}").hint(hint))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl Failure {
    fn explain(self, capability: &str, path: &str) -> Error {
        match self {
            Self::Status(403, _) => error!("Vault denied `{capability}` on {path} (permission denied)").hint(format!(
                "log in again if the token has expired; its policy needs: path {path:?} {{ capabilities = [{capability:?}] }}"
            )),
            Self::Status(404, _) => error!("Vault has nothing at {path}").hint("check the path in .tgstate.yaml"),
            Self::Status(code, reason) => error!("Vault answered {code} to `{capability}` on {path}: {reason}"),
            Self::Other(error) => error,
        }
    }
}

/// Words a failure without the response body, which may hold a secret, and tells whether a retry may help.
fn classify(error: ClientError, address: &str) -> (Failure, bool) {
    let (code, reason) = match error {
        ClientError::APIError { code, errors } => (code, errors.join("; ")),
        ClientError::RestClientError { source } => match source {
            RestError::ServerResponseError { code, .. } => (code, format!("status {code}")),
            RestError::RequestError { source, .. } | RestError::ResponseError { source } => {
                return classify_unanswered(&*source, source.downcast_ref(), address);
            }
            _ => return (not_vault(address), false),
        },
        _ => return (not_vault(address), false),
    };
    let reason = Vec::from_iter(reason.split_whitespace()).join(" ");
    let is_transient = matches!(code, 412 | 429 | 500);
    match code {
        501..=504 => (unavailable(address, &reason), true),
        _ => (Failure::Status(code, reason), is_transient),
    }
}

fn classify_unanswered(
    source: &dyn std::error::Error,
    request: Option<&reqwest::Error>,
    address: &str,
) -> (Failure, bool) {
    let cause = root_cause(source);
    if request.is_some_and(reqwest::Error::is_timeout) {
        return (unavailable(address, "it did not answer in time"), false);
    }
    let tls_words = ["certificate", "alert", "corrupt message"];
    let error = if request.is_some_and(reqwest::Error::is_redirect) {
        error!("Vault at {address} {cause}").hint("set VAULT_ADDR to the active node")
    } else if tls_words.iter().any(|word| cause.contains(word)) {
        error!("TLS to Vault at {address} failed: {cause}")
            .hint("check the address, VAULT_CACERT and VAULT_CLIENT_CERT")
    } else {
        return (unavailable(address, &cause), true);
    };
    (error.into(), false)
}

fn unavailable(address: &str, why: &str) -> Failure {
    let error = error!("Vault at {address} is unavailable: {why}").kind(Kind::Unavailable);
    Failure::Other(error.hint("check the address, and that Vault is up and unsealed"))
}

fn not_vault(address: &str) -> Failure {
    error!("the answer from {address} is not one of Vault's").into()
}

/// Any path, for the calls that vaultrs lacks or whose answers it cuts short.
struct Raw(String, Option<Value>);

impl rustify::Endpoint for Raw {
    type Response = Value;
    const REQUEST_BODY_TYPE: RequestType = RequestType::JSON;
    const RESPONSE_BODY_TYPE: ResponseType = ResponseType::JSON;

    fn path(&self) -> String {
        self.0.clone()
    }

    fn method(&self) -> RequestMethod {
        match self.1 {
            Some(_) => RequestMethod::PUT,
            None => RequestMethod::GET,
        }
    }

    fn body(&self) -> Result<Option<Vec<u8>>, RestError> {
        Ok(self.1.as_ref().map(|body| body.to_string().into()))
    }
}

async fn raw(client: &VaultClient, path: &str, body: Option<Value>) -> Result<Value, ClientError> {
    vaultrs::api::exec_with_no_result(client, Raw(path.into(), body)).await
}

/// Reads a path and gives the answer whatever its status, since vaultrs drops the body of an error.
async fn raw_with_status(client: &VaultClient, path: &str) -> Result<(u16, Value), ClientError> {
    use rustify::Endpoint;
    use rustify::client::Client;
    let endpoint = Raw(path.into(), None).with_middleware(&client.middle);
    let request = endpoint.request(client.http.base())?;
    let response = client.http.send(request).await?;
    let answer = serde_json::from_slice(response.body()).unwrap_or_default();
    Ok((response.status().as_u16(), answer))
}
