//! Connection strings, read as the engines' driver (Go's lib/pq) reads them. No error quotes one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::env::{self, Secret};
use crate::error::{Error, Result, error};
use crate::fs;
use crate::net::{Check, Tls};

/// Parameters that the driver uses itself, with their variables. Any other is a setting for the server.
const DRIVER: [(&str, &str); 16] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("passfile", "PGPASSFILE"),
    ("sslinline", ""),
    ("sslsni", ""),
    ("fallback_application_name", ""),
    ("role", ""),
];

/// Says that `PGUSER` and `PGPASSWORD` are the shared connection's, as tgstate exported them, and for no other server.
pub const SHARED_LOGIN: &str = "TGSTATE_SHARED_LOGIN";

#[derive(Clone, Default)]
pub struct ConnInfo {
    params: BTreeMap<String, String>,
    pub password: Option<Secret>,
}

fn malformed(why: &str) -> Error {
    error!("the PostgreSQL connection string is malformed: {why}")
        .hint("use postgres://HOST/DATABASE or key=value pairs, and percent-encode special characters in a URL")
}

impl ConnInfo {
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        let url = text.strip_prefix("postgres://");
        let url = url.or_else(|| text.strip_prefix("postgresql://"));
        let mut params = BTreeMap::from_iter(url.map_or_else(|| pairs(text), url_pairs)?);
        params.retain(|_, value| !value.is_empty());
        if !params.keys().all(|key| {
            key.chars()
                .all(|c| c.is_ascii_alphanumeric() || "_.".contains(c))
        }) {
            return Err(malformed("a parameter's name is not a word"));
        }
        let password = params.remove("password").map(Secret::new);
        Ok(Self { password, params })
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.params.get(key).map(String::as_str)
    }

    pub fn set_default(&mut self, key: &str, value: &str) {
        self.params.entry(key.into()).or_insert(value.into());
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.params.insert(key.into(), value.into());
    }

    pub fn remove(&mut self, key: &str) {
        self.params.remove(key);
    }

    /// Fills in what the string leaves out from the `PG*` variables.
    pub fn with_environment(mut self) -> Result<Self> {
        let mut unsupported = ["PGSERVICE", "PGHOSTADDR"].into_iter();
        if let Some(name) = unsupported.find(|name| env::var(name).is_some()) {
            return Err(error!("{name} is set, which the engines do not support")
                .hint(format!("unset {name}")));
        }
        let has_own_login = env::var(SHARED_LOGIN).is_none();
        for (key, variable) in DRIVER {
            if let Some(value) = env::var(variable)
                && (has_own_login || key != "user")
            {
                self.set_default(key, value);
            }
        }
        if has_own_login {
            self.password = self.password.or(env::var("PGPASSWORD").map(Secret::new));
        }
        self.port()?;
        Ok(self)
    }

    pub fn host(&self) -> &str {
        self.get("host").unwrap_or("localhost")
    }

    pub fn port(&self) -> Result<u16> {
        let port = self.get("port").map_or(Ok(5432), str::parse);
        port.map_err(|_| malformed("the port is not a number"))
    }

    pub fn is_socket(&self) -> bool {
        self.host().starts_with('/')
    }

    pub fn same_server(&self, other: &Self) -> bool {
        self.host() == other.host() && self.port().ok() == other.port().ok()
    }

    /// The server and database, for messages and for telling servers apart.
    pub fn label(&self) -> String {
        let (port, database) = (self.port().unwrap_or(0), self.get("dbname").unwrap_or(""));
        format!("{}:{port}/{database}", self.host())
    }

    /// The server's settings, as the `options` of a start-up message.
    pub fn options(&self) -> String {
        let is_drivers = |key: &str| DRIVER.iter().any(|(known, _)| *known == key);
        let settings = self.params.iter().filter(|(key, _)| !is_drivers(key));
        let settings = settings.map(|(key, value)| {
            let value = value.replace('\\', "\\\\").replace(' ', "\\ ");
            format!("-c {key}={value}")
        });
        let given = self.get("options").map(String::from);
        Vec::from_iter(given.into_iter().chain(settings)).join(" ")
    }

    /// The string as the driver's variables, but for the login.
    pub fn to_variables(&self) -> Vec<(&'static str, String)> {
        let mut info = self.clone();
        let role = self
            .get("role")
            .map(|role| format!(" -c role={}", role.replace(' ', "\\ ")));
        info.set(
            "options",
            (self.options() + &role.unwrap_or_default()).trim(),
        );
        let named = DRIVER
            .iter()
            .filter(|(key, name)| !name.is_empty() && *key != "user");
        let values = named.filter_map(|(key, name)| Some((*name, info.get(key)?.to_owned())));
        values.filter(|(_, value)| !value.is_empty()).collect()
    }

    /// The string as a URL with no password.
    pub fn to_url(&self) -> String {
        const KEPT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        let encode = |text| utf8_percent_encode(text, KEPT).to_string();
        let mut params = BTreeMap::from_iter(self.params.iter().map(|(k, v)| (&**k, &**v)));
        let mut url = String::from("postgres://");
        if let Some(host) = self.get("host").filter(|host| encode(host) == *host) {
            params.remove("host");
            url.extend(params.remove("user").map(|user| encode(user) + "@"));
            url.push_str(host);
            let port = params.remove("port");
            url.extend(port.map(|port| format!(":{}", encode(port))));
        }
        url.push('/');
        url.extend(params.remove("dbname").map(encode));
        for (index, (key, value)) in params.into_iter().enumerate() {
            url.push(if index == 0 { '?' } else { '&' });
            url += &format!("{key}={}", encode(value));
        }
        url
    }

    /// Only what names the database and the user. Any other parameter could be a secret, or mean nothing elsewhere.
    pub fn without_secrets(&self) -> Self {
        let mut params = self.params.clone();
        params
            .retain(|key, _| ["host", "port", "dbname", "user", "sslmode"].contains(&key.as_str()));
        let password = None;
        Self { params, password }
    }

    /// The first line of the password file that matches.
    pub fn filed_password(&self, user: &str) -> Result<Option<Secret>> {
        use std::os::unix::fs::PermissionsExt;
        let named = self.get("passfile").map(PathBuf::from);
        let path = named.or_else(|| env::in_home(".pgpass"));
        let Some(path) = path.filter(|path| {
            path.metadata()
                .is_ok_and(|meta| meta.permissions().mode() & 0o077 == 0)
        }) else {
            return Ok(None);
        };
        let (mut host, port) = (self.host(), self.port()?.to_string());
        if self.is_socket() {
            host = "localhost";
        }
        let wanted = [host, &port, self.get("dbname").unwrap_or(user), user];
        let text = fs::read_required(&path)?;
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        let mut lines = lines.map(password_fields);
        let found = lines.find(|fields| {
            fields.len() == 5 && fields.iter().zip(wanted).all(|(f, w)| f == "*" || f == w)
        });
        Ok(found.and_then(|mut fields| fields.pop()).map(Secret::new))
    }

    pub fn tls(&self) -> Result<Option<Tls>> {
        let check = match self.get("sslmode").unwrap_or("require") {
            _ if self.is_socket() => return Ok(None),
            "disable" => return Ok(None),
            "require" if self.get("sslrootcert").is_none() => Check::Nothing,
            "require" | "verify-ca" => Check::Chain,
            "verify-full" => Check::ChainAndName,
            "prefer" | "allow" => {
                return Err(error!(
                    "sslmode prefer and allow can drop TLS silently, and the engines reject them"
                )
                .hint("use sslmode=verify-full, verify-ca, require or disable"));
            }
            _ => {
                let why = "sslmode is not verify-full, verify-ca, require or disable";
                return Err(malformed(why));
            }
        };
        let pem = |key: &str, default: Option<&str>| match self.get(key) {
            Some("system") => Ok(None),
            Some(text) if self.get("sslinline") == Some("true") => Ok(Some(text.to_owned())),
            Some(path) => fs::read_required(Path::new(path))
                .map(Some)
                .map_err(|error| error.within(key)),
            None => default
                .and_then(env::in_home)
                .map_or(Ok(None), |path| fs::read_text(&path, fs::CONFIG_LIMIT)),
        };
        let key = || {
            pem("sslkey", Some(".postgresql/postgresql.key"))?
                .ok_or_else(|| error!("sslcert needs an sslkey"))
        };
        let certificate = pem("sslcert", Some(".postgresql/postgresql.crt"))?;
        let identity = certificate
            .map(|certificate| Ok::<_, Error>((certificate, Secret::new(key()?))))
            .transpose()?;
        Ok(Some(Tls {
            check,
            roots: pem("sslrootcert", None)?,
            identity,
            server_name: None,
        }))
    }
}

fn url_pairs(url: &str) -> Result<Vec<(String, String)>> {
    let (rest, query) = url.split_once('?').unwrap_or((url, ""));
    let (authority, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    // A password with a bare `/`, `?` or `#` would otherwise end up in a field that messages show.
    let mut keys = query.split('&').flat_map(|pair| pair.split('=').next());
    if url.contains('#') || dbname.contains('@') || keys.any(|key| key.contains('@')) {
        return Err(malformed("it has a stray `@` or `#`"));
    }
    let (login, server) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (host, port) = match server.rsplit_once(':') {
        Some(parts) if !server.ends_with(']') => parts,
        _ => (server, ""),
    };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    let decode = |(key, value): (&str, &str)| {
        let value = percent_decode_str(value).decode_utf8();
        let value = value.map_err(|_| malformed("an escape is not UTF-8"))?;
        Ok((key.to_owned(), value.into_owned()))
    };
    let keys = ["user", "password", "host", "port", "dbname"].into_iter();
    let parts = keys.zip([user, password, host, port, dbname]);
    let query = url::form_urlencoded::parse(query.as_bytes()).into_owned();
    parts.map(decode).chain(query.map(Ok)).collect()
}

fn pairs(mut text: &str) -> Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let split = text.split_once('=');
        let (key, rest) = split.ok_or_else(|| malformed("a word has no `=`"))?;
        let quoted = rest.trim_start().strip_prefix('\'');
        let mut characters = quoted.unwrap_or(rest.trim_start()).chars();
        let mut value = String::new();
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some('\'') if quoted.is_some() => break,
                Some(character) if quoted.is_some() || !character.is_whitespace() => {
                    value.push(character)
                }
                None if quoted.is_some() => return Err(malformed("a quote is not closed")),
                _ => break,
            }
        }
        pairs.push((key.trim().into(), value));
        text = characters.as_str().trim_start();
    }
    Ok(pairs)
}

fn password_fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            '\\' => field.extend(characters.next()),
            ':' => fields.push(std::mem::take(&mut field)),
            _ => field.push(character),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
#[test]
fn each_spelling_gives_its_server_and_password() {
    for (text, label, password) in [
        ("postgres://u@h/d", "h:5432/d", None),
        ("postgresql://u:p%40%2F@h:1/d%20e", "h:1/d e", Some("p@/")),
        ("postgres://[::1]:2/d?password=p", "::1:2/d", Some("p")),
        ("postgres:///d?host=/run/pg", "/run/pg:5432/d", None),
        ("host = h port=3 dbname='d e'", "h:3/d e", None),
        (r"host=h password='p\'q r'", "h:5432/", Some("p'q r")),
    ] {
        let info = ConnInfo::parse(text).unwrap();
        assert_eq!(info.label(), label);
        assert_eq!(info.password.as_ref().map(Secret::expose), password);
        let again = ConnInfo::parse(&info.to_url()).unwrap();
        assert!(again.label() == label && again.password.is_none(), "{text}");
    }
    for text in ["SECRET", "password='SECRET", "mysql://u:SECRET@h/d"] {
        let error = ConnInfo::parse(text).err().expect(text);
        assert!(!error.message.contains("SECRET"), "{error}");
    }
}
