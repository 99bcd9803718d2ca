//! Disks that fail, and servers that drop, restart or fall silent.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::support::*;

fn contains(bytes: &[u8], text: &str) -> bool {
    bytes
        .windows(text.len())
        .any(|window| window == text.as_bytes())
}

/// Runs lines in a mount namespace, in which a folder can be filled or made read-only even for root.
fn with_mounts(world: &World, script: &str) -> Output {
    world.with("SCRIPT", script).expect(
        0,
        "unshare --map-root-user --mount bash -euxc \"$SCRIPT\"",
        &[],
    )
}

#[test]
fn a_full_disk_or_a_read_only_folder_loses_nothing() {
    let world = World::new(&["a"], &["b"]).database();
    world.put("a", 1, "a");
    world.sh("tgstate encrypt");
    world.put("a", 2, "ab");
    world.put("b", 1, "a");
    world.sh("cp -a . ../start");
    let same = "diff -r ../start/state state";
    let full = format!(
        "mkdir ../small; mount -t tmpfs -o size=1m none ../small; cp -a . ../small/repo; cp -a ../start ../small; cd ../small/repo; cat /dev/zero >../filler || true
        for command in 'encrypt --remove' 'decrypt a --accept behind' rekey 'migrate b'; do tgstate $command && exit 9; {same}; done
        rm ../filler; tgstate encrypt; tgstate migrate; tgstate verify"
    );
    assert_eq!(
        with_mounts(&world, &full)
            .err
            .matches("No space left on device (os")
            .count(),
        4
    );
    for folder in ["state", ".git"] {
        let read_only = format!(
            "mount --bind -o ro {folder} {folder}; for command in 'encrypt --remove' 'migrate b'; do tgstate $command && exit 9; {same}; done"
        );
        assert_eq!(
            with_mounts(&world, &read_only)
                .err
                .matches("Read-only file system")
                .count(),
            2
        );
    }
    world.sh("tgstate encrypt; tgstate migrate; tgstate verify");
}

#[test]
fn a_connection_cut_at_any_statement_is_survived() {
    for statement in [
        "pg_is_in_recovery",
        "CREATE SCHEMA",
        "LOCK TABLE",
        "INSERT INTO",
        "COMMIT; BEGIN",
    ] {
        let world = World::new(&[], &["a"]).database();
        let (text, seen) = (world.put("a", 1, "a"), AtomicUsize::new(0));
        let once = move |bytes: &[u8]| {
            if contains(bytes, statement) && seen.fetch_add(1, Ordering::Relaxed) == 0 {
                After::Cut
            } else {
                After::GoOn
            }
        };
        let (port, _) = relay(POSTGRES.port, Duration::ZERO, once);
        let code = world.via(port).run("tgstate migrate").code;
        assert!(
            code == 0 || statement == "pg_is_in_recovery" && world.exists(&plain("a")),
            "{statement}"
        );
        world.sh("tgstate migrate; tgstate verify");
        assert_eq!(world.row("a"), text);
    }
}

#[test]
fn an_answer_that_never_comes_after_commit_leaves_the_source() {
    let world = World::new(&[], &["a"]).database();
    let text = world.put("a", 1, "a");
    let (port, _) = relay(POSTGRES.port, Duration::ZERO, |bytes| {
        if contains(bytes, "COMMIT; BEGIN") {
            After::Mute
        } else {
            After::GoOn
        }
    });
    world
        .via(port)
        .with("PGCONNECT_TIMEOUT", 2)
        .refuses(1, "tgstate migrate", &["did not answer"]);
    assert_eq!(world.row("a"), text);
    world.expect(0, "tgstate migrate; tgstate verify", &["retired"]);
}

#[test]
fn a_server_that_crashes_or_ends_our_session_mid_migration_loses_nothing() {
    let server = Server::start("postgres", &[], None);
    let names: Vec<_> = (0..24).map(|index| format!("s{index}")).collect();
    let crash = "kill -9 $(psql -At \"$ADMIN\" -c \"SELECT pid FROM pg_stat_activity WHERE application_name = 'tgstate' LIMIT 1\")";
    let end = "psql \"$ADMIN\" -c \"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'tgstate'\"";
    for fault in [end, crash] {
        let world = World::new(&[], &names.iter().map(String::as_str).collect::<Vec<_>>())
            .database_on(&server);
        names
            .iter()
            .for_each(|name| world.write(&plain(name), state(name, 2, "a")));
        let (saboteur, inserts) = (world.clone(), AtomicUsize::new(0));
        let (port, _) = relay(server.port, Duration::ZERO, move |bytes| {
            if contains(bytes, "INSERT INTO") && inserts.fetch_add(1, Ordering::Relaxed) == 10 {
                saboteur.sh(fault);
            }
            After::GoOn
        });
        assert!([0, 1].contains(&world.via(port).run("tgstate migrate").code));
        eventually("a rerun finishes", || {
            world.run("tgstate migrate; tgstate verify").code == 0
        });
        names
            .iter()
            .for_each(|name| assert_eq!(world.row(name), state(name, 2, "a")));
    }
}

#[test]
fn vault_sealed_during_a_run_costs_no_state() {
    let vault = Server::start("vault", &[], None);
    let world = World::new(&["a"], &[]).vault_on(&vault);
    world.write(
        ".tgstate.yaml",
        "vault:\n  transit_key: transit/keys/{name}\n  lock: secret/{name}\n",
    );
    world.put("a", 1, "a");
    world.write("../newer", state("L", 2, "ab"));
    world.sh("vault secrets enable transit; tgstate encrypt --remove");
    world.keyless().expect(
        0,
        &format!(
            "tgstate run -- sh -c 'vault operator seal; cat ../newer >{}'",
            plain("a")
        ),
        &["encrypted serial 2", "the lock stays"],
    );
    assert_eq!(digest(&world.sops("a")), "2:ab");
}

#[test]
fn a_silent_server_is_given_up_on_once() {
    let names: Vec<_> = (0..30).map(|index| format!("s{index}")).collect();
    let world = World::new(&[], &names.iter().map(String::as_str).collect::<Vec<_>>());
    names.iter().for_each(|name| drop(world.put(name, 1, "a")));
    world.write(
        ".tgstate.yaml",
        "postgres:\n  url: postgres://127.0.0.1:1/x\n  vault_credentials: database/static-creds/x\n",
    );
    let (_listener, port) = listen();
    let users = [
        world.via(port),
        world
            .with("VAULT_ADDR", format!("http://127.0.0.1:{port}"))
            .with("VAULT_TOKEN", "t"),
    ];
    let start = Instant::now();
    std::thread::scope(|scope| {
        for (user, command) in users.iter().zip(["migrate", "verify"]) {
            scope.spawn(move || {
                assert_eq!(
                    user.expect(1, &format!("tgstate {command}"), &["27 more"])
                        .err
                        .matches("did not answer")
                        .count(),
                    1
                )
            });
        }
    });
    assert!(
        start.elapsed() < Duration::from_secs(15),
        "the wait is bounded"
    );
}
