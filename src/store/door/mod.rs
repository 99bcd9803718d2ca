//! The one door. A write takes the lock, judges, keeps what it displaces, publishes atomically and reads back.
//!
//! A door holds the clone's lock on its stack, and the engines' lock on each plaintext that it has read, until it is
//! dropped. In a dry run it takes no lock and stops after the judgement.

mod files;
mod retire;
mod rows;

use std::collections::BTreeMap;
use std::path::Path;

pub use rows::extend_history;

use super::kept::Reason;
use super::{Found, Place, Refresh, Slot, Version, refusal};
use crate::error::Result;
use crate::fs::{LockGuard, LockedState};
use crate::notice::{debug, warning};
use crate::state::Verdict;

pub struct Door<'a> {
    slot: &'a Slot<'a>,
    /// What each file held when it was read, or was last given.
    known: BTreeMap<Place, Found>,
    // Fields drop in order, so the engines' locks go before the stack's.
    plaintexts: Vec<LockedState>,
    _lock: Option<LockGuard<'a>>,
}

/// What a write does to the ledger.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Recording {
    /// Nothing, although a new file must meet it.
    #[default]
    Leave,
    /// Enters a state that it lacks.
    Enter,
    /// Raises the entry to the state.
    Raise,
}

#[derive(Clone, Copy, Default)]
pub struct Intent {
    /// The one refusal to override.
    pub accept: Option<Verdict>,
    pub recording: Recording,
    pub refresh: Refresh,
    /// The incoming state is the slot's plaintext, whose base the result becomes.
    pub from_plaintext: bool,
    /// The incoming state is an accepted rollback under a new serial: an override, although it is judged to advance.
    pub rollback: bool,
}

impl Intent {
    fn overrides(self, verdict: Verdict) -> bool {
        self.rollback || verdict.refuses()
    }
}

/// Proof that a place holds a state. Only the door makes one, and removing a source takes one.
pub struct Receipt {
    pub verdict: Verdict,
    pub wrote: bool,
    /// What the place holds now.
    pub stored: Version,
    _private: (),
}

impl Receipt {
    fn new(verdict: Verdict, wrote: bool, stored: Version) -> Self {
        Self {
            verdict,
            wrote,
            stored,
            _private: (),
        }
    }
}

impl<'a> Door<'a> {
    pub fn open(slot: &'a Slot<'a>) -> Result<Self> {
        Self::with_lock(slot, &slot.stack.dir)
    }

    /// A door for files that are not the stack's own, which a lock on another path covers.
    pub fn with_lock(slot: &'a Slot<'a>, path: &Path) -> Result<Self> {
        Ok(Self {
            slot,
            known: BTreeMap::new(),
            plaintexts: Vec::new(),
            _lock: slot.repo.lock(path)?,
        })
    }

    fn dry_run(&self) -> bool {
        self.slot.repo.options.dry_run
    }

    pub fn read(&mut self, place: &Place) -> Result<Found> {
        if let Some(found) = self.known.get(place) {
            return Ok(found.clone());
        }
        let found = match place {
            Place::Row(_) => return self.slot.read(place),
            Place::Plain(path) if !self.dry_run() => {
                let text = self.locked(path)?.read()?;
                self.slot.interpret(place, text)?
            }
            file => self.slot.read(file)?,
        };
        self.known.insert(place.clone(), found.clone());
        Ok(found)
    }

    fn locked(&mut self, path: &Path) -> Result<&mut LockedState> {
        let index = self
            .plaintexts
            .iter()
            .position(|locked| locked.path == path)
            .unwrap_or(self.plaintexts.len());
        if index == self.plaintexts.len() {
            self.plaintexts
                .push(self.slot.repo.patience.wait(|| LockedState::take(path))?);
        }
        Ok(&mut self.plaintexts[index])
    }

    /// Judges, and fails unless the write may go on.
    pub fn admit(
        &self,
        incoming: &Version,
        current: Option<&Version>,
        intent: Intent,
    ) -> Result<Verdict> {
        let vacant = current.is_none_or(|current| current.is_placeholder());
        let raises = intent.recording == Recording::Raise && intent.accept.is_none();
        let floor = if vacant || raises {
            self.slot.lineage_serial()?
        } else {
            None
        };
        let verdict = self.slot.judge(incoming, current, floor.as_ref());
        debug!(
            "{}: {} (serial {}): {}",
            self.slot.stack.path,
            incoming.label,
            incoming.serial,
            verdict.name()
        );
        if verdict.refuses() && intent.accept != Some(verdict) {
            return Err(refusal(verdict, incoming, current, floor.as_ref()));
        }
        // An advance that still falls short of the ledger would be a success that `verify` fails.
        let short = floor
            .as_ref()
            .filter(|_| raises)
            .and_then(|floor| floor.objection(&incoming.lineage_serial()));
        short.map_or(Ok(verdict), |verdict| {
            Err(refusal(verdict, incoming, None, floor.as_ref()))
        })
    }

    pub fn write(&mut self, place: &Place, incoming: &Version, intent: Intent) -> Result<Receipt> {
        // A ledger that cannot be read must stop the write, not follow it.
        let floor = if intent.recording == Recording::Leave {
            None
        } else {
            self.slot.lineage_serial()?
        };
        let receipt = match place {
            Place::Row(table) => self.write_row(table, incoming, intent)?,
            Place::Sealed(path) => self.write_sealed(path, incoming, intent)?,
            Place::Plain(path) => self.write_plain(path, incoming, intent)?,
        };
        if place.file().is_some() {
            self.known
                .insert(place.clone(), Found::State(receipt.stored.clone().into()));
        }
        let stored = &receipt.stored;
        match (
            floor
                .as_ref()
                .and_then(|floor| floor.objection(&stored.lineage_serial())),
            intent.recording,
        ) {
            (Some(verdict), _) if intent.accept == Some(verdict) || receipt.verdict.refuses() => {
                self.slot.record(stored)?
            }
            (Some(verdict), _) => {
                warning!(
                    "{}: {}",
                    self.slot.stack.path,
                    refusal(verdict, stored, None, floor.as_ref())
                )
            }
            (None, Recording::Raise) => self.slot.record(stored)?,
            (None, Recording::Enter) => self.slot.enter(stored)?,
            (None, Recording::Leave) => {}
        }
        Ok(receipt)
    }

    /// Proof of the state that the slot's HCL leads to, if there is one.
    pub fn confirm(&mut self) -> Result<Option<Receipt>> {
        let mut stored = self.read(&self.slot.home())?.current().cloned();
        if stored.is_none() && self.slot.stack.tier() == Some(0) {
            stored = self.read(&self.slot.plain())?.current().cloned();
        }
        Ok(stored
            .filter(|stored| !stored.is_placeholder())
            .map(|stored| Receipt::new(Verdict::Same, false, stored)))
    }

    /// Writes a state to where the slot's HCL has it. In Tier 0 the plaintext follows, if there is one or is to be.
    pub fn put(
        &mut self,
        incoming: &Version,
        intent: Intent,
        with_plaintext: bool,
    ) -> Result<Receipt> {
        let (home, plain) = (self.slot.home(), self.slot.plain());
        let mut incoming = incoming.clone();
        let working = if self.slot.stack.tier() == Some(0) {
            self.read(&plain)?
        } else {
            Found::Nothing
        };
        if let Some(working) = working.current()
            && self.admit(&incoming, Some(working), intent)? != Verdict::Same
            && working.lineage == incoming.lineage
        {
            incoming.state.add_parent(working);
        }
        let mut receipt = self.write(
            &home,
            &incoming,
            Intent {
                recording: Recording::Raise,
                ..intent
            },
        )?;
        if !matches!(working, Found::Nothing) || with_plaintext && self.slot.stack.tier() == Some(0)
        {
            receipt.wrote |= self.write(&plain, &receipt.stored, intent)?.wrote;
        }
        Ok(receipt)
    }
}

fn keep(slot: &Slot<'_>, displaced: Option<&Version>, overridden: bool) -> Result<()> {
    let reason = if overridden {
        Reason::Overridden
    } else {
        Reason::Advanced
    };
    displaced.map_or(Ok(()), |displaced| slot.keep(displaced, reason))
}
