//! The words for the refusals that both `health` and a transaction make.

use super::{Address, StateId, Version};
use crate::error::{Against, Error, Problem, error, some_of};
use crate::state::{LineageSerial, Verdict};

/// Says that `incoming` may not replace `current`, and what going on would drop.
pub fn refusal(verdict: Verdict, incoming: &Version, current: &Version) -> Error {
    let mut message = compare(verdict, incoming, &current.label, &current.lineage_serial());
    let lost = current.missing_from(incoming);
    if !lost.is_empty() {
        message += &format!("; it lacks {}", some_of(&lost, 20));
    }
    Error::new(message).refused(verdict.problem(Against::State))
}

pub fn short_of_ledger(verdict: Verdict, state: &Version, lowest: &LineageSerial) -> Error {
    Error::new(compare(verdict, state, "the ledger", lowest))
        .refused(verdict.problem(Against::Ledger))
}

pub fn errored_refusal(id: &StateId, file: &Address) -> Error {
    let error = error!("an engine could not store its state, and left it in {file}");
    let hint = id.run("restore", "--from errored");
    error.refused(Problem::Errored).hint(hint)
}

pub fn shared_refusal(address: &Address, other: &str) -> Error {
    let error = error!("it would share {address} with {other}").refused(Problem::Shared);
    error.hint("give each stack its own schema_name or path")
}

fn compare(verdict: Verdict, state: &Version, name: &str, other: &LineageSerial) -> String {
    if verdict == Verdict::Unrelated {
        let ours = format!("{} (lineage {})", state.label, state.lineage);
        return format!("{ours} is unrelated to {name} (lineage {})", other.lineage);
    }
    let verb = match verdict {
        Verdict::Behind => "is behind",
        _ => "has forked from",
    };
    let ours = format!("{} (serial {})", state.label, state.serial);
    format!("{ours} {verb} {name} (serial {})", other.serial)
}

/// Which way a state goes between its plaintext and its encrypted file.
#[derive(Clone, Copy)]
pub enum Direction {
    Encrypt,
    Decrypt,
}

impl Direction {
    /// Adds the way out to a refusal.
    pub fn hint(self, id: &StateId, error: Error) -> Error {
        let Some((verdict, against)) = Verdict::of(&error) else {
            return error;
        };
        let (verb, other_way) = match self {
            Self::Encrypt => ("encrypt", "decrypt"),
            Self::Decrypt => ("decrypt", "encrypt"),
        };
        let accept = id.command(verb, &format!("--accept {verdict}"));
        let [diff, merge, other_way] =
            ["diff", "merge", other_way].map(|verb| id.command(verb, ""));
        error.or_hint(match verdict {
            _ if against == Against::Ledger => {
                format!("pull, or restore the right state; {accept} overrides the ledger")
            }
            Verdict::Behind => format!("run {other_way} to catch up; {diff} shows the difference"),
            Verdict::Forked => {
                format!("run {merge} to keep the work of both, or {accept} to override")
            }
            _ => format!("{diff} shows the difference; {accept} overrides"),
        })
    }
}
