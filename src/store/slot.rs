//! One workspace of one stack: where its state belongs, reading it, and judging one version against another.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::ledger::{Edit, Entry, Former};
use super::{Found, Origin, Place, Repo, Version, encrypted_path};
use crate::error::{Error, Result, some_of};
use crate::fs;
use crate::pg::{Creation, Server, Table};
use crate::stack::{Backend, DEFAULT_WORKSPACE, Files, Pg, Stack};
use crate::state::{self, LineageSerial, State, Verdict};

/// How many of a file's commits are searched for an ancestor.
pub const HISTORY_DEPTH: usize = 1000;

pub struct Slot<'a> {
    pub repo: &'a Repo,
    pub stack: &'a Stack,
    pub workspace: String,
    /// Where the user says that the state has been.
    pub origin: Option<&'a Origin>,
}

pub fn table_of(pg: &Pg) -> Table {
    Table {
        schema: pg.schema.clone(),
        name: pg.table.clone(),
    }
}

pub fn creation(pg: &Pg) -> Creation<'_> {
    Creation {
        schema: pg.create_schema,
        table: pg.create_table,
        index: pg.index.as_deref(),
    }
}

impl Repo {
    /// Where `local_state` puts the files of the stack at this path.
    pub fn former_files(&self, path: &str) -> Files {
        Files::beside(fs::clean(&self.root.join(self.config.local_state(path))))
    }

    /// A stack's files: those of its backend in Tier 0, else those that it had.
    pub fn files(&self, stack: &Stack) -> Files {
        if let Backend::Local(files) = &stack.backend {
            files.clone()
        } else {
            self.former_files(&stack.path)
        }
    }
}

impl<'a> Slot<'a> {
    pub fn new(repo: &'a Repo, stack: &'a Stack, workspace: &str) -> Self {
        Self {
            repo,
            stack,
            workspace: workspace.into(),
            origin: None,
        }
    }

    pub fn plaintext_path(&self) -> PathBuf {
        self.repo.files(self.stack).of(&self.workspace)
    }

    pub fn plain(&self) -> Place {
        Place::Plain(self.plaintext_path())
    }

    pub fn sealed(&self) -> Place {
        Place::Sealed(encrypted_path(&self.plaintext_path()))
    }

    /// Where the state is stored: its row, else its encrypted file.
    pub fn home(&self) -> Place {
        if let Backend::Pg(pg) = &self.stack.backend {
            Place::Row(table_of(pg))
        } else {
            self.sealed()
        }
    }

    pub fn server(&self) -> Result<Arc<Server>> {
        self.repo.server(self.stack)
    }

    /// A command line on this slot, for a hint.
    pub fn command(&self, verb: &str, flags: &str) -> String {
        let workspace = (self.workspace != DEFAULT_WORKSPACE)
            .then(|| format!(" --workspace {}", shell_words::quote(&self.workspace)));
        let space = if flags.is_empty() { "" } else { " " };
        format!(
            "`tgstate {verb} {}{}{space}{flags}`",
            self.stack.argument(),
            workspace.unwrap_or_default()
        )
    }

    /// Reads without a lock.
    pub fn read(&self, place: &Place) -> Result<Found> {
        let text = match place {
            Place::Row(table) => self
                .repo
                .patience
                .wait(|| self.server()?.read(table, &self.workspace))?,
            Place::Sealed(path) | Place::Plain(path) => fs::read_text(path, fs::STATE_LIMIT)?,
        };
        self.interpret(place, text)
    }

    pub fn interpret(&self, place: &Place, text: Option<String>) -> Result<Found> {
        let label = self.repo.show_place(place);
        let Some(text) = text else {
            return Ok(Found::Nothing);
        };
        if text.is_empty() {
            return Ok(Found::Empty(label));
        }
        let mut version = self
            .repo
            .parse(text, matches!(place, Place::Sealed(_)), &label)?;
        match place {
            Place::Plain(path) => {
                // No engine indents with tabs; `sops -d` does.
                version.state.rounded = version.text().starts_with("{\n\t");
                self.trace_from_base(path, &mut version.state);
            }
            Place::Sealed(path) => version.file = Some(path.clone()),
            Place::Row(_) => {}
        }
        if self.stack.tier() == Some(0) && [self.plain(), self.sealed()].contains(place) {
            version.label = if version.sealed.is_some() {
                "the encrypted state"
            } else {
                "the plaintext"
            }
            .into();
        }
        Ok(Found::State(version.into()))
    }

    /// The ledger's entry, which after a rename is still under the old path.
    pub fn entry(&self) -> Result<Option<Entry>> {
        Ok(self.entry_with_key()?.map(|(_, entry)| entry))
    }

    fn entry_with_key(&self) -> Result<Option<(&str, Entry)>> {
        let renamed = if let Some(Origin::Stack(path)) = self.origin {
            Some(path.as_str())
        } else {
            None
        };
        for key in [self.stack.path.as_str()].into_iter().chain(renamed) {
            if let Some(entry) = self.repo.ledger.entry(key, &self.workspace)? {
                return Ok(Some((key, entry)));
            }
        }
        Ok(None)
    }

    pub fn lineage_serial(&self) -> Result<Option<LineageSerial>> {
        Ok(self.entry()?.map(|entry| entry.lineage_serial()))
    }

    /// Whether the ledger has the state where the HCL does.
    pub fn is_settled(&self) -> Result<bool> {
        Ok(self
            .entry()?
            .is_some_and(|entry| entry.location == self.repo.location(&self.home())))
    }

    /// Enters a state if the ledger has none. A placeholder is not worth remembering.
    pub fn enter(&self, state: &State) -> Result<()> {
        if !state.is_placeholder() && self.entry()?.is_none() {
            let (location, lineage) = (self.repo.location(&self.home()), state.lineage.clone());
            let entry = Entry {
                location,
                lineage,
                serial: state.serial,
                formerly: Vec::new(),
            };
            self.repo
                .ledger
                .change(&self.stack.path, &self.workspace, Edit::Enter(entry));
        }
        Ok(())
    }

    /// Makes the ledger say that this state is at home. The caller has checked it against the entry, or may override.
    pub fn record(&self, state: &State) -> Result<()> {
        let Some((key, old)) = self.entry_with_key()? else {
            return self.enter(state);
        };
        let (location, mut formerly) = (self.repo.location(&self.home()), old.formerly);
        let usual = self.repo.location(&Place::Plain(
            self.repo.former_files(key).of(&self.workspace),
        ));
        if key != self.stack.path || old.location != location && old.location != usual {
            formerly.retain(|former| former.stack != key || former.location != old.location);
            formerly.push(Former {
                stack: key.into(),
                retired: old.location == location,
                location: old.location,
            });
        }
        if key != self.stack.path {
            self.repo.ledger.change(key, &self.workspace, Edit::Remove);
        }
        let entry = Entry {
            location,
            lineage: state.lineage.clone(),
            serial: state.serial,
            formerly,
        };
        self.repo
            .ledger
            .change(&self.stack.path, &self.workspace, Edit::Set(entry));
        Ok(())
    }

    /// Notes that no copy is left in any earlier home.
    pub fn close_former_homes(&self) -> Result<()> {
        if let Some(mut entry) = self.repo.ledger.entry(&self.stack.path, &self.workspace)?
            && entry.formerly.iter().any(|former| !former.retired)
        {
            entry
                .formerly
                .iter_mut()
                .for_each(|former| former.retired = true);
            self.repo
                .ledger
                .change(&self.stack.path, &self.workspace, Edit::Set(entry));
        }
        Ok(())
    }

    pub fn forget(&self) {
        self.repo
            .ledger
            .change(&self.stack.path, &self.workspace, Edit::Remove);
    }

    /// The verdict, with git's history standing in for a record that stock sops has dropped.
    pub fn judge(
        &self,
        incoming: &Version,
        current: Option<&Version>,
        floor: Option<&LineageSerial>,
    ) -> Verdict {
        let verdict = state::judge(incoming, current.map(|current| &current.state), floor);
        match current {
            Some(current) if verdict == Verdict::Forked && self.history_has(incoming, current) => {
                Verdict::Advance
            }
            Some(current) if verdict == Verdict::Forked && self.history_has(current, incoming) => {
                Verdict::Behind
            }
            _ => verdict,
        }
    }

    /// Whether an earlier commit of the file of `newer` holds `older`, behind a gap that stock sops has left in the
    /// records.
    pub fn history_has(&self, newer: &Version, older: &State) -> bool {
        let search = |file: &Path| {
            let git = self.repo.git_of(file)?;
            let text = |blob: &str| self.repo.blob(blob).and_then(fs::decode).ok();
            // During a merge the file may be the other side's, which does not descend from ours.
            let theirs = git
                .incoming()
                .and_then(|head| git.log(head, file, false).ok())
                .filter(|log| {
                    log.first().and_then(|last| text(&last.blob)).as_ref()
                        == newer.sealed.as_ref().map(|sealed| &sealed.envelope.text)
                });
            let log = theirs.or_else(|| git.log("HEAD", file, false).ok())?;
            let versions = log.iter().filter_map(|revision| {
                self.repo.version(text(&revision.blob)?, String::new()).ok()
            });
            let has_gap = |version: &Version| !version.ancestry.reaches(older.serial);
            let mut gap = has_gap(newer);
            Some(versions.take(HISTORY_DEPTH).any(|version| {
                gap |= version.serial > older.serial
                    && has_gap(&version)
                    && newer.ancestry.ancestors.contains(&version.version_id());
                gap && version.same_as(older)
            }))
        };
        newer.serial > older.serial && newer.file.as_deref().and_then(search) == Some(true)
    }
}

const LEDGER: &str = "the ledger";

/// Whether a refusal comes from the ledger, and not from the state in the way.
pub fn is_ledgers(refusal: &Error) -> bool {
    refusal.message.contains(LEDGER)
}

/// Words a refusal, with the addresses that going on would drop. With no current state, it is the ledger's.
pub fn refusal(
    verdict: Verdict,
    incoming: &Version,
    current: Option<&Version>,
    floor: Option<&LineageSerial>,
) -> Error {
    let current = current.filter(|current| !current.is_placeholder());
    let (label, floor) = current.map_or((LEDGER, floor.cloned()), |current| {
        (&current.label, Some(current.lineage_serial()))
    });
    let LineageSerial { lineage, serial } = floor.unwrap_or_else(|| incoming.lineage_serial());
    let ours = format!("{} (serial {})", incoming.label, incoming.serial);
    let mut message = match verdict {
        Verdict::Unrelated => {
            format!(
                "{} (lineage {}) is unrelated to {label} (lineage {lineage})",
                incoming.label, incoming.lineage
            )
        }
        Verdict::Behind => format!("{ours} is behind {label} (serial {serial})"),
        _ => format!("{ours} has forked from {label} (serial {serial})"),
    };
    if let Some(lost) = current
        .map(|current| current.missing_from(incoming))
        .filter(|lost| !lost.is_empty())
    {
        message += &format!("; it lacks {}", some_of(&lost, 20));
    }
    Error::new(message).refused(verdict.name())
}
