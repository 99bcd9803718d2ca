//! Kills each writing command at each of its steps, and at random moments.

use std::time::Instant;

use crate::support::*;

struct Case {
    command: &'static str,
    tier0: bool,
    prepare: fn(&World),
    /// The states that must exist whole at every instant.
    precious: &'static [&'static str],
    /// What is stored once the command is done.
    result: &'static str,
}

fn encrypted(world: &World, serial: u64, letters: &str) {
    world.put("a", serial, letters);
    world.sh("tgstate encrypt");
}

fn migrated(world: &World) {
    world.put("a", 2, "a");
    world.sh("tgstate migrate");
}

/// A colleague's version is in the encrypted file, and the plaintext is still at serial 1.
fn pulled(world: &World) {
    encrypted(world, 1, "a");
    world.commit();
    let other = world.clone_as("other");
    other.sh("tgstate decrypt");
    encrypted(&other, 2, "b");
    world.sh(&format!("cp ../other/{0} {0}", enc("a")));
}

const CASES: [Case; 13] = [
    Case {
        command: "encrypt",
        tier0: true,
        prepare: |w| drop(w.put("a", 1, "a")),
        precious: &["1:a"],
        result: "1:a",
    },
    Case {
        command: "encrypt --remove",
        tier0: true,
        prepare: |w| {
            encrypted(w, 1, "a");
            w.write(&(plain("a") + ".backup"), state("L", 2, "b"));
            w.put("a", 3, "c");
        },
        precious: &["1:a", "2:b", "3:c"],
        result: "3:c",
    },
    Case {
        command: "decrypt",
        tier0: true,
        prepare: pulled,
        precious: &["1:a", "2:b"],
        result: "2:b",
    },
    Case {
        command: "rekey",
        tier0: true,
        prepare: |w| encrypted(w, 1, "a"),
        precious: &["1:a"],
        result: "1:a",
    },
    Case {
        command: "merge",
        tier0: true,
        prepare: |w| {
            pulled(w);
            w.put("a", 3, "ac");
        },
        precious: &["2:b", "3:ac"],
        result: "4:bc",
    },
    Case {
        command: "run -- dd status=none conv=notrunc if=../new of=state/stacks/a/terraform.tfstate",
        tier0: true,
        prepare: |w| {
            encrypted(w, 1, "a");
            w.write("../new", state("L", 2, "b"));
            w.sh("tgstate encrypt --remove");
        },
        precious: &["1:a"],
        result: "2:b",
    },
    Case {
        command: "restore a --from ../old --accept behind",
        tier0: true,
        prepare: |w| {
            encrypted(w, 5, "ab");
            w.write("../old", state("L", 2, "a"));
        },
        precious: &["5:ab"],
        result: "6:a",
    },
    Case {
        command: "migrate",
        tier0: false,
        prepare: |w| {
            w.put("a", 3, "ab");
            w.put_with_sops("a", &state("L", 2, "a"));
        },
        precious: &["2:a", "3:ab"],
        result: "3:ab",
    },
    Case {
        command: "migrate a",
        tier0: false,
        prepare: |w| {
            migrated(w);
            w.tier0(&["a"]);
        },
        precious: &["2:a"],
        result: "2:a",
    },
    Case {
        command: "migrate a --from stacks/old",
        tier0: false,
        prepare: |w| {
            w.put("old", 2, "a");
            w.sh("mv stacks/a stacks/old; tgstate migrate; mv stacks/old stacks/a");
        },
        precious: &["2:a"],
        result: "2:a",
    },
    Case {
        command: "restore --from errored",
        tier0: false,
        prepare: |w| {
            migrated(w);
            w.write("stacks/a/errored.tfstate", state("L", 3, "ab"));
        },
        precious: &["2:a", "3:ab"],
        result: "3:ab",
    },
    Case {
        command: "backup --to backup",
        tier0: false,
        prepare: |w| {
            migrated(w);
            w.sh("tgstate backup --to backup");
            w.set_row("a", &state("L", 3, "b"));
        },
        precious: &["2:a", "3:b"],
        result: "3:b",
    },
    Case {
        command: "retire stacks/old",
        tier0: false,
        prepare: |w| {
            w.put("old", 7, "z");
            w.sh("cp -r stacks/a stacks/old");
            migrated(w);
            w.sh("rm -r stacks/old");
        },
        precious: &["2:a", "7:z"],
        result: "2:a",
    },
];

/// A case set up once, which can be put back as it was.
struct Trial(World, &'static Case);

impl Trial {
    fn new(case: &'static Case) -> Self {
        let world = if case.tier0 {
            World::new(&["a"], &[])
        } else {
            World::new(&[], &["a"])
        }
        .database();
        (case.prepare)(&world);
        world.sh("cp -a . ../start");
        world.sql("CREATE TABLE start (nspname name, name text, data text, taken bool)");
        world.sql(&Self::for_each_table(
            "'INSERT INTO start SELECT %1$L, name, data FROM %1$I.states'",
        ));
        Self(world, case)
    }

    fn for_each_table(statement: &str) -> String {
        format!(
            "DO $$ DECLARE s name; BEGIN FOR s IN SELECT schemaname FROM pg_tables WHERE tablename = 'states' LOOP EXECUTE format({statement}, s); END LOOP; END $$"
        )
    }

    fn reset(&self) {
        let statement = "CASE WHEN s IN (SELECT nspname FROM start) THEN 'DROP TABLE IF EXISTS %1$I.states_tgstate_history; DELETE FROM %1$I.states; \
            INSERT INTO %1$I.states (name, data) SELECT name, data FROM start WHERE nspname = %1$L' ELSE 'DROP SCHEMA %1$I CASCADE' END";
        if !self.1.tier0 {
            self.0.sql(&Self::for_each_table(statement));
        }
        self.0.sh("find . -mindepth 1 -delete; cp -a ../start/. .");
    }

    /// Kills a command at each of its steps in turn, and returns their number.
    fn kill_at_each_step(&self, command: &str, after_kill: impl Fn(usize)) -> usize {
        let script = format!("exec tgstate {command}");
        let mut kills = 0;
        while self.0.with("TGSTATE_CRASH_AT", kills + 1).run(&script).code == -1 {
            kills += 1;
            after_kill(kills);
            self.reset();
        }
        assert!(kills >= 2, "`{command}` was killed {kills} times");
        kills
    }

    /// The states that exist whole, in the work tree, the kept copies and the rows.
    fn whole(&self) -> Vec<String> {
        let world = &self.0;
        let rows = if self.1.tier0 {
            ":"
        } else {
            "for s in a old; do psql -At \"$ADMIN\" -c \"SELECT data FROM $s.states\" 2>/dev/null || true; done"
        };
        let plain = world.sh(&format!(
            "find . -name '*.tfstate' -exec cat {{}} + -o -name '*.backup' -exec cat {{}} +; {rows}"
        ));
        // The summary is printed only for a file that decrypts whole.
        let sealed = world.sh("find . -name '*.tfstate.enc' -exec tgstate textconv {} ';'");
        assert!(!sealed.contains("unreadable"), "{sealed}");
        let summary = |text: &str| {
            let mut names: Vec<_> = text
                .lines()
                .filter_map(|line| line.strip_prefix("terraform_data.")?.split(' ').next())
                .collect();
            names.sort();
            format!("{}:{}", text.lines().next().unwrap(), names.concat())
        };
        plain
            .lines()
            .filter(|line| !line.is_empty())
            .map(digest)
            .chain(sealed.split("\nserial ").skip(1).map(summary))
            .collect()
    }

    fn check(&self, moment: &str) {
        let Self(world, case) = self;
        let whole = self.whole();
        let context = format!("`{}` killed {moment}", case.command);
        assert!(
            case.precious
                .iter()
                .all(|state| whole.iter().any(|found| found == state)),
            "{context}: only {whole:?}"
        );
        let rerun = world.run(&format!(
            "tgstate {}",
            case.command.replace(" -- ", " --lock-timeout 20s -- ")
        ));
        assert_eq!(rerun.code, 0, "{context}: {}", rerun.err);
        let (whole, report) = (self.whole(), world.json("verify"));
        assert!(
            case.precious
                .iter()
                .chain([&case.result])
                .all(|state| whole.iter().any(|found| found == state)),
            "{context}: then {whole:?}"
        );
        let stack = &report["stacks"][0];
        assert!(
            stack["outcome"] == "ok"
                && report.get("errors").is_none()
                && case.result.starts_with(&format!("{}:", stack["serial"])),
            "{context}: {report}"
        );
        assert!(
            world.read(".tgstate.ledger.yaml").contains("stacks/a:"),
            "{context}"
        );
        assert_eq!(
            world.sh("find . -name '*tgstate-tmp' -o -name '*.lock.info' -o -name '*.next'"),
            "",
            "{context}"
        );
        assert!(
            world.json("status")["stacks"][0].get("locked_by").is_none(),
            "{context}"
        );
    }
}

#[test]
fn a_kill_at_every_step_loses_nothing() {
    let mut kills = 0;
    for case in &CASES {
        let trial = Trial::new(case);
        kills +=
            trial.kill_at_each_step(case.command, |step| trial.check(&format!("at step {step}")));
    }
    println!("{kills} kills at steps");
}

#[test]
fn a_kill_at_a_random_moment_loses_nothing() {
    let (kills, mut rng) = rounds(26);
    for case in &CASES {
        let trial = Trial::new(case);
        let start = || trial.0.spawn(&format!("exec tgstate {}", case.command));
        let began = Instant::now();
        assert_eq!(code(start()), 0);
        let (mut span, mut landed) = (began.elapsed(), 0);
        while landed < kills.div_ceil(CASES.len()) {
            trial.reset();
            let (mut child, delay) = (start(), span.mul_f64(rng.f64()));
            std::thread::sleep(delay);
            child.kill().unwrap();
            if code(child) == -1 {
                landed += 1
            } else {
                span = span.mul_f64(0.97)
            }
            trial.check(&format!("after {delay:?}"));
        }
    }
    println!(
        "{} kills at random moments",
        kills.next_multiple_of(CASES.len())
    );
}

/// Whether or not the plaintext was replaced, an apply on top of it is judged by what it really descends from.
#[test]
fn a_kill_around_the_base_neither_invents_nor_hides_a_fork() {
    let trial = Trial::new(&CASES[2]);
    let world = &trial.0;
    trial.kill_at_each_step("decrypt", |step| {
        let replaced = digest(&world.read(&plain("a"))) == "2:b";
        world.put("a", 9, "bz");
        assert_eq!(
            world.run("tgstate encrypt").code,
            if replaced { 0 } else { 3 },
            "step {step}"
        );
    });
    let trial = Trial::new(&CASES[1]);
    trial.kill_at_each_step("encrypt", |_| encrypted(&trial.0, 9, "z"));
}
