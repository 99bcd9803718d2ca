//! `run` and `bootstrap`.

use crate::support::*;

const RUN_APPLY: &str = "tgstate run a -- terragrunt apply -auto-approve";

#[test]
fn l1_state_is_encrypted_however_the_command_ends() {
    let world = World::new(&["a"], &[]);
    world.write("stacks/a/bad.tf", "resource \"terraform_data\" \"bad\" {\n  depends_on = [terraform_data.a]\n  provisioner \"local-exec\" {\n    command = \"false\"\n  }\n}\n");
    world.expect(1, RUN_APPLY, &["encrypted serial"]);
    assert!(digest(&world.sops("a")).ends_with(":abad"));
    world.sh("rm stacks/a/bad.tf; tgstate run a -- terragrunt state rm terraform_data.bad; tgstate run a -- terragrunt run -- taint terraform_data.a");
    assert!(world.sops("a").contains("tainted"));
    assert_eq!(world.sh("ls -A state/stacks/a"), "terraform.tfstate.enc");
    world.expect(
        2,
        "tgstate run a -- terragrunt plan -detailed-exitcode",
        &[],
    );

    world.slow_resource("a");
    let run = world.spawn(&format!("exec {RUN_APPLY}"));
    world.wait_for("started");
    world.sh(&format!("kill -TERM {}", run.id()));
    assert_ne!(code(run), 0);
    assert!(
        digest(&world.sops("a")).ends_with(":aslow") && !world.exists(&plain("a")),
        "{}",
        world.read("../home/log")
    );
}

#[test]
fn l1_after_a_sigkill_the_next_run_picks_the_plaintext_up() {
    let world = World::new(&["a"], &[]);
    world.put("a", 1, "a");
    world.write("../newer", state("L", 2, "b"));
    world.sh("tgstate encrypt --remove");
    world.run(&format!(
        "tgstate run a -- sh -c 'cat ../newer >{}; kill -9 $PPID'",
        plain("a")
    ));
    world.sh("tgstate run a --lock-timeout 0 -- true");
    assert_eq!(digest(&world.sops("a")), "2:b");
}

#[test]
fn each_signal_reaches_the_command_once() {
    let world = World::new(&["a"], &[]);
    let counter = "trap 'echo x >>~/count' INT TERM HUP; touch ~/started; echo ready; until test -e ~/count; do sleep 0.05; done; sleep 0.5; sleep 0.1; exit 7";
    world.write("../counter", counter);
    for kill in [
        "kill -INT PID",
        "kill -TERM PID",
        "kill -HUP PID",
        "kill -TERM -- -PID",
    ] {
        let run = world.spawn("exec tgstate run -- bash ../counter");
        world.wait_for("started");
        world.sh(&kill.replace("PID", &run.id().to_string()));
        assert_eq!(
            (code(run), world.sh("wc -l <~/count; rm ~/count ~/started")),
            (7, "1".into()),
            "{kill}"
        );
    }
    assert_eq!(
        world
            .on_terminal("exec tgstate run -- bash ../counter", "ready", "\u{3}")
            .0,
        7
    );
    assert_eq!(world.sh("wc -l <~/count"), "1");
}

#[test]
fn l1_prompts_and_ctrl_c_work_on_a_real_terminal() {
    let world = World::new(&["a"], &[])
        .without("TF_INPUT")
        .without("TG_NON_INTERACTIVE");
    assert_eq!(
        world
            .on_terminal(
                "exec tgstate run a -- terragrunt apply",
                "Enter a value",
                "yes\n"
            )
            .0,
        0
    );
    world.slow_resource("a");
    let (code, screen) = world.on_terminal(&format!("exec {RUN_APPLY}"), "Executing", "\u{3}");
    assert!(code != 0 && !screen.contains("Two interrupts"), "{screen}");
    assert!(digest(&world.sops("a")).ends_with(":aslow") && !world.exists(&plain("a")));
}

#[test]
fn l12_every_way_to_name_a_stack_and_its_dependencies_are_decrypted() {
    let world = World::new(&["a", "b"], &[]);
    world.sh(
        "echo 'output \"o\" { value = \"real\" }' >>stacks/a/main.tf; ln -s repo/stacks/a ../link",
    );
    world.write(
        "stacks/b/main.tf",
        "variable \"v\" {}\noutput \"v\" {\n  value = var.v\n}\n",
    );
    world.sh("printf 'dependency \"a\" {\n config_path = \"../a\"\n mock_outputs = { o = \"mock\" }\n}\ninputs = { v = dependency.a.outputs.o }\n' >>stacks/b/terragrunt.hcl");
    world.write(
        "plain/main.tf",
        "terraform {\n  backend \"local\" {}\n}\nresource \"terraform_data\" \"p\" {}\n",
    );
    world.sh(&format!("{RUN_APPLY}; tgstate run b -- terragrunt apply -auto-approve; tgstate run -- tofu -chdir=plain init; tgstate run -- tofu -chdir=plain apply -auto-approve"));
    assert!(world.sops("b").contains("real"));
    world.sh(
        "tgstate run -- terragrunt run --all -- plan -detailed-exitcode
        tgstate run -- terragrunt plan -detailed-exitcode --working-dir stacks/b
        tgstate run -- tofu -chdir=plain plan -detailed-exitcode
        cd ../link; tgstate run -- terragrunt plan -detailed-exitcode",
    );
    assert_eq!(
        world.sh(
            "find state plain -name '*.tfstate*' -not -path '*/.terraform/*' -not -name '*.enc'"
        ),
        ""
    );
}

#[test]
fn l14_l18_tier_1_gets_credentials_and_never_starts_on_a_lost_database() {
    let world = World::new(&[], &["a"]).database();
    let with_password =
        world.env["PG_CONN_STR"].replace('@', &format!(":{}@", world.env["PGPASSWORD"]));
    let world = world
        .with("PG_CONN_STR", with_password)
        .without("PGPASSWORD")
        .with("TF_CLI_ARGS_plan", "-no-color");
    world.sh("cd stacks/a; terragrunt apply -auto-approve; grep -rq MARKER .");
    world.resources("a", "ab");
    world
        .sh("tgstate run a -- terragrunt plan -out=saved; tgstate run a -- terragrunt apply saved");
    assert_eq!(
        world.run("grep -r MARKER .").code,
        1,
        "the password is in no file"
    );
    assert_eq!(
        world.sh("tgstate run a --lock-timeout 90s -- printenv TF_CLI_ARGS_plan PGUSER"),
        format!("-lock-timeout=90s -no-color\n{}", world.name)
    );
    world.sql("DROP SCHEMA a CASCADE");
    world.refuses(3, RUN_APPLY, &["missing", "tgstate restore"]);
    world.refuses(3, "tgstate bootstrap", &["missing"]);
}

#[test]
fn a_state_that_cannot_be_encrypted_stays_and_fails_the_run() {
    let world = World::new(&["a"], &[]);
    world.put("a", 5, "a");
    world.sh("tgstate encrypt --remove");
    world.write("../foreign", state("X", 1, "x"));
    world.expect(
        3,
        &format!(
            "tgstate run a -- sh -c 'cat ../foreign >{}; exit 2'",
            plain("a")
        ),
        &["not encrypted, and stays"],
    );
    assert_eq!(
        [digest(&world.read(&plain("a"))), digest(&world.sops("a"))],
        ["1:x", "5:a"]
    );
    world.sh(&format!("rm {} .sops.yaml", plain("a")));
    world.refuses(1, "tgstate run a -- touch ran", &[".sops.yaml"]);
    world.sh("git checkout .sops.yaml");
    world.refuses(1, "tgstate run a -- no-such-program", &["cannot run"]);
}

#[test]
fn l5_the_vault_lock_is_shared_with_the_script_and_stops_a_stale_clone() {
    let world = World::new(&["a"], &[]).vault().without("VAULT_TOKEN");
    world.write(
        ".tgstate.yaml",
        format!("vault:\n  lock: secret/{}/{{name}}\n", world.name),
    );
    world.put("a", 1, "a");
    world.sh("echo root >~/.vault-token; tgstate encrypt --remove");
    world.commit();
    let other = world.clone_as("other").with("TG_LOCK_TIMEOUT", "0");
    world.write("../newer", state("L", 2, "ab"));
    let run = world.spawn(&format!("tgstate run --commit -- sh -c 'tgstate encrypt; touch ~/started; until test -e ~/go; do sleep 0.05; done; cat ../newer >{}'", plain("a")));
    world.wait_for("started");
    assert_eq!(
        world.sh("vault kv get -field=locked secret/$NAME/a"),
        "true"
    );
    other.refuses(4, "tgstate run -- true", &["in Vault is locked by"]);
    for command in ["encrypt --lock-timeout 0", "unlock a --yes"] {
        world.expect(4, &format!("tgstate {command}"), &["is locked by tgstate"]);
    }
    assert_eq!(
        world.sh("vault kv get -field=locked secret/$NAME/a"),
        "true"
    );
    world.sh("touch ~/go");
    assert_eq!(code(run), 0);
    other.refuses(3, "tgstate run -- true", &["left serial 2", "git pull"]);
    other.expect(0, "tgstate status", &["git pull"]);
    other.sh("git pull -q; tgstate run -- true");

    let hold = |holder: &str, age: u32| {
        format!(
            "vault kv put secret/$NAME/a locked=true holder={holder} acquired=$(($(date +%s) - {age})) >/dev/null; tgstate run -- true"
        )
    };
    other.expect(4, &hold("elsewhere-1", 60), &["is locked by elsewhere-1"]);
    other.sh("vault kv delete secret/$NAME/a; tgstate run -- true");
    other.expect(0, &hold("elsewhere-1", 1900), &["taking over"]);
    other.expect(
        0,
        &hold("$(uname -n)-$(sh -c 'echo $$')", 1),
        &["taking over"],
    );

    other
        .with("VAULT_ADDR", format!("http://127.0.0.1:{}", free_port()))
        .expect(0, "tgstate run -- true", &["local lock alone"]);
    let denied = other.with("VAULT_TOKEN", "invalid");
    denied.refuses(1, "tgstate run -- touch ran", &["denied", "--local-lock"]);
    denied.sh("tgstate run --local-lock -- true");
    other.tier0(&["a", "eu/a"]);
    other.expect(
        1,
        "mkdir stacks/eu; cp -r stacks/a stacks/eu/; tgstate run stacks/a -- true",
        &["would share the lock"],
    );
}

#[test]
fn bootstrap_prepares_a_shallow_clone() {
    let world = World::new(&["zero"], &["a"])
        .database()
        .vault()
        .vault_credentials(POSTGRES.port, "");
    world.put("zero", 1, "a");
    world.sh("tgstate encrypt");
    world.apply("a", "a");
    world.commit();
    world.sh("git clone -q --depth 1 file://$PWD ../ci; cd ../ci; tgstate bootstrap --env-file job.env
        test $(stat -c %a job.env) = 600; test -z \"$(git status --porcelain)\"; test -s state/stacks/zero/terraform.tfstate
        . ./job.env; cd stacks/a; terragrunt plan -detailed-exitcode");
    for file in [plain("zero"), enc("zero")] {
        world.refuses(
            1,
            &format!("tgstate bootstrap --env-file {file}"),
            &["perhaps a state"],
        );
    }
    let password = world.sh("vault read -field=password db-$NAME/static-creds/tf");
    let github = world
        .with("GITHUB_ACTIONS", "true")
        .with("GITHUB_ENV", world.home.join("github").display());
    github.expect(
        0,
        "echo EARLIER=1 >$GITHUB_ENV; tgstate bootstrap; cat $GITHUB_ENV",
        &[
            &format!("::add-mask::{password}\n"),
            "EARLIER=1\n",
            &format!("\nPGPASSWORD={password}\n"),
        ],
    );
    world.sh(&format!("rm {}", plain("zero")));
    world
        .with("VAULT_ADDR", format!("http://127.0.0.1:{}", free_port()))
        .expect(1, "tgstate bootstrap", &["unavailable", "decrypted"]);
}

#[test]
fn l12_workspaces_external_dependencies_and_cached_copies() {
    let world = World::new(&["a", "b"], &[]).vault();
    world.write(
        ".tgstate.yaml",
        format!("vault:\n  lock: secret/{}/{{name}}\n", world.name),
    );
    world.resources("a", "");
    world.sh(
        "echo '# nothing yet' >stacks/a/main.tf; tgstate run a -- terragrunt apply -auto-approve",
    );
    for stack in ["a", "b"] {
        world.apply(stack, "a");
    }
    let default = world.read(&enc("a"));
    world.sh("tgstate run a --workspace dev -- terragrunt apply -auto-approve; test -s state/stacks/a/terraform.tfstate.d/dev/*.enc");
    assert_eq!(world.read(&enc("a")), default);
    world.expect(
        0,
        "tgstate run a -- terragrunt run -- workspace delete -force dev",
        &["tgstate retire stacks/a --workspace dev"],
    );
    assert_eq!(world.history("a --workspace dev", "kept").len(), 1);
    world.expect(1, "tgstate verify --workspace dve", &["workspace `dve`"]);
    world.sh("tgstate retire stacks/a --workspace dev; printf 'dependencies {\n paths = [\"../b\"]\n}\n' >>stacks/a/terragrunt.hcl");
    world.sh("cd stacks/a; tgstate run -- terragrunt run --all --queue-include-external -- plan -detailed-exitcode");

    world.write(
        "own/terragrunt.hcl",
        world
            .read("root.hcl")
            .replace(
                "${get_repo_root()}/state/${path_relative_to_include()}",
                "${get_terragrunt_dir()}",
            )
            .replace("local.name) ?", "\"a\") ?"),
    );
    world.sh("cp stacks/a/main.tf own; tgstate run own -- terragrunt apply -auto-approve; tgstate run own -- terragrunt plan -detailed-exitcode");
    assert_eq!(
        world.sh("find own -name terraform.tfstate -not -path '*/.terraform/*'"),
        ""
    );
}

#[test]
fn bootstrap_replaces_only_a_file_that_it_wrote() {
    let world = World::new(&["a"], &[]).vault();
    world.put("a", 1, "a");
    world.sh("tgstate encrypt; echo 'export VAULT_ADDR=mine' >.env; mkdir folder; touch empty");
    for file in [".env", ".tgstate.ledger.yaml", "root.hcl", "folder"] {
        world.refuses(
            1,
            &format!("tgstate bootstrap --env-file {file}"),
            &["was not written by"],
        );
    }
    world.sh("for file in new new empty; do tgstate bootstrap --env-file $file; grep -q VAULT_ADDR $file; done");
}

#[test]
fn a_dry_run_and_verify_make_the_refusals_of_a_real_run() {
    let start = World::new(&["a", "new"], &[]).vault();
    start.write(
        ".tgstate.yaml",
        format!("vault:\n  lock: secret/{}/{{name}}\n", start.name),
    );
    start.put("a", 2, "a");
    start.sh("tgstate encrypt --remove");
    start.commit();
    let lock = "vault kv put secret/$NAME/a locked=false";
    for (index, (change, stack, code, word)) in [
        (
            &*format!("{lock} lineage=L serial=9"),
            "a",
            3,
            "left serial 9",
        ),
        (
            &format!("{lock} lineage:dev=D serial:dev=2"),
            "a",
            3,
            "left serial 2",
        ),
        (
            &format!("{lock} 'lineage=moved to PostgreSQL' serial=2"),
            "a",
            3,
            "moved this state",
        ),
        ("rm -r stacks/a", "new", 3, "stacks/a"),
        ("echo '!*.tfstate' >>.gitignore", "a", 3, "in clear"),
        ("rm .sops.yaml", "new", 1, "nobody to encrypt to"),
        (
            "sed -i 's,{name},one,' .tgstate.yaml",
            "a",
            1,
            "would share the lock",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let world = start.clone_as(&format!("clone{index}"));
        world.sh(&format!("{lock}; {change}"));
        for command in [
            "run STACK -- touch ran",
            "run STACK --dry-run -- true",
            "verify STACK",
        ] {
            world.refuses(
                code,
                &format!("tgstate {}", command.replace("STACK", stack)),
                &[word],
            );
        }
    }
    start.sh("vault kv put secret/$NAME/a locked=true holder=elsewhere-1 acquired=$(date +%s)");
    start.refuses(
        4,
        "tgstate run a --dry-run --lock-timeout 0 -- true",
        &["is locked by"],
    );
}
