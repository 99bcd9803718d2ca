//! Calls that overlap, and calls that lose their gate, their wrapper or their files.

use crate::support::*;

/// A stack with one resource applied, and a slow one to come.
fn before_a_slow_apply() -> World {
    let world = World::gated(&["a"], &[]).vault();
    world.write(
        ".tgstate.yaml",
        format!("vault:\n  lock: secret/{}/{{name}}\n", world.name),
    );
    world.stack("a").sh(APPLY);
    world.slow_resource("a");
    world.sh("sed -i 's|touch ~/started|echo slow >>~/created; &|' stacks/a/slow.tf");
    world.commit();
    world
}

#[test]
fn the_lock_stands_while_an_engine_outlives_its_gate_and_the_next_call_stores_its_work() {
    let world = before_a_slow_apply();
    let (unit, other) = (world.stack("a"), world.clone_as("other").stack("a"));
    unit.sh("terragrunt plan");
    let gate = unit.spawn("cd .terragrunt-cache/*/*/; exec tofu apply -auto-approve");
    world.wait_for("started");
    world.sh(&format!("kill -KILL {}", gate.id()));
    assert_eq!(code(gate), -1);
    let at_once = format!("tgstate run --lock-timeout 0 -- {APPLY}");
    for user in [&unit, &other] {
        user.expect(4, &at_once, &["is locked by"]);
    }
    world.expect(4, "tgstate unlock a --yes", &["is locked by"]);
    world.sh("touch ~/go");
    other.expect(3, APPLY, &["abandoned"]);
    unit.sh(PLAN);
    assert!(digest(&world.sops("a")).ends_with(":aslow"));
    other.expect(3, &at_once, &["git pull"]);
    world.made_once("a.a slow");
}

#[test]
fn a_call_stores_its_result_whoever_is_killed_above_it() {
    for (line, kill) in [
        (
            "exec tgstate run -- bash -c 'terragrunt apply -auto-approve; true'",
            "kill -TERM",
        ),
        (
            "exec tgstate run -- bash -c 'terragrunt apply -auto-approve; true'",
            "kill -KILL",
        ),
        ("exec terragrunt apply -auto-approve", "kill -KILL"),
        (
            "exec tgstate run a -- terragrunt apply -auto-approve",
            "kill -KILL",
        ),
    ] {
        let world = before_a_slow_apply();
        let wrapper = world.stack("a").spawn(line);
        world.wait_for("started");
        world.sh(&format!("{kill} {}", wrapper.id()));
        assert_ne!(code(wrapper), 0);
        world.sh("touch ~/go");
        eventually("the result is stored", || {
            digest(&world.sops("a")).ends_with(":aslow")
        });
        if !line.contains("bash") {
            eventually("the plaintext is gone", || !world.exists(&plain("a")));
        }
        world.stack("a").sh(APPLY);
        assert_eq!(
            world.sh("vault kv get -field=locked secret/$NAME/a"),
            "false"
        );
        world.made_once("a.a slow");
    }
}

#[test]
fn an_apply_survives_git_clean() {
    let world = before_a_slow_apply();
    let apply = world.stack("a").spawn(APPLY);
    world.wait_for("started");
    world.sh(&format!(
        "git clean -qfdX; test ! -e {}; touch ~/go",
        plain("a")
    ));
    code(apply);
    assert!(
        digest(&world.sops("a")).ends_with(":aslow"),
        "{}",
        world.read("../home/log")
    );
    world.stack("a").sh(PLAN);
    world.made_once("a.a slow");
}

#[test]
fn the_signal_that_terragrunt_repeats_does_not_reach_the_engine() {
    let world = before_a_slow_apply();
    world.write("../home/bin/tofu", "#!/bin/bash\ntrap 'echo x >>~/count' INT TERM\ntouch ~/started\nuntil test -e ~/go; do sleep 0.05; done\n");
    world.sh("chmod +x ~/bin/tofu");
    let gate = world.stack("a").spawn(
        "cd .terragrunt-cache/*/*/; PATH=$(tgstate activate --path):~/bin:$PATH exec tofu apply",
    );
    world.wait_for("started");
    world.sh(&format!(
        "kill -TERM -- -{0}; sleep 0.5; kill -TERM {0}; sleep 0.5; touch ~/go",
        gate.id()
    ));
    assert_eq!((code(gate), world.sh("wc -l <~/count")), (0, "1".into()));
}

#[test]
fn parallel_calls_share_a_dependency() {
    let users = ["b", "c", "d", "e"];
    let world = World::gated(&["net", "b", "c", "d", "e"], &[]);
    users.iter().for_each(|user| world.depend(user, "net"));
    world.sh("terragrunt run --all --parallelism 4 -- apply -auto-approve");
    let plans = users.map(|user| world.stack(user).spawn(&format!("{PLAN}; {PLAN}")));
    assert_eq!(plans.map(code), [0; 4], "{}", world.read("../home/log"));
    let reads = "cd stacks/net/.terragrunt-cache/*/*/; seq 12 | xargs -P6 -I{} tofu plan -detailed-exitcode";
    world.with("TG_LOCK_TIMEOUT", "0").sh(reads);
    world.made_once("b.a c.a d.a e.a net.a");
}

#[test]
fn the_last_of_two_overlapping_runs_removes_their_dependency() {
    let world = World::gated(&["net", "b", "c"], &[]);
    world.stack("net").sh(APPLY);
    let start = |user: &str| {
        world.depend(user, "net");
        let run = world.spawn(&format!("tgstate run {user} -- sh -c 'touch ~/{user}; until test -e ~/go-{user}; do sleep 0.05; done'"));
        world.wait_for(user);
        run
    };
    let (first, second) = (start("b"), start("c"));
    world.sh("touch ~/go-b");
    assert_eq!((code(first), world.exists(&plain("net"))), (0, true));
    world.sh("touch ~/go-c");
    assert_eq!(code(second), 0);
    world.made_once("net.a");
}

#[test]
fn two_applies_of_one_stack_take_turns() {
    let world = World::gated(&[], &[]);
    let module = world.module("m", "");
    module.sh("seq 4 | xargs -P4 -I{} tofu apply -auto-approve");
    world.made_once("m.a");
}
