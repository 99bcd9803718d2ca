//! The Tier 0 lock in Vault: whose it is, when it is abandoned, and which version it names.

use crate::support::*;

const RUN: &str = "tgstate run a --lock-timeout 0 -- true";

fn clones() -> (World, World) {
    let ours = World::new(&["a", "b"], &[]).vault();
    ours.write(
        ".tgstate.yaml",
        format!("vault:\n  lock: secret/{}/{{name}}\n", ours.name),
    );
    ours.put("a", 1, "a");
    ours.write("../newer", state("L", 2, "ab"));
    ours.sh("tgstate encrypt --remove");
    ours.commit();
    let theirs = ours.clone_as("theirs");
    (ours, theirs)
}

fn apply_and_die(world: &World) {
    world.run(&format!(
        "tgstate run a -- sh -c 'cat ../newer >{}; kill -9 $PPID'",
        plain("a")
    ));
}

#[test]
fn an_abandoned_lock_stops_other_clones_until_its_own_has_stored_the_work() {
    let (ours, theirs) = clones();
    apply_and_die(&ours.with("USER", "operator").with("CI_JOB_URL", "job/7"));
    theirs.refuses(3, RUN, &["abandoned", "operator, tgstate run, job/7"]);
    // The host has a new name, and has been started again.
    ours.sh("vault kv patch secret/$NAME/a holder=earlier-1 boot=earlier");
    ours.expect(0, RUN, &["taking over"]);
    theirs.refuses(3, RUN, &["left serial 2"]);
    ours.commit();
    theirs.sh(&format!("git pull -q; {RUN}"));
}

#[test]
fn unlock_ends_an_abandoned_lock() {
    let (ours, theirs) = clones();
    apply_and_die(&ours);
    theirs.expect(
        0,
        "tgstate status",
        &["abandoned", "tgstate unlock stacks/a"],
    );
    let said = theirs.expect(3, RUN, &[]);
    assert!(said.err.contains("`tgstate unlock stacks/a`"));
    theirs.sh(&format!("tgstate unlock stacks/a --yes; {RUN}"));
}

#[test]
fn neither_a_host_name_nor_a_wrong_clock_makes_a_live_lock_look_dead() {
    let (ours, theirs) = clones();
    apply_and_die(&ours);
    // Another machine with this name has that process, and its clock is an hour slow.
    ours.sh("vault kv patch secret/$NAME/a boot=other acquired=$(($(date +%s) - 3600))");
    theirs.refuses(4, RUN, &["is locked by"]);
}

#[test]
fn the_lock_names_the_version_after_every_write() {
    let (ours, theirs) = clones();
    ours.sh("tgstate decrypt");
    ours.put("a", 2, "ab");
    ours.sh("tgstate encrypt --commit");
    theirs.refuses(3, RUN, &["left serial 2"]);
    theirs.sh("tgstate decrypt");
    theirs.put("a", 2, "ac");
    theirs.expect(
        0,
        "tgstate encrypt --commit",
        &["does not name this version"],
    );
    theirs.refuses(3, RUN, &["another version"]);
    theirs.sh(&format!(
        "git pull -q || tgstate merge; git commit -q --no-edit; {RUN}"
    ));
    ours.refuses(3, RUN, &["left serial 3"]);
}

#[test]
fn a_token_that_ends_during_the_apply_is_told_of_before_and_after() {
    let (ours, theirs) = clones();
    let token = ours.sh("vault token create -field=token -ttl=10m -renewable=false");
    let apply = format!(
        "tgstate run a -- sh -c 'cat ../newer >{}; vault token revoke -self'",
        plain("a")
    );
    ours.with("VAULT_TOKEN", token).expect(
        1,
        &apply,
        &["the Vault token ends in", "the lock stays"],
    );
    assert_eq!(digest(&ours.sops("a")), "2:ab");
    theirs.refuses(3, RUN, &["abandoned"]);
}

#[test]
fn a_lock_that_is_taken_away_does_not_keep_another_from_being_freed() {
    let (ours, _) = clones();
    ours.expect(
        1,
        "tgstate run -- vault kv patch secret/$NAME/a locked=false written_by=other",
        &["stacks/a", "was taken from this run"],
    );
    assert_eq!(
        ours.sh("vault kv get -field=locked secret/$NAME/b"),
        "false"
    );
}

#[test]
fn the_lock_follows_the_side_that_is_kept_of_two_first_applies() {
    let (ours, theirs) = clones();
    for (world, lineage) in [(&theirs, "T"), (&ours, "O")] {
        world.write(&plain("b"), state(lineage, 1, "a"));
        world.sh("tgstate encrypt b --remove --commit");
    }
    ours.sh("git pull -q ../theirs || tgstate merge b --keep ours; git commit -q --no-edit; tgstate run b -- true");
}
