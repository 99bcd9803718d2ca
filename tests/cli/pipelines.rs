//! `--commit`, `--push`, and the guide's pipelines as a runner would run them: shallow, detached and with no git identity.

use serde_json::Value;

use crate::documentation::block;
use crate::support::*;

const APPLY_AND_PUSH: &str = "tgstate run a --push=main -- terragrunt apply -auto-approve";

/// A clone of `../remote`, with `a` applied and pushed.
fn origin() -> World {
    let world = World::gated(&["a", "b"], &["c"]).ungated();
    world.sh(
        "git init -q --bare ../remote; git remote add origin ../remote; git push -qu origin main",
    );
    world
        .sh("tgstate run a --push -- terragrunt apply -auto-approve; git diff --quiet origin/main");
    world
}

fn runner(world: &World, name: &str) -> World {
    world.sh(&format!("git init -q ../{name}; cd ../{name}; git config user.useConfigOnly true; git remote add origin file://$PWD/../remote
        git fetch -q --depth 1 origin $(git -C ../remote rev-parse main); git checkout -q FETCH_HEAD"));
    world
        .at(&format!("../{name}"))
        .with("GIT_CONFIG_GLOBAL", "/dev/null")
}

fn change(world: &World, stack: &str, letters: &str) {
    world.sh("git pull -q");
    world.logged(stack, letters);
    world.commit();
    world.sh("git push -q");
}

fn snippet(index: usize) -> Value {
    serde_yaml::from_str(&block("guide.md", "CI", index)).unwrap()
}

fn lines(commands: &Value) -> String {
    let commands = commands.as_array().unwrap().iter();
    Vec::from_iter(commands.map(|line| line.as_str().unwrap())).join("\n")
}

#[test]
fn the_woodpecker_job_plans_a_pull_request_and_applies_only_the_default_branch() {
    let world = origin();
    let job = |runner: &World, event: &str, branch: &str| {
        let steps = snippet(0)["steps"].as_object().unwrap().clone();
        let holds = |when: &Value| {
            when["event"] == event
                && (when["branch"].is_null()
                    || when["branch"] == "${CI_REPO_DEFAULT_BRANCH}" && branch == "main")
        };
        let due = steps
            .values()
            .filter(|step| step["when"].as_array().unwrap().iter().any(holds));
        for step in due {
            runner
                .with("CI_COMMIT_BRANCH", branch)
                .with("CI", "woodpecker")
                .sh(&lines(&step["commands"]));
        }
    };
    change(&world, "a", "ab");
    let runner = runner(&world, "runner");
    job(&runner, "pull_request", "main");
    job(&runner, "push", "topic");
    world.made_once("a.a");
    world.sh("echo later >notes; git add notes; git commit -qm later; git push -q");
    job(&runner, "push", "main");
    world.sh("git pull -q; test -e notes; tgstate verify; tgstate run -- terragrunt run --all -- plan -detailed-exitcode");
    world.made_once("a.a a.b b.a c.a");
}

#[test]
fn the_other_jobs_plan_on_the_real_state_and_stop_if_bootstrap_fails() {
    let world = origin();
    world.sh("tgstate run --push -- terragrunt run --all -- apply -auto-approve");
    let steps = snippet(1).as_array().unwrap().clone();
    let github = Vec::from_iter(steps.iter().filter_map(|step| step["run"].as_str()));
    let github = github.join("\nexport $(cat ~/env); PATH=$(cat ~/path):$PATH\n");
    let gitlab = lines(&snippet(2)["plan"]["script"]).replace("/tmp/", "$TMPDIR/");
    let workflow = &snippet(3)["workflows"]["terragrunt"];
    let atlantis =
        ["plan", "apply"].map(|verb| workflow[verb]["steps"][0]["run"].as_str().unwrap());
    let atlantis = format!(
        "cd stacks/c; PLANFILE=~/plan\n{}\nrm ~/plan",
        atlantis.join("\n")
    );
    for (name, script) in [
        ("github", github),
        ("gitlab", gitlab),
        ("atlantis", atlantis),
    ] {
        let mut runner = runner(&world, name);
        if name == "github" {
            runner = runner
                .with("GITHUB_ACTIONS", "true")
                .with("GITHUB_ENV", world.home.join("env").display());
            runner = runner.with("GITHUB_PATH", world.home.join("path").display());
        }
        if name != "atlantis" {
            let failed = runner.keyless().expect(1, &script, &[]);
            assert!(
                !format!("{}{}", failed.out, failed.err).contains("tofu:"),
                "{name} went on"
            );
        }
        let said = runner.expect(0, &script, &["No changes"]);
        assert!(!said.out.contains("to add"), "{name}");
        runner.sh("tgstate encrypt --remove");
    }
    world.made_once("a.a b.a c.a");
}

#[test]
fn runners_that_race_all_get_their_states_onto_the_branch() {
    let world = origin();
    change(&world, "a", "ab");
    let start =
        |stack| runner(&world, stack).spawn(&APPLY_AND_PUSH.replace(" a ", &format!(" {stack} ")));
    assert_eq!(
        ["a", "b", "c"].map(start).map(code),
        [0; 3],
        "{}",
        world.read("../home/log")
    );
    world.sh("git pull -q; tgstate verify; tgstate run -- terragrunt run --all -- plan -detailed-exitcode");
    assert_eq!(
        world
            .read(".tgstate.ledger.yaml")
            .matches("lineage")
            .count(),
        3
    );
    world.made_once("a.a a.b b.a c.a");
}

#[test]
fn a_push_publishes_no_commit_of_the_users_and_makes_up_for_an_earlier_one() {
    let world = origin();
    world.sh("echo private >notes; git add notes; git commit -qm private; echo staged >other; git add other");
    world.sh("tgstate run b --commit -- terragrunt apply -auto-approve; tgstate run b --push -- terragrunt plan");
    let published = world.sh("git -C ../remote ls-tree -r --name-only main");
    assert!(
        published.contains(&enc("b")) && !published.contains("notes"),
        "{published}"
    );
    world.clone_as("check").sh(
        "git fetch -q ../remote; git checkout -q FETCH_HEAD; grep -q stacks/b .tgstate.ledger.yaml",
    );
    assert_eq!(
        world.sh("git status --porcelain; git for-each-ref refs/tgstate-fetched"),
        "A  other"
    );
    world.sh(
        "git reset -q; tgstate encrypt --push=states; git -C ../remote rev-parse main; git pull -q",
    );
}

#[test]
fn what_would_stop_the_push_stops_the_engine() {
    let world = origin();
    change(&world, "a", "ab");
    let runner = runner(&world, "runner");
    runner.refuses(1, &APPLY_AND_PUSH.replace("=main", ""), &["--push=main"]);
    runner.refuses(
        1,
        &APPLY_AND_PUSH.replace("=main", "=a..b"),
        &["not a name"],
    );
    runner.refuses(
        1,
        &format!("git remote set-url --push origin ../nowhere; {APPLY_AND_PUSH}"),
        &["git push failed"],
    );
    world.refuses(4, "touch .git/index.lock; tgstate run a --push --lock-timeout 0 -- terragrunt apply -auto-approve", &["index"]);
    world.made_once("a.a");
}

#[test]
fn an_apply_that_cannot_go_on_the_branch_is_not_thrown_away_with_its_runner() {
    let world = origin();
    let runner = runner(&world, "runner");
    world.logged("a", "ao");
    runner.logged("a", "ar");
    // The colleague gets in while the runner is at work.
    let meanwhile = "(cd ../repo; env -u TGSTATE_PUSH_TIP -u TGSTATE_CALL_LOG -u GIT_CONFIG_GLOBAL tgstate run a --push -- terragrunt apply -auto-approve)";
    let job = format!(
        "tgstate run --push=main -- sh -c '{meanwhile}; terragrunt run --all -- apply -auto-approve'"
    );
    let said = runner.expect(3, &job, &["tgstate merge"]);
    world.sh(&format!(
        "git pull -q origin {} || tgstate merge; git commit -q --no-edit; tgstate encrypt --push",
        aside(&said)
    ));
    let fresh = self::runner(&world, "fresh");
    assert!(digest(&fresh.sops("a")).ends_with(":aor") && fresh.exists(&enc("b")));
    assert_eq!(
        fresh
            .read(".tgstate.ledger.yaml")
            .matches("lineage")
            .count(),
        3
    );
}

fn aside(said: &Output) -> &str {
    said.err
        .split([' ', ';'])
        .find(|word| word.starts_with("tgstate-unmerged/"))
        .unwrap()
}

#[test]
fn a_protected_branch_or_a_hook_loses_no_apply_and_publishes_nothing_else() {
    let world = origin();
    world.sh("mkdir -p .git/hooks; printf '#!/bin/sh\\ngit add -u\\n' >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit");
    world.logged("a", "ab");
    world.sh(&format!("tgstate run b -- {APPLY}; {APPLY_AND_PUSH}"));
    assert_eq!(
        world.sh("git -C ../remote show --format= --name-only main"),
        enc("a")
    );

    world.logged("a", "abc");
    world.expect(
        1,
        &format!("echo false >>.git/hooks/pre-commit; {APPLY_AND_PUSH}"),
        &["pushed"],
    );
    let runner = runner(&world, "runner");
    assert!(digest(&runner.sops("a")).ends_with(":abc"));

    world.write(
        "../remote/hooks/update",
        "#!/bin/sh\ntest $1 != refs/heads/main\n",
    );
    runner.logged("a", "abcd");
    let said = runner.expect(
        1,
        &format!("chmod +x ../remote/hooks/update; {APPLY_AND_PUSH}"),
        &["hook declined"],
    );
    let kept = world.sh(&format!(
        "git -C ../remote show {}:{} | {SOPS} -d /dev/stdin",
        aside(&said),
        enc("a")
    ));
    assert!(digest(&kept).ends_with(":abcd"));
}

#[test]
fn a_runner_that_is_behind_the_branch_applies_nothing() {
    let world = origin();
    let runner = runner(&world, "runner");
    world.logged("a", "ab");
    world.sh(&format!(
        "{APPLY_AND_PUSH}; tgstate run b --push -- {APPLY}"
    ));
    for stack in ["a", "b"] {
        runner.expect(
            3,
            &format!("cd stacks/{stack}; tgstate run --push=main -- {APPLY}"),
            &["git pull"],
        );
    }
    world.made_once("a.a a.b b.a");
}

#[test]
fn no_push_lets_a_leaver_back_in() {
    for rekey in [
        "tgstate rekey --push",
        "git commit -qam rules; tgstate rekey --push",
        "tgstate rekey --commit; tgstate encrypt --push",
    ] {
        let world = origin();
        let (own, leaver) = (
            world.recipient(),
            world.sh("age-keygen 2>/dev/null | age-keygen -y"),
        );
        world.rule(&format!("age: {own},{leaver}"));
        world.sh("tgstate rekey --push");
        let stale = runner(&world, "stale");
        world.rule(&format!("age: {own}"));
        world.sh(rekey);
        for command in [
            "rekey --push=main",
            &format!("run b --push=main -- {APPLY}"),
        ] {
            stale.refuses(
                3,
                &format!("tgstate {command}"),
                &[".sops.yaml has changed"],
            );
        }
        world.expect(1, &format!("git -C ../remote grep -q {leaver} main"), &[]);
    }
}

#[test]
fn a_migration_is_pushed_only_after_its_hcl() {
    let world = origin();
    world.sh("sed -i 's/\\[\"a\",/[/' root.hcl; git commit -qam 'Use PostgreSQL'");
    world.refuses(1, "tgstate migrate --push", &["root.hcl is not pushed"]);
    world.sh("git push -q; tgstate migrate --commit; tgstate migrate --push");
    runner(&world, "runner").sh(&format!("test ! -e {}; tgstate verify", enc("a")));
}

#[test]
fn a_leaver_stays_out_once_the_rekey_is_committed() {
    for command in ["rekey", "encrypt"] {
        let world = World::new(&["a"], &[]);
        let (own, leaver) = (
            world.recipient(),
            world.sh("age-keygen 2>/dev/null | age-keygen -y"),
        );
        world.rule(&format!("age: {own},{leaver}"));
        world.put("a", 1, "a");
        world.sh("tgstate encrypt --remove");
        world.commit();
        world.rule(&format!("age: {own}"));
        assert_eq!(
            world.sh(&format!(
                "tgstate -q {command} --commit; git status --porcelain"
            )),
            ""
        );
        let colleague = world.clone_as("colleague");
        colleague.apply("a", "ab");
        assert!(!colleague.read(&enc("a")).contains(&leaver), "{command}");
    }
}
