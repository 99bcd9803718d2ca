//! `migrate` into PostgreSQL, and `verify` afterwards.

use crate::support::*;

#[test]
fn l9_a_fresh_clone_migrates_with_lineage_and_serial_and_plans_clean() {
    for engine in ["tofu", "terraform"] {
        let world = World::new(&["vault", "web-app"], &[])
            .with("TG_TF_PATH", engine)
            .database()
            .vault()
            .vault_credentials(POSTGRES.port, "");
        world.apply("web-app", "a");
        world.apply("web-app", "ab");
        world.sh("tgstate decrypt");
        let original = world.read(&plain("web-app"));
        world.tier0(&["vault"]);
        world.commit();
        let clone = world.clone_as("clone");
        clone.refuses(3, "tgstate verify", &["not migrated"]);
        clone.refuses(0, "tgstate migrate --dry-run", &["migrated"]);
        assert_eq!(
            clone.sql("SELECT count(*) FROM pg_namespace WHERE nspname = 'web-app'"),
            "0"
        );
        clone.sh("tgstate migrate --commit; tgstate verify; test -z \"$(git status --porcelain)\"");
        assert_eq!(clone.row("web-app"), original);
        assert_eq!(
            clone
                .run("grep -r 9007199254740993 --exclude=main.tf . ../tmp")
                .code,
            1,
            "no plaintext touched the disk"
        );
        clone.refuses(0, "tgstate migrate", &["same"]);
        clone.plans_clean("web-app");

        // The first work tree still has the plaintext, and a cache that remembers the local backend.
        world.sh("git pull -q ../clone");
        world.expect(0, "tgstate migrate; tgstate verify", &["retired"]);
        world.plans_clean("web-app");
        assert_eq!(world.row("web-app"), original);
    }
}

#[test]
fn the_tables_are_the_engines_own() {
    let world = World::new(&[], &["ours", "theirs"]).database();
    world.put("ours", 1, "a");
    world.sh("tgstate migrate");
    world.apply("theirs", "a");
    let shape = |schema: &str| {
        world.sh(&format!("psql -qAt \"$ADMIN\" -c '\\d {schema}.states' -c \"SELECT indexdef FROM pg_indexes WHERE schemaname = '{schema}' ORDER BY 1\"")).replace(schema, "")
    };
    assert_eq!(shape("ours"), shape("theirs"));
}

#[test]
fn l10_a_newer_or_foreign_row_is_never_overwritten() {
    let world = World::new(&[], &["a"]).database();
    let row = world.put("a", 20, "ab");
    world.sh("tgstate migrate; rm .tgstate.ledger.yaml");
    for (source, verdict) in [
        (state("L", 8, "a"), "behind"),
        (state("L", 20, "ac"), "forked"),
        (state("L", 21, "ac"), "forked"),
        (state("X", 30, "ab"), "unrelated"),
    ] {
        world.write(&plain("a"), source);
        world.refuses(3, "tgstate migrate", &[verdict, "--discard-source"]);
        assert_eq!(
            (
                world.json("migrate")["stacks"][0]["outcome"].as_str(),
                world.row("a")
            ),
            (Some(verdict), row.clone())
        );
    }
    world.refuses(1, "tgstate migrate --discard-source", &["named"]);
    world.sh("tgstate migrate a --discard-source; tgstate verify");
    assert_eq!((world.row("a"), world.exists(&plain("a"))), (row, false));

    let foreign = state("X", 2, "z");
    world.write(&plain("a"), &foreign);
    world.sh("tgstate migrate a --accept unrelated; tgstate verify");
    assert_eq!(
        (world.row("a"), world.history("a", "postgres")),
        (foreign, vec![2, 20])
    );
}

#[test]
fn l11_the_successor_is_taken_no_plaintext_stays_and_failures_count() {
    let world = World::new(&[], &["a", "cached", "empty", "forked", "hollow"]).database();
    world.put("a", 3, "a");
    world.write(&(plain("a") + ".backup"), state("L", 2, "z"));
    world.put_with_sops("a", &state("L", 5, "ab"));
    world.write("stacks/a/terraform.tfstate", "");
    world.write(
        "stacks/a/terraform.tfstate.d/dev/terraform.tfstate",
        state("D", 2, "d"),
    );
    world.write(
        "stacks/cached/.terragrunt-cache/x/y/terraform.tfstate",
        state("C", 4, "c"),
    );
    world.write(&enc("empty"), "");
    world.write(&plain("hollow"), "");
    world.put("forked", 4, "a");
    world.put_with_sops("forked", &state("forked", 4, "b"));
    world.expect(
        1,
        "tgstate migrate",
        &["3 migrated, 3 failed", "zero bytes", "no copy succeeds"],
    );
    assert_eq!(
        [digest(&world.row("a")), digest(&world.row("cached"))],
        ["5:ab", "4:c"]
    );
    assert_eq!(
        digest(&world.sql("SELECT data FROM a.states WHERE name = 'dev'")),
        "2:d"
    );
    assert_eq!(
        world.sh("grep -rl MARKER ."),
        format!("./{}", plain("forked"))
    );
    assert_eq!(world.history("a", "kept"), [5, 3, 2]);
}

#[test]
fn names_that_would_collide_are_refused_before_any_write() {
    let long = "x".repeat(64);
    let world = World::new(&[], &[&long, "one", "two"]).database();
    world.sh("sed -i 's/schema_name = .*/schema_name = length(local.name) == 3 ? \"same\" : local.name/' root.hcl");
    for stack in [&long, "one", "two"] {
        world.put(stack, 1, "a");
    }
    world.refuses(1, "tgstate migrate", &["63 bytes"]);
    world.refuses(3, "tgstate migrate one", &["share", "stacks/two"]);
    assert_eq!(
        world.sql("SELECT count(*) FROM pg_tables WHERE tablename = 'states'"),
        "0"
    );
}

#[test]
fn old_and_opaque_states_move_verbatim() {
    let world = World::new(&[], &["old"]).database();
    let old = r#"{"version": 3, "serial": 4, "lineage": "O", "modules": [{"path": ["root"], "outputs": {}, "resources": {"null_resource.a.0": {"type": "null_resource"}}}]}"#;
    world.write(&plain("old"), old);
    let encryption = "terraform {\n  encryption {\n    key_provider \"pbkdf2\" \"k\" {\n      passphrase = \"a long enough passphrase\"\n      iterations = 200000\n    }\n\
        method \"aes_gcm\" \"m\" {\n      keys = key_provider.pbkdf2.k\n    }\n    state {\n      method = method.aes_gcm.m\n    }\n  }\n}\n";
    world.write("stacks/opaque/encryption.tf", encryption);
    world.resources("opaque", "a");
    world.sh("cd stacks/opaque; tofu init; tofu apply -auto-approve");
    let opaque = world.read("stacks/opaque/terraform.tfstate");
    assert!(opaque.contains("encrypted_data"));
    world.sh("tgstate encrypt --remove");
    world.write(
        "stacks/opaque/backend.tf",
        "terraform {\n  backend \"pg\" {\n    schema_name = \"opaque\"\n    table_name = \"t\"\n  }\n}\n",
    );
    world.sh("tgstate migrate; tgstate verify; cd stacks/opaque; tofu init; tofu plan -detailed-exitcode");
    assert_eq!(
        [
            world.sql("SELECT data FROM old.states"),
            world.sql("SELECT data FROM opaque.t")
        ],
        [old, &opaque]
    );
}

#[test]
fn a_generated_backend_and_an_in_cache_state_plan_with_no_prompt() {
    let world = World::new(&[], &[]).database();
    let generate = |backend: &str| {
        format!(
            "generate \"b\" {{\n  path = \"b.tf\"\n  if_exists = \"overwrite\"\n  contents = \"terraform {{\\n backend {backend}\\n}}\"\n}}\n"
        )
    };
    world.resources("a", "a");
    world.write(
        "stacks/a/terragrunt.hcl",
        generate("local { path = \\\"own.tfstate\\\" }"),
    );
    world.sh("cd stacks/a; terragrunt apply -auto-approve");
    world.write("stacks/a/terragrunt.hcl", generate("pg {}"));
    world.expect(
        0,
        "tgstate migrate; cd stacks/a; terragrunt plan -detailed-exitcode",
        &["migrated"],
    );
}

#[test]
fn a_held_lock_is_waited_for_and_named() {
    let world = World::new(&[], &["a", "b"]).database();
    world.put("a", 1, "a");
    world.sh("tgstate migrate");
    world.put("a", 2, "ab");
    world.put("b", 1, "a");
    let session = world.session("SELECT pg_advisory_lock(id) FROM a.states");
    let user = format!("user {}", world.name);
    world.expect(
        4,
        "tgstate migrate --lock-timeout 0",
        &["is locked by pid", &user, "since 20", "1 migrated"],
    );
    world
        .with("TG_LOCK_TIMEOUT", "300ms")
        .refuses(4, "tgstate migrate", &["is locked by"]);
    assert!(
        world.json("status a")["stacks"][0]["locked_by"]
            .as_str()
            .unwrap()
            .contains(&user)
    );
    let waiting = world.spawn("tgstate migrate");
    eventually("it says that it waits", || {
        world.run("grep -q waiting ~/log").code == 0
    });
    assert_eq!(
        (code(session), code(waiting), digest(&world.row("a"))),
        (0, 0, "2:ab".into())
    );
    assert!(!world.read("../home/log").contains("is locked by"));
}

#[test]
fn verify_holds_rows_to_the_ledger_and_record_adopts() {
    let world = World::new(&["zero"], &["a"]).database();
    world.put("a", 5, "a");
    world.sh("tgstate migrate --keep-source");
    world.refuses(3, "tgstate verify", &["left in"]);
    world.set_row("a", &state("L", 6, "ab"));
    world.sh(
        "tgstate run a -- true; tgstate migrate; rm .tgstate.ledger.yaml; tgstate verify --record",
    );
    for (row, outcome) in [
        (state("L", 5, "a"), "behind"),
        (state("X", 9, "ab"), "unrelated"),
        (state("X", 1, ""), "missing"),
    ] {
        world.set_row("a", &row);
        world.refuses(3, "tgstate verify", &[outcome]);
        world.refuses(3, "tgstate verify --record", &[outcome]);
        world.refuses(0, "tgstate status", &[outcome]);
    }
    world.set_row("a", &state("X", 9, "ab"));
    world.sh("tgstate verify a --record --accept unrelated");
    let offline = world.via(free_port());
    offline.expect(1, "tgstate verify", &["cannot reach"]);
    offline.sh("tgstate verify --tier 0; tgstate status");
    world.put("zero", 1, "a");
    offline.expect(3, "tgstate verify --tier 0", &["not encrypted"]);
    world
        .without("PG_CONN_STR")
        .expect(1, "tgstate verify a", &["no PostgreSQL connection"]);
    world.expect(
        0,
        "tgstate migrate zero",
        &["no stack here selects the pg backend"],
    );
}

#[test]
fn a_source_that_falls_short_of_the_ledger_stays() {
    let world = World::new(&[], &["a"]).database();
    world.put("a", 9, "a");
    world.sh("tgstate migrate");
    world.set_row("a", &state("L", 4, "a"));
    world.put("a", 5, "a");
    world.refuses(3, "tgstate migrate", &["behind the ledger"]);
    world.sh("tgstate migrate a --accept behind; tgstate verify");
}

#[test]
fn a_linked_folder_does_not_make_the_live_state_a_leftover() {
    let world = World::new(&["a", "b"], &[]);
    world.sh("mkdir -p volume/stacks; ln -s volume state; ln -s ../../stacks/a state/stacks/a");
    for stack in ["a", "b"] {
        world.put(stack, 2, "a");
    }
    world.sh("tgstate encrypt");
    world.refuses(0, "tgstate migrate; tgstate verify", &[]);
    world.refuses(
        3,
        "tgstate retire volume/stacks/b/terraform.tfstate",
        &["state of stacks/b"],
    );
    assert!(world.json("status").get("orphans").is_none());
}

#[test]
fn a_clone_that_has_not_pulled_a_migration_is_stopped() {
    let world = World::new(&["a"], &[]).database().vault();
    world.write(
        ".tgstate.yaml",
        format!("vault:\n  lock: secret/{}/{{name}}\n", world.name),
    );
    world.put("a", 2, "a");
    world.sh("tgstate encrypt --remove; tgstate run -- true");
    world.commit();
    let stale = world.clone_as("stale");
    world.tier0(&[]);
    world.expect(
        0,
        "tgstate migrate --commit",
        &["root.hcl is not committed"],
    );
    stale.refuses(
        3,
        "tgstate run -- true",
        &["moved this state to PostgreSQL", "git pull"],
    );
    stale.refuses(
        3,
        "tgstate retire pg:a",
        &["lineage of stacks/a", "git pull"],
    );
    world.sh("git checkout root.hcl; tgstate migrate a; tgstate run -- true");
}
