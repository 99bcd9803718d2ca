//! This clone's own memory of what it has entered in the ledger, which no branch, reset or clean takes away.
//!
//! The file has a line of JSON for each change, and the last line for a state counts. A line cut short is passed over.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use crate::checkout::{Checkout, short_hash};
use crate::error::{Context, Result};
use crate::fs;
use crate::model::{LastWrite, StateId};
use crate::threads::lock;

type All = BTreeMap<StateId, LastWrite>;

pub struct LastWrites {
    path: PathBuf,
    all: OnceLock<Result<Mutex<All>>>,
    unsaved: Mutex<String>,
}

impl LastWrites {
    pub fn new(checkout: &Checkout) -> Self {
        // One clone may hold several roots.
        let name = short_hash(&checkout.clone_wide(&checkout.root), 6);
        let path = checkout.clone_dir().join(format!("written-v1-{name}"));
        Self {
            path,
            all: OnceLock::new(),
            unsaved: Mutex::default(),
        }
    }

    fn all(&self) -> Result<&Mutex<All>> {
        let read = || {
            let text = fs::read_text(&self.path, fs::STATE_LIMIT)?.unwrap_or_default();
            let mut all = All::new();
            for (id, mut last) in text
                .lines()
                .flat_map(serde_json::from_str::<(StateId, LastWrite)>)
            {
                last.address = last.address.in_workspace(&id.workspace);
                all.insert(id, last);
            }
            Ok(Mutex::new(all))
        };
        self.all.get_or_init(read).as_ref().map_err(Clone::clone)
    }

    pub fn get(&self, id: &StateId) -> Result<Option<LastWrite>> {
        Ok(lock(self.all()?).get(id).cloned())
    }

    /// A stack's workspaces, but for those that were retired.
    pub fn workspaces(&self, stack: &str) -> Result<Vec<String>> {
        let all = lock(self.all()?);
        let live = super::ledger::of_stack(&all, stack).filter(|(_, last)| !last.retired);
        Ok(live.map(|(id, _)| id.workspace.clone()).collect())
    }

    pub fn set(&self, id: StateId, last: LastWrite) -> Result<()> {
        let line = serde_json::to_string(&(&id, &last)).context("cannot note a write")?;
        if lock(self.all()?).insert(id, last.clone()) != Some(last) {
            *lock(&self.unsaved) += &(line + "\n");
        }
        Ok(())
    }

    pub fn save(&self) -> Result<()> {
        match std::mem::take(&mut *lock(&self.unsaved)).as_str() {
            "" => Ok(()),
            lines => fs::append(&self.path, lines),
        }
    }
}
