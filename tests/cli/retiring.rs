//! Nothing is deleted or forgotten while it may still be someone's state.

use crate::support::*;

fn migrated(stacks: &[&str]) -> World {
    let world = World::new(&[], stacks).database();
    for stack in stacks {
        world.put(stack, 2, "ab");
    }
    world.sh("tgstate migrate");
    world.commit();
    world
}

#[test]
fn a_row_that_changes_while_retire_waits_is_left() {
    let world = migrated(&["app"]);
    world.sh("rm -r stacks/app");
    let session = world.session("SELECT pg_advisory_lock(id) FROM app.states");
    let retire = world.spawn("tgstate retire stacks/app");
    world.wait_for("log");
    eventually("it waits", || world.read("../home/log").contains("wait"));
    world.set_row("app", &state("app", 3, "abc"));
    assert_eq!((code(session), code(retire)), (0, 1));
    assert_eq!(digest(&world.row("app")), "3:abc");
}

#[test]
fn a_state_that_is_only_unmigrated_is_not_forgotten() {
    let world = migrated(&["app"]);
    world.set_backend("app", "schema_name = \"next\"");
    let said = world.expect(3, "tgstate retire stacks/app", &["not missing"]);
    world.follow(&said, "migrate");
    assert_eq!(digest(&world.row("next")), "2:ab");
}

#[test]
fn a_row_that_a_stack_reaches_under_another_host_name_is_that_stacks() {
    let world = migrated(&["app"]);
    let alias = world.env["PG_CONN_STR"].replace("127.0.0.1", "localhost");
    world.sh("mv stacks/app stacks/web");
    world.set_backend(
        "web",
        &format!("schema_name = \"app\", conn_str = \"{alias}\""),
    );
    world.refuses(3, "tgstate retire pg:app --yes", &["state of stacks/web"]);
    let said = world.expect(0, "tgstate retire stacks/app", &["state of stacks/web"]);
    assert_eq!(digest(&world.row("app")), "2:ab");
    world.follow(&said, "verify");
    assert!(world.read(".tgstate.ledger.yaml").contains("stacks/web"));
}

#[test]
fn discarding_a_source_does_not_delete_a_strangers_row() {
    let world = migrated(&["app", "other"]);
    world.sh("rm -r stacks/other");
    world.set_row("other", &state("stranger", 2, "ab"));
    world.expect(
        3,
        "tgstate migrate app --from stacks/other --discard-source",
        &["another lineage"],
    );
    let discard = "tgstate migrate app --from pg:other --discard-source";
    let said = world.expect(3, discard, &["another lineage"]);
    assert_eq!(digest(&world.row("other")), "2:ab");
    assert!(said.err.contains("`tgstate retire pg:other`"));
    world.expect(0, "tgstate retire pg:other --yes", &["deleted"]);
}

#[test]
fn an_excluded_stack_is_not_gone() {
    let world = migrated(&["app", "other"]);
    world.write(".tgstate.yaml", "exclude: [stacks/app]\n");
    let said = world.expect(3, "tgstate retire stacks/app", &["remove the folder"]);
    assert!(!said.out.contains("deleted"));
    world.sh("rm -r stacks/app; tgstate retire stacks/app");
}

#[test]
fn a_database_that_does_not_answer_has_not_lost_the_state() {
    let world = migrated(&["app"]);
    world.sql(&format!("CREATE DATABASE {0}_own OWNER {0}", world.name));
    let own = world.env["PG_CONN_STR"].replace('?', "_own?");
    world.set_backend(
        "app",
        &format!("schema_name = \"app\", conn_str = \"{own}\""),
    );
    for command in ["migrate app", "retire stacks/app", "run app -- touch ran"] {
        let cut_off = world.via(free_port());
        cut_off.refuses(1, &format!("tgstate {command}"), &["cannot reach"]);
    }
    world.expect(
        0,
        "tgstate migrate app",
        &["migrated", "needs this release"],
    );
}

#[test]
fn a_workspace_that_a_colleague_destroyed_and_retired_stops_nothing() {
    for tier0 in [&["app"][..], &[]] {
        let world = World::new(&["app"], &[]).database();
        world.tier0(tier0);
        world.commit();
        let run = "tgstate run app --commit";
        world.sh(&format!(
            "{run} --workspace blue -- terragrunt apply -auto-approve"
        ));
        let colleague = world.clone_as("colleague");
        colleague.sh(&format!(
            "{run} --workspace blue -- terragrunt destroy -auto-approve; {run} -- terragrunt run -- workspace delete blue
             tgstate retire stacks/app --workspace blue --commit"
        ));
        world.sh(&format!(
            "git pull -q {}; tgstate verify; tgstate run app -- true",
            colleague.sh("pwd")
        ));
    }
}

#[test]
fn a_workspace_of_another_branch_stops_only_the_runs_that_may_use_it() {
    let world = World::new(&["app"], &[]);
    world.sh("git switch -qc branch; tgstate run app --commit --workspace pr -- terragrunt apply -auto-approve; git switch -q -");
    world.sh("tgstate run app --workspace default -- true");
    world.refuses(
        3,
        "tgstate run app --workspace pr -- touch ran",
        &["missing"],
    );
}

#[test]
fn another_stacks_first_apply_is_not_blamed() {
    let world = migrated(&["app"]);
    let session = world.session("SELECT pg_advisory_lock(-1)");
    world.write("../same", world.row("app"));
    world.expect(
        0,
        "tgstate restore app --from ../same --lock-timeout 0",
        &["same"],
    );
    assert!(
        !world
            .expect(1, "tgstate run app -- false", &[])
            .err
            .contains("unlock")
    );
    assert_eq!(code(session), 0);
}

#[test]
fn a_destroyed_predecessor_does_not_hide_a_lost_first_apply() {
    let world = World::new(&["a"], &[]);
    world.put("a", 5, "");
    world.sh("tgstate encrypt --remove --commit; mv stacks/a ../a; tgstate retire stacks/a --commit; mv ../a stacks");
    world.apply("a", "a");
    world.sh("git stash -qu");
    world.refuses(3, "tgstate run a -- touch ran", &["missing"]);
}

#[test]
fn another_stacks_server_need_not_be_up() {
    let world = migrated(&["dev", "prod"]);
    let away = world.via(free_port()).env["PG_CONN_STR"].clone();
    world.set_backend(
        "prod",
        &format!("schema_name = \"dev\", conn_str = \"{away}\""),
    );
    world.expect(
        0,
        "rm -r stacks/dev; tgstate retire stacks/dev",
        &["deleted"],
    );
}
