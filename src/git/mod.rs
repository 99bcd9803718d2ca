//! The repository, through the `git` program. Finding it and reading ignore rules start no process.
//!
//! Paths and revisions are passed so that git can never take one for an option or a pattern.

mod blobs;
mod ignore;
mod remote;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use blobs::Blobs;
pub use ignore::Ignore;
pub use remote::{Change, RemoteBranch};

use crate::error::{Context, Error, Result, error};
use crate::{env, fs};

pub struct Git {
    pub top: PathBuf,
    /// This work tree's own git directory.
    pub dir: PathBuf,
    /// The git directory that all work trees of the clone share.
    pub common: PathBuf,
    blobs: OnceLock<Result<Blobs>>,
    tracked: OnceLock<Result<HashSet<PathBuf>>>,
    left_out: OnceLock<Result<HashSet<PathBuf>>>,
    conflicts: OnceLock<HashMap<PathBuf, Stages>>,
}

/// A version of a file.
pub struct Revision {
    pub commit: String,
    pub time: i64,
    pub author: String,
    pub blob: String,
}

const LOG_SHAPE: &str = "--format=%x01%H%x20%ct%x20%an%x02 --raw --no-abbrev --no-show-signature";

impl Revision {
    /// From a commit's line and a file's, as `LOG_SHAPE` has them.
    fn parse(head: &str, change: &str) -> Option<Self> {
        let [commit, time, author] = head.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (commit, author, time) = (
            commit.into(),
            author.into(),
            time.parse().unwrap_or_default(),
        );
        Some(Self {
            commit,
            time,
            author,
            blob: new_blob(change)?,
        })
    }
}

/// A file that a merge left unresolved: the blobs of the base, ours and theirs.
pub type Stages = [Option<String>; 3];

/// One of git's own names for a commit, such as `HEAD`.
type Head = &'static str;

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
            conflicts: OnceLock::new(),
        }))
    }

    fn command(&self) -> Command {
        let mut command = Command::new("git");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command.env("GIT_OPTIONAL_LOCKS", "0");
        if !std::io::stdin().is_terminal() {
            command.env("GIT_TERMINAL_PROMPT", "0");
        }
        command.current_dir(&self.top);
        command
    }

    /// `words` are ours, and are split at spaces. Anything of the user's goes in `more`.
    fn command_of(&self, words: &str, more: &[&OsStr]) -> Command {
        let mut command = self.command();
        command.args(words.split(' ')).args(more);
        command
    }

    fn run_with(&self, words: &str, more: &[&OsStr], input: &[u8]) -> Result<String> {
        Self::output(self.command_of(words, more), input)
    }

    /// A runner often has no name for git to put in a commit.
    fn give_identity(&self, command: &mut Command) {
        let (name, email) = (
            env::username(),
            format!("{}@{}", env::username(), env::hostname()),
        );
        for role in ["AUTHOR", "COMMITTER"] {
            if self.run(&format!("var GIT_{role}_IDENT"), &[]).is_err() {
                command
                    .env(format!("GIT_{role}_NAME"), &name)
                    .env(format!("GIT_{role}_EMAIL"), &email);
            }
        }
    }

    fn output(mut command: Command, input: &[u8]) -> Result<String> {
        command.stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot run git")?;
        let stdin = child.stdin.take();
        let output = std::thread::scope(|scope| {
            scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
            child.wait_with_output().context("cannot run git")
        })?;
        if !output.status.success() {
            let verb = command.get_args().next().unwrap_or_default().display();
            // A hook may give its reason on either stream.
            let is_push = command.get_args().next() == Some("push".as_ref());
            let said = [
                if is_push { output.stdout } else { Vec::new() },
                output.stderr,
            ]
            .concat();
            let reason = String::from_utf8_lossy(&said);
            return Err(error!("git {verb} failed: {}", reason.trim()));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    pub fn run(&self, words: &str, more: &[&OsStr]) -> Result<String> {
        self.run_with(words, more, &[])
    }

    /// The files that a command lists, NUL-terminated, each after `skip` bytes of status.
    fn files(&self, words: &str, skip: usize) -> Result<HashSet<PathBuf>> {
        let listing = self.run(words, &[])?;
        let file = |line: &str| Some(self.top.join(line.get(skip..)?));
        Ok(listing.split_terminator('\0').filter_map(file).collect())
    }

    fn pathspec(&self, path: &Path) -> OsString {
        let mut spec = OsString::from(":(literal)");
        spec.push(path.strip_prefix(&self.top).unwrap_or(path));
        spec
    }

    /// The commit that a name stands for.
    pub fn resolve(&self, revision: &str) -> Option<String> {
        let name = OsString::from(format!("{revision}^{{commit}}"));
        let hash = self.run("rev-parse --verify --quiet --end-of-options", &[&name]);
        Some(hash.ok()?.trim().into())
    }

    pub fn is_tracked(&self, path: &Path) -> Result<bool> {
        let tracked = self.tracked.get_or_init(|| self.files("ls-files -z", 0));
        Ok(tracked.as_ref().map_err(Clone::clone)?.contains(path))
    }

    /// Whether a sparse checkout leaves this file out, or a file of this folder.
    pub fn leaves_out(&self, path: &Path) -> Result<bool> {
        let left_out = self.left_out.get_or_init(|| {
            if !self.dir.join("info/sparse-checkout").exists() {
                return Ok(HashSet::new());
            }
            let listing = self.run("ls-files -t -z", &[])?;
            let file = |line: &str| Some(self.top.join(line.strip_prefix("S ")?));
            let files = listing.split('\0').filter_map(file);
            let with_folders = files.flat_map(|file| [fs::parent(&file).to_owned(), file]);
            Ok(with_folders.collect())
        });
        Ok(left_out.as_ref().map_err(Clone::clone)?.contains(path))
    }

    /// Files that differ from `HEAD`, new ones included.
    pub fn uncommitted(&self) -> Result<HashSet<PathBuf>> {
        self.files("status --porcelain -z --no-renames -uall", 3)
    }

    /// Tracked files that the work tree has otherwise than a commit.
    pub fn differing_from(&self, commit: &str) -> Result<HashSet<PathBuf>> {
        self.files(&format!("diff --name-only --no-renames -z {commit} --"), 0)
    }

    /// Files changed by commits that no remote is known to have. Without a remote there is nowhere to push.
    pub fn unpushed(&self) -> Result<HashSet<PathBuf>> {
        if self.run("remote", &[])?.is_empty() || self.resolve("HEAD").is_none() {
            return Ok(HashSet::new());
        }
        let log = "log -z --format= --name-only --no-renames -c HEAD --not --remotes --";
        self.files(log, 0)
    }

    pub fn unmerged(&self) -> Result<HashMap<PathBuf, Stages>> {
        let mut files: HashMap<_, Stages> = HashMap::new();
        let listing = self.run("ls-files --unmerged -z", &[])?;
        for (fields, path) in listing.split('\0').filter_map(|line| line.split_once('\t')) {
            if let [_mode, blob, stage] = fields.split(' ').collect::<Vec<_>>()[..]
                && let Ok(stage @ 1..=3) = stage.parse::<usize>()
            {
                files.entry(self.top.join(path)).or_default()[stage - 1] = Some(blob.into());
            }
        }
        Ok(files)
    }

    /// Whether a merge has left a file unresolved. Git is asked only if it shows signs of one.
    pub fn is_unmerged(&self, file: &Path) -> bool {
        let list = || {
            let has_signs = self.incoming().is_some() || self.dir.join("AUTO_MERGE").exists();
            has_signs
                .then(|| self.unmerged().ok())
                .flatten()
                .unwrap_or_default()
        };
        matches!(
            self.conflicts.get_or_init(list).get(file),
            Some([_, Some(_), Some(_)])
        )
    }

    /// The commit being merged, rebased or picked, while one is.
    pub fn incoming(&self) -> Option<Head> {
        let rebasing =
            self.dir.join("rebase-merge").exists() || self.dir.join("rebase-apply").exists();
        let heads = ["MERGE_HEAD", "CHERRY_PICK_HEAD"].into_iter();
        let mut heads = heads.chain(rebasing.then_some("REBASE_HEAD"));
        heads.find(|head| self.dir.join(head).exists())
    }

    /// Stages these files as they are, or their removal.
    pub fn stage(&self, paths: &[PathBuf]) -> Result<()> {
        let line = |path: &PathBuf| fs::relative(&self.top, path) + "\0";
        let list: String = paths.iter().map(line).collect();
        let words = "update-index --add --remove -z --stdin";
        self.run_with(words, &[], list.as_bytes()).map(drop)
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
        self.stage(paths)?;
        let specs = paths.iter().map(|path| self.pathspec(path));
        let specs = Vec::from_iter(specs.map(OsString::into_encoded_bytes)).join(&0);
        let words = "commit --quiet --only --pathspec-from-file=- --pathspec-file-nul -m";
        let mut command = self.command_of(words, &[subject.as_ref()]);
        self.give_identity(&mut command);
        Self::output(command, &specs).map(drop)
    }

    /// The blob of each file in a commit.
    pub fn tree(&self, commit: &str) -> Result<BTreeMap<PathBuf, String>> {
        let words = "ls-tree -r -z --full-tree --end-of-options";
        let listing = self.run(words, &[commit.as_ref()])?;
        let entry = |line: &str| {
            let (fields, path) = line.split_once('\t')?;
            Some((self.top.join(path), fields.split_once(" blob ")?.1.into()))
        };
        Ok(listing.split_terminator('\0').filter_map(entry).collect())
    }

    /// The files that the next commit would add or change, with their blobs. An unresolved file has none.
    pub fn staged(&self) -> Result<Vec<(PathBuf, Option<String>)>> {
        let words = "diff --cached --raw -z --no-abbrev --no-renames --diff-filter=d --";
        let raw = self.run(words, &[])?;
        let fields: Vec<_> = raw.split_terminator('\0').collect();
        let is_file = |pair: &&[&str]| pair[0].split(' ').nth(1) != Some("160000");
        let file = |pair: &[&str]| (self.top.join(pair[1]), new_blob(pair[0]));
        Ok(fields.chunks_exact(2).filter(is_file).map(file).collect())
    }

    /// A file's versions from `start` back, newest first.
    ///
    /// With `everything`, through renames and on both sides of each merge. Without, a merge that took one side whole
    /// hides the other, so that all that is listed is an ancestor.
    pub fn log(&self, start: Head, path: &Path, everything: bool) -> Result<Vec<Revision>> {
        let reach = ["--no-follow -c", "--follow --full-history -m"][usize::from(everything)];
        let words = format!("log {reach} {LOG_SHAPE} --root {start} --");
        let (log, mut revisions) = (self.run(&words, &[&self.pathspec(path)])?, Vec::new());
        for (head, raw) in log.split('\u{1}').filter_map(|it| it.split_once('\u{2}')) {
            let change = raw.trim().split('\t').next().unwrap_or_default();
            revisions.extend(Revision::parse(head, change));
            // A copy's past belongs to another file.
            let status = change.rsplit(' ').next().unwrap_or_default();
            if status.starts_with('C') {
                break;
            }
        }
        Ok(revisions)
    }

    /// The versions of every encrypted file in the last commits that changed one, newest first.
    pub fn log_of_encrypted(&self, commits: usize) -> Result<HashMap<PathBuf, Vec<Revision>>> {
        let words = format!(
            "log -z --no-renames --full-history -m --date-order -{commits} {LOG_SHAPE} --root HEAD -- *.enc"
        );
        let (log, mut files) = (self.run(&words, &[])?, HashMap::<_, Vec<_>>::new());
        for (head, raw) in log.split('\u{1}').filter_map(|it| it.split_once('\u{2}')) {
            let fields = Vec::from_iter(raw.trim_start_matches(['\0', '\n']).split('\0'));
            for pair in fields.chunks_exact(2) {
                files
                    .entry(self.top.join(pair[1]))
                    .or_default()
                    .extend(Revision::parse(head, pair[0]));
            }
        }
        Ok(files)
    }

    /// The commits from `start` back that changed a file by themselves, and not by merging, newest first.
    pub fn commits_to(&self, start: Head, path: &Path) -> Result<Vec<String>> {
        let words = format!("rev-list --no-merges --full-history {start} --");
        let listing = self.run(&words, &[&self.pathspec(path)])?;
        Ok(listing.lines().map(String::from).collect())
    }

    /// The text of a blob.
    pub fn blob(&self, id: &str) -> Result<String> {
        fs::decode(self.blob_bytes(id)?)
    }

    pub fn blob_bytes(&self, id: &str) -> Result<Vec<u8>> {
        let missing = || {
            error!("git does not have the object {id}")
                .hint("in a shallow or partial clone, fetch the full history")
        };
        self.object(id)?.ok_or_else(missing)
    }

    /// The text of a file in a commit.
    pub fn file_in(&self, commit: &str, path: &Path) -> Result<Option<String>> {
        let name = format!("{commit}:{}", fs::relative(&self.top, path));
        // Objects are asked for by the line.
        if name.contains('\n') {
            return Ok(None);
        }
        self.object(&name)?.map(fs::decode).transpose()
    }

    fn object(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let blobs = self.blobs.get_or_init(|| Blobs::start(self.command()));
        blobs.as_ref().map_err(Clone::clone)?.read(name)
    }
}

/// The resulting blob in a line of `--raw` output: the last field before the status.
fn new_blob(change: &str) -> Option<String> {
    let blob = change.rsplit(' ').nth(1)?;
    blob.contains(|digit| digit != '0').then(|| blob.into())
}
