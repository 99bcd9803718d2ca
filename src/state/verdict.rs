//! The one decision: whether an incoming state may replace the current one.

use super::{Relation, State, relation};
use crate::error::{Against, Error, Kind, Problem};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Same,
    Create,
    Advance,
    Unrelated,
    Forked,
    Behind,
}

impl Verdict {
    pub fn refuses(self) -> bool {
        matches!(self, Self::Unrelated | Self::Forked | Self::Behind)
    }

    /// The problem that a refusing verdict stands for.
    pub fn problem(self, against: Against) -> Problem {
        match self {
            Self::Unrelated => Problem::Unrelated(against),
            Self::Behind => Problem::Behind(against),
            _ => Problem::Forked,
        }
    }

    /// The verdict behind an error, if it is one that `--accept` overrides.
    pub fn of(error: &Error) -> Option<(Self, Against)> {
        match error.kind {
            Kind::Refused(Problem::Unrelated(against)) => Some((Self::Unrelated, against)),
            Kind::Refused(Problem::Behind(against)) => Some((Self::Behind, against)),
            Kind::Refused(Problem::Forked) => Some((Self::Forked, Against::State)),
            _ => None,
        }
    }

    /// Gives such an error the hint for its verdict, and leaves any other as it is.
    pub fn hint(error: Error, hint: impl FnOnce(Self) -> String) -> Error {
        match Self::of(&error) {
            Some((verdict, _)) => error.or_hint(hint(verdict)),
            None => error,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LineageSerial {
    pub lineage: String,
    pub serial: u64,
}

impl std::fmt::Display for LineageSerial {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "serial {} of lineage {}", self.serial, self.lineage)
    }
}

impl LineageSerial {
    /// Fails unless this has the lineage of `lowest`, and no lower a serial.
    pub fn check_at_least(&self, lowest: &Self) -> Result<(), Verdict> {
        if self.lineage != lowest.lineage {
            return Err(Verdict::Unrelated);
        }
        if self.serial < lowest.serial {
            return Err(Verdict::Behind);
        }
        Ok(())
    }
}

pub fn judge(incoming: &State, current: Option<&State>) -> Verdict {
    if current.is_some_and(|current| current.same_as(incoming)) {
        return Verdict::Same;
    }
    let Some(current) = current.filter(|current| !current.is_placeholder()) else {
        return Verdict::Create;
    };
    if incoming.lineage != current.lineage {
        return Verdict::Unrelated;
    }
    let is_doubtful =
        || incoming.serial == current.serial || !current.missing_from(incoming).is_empty();
    match relation(incoming, current) {
        Relation::Diverged => Verdict::Forked,
        Relation::Ancestor => Verdict::Behind,
        _ if incoming.serial < current.serial => Verdict::Behind,
        Relation::Unknown if is_doubtful() => Verdict::Forked,
        Relation::Unknown | Relation::Descendant => Verdict::Advance,
    }
}

/// The verdict on versions that may be many applies apart. A destroy may lie between them, so only a proof is a fork.
pub fn judge_later(now: &State, earlier: &State) -> Verdict {
    let verdict = judge(now, Some(earlier));
    let is_higher = verdict == Verdict::Forked && now.serial > earlier.serial;
    let unproved = is_higher && relation(now, earlier) != Relation::Diverged;
    if unproved { Verdict::Advance } else { verdict }
}

/// The same against a backup. That may hold a version that no record lists, so a fork must also drop something.
pub fn judge_backup(now: &State, backup: &State) -> Verdict {
    let verdict = judge_later(now, backup);
    let is_higher = verdict == Verdict::Forked && now.serial > backup.serial;
    let harmless = is_higher && backup.missing_from(now).is_empty();
    if harmless { Verdict::Advance } else { verdict }
}

#[cfg(test)]
pub mod tests;
