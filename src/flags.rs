//! The arguments after an engine's verb, as Go's `flag` package reads them.

use crate::env;

/// The flags whose value may be the next word. Any other has it after `=`, or has none.
const WITH_VALUE: &str = "backend-config backup backup-out config deprecation exclude exclude-file from-module \
    generate-config-out id invoke json-into lock-timeout lockfile module-depth out parallelism plan plugin-dir replace \
    state state-out target target-file test-directory type var var-file";

#[derive(Default)]
pub struct Flags {
    /// Without their dashes, in order. One that has no value has `true`.
    pub named: Vec<(String, String)>,
    pub operands: Vec<String>,
}

impl Flags {
    pub fn parse(words: &[String]) -> Self {
        let (mut flags, mut words) = (Self::default(), words.iter());
        while let Some(word) = words.next() {
            let flag = word.trim_start_matches('-');
            if word == "--" {
                flags.operands.extend(words.by_ref().cloned());
            } else if flag == word || flag.is_empty() {
                flags.operands.push(word.clone());
            } else if let Some((name, value)) = flag.split_once('=') {
                flags.named.push((name.into(), value.into()));
            } else if WITH_VALUE.split(' ').any(|name| name == flag) {
                flags
                    .named
                    .push((flag.into(), words.next().cloned().unwrap_or_default()));
            } else {
                flags.named.push((flag.into(), "true".into()));
            }
        }
        flags
    }

    /// The words that a variable such as `TF_CLI_ARGS` adds. An engine rejects what cannot be split.
    pub fn words_of(variable: &str) -> Vec<String> {
        shell_words::split(env::var(variable).unwrap_or_default()).unwrap_or_default()
    }

    pub fn all(&self, name: &str) -> Vec<String> {
        let named = self.named.iter().filter(|(known, _)| known == name);
        named.map(|(_, value)| value.clone()).collect()
    }

    /// The value that counts, which is the last.
    pub fn get(&self, name: &str) -> Option<&str> {
        let found = self.named.iter().rfind(|(known, _)| known == name);
        found.map(|(_, value)| value.as_str())
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(env::is_true)
    }

    pub fn is_off(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| !env::is_true(value))
    }
}
