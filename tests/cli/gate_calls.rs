//! The flags and variables that change which unit, folder, workspace or state a call uses. Each is stored or refused.

use crate::support::*;

#[test]
fn every_way_in_which_terragrunt_picks_units_uses_the_real_state() {
    let world = World::gated(&["a", "b"], &["c"]);
    world.depend("b", "a");
    world.sh("terragrunt run --all -- apply -auto-approve; ln -s repo ../link; echo b >filters");
    world.commit();
    for line in [
        "terragrunt run --working-dir stacks/b",
        "cd ..; terragrunt run --working-dir=repo/stacks/b",
        "TG_WORKING_DIR=stacks/c terragrunt run",
        "TG_ALL=true terragrunt run",
        "terragrunt run --all --filter '...a'",
        "terragrunt run --all --filters-file filters",
        "terragrunt run --all --queue-exclude-dir stacks/a",
        "cd stacks/a; terragrunt run --graph",
        "cd stacks/b; terragrunt run --all --queue-include-external",
        "cd stacks/b; terragrunt run --config terragrunt.hcl --source-update",
        "cd stacks/a; terragrunt run --source $PWD",
        "cd stacks/b; terragrunt run --download-dir ~/flag",
        "TG_DOWNLOAD_DIR=~/variable terragrunt run --all",
        "cd stacks/b; TG_DOWNLOAD_DIR=~/alone terragrunt run",
        "TG_DOWNLOAD_DIR=$PWD/.terragrunt-cache terragrunt run --all",
        "cd ../link/stacks/b; terragrunt run",
        "cd ../link/stacks/b; TG_DOWNLOAD_DIR=~/linked terragrunt run",
        "TF_DATA_DIR=data terragrunt run --all",
        "cd stacks/b; terragrunt run --dependency-fetch-output-from-state",
        "terragrunt run --all --no-auto-init --queue-ignore-dag-order",
        "terragrunt run --all --out-dir ~/plans -- plan; trap 'rm -r ~/plans' EXIT; terragrunt run --all --out-dir ~/plans",
    ] {
        let said = world.sh(&format!("{line} -- apply -auto-approve 2>&1"));
        assert!(
            said.contains("0 added, 0 changed") && !said.contains("mock"),
            "{line}\n{said}"
        );
    }
    world.stack("a").sh("terragrunt exec -- tofu apply -auto-approve || true; terragrunt exec --in-download-dir -- tofu apply -auto-approve");
    world.made_once("a.a b.a c.a");
    assert_eq!(world.sh("git status --porcelain"), "");
}

#[test]
fn a_call_that_cannot_be_placed_is_refused() {
    let world = World::gated(&["a"], &[]);
    let unit = world.stack("a");
    unit.sh(APPLY);
    unit.expect(
        3,
        "tofu apply -auto-approve",
        &["run it through terragrunt"],
    );
    let other = world
        .read("root.hcl")
        .replace("/state/", "/elsewhere/")
        .replace("local.name) ?", "\"a\") ?");
    unit.write("other.hcl", other);
    unit.expect(
        3,
        &format!("tgstate run -- {APPLY} --config other.hcl"),
        &["elsewhere", "the HCL has the state in"],
    );
    let root = world.read("root.hcl");
    let by_feature = root.replace("/state/", "/${feature.dir.value}/")
        + "feature \"dir\" {\n  default = \"state\"\n}\n";
    world.write("root.hcl", by_feature);
    unit.sh(PLAN);
    unit.expect(
        3,
        &format!("{APPLY} --feature dir=elsewhere"),
        &["the HCL has the state in"],
    );
    world.write("root.hcl", root);
    for flag in ["-state=new.tfstate", "-state-out new.tfstate"] {
        unit.expect(
            3,
            &format!("tgstate run -- {APPLY} {flag}"),
            &["-backend-config"],
        );
    }
    unit.with("TF_CLI_ARGS_apply", "-state=new.tfstate")
        .expect(3, APPLY, &["-backend-config"]);
    for flag in ["-migrate-state", "-force-copy"] {
        let said = unit.expect(3, &format!("tgstate run -- terragrunt init {flag}"), &[]);
        unit.follow(&said, "migrate");
    }
    unit.sh(PLAN);
    world.made_once("a.a");
}

#[test]
fn two_units_on_one_state_are_told_apart_in_a_shared_download_folder() {
    let world = World::gated(&[], &["a"]);
    let world = world.with("TG_DOWNLOAD_DIR", world.home.join("downloads").display());
    world.sh("sed -i 's/schema_name = local.name/schema_name = \"a\"/' root.hcl");
    world.stack("a").sh(APPLY);
    world.sh("cp -r stacks/a stacks/copy");
    world.logged("copy", "b");
    world.stack("copy").expect(3, APPLY, &["would share"]);
    world.made_once("a.a");
}

#[test]
fn filter_affected_uses_and_stores_the_real_state() {
    let world = World::gated(&["a", "gone"], &["b"]);
    world.sh("terragrunt run --all -- apply -auto-approve");
    world.commit();
    world.sh("git worktree add -q -b topic ../topic");
    let topic = world.at("../topic");
    let apply = "terragrunt run --all --filter-affected -- apply -auto-approve";
    for (letters, line) in [
        ("ab", apply.to_owned()),
        ("abc", format!("PATH=$UNGATED tgstate run -- {apply}")),
        ("abcd", format!("TG_DOWNLOAD_DIR=~/downloads {apply}")),
    ] {
        topic.logged("a", letters);
        topic.logged("b", letters);
        topic.commit();
        topic.sh(&line);
        assert!(
            digest(&topic.sops("a")).ends_with(&format!(":{letters}")),
            "{line}"
        );
    }
    topic.ungated().expect(3, apply, &["temporary work tree"]);
    topic.sh("git rm -qr stacks/gone; rm -rf stacks/gone");
    topic.commit();
    topic.sh(&apply.replace(" -- ", " --filter-allow-destroy -- "));
    assert!(digest(&topic.sops("gone")).ends_with(':'));
    assert!(
        digest(&world.sops("a")).ends_with(":a"),
        "the other work tree is left alone"
    );
    world.made_once("a.a a.b a.c a.d b.a b.b b.c b.d gone.a");
}

#[test]
fn the_units_of_a_stack_file_are_stacks_before_they_are_generated() {
    let world = World::gated(&[], &[]).database();
    world.tier0(&["live/.terragrunt-stack/one", "live/.terragrunt-stack/two"]);
    world.sh("sed -i 's/schema_name = local.name/schema_name = basename(local.name)/' root.hcl; echo .terragrunt-stack/ >>.gitignore");
    world.write(
        "units/u/main.tf",
        logging("${var.name}", "a") + "variable \"name\" {}\n",
    );
    world.write("units/u/terragrunt.hcl", "include \"root\" {\n  path = find_in_parent_folders(\"root.hcl\")\n}\ninputs = { name = values.name }\n");
    let unit = |name| {
        format!(
            "unit \"{name}\" {{\n  source = \"../units/u\"\n  path = \"{name}\"\n  values = {{ name = \"{name}\" }}\n}}\n"
        )
    };
    world.write(
        "live/terragrunt.stack.hcl",
        ["one", "two", "three"].map(unit).concat(),
    );
    world.sh("tgstate init");
    let apply = "cd live; terragrunt stack run -- apply -auto-approve";
    world
        .ungated()
        .sh(&apply.replace("terragrunt", "tgstate run -- terragrunt"));
    world.commit();
    let clone = world.clone_as("clone");
    let report = clone.json("verify");
    let outcomes = report["stacks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}", it["name"], it["outcome"]));
    assert_eq!(
        Vec::from_iter(outcomes).join(",").replace('"', ""),
        "one ok,three ok,two ok"
    );
    clone.sh("sed -i 's|\"live/.terragrunt-stack/two\"||' root.hcl; tgstate backup --to ../backup; tgstate migrate two; tgstate verify");
    clone.sh(apply);
    assert!(digest(&clone.row("two")).ends_with(":a"));
    world.made_once("one.a three.a two.a");
}

#[test]
fn a_root_configuration_that_is_a_unit_too_is_covered() {
    let world = World::gated(&["a"], &[]);
    let root = world.read("root.hcl").replace("[\"a\"]", "[\"a\", \".\"]");
    world.sh("rm root.hcl; sed -i 's/root.hcl/terragrunt.hcl/' stacks/a/terragrunt.hcl");
    world.write("terragrunt.hcl", root);
    world.write("main.tf", logging("top", "a"));
    world.sh("for i in 1 2; do terragrunt run --all -- apply -auto-approve; done; tgstate verify");
    world.made_once("a.a top.a");
}

#[test]
fn every_way_in_which_an_engine_picks_a_folder_or_workspace_uses_the_real_state() {
    for engine in ["tofu", "terraform"] {
        let world = World::gated(&[], &[]).with("E", engine);
        let module = world.module(
            "m",
            "backend \"local\" {\n path = \"./terraform.tfstate\"\n }",
        );
        module.sh("$E init; $E apply -auto-approve; $E workspace new dev; $E apply -auto-approve -var env=dev");
        for line in [
            "rm -r .terraform; $E init; $E apply -auto-approve",
            "$E init -reconfigure; $E apply -auto-approve",
            "cd ..; $E -chdir=m apply -auto-approve",
            "export TF_DATA_DIR=~/data; $E init; $E apply -auto-approve",
            "TF_CLI_ARGS=-auto-approve $E apply -state terraform.tfstate",
            "TF_WORKSPACE=dev $E apply -auto-approve -var env=dev",
            "$E workspace select dev; $E plan -var env=dev -out ~/plan; $E apply ~/plan",
            "$E workspace select -or-create default; $E refresh; $E apply -auto-approve",
        ] {
            module.expect(0, line, &["0 added"]);
        }
        module.expect(3, "$E apply ~/plan", &["TF_WORKSPACE=dev"]);
        assert_eq!(
            module.sh("$E state list; $E output -raw o"),
            "terraform_data.a\nreal"
        );
        world.sh("tgstate verify");
        world.made_once("dev.a m.a");
    }
}

#[test]
fn edits_by_hand_are_stored_and_leave_no_backup_in_clear() {
    let world = World::gated(&["a"], &[]);
    world.logged("a", "ab");
    world
        .stack("a")
        .sh(&format!("{APPLY}; terragrunt state rm terraform_data.b"));
    assert!(digest(&world.sops("a")).ends_with(":a"));
    assert_eq!(world.history("a", "kept").len(), 1);

    let (from, to) = (world.module("from", ""), world.module("to", ""));
    to.sh("tofu apply -auto-approve");
    from.sh("tofu apply -auto-approve; tofu state mv -state-out=../to/terraform.tfstate terraform_data.a terraform_data.b");
    assert_eq!(
        to.sh("tofu state list | xargs"),
        "terraform_data.a terraform_data.b"
    );
    assert_eq!(from.sh("tofu state list"), "");
    to.sh("tofu state pull >~/copy; tofu state rm -state ~/copy terraform_data.b; tofu state push ~/copy; rm ~/copy*");
    assert_eq!(to.sh("tofu state list"), "terraform_data.a");
    world.made_once("a.a a.b from.a to.a");
}

#[test]
fn workspace_delete_is_judged_on_the_real_state_which_is_kept() {
    let world = World::gated(&["a"], &["b"]);
    for stack in ["a", "b"] {
        let unit = world.stack(stack);
        let workspace = |words| format!("terragrunt run -- workspace {words}");
        unit.sh(&format!(
            "{}; {APPLY}; {}",
            workspace("new dev"),
            workspace("select default")
        ));
        unit.expect(1, &workspace("delete dev"), &["not empty"]);
        let said = unit.expect(0, &workspace("delete -force dev"), &["deleted the state"]);
        assert_eq!(
            world
                .history(&format!("{stack} --workspace dev"), "kept")
                .len(),
            1
        );
        unit.follow(&said, "retire");
        unit.sh(&format!(
            "{}; {APPLY}; terragrunt destroy -auto-approve; {}; {}",
            workspace("new tmp"),
            workspace("select default"),
            workspace("delete tmp")
        ));
    }
    world.sh("tgstate verify");
    world.made_once("a.a a.a b.a b.a");
}

#[test]
fn a_migration_needs_no_init_wherever_the_record_is() {
    for variable in ["TF_DATA_DIR", "TG_DOWNLOAD_DIR"] {
        let world = World::gated(&["a"], &[]).database();
        let moved = world
            .with(variable, world.home.join("elsewhere").display())
            .stack("a");
        moved.sh(APPLY);
        world.tier0(&[]);
        world.sh("tgstate migrate");
        moved.sh(PLAN);
        world.made_once("a.a");
    }
}

#[test]
fn a_state_that_the_engine_could_not_store_is_found_from_any_download_folder() {
    let world = World::gated(&[], &["a"]);
    let moved = world.with("TG_DOWNLOAD_DIR", world.home.join("downloads").display());
    moved.stack("a").sh(APPLY);
    world.logged("a", "ab");
    world.sql("ALTER TABLE a.states ADD CONSTRAINT frozen CHECK (false) NOT VALID");
    moved.stack("a").expect(1, APPLY, &["could not store"]);
    world.sql("ALTER TABLE a.states DROP CONSTRAINT frozen");
    moved.stack("a").expect(3, APPLY, &["could not store"]);
    let said = world.stack("a").expect(3, APPLY, &["could not store"]);
    world.follow(&said, "restore");
    moved.stack("a").sh(PLAN);
    world.made_once("a.a a.b");
}

#[test]
fn a_second_errored_state_does_not_replace_the_first() {
    let world = World::gated(&[], &["a"]);
    let moved = world.with("TG_DOWNLOAD_DIR", world.home.join("downloads").display());
    moved.stack("a").sh(APPLY);
    world.logged("a", "ab");
    world.sql("ALTER TABLE a.states ADD CONSTRAINT frozen CHECK (false) NOT VALID");
    moved.stack("a").expect(1, APPLY, &["could not store"]);
    // A call passes the gate, and while it works the first one's state arrives.
    let first = world.sh("cat .git/tgstate/errored/*/*; mv .git/tgstate/errored ~/first");
    world.slow_resource("a");
    let second = moved.stack("a").spawn(APPLY);
    world.wait_for("started");
    world.sh("mv ~/first .git/tgstate/errored; touch ~/go");
    assert_eq!(code(second), 1);
    assert_eq!(world.sh("cat .git/tgstate/errored/*/*"), first);
    assert_ne!(world.sh("cat ~/downloads/*/*/errored.tfstate"), first);
}

#[test]
fn a_download_folder_elsewhere_is_no_way_around_the_gate_or_the_guard() {
    let world = World::gated(&["a"], &[]);
    world.stack("a").sh(APPLY);
    let above = world
        .at("..")
        .with("TG_DOWNLOAD_DIR", world.home.join("downloads").display());
    let apply = format!("{APPLY} --working-dir repo/stacks/a");
    above.ungated().expect(3, &apply, &["outside the gate"]);
    above.sh(&format!(
        "$(PATH=$UNGATED command -v terragrunt) {}",
        &apply["terragrunt".len()..]
    ));
    above.sh(
        "rm -r ~/downloads; TG_TF_PATH=$(PATH=$UNGATED command -v tofu) terragrunt run --all -- apply -auto-approve",
    );
    world.made_once("a.a");
}

#[test]
fn a_folder_that_is_left_alone_cannot_take_an_encrypted_state_for_an_empty_one() {
    let world = World::gated(&["a"], &[]);
    world.stack("a").sh(APPLY);
    let backend = format!(
        "backend \"local\" {{\n path = \"{}/{}\"\n }}",
        world.dir.display(),
        plain("a")
    );
    world.sh(
        "git init -q nested; echo ignored/ >>.gitignore; echo 'exclude: [stacks/a]' >.tgstate.yaml",
    );
    for dir in ["nested", "ignored", "../outside"] {
        world.module(dir, &backend).expect(
            3,
            "tofu init; tofu apply -auto-approve",
            &["is no stack"],
        );
    }
    for user in [world.ungated(), world.clone()] {
        user.stack("a").expect(3, APPLY, &["`exclude`"]);
    }
    world.made_once("a.a");
}

#[test]
fn another_backend_does_not_start_empty_beside_the_state_that_it_follows() {
    let world = World::gated(&[], &[]);
    world.module("m", "").sh("tofu apply -auto-approve");
    let module = world.module("m", "backend \"inmem\" {}");
    module.expect(3, "tofu init -migrate-state", &["tgstate migrate"]);
    let said = module.expect(3, "tofu init", &["the backend is now inmem"]);
    world.follow(&said, "retire");
    module.sh("tofu init");
    world.made_once("m.a");
}

#[test]
fn a_rename_is_noticed_in_a_repository_whose_ledger_is_still_empty() {
    let world = World::gated(&["a", "b"], &[]);
    world.stack("a").sh(APPLY);
    world.sh("rm -r .tgstate.ledger.yaml .git/tgstate stacks/b; mv stacks/a stacks/b");
    let said = world.stack("b").expect(3, APPLY, &["stacks/a"]);
    world.follow(&said, "migrate");
    world.stack("b").sh(APPLY);
    world.made_once("a.a");
}

#[test]
fn a_source_that_copies_the_whole_tree_leaves_no_state_in_the_cache() {
    let world = World::gated(&["a", "b"], &[]);
    world.stack("a").sh(APPLY);
    world.sh("mv stacks/b/main.tf ../main.tf; mkdir module; mv ../main.tf module; echo 'terraform { source = \"../..//module\" }' >>stacks/b/terragrunt.hcl");
    world.sh(&format!(
        "tgstate run -- sh -c 'cd stacks/b; {APPLY}; {PLAN}'"
    ));
    world.made_once("a.a b.a");
}

#[test]
fn a_split_into_a_new_stack_a_numbered_folder_and_an_encrypted_plan_all_work() {
    let world = World::gated(&[], &[]);
    let (from, to) = (world.module("20240", ""), world.module("to", ""));
    from.sh("tofu apply -auto-approve; tofu output; tofu show terraform.tfstate | grep -c terraform_data.a");
    from.sh("tofu state mv -state-out=../to/terraform.tfstate terraform_data.a terraform_data.a");
    to.write("plan.tf", "terraform {\n encryption {\n key_provider \"pbkdf2\" \"k\" {\n passphrase = \"sixteen characters\"\n }\n method \"aes_gcm\" \"m\" {\n keys = key_provider.pbkdf2.k\n }\n plan {\n method = method.aes_gcm.m\n }\n }\n}\n");
    to.expect(0, "tofu plan -out ~/plan; tofu apply ~/plan", &["0 added"]);
    world.made_once("20240.a");
}
