//! The command of `run`: what it is, where it starts, and the variables that turn the gate on for it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use super::Args;
use crate::backend::Variables;
use crate::commands::options::LOCAL_LOCK;
use crate::engine::{self, Call, Link, Links, ROOT, terragrunt};
use crate::env;
use crate::error::{Result, error};
use crate::repo::{PUSH_TIP, Repo, checks};
use crate::stack::{Stack, select};
use crate::vault::auth;

pub struct Launch<'a> {
    repo: &'a Repo,
    args: &'a Args,
    /// What the command is, if it is an engine or Terragrunt.
    pub link: Option<Link>,
    dir: PathBuf,
}

impl<'a> Launch<'a> {
    /// An engine would find nothing to run outside a stack, so it starts in the one that was named.
    pub fn new(repo: &'a Repo, args: &'a Args, named: &[Arc<Stack>]) -> Result<Self> {
        let mut launch = Self {
            repo,
            args,
            link: args.link(),
            dir: repo.checkout.cwd.clone(),
        };
        if launch.link.is_none() {
            return Ok(launch);
        }
        if args.stacks.picks_variant() {
            let error =
                error!("an engine uses the state of a folder that its own `init` has selected");
            return Err(error.hint("name the folder alone, and give `init` its -backend-config"));
        }
        let stays = launch.working_dir() == launch.dir && !terragrunt::runs_all(&args.command);
        if let Some(first) = named.first()
            && stays
            && named.iter().all(|stack| stack.dir == first.dir)
        {
            launch.dir.clone_from(&first.dir);
        }
        Ok(launch)
    }

    /// Where the command's own arguments send it.
    pub fn working_dir(&self) -> PathBuf {
        let words = &self.args.command[1..];
        match self.link {
            Some(Link::Terragrunt) => {
                terragrunt::working_dir(&self.dir, words).unwrap_or(self.dir.clone())
            }
            Some(_) => Call::parse(&self.dir, words).dir,
            None => self.dir.clone(),
        }
    }

    /// One login for all calls. Where that fails, each call that needs it says so, and the others go on.
    pub fn shared_login(&self, named: &[Arc<Stack>]) -> Result<Variables> {
        let (repo, mut likely) = (self.repo, named.to_vec());
        if likely.is_empty() || terragrunt::runs_all(&self.args.command) {
            let found = select::select(&repo.finder, &self.working_dir(), &[], false);
            likely = found.unwrap_or_default();
        }
        if repo.config.vault.login.is_some() {
            let _ = auth::token(&repo.vault);
        }
        let likely: Vec<_> = likely.iter().map(|stack| &**stack).collect();
        let fetched = checks::variables(repo, &likely).or_else(|_| checks::variables(repo, &[]));
        Ok([
            repo.databases.variables_at_hand().unwrap_or_default(),
            fetched?,
        ]
        .concat())
    }

    pub fn command(&self, variables: &Variables) -> Result<Command> {
        let (checkout, args) = (&self.repo.checkout, self.args);
        let (program, words) = (Path::new(&args.command[0]), &args.command[1..]);
        let (links, mut command) = (Links::of_clone(checkout)?, Command::new(program));
        match self.link {
            Some(Link::Terragrunt) => terragrunt::pass_arguments(&mut command, words, &links),
            Some(_) => {
                let (link, variable) = links.standing_for(Some(program));
                command = Command::new(link);
                command.args(words).envs(variable);
            }
            None => _ = command.args(words),
        }
        command.current_dir(&self.dir).env("PWD", &self.dir);
        command.env("PATH", env::path_with(&links.dir));
        command.env(ROOT, &checkout.root);
        if let Some(name) = &args.stacks.workspace {
            command.env("TF_WORKSPACE", name);
        }
        command.envs(self.repo.push_tip.get().map(|tip| (PUSH_TIP, tip)));
        command.envs(args.local_lock.then_some((LOCAL_LOCK, "1")));
        command.envs(variables.iter().map(|(name, value)| (name, value.expose())));
        engine::pass_paths(&mut command);
        engine::pass_lock_timeout(&mut command, checkout.lock_timeout.timeout);
        Ok(command)
    }
}
