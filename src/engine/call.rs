//! One call of an engine, read as the engine reads it: its folder, verb, flags and workspace.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::files;
use crate::flags::Flags;
use crate::hcl::VariableFlag;
use crate::{env, fs};

/// The verbs that have a second word.
const GROUPS: [&str; 5] = ["state", "workspace", "env", "providers", "metadata"];
/// The verbs that take a state's lock, as `TF_CLI_ARGS_*` names them.
const LOCKING: &str =
    "init plan apply destroy import refresh taint untaint state_mv state_rm state_push";

/// What a call does with a state.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Use {
    Nothing,
    /// It reaches the backend, and no state in it.
    Connect,
    Read,
    Write,
}

pub struct Call {
    /// After `-chdir`.
    pub dir: PathBuf,
    /// Such as `apply` or `state rm`.
    pub verb: String,
    pub flags: Flags,
    only_asks: bool,
}

impl Call {
    pub fn parse(cwd: &Path, args: &[impl AsRef<OsStr>]) -> Self {
        let mut words: Vec<String> = args
            .iter()
            .map(|arg| arg.as_ref().to_string_lossy().into())
            .collect();
        let mut dir = cwd.to_owned();
        let leading = words.iter().take_while(|word| word.starts_with('-'));
        if let Some(index) = leading.clone().position(|word| word.starts_with("-chdir=")) {
            dir = fs::resolve(&cwd.join(&words.remove(index)["-chdir=".len()..]));
        }
        // The variables' words go right after the verb, so the command line wins. The first may bring the verb.
        let (_, end) = verb_of(&words);
        words.splice(end..end, Flags::words_of("TF_CLI_ARGS"));
        let (verb, end) = verb_of(&words);
        words.splice(end..end, Flags::words_of(&variable_of(&verb)));
        let asks = ["-h", "-help", "--help", "-v", "-version", "--version"];
        let mut options = words.iter().take_while(|word| *word != "--");
        Self {
            dir,
            verb,
            only_asks: options.any(|word| asks.contains(&word.as_str())),
            flags: Flags::parse(&words[end..]),
        }
    }

    /// A verb that is not known may write.
    pub fn usage(&self) -> Use {
        let has_operand = !self.flags.operands.is_empty();
        match self.verb.split_once(' ').unwrap_or((&self.verb, "")) {
            _ if self.only_asks => Use::Nothing,
            ("" | "version" | "fmt" | "validate" | "get" | "modules" | "test", _) => Use::Nothing,
            ("login" | "logout" | "metadata", _) | ("providers", "lock" | "mirror") => Use::Nothing,
            ("show", _) if self.file("state").is_some() => Use::Read,
            ("show", _) if has_operand || self.flags.get("plan").is_some() => Use::Nothing,
            ("workspace" | "env", "" | "show") => Use::Nothing,
            ("workspace" | "env", "select") if self.flags.is_on("or-create") => Use::Write,
            ("workspace" | "env", "list" | "select") | ("force-unlock", _) => Use::Connect,
            ("init", _) if self.migrates() => Use::Write,
            ("init" | "plan" | "output" | "show" | "graph" | "console" | "query", _) => Use::Read,
            ("providers", _) | ("state", "list" | "ls" | "show" | "pull" | "identities") => {
                Use::Read
            }
            _ => Use::Write,
        }
    }

    /// Whether it evaluates the configuration, and so its data sources.
    pub fn evaluates(&self) -> bool {
        [
            "plan", "apply", "destroy", "refresh", "import", "console", "query",
        ]
        .contains(&self.verb.as_str())
    }

    /// Whether it sets the backend up.
    pub fn is_init(&self) -> bool {
        self.verb == "init" && !self.flags.is_off("backend")
    }

    pub fn migrates(&self) -> bool {
        self.is_init() && (self.flags.is_on("migrate-state") || self.flags.is_on("force-copy"))
    }

    /// For the verbs that name a workspace: `new`, `select` or `delete`.
    pub fn workspace_verb(&self) -> Option<&str> {
        self.verb
            .strip_prefix("workspace ")
            .or(self.verb.strip_prefix("env "))
    }

    /// Whether it edits a state by hand, and would leave a backup with the time in its name.
    pub fn edits_state(&self) -> bool {
        let verb = self.verb.strip_prefix("state ").unwrap_or_default();
        ["rm", "remove", "mv", "move", "replace-provider"].contains(&verb)
    }

    pub fn workspace(&self) -> String {
        match (self.workspace_verb(), self.flags.operands.first()) {
            (Some(_), Some(name)) => name.clone(),
            _ => match env::var("TF_WORKSPACE") {
                Some(name) => name.into(),
                None => files::selected_workspace(&self.data_dir()),
            },
        }
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir
            .join(env::var("TF_DATA_DIR").unwrap_or(".terraform"))
    }

    pub fn module_dir(&self) -> PathBuf {
        match (self.verb.as_str(), self.file("config")) {
            ("import", Some(dir)) => dir,
            _ => self.dir.clone(),
        }
    }

    /// The path that a flag gives. `show` takes its state as an operand, and `workspace new` only copies from `-state`.
    pub fn file(&self, flag: &str) -> Option<PathBuf> {
        if self.verb == "show" {
            let state = self
                .flags
                .operands
                .iter()
                .find(|name| flag == "state" && name.ends_with(".tfstate"));
            return state.map(|name| fs::clean(&self.dir.join(name)));
        }
        if self.workspace_verb().is_some() {
            return None;
        }
        let path = self.flags.get(flag).filter(|path| !path.is_empty())?;
        Some(fs::clean(&self.dir.join(path)))
    }

    pub fn saved_plan(&self) -> Option<PathBuf> {
        if self.verb != "apply" {
            return None;
        }
        let mut files = self.flags.operands.iter().map(|name| self.dir.join(name));
        files.find(|file| file.is_file())
    }

    pub fn variables(&self) -> Vec<VariableFlag> {
        let flag = |(name, value): &(String, String)| match name.as_str() {
            "var" => Some(VariableFlag::Value(value.clone())),
            "var-file" => Some(VariableFlag::File(value.into())),
            _ => None,
        };
        self.flags.named.iter().filter_map(flag).collect()
    }
}

/// The verb, and the index of the word after it.
fn verb_of(words: &[String]) -> (String, usize) {
    let Some(start) = words.iter().position(|word| !word.starts_with('-')) else {
        return (String::new(), 0);
    };
    let has_second = words
        .get(start + 1)
        .is_some_and(|word| !word.starts_with('-'));
    let end = start + 1 + usize::from(has_second && GROUPS.contains(&words[start].as_str()));
    (words[start..end].join(" "), end)
}

fn variable_of(verb: &str) -> String {
    format!("TF_CLI_ARGS_{}", verb.replace([' ', '-'], "_"))
}

/// The values of `-backend-config` that the environment gives to every `init`.
pub fn init_overrides() -> Vec<String> {
    let call = Call::parse(Path::new(""), &["init"]);
    call.flags.all("backend-config")
}

/// Gives a verb a flag, which any that the user gives outranks.
pub fn add_flag(command: &mut Command, verb: &str, flag: &str) {
    let name = variable_of(verb);
    let set = command.get_envs().find(|(set, _)| **set == *name);
    let set = set.and_then(|(_, value)| value?.to_str());
    let words = format!("{flag} {}", set.or(env::var(&name)).unwrap_or_default());
    command.env(name, words.trim_end());
}

/// Has the engines wait for a lock as long as tgstate would, unless the user has said otherwise.
pub fn pass_lock_timeout(command: &mut Command, timeout: Duration) {
    let timeout = match (timeout.as_secs(), timeout.subsec_millis()) {
        (seconds @ 1.., 0) if seconds % 60 == 0 => format!("{}m", seconds / 60),
        (seconds, 0) => format!("{seconds}s"),
        _ => format!("{}ms", timeout.as_millis()),
    };
    command.env("TG_LOCK_TIMEOUT", &timeout);
    let is_set = |name: &str| env::var(name).is_some_and(|args| args.contains("-lock-timeout"));
    for verb in LOCKING.split(' ') {
        if !is_set(&variable_of(verb)) && !is_set("TF_CLI_ARGS") {
            add_flag(command, verb, &format!("-lock-timeout={timeout}"));
        }
    }
}

#[cfg(test)]
#[test]
fn each_verb_has_its_use() {
    use Use::*;
    for (usage, lines) in [
        (
            Nothing,
            ", -version, apply -help, fmt, show x.plan, show -plan=x, providers lock, workspace show",
        ),
        (
            Connect,
            "workspace list, workspace select a, force-unlock 1",
        ),
        (
            Read,
            "init, -chdir=a plan -out x, show -json, state list, providers, providers schema, output -state s",
        ),
        (
            Write,
            "apply x, state rm a, state, init -force-copy, workspace select -or-create a, env new a, novel",
        ),
    ] {
        for line in lines.split(", ") {
            let words = &Vec::from_iter(line.split_whitespace());
            assert_eq!(Call::parse(Path::new("/"), words).usage(), usage, "{line}");
        }
    }
}
