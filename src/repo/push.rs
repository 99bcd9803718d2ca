//! `--push`: puts the states that a command worked on onto a remote's branch, and nothing else of this clone's.
//!
//! Each file is merged three ways: as it was where this clone and the branch parted, as it is here, and as it is there.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::Repo;
use super::commit::{INDEX_WAIT, Scope};
use crate::error::{Error, Problem, Result, error, some_of};
use crate::fs;
use crate::git::{Change, Git, RemoteBranch};
use crate::notice::note;
use crate::records::ledger::{self, Entries};
use crate::sops::RULES_FILE;
use crate::threads::LockTimeout;

/// Tells the calls below a `run` which commit their results are to go on.
pub const PUSH_TIP: &str = "TGSTATE_PUSH_TIP";
/// How often others may get their push in first.
const ATTEMPTS: usize = 30;

pub struct Push<'a> {
    repo: &'a Repo,
    git: &'a Git,
    branch: RemoteBranch<'a>,
}

/// What becomes of one file.
#[derive(PartialEq)]
enum Step {
    Leave,
    Take,
    Conflict,
}

/// One file where the two parted, here, and there.
struct Sides {
    base: Option<String>,
    ours: Option<String>,
    theirs: Option<String>,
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

    /// Fails on whatever can be known to stop the push, before there is anything to lose. From here on, a state that
    /// is behind the branch's is refused.
    pub fn check(&self) -> Result<()> {
        if self.git.incoming().is_some() {
            return Err(error!("git is in the middle of a merge or rebase")
                .hint("finish it first, or leave --push out"));
        }
        let wait = INDEX_WAIT.min(self.repo.checkout.lock_timeout.timeout);
        let free = LockTimeout::new(wait).wait(|| self.git.check_index_free());
        free.map_err(|error| error.hint("if no git command is running, delete that file"))?;
        let (tip, rules) = (self.tip()?, self.repo.checkout.path(RULES_FILE));
        if self.sides(&self.base(&tip), &tip, &rules)?.changed_there() {
            let error = error!(
                "{RULES_FILE} has changed on {}, so this clone would encrypt to the wrong people",
                self.branch.name
            );
            return Err(error.refused(Problem::Recipients).hint("run `git pull`"));
        }
        self.branch.check_push(&tip)?;
        self.repo.push_tip.get_or_init(|| tip);
        Ok(())
    }

    /// The files that this clone has changed, and the branch does not have so.
    pub fn unpublished(&self) -> Result<HashSet<PathBuf>> {
        let tip = self
            .repo
            .push_tip
            .get()
            .cloned()
            .map_or_else(|| self.tip(), Ok)?;
        let (changed, differing) = (
            self.git.differing_from(&self.base(&tip))?,
            self.git.differing_from(&tip)?,
        );
        Ok(&(&changed & &differing) | &self.git.uncommitted()?)
    }

    /// The branch's last commit. A new branch starts at the newest one here that the remote has.
    fn tip(&self) -> Result<String> {
        if let Some(tip) = self
            .branch
            .tip()?
            .or_else(|| self.branch.published_ancestor())
        {
            return Ok(tip);
        }
        let empty =
            || error!("the remote has no commit to build on").hint("run `git push` once yourself");
        self.branch.default_tip()?.ok_or_else(empty)
    }

    fn base(&self, tip: &str) -> String {
        let base = self
            .git
            .run("merge-base HEAD", &[tip.as_ref()])
            .ok()
            .map(|commit| commit.trim().into());
        base.or_else(|| self.branch.published_ancestor())
            .unwrap_or(tip.into())
    }

    pub(super) fn send(&self, scope: &Scope) -> Result<()> {
        self.send_to_branch(scope)
            .map_err(|error| self.set_aside(scope, error))
    }

    fn send_to_branch(&self, scope: &Scope) -> Result<()> {
        let mut tip = self.tip()?;
        for _ in 0..ATTEMPTS {
            let changes = self.changes(scope, &self.base(&tip), &tip)?;
            if changes.is_empty() {
                return Ok(());
            }
            let commit = self.branch.commit_on(&tip, &changes, &scope.subject)?;
            let Err(error) = self.branch.push(&commit) else {
                note!("pushed `{}` to {}", scope.subject, self.branch.name);
                return Ok(());
            };
            let tried = std::mem::replace(&mut tip, self.tip()?);
            if tip == tried {
                return Err(error);
            }
        }
        Err(error!("others kept pushing to {} first", self.branch.name))
    }

    /// What to change on top of `tip`. That is all or nothing, since half of a move would leave no state.
    fn changes(&self, scope: &Scope, base: &str, tip: &str) -> Result<Vec<Change>> {
        let (mut changes, mut conflicts) = (Vec::new(), Vec::new());
        for file in &scope.states {
            let sides = self.sides(base, tip, file)?;
            match self.step(&sides) {
                Step::Leave => {}
                Step::Take => changes.push((file.clone(), sides.ours)),
                Step::Conflict => conflicts.push(self.repo.checkout.show(file)),
            }
        }
        let has_states = !changes.is_empty();
        for (file, is_in_effect) in &scope.rules {
            let mut sides = self.sides(base, tip, file)?;
            if !is_in_effect {
                sides.ours = self.git.file_in("HEAD", file)?;
            }
            if has_states && sides.changed_there() {
                conflicts.push(self.repo.checkout.show(file));
            } else if (has_states || *is_in_effect)
                && sides.theirs == sides.base
                && sides.ours != sides.base
            {
                changes.push((file.clone(), sides.ours));
            }
        }
        match self.merged_ledger(scope, base, tip) {
            Ok(merged) => {
                changes.extend(merged.map(|text| (self.repo.ledger.path.clone(), Some(text))))
            }
            Err(_) => conflicts.push(ledger::FILE.into()),
        }
        if conflicts.is_empty() {
            return Ok(changes);
        }
        let error = error!(
            "{} has meanwhile changed {}, so nothing was pushed to it",
            self.branch.name,
            some_of(&conflicts, 3)
        );
        Err(error.refused(Problem::Forked))
    }

    fn sides(&self, base: &str, tip: &str, file: &Path) -> Result<Sides> {
        Ok(Sides {
            base: self.git.file_in(base, file)?,
            ours: fs::read_text(file, fs::STATE_LIMIT)?,
            theirs: self.git.file_in(tip, file)?,
        })
    }

    fn step(&self, sides: &Sides) -> Step {
        if sides.ours == sides.theirs || sides.ours == sides.base {
            return Step::Leave;
        }
        if sides.theirs == sides.base {
            return Step::Take;
        }
        let open =
            |text: &Option<String>| self.repo.encryption.decrypt_stored(text.clone()?, "").ok();
        match (open(&sides.ours), open(&sides.theirs)) {
            (Some(ours), Some(theirs)) if ours.supersedes(&theirs) => Step::Take,
            (Some(ours), Some(theirs)) if theirs.supersedes(&ours) => Step::Leave,
            _ => Step::Conflict,
        }
    }

    /// `None` if the branch's needs no change. An entry whose file stays behind stays behind with it.
    fn merged_ledger(&self, scope: &Scope, base: &str, tip: &str) -> Result<Option<String>> {
        let sides = self.sides(base, tip, &self.repo.ledger.path)?;
        let parse =
            |text: Option<String>| text.map_or(Ok(Entries::new()), |text| ledger::parse(&text));
        let (base, mut ours, theirs) =
            (parse(sides.base)?, parse(sides.ours)?, parse(sides.theirs)?);
        ours.retain(|id, entry| {
            scope.ids.contains(id) || entry.address.is_remote() || base.contains_key(id)
        });
        for (id, entry) in ours.iter_mut().filter(|(id, _)| !scope.ids.contains(id)) {
            *entry = base.get(id).unwrap_or(entry).clone();
        }
        let merged = ledger::merge(&base, &ours, &theirs, None)?;
        Ok((merged != theirs).then(|| ledger::render(&merged)))
    }

    /// A runner is about to be thrown away, so what cannot go on the branch goes on one of its own.
    fn set_aside(&self, scope: &Scope, error: Error) -> Error {
        let send = || {
            let parent = self.branch.published_ancestor()?;
            let changes = self
                .changes(scope, &parent, &parent)
                .ok()
                .filter(|all| !all.is_empty())?;
            let commit = self
                .branch
                .commit_on(&parent, &changes, &scope.subject)
                .ok()?;
            let branch = self.branch.beside(format!("tgstate-unmerged/{commit:.12}"));
            branch.push(&commit).ok().map(|()| branch.name)
        };
        error.hint(match send() {
            Some(name) => format!("the work is on the branch {name}; pull both, and on a conflict run `tgstate merge`"),
            None => "the work is in this clone alone; run `git pull`, on a conflict `tgstate merge`, and push".into(),
        })
    }
}

impl Sides {
    fn changed_there(&self) -> bool {
        self.theirs != self.base && self.theirs != self.ours
    }
}
