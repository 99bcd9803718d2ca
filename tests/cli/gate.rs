//! The ways into the gate, and what it does around a call.

use crate::support::*;

#[test]
fn plain_terragrunt_works_in_both_tiers_and_with_both_engines() {
    for engine in ["tofu", "terraform"] {
        let world = World::gated(&["a"], &["b"]).with("TG_TF_PATH", engine);
        world.depend("b", "a");
        world
            .stack("a")
            .expect(0, APPLY, &["stacks/a: encrypted serial"]);
        world
            .stack("b")
            .expect(0, APPLY, &["recorded serial", "seen = \"real\""]);
        world.logged("a", "ab");
        world.sh("terragrunt run --all -- apply -auto-approve");
        world.commit();
        let clone = world.clone_as("clone");
        clone.stack("b").sh(PLAN);
        clone.sh("terragrunt run --all -- plan -detailed-exitcode; tgstate verify");
        assert_eq!(clone.sh("git status --porcelain"), "");
        world.made_once("a.a a.b b.a");
    }
}

#[test]
fn activate_serves_each_shell_twice_as_once() {
    let world = World::gated(&["a"], &[]).ungated();
    let world = world.with(
        "XDG_DATA_HOME",
        world.home.join("it's a [dir] $x").display(),
    );
    let dir = world.sh("tgstate activate --path");
    for shell in ["bash", "zsh", "fish", "sh"] {
        let line = "eval \"$(tgstate activate)\"; eval \"$(tgstate activate)\"; printenv PATH";
        let path = world
            .with("LINE", line)
            .sh(&format!("{shell} -c \"$LINE\""));
        assert!(path.starts_with(&format!("{dir}:")), "{shell}: {path}");
        assert_eq!(path.matches(&dir).count(), 1, "{shell}");
    }
    world.stack("a").sh(&format!(
        "fish -c 'tgstate activate fish | source; {APPLY}'"
    ));
    world.made_once("a.a");
    world.expect(0, "tgstate doctor", &["off in this shell"]);
    let real = world.sh("command -v tofu");
    let report = world.activated().json("doctor").to_string();
    assert!(
        report.contains(r#""detail":"on""#) && report.contains(&real),
        "{report}"
    );
}

#[test]
fn the_link_is_just_the_engine_where_tgstate_has_no_business() {
    let world = World::gated(&["a"], &[]);
    let outside = world.module("../outside", "");
    outside.sh("tofu init; tofu apply -auto-approve; test -s terraform.tfstate");
    world.write(".tgstate.yaml", "exclude: [left]\n");
    world
        .module("left", "")
        .sh("tofu apply -auto-approve; test -s terraform.tfstate");
    let other = world.module("other", "backend \"http\" {}");
    other.expect(1, "tofu plan", &["Backend initialization required"]);
    world.stack("a").sh(APPLY);
    world.sh(&format!("echo broken >{}", enc("a")));
    let keyless = world.keyless();
    keyless.sh("tofu version; terraform -help >/dev/null; tofu fmt -recursive; terragrunt hcl fmt; tofu -chdir=other init -backend=false; tofu -chdir=other validate");
}

#[test]
fn the_engine_is_found_however_terragrunt_is_told_of_it() {
    let world = World::gated(&["a"], &[]);
    let real = world.ungated().sh("command -v terraform");
    let (unit, unnamed) = (world.stack("a"), world.stack("a").without("TG_TF_PATH"));
    unnamed.expect(0, APPLY, &["OpenTofu"]);
    unit.with("TG_TF_PATH", &real)
        .expect(0, APPLY, &["Terraform has compared"]);
    unit.expect(
        0,
        &format!("{APPLY} --tf-path {real}"),
        &["Terraform has compared"],
    );
    unit.ungated()
        .sh(&format!("tgstate run -- {APPLY} --tf-path={real}"));
    unit.sh(&format!(
        "echo 'terraform_binary = \"{real}\"' >>terragrunt.hcl"
    ));
    unnamed.expect(0, APPLY, &["Terraform has compared"]);
    world.module("plain", "").ungated().sh(&format!(
        "for i in 1 2; do tgstate run -- {real} apply -auto-approve; done"
    ));
    world.made_once("a.a plain.a");
}

#[test]
fn going_between_the_ways_in_needs_no_init() {
    let world = World::gated(&["a"], &["b"])
        .vault()
        .vault_credentials(POSTGRES.port, "");
    let ways = [
        format!("eval \"$(tgstate activate)\"; {APPLY}"),
        format!("tgstate run -- {APPLY}"),
        format!("tgstate run -- sh -c '{APPLY}'"),
        format!("tgstate bootstrap --env-file ~/env; . ~/env; {APPLY}; tgstate encrypt --remove"),
        "eval \"$(tgstate activate)\"; cd .terragrunt-cache/*/*/; tofu apply -auto-approve".into(),
    ];
    for way in ways.iter().chain(&ways[..2]) {
        for stack in ["a", "b"] {
            world.ungated().stack(stack).sh(way);
        }
    }
    world.made_once("a.a b.a");
}

#[test]
fn bootstrap_turns_the_gate_on_for_later_steps() {
    let world = World::gated(&["a"], &[]);
    world.stack("a").sh(APPLY);
    let job = world.ungated().with("GITHUB_ACTIONS", "true");
    job.sh("GITHUB_ENV=~/env GITHUB_PATH=~/path tgstate bootstrap");
    world.logged("a", "ab");
    job.stack("a")
        .sh(&format!("PATH=$(cat ~/path):$PATH; {APPLY}"));
    assert!(digest(&world.sops("a")).ends_with(":ab"));
    assert!(
        world.exists(&plain("a")),
        "what bootstrap has decrypted stays"
    );
    world.logged("a", "abc");
    let step = format!("export $(cat ~/env); PATH=$(cat ~/path):$PATH; {APPLY}");
    let said = job.keyless().stack("a").expect(0, &step, &["has no key"]);
    job.follow(&said, "encrypt");
    assert!(digest(&world.sops("a")).ends_with(":abc"));
    job.sh("echo >>state/stacks/a/terraform.tfstate.enc");
    job.keyless().stack("a").expect(1, &step, &[]);
    job.sh("tgstate encrypt --remove");
    world.made_once("a.a a.b a.c");
}

#[test]
fn the_settings_and_variables_stand_in_for_flags() {
    let world = World::gated(&["a"], &[]).vault();
    world.write(
        ".tgstate.yaml",
        format!(
            "git:\n  commit: true\nvault:\n  lock: secret/{}/{{name}}\n",
            world.name
        ),
    );
    world.commit();
    let unit = world.stack("a");
    unit.sh("mv ~/.config/sops/age/keys.txt ~/key");
    let unit = unit.with("SOPS_AGE_KEY_FILE", "../../../home/key");
    unit.sh(APPLY);
    assert_eq!(
        world.sh("git status --porcelain; git log -1 --format=%s"),
        "state(a): update encrypted state"
    );

    world.sh("vault kv patch secret/$NAME/a locked=true holder=elsewhere-1 acquired=$(date +%s)");
    let unit = unit.with("TG_LOCK_TIMEOUT", "0");
    unit.sh(PLAN);
    unit.expect(4, APPLY, &["is locked by elsewhere-1"]);
    unit.expect(
        4,
        &format!("tgstate run -- {APPLY}"),
        &["is locked by elsewhere-1"],
    );
    unit.with("TGSTATE_LOCAL_LOCK", "1").sh(APPLY);
    unit.sh(&format!("tgstate run --local-lock -- {APPLY}"));
    world.made_once("a.a");
}

#[test]
fn a_broken_stack_stops_only_the_calls_that_touch_it_and_never_yields_mocks() {
    let world = World::gated(&["NotFound", "app", "user"], &[]);
    world.depend("user", "NotFound");
    world.sh(&format!(
        "cd stacks/NotFound; {APPLY}; cd ../..; rm {}",
        enc("NotFound")
    ));
    world.sh("tgstate run -- terragrunt run --all --filter app -- apply -auto-approve; tgstate run -- terragrunt hcl fmt");
    for _ in ["with the dependency's cache", "without"] {
        world.stack("user").expect(1, APPLY, &["missing"]);
        world.expect(3, &format!("tgstate run user -- {APPLY}"), &["missing"]);
        world.sh("rm -rf stacks/NotFound/.terragrunt-cache");
    }
    world.made_once("NotFound.a app.a");
}

#[test]
fn a_dependency_is_read_where_it_is_after_a_colleague_has_migrated_it() {
    let world = World::gated(&["net", "app"], &[]).database();
    world.depend("app", "net");
    world.sh("terragrunt run --all -- apply -auto-approve");
    world.commit();
    let colleague = world.clone_as("colleague");
    colleague.tier0(&["app"]);
    colleague.sh("tgstate migrate");
    colleague.commit();
    world.sh("git pull -q ../colleague");
    world.stack("app").sh(PLAN);
    world.stack("net").sh(PLAN);
    world.made_once("app.a net.a");
}

#[test]
fn a_remote_state_is_ready_in_both_tiers() {
    let world = World::gated(&["net", "app"], &["db"]);
    world.sh("terragrunt run --all -- apply -auto-approve");
    let source = |name, backend, config: &str| {
        format!(
            "data \"terraform_remote_state\" \"{name}\" {{\n  backend = \"{backend}\"\n  config = {{ {config} }}\n}}\noutput \"{name}\" {{\n  value = data.terraform_remote_state.{name}.outputs.o\n}}\n"
        )
    };
    let net = source(
        "net",
        "local",
        "path = \"${var.root}/state/stacks/net/terraform.tfstate\"",
    );
    world.write(
        "stacks/app/read.tf",
        net + &source("db", "pg", "schema_name = \"db\"") + "variable \"root\" {}\n",
    );
    world.sh("echo 'inputs = { root = get_repo_root() }' >>stacks/app/terragrunt.hcl");
    world
        .stack("app")
        .expect(0, APPLY, &["net = \"real\"", "db = \"real\""]);
    world.made_once("app.a db.a net.a");
    world.sql("DELETE FROM db.states");
    world
        .stack("app")
        .expect(3, PLAN, &["stacks/db", "missing"]);
}

#[test]
fn each_call_has_a_login_that_works() {
    let world = World::gated(&[], &["a", "b"])
        .vault()
        .vault_credentials(POSTGRES.port, "");
    world.depend("b", "a");
    world.sh("printf 'terraform {\n after_hook \"rotate\" {\n commands = [\"apply\"]\n execute = [\"vault\", \"write\", \"-f\", \"db-%s/rotate-role/tf\"]\n }\n}\n' $NAME >>stacks/a/terragrunt.hcl");
    world
        .ungated()
        .sh("tgstate run -- terragrunt run --all -- apply -auto-approve");
    world.made_once("a.a b.a");
}

#[test]
fn a_role_with_row_privileges_alone_can_init_and_apply() {
    let world = World::gated(&[], &["a"]);
    world.stack("a").sh(APPLY);
    let role = format!("{}_rows", world.name);
    world.sql(&format!("CREATE ROLE {role} LOGIN PASSWORD 'p'; GRANT USAGE ON SCHEMA a TO {role}; GRANT SELECT, INSERT, UPDATE, DELETE ON a.states TO {role}; GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {role}"));
    let url =
        world.env["PG_CONN_STR"].replacen(&format!("{}@", world.name), &format!("{role}:p@"), 1);
    world.logged("a", "ab");
    let limited = world.with("PG_CONN_STR", url).without("PGPASSWORD");
    limited
        .stack("a")
        .sh(&format!("rm -r .terragrunt-cache; {APPLY}"));
    world.made_once("a.a a.b");
}

#[test]
fn only_the_named_workspace_is_decrypted() {
    let world = World::gated(&["a"], &[]);
    for name in ["w1", "w2"] {
        world.write(
            &format!("state/stacks/a/terraform.tfstate.d/{name}/terraform.tfstate"),
            state(name, 1, "a"),
        );
    }
    world.sh("tgstate encrypt --remove");
    let seen = world.sh("tgstate run a --workspace w1 -- find state -name '*.tfstate'");
    assert_eq!(
        seen,
        "state/stacks/a/terraform.tfstate.d/w1/terraform.tfstate"
    );
    world.made_once("");
}

#[test]
fn the_shared_password_goes_to_the_shared_server_alone() {
    let world = World::gated(&["reader"], &["derived"]);
    let url = world.env["PG_CONN_STR"].replace('@', &format!(":{}@", world.env["PGPASSWORD"]));
    let world = world.with("PG_CONN_STR", url).without("PGPASSWORD");
    world.sql(&format!("CREATE DATABASE {0}_2 OWNER {0}", world.name));
    let root = world.read("root.hcl").replace(
        "get_env(\"PG_CONN_STR\", \"\")",
        "replace(get_env(\"PG_CONN_STR\"), \"?\", \"_2?\")",
    );
    world.write("root.hcl", root);
    world.stack("derived").sh(&format!("{APPLY}; {PLAN}"));

    let other = format!("postgres://u@127.0.0.1:{}/d", free_port());
    world.write("stacks/reader/read.tf", format!("data \"terraform_remote_state\" \"s\" {{\n  backend = \"pg\"\n  config = {{ conn_str = \"{other}\" }}\n}}\n"));
    world.write("../home/bin/tofu", "#!/bin/sh\ntest \"$1\" != plan || echo \"password: [$PGPASSWORD]\"\nexec \"$REAL\" \"$@\"\n");
    let plan = format!(
        "chmod +x ~/bin/tofu; REAL=$(PATH=$UNGATED command -v tofu) TG_TF_PATH=~/bin/tofu {PLAN}"
    );
    world.stack("reader").expect(1, &plan, &["password: []"]);
    world.stack("derived").expect(0, &plan, &["password: [pw-"]);
}

#[test]
fn a_dependency_is_read_on_the_present_connection_and_a_provisioner_may_read_its_own_state() {
    let world = World::gated(&["app"], &["net"]);
    world.depend("app", "net");
    let (port, _) = relay(POSTGRES.port, std::time::Duration::ZERO, |_| After::GoOn);
    world.via(port).stack("net").sh(APPLY);
    world.sh(&format!("sed -i 's/:{port}/:{}/' stacks/net/.terragrunt-cache/*/*/{{backend.tf,.terraform/terraform.tfstate}}", free_port()));
    world.write("stacks/app/own.tf", "resource \"terraform_data\" \"own\" {\n  provisioner \"local-exec\" {\n    command = \"tofu output\"\n  }\n}\n");
    world
        .with("TG_LOCK_TIMEOUT", "0")
        .stack("app")
        .expect(0, APPLY, &["seen = \"real\""]);
    world.made_once("app.a net.a");
}

#[test]
fn a_module_in_json_and_a_check_block_are_read_as_the_engine_reads_them() {
    let world = World::gated(&[], &[]);
    world.module("net", "").sh("tofu apply -auto-approve");
    let module = serde_json::json!({
    "variable": {"env": {"default": "qa"}},
    "locals": [{"//": "a comment", "net": "${path.module}/../${lower(\"NET\")}"}],
    "terraform": {"backend": {"local": {"path": "${var.env}.tfstate"}}},
    "data": {"terraform_remote_state": {"n": [{"backend": "local", "config": {"path": "${local.net}/terraform.tfstate"}}]}},
    "output": {"seen": {"value": "${data.terraform_remote_state.n.outputs.o}"}},
    });
    world.write("app/main.tf.json", module.to_string());
    world.at("app").expect(
        0,
        "tofu init; tofu apply -auto-approve -no-color",
        &["seen = \"real\"", "app: encrypted"],
    );
    assert!(world.exists("app/qa.tfstate.enc"));

    let checked = world.module("checked", "");
    checked.write("check.tf", "check \"c\" {\n  data \"terraform_remote_state\" \"n\" {\n    backend = \"local\"\n    config = { path = \"../net/terraform.tfstate\" }\n  }\n  assert {\n    condition = data.terraform_remote_state.n.outputs.o == \"real\"\n    error_message = \"unseen\"\n  }\n}\n");
    assert!(
        !checked
            .sh("tofu apply -auto-approve 2>&1")
            .contains("Warning")
    );
    world.made_once("checked.a net.a");
}

#[test]
fn two_stacks_with_one_lock_stop_no_third() {
    let world = World::gated(&["dev/db", "prod/db", "net"], &[]).vault();
    world.write(
        ".tgstate.yaml",
        format!("vault:\n  lock: secret/{}/{{name}}\n", world.name),
    );
    world.stack("net").sh(APPLY);
    world
        .stack("dev/db")
        .expect(1, APPLY, &["would share the lock"]);
    world.made_once("net.a");
}

#[test]
fn a_later_refusal_keeps_no_stored_result_out_of_the_commit() {
    let world = World::gated(&["a"], &[]).ungated();
    let script = format!("cd stacks/a; {APPLY}; {APPLY} -state=other || exit 1");
    world.expect(
        3,
        &format!("tgstate run --commit -- sh -c '{script}'"),
        &["encrypted serial 1"],
    );
    assert_eq!(world.sh("git status --porcelain"), "");
}
