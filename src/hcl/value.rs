//! HCL values and their conversions.

use std::collections::BTreeMap;

use super::{Outcome, Problem, Severity};

pub type Map = BTreeMap<String, Value>;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    Number(f64),
    String(String),
    List(Vec<Value>),
    Map(Map),
    /// An element that could not be evaluated, which fails only what uses it.
    Failed(Box<Problem>),
    /// Another configuration, or its locals, by scope. Evaluated when an attribute is asked for.
    Config(usize),
    Locals(usize),
}

/// Larger numbers have digits that f64 lacks and Terragrunt keeps.
const EXACT: f64 = (1u64 << 53) as f64;

impl Value {
    pub(super) fn deferred(outcome: Outcome<Self>) -> Self {
        outcome.unwrap_or_else(|problem| Self::Failed(problem.into()))
    }

    fn not(&self, wanted: &str) -> Problem {
        match self {
            Self::Failed(problem) => (**problem).clone(),
            _ => Severity::Unsupported.because(format!("expected {wanted}")),
        }
    }

    pub(super) fn raise(self) -> Outcome<Self> {
        if let Self::Failed(problem) = self {
            Err(*problem)
        } else {
            Ok(self)
        }
    }

    pub fn string(&self) -> Outcome<String> {
        match self {
            Self::String(text) => Ok(text.clone()),
            Self::Bool(flag) => Ok(flag.to_string()),
            Self::Number(_) => Ok(self.integer()?.to_string()),
            _ => Err(self.not("a string")),
        }
    }

    pub fn bool(&self) -> Outcome<bool> {
        match self {
            Self::Bool(flag) => Ok(*flag),
            Self::String(text) => text.parse().map_err(|_| self.not("true or false")),
            _ => Err(self.not("true or false")),
        }
    }

    pub(super) fn number(&self) -> Outcome<f64> {
        match self {
            Self::Number(number) => Ok(*number),
            Self::String(text) => text.parse().map_err(|_| self.not("a number")),
            _ => Err(self.not("a number")),
        }
    }

    pub(super) fn integer(&self) -> Outcome<i64> {
        let number = self.number()?;
        if number.fract() == 0.0 && number.abs() < EXACT {
            Ok(number as i64)
        } else {
            Err(self.not("a whole number"))
        }
    }

    pub fn list(&self) -> Outcome<&[Self]> {
        if let Self::List(items) = self {
            Ok(items)
        } else {
            Err(self.not("a list"))
        }
    }

    pub fn map(&self) -> Outcome<&Map> {
        if let Self::Map(entries) = self {
            Ok(entries)
        } else {
            Err(self.not("an object"))
        }
    }

    /// An attribute that is set and not null. Null has none.
    pub fn get(&self, key: &str) -> Outcome<Option<&Self>> {
        if *self == Self::Null {
            return Ok(None);
        }
        match self.map()?.get(key) {
            None | Some(Self::Null) => Ok(None),
            Some(failed @ Self::Failed(_)) => Err(failed.not("")),
            value => Ok(value),
        }
    }

    /// The same, as null if it is not set.
    pub fn block(&self, key: &str) -> Outcome<&Self> {
        Ok(self.get(key)?.unwrap_or(&Self::Null))
    }

    pub fn get_string(&self, key: &str) -> Outcome<Option<String>> {
        self.get(key)?.map(Self::string).transpose()
    }

    pub fn get_bool(&self, key: &str) -> Outcome<Option<bool>> {
        self.get(key)?.map(Self::bool).transpose()
    }

    /// The values of the object under `key`, if there is one.
    pub fn each(&self, key: &str) -> Outcome<Vec<&Self>> {
        let map = self.get(key)?.map(Self::map).transpose()?;
        Ok(map.into_iter().flat_map(Map::values).collect())
    }

    /// A backend's setting as the engines record it.
    pub fn to_json(&self) -> Outcome<serde_json::Value> {
        Ok(match self {
            Self::Null => serde_json::Value::Null,
            Self::Bool(flag) => (*flag).into(),
            other => other.string()?.into(),
        })
    }

    /// Roughly the bytes that a copy takes.
    pub(super) fn weight(&self) -> usize {
        let entry = |(key, value): (&String, &Self)| key.len() + value.weight();
        32 + match self {
            Self::String(text) => text.len(),
            Self::List(items) => items.iter().map(Self::weight).sum(),
            Self::Map(entries) => entries.iter().map(entry).sum(),
            _ => 0,
        }
    }
}

impl From<serde_json::Value> for Value {
    fn from(json: serde_json::Value) -> Self {
        use serde_json::Value as Json;
        match json {
            Json::Null => Self::Null,
            Json::Bool(flag) => Self::Bool(flag),
            Json::Number(number) => Self::Number(number.as_f64().unwrap_or(f64::NAN)),
            Json::String(text) => Self::String(text),
            Json::Array(items) => Self::List(items.into_iter().map(Self::from).collect()),
            Json::Object(entries) => {
                let entries = entries.into_iter().map(|(key, value)| (key, value.into()));
                Self::Map(entries.collect())
            }
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.into())
    }
}

impl From<&std::path::Path> for Value {
    fn from(path: &std::path::Path) -> Self {
        Self::String(path.to_string_lossy().into())
    }
}
