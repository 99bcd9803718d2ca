//! What a command found or did. The table and `--json` show this same report.

use serde::{Serialize, Serializer};

use super::{Repo, WriteResult};
use crate::backend::HistorySource;
use crate::error::{Error, Kind, Problem, Result};
use crate::model::{Address, Facts, Found, Role, StateId, split_variant};
use crate::stack::{BackendConfig, Stack, Target};
use crate::state::diff::Change;
use crate::state::{State, Verdict, judge};

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    #[default]
    Ok,
    New,
    Same,
    Skipped,
    Kept,
    Free,
    Encrypted,
    Decrypted,
    Merged,
    Rekeyed,
    Migrated,
    Retired,
    Restored,
    Saved,
    Recorded,
    Created,
    Extended,
    Enabled,
    Disabled,
    Unlocked,
    Advance,
    Reset,
    Differs,
    Stale,
    Uncommitted,
    Unpushed,
    Warning,
    Failed,
    Error,
    Locked,
    Problem(Problem),
}

impl Outcome {
    /// Whether an engine's result was encrypted, or entered in the ledger.
    pub fn is_stored(self) -> bool {
        matches!(self, Self::Encrypted | Self::Recorded)
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Problem(problem) => problem.into(),
            other => other.into(),
        }
    }
}

impl From<Kind> for Outcome {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Failed | Kind::Unavailable | Kind::Changed => Self::Error,
            Kind::Corrupt => Self::Problem(Problem::Corrupt),
            Kind::Refused(problem) => Self::Problem(problem),
            Kind::Locked => Self::Locked,
        }
    }
}

impl Serialize for Outcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.word())
    }
}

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
    /// The files of rules that the command has put into effect, which belong in its commit.
    #[serde(skip)]
    pub rules: Vec<std::path::PathBuf>,
    /// The exit code of the command that `run` started.
    #[serde(skip)]
    pub command_code: Option<u8>,
}

impl Report {
    /// Ends a round of transactions. Their changes to the ledger have waited until now, so that many share one write.
    pub fn saving(repo: &Repo, stacks: Vec<Entry>) -> Self {
        let mut report = Self::default();
        (report.stacks, report.dry_run) = (stacks, repo.dry_run);
        if !repo.dry_run {
            report.errors.extend(repo.ledger.save(&repo.checkout).err());
            report.errors.extend(repo.last_writes.save().err());
        }
        report
    }

    pub fn failure(error: Error) -> Self {
        Self {
            errors: vec![error],
            ..Self::default()
        }
    }

    /// Of several failures an error counts first, then a refusal, then a lock.
    pub fn exit_code(&self) -> u8 {
        let codes = self.failures().map(|error| match error.kind {
            Kind::Failed | Kind::Corrupt | Kind::Unavailable | Kind::Changed => 1,
            Kind::Refused(_) => 3,
            Kind::Locked => 4,
        });
        match (self.command_code, codes.min()) {
            // 2 reads as drift, which must not hide a state that is not stored.
            (None | Some(0 | 2), Some(ours)) => ours,
            (theirs, _) => theirs.unwrap_or(0),
        }
    }

    /// Adds the lines of work that belongs to no stack, or its failure.
    pub fn add(&mut self, entries: Result<Vec<Entry>>) {
        match entries {
            Ok(entries) => self.stacks.extend(entries),
            Err(error) => self.errors.push(error),
        }
    }

    /// Notes a step, and tells whether it passed.
    pub fn check(&mut self, name: &str, result: Result<String>) -> bool {
        match &result {
            Ok(detail) => self.note(name, Outcome::Ok, detail),
            Err(error) => self.note(name, Outcome::Failed, &error.message),
        }
        let last = self.checks.len() - 1;
        self.checks[last].error = result.err();
        self.checks[last].error.is_none()
    }

    pub fn note(&mut self, name: &str, outcome: Outcome, detail: impl Into<String>) {
        self.checks.push(Check {
            name: name.into(),
            outcome,
            detail: detail.into(),
            error: None,
        });
    }

    pub fn failures(&self) -> impl Iterator<Item = &Error> {
        let stacks = self.stacks.iter().flat_map(|entry| &entry.error);
        let checks = self.checks.iter().flat_map(|check| &check.error);
        stacks.chain(checks).chain(&self.errors)
    }

    pub fn all_are(&self, outcomes: &[Outcome]) -> bool {
        let mut found = self.stacks.iter().map(|entry| entry.outcome);
        found.all(|outcome| outcomes.contains(&outcome))
    }

    pub fn found_nothing(&self) -> bool {
        self.all_are(&[Outcome::New, Outcome::Skipped])
    }
}

#[derive(Default, Serialize)]
pub struct Entry {
    #[serde(skip)]
    pub target: Option<Target>,
    pub path: String,
    /// The settings that select one of a folder's several states.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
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
    pub outcome: Outcome,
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
    pub removed: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub copies: Vec<CopyReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub versions: Option<Vec<VersionReport>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

impl Entry {
    pub fn new(target: &Target) -> Self {
        let (id, row) = (&target.id, target.address.as_row());
        let stack = target.stack.as_ref();
        let name = stack.map_or(crate::fs::name(id.stack.as_ref()), |stack| stack.name());
        Self {
            target: Some(target.clone()),
            path: id.folder().into(),
            variant: split_variant(&id.stack).1.map(String::from),
            name: name.into(),
            workspace: id.workspace.clone(),
            tier: Some(target.address.is_remote().into()),
            backend: Some(target.address.backend_name().into()),
            schema: row.map(|row| row.table.schema.clone()),
            table: row.map(|row| row.table.name.clone()),
            state_path: target.address.plaintext().as_ref().map(Address::to_string),
            ..Self::default()
        }
    }

    /// For a stack whose backend is another, or cannot be told.
    pub fn without_state(stack: &Stack, workspace: &str) -> Self {
        let mut entry = Self {
            path: stack.path.clone(),
            name: stack.name().into(),
            workspace: workspace.into(),
            ..Self::default()
        };
        match &stack.backend {
            BackendConfig::Unknown(error) => return entry.failed(error.clone()),
            BackendConfig::Other(kind) => entry.backend = Some(kind.clone()),
            _ => {}
        }
        entry
    }

    pub fn id(&self) -> StateId {
        let variant = self.variant.as_ref().map(|name| format!("@{name}"));
        StateId::new(
            &(self.path.clone() + &variant.unwrap_or_default()),
            &self.workspace,
        )
    }

    pub fn with(self, outcome: Outcome) -> Self {
        Self { outcome, ..self }
    }

    pub fn failed(mut self, error: Error) -> Self {
        self.outcome = error.kind.into();
        self.error = Some(error);
        self
    }

    pub fn remark(&mut self, text: impl Into<String>) {
        let earlier = self.detail.take().map(|earlier| earlier + "; ");
        self.detail = Some(earlier.unwrap_or_default() + &text.into());
    }

    pub fn describe(&mut self, state: &State) {
        self.lineage = Some(state.lineage.clone());
        self.serial = Some(state.serial);
    }

    /// Takes the outcome from a commit: `done` if it wrote anything.
    pub fn conclude(&mut self, result: WriteResult, done: Outcome) {
        self.outcome = if result.wrote { done } else { Outcome::Same };
        self.removed.extend(result.removed);
        let Some((verdict, stored)) = result.stored else {
            return;
        };
        self.describe(&stored);
        if verdict.refuses() {
            self.remark(format!("accepted as {verdict}"));
        }
    }

    /// Lists every copy. What is wrong with them is for `health` to say.
    pub fn describe_copies(&mut self, facts: &Facts) {
        let stored = facts.version(Role::Stored).map(|stored| &stored.state);
        for copy in &facts.copies {
            let verdict: Option<&str> = match &copy.found {
                Ok(Found::Nothing) => continue,
                Err(_) => Some("unreadable"),
                Ok(Found::Empty(_)) => Some("empty"),
                Ok(Found::State(_)) if copy.role == Role::Stored => None,
                Ok(Found::State(version)) => Some(Verdict::into(judge(version, stored))),
            };
            self.copies.push(CopyReport {
                role: copy.role,
                location: copy.address.to_string(),
                lineage: copy.version().map(|version| version.lineage.clone()),
                serial: copy.version().map(|version| version.serial),
                verdict,
            });
        }
        match facts.newest().or(facts.version(Role::Leftover)) {
            Some(newest) => self.describe(newest),
            None => self.outcome = Outcome::New,
        }
        if facts.is_stale() {
            self.remark("the plaintext is behind the encrypted state");
            self.outcome = Outcome::Stale;
            self.hint = Some(self.id().run("decrypt", ""));
        }
    }
}

#[derive(Serialize)]
pub struct CopyReport {
    pub role: Role,
    pub location: String,
    pub lineage: Option<String>,
    pub serial: Option<u64>,
    /// Of this copy coming in against the stored one.
    pub verdict: Option<&'static str>,
}

#[derive(Serialize)]
pub struct VersionReport {
    pub id: String,
    pub source: HistorySource,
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
    pub kind: OrphanKind,
    pub name: String,
    pub hint: String,
}

#[derive(Clone, Copy, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum OrphanKind {
    #[strum(to_string = "ledger entry")]
    Ledger,
    File,
    Row,
}

/// One step of `doctor`, `bootstrap` or `init`, or one file of `verify --staged`.
#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub outcome: Outcome,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}
