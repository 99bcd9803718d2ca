//! Git's merge driver for encrypted states and the ledger, which must never be merged by lines.

use std::path::PathBuf;

use super::options::open_to_read;
use crate::error::{Problem, Result, error};
use crate::fs;

use crate::records::ledger;
use crate::repo::Report;

#[derive(clap::Args)]
pub struct Args {
    base: PathBuf,
    /// Gets the result
    ours: PathBuf,
    theirs: PathBuf,
    /// The file in the repository
    #[arg(allow_hyphen_values = true)]
    path: PathBuf,
}

pub fn run(args: &Args) -> Result<Report> {
    let read = |file| Result::<_>::Ok(fs::read_text(file, fs::STATE_LIMIT)?.unwrap_or_default());
    let (base, ours, theirs) = (read(&args.base)?, read(&args.ours)?, read(&args.theirs)?);
    let merged = match fs::name(&args.path) {
        ledger::FILE => merged_ledger(&base, &ours, &theirs),
        _ => successor(&ours, &theirs),
    };
    let conflict = || {
        format!(
            "<<<<<<< ours\n{}\n=======\n{}\n>>>>>>> theirs\n",
            ours.trim_end(),
            theirs.trim_end()
        )
    };
    fs::write(
        &std::path::absolute(&args.ours).unwrap_or_default(),
        &merged.clone().unwrap_or_else(conflict),
        fs::SHARED,
    )?;
    if merged.is_none() {
        let error = error!(
            "{}: both sides have work that the other lacks",
            args.path.display()
        );
        return Err(error.refused(Problem::Forked).hint("run `tgstate merge`"));
    }
    Ok(Report::default())
}

fn merged_ledger(base: &str, ours: &str, theirs: &str) -> Option<String> {
    let base = ledger::parse(base).unwrap_or_default();
    let merged = ledger::merge(
        &base,
        &ledger::parse(ours).ok()?,
        &ledger::parse(theirs).ok()?,
        None,
    );
    Some(ledger::render(&merged.ok()?))
}

fn successor(ours: &str, theirs: &str) -> Option<String> {
    let encryption = &open_to_read().ok()?.encryption;
    let open = |text: &str| encryption.decrypt_stored(text.into(), "").ok();
    let (ours, theirs) = (open(ours)?, open(theirs)?);
    let (winner, _) = [(&ours, &theirs), (&theirs, &ours)]
        .into_iter()
        .find(|(side, other)| side.supersedes(other))?;
    winner.ciphertext().map(String::from)
}
