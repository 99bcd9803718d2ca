//! Several states in one folder, which `-backend-config` selects.

use crate::support::*;

fn names(world: &World, command: &str) -> String {
    let report = world.json(command);
    let name = |it: &serde_json::Value| {
        format!(
            "{}:{}",
            it["variant"].as_str().unwrap_or("-"),
            it["outcome"].as_str().unwrap()
        )
    };
    Vec::from_iter(report["stacks"].as_array().unwrap().iter().map(name)).join(" ")
}

#[test]
fn each_state_of_a_folder_is_stored_and_every_command_knows_it() {
    for (kind, settings) in [
        ("local", ["path=prod.tfstate", "path=qa.tfstate"]),
        ("pg", ["schema_name=prod", "schema_name=qa"]),
    ] {
        let world = World::gated(&[], &[]).database();
        let app = world.module("app", &format!("backend \"{kind}\" {{}}"));
        let (key, value) = settings[1].split_once('=').unwrap();
        app.write("qa.hcl", format!("{key} = \"{value}\"\n"));
        let apply = format!(
            "tofu init -reconfigure -backend-config={}; tofu apply -auto-approve -var env=prod
            tofu init -reconfigure -backend-config qa.hcl; tofu apply -auto-approve -var env=qa",
            settings[0]
        );
        app.sh(&apply);
        world.commit();
        let (clone, all) = (world.clone_as("clone"), |word| {
            settings.map(|it| format!("{it}:{word}")).join(" ")
        });
        for command in ["list", "status", "verify"] {
            assert_eq!(names(&clone, command), all("ok"), "{command}");
        }
        assert_eq!(names(&clone, "backup --to ../backup"), all("saved"));
        assert_eq!(
            names(&clone, "verify app --backend-config qa.hcl"),
            format!("{}:ok", settings[1])
        );
        clone.at("app").sh(&apply);

        clone.sh("rm -f app/qa.tfstate.enc");
        world.sql("DROP SCHEMA IF EXISTS qa CASCADE");
        clone.at("app").expect(
            3,
            "tofu apply -auto-approve",
            &[&format!("app@{}", settings[1]), "missing"],
        );
        clone.sh(&format!(
            "tgstate restore app@{} --from ../backup; tgstate verify",
            settings[1]
        ));
        clone.at("app").sh(&apply);
        world.made_once("prod.a qa.a");
    }
}

#[test]
fn migrate_writes_where_the_next_init_will_look() {
    for (variable, flag) in [
        ("-backend-config=schema_name=qa", ""),
        ("", "--backend-config schema_name=qa"),
    ] {
        let world = World::gated(&[], &[]).database();
        world.module("app", "").sh("tofu apply -auto-approve");
        let app = world.module("app", "backend \"pg\" {}");
        let init = "tofu init -backend-config=schema_name=qa";
        app.expect(3, init, &["not migrated"]);
        world
            .with("TF_CLI_ARGS_init", variable)
            .sh(&format!("tgstate migrate {flag}"));
        assert!(digest(&world.row("qa")).ends_with(":a"));
        app.sh(&format!("{init}; tofu apply -auto-approve"));
        assert_eq!(names(&world, "verify"), "schema_name=qa:ok");
        world.made_once("app.a");
    }
}

#[test]
fn the_variants_of_a_folder_move_between_the_tiers_one_by_one() {
    let world = World::gated(&[], &[]).database();
    let app = world.module("app", "backend \"local\" {}");
    let apply = |setting: &str| {
        for env in ["qa", "prod"] {
            let setting = setting.replace("ENV", env);
            app.sh(&format!("tofu init -reconfigure -backend-config={setting}; tofu apply -auto-approve -var env={env}"));
        }
    };
    apply("path=ENV.tfstate");
    world.module("app", "backend \"pg\" {}");
    app.expect(
        3,
        "tofu init -reconfigure -backend-config=schema_name=qa",
        &["app@path=qa.tfstate"],
    );
    world.sh("tgstate migrate app@schema_name=qa --from app@path=qa.tfstate; tgstate migrate app@schema_name=prod");
    apply("schema_name=ENV");
    assert_eq!(
        names(&world, "verify"),
        "schema_name=prod:ok schema_name=qa:ok"
    );
    world.made_once("prod.a qa.a");
}

#[test]
fn a_saved_plan_goes_to_its_own_state_and_a_unit_has_variants_too() {
    let world = World::gated(&[], &["a"]);
    let app = world.module("app", "backend \"local\" {}");
    let init = |env| format!("tofu init -reconfigure -backend-config=path={env}.tfstate");
    app.sh(&format!(
        "{}; tofu apply -auto-approve -var env=qa; tofu plan -destroy -out ~/plan",
        init("qa")
    ));
    app.sh(&format!(
        "{}; tofu apply -auto-approve -var env=prod; tofu apply ~/plan; rm ~/plan",
        init("prod")
    ));
    assert_eq!(
        app.sh(&format!(
            "tofu state list; {} >/dev/null; tofu state list",
            init("qa")
        )),
        "terraform_data.a"
    );

    let unit = world.stack("a");
    unit.sh(&format!(
        "{APPLY}; terragrunt init -reconfigure -backend-config=schema_name=second; {APPLY}; {APPLY}"
    ));
    assert_eq!(
        names(&world, "verify stacks/a"),
        "-:ok schema_name=second:ok"
    );
    world.expect(
        1,
        &format!("tgstate run a@schema_name=second -- {APPLY}"),
        &["its own `init`"],
    );
    world.made_once("a.a a.a prod.a qa.a");
}

#[test]
fn the_variables_of_opentofu_select_a_state() {
    let world = World::gated(&[], &[]);
    let app = world.module(
        "app",
        "backend \"local\" {\n path = \"${var.env}.tfstate\"\n }",
    );
    app.sh("for env in app qa app qa; do tofu init -reconfigure -var env=$env; tofu apply -auto-approve -var env=$env; done");
    assert_eq!(names(&world, "verify"), "-:ok path=qa.tfstate:ok");
    world.made_once("app.a qa.a");
}

#[test]
fn a_failed_init_never_leaves_the_folder_on_a_state_that_was_not_asked_for() {
    let world = World::gated(&[], &[]);
    let app = world.module("app", "backend \"local\" {\n path = \"prod.tfstate\"\n }");
    app.sh("tofu init; tofu apply -auto-approve; for env in stage qa; do tofu init -reconfigure -backend-config=path=$env.tfstate; tofu apply -auto-approve -var env=$env; done");
    app.expect(
        1,
        "tofu init -reconfigure -backend-config=path=stage.tfstate -no-such-flag",
        &[],
    );
    app.expect(1, "tofu destroy -auto-approve", &["init"]);
    assert_eq!(
        app.sh("tofu init -reconfigure >/dev/null; tofu state list"),
        "terraform_data.a"
    );
}

#[test]
fn variants_follow_a_rename_and_one_that_is_destroyed_can_be_retired() {
    for (kind, setting) in [
        ("local", "path=ENV.tfstate"),
        ("local", "path=../state/ENV.tfstate"),
        ("pg", "schema_name=ENV"),
    ] {
        let world = World::gated(&[], &[]).database();
        world.module("app", &format!("backend \"{kind}\" {{}}"));
        let run = |dir: &str, env: &str, verb: &str| {
            let setting = setting.replace("ENV", env);
            world.at(dir).sh(&format!("tofu init -reconfigure -backend-config={setting}; tofu {verb} -auto-approve -var env={env}"));
        };
        ["qa", "prod"]
            .iter()
            .for_each(|env| run("app", env, "apply"));
        world.sh("mv app web; tgstate migrate web --from app; tgstate verify");
        ["prod", "qa"]
            .iter()
            .for_each(|env| run("web", env, "apply"));
        let retire = format!(
            "tgstate retire web@{}",
            setting.replace("ENV", "qa").replace('/', "%2F")
        );
        world.expect(3, &retire, &["destroy"]);
        run("web", "qa", "destroy");
        world.sh(&format!("{retire}; rm -r web/.terraform"));
        assert_eq!(
            names(&world, "verify").matches(":ok").count(),
            1,
            "{setting}"
        );
        world.made_once("prod.a qa.a");
    }
}
