//! The door's writes to PostgreSQL.
//!
//! An open transaction stalls the engines, and keeping a copy may call Vault. So the row is read, judged and kept
//! first; the change then goes through only if the row is still that one under the lock, and starts over if not.

#![expect(clippy::disallowed_methods, reason = "this is the door")]

use super::{Door, Intent, Receipt, keep};
use crate::error::{Error, Result};
use crate::notice::warning;
use crate::pg::{Catalog, Keep, Server, Swap, Table};
use crate::stack::Backend;
use crate::state::Verdict;
use crate::store::{Found, Place, Version, creation};

impl Door<'_> {
    pub(super) fn write_row(
        &mut self,
        table: &Table,
        incoming: &Version,
        intent: Intent,
    ) -> Result<Receipt> {
        let (slot, server) = (self.slot, self.slot.server()?);
        let mut kept = None;
        self.until_settled(&server, table, |catalog, found| {
            let verdict = self.admit(incoming, found.current(), intent);
            let (Ok(verdict), false) = (verdict.clone(), matches!(verdict, Ok(Verdict::Same)))
            else {
                // An apply in progress may be about to change the answer.
                self.check_free(&server, table, false)?;
                return verdict.map(|verdict| {
                    found
                        .current()
                        .map(|current| Receipt::new(verdict, false, current.clone()))
                });
            };
            if let Backend::Pg(pg) = &slot.stack.backend {
                server.create(table, catalog, &creation(pg), self.dry_run())?;
            }
            let receipt = Receipt::new(verdict, true, incoming.clone());
            if self.dry_run() {
                return Ok(Some(receipt));
            }
            if matches!(found, Found::Nothing) {
                extend_history(&server, table, catalog);
            }
            let displaced = found.current().filter(|current| !current.is_placeholder());
            if let Some(displaced) = displaced.filter(|displaced| kept != Some(displaced.id())) {
                keep(slot, Some(displaced), intent.overrides(verdict))?;
                kept = Some(displaced.id());
            }
            let keep = displaced.map_or(Keep::No, |_| {
                if intent.overrides(verdict) {
                    Keep::Must
                } else {
                    Keep::IfAllowed
                }
            });
            let swap = Swap {
                table,
                name: &slot.workspace,
                from: found.text(),
                to: Some(incoming.text()),
                keep,
            };
            Ok(server.swap(&swap, catalog)?.then_some(receipt))
        })
    }

    /// Reads the row and calls `attempt`, again after each wait for a lock and each time that it returns `None`.
    pub(super) fn until_settled<T>(
        &self,
        server: &Server,
        table: &Table,
        mut attempt: impl FnMut(&Catalog, &Found) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut waited = false;
        self.slot.repo.patience.wait(|| {
            // Asking is cheaper for everyone than locking the table to find out.
            if std::mem::replace(&mut waited, true) {
                self.check_free(server, table, true)?;
            }
            loop {
                let catalog = server.catalog(table)?;
                let text = if catalog.table {
                    server.read(table, &self.slot.workspace)?
                } else {
                    None
                };
                if let Some(result) = attempt(
                    &catalog,
                    &self.slot.interpret(&Place::Row(table.clone()), text)?,
                )? {
                    return Ok(result);
                }
            }
        })
    }

    fn check_free(&self, server: &Server, table: &Table, to_write: bool) -> Result<()> {
        let name = &self.slot.workspace;
        let holders = if self.dry_run() {
            Vec::new()
        } else {
            server.holders(table, name)?
        };
        let holder = holders
            .into_iter()
            .find(|holder| to_write || !holder.is_database_wide());
        holder.map_or(Ok(()), |holder| {
            Err(Error::locked(
                format_args!("the row `{name}` of {table}"),
                holder,
            ))
        })
    }
}

/// Gives a table the history trigger if the database's other tables have it.
pub fn extend_history(server: &Server, table: &Table, catalog: &Catalog) {
    if catalog.trigger_elsewhere
        && !catalog.trigger
        && let Err(error) = server.enable_history(table, catalog)
    {
        warning!(
            "{table} has no history trigger: {error}; its owner can run `tgstate history --enable`"
        );
    }
}

impl Found {
    pub(super) fn text(&self) -> Option<&str> {
        match self {
            Self::Nothing => None,
            Self::Empty(_) => Some(""),
            Self::State(version) => Some(version.text()),
        }
    }
}
