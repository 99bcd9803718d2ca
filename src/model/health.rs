//! The one judgement of a state's health. Commands differ only in which of its findings stop them.

use super::{Address, Direction, Facts, Found, LastWrite, Role, StateCopy, StateId, Version};
use super::{errored_refusal, refusal, shared_refusal, short_of_ledger};
use crate::error::{Against, Error, Kind, Problem, Result, error, some_of};
use crate::state::{LineageSerial, State, Verdict, VersionId, judge, judge_later};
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

pub fn first_blocking(findings: Vec<Finding>, purpose: Purpose) -> Result<()> {
    let is_blocking = |finding: &Finding| blocks(finding.problem, purpose);
    let first = findings.into_iter().find(is_blocking);
    first.map_or(Ok(()), |finding| Err(finding.error))
}

/// What is wrong, gravest first.
pub fn health(id: &StateId, facts: &Facts) -> Vec<Finding> {
    use Purpose::{Read, Write};
    let mut health = Health {
        id,
        facts,
        findings: Vec::new(),
    };
    health.copies();
    health.settings();
    if facts.is_readable() {
        health.plaintext();
        for copy in facts.with_role(Role::Leftover) {
            health.leftover(copy);
        }
        match facts.state() {
            Some(state) => health.present(state),
            None => health.absent(),
        }
        health.journal();
        health.branch();
    }
    let passes = |finding: &Finding| [Read, Write].map(|to| !blocks(finding.problem, to));
    health.findings.sort_by_key(passes);
    health.findings
}

/// Fails if the journal knows of a later state than this clone has.
pub fn check_journal(id: &StateId, latest: &Latest, state: Option<&State>) -> Result<()> {
    let clear = id.run("unlock", "--clear-serial");
    let refuse = |error: Error, verdict: Verdict| {
        let hint = format!("run `git pull`; if that will never be pushed, {clear}");
        Err(error.refused(verdict.problem(Against::Journal)).hint(hint))
    };
    let Latest::State(latest, version) = latest else {
        let error = error!("another clone has moved this state to PostgreSQL");
        return refuse(error, Verdict::Behind);
    };
    let verdict = match state.map(|state| (state, state.lineage_serial().check_at_least(latest))) {
        None => Verdict::Behind,
        Some((_, Err(verdict))) => verdict,
        Some((state, Ok(())))
            if version.is_some_and(|id| state.passes_by(VersionId(latest.serial, id))) =>
        {
            let error = error!(
                "the last run left another version of {latest} than this clone has built on"
            );
            return refuse(error, Verdict::Forked);
        }
        Some(_) => return Ok(()),
    };
    let ours = state.map_or("no state".into(), |state| {
        state.lineage_serial().to_string()
    });
    let error = error!("the last run left {latest}, and this clone has {ours}");
    refuse(error, verdict)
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
                (Role::Stored, Ok(found)) => found.not_empty().err(),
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
        let plaintext = facts.with_role(Role::Plaintext).next();
        if let Some(copy) = plaintext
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
            let (serial, hint) = (plaintext.serial, self.id.run("encrypt", ""));
            let message =
                format!("the plaintext (serial {serial}) has changes that are not encrypted");
            return self.refuse(Problem::Unencrypted, message, hint);
        }
        let (Some(stored), Some(ours)) = (stored, plaintext.or(facts.base.as_ref())) else {
            return;
        };
        let verdict = judge(stored, Some(ours));
        if !verdict.refuses() {
            return;
        }
        let mut error = refusal(verdict, stored, ours);
        if facts.copies[0].address.is_remote() {
            let (merge, discard) = (
                self.id.run("merge", ""),
                self.id.run("migrate", "--discard-source"),
            );
            error = error.hint(format!(
                "{merge} to keep the work of both; to drop it, {discard}"
            ));
        } else if plaintext.is_none() && verdict == Verdict::Behind {
            let restore = self.id.run("restore", "--from base");
            let decrypt = self.id.run("decrypt", "");
            error = error.hint(format!(
                "check out the newer commit, or {restore}; to go on with the older state, {decrypt}"
            ));
        }
        self.add_refusal(Direction::Decrypt.hint(self.id, error));
    }

    fn leftover(&mut self, copy: &StateCopy) {
        let (address, migrate) = (&copy.address, self.id.run("migrate", ""));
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
            let message = format!("a copy of the state is left in {address}");
            self.refuse(Problem::Leftover, message, hint);
        } else if copy.version().is_some() || self.facts.engine_backup.is_none() {
            let message = format!("the state in {address} is not migrated");
            let mut hint = migrate;
            // A path or schema that a variable picks looks the same as one that was edited.
            if self.facts.ledger.is_some()
                && address.is_remote() == self.facts.copies[0].address.is_remote()
            {
                hint += " to move it; for a second state beside it, use the engine's `init -backend-config` instead";
            }
            self.refuse(Problem::Unmigrated, message, hint);
        }
    }

    fn present(&mut self, state: &Version) {
        let (id, facts) = (self.id, self.facts);
        if let Some(lowest) = &facts.ledger
            && let Err(verdict) = state.lineage_serial().check_at_least(lowest)
        {
            let restore = id.command("restore", "--from BACKUP");
            let versions = format!("{} lists versions", id.command("history", ""));
            let hint = format!("pull, or bring the right state back with {restore}; {versions}");
            self.add_refusal(short_of_ledger(verdict, state, lowest).hint(hint));
        }
        if let Some(dropped) = &facts.dropped
            && facts.base.is_none()
            && !state.contains(dropped)
        {
            let verdict = judge(state, Some(dropped));
            let hint = match verdict {
                Verdict::Behind => id.run("restore", &from(&dropped.label)),
                _ => id.run("merge", ""),
            };
            let error =
                refusal(verdict, state, dropped).within("git has dropped work that was applied");
            if verdict.refuses() {
                self.add_refusal(error.hint(hint));
            }
        }
        self.last_write(state);
        if let Some(other) = &facts.duplicate {
            let message =
                format!("it has the lineage of {other}, and manages some of the same objects");
            let mut hint =
                "remove them from one of the two with `state rm`, or delete the copy".to_owned();
            let mut problem = Problem::Duplicate;
            if facts.ledger.is_none() {
                let record = id.run("verify", "--record");
                let migrate = id.run("migrate", &from(&other.stack));
                hint += &format!(
                    "; after a rename {migrate}; to let an engine open this one, {record}"
                );
                problem = Problem::Copied;
            }
            self.refuse(problem, message, hint);
        }
        self.recipients();
    }

    /// Git brings back the file of a state that this clone has since moved or retired.
    fn last_write(&mut self, state: &Version) {
        let last = self.facts.last_write.as_ref();
        let Some(last) = last.filter(|last| last.lineage == state.lineage) else {
            return;
        };
        let serial = last.version.0;
        let message = if last.moved_from.as_ref() == Some(&self.facts.copies[0].address) {
            format!("this clone has moved the state to {}", last.address)
        } else if last.retired && state.serial < serial {
            format!("this clone has retired a later version, serial {serial}")
        } else {
            return;
        };
        let adopt = self.id.run("verify", "--record --accept behind");
        let catch_up = self.catch_up(last);
        let hint = format!("{catch_up}; to go on with this copy, {adopt}");
        self.refuse(Problem::Behind(Against::LastWrite), message, hint);
    }

    /// How to reach a state that this clone wrote, and this branch lacks.
    fn catch_up(&self, last: &LastWrite) -> String {
        let other_way = match &last.address {
            Address::Row(row) if last.address != self.facts.copies[0].address => {
                self.id.run("migrate", &from(&row.name()))
            }
            _ => format!("see {}", self.id.command("history", "")),
        };
        format!("merge the branch on which it did, or {other_way}")
    }

    fn recipients(&mut self) {
        let stored = self.facts.version(Role::Stored);
        let file = stored.and_then(|stored| stored.encrypted.as_ref());
        let (Some(file), Some(wanted)) = (file, &self.facts.recipients) else {
            return;
        };
        if file.is_for(wanted) {
            return;
        }
        let listed = file.envelope.recipients();
        let mut message = "the file's recipients differ from the settings".to_owned();
        let (lacking, extra) = (wanted.beyond(&listed), listed.beyond(wanted));
        for (verb, names) in [("lacks", lacking), ("also has", extra)] {
            if !names.is_empty() {
                message += &format!("; it {verb} {}", names.join(", "));
            }
        }
        let hint = self.id.run("rekey", "") + "; `tgstate init` adopts Transit keys";
        self.refuse(Problem::Recipients, message, hint);
    }

    /// With no state, an engine would create everything again. That is right only for a stack that is new.
    fn absent(&mut self) {
        let facts = self.facts;
        if facts.version(Role::Leftover).is_some() && !facts.ledger_has_address {
            return;
        }
        if let Some((why, hint)) = self.why_missing() {
            let message = format!("the state is missing: {why}");
            return self.refuse(Problem::Missing, message, hint);
        }
        let Some(stranded) = &facts.stranded else {
            return;
        };
        let (names, old) = match &stranded.likely {
            Some(path) => (path.clone(), shell_words::quote(path)),
            None => (some_of(&stranded.paths, 5), "OLD_PATH".into()),
        };
        let migrate = self.id.run("migrate", &format!("--from {old}"));
        let hint = format!(
            "after a rename {migrate}; if that stack is gone for good, destroy it first, or run `tgstate retire {old}`"
        );
        let message = format!("it has no state, and no stack has the state of {names}");
        self.refuse(Problem::Orphan, message, hint);
    }

    /// The evidence that there was a state, and how to get it back.
    fn why_missing(&self) -> Option<(String, String)> {
        let (id, facts, address) = (self.id, self.facts, &self.facts.copies[0].address);
        let restore = |name| format!("bring it back with {}", id.command("restore", &from(name)));
        let or_retire = |hint| format!("{hint}; if it is gone for good, {}", id.run("retire", ""));
        if facts.not_checked_out {
            let why = format!("the sparse checkout leaves out {address}");
            return Some((why, "add its folder with `git sparse-checkout add`".into()));
        }
        if let Some(LineageSerial { serial, .. }) = &facts.ledger {
            let why = format!("by the ledger, {address} should hold serial {serial} or later");
            return Some((why, or_retire(format!("pull, or {}", restore("BACKUP")))));
        }
        if let Some(serial) = facts.base.as_ref().map(|base| base.serial) {
            let why = format!("this work tree last had serial {serial}, which this branch lacks");
            let hint = restore("base") + ", or merge the branch that has it";
            return Some((why, or_retire(hint)));
        }
        if let Some(last) = facts.last_write.as_ref().filter(|last| !last.retired) {
            let (serial, to) = (last.version.0, &last.address);
            let why = format!("this clone wrote serial {serial} to {to}");
            return Some((why, or_retire(self.catch_up(last))));
        }
        let backup = facts.engine_backup.as_ref()?;
        let hint = restore(backup) + "; if it holds nothing of value, delete it";
        Some((format!("only the engine's backup {backup} is left"), hint))
    }

    fn branch(&mut self) {
        let Some(theirs) = &self.facts.on_branch else {
            return;
        };
        let error = match self
            .facts
            .state()
            .map(|ours| (ours, judge_later(ours, theirs)))
        {
            Some((ours, verdict)) if verdict.refuses() => refusal(verdict, ours, theirs),
            Some(_) => return,
            None => error!("the branch to push to has a state, and this clone has none")
                .refused(Problem::Missing),
        };
        self.add_refusal(error.hint("run `git pull`, or start the job again on the newest commit"));
    }

    fn journal(&mut self) {
        if let Some(error) = &self.facts.journal_failure {
            self.add(Problem::Unchecked, error.clone());
        }
        let state = self.facts.state().map(|version| &version.state);
        if let Some(latest) = &self.facts.latest
            && let Err(error) = check_journal(self.id, latest, state)
        {
            self.add_refusal(error);
        }
    }
}

fn from(name: &str) -> String {
    format!("--from {}", shell_words::quote(name))
}

/// Whether an engine may run beside a leftover. Deleting the leftover takes more than this: a proof.
fn adds_nothing(leftover: &Version, state: &Version) -> bool {
    let is_older = || judge(leftover, Some(state)) == Verdict::Behind;
    state.contains(leftover) || is_older() && leftover.missing_from(state).is_empty()
}

#[cfg(test)]
mod tests;
