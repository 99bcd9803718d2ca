//! `.tgstate.yaml`. Every key is optional, and an unknown one is an error.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Deserializer};

use crate::error::{Result, error};
use crate::{fs, yaml};

pub const FILE: &str = ".tgstate.yaml";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub exclude: Vec<String>,
    local_state: Option<Pattern>,
    pub postgres: Postgres,
    pub vault: Vault,
    pub encryption: Encryption,
    pub git: Git,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Postgres {
    pub url: Option<String>,
    pub vault_credentials: Option<String>,
    pub owner: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Vault {
    pub address: Option<String>,
    pub login: Option<Login>,
    pub transit_key: Option<Pattern>,
    pub lock: Option<Pattern>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub method: Method,
    pub role: Option<String>,
    pub mount: Option<String>,
    pub jwt_file: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Kubernetes,
    Jwt,
    Approle,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Encryption {
    #[serde(deserialize_with = "duration")]
    pub key_max_age: Duration,
}

impl Default for Encryption {
    fn default() -> Self {
        let key_max_age = Duration::from_hours(30 * 24);
        Self { key_max_age }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Git {
    pub commit: bool,
}

/// Text in which `{path}` and `{name}` stand for a stack's.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(String);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if Self(text.clone()).fill("").contains(['{', '}']) {
            let message = format!("`{text}` may hold only the placeholders {{path}} and {{name}}");
            return Err(message);
        }
        Ok(Self(text))
    }
}

impl Pattern {
    pub fn fill(&self, path: &str) -> String {
        let name = path.rsplit('/').next().unwrap_or(path);
        let parts = self.0.split("{path}");
        Vec::from_iter(parts.map(|part| part.replace("{name}", name))).join(path)
    }

    pub fn is_unique(&self) -> bool {
        self.0.contains("{path}")
    }
}

impl Config {
    pub fn load(root: &Path) -> Result<Self> {
        let text = fs::read_text(&root.join(FILE), fs::CONFIG_LIMIT)?.unwrap_or_default();
        let config: Option<Self> = yaml::parse(&text).map_err(|error| error.within(FILE))?;
        Ok(config.unwrap_or_default())
    }

    /// Where a stack's state lay before the stack became Tier 1.
    pub fn local_state(&self, path: &str) -> String {
        let usual = Pattern("state/{path}/terraform.tfstate".into());
        self.local_state.as_ref().unwrap_or(&usual).fill(path)
    }

    /// What stands before and after the stack's path there, if the pattern has that once.
    pub fn around_local_state(&self) -> Option<(String, String)> {
        let shape = self.local_state("\0/\0");
        let (before, after) = shape.split_once("\0/\0")?;
        Some((before.into(), after.into()))
    }
}

/// Reads `90s`, `5m`, `1h30m`, `30d`, or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let seconds = text.parse().map(Duration::from_secs);
    let parsed = seconds.or_else(|_| humantime::parse_duration(text));
    parsed.map_err(|_| error!("`{text}` is not a duration such as 90s, 5m or 30d"))
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let value = serde_json::Value::deserialize(deserializer)?;
    parse_duration(&crate::json::text_of(&value)).map_err(serde::de::Error::custom)
}
