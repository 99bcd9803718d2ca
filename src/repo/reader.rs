//! Reads the copies of one state, each once.

use super::Repo;
use crate::backend::Backend;
use crate::error::Result;
use crate::model::{Address, Found, Role, StateCopy, Version};
use crate::stack::Target;

pub struct Reader<'a> {
    pub repo: &'a Repo,
    pub target: &'a Target,
    /// Whether the backends keep engines out, until the reader is dropped.
    pub(super) to_write: bool,
    backends: Vec<(Address, Box<dyn Backend<'a> + 'a>)>,
    found: Vec<(Address, Result<Found>)>,
}

impl<'a> Reader<'a> {
    pub fn unlocked(repo: &'a Repo, target: &'a Target) -> Self {
        Self {
            repo,
            target,
            to_write: false,
            backends: Vec::new(),
            found: Vec::new(),
        }
    }

    pub(super) fn backend(&mut self, address: &Address) -> &mut (dyn Backend<'a> + 'a) {
        let index = self.backends.iter().position(|(open, _)| open == address);
        let index = index.unwrap_or_else(|| {
            let backend = self.repo.backend(self.target, address);
            self.backends.push((address.clone(), backend));
            self.backends.len() - 1
        });
        &mut *self.backends[index].1
    }

    pub fn read(&mut self, address: &Address) -> Result<Found> {
        if let Some((_, found)) = self.found.iter().find(|(read, _)| read == address) {
            return found.clone();
        }
        let to_write = self.to_write;
        let found = self.backend(address).read(to_write);
        self.assume(address, found.clone());
        found
    }

    pub fn copy(&mut self, role: Role, address: Address) -> StateCopy {
        let found = self.read(&address);
        StateCopy {
            role,
            address,
            found,
        }
    }

    /// Goes on as if an address held this.
    pub fn assume(&mut self, address: &Address, found: Result<Found>) {
        self.found.retain(|(read, _)| read != address);
        self.found.push((address.clone(), found));
    }

    /// What lies where the state belongs.
    pub fn stored(&mut self) -> Result<Found> {
        self.read(&self.target.address)
    }

    pub fn plaintext(&mut self) -> Result<Found> {
        let address = self.target.address.plaintext();
        address.map_or(Ok(Found::Nothing), |at| self.read(&at))
    }

    /// The stored state, else a plaintext that is not encrypted yet. A placeholder is neither.
    pub fn state(&mut self) -> Result<Option<Version>> {
        let found = match self.stored()? {
            found @ Found::State(_) => found,
            _ => self.plaintext()?,
        };
        Ok(found.real().cloned())
    }
}
