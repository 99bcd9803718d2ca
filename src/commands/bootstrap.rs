//! `bootstrap`: prepare a CI job. Tier 0 is decrypted even if Vault or the database fails, since it may be the cure.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::options::{Stacks, Writing};
use crate::engine::{Links, ROOT};
use crate::env::{self, Secret};
use crate::error::{Result, error};
use crate::model::{Purpose, Role, first_blocking, health};
use crate::repo::{BOOTSTRAPPED, Entry, Listing, Loan, Outcome, Reader, Repo, Report, Transaction};
use crate::repo::{check, checks, gather, marked_root, work_on, working_copy};
use crate::stack::Target;
use crate::{fs, notice};

/// The first line of an env file, by which it is told from anything else.
const HEADER: &str = "# Written by `tgstate bootstrap`, which replaces this file.\n";

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tgstate bootstrap --env-file /tmp/tgstate.env\n  . /tmp/tgstate.env"
)]
pub struct Args {
    #[command(flatten)]
    stacks: Stacks,
    /// Write the credentials and the gate's PATH to FILE, for a shell to source [default: GITHUB_ENV under GitHub Actions]
    #[arg(long, value_name = "FILE")]
    env_file: Option<PathBuf>,
    #[command(flatten)]
    writing: Writing,
}

pub fn run(args: &Args) -> Result<Report> {
    let repo = args.writing.open()?;
    let (selection, mut servers) = (args.stacks.select(repo)?, Report::default());
    let vault_works =
        !checks::uses_vault(repo, &selection.stacks) || checks::vault(repo, &mut servers);
    let reached = checks::databases(repo, &selection.stacks, vault_works, &mut servers);
    let reached: Vec<_> = reached.into_iter().flat_map(|(_, stacks)| stacks).collect();
    let paths: HashSet<_> = reached.iter().map(|stack| &stack.path).collect();
    let mut report = selection.each_stack(|default| {
        if default.address.is_remote() && !paths.contains(&default.id.stack) {
            return Ok(Vec::new());
        }
        let targets = selection.targets(default, Listing::Reachable, [])?;
        let prepare = |target: &Target, entry: &mut Entry| prepare(repo, target, entry);
        Ok(work_on(&targets, prepare))
    });
    report.checks = servers.checks;

    let on_github = env::var("GITHUB_ACTIONS") == Some("true");
    let github_env = env::var("GITHUB_ENV").map(|file| fs::resolve(&repo.checkout.cwd.join(file)));
    let file = match (&args.env_file, &github_env) {
        (Some(file), _) => fs::resolve(&repo.checkout.cwd.join(file)),
        (None, Some(file)) if on_github => file.clone(),
        _ => return Ok(report),
    };
    let exported = checks::variables(repo, &reached).and_then(|mut variables| {
        variables.push((BOOTSTRAPPED, Secret::new("1")));
        // A repository with neither settings nor a ledger is not known to the gate otherwise.
        if marked_root(&repo.checkout.root).is_none() {
            variables.push((ROOT, Secret::new(repo.checkout.root.to_string_lossy())));
        }
        for (name, value) in &variables {
            if on_github && ["VAULT_TOKEN", "PGPASSWORD"].contains(name) {
                notice::observer().inspect(|observer| observer.mask(value));
            }
        }
        export(repo, &file, &variables, github_env.as_ref() == Some(&file))
    });
    report.check("variables", exported);
    Ok(report)
}

fn prepare(repo: &Repo, target: &Target, entry: &mut Entry) -> Result<()> {
    if target.address.is_remote() {
        let facts = gather(&mut Reader::unlocked(repo, target), Purpose::Read)?;
        entry.describe_copies(&facts);
        return first_blocking(health(&target.id, &facts), Purpose::Read);
    }
    let mut transaction = Transaction::begin(repo, target)?;
    let facts = check(&mut transaction.reader, Purpose::Read)?;
    Loan::of(repo, target).give_to_user()?;
    match (facts.newest(), facts.version(Role::Stored)) {
        (Some(newest), Some(stored)) if newest.same_as(stored) => {
            return working_copy::decrypt(&mut transaction, stored, None, entry);
        }
        (Some(newest), _) => working_copy::note_unencrypted(newest, entry),
        (None, _) => entry.outcome = Outcome::New,
    }
    transaction.make_private()
}

fn export(
    repo: &Repo,
    file: &Path,
    variables: &[(&str, Secret)],
    for_github: bool,
) -> Result<String> {
    let shown = repo.checkout.show(file);
    if !for_github && !is_replaceable(file)? {
        let error = error!(
            "{shown} was not written by `tgstate bootstrap`, and is perhaps a state or settings"
        );
        return Err(error.hint("it is left as it is; give --env-file a path of its own"));
    }
    let mut text = zeroize::Zeroizing::new(String::from(if for_github { "" } else { HEADER }));
    for (name, value) in variables.iter().map(|(name, value)| (name, value.expose())) {
        if for_github && value.contains(['\n', '\r']) {
            let error = error!("{name} has a line break, which GITHUB_ENV cannot hold safely");
            return Err(error);
        }
        *text += &if for_github {
            format!("{name}={value}\n")
        } else {
            format!("export {name}={}\n", shell_words::quote(value))
        };
    }
    repo.checkout.check_ignorable(file)?;
    if !repo.dry_run {
        repo.checkout.ensure_file_ignored(file)?;
        let links = Links::of_clone(&repo.checkout)?;
        if for_github {
            fs::append(file, &text)?;
        } else {
            *text += &links.shell_line();
            fs::write(file, &text, fs::PRIVATE)?;
        }
        if let Some(paths) = env::var("GITHUB_PATH") {
            fs::append(paths.as_ref(), &format!("{}\n", links.dir.display()))?;
        }
    }
    let names: Vec<_> = variables
        .iter()
        .map(|(name, _)| *name)
        .chain(["PATH"])
        .collect();
    Ok(format!("{} to {shown}", names.join(", ")))
}

fn is_replaceable(file: &Path) -> Result<bool> {
    if !file.is_file() {
        return Ok(!fs::present(file));
    }
    let text = fs::read_text(file, fs::CONFIG_LIMIT);
    Ok(text.is_ok_and(|text| text.is_none_or(|text| text.is_empty() || text.starts_with(HEADER))))
}
