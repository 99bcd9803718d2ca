//! tgstate called as `tofu`, `terraform` or `terragrunt`, through one of the gate's links.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

use super::options::open_for_call;
use crate::engine::{self, Call, Link, Links, ROOT, Use, terragrunt};
use crate::env::{self, Engine};
use crate::error::{Context, Result};
use crate::gate::{self, CallLog, Placement, Site};
use crate::repo::{Repo, Report, UPDATE, commit, marked_root};
use crate::stack::locate;

pub enum Ending {
    Report(Report),
    /// Terragrunt would take a failure for a dependency with no outputs. An answer that is not JSON does stop it.
    Unreadable(Report),
}

/// Returns only if the gate had something to do. Otherwise this process has become the real program.
pub fn run(link: Link, name: &OsStr, args: &[OsString]) -> Ending {
    let cwd = match Path::new(".").canonicalize().context("cannot enter .") {
        Ok(cwd) => cwd,
        Err(error) => return Ending::Report(Report::failure(error)),
    };
    if link == Link::Terragrunt {
        let failure =
            terragrunt(&cwd, name, args).map_or_else(|error| error, engine::replace_process);
        return Ending::Report(Report::failure(failure));
    }
    let (call, mut opened) = (Call::parse(&cwd, args), None);
    let passed = engine_call(link, &call, args, &mut opened);
    let mut report = passed.unwrap_or_else(Report::failure);
    if CallLog::add(opened.map(|repo| repo.checkout.root.as_path()), &report) {
        // The `run` above says what was stored, and commits it.
        report.stacks.retain(|entry| entry.error.is_some());
    } else if let Some(repo) = opened.filter(|repo| repo.config.git.commit)
        && report.stacks.iter().any(|entry| entry.outcome.is_stored())
    {
        report
            .errors
            .extend(commit(repo, &report, UPDATE, None).err());
    }
    let is_for_terragrunt =
        || Site::of(&call, None).is_ok_and(|site| site.is_some_and(|it| it.cache.is_some()));
    if report.failures().next().is_some() && terragrunt::would_mock(&call) && is_for_terragrunt() {
        return Ending::Unreadable(report);
    }
    Ending::Report(report)
}

fn engine_call(
    link: Link,
    call: &Call,
    args: &[OsString],
    opened: &mut Option<&'static Repo>,
) -> Result<Report> {
    let real_engine = |of_unit: Option<String>| {
        let mut command = link.command(of_unit.as_deref())?;
        command.args(args);
        Result::<_>::Ok(command)
    };
    let site = match call.usage() {
        Use::Nothing => {
            let command = real_engine(engine_of_unit(link, call).unwrap_or_default())?;
            return Err(engine::replace_process(command));
        }
        _ => Site::of(call, None)?,
    };
    let Some(site) = site else {
        return Err(engine::replace_process(real_engine(None)?));
    };
    let repo = *opened.insert(open_for_call(site.root.clone())?);
    let command = real_engine(named_by_unit(link, repo, &site)?)?;
    match Placement::of(
        repo,
        &site,
        call,
        Engine::of(command.get_program().as_ref()),
    )? {
        Some(placement) => Ok(gate::pass(&placement, command)),
        None => Err(engine::replace_process(command)),
    }
}

/// For a call that uses no state.
fn engine_of_unit(link: Link, call: &Call) -> Result<Option<String>> {
    if link.is_up_to_unit()
        && let Some(site) = Site::of(call, None)?
    {
        return named_by_unit(link, open_for_call(site.root.clone())?, &site);
    }
    Ok(None)
}

/// The unit's `terraform_binary`, unless the user has named an engine.
fn named_by_unit(link: Link, repo: &Repo, site: &Site) -> Result<Option<String>> {
    if link.is_up_to_unit()
        && let Some(dir) = site.unit_dir(repo, None)?
    {
        return locate::engine_program(&repo.finder, &dir);
    }
    Ok(None)
}

/// Terragrunt is only told the way to the gate, and what its HCL may ask for.
fn terragrunt(cwd: &Path, name: &OsStr, args: &[OsString]) -> Result<Command> {
    let mut command = Link::Terragrunt.command(None)?;
    let dir = terragrunt::working_dir(cwd, args).unwrap_or(cwd.to_owned());
    let given = env::var(ROOT)
        .map(Path::new)
        .filter(|root| dir.starts_with(root));
    let root = marked_root(&dir).or(given);
    command.env(ROOT, root.unwrap_or("".as_ref()));
    // Above a repository, its units may still be reached. Only Terragrunt knows their `terraform_binary` then.
    let is_routed = root.is_some() || terragrunt::named_engine(args).is_some();
    let (true, Some(links)) = (is_routed, Links::around(name)) else {
        command.args(args);
        return Ok(command);
    };
    // Settings that cannot be read stop only the calls that need them.
    let repo = root.and_then(|root| open_for_call(root.to_owned()).ok());
    let variables = repo.and_then(|repo| repo.databases.variables_at_hand().ok());
    command.envs(
        variables
            .iter()
            .flatten()
            .map(|(name, value)| (name, value.expose())),
    );
    engine::pass_paths(&mut command);
    terragrunt::pass_arguments(&mut command, args, &links);
    Ok(command)
}
