//! The repository, through the `git` program. Finding it and reading ignore rules start no process.
//!
//! Paths and revisions are passed so that git can never take one for an option or a pattern.

mod ignore;
mod objects;

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

pub use ignore::Ignore;
use objects::Blobs;
pub use objects::Revision;

use crate::error::{Context, Error, Result, error};
use crate::fs;

pub struct Git {
    pub top: PathBuf,
    /// This work tree's own git directory.
    pub dir: PathBuf,
    /// The git directory that all work trees of the clone share.
    pub common: PathBuf,
    blobs: OnceLock<Result<Blobs>>,
    tracked: OnceLock<Result<HashSet<PathBuf>>>,
    left_out: OnceLock<Result<HashSet<PathBuf>>>,
}

/// A file that a merge left unresolved: the blobs of the base, ours and theirs.
pub type Stages = [Option<String>; 3];

impl Git {
    pub fn discover(from: &Path) -> Result<Option<Self>> {
        let Some(top) = from.ancestors().find(|dir| dir.join(".git").exists()) else {
            return Ok(None);
        };
        let mut dir = top.join(".git");
        if dir.is_file() {
            let link = fs::read_required(&dir)?;
            dir = fs::resolve(&top.join(link.trim_start_matches("gitdir:").trim()));
        }
        let common = fs::read_text(&dir.join("commondir"), fs::CONFIG_LIMIT)?;
        let common = common.map_or_else(|| dir.clone(), |path| fs::resolve(&dir.join(path.trim())));
        Ok(Some(Self {
            top: top.to_owned(),
            dir,
            common,
            blobs: OnceLock::new(),
            tracked: OnceLock::new(),
            left_out: OnceLock::new(),
        }))
    }

    fn command(&self) -> Command {
        let mut command = Command::new("git");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command.env("GIT_OPTIONAL_LOCKS", "0");
        command.current_dir(&self.top);
        command
    }

    fn run_with<S: AsRef<OsStr>>(
        &self,
        args: impl IntoIterator<Item = S>,
        input: &[u8],
    ) -> Result<String> {
        let mut command = self.command();
        command.args(args).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot run git")?;
        let stdin = child.stdin.take();
        let output = std::thread::scope(|scope| {
            scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
            child.wait_with_output().context("cannot run git")
        })?;
        if !output.status.success() {
            let verb = command.get_args().next().unwrap_or_default().display();
            let reason = String::from_utf8_lossy(&output.stderr);
            return Err(error!("git {verb} failed: {}", reason.trim()));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    pub fn run(&self, args: &[&str]) -> Result<String> {
        self.run_with(args, &[])
    }

    /// The files that a command lists, NUL-terminated, each after `skip` bytes of status.
    fn files(&self, args: &[&str], skip: usize) -> Result<HashSet<PathBuf>> {
        Ok(self
            .run(args)?
            .split_terminator('\0')
            .filter_map(|line| Some(self.top.join(line.get(skip..)?)))
            .collect())
    }

    fn pathspec(&self, path: &Path) -> OsString {
        let mut spec = OsString::from(":(literal)");
        spec.push(path.strip_prefix(&self.top).unwrap_or(path));
        spec
    }

    fn run_on(&self, args: &[&str], paths: &[PathBuf]) -> Result<String> {
        let specs: Vec<u8> = paths
            .iter()
            .flat_map(|path| [self.pathspec(path).into_encoded_bytes(), vec![0]].concat())
            .collect();
        self.run_with(
            [args, &["--pathspec-from-file=-", "--pathspec-file-nul"]].concat(),
            &specs,
        )
    }

    /// The commit that a name stands for.
    pub fn resolve(&self, revision: &str) -> Option<String> {
        let name = format!("{revision}^{{commit}}");
        self.run(&[
            "rev-parse",
            "--verify",
            "--quiet",
            "--end-of-options",
            &name,
        ])
        .ok()
        .map(|hash| hash.trim().into())
    }

    pub fn is_tracked(&self, path: &Path) -> Result<bool> {
        let tracked = self
            .tracked
            .get_or_init(|| self.files(&["ls-files", "-z"], 0));
        Ok(tracked.as_ref().map_err(Clone::clone)?.contains(path))
    }

    /// Whether a sparse checkout leaves this file out, or a file of this folder.
    pub fn leaves_out(&self, path: &Path) -> Result<bool> {
        let left_out = self.left_out.get_or_init(|| {
            if !self.dir.join("info/sparse-checkout").exists() {
                return Ok(HashSet::new());
            }
            let listing = self.run(&["ls-files", "-t", "-z"])?;
            let files = listing
                .split('\0')
                .filter_map(|line| line.strip_prefix("S "));
            let files = files.map(|file| self.top.join(file));
            Ok(files
                .flat_map(|file| [fs::parent(&file).to_owned(), file])
                .collect())
        });
        Ok(left_out.as_ref().map_err(Clone::clone)?.contains(path))
    }

    /// Files that differ from `HEAD`, new ones included.
    pub fn uncommitted(&self) -> Result<HashSet<PathBuf>> {
        self.files(
            &[
                "status",
                "--porcelain",
                "-z",
                "--no-renames",
                "--untracked-files=all",
            ],
            3,
        )
    }

    /// Files changed by commits that no remote is known to have. Without a remote there is nowhere to push.
    pub fn unpushed(&self) -> Result<HashSet<PathBuf>> {
        if self.run(&["remote"])?.is_empty() || self.resolve("HEAD").is_none() {
            return Ok(HashSet::new());
        }
        self.files(
            &[
                "log",
                "-z",
                "--format=",
                "--name-only",
                "--no-renames",
                "-c",
                "HEAD",
                "--not",
                "--remotes",
                "--",
            ],
            0,
        )
    }

    pub fn unmerged(&self) -> Result<HashMap<PathBuf, Stages>> {
        let mut files: HashMap<_, Stages> = HashMap::new();
        for (fields, path) in self
            .run(&["ls-files", "--unmerged", "-z"])?
            .split_terminator('\0')
            .filter_map(|line| line.split_once('\t'))
        {
            if let [_mode, blob, stage] = fields.split(' ').collect::<Vec<_>>()[..]
                && let Ok(stage @ 1..=3) = stage.parse::<usize>()
            {
                files.entry(self.top.join(path)).or_default()[stage - 1] = Some(blob.into());
            }
        }
        Ok(files)
    }

    /// The commit being merged, rebased or picked, while one is.
    pub fn incoming(&self) -> Option<&'static str> {
        let rebasing =
            self.dir.join("rebase-merge").exists() || self.dir.join("rebase-apply").exists();
        let mut heads = ["MERGE_HEAD", "CHERRY_PICK_HEAD"]
            .into_iter()
            .chain(rebasing.then_some("REBASE_HEAD"));
        heads.find(|head| self.dir.join(head).exists())
    }

    pub fn stage(&self, paths: &[PathBuf]) -> Result<()> {
        self.run_on(&["add", "--all"], paths).map(drop)
    }

    /// Fails as locked while another git command is changing the index.
    pub fn check_index_free(&self) -> Result<()> {
        let lock = self.dir.join("index.lock");
        if !lock.exists() {
            return Ok(());
        }
        Err(Error::locked("git's index", lock.display()))
    }

    /// Commits these paths alone, and leaves whatever else is staged as it is.
    pub fn commit(&self, paths: &[PathBuf], subject: &str) -> Result<()> {
        // A removal that is already staged is unknown to `add`, and `commit` needs only new files added.
        let present: Vec<_> = paths.iter().filter(|path| path.exists()).cloned().collect();
        if !present.is_empty() {
            self.stage(&present)?;
        }
        self.run_on(
            &["commit", "--quiet", "--only", "--message", subject],
            paths,
        )
        .map(drop)
    }
}
