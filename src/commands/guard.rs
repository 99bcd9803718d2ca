//! `guard`: Terragrunt's hook, which stops a call outside the gate if its engine would see a missing or old state.

use std::path::{Path, PathBuf};

use super::options::open_for_call;
use crate::engine::{Call, Use};
use crate::env::{self, Engine};
use crate::error::{Context, Kind, Problem, Result, error};
use crate::fs;
use crate::gate::{Placement, Site};
use crate::model::{Purpose, Role, blocks, health};
use crate::repo::{Reader, Repo, Report, gather, stacks, work_on};
use crate::stack::{Target, locate};

const TURN_ON: &str =
    "run `eval \"$(tgstate activate)\"` first, or put `tgstate run --` before the command";

#[derive(clap::Args)]
#[command(after_help = "`tgstate init` adds the hook that runs this. It changes nothing.")]
pub struct Args {
    /// The unit's folder, which a download folder outside the repository does not tell
    #[arg(long, value_name = "DIR")]
    unit: Option<PathBuf>,
    /// The engine's arguments [default: the command that Terragrunt names]
    #[arg(last = true, value_name = "ARGUMENT")]
    arguments: Vec<String>,
}

pub fn run(args: &Args) -> Result<Report> {
    let program = env::var("TG_CTX_TF_PATH").unwrap_or(Engine::usual().program());
    let mut words = args.arguments.clone();
    if words.is_empty() {
        words.push(env::var("TG_CTX_COMMAND").unwrap_or("apply").into());
    }
    let call = Call::parse(
        &Path::new(".").canonicalize().context("cannot enter .")?,
        &words,
    );
    if env::is_gated(program) && Site::of(&call, None)?.is_some() {
        return Ok(Report::default());
    }
    let (Use::Read | Use::Write, Some(site)) =
        (call.usage(), Site::of(&call, args.unit.as_deref())?)
    else {
        return Ok(Report::default());
    };
    let repo = open_for_call(site.root.clone())?;
    let targets = targets(repo, &site, &call, Engine::of(program.as_ref()))?;
    let stacks = work_on(&targets, |target, _| check(repo, &site, &call, target));
    Ok(Report {
        stacks,
        ..Report::default()
    })
}

/// The states that the call uses, and those whose outputs Terragrunt has read for it.
fn targets(repo: &Repo, site: &Site, call: &Call, engine: Engine) -> Result<Vec<Target>> {
    let unit = site.unit_dir(repo, None)?;
    let unit = unit.map(|dir| stacks::at_path(repo, &fs::relative(&site.root, &dir), false));
    let (unit, workspace) = (unit.transpose()?.flatten(), call.workspace());
    let mut targets = Vec::new();
    match Placement::of(repo, site, call, engine) {
        Ok(Some(placement)) => targets.extend(
            placement
                .own
                .into_iter()
                .chain(placement.destination)
                .chain(placement.reads),
        ),
        Ok(None) => {}
        // A hook may run before the folder has its backend.
        Err(error) if error.kind == Kind::Refused(Problem::Unplaced) => {
            targets.extend(unit.iter().filter_map(|unit| repo.target(unit, &workspace)))
        }
        Err(error) => return Err(error),
    }
    if let Some(unit) = unit
        && call.evaluates()
        && call.saved_plan().is_none()
    {
        let workspace = env::var("TF_WORKSPACE").unwrap_or(crate::model::DEFAULT_WORKSPACE);
        let read = locate::dependencies(&repo.finder, &unit).unwrap_or_default();
        targets.extend(
            read.iter()
                .filter_map(|stack| repo.target(stack, workspace)),
        );
    }
    Ok(targets)
}

fn check(repo: &Repo, site: &Site, call: &Call, target: &Target) -> Result<()> {
    let ungated = |what: &str| {
        Err(error!("outside the gate, the engine would {what}")
            .refused(Problem::Ungated)
            .hint(TURN_ON))
    };
    let is_file = !target.address.is_remote();
    let is_encrypted = is_file && fs::present(&target.encrypted_file());
    if is_file
        && site.temporary(&target.plaintext).is_some()
        && (is_encrypted || target.plaintext.exists() || call.usage() == Use::Write)
    {
        return ungated("use an empty state in a temporary work tree");
    }
    // A database that cannot be asked is for the engine to report.
    let facts = gather(&mut Reader::unlocked(repo, target), Purpose::Read);
    let findings = facts.iter().flat_map(|facts| health(&target.id, facts));
    if let Some(finding) = findings
        .into_iter()
        .find(|finding| is_harmful(finding.problem))
    {
        return Err(finding.error);
    }
    if is_encrypted
        && !facts
            .as_ref()
            .is_ok_and(|facts| facts.version(Role::Plaintext).is_some())
        && !target.plaintext.metadata().is_ok_and(|meta| meta.len() > 0)
    {
        return ungated("not see the encrypted state, and would take everything for new");
    }
    if facts.is_ok_and(|facts| facts.is_stale()) {
        return ungated("see a plaintext that is behind the encrypted state");
    }
    Ok(())
}

/// Whether the engine would not see the latest state. What only keeps tgstate from storing it is no reason to stop.
fn is_harmful(problem: Problem) -> bool {
    blocks(problem, Purpose::Read)
        && !matches!(
            problem,
            Problem::Unreadable | Problem::Ignored | Problem::Exposed
        )
}
