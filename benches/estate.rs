//! Times tgstate and its peers as whole processes, on generated estates, and prints Markdown tables.
//!
//! Each figure is the median of several runs, each after a set-up that is not timed and a `sync`. Memory is the peak of
//! the largest process, from GNU time.

#![allow(
    dead_code,
    clippy::disallowed_methods,
    clippy::print_stdout,
    reason = "shares the tests' support, and prints"
)]

#[path = "../tests/cli/support/estate.rs"]
mod estate;
#[path = "../tests/cli/support/servers.rs"]
mod servers;
#[path = "../tests/cli/support/world.rs"]
mod world;

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use fastrand::Rng;
use servers::{After, Server, relay};
use world::{World, enc, plain};

const FORGET: &str = "rm -rf .git/tgstate .tgstate.ledger.yaml";
const NO_ENC: &str = "rm -rf .git/tgstate .tgstate.ledger.yaml; find state -name '*.enc' -delete";
const NO_PLAIN: &str = "rm -rf .git/tgstate; find state -name '*.tfstate' -delete";
/// The values in a state of 470 MB.
const HUGE: usize = 2_560_000;
/// Changes one value in place, and raises the serial. Outside the gate it finds no plaintext, and works on a spare one.
const BUSY_ENGINE: &str = r#"#!/bin/bash
test -e "$STATE" || STATE=~/spare
next=${EPOCHREALTIME/./}
sed "0,/\"serial\": [0-9]*/s//\"serial\": $next/; 0,/\"schema_version\": [0-9]*/s//\"schema_version\": $next/" "$STATE" >~/next
cat ~/next >"$STATE"
"#;
const CALLS: f64 = 20.0;
const SOPS: &str = "sops --input-type json --output-type json";
const EMPTY_DATABASE: &str = "psql -q \"${ADMIN%/*}/postgres\" -c \"DROP DATABASE $NAME (FORCE)\" -c \"CREATE DATABASE $NAME OWNER $NAME\" -c CHECKPOINT";

#[derive(Clone, Copy)]
struct Figure {
    seconds: f64,
    megabytes: f64,
}

impl std::fmt::Display for Figure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.1} ms, {:.0} MB", self.seconds * 1e3, self.megabytes)
    }
}

/// A command of plain words is started directly; any other through bash.
fn time(world: &World, setup: &str, line: &str) -> Figure {
    let direct: Vec<_> = if line.contains(['|', '>', '$', '\'']) {
        vec!["bash", "-eo", "pipefail", "-c", line]
    } else {
        line.split(' ').collect()
    };
    let run = |words: &[&str]| {
        world.sh(&format!("{setup}\nsync"));
        let mut command = std::process::Command::new(words[0]);
        command
            .args(&words[1..])
            .current_dir(&world.dir)
            .env_clear()
            .envs(&world.env);
        let (start, output) = (Instant::now(), command.output().unwrap());
        assert!(
            output.status.success(),
            "{line}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        start.elapsed().as_secs_f64()
    };
    let first = run(&[&["/usr/bin/time", "-f", "%M", "-o", "../peak"], &direct[..]].concat());
    let runs = if first < 0.1 {
        11
    } else if first < 1.0 {
        5
    } else if first < 3.0 {
        3
    } else {
        1
    };
    let mut times: Vec<_> = (0..runs).map(|_| run(&direct)).collect();
    times.sort_by(f64::total_cmp);
    Figure {
        seconds: times[runs / 2],
        megabytes: world.read("../peak").trim().parse::<f64>().unwrap() / 1e3,
    }
}

fn heading(columns: &[&str]) {
    println!(
        "\n| {} |\n|{}",
        columns.join(" | "),
        "---|".repeat(columns.len())
    );
}

fn compare(work: &str, ours: Figure, peer: &str, theirs: Figure) {
    println!(
        "| {work} | {ours} | {peer} | {theirs} | {:.1}x |",
        theirs.seconds / ours.seconds
    );
}

struct Bench {
    rng: Rng,
    postgres: Server,
    vault: Server,
    has_rops: bool,
}

impl Bench {
    /// Tier 0 stacks with plaintexts of these sizes, and two recipients.
    fn estate(&mut self, sizes: &[usize], instances: Option<usize>) -> World {
        let names: Vec<_> = (0..sizes.len()).map(|index| format!("s{index}")).collect();
        let world = World::new(&[], &names.iter().map(String::as_str).collect::<Vec<_>>());
        // As in a real monorepo, the root lists a few names.
        world.tier0(&["infra", "platform", "vault"]);
        world.sh("cp root.hcl ../tier1.hcl; sed -i 's/contains(local.tier0/!&/' root.hcl; echo '*.tfstate*\n!*.enc' >> .gitignore");
        let recipients = format!(
            "{},{}",
            world.recipient(),
            world.sh("age-keygen 2>/dev/null | age-keygen -y")
        );
        world.rule(&format!("age: {recipients}"));
        names.iter().zip(sizes).for_each(|(name, values)| {
            world.write(
                &plain(name),
                estate::state(&mut self.rng, *values, instances),
            )
        });
        world.commit();
        let rops_recipients = recipients
            .split(',')
            .map(|recipient| format!("--age {recipient}"))
            .collect::<Vec<_>>()
            .join(" ");
        world
            .with(
                "ROPS_AGE",
                world.sh("grep AGE- ~/.config/sops/age/keys.txt"),
            )
            .with("TO", rops_recipients)
    }

    /// Encrypts and commits the estate, and puts its stacks in Tier 1. Returns the set-up for a migration too.
    fn tier1(&self, world: &World, port: u16, settings: &str) -> (World, String) {
        let world = world
            .database_on(&self.postgres)
            .vault_on(&self.vault)
            .vault_credentials(port, settings);
        world.sh(&format!("vault secrets enable -path=transit-$NAME transit; {NO_ENC}; tgstate -q encrypt --remove; cp ../tier1.hcl root.hcl"));
        world.commit();
        (
            world,
            format!("{FORGET}; git checkout -q .; {EMPTY_DATABASE}"),
        )
    }

    fn files(&self, world: &World, work: &str, stack: &str, files: &str, with_sops: bool) {
        let each = |line: &str| {
            if files.contains('*') {
                format!("ls {files} | xargs -P2 -I@ sh -c \"{line}\"")
            } else {
                line.replace('@', files)
            }
        };
        let mut peers = Vec::new();
        if with_sops {
            peers.push((
                "sops",
                [
                    format!("{SOPS} --output @.peer -e @"),
                    format!("{SOPS} --output @.out -d @.peer"),
                ],
            ));
        }
        if self.has_rops {
            peers.push((
                "rops",
                [
                    "rops encrypt -f json $TO <@ >@.peer".into(),
                    "rops decrypt -f json <@.peer >@.out".into(),
                ],
            ));
        }
        let only = |setup: &str| {
            if stack.is_empty() {
                setup.into()
            } else {
                setup
                    .replace("find state", &format!("find state/stacks/{stack}"))
                    .replace(FORGET, ":")
            }
        };
        let ours = [("encrypt", NO_ENC), ("decrypt", NO_PLAIN)].map(|(verb, setup)| {
            time(
                world,
                &only(setup),
                format!("tgstate -q {verb} {stack}").trim(),
            )
        });
        for (peer, lines) in peers {
            for ((verb, ours), line) in ["encrypt", "decrypt"].iter().zip(ours).zip(lines) {
                compare(
                    &format!("`{verb}`: {work}"),
                    ours,
                    peer,
                    time(world, "", &each(&line)),
                );
            }
        }
        world.sh("find state -name '*.peer' -delete -o -name '*.out' -delete");
    }

    fn peers(&mut self) {
        let world = self.estate(&estate::sizes(105), None);
        heading(&["Work", "tgstate", "Peer", "Its figures", "Ratio"]);
        let megabytes = |world: &World| {
            world
                .sh("cat state/stacks/*/terraform.tfstate | wc -c")
                .parse::<f64>()
                .unwrap()
                / 1e6
        };
        self.files(
            &world,
            &format!("105 states, {:.0} MB", megabytes(&world)),
            "",
            "state/stacks/*/terraform.tfstate",
            true,
        );
        self.files(&world, "one median state", "s52", &plain("s52"), true);
        let large = self.estate(&[290_000], None);
        self.files(
            &large,
            &format!("one state of {:.0} MB", megabytes(&large)),
            "",
            &plain("s0"),
            false,
        );

        let (world, reset) = self.tier1(&world, self.postgres.port, "");
        let login = "export PGPASSWORD=$(vault read -field=password db-$NAME/static-creds/tf) PGUSER=$NAME PGDATABASE=$NAME PGHOST=127.0.0.1";
        let each = |script: &str| {
            format!(
                "{login} PGPORT={}; ls stacks | xargs -P2 -n1 bash -e ../{script}",
                self.postgres.port
            )
        };
        let decrypt = format!("{SOPS} -d state/stacks/$1/terraform.tfstate.enc");
        let table = "CREATE SCHEMA $1; CREATE TABLE $1.states (id bigint NOT NULL DEFAULT nextval('public.global_states_id_seq') PRIMARY KEY, \
            name text UNIQUE, data text); CREATE UNIQUE INDEX states_by_name ON $1.states (name); INSERT INTO $1.states (name, data) VALUES ('default', \\$json\\$";
        world.write(
            "../load",
            format!(
                "{{ echo \"{table}\"; {decrypt}; echo '$json$);'; }} | psql -q1 -v ON_ERROR_STOP=1"
            ),
        );
        world.write("../check", format!("git show HEAD:state/stacks/$1/terraform.tfstate.enc | {SOPS} -d /dev/stdin | sha256sum; psql -Atc \"SELECT data FROM $1.states\" | sha256sum"));
        let sequence = format!(
            "{reset}; psql -q \"$ADMIN\" -c \"SET ROLE $NAME\" -c 'CREATE SEQUENCE global_states_id_seq'"
        );
        let theirs = time(&world, &sequence, &each("load"));
        compare(
            "`migrate`: 105 states",
            time(&world, &reset, "tgstate -q migrate"),
            "sops into psql",
            theirs,
        );
        compare(
            "`verify --against HEAD`",
            time(&world, "", "tgstate -q verify --against HEAD"),
            "sops and psql",
            time(&world, "", &each("check")),
        );
        compare(
            "`list`: 105 stacks",
            time(&world, "", "tgstate list"),
            "terragrunt render",
            time(&world, "", "terragrunt render --all --json"),
        );
        let read = "vault read -format=json db-$NAME/static-creds/tf | jq -r .data.password";
        let in_stack = world.at("stacks/s52");
        in_stack.sh("ln -s ../../peak ../peak");
        compare(
            "`run -- true`: Tier 1",
            time(&in_stack, "", "tgstate run -- true"),
            "vault into jq",
            time(&world, "", read),
        );
    }

    /// Every other command on one estate.
    fn commands(
        &mut self,
        sizes: &[usize],
        instances: Option<usize>,
    ) -> Vec<(&'static str, Figure)> {
        let world = self.estate(sizes, instances);
        let mut figures = Vec::new();
        let mut add = |name, world: &World, setup: &str, line: &str| {
            figures.push((name, time(world, setup, line)))
        };
        add("encrypt", &world, NO_ENC, "tgstate -q encrypt");
        add("decrypt", &world, NO_PLAIN, "tgstate -q decrypt");
        add("status, Tier 0", &world, "", "tgstate status");
        add(
            "rekey",
            &world,
            "rm -rf .git/tgstate/kept-v1",
            "tgstate -q rekey",
        );
        // What follows commits the estate several times, which for one huge file would time git for many minutes.
        if sizes == [HUGE / 10] || sizes == [HUGE] {
            world.sh("rm -rf .git/tgstate state/stacks/*/*.tfstate; cp ../tier1.hcl root.hcl");
            let world = world.database_on(&self.postgres).vault_on(&self.vault);
            add(
                "migrate --keep-source",
                &world,
                &format!("{FORGET}; {EMPTY_DATABASE}"),
                "tgstate -q migrate --keep-source",
            );
            add(
                "backup",
                &world,
                "rm -rf ../backup",
                "tgstate -q backup --to ../backup",
            );
            add(
                "restore",
                &world,
                EMPTY_DATABASE,
                "tgstate -q restore --from ../backup",
            );
            return figures;
        }
        world.commit();
        let reset = "git checkout -q .; rm -rf .git/tgstate; find state -name '*.tfstate' -delete; tgstate -q decrypt";
        let edit = |serial: u32, key: &str| {
            format!(
                "sed -i '0,/\"serial\": 10/s//\"serial\": {serial}/; 0,/\"outputs\": {{}}/s//\"outputs\": {{\"{key}\": 1}}/' state/stacks/*/*.tfstate"
            )
        };
        let change = format!(
            "{reset}; sed -i '0,/\"serial\": 10/s//\"serial\": 11/; 0,/\"schema_version\": 0/s//\"schema_version\": 1/' state/stacks/*/*.tfstate"
        );
        add(
            "encrypt, one value changed in each",
            &world,
            &change,
            "tgstate -q encrypt",
        );
        add("diff", &world, &change, "tgstate diff");
        world.sh(&format!(
            "{reset}; {}; tgstate -q encrypt; git commit -qam theirs; git tag theirs; git reset -q --hard HEAD^",
            edit(11, "theirs")
        ));
        add(
            "merge",
            &world,
            &format!(
                "git reset -q --hard; {reset}; {}; git checkout -q theirs state",
                edit(12, "ours")
            ),
            "tgstate -q merge",
        );
        world.sh(&format!("git reset -q --hard; {reset}"));
        let (world, reset) = self.tier1(&world, self.postgres.port, "");
        add("list", &world, "", "tgstate list");
        add("migrate", &world, &reset, "tgstate -q migrate");
        add("status, Tier 1", &world, "", "tgstate status");
        add(
            "backup",
            &world,
            "rm -rf ../backup",
            "tgstate -q backup --to ../backup",
        );
        add(
            "restore",
            &world,
            EMPTY_DATABASE,
            "tgstate -q restore --from ../backup",
        );
        figures
    }

    fn growth(
        &mut self,
        small: (&str, &[usize], Option<usize>),
        large: (&str, &[usize], Option<usize>),
    ) {
        heading(&["Work", small.0, large.0, "Growth"]);
        for ((name, small), (_, large)) in self
            .commands(small.1, small.2)
            .into_iter()
            .zip(self.commands(large.1, large.2))
        {
            println!(
                "| {name} | {small} | {large} | {:.1}x |",
                large.seconds / small.seconds
            );
        }
    }

    /// Packed size after many small applies, and `history` over them.
    fn history(&mut self) {
        let apply = |count: usize, encrypt: &str| {
            let edit = "0,/\\\"serial\\\": [0-9]*/s//\\\"serial\\\": $n/; 0,/\\\"schema_version\\\": [0-9]*/s//\\\"schema_version\\\": $n/";
            format!(
                "for n in $(seq $FIRST $((FIRST + {count} - 1))); do sed -i \"{edit}\" {}; {encrypt}; git add -A; git commit -qm apply; done",
                plain("s0")
            )
        };
        let (ours, sops) = (
            "tgstate -q encrypt",
            format!("{SOPS} --output {} -e {}", enc("s0"), plain("s0")),
        );
        let [(ours, world), (theirs, _)] = [ours, &sops].map(|encrypt| {
            let world = self.estate(&[590], None);
            let packed = || {
                world
                    .sh("git gc -q --prune=now; cat .git/objects/pack/*.pack | wc -c")
                    .parse::<f64>()
                    .unwrap()
                    / 1e3
            };
            world.with("FIRST", 11).sh(&apply(1, encrypt));
            let before = packed();
            world.with("FIRST", 12).sh(&apply(100, encrypt));
            (packed() - before, world)
        });
        println!(
            "\nPacked growth over 100 small applies: {ours:.0} kB; with sops {theirs:.0} kB, {:.1}x as much.",
            theirs / ours
        );
        world
            .with("FIRST", 112)
            .sh(&(apply(899, "tgstate -q encrypt") + "; git gc -q"));
        println!(
            "`history` over 1,000 commits: {}.",
            time(&world, "", "tgstate history s0")
        );
    }

    /// What the gate adds to a call, on a median state, with a stand-in for the engine.
    fn gate(&mut self) {
        let [small, large] = [105, 1050].map(|count| {
            let world = self.estate(&estate::sizes(count), None);
            let mut figures = Vec::new();
            world.sh("tgstate -q encrypt --remove; mkdir ~/idle; ln -s /bin/true ~/idle/tofu");
            world.write("../home/busy/tofu", BUSY_ENGINE);
            world.sh(&format!(
                "chmod +x ~/busy/tofu; {SOPS} -d {} >~/spare",
                enc("s52")
            ));
            let links = world.sh("tgstate activate --path");
            let mut add = |name, world: &World, verb: &str| {
                let unit = world.at("stacks/s52");
                // The state's provider does not exist, so `init` gets only as far as the backend, and asks no registry.
                let init =
                    "tgstate -q run -- terragrunt init -plugin-dir ~/idle >/dev/null 2>&1 || true";
                let dir = unit.sh(&format!("{init}; dirname .terragrunt-cache/*/*/.terraform"));
                let engine = if world.env.contains_key("STATE") {
                    "busy"
                } else {
                    "idle"
                };
                let path = format!("{}/{engine}:{}", world.home.display(), world.env["PATH"]);
                let call = |path: String| {
                    let engine = unit.with("PATH", path).at(&dir);
                    // One call is shorter than the noise of starting a shell.
                    let line = format!("for _ in $(seq {CALLS}); do tofu {verb}; done");
                    time(&engine, "", &line).seconds * 1e3 / CALLS
                };
                figures.push((name, call(format!("{links}:{path}")) - call(path)));
            };
            add("nothing to do: `version`", &world, "version");
            add("Tier 0: `plan`", &world, "plan");
            add("Tier 0: `apply`", &world, "apply");
            add(
                "Tier 0: `apply` that changes a value",
                &world.with("STATE", world.dir.join(plain("s52")).display()),
                "apply",
            );
            world.sh("tgstate -q decrypt");
            let (world, _) = self.tier1(&world, self.postgres.port, "");
            world.sh("tgstate -q migrate");
            add("Tier 1, login from Vault: `plan`", &world, "plan");
            add("Tier 1, login from Vault: `apply`", &world, "apply");
            add(
                "a workspace that the ledger lacks: `plan`",
                &world.with("TF_WORKSPACE", "new"),
                "plan",
            );
            figures
        });
        heading(&["The gate adds", "105 stacks", "1,050 stacks"]);
        for ((name, small), (_, large)) in small.into_iter().zip(large) {
            println!("| {name} | {small:.1} ms | {large:.1} ms |");
        }
    }

    fn latency(&mut self) {
        let delayed = |port| relay(port, Duration::from_millis(20), |_| After::GoOn);
        let ((postgres, connections), (vault, _)) =
            (delayed(self.postgres.port), delayed(self.vault.port));
        let world = self.estate(&estate::sizes(105), None);
        let (world, reset) = self.tier1(
            &world,
            postgres,
            &format!(
                "vault:\n  transit_key: transit-{}/keys/{{name}}\n",
                world.name
            ),
        );
        let world = world
            .keyless()
            .with("VAULT_ADDR", format!("http://127.0.0.1:{vault}"));
        let figure = time(&world, &reset, "tgstate -q migrate");
        world.sh(&reset);
        connections.store(0, Ordering::Relaxed);
        world.sh("tgstate -q migrate");
        println!(
            "\n`migrate` of 105 stacks by Transit, 20 ms from both servers: {figure}, {} connections.",
            connections.load(Ordering::Relaxed)
        );
    }
}

fn main() {
    let args: Vec<String> = std::env::args()
        .skip(1)
        .filter(|arg| arg != "--bench")
        .collect();
    let seed = args
        .iter()
        .skip_while(|arg| *arg != "--seed")
        .nth(1)
        .map_or_else(|| fastrand::u64(..100_000), |seed| seed.parse().unwrap());
    let parts: Vec<_> = args
        .iter()
        .filter(|arg| arg.starts_with(char::is_alphabetic))
        .collect();
    let wanted = |part: &str| {
        if parts.is_empty() {
            part != "large"
        } else {
            parts.iter().any(|arg| *arg == part)
        }
    };
    let (postgres, vault) = (
        Server::start("postgres", &[], None),
        Server::start("vault", &[], None),
    );
    let has_rops = World::bare().run("command -v rops").code == 0;
    let mut bench = Bench {
        rng: Rng::with_seed(seed),
        postgres,
        vault,
        has_rops,
    };
    println!(
        "Seed {seed}.{}",
        if has_rops {
            ""
        } else {
            " rops is not on PATH, and is left out."
        }
    );
    if wanted("peers") {
        bench.peers();
    }
    if wanted("gate") {
        bench.gate();
    }
    if wanted("latency") {
        bench.latency();
    }
    if wanted("history") {
        bench.history();
    }
    if wanted("wide") {
        bench.growth(
            ("105 stacks", &estate::sizes(105), None),
            ("1,050 stacks", &estate::sizes(1050), None),
        );
        bench.growth(
            ("2,000 instances", &[20_000], Some(2_000)),
            ("20,000 instances", &[200_000], Some(20_000)),
        );
    }
    if wanted("large") {
        bench.growth(("47 MB", &[HUGE / 10], None), ("470 MB", &[HUGE], None));
    }
}
