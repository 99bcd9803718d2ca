//! Finds a state that was copied to another stack, so that two manage the same objects.
//!
//! A shared lineage alone is no fault: a stack is often split by copying its state and removing half from each copy.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock};

use super::{Reader, Repo};
use crate::model::{StateId, Version};
use crate::stack::Target;
use crate::threads::{Memo, lock};

/// A state's serial, and what it manages.
type Objects = (u64, HashSet<String>);

#[derive(Default)]
pub struct Duplicates {
    /// The states in the ledger, and the others that have been seen so far.
    by_lineage: OnceLock<Mutex<HashMap<String, Vec<StateId>>>>,
    objects: Memo<StateId, Arc<Objects>>,
}

impl Duplicates {
    pub fn find(&self, repo: &Repo, target: &Target, stored: &Version) -> Option<StateId> {
        let others = self.others_of_lineage(repo, &target.id, &stored.lineage);
        if others.is_empty() || stored.lineage.is_empty() {
            return None;
        }
        let ours = stored.parts().objects();
        let read = |other: &StateId| Arc::new(objects(repo, other).unwrap_or_default());
        others.into_iter().find(|other| {
            let (serial, theirs) = &*self.objects.get(other.clone(), || read(other));
            // A stack that is gone may be this one before a rename, which matters only if it went further.
            let is_gone = repo
                .owners()
                .is_ok_and(|all| all.gone.contains(&other.stack));
            (!is_gone || *serial > stored.serial)
                && ours.iter().any(|object| theirs.contains(object))
        })
    }

    fn others_of_lineage(&self, repo: &Repo, id: &StateId, lineage: &str) -> Vec<StateId> {
        let mut by_lineage = lock(self.by_lineage.get_or_init(|| {
            let mut recorded: HashMap<_, Vec<StateId>> = HashMap::new();
            for (id, entry) in repo.ledger.saved().unwrap_or_default().iter() {
                let of_lineage = recorded.entry(entry.lineage.clone()).or_default();
                of_lineage.push(id.clone());
            }
            Mutex::new(recorded)
        }));
        let all = by_lineage.entry(lineage.into()).or_default();
        if !all.contains(id) {
            all.push(id.clone());
        }
        all.iter().filter(|other| *other != id).cloned().collect()
    }
}

/// A state that cannot be read says so itself, when its turn comes.
fn objects(repo: &Repo, id: &StateId) -> Option<Objects> {
    let target = match repo.owners().ok()?.stacks.get(&id.stack) {
        Some(stack) => repo.target(stack, &id.workspace)?,
        None => repo.target_at(id.clone(), repo.ledger.entry(id).ok()??.address),
    };
    let found = Reader::unlocked(repo, &target).stored().ok()?;
    let state = found.version()?;
    Some((state.serial, state.parts().objects().into_iter().collect()))
}
