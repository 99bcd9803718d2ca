//! Reads every copy of one state and says what is wrong. `status`, `verify`, `run` and `backup` all judge by this.

use super::{Found, Place, Slot, Version, refusal};
use crate::error::{Error, Kind, Result, error};
use crate::state::Verdict;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The row, or the encrypted file.
    Stored,
    Plaintext,
    /// In a place that is no longer the state's.
    Leftover,
    Errored,
}

pub struct Copy {
    pub place: Place,
    pub role: Role,
    pub found: Result<Found>,
}

impl Copy {
    pub fn version(&self) -> Option<&Version> {
        self.found.as_ref().ok()?.current()
    }
}

#[derive(Default)]
pub struct Survey {
    pub copies: Vec<Copy>,
    /// What the engine should see.
    pub newest: Option<Version>,
    /// Why the engine would see the wrong state, gravest first.
    pub dangers: Vec<Error>,
    /// What fails verification, although the engine may run.
    pub faults: Vec<Error>,
    /// Whether a plaintext is there and older than the encrypted state.
    pub stale: bool,
}

impl Survey {
    pub fn version(&self, role: Role) -> Option<&Version> {
        self.copies.iter().find(|copy| copy.role == role)?.version()
    }
}

impl Slot<'_> {
    pub fn survey(&self, mut read: impl FnMut(&Place) -> Result<Found>) -> Result<Survey> {
        let mut survey = Survey::default();
        let local = self.stack.tier() == Some(0);
        let own = [
            Some((self.home(), Role::Stored)),
            local.then(|| (self.plain(), Role::Plaintext)),
        ];
        for (place, role) in own.into_iter().flatten() {
            let found = read(&place);
            // An empty plaintext is what an engine leaves when it has no state to write.
            let usable = found.as_ref().map_err(Clone::clone).and_then(|found| {
                if role == Role::Stored {
                    found.incoming()
                } else {
                    Ok(None)
                }
            });
            survey.dangers.extend(usable.err());
            survey.copies.push(Copy { place, role, found });
        }
        survey.newest = survey.version(Role::Stored).cloned();
        if local {
            self.survey_files(&mut survey);
        }
        let floor = self.lineage_serial()?;
        let real = survey
            .newest
            .as_ref()
            .filter(|newest| !newest.is_placeholder());
        let objection = floor
            .as_ref()
            .zip(real)
            .and_then(|(floor, newest)| floor.objection(&newest.lineage_serial()));
        let (readable, vacant) = (
            survey.copies.iter().all(|copy| copy.found.is_ok()),
            real.is_none(),
        );
        let sound = self.is_settled()? && !vacant && objection.is_none();
        let against_ledger = objection
            .zip(real)
            .map(|(verdict, newest)| refusal(verdict, newest, None, floor.as_ref()));

        // Tier 0 works with the database down, once the ledger vouches for it.
        for place in self
            .strays()?
            .into_iter()
            .filter(|place| !(local && sound && place.file().is_none()))
        {
            let copy = Copy {
                found: read(&place),
                place,
                role: Role::Leftover,
            };
            if readable {
                self.survey_leftover(&copy, sound, &mut survey)?;
            }
            survey.copies.push(copy);
        }
        let restore = self.command("restore", "--from BACKUP");
        survey.dangers.extend(against_ledger.map(|error| {
            error.hint(format!(
                "pull, or bring the right state back with {restore}; {} lists versions",
                self.command("history", "")
            ))
        }));
        if let Some(floor) = floor.filter(|_| vacant && readable) {
            let message = error!(
                "the state is missing: by the ledger, {} should hold serial {} or later",
                self.repo.show_place(&self.home()),
                floor.serial
            );
            let hint = format!(
                "bring it back with {restore}; if it is gone for good, run {}",
                self.command("retire", "")
            );
            survey.dangers.push(message.refused("missing").hint(hint));
        }
        for file in self.errored()? {
            survey.dangers.insert(0, self.errored_refusal(&file));
            let place = Place::Plain(file);
            survey.copies.push(Copy {
                found: read(&place),
                place,
                role: Role::Errored,
            });
        }
        Ok(survey)
    }

    pub fn errored_refusal(&self, file: &std::path::Path) -> Error {
        let error = error!(
            "an engine could not store its state, and left it in {}",
            self.repo.show(file)
        )
        .refused("errored");
        error.hint(format!("run {}", self.command("restore", "--from errored")))
    }

    /// The errored states that are this workspace's: by lineage, else the default's.
    pub fn errored(&self) -> Result<Vec<std::path::PathBuf>> {
        let mut files = self.repo.errored(self.stack)?;
        let ledger = self.repo.ledger.saved()?;
        files.retain(|file| {
            let lineage = self
                .repo
                .version_of_file(file)
                .map(|version| version.lineage.clone())
                .ok();
            let mut entries = ledger.get(&self.stack.path).into_iter().flatten();
            let known = entries
                .find(|(_, entry)| Some(&entry.lineage) == lineage.as_ref())
                .map(|(name, _)| name.clone());
            let selected =
                || std::fs::read_to_string(file.with_file_name(".terraform/environment")).ok();
            known
                .or_else(selected)
                .as_deref()
                .map_or(crate::stack::DEFAULT_WORKSPACE, str::trim)
                == self.workspace
        });
        Ok(files)
    }

    fn survey_files(&self, survey: &mut Survey) {
        let (sealed, plain) = (
            survey.version(Role::Stored).cloned(),
            survey.version(Role::Plaintext).cloned(),
        );
        let readable = survey.copies.iter().all(|copy| copy.found.is_ok());
        survey.dangers.extend(self.check_reaches_git().err());
        match (&plain, &sealed) {
            (Some(plain), sealed) => match (self.judge(plain, sealed.as_ref(), None), sealed) {
                (Verdict::Same, _) => {}
                (verdict, Some(sealed)) if verdict.refuses() => match self.judge(sealed, Some(plain), None) {
                    Verdict::Advance | Verdict::Create => survey.stale = true,
                    verdict => {
                        survey.dangers.push(self.with_cure(refusal(verdict, sealed, Some(plain), None), "decrypt"))
                    }
                },
                _ => {
                    let error = error!("the plaintext (serial {}) has changes that are not encrypted", plain.serial)
                        .refused("unencrypted");
                    survey.faults.extend(readable.then(|| error.hint(format!("run {}", self.command("encrypt", "")))));
                    survey.newest = Some(plain.clone());
                }
            },
            (None, Some(sealed)) => {
                survey.dangers.extend(self.unheeded_base(sealed).filter(|_| readable).map(|(verdict, base)| {
                    let (restore, decrypt) = (self.command("restore", "--from base"), self.command("decrypt", ""));
                    let error = refusal(verdict, sealed, Some(&base), None);
                    let older = format!(
                        "check out the newer commit, or run {restore}; to go on with the older state, run {decrypt}"
                    );
                    if verdict == Verdict::Forked { self.with_cure(error, "decrypt") } else { error.hint(older) }
                }))
            }
            (None, None) => {}
        }
        let Some(opened) = sealed.as_ref().and_then(|sealed| sealed.sealed.as_deref()) else {
            return;
        };
        match self.recipients() {
            Ok(wanted) if opened.is_for(&wanted) => {}
            Ok(wanted) => {
                let listed = opened.envelope.recipients();
                let differences = [
                    ("lacks", wanted.beyond(&listed)),
                    ("also has", listed.beyond(&wanted)),
                ];
                let told = differences
                    .iter()
                    .filter(|(_, names)| !names.is_empty())
                    .map(|(verb, names)| format!("; it {verb} {}", names.join(", ")));
                let error = error!(
                    "the file's recipients differ from the settings{}",
                    told.collect::<String>()
                )
                .refused("recipients");
                survey.faults.push(error.hint(format!(
                    "run {}; `tgstate init` adopts Transit keys",
                    self.command("rekey", "")
                )));
            }
            Err(error) => survey.faults.push(error),
        }
    }

    fn survey_leftover(&self, copy: &Copy, sound: bool, survey: &mut Survey) -> Result<()> {
        let (name, migrate) = (
            self.repo.show_place(&copy.place),
            self.command("migrate", ""),
        );
        let stored = survey
            .newest
            .as_ref()
            .filter(|newest| !newest.is_placeholder());
        let harmless = match (&copy.found, stored) {
            (Ok(Found::Nothing), _) => return Ok(()),
            (Ok(Found::Empty(_)), Some(_)) if matches!(copy.place, Place::Plain(_)) => {
                return Ok(());
            }
            (Ok(Found::State(left)), Some(stored)) => {
                self.is_spent(left, stored)?
                    || matches!(
                        self.judge(left, Some(stored), None),
                        Verdict::Same | Verdict::Behind
                    )
            }
            (Err(error), None)
                if error.kind == Kind::Unavailable && copy.place.file().is_none() =>
            {
                survey.dangers.push(error.clone());
                return Ok(());
            }
            _ => sound,
        };
        if harmless {
            let hint = format!("run {migrate} to retire it, with --discard-source if that refuses");
            survey.faults.push(
                error!("a copy of the state is left in {name}")
                    .refused("leftover")
                    .hint(hint),
            );
        } else {
            survey.dangers.push(
                error!("the state in {name} is not migrated")
                    .refused("unmigrated")
                    .hint(format!("run {migrate}")),
            );
        }
        Ok(())
    }

    /// Whether a leftover has nothing to give: the stored state meets the ledger, and the leftover is not past it.
    pub fn is_spent(&self, leftover: &Version, stored: &Version) -> Result<bool> {
        let Some(floor) = self
            .lineage_serial()?
            .filter(|floor| floor.objection(&stored.lineage_serial()).is_none())
        else {
            return Ok(leftover.is_placeholder());
        };
        // Two states under one serial are a fork, whatever the ledger says.
        let forked = leftover.serial == stored.serial && !leftover.same_as(stored);
        Ok(leftover.is_placeholder()
            || self.is_settled()?
                && leftover.lineage == floor.lineage
                && leftover.serial <= floor.serial
                && !forked)
    }

    /// Adds the way out to a refusal between a plaintext and its encrypted file.
    pub fn with_cure(&self, error: Error, verb: &str) -> Error {
        let (outcome, diff) = (error.outcome(), self.command("diff", ""));
        let accept = self.command(verb, &format!("--accept {outcome}"));
        let other_way = self.command(
            if verb == "encrypt" {
                "decrypt"
            } else {
                "encrypt"
            },
            "",
        );
        let hint = match outcome {
            "behind" | "unrelated" if super::is_ledgers(&error) => {
                format!("pull, or restore the right state; {accept} overrides the ledger")
            }
            "behind" => format!("run {other_way} to catch up; {diff} shows the difference"),
            "forked" => format!(
                "run {} to keep the work of both, or {accept} to override",
                self.command("merge", "")
            ),
            "unrelated" => format!("{diff} shows the difference; {accept} overrides"),
            _ => return error,
        };
        error.or_hint(hint)
    }
}
