//! `list`: where the HCL has each state. It reads none.

use std::sync::Arc;

use super::options::{Stacks, open_to_read};
use crate::error::Result;
use crate::model::DEFAULT_WORKSPACE;
use crate::repo::{Entry, Report};
use crate::stack::Stack;

pub fn run(stacks: &Stacks) -> Result<Report> {
    let repo = open_to_read()?;
    let workspace = stacks.workspace.as_deref().unwrap_or(DEFAULT_WORKSPACE);
    let entry = |stack: &Arc<Stack>| match repo.target(stack, workspace) {
        Some(target) => Entry::new(&target),
        None => Entry::without_state(stack, workspace),
    };
    let entries = stacks.select(repo)?.stacks.iter().map(entry).collect();
    Ok(Report::saving(repo, entries))
}
