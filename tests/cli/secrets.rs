//! Markers in the state, the password, the token and the key must turn up nowhere else.

use crate::support::*;

#[test]
fn no_marker_leaks_from_any_command_or_failure() {
    let world = World::new(&["zero"], &["one"]).database().vault();
    let password = world.env["PGPASSWORD"].clone();
    let token = world.sh("vault token create -id=token-MARKER-$NAME -field=token");
    let key = world.sh("grep AGE- ~/.config/sops/age/keys.txt");
    world.sh("vault secrets enable -path=transit-$NAME transit; vault kv put secret/$NAME/db username=$NAME password=$PGPASSWORD");
    let settings = "postgres:\n  url: postgres://127.0.0.1:PORT/NAME?sslmode=disable\n  vault_credentials: secret/NAME/db\nvault:\n  transit_key: transit-NAME/keys/{name}\n  lock: secret/NAME/{name}\n";
    world.write(
        ".tgstate.yaml",
        settings
            .replace("NAME", &world.name)
            .replace("PORT", &POSTGRES.port.to_string()),
    );
    // Every program that tgstate starts logs its arguments.
    for program in ["git", "terragrunt", "child"] {
        let real = if program == "child" {
            "true".into()
        } else {
            world.sh(&format!("command -v {program}"))
        };
        world.write(
            &format!("../home/bin/{program}"),
            format!("#!/bin/sh\necho \"$@\" >>~/arguments\nexec {real} \"$@\"\n"),
        );
    }
    world.sh("chmod +x ~/bin/*");
    let conn_str = world.env["PG_CONN_STR"].clone();
    let user = world
        .without("PG_CONN_STR")
        .without("PGPASSWORD")
        .with("VAULT_TOKEN", token)
        .with(
            "PATH",
            format!("{}/bin:{}", world.home.display(), world.env["PATH"]),
        );
    let commands = [
        "init",
        "list",
        "status",
        "diff",
        "encrypt --commit",
        "decrypt",
        "merge",
        "rekey",
        "migrate --commit",
        "verify",
        "verify --record",
        "verify --staged",
        "verify --against HEAD",
        "run -- child",
        "bootstrap",
        "doctor",
        "history",
        "history --enable",
        "backup --to ../backup",
        "restore --from ../backup",
        "unlock zero one --yes",
        "retire stacks/none",
        "textconv state/stacks/zero/terraform.tfstate.enc",
        "encrypt --remove",
    ];
    let run_all = |user: &World| {
        let said = user.run(
            &commands
                .map(|command| {
                    format!("tgstate -v {command} || true; tgstate --json {command} || true")
                })
                .join("\n"),
        );
        let said = said.out + &said.err;
        assert!(
            said.contains("stacks/zero")
                && !said.contains("MARKER")
                && !said.contains(&key[16..])
                && !said.contains("panicked"),
            "{said}"
        );
    };
    for stack in ["zero", "one"] {
        world.put(stack, 2, "ab");
    }
    run_all(&user);
    user.sh("tgstate verify");
    assert_eq!(
        world.run("grep -rl -e MARKER . ../tmp ../backup ~/arguments; git log -p --no-textconv | grep MARKER").out,
        ""
    );

    for broken in [
        user.with("PG_CONN_STR", conn_str.replace('@', ":wrong-MARKER@")),
        user.with("PG_CONN_STR", conn_str.replace('@', ":a/MARKER@")),
        user.with("PG_CONN_STR", conn_str.replace('@', ":1?MARKER@")),
        user.with(
            "PG_CONN_STR",
            format!("host=127.0.0.1 port=1 password='{password}"),
        ),
        user.with(
            "PG_CONN_STR",
            "host=127.0.0.1 port=1 password=two MARKER=x y",
        ),
        user.with("VAULT_TOKEN", "bad-MARKER")
            .keyless()
            .with("SOPS_AGE_KEY", "AGE-SECRET-KEY-1MARKER")
            .with("SOPS_AGE_KEY_FILE", &key),
        user.with(
            "VAULT_ADDR",
            format!(
                "http://u:MARKER@127.0.0.1:{}",
                http_mock(|_| "200 OK\r\n\r\n{\"data\": \"MARKER".into())
            ),
        ),
    ] {
        run_all(&broken.with("VAULT_MAX_RETRIES", 0));
    }
    let sealed = world.read(&enc("zero"));
    world.write(&enc("zero"), sealed.replace("type:str", "type:int"));
    world.write(
        &plain("zero"),
        state("zero", 9, "a").replace("\"MARKER-a\"", "MARKER"),
    );
    world.write(
        &plain("one"),
        state("X", 1, "z").replace("\"serial\":1", "\"serial\":\"MARKER\""),
    );
    world.rule(&format!("age: {key}"));
    run_all(&user);
}
