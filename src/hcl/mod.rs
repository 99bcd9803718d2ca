//! Evaluates as much of Terragrunt's and Terraform's HCL as it takes to find a backend.
//!
//! An answer is exact or it is a [`Problem`]: nothing is guessed and nothing is run. A problem inside a collection
//! waits there as a value, so only what the answer needs can fail it.

mod edit;
mod eval;
mod functions;
mod json_module;
pub mod module;
mod template;
mod terragrunt;
mod units;
mod value;
mod variables;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use edit::add_to_terraform_block;
use hcl_edit::Span;
use hcl_edit::structure::Body;
pub use module::{BackendBlock, Content, Module, is_module_file};
use regex::Regex;
pub use terragrunt::{CONFIG_NAMES, Config, included_files, render};
pub use units::{GENERATED, STACK_FILE, Unit, units};
pub use value::{Map, Value};
pub use variables::{Inputs, VariableFlag};

use crate::fs;
use crate::threads::Memo;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// Terragrunt fails here too, so `try` and `can` may catch it.
    Invalid,
    /// Terragrunt may know the answer.
    Unsupported,
    /// Nothing is gained by asking Terragrunt: a cycle, a limit or an unreadable file.
    Fatal,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub severity: Severity,
    pub cause: String,
    /// The file and line.
    pub place: Option<String>,
}

pub type Outcome<T> = Result<T, Problem>;

impl Severity {
    pub fn because(self, cause: impl Into<String>) -> Problem {
        Problem {
            severity: self,
            cause: cause.into(),
            place: None,
        }
    }
}

impl Problem {
    /// Says where it arose, unless that is known.
    fn or_at(mut self, file: &File, part: &impl Span) -> Self {
        let offset = part.span().map_or(0, |span| span.start);
        self.place.get_or_insert_with(|| file.place(offset));
        self
    }
}

impl From<Problem> for crate::error::Error {
    fn from(problem: Problem) -> Self {
        let error = Self::new(problem.cause);
        problem.place.into_iter().fold(error, Self::within)
    }
}

impl From<crate::error::Error> for Problem {
    fn from(error: crate::error::Error) -> Self {
        Severity::Fatal.because(error.message)
    }
}

struct File {
    path: PathBuf,
    /// The path as messages give it.
    label: String,
    text: String,
    body: Body,
}

impl File {
    fn parse(path: &Path, label: String, text: &str) -> Outcome<Self> {
        let text = without_empty_heredocs(text);
        let body = hcl_edit::parser::parse_body(&text).map_err(|error| {
            let problem = match error.message() {
                cause if cause.contains("at most") => {
                    Severity::Fatal.because(format!("past a limit: {cause}"))
                }
                cause => Severity::Unsupported.because(cause),
            };
            let place = Some(format!("{label}:{}", error.location().line()));
            Problem { place, ..problem }
        })?;
        Ok(Self {
            path: path.to_owned(),
            label,
            text,
            body,
        })
    }

    fn place(&self, offset: usize) -> String {
        let breaks = self.text.bytes().take(offset).filter(|byte| *byte == b'\n');
        format!("{}:{}", self.label, breaks.count() + 1)
    }
}

/// The parser reads past the end of an empty heredoc, so each becomes the empty string that it means.
fn without_empty_heredocs(text: &str) -> String {
    let mut lines: Vec<String> = text.split('\n').map(String::from).collect();
    for index in 1..lines.len() {
        if let Some((before, marker)) = lines[index - 1].rsplit_once("<<")
            && !marker.is_empty()
            && marker.trim_start_matches('-') == lines[index].trim()
        {
            (lines[index - 1], lines[index]) = (format!("{before}\"\""), String::new());
        }
    }
    lines.join("\n")
}

/// Parses each file and compiles each pattern once, for all stacks.
pub struct Loader {
    root: PathBuf,
    git_top: Option<PathBuf>,
    files: Memo<PathBuf, Outcome<Arc<File>>>,
    patterns: Memo<String, Option<Regex>>,
}

impl Loader {
    pub fn new(root: &Path, git_top: Option<&Path>) -> Self {
        let git_top = git_top.map(Path::to_owned);
        Self {
            root: root.to_owned(),
            git_top,
            files: Memo::default(),
            patterns: Memo::default(),
        }
    }

    pub fn has_include(&self, config: &Path) -> Outcome<bool> {
        Ok(self.load(config)?.body.has_blocks("include"))
    }

    pub fn has_source(&self, config: &Path) -> Outcome<bool> {
        let file = self.load(config)?;
        let mut blocks = file.body.get_blocks("terraform");
        Ok(blocks.any(|block| block.body.has_attribute("source")))
    }

    /// A file of plain assignments.
    pub fn values(&self, path: &Path) -> Outcome<Map> {
        variables::read_values(&eval::Evaluator::new(self), path)
    }

    fn json(&self, path: &Path, text: &str) -> Outcome<serde_json::Value> {
        let invalid =
            |_| Severity::Fatal.because(format!("{} is not valid JSON", self.label(path)));
        serde_json::from_str(text).map_err(invalid)
    }

    fn label(&self, path: &Path) -> String {
        let inside = path.strip_prefix(&self.root).unwrap_or(path);
        inside.display().to_string()
    }

    fn text(&self, path: &Path) -> Outcome<String> {
        let missing = || Severity::Invalid.because(format!("{} does not exist", self.label(path)));
        fs::read_text(path, fs::CONFIG_LIMIT)?.ok_or_else(missing)
    }

    fn load(&self, path: &Path) -> Outcome<Arc<File>> {
        self.files.get(path.to_owned(), || {
            File::parse(path, self.label(path), &self.text(path)?).map(Arc::new)
        })
    }
}
