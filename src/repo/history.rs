//! Every version of one state that git, the database or this clone still has.

use std::collections::HashSet;

use super::{Repo, former, recorded};
use crate::backend::{HistoryEntry, HistorySource};
use crate::error::{Error, Result};
use crate::model::{Address, StateId, Version};
use crate::records::KeptCopies;
use crate::stack::{CACHE, Target};

/// The versions, and why any source could not be listed.
pub fn history<'a>(
    repo: &'a Repo,
    target: &'a Target,
    with_remote: bool,
) -> Result<(Vec<HistoryEntry<'a>>, Vec<Error>)> {
    let (mut entries, mut failures) = (Vec::new(), Vec::new());
    let is_wanted = |address: &Address| {
        address
            .path()
            .map_or(with_remote, |path| !path.iter().any(|part| part == CACHE))
    };
    let addresses = [
        target.own_addresses(),
        former::addresses(repo, target, true)?,
    ]
    .concat();
    for address in addresses.into_iter().filter(is_wanted) {
        match repo.backend(target, &address).history() {
            Ok(listed) => entries.extend(listed),
            Err(error) => failures.push(error),
        }
    }
    let formerly = recorded::entry(repo, target)?
        .map(|entry| entry.formerly)
        .unwrap_or_default();
    for stack in [&target.id.stack]
        .into_iter()
        .chain(formerly.iter().map(|former| &former.stack))
    {
        let kept = KeptCopies::of(&repo.checkout, &StateId::new(stack, &target.id.workspace));
        entries.extend(kept.list()?.into_iter().map(|copy| HistoryEntry {
            id: format!("kept-{}", copy.id),
            source: HistorySource::Kept,
            time: copy.milliseconds / 1000,
            author: None,
            live: false,
            load: Box::new(move |label| {
                Ok(Version {
                    label: label.into(),
                    ..repo.encryption.open_file(&copy.path)?
                })
            }),
        }));
    }
    let mut seen = HashSet::new();
    entries.retain(|entry| seen.insert(entry.id.clone()));
    Ok((entries, failures))
}
