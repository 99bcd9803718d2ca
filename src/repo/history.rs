//! Every version of one state that git, the database or this clone still has.

use std::collections::HashSet;

use super::former::{self, Reach};
use super::{Repo, recorded};
use crate::backend::{HistoryEntry, HistorySource};
use crate::error::{Error, Result};
use crate::model::{Address, StateId, Version};
use crate::records::KeptCopies;
use crate::stack::{CACHE, Target};

/// The versions, and why any source could not be listed.
type History<'a> = (Vec<HistoryEntry<'a>>, Vec<Error>);

pub fn history<'a>(repo: &'a Repo, target: &'a Target, reach: Reach) -> Result<History<'a>> {
    let (mut entries, mut failures) = (Vec::new(), Vec::new());
    let is_wanted = |address: &Address| match address.path() {
        Some(path) => !path.iter().any(|part| part == CACHE),
        None => reach == Reach::Everywhere,
    };
    let addresses = [target.own_addresses(), former::addresses(repo, target)?].concat();
    for address in addresses.into_iter().filter(is_wanted) {
        match repo.backend(target, &address).history() {
            Ok(listed) => entries.extend(listed),
            Err(error) => failures.push(error),
        }
    }
    let mut stacks = vec![target.id.stack.clone()];
    if let Some(entry) = recorded::entry(repo, target)? {
        stacks.extend(entry.formerly.into_iter().map(|former| former.stack));
    }
    for stack in stacks {
        let kept = KeptCopies::of(&repo.checkout, &StateId::new(&stack, &target.id.workspace));
        entries.extend(kept.list()?.into_iter().map(|copy| HistoryEntry {
            id: format!("kept-{}", copy.id),
            source: HistorySource::Kept,
            time: copy.milliseconds / 1000,
            author: None,
            live: false,
            load: Box::new(move |label| {
                let (label, version) = (label.into(), repo.encryption.open_file(&copy.path)?);
                Ok(Version { label, ..version })
            }),
        }));
    }
    let mut seen = HashSet::new();
    entries.retain(|entry| seen.insert(entry.id.clone()));
    Ok((entries, failures))
}
