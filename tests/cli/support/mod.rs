//! What the tests share.

#[allow(dead_code, reason = "the benchmark uses all of it")]
pub mod estate;
mod gated;
mod servers;
mod world;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

pub use gated::*;
use serde_json::{Value, json};
pub use servers::*;
pub use world::*;

pub const SOPS: &str = "sops --input-type json --output-type json";

/// A state as OpenTofu writes it, with one resource for each letter. A capital is the same resource, changed.
pub fn state(lineage: &str, serial: u64, letters: &str) -> String {
    let resource = |letter: char| {
        let input = json!({"value": format!("MARKER-{letter}"), "type": "string"});
        let attributes = json!({"id": letter.to_lowercase().to_string(), "input": input, "output": input, "triggers_replace": null});
        let instance =
            json!({"schema_version": 0, "attributes": attributes, "sensitive_attributes": []});
        let provider = "provider[\"terraform.io/builtin/terraform\"]";
        json!({"mode": "managed", "type": "terraform_data", "name": letter.to_lowercase().to_string(), "provider": provider, "instances": [instance]})
    };
    let resources: Vec<_> = letters.chars().map(resource).collect();
    json!({"version": 4, "terraform_version": "1.11.5", "serial": serial, "lineage": lineage, "outputs": {}, "resources": resources}).to_string() + "\n"
}

pub fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// A state's serial and the sorted names of its resources, as `7:abc`.
pub fn digest(text: &str) -> String {
    let state = parse(text);
    let mut names: Vec<_> = state["resources"]
        .as_array()
        .unwrap()
        .iter()
        .map(|resource| resource["name"].as_str().unwrap())
        .collect();
    names.sort();
    format!("{}:{}", state["serial"], names.concat())
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "never happened: {what}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The size and seed of a randomised test. `just endure` sets both.
pub fn rounds(quick: usize) -> (usize, fastrand::Rng) {
    let setting = |name| {
        std::env::var(name)
            .ok()
            .map(|value: String| value.parse::<usize>().unwrap())
    };
    (
        setting("TGSTATE_TEST_ROUNDS").unwrap_or(quick),
        fastrand::Rng::with_seed(setting("TGSTATE_TEST_SEED").unwrap_or(7) as u64),
    )
}

impl World {
    pub fn database(&self) -> Self {
        self.database_on(&POSTGRES)
    }

    /// Gives a stack a pg backend of its own, with these settings.
    pub fn set_backend(&self, stack: &str, config: &str) {
        let hcl = format!("remote_state {{\n  backend = \"pg\"\n  config = {{ {config} }}\n}}\n");
        self.write(&format!("stacks/{stack}/terragrunt.hcl"), hcl);
    }

    pub fn vault(&self) -> Self {
        self.vault_on(&VAULT)
    }

    /// Writes a plaintext. Its lineage is `L` for the stack `a`, and the name of any other.
    pub fn put(&self, stack: &str, serial: u64, letters: &str) -> String {
        let lineage = if stack == "a" { "L" } else { stack };
        let text = state(lineage, serial, letters);
        self.write(&plain(stack), &text);
        text
    }

    /// Writes only the encrypted file, with stock sops.
    pub fn put_with_sops(&self, stack: &str, text: &str) {
        self.write("../input", text);
        self.sh(&format!(
            "mkdir -p state/stacks/{stack}; {SOPS} --filename-override {0} --output {0} -e ../input",
            enc(stack)
        ));
    }

    /// What stock sops reads in a stack's encrypted file.
    #[track_caller]
    pub fn sops(&self, stack: &str) -> String {
        self.sh(&format!("{SOPS} -d {}", enc(stack)))
    }

    #[track_caller]
    pub fn row(&self, schema: &str) -> String {
        self.sql(&format!(
            "SELECT data FROM \"{schema}\".states WHERE name = 'default'"
        )) + "\n"
    }

    pub fn set_row(&self, schema: &str, text: &str) {
        self.sql(&format!(
            "UPDATE \"{schema}\".states SET data = $j${text}$j$ WHERE name = 'default'"
        ));
    }

    /// Every file of the work tree with its checksum, to show that a command left all as it was.
    pub fn files(&self) -> String {
        self.sh("find . -name .git -prune -o -type f -print0 | sort -z | xargs -0 cksum")
    }

    /// A command that fails in this way, and changes no file.
    #[track_caller]
    pub fn refuses(&self, code: i32, script: &str, words: &[&str]) {
        let before = self.files();
        self.expect(code, script, words);
        assert_eq!(self.files(), before, "{script}");
    }

    /// Runs the first command of a message that starts with `tgstate VERB`, as printed.
    #[track_caller]
    pub fn follow(&self, said: &Output, verb: &str) {
        let text = format!("{}{}", said.out, said.err);
        let start = format!("tgstate {verb}");
        let command = text.split('`').find(|part| part.starts_with(&start));
        self.sh(command.unwrap_or_else(|| panic!("no `{start}` in:\n{text}")));
    }

    /// The serials of one source's versions in `history`.
    pub fn history(&self, stack: &str, source: &str) -> Vec<u64> {
        let report = self.json(&format!("history {stack}"));
        let versions = report["stacks"][0]["versions"].as_array().unwrap().iter();
        versions
            .filter(|version| version["source"] == source)
            .map(|version| version["serial"].as_u64().unwrap())
            .collect()
    }

    #[track_caller]
    pub fn apply(&self, stack: &str, letters: &str) {
        self.resources(stack, letters);
        self.sh(&format!(
            "tgstate run {stack} -- terragrunt apply -auto-approve"
        ));
    }

    #[track_caller]
    pub fn plans_clean(&self, stack: &str) {
        self.sh(&format!(
            "tgstate run {stack} -- terragrunt plan -detailed-exitcode"
        ));
    }

    /// Adds a resource whose creation lasts until the file `~/go` exists. It makes `~/started` first.
    pub fn slow_resource(&self, stack: &str) {
        let wait =
            "touch ~/started; for i in $(seq 600); do test -e ~/go && break; sleep 0.1; done";
        let resource = format!(
            "resource \"terraform_data\" \"slow\" {{\n  depends_on = [terraform_data.a]\n  provisioner \"local-exec\" {{\n    command = \"{wait}\"\n  }}\n}}\n"
        );
        self.write(&format!("stacks/{stack}/slow.tf"), resource);
        self.sh("rm -f ~/go ~/started");
    }

    /// Starts lines in a process group of their own, with their output in `~/log`.
    pub fn spawn(&self, script: &str) -> Child {
        use std::os::unix::process::CommandExt;
        self.command(&format!("exec >>~/log 2>&1; {script}"))
            .process_group(0)
            .spawn()
            .unwrap()
    }

    #[track_caller]
    pub fn wait_for(&self, name: &str) {
        eventually(name, || self.home.join(name).exists());
    }

    /// A session that has run `sql`, and lasts until its input is closed.
    pub fn session(&self, sql: &str) -> Child {
        let mut psql = self
            .command("exec psql -qAt \"$PG_CONN_STR\" 2>/dev/null")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        writeln!(psql.stdin.as_ref().unwrap(), "{sql}; SELECT 'ready';").unwrap();
        assert!(
            BufReader::new(psql.stdout.take().unwrap())
                .lines()
                .any(|line| line.unwrap() == "ready")
        );
        psql
    }

    /// Runs a line on a real terminal, and types `keys` once `prompt` has shown.
    pub fn on_terminal(&self, line: &str, prompt: &str, keys: &str) -> (i32, String) {
        self.sh(": >~/screen");
        let mut script = self
            .with("LINE", line)
            .with("SHELL", "/bin/sh")
            .command("exec script -qefc \"$LINE\" /dev/null >~/screen");
        let mut child = script.stdin(Stdio::piped()).spawn().unwrap();
        let mut keyboard = child.stdin.take().unwrap();
        eventually(prompt, || self.read("../home/screen").contains(prompt));
        std::thread::sleep(Duration::from_millis(300));
        let _ = keyboard.write_all(keys.as_bytes());
        (
            child.wait().unwrap().code().unwrap(),
            self.read("../home/screen"),
        )
    }
}

pub fn code(mut child: Child) -> i32 {
    child.wait().unwrap().code().unwrap_or(-1)
}
