//! The one decision: whether an incoming state may replace the current one.

use super::{Relation, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Same,
    Create,
    Advance,
    Unrelated,
    Forked,
    Behind,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Same => "same",
            Self::Create => "create",
            Self::Advance => "advance",
            Self::Unrelated => "unrelated",
            Self::Forked => "forked",
            Self::Behind => "behind",
        }
    }

    pub fn refuses(self) -> bool {
        matches!(self, Self::Unrelated | Self::Forked | Self::Behind)
    }
}

/// The lineage that a state must have, and its lowest acceptable serial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LineageSerial {
    pub lineage: String,
    pub serial: u64,
}

impl LineageSerial {
    /// How `found` fails to meet this floor, if it does.
    pub fn objection(&self, found: &LineageSerial) -> Option<Verdict> {
        if found.lineage != self.lineage {
            return Some(Verdict::Unrelated);
        }
        (found.serial < self.serial).then_some(Verdict::Behind)
    }
}

pub fn judge(incoming: &State, current: Option<&State>, ledger: Option<&LineageSerial>) -> Verdict {
    if current.is_some_and(|current| current.same_as(incoming)) {
        return Verdict::Same;
    }
    let Some(current) = current.filter(|current| !current.is_placeholder()) else {
        return ledger
            .and_then(|floor| floor.objection(&incoming.lineage_serial()))
            .unwrap_or(Verdict::Create);
    };
    if incoming.lineage != current.lineage {
        return Verdict::Unrelated;
    }
    match incoming.relation_to(current) {
        Relation::Diverged => Verdict::Forked,
        Relation::Ancestor => Verdict::Behind,
        _ if incoming.serial < current.serial => Verdict::Behind,
        Relation::Unknown
            if incoming.serial == current.serial || !current.missing_from(incoming).is_empty() =>
        {
            Verdict::Forked
        }
        Relation::Unknown | Relation::Descendant => Verdict::Advance,
    }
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
