//! Files as people save them, odd names, and input past the limits.

use crate::support::*;

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect()
}

#[test]
fn crlf_a_bom_and_utf16_give_the_same_result() {
    let saves: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.replace('\n', "\r\n").into(),
        |text| format!("\u{feff}{text}").into(),
        utf16,
    ];
    for save in saves {
        let world = World::new(&["zero"], &["one"]).database();
        let text =
            |stack| serde_json::to_string_pretty(&parse(&state(stack, 2, "aé"))).unwrap() + "\n";
        let resave = |files: &[&str]| {
            files
                .iter()
                .for_each(|file| world.write(file, save(&world.read(file))))
        };
        for stack in ["zero", "one"] {
            world.write(&plain(stack), text(stack));
        }
        world.write(".tgstate.yaml", "encryption:\n  key_max_age: 7d\n");
        resave(&[
            &plain("zero"),
            &plain("one"),
            "root.hcl",
            "stacks/one/terragrunt.hcl",
            ".sops.yaml",
            ".tgstate.yaml",
            "../home/.config/sops/age/keys.txt",
        ]);
        world.sh("tgstate encrypt --remove; tgstate migrate");
        resave(&[&enc("zero"), ".tgstate.ledger.yaml"]);
        world.refuses(0, "tgstate verify; tgstate encrypt", &[]);
        world.sh("tgstate decrypt");
        assert_eq!(
            [world.read(&plain("zero")), world.row("one")],
            [text("zero"), text("one")]
        );
    }
}

#[test]
fn a_file_locked_by_git_crypt_is_named() {
    let world = World::new(&["a"], &[]);
    world.write(&plain("a"), b"\0GITCRYPT\0\xff\x01");
    world.refuses(1, "tgstate encrypt", &["git-crypt unlock"]);
}

#[test]
fn odd_names_stay_text() {
    let names = [
        "two words",
        "it's \"q\"",
        "-dash",
        "größe",
        "a;b$(c)*",
        "x'); DROP TABLE t; --",
    ];
    let world = World::new(&names, &[]).database();
    world.sh("sed -i 's/tier0 = .*/tier0 = get_env(\"MOVED\", \"\") == \"\" ? [local.name] : []/' root.hcl");
    for name in names {
        world.put(name, 2, "a");
    }
    world.sh("tgstate encrypt --remove --commit -- 'two words' -dash; tgstate encrypt --commit; tgstate verify");
    assert_eq!(
        world.sh("git ls-files -z state | tr -cd '\\0' | wc -c"),
        "6"
    );
    let moved = world.with("MOVED", 1);
    moved.sh(
        "tgstate migrate --commit; tgstate history --enable; tgstate verify --against HEAD^; tgstate backup --to ../b",
    );
    for name in names {
        let table = format!("\"{}\".states", name.replace('"', "\"\""));
        assert_eq!(
            digest(&moved.sql(&format!("DELETE FROM {table} RETURNING data"))),
            "2:a"
        );
        let hint = moved.with("N", name).json("verify -- \"$N\"")["stacks"][0]["error"]["hint"]
            .as_str()
            .unwrap()
            .to_owned();
        moved.sh(&hint.split('`').nth(1).unwrap().replace("BACKUP", "../b"));
    }
    assert_eq!(
        moved.sh("tgstate -q verify; tgstate history | grep -c '^git-'"),
        "6"
    );
    moved.expect(
        1,
        " tgstate migrate --workspace ../x",
        &["not a workspace name"],
    );
}

#[test]
fn input_past_a_limit_is_refused_under_a_memory_cap() {
    let doubling = |first: &str, next: fn(usize) -> String| {
        format!(
            "locals {{\n  l0 = {first}\n{}}}\n",
            (1..=60).map(next).collect::<String>()
        )
    };
    let uses = |locals: String| {
        locals
            + "remote_state {\n  backend = \"pg\"\n  config = { schema_name = length(local.l60) }\n}\n"
    };
    let laughs = (1..30)
        .map(|n| {
            format!(
                "k{n}: &k{n} [{}]\n",
                vec![format!("*k{}", n - 1); 9].join(",")
            )
        })
        .collect::<String>();
    let config = "stacks/a/terragrunt.hcl";
    for (file, content, word) in [
        (
            plain("a"),
            state("L", 1, "a").replace("null", &("[".repeat(300) + &"]".repeat(300))),
            "256",
        ),
        (plain("a"), "[".repeat(1 << 20), "not a Terraform"),
        (
            config.into(),
            uses("locals {\n  l60 = local.x\n  x = local.l60\n}\n".into()),
            "cycle",
        ),
        (
            config.into(),
            uses(doubling("\"ab\"", |n| {
                format!("  l{n} = \"${{local.l{0}}}${{local.l{0}}}\"\n", n - 1)
            })),
            "limit",
        ),
        (
            config.into(),
            uses(doubling("[1]", |n| {
                format!(
                    "  l{n} = [for x in local.l{0} : [local.l{0}, local.l{0}]]\n",
                    n - 1
                )
            })),
            "limit",
        ),
        (
            config.into(),
            uses(
                "locals {\n  l60 = read_terragrunt_config(\"terragrunt.hcl\").locals.l60\n}\n"
                    .into(),
            ),
            "cycle",
        ),
        (
            config.into(),
            uses(format!(
                "locals {{\n  l60 = {}1{}\n}}\n",
                "[".repeat(50_000),
                "]".repeat(50_000)
            )),
            "limit",
        ),
        (
            config.into(),
            uses(format!(
                "locals {{\n  l60 = 1{}\n}}\n",
                " + 1".repeat(200_000)
            )),
            "limit",
        ),
        (
            config.into(),
            uses(format!(
                "locals {{\n  l60 = 1{}\n}}\n",
                " == 1".repeat(15_000)
            )),
            "limit",
        ),
        (
            config.into(),
            uses(format!(
                "locals {{\n  l60 = {}true\n}}\n",
                "!".repeat(15_000)
            )),
            "limit",
        ),
        (
            ".sops.yaml".into(),
            format!("k0: &k0 [lol]\n{laughs}"),
            "limit",
        ),
        (
            ".tgstate.yaml".into(),
            format!(
                "exclude: [&a {}{}]\n",
                "x".repeat(100_000),
                ",*a".repeat(100_000)
            ),
            "limit",
        ),
        (".tgstate.yaml".into(), "[".repeat(1 << 20), "limit"),
    ] {
        let world = World::new(&["a"], &[]);
        world.put("a", 1, "a");
        world.write(&file, content);
        world.refuses(1, "ulimit -v 2000000; timeout 20 tgstate encrypt", &[word]);
    }
    let world = World::new(&["a"], &[]);
    world.expect(
        1,
        &format!(
            "mkdir -p state/stacks/a; truncate -s 1025M {}; ulimit -v 500000; tgstate encrypt",
            plain("a")
        ),
        &["1 GiB"],
    );
}
