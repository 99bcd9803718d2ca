//! tgstate against itself, and against real applies.

use crate::support::*;

#[test]
fn six_migrations_at_once_agree() {
    let pooler = Server::start("pgbouncer", &[&POSTGRES.port.to_string()], None);
    let names: Vec<_> = (0..12).map(|index| format!("s{index}")).collect();
    for (separate, port) in [
        (false, POSTGRES.port),
        (true, POSTGRES.port),
        (true, pooler.port),
    ] {
        let world = World::new(&[], &names.iter().map(String::as_str).collect::<Vec<_>>())
            .database()
            .via(port);
        world.tier0(&names.iter().map(String::as_str).collect::<Vec<_>>());
        names
            .iter()
            .for_each(|name| world.write(&plain(name), state(name, 3, "ab")));
        world.sh("tgstate encrypt --remove; git checkout root.hcl");
        world.commit();
        let clones: Vec<_> = (0..6)
            .map(|index| {
                if separate {
                    world.clone_as(&format!("c{index}"))
                } else {
                    world.clone()
                }
            })
            .collect();
        let runs: Vec<_> = clones
            .iter()
            .map(|clone| clone.spawn("tgstate migrate"))
            .collect();
        assert_eq!(
            runs.into_iter().map(code).collect::<Vec<_>>(),
            [0; 6],
            "{}",
            world.read("../home/log")
        );
        names
            .iter()
            .for_each(|name| assert_eq!(world.row(name), state(name, 3, "ab")));
        clones.iter().for_each(|clone| {
            assert_eq!(
                clone.sh("tgstate -q verify; grep -c 'backend: pg' .tgstate.ledger.yaml"),
                "12"
            )
        });
        assert_eq!(world.sql("SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database WHERE locktype = 'advisory' AND datname = current_database()"), "0");
        assert_eq!(
            world
                .run("tgstate doctor")
                .out
                .contains("the engines' locks are not"),
            port == pooler.port
        );
    }
}

#[test]
fn of_rival_writes_through_a_pooler_exactly_one_wins() {
    let pooler = Server::start("pgbouncer", &[&POSTGRES.port.to_string()], None);
    let world = World::new(&[], &["a"]).database().via(pooler.port);
    let rivals = ["a", "b", "c", "d", "e", "f"].map(|letter| (world.clone_as(letter), letter));
    let texts = rivals
        .each_ref()
        .map(|(clone, letter)| clone.put("a", 2, letter));
    let codes = rivals
        .each_ref()
        .map(|(clone, _)| clone.spawn("tgstate migrate"))
        .map(code);
    let row = world.row("a");
    for (((clone, _), text), code) in rivals.iter().zip(texts).zip(codes) {
        assert_eq!(
            (code, clone.exists(&plain("a"))),
            if text == row { (0, false) } else { (3, true) }
        );
    }
    assert!(codes.contains(&0));
}

/// Starts an apply that holds its lock until `~/go` exists.
fn applying(world: &World, stack: &str) -> std::process::Child {
    world.slow_resource(stack);
    let apply = world.spawn(&format!(
        "cd stacks/{stack}; terragrunt apply -auto-approve"
    ));
    world.wait_for("started");
    apply
}

#[test]
fn a_migration_racing_a_first_apply_loses_neither_state() {
    for engine in ["tofu", "terraform"] {
        let world = World::new(&[], &["a", "b"])
            .database()
            .with("TG_TF_PATH", engine);
        let apply = applying(&world, "a");
        let source = world.put("a", 4, "z");
        world.expect(
            4,
            "tgstate migrate a --lock-timeout 0",
            &["is locked by", "creation lock"],
        );
        let migration = world.spawn("tgstate migrate a");
        world.sh("sleep 0.3; touch ~/go");
        assert_eq!((code(apply), code(migration)), (0, 3));
        assert!(digest(&world.row("a")).ends_with(":aslow") && world.read(&plain("a")) == source);

        // The other way round: an engine that starts inside our transaction builds on the migrated state.
        world.put("b", 4, "z");
        world.resources("b", "az");
        world.sh("cd stacks/b; terragrunt init");
        let (engine, (sender, receiver)) = (world.clone(), std::sync::mpsc::channel());
        let (port, _) = relay(POSTGRES.port, Default::default(), move |bytes| {
            if bytes.windows(11).any(|window| window == b"INSERT INTO") {
                sender
                    .send(
                        engine
                            .spawn("cd stacks/b; terragrunt apply -auto-approve -lock-timeout=30s"),
                    )
                    .unwrap();
                eventually("the engine waits", || {
                    engine.sql("SELECT count(*) FROM pg_locks WHERE relation = 'b.states'::regclass AND NOT granted")
                        != "0"
                });
            }
            After::GoOn
        });
        world.via(port).sh("tgstate migrate b --keep-source");
        assert_eq!(
            code(receiver.recv().unwrap()),
            0,
            "{}",
            world.read("../home/log")
        );
        assert!(
            digest(&world.row("b")).ends_with(":az") && parse(&world.row("b"))["lineage"] == "b"
        );
    }
}

#[test]
fn restore_and_encrypt_wait_for_a_real_apply() {
    for engine in ["tofu", "terraform"] {
        let world = World::new(&["zero"], &["one"])
            .database()
            .with("TG_TF_PATH", engine);
        for stack in ["zero", "one"] {
            world.apply(stack, "a");
        }
        let mut newer = parse(&world.row("one"));
        newer["serial"] = 50.into();
        world.write("../newer", newer.to_string());
        world.sh("tgstate decrypt");
        for (stack, command, expected) in [
            ("zero", "encrypt zero --remove", 0),
            ("one", "restore one --from ../newer", 3),
        ] {
            let apply = applying(&world, stack);
            world.expect(
                4,
                &format!("tgstate {command} --lock-timeout 0"),
                &["is locked by"],
            );
            let ours = world.spawn(&format!("tgstate {command}"));
            world.sh("sleep 0.3; touch ~/go");
            assert_eq!(
                (code(apply), code(ours)),
                (0, expected),
                "{}",
                world.read("../home/log")
            );
            world.plans_clean(stack);
        }
    }
}

#[test]
fn clones_that_back_up_to_one_folder_at_once_are_all_listed() {
    let names = ["a", "b", "c", "d"];
    let world = World::new(&names, &[]);
    names.iter().for_each(|name| drop(world.put(name, 2, "a")));
    world.sh("tgstate encrypt --remove --commit");
    let clones = names.map(|name| (world.clone_as(name), name));
    for round in 0..10 {
        let start = |(clone, name): &(World, _)| {
            clone.spawn(&format!("tgstate backup {name} --to ../backup{round}"))
        };
        assert_eq!(clones.each_ref().map(start).map(code), [0; 4]);
        let manifest = parse(&world.read(&format!("../backup{round}/manifest.json")));
        assert_eq!(manifest["states"].as_array().unwrap().len(), 4);
    }
}

#[test]
fn runs_that_end_at_once_all_commit() {
    let names = ["a", "b", "c", "d"];
    let world = World::new(&names, &[]);
    world.write(".git/hooks/pre-commit", "#!/bin/sh\nsleep 0.2\n");
    world.sh("chmod +x .git/hooks/pre-commit; touch .git/index.lock");
    let start = |name: &str| {
        world.write(&format!("../{name}"), state(name, 2, "a"));
        world.spawn(&format!(
            "tgstate run {name} --commit -- install -D ../{name} {}",
            plain(name)
        ))
    };
    let runs = names.map(start);
    eventually("all are encrypted", || {
        names.iter().all(|name| world.exists(&enc(name)))
    });
    world.sh("sleep 0.3; rm .git/index.lock");
    assert_eq!(runs.map(code), [0; 4], "{}", world.read("../home/log"));
    assert_eq!(world.sh("git status --porcelain"), "");

    // A commit that failed is made up by the next run, although that changes nothing.
    world.write("../a", state("a", 3, "ab"));
    world.write(".git/hooks/pre-commit", "#!/bin/sh\nexit 1\n");
    world.expect(
        1,
        &format!("tgstate run a --commit -- cp ../a {}", plain("a")),
        &["--commit"],
    );
    world.sh("rm .git/hooks/pre-commit; tgstate run a --commit -- true");
    assert_eq!(world.sh("git status --porcelain"), "");
}
