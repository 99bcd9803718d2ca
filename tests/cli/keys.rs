//! Every kind of key, Transit, key groups and `rekey`, each against stock sops too.

use crate::support::*;

fn with_transit(world: &World) -> World {
    let world = world.vault();
    world.sh("vault secrets enable -path=$NAME/transit transit");
    world.write(
        ".tgstate.yaml",
        format!(
            "vault:\n  transit_key: {}/transit/keys/state-{{name}}\n",
            world.name
        ),
    );
    world
}

/// Both tgstate and stock sops open the stack's file.
#[track_caller]
fn opens(world: &World, expected: &str) {
    world.sh(&format!("rm -f {}; tgstate decrypt", plain("a")));
    assert_eq!(
        [digest(&world.read(&plain("a"))), digest(&world.sops("a"))],
        [expected; 2]
    );
}

#[test]
fn each_kind_of_age_key() {
    let world = World::new(&["a"], &[]).keyless();
    world.sh("cd; age-keygen -o plain; age-keygen -pq -o pq; mkdir .ssh; ssh-keygen -qN '' -t ed25519 -f ed; ssh-keygen -qN '' -t rsa -f .ssh/id_rsa");
    let home = world.home.display();
    for (recipient, variable, value) in [
        (
            "age-keygen -y ~/plain",
            "SOPS_AGE_KEY",
            world.sh("age-keygen; cat ~/plain"),
        ),
        (
            "age-keygen -y ~/plain",
            "SOPS_AGE_KEY_CMD",
            format!("sh -c 'test -n \"$SOPS_AGE_RECIPIENT\" && cat {home}/plain'"),
        ),
        (
            "age-keygen -y ~/pq",
            "SOPS_AGE_KEY_FILE",
            format!("{home}/pq"),
        ),
        (
            "cat ~/ed.pub",
            "SOPS_AGE_SSH_PRIVATE_KEY_FILE",
            format!("{home}/ed"),
        ),
        (
            "cat ~/ed.pub",
            "SOPS_AGE_SSH_PRIVATE_KEY_CMD",
            format!("cat {home}/ed"),
        ),
        ("cat ~/.ssh/id_rsa.pub", "NONE", String::new()),
    ] {
        world.rule(&format!(
            "age: >-\n      {},\n      {}",
            world.recipient(),
            world.sh(recipient)
        ));
        let user = world.with(variable, value);
        world.sh("rm -rf state");
        world.put("a", 1, "a");
        world.sh("tgstate encrypt");
        opens(&user, "1:a");
        world.put_with_sops("a", &state("L", 2, "ab"));
        opens(&user, "2:ab");
    }
}

#[test]
fn a_passphrase_is_asked_for_once() {
    let world = World::new(&["a", "b"], &[]);
    for stack in ["a", "b"] {
        world.put(stack, 1, "a");
    }
    world.sh("tgstate encrypt --remove");
    let mut recipient = age::scrypt::Recipient::new("open sesame".into());
    recipient.set_work_factor(8);
    world.write(
        "../home/locked",
        age::encrypt(
            &recipient,
            world.read("../home/.config/sops/age/keys.txt").as_bytes(),
        )
        .unwrap(),
    );
    let user = world
        .keyless()
        .with("SOPS_AGE_KEY_FILE", world.home.join("locked").display())
        .with("PINENTRY_PROGRAM", "");
    let (code, screen) = user.on_terminal("tgstate decrypt", "assphrase", "open sesame\n");
    assert!(
        code == 0 && screen.contains("2 decrypted") && !screen.contains("sesame"),
        "{screen}"
    );
}

/// The plugin hands the file key back as it got it, which is enough to exercise the protocol.
#[test]
fn an_age_plugin_wraps_and_unwraps() {
    let world = World::new(&["a"], &[]).keyless();
    let plugin = r#"#!/usr/bin/env bash
while read -r line && [ "$line" != '-> done' ]; do
  case $line in '-> wrap-file-key' | '-> recipient-stanza 0 test') read -r key ;; esac
done
read -r line
if [ "$1" = --age-plugin=recipient-v1 ]; then echo '-> recipient-stanza 0 test'; else echo '-> file-key 0'; fi
echo "$key"; read -r line; read -r line; printf -- '-> done\n\n'"#;
    world.write("../home/bin/age-plugin-test", plugin);
    world.sh("chmod +x ~/bin/*");
    let user = world
        .with(
            "PATH",
            format!("{}/bin:{}", world.home.display(), world.env["PATH"]),
        )
        .with("SOPS_AGE_KEY", "AGE-PLUGIN-TEST-10Q32NLXM");
    user.rule("age: age1test10qdmzv9q");
    user.put("a", 1, "a");
    world.refuses(1, "tgstate encrypt", &["age-plugin-test"]);
    user.sh("tgstate encrypt --remove");
    opens(&user, "1:a");
}

#[test]
fn transit_or_age_alone_opens_a_file() {
    let world = with_transit(&World::new(&["a"], &[]));
    world.put("a", 1, "a");
    world.sh("tgstate encrypt");
    opens(&world.keyless(), "1:a");
    opens(
        &world.with("VAULT_ADDR", format!("http://127.0.0.1:{}", free_port())),
        "1:a",
    );
    world.keyless().without("VAULT_TOKEN").refuses(
        1,
        "tgstate decrypt",
        &["no Vault token", "vault login"],
    );
    world
        .keyless()
        .without("VAULT_TOKEN")
        .sh("echo root >~/.vault-token; tgstate decrypt");

    let stable = format!("http://localhost:{}", VAULT.port);
    world.sh(&format!(
        "echo '  address: {stable}' >> .tgstate.yaml; tgstate rekey"
    ));
    assert_eq!(
        parse(&world.read(&enc("a")))["sops"]["hc_vault"][0]["vault_address"],
        stable
    );
}

#[test]
fn a_file_cannot_steer_the_token() {
    let world = with_transit(&World::new(&["a"], &[]));
    world.put("a", 1, "a");
    world.sh("tgstate encrypt --remove");
    let (good, user) = (world.read(&enc("a")), world.keyless());
    let (port, requests) = relay(VAULT.port, Default::default(), |_| After::GoOn);
    world.write(
        &enc("a"),
        good.replace(&VAULT.url(), &format!("http://127.0.0.1:{port}")),
    );
    user.sh("tgstate verify");
    assert_eq!(requests.load(std::sync::atomic::Ordering::Relaxed), 0);
    world.write(&enc("a"), good.replace("\"state-a\"", "\"../../sys/seal\""));
    user.refuses(1, "tgstate decrypt", &["not valid"]);
    world.write(
        &enc("a"),
        good.replace(&format!("\"{}/transit\"", world.name), "\"cubbyhole\""),
    );
    user.refuses(1, "tgstate decrypt", &["which it is not"]);
}

#[test]
fn l3_with_vault_sealed_age_alone_is_written_and_verify_says_so() {
    let vault = Server::start("vault", &[], None);
    let world = World::new(&["a"], &[]).vault_on(&vault);
    world.write(
        ".tgstate.yaml",
        "vault:\n  transit_key: transit/keys/{name}\n",
    );
    world.sh("vault secrets enable transit; vault operator seal");
    world.put("a", 1, "a");
    world.expect(0, "tgstate encrypt --remove", &["age alone", "sealed"]);
    assert_eq!(digest(&world.sops("a")), "1:a");
    world.refuses(3, "tgstate verify", &["lacks transit/keys/a"]);
    world.refuses(0, "tgstate encrypt", &["same"]);
    world.sh(&format!(
        "vault operator unseal \"$(sed -n 's/.*Unseal Key: \\([A-Za-z0-9+/=]*\\).*/\\1/p' {}/log)\"",
        vault.dir.display()
    ));
    eventually("Transit is added", || {
        world.run("tgstate encrypt; tgstate verify").code == 0
    });
    opens(&world.keyless(), "1:a");
}

#[test]
fn key_groups_share_the_key() {
    let world = with_transit(&World::new(&["a"], &[]));
    world.sh("age-keygen -o ~/second; rm .tgstate.yaml");
    let (first, second) = (world.recipient(), world.sh("age-keygen -y ~/second"));
    let uri = format!("{}/v1/{}/transit/keys/k", VAULT.url(), world.name);
    world.rule(&format!("shamir_threshold: 2\n    key_groups:\n      - age: [{first}]\n      - merge:\n          - age: [{second}]\n      - hc_vault: [\"{uri}\"]"));
    world.put("a", 1, "a");
    world.sh("tgstate encrypt");
    let both = world
        .without("VAULT_TOKEN")
        .with("SOPS_AGE_KEY_FILE", world.home.join("second").display());
    for user in [&world, &both] {
        opens(user, "1:a");
    }
    world
        .without("VAULT_TOKEN")
        .refuses(1, "tgstate decrypt", &["1 of its key groups", "takes 2"]);
    world.put_with_sops("a", &state("L", 2, "ab"));
    opens(&both, "2:ab");
    world.sh("tgstate verify");
}

#[test]
fn l8_rekey_locks_a_removed_person_out_and_keeps_transit() {
    let world = with_transit(&World::new(&["a"], &[]));
    world.sh("age-keygen -o ~/leaver");
    let leaver = world.sh("age-keygen -y ~/leaver");
    world.rule(&format!("age: {},{leaver}", world.recipient()));
    world.put("a", 1, "a");
    world.sh("tgstate encrypt --remove");
    let old = parse(&world.read(&enc("a")));
    world.rule(&format!("age: {}", world.recipient()));
    world.refuses(3, "tgstate verify", &["recipients differ", &leaver]);
    world.expect(
        0,
        "tgstate rekey; tgstate verify",
        &[&format!("lost access: {leaver}")],
    );
    opens(&world.keyless(), "1:a");

    // The data key that the leaver can still unwrap from the old commit no longer opens anything.
    let mut grafted = parse(&world.read(&enc("a")));
    grafted["sops"]["age"] = old["sops"]["age"].clone();
    world.write("../grafted.json", grafted.to_string());
    assert_ne!(
        world
            .keyless()
            .without("VAULT_TOKEN")
            .run("SOPS_AGE_KEY_FILE=~/leaver sops -d ../grafted.json")
            .code,
        0
    );

    world.sh("rm .tgstate.yaml");
    world.put("a", 2, "ab");
    for command in ["encrypt", "run -- touch ran"] {
        world.expect(
            3,
            &format!("tgstate {command}"),
            &["Transit key", "tgstate init"],
        );
    }
    assert!(!world.exists("ran"));
    world.expect(
        0,
        "tgstate init; tgstate encrypt; tgstate verify",
        &["transit/keys/state-{name}", "review"],
    );
    world.expect(
        0,
        "rm .tgstate.yaml; tgstate rekey",
        &["lost access", "keys/state-a"],
    );
}

#[test]
fn a_planted_recipient_gets_no_key() {
    let world = World::new(&["a"], &[]);
    world.put("a", 1, "a");
    world.sh("tgstate encrypt");
    let (mut file, planted) = (
        parse(&world.read(&enc("a"))),
        world.sh("age-keygen | age-keygen -y"),
    );
    file["sops"]["age"]
        .as_array_mut()
        .unwrap()
        .push(serde_json::json!({"recipient": planted, "enc": "junk"}));
    world.write(&enc("a"), file.to_string());
    world.put("a", 2, "ab");
    world.expect(0, "tgstate encrypt", &["lost access"]);
    assert!(
        !world.read(&enc("a")).contains(&planted)
            && !world
                .read(&enc("a"))
                .contains(file["lineage"].as_str().unwrap())
    );
}
