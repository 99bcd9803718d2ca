//! What a command found or did. The table and `--json` show this same report.

use serde::Serialize;

use crate::error::{Error, Result};
use crate::stack::Backend;
use crate::state::State;
use crate::state::diff::Change;
use crate::store::{Receipt, Slot};

#[derive(Default, Serialize)]
pub struct Report {
    pub stacks: Vec<Entry>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub orphans: Vec<Orphan>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Check>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub dry_run: bool,
    /// Failures that belong to no one stack.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<Error>,
}

#[derive(Default, Serialize)]
pub struct Entry {
    pub path: String,
    pub name: String,
    pub tier: Option<u8>,
    pub backend: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub table: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_path: Option<String>,
    pub workspace: String,
    pub outcome: &'static str,
    pub lineage: Option<String>,
    pub serial: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// What to do next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub locked_by: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub copies: Vec<Copy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub versions: Option<Vec<Version>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

#[derive(Serialize)]
pub struct Copy {
    pub role: &'static str,
    pub location: String,
    pub lineage: Option<String>,
    pub serial: Option<u64>,
    /// Of this copy coming in against the stored one.
    pub verdict: Option<&'static str>,
}

#[derive(Serialize)]
pub struct Version {
    pub id: String,
    pub source: &'static str,
    pub serial: Option<u64>,
    pub lineage: Option<String>,
    pub time: String,
    pub author: Option<String>,
    pub resources: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

/// A ledger entry, file or row that no stack claims.
#[derive(Serialize)]
pub struct Orphan {
    pub kind: &'static str,
    pub name: String,
    pub hint: String,
}

/// One step of `doctor`, `bootstrap` or `init`, or one file of `verify --staged`.
#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub outcome: &'static str,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

impl Entry {
    pub(super) fn new(slot: &Slot<'_>) -> Self {
        let stack = slot.stack;
        let (path, name, workspace) = (
            stack.path.clone(),
            stack.name().into(),
            slot.workspace.clone(),
        );
        let entry = Self {
            path,
            name,
            workspace,
            tier: stack.tier(),
            outcome: "ok",
            ..Self::default()
        };
        match &stack.backend {
            Backend::Local(_) => Self {
                backend: Some("local".into()),
                state_path: Some(slot.repo.show(&slot.plaintext_path())),
                ..entry
            },
            Backend::Pg(pg) => Self {
                backend: Some("pg".into()),
                schema: Some(pg.schema.clone()),
                table: Some(pg.table.clone()),
                ..entry
            },
            Backend::Other(kind) => Self {
                backend: Some(kind.clone()),
                ..entry
            },
            Backend::Unknown(_) => entry,
        }
    }

    pub(super) fn with(self, outcome: &'static str) -> Self {
        Self { outcome, ..self }
    }

    pub(super) fn failed(self, error: Error) -> Self {
        Self {
            outcome: error.outcome(),
            error: Some(error),
            ..self
        }
    }

    pub(super) fn describe(&mut self, state: &State) {
        (self.lineage, self.serial) = (Some(state.lineage.clone()), Some(state.serial));
    }

    /// Takes the outcome from a write: `done` if it changed anything.
    pub(super) fn conclude(&mut self, receipt: &Receipt, done: &'static str) {
        self.describe(&receipt.stored);
        self.outcome = if receipt.wrote { done } else { "same" };
        if receipt.verdict.refuses() {
            self.remark(format!("accepted as {}", receipt.verdict.name()));
        }
    }

    pub(super) fn remark(&mut self, text: String) {
        self.detail = Some(
            self.detail
                .take()
                .map_or_else(|| text.clone(), |earlier| format!("{earlier}; {text}")),
        );
    }
}

impl Report {
    /// Notes a step, and tells whether it passed.
    pub(super) fn check(&mut self, name: &str, result: Result<String>) -> bool {
        let (outcome, detail, error) = result.map_or_else(
            |error| ("failed", error.message.clone(), Some(error)),
            |detail| ("ok", detail, None),
        );
        self.checks.push(Check {
            name: name.into(),
            outcome,
            detail,
            error,
        });
        outcome == "ok"
    }

    pub(super) fn note(&mut self, name: &str, outcome: &'static str, detail: String) {
        self.checks.push(Check {
            name: name.into(),
            outcome,
            detail,
            error: None,
        });
    }

    /// Of several failures an error counts first, then a refusal, then a lock.
    pub fn exit_code(&self) -> u8 {
        let stacks = self.stacks.iter().filter_map(|entry| entry.error.as_ref());
        let checks = self.checks.iter().filter_map(|check| check.error.as_ref());
        stacks
            .chain(checks)
            .chain(&self.errors)
            .map(Error::exit_code)
            .min()
            .unwrap_or(0)
    }
}
