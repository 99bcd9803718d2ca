//! Which states a call uses: the one that its backend leads to, those that its flags name, and those that it reads.

use std::path::Path;
use std::sync::Arc;

use super::Site;
use crate::engine::{BackendInUse, BackendRecord, Call, Origin, Use};
use crate::env::Engine;
use crate::error::{Error, Problem, Result, error};
use crate::fs;
use crate::hcl::Module;
use crate::model::{Address, DEFAULT_WORKSPACE, StateId};
use crate::records::ledger;
use crate::repo::{Repo, former, recorded, stacks};
use crate::stack::{BackendConfig, Stack, Target, backend, locate};

pub struct Placement<'a> {
    pub repo: &'a Repo,
    pub site: &'a Site,
    pub call: &'a Call,
    pub engine: Engine,
    pub in_use: BackendInUse,
    /// The backend's state. A flag may send the call to a file of the user's instead.
    pub own: Option<Target>,
    /// The state that `state mv` moves resources to.
    pub destination: Option<Target>,
    /// Those of `terraform_remote_state`.
    pub reads: Vec<Target>,
    /// Whether the folder still has a backend that the state has left, and the call only asks for its outputs.
    pub is_outdated: bool,
}

pub fn unplaced(error: Error) -> Error {
    error.refused(Problem::Unplaced)
}

impl<'a> Placement<'a> {
    /// `None` if the call uses no state that tgstate looks after.
    pub fn of(
        repo: &'a Repo,
        site: &'a Site,
        call: &'a Call,
        engine: Engine,
    ) -> Result<Option<Self>> {
        if call.usage() == Use::Nothing {
            return Ok(None);
        }
        let record = BackendRecord::read(&call.data_dir());
        // With `-backend=false`, only an earlier `init` gives it a backend.
        if call.verb == "init" && !call.is_init() && record.is_none() {
            return Ok(None);
        }
        let mut module = Module::read(&repo.finder.loader, &call.module_dir(), engine)?;
        module.variables.flags = call.variables();
        module.variables.workspace = Some(call.workspace());
        let in_use = BackendInUse::of(call, record, &module)?;
        let (own, destination, reads, is_outdated) = Default::default();
        let mut placement = Self {
            repo,
            site,
            call,
            engine,
            in_use,
            own,
            destination,
            reads,
            is_outdated,
        };
        // A local backend's workspaces are its folders, which the encrypted files are in too.
        if call.usage() == Use::Connect && placement.in_use.block.kind != "pg" {
            return Ok(None);
        }
        if placement.in_use.block.has_tier() {
            placement.place_own()?;
        } else if call.migrates() {
            placement.check_may_leave()?;
        }
        placement.follow_flags()?;
        if call.evaluates() {
            placement.find_reads(&module)?;
        }
        let is_idle = placement.own.is_none()
            && placement.destination.is_none()
            && placement.reads.is_empty();
        Ok((!is_idle).then_some(placement))
    }

    /// A backend as the engine reads it, with its files in the real work tree.
    pub fn backend(&self, block: &crate::hcl::BackendBlock) -> Result<BackendConfig> {
        let mut backend = backend::in_dir(block, self.engine, &self.call.dir)?;
        if let BackendConfig::Local(files) = &mut backend {
            files.path = self.site.real(&files.path)?;
            files.workspace_dir = self.site.real(&files.workspace_dir)?;
        }
        Ok(backend)
    }

    fn place_own(&mut self) -> Result<()> {
        let (repo, workspace) = (self.repo, self.call.workspace());
        StateId::new("", &workspace).check()?;
        let mut backend = self.backend(&self.in_use.block)?;
        let address = backend.address(&repo.checkout.root, &workspace);
        let Some(dir) = self.site.unit_dir(repo, address.as_ref())? else {
            if self.site.is_scratch() {
                return Ok(());
            }
            let error = error!(
                "no unit here can be shown to own the folder {}",
                self.call.dir.display()
            );
            return Err(unplaced(error).hint(
                "run it with Terragrunt's usual download folder; `tgstate list` shows the units",
            ));
        };
        let Some(mut base) = self.base_in(&dir, &backend, address.as_ref())? else {
            return Ok(());
        };
        if let Some(cache) = &self.site.cache {
            base.cache = Some(cache.dir.clone());
        }
        if let BackendConfig::Local(files) = &backend {
            let file = fs::resolve(&files.of(&workspace));
            // The state's health has the words for one that lies in a cache.
            if base
                .cache
                .as_ref()
                .is_some_and(|cache| file.starts_with(cache))
                && !self.has_left(&base, &backend)?
            {
                base.backend = backend.clone();
            } else if base
                .files()
                .is_some_and(|own| fs::resolve(&own.of(&workspace)) == file)
            {
                backend = base.backend.clone();
            }
        }
        let stack = self.stack_at(base, &backend)?;
        self.own = repo.target(&stack, &workspace);
        Ok(())
    }

    /// The stack that the HCL gives in the call's folder, unless that is left alone.
    fn base_in(
        &self,
        dir: &Path,
        backend: &BackendConfig,
        address: Option<&Address>,
    ) -> Result<Option<Stack>> {
        let (repo, finder) = (self.repo, &self.repo.finder);
        if !dir.starts_with(&repo.checkout.root) || finder.is_excluded(dir) {
            return Ok(None);
        }
        let folder = finder.folder(dir)?;
        let base = locate::locate(finder, &folder, false);
        let recorded = address.map_or(Ok(Vec::new()), |address| repo.ledger.at(address))?;
        let is_recorded = recorded.iter().any(|id| id.stack == base.path);
        let is_unit = self.site.cache.is_some();
        // The unit is gone from this work tree, as one is that `--filter-affected` destroys, or only Terragrunt can read it.
        if is_recorded && (base.is_unknown() || is_unit && folder.config.is_none()) {
            return Ok(Some(base.with_backend(backend.clone())));
        }
        if is_unit && folder.config.is_none() {
            let error = error!(
                "{} is no unit here, and the ledger has no state for it",
                base.path
            );
            return Err(unplaced(error).hint("give the folder a terragrunt.hcl"));
        }
        let is_scratch = !is_unit
            && folder.config.is_none()
            && repo.checkout.ignore.rule(&dir.join("main.tf")).is_some();
        if is_scratch && recorded.is_empty() {
            return Ok(None);
        }
        let base = locate::locate(finder, &folder, true);
        if base.is_unknown() && is_unit {
            return Ok(Some(base.with_backend(backend.clone())));
        }
        Ok(Some(Stack::clone(&base)))
    }

    /// The stack of `base`'s folder that has this backend: `base` itself, or a variant.
    fn stack_at(&mut self, base: Stack, backend: &BackendConfig) -> Result<Arc<Stack>> {
        let (repo, in_use, workspace) = (self.repo, &self.in_use, self.call.workspace());
        let is_chosen =
            in_use.has_overrides || base.cache.is_none() && in_use.origin != Origin::Plan;
        let is_like = backend.is_like(&base.backend);
        if is_like {
            let stack = stacks::at_backend(repo, &base, backend, &workspace)?;
            let is_known = stack.variant().is_none()
                || repo
                    .ledger
                    .entry(&StateId::new(&stack.path, &workspace))?
                    .is_some();
            if is_known || is_chosen && !self.has_retired(&base, backend)? {
                return Ok(stack);
            }
        }
        let place = |backend: &BackendConfig| match backend.address(&repo.checkout.root, &workspace)
        {
            Some(address) => address.plaintext().unwrap_or(address).to_string(),
            None => "another backend".into(),
        };
        let (used, own) = (place(backend), place(&base.backend));
        let error = unplaced(error!(
            "{}: this call would use {used}, and the HCL has the state in {own}",
            base.path
        ));
        if self.site.cache.is_some()
            && self.call.verb == "output"
            && self.has_left(&base, backend)?
        {
            self.is_outdated = true;
            return Ok(Arc::new(base));
        }
        Err(error.hint(match self.in_use.origin {
            Origin::Plan => "plan again",
            _ if base.cache.is_some() && self.site.cache.is_none() => "run it through terragrunt",
            _ if is_chosen && is_like => "the state has moved; run `init` again, with the backend's present settings",
            _ => "a second state of one unit takes `init -backend-config`; `tgstate list` shows what the HCL gives",
        }))
    }

    /// Whether the ledger says that a state of the folder has moved away from this backend.
    fn has_retired(&self, base: &Stack, backend: &BackendConfig) -> Result<bool> {
        let address = backend.address(&self.repo.checkout.root, &self.call.workspace());
        let ledger = self.repo.ledger.about(&base.path)?;
        let mut entries = ledger::of_folder(&ledger, &base.path);
        Ok(entries.any(|(_, entry)| {
            entry
                .formerly
                .iter()
                .any(|former| Some(&former.address) == address.as_ref())
        }))
    }

    /// Whether the backend is one of the places where the stack's state has been.
    fn has_left(&self, base: &Stack, backend: &BackendConfig) -> Result<bool> {
        let (repo, workspace) = (self.repo, self.call.workspace());
        let target = repo.target(&Arc::new(base.clone()), &workspace);
        let (Some(target), Some(address)) =
            (target, backend.address(&repo.checkout.root, &workspace))
        else {
            return Ok(false);
        };
        Ok(!target.is_in_cache() && former::addresses(repo, &target)?.contains(&address))
    }

    /// An `init` that moves to another backend would copy an encrypted state as an empty one.
    fn check_may_leave(&self) -> Result<()> {
        let Some(dir) = self.site.unit_dir(self.repo, None)? else {
            return Ok(());
        };
        let path = fs::relative(&self.repo.checkout.root, &dir);
        let had_tier = self
            .in_use
            .record
            .as_ref()
            .is_none_or(|record| record.block.has_tier());
        if had_tier
            && ledger::of_folder(&*self.repo.ledger.about(&path)?, &path)
                .next()
                .is_some()
        {
            let error = unplaced(error!(
                "{path}: tgstate looks after this state, so `init` may not move it"
            ));
            return Err(error.hint("`tgstate migrate` moves it between the tiers; for another backend, run `tgstate decrypt`, and the engine outside the gate"));
        }
        Ok(())
    }

    /// `-state` and `-state-out` replace a local backend's file. The verbs that edit a state heed them on any backend.
    fn follow_flags(&mut self) -> Result<()> {
        let (call, own) = (self.call, self.own.clone());
        if self.in_use.block.kind != "local" && !call.edits_state() {
            return Ok(());
        }
        // A file of the user's may be read or edited, but an engine that applies to one leaves the real state behind.
        let is_harmless = call.verb.starts_with("state ") || call.usage() != Use::Write;
        let target_of = |flag: &str, file: &Path| {
            let file = self.site.real(file)?;
            if let Some(own) = own
                .as_ref()
                .filter(|own| !own.address.is_remote() && own.plaintext == file)
            {
                return Ok(Some(own.clone()));
            }
            let known = self.known_at(&Address::encrypted(&self.repo.checkout.root, &file))?;
            if is_harmless || own.is_none() && known.is_none() {
                return Ok(known);
            }
            let error = unplaced(error!(
                "-{flag} would take the place of the stack's own state, with {}",
                self.repo.checkout.show(&file)
            ));
            Err(error
                .hint("select a second state of one folder with `init -backend-config=path=FILE`"))
        };
        let source = call
            .file("state")
            .map(|file| target_of("state", &file))
            .transpose()?;
        let destination = call
            .file("state-out")
            .map(|file| target_of("state-out", &file))
            .transpose()?;
        self.own = source.unwrap_or(own);
        let is_other = |it: &Target| self.own.as_ref().is_none_or(|own| own.id != it.id);
        self.destination = destination.flatten().filter(is_other);
        Ok(())
    }

    fn find_reads(&mut self, module: &Module<'_>) -> Result<()> {
        for read in module
            .remote_states()
            .iter()
            .filter(|read| read.backend.has_tier())
        {
            let workspace = read.workspace.as_deref().unwrap_or(DEFAULT_WORKSPACE);
            let backend = self.backend(&read.backend).ok();
            let Some(address) =
                backend.and_then(|it| it.address(&self.repo.checkout.root, workspace))
            else {
                continue;
            };
            let is_new = |new: &Target| {
                self.own
                    .iter()
                    .chain(&self.reads)
                    .all(|known| known.id != new.id)
            };
            let target = self.known_at(&address)?.filter(is_new);
            self.reads.extend(target);
        }
        Ok(())
    }

    /// The state that tgstate looks after at an address.
    fn known_at(&self, address: &Address) -> Result<Option<Target>> {
        let repo = self.repo;
        if let Some(id) = repo.ledger.at(address)?.pop() {
            let stack = stacks::at_path(repo, &id.stack, false)?;
            let target = stack.and_then(|stack| repo.target(&stack, &id.workspace));
            let target = target.filter(|it| recorded::is_own(repo, it, address) == Ok(true));
            return Ok(Some(
                target.unwrap_or_else(|| repo.target_at(id, address.clone())),
            ));
        }
        // An encrypted file that has not been written since tgstate came has no entry.
        let Some(file) = repo.file(address).filter(|file| fs::present(file)) else {
            return Ok(None);
        };
        let names = [DEFAULT_WORKSPACE, fs::name(fs::parent(&file))];
        let stacks = repo.owners()?.stacks.values();
        let mut targets = stacks
            .flat_map(|stack| names.map(|name| repo.target(stack, name)))
            .flatten();
        Ok(targets.find(|target| {
            repo.file(&target.address)
                .is_some_and(|own| fs::resolve(&own) == fs::resolve(&file))
        }))
    }
}
