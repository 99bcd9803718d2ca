//! A repository, a home folder and a cleared environment, in which shell lines run as a user would type them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::Value;

use super::servers::Server;

#[derive(Clone)]
pub struct World {
    pub dir: PathBuf,
    pub home: PathBuf,
    /// Unique among the tests, for databases, roles and mounts.
    pub name: String,
    pub env: BTreeMap<String, String>,
    _temp: Arc<tempfile::TempDir>,
}

pub struct Output {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl World {
    /// An empty git repository.
    pub fn bare() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let temp = tempfile::tempdir().unwrap();
        let top = temp.path().canonicalize().unwrap();
        let (dir, home, name) = (
            top.join("repo"),
            top.join("home"),
            format!("t{}", COUNT.fetch_add(1, Ordering::Relaxed)),
        );
        let bin = Path::new(env!("CARGO_BIN_EXE_tgstate"))
            .parent()
            .unwrap()
            .display();
        let env = [
            ("PATH", format!("{bin}:{}", std::env::var("PATH").unwrap())),
            ("HOME", home.display().to_string()),
            ("PROJECT", env!("CARGO_MANIFEST_DIR").into()),
            ("TMPDIR", top.join("tmp").display().to_string()),
        ];
        let fixed = [
            ("CHECKPOINT_DISABLE", "1"),
            ("SOPS_DISABLE_VERSION_CHECK", "1"),
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("TG_TF_PATH", "tofu"),
            ("TG_NON_INTERACTIVE", "true"),
            ("TF_INPUT", "0"),
            ("TG_NO_COLOR", "true"),
        ];
        let env = env
            .into_iter()
            .chain(fixed.map(|(k, v)| (k, v.into())))
            .map(|(k, v)| (k.to_owned(), v))
            .collect();
        [&dir, &home, &top.join("tmp")]
            .iter()
            .for_each(|dir| std::fs::create_dir(dir).unwrap());
        let world = Self {
            dir,
            home,
            name,
            env,
            _temp: Arc::new(temp),
        };
        let config = "[user]\nname = tester\nemail = tester@localhost\n[init]\ndefaultBranch = main\n[pull]\nrebase = false\n[gc]\nauto = 0\n";
        world.write("../home/.gitconfig", config);
        world.sh("git init -q --template=");
        world
    }

    /// The example's layout with these stacks, an age key and a `.sops.yaml`, all committed.
    pub fn new(tier0: &[&str], tier1: &[&str]) -> Self {
        let world = Self::bare();
        world.sh("mkdir -p ~/.config/sops/age && age-keygen -o ~/.config/sops/age/keys.txt");
        world.rule(&format!("age: {}", world.recipient()));
        world.write(".gitignore", ".terragrunt-cache/\n.terraform/\n");
        world.tier0(tier0);
        for name in tier0.iter().chain(tier1) {
            world.write(
                &format!("stacks/{name}/terragrunt.hcl"),
                "include \"root\" {\n  path = find_in_parent_folders(\"root.hcl\")\n}\n",
            );
            world.resources(name, "a");
        }
        world.commit();
        world
    }

    pub fn recipient(&self) -> String {
        self.sh("age-keygen -y ~/.config/sops/age/keys.txt")
    }

    pub fn rule(&self, keys: &str) {
        self.write(
            ".sops.yaml",
            format!("creation_rules:\n  - path_regex: \\.tfstate(\\.enc)?$\n    {keys}\n"),
        );
    }

    pub fn tier0(&self, names: &[&str]) {
        let root = include_str!("../../../testdata/example/root.hcl");
        self.write(
            "root.hcl",
            root.replace(
                r#"["vault", "redis", "web-app"]"#,
                &serde_json::to_string(names).unwrap(),
            ),
        );
    }

    /// Gives a stack one resource for each letter.
    pub fn resources(&self, stack: &str, letters: &str) {
        let resource = |name| {
            format!(
                "resource \"terraform_data\" \"{name}\" {{\n  input = [9007199254740993, 1 / 3, \"<&>\"]\n}}\n"
            )
        };
        self.write(
            &format!("stacks/{stack}/main.tf"),
            letters.chars().map(resource).collect::<String>(),
        );
    }

    pub fn with(&self, name: &str, value: impl ToString) -> Self {
        let mut world = self.clone();
        world.env.insert(name.into(), value.to_string());
        world
    }

    pub fn without(&self, name: &str) -> Self {
        let mut world = self.clone();
        world.env.remove(name);
        world
    }

    /// The same user with no age key.
    pub fn keyless(&self) -> Self {
        self.with("XDG_CONFIG_HOME", self.home.join("nowhere").display())
    }

    /// A fresh database and its owner. `$ADMIN` connects to it as the superuser.
    pub fn database_on(&self, server: &Server) -> Self {
        let (name, port) = (&self.name, server.port);
        self.sh(&format!("psql -q postgres://postgres@127.0.0.1:{port} -c \"CREATE ROLE {name} LOGIN PASSWORD 'pw-{name}-MARKER'\" -c 'CREATE DATABASE {name} OWNER {name}'"));
        self.with(
            "ADMIN",
            format!("postgres://postgres@127.0.0.1:{port}/{name}?sslmode=disable"),
        )
        .via(port)
        .with("PGPASSWORD", format!("pw-{name}-MARKER"))
    }

    /// Reaches the database at another port.
    pub fn via(&self, port: u16) -> Self {
        self.with(
            "PG_CONN_STR",
            format!(
                "postgres://{0}@127.0.0.1:{port}/{0}?sslmode=disable",
                self.name
            ),
        )
    }

    pub fn vault_on(&self, server: &Server) -> Self {
        self.with("VAULT_ADDR", server.url())
            .with("VAULT_TOKEN", "root")
            .with("NAME", &self.name)
    }

    /// Takes the database login from a static role of Vault, by the settings.
    pub fn vault_credentials(&self, port: u16, more_settings: &str) -> Self {
        self.sh("vault secrets enable -path=db-$NAME database
            vault write db-$NAME/config/db plugin_name=postgresql-database-plugin allowed_roles='*' connection_url=\"$ADMIN\"
            vault write db-$NAME/static-roles/tf db_name=db username=$NAME rotation_period=24h");
        let settings = format!(
            "postgres:\n  url: postgres://127.0.0.1:{port}/{0}?sslmode=disable\n  vault_credentials: db-{0}/static-creds/tf\n",
            self.name
        );
        self.write(".tgstate.yaml", settings + more_settings);
        self.without("PG_CONN_STR").without("PGPASSWORD")
    }

    pub fn sql(&self, sql: &str) -> String {
        self.with("SQL", sql)
            .sh("psql -qAt -v ON_ERROR_STOP=1 \"$ADMIN\" -c \"$SQL\"")
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        command
            .args(["-euo", "pipefail", "-c", script])
            .current_dir(&self.dir)
            .env_clear()
            .envs(&self.env)
            .stdin(Stdio::null());
        command
    }

    pub fn run(&self, script: &str) -> Output {
        let output = self.command(script).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Output {
            code: output.status.code().unwrap_or(-1),
            out: text(&output.stdout),
            err: text(&output.stderr),
        }
    }

    /// Runs lines that must exit with `code` and say each of `words`, and returns their output.
    #[track_caller]
    pub fn expect(&self, code: i32, script: &str, words: &[&str]) -> Output {
        let output = self.run(script);
        let said = format!("{}{}", output.out, output.err);
        assert_eq!(output.code, code, "{script}\n{said}");
        words.iter().for_each(|word| {
            assert!(
                said.contains(word),
                "{script}\ndid not say {word:?}:\n{said}"
            )
        });
        output
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.expect(0, script, &[]).out.trim_end().into()
    }

    /// The report of a command, whatever its exit code.
    #[track_caller]
    pub fn json(&self, args: &str) -> Value {
        let output = self.run(&format!("tgstate --json {args}"));
        serde_json::from_str(&output.out).unwrap_or_else(|_| panic!("{args}: {}", output.err))
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.dir.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.dir.join(path))
            .unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub fn exists(&self, path: &str) -> bool {
        self.dir.join(path).exists()
    }

    pub fn commit(&self) {
        self.sh("git add -A && git commit -q --allow-empty -m change");
    }

    /// Another clone, which pulls from this one.
    pub fn clone_as(&self, name: &str) -> Self {
        self.sh(&format!("git clone -q --template= . ../{name}"));
        self.at(&format!("../{name}"))
    }

    /// The same user in another folder.
    pub fn at(&self, dir: &str) -> Self {
        Self {
            dir: self.dir.join(dir).canonicalize().unwrap(),
            ..self.clone()
        }
    }
}

pub fn plain(stack: &str) -> String {
    format!("state/stacks/{stack}/terraform.tfstate")
}

pub fn enc(stack: &str) -> String {
    plain(stack) + ".enc"
}
