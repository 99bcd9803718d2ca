use super::Verdict::*;
use super::*;
use crate::state::Provenance::{self, Edited, Stored};

/// A state with one resource for each letter.
pub fn state(lineage: &str, serial: u64, names: &str) -> State {
    let fields = r#""mode":"managed","type":"t","instances":[{}]"#;
    let resource = |name| format!(r#"{{"name":"{name}",{fields}}}"#);
    let resources = Vec::from_iter(names.chars().map(resource)).join(",");
    let identity = format!(r#""serial":{serial},"lineage":"{lineage}""#);
    let text = format!(r#"{{"version":4,{identity},"resources":[{resources}]}}"#);
    State::parse(text).unwrap()
}

fn child(parent: &State, serial: u64, names: &str, provenance: Provenance) -> State {
    let mut child = state(&parent.lineage, serial, names);
    child.add_parent(parent);
    child.ancestry.provenance = provenance;
    child
}

/// The verdicts on a write, on an audit, and over a backup.
#[test]
fn each_row_of_the_table() {
    let base = state("l", 5, "a");
    let stored = child(&base, 6, "ab", Stored);
    let laid_out = base
        .text()
        .replacen('{', r#"{ "terraform_version":"9","#, 1);
    assert_eq!(judge(&base, None), Create);
    for (incoming, current, verdicts) in [
        (&State::parse(laid_out).unwrap(), &base, [Same; 3]),
        (&base, &state("other", 1, ""), [Create; 3]),
        (&base, &state("other", 2, ""), [Unrelated; 3]),
        (
            &child(&base, 7, "abc", Edited),
            &stored,
            [Forked, Forked, Advance],
        ),
        (&child(&base, 7, "ac", Edited), &stored, [Forked; 3]),
        (&stored, &child(&base, 7, "abc", Stored), [Forked; 3]),
        (&base, &stored, [Behind; 3]),
        (&base, &child(&base, 5, "ab", Edited), [Behind; 3]),
        (&state("l", 5, "ab"), &base, [Forked; 3]),
        (&state("l", 6, "b"), &base, [Forked, Advance, Advance]),
        (&state("l", 6, "ab"), &base, [Advance; 3]),
        (&child(&stored, 7, "", Edited), &base, [Advance; 3]),
    ] {
        let later = judge_later(incoming, current);
        let backup = judge_backup(incoming, current);
        let found = [judge(incoming, Some(current)), later, backup];
        assert_eq!(found, verdicts, "{}", incoming.text());
    }
}

/// In a random family tree with every version recorded, exactly the descendants advance.
#[test]
fn only_a_descendant_advances() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut family = vec![(child(&state("l", 2, "a"), 3, "a", Stored), vec![0])];
    for index in 1..60 {
        let (parent, line) = &family[rng.usize(..family.len())];
        let names = String::from_iter([char::from(0xc0 + index as u8), rng.alphabetic()]);
        let next = child(parent, parent.serial + rng.u64(1..4), &names, Stored);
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
            assert_eq!(judge(incoming, Some(current)), expected);
        }
    }
}
