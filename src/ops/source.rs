//! What `--from` and `--to` name: a folder, a file, an id from `history`, a keyword or a git revision.

use std::path::PathBuf;

use super::Job;
use crate::error::{Result, error};
use crate::stack::{DEFAULT_WORKSPACE, Stack};
use crate::store::{Archive, Repo, Slot, Version};

pub(super) enum Source {
    Archive(Archive),
    File(PathBuf),
    /// The errored state, wherever the engine left it.
    Errored,
    /// The version that this work tree last decrypted or encrypted.
    Base,
    Moment(String),
}

impl Source {
    pub fn parse(repo: &Repo, text: &str) -> Result<Self> {
        let path = crate::fs::resolve(&repo.cwd.join(text));
        let is_id = ["git-", "pg-", "kept-"]
            .iter()
            .any(|prefix| text.starts_with(prefix));
        Ok(match text {
            _ if path.exists() && !path.is_dir() => Self::File(path),
            "errored" if !path.exists() => Self::Errored,
            "base" if !path.exists() => Self::Base,
            _ => match Archive::open(repo, text)? {
                Some(archive) => Self::Archive(archive),
                None if is_id => Self::Moment(text.into()),
                None => {
                    return Err(error!(
                        "`{text}` is not a folder, a file, a git revision or an id from `tgstate history`"
                    ));
                }
            },
        })
    }

    /// The workspaces that the source has a state for, or may have.
    pub fn workspaces(&self, job: &Job<'_>, stack: &Stack) -> Result<Vec<String>> {
        if let Some(name) = &job.workspace {
            return Ok(vec![name.clone()]);
        }
        let mut names = job.workspaces(
            stack,
            matches!(self, Self::Moment(_)) && stack.tier() == Some(1),
        )?;
        match self {
            Self::Archive(archive) => {
                super::add_new(&mut names, archive.workspaces(job.repo, stack)?)
            }
            // A file names no workspace, but the ledger may know its lineage.
            Self::File(path) => {
                let lineage = job.repo.version_of_file(path)?.lineage.clone();
                let errored = |name: &String| {
                    job.slot(stack, name)
                        .errored()
                        .is_ok_and(|files| files.contains(path))
                };
                let known = |name: &String| {
                    job.slot(stack, name)
                        .lineage_serial()
                        .is_ok_and(|floor| floor.is_some_and(|floor| floor.lineage == lineage))
                };
                names = vec![
                    names
                        .into_iter()
                        .find(|name| known(name) || errored(name))
                        .unwrap_or_else(|| DEFAULT_WORKSPACE.into()),
                ];
            }
            _ => {}
        }
        Ok(names)
    }

    /// The slot's version, with the errored file that it came from.
    pub fn read(&self, slot: &Slot<'_>) -> Result<Option<(Version, Option<PathBuf>)>> {
        let file = match self {
            Self::File(path) => path.clone(),
            Self::Errored => match &slot.errored()?[..] {
                [] => return Ok(None),
                [only] => only.clone(),
                several => {
                    let names: Vec<_> = several.iter().map(|file| slot.repo.show(file)).collect();
                    return Err(
                        error!("there are several errored states: {}", names.join(", "))
                            .hint("name one with --from"),
                    );
                }
            },
            Self::Archive(archive) => {
                return Ok(archive.read(slot)?.map(|version| (version, None)));
            }
            Self::Base => {
                return Ok(slot
                    .base_version(&slot.plaintext_path())
                    .map(|version| (version, None)));
            }
            Self::Moment(id) => {
                let (moments, failures) = slot.timeline(id.starts_with("pg-"))?;
                return match moments.iter().find(|moment| moment.id == *id) {
                    Some(moment) => Ok(Some((slot.load(moment)?, None))),
                    None => failures.into_iter().next().map_or(Ok(None), Err),
                };
            }
        };
        Ok(Some((
            slot.repo.version_of_file(&file)?,
            slot.repo
                .errored(slot.stack)?
                .contains(&file)
                .then_some(file),
        )))
    }
}
