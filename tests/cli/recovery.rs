//! Each runbook of `docs/recovery.md`, run as printed, and the commands behind them.

use crate::documentation::block;
use crate::support::*;

/// A Tier 0 stack `vault` and a Tier 1 stack `redis`, applied and committed.
fn applied() -> World {
    let world = World::new(&["vault"], &["redis"]).database();
    for stack in ["vault", "redis"] {
        world.apply(stack, "a");
    }
    world.commit();
    world
}

#[track_caller]
fn follow(world: &World, runbook: &str) {
    world.sh(&block("recovery.md", runbook, 0));
}

#[test]
fn runbook_database_lost() {
    let world = applied();
    world.sh("tgstate run redis -- terragrunt run -- workspace new dev");
    world.apply("redis", "a");
    world.sql(&format!(
        "SET ROLE {}; CREATE SCHEMA \"odd/one\"; CREATE TABLE \"odd/one\".states (LIKE redis.states INCLUDING ALL)",
        world.name
    ));
    world.sql(&format!(
        "INSERT INTO \"odd/one\".states (name, data) VALUES ('x', E'{}')",
        state("U", 3, "u")
            .replace('\\', "\\\\")
            .replace(",\"serial", " ,\\r\\n\"serial")
    ));
    let rows = "SELECT name, md5(data) FROM (SELECT * FROM redis.states UNION ALL SELECT * FROM \"odd/one\".states) rows ORDER BY 1";
    let before = world.sql(rows);
    world.sh("tgstate backup --to ../backup");
    assert!(
        digest(&world.sh(&format!("{SOPS} -d ../backup/stacks/redis/dev.tfstate.enc")))
            .ends_with(":a")
    );
    let backup = world.at("../backup");
    backup.refuses(0, "tgstate -C ../repo backup --to ../backup", &["4 same"]);
    world.sql("DROP SCHEMA redis, \"odd/one\" CASCADE; DROP SEQUENCE global_states_id_seq");
    backup.refuses(3, "tgstate -C ../repo backup --to ../backup", &["missing"]);
    world.apply("vault", "ab");
    follow(&world, "Database lost");
    assert_eq!(world.sql(rows), before);
}

#[test]
fn a_rolled_back_database_never_spoils_a_backup_and_a_destroy_is_saved() {
    let world = World::new(&[], &["a"]).database();
    world.put("a", 2, "a");
    world.sh("tgstate migrate");
    world.set_row("a", &state("L", 6, "ab"));
    let session = world.session("SELECT pg_advisory_lock(id) FROM a.states");
    world.sh("tgstate backup --to backup --lock-timeout 0");
    code(session);
    for (row, verdict) in [
        (state("L", 4, "a"), "behind"),
        (state("L", 6, "ac"), "forked"),
        (state("X", 9, "ab"), "unrelated"),
    ] {
        world.set_row("a", &row);
        world.refuses(3, "tgstate backup --to backup", &[verdict]);
    }
    world.commit();
    world.set_row("a", &state("L", 7, "a"));
    world.sh("tgstate backup --to backup");
    assert_eq!(
        world
            .sh("git diff --numstat -- '*.enc' | cut -f1")
            .parse::<u32>()
            .unwrap()
            .max(4),
        4
    );
    assert!(world.json("status").get("orphans").is_none());
}

#[test]
fn runbook_vault_down() {
    let world = applied();
    let settings = format!(
        "postgres:\n  url: postgres://127.0.0.1:1/x\n  vault_credentials: database/static-creds/x\nvault:\n  address: http://127.0.0.1:{}\n  transit_key: transit/keys/{{name}}\n  lock: secret/{{name}}\n",
        free_port()
    );
    world.write(".tgstate.yaml", settings);
    world.sh("mv ~/.config/sops/age/keys.txt ~/offline-key.txt");
    world.resources("vault", "ab");
    let script = block("recovery.md", "Vault down", 0).replace(
        "postgres://terraform@db.example.com/terraform_state",
        &world.env["PG_CONN_STR"],
    );
    world.without("PG_CONN_STR").sh(&(script + "tgstate backup --to ../backup; tgstate history redis; tgstate run vault -- terragrunt plan -detailed-exitcode"));
}

#[test]
fn runbook_bad_apply() {
    let world = applied();
    world.sh("tgstate history --enable");
    let good = world.row("redis");
    world.apply("redis", "b");
    let serial = parse(&world.row("redis"))["serial"].as_u64().unwrap();
    world.refuses(
        3,
        "tgstate restore redis --from pg-1",
        &["behind", "terraform_data.b", "--accept behind"],
    );
    world.sh("git checkout stacks");
    follow(&world, "Bad apply");
    let mut expected = parse(&good);
    expected["serial"] = (serial + 1).into();
    assert_eq!(parse(&world.row("redis")), expected);
    world.expect(
        0,
        "tgstate restore redis --from pg-1 --accept behind",
        &["same"],
    );

    world.apply("vault", "b");
    world.commit();
    let colleague = world.clone_as("colleague");
    colleague.sh("tgstate decrypt");
    world.sh("git checkout HEAD^ stacks; tgstate decrypt; tgstate restore vault --from HEAD^ --accept behind --commit");
    world.plans_clean("vault");
    colleague.sh("git pull -q; tgstate decrypt; tgstate verify --tier 0");
}

#[test]
fn l16_runbook_failed_state_write() {
    let world = applied();
    world.slow_resource("redis");
    let run = world.spawn("tgstate run redis -- terragrunt apply -auto-approve");
    world.wait_for("started");
    world.sql(&format!(
        "ALTER ROLE {0} NOLOGIN; SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{0}'",
        world.name
    ));
    world.sh("touch ~/go");
    assert!(
        code(run) == 1 && world.read("../home/log").contains("--from errored"),
        "{}",
        world.read("../home/log")
    );
    world.sql(&format!("ALTER ROLE {} LOGIN", world.name));
    for (code, command) in [
        (0, "status"),
        (3, "verify"),
        (3, "run redis -- true"),
        (3, "migrate"),
    ] {
        world.refuses(
            code,
            &format!("tgstate {command}"),
            &[".terragrunt-cache", "errored.tfstate"],
        );
    }

    follow(&world, "Failed state write");
    assert_eq!(
        world.sh("tgstate -q verify; find . -name errored.tfstate"),
        ""
    );
}

#[test]
fn l17_runbook_stuck_lock() {
    let world = applied().vault().with("TG_TF_PATH", "terraform");
    world.sh("rm -r stacks/*/.terragrunt-cache");
    for (key, kind) in [("id", "the row lock"), ("-1", "the creation lock")] {
        let session = world.session(&format!("SELECT pg_advisory_lock({key}) FROM redis.states"));
        world.expect(1, "tgstate unlock redis", &["held by pid", kind, "--yes"]);
        assert_eq!(
            world.on_terminal("tgstate unlock redis", "[y/N]", "n\n").0,
            3
        );
        world.expect(
            if key == "id" { 4 } else { 1 },
            "tgstate run redis --lock-timeout 0 -- terragrunt plan",
            &[if key == "id" {
                "is locked by pid"
            } else {
                "lock"
            }],
        );
        follow(&world, "Stuck lock");
        code(session);
    }
    world.write(
        ".tgstate.yaml",
        format!("vault:\n  lock: secret/{}/{{name}}\n", world.name),
    );
    world.sh("vault kv put secret/$NAME/vault locked=true holder=runner-9 acquired=$(date +%s) lineage=L serial=99");
    assert_eq!(
        world
            .on_terminal("tgstate unlock vault", "runner-9", "y\n")
            .0,
        0
    );
    world.expect(3, "tgstate run vault -- true", &["--clear-serial"]);
    world.sh("tgstate unlock vault --clear-serial --yes");
    world.plans_clean("vault");
}

#[test]
fn runbook_fork() {
    let world = applied();
    let other = world.clone_as("other");
    for (clone, file) in [(&world, "ours"), (&other, "theirs")] {
        clone.write(
            &format!("stacks/vault/{file}.tf"),
            format!("resource \"terraform_data\" \"{file}\" {{}}\n"),
        );
        clone.apply("vault", "a");
        clone.commit();
    }
    other.expect(1, "git pull", &["CONFLICT"]);
    follow(&other, "Fork");
}

#[test]
fn runbook_lost_key() {
    let world = applied().vault();
    world.write(
        ".tgstate.yaml",
        format!(
            "vault:\n  transit_key: transit-{}/keys/{{name}}\n",
            world.name
        ),
    );
    world.sh("vault secrets enable -path=transit-$NAME transit; tgstate rekey; rm ~/.config/sops/age/keys.txt");
    follow(&world, "Lost key");
    world.without("VAULT_TOKEN").plans_clean("vault");
}

#[test]
fn l13_runbook_renamed_stack() {
    let world = applied();
    let row = world.row("redis");
    let renamed = world.clone_as("renamed");
    renamed.sh("git mv stacks/redis stacks/cache");
    renamed.expect(
        0,
        "tgstate status",
        &["stacks/redis: an orphan", "pg:redis", "--from stacks/redis"],
    );
    renamed.expect(3, "tgstate verify", &["no longer a stack"]);
    renamed.refuses(
        3,
        "tgstate run cache -- touch ran",
        &["--from stacks/redis"],
    );
    follow(&world, "Renamed stack");
    assert_eq!(
        (
            world.row("cache"),
            world.sql("SELECT count(*) FROM redis.states")
        ),
        (row, "0".into())
    );

    world.commit();
    world.tier0(&["secrets"]);
    world.sh("git mv stacks/vault stacks/secrets; tgstate migrate secrets --from stacks/vault --commit; tgstate verify; test ! -e state/stacks/vault/*.enc");
    world.plans_clean("secrets");
    assert_eq!(world.history("secrets", "git").len(), 2);
    assert!(world.json("status").get("orphans").is_none());
}

#[test]
fn l13_runbook_back_to_tier_0() {
    let world = applied();
    let row = world.row("redis");
    world.tier0(&["vault", "redis"]);
    world.refuses(3, "tgstate run redis -- true", &["not migrated"]);
    world.refuses(3, "tgstate migrate", &["named"]);
    follow(&world, "Back to Tier 0");
    world.via(free_port()).sh("tgstate verify; tgstate decrypt");
    assert_eq!(
        (
            world.read(&plain("redis")),
            world.sql("SELECT count(*) FROM redis.states")
        ),
        (row.clone(), "0".into())
    );
    assert_eq!(
        world.sql("SELECT data FROM redis.states_tgstate_history") + "\n",
        row
    );

    world.tier0(&["vault"]);
    world.sh("tgstate migrate; sed -i 's/schema_name = local.name/schema_name = \"new\"/' root.hcl; tgstate migrate redis; tgstate verify");
    world.plans_clean("redis");
}

#[test]
fn orphans_are_listed_and_retired() {
    let world = World::new(&["zero", "stays"], &["one", "row", "live"]).database();
    for stack in ["zero", "one", "row", "live"] {
        world.write(&plain(stack), state(stack, 2, "a"));
    }
    world.write("state/stacks/lost/terraform.tfstate", state("L", 3, "a"));
    world.sh("tgstate encrypt; tgstate migrate row; rm .tgstate.ledger.yaml; tgstate encrypt; tgstate migrate one live; rm -r stacks/{zero,one,row}");
    world.expect(
        0,
        "tgstate status",
        &[
            "tgstate retire stacks/zero",
            "tgstate retire stacks/one",
            "tgstate retire pg:row",
            "retire state/stacks/lost/terraform.tfstate",
        ],
    );
    world.refuses(3, "tgstate retire stacks/live", &["is a stack"]);
    world.refuses(3, "tgstate retire pg:live", &["state of stacks/live"]);
    for orphan in [
        "stacks/zero",
        "stacks/one",
        "pg:row",
        "state/stacks/lost/terraform.tfstate",
    ] {
        world.refuses(
            0,
            &format!("tgstate retire {orphan} --yes --dry-run"),
            &["retired"],
        );
        world.sh(&format!("tgstate retire {orphan} --yes"));
        assert!(!world.history(orphan, "kept").is_empty(), "{orphan}");
    }
    assert!(world.json("status").get("orphans").is_none());
    world.sql("DELETE FROM live.states");
    world.sh("tgstate retire live; tgstate verify");
}

#[test]
fn the_trigger_keeps_a_bounded_private_history_and_fails_no_write() {
    let world = World::new(&[], &["a", "later"]).database();
    let (owner, writer) = (&world.name, format!("{}_writer", world.name));
    world.sql(&format!(
        "CREATE ROLE {writer}; ALTER DEFAULT PRIVILEGES FOR ROLE {owner} GRANT SELECT ON TABLES TO {writer}"
    ));
    world.put_with_sops("a", &state("L", 1, "a"));
    world.commit();
    world.sh("tgstate migrate a --commit; tgstate history a --enable");
    world.put("later", 1, "a");
    world.sh("tgstate migrate");
    world.set_row("later", &state("X", 1, "x"));
    world.sql(&format!(
        "GRANT USAGE ON SCHEMA later TO {writer}; GRANT ALL ON later.states TO {writer}"
    ));
    let bump =
        "UPDATE later.states SET data = regexp_replace(data, 'serial\":\\d+', 'serial\":' || n)";
    world.sql(&format!(
        "SET ROLE {writer}; DO $$ BEGIN FOR n IN 2..60 LOOP {bump}; END LOOP; END $$"
    ));
    assert_eq!(
        world.history("later", "postgres"),
        (10..=60).rev().chain([1]).collect::<Vec<_>>()
    );
    assert_eq!(
        world.sql(&format!(
            "SELECT has_table_privilege('{writer}', 'later.states_tgstate_history', 'SELECT')"
        )),
        "f"
    );
    world.sql(&format!(
        "DROP TABLE later.states_tgstate_history; SET ROLE {writer}; DELETE FROM later.states"
    ));

    world.sql("TRUNCATE a.states");
    assert_eq!(
        ["git", "kept", "postgres"].map(|source| world.history("a", source)),
        [[1]; 3]
    );
    let report = world.json("history a");
    let version = report["stacks"][0]["versions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|version| version["source"] == "git")
        .unwrap();
    assert_eq!(
        (version["author"].as_str(), version["resources"].as_u64()),
        (Some("tester"), Some(1))
    );
    world.sh(&format!(
        "tgstate restore a --from {}; tgstate history --disable",
        version["id"]
    ));
    assert_eq!(
        world.sql("SELECT count(*) FROM pg_trigger WHERE NOT tgisinternal"),
        "0"
    );
}

#[test]
fn kept_copies_are_bounded_but_the_last_of_a_lineage_stays() {
    let world = World::new(&["a"], &[]);
    world.write(&plain("a"), state("OLD", 77, "z"));
    world.sh("tgstate encrypt");
    for serial in 1..=24 {
        world.put("a", serial, "a");
        world.sh("tgstate encrypt a --accept unrelated");
    }
    assert_eq!(
        world.history("a", "kept"),
        (4..24).rev().chain([77]).collect::<Vec<_>>()
    );
}

#[test]
fn an_audit_compares_with_a_revision_a_checkout_or_a_backup() {
    let world = World::new(&[], &["a"]).database();
    world.put_with_sops("a", &state("L", 5, "ab"));
    world.commit();
    world.clone_as("before");
    world.refuses(
        3,
        "tgstate verify --against HEAD",
        &["missing", "terraform_data.b"],
    );
    world.sh("tgstate backup --to ../backup; tgstate migrate; rm .tgstate.ledger.yaml");
    for (row, code, word) in [
        (state("L", 5, "ab"), 0, "same"),
        (state("L", 6, "a"), 0, "advance"),
        (state("X", 1, "ab"), 0, "reset lineage"),
        (state("X", 1, "a"), 3, "lacks terraform_data.b"),
        (state("L", 4, "ab"), 3, "behind"),
        (state("L", 5, "aB"), 3, "same serial 5: terraform_data.b"),
    ] {
        world.set_row("a", &row);
        for earlier in ["HEAD", "../before", "../backup"] {
            world.expect(
                code,
                &format!("tgstate verify --against {earlier}"),
                &[word],
            );
        }
    }
    world.expect(
        3,
        "tgstate verify --against HEAD^",
        &["nothing was compared"],
    );
    world.expect(
        1,
        "tgstate verify --against=--output=x",
        &["neither a folder nor a git revision"],
    );
}
