//! The name of one state.

use serde::{Deserialize, Serialize};

use crate::error::{Result, error};

pub const DEFAULT_WORKSPACE: &str = "default";

/// A stack's path as its folder, and the settings that select a variant there.
pub fn split_variant(path: &str) -> (&str, Option<&str>) {
    let keys = [
        "path=",
        "workspace_dir=",
        "schema_name=",
        "table_name=",
        "conn_str=",
    ];
    let splits = path
        .match_indices('@')
        .map(|(at, _)| (&path[..at], &path[at + 1..]));
    for (folder, name) in splits {
        if !name.contains('/') && keys.iter().any(|key| name.starts_with(key)) {
            return (folder, Some(name));
        }
    }
    (path, None)
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StateId {
    /// From the root of the repository.
    pub stack: String,
    pub workspace: String,
}

impl StateId {
    pub fn new(stack: &str, workspace: &str) -> Self {
        let (stack, workspace) = (stack.into(), workspace.into());
        Self { stack, workspace }
    }

    pub fn folder(&self) -> &str {
        split_variant(&self.stack).0
    }

    pub fn is_default(&self) -> bool {
        self.workspace == DEFAULT_WORKSPACE
    }

    /// A command line on this state, for a hint.
    pub fn command(&self, verb: &str, flags: &str) -> String {
        let mut stack = shell_words::quote(&self.stack).into_owned();
        if self.stack.starts_with('-') {
            stack.insert_str(0, "./");
        }
        let mut line = format!("tgstate {verb} {stack}");
        if !self.is_default() {
            line += &format!(" --workspace {}", shell_words::quote(&self.workspace));
        }
        format!("`{}`", format!("{line} {flags}").trim_end())
    }

    pub fn run(&self, verb: &str, flags: &str) -> String {
        format!("run {}", self.command(verb, flags))
    }

    /// Refuses a name that would lead out of the workspace folder.
    pub fn check(&self) -> Result<()> {
        let name = &self.workspace;
        if matches!(name.as_str(), "" | "." | "..") || name.contains(['/', '\0']) {
            return Err(error!("`{name}` is not a workspace name"));
        }
        Ok(())
    }
}

impl std::fmt::Display for StateId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.is_default() {
            return f.write_str(&self.stack);
        }
        write!(f, "{} ({})", self.stack, self.workspace)
    }
}
