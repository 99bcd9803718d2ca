//! `init`: set a repository up, or adopt one. It creates files and adds lines, and overwrites nothing.

mod guard;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use age::secrecy::ExposeSecret;
use indexmap::IndexSet;

use super::options::Writing;
use crate::checkout::PLAINTEXT_PATTERNS;
use crate::error::{Result, error, some_of};
use crate::hcl::{GENERATED, STACK_FILE};
use crate::notice::warning;
use crate::records::{Encryption, ledger};
use crate::repo::{Outcome, Repo, Report, Selection, stacks};
use crate::sops::{self, RULES_FILE, Recipients};
use crate::stack::{CACHE, Target};
use crate::{config, env, fs};

const SETTINGS: &str = r#"# tgstate's settings. Every key is optional.
# exclude: ["stacks/_*"]
# local_state: "state/{path}/terraform.tfstate"
# postgres:
#   url: postgres://db.example.com/terraform_state
#   vault_credentials: database/static-creds/terraform
"#;

#[derive(clap::Args)]
pub struct Args {
    /// Leave the root Terragrunt file as it is, with no hook that runs `tgstate guard`
    #[arg(long)]
    no_guard: bool,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = Writing {
        dry_run: args.dry_run,
        lock_timeout: None,
    }
    .open()?;
    let targets = Selection::new(repo, stacks::all(repo, true)?).defaults();
    let mut existing = Vec::new();
    for target in &targets {
        existing.extend(Encryption::listed_recipients(target)?.map(|listed| (target, listed)));
    }
    let report = Report::saving(repo, Vec::new());
    let mut setup = Setup { repo, report };
    setup.settings(transit_pattern(repo, &existing))?;
    setup.rules(existing.iter().map(|(_, listed)| listed))?;
    setup.git_files(&targets)?;
    setup.drivers()?;
    if !args.no_guard {
        guard::add(repo, &mut setup.report)?;
    }
    Ok(setup.report)
}

/// The pattern that explains most of the Transit keys that files have, and `.sops.yaml` does not name.
fn transit_pattern(repo: &Repo, existing: &[(&Target, Recipients)]) -> Option<String> {
    let (mut votes, mut keys) = (BTreeMap::<String, usize>::new(), 0);
    for (target, listed) in existing {
        let rule = repo.encryption.rule_recipients(&target.plaintext);
        let named = rule
            .ok()
            .flatten()
            .map_or(BTreeSet::new(), |rule| rule.names());
        let listed = listed.transit_keys().map(ToString::to_string);
        for key in listed.filter(|key| !named.contains(key)) {
            if let Some((before, after)) = key.rsplit_once(target.stack.as_ref()?.name())
                && before.contains("/keys/")
                && !after.contains('/')
            {
                *votes.entry(format!("{before}{{name}}{after}")).or_default() += 1;
            }
            *votes.entry(key).or_default() += 1;
            keys += 1;
        }
    }
    let votes = votes.into_iter();
    let (pattern, count) = votes.max_by_key(|(pattern, count)| (*count, pattern.contains('{')))?;
    if count < keys {
        warning!(
            "{} of the files' Transit keys do not follow {pattern}; `tgstate verify` names those stacks",
            keys - count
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
        let mut outcome = Outcome::Created;
        if path.exists() {
            outcome = Outcome::Extended;
        }
        self.report
            .note(&self.repo.checkout.show(path), outcome, detail);
        if self.repo.dry_run {
            return Ok(());
        }
        fs::append(path, text)
    }

    fn settings(&mut self, pattern: Option<String>) -> Result<()> {
        let path = self.repo.checkout.path(config::FILE);
        let present = fs::read_text(&path, fs::CONFIG_LIMIT)?;
        let (Some(pattern), None) = (pattern, &self.repo.config.vault.transit_key) else {
            if present.is_none() {
                return self.append(&path, SETTINGS, "every setting at its default".into());
            }
            self.report.note(config::FILE, Outcome::Kept, "");
            return Ok(());
        };
        let line = format!("transit_key: {}", serde_json::Value::from(pattern));
        let section = format!("vault:\n  {line}\n");
        let review = format!("{line} comes from the existing files; review it");
        let Some(text) = present else {
            return self.append(&path, &format!("{SETTINGS}{section}"), review);
        };
        if crate::yaml::parse::<config::Config>(&format!("{text}\n{section}")).is_ok() {
            return self.append(&path, &section, review);
        }
        let by_hand = format!("review, then add under `vault:` the line {line}");
        self.report.note(config::FILE, Outcome::Kept, by_hand);
        Ok(())
    }

    fn rules<'r>(&mut self, existing: impl Iterator<Item = &'r Recipients>) -> Result<()> {
        let dirs = self.repo.checkout.root.ancestors();
        let found = dirs.map(|dir| dir.join(RULES_FILE)).find(|it| it.exists());
        if let Some(file) = env::var("SOPS_CONFIG").map(Into::into).or(found) {
            self.report
                .note(&self.repo.checkout.show(&file), Outcome::Kept, "");
            return Ok(());
        }
        let identities = &self.repo.encryption.keyring.identities;
        let own = match identities.public_keys().into_iter().next() {
            Some(key) => key,
            None if identities.exist() => {
                let hint = format!("write {RULES_FILE} by hand, and run `tgstate init` again");
                return Err(error!("your age key does not show its recipient").hint(hint));
            }
            None => self.new_key()?,
        };
        // A file's own list proves nothing, so it is shown and not adopted.
        let mut others: BTreeSet<_> = existing.flat_map(Recipients::age_keys).collect();
        others.retain(|key| *key != own);
        if !others.is_empty() {
            let others = Vec::from_iter(others).join(", ");
            warning!("existing files also list {others}; add those whom you trust to {RULES_FILE}");
        }
        let text =
            format!("creation_rules:\n  - path_regex: '\\.tfstate(\\.enc)?$'\n    age: {own}\n");
        let detail = format!("encrypts to {own}; add your colleagues and an offline key");
        self.append(&self.repo.checkout.path(RULES_FILE), &text, detail)
    }

    #[expect(
        deprecated,
        reason = "every version of sops reads classic age keys, and only recent ones the others"
    )]
    fn new_key(&mut self) -> Result<String> {
        let named = env::var("SOPS_AGE_KEY_FILE").map(|file| self.repo.checkout.cwd.join(file));
        let path = named.or_else(sops::default_key_file);
        let path = path.ok_or_else(|| {
            error!("there is no place for an age key").hint("set HOME or SOPS_AGE_KEY_FILE")
        })?;
        if fs::present(&path) {
            return Err(error!("{} cannot be read as an age key", path.display()));
        }
        let key = age::x25519::Identity::generate();
        let public = key.to_public().to_string();
        if !self.repo.dry_run {
            fs::create_dirs(fs::parent(&path), 0o700)?;
            self.repo.checkout.ensure_file_ignored(&path)?;
            let secret = key.to_string();
            let text = format!("# public key: {public}\n{}\n", secret.expose_secret());
            fs::write(&path, &text, fs::PRIVATE)?;
        }
        let name = self.repo.checkout.show(&path);
        let detail = "your age key; back it up, since nothing else opens the state";
        self.report.note(&name, Outcome::Created, detail);
        Ok(public)
    }

    fn git_files(&mut self, targets: &[Target]) -> Result<()> {
        let checkout = &self.repo.checkout;
        let mut ignored = IndexSet::from(PLAINTEXT_PATTERNS.map(String::from));
        ignored.extend([".terraform/".into(), format!("{CACHE}/")]);
        let mut encrypted = IndexSet::from(["*.tfstate.enc".to_owned()]);
        let mut is_blocked = false;
        let is_inside =
            |it: &&Target| !it.is_in_cache() && it.plaintext.starts_with(&checkout.root);
        for target in targets.iter().filter(is_inside) {
            let name = fs::name(&target.plaintext);
            if !name.ends_with(".tfstate") {
                ignored.extend(checkout.own_patterns(&target.plaintext));
                encrypted.insert(format!("{}.enc", name.replace(' ', "?")));
            }
            let file = target.encrypted_file();
            is_blocked |= checkout.ignore.own_rule(&file, false).is_some();
            // The usual rule for Terragrunt's generated units also matches the folders that mirror them under `state`.
            let mirrors = file
                .ancestors()
                .filter(|dir| dir.ends_with(GENERATED) && !dir.with_file_name(STACK_FILE).exists());
            for dir in mirrors.filter(|dir| checkout.ignore.own_rule(dir, true).is_some()) {
                ignored.insert(format!("!{}/", checkout.ignore.literal(dir)));
            }
        }
        ignored.extend(is_blocked.then(|| "!*.tfstate.enc".into()));
        self.add_lines(&checkout.path(".gitignore"), ignored)?;
        // Git would merge by lines in a clone that lacks the driver, so only each clone's own file names that.
        let attributes = encrypted
            .iter()
            .flat_map(|name| [format!("{name} diff=tgstate"), format!("{name} -merge")]);
        self.add_lines(&checkout.path(".gitattributes"), attributes.collect())?;
        let Some(git) = &checkout.git else {
            return Ok(());
        };
        encrypted.insert(ledger::FILE.into());
        let attributes = encrypted.iter().map(|name| format!("{name} merge=tgstate"));
        self.add_lines(&git.common.join("info/attributes"), attributes.collect())
    }

    fn add_lines(&mut self, path: &Path, lines: IndexSet<String>) -> Result<()> {
        let present = fs::read_text(path, fs::CONFIG_LIMIT)?.unwrap_or_default();
        let mut missing = Vec::from_iter(lines);
        missing.retain(|line| !present.lines().any(|known| known.trim_end() == line));
        if missing.is_empty() {
            self.report
                .note(&self.repo.checkout.show(path), Outcome::Kept, "");
            return Ok(());
        }
        self.append(path, &(missing.join("\n") + "\n"), some_of(&missing, 8))
    }

    /// git takes the programs from the clone's own configuration, so each clone runs `init` once.
    fn drivers(&mut self) -> Result<()> {
        let Some(git) = &self.repo.checkout.git else {
            return Ok(());
        };
        let program = match (which::which("tgstate"), std::env::current_exe()) {
            (Err(_), Ok(path)) => path.display().to_string(),
            _ => "tgstate".into(),
        };
        for (key, words, purpose) in [
            (
                "diff.tgstate.textconv",
                "textconv",
                "`git diff` shows a summary",
            ),
            (
                "merge.tgstate.driver",
                "merge-driver %O %A %B %P",
                "a later version wins a merge",
            ),
        ] {
            if git.run("config --get", &[key.as_ref()]).is_ok() {
                self.report.note("git config", Outcome::Kept, key);
                continue;
            }
            if !self.repo.dry_run {
                let command = format!("{} {words}", shell_words::quote(&program));
                git.run("config --local", &[key.as_ref(), command.as_ref()])?;
            }
            self.report.note(
                "git config",
                Outcome::Extended,
                format!("{key}, so that {purpose}"),
            );
        }
        Ok(())
    }
}
