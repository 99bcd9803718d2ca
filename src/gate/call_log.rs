//! How the calls below a `run` tell it what they did, so that it can report and commit for all of them.
//!
//! It is a file with a line of JSON for each call, and lasts no longer than the `run`.

use std::path::{Path, PathBuf};
use std::process::Command;

use indexmap::IndexMap;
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

    /// All calls as one report. Its `command_code` is that of the first call which was refused or locked.
    pub fn read(self, repo: &Repo) -> Result<Report> {
        let text = fs::read_text(&self.path, fs::STATE_LIMIT)?.unwrap_or_default();
        let (mut report, mut entries) = (Report::default(), IndexMap::new());
        for line in text.lines().flat_map(serde_json::from_str::<Line>) {
            let has_failed =
                !line.errors.is_empty() || line.states.iter().any(|state| state.error.is_some());
            if has_failed && [3, 4].contains(&line.code) {
                report.command_code.get_or_insert(line.code);
            }
            report
                .errors
                .extend(line.errors.into_iter().map(Error::from));
            if line.root.as_ref() != Some(&repo.checkout.root) {
                continue;
            }
            for state in line.states {
                let target = repo.target_at(
                    state.id.clone(),
                    state.address.in_workspace(&state.id.workspace),
                );
                let entry = entries
                    .entry(state.id)
                    .or_insert_with(|| Entry::new(&target).with(Outcome::Same));
                if let Some((lineage, serial)) = state.stored {
                    (entry.lineage, entry.serial) = (Some(lineage), Some(serial));
                    entry.outcome = if target.address.is_remote() {
                        Outcome::Recorded
                    } else {
                        Outcome::Encrypted
                    };
                }
                if let Some(error) = state.error {
                    *entry = std::mem::take(entry).failed(error.into());
                }
            }
        }
        entries.sort_keys();
        report.stacks = entries.into_values().collect();
        Ok(report)
    }
}

impl Drop for CallLog {
    fn drop(&mut self) {
        let _ = fs::set_mark(&self.path, false);
    }
}
