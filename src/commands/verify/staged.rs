//! `verify --staged`: the pre-commit check. It reads the index, not the work tree, and needs no key.

use crate::error::{Problem, Result, error};
use crate::repo::{Repo, Report};
use crate::state::State;
use crate::{fs, sops};

pub fn run(repo: &Repo) -> Result<Report> {
    let Some(git) = &repo.checkout.git else {
        return Err(error!("--staged needs a git repository"));
    };
    let (mut report, files) = (Report::default(), git.staged()?);
    for (path, blob) in &files {
        let (name, is_encrypted) = (repo.checkout.show(path), fs::name(path).ends_with(".enc"));
        let bytes = blob.as_ref().map(|blob| git.blob_bytes(blob)).transpose()?;
        let quoted = shell_words::quote(&name);
        let unstage = format!("run `git rm --cached -- {quoted}`, and `tgstate encrypt` instead");
        let (what, hint) = match bytes.map(fs::decode) {
            None if is_encrypted => ("has an unresolved git conflict", "run `tgstate merge`"),
            Some(Ok(text)) if is_encrypted && text.is_empty() => (
                "is empty (zero bytes)",
                "restore it from git, or encrypt again",
            ),
            Some(Ok(text)) if is_encrypted && sops::has_conflict_markers(&text) => {
                ("has git conflict markers", "run `tgstate merge`")
            }
            Some(Ok(text)) if is_plaintext_state(&text) => ("is a plaintext state", &*unstage),
            _ => continue,
        };
        let error = error!("the staged file {what}").refused(Problem::Staged);
        report.check(&name, Err(error.hint(hint)));
    }
    if report.checks.is_empty() {
        report.check("staged files", Ok(format!("{} checked", files.len())));
    }
    Ok(report)
}

/// Goes by content. A state that is cut short leaks as much as a whole one.
fn is_plaintext_state(text: &str) -> bool {
    let has_keys = ["\"version\"", "\"serial\"", "\"lineage\""].map(|key| text.contains(key));
    let has_more = has_keys[1] || has_keys[2] || text.contains("\"terraform_version\"");
    if !text.trim_start().starts_with('{') || !has_keys[0] || !has_more {
        return false;
    }
    let head = &text[..text.floor_char_boundary(512)];
    let has_identity = head.contains("\"serial\"") && head.contains("\"lineage\"");
    let cut_short = has_identity && !head.contains("ENC[");
    if sops::is_encrypted(text) {
        return false;
    }
    match crate::json::members(text) {
        Ok(_) => State::parse(text.into()).is_ok_and(|state| !state.opaque),
        Err(_) => cut_short,
    }
}
