//! The HTTP client under vaultrs, set up from the `VAULT_*` variables as Vault's own client is.
//!
//! vaultrs's own set-up is not used: it turns verification off too easily, has no timeout, and follows any redirect
//! with the token.

use std::path::Path;

use reqwest::redirect::{Attempt, Policy};
use url::{Host, Url};
use vaultrs::api::EndpointMiddleware;
use vaultrs::client::{VaultClient, VaultClientSettings};

use crate::env::{self, Secret};
use crate::error::{Context, Result, error};
use crate::fs;
use crate::net::{self, Check, Tls};

pub struct Http {
    client: reqwest::Client,
    url: Url,
    /// The address without any user or password in it.
    pub shown: String,
    namespace: Option<String>,
    pub retries: u32,
}

impl Http {
    pub fn new(address: &str) -> Result<Self> {
        let socket = address.strip_prefix("unix://");
        let url =
            Url::parse(socket.map_or(address.trim().trim_end_matches('/'), |_| "http://localhost"))
                .ok();
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            error!("the Vault address is not an http, https or unix URL").hint("check VAULT_ADDR")
        })?;
        let timeout = match env::var("VAULT_CLIENT_TIMEOUT") {
            Some(text) => crate::config::parse_duration(text),
            None => Ok(net::TIMEOUT),
        };
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls()?.config()?)
            .timeout(timeout.context("VAULT_CLIENT_TIMEOUT")?)
            .redirect(Policy::custom(redirect));
        if let Some(proxy) = env::var("VAULT_PROXY_ADDR").or(env::var("VAULT_HTTP_PROXY")) {
            builder = builder.proxy(
                reqwest::Proxy::all(proxy).map_err(|_| error!("VAULT_PROXY_ADDR is not a URL"))?,
            );
        } else if is_loopback(&url) {
            builder = builder.no_proxy();
        }
        if let Some(socket) = socket {
            builder = builder.unix_socket(socket);
        }
        let namespace = env::var("VAULT_NAMESPACE").map(|name| header(name, "VAULT_NAMESPACE"));
        let retries = env::var("VAULT_MAX_RETRIES").map_or(Ok(2), str::parse);
        Ok(Self {
            client: builder.build().context("cannot set up the Vault client")?,
            shown: socket.map_or_else(|| url.origin().ascii_serialization(), String::from),
            url,
            namespace: namespace.transpose()?.map(String::from),
            retries: retries.context("VAULT_MAX_RETRIES")?,
        })
    }

    pub fn client(&self, token: Option<&Secret>) -> VaultClient {
        let token = token.map_or("", Secret::expose).into();
        VaultClient {
            http: rustify::clients::reqwest::Client::new(self.url.as_str(), self.client.clone()),
            middle: EndpointMiddleware {
                token,
                version: "v1".into(),
                wrap: None,
                namespace: self.namespace.clone(),
            },
            // Requests use the two fields above alone.
            settings: VaultClientSettings {
                address: self.url.clone(),
                ca_certs: Vec::new(),
                identity: None,
                timeout: None,
                token: String::new(),
                verify: true,
                version: 1,
                wrapping: false,
                namespace: None,
                proxy: None,
            },
        }
    }
}

/// Checks text that goes into a header, on which vaultrs would otherwise panic.
pub fn header<'a>(text: &'a str, source: &str) -> Result<&'a str> {
    let text = text.trim();
    if text.bytes().all(|byte| byte.is_ascii_graphic()) {
        Ok(text)
    } else {
        Err(error!("{source} holds spaces or unprintable characters"))
    }
}

/// A standby may name the active node, once. The token never follows it to plain HTTP.
fn redirect(attempt: Attempt<'_>) -> reqwest::redirect::Action {
    match attempt.previous() {
        [first]
            if attempt.url().scheme() == "https" || attempt.url().origin() == first.origin() =>
        {
            attempt.follow()
        }
        [_] => attempt.error("redirects to plain HTTP, where the token must not go"),
        _ => attempt.error("redirects more than once"),
    }
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

fn tls() -> Result<Tls> {
    let read = |name| {
        env::var(name)
            .map(|path| fs::read_required(Path::new(path)).map_err(|e| e.within(name)))
            .transpose()
    };
    let folder = |dir| {
        let entries = fs::list(Path::new(dir))?;
        let files = entries.iter().filter(|entry| entry.is_file());
        files.map(|f| Ok(fs::read_required(f)? + "\n")).collect()
    };
    let roots = match read("VAULT_CACERT")?.or(env::var("VAULT_CACERT_BYTES").map(String::from)) {
        None => env::var("VAULT_CAPATH")
            .map::<Result<String>, _>(folder)
            .transpose()?,
        roots => roots,
    };
    let identity = match (read("VAULT_CLIENT_CERT")?, read("VAULT_CLIENT_KEY")?) {
        (Some(certificate), Some(key)) => Some((certificate, Secret::new(key))),
        (None, None) => None,
        _ => {
            return Err(error!(
                "VAULT_CLIENT_CERT and VAULT_CLIENT_KEY must be set together"
            ));
        }
    };
    let skips = env::var("VAULT_SKIP_VERIFY").is_some_and(env::is_true);
    let check = [Check::ChainAndName, Check::Nothing][usize::from(skips)];
    Ok(Tls {
        check,
        roots,
        identity,
        server_name: env::var("VAULT_TLS_SERVER_NAME").map(String::from),
    })
}
