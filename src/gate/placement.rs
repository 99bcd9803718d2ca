//! Which states a call uses: the one that its backend leads to, those that its flags name, and those that it reads.

use std::path::Path;

use super::Site;
use super::own_state::{OwnState, Search};
use crate::engine::{BackendInUse, BackendRecord, Call, Use};
use crate::env::{self, Engine};
use crate::error::{Error, Problem, Result, error};
use crate::fs;
use crate::hcl::{BackendBlock, Module};
use crate::model::{Address, DEFAULT_WORKSPACE, ServerId, StateId};
use crate::pg::SHARED_LOGIN;
use crate::records::ledger;
use crate::repo::{Repo, recorded, stacks};
use crate::stack::{BackendConfig, Target, backend, locate};

pub struct Placement<'a> {
    pub repo: &'a Repo,
    pub site: &'a Site,
    pub call: &'a Call,
    engine: Engine,
    pub in_use: BackendInUse,
    /// The backend's state. A flag may send the call to a file of the user's instead.
    pub own: Option<Target>,
    /// Whether the folder's backend no longer leads there, so that the engine must run in another.
    pub is_redirected: bool,
    /// The state that `state mv` moves resources to.
    pub destination: Option<Target>,
    /// Those of `terraform_remote_state`.
    pub reads: Vec<Target>,
    /// The databases that the engine will connect to, whoever looks after their states.
    pub servers: Vec<ServerId>,
}

pub fn unplaced(error: Error) -> Error {
    error.refused(Problem::Unplaced)
}

impl<'a> Placement<'a> {
    /// `None` if the gate has nothing to do for the call.
    pub fn of(
        repo: &'a Repo,
        site: &'a Site,
        call: &'a Call,
        engine: Engine,
    ) -> Result<Option<Self>> {
        let record = BackendRecord::read(&call.data_dir());
        // With `-backend=false`, only an earlier `init` gives it a backend.
        let has_no_backend = call.verb == "init" && !call.is_init() && record.is_none();
        if call.usage() == Use::Nothing || has_no_backend {
            return Ok(None);
        }
        let mut module = Module::read(&repo.finder.loader, &call.module_dir(), engine)?;
        module.variables.flags = call.variables();
        module.variables.workspace = Some(call.workspace());
        let in_use = BackendInUse::of(call, record, &module)?;
        // A local backend's workspaces are its folders, which the encrypted files are in too.
        if call.usage() == Use::Connect && in_use.block.kind != "pg" {
            return Ok(None);
        }
        let mut placement = Self {
            repo,
            site,
            call,
            engine,
            in_use,
            own: None,
            is_redirected: false,
            destination: None,
            reads: Vec::new(),
            servers: Vec::new(),
        };
        placement.find_own()?;
        placement.follow_flags()?;
        if call.evaluates() {
            placement.find_reads(&module)?;
        }
        Ok(placement.has_work().then_some(placement))
    }

    fn has_work(&self) -> bool {
        let has_state = self.own.is_some() || self.destination.is_some() || !self.reads.is_empty();
        // The shared password may have to be kept from a server.
        has_state || !self.servers.is_empty() && env::var(SHARED_LOGIN).is_some()
    }

    /// A backend as the engine reads it, with its files in the real work tree.
    pub fn backend(&self, block: &BackendBlock) -> Result<BackendConfig> {
        let mut backend = backend::in_dir(block, self.engine, &self.call.dir)?;
        if let BackendConfig::Local(files) = &mut backend {
            files.path = self.site.real(&files.path)?;
            files.workspace_dir = self.site.real(&files.workspace_dir)?;
        }
        Ok(backend)
    }

    fn find_own(&mut self) -> Result<()> {
        let (repo, site, call, in_use) = (self.repo, self.site, self.call, &self.in_use);
        let (workspace, backend) = (call.workspace(), self.backend(&in_use.block)?);
        let Some(address) = backend.address(&repo.checkout.root, &workspace) else {
            return self.check_none_left_behind();
        };
        StateId::new("", &workspace).check()?;
        let search = Search {
            repo,
            site,
            call,
            in_use,
            workspace,
            backend,
            address: address.clone(),
        };
        match search.find()? {
            OwnState::LeftAlone => {}
            OwnState::At(target) => self.own = Some(target),
            OwnState::Elsewhere(target) => (self.own, self.is_redirected) = (Some(target), true),
        }
        let address = self.own.as_ref().map_or(&address, |own| &own.address);
        self.servers
            .extend(address.as_row().map(|row| row.server.clone()));
        Ok(())
    }

    /// An engine that goes over to another backend cannot offer to copy a state that it does not see.
    fn check_none_left_behind(&self) -> Result<()> {
        let Some(dir) = self.site.unit_dir(self.repo, None)? else {
            return Ok(());
        };
        let (path, kind) = (
            fs::relative(&self.repo.checkout.root, &dir),
            &self.in_use.block.kind,
        );
        let ledger = self.repo.ledger.about(&path)?;
        let Some((id, entry)) = ledger::of_folder(&ledger, &path).next() else {
            return Ok(());
        };
        let error = error!(
            "{path}: the backend is now {kind}, and the ledger has the state in {}",
            entry.address
        );
        let retire = StateId::new(&id.stack, DEFAULT_WORKSPACE).run("retire", "");
        let hint = format!(
            "if it has moved, {retire}; `tgstate migrate` moves only between the tiers, \
             so otherwise run `tgstate decrypt` on the old HCL, and `init -migrate-state` outside the gate"
        );
        Err(error.refused(Problem::Unmigrated).hint(hint))
    }

    /// `-state` and `-state-out` replace a local backend's file. The verbs that edit a state heed them on any backend.
    fn follow_flags(&mut self) -> Result<()> {
        let call = self.call;
        if self.in_use.block.kind != "local" && !call.edits_state() && call.verb != "show" {
            return Ok(());
        }
        if let Some(file) = call.file("state-out") {
            self.destination = self.named_by("state-out", &file)?;
        }
        if let Some(file) = call.file("state") {
            self.own = self.named_by("state", &file)?;
        }
        let own = self.own.as_ref().map(|own| &own.id);
        self.destination
            .take_if(|destination| Some(&destination.id) == own);
        Ok(())
    }

    /// The state in a file that a flag names. `None` for a file of the user's.
    fn named_by(&self, flag: &str, file: &Path) -> Result<Option<Target>> {
        let (repo, call, file) = (self.repo, self.call, self.site.real(file)?);
        let address = Address::encrypted(&repo.checkout.root, &file);
        if self.own.as_ref().is_some_and(|own| own.address == address) {
            return Ok(self.own.clone());
        }
        let mut known = self.recorded_at(&address)?;
        if known.is_none() {
            known = self.owner_of(&file)?;
        }
        // Such a file may be read or edited, but an engine that applies to one leaves the real state behind.
        let is_harmless = call.verb.starts_with("state ") || call.usage() != Use::Write;
        if is_harmless || self.own.is_none() && known.is_none() {
            return Ok(known);
        }
        let error = error!(
            "-{flag} would put {} in the place of the stack's own state",
            repo.checkout.show(&file)
        );
        Err(unplaced(error)
            .hint("select a second state of one folder with `init -backend-config=path=FILE`"))
    }

    fn find_reads(&mut self, module: &Module<'_>) -> Result<()> {
        for read in module.remote_states() {
            let (repo, workspace) = (
                self.repo,
                read.workspace.as_deref().unwrap_or(DEFAULT_WORKSPACE),
            );
            let backend = self.backend(&read.backend).ok();
            let Some(address) = backend.and_then(|it| it.address(&repo.checkout.root, workspace))
            else {
                continue;
            };
            self.servers
                .extend(address.as_row().map(|row| row.server.clone()));
            let mut target = self.recorded_at(&address)?;
            // An encrypted file that has not been written since tgstate came has no entry.
            if let (None, Some(path)) = (&target, address.path())
                && repo.file(&address).is_some_and(|file| fs::present(&file))
            {
                target = self.owner_of(&repo.checkout.path(path))?;
            }
            let known = || self.own.iter().chain(&self.reads);
            target.take_if(|target| known().any(|known| known.id == target.id));
            self.reads.extend(target);
        }
        Ok(())
    }

    fn recorded_at(&self, address: &Address) -> Result<Option<Target>> {
        let repo = self.repo;
        let Some(id) = repo.ledger.at(address)?.pop() else {
            return Ok(None);
        };
        let stack = stacks::at_path(repo, &id.stack, false)?;
        let target = stack.and_then(|stack| repo.target(&stack, &id.workspace));
        let target = target.filter(|it| recorded::is_own(repo, it, address) == Ok(true));
        Ok(Some(
            target.unwrap_or_else(|| repo.target_at(id, address.clone())),
        ))
    }

    /// The state whose plaintext a file is by the HCL. A module with no backend is no stack until it has a state.
    fn owner_of(&self, file: &Path) -> Result<Option<Target>> {
        let (repo, dir, file) = (self.repo, fs::parent(file), fs::resolve(file));
        let mut stacks = Vec::from_iter(repo.owners()?.stacks.values().cloned());
        if self.site.holds(dir) && !repo.finder.is_excluded(dir) {
            let folder = Some(repo.finder.folder(dir)?).filter(|it| !it.module_files.is_empty());
            stacks.extend(folder.map(|folder| locate::locate(&repo.finder, &folder, false)));
        }
        let names = [DEFAULT_WORKSPACE, fs::name(dir)];
        let targets = stacks
            .iter()
            .flat_map(|stack| names.map(|name| repo.target(stack, name)));
        let is_it =
            |target: &Target| !target.address.is_remote() && fs::resolve(&target.plaintext) == file;
        Ok(targets.flatten().find(is_it))
    }
}
