//! One repository as one command sees it. Settings, flags and variables are resolved here, once.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::ledger::{self, Ledger};
use crate::config::{self, Config, Method};
use crate::error::{Context, Result};
use crate::fs::{self, LockFile, LockGuard};
use crate::git::{Blobs, Git, Ignore};
use crate::hcl::Loader;
use crate::pg::Server;
use crate::sops::{self, Keyring, Rules};
use crate::stack::{Finder, Stack};
use crate::threads::{LockTimeout, Memo};
use crate::vault::{Login, Vault};

const SERVICE_ACCOUNT_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

#[derive(Clone, Default)]
pub struct Options {
    /// Plan, and write nothing: no lock, no private folder, no Transit key.
    pub dry_run: bool,
    pub lock_timeout: Duration,
    /// Vault is being rebuilt, so its denials count as its absence.
    pub without_vault: bool,
}

pub struct Repo {
    pub root: PathBuf,
    pub cwd: PathBuf,
    pub git: Option<Git>,
    pub config: Config,
    pub options: Options,
    pub patience: LockTimeout,
    pub finder: Finder,
    pub ignore: Arc<Ignore>,
    pub vault: Arc<Vault>,
    pub keyring: Keyring,
    pub ledger: Ledger,
    pub(super) rules: Memo<PathBuf, Result<Arc<Rules>>>,
    pub(super) servers: Memo<Option<String>, Result<Arc<Server>>>,
    locks: OnceLock<Result<LockFile>>,
    blobs: OnceLock<Result<Blobs>>,
}

impl Repo {
    pub fn open(cwd: &Path, options: Options) -> Result<Self> {
        let cwd = cwd
            .canonicalize()
            .context(format_args!("cannot enter {}", cwd.display()))?;
        let git = Git::discover(&cwd)?;
        let root = find_root(&cwd, git.as_ref()).to_owned();
        let config = Config::load(&root)?;
        let ignore = Arc::new(Ignore::new(&root, git.as_ref()));
        let loader = Loader::new(&root, git.as_ref().map(|git| git.top.as_path()));
        let login = config
            .vault
            .login
            .as_ref()
            .map(|login| vault_login(login, &root));
        let vault = Arc::new(Vault::new(config.vault.address.clone(), login));
        let (rules, servers, locks, blobs) = Default::default();
        Ok(Self {
            finder: Finder::new(&root, loader, &config.exclude, ignore.clone(), config::FILE)?,
            patience: LockTimeout::new(options.lock_timeout),
            keyring: Keyring::new(vault.clone()),
            ledger: Ledger::new(&root),
            root,
            cwd,
            git,
            config,
            options,
            ignore,
            vault,
            rules,
            servers,
            locks,
            blobs,
        })
    }

    /// Reads ahead what a write will need, for a thread to run while the stacks are found. Errors surface on use.
    pub fn read_ahead(&self) {
        let _ = self.ledger.saved();
        let stack = Stack::gone(&self.root, "stack");
        let slot = super::Slot::new(self, &stack, crate::stack::DEFAULT_WORKSPACE);
        let _ = (
            slot.rule_recipients(),
            self.ignore.rule(&slot.plaintext_path()),
        );
    }

    /// A path as messages and stored files give it: from the root, where it lies inside.
    pub fn show(&self, path: &Path) -> String {
        path.strip_prefix(&self.root)
            .unwrap_or(path)
            .to_string_lossy()
            .into()
    }

    /// The repository, if the path lies in it.
    pub fn git_of(&self, path: &Path) -> Option<&Git> {
        self.git.as_ref().filter(|git| path.starts_with(&git.top))
    }

    pub fn blob(&self, id: &str) -> Result<Vec<u8>> {
        let start = || {
            self.git
                .as_ref()
                .ok_or_else(|| crate::error::error!("this is not a git repository"))?
                .blobs()
        };
        self.blobs
            .get_or_init(start)
            .as_ref()
            .map_err(Clone::clone)?
            .read(id)
    }

    /// The private folder of this work tree, or the one that the clone's work trees share.
    pub(super) fn private(&self, shared: bool) -> PathBuf {
        match &self.git {
            Some(git) => if shared { &git.common } else { &git.dir }.join("tgstate"),
            None => self.root.join(".tgstate"),
        }
    }

    /// A name for a path that is the same in every work tree of the clone.
    pub(super) fn clone_wide(&self, path: &Path) -> String {
        fs::relative(self.git.as_ref().map_or(&self.root, |git| &git.top), path)
    }

    fn locks(&self) -> Result<&LockFile> {
        let open = || {
            let folder = self.private(true);
            fs::create_dirs(&folder, 0o700)?;
            // The folder may yet become part of a repository.
            if self.git.is_none() && !folder.join(".gitignore").exists() {
                fs::append(&folder.join(".gitignore"), "*\n")?;
            }
            LockFile::open(&folder.join("clone"))
        };
        self.locks.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    /// Takes the clone's lock on a path if it is free. A dry run takes none.
    pub fn try_lock(&self, path: &Path) -> Result<Option<LockGuard<'_>>> {
        (!self.options.dry_run)
            .then(|| self.locks()?.take(&self.clone_wide(path), false))
            .transpose()
    }

    pub fn lock(&self, path: &Path) -> Result<Option<LockGuard<'_>>> {
        self.patience.wait(|| self.try_lock(path))
    }

    /// Tells other runs that this one reads a stack's plaintext.
    pub fn share(&self, stack: &Stack) -> Result<LockGuard<'_>> {
        self.locks()?
            .take(&self.clone_wide(&stack.dir.join("\0read")), true)
    }

    pub fn is_shared(&self, stack: &Stack) -> bool {
        self.lock_holder(&stack.dir.join("\0read")).is_some()
    }

    pub fn lock_holder(&self, path: &Path) -> Option<String> {
        self.private(true)
            .join("clone")
            .exists()
            .then(|| self.locks().ok()?.holder(&self.clone_wide(path)))?
    }

    /// Writes the ledger's pending changes.
    pub fn save_ledger(&self) -> Result<()> {
        if self.options.dry_run {
            return Ok(());
        }
        // Each holder is done within milliseconds, so even `--lock-timeout 0` waits for this lock.
        self.ledger.save(|| {
            LockTimeout::new(Duration::from_mins(1))
                .wait(|| self.try_lock(&self.root.join(ledger::FILE)))
        })
    }
}

/// The nearest folder with tgstate's files, else the top of the work tree, else of the Terragrunt tree.
fn find_root<'a>(cwd: &'a Path, git: Option<&'a Git>) -> &'a Path {
    let has = |dir: &&Path, names: &[&str]| names.iter().any(|name| dir.join(name).exists());
    let mut inside = cwd
        .ancestors()
        .take_while(|dir| git.is_none_or(|git| dir.starts_with(&git.top)));
    let marked = inside.find(|dir| has(dir, &[config::FILE, ledger::FILE]));
    let topmost = || {
        cwd.ancestors()
            .filter(|dir| has(dir, &["root.hcl", "terragrunt.hcl"]))
            .last()
    };
    let with_rules = || cwd.ancestors().find(|dir| has(dir, &[sops::RULES_FILE]));
    marked
        .or(git.map(|git| git.top.as_path()))
        .or_else(topmost)
        .or_else(with_rules)
        .unwrap_or(cwd)
}

fn vault_login(login: &config::Login, root: &Path) -> Login {
    let mount = |default: &str| login.mount.clone().unwrap_or_else(|| default.into());
    let (role, file) = (
        login.role.clone(),
        login.jwt_file.as_ref().map(|file| root.join(file)),
    );
    match login.method {
        Method::Approle => Login::AppRole {
            mount: mount("approle"),
        },
        Method::Jwt => Login::Jwt {
            mount: mount("jwt"),
            role,
            file,
        },
        Method::Kubernetes => Login::Jwt {
            mount: mount("kubernetes"),
            role,
            file: file.or(Some(SERVICE_ACCOUNT_TOKEN.into())),
        },
    }
}
