//! The token: where Vault's own client finds it, else from a login.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use super::http::header;
use super::{Failure, Vault, raw};
use crate::config::{self, Method};
use crate::env::{self, Secret};
use crate::error::{Context, Error, Result, error};
use crate::fs;
use crate::threads::lock;

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
const LOOKUP: &str = "auth/token/lookup-self";

pub struct Login {
    pub settings: config::Login,
    pub root: PathBuf,
}

impl Login {
    /// The path to write to, and the body.
    fn request(&self) -> Result<(String, Value)> {
        let settings = &self.settings;
        let unset = |name| error!("the Vault login needs {name}, which is not set");
        let required = |name| env::var(name).ok_or_else(|| unset(name));
        let of_jwt = |error: Error| error.within("the Vault login's JWT");
        let with_jwt = |default: Option<&str>| {
            let file = settings.jwt_file.as_ref().map(|file| self.root.join(file));
            let jwt = match (
                file.or(default.map(PathBuf::from)),
                env::var("VAULT_ID_TOKEN"),
            ) {
                (Some(file), _) => fs::read_required(&file).map_err(of_jwt)?,
                (None, Some(jwt)) => jwt.into(),
                (None, None) => required("VAULT_JWT")?.into(),
            };
            Result::<_>::Ok(json!({ "role": settings.role, "jwt": jwt.trim() }))
        };
        let (method, body) = match settings.method {
            Method::Jwt => ("jwt", with_jwt(None)?),
            Method::Kubernetes => ("kubernetes", with_jwt(Some(SERVICE_ACCOUNT_TOKEN))?),
            Method::Approle => {
                let (role, secret) = (required("VAULT_ROLE_ID")?, env::var("VAULT_SECRET_ID"));
                ("approle", json!({ "role_id": role, "secret_id": secret }))
            }
        };
        let mount = settings.mount.as_deref().unwrap_or(method);
        Ok((format!("auth/{}/login", mount.trim_matches('/')), body))
    }
}

pub(super) struct Token {
    /// An agent adds its own token, so there may be none.
    secret: Option<Secret>,
    from_login: bool,
}

pub fn token(vault: &Vault) -> Result<Option<Secret>> {
    let mut token = lock(&vault.token);
    if token.is_none() {
        *token = Some(match (stored_token()?, &vault.login) {
            (None, Some(login)) => log_in(vault, login)?,
            (secret, _) => Token {
                secret,
                from_login: false,
            },
        });
    }
    Ok(token.as_ref().and_then(|token| token.secret.clone()))
}

/// After a denial: logs in if the token itself is no good, and tells whether there is now another one to try.
pub(super) fn replace_invalid(vault: &Vault, denied: Option<&Secret>) -> Result<bool> {
    let Some(login) = &vault.login else {
        return Ok(false);
    };
    let mut token = lock(&vault.token);
    if let Some(token) = &*token
        && token.secret.as_ref() != denied
    {
        return Ok(true);
    }
    let lookup = async |client: &_| raw(client, LOOKUP, None).await;
    let answer = vault.send(denied, LOOKUP, &lookup);
    let invalid = matches!(answer, Err(Failure::Status(403, _)));
    if invalid {
        *token = Some(log_in(vault, login)?);
    }
    Ok(invalid)
}

fn log_in(vault: &Vault, login: &Login) -> Result<Token> {
    let (path, body) = login.request()?;
    let answer = vault.send(None, &path, &async |client| {
        raw(client, &path, Some(body.clone())).await
    });
    let answer = answer.map_err(|failure| match failure {
        Failure::Status(_, reason) => error!("Vault refused the login at {path}: {reason}").hint(
            "check `vault.login` in .tgstate.yaml, and that the role is bound to this identity",
        ),
        Failure::Other(error) => error,
    })?;
    let token = answer["auth"]["client_token"].as_str();
    let token = token.ok_or_else(|| error!("the login at {path} gave no token"))?;
    Ok(Token {
        secret: Some(Secret::new(header(token, "the login's token")?)),
        from_login: true,
    })
}

/// Makes sure of a valid token, and returns the time left to it if it can be renewed.
pub fn check_token(vault: &Vault) -> Result<Option<Duration>> {
    let data = match vault.request(LOOKUP, None) {
        Err(Failure::Status(403, _)) => {
            let error = error!("the Vault token is invalid or has expired");
            return Err(error.hint("run `vault login`"));
        }
        answer => answer.map_err(|failure| failure.explain("read", LOOKUP))?,
    };
    if data["data"]["renewable"] != true {
        return Ok(None);
    }
    Ok(data["data"]["ttl"].as_u64().map(Duration::from_secs))
}

/// The time left to a token that neither a renewal nor a new login will extend, if an apply may well outlast it.
pub fn ends_soon(vault: &Vault) -> Option<Duration> {
    const LONG_APPLY: u64 = 30 * 60;
    if vault.login.is_some() {
        return None;
    }
    let data = &vault.request(LOOKUP, None).ok()?["data"];
    let is_capped = data["explicit_max_ttl"]
        .as_u64()
        .is_some_and(|cap| (1..LONG_APPLY).contains(&cap));
    let left = data["ttl"]
        .as_u64()
        .filter(|left| (1..LONG_APPLY).contains(left))?;
    (data["renewable"] != true || is_capped).then(|| Duration::from_secs(left))
}

/// Extends the token, and returns the time left to it.
pub fn renew_token(vault: &Vault) -> Result<Duration> {
    let answer = vault.update("auth/token/renew-self", json!({}))?;
    let seconds = answer["auth"]["lease_duration"].as_u64();
    Ok(Duration::from_secs(seconds.unwrap_or_default()))
}

/// Whether any request has needed a token.
pub fn in_use(vault: &Vault) -> bool {
    lock(&vault.token).is_some()
}

/// The token that a login gave, which no other program could find.
pub fn login_token(vault: &Vault) -> Option<Secret> {
    let token = lock(&vault.token);
    let token = token.as_ref().filter(|token| token.from_login);
    token?.secret.clone()
}

fn stored_token() -> Result<Option<Secret>> {
    let in_home =
        |name| env::in_home(name).map_or(Ok(None), |path| fs::read_text(&path, fs::CONFIG_LIMIT));
    let (text, source) = if let Some(token) = env::var("VAULT_TOKEN") {
        (token.into(), "VAULT_TOKEN")
    } else if let Some(helper) = helper()? {
        let mut command = Command::new(&helper);
        let output = command.arg("get").stdin(Stdio::null()).output();
        let output = output.context(format_args!("cannot run the Vault token helper {helper}"))?;
        if let status = output.status
            && !status.success()
        {
            return Err(error!("the Vault token helper {helper} failed ({status})"));
        }
        (fs::decode(output.stdout)?, "the token helper's answer")
    } else {
        let file = in_home(".vault-token")?;
        (file.unwrap_or_default(), "~/.vault-token")
    };
    Ok(Some(header(&text, source)?)
        .filter(|token| !token.is_empty())
        .map(Secret::new))
}

fn helper() -> Result<Option<String>> {
    let path = env::var("VAULT_CONFIG_PATH")
        .map(PathBuf::from)
        .or_else(|| env::in_home(".vault"));
    let Some(path) = path.filter(|path| Path::is_file(path)) else {
        return Ok(None);
    };
    let body = hcl_edit::parser::parse_body(&fs::read_required(&path)?)
        .map_err(|_| error!("{} is not HCL", path.display()))?;
    let helper = body.get_attribute("token_helper");
    let helper = helper.and_then(|helper| helper.value.as_str());
    Ok(helper.filter(|path| !path.is_empty()).map(String::from))
}
