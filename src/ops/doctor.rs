//! `doctor`: check each link of the set-up in order, and change nothing. A link that depends on a broken one is skipped.

use std::collections::{BTreeMap, BTreeSet};

use super::claims::Claims;
use super::{Job, Report};
use crate::error::{Result, error, some_of};
use crate::fs;
use crate::pg::Server;
use crate::stack::{Backend, Stack};
use crate::store::{Repo, Slot, creation, table_of};

pub fn doctor(job: &Job<'_>) -> Report {
    let (repo, mut report) = (job.repo, Report::default());
    let slots = job.default_slots();
    let local: Vec<_> = slots
        .iter()
        .filter(|slot| slot.stack.tier() == Some(0))
        .collect();
    report.check(
        "settings",
        repo.ledger
            .saved()
            .and_then(|_| super::run::check_lock_paths(repo))
            .map(|()| "valid".into()),
    );
    report.check("stacks", stacks(job, &slots));
    let recipients = each(&local, |slot| slot.recipients());
    let transit: BTreeSet<_> = recipients
        .iter()
        .flatten()
        .flat_map(|recipients| recipients.transit_keys().cloned())
        .collect();
    if !local.is_empty()
        && report.check(
            "recipients",
            recipients.map(|_| "every Tier 0 stack has a rule".into()),
        )
    {
        report.check("keys", keys(repo, &local, !transit.is_empty()));
    }
    let with_vault = uses_vault(repo, &job.stacks) || !transit.is_empty();
    if with_vault && vault(repo, &mut report) {
        let locks = repo
            .config
            .vault
            .lock
            .iter()
            .flat_map(|pattern| local.iter().map(|slot| pattern.fill(&slot.stack.path)));
        let credentials = repo
            .config
            .postgres
            .vault_credentials
            .iter()
            .filter(|_| uses_vault_login(repo, &job.stacks));
        let checks = credentials
            .map(|path| repo.vault.require_credentials(path))
            .chain(locks.map(|path| repo.vault.require_lock(&path)));
        let checks = checks
            .chain(
                transit
                    .iter()
                    .map(|key| repo.vault.require_transit(key, &["encrypt", "decrypt"])),
            )
            .collect::<Result<Vec<()>>>();
        report.check(
            "vault capabilities",
            checks.map(|checks| format!("{} paths", checks.len())),
        );
    }
    for (server, stacks) in databases(repo, &job.stacks, &mut report) {
        match server.is_pooled() {
            Ok(true) => {
                let error = error!(
                    "a pooler stands before {}: tgstate's writes are safe through it, but in transaction mode the engines' locks are not",
                    server.info.label()
                );
                report.note(
                    "pooler",
                    "warning",
                    format!("{error}; connect the engines directly, or pool by session"),
                );
            }
            direct => _ = report.check("pooler", direct.map(|_| "none".into())),
        }
        report.check("privileges", privileges(&server, &stacks));
    }
    report.check("ignore rules", ignore_rules(repo, &local));
    report
}

fn each<T>(slots: &[&Slot<'_>], check: impl Fn(&Slot<'_>) -> Result<T>) -> Result<Vec<T>> {
    slots
        .iter()
        .map(|slot| check(slot).map_err(|error| error.within(&slot.stack.path)))
        .collect()
}

fn stacks(job: &Job<'_>, slots: &[Slot<'_>]) -> Result<String> {
    for stack in &job.stacks {
        if let Backend::Unknown(error) = &stack.backend {
            return Err(error.clone().within(&stack.path));
        }
    }
    let claims = Claims::of(job)?;
    each(&slots.iter().collect::<Vec<_>>(), |slot| {
        claims.check_home(slot)
    })?;
    let count = |tier| {
        job.stacks
            .iter()
            .filter(|stack| stack.tier() == Some(tier))
            .count()
    };
    Ok(format!("{} in Tier 0, {} in Tier 1", count(0), count(1)))
}

fn keys(repo: &Repo, local: &[&Slot<'_>], has_transit: bool) -> Result<String> {
    let opened = each(local, |slot| {
        slot.read(&slot.sealed())?
            .incoming()
            .map(|found| found.is_some())
    })?
    .into_iter()
    .filter(|found| *found)
    .count();
    let has_key = repo.keyring.identities.exist();
    if opened == 0 && !has_key && !has_transit {
        return Err(
            error!("no age key was found").hint("set SOPS_AGE_KEY_FILE, or run `tgstate init`")
        );
    }
    Ok(format!(
        "{opened} encrypted states open{}",
        if has_key {
            ""
        } else {
            "; with no age key, none will while Vault is down"
        }
    ))
}

fn uses_vault_login(repo: &Repo, stacks: &[Stack]) -> bool {
    stacks.iter().any(|stack| {
        stack.tier() == Some(1) && repo.server(stack).is_ok_and(|server| server.uses_login())
    })
}

pub(super) fn uses_vault(repo: &Repo, stacks: &[Stack]) -> bool {
    let settings = &repo.config.vault;
    repo.vault.has_login()
        || settings.lock.is_some()
        || settings.transit_key.is_some()
        || uses_vault_login(repo, stacks)
}

pub(super) fn vault(repo: &Repo, report: &mut Report) -> bool {
    let vault = &repo.vault;
    let origin = |address: &str| {
        url::Url::parse(address)
            .ok()
            .filter(|url| url.has_host())
            .map_or("set".into(), |url| url.origin().ascii_serialization())
    };
    let lasts = |left: Option<_>| {
        left.map_or("valid".into(), |left| {
            format!("valid for {}", humantime::format_duration(left))
        })
    };
    report.check("vault address", vault.address().map(origin))
        && report.check(
            "vault seal",
            vault
                .check_health()
                .map(|()| "reachable and unsealed".into()),
        )
        && report.check("vault token", vault.check_token().map(lasts))
}

/// Connects to each server of the Tier 1 stacks, and returns those that answer, with their stacks.
pub(super) fn databases<'a>(
    repo: &Repo,
    stacks: &'a [Stack],
    report: &mut Report,
) -> Vec<(std::sync::Arc<Server>, Vec<&'a Stack>)> {
    let (mut servers, mut failures) = (BTreeMap::new(), BTreeMap::new());
    for stack in stacks.iter().filter(|stack| stack.tier() == Some(1)) {
        match repo.server(stack) {
            Ok(server) => servers
                .entry(server.info.label())
                .or_insert_with(|| (server, Vec::new()))
                .1
                .push(stack),
            Err(error) => drop(failures.insert(error.message.clone(), error)),
        }
    }
    failures
        .into_values()
        .for_each(|error| _ = report.check("database", Err(error)));
    let vault_failed = report.checks.iter().any(|check| {
        check.name.starts_with("vault ")
            && check.name != "vault capabilities"
            && check.error.is_some()
    });
    let mut connect = |server: &Server| {
        if server.uses_login() && vault_failed {
            report.note(
                "database",
                "skipped",
                "its credentials come from Vault".into(),
            );
            return false;
        }
        let tls = server
            .info
            .get("sslmode")
            .filter(|_| !server.info.is_socket())
            .unwrap_or(if server.info.is_socket() {
                "a Unix socket"
            } else {
                "require"
            });
        let tls = if server.info.is_socket() {
            tls.into()
        } else {
            format!("sslmode={tls}")
        };
        report.check(
            "credentials",
            server
                .credentials(None)
                .map(|(user, _)| format!("user {user}")),
        ) && report.check(
            "database",
            server
                .is_pooled()
                .map(|_| format!("{}, {tls}, primary, UTF8", server.info.label())),
        )
    };
    servers
        .into_values()
        .filter(|(server, _)| connect(server))
        .collect()
}

fn privileges(server: &Server, stacks: &[&Stack]) -> Result<String> {
    let (mut statements, mut with_history) = (Vec::new(), 0);
    for stack in stacks {
        let Backend::Pg(pg) = &stack.backend else {
            continue;
        };
        with_history += usize::from(server.catalog(&table_of(pg))?.trigger);
        for statement in server.missing_grants(&table_of(pg), &creation(pg))? {
            statements.extend((!statements.contains(&statement)).then_some(statement));
        }
    }
    if !statements.is_empty() {
        return Err(error!("the database role lacks privileges").hint(format!(
            "as an administrator, run:\n{}",
            statements.join("\n")
        )));
    }
    Ok(format!(
        "sufficient; {with_history} of {} tables keep history",
        stacks.len()
    ))
}

fn ignore_rules(repo: &Repo, local: &[&Slot<'_>]) -> Result<String> {
    each(local, |slot| slot.check_reaches_git())?;
    let Some(git) = &repo.git else {
        return Ok("no git repository".into());
    };
    let (tracked, plaintexts) = (
        git.tracked()?,
        local
            .iter()
            .map(|slot| slot.plaintext_path())
            .filter(|path| path.starts_with(&git.top)),
    );
    let (mut exposed, mut unignored) = (Vec::new(), 0);
    for path in plaintexts {
        let ignored = repo.ignore.rule(&path).is_some();
        unignored += usize::from(!ignored);
        exposed.extend(
            (tracked.contains(&path) || !ignored && fs::present(&path)).then(|| repo.show(&path)),
        );
    }
    if !exposed.is_empty() {
        return Err(error!("git sees the plaintext {}", some_of(&exposed, 3))
            .hint("run `tgstate init`, and `git rm --cached` any that is tracked"));
    }
    Ok(if unignored > 0 {
        "encrypted files reach git; `tgstate init` adds rules for plaintexts"
    } else {
        "encrypted files reach git, and plaintexts do not"
    }
    .into())
}

/// The report when not even the settings or the stacks can be read.
pub fn unusable(error: crate::error::Error) -> Report {
    let mut report = Report::default();
    report.check("settings", Err(error));
    report
}
