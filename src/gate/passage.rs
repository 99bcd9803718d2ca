//! One call on its way through the gate: its states are locked and prepared, the engine runs, and its result is stored.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{Placement, copies, setup, unplaced};
use crate::engine::{self, ERRORED, Relays, Signals, Use};
use crate::error::{Kind, Result, error, some_of};
use crate::fs;
use crate::notice::warning;
use crate::records::{Reason, ledger};
use crate::repo::{Access, EngineRun, Entry, Report, RunLocks, WRITING, rescued_file, work_on};
use crate::stack::Target;

/// `command` is the real engine, with the call's arguments.
pub fn pass(placement: &Placement<'_>, command: Command) -> Report {
    let mut passage = Passage {
        placement,
        runs: Vec::new(),
        refused: Vec::new(),
        locks: None,
        open_state: None,
        scratch: None,
    };
    let ended = passage.start(command);
    let code = ended.clone().ok().flatten();
    let mut errors = Vec::from_iter(ended.err());
    errors.extend(passage.gather_results(code).err());
    let mut entries = passage.refused;
    for run in &passage.runs {
        let finished = work_on(std::slice::from_ref(&run.target), |_, entry| {
            run.finish(code, entry)
        });
        let is_news = |entry: &Entry| {
            entry.error.is_some() || code.is_some() && run.access != Access::Dependency
        };
        entries.extend(finished.into_iter().filter(is_news));
    }
    let mut report = Report::saving(placement.repo, entries);
    report.errors.extend(errors);
    report
        .errors
        .extend(passage.locks.and_then(|locks| locks.release().err()));
    // An engine that could not get a row's lock says only 1.
    if report.failures().all(|error| error.kind != Kind::Locked) || code != Some(1) {
        report.command_code = code;
    }
    report
}

struct Passage<'a> {
    placement: &'a Placement<'a>,
    runs: Vec<EngineRun<'a>>,
    refused: Vec<Entry>,
    locks: Option<RunLocks<'a>>,
    /// The file that the engine writes to, whatever becomes of its name.
    open_state: Option<File>,
    /// The folder that the engine runs in, if it is not the call's.
    scratch: Option<TempDir>,
}

impl<'a> Passage<'a> {
    /// Returns the engine's exit code, or `None` if a state is refused.
    fn start(&mut self, mut command: Command) -> Result<Option<u8>> {
        let Placement {
            repo,
            call,
            own,
            destination,
            reads,
            ..
        } = self.placement;
        let mut signals = Signals::catch()?;
        // These come before any lock, since two stacks may read each other.
        self.prepare(reads, Access::Dependency);
        let mut used = Vec::from_iter(own.iter().chain(destination).cloned());
        let mut access = Access::Read;
        match call.usage() {
            Use::Write => access = Access::Write,
            Use::Read => {}
            Use::Connect | Use::Nothing => used.clear(),
        }
        let locks = RunLocks::take(repo, used.iter().map(|target| (target, access)).collect())?;
        self.locks = Some(locks);
        self.prepare(&used, access);
        if !self.refused.is_empty() {
            return Ok(None);
        }
        self.set_up(&mut command)?;
        let _relays = (access == Access::Write).then(|| Relays::before(&mut command));
        let supervise = |locks: &RunLocks<'_>| locks.supervise(&mut signals, command);
        self.locks.as_ref().map(supervise).transpose()
    }

    fn prepare(&mut self, targets: &[Target], access: Access) {
        let (repo, runs) = (self.placement.repo, RefCell::new(&mut self.runs));
        let entries = work_on(targets, |target, entry| {
            match EngineRun::prepare(repo, target, access, entry) {
                // The engine says for itself what it cannot read, if it comes to read it.
                Err(error) if access == Access::Dependency && error.kind == Kind::Unavailable => {
                    warning!("{}: {error}", target.id)
                }
                run => runs.borrow_mut().push(run?),
            }
            Ok(())
        });
        self.refused
            .extend(entries.into_iter().filter(|entry| entry.error.is_some()));
    }

    fn own_run(&self) -> Option<&EngineRun<'a>> {
        let own = self.placement.own.as_ref()?;
        self.runs.iter().find(|run| run.target.id == own.id)
    }

    fn set_up(&mut self, command: &mut Command) -> Result<()> {
        let (placement, call) = (self.placement, self.placement.call);
        setup::pass_login(placement, command)?;
        engine::pass_lock_timeout(command, placement.repo.checkout.lock_timeout.timeout);
        for (temporary, real) in self.twins() {
            fs::create_dirs(fs::parent(&real), 0o777)?;
            fs::link(&temporary, &real)?;
        }
        for run in self.runs.iter().filter(|run| run.access == Access::Write) {
            if call.workspace_verb() == Some("delete") {
                run.keep(Reason::Overridden)?;
            } else if call.edits_state() && !run.target.address.is_remote() {
                run.keep(Reason::Advanced)?;
            }
        }
        let Some(own) = &placement.own else {
            return Ok(());
        };
        let has_state = self.own_run().is_some_and(|run| run.state.is_some());
        if call.usage() == Use::Write {
            command.env(WRITING, &own.plaintext);
            self.warn_of_variants(own, has_state)?;
        }
        if call.migrates() {
            self.check_migration(own, has_state)?;
        }
        if placement.is_redirected {
            self.scratch = setup::redirect(own, command)?;
        } else if call.file("state").is_none() {
            setup::update_record(placement, own, has_state, command)?;
        }
        if let Some(pg) = own.stack.as_ref().and_then(|stack| stack.pg()) {
            return setup::skip_creation(placement, pg, has_state, command);
        }
        setup::add_local_flags(placement, command);
        // To the engine, a workspace exists as soon as its folder does.
        if call.usage() == Use::Write && call.workspace_verb().is_none() {
            if !own.plaintext.exists() {
                fs::set_mark(&own.plaintext, true)?;
            }
            self.open_state = fs::open(&own.plaintext)?;
        }
        Ok(())
    }

    /// A forgotten `-backend-config` makes one more state, which may be what is meant.
    fn warn_of_variants(&self, own: &Target, has_state: bool) -> Result<()> {
        let ledger = self.placement.repo.ledger.about(own.id.folder())?;
        let variants =
            Vec::from_iter(ledger::of_variants(&ledger, &own.id.stack).map(|(id, _)| id));
        if !has_state && !variants.is_empty() {
            warning!(
                "{} is a new state, beside {}; `init -backend-config` selects those",
                own.id,
                some_of(&variants, 3)
            );
        }
        Ok(())
    }

    /// An engine may only bring a state in from another backend. It would change the lineage of one that it moves.
    fn check_migration(&self, own: &Target, has_state: bool) -> Result<()> {
        let (folder, record) = (own.id.folder(), &self.placement.in_use.record);
        let ledger = self.placement.repo.ledger.about(folder)?;
        let had_tier = record
            .as_ref()
            .is_some_and(|record| record.block.has_tier());
        if has_state || had_tier || ledger::of_folder(&ledger, folder).next().is_some() {
            let error = unplaced(error!(
                "{}: tgstate looks after this state, so `init` may not move it",
                own.id
            ));
            return Err(error.hint(format!(
                "{}, then `init` without -migrate-state and -force-copy",
                own.id.run("migrate", "")
            )));
        }
        Ok(())
    }

    /// Where the engine looks for each plaintext in a temporary work tree, and where it really is.
    fn twins(&self) -> Vec<(PathBuf, PathBuf)> {
        let files = self
            .runs
            .iter()
            .filter(|run| !run.target.address.is_remote());
        let twin = |real: &PathBuf| Some((self.placement.site.temporary(real)?, real.clone()));
        files
            .filter_map(|run| twin(&run.target.plaintext))
            .collect()
    }

    /// Brings what the engine wrote to where it is looked for, and clears away what else it left.
    fn gather_results(&mut self, code: Option<u8>) -> Result<()> {
        let (placement, open_state) = (self.placement, self.open_state.take());

        let (Some(own), Some(_)) = (self.own_run(), code) else {
            return Ok(());
        };

        if let Some(file) = open_state {
            put_back(&file, &own.target.plaintext)?;
        }
        rescue_errored(placement, &own.target)?;
        if !placement.call.is_init() {
            copies::remove(placement, &own.target)?;
        }
        // Such a backup is of the state before the call, which is stored.
        for (temporary, _) in self.twins() {
            engine::backups(&temporary)?
                .iter()
                .try_for_each(|file| fs::remove(file))?;
        }
        if own.target.address.is_remote() && placement.call.workspace_verb() == Some("delete") {
            own.notice_deleted_row()?;
        }
        Ok(())
    }
}

/// After a `git clean`, the engine has written to a file with no name.
fn put_back(file: &File, plaintext: &Path) -> Result<()> {
    let is_lost = file
        .metadata()
        .is_ok_and(|meta| meta.nlink() == 0 && meta.len() > 0);
    if !is_lost || plaintext.metadata().is_ok_and(|meta| meta.len() > 0) {
        return Ok(());
    }
    let text = fs::read_file(file, fs::STATE_LIMIT)?;
    fs::write(plaintext, &text, fs::PRIVATE)
}

/// A folder outside the stack's may be deleted, or not be looked at by the next call.
fn rescue_errored(placement: &Placement<'_>, own: &Target) -> Result<()> {
    let file = placement.call.dir.join(ERRORED);
    if own.stack.iter().any(|stack| file.starts_with(&stack.dir)) {
        return Ok(());
    }
    let Some(text) = fs::read_text(&file, fs::STATE_LIMIT)? else {
        return Ok(());
    };
    let rescued = rescued_file(placement.repo, &own.id);
    if fs::present(&rescued) {
        warning!(
            "{}: an earlier errored state is not restored yet, so {} stays where it is",
            own.id,
            file.display()
        );
        return Ok(());
    }
    fs::write(&rescued, &text, fs::PRIVATE)?;
    fs::remove(&file)
}
