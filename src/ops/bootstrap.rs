//! `bootstrap`: prepare a CI job. Tier 0 is decrypted even if Vault or the database fails, since it may be the cure.

use std::path::Path;

use super::{Job, Report, decrypt, doctor};
use crate::env::{self, Secret};
use crate::error::{Result, error};
use crate::fs;
use crate::store::Repo;

/// Returns the report, and the secrets that GitHub Actions must be told to mask.
pub fn bootstrap(job: &Job<'_>, env_file: Option<&Path>) -> (Report, Vec<Secret>) {
    let (repo, mut checks) = (job.repo, Report::default());
    if doctor::uses_vault(repo, &job.stacks) {
        doctor::vault(repo, &mut checks);
    }
    let reachable: Vec<_> = doctor::databases(repo, &job.stacks, &mut checks)
        .into_iter()
        .flat_map(|(_, stacks)| stacks)
        .collect();
    let mut report = job.each_stack(|stack| {
        let mut workspaces = job.workspaces(stack, false)?;
        workspaces.retain(|_| {
            stack.tier() == Some(0) || reachable.iter().any(|known| known.path == stack.path)
        });
        Ok(job.each_of(stack, &workspaces, |slot, entry| {
            if stack.tier() == Some(0) {
                return decrypt::decrypt_slot(slot, entry, None);
            }
            // A job that goes on against a lost database would create everything again.
            let survey = slot.survey(|place| slot.read(place))?;
            super::status::describe(slot, &survey, entry);
            let Some(danger) = survey.dangers.into_iter().next() else {
                return Ok(());
            };
            if slot.is_settled()? || danger.exit_code() != 3 {
                return Err(danger);
            }
            (entry.outcome, entry.hint) = (danger.outcome(), danger.hint);
            Ok(())
        }))
    });
    report.checks = checks.checks;

    let github = env::var("GITHUB_ENV")
        .filter(|_| env::var("GITHUB_ACTIONS") == Some("true"))
        .map(Path::new);
    let Some(file) = env_file
        .or(github)
        .map(|file| fs::resolve(&repo.cwd.join(file)))
    else {
        return (report, Vec::new());
    };
    let variables = repo
        .database_variables(&reachable)
        .map(|database| [repo.vault_variables(), database].concat());
    let for_github =
        env::var("GITHUB_ENV").is_some_and(|known| fs::resolve(Path::new(known)) == file);
    report.check(
        "variables",
        variables
            .clone()
            .and_then(|variables| export(repo, &file, &variables, for_github)),
    );
    let secret = |(name, _): &(&str, Secret)| {
        matches!(*name, "VAULT_TOKEN" | "PGPASSWORD") && env::var("GITHUB_ACTIONS") == Some("true")
    };
    (
        report,
        variables
            .into_iter()
            .flatten()
            .filter(secret)
            .map(|(_, value)| value)
            .collect(),
    )
}

fn export(
    repo: &Repo,
    file: &Path,
    variables: &[(&str, Secret)],
    for_github: bool,
) -> Result<String> {
    // Every state, plain or encrypted, is a JSON object, and no file of variables is.
    if file.is_file()
        && fs::read_text(file, fs::STATE_LIMIT)?
            .is_some_and(|text| text.trim_start().starts_with('{'))
    {
        return Err(error!(
            "{} holds JSON, perhaps a state, and is left as it is",
            repo.show(file)
        )
        .hint("give --env-file a path of its own"));
    }
    let mut text = zeroize::Zeroizing::new(String::new());
    for (name, value) in variables {
        if for_github && value.expose().contains(['\n', '\r']) {
            return Err(error!(
                "{name} has a line break, which GITHUB_ENV cannot hold safely"
            ));
        }
        let line = if for_github {
            format!("{name}={}\n", value.expose())
        } else {
            format!("export {name}={}\n", shell_words::quote(value.expose()))
        };
        text.push_str(&line);
    }
    if !repo.options.dry_run {
        repo.hide_file(file)?;
        if for_github {
            fs::append(file, &text)
        } else {
            fs::write(file, &text, fs::PRIVATE)
        }?;
    }
    let names: Vec<_> = variables.iter().map(|(name, _)| *name).collect();
    Ok(format!(
        "{} to {}",
        if names.is_empty() {
            "none".into()
        } else {
            names.join(", ")
        },
        repo.show(file)
    ))
}
