//! `init`: set a repository up, or adopt one. It creates files and adds lines, and overwrites nothing.

use std::collections::BTreeMap;
use std::path::Path;

use age::secrecy::ExposeSecret;

use super::{Job, Report};
use crate::error::{Result, error};
use crate::notice::warning;
use crate::sops::{self, RULES_FILE, Recipients};
use crate::stack::CACHE;
use crate::store::{PLAINTEXT_PATTERNS, Repo, encrypted_path};
use crate::{config, env, fs};

const SETTINGS: &str = r#"# tgstate's settings. Every key is optional.
# exclude: ["stacks/_*"]
# local_state: "state/{path}/terraform.tfstate"
# postgres:
#   url: postgres://db.example.com/terraform_state
#   vault_credentials: database/static-creds/terraform
"#;

pub fn init(repo: &Repo) -> Result<Report> {
    let job = Job::new(repo, repo.finder.below(&repo.root, true)?);
    let mut setup = Setup {
        repo,
        report: Report {
            dry_run: repo.options.dry_run,
            ..Report::default()
        },
    };
    let slots = job.default_slots();
    let mut existing = Vec::new();
    for slot in &slots {
        existing.extend(slot.listed_recipients()?.map(|listed| (slot, listed)));
    }

    let unnamed = existing.iter().flat_map(|(slot, listed)| {
        let by_rule = slot
            .rule_recipients()
            .ok()
            .flatten()
            .map(|rule| rule.names())
            .unwrap_or_default();
        listed
            .transit_keys()
            .map(ToString::to_string)
            .filter(move |key| !by_rule.contains(key))
            .map(|key| (key, slot.stack))
    });
    setup.settings(transit_pattern(unnamed.collect()))?;
    setup.rules(existing.iter().map(|(_, listed)| listed))?;

    let plaintexts: Vec<_> = slots
        .iter()
        .filter(|slot| !slot.is_in_cache())
        .map(|slot| slot.plaintext_path())
        .filter(|path| path.starts_with(&repo.root))
        .collect();
    let mut ignored: Vec<String> = PLAINTEXT_PATTERNS
        .into_iter()
        .chain([".terraform/"])
        .map(String::from)
        .chain([format!("{CACHE}/")])
        .collect();
    let mut attributes = vec!["*.tfstate.enc diff=tgstate".to_owned()];
    for path in plaintexts
        .iter()
        .filter(|path| !fs::name(path).ends_with(".tfstate"))
    {
        ignored.extend(
            repo.plaintext_patterns(path)
                .into_iter()
                .skip(PLAINTEXT_PATTERNS.len()),
        );
        attributes.push(format!(
            "{}.enc diff=tgstate",
            fs::name(path).replace(' ', "?")
        ));
    }
    if plaintexts
        .iter()
        .any(|path| repo.ignore.own_rule(&encrypted_path(path), false).is_some())
    {
        ignored.push("!*.tfstate.enc".into());
    }
    setup.add_lines(".gitignore", &ignored)?;
    setup.add_lines(".gitattributes", &attributes)?;
    setup.diff_driver()?;
    Ok(setup.report)
}

/// The pattern that explains most of the Transit keys that files have.
fn transit_pattern(keys: Vec<(String, &crate::stack::Stack)>) -> Option<String> {
    let mut votes: BTreeMap<String, usize> = BTreeMap::new();
    for (key, stack) in &keys {
        let with = |part: &str, placeholder| {
            key.rsplit_once(part)
                .filter(|(before, after)| before.contains("/keys/") && !after.contains('/'))
                .map(|(before, after)| format!("{before}{placeholder}{after}"))
        };
        for pattern in [with(stack.name(), "{name}"), Some(key.clone())]
            .into_iter()
            .flatten()
        {
            *votes.entry(pattern).or_default() += 1;
        }
    }
    let (pattern, count) = votes
        .into_iter()
        .max_by_key(|(pattern, count)| (*count, pattern.contains('{')))?;
    if count < keys.len() {
        warning!(
            "{} of the files' Transit keys do not follow {pattern}; `tgstate verify` names those stacks",
            keys.len() - count
        );
    }
    Some(pattern)
}

struct Setup<'a> {
    repo: &'a Repo,
    report: Report,
}

impl Setup<'_> {
    fn append(&mut self, path: &Path, text: &str, detail: String) -> Result<()> {
        self.report.note(
            &self.repo.show(path),
            if path.exists() { "extended" } else { "created" },
            detail,
        );
        if self.repo.options.dry_run {
            Ok(())
        } else {
            fs::append(path, text)
        }
    }

    fn settings(&mut self, pattern: Option<String>) -> Result<()> {
        let path = self.repo.root.join(config::FILE);
        let pattern = pattern.filter(|_| self.repo.config.vault.transit_key.is_none());
        let line = pattern
            .as_ref()
            .map(|pattern| format!("transit_key: {}", serde_json::Value::from(pattern.as_str())));
        let review = line
            .as_ref()
            .map(|line| format!("{line} comes from the existing files; review it"));
        let section = line
            .as_ref()
            .map(|line| format!("vault:\n  {line}\n"))
            .unwrap_or_default();
        match (fs::read_text(&path, fs::CONFIG_LIMIT)?, line) {
            (None, _) => self.append(
                &path,
                &format!("{SETTINGS}{section}"),
                review.unwrap_or_else(|| "every setting at its default".into()),
            ),
            (Some(text), Some(_))
                if crate::yaml::parse::<config::Config>(&format!("{text}\n{section}")).is_ok() =>
            {
                self.append(&path, &section, review.unwrap_or_default())
            }
            (Some(_), line) => {
                self.report.note(
                    config::FILE,
                    "kept",
                    line.map(|line| format!("review, then add under `vault:` the line {line}"))
                        .unwrap_or_default(),
                );
                Ok(())
            }
        }
    }

    fn rules<'r>(&mut self, existing: impl Iterator<Item = &'r Recipients>) -> Result<()> {
        let found = self
            .repo
            .root
            .ancestors()
            .map(|dir| dir.join(RULES_FILE))
            .find(|file| file.exists());
        if let Some(file) = env::var("SOPS_CONFIG").map(Into::into).or(found) {
            self.report
                .note(&self.repo.show(&file), "kept", String::new());
            return Ok(());
        }
        let identities = &self.repo.keyring.identities;
        let own = match identities.public_keys().into_iter().next() {
            Some(key) => key,
            None if identities.exist() => {
                return Err(
                    error!("your age key does not show its recipient").hint(format!(
                        "write {RULES_FILE} by hand, and run `tgstate init` again"
                    )),
                );
            }
            None => self.new_key()?,
        };
        // A file's own list proves nothing, so it is shown and not adopted.
        let others: std::collections::BTreeSet<_> = existing
            .flat_map(Recipients::age_keys)
            .filter(|key| *key != own)
            .collect();
        if !others.is_empty() {
            warning!(
                "existing files also list {}; add those whom you trust to {RULES_FILE}",
                Vec::from_iter(others).join(", ")
            );
        }
        let text =
            format!("creation_rules:\n  - path_regex: '\\.tfstate(\\.enc)?$'\n    age: {own}\n");
        self.append(
            &self.repo.root.join(RULES_FILE),
            &text,
            format!("encrypts to {own}; add your colleagues and an offline key"),
        )
    }

    #[expect(
        deprecated,
        reason = "every version of sops reads classic age keys, and only recent ones the others"
    )]
    fn new_key(&mut self) -> Result<String> {
        let path = env::var("SOPS_AGE_KEY_FILE")
            .map(|file| self.repo.cwd.join(file))
            .or_else(sops::default_key_file);
        let path = path.ok_or_else(|| {
            error!("there is no place for an age key").hint("set HOME or SOPS_AGE_KEY_FILE")
        })?;
        if fs::present(&path) {
            return Err(error!("{} cannot be read as an age key", path.display()));
        }
        let key = age::x25519::Identity::generate();
        let public = key.to_public().to_string();
        if !self.repo.options.dry_run {
            fs::create_dirs(fs::parent(&path), 0o700)?;
            self.repo.hide_file(&path)?;
            fs::write(
                &path,
                &format!(
                    "# public key: {public}\n{}\n",
                    key.to_string().expose_secret()
                ),
                fs::PRIVATE,
            )?;
        }
        self.report.note(
            &self.repo.show(&path),
            "created",
            "your age key; back it up, since nothing else opens the state".into(),
        );
        Ok(public)
    }

    fn add_lines(&mut self, name: &str, lines: &[String]) -> Result<()> {
        let path = self.repo.root.join(name);
        let present = fs::read_text(&path, fs::CONFIG_LIMIT)?.unwrap_or_default();
        let mut missing: Vec<&str> = Vec::new();
        for line in lines
            .iter()
            .filter(|line| !present.lines().any(|known| known.trim_end() == *line))
        {
            missing.extend((!missing.contains(&line.as_str())).then_some(line.as_str()));
        }
        if missing.is_empty() {
            self.report.note(name, "kept", String::new());
            return Ok(());
        }
        self.append(
            &path,
            &(missing.join("\n") + "\n"),
            crate::error::some_of(&missing, 8),
        )
    }

    /// git takes the program from the clone's own configuration, so each clone runs `init` once.
    fn diff_driver(&mut self) -> Result<()> {
        const KEY: &str = "diff.tgstate.textconv";
        let Some(git) = &self.repo.git else {
            return Ok(());
        };
        if git.run(&["config", "--get", KEY]).is_ok() {
            self.report.note("git config", "kept", KEY.into());
            return Ok(());
        }
        let on_path = std::env::split_paths(env::var("PATH").unwrap_or_default())
            .any(|dir| dir.join("tgstate").is_file());
        let program = std::env::current_exe()
            .ok()
            .filter(|_| !on_path)
            .map_or("tgstate".into(), |path| path.display().to_string());
        if !self.repo.options.dry_run {
            git.run(&[
                "config",
                "--local",
                KEY,
                &format!("{} textconv", shell_words::quote(&program)),
            ])?;
        }
        self.report.note(
            "git config",
            "extended",
            format!("{KEY}, so that `git diff` shows a summary"),
        );
        Ok(())
    }
}
