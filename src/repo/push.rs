//! `--push`: puts the states that a command has committed on a remote's branch, and nothing else of this clone's.
//!
//! If the branch has moved on, or this clone has commits of its own, the states go in a commit made on the branch's tip.

use std::path::{Path, PathBuf};

use super::Repo;
use super::commit::{Committed, INDEX_WAIT};
use crate::error::{Error, Problem, Result, error, some_of};
use crate::git::{Git, RemoteBranch};
use crate::notice::note;
use crate::records::ledger;
use crate::threads::LockTimeout;

/// How often others may get their push in first.
const ATTEMPTS: usize = 30;

pub struct Push<'a> {
    repo: &'a Repo,
    git: &'a Git,
    branch: RemoteBranch<'a>,
}

/// A file and its new text, or none if it is to go.
type Change = (PathBuf, Option<String>);

/// What becomes of one file.
enum Step {
    Leave,
    Take,
    Conflict,
}

impl<'a> Push<'a> {
    pub fn new(repo: &'a Repo, branch: Option<&str>) -> Result<Self> {
        let Some(git) = &repo.checkout.git else {
            return Err(error!("--push needs a git repository"));
        };
        Ok(Self {
            repo,
            git,
            branch: RemoteBranch::of(git, branch)?,
        })
    }

    /// Fails on whatever can be known to stop the push, before there is anything to lose.
    pub fn check(&self) -> Result<()> {
        if self.git.incoming().is_some() {
            return Err(error!("git is in the middle of a merge or rebase")
                .hint("finish it first, or leave --push out"));
        }
        let free = LockTimeout::new(INDEX_WAIT.min(self.repo.checkout.lock_timeout.timeout))
            .wait(|| self.git.check_index_free());
        free.map_err(|error| error.hint("if no git command is running, delete that file"))?;
        self.branch
            .check_push(&self.parent(self.git.resolve("HEAD").as_deref())?)
    }

    /// The branch's tip. A new branch starts at the newest commit at hand that the remote has.
    fn parent(&self, local: Option<&str>) -> Result<String> {
        if let Some(tip) = self.branch.tip()? {
            return Ok(tip);
        }
        if let Some(local) = local.filter(|commit| self.branch.has_seen(commit)) {
            return Ok(local.into());
        }
        let empty =
            || error!("the remote has no commit to build on").hint("run `git push` once yourself");
        self.branch.default_tip()?.ok_or_else(empty)
    }

    pub(super) fn send(&self, committed: &Committed) -> Result<()> {
        let mut parent = self.parent(committed.before.as_deref())?;
        for _ in 0..ATTEMPTS {
            let (files, conflicts) = self.changes(committed, &parent)?;
            if !files.is_empty() {
                let commit = match &committed.made {
                    Some(made) if committed.before.as_ref() == Some(&parent) => made.clone(),
                    _ => self.branch.commit_on(&parent, &files, &committed.subject)?,
                };
                if let Err(error) = self.branch.push(&commit) {
                    let earlier =
                        std::mem::replace(&mut parent, self.parent(committed.before.as_deref())?);
                    if parent == earlier {
                        return Err(error);
                    }
                    continue;
                }
                note!("pushed `{}` to {}", committed.subject, self.branch.name);
            }
            return if conflicts.is_empty() {
                Ok(())
            } else {
                Err(self.set_aside(committed, &conflicts))
            };
        }
        Err(error!("others kept pushing to {} first", self.branch.name))
    }

    /// The files to change on top of `parent`, and those that cannot be.
    fn changes(&self, committed: &Committed, parent: &str) -> Result<(Vec<Change>, Vec<String>)> {
        let (mut files, mut conflicts, mut taken) = (Vec::new(), Vec::new(), Vec::new());
        let (unpushed, path) = (self.git.unpushed()?, &self.repo.ledger.path);
        let [before, ours, theirs] = self
            .sides(committed, parent, path)?
            .map(|text| text.map_or(Ok(ledger::Entries::new()), |text| ledger::parse(&text)));
        let (mut before, ours, theirs) = (before?, ours?, theirs?);
        for (file, id) in &committed.files {
            let sides = self.sides(committed, parent, file)?;
            let has_moved = id
                .as_ref()
                .and_then(|id| theirs.get(id))
                .is_some_and(|entry| self.repo.file(&entry.address).as_ref() != Some(file));
            match self.step(&sides, unpushed.contains(file), has_moved) {
                Step::Leave => {}
                Step::Take => {
                    files.push((file.clone(), sides[1].clone()));
                    taken.extend(id);
                }
                Step::Conflict => conflicts.push(self.repo.checkout.show(file)),
            }
        }
        // An entry that an earlier commit made goes with its state.
        before.retain(|id, _| theirs.contains_key(id) || !taken.contains(&id));
        match ledger::merge(&before, &ours, &theirs, None) {
            Ok(merged) if merged == theirs => {}
            Ok(merged) => files.push((path.clone(), Some(ledger::render(&merged)))),
            Err(_) => conflicts.push(ledger::FILE.into()),
        }
        // Half of a move would leave the branch with no state.
        if !conflicts.is_empty() {
            files.clear();
        }
        Ok((files, conflicts))
    }

    /// A file before the command's commit, after it, and on the remote.
    fn sides(
        &self,
        committed: &Committed,
        parent: &str,
        file: &Path,
    ) -> Result<[Option<String>; 3]> {
        let read =
            |commit: Option<&str>| commit.map_or(Ok(None), |commit| self.git.file_in(commit, file));
        let (before, made) = (committed.before.as_deref(), committed.made.as_deref());
        Ok([read(before)?, read(made.or(before))?, read(Some(parent))?])
    }

    fn step(
        &self,
        [before, ours, theirs]: &[Option<String>; 3],
        is_unpushed: bool,
        has_moved: bool,
    ) -> Step {
        if ours == theirs || ours == before && !is_unpushed {
            return Step::Leave;
        }
        if theirs == before || theirs.is_none() && !has_moved {
            return Step::Take;
        }
        let open =
            |text: &Option<String>| self.repo.encryption.decrypt_stored(text.clone()?, "").ok();
        match (open(ours), open(theirs)) {
            (Some(ours), Some(theirs)) if ours.supersedes(&theirs) => Step::Take,
            (Some(ours), Some(theirs)) if theirs.contains(&ours) => Step::Leave,
            _ => Step::Conflict,
        }
    }

    /// A runner is about to be thrown away, so its work goes to a branch of its own.
    fn set_aside(&self, committed: &Committed, conflicts: &[String]) -> Error {
        let error = error!(
            "{} has meanwhile changed {}, so nothing was pushed to it",
            self.branch.name,
            some_of(conflicts, 3)
        );
        let is_alone = committed
            .before
            .as_ref()
            .is_some_and(|it| self.branch.has_seen(it));
        let aside = committed.made.as_ref().map(|made| {
            (
                made,
                self.branch.beside(format!("tgstate-unmerged/{made:.12}")),
            )
        });
        error.refused(Problem::Forked).hint(match aside {
            Some((made, branch)) if is_alone && branch.push(made).is_ok() => {
                format!(
                    "the work is on the branch {}; pull that, and run `tgstate merge`",
                    branch.name
                )
            }
            _ => "the work is committed here; run `git pull`, then `tgstate merge`".into(),
        })
    }
}
