//! Seeded random tests.

use std::collections::{BTreeSet, HashMap};

use fastrand::Rng;
use serde_json::Value;

use crate::support::*;

fn pick<'a>(rng: &mut Rng, options: &[&'a str]) -> &'a str {
    options[rng.usize(..options.len())]
}

fn string(rng: &mut Rng) -> String {
    let pieces = [
        "a",
        "sops",
        ":",
        "é",
        "\\u00e9",
        "😀",
        "\\ud83d\\ude00",
        "<",
        "\\u003c",
        "\\n",
        "\\u0008",
        "\\b",
        "\\/",
        "\\\\",
        "\\\"",
        "\\u0000",
        "\u{2028}",
        "ENC[",
        "_unencrypted",
    ];
    format!(
        "\"{}\"",
        (0..rng.usize(..4))
            .map(|_| pick(rng, &pieces))
            .collect::<String>()
    )
}

fn value(rng: &mut Rng, depth: usize, irregular: bool) -> String {
    let gap = |rng: &mut Rng| {
        if irregular {
            pick(rng, &["", "", " ", "\n\t"])
        } else {
            ""
        }
    };
    let numbers = [
        "0",
        "-0",
        "0.0",
        "1.0",
        "1e3",
        "-1.5E-7",
        "9007199254740993",
        "18446744073709551617",
        "-9223372036854775808",
        "0.33333333333333333333333335",
        "1e-400",
    ];
    match rng.u8(..if depth > 4 { 3 } else { 5 }) {
        0 => string(rng),
        1 => pick(rng, &numbers).into(),
        2 => pick(rng, &["true", "false", "null"]).into(),
        3 => format!(
            "[{}]",
            (0..rng.usize(..5))
                .map(|_| value(rng, depth + 1, irregular) + gap(rng))
                .collect::<Vec<_>>()
                .join(",")
        ),
        _ => {
            let count = rng.usize(..5);
            let member = |index| {
                format!(
                    "\"{index}{}:{}{}",
                    &string(rng)[1..],
                    gap(rng),
                    value(rng, depth + 1, irregular)
                )
            };
            format!(
                "{{{}}}",
                (0..count).map(member).collect::<Vec<_>>().join(",")
            )
        }
    }
}

fn random_state(rng: &mut Rng, serial: usize) -> String {
    let irregular = rng.bool();
    let values: Vec<_> = (0..8).map(|_| value(rng, 0, irregular)).collect();
    format!(
        r#"{{"version":4,"serial":{serial},"lineage":"L","zeros":[0,-0,0.0],"extra":[{}],"resources":[]}}"#,
        values.join(",")
    )
}

fn rounded(value: Value) -> Value {
    match value {
        Value::Number(number) => (number.as_f64().unwrap() + 0.0).into(),
        Value::Array(items) => items.into_iter().map(rounded).collect(),
        Value::Object(members) => members
            .into_iter()
            .map(|(key, value)| (key, rounded(value)))
            .collect(),
        other => other,
    }
}

#[test]
fn any_state_round_trips_and_agrees_with_stock_sops() {
    let (count, mut rng) = rounds(40);
    let names: Vec<_> = (0..count).map(|index| format!("s{index}")).collect();
    let world = World::new(&names.iter().map(String::as_str).collect::<Vec<_>>(), &[]);
    let texts: Vec<_> = names
        .iter()
        .map(|name| (name, random_state(&mut rng, 2)))
        .collect();
    texts
        .iter()
        .for_each(|(name, text)| world.write(&plain(name), text));
    world.sh("tgstate encrypt --remove; tgstate decrypt");
    for (name, text) in &texts {
        assert_eq!(&world.read(&plain(name)), text);
        assert_eq!(rounded(parse(&world.sops(name))), rounded(parse(text)));
        world.put_with_sops(name, text);
    }
    assert!(
        world.json("decrypt")["stacks"]
            .as_array()
            .unwrap()
            .iter()
            .all(|stack| stack["outcome"] == "same")
    );
}

/// Two plaintexts under one nonce would show as two ciphertexts under it.
#[test]
fn no_nonce_is_used_for_two_plaintexts() {
    let (count, mut rng) = rounds(30);
    let world = World::new(&["a"], &[]);
    let (first, second) = (world.recipient(), world.sh("age-keygen | age-keygen -y"));
    let (mut seen, mut text, mut reused) = (HashMap::new(), random_state(&mut rng, 1), 0);
    let mut observe = || {
        let (file, mut in_file) = (world.read(&enc("a")), BTreeSet::new());
        for leaf in file.split("\"ENC[AES256_GCM,").skip(1) {
            let [data, nonce, tag] =
                [0, 1, 2].map(|field| leaf.split(',').nth(field).unwrap().to_owned());
            let earlier = seen.insert(nonce.clone(), (data.clone(), tag.clone()));
            reused += usize::from(earlier.is_some());
            assert!(
                earlier.is_none_or(|earlier| earlier == (data, tag)),
                "{nonce} was used again"
            );
            assert!(
                in_file.insert(nonce) || !file.contains("\"tgstate\""),
                "equal values look equal"
            );
        }
    };
    for serial in 2..count.min(300) + 2 {
        let kept = if rng.u8(..4) == 0 {
            random_state(&mut rng, 1)
        } else {
            text
        };
        text = kept.replacen(
            "\"extra\":[",
            &format!("\"extra\":[{},", value(&mut rng, 3, false)),
            1,
        );
        world.write(
            &plain("a"),
            text.replacen("\"serial\":1", &format!("\"serial\":{}", serial * 2), 1),
        );
        world.sh("tgstate encrypt");
        observe();
        match rng.u8(..4) {
            0 => drop(world.sh(&format!(
                "sops set --input-type json --output-type json {} '[\"serial\"]' {}; tgstate decrypt",
                enc("a"),
                serial * 2 + 1
            ))),
            1 => {
                world.rule(&format!(
                    "age: {first}{}",
                    if world.read(".sops.yaml").contains(&second) { String::new() } else { format!(",{second}") }
                ));
                world.sh(&format!("sops updatekeys -y --input-type json {}", enc("a")));
            }
            _ => {}
        }
        observe();
    }
    assert!(reused > 0, "unchanged values keep their ciphertext");
}

/// Two users apply, encrypt, pull and crash at random, and do only what tgstate tells them to.
#[test]
fn two_clones_never_lose_an_applied_resource() {
    let (steps, mut rng) = rounds(80);
    let first = World::new(&["a"], &[]);
    first.put("a", 1, "a");
    first.sh("tgstate encrypt --commit");
    let clones = [first.clone_as("second"), first];
    let mut applied = BTreeSet::from(['a']);
    let pull = "git commit -qam work || true; git pull -q --no-edit $PEER || { tgstate merge; git commit -q --no-edit; }";
    let mut kills = 0;
    for step in 0..steps as u32 {
        let index = rng.usize(..2);
        let world = clones[index].with("PEER", clones[1 - index].dir.display());
        let shaky = if rng.u8(..3) == 0 {
            world.with("TGSTATE_CRASH_AT", rng.u8(1..9))
        } else {
            world.clone()
        };
        let mut run = |command| {
            kills += usize::from(shaky.run(&format!("exec tgstate {command}")).code == -1)
        };
        match rng.u8(..6) {
            // An engine builds on whatever plaintext is there, stale or not.
            0 | 1 if world.exists(&plain("a")) => {
                let (old, letter) = (
                    digest(&world.read(&plain("a"))),
                    char::from_u32(0x4e00 + step).unwrap(),
                );
                let (serial, letters) = old.split_once(':').unwrap();
                world.put(
                    "a",
                    serial.parse::<u64>().unwrap() + rng.u64(1..4),
                    &format!("{letters}{letter}"),
                );
                applied.insert(letter);
            }
            0..=2 => run("decrypt"),
            3 => run(pick(&mut rng, &["encrypt", "encrypt --remove"])),
            4 => run("merge"),
            _ => drop(world.sh(pull)),
        }
    }
    assert!(kills > 0, "no command was killed");
    for index in [0, 1, 0] {
        clones[index]
            .with("PEER", clones[1 - index].dir.display())
            .sh(&format!(
                "tgstate merge; {pull}; tgstate merge; git commit -qam work || true; tgstate verify"
            ));
    }
    assert_eq!(
        digest(&clones[0].sops("a")).split_once(':').unwrap().1,
        String::from_iter(applied)
    );
}

fn mutate(rng: &mut Rng, text: &str) -> String {
    let pieces = [
        "\"",
        "\\",
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
        "=",
        "${",
        "%{",
        "~",
        "<<E\n",
        "\n",
        "é",
        "\\u",
        "\\ud800",
        "-",
        "9999999999999999999999",
        "'",
        "@",
        "/",
        "%",
        "null",
        "...",
    ];
    let mut chars: Vec<char> = text.chars().collect();
    for _ in 0..rng.usize(1..4) {
        let (at, from) = (rng.usize(..chars.len()), rng.usize(..chars.len()));
        let insert: Vec<char> = if rng.bool() {
            pick(rng, &pieces).chars().collect()
        } else {
            chars[from..]
                .iter()
                .take(rng.usize(..12))
                .copied()
                .collect()
        };
        chars.splice(at..chars.len().min(at + rng.usize(..6)), insert);
    }
    chars.into_iter().collect()
}

/// A panic exits with 101, and a stack overflow with a signal.
#[test]
fn mutated_input_is_read_right_or_refused() {
    let (count, mut rng) = rounds(40);
    let count = count / 20;
    let names: Vec<_> = (0..100).map(|index| format!("s{index}")).collect();
    let world = World::new(&names.iter().map(String::as_str).collect::<Vec<_>>(), &[]);
    let text = random_state(&mut rng, 2);
    world.write(&plain("s0"), &text);
    world.sh("tgstate encrypt s0 --remove; cp -r stacks ../stacks; mkdir ../bin; ln -s $(command -v tgstate) ../bin");
    let sealed = world.read(&enc("s0"));
    let config = r#"locals {
  a = { for k, v in { x = 1 } : k => "${v}-%{if v > 0~} y %{endif}" }
  b = try(regex("(a)b", "ab")[0], format("%s%d", basename("/a/b"), 7 % 2), element(slice(split("/", "a/b"), 0, 1), 3))
}
remote_state {
  backend = "pg"
  config = { schema_name = "${local.a.x}${replace(local.b, "/a/", "$0")}${dirname(path_relative_to_include())}", conn_str = "CONN" }
}
"#;
    let conn_strs = [
        "postgres://u:p%40@h:1/db?host=/nowhere&sslmode=disable",
        "user='a \\' b' port = 1 host=/nowhere",
    ];
    for _ in 0..count {
        world.sh("rm -rf state .git/tgstate; cp -r ../stacks .");
        names
            .iter()
            .for_each(|name| world.write(&enc(name), mutate(&mut rng, &sealed)));
        assert!([0, 1].contains(&world.run("tgstate decrypt").code));
        names
            .iter()
            .filter(|name| world.exists(&plain(name)))
            .for_each(|name| {
                assert_eq!(
                    rounded(parse(&world.read(&plain(name)))),
                    rounded(parse(&text))
                )
            });
        names
            .iter()
            .for_each(|name| world.write(&plain(name), mutate(&mut rng, &text)));
        assert!(
            [0, 1, 3].contains(
                &world
                    .run("find state -name '*.enc' -delete; tgstate encrypt")
                    .code
            )
        );
        names.iter().for_each(|name| {
            world.write(
                &format!("stacks/{name}/terragrunt.hcl"),
                mutate(&mut rng, config),
            )
        });
        assert!([0, 1].contains(&world.run("PATH=$PWD/../bin tgstate list").code));
        for name in &names {
            let conn_str = Value::from(mutate(&mut rng, conn_strs[name.len() % 2]))
                .to_string()
                .replace("${", "$${")
                .replace("%{", "%%{");
            world.write(
                &format!("stacks/{name}/terragrunt.hcl"),
                config.replace("\"CONN\"", &conn_str),
            );
        }
        // With the tables' names refused, the strings are parsed and no connection is tried.
        assert_eq!(
            world
                .run("sed -i 's/schema_name = \"/&pg_/' stacks/*/terragrunt.hcl; PATH=$PWD/../bin tgstate migrate")
                .code,
            1
        );
    }
    println!("{} mutated inputs", count * 4 * names.len());
}
