//! The one judgement of a state's health. Commands differ only in which of its findings stop them.

use super::{
    Copy, Direction, Facts, Found, Role, StateId, Version, errored_refusal, refusal,
    shared_refusal, short_of_ledger,
};
use crate::error::{Against, Error, Kind, Problem, error, some_of};
use crate::state::{LineageSerial, Verdict, judge};
use crate::vault::Latest;

pub struct Finding {
    pub problem: Problem,
    pub error: Error,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Backup,
    /// An engine is to read the state.
    Read,
    /// An engine may change it.
    Write,
    Verify,
}

/// Each purpose is stopped by all that stops the one before it.
pub fn blocks(problem: Problem, purpose: Purpose) -> bool {
    use Problem::*;
    let first_stopped = match problem {
        Leftover | Unencrypted | Recipients | Exposed | Duplicate => Purpose::Verify,
        Unwritable | Unchecked => Purpose::Write,
        Errored | Unmigrated | Ignored | Shared | Copied | Orphan => Purpose::Read,
        Behind(Against::Journal) | Unrelated(Against::Journal) => Purpose::Read,
        _ => Purpose::Backup,
    };
    purpose as u8 >= first_stopped as u8
}

pub fn first_blocking(findings: Vec<Finding>, purpose: Purpose) -> Result<(), Error> {
    let blocking = findings
        .into_iter()
        .find(|finding| blocks(finding.problem, purpose));
    blocking.map_or(Ok(()), |finding| Err(finding.error))
}

/// What is wrong, gravest first.
pub fn health(id: &StateId, facts: &Facts) -> Vec<Finding> {
    let mut health = Health {
        id,
        facts,
        findings: Vec::new(),
    };
    health.copies();
    health.settings();
    if facts.is_readable() {
        health.plaintext();
        facts
            .with_role(Role::Leftover)
            .for_each(|copy| health.leftover(copy));
        match facts.state() {
            Some(state) => health.present(state),
            None => health.absent(),
        }
        health.journal();
    }
    let mut findings = health.findings;
    findings.sort_by_key(|finding| {
        [Purpose::Read, Purpose::Write].map(|purpose| !blocks(finding.problem, purpose))
    });
    findings
}

/// Fails if the journal knows of a later state than this clone has.
pub fn check_journal(
    id: &StateId,
    latest: &Latest,
    state: Option<&LineageSerial>,
) -> Result<(), Error> {
    let clear = id.command("unlock", "--clear-serial");
    let refuse = |error: Error, verdict: Verdict| {
        let hint = format!("run `git pull`; if that will never be pushed, run {clear}");
        Err(error.refused(verdict.problem(Against::Journal)).hint(hint))
    };
    let Latest::State(latest) = latest else {
        return refuse(
            error!("another clone has moved this state to PostgreSQL"),
            Verdict::Behind,
        );
    };
    let describe =
        |state: &LineageSerial| format!("serial {} of lineage {}", state.serial, state.lineage);
    let Err(verdict) = state.map_or(Err(Verdict::Behind), |state| state.check_at_least(latest))
    else {
        return Ok(());
    };
    let (theirs, ours) = (describe(latest), state.map_or("no state".into(), describe));
    refuse(
        error!("the last run left {theirs}, and this clone has {ours}"),
        verdict,
    )
}

struct Health<'a> {
    id: &'a StateId,
    facts: &'a Facts,
    findings: Vec<Finding>,
}

impl Health<'_> {
    /// Adds an error that has its kind and its hint.
    fn add(&mut self, problem: Problem, error: Error) {
        self.findings.push(Finding { problem, error });
    }

    fn refuse(&mut self, problem: Problem, message: String, hint: String) {
        self.add(problem, Error::new(message).refused(problem).hint(hint));
    }

    fn add_refusal(&mut self, error: Error) {
        if let Kind::Refused(problem) = error.kind {
            self.add(problem, error);
        }
    }

    fn run(&self, verb: &str, flags: &str) -> String {
        format!("run {}", self.id.command(verb, flags))
    }

    fn copies(&mut self) {
        let facts = self.facts;
        for copy in facts.with_role(Role::Errored) {
            self.add_refusal(errored_refusal(self.id, &copy.address));
        }
        if let Some(other) = &facts.other_owner {
            self.add_refusal(shared_refusal(&facts.copies[0].address, other));
        }
        for copy in &facts.copies {
            let failure = match (copy.role, &copy.found) {
                (Role::Stored | Role::Plaintext, Err(error)) => Some(error.clone()),
                // An empty plaintext is only what an engine leaves when it has no state to write.
                (Role::Stored, Ok(found)) => found.usable().err(),
                _ => None,
            };
            if let Some(error) = failure {
                self.add(Problem::Unreadable, error);
            }
        }
    }

    fn settings(&mut self) {
        let facts = self.facts;
        if let Some(error) = &facts.ignore_failure {
            self.add(Problem::Ignored, error.clone());
        }
        if let Some(error) = &facts.unwritable {
            self.add(Problem::Unwritable, error.clone());
        }
        if let Some(copy) = facts.with_role(Role::Plaintext).next()
            && facts.plaintext_tracked
        {
            let file = shell_words::quote(&copy.address.to_string()).into_owned();
            let hint = format!("run `git rm --cached {file}`, and rotate the secrets in it");
            self.refuse(Problem::Exposed, "git tracks the plaintext".into(), hint);
        }
    }

    fn plaintext(&mut self) {
        let facts = self.facts;
        let (stored, plaintext) = (facts.version(Role::Stored), facts.version(Role::Plaintext));
        if let Some(plaintext) = plaintext
            && facts.is_ahead(Role::Plaintext, Role::Stored)
        {
            let message = format!(
                "the plaintext (serial {}) has changes that are not encrypted",
                plaintext.serial
            );
            return self.refuse(Problem::Unencrypted, message, self.run("encrypt", ""));
        }
        let (Some(stored), Some(ours)) = (stored, plaintext.or(facts.base.as_ref())) else {
            return;
        };
        let verdict = judge(stored, Some(ours), None);
        if !verdict.refuses() {
            return;
        }
        let mut error = refusal(verdict, stored, ours);
        if plaintext.is_none() && verdict == Verdict::Behind {
            let (restore, decrypt) = (self.run("restore", "--from base"), self.run("decrypt", ""));
            error = error.hint(format!(
                "check out the newer commit, or {restore}; to go on with the older state, {decrypt}"
            ));
        }
        self.add_refusal(Direction::Decrypt.hint(self.id, error));
    }

    fn leftover(&mut self, copy: &Copy) {
        let (address, migrate) = (&copy.address, self.run("migrate", ""));
        let harmless = match (&copy.found, self.facts.state()) {
            (Ok(Found::Nothing), _) => return,
            (Ok(Found::Empty(_)), Some(_)) if !address.is_encrypted() => return,
            (Ok(Found::State(left)), Some(state)) => adds_nothing(left, state),
            (Err(error), None) if error.kind == Kind::Unavailable && address.is_remote() => {
                return self.add(Problem::Unreadable, error.clone());
            }
            _ => self.facts.meets_ledger(),
        };
        if harmless {
            let hint = format!("{migrate} to retire it, with --discard-source if that refuses");
            return self.refuse(
                Problem::Leftover,
                format!("a copy of the state is left in {address}"),
                hint,
            );
        }
        if copy.version().is_some() || self.facts.engine_backup.is_none() {
            self.refuse(
                Problem::Unmigrated,
                format!("the state in {address} is not migrated"),
                migrate,
            );
        }
    }

    fn present(&mut self, state: &Version) {
        let facts = self.facts;
        if let Some(lowest) = &facts.ledger
            && let Err(verdict) = state.lineage_serial().check_at_least(lowest)
        {
            let (restore, history) = (
                self.id.command("restore", "--from BACKUP"),
                self.id.command("history", ""),
            );
            let hint = format!(
                "pull, or bring the right state back with {restore}; {history} lists versions"
            );
            self.add_refusal(short_of_ledger(verdict, state, lowest).hint(hint));
        }
        self.last_write(state);
        if let Some(other) = &facts.duplicate {
            let message =
                format!("it has the lineage of {other}, and manages some of the same objects");
            let mut hint =
                "remove them from one of the two with `state rm`, or delete the copy".to_owned();
            let mut problem = Problem::Duplicate;
            if facts.ledger.is_none() {
                hint += &format!(
                    "; to let an engine open this one, {}",
                    self.run("verify", "--record")
                );
                problem = Problem::Copied;
            }
            self.refuse(problem, message, hint);
        }
        self.recipients();
    }

    /// Git brings back the file of a state that this clone has since moved or retired.
    fn last_write(&mut self, state: &Version) {
        let Some(last) = self
            .facts
            .last_write
            .as_ref()
            .filter(|last| last.lineage == state.lineage)
        else {
            return;
        };
        let message = if last.moved_from.as_ref() == Some(&self.facts.copies[0].address) {
            format!("this clone has moved the state to {}", last.address)
        } else if last.retired && state.serial < last.version.0 {
            format!(
                "this clone has retired a later version, serial {}",
                last.version.0
            )
        } else {
            return;
        };
        let adopt = self.run("verify", "--record --accept behind");
        let hint = format!("merge the branch on which it did; to go on with this copy, {adopt}");
        self.refuse(Problem::Behind(Against::LastWrite), message, hint);
    }

    fn recipients(&mut self) {
        let file = self
            .facts
            .version(Role::Stored)
            .and_then(|stored| stored.encrypted.as_ref());
        let (Some(file), Some(wanted)) = (file, &self.facts.recipients) else {
            return;
        };
        if file.is_for(wanted) {
            return;
        }
        let listed = file.envelope.recipients();
        let mut message = "the file's recipients differ from the settings".to_owned();
        for (verb, names) in [
            ("lacks", wanted.beyond(&listed)),
            ("also has", listed.beyond(wanted)),
        ] {
            if !names.is_empty() {
                message += &format!("; it {verb} {}", names.join(", "));
            }
        }
        let hint = self.run("rekey", "") + "; `tgstate init` adopts Transit keys";
        self.refuse(Problem::Recipients, message, hint);
    }

    /// With no state, an engine would create everything again. That is right only for a stack that is new.
    fn absent(&mut self) {
        let facts = self.facts;
        if facts.version(Role::Leftover).is_some() && !facts.ledger_has_address {
            return;
        }
        if let Some((why, hint)) = self.why_missing() {
            return self.refuse(
                Problem::Missing,
                format!("the state is missing: {why}"),
                hint,
            );
        }
        let Some(stranded) = &facts.stranded else {
            return;
        };
        let (names, old) = match &stranded.likely {
            Some(path) => (path.clone(), shell_words::quote(path)),
            None => (some_of(&stranded.paths, 5), "OLD_PATH".into()),
        };
        let migrate = self.run("migrate", &format!("--from {old}"));
        let hint = format!(
            "after a rename {migrate}; if that stack is gone for good, run `tgstate retire {old}`"
        );
        self.refuse(
            Problem::Orphan,
            format!("it has no state, and no stack has the state of {names}"),
            hint,
        );
    }

    /// The evidence that there was a state, and how to get it back.
    fn why_missing(&self) -> Option<(String, String)> {
        let (facts, address) = (self.facts, &self.facts.copies[0].address);
        let restore = |from: &str| {
            format!(
                "bring it back with {}",
                self.id
                    .command("restore", &format!("--from {}", shell_words::quote(from)))
            )
        };
        let or_retire =
            |hint: String| format!("{hint}; if it is gone for good, {}", self.run("retire", ""));
        if facts.not_checked_out {
            return Some((
                format!("the sparse checkout leaves out {address}"),
                "add its folder with `git sparse-checkout add`".into(),
            ));
        }
        if let Some(lowest) = &facts.ledger {
            let why = format!(
                "by the ledger, {address} should hold serial {} or later",
                lowest.serial
            );
            return Some((why, or_retire(restore("BACKUP"))));
        }
        if let Some(base) = facts.base.as_ref().filter(|base| !base.is_placeholder()) {
            let why = format!(
                "this work tree last had serial {}, which this branch lacks",
                base.serial
            );
            return Some((
                why,
                or_retire(restore("base") + ", or merge the branch that has it"),
            ));
        }
        if let Some(last) = facts.last_write.as_ref().filter(|last| !last.retired) {
            let why = format!(
                "this clone wrote serial {} to {}",
                last.version.0, last.address
            );
            let hint = format!(
                "merge the branch on which it did, or see {}",
                self.id.command("history", "")
            );
            return Some((why, or_retire(hint)));
        }
        let backup = facts.engine_backup.as_ref()?;
        let hint = restore(backup) + "; if it holds nothing of value, delete it";
        Some((format!("only the engine's backup {backup} is left"), hint))
    }

    fn journal(&mut self) {
        if let Some(error) = &self.facts.journal_failure {
            self.add(Problem::Unchecked, error.clone());
        }
        let state = self.facts.state().map(|state| state.lineage_serial());
        if let Some(latest) = &self.facts.latest
            && let Err(error) = check_journal(self.id, latest, state.as_ref())
        {
            self.add_refusal(error);
        }
    }
}

/// Whether an engine may run beside a leftover. Deleting the leftover takes more than this: a proof.
fn adds_nothing(leftover: &Version, state: &Version) -> bool {
    let is_older = || judge(leftover, Some(state), None) == Verdict::Behind;
    state.contains(leftover) || is_older() && leftover.missing_from(state).is_empty()
}

#[cfg(test)]
mod tests;
