//! The little that tgstate reads of Terragrunt's command line: where it starts, and which engine it is to run.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Call, Links};
use crate::{env, fs};

/// If the error of a dependency's call has one of these words, Terragrunt goes on with mock outputs.
const MOCK_WORDS: [(&str, &str); 2] = [("NotFound", "Not Found"), ("NoSuchKey", "No Such Key")];

pub fn without_mock_words(text: &str) -> String {
    MOCK_WORDS.iter().fold(text.into(), |text, (word, spaced)| {
        text.replace(word, spaced)
    })
}

/// Whether any failure of this call would yield mock outputs, since Terragrunt puts its folder in the error.
pub fn would_mock(call: &Call) -> bool {
    let reads_outputs = call.verb == "output" && call.flags.is_on("json")
        || call.is_init() && call.flags.is_off("get");
    reads_outputs
        && MOCK_WORDS
            .iter()
            .any(|(word, _)| call.dir.to_string_lossy().contains(word))
}

/// The place of the last value of one of Terragrunt's flags: the index of its word, and what precedes it there.
fn find<'a>(args: &'a [OsString], name: &str) -> Option<(usize, &'a str, &'a str)> {
    let words: Vec<_> = args
        .iter()
        .map(|word| word.to_str().unwrap_or_default())
        .take_while(|word| *word != "--")
        .collect();
    for (index, word) in words.iter().enumerate().rev() {
        let (flag, value) = word.split_at(word.find('=').map_or(word.len(), |at| at + 1));
        if !flag.starts_with('-') || flag.trim_matches(['-', '=']) != name {
            continue;
        }
        if flag.ends_with('=') {
            return Some((index, flag, value));
        }
        return Some((index + 1, "", words.get(index + 1)?));
    }
    None
}

/// The folder that its arguments or variables send it to.
pub fn working_dir(cwd: &Path, args: &[OsString]) -> Option<PathBuf> {
    let flag = find(args, "working-dir").map(|(.., dir)| dir);
    let dir = flag
        .or(env::var("TG_WORKING_DIR"))
        .or(env::var("TERRAGRUNT_WORKING_DIR"))?;
    Some(fs::resolve(&cwd.join(dir)))
}

/// Whether it runs all that lies below its folder.
pub fn runs_all(args: &[OsString]) -> bool {
    let words = ["--all", "-all", "--all=true", "-a", "run-all", "stack"];
    let is_word = |arg: &OsString| words.iter().any(|word| arg == word);
    args.iter().any(is_word) || env::var("TG_ALL").is_some_and(env::is_true)
}

/// The engine that its arguments or variables name.
pub fn named_engine(args: &[OsString]) -> Option<&str> {
    let flag = find(args, "tf-path").map(|(.., program)| program);
    flag.or(env::var("TG_TF_PATH"))
        .or(env::var("TERRAGRUNT_TFPATH"))
}

/// Gives Terragrunt its arguments, so that it reaches the engine through the gate, however that engine is named.
pub fn pass_arguments(command: &mut Command, args: &[OsString], links: &Links) {
    let (link, variable) = links.standing_for(named_engine(args).map(Path::new));
    command.envs(variable);
    let (flag, mut args) = (find(args, "tf-path"), args.to_vec());
    if let Some((index, before, _)) = flag {
        args[index] = OsString::from_iter([before.as_ref(), link.as_os_str()]);
    }
    command.env("TG_TF_PATH", link).args(args);
}
