//! One repository as one command sees it: gathering the facts about a state, and the transactions that change one.

mod ancestry;
mod archive;
pub mod checks;
mod commit;
mod common_ancestor;
pub mod dropped;
mod duplicates;
mod engine_run;
pub mod former;
mod gather;
mod history;
mod loan;
mod name;
pub mod orphans;
mod owners;
mod push;
mod reader;
pub mod recorded;
mod report;
mod run_locks;
mod selection;
mod source;
pub mod stacks;
mod transaction;
pub mod working_copy;
mod write;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use ancestry::{Strictness, add_origin, contains, judge, trace};
pub use archive::Archive;
pub use commit::{UPDATE, commit};
pub use common_ancestor::common_ancestor;
pub use engine_run::{Access, BOOTSTRAPPED, EngineRun, WRITING};
pub use gather::{check, errored, gather, rescued_file};
pub use history::history;
pub use loan::Loan;
pub use name::{StateName, other_server};
pub use owners::Claim;
use owners::Owners;
pub use push::{PUSH_TIP, Push};
pub use reader::Reader;
pub use report::{Entry, Outcome, Report, VersionReport};
pub use run_locks::RunLocks;
pub use selection::{Listing, Selection, Work, work_on};
pub use source::Source;
pub use transaction::Transaction;
pub use write::{LedgerUpdate, Removal, WriteOptions, WriteResult};

use crate::backend::{self, Backend, Databases, Stores};
use crate::checkout::Checkout;
use crate::config::{self, Config};
use crate::env;
use crate::error::{Context, Result};
use crate::fs::{self, Links};
use crate::git::Git;
use crate::hcl::Loader;
use crate::model::{Address, ServerId, StateId, Version};
use crate::records::{Base, Encryption, Journal, LastWrites, Ledger, ledger};
use crate::sops::RULES_FILE;
use crate::stack::{Files, Finder, Stack, Target};
use crate::threads::Memo;
use crate::vault::{Login, Vault};

#[derive(Default)]
pub struct Options {
    /// No transaction takes a lock, and none is committed.
    pub dry_run: bool,
    pub lock_timeout: Duration,
    /// Vault is being rebuilt, so its denials count as its absence.
    pub without_vault: bool,
    /// For one call of an engine, its repository. The time then taken does not grow with the stacks that it leaves alone.
    pub focus: Option<PathBuf>,
}

pub struct Repo {
    pub checkout: Arc<Checkout>,
    pub config: Arc<Config>,
    pub dry_run: bool,
    pub finder: Finder,
    pub vault: Arc<Vault>,
    pub encryption: Encryption,
    pub databases: Databases,
    pub ledger: Ledger,
    pub journal: Journal,
    /// Under `--push`, the commit that the results are to go on.
    pub push_tip: OnceLock<String>,
    last_writes: LastWrites,
    is_focused: bool,
    known: Known,
}

/// What is worked out once, for all stacks.
#[derive(Default)]
struct Known {
    owners: OnceLock<Result<Owners>>,
    stranded: OnceLock<Result<Arc<[String]>>>,
    servers: OnceLock<Vec<(ServerId, Arc<Stack>)>>,
    /// The Tier 0 stacks, by the path of their lock in Vault.
    lock_users: OnceLock<HashMap<String, Vec<String>>>,
    links: Links,
    commits: dropped::Commits,
    duplicates: duplicates::Duplicates,
    ledger_history: ancestry::LedgerHistory,
    /// Whether a state's entry means the server that its HCL names.
    on_own_server: Memo<StateId, bool>,
}

impl Repo {
    /// Opens the repository that holds the working directory.
    pub fn open(options: Options) -> Result<Self> {
        let here = Path::new(".").canonicalize().context("cannot enter .")?;
        let git = Git::discover(options.focus.as_ref().unwrap_or(&here))?;
        let is_focused = options.focus.is_some();
        let (root, cwd) = match options.focus {
            // Hints are for where the user stands, which is not where Terragrunt runs an engine.
            Some(root) => (
                root,
                env::var("PWD").map_or(here, |dir| fs::resolve(dir.as_ref())),
            ),
            None => (find_root(&here, git.as_ref()).to_owned(), here),
        };
        let config = Arc::new(Config::load(&root)?);
        let loader = Loader::new(&root, git.as_ref().map(|git| git.top.as_path()));
        let checkout = Arc::new(Checkout::new(root.clone(), cwd, git, options.lock_timeout));
        let login = config.vault.login.clone().map(|settings| Login {
            settings,
            root: root.clone(),
        });
        let vault = Arc::new(Vault::new(config.vault.address.clone(), login));
        let offline = options.without_vault;
        let lock_pattern = (!offline).then(|| config.vault.lock.clone()).flatten();
        Ok(Self {
            finder: Finder::new(&root, loader, &config.exclude, checkout.ignore.clone())?,
            encryption: Encryption::new(checkout.clone(), config.clone(), vault.clone(), offline),
            journal: Journal::new(checkout.clone(), vault.clone(), lock_pattern),
            ledger: Ledger::new(&root, is_focused),
            is_focused,
            last_writes: LastWrites::new(&checkout),
            databases: Databases::new(root, config.clone(), vault.clone()),
            dry_run: options.dry_run,
            known: Known::default(),
            push_tip: env::var(PUSH_TIP).map_or_else(OnceLock::new, |tip| String::from(tip).into()),
            checkout,
            config,
            vault,
        })
    }

    /// Reads ahead what a write will need, for a thread to run while the stacks are found. Errors surface on use.
    pub fn read_ahead(&self) {
        let plaintext = self.usual_files("stack").path;
        let _ = self.ledger.saved();
        let _ = self.encryption.rule_recipients(&plaintext);
        self.checkout.ignore.rule(&plaintext);
    }

    /// Where `local_state` puts the files of the stack at this path.
    pub fn usual_files(&self, stack: &str) -> Files {
        Files::beside(self.checkout.path(self.config.local_state(stack)))
    }

    pub fn usual_address(&self, id: &StateId) -> Address {
        let plaintext = self.usual_files(&id.stack).of(&id.workspace);
        Address::encrypted(&self.checkout.root, &plaintext)
    }

    /// A stack's files: those of its backend in Tier 0, else those that it had.
    pub fn files(&self, stack: &Stack) -> Files {
        let own = stack.files().cloned();
        own.unwrap_or_else(|| self.usual_files(&stack.path))
    }

    /// The file at an address, if it is one.
    pub fn file(&self, address: &Address) -> Option<PathBuf> {
        address.file(&self.checkout.root)
    }

    pub fn stack_dir(&self, target: &Target) -> PathBuf {
        self.checkout.path(&target.id.stack)
    }

    pub fn base(&self, target: &Target) -> Base {
        self.stores(target).base(&target.plaintext)
    }

    pub fn base_version(&self, target: &Target) -> Option<Version> {
        self.base(target).version(&self.encryption)
    }

    /// Another stack's state that has this lineage, and some of the same objects.
    pub fn duplicate_of(&self, target: &Target, version: &Version) -> Option<StateId> {
        self.known.duplicates.find(self, target, version)
    }

    /// `None` for a stack whose backend tgstate leaves alone.
    pub fn target(&self, stack: &Arc<Stack>, workspace: &str) -> Option<Target> {
        Some(Target {
            id: StateId::new(&stack.path, workspace),
            address: stack.address(&self.checkout.root, workspace)?,
            plaintext: self.files(stack).of(workspace),
            stack: Some(stack.clone()),
            renamed_from: None,
        })
    }

    /// A state that has no stack.
    pub fn target_at(&self, id: StateId, address: Address) -> Target {
        let plaintext = match address.path() {
            Some(path) => self.checkout.path(path),
            None => self.usual_files(&id.stack).of(&id.workspace),
        };
        Target {
            id,
            address,
            plaintext,
            stack: None,
            renamed_from: None,
        }
    }

    pub fn stores<'a>(&'a self, target: &'a Target) -> Stores<'a> {
        Stores {
            checkout: &self.checkout,
            encryption: &self.encryption,
            databases: &self.databases,
            target,
        }
    }

    pub fn backend<'a>(&'a self, target: &'a Target, at: &Address) -> Box<dyn Backend<'a> + 'a> {
        backend::open(self.stores(target), at)
    }

    pub fn owners(&self) -> Result<&Owners> {
        let owners = self.known.owners.get_or_init(|| Owners::find(self));
        owners.as_ref().map_err(Clone::clone)
    }
}

/// The nearest folder that has tgstate's settings or ledger, within the work tree.
pub fn marked_root(dir: &Path) -> Option<&Path> {
    let has = |dir: &Path, name| dir.join(name).exists();
    let is_root = |dir: &&Path| has(dir, config::FILE) || has(dir, ledger::FILE);
    dir.ancestors()
        .find(|dir| is_root(dir) || has(dir, ".git"))
        .filter(is_root)
}

/// That folder, else the top of the work tree, else of the Terragrunt tree.
fn find_root<'a>(cwd: &'a Path, git: Option<&'a Git>) -> &'a Path {
    let top = git.map(|git| git.top.as_path());
    let is_inside = move |dir: &&Path| top.is_none_or(|top| dir.starts_with(top));
    let with = |names: &'static [&str]| {
        let inside = cwd.ancestors().take_while(is_inside);
        inside.filter(move |dir| names.iter().any(|name| dir.join(name).exists()))
    };
    marked_root(cwd)
        .or(top)
        .or_else(|| with(&["root.hcl", "terragrunt.hcl"]).last())
        .or_else(|| with(&[RULES_FILE]).next())
        .unwrap_or(cwd)
}
