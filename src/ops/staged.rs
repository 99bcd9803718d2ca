//! `verify --staged`: the pre-commit check. It reads the index, not the work tree, and needs no key.

use super::Report;
use crate::error::{Result, error};
use crate::state::State;
use crate::store::Repo;
use crate::{fs, sops};

pub fn staged(repo: &Repo) -> Result<Report> {
    let git = repo
        .git
        .as_ref()
        .ok_or_else(|| error!("--staged needs a git repository"))?;
    let (mut report, files) = (Report::default(), git.staged()?);
    for (path, blob) in &files {
        let (name, is_sealed) = (repo.show(path), fs::name(path).ends_with(".enc"));
        let unstage = format!(
            "run `git rm --cached -- {}`, and `tgstate encrypt` instead",
            shell_words::quote(&name)
        );
        let problem = match blob
            .as_ref()
            .map(|blob| repo.blob(blob))
            .transpose()?
            .map(fs::decode)
        {
            None if is_sealed => Some((
                "has an unresolved git conflict",
                "run `tgstate merge`".into(),
            )),
            Some(Ok(text)) if is_sealed && text.is_empty() => Some((
                "is empty (zero bytes)",
                "restore it from git, or encrypt again".into(),
            )),
            Some(Ok(text)) if is_sealed && sops::has_conflict_markers(&text) => {
                Some(("has git conflict markers", "run `tgstate merge`".into()))
            }
            Some(Ok(text)) => is_plaintext_state(text).then_some(("is a plaintext state", unstage)),
            _ => None,
        };
        if let Some((what, hint)) = problem {
            report.check(
                &name,
                Err(error!("the staged file {what}")
                    .refused("staged")
                    .hint(hint)),
            );
        }
    }
    if report.checks.is_empty() {
        report.check("staged files", Ok(format!("{} checked", files.len())));
    }
    Ok(report)
}

/// Goes by content. A state that is cut short leaks as much as a whole one.
fn is_plaintext_state(text: String) -> bool {
    let has_keys = ["\"version\"", "\"serial\"", "\"lineage\""].map(|key| text.contains(key));
    if !text.trim_start().starts_with('{')
        || !has_keys[0]
        || !has_keys[1] && !has_keys[2] && !text.contains("\"terraform_version\"")
    {
        return false;
    }
    let head = &text[..text.floor_char_boundary(512)];
    let cut_short = ["\"serial\"", "\"lineage\""]
        .iter()
        .all(|key| head.contains(key))
        && !head.contains("ENC[");
    if sops::is_encrypted(&text) {
        return false;
    }
    let whole = crate::json::members(&text).is_ok();
    if whole {
        State::parse(text).is_ok_and(|state| !state.opaque)
    } else {
        cut_short
    }
}
