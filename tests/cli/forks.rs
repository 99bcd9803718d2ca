//! Two clones of one Tier 0 stack: descent, `diff` and `merge`.

use crate::support::*;

/// Two clones at serial 10, each with its plaintext.
fn clones() -> (World, World) {
    let ours = World::new(&["a"], &[]);
    ours.put("a", 10, "ab");
    ours.sh("tgstate encrypt --commit");
    let theirs = ours.clone_as("theirs");
    theirs.sh("tgstate decrypt");
    ours.sh("git remote add origin ../theirs; git fetch -q; git branch -qu origin/main");
    (ours, theirs)
}

fn publish(world: &World, serial: u64, letters: &str) {
    world.put("a", serial, letters);
    world.sh("tgstate encrypt --commit");
}

#[test]
fn a_higher_serial_does_not_replace_a_version_that_it_never_saw() {
    for with_sops in [false, true] {
        let (ours, theirs) = clones();
        if with_sops {
            theirs.put_with_sops("a", &state("L", 11, "aB"));
            theirs.commit();
        } else {
            publish(&theirs, 11, "aB");
        }
        ours.put("a", 12, "abc");
        ours.sh("git pull -q");
        for command in ["encrypt", "decrypt", "verify", "run -- true"] {
            ours.refuses(
                3,
                &format!("tgstate {command}"),
                &["forked", "tgstate merge"],
            );
        }
        assert_eq!(ours.json("status")["stacks"][0]["outcome"], "forked");
        ours.sh("tgstate merge; tgstate verify");
        assert_eq!(
            parse(&ours.read(&plain("a"))),
            parse(&state("L", 13, "aBc"))
        );
        assert_eq!(ours.history("a", "kept"), [12, 11]);
    }
}

#[test]
fn a_pull_a_destroy_and_stock_sops_are_never_refused() {
    let (ours, theirs) = clones();
    publish(&theirs, 11, "a");
    publish(&theirs, 14, "c");
    ours.sh("git pull -q; tgstate decrypt");
    theirs.put_with_sops("a", &state("L", 15, "d"));
    theirs.commit();
    ours.sh("git pull -q; tgstate verify; tgstate decrypt");
    theirs.put_with_sops("a", &state("L", 16, "e"));
    theirs.commit();
    theirs.sh("tgstate decrypt");
    publish(&theirs, 17, "f");
    ours.sh("git pull -q; tgstate decrypt");
    publish(&ours, 18, "");
    assert_eq!(digest(&ours.sops("a")), "18:");
}

#[test]
fn l4_taking_one_side_of_a_conflict_drops_nothing() {
    for (remove, pull) in [
        ("", "--no-rebase"),
        ("--remove", "--no-rebase"),
        ("", "--rebase"),
    ] {
        let (ours, theirs) = clones();
        publish(&theirs, 12, "abt");
        publish(&ours, 11, "abo");
        ours.expect(
            1,
            &format!("tgstate encrypt {remove}; git pull -q {pull}"),
            &["CONFLICT"],
        );
        for (code, command) in [
            (1, "decrypt"),
            (1, "encrypt"),
            (3, "verify"),
            (0, "status"),
            (1, "diff"),
            (1, "run -- true"),
        ] {
            ours.refuses(
                code,
                &format!("tgstate {command}"),
                &["conflict markers", "tgstate merge"],
            );
        }
        ours.sh("git checkout origin/main -- state; git commit -q --allow-empty -m theirs");
        ours.refuses(3, "tgstate decrypt", &["forked", "terraform_data.o"]);
        ours.refuses(3, "tgstate run -- true", &["forked"]);
        ours.sh("tgstate merge; tgstate verify");
        assert_eq!(digest(&ours.sops("a")), "13:abot");
    }
}

#[test]
fn an_instance_that_both_changed_waits_for_a_choice() {
    let (ours, theirs) = clones();
    publish(&theirs, 11, "Ab");
    publish(&ours, 11, "bo");
    for world in [&ours, &theirs] {
        world.sh("tgstate verify --record --commit");
    }
    theirs.put("a", 12, "Abt");
    theirs.sh("tgstate encrypt; tgstate verify --record --commit");
    ours.put("a", 12, "bop");
    ours.expect(1, "git pull -q", &["CONFLICT"]);
    ours.expect(
        3,
        "tgstate merge",
        &["both sides changed terraform_data.a", "--take"],
    );
    assert!(ours.read(&enc("a")).contains("<<<<<<<"));
    ours.sh(
        "tgstate merge --take terraform_data.a=theirs; git commit -q --no-edit; tgstate verify",
    );
    assert_eq!(digest(&ours.sops("a")), "14:abopt");
    theirs.sh("git pull -q; tgstate decrypt");
    assert!(theirs.read(&plain("a")).contains("MARKER-A"));
}

#[test]
fn an_engine_plans_cleanly_on_a_merged_state() {
    let ours = World::new(&["a"], &[]);
    ours.apply("a", "ab");
    ours.commit();
    let theirs = ours.clone_as("theirs").with("TG_TF_PATH", "tofu");
    theirs.apply("a", "at");
    ours.apply("a", "abo");
    for world in [&ours, &theirs] {
        world.sh("git checkout stacks; git commit -qam apply");
    }
    ours.expect(1, "git pull -q ../theirs", &["CONFLICT"]);
    ours.sh("tgstate merge; git commit -q --no-edit");
    ours.resources("a", "aot");
    ours.plans_clean("a");
}

#[test]
fn diff_shows_addresses_and_never_a_sensitive_value() {
    let world = World::new(&["a"], &[]);
    let config = |word: &str, extra: &str| {
        format!(
            "resource \"terraform_data\" \"x\" {{\n  input = {{ open = \"public-{word}\", key = sensitive(\"hidden-{word}\") }}\n}}\n\
             resource \"terraform_data\" \"{extra}\" {{}}\noutput \"o\" {{\n  value = \"private-{word}\"\n  sensitive = true\n}}\n"
        )
    };
    world.write("stacks/a/main.tf", config("one", "old"));
    world.sh("tgstate run a --commit -- terragrunt apply -auto-approve; tgstate decrypt");
    world.write("stacks/a/main.tf", config("two", "new"));
    world.sh("cd stacks/a; terragrunt apply -auto-approve");
    let addresses = [
        "+ terraform_data.new",
        "- terraform_data.old",
        "~ terraform_data.x",
        "input.value.open",
        "~ output.o",
    ];
    assert!(
        !world
            .expect(0, "tgstate diff", &addresses)
            .out
            .contains("public")
    );
    for line in [
        "tgstate diff --show-values",
        "tgstate encrypt -q --commit; tgstate diff a --from HEAD^ --to HEAD --show-values --json",
    ] {
        let shown = world.expect(0, line, &["public-two", "(sensitive)"]).out;
        assert!(
            !shown.contains("hidden") && !shown.contains("private-"),
            "{shown}"
        );
    }
    world.expect(0, "tgstate diff", &["no difference"]);
}

#[test]
fn a_merge_with_stock_sops_versions_is_an_ordinary_pull_for_others() {
    let (ours, theirs) = clones();
    theirs.put_with_sops("a", &state("L", 11, "abx"));
    theirs.commit();
    let third = theirs.clone_as("third");
    third.sh("tgstate decrypt");
    theirs.put_with_sops("a", &state("L", 12, "aby"));
    theirs.commit();
    publish(&ours, 11, "abo");
    ours.sh("git pull -q || tgstate merge; git commit -q --no-edit");
    third.sh("git pull -q ../repo; tgstate decrypt");
    assert_eq!(digest(&third.read(&plain("a"))), "13:aboy");
}

#[test]
fn a_fork_that_a_record_proves_replaces_neither_a_row_nor_a_backup() {
    let (ours, theirs) = clones();
    publish(&theirs, 11, "aB");
    publish(&theirs, 12, "aBt");
    ours.put("a", 11, "abo");
    ours.sh("tgstate encrypt; tgstate backup --to ../backup");
    theirs.expect(
        3,
        "tgstate backup --to ../backup",
        &["forked", "terraform_data.o"],
    );

    let ours = ours.database();
    ours.tier0(&[]);
    ours.sh("git checkout -q state; rm state/stacks/a/*.tfstate; tgstate migrate");
    ours.set_row("a", &state("L", 11, "Ab"));
    ours.sh(&format!("cp ../theirs/{0} {0}", enc("a")));
    ours.refuses(3, "tgstate migrate", &["forked"]);
}
