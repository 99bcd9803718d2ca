//! A state is known by its whole address and its lineage, never by a place alone.

use crate::support::*;

/// Stacks in a database of their own, `OWN`, beside the shared one.
fn with_own_database(stack: &str) -> World {
    let world = World::new(&[], &[stack, "other"]).database();
    for name in ["own", "next"] {
        world.sql(&format!("CREATE DATABASE {0}_{name} OWNER {0}", world.name));
    }
    set_database(&world, stack, "127.0.0.1", "_own");
    world.put(stack, 2, "ab");
    world.sh("tgstate migrate");
    world
}

fn url(world: &World, host: &str, suffix: &str) -> String {
    let (name, password) = (&world.name, &world.env["PGPASSWORD"]);
    format!(
        "postgres://{name}:{password}@{host}:{}/{name}{suffix}?sslmode=disable",
        POSTGRES.port
    )
}

fn set_database(world: &World, stack: &str, host: &str, suffix: &str) {
    let url = url(world, host, suffix);
    world.set_backend(
        stack,
        &format!("conn_str = \"{url}\", schema_name = \"app\""),
    );
}

fn rows(world: &World, suffix: &str) -> Vec<String> {
    let data = world
        .with("ADMIN", url(world, "127.0.0.1", suffix))
        .sql("SELECT data FROM app.states ORDER BY name");
    data.lines()
        .filter(|line| !line.is_empty())
        .map(digest)
        .collect()
}

/// Gives the shared database another lineage in the schema `app`.
fn add_strangers_row(world: &World) {
    world.sql(&format!(
        "SET ROLE {}; CREATE SCHEMA app; CREATE TABLE app.states (id bigserial, name text, data text);
         INSERT INTO app.states (name, data) VALUES ('default', $j${1}$j$), ('dev', $j${1}$j$)",
        world.name, state("stranger", 7, "z")));
}

const TO_VERSION_1: &str = "sed -i '/server:/d; s/version: 2/version: 1/' .tgstate.ledger.yaml";

#[test]
fn retire_touches_only_the_recorded_address_and_lineage() {
    for version_1 in [false, true] {
        let world = with_own_database("app");
        let ledger = world.read(".tgstate.ledger.yaml");
        assert!(
            ledger.contains("version: 2") && !ledger.contains("MARKER"),
            "{ledger}"
        );
        add_strangers_row(&world);
        if version_1 {
            world.sh(TO_VERSION_1);
        }
        world.refuses(0, "tgstate verify; tgstate migrate app", &["same"]);
        let said = world.expect(
            0,
            "rm -r stacks/app; tgstate retire stacks/app",
            &["retired"],
        );
        assert_eq!(rows(&world, ""), ["7:z", "7:z"]);
        assert_eq!(rows(&world, "_own").len(), usize::from(version_1));
        assert!(world.read(".tgstate.ledger.yaml").contains("version: 1"));
        if !version_1 {
            world.follow(&said, "restore");
            assert_eq!(rows(&world, "_own"), ["2:ab"]);
        }
    }
}

#[test]
fn a_state_follows_its_conn_str_to_another_database_and_to_the_shared_one() {
    let world = with_own_database("app");
    let own = world.with("ADMIN", url(&world, "127.0.0.1", "_own"));
    own.sql(&format!(
        "INSERT INTO app.states (name, data) VALUES ('dev', $j${}$j$)",
        state("D", 4, "d")
    ));
    set_database(&world, "app", "127.0.0.1", "_next");
    // The old server's password is borrowed from the new conn_str.
    let user = world.without("PGPASSWORD");
    let said = user.expect(3, "tgstate run app -- true", &["not migrated"]);
    user.follow(&said, "migrate");
    assert_eq!(
        [rows(&world, "_own"), rows(&world, "_next")],
        [vec![], vec!["2:ab", "4:d"]]
    );

    world.sh("cp stacks/other/terragrunt.hcl stacks/app; tgstate migrate app; tgstate verify");
    assert_eq!(
        [rows(&world, "_next"), rows(&world, "")],
        [vec![], vec!["2:ab", "4:d"]]
    );
    set_database(&world, "app", "127.0.0.1", "_own");
    world.sh("tgstate migrate app; tgstate verify");
    assert_eq!(
        [rows(&world, ""), rows(&world, "_own")],
        [vec![], vec!["2:ab", "4:d"]]
    );
}

#[test]
fn another_name_for_the_same_database_moves_and_deletes_nothing() {
    let world = with_own_database("app");
    set_database(&world, "app", "localhost", "_own");
    world.sh(
        "tgstate verify; tgstate migrate app; tgstate migrate app --discard-source; tgstate verify",
    );
    assert_eq!(rows(&world, "_own"), ["2:ab"]);
    // A name that only the other machine can reach.
    world.sh(&format!(
        "sed -i s/:{}/:{}/ .tgstate.ledger.yaml; tgstate verify",
        POSTGRES.port,
        free_port()
    ));
}

#[test]
fn two_stacks_on_one_address_are_refused_by_every_command() {
    for backend in ["\"pg\" {}", "\"local\" {\n path = \"../shared.tfstate\"\n}"] {
        let world = World::new(&[], &[]).database();
        for name in ["one", "two"] {
            world.write(
                &format!("{name}/main.tf"),
                format!("terraform {{\n backend {backend}\n}}\n"),
            );
        }
        for command in [
            "verify",
            "verify one",
            "bootstrap",
            "run one -- touch ran",
            "run -- touch ran",
            "migrate two",
            "doctor",
        ] {
            world.refuses(3, &format!("tgstate {command}"), &["would share"]);
        }
        assert_eq!(world.json("status")["stacks"][0]["outcome"], "shared");
    }
}

#[test]
fn a_copied_state_fails_verify_and_a_split_one_does_not() {
    let world = World::new(&["a", "copy"], &["row"]).database();
    world.put("a", 2, "abc");
    world.sh(&format!(
        "tgstate encrypt --remove; mkdir state/stacks/copy; cp {} {}",
        enc("a"),
        enc("copy")
    ));
    world.refuses(
        3,
        "tgstate verify",
        &["lineage of stacks/a", "same objects"],
    );
    let said = world.expect(3, "tgstate run copy -- true", &["same objects"]);
    world.run("tgstate verify copy --record");
    assert!(said.err.contains("tgstate verify stacks/copy --record"));
    world.sh("tgstate run copy -- terragrunt state rm terraform_data.a terraform_data.b");
    world.refuses(3, "tgstate verify a", &["lineage of stacks/copy"]);
    world.sh("tgstate run a -- terragrunt state rm terraform_data.c; tgstate verify");

    world.write(&plain("row"), state("L", 9, "B"));
    world.expect(
        3,
        "tgstate migrate; tgstate verify --tier 1",
        &["lineage of stacks/a"],
    );
}

#[test]
fn a_file_in_a_cache_belongs_to_one_unit() {
    let world = World::new(&[], &["app", "db"]).database();
    let shared = "download_dir = \"${get_repo_root()}/.terragrunt-cache\"\n";
    let root = world.read("root.hcl");
    world.write("root.hcl", shared);
    world.sh("cd stacks/db; terragrunt apply -auto-approve");
    world.write(
        ".terragrunt-cache/of-no-unit/x/terraform.tfstate",
        state("X", 9, "x"),
    );
    world.write("root.hcl", root + shared);
    let report = world.json("migrate");
    assert_eq!(
        [0, 1].map(|index| &report["stacks"][index]["outcome"]),
        ["new", "migrated"]
    );
    world.plans_clean("db");

    // A stack's folder that was copied brings the other's cache along.
    let world = World::new(&[], &["db"]).database();
    world.sh("mv root.hcl saved; touch root.hcl; (cd stacks/db; terragrunt apply -auto-approve); cp -r stacks/db stacks/app; mv saved root.hcl");
    assert_eq!(world.json("migrate app")["stacks"][0]["outcome"], "new");
}

#[test]
fn the_hint_after_a_move_names_the_stacks_own_state_or_none() {
    let world = World::new(&[], &["app", "db"]).database();
    world.put("app", 2, "a");
    world.put("db", 3, "d");
    world.sh("tgstate migrate; mkdir stacks/eu; mv stacks/{app,db} stacks/eu; cp -r stacks/eu/db stacks/web");
    let unsure = world.expect(
        3,
        "tgstate run web -- true",
        &["stacks/app, stacks/db", "--from OLD_PATH"],
    );
    assert!(!unsure.err.contains("--from stacks/"));
    let said = world.expect(3, "tgstate run db -- true", &["--from stacks/db"]);
    world.follow(&said, "migrate");
    assert_eq!(digest(&world.row("eu/db")), "3:d");
}

#[test]
fn a_workspace_that_only_the_database_has_moves_with_its_stack() {
    let world = World::new(&[], &["old"]).database();
    world.put("old", 2, "a");
    world.sh("tgstate migrate; mv stacks/old stacks/new");
    world.sql(&format!(
        "INSERT INTO old.states (name, data) VALUES ('dev', $j${}$j$)",
        state("D", 4, "d")
    ));
    // It is not left behind even if it cannot move with the rest.
    let session = world.session("SELECT pg_advisory_lock(id) FROM old.states WHERE name = 'dev'");
    world.expect(
        4,
        "tgstate migrate new --from stacks/old --lock-timeout 0",
        &["1 migrated"],
    );
    code(session);
    world.sh("cd stacks/new; tgstate migrate --from stacks/old; tgstate verify");
    assert_eq!(world.sql("SELECT count(*) FROM old.states"), "0");
    assert_eq!(
        digest(&world.sql("SELECT data FROM new.states WHERE name = 'dev'")),
        "4:d"
    );
}

#[test]
fn migrate_from_reads_the_users_file_and_prints_each_deletion() {
    let world = World::new(&["zero"], &["a", "b"]).database();
    world.put("zero", 2, "z");
    world.write("../saved.tfstate", state("S", 3, "s"));
    world.write("../blue", state("B", 4, "b"));
    world.sh(
        "tgstate encrypt --remove; tgstate backup zero --to ../backup; cp -r ../backup ../before",
    );
    world.sh("tgstate migrate a --from ../saved.tfstate; test -s ../saved.tfstate");
    world.sh("tgstate migrate a --from ../blue --workspace blue; test -s ../blue");
    assert_eq!(
        [
            digest(&world.row("a")),
            digest(&world.sql("SELECT data FROM a.states WHERE name = 'blue'"))
        ],
        ["3:s", "4:b"]
    );
    world.sh("tgstate migrate b --from ../backup/stacks/zero/default.tfstate.enc; diff -r ../backup ../before");
    for from in [
        "../absent.tfstate",
        "../absent",
        "stacks/never",
        "pg:nothing",
    ] {
        world.refuses(
            1,
            &format!("tgstate migrate a --from {from}"),
            &["no state was found"],
        );
    }
    world.refuses(
        3,
        &format!("tgstate migrate a --from {}", enc("zero")),
        &["the state of stacks/zero"],
    );

    world.write("stacks/a/terraform.tfstate", state("S", 4, "st"));
    world.write("stacks/a/terraform.tfstate.backup", state("S", 3, "s"));
    let both = "stacks/a/terraform.tfstate.backup, stacks/a/terraform.tfstate";
    world.refuses(
        0,
        "tgstate migrate a --dry-run",
        &[&format!("would delete {both}")],
    );
    world.expect(
        0,
        "tgstate migrate a --from stacks/a/terraform.tfstate",
        &[&format!("deleted {both}")],
    );
}

#[test]
fn an_engines_backup_shows_that_a_stack_is_not_new() {
    for (tier0, emptied) in [(&["a"][..], true), (&["a"], false), (&[], true)] {
        let world = World::new(tier0, &["a"]).database();
        world.write(&(plain("a") + ".backup"), state("L", 4, "ab"));
        if emptied {
            world.write(&plain("a"), "");
        }
        for command in ["verify", "bootstrap", "run a -- touch ran"] {
            world.refuses(
                3,
                &format!("tgstate {command}"),
                &["terraform.tfstate.backup"],
            );
        }
        let in_stack = world.at("stacks/a");
        in_stack.follow(&in_stack.run("tgstate run -- true"), "restore");
        assert_eq!(world.json("verify")["stacks"][0]["serial"], 4);
        world.sh("tgstate run a -- true");
    }
}

#[test]
fn a_destroyed_stack_that_is_gone_blocks_nothing() {
    let world = World::new(&["zero", "new"], &["one"]).database();
    world.write("inside/main.tf", "terraform {\n  backend \"local\" {}\n}\n");
    for (serial, letters) in [(2, "a"), (3, "")] {
        world.write("inside/terraform.tfstate", state("I", serial, letters));
        world.put("zero", serial, letters);
        world.sh("tgstate encrypt --remove");
    }
    world.put("one", 2, "a");
    world.sh("tgstate migrate");
    world.commit();
    world.sh("git rm -rq stacks/zero stacks/one inside; git commit -qm gone");
    let fresh = world.clone_as("fresh");
    let said = fresh.expect(3, "tgstate run new -- true", &["the state of stacks/one"]);
    assert!(
        !said.err.contains("zero") && !said.err.contains("inside"),
        "{}",
        said.err
    );
    world.set_row("one", &state("one", 3, ""));
    fresh.sh("tgstate verify; tgstate run new -- true");
    fresh.expect(0, "tgstate status", &["tgstate retire stacks/zero"]);
}

#[test]
fn a_name_that_reads_like_a_message_changes_nothing() {
    let world = World::new(&["the ledger"], &[]);
    world.put("the ledger", 2, "a");
    world.sh("tgstate encrypt --remove; tgstate backup --to '../the ledger'");
    world.put("the ledger", 3, "ab");
    world.sh("tgstate encrypt --remove");
    world.refuses(
        1,
        "tgstate restore --from '../the ledger'",
        &["newer than the backup"],
    );
    world.tier0(&[]);
    let world = world.database();
    world.sh("tgstate migrate");
    world.put("the ledger", 2, "z");
    world.refuses(3, "tgstate migrate", &["--discard-source"]);
}
