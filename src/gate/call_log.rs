//! How the calls below a `run` tell it what they did, so that it can report and commit for all of them.
//!
//! It is a file with a line of JSON for each call, and lasts no longer than the `run`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Kind, Result};
use crate::model::{Address, StateId};
use crate::repo::{Entry, Outcome, Repo, Report};
use crate::{env, fs};

const VARIABLE: &str = "TGSTATE_CALL_LOG";

#[derive(Serialize, Deserialize)]
struct Line {
    root: Option<PathBuf>,
    code: u8,
    states: Vec<State>,
    errors: Vec<Failure>,
}

#[derive(Serialize, Deserialize)]
struct State {
    id: StateId,
    address: Address,
    /// The lineage and serial that the call has stored or recorded.
    stored: Option<(String, u64)>,
    error: Option<Failure>,
}

#[derive(Serialize, Deserialize)]
struct Failure(Kind, String, Option<String>);

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self(error.kind, error.message.clone(), error.hint.clone())
    }
}

impl From<Failure> for Error {
    fn from(Failure(kind, message, hint): Failure) -> Self {
        Self {
            kind,
            message,
            hint,
        }
    }
}

impl Line {
    /// Whether the gate refused the call, or found its state locked.
    fn was_stopped(&self) -> bool {
        let has_failed =
            !self.errors.is_empty() || self.states.iter().any(|state| state.error.is_some());
        has_failed && [3, 4].contains(&self.code)
    }
}

impl State {
    /// Returns a failure that must not keep what an earlier call has stored out of the commit.
    fn enter(self, repo: &Repo, entries: &mut BTreeMap<StateId, Entry>) -> Option<Error> {
        let target = repo.target_at(
            self.id.clone(),
            self.address.in_workspace(&self.id.workspace),
        );
        let entry = entries
            .entry(self.id)
            .or_insert_with(|| Entry::new(&target).with(Outcome::Same));
        if let (Some((lineage, serial)), None) = (self.stored, &entry.error) {
            (entry.lineage, entry.serial) = (Some(lineage), Some(serial));
            entry.outcome = if target.address.is_remote() {
                Outcome::Recorded
            } else {
                Outcome::Encrypted
            };
        }
        let error = Error::from(self.error?);
        if entry.outcome.is_stored() {
            return Some(error.within(&target.id));
        }
        *entry = std::mem::take(entry).failed(error);
        None
    }
}

pub struct CallLog {
    path: PathBuf,
}

impl CallLog {
    pub fn start(repo: &Repo, command: &mut Command) -> Result<Self> {
        let path = repo
            .checkout
            .make_clone_dir()?
            .join(format!("calls-{}", std::process::id()));
        fs::set_mark(&path, false)?;
        fs::set_mark(&path, true)?;
        command.env(VARIABLE, &path);
        Ok(Self { path })
    }

    /// Tells the `run` above of a call in the repository at `root`, and returns whether there still is one.
    pub fn add(root: Option<&Path>, report: &Report) -> bool {
        let Some(path) = env::var(VARIABLE) else {
            return false;
        };
        let state = |entry: &Entry| {
            let (target, mut stored) = (entry.target.as_ref()?, None);
            if entry.outcome.is_stored() {
                stored = entry.lineage.clone().zip(entry.serial);
            }
            let (id, address) = (target.id.clone(), target.address.clone());
            Some(State {
                id,
                address,
                stored,
                error: entry.error.as_ref().map(Failure::from),
            })
        };
        let line = Line {
            root: root.map(Path::to_owned),
            code: report.exit_code(),
            states: report.stacks.iter().filter_map(state).collect(),
            errors: report.errors.iter().map(Failure::from).collect(),
        };
        serde_json::to_string(&line).is_ok_and(|line| fs::tell(path.as_ref(), &(line + "\n")))
    }

    /// Adds the calls to the report of the `run`. Their failures are repeated only after Terragrunt, which buries them in
    /// its own log. An engine's has just been shown, and a script may have dealt with one.
    pub fn add_to(self, repo: &Repo, report: &mut Report, is_terragrunt: bool) -> Result<()> {
        let text = fs::read_text(&self.path, fs::STATE_LIMIT)?.unwrap_or_default();
        let entries = report.stacks.drain(..).map(|entry| (entry.id(), entry));
        let mut entries = BTreeMap::from_iter(entries);
        for line in text.lines().flat_map(serde_json::from_str::<Line>) {
            let is_vague =
                report.command_code == Some(1) || is_terragrunt && report.command_code == Some(0);
            if is_vague && line.was_stopped() {
                report.command_code = Some(line.code);
            }
            let mut errors = Vec::from_iter(line.errors.into_iter().map(Error::from));
            let is_here = line.root.as_ref() == Some(&repo.checkout.root);
            for state in if is_here { line.states } else { Vec::new() } {
                if state.error.is_none() || is_terragrunt {
                    errors.extend(state.enter(repo, &mut entries));
                }
            }
            if is_terragrunt {
                report.errors.extend(errors);
            }
        }
        report.stacks = entries.into_values().collect();
        Ok(())
    }
}

impl Drop for CallLog {
    fn drop(&mut self) {
        let _ = fs::set_mark(&self.path, false);
    }
}
