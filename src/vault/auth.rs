//! The token: where Vault's own client finds it, else from a login.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::json;

use super::http::header;
use super::{Failure, Vault, raw};
use crate::config::{self, Method};
use crate::env::{self, Secret};
use crate::error::{Context, Result, error};
use crate::fs;
use crate::threads::lock;

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
const LOOKUP: &str = "auth/token/lookup-self";

pub enum Login {
    /// The kubernetes and jwt methods. With no file, the JWT is in a variable.
    Jwt {
        mount: String,
        role: Option<String>,
        file: Option<PathBuf>,
    },
    AppRole {
        mount: String,
    },
}

impl Login {
    pub fn new(settings: &config::Login, root: &Path) -> Self {
        let mount = |default: &str| settings.mount.clone().unwrap_or_else(|| default.into());
        let role = settings.role.clone();
        let file = settings.jwt_file.as_ref().map(|file| root.join(file));
        match settings.method {
            Method::Approle => Self::AppRole {
                mount: mount("approle"),
            },
            Method::Jwt => Self::Jwt {
                mount: mount("jwt"),
                role,
                file,
            },
            Method::Kubernetes => Self::Jwt {
                mount: mount("kubernetes"),
                role,
                file: file.or(Some(SERVICE_ACCOUNT_TOKEN.into())),
            },
        }
    }
}

pub(super) struct Token {
    /// An agent adds its own token, so there may be none.
    secret: Option<Secret>,
    from_login: bool,
}

impl Vault {
    pub(super) fn token(&self) -> Result<Option<Secret>> {
        let mut token = lock(&self.token);
        if token.is_none() {
            *token = Some(match (stored_token()?, &self.login) {
                (None, Some(login)) => self.log_in(login)?,
                (secret, _) => Token {
                    secret,
                    from_login: false,
                },
            });
        }
        Ok(token.as_ref().and_then(|token| token.secret.clone()))
    }

    /// After a denial: logs in if the token itself is no good, and tells whether there is now another one to try.
    pub(super) fn replace_invalid(&self, denied: Option<&Secret>) -> Result<bool> {
        let Some(login) = &self.login else {
            return Ok(false);
        };
        let mut token = lock(&self.token);
        if let Some(token) = &*token
            && token.secret.as_ref() != denied
        {
            return Ok(true);
        }
        let invalid = matches!(
            self.send(denied, LOOKUP, &async |client| raw(client, LOOKUP, None)
                .await),
            Err(Failure::Status(403, _))
        );
        if invalid {
            *token = Some(self.log_in(login)?);
        }
        Ok(invalid)
    }

    fn log_in(&self, login: &Login) -> Result<Token> {
        let required = |name| {
            env::var(name).ok_or_else(|| error!("the Vault login needs {name}, which is not set"))
        };
        let (mount, body) = match login {
            Login::AppRole { mount } => (
                mount,
                json!({ "role_id": required("VAULT_ROLE_ID")?, "secret_id": env::var("VAULT_SECRET_ID") }),
            ),
            Login::Jwt { mount, role, file } => {
                let jwt = match file {
                    Some(file) => fs::read_required(file)
                        .map_err(|error| error.within("the Vault login's JWT"))?,
                    None => env::var("VAULT_ID_TOKEN")
                        .map_or_else(|| required("VAULT_JWT"), Ok)?
                        .into(),
                };
                (mount, json!({ "role": role, "jwt": jwt.trim() }))
            }
        };
        let path = format!("auth/{}/login", mount.trim_matches('/'));
        let answer = self.send(None, &path, &async |client| {
            raw(client, &path, Some(body.clone())).await
        });
        let answer = answer.map_err(|failure| match failure {
            Failure::Status(_, reason) => error!("Vault refused the login at {path}: {reason}")
                .hint("check `vault.login` in .tgstate.yaml, and that the role is bound to this identity"),
            Failure::Other(error) => error,
        })?;
        let token = answer["auth"]["client_token"]
            .as_str()
            .ok_or_else(|| error!("the login at {path} gave no token"))?;
        Ok(Token {
            secret: Some(Secret::new(header(token, "the login's token")?)),
            from_login: true,
        })
    }

    /// Makes sure of a valid token, and returns the time left to it if it can be renewed.
    pub fn check_token(&self) -> Result<Option<Duration>> {
        let data =
            self.request(LOOKUP, None)
                .map_err(|failure| match failure {
                    Failure::Status(403, _) => error!("the Vault token is invalid or has expired")
                        .hint("run `vault login`"),
                    failure => failure.explain("read", LOOKUP),
                })?;
        if data["data"]["renewable"] != true {
            return Ok(None);
        }
        Ok(data["data"]["ttl"].as_u64().map(Duration::from_secs))
    }

    /// Extends the token, and returns the time left to it.
    pub fn renew_token(&self) -> Result<Duration> {
        let path = "auth/token/renew-self";
        let answer = self
            .request(path, Some(json!({})))
            .map_err(|failure| failure.explain("update", path))?;
        let seconds = answer["auth"]["lease_duration"].as_u64();
        Ok(Duration::from_secs(seconds.unwrap_or_default()))
    }

    /// Whether any request has needed a token.
    pub fn in_use(&self) -> bool {
        lock(&self.token).is_some()
    }

    /// The token that a login gave, which no other program could find.
    pub fn login_token(&self) -> Option<Secret> {
        lock(&self.token)
            .as_ref()
            .filter(|token| token.from_login)?
            .secret
            .clone()
    }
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
