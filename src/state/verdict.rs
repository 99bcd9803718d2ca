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
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LineageSerial {
    pub lineage: String,
    pub serial: u64,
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

pub fn judge(incoming: &State, current: Option<&State>, ledger: Option<&LineageSerial>) -> Verdict {
    if current.is_some_and(|current| current.same_as(incoming)) {
        return Verdict::Same;
    }
    let Some(current) = current.filter(|current| !current.is_placeholder()) else {
        let short =
            ledger.and_then(|lowest| incoming.lineage_serial().check_at_least(lowest).err());
        return short.unwrap_or(Verdict::Create);
    };
    if incoming.lineage != current.lineage {
        return Verdict::Unrelated;
    }
    let drops_something = || !current.missing_from(incoming).is_empty();
    match relation(incoming, current) {
        Relation::Diverged => Verdict::Forked,
        Relation::Ancestor => Verdict::Behind,
        _ if incoming.serial < current.serial => Verdict::Behind,
        Relation::Unknown if incoming.serial == current.serial || drops_something() => {
            Verdict::Forked
        }
        Relation::Unknown | Relation::Descendant => Verdict::Advance,
    }
}

/// The verdict on versions that may be many applies apart. A destroy may lie between them, so only a proof is a fork.
pub fn judge_later(now: &State, earlier: &State) -> Verdict {
    let verdict = judge(now, Some(earlier), None);
    let unproved = verdict == Verdict::Forked
        && now.serial > earlier.serial
        && relation(now, earlier) != Relation::Diverged;
    if unproved { Verdict::Advance } else { verdict }
}

/// The same against a backup. That may hold a version that no record lists, so a fork must also drop something.
pub fn judge_backup(now: &State, backup: &State) -> Verdict {
    let verdict = judge_later(now, backup);
    let harmless = verdict == Verdict::Forked
        && now.serial > backup.serial
        && backup.missing_from(now).is_empty();
    if harmless { Verdict::Advance } else { verdict }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;
    use crate::state::Provenance;

    fn state(lineage: &str, serial: u64, names: &str) -> State {
        let resource =
            |name| format!(r#"{{"mode":"managed","type":"t","name":"{name}","instances":[{{}}]}}"#);
        let resources = names.chars().map(resource).collect::<Vec<_>>().join(",");
        State::parse(format!(
            r#"{{"version":4,"serial":{serial},"lineage":"{lineage}","resources":[{resources}]}}"#
        ))
        .unwrap()
    }

    fn child(parent: &State, serial: u64, names: &str, provenance: Provenance) -> State {
        let mut child = state(&parent.lineage, serial, names);
        child.add_parent(parent);
        child.ancestry.provenance = provenance;
        child
    }

    #[test]
    fn each_row_of_the_table() {
        let base = state("l", 5, "a");
        let floor = base.lineage_serial();
        let stored = child(&base, 6, "ab", Provenance::Stored);
        let laid_out = State::parse(base.text().replace(',', ", ").replacen(
            '{',
            r#"{"terraform_version":"9","#,
            1,
        ));
        for (incoming, current, ledger, verdict) in [
            (laid_out.unwrap(), Some(base.clone()), None, Same),
            (base.clone(), None, Some(&floor), Create),
            (base.clone(), Some(state("other", 1, "")), None, Create),
            (state("l", 4, "a"), None, Some(&floor), Behind),
            (
                state("other", 9, "a"),
                Some(state("x", 1, "")),
                Some(&floor),
                Unrelated,
            ),
            (base.clone(), Some(state("other", 2, "")), None, Unrelated),
            (
                child(&base, 7, "abc", Provenance::Edited),
                Some(stored.clone()),
                None,
                Forked,
            ),
            (
                stored.clone(),
                Some(child(&base, 7, "abc", Provenance::Stored)),
                None,
                Forked,
            ),
            (base.clone(), Some(stored.clone()), None, Behind),
            (
                base.clone(),
                Some(child(&base, 5, "ab", Provenance::Edited)),
                None,
                Behind,
            ),
            (state("l", 5, "ab"), Some(base.clone()), None, Forked),
            (state("l", 6, "b"), Some(base.clone()), None, Forked),
            (state("l", 6, "ab"), Some(base.clone()), None, Advance),
            (
                child(&stored, 7, "", Provenance::Edited),
                Some(base.clone()),
                None,
                Advance,
            ),
        ] {
            assert_eq!(
                judge(&incoming, current.as_ref(), ledger),
                verdict,
                "{}",
                incoming.text()
            );
        }
    }

    /// In a random family tree with every version recorded, exactly the descendants advance.
    #[test]
    fn only_a_descendant_advances() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut family = vec![(
            child(&state("l", 2, "a"), 3, "a", Provenance::Stored),
            vec![0],
        )];
        for index in 1..60 {
            let (parent, line) = &family[rng.usize(..family.len())];
            let names = format!(
                "{}{}",
                char::from_u32(0x100 + index as u32).unwrap(),
                rng.alphabetic()
            );
            let next = child(
                parent,
                parent.serial + rng.u64(1..4),
                &names,
                Provenance::Stored,
            );
            family.push((next, [line.clone(), vec![index]].concat()));
        }
        for (a, (incoming, line_a)) in family.iter().enumerate() {
            for (b, (current, line_b)) in family.iter().enumerate() {
                let expected = match (line_a.contains(&b), line_b.contains(&a)) {
                    (true, true) => Same,
                    (true, false) => Advance,
                    (false, true) => Behind,
                    (false, false) => Forked,
                };
                assert_eq!(judge(incoming, Some(current), None), expected);
            }
        }
    }
}
