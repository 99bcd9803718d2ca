//! `encrypt` and `decrypt`, against stock sops and the real engines.

use crate::support::*;

#[test]
fn l19_engine_states_come_back_byte_for_byte_and_private() {
    for engine in ["tofu", "terraform"] {
        let world = World::new(&["a"], &[]).with("TG_TF_PATH", engine);
        world.sh(
            "cd stacks/a; terragrunt apply -auto-approve; terragrunt apply -auto-approve -replace=terraform_data.a",
        );
        let original = world.read(&plain("a"));
        assert!(
            original.contains("9007199254740993") && original.contains("\\u003c\\u0026\\u003e")
        );
        world.sh("tgstate encrypt");
        assert_eq!(
            world.sh("stat -c %a state/stacks/a/*.{tfstate,backup} | xargs"),
            "600 600"
        );
        assert_eq!(
            world.sh("git status --porcelain -uall | xargs"),
            format!("?? .tgstate.ledger.yaml ?? {}", enc("a"))
        );
        world.sh("tgstate encrypt --remove");
        assert_eq!(world.sh("ls -A state/stacks/a"), "terraform.tfstate.enc");
        assert!(world.sops("a").contains("9007199254740993"));
        world.sh("umask 0; tgstate decrypt; cd stacks/a; terragrunt plan -detailed-exitcode");
        assert_eq!(world.read(&plain("a")), original);
        assert_eq!(world.sh(&format!("stat -c %a {}", plain("a"))), "600");
    }
}

#[test]
fn every_store_and_rule_of_stock_sops_opens() {
    let world = World::new(&["a"], &[]);
    let text = state("L", 3, "ab").replace(
        "\"outputs\":{}",
        r#""outputs":{"db_unencrypted":{"value":[1.5,true,"MARKER"]}}"#,
    );
    world.write("../in", &text);
    world.sh("mkdir -p state/stacks/a");
    let json = "--input-type json --output-type json";
    let rules = [
        "",
        "--encrypted-regex '^(input|value)$'",
        "--unencrypted-regex ^serial$",
        "--encrypted-suffix put",
        "--unencrypted-suffix age",
    ];
    for flags in rules
        .map(|rule| format!("{json} {rule}"))
        .iter()
        .chain([&format!("{json} --mac-only-encrypted"), &String::new()])
    {
        let (setting, flags) = flags
            .strip_suffix("--mac-only-encrypted")
            .map_or(("", flags.as_str()), |flags| {
                ("\n    mac_only_encrypted: true", flags)
            });
        world.rule(&format!("age: {}{setting}", world.recipient()));
        world.sh(&format!(
            "rm -f {}; sops {flags} --filename-override {1} -e ../in >{1}; tgstate decrypt",
            plain("a"),
            enc("a")
        ));
        assert_eq!(parse(&world.read(&plain("a"))), parse(&text), "{flags}");
    }
    assert_eq!(world.read(&plain("a")), text, "the binary store is exact");
    world.sh("tgstate rekey");
    assert!(
        !world.read(&enc("a")).contains("MARKER"),
        "no suffix leaves a value in clear"
    );
}

#[test]
fn l6_a_stale_foreign_or_broken_state_never_replaces_a_good_one() {
    let world = World::new(&["a"], &[]);
    let good = world.put("a", 9, "ab");
    world.sh("tgstate encrypt");
    for (text, code, word) in [
        (
            state("L", 7, "a"),
            3,
            "behind the encrypted state (serial 9); it lacks terraform_data.b",
        ),
        (state("other", 12, "ab"), 3, "unrelated"),
        (String::new(), 1, "zero bytes"),
        (good[..good.len() / 2].into(), 1, "cut short"),
        (
            "{\"version\": \"1.0\"}".into(),
            1,
            "not a Terraform or OpenTofu state",
        ),
    ] {
        world.write(&plain("a"), text);
        world.refuses(code, "tgstate encrypt", &["stacks/a", word]);
    }
    world.refuses(1, "tgstate decrypt", &["not a Terraform"]);
    world.put("a", 10, "abc");
    world.refuses(3, "tgstate decrypt", &["behind", "tgstate encrypt"]);
    world.refuses(1, "tgstate decrypt --accept behind", &["named"]);
    world.refuses(3, "tgstate decrypt a --accept forked", &["behind"]);
    world.refuses(
        0,
        "tgstate decrypt a --accept behind --dry-run",
        &["decrypted", "dry run"],
    );
    world.sh("tgstate decrypt a --accept behind");
    assert_eq!(world.read(&plain("a")), good);
    assert_eq!(world.history("a", "kept"), [10]);
    assert_eq!(
        world.run("grep -r MARKER .git").code,
        1,
        "the kept copy is encrypted"
    );
}

#[test]
fn l2_a_wrong_key_changes_nothing() {
    let world = World::new(&["a"], &[]);
    world.put("a", 1, "a");
    world.sh("tgstate encrypt");
    let stranger = world.keyless().with("SOPS_AGE_KEY", world.sh("age-keygen"));
    stranger.refuses(1, "tgstate decrypt", &["no key opens", "SOPS_AGE_KEY"]);
    world.put("a", 2, "ab");
    stranger.refuses(1, "tgstate encrypt", &["no key opens"]);
    world.sh(&format!("rm {}", enc("a")));
    stranger.expect(1, "tgstate encrypt --remove", &["the plaintext stays"]);
    assert!(world.exists(&plain("a")));
}

#[test]
fn l7_a_rule_that_cannot_be_honoured_writes_nothing() {
    let world = World::new(&["a"], &[]);
    world.put("a", 1, "a");
    let age = format!("age: {}", world.recipient());
    for (keys, word) in [
        ("age: ''", "names no"),
        ("age: [unclosed", "YAML"),
        ("age: age1nonsense", "not an age recipient"),
        (&format!("{age}\n    pgp: ABCD"), "pgp"),
    ] {
        world.rule(keys);
        world.refuses(1, "tgstate encrypt", &[word]);
    }
    world.write(
        ".sops.yaml",
        format!("creation_rules:\n  - path_regex: secrets\n    {age}\n"),
    );
    world.refuses(1, "tgstate encrypt", &["no rule"]);
    world.sh("rm .sops.yaml");
    world.refuses(1, "tgstate encrypt", &["tgstate init"]);
}

#[test]
fn tampering_is_caught_even_where_the_mac_is_blind() {
    let world = World::new(&["a"], &[]);
    world.put("a", 1, "ab");
    world.sh("tgstate encrypt --remove");
    let good = world.read(&enc("a"));
    let without_line = |part: &str| {
        good.replacen(
            good.lines().find(|line| line.contains(part)).unwrap(),
            "",
            1,
        )
    };
    for (text, word) in [
        (without_line("\"mode\""), "MAC"),
        (good.replacen("\"name\"", "\"nome\"", 1), "does not decrypt"),
        (good.replacen("triggers_replace", "renamed", 1), "digest"),
        (good[..good.len() / 2].into(), "cut short"),
    ] {
        world.write(&enc("a"), text);
        world.refuses(1, "tgstate decrypt", &[word]);
        world.refuses(3, "tgstate verify", &[word]);
    }
}

#[test]
fn exact_digits_outlive_a_file_that_stock_sops_rounded() {
    let world = World::new(&["a"], &[]);
    let exact = state("L", 2, "a").replace(
        "\"schema_version\":0",
        "\"schema_version\":9007199254740993",
    );
    world.put_with_sops("a", &exact);
    world.write(&plain("a"), &exact);
    world.refuses(0, "tgstate decrypt", &["same"]);
    world.sh("tgstate encrypt --remove; tgstate decrypt");
    assert_eq!(world.read(&plain("a")), exact);
    world.write(
        &plain("a"),
        world
            .sops("a")
            .replace("9007199254740993", "9007199254740992"),
    );
    world.sh("tgstate encrypt; tgstate decrypt");
    assert_eq!(world.read(&plain("a")), exact);
}

#[test]
fn a_change_shows_as_its_own_lines() {
    let world = World::new(&["a"], &[]);
    let mut text = estate::state(&mut fastrand::Rng::with_seed(1), 590, None);
    let changed_lines = |text: &str| {
        world.write(&plain("a"), text);
        world.sh("tgstate encrypt");
        let lines = world.sh("git diff --numstat -- state | cut -f1,2 | xargs");
        world.commit();
        lines
            .split_whitespace()
            .map(|count| count.parse().unwrap())
            .collect::<Vec<usize>>()
    };
    changed_lines(&text);
    assert_eq!(
        changed_lines(&serde_json::to_string(&parse(&text)).unwrap()),
        [0usize; 0]
    );
    text = text
        .replacen("\"serial\": 10", "\"serial\": 11", 1)
        .replacen("\"schema_version\": 0", "\"schema_version\": 1", 1);
    assert!(
        changed_lines(&text)
            .iter()
            .all(|count| (4..=5).contains(count))
    );

    let mut grown = parse(&text);
    let mut twin = grown["resources"][2].clone();
    twin["name"] = "twin".into();
    let own_lines = serde_json::to_string_pretty(&twin).unwrap().lines().count();
    grown["resources"].as_array_mut().unwrap().insert(2, twin);
    grown["serial"] = 12.into();
    let lines = changed_lines(&serde_json::to_string_pretty(&grown).unwrap());
    assert!(lines[0] <= own_lines + 4 && lines[1] <= 4, "{lines:?}");
    assert_eq!(
        world.sh(&format!("grep -o 'iv:[^,]*' {} | sort | uniq -d", enc("a"))),
        "",
        "equal values look different"
    );

    world.write(".tgstate.yaml", "encryption:\n  key_max_age: 0\n");
    grown["serial"] = 13.into();
    assert!(changed_lines(&grown.to_string())[0] > 590);
}

#[test]
fn an_encrypted_file_must_reach_git() {
    let world = World::new(&["a"], &[]);
    world.put("a", 1, "a");
    world.sh("echo '*.tfstate*' >> .gitignore");
    for command in ["encrypt", "verify", "run -- true"] {
        world.refuses(3, &format!("tgstate {command}"), &["*.tfstate*", "!*.enc"]);
    }
    world.sh("tgstate init; tgstate encrypt; tgstate verify");

    world.write("stacks/b/terragrunt.hcl", "");
    world.resources("b", "a");
    world.sh("cd stacks/b; terragrunt apply -auto-approve");
    world.refuses(
        3,
        "tgstate encrypt b",
        &[".terragrunt-cache", "absolute", "migrate"],
    );
    world.sh("cp stacks/a/terragrunt.hcl stacks/b/");
    world.tier0(&["a", "b"]);
    world.refuses(3, "tgstate run b -- true", &["not migrated"]);
    world.sh("tgstate migrate b; tgstate verify");
    world.plans_clean("b");
}

#[test]
fn workspaces_are_covered_and_one_failure_stops_no_other() {
    let world = World::new(&["a", "b"], &[]);
    world.write(&plain("a"), "{");
    world.put("b", 1, "a");
    let named = "state/stacks/b/terraform.tfstate.d/dev/terraform.tfstate";
    world.write(named, state("D", 4, "d"));
    world.expect(
        1,
        "tgstate encrypt --remove",
        &["stacks/b (dev)", "1 failed, 2 encrypted"],
    );
    world.sh("tgstate decrypt b --workspace dev");
    assert_eq!(
        (digest(&world.read(named)), world.exists(&plain("b"))),
        ("4:d".into(), false)
    );
    world.sh(&format!("rm {}", enc("b")));
    world.expect(3, "tgstate verify b", &["missing"]);
    world.write(&plain("b"), state("other", 5, "a"));
    world.refuses(3, "tgstate encrypt b", &["the ledger"]);
}
