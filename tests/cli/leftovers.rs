//! A file beside a migrated row is deleted only if it is the row, or is proved to be its ancestor.

use crate::support::*;

fn publish(world: &World, serial: u64, letters: &str) {
    world.put("a", serial, letters);
    world.sh("tgstate encrypt --commit");
}

/// A clone at serial 2 with its plaintext, and its origin, which has since applied twice and migrated.
fn after_a_migration(flags: &str) -> (World, World) {
    let origin = World::new(&["a"], &[]).database();
    publish(&origin, 2, "ab");
    let clone = origin.clone_as("clone");
    clone.sh("tgstate decrypt");
    publish(&origin, 3, "abc");
    publish(&origin, 5, "bcd");
    origin.tier0(&[]);
    origin.sh(&format!(
        "git commit -qam pg; tgstate migrate --commit {flags}"
    ));
    (origin, clone)
}

#[test]
fn an_apply_that_the_migration_missed_is_merged_into_the_row() {
    for (work, pull) in [
        ("true", "git pull -q"),
        ("tgstate encrypt --commit --remove", "git pull -q || true"),
        (
            "tgstate encrypt --commit",
            "git pull -q || git commit -qam keep",
        ),
        (
            "tgstate encrypt --commit",
            "git pull -q --rebase || { git add -u; git -c core.editor=true rebase --continue; }",
        ),
    ] {
        let (origin, clone) = after_a_migration("");
        origin.set_row("a", &state("L", 6, "bcde"));
        clone.put("a", 4, "abx");
        clone.sh(&format!("{work}; {pull}"));
        clone.refuses(3, "tgstate run a -- touch ran", &["not migrated"]);
        clone.refuses(
            3,
            "tgstate migrate",
            &["a.states lacks terraform_data.a, terraform_data.x"],
        );
        clone.follow(&clone.run("tgstate migrate"), "merge");
        assert_eq!(digest(&clone.row("a")), "7:bcdex", "{work}; {pull}");
        assert_eq!(
            clone.sh("tgstate -q verify; git ls-files -u; find state -type f"),
            ""
        );
    }
}

#[test]
fn a_change_that_drops_nothing_is_not_taken_for_an_old_copy_either() {
    let (_origin, clone) = after_a_migration("");
    clone.put("a", 3, "B");
    clone.sh("git pull -q");
    for command in ["migrate", "run a -- touch ran"] {
        clone.refuses(3, &format!("tgstate {command}"), &[]);
    }
    clone.sh("tgstate merge");
    assert!(clone.row("a").contains("MARKER-B"));
}

#[test]
fn a_proved_ancestor_is_retired_after_the_row_has_moved_on() {
    let (origin, clone) = after_a_migration("");
    origin.set_row("a", &state("L", 9, "z"));
    clone.sh("git pull -q; tgstate run a -- true");
    clone.expect(
        0,
        "tgstate migrate; tgstate verify",
        &["retired", &format!("deleted {}", plain("a"))],
    );

    let (origin, _) = after_a_migration("--keep-source");
    origin.set_row("a", &state("L", 9, "z"));
    origin.sh("git clone -q --depth 1 file://$PWD ../shallow");
    for world in [origin.at("../shallow"), origin] {
        world.expect(
            0,
            "tgstate run a -- true; tgstate migrate; tgstate verify",
            &["retired"],
        );
    }
}

#[test]
fn an_audit_fails_on_a_proved_fork() {
    let ours = World::new(&["a"], &[]);
    publish(&ours, 2, "a");
    let theirs = ours.clone_as("theirs");
    theirs.sh("tgstate decrypt");
    publish(&ours, 3, "A");
    publish(&theirs, 4, "ab");
    theirs.sh(
        "git fetch -q; git tag dropped origin/main; git merge -q -s ours --no-edit origin/main",
    );
    let fresh = theirs.clone_as("fresh");
    fresh.refuses(3, "tgstate verify --against dropped", &["forked"]);
    fresh.expect(0, "tgstate verify --against dropped^", &["advance"]);

    let fresh = fresh.database();
    fresh.tier0(&[]);
    fresh.sh("git commit -qam pg; tgstate migrate --commit");
    fresh.refuses(3, "tgstate verify --against dropped", &["forked"]);
    fresh.expect(0, "tgstate verify --against dropped^", &["advance"]);
}

#[test]
fn a_higher_serial_does_not_replace_a_row_that_has_been_applied() {
    let (origin, clone) = after_a_migration("");
    origin.set_row("a", &state("L", 6, "bcD"));
    clone.put("a", 8, "abcd");
    clone.sh("git pull -q");
    clone.refuses(3, "tgstate migrate", &["forked"]);
    assert!(clone.row("a").contains("MARKER-D"));
    clone.follow(&clone.run("tgstate migrate"), "migrate stacks/a --accept");
    assert_eq!(digest(&clone.row("a")), "8:abcd");
}

#[test]
fn an_audit_sees_a_fork_that_was_migrated() {
    for commit in ["--commit", ""] {
        let origin = World::new(&["a"], &[]).database();
        publish(&origin, 2, "a");
        let clone = origin.clone_as("clone");
        clone.sh("tgstate decrypt");
        publish(&origin, 3, "ax");
        publish(&clone, 4, "ay");
        clone.tier0(&[]);
        clone.sh(&format!(
            "git commit -qam pg; git pull -q -s ours; tgstate migrate {commit}"
        ));
        clone.refuses(3, "tgstate verify --against '@{upstream}'", &["forked"]);
    }
}

#[test]
fn a_proof_outlasts_a_later_rename() {
    let (origin, clone) = after_a_migration("");
    origin.sh("git mv stacks/a stacks/b; git commit -qm rename; tgstate migrate b --from stacks/a --commit");
    origin.set_row("b", &state("L", 9, "z"));
    clone.expect(
        0,
        "git pull -q; tgstate run b -- true; tgstate migrate b",
        &["retired"],
    );
}

#[test]
fn a_reverted_migration_is_refused_with_the_way_back() {
    let (origin, _) = after_a_migration("");
    origin.set_row("a", &state("L", 9, "bcdz"));
    origin.sh("git revert --no-edit HEAD HEAD^");
    let said = origin.expect(3, "tgstate run a -- true", &["has moved the state"]);
    origin.follow(&said, "migrate");
    origin.sh("tgstate verify");
    assert_eq!(digest(&origin.sops("a")), "9:bcdz");
}
