//! `doctor`: check each link of the set-up in order, and change nothing. A link that depends on a broken one is skipped.

use std::collections::BTreeSet;

use indexmap::IndexSet;

use super::options::{Stacks, open_to_read};
use crate::engine::ROOT;
use crate::env::{self, Engine};
use crate::error::{Problem, Result, error, some_of};
use crate::model::{Finding, Purpose, Role, health};
use crate::pg::{Server, schema};
use crate::repo::{Outcome, Reader, Repo, Report, Selection, checks, gather, marked_root};
use crate::stack::{BackendConfig, Stack, Target, Tier};
use crate::vault::{TransitKey, credentials};
use crate::{fs, threads};

pub fn run(stacks: &Stacks) -> Result<Report> {
    let mut report = Report::default();
    match open_to_read().and_then(|repo| stacks.select(repo)) {
        Ok(selection) => examine(&selection, &mut report),
        Err(error) => _ = report.check("settings", Err(error)),
    }
    Ok(report)
}

/// What `health` says of one stack's default workspace.
struct Examined {
    target: Target,
    findings: Vec<Finding>,
    is_encrypted: bool,
    transit: Vec<TransitKey>,
}

fn examine_state(repo: &Repo, target: &Target) -> Option<Examined> {
    let facts = gather(&mut Reader::unlocked(repo, target), Purpose::Verify).ok()?;
    let transit = facts.recipients.iter().flat_map(|all| all.transit_keys());
    Some(Examined {
        target: target.clone(),
        findings: health(&target.id, &facts),
        is_encrypted: facts.version(Role::Stored).is_some(),
        transit: transit.cloned().collect(),
    })
}

fn examine(selection: &Selection<'_>, report: &mut Report) {
    let (repo, stacks) = (selection.repo, &selection.stacks);
    let mut local = stacks.iter().filter(|stack| stack.files().is_some());
    let locks = local.try_for_each(|stack| checks::check_lock_path(repo, &stack.path));
    let settings = repo.ledger.saved().and(locks);
    report.check("settings", settings.map(|()| "valid".into()));
    let examine = |target: &Target| examine_state(repo, target);
    let all = threads::map(&selection.defaults(), threads::WORKERS, examine);
    let all: Vec<_> = all.iter().flatten().collect();
    let mut local = all.clone();
    local.retain(|state| !state.target.address.is_remote());
    let counted = none_has(&all, Problem::Shared).and_then(|()| count_stacks(selection));
    report.check("stacks", counted);
    let transit: BTreeSet<_> = local.iter().flat_map(|state| &state.transit).collect();
    let recipients =
        none_has(&local, Problem::Unwritable).map(|()| "every Tier 0 stack has a rule".into());
    if !local.is_empty() && report.check("recipients", recipients) {
        report.check("keys", keys(repo, &local, !transit.is_empty()));
    }
    let with_vault = checks::uses_vault(repo, stacks) || !transit.is_empty();
    let vault_works = !with_vault || checks::vault(repo, report);
    if with_vault && vault_works {
        let paths = capabilities(selection, &local, &transit);
        report.check("vault capabilities", paths);
    }
    for (server, stacks) in checks::databases(repo, stacks, vault_works, report) {
        check_pooler(&server, report);
        report.check("privileges", privileges(&server, &stacks));
    }
    report.check("ignore rules", ignore_rules(repo, &local));
    check_gate(repo, report);
    let troubled = all.iter().filter(|state| !state.findings.is_empty());
    let troubled: Vec<_> = troubled.map(|state| &state.target.id).collect();
    if !troubled.is_empty() && report.failures().next().is_none() {
        let names = some_of(&troubled, 3);
        let detail = format!("`tgstate status` says what to do about {names}");
        report.note("states", Outcome::Warning, detail);
    }
}

fn check_gate(repo: &Repo, report: &mut Report) {
    let named = env::var("TG_TF_PATH").filter(|program| !env::is_tgstate(program.as_ref()));
    let engine = named.unwrap_or(Engine::usual().program());
    if marked_root(&repo.checkout.root).is_none() && env::var(ROOT).is_none() {
        report.note(
            "gate",
            Outcome::Warning,
            "off in this repository, which has no settings file; `tgstate init` adds one",
        );
    } else if ["terragrunt", "tofu", "terraform"]
        .into_iter()
        .all(env::is_gated)
    {
        report.note("gate", Outcome::Ok, "on");
    } else {
        report.note(
            "gate",
            Outcome::Warning,
            "off in this shell; `eval \"$(tgstate activate)\"` turns it on",
        );
    }
    match env::real_program(engine) {
        Some(program) => report.note("engine", Outcome::Ok, program.display().to_string()),
        None => report.note(
            "engine",
            Outcome::Warning,
            format!("{engine} is not installed"),
        ),
    }
}

fn none_has(states: &[&Examined], problem: Problem) -> Result<()> {
    for state in states {
        let mut findings = state.findings.iter();
        if let Some(finding) = findings.find(|finding| finding.problem == problem) {
            return Err(finding.error.clone().within(&state.target.id));
        }
    }
    Ok(())
}

fn count_stacks(selection: &Selection<'_>) -> Result<String> {
    for stack in &selection.stacks {
        match &stack.backend {
            BackendConfig::Unknown(error) => return Err(error.clone().within(&stack.path)),
            BackendConfig::Pg(pg) => pg.table.check().map_err(|it| it.within(&stack.path))?,
            _ => {}
        }
    }
    let count = |tier| {
        let tiers = selection.stacks.iter().map(|stack| stack.tier());
        tiers.filter(|own| *own == Some(tier)).count()
    };
    let (zero, one) = (count(Tier::Zero), count(Tier::One));
    Ok(format!("{zero} in Tier 0, {one} in Tier 1"))
}

fn keys(repo: &Repo, local: &[&Examined], has_transit: bool) -> Result<String> {
    none_has(local, Problem::Unreadable)?;
    let opened = local.iter().filter(|state| state.is_encrypted).count();
    let has_key = repo.encryption.keyring.identities.exist();
    if opened == 0 && !has_key && !has_transit {
        let hint = "set SOPS_AGE_KEY_FILE, or run `tgstate init`";
        return Err(error!("no age key was found").hint(hint));
    }
    let mut caveat = "";
    if !has_key {
        caveat = "; with no age key, none will while Vault is down";
    }
    Ok(format!("{opened} encrypted states open{caveat}"))
}

type Keys<'a> = BTreeSet<&'a TransitKey>;

fn capabilities(of: &Selection<'_>, local: &[&Examined], transit: &Keys<'_>) -> Result<String> {
    let (repo, mut paths) = (of.repo, transit.len());
    if let Some(path) = &repo.config.postgres.vault_credentials
        && checks::uses_vault_login(repo, &of.stacks)
    {
        credentials::require(&repo.vault, path)?;
        paths += 1;
    }
    for state in local {
        let Some(lock) = repo.journal.fetch(&state.target.id.stack)? else {
            break;
        };
        lock.check_capabilities()?;
        paths += 1;
    }
    for key in transit {
        key.require(&repo.vault, &["encrypt", "decrypt"])?;
    }
    Ok(format!("{paths} paths"))
}

fn check_pooler(server: &Server, report: &mut Report) {
    match server.is_pooled() {
        Ok(true) => {
            let detail = format!(
                "a pooler stands before {}: tgstate's writes are safe through it, but in transaction mode the \
                 engines' locks are not; connect the engines directly, or pool by session",
                server.info.label()
            );
            report.note("pooler", Outcome::Warning, detail);
        }
        direct => _ = report.check("pooler", direct.map(|_| "none".into())),
    }
}

fn privileges(server: &Server, stacks: &[&Stack]) -> Result<String> {
    let (mut statements, mut with_history) = (IndexSet::new(), 0);
    for pg in stacks.iter().filter_map(|stack| stack.pg()) {
        with_history += usize::from(schema::catalog(server, &pg.table)?.trigger);
        statements.extend(schema::missing_grants(server, &pg.table, &pg.creation)?);
    }
    if !statements.is_empty() {
        let statements = Vec::from_iter(statements).join("\n");
        let hint = format!("as an administrator, run:\n{statements}");
        return Err(error!("the database role lacks privileges").hint(hint));
    }
    let history = format!("{with_history} of {} tables keep history", stacks.len());
    Ok(format!("sufficient; {history}"))
}

fn ignore_rules(repo: &Repo, local: &[&Examined]) -> Result<String> {
    none_has(local, Problem::Ignored)?;
    none_has(local, Problem::Exposed)?;
    if repo.checkout.git.is_none() {
        return Ok("no git repository".into());
    }
    let plaintexts = local.iter().map(|state| &state.target.plaintext);
    let mut unignored: Vec<_> = plaintexts.collect();
    unignored.retain(|path| !repo.checkout.is_ignored(path));
    if let Some(path) = unignored.iter().find(|path| fs::present(path)) {
        let error = error!("git sees the plaintext {}", repo.checkout.show(path));
        return Err(error.hint("run `tgstate init`"));
    }
    if unignored.is_empty() {
        return Ok("encrypted files reach git, and plaintexts do not".into());
    }
    Ok("encrypted files reach git; `tgstate init` adds rules for plaintexts".into())
}
