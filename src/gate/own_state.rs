//! From the backend that a call will use to the stack whose state that is.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Site, unplaced};
use crate::engine::{BackendInUse, Call, Origin};
use crate::error::{Error, Problem, Result, error};
use crate::fs;
use crate::model::{Address, StateId};
use crate::records::ledger;
use crate::repo::{Repo, former, stacks};
use crate::stack::{BackendConfig, Folder, Stack, Target, locate};

pub(super) enum OwnState {
    /// The folder is none of tgstate's business.
    LeftAlone,
    At(Target),
    /// The call asks for a dependency's outputs, in a folder that still has an earlier backend.
    Elsewhere(Target),
}

pub(super) struct Search<'a> {
    pub repo: &'a Repo,
    pub site: &'a Site,
    pub call: &'a Call,
    pub in_use: &'a BackendInUse,
    pub workspace: String,
    /// Where the call would read and write.
    pub backend: BackendConfig,
    pub address: Address,
}

impl Search<'_> {
    pub fn find(mut self) -> Result<OwnState> {
        let Some(dir) = self.site.unit_dir(self.repo, Some(&self.address))? else {
            if self.site.is_scratch() {
                return self.leave_alone();
            }
            let error = error!(
                "no unit here can be shown to own the folder {}",
                self.call.dir.display()
            );
            return Err(unplaced(error)
                .hint("use Terragrunt's usual download folder; `tgstate list` shows the units"));
        };
        if !self.site.holds(&dir) || self.repo.finder.is_excluded(&dir) {
            return self.leave_alone();
        }
        let folder = self.repo.finder.folder(&dir)?;
        if self.is_ignored_module(&folder) {
            return self.leave_alone();
        }
        let mut base = self.base_in(&folder)?;
        if let Some(cache) = &self.site.cache {
            base.cache = Some(cache.dir.clone());
        }
        if let Some(file) = self.plaintext().map(|file| fs::resolve(&file)) {
            let is_in_cache = base
                .cache
                .as_ref()
                .is_some_and(|cache| file.starts_with(cache));
            let is_own = |own: &Path| fs::resolve(own) == file;
            if is_in_cache && !self.has_left(&base)? {
                // The state's health has the words for that.
                base.backend = self.backend.clone();
            } else if base
                .files()
                .is_some_and(|files| is_own(&files.of(&self.workspace)))
            {
                self.backend = base.backend.clone();
            }
        }
        self.among_states_of(base)
    }

    fn plaintext(&self) -> Option<PathBuf> {
        self.repo.file(&self.address.plaintext()?)
    }

    /// Whatever the folder, an engine would take an encrypted state for an empty one.
    fn leave_alone(&self) -> Result<OwnState> {
        let is_encrypted = self
            .repo
            .file(&self.address)
            .is_some_and(|file| fs::present(&file));
        if !is_encrypted || self.plaintext().is_some_and(|file| fs::present(&file)) {
            return Ok(OwnState::LeftAlone);
        }
        let error = error!(
            "the engine would not see {}, and this folder is no stack, so tgstate does not decrypt it",
            self.address
        );
        let hint = "run it in the stack's own folder, or stop `exclude` or .gitignore from leaving this one out";
        Err(error.refused(Problem::Ungated).hint(hint))
    }

    fn is_ignored_module(&self, folder: &Folder) -> bool {
        let is_plain = self.site.cache.is_none() && folder.config.is_none();
        is_plain
            && self
                .repo
                .checkout
                .ignore
                .rule(&folder.dir.join("main.tf"))
                .is_some()
    }

    /// The stack that the HCL gives in a folder. Where the HCL cannot tell, the call's backend is believed.
    fn base_in(&self, folder: &Folder) -> Result<Stack> {
        let (finder, is_unit) = (&self.repo.finder, self.site.cache.is_some());
        let base = locate::locate(finder, folder, false);
        let is_recorded = self
            .repo
            .ledger
            .at(&self.address)?
            .iter()
            .any(|id| id.stack == base.path);
        // `--filter-affected` destroys units that this work tree no longer has.
        let is_gone = is_unit && folder.config.is_none();
        if is_recorded && (is_gone || base.is_unknown()) {
            return Ok(base.with_backend(self.backend.clone()));
        }
        if is_gone {
            let error = error!(
                "{} is no unit here, and the ledger has no state for it",
                base.path
            );
            return Err(unplaced(error).hint("give the folder a terragrunt.hcl"));
        }
        let base = locate::locate(finder, folder, true);
        if base.is_unknown() && is_unit {
            return Ok(base.with_backend(self.backend.clone()));
        }
        Ok(Stack::clone(&base))
    }

    /// The call's state is `base`'s own, or a variant.
    fn among_states_of(&self, base: Stack) -> Result<OwnState> {
        let target = |stack: &Arc<Stack>| self.repo.target(stack, &self.workspace);
        let at = |stack: &Arc<Stack>| target(stack).map_or(OwnState::LeftAlone, OwnState::At);
        let mut new_variant = None;
        if self.backend.is_like(&base.backend) {
            let stack = stacks::at_backend(self.repo, &base, &self.backend, &self.workspace)?;
            let id = StateId::new(&stack.path, &self.workspace);
            if stack.variant().is_none() || self.repo.ledger.entry(&id)?.is_some() {
                return Ok(at(&stack));
            }
            new_variant = Some(stack);
        }
        let asks_outputs = self.site.cache.is_some() && self.call.verb == "output";
        let table = self.address.as_row().map(|row| &row.table);
        let has_old_conn_str = base.pg().is_some_and(|pg| Some(&pg.table) == table);
        let is_retired = self.is_retired(&base)?;
        let is_chosen = self.is_chosen(&base) && new_variant.is_some() && !is_retired;
        if asks_outputs && (has_old_conn_str || !is_chosen && self.has_left(&base)?) {
            return Ok(target(&Arc::new(base)).map_or(OwnState::LeftAlone, OwnState::Elsewhere));
        }
        match new_variant {
            Some(stack) if is_chosen => Ok(at(&stack)),
            _ => Err(self.mismatch(&base, is_retired)),
        }
    }

    /// Whether the user has selected the backend. A plain root module has no other way to differ from its HCL.
    fn is_chosen(&self, base: &Stack) -> bool {
        self.in_use.has_overrides || base.cache.is_none() && self.in_use.origin != Origin::Plan
    }

    /// Whether the ledger says that a state of the folder has moved away from the call's address.
    fn is_retired(&self, base: &Stack) -> Result<bool> {
        let ledger = self.repo.ledger.about(&base.path)?;
        let mut former =
            ledger::of_folder(&ledger, &base.path).flat_map(|(_, entry)| &entry.formerly);
        Ok(former.any(|former| former.address == self.address))
    }

    /// Whether the call's address is any of the places where the stack's state may have been.
    fn has_left(&self, base: &Stack) -> Result<bool> {
        let Some(target) = self.repo.target(&Arc::new(base.clone()), &self.workspace) else {
            return Ok(false);
        };
        Ok(!target.is_in_cache() && former::addresses(self.repo, &target)?.contains(&self.address))
    }

    fn mismatch(&self, base: &Stack, is_retired: bool) -> Error {
        let place = |address: &Address| address.plaintext().unwrap_or(address.clone()).to_string();
        let own = base.address(&self.repo.checkout.root, &self.workspace);
        let (used, own) = (
            place(&self.address),
            own.as_ref().map_or("another backend".into(), place),
        );
        let error = error!(
            "{}: this call would use {used}, and the HCL has the state in {own}",
            base.path
        );
        unplaced(error).hint(match self.in_use.origin {
            Origin::Plan => "plan again",
            _ if base.cache.is_some() && self.site.cache.is_none() => "run it through terragrunt",
            _ if is_retired => {
                "the state has moved; run `init` with the backend's present settings"
            }
            _ => "select a second state of one unit with `init -backend-config`",
        })
    }
}
