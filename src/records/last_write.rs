//! This clone's own memory of what it has entered in the ledger, which no branch, reset or clean takes away.
//!
//! The file has a line of JSON for each change, and the last line for a state counts. A line cut short is passed over.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use crate::checkout::{Checkout, short_hash};
use crate::error::{Context, Result};
use crate::fs;
use crate::model::{LastWrite, StateId};
use crate::threads::lock;

type Workspaces = BTreeMap<String, LastWrite>;

pub struct LastWrites {
    path: PathBuf,
    /// By how they start, which tells the stack. They are parsed only when it is asked about.
    lines: OnceLock<Result<HashMap<String, Vec<String>>>>,
    by_stack: Mutex<HashMap<String, Workspaces>>,
    unsaved: Mutex<String>,
}

/// What follows the stack in a line.
const AFTER_STACK: &str = r#","workspace":"#;

impl LastWrites {
    pub fn new(checkout: &Checkout) -> Self {
        // One clone may hold several roots.
        let name = short_hash(&checkout.clone_wide(&checkout.root), 6);
        let path = checkout.clone_dir().join(format!("written-v1-{name}"));
        let (lines, by_stack, unsaved) = Default::default();
        Self {
            path,
            lines,
            by_stack,
            unsaved,
        }
    }

    fn lines(&self, stack: &str) -> Result<&[String]> {
        let read = || {
            let text = fs::read_text(&self.path, fs::STATE_LIMIT)?.unwrap_or_default();
            let mut lines: HashMap<_, Vec<_>> = HashMap::new();
            for line in text.lines() {
                let (start, _) = line.split_once(AFTER_STACK).unwrap_or_default();
                lines
                    .entry(start.to_owned())
                    .or_default()
                    .push(line.to_owned());
            }
            Ok(lines)
        };
        let all = self
            .lines
            .get_or_init(read)
            .as_ref()
            .map_err(Clone::clone)?;
        let start = format!(r#"[{{"stack":{}"#, serde_json::Value::from(stack));
        Ok(all.get(&start).map_or(&[], Vec::as_slice))
    }

    fn with_stack<T>(&self, stack: &str, work: impl FnOnce(&mut Workspaces) -> T) -> Result<T> {
        let lines = self.lines(stack)?.iter();
        let parse = |line: &String| {
            let (id, mut last): (StateId, LastWrite) = serde_json::from_str(line).ok()?;
            last.address = last.address.in_workspace(&id.workspace);
            Some((id.workspace, last))
        };
        let mut by_stack = lock(&self.by_stack);
        Ok(work(
            by_stack
                .entry(stack.into())
                .or_insert_with(|| lines.filter_map(parse).collect()),
        ))
    }

    pub fn get(&self, id: &StateId) -> Result<Option<LastWrite>> {
        self.with_stack(&id.stack, |all| all.get(&id.workspace).cloned())
    }

    /// A stack's workspaces, but for those that were retired.
    pub fn workspaces(&self, stack: &str) -> Result<Vec<String>> {
        self.with_stack(stack, |all| {
            let live = all.iter().filter(|(_, last)| !last.retired);
            live.map(|(name, _)| name.clone()).collect()
        })
    }

    pub fn set(&self, id: StateId, last: LastWrite) -> Result<()> {
        let line = serde_json::to_string(&(&id, &last)).context("cannot note a write")?;
        if self.with_stack(&id.stack, |all| {
            all.insert(id.workspace.clone(), last.clone())
        })? != Some(last)
        {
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
