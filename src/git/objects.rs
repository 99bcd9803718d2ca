//! Reading what git has stored: trees, the index, a file's history and blobs.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout};
use std::sync::Mutex;

use super::Git;
use crate::error::{Context, Result, error};
use crate::fs;
use crate::threads::lock;

/// A version of a file.
pub struct Revision {
    pub commit: String,
    pub time: i64,
    pub author: String,
    pub blob: String,
}

impl Git {
    /// The blob of each file in a commit.
    pub fn tree(&self, commit: &str) -> Result<BTreeMap<PathBuf, String>> {
        let listing = self.run(&[
            "ls-tree",
            "-r",
            "-z",
            "--full-tree",
            "--end-of-options",
            commit,
        ])?;
        let entry = |line: &str| {
            let (fields, path) = line.split_once('\t')?;
            Some((self.top.join(path), fields.split_once(" blob ")?.1.into()))
        };
        Ok(listing.split_terminator('\0').filter_map(entry).collect())
    }

    /// The files that the next commit would add or change, with their blobs. An unresolved file has none.
    pub fn staged(&self) -> Result<Vec<(PathBuf, Option<String>)>> {
        let raw = self.run(&[
            "diff",
            "--cached",
            "--raw",
            "-z",
            "--no-abbrev",
            "--no-renames",
            "--diff-filter=d",
            "--",
        ])?;
        let fields: Vec<_> = raw.split_terminator('\0').collect();
        let files = fields
            .chunks_exact(2)
            .filter(|pair| pair[0].split(' ').nth(1) != Some("160000"));
        Ok(files
            .map(|pair| (self.top.join(pair[1]), new_blob(pair[0])))
            .collect())
    }

    /// A file's versions from `start` back, newest first.
    ///
    /// With `everything`, through renames and on both sides of each merge. Without, a merge that took one side whole
    /// hides the other, so that all that is listed is an ancestor.
    pub fn log(&self, start: &str, path: &Path, everything: bool) -> Result<Vec<Revision>> {
        let reach: &[&str] = if everything {
            &["--follow", "--full-history", "-m"]
        } else {
            &["--no-follow", "-c"]
        };
        let shape = [
            "--format=%x01%H %ct %an%x02",
            "--raw",
            "--no-abbrev",
            "--no-show-signature",
            "--root",
            start,
            "--",
        ];
        let args = [&["log"], reach, &shape]
            .concat()
            .into_iter()
            .map(OsString::from)
            .chain([self.pathspec(path)]);
        let mut revisions = Vec::new();
        for record in self.run_with(args, &[])?.split('\u{1}') {
            let Some((head, raw)) = record.split_once('\u{2}') else {
                continue;
            };
            let change = raw.trim().split('\t').next().unwrap_or_default();
            if let ([commit, time, author], Some(blob)) = (
                &head.splitn(3, ' ').collect::<Vec<_>>()[..],
                new_blob(change),
            ) {
                let (commit, author) = (commit.to_string(), author.to_string());
                revisions.push(Revision {
                    commit,
                    time: time.parse().unwrap_or_default(),
                    author,
                    blob,
                });
            }
            // A copy's past belongs to another file.
            let status = change.rsplit(' ').next().unwrap_or_default();
            if status.starts_with('C') {
                break;
            }
        }
        Ok(revisions)
    }

    /// The commits from `start` back that changed a file by themselves, and not by merging, newest first.
    pub fn commits_to(&self, start: &str, path: &Path) -> Result<Vec<String>> {
        let args = ["rev-list", "--no-merges", "--full-history", start, "--"].map(OsString::from);
        let listing = self.run_with(args.into_iter().chain([self.pathspec(path)]), &[])?;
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
        let blobs = self.blobs.get_or_init(|| self.start_blobs());
        blobs.as_ref().map_err(Clone::clone)?.read(name)
    }

    fn start_blobs(&self) -> Result<Blobs> {
        let started = self.command().args(["cat-file", "--batch"]).spawn();
        let mut child = started.context("cannot run git")?;
        let output = child.stdout.take().map(BufReader::new);
        let output = output.ok_or_else(|| error!("cannot read from git"))?;
        Ok(Blobs(Mutex::new((child, output))))
    }
}

/// The resulting blob in a line of `--raw` output: the last field before the status.
fn new_blob(change: &str) -> Option<String> {
    let blob = change.rsplit(' ').nth(1)?;
    blob.contains(|digit| digit != '0').then(|| blob.into())
}

/// One `git cat-file` process, shared by all threads.
pub struct Blobs(Mutex<(Child, BufReader<ChildStdout>)>);

impl Blobs {
    fn read(&self, blob: &str) -> Result<Option<Vec<u8>>> {
        let (child, output) = &mut *lock(&self.0);
        let mut header = String::new();
        let asked = child.stdin.as_mut().map_or(Ok(()), |input| {
            input.write_all(format!("{blob}\n").as_bytes())
        });
        asked
            .and_then(|()| output.read_line(&mut header))
            .context("cannot read from git")?;
        let size = header.trim().rsplit(' ').next().unwrap_or_default();
        let Ok(size) = size.parse::<u64>() else {
            return Ok(None);
        };
        let mut content = output.take(size + 1);
        if let Err(too_large) = fs::check_size(size, fs::STATE_LIMIT) {
            std::io::copy(&mut content, &mut std::io::sink()).context("cannot read from git")?;
            return Err(too_large);
        }
        let mut bytes = Vec::with_capacity(size as usize + 1);
        content
            .read_to_end(&mut bytes)
            .context("cannot read from git")?;
        bytes.pop();
        Ok(Some(bytes))
    }
}

impl Drop for Blobs {
    fn drop(&mut self) {
        let _ = lock(&self.0).0.wait();
    }
}
