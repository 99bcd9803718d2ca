//! A branch on a remote, and commits for it that are made beside the user's index and work tree.

use std::ffi::OsStr;
use std::path::PathBuf;

use super::Git;
use crate::error::{Context, Result, error};
use crate::fs;

/// A file and its new text, or none if it is to go.
pub type Change = (PathBuf, Option<String>);

pub struct RemoteBranch<'a> {
    git: &'a Git,
    remote: String,
    pub name: String,
}

impl<'a> RemoteBranch<'a> {
    /// The branch of this name, else the one that `git push` would go to, on the remote that it would use.
    pub fn of(git: &'a Git, name: Option<&str>) -> Result<Self> {
        let line = |words, more: &[&OsStr]| Some(git.run(words, more).ok()?.trim().to_owned());
        let current = line("symbolic-ref --quiet --short HEAD", &[]);
        let configured = || {
            let tracking = line("rev-parse --symbolic-full-name @{push}", &[])?;
            Some(
                tracking
                    .strip_prefix("refs/remotes/")?
                    .split_once('/')?
                    .1
                    .to_owned(),
            )
        };
        let Some(name) = name
            .map(String::from)
            .or_else(configured)
            .or(current.clone())
        else {
            return Err(
                error!("no branch is checked out, so there is none to push to")
                    .hint("name one, as in --push=main"),
            );
        };
        if line("check-ref-format", &[format!("refs/heads/{name}").as_ref()]).is_none() {
            return Err(error!("`{name}` is not a name for a branch"));
        }
        let own = |key| format!("branch.{}.{key}", current.as_deref().unwrap_or(&name));
        let keys = [
            own("pushRemote"),
            "remote.pushDefault".into(),
            own("remote"),
        ];
        let configured = keys
            .iter()
            .find_map(|key| line("config --get", &[key.as_ref()]));
        let remotes = git.run("remote", &[])?;
        let remote = match (
            configured.filter(|remote| remote != "."),
            &Vec::from_iter(remotes.lines())[..],
        ) {
            (Some(remote), _) => remote,
            (None, [only]) => (*only).into(),
            (None, all) if all.contains(&"origin") => "origin".into(),
            _ => {
                return Err(
                    error!("there is no remote to push to").hint("add `origin`, or use --commit")
                );
            }
        };
        Ok(Self { git, remote, name })
    }

    /// Another branch of the same remote.
    pub fn beside(&self, name: String) -> Self {
        Self {
            git: self.git,
            remote: self.remote.clone(),
            name,
        }
    }

    /// Fetches its last commit, if it exists.
    pub fn tip(&self) -> Result<Option<String>> {
        self.fetch(&format!("refs/heads/{}", self.name))
    }

    /// The same for the remote's default branch.
    pub fn default_tip(&self) -> Result<Option<String>> {
        self.fetch("HEAD")
    }

    fn fetch(&self, name: &str) -> Result<Option<String>> {
        let (git, scratch) = (
            self.git,
            format!("refs/tgstate-fetched/{}", std::process::id()),
        );
        let words = "fetch --quiet --no-tags --no-write-fetch-head --no-recurse-submodules --no-auto-gc --refmap= --";
        let fetch = || {
            git.run(
                words,
                &[self.remote.as_ref(), format!("+{name}:{scratch}").as_ref()],
            )
        };
        if let Err(error) = fetch() {
            let listed = git.run("ls-remote --", &[self.remote.as_ref(), name.as_ref()]);
            if listed.map_err(|_| error)?.is_empty() {
                return Ok(None);
            }
            // Someone has made it meanwhile.
            fetch()?;
        }
        let commit = git.resolve(&scratch);
        git.run("update-ref -d", &[scratch.as_ref()])?;
        Ok(commit)
    }

    /// The newest commit of the checked-out line that has come from the remote, as far as this clone can tell.
    pub fn published_ancestor(&self) -> Option<String> {
        let remotes = format!("--remotes={}", self.remote);
        let own = self
            .git
            .run("rev-list --first-parent HEAD --not", &[remotes.as_ref()])
            .ok()?;
        let Some(oldest) = own.lines().last() else {
            return self.git.resolve("HEAD");
        };
        // A runner fetches its commit under no name.
        let fetched = std::fs::read_to_string(self.git.common.join("shallow")).unwrap_or_default();
        if fetched.lines().any(|commit| commit == oldest) {
            return Some(oldest.into());
        }
        self.git.resolve(&format!("{oldest}^"))
    }

    pub fn push(&self, commit: &str) -> Result<()> {
        self.send(
            "push --quiet --no-follow-tags --recurse-submodules=no --",
            commit,
        )
    }

    /// Fails if the remote takes no push from this user. What its hooks would say stays unknown.
    pub fn check_push(&self, commit: &str) -> Result<()> {
        self.send(
            "push --quiet --dry-run --force --no-verify --recurse-submodules=no --",
            commit,
        )
    }

    fn send(&self, words: &str, commit: &str) -> Result<()> {
        let refspec = format!("{commit}:refs/heads/{}", self.name);
        self.git
            .run(words, &[self.remote.as_ref(), refspec.as_ref()])
            .map(drop)
    }

    /// A commit on `parent` that makes these changes: the one that is checked out, if that does nothing else.
    pub fn commit_on(&self, parent: &str, files: &[Change], subject: &str) -> Result<String> {
        let (git, mut entries) = (self.git, String::new());
        for (file, text) in files {
            let blob = text
                .as_ref()
                .map(|text| git.run_with("hash-object -w --stdin", &[], text.as_bytes()));
            let entry = match blob.transpose()? {
                Some(blob) => format!("100644 {}", blob.trim()),
                None => format!("0 {}", "0".repeat(parent.len())),
            };
            entries += &format!("{entry}\t{}\0", fs::relative(&git.top, file));
        }
        let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
        let run = |words: &str, more: &[&OsStr], input: &str| {
            let mut command = git.command_of(words, more);
            command.env("GIT_INDEX_FILE", scratch.path().join("index"));
            Git::output(command, input.as_bytes())
        };
        run("read-tree", &[parent.as_ref()], "")?;
        run("update-index -z --index-info", &[], &entries)?;
        let tree = run("write-tree", &[], "")?;
        let own = git
            .run("rev-parse HEAD HEAD^@ HEAD^{tree}", &[])
            .unwrap_or_default();
        if let [head, only_parent, its_tree] = Vec::from_iter(own.lines())[..]
            && only_parent == parent
            && its_tree == tree.trim()
        {
            return Ok(head.into());
        }
        let mut command =
            git.command_of("commit-tree -p", &[parent.as_ref(), tree.trim().as_ref()]);
        git.give_identity(&mut command);
        Ok(Git::output(command, subject.as_bytes())?.trim().into())
    }
}
