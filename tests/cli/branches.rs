//! Git changes the work tree, and the infrastructure stays as it is.

use crate::support::*;

#[test]
fn a_first_apply_outlives_a_reset_and_a_switch() {
    for undo in [
        "git reset -q --hard; git clean -fdq",
        "git switch -qc topic; git add -A; git commit -qm apply; git switch -q main",
    ] {
        let world = World::new(&["a"], &[]);
        world.apply("a", "a");
        world.sh(undo);
        for command in ["verify", "bootstrap", "decrypt", "run a -- touch ran"] {
            world.refuses(
                3,
                &format!("tgstate {command}"),
                &["missing", "--from base"],
            );
        }
        world.follow(&world.run("tgstate verify"), "restore");
        world.plans_clean("a");
    }
}

#[test]
fn the_clone_remembers_in_every_work_tree_and_workspace_until_retire() {
    let world = World::new(&["a"], &["b"]).database();
    world.sh("git worktree add -q ../tree; tgstate run a --workspace dev -- terragrunt apply -auto-approve");
    world.apply("b", "a");
    world.sql("DELETE FROM b.states");
    let tree = world.at("../tree");
    for stack in ["a", "b"] {
        let said = tree.expect(
            3,
            &format!("tgstate run {stack} -- true"),
            &["missing", "this clone wrote"],
        );
        tree.follow(&said, "retire");
        tree.sh(&format!("tgstate run {stack} -- true"));
    }
}

#[test]
fn a_move_or_a_retirement_on_another_branch_stops_the_old_file() {
    let start = World::new(&["a"], &[]).database();
    start.put("a", 2, "a");
    start.sh("tgstate encrypt --remove --commit");
    start.write("../later", state("L", 3, ""));
    for (index, (change, word)) in [
        ("sed -i 's/tier0 = .*/tier0 = []/' root.hcl; tgstate migrate", "moved the state to the row"),
        ("sed -i 's/\"a\"/\"b\"/' root.hcl; git mv stacks/a stacks/b; tgstate migrate b --from stacks/a", "moved the state to state/stacks/b"),
        (&format!("tgstate run -- cp ../later {}; rm -r stacks/a; tgstate retire stacks/a", plain("a")), "retired a later version"),
    ].into_iter().enumerate() {
        let world = start.clone_as(&format!("clone{index}"));
        world.sh(&format!("git switch -qc topic; {change}; git add -A; git commit -qm change; git switch -q main"));
        for command in ["run a -- touch ran", "verify", "verify --record"] { world.refuses(3, &format!("tgstate {command}"), &[word]); }
        world.follow(&world.run("tgstate verify"), "verify");
        world.sh("tgstate run a -- true");
    }
}

#[test]
fn a_new_stack_may_take_the_path_of_one_that_was_retired_or_renamed() {
    for leave in [
        "mv stacks/a ../a; tgstate retire stacks/a",
        "cp -r stacks/a ../a; mv stacks/a stacks/b; tgstate migrate b --from stacks/a",
    ] {
        let world = World::new(&["a"], &[]);
        world.tier0(&["a", "b"]);
        world.put("a", 2, "a");
        world.sh(&format!(
            "tgstate encrypt; {leave}; mv ../a stacks/a; tgstate verify; tgstate run a -- true"
        ));
    }
}

#[test]
fn a_row_that_another_branch_uses_is_retired_only_when_confirmed() {
    let world = World::new(&[], &["stays"]).database();
    world.sh("git switch -qc topic; cp -r stacks/stays stacks/new");
    world.apply("new", "a");
    let row = world.row("new");
    world.commit();
    world.sh("rm -r stacks/new/.terragrunt-cache; git switch -q main");
    world.expect(0, "tgstate status", &["tgstate retire pg:new"]);
    for flags in ["", "--dry-run"] {
        world.refuses(
            3,
            &format!("tgstate retire pg:new {flags}"),
            &["another branch", "--yes"],
        );
    }
    assert_eq!(
        world.on_terminal("tgstate retire pg:new", "[y/N]", "n\n").0,
        3
    );
    assert_eq!(world.row("new"), row);
    let said = world.expect(
        0,
        "tgstate retire pg:new --yes",
        &["deleted the row in new.states"],
    );
    assert_eq!(world.sql("SELECT count(*) FROM new.states"), "0");
    world.follow(&said, "restore");
    assert_eq!(
        (world.row("new"), world.exists(".tgstate.ledger.yaml")),
        (row, false)
    );
}

#[test]
fn what_a_sparse_checkout_leaves_out_is_not_gone() {
    let world = World::new(&["a", "b", "new"], &[]);
    for stack in ["a", "b"] {
        world.put(stack, 2, "a");
    }
    world.sh("tgstate encrypt --remove --commit; git sparse-checkout set stacks/a stacks/new state/stacks/a");
    assert!(world.json("status").get("orphans").is_none());
    world.sh("tgstate verify; tgstate run new -- true");
    world.refuses(3, "tgstate retire stacks/b", &["sparse"]);
    world.refuses(1, "tgstate migrate new --from stacks/b", &["still a stack"]);
    world.sh("git sparse-checkout add stacks/b");
    for command in ["retire stacks/b", "run b -- touch ran"] {
        world.refuses(3, &format!("tgstate {command}"), &["sparse"]);
    }
    world.sh("git sparse-checkout add state/stacks/b; tgstate verify");
}
