//! The backend that a call will really use: that of its saved plan, of the folder's record, or of the files there.

use super::{BackendRecord, Call, plan};
use crate::error::{Error, Problem, Result, error};
use crate::hcl::{BackendBlock, Module};
use crate::stack::backend;

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Plan,
    Record,
    /// A backend block, which the record does not have yet.
    Block,
    /// There is no block.
    Implicit,
}

pub struct BackendInUse {
    pub block: BackendBlock,
    pub origin: Origin,
    /// Whether `-backend-config` had a part in it.
    pub has_overrides: bool,
    pub record: Option<BackendRecord>,
}

impl BackendInUse {
    pub fn of(call: &Call, record: Option<BackendRecord>, module: &Module<'_>) -> Result<Self> {
        let (block, origin, has_overrides) = match call.saved_plan().map(|file| plan::read(&file)) {
            Some(Some((block, workspace))) => {
                check_workspace(call, &block, &workspace)?;
                let is_recorded =
                    |record: &BackendRecord| record.has_overrides && record.is_of(&block);
                let has_overrides = record.as_ref().is_some_and(is_recorded);
                (block, Origin::Plan, has_overrides)
            }
            // OpenTofu can encrypt a plan. If that was made on another state, the engine finds it stale.
            _ => configured(call, record.as_ref(), module)?,
        };
        Ok(Self {
            block,
            origin,
            has_overrides,
            record,
        })
    }
}

fn check_workspace(call: &Call, block: &BackendBlock, workspace: &str) -> Result<()> {
    // OpenTofu would write the result to the workspace that is selected.
    if block.has_tier() && workspace != call.workspace() {
        let error = error!(
            "the plan is for the workspace {workspace}, and {} is selected",
            call.workspace()
        );
        let hint = format!("set TF_WORKSPACE={}", shell_words::quote(workspace));
        return Err(error.refused(Problem::Unplaced).hint(hint));
    }
    Ok(())
}

fn configured(
    call: &Call,
    record: Option<&BackendRecord>,
    module: &Module<'_>,
) -> Result<(BackendBlock, Origin, bool)> {
    let declared = module.backend();
    let mut given = Vec::new();
    if call.is_init() {
        given = call.flags.all("backend-config");
    }
    let is_current = |record: &&BackendRecord| match &declared {
        _ if !given.is_empty() || call.is_init() && call.flags.is_on("reconfigure") => false,
        Ok(Some(block)) if block.kind != record.block.kind => false,
        // With other variables than at `init`, the engine stops by itself.
        Ok(Some(block)) if block.uses_variables && !call.is_init() => true,
        Ok(Some(block)) => record.has_overrides || record.is_of(block),
        Ok(None) => false,
        Err(_) => true,
    };
    if let Some(record) = record.filter(is_current) {
        return Ok((record.block.clone(), Origin::Record, record.has_overrides));
    }
    let unplaced = |problem| Error::from(problem).refused(Problem::Unplaced);
    let Some(mut block) = declared.map_err(unplaced)? else {
        return Ok((backend::or_implicit(None), Origin::Implicit, false));
    };
    if block.has_tier() {
        block
            .config
            .extend(backend::overrides(module.loader, &call.dir, &given).map_err(unplaced)?);
    }
    Ok((block, Origin::Block, !given.is_empty()))
}
