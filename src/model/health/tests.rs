use Against::{Journal, Ledger, State};
use Problem::*;
use Role::{Plaintext, Stored};

use super::*;
use crate::model::Stranded;
use crate::state::sample;

/// `l5ab` is serial 5 of the lineage `l`, with the resources `a` and `b`.
fn version(text: &str) -> Version {
    let serial = text[1..2].parse().unwrap();
    Version::new(sample(&text[..1], serial, &text[2..]), "it")
}

fn add(facts: &mut Facts, role: Role, text: &str) {
    let found = match text {
        "" => Ok(Found::Nothing),
        "empty" => Ok(Found::Empty("it".into())),
        "broken" => Err(error!("broken")),
        _ => Ok(Found::of(version(text))),
    };
    let address = Address::Encrypted { path: "p".into() };
    facts.copies.push(StateCopy {
        role,
        address,
        found,
    });
}

fn ledger(facts: &mut Facts, text: &str) {
    (facts.ledger, facts.ledger_has_address) = (Some(version(text).lineage_serial()), true);
}

fn wrote(facts: &mut Facts, text: &str, retired: bool) {
    let (address, version) = (facts.copies[0].address.clone(), version(text).version_id());
    facts.last_write = Some(LastWrite {
        address,
        lineage: "l".into(),
        version,
        moved_from: None,
        retired,
    });
}

fn strand(facts: &mut Facts) {
    let (paths, likely) = (["old".to_owned()].into(), None);
    facts.stranded = Some(Stranded { paths, likely });
}

fn duplicate(facts: &mut Facts) {
    facts.duplicate = Some(StateId::new("other", "default"));
}

fn recorded_duplicate(facts: &mut Facts) {
    duplicate(facts);
    ledger(facts, "l5");
}

const OUTDATED: Problem = Behind(Against::LastWrite);

type Case = (&'static str, fn(&mut Facts), &'static [Problem]);

/// What is stored, what else is known, and all that is then wrong.
const CASES: &[Case] = &[
    ("", |_| {}, &[]),
    ("l5a", |it| ledger(it, "l4"), &[]),
    ("l5a", |it| ledger(it, "l6"), &[Behind(Ledger)]),
    ("l5a", |it| ledger(it, "x1"), &[Unrelated(Ledger)]),
    ("broken", |it| ledger(it, "l5"), &[Unreadable]),
    ("empty", |_| {}, &[Unreadable]),
    ("l5a", |it| add(it, Plaintext, "l4a"), &[]),
    ("l5a", |it| add(it, Plaintext, "l6ab"), &[Unencrypted]),
    ("l5a", |it| add(it, Plaintext, "l5b"), &[Forked]),
    ("l5a", |it| add(it, Plaintext, "x6a"), &[Unrelated(State)]),
    ("l5a", |it| it.base = Some(version("l6a")), &[Behind(State)]),
    ("l5a", |it| add(it, Role::Errored, "l6a"), &[Errored]),
    ("l5a", |it| add(it, Role::Leftover, "l5a"), &[Leftover]),
    ("l5a", |it| add(it, Role::Leftover, "l4b"), &[Unmigrated]),
    ("", |it| add(it, Role::Leftover, "l4a"), &[Unmigrated]),
    ("", |it| ledger(it, "l5"), &[Missing]),
    ("x1", |it| ledger(it, "l5"), &[Missing]),
    ("", |it| it.base = Some(version("l5a")), &[Missing]),
    ("", |it| it.engine_backup = Some("b".into()), &[Missing]),
    ("", |it| it.not_checked_out = true, &[Missing]),
    ("", |it| wrote(it, "l5", false), &[Missing]),
    ("", |it| wrote(it, "l5", true), &[]),
    ("l4a", |it| wrote(it, "l5", true), &[OUTDATED]),
    ("", strand, &[Orphan]),
    ("l5a", duplicate, &[Copied]),
    ("l5a", recorded_duplicate, &[Duplicate]),
    ("l5a", |it| it.other_owner = Some("b".into()), &[Shared]),
    (
        "",
        |it| it.latest = Some(Latest::Moved(5)),
        &[Behind(Journal)],
    ),
    ("", |it| it.journal_failure = Some(error!("")), &[Unchecked]),
    ("", |it| it.unwritable = Some(error!("")), &[Unwritable]),
    ("", |it| it.ignore_failure = Some(error!("")), &[Ignored]),
];

#[test]
fn each_problem_has_its_cause() {
    for (index, (stored, change, expected)) in CASES.iter().enumerate() {
        let mut facts = Facts::default();
        add(&mut facts, Stored, stored);
        change(&mut facts);
        let findings = health(&StateId::new("app", "default"), &facts);
        let found: Vec<_> = findings.iter().map(|finding| finding.problem).collect();
        assert_eq!(found, *expected, "case {index}");
    }
}

#[test]
fn a_stricter_purpose_is_stopped_by_more() {
    use Purpose::*;
    for (problem, passes) in [(Missing, 0), (Shared, 1), (Unwritable, 2), (Exposed, 3)] {
        let blocked = [Backup, Read, Write, Verify].map(|purpose| blocks(problem, purpose));
        assert_eq!(blocked, [0, 1, 2, 3].map(|index| index >= passes));
    }
}
