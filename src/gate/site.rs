//! Where a call is: its repository and its unit, seen through Terragrunt's working folders and temporary work trees.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::unplaced;
use crate::engine::{BackendRecord, Call, ROOT};
use crate::error::{Result, error};
use crate::git::Git;
use crate::hcl::CONFIG_NAMES;
use crate::model::Address;
use crate::repo::{Repo, marked_root, stacks};
use crate::stack::{CACHE, Files, STATE_FILE, cache_name};
use crate::{env, fs};

/// How Terragrunt names the work trees of `--filter-affected`.
const TEMPORARY_TREE: &str = "terragrunt-worktree-";

pub struct Site {
    pub root: PathBuf,
    /// The call's folder, in the real work tree.
    dir: PathBuf,
    /// Where Terragrunt has made that folder.
    pub cache: Option<Cache>,
    twin: OnceLock<Twin>,
}

pub struct Cache {
    pub dir: PathBuf,
    /// Where it has put the unit's source, which may be a whole tree.
    pub download: Option<PathBuf>,
    /// The hash of the unit's path. A folder that is made only to read a dependency's outputs has none.
    unit: Option<String>,
    /// Whether it lies in its unit's folder.
    is_in_unit: bool,
}

/// A temporary work tree, and the one that it stands for.
struct Twin {
    temporary: PathBuf,
    real: PathBuf,
}

impl Site {
    /// `None` outside the repositories that tgstate looks after. Only a hook is told its `unit`.
    pub fn of(call: &Call, unit: Option<&Path>) -> Result<Option<Self>> {
        let mut site = Self {
            root: PathBuf::new(),
            dir: call.dir.clone(),
            cache: Cache::around(call),
            twin: OnceLock::new(),
        };
        // A source that Terragrunt has downloaded may be a repository itself.
        let start = site.cache.as_ref().map_or(&call.dir, |cache| &cache.dir);
        let start = match site.real(start) {
            Err(_) if marked_root(start).is_none() => return Ok(None),
            start => start?,
        };
        let Some(root) = site.find_root(call, &start, unit) else {
            return Ok(None);
        };
        (site.root, site.dir) = (root, site.real(&call.dir)?);
        if let Some(cache) = &mut site.cache {
            cache.dir = start;
        }
        Ok(Some(site))
    }

    /// A cache outside the repository does not lead back to it, but the state's path or a variable may.
    fn find_root(&self, call: &Call, start: &Path, unit: Option<&Path>) -> Option<PathBuf> {
        let marked =
            |path: &Path| Some(marked_root(&fs::resolve(&self.real(path).ok()?))?.to_owned());
        let by_state = || marked(&BackendRecord::read(&call.data_dir())?.path(&call.dir));
        let given = env::var(ROOT).map(PathBuf::from);
        if self.cache.as_ref().is_none_or(|cache| cache.is_in_unit) {
            let given = given.filter(|root| holds(root, start));
            return marked_root(start)
                .map(Path::to_owned)
                .or(given)
                .or_else(by_state);
        }
        // The gate's `terragrunt` sets the variable to nothing where it is sent out of the user's repository.
        let by_shell = || match env::raw(ROOT) {
            Some(_) => None,
            None => marked(env::var("PWD")?.as_ref()),
        };
        unit.and_then(marked)
            .or_else(by_state)
            .or(given)
            .or_else(|| marked(start))
            .or_else(by_shell)
    }

    pub fn holds(&self, dir: &Path) -> bool {
        holds(&self.root, dir)
    }

    /// The path in the real work tree, for one that may lie in a temporary one.
    pub fn real(&self, path: &Path) -> Result<PathBuf> {
        let is_top =
            |dir: &&Path| fs::name(dir).starts_with(TEMPORARY_TREE) && dir.join(".git").is_file();
        let Some(top) = path.ancestors().find(is_top) else {
            return Ok(path.to_owned());
        };
        let twin = Twin::of(top)?;
        let twin = self.twin.get_or_init(|| twin);
        Ok(fs::clean(&twin.real.join(fs::relative(top, path))))
    }

    /// The other way, if the call is in a temporary work tree.
    pub fn temporary(&self, real: &Path) -> Option<PathBuf> {
        let twin = self.twin.get()?;
        Some(twin.temporary.join(real.strip_prefix(&twin.real).ok()?))
    }

    /// Whether Terragrunt has made the folder only to read a dependency's outputs.
    pub fn is_scratch(&self) -> bool {
        self.cache
            .as_ref()
            .is_some_and(|cache| cache.unit.is_none())
    }

    /// The folder of the unit or root module, if it can be told. A cache elsewhere names it only by a hash.
    pub fn unit_dir(&self, repo: &Repo, address: Option<&Address>) -> Result<Option<PathBuf>> {
        let Some(cache) = &self.cache else {
            return Ok(Some(self.dir.clone()));
        };
        let beside = fs::parent(&cache.dir);
        if cache.is_in_unit && beside != self.root {
            return Ok(Some(beside.to_owned()));
        }
        let ids = address.map_or(Ok(Vec::new()), |address| repo.ledger.at(address))?;
        let recorded: Vec<_> = ids
            .iter()
            .map(|id| repo.checkout.path(id.folder()))
            .collect();
        if let Some(dir) = recorded
            .iter()
            .find(|dir| self.is_scratch() || self.is_named(dir))
        {
            return Ok(Some(dir.clone()));
        }
        if let Some(folder) = repo
            .finder
            .candidates()?
            .iter()
            .find(|folder| self.is_named(&folder.dir))
        {
            return Ok(Some(folder.dir.clone()));
        }
        let Some(address) = address else {
            return Ok(None);
        };
        let workspace = address.as_row().map(|row| row.workspace.clone());
        let workspace = workspace.or_else(|| Some(fs::name(fs::parent(address.path()?)).into()));
        let names = [
            crate::model::DEFAULT_WORKSPACE,
            &workspace.unwrap_or_default(),
        ]
        .map(String::from);
        let mut users = stacks::all(repo, false)?;
        users.retain(|stack| {
            names
                .iter()
                .any(|name| stack.address(&self.root, name).as_ref() == Some(address))
        });
        Ok(match (&users[..], &recorded[..]) {
            ([only], _) => Some(only.dir.clone()),
            ([], [only]) => Some(only.clone()),
            _ => None,
        })
    }

    /// Whether the cache folder is named for this one, under any path that Terragrunt may know it by.
    fn is_named(&self, dir: &Path) -> bool {
        let Some(name) = self.cache.as_ref().and_then(|cache| cache.unit.as_ref()) else {
            return false;
        };
        let as_typed = env::var("PWD").map(Path::new);
        let as_typed =
            as_typed.map(|typed| fs::clean(&typed.join(fs::relative(&fs::resolve(typed), dir))));
        let mut paths = [Some(dir.to_owned()), self.temporary(dir), as_typed]
            .into_iter()
            .flatten();
        paths.any(|path| cache_name(&path) == *name)
    }
}

/// Whether a folder lies in a root, and in no other repository there.
fn holds(root: &Path, dir: &Path) -> bool {
    let mut between = dir.ancestors().take_while(|dir| *dir != root);
    dir.starts_with(root) && !between.any(|dir| dir.join(".git").exists())
}

/// Whether the user has gone to a folder, or has a state in it. Terragrunt leaves `PWD` as it was, and gives no `-chdir`.
fn is_users(dir: &Path) -> bool {
    let is_it = |other: &Path| fs::resolve(other) == dir;
    let has_gone = env::var("PWD").is_some_and(|pwd| is_it(pwd.as_ref())) || !is_it(".".as_ref());
    has_gone || Files::beside(dir.join(STATE_FILE)).exist()
}

impl Cache {
    /// A working folder is `CACHE/HASH/HASH`, or one below that. One for outputs alone is `CACHE/DIGITS`.
    fn around(call: &Call) -> Option<Self> {
        let is_hash = |dir: &Path| {
            let is_base64 = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            let name = fs::name(dir);
            name.len() == 27
                && name.bytes().all(is_base64)
                && name.bytes().any(|byte| byte.is_ascii_uppercase())
        };
        let download = call
            .dir
            .ancestors()
            .find(|dir| is_hash(dir) && is_hash(fs::parent(dir)));
        let reads_outputs = call.verb == "output" || call.is_init() && call.flags.is_off("get");
        let is_random = fs::name(&call.dir)
            .parse::<u32>()
            .is_ok_and(|number| number > 9999);
        let (dir, unit) = match download.map(fs::parent) {
            Some(of_unit) => (fs::parent(of_unit), Some(fs::name(of_unit).into())),
            None if reads_outputs && is_random && !is_users(&call.dir) => {
                (fs::parent(&call.dir), None)
            }
            None => return None,
        };
        let has_config = || {
            CONFIG_NAMES
                .iter()
                .any(|name| dir.with_file_name(name).exists())
        };
        let is_in_unit =
            dir.ends_with(CACHE) && env::var("TG_DOWNLOAD_DIR").is_none() && has_config();
        Some(Self {
            dir: dir.to_owned(),
            download: download.map(Path::to_owned),
            unit,
            is_in_unit,
        })
    }
}

impl Twin {
    /// Git leads back to the clone, but not to the one of its work trees in which the user stands.
    fn of(temporary: &Path) -> Result<Self> {
        let clone = Git::discover(temporary)?.map(|git| git.common);
        for dir in [ROOT, "PWD"].into_iter().filter_map(env::var) {
            if let Some(git) = Git::discover(&fs::resolve(dir.as_ref()))?
                && Some(fs::resolve(&git.common)) == clone
                && !fs::name(&git.top).starts_with(TEMPORARY_TREE)
            {
                return Ok(Self {
                    temporary: temporary.to_owned(),
                    real: git.top,
                });
            }
        }
        let error = error!(
            "nothing says which work tree {} stands for",
            temporary.display()
        );
        Err(unplaced(error).hint(format!("set {ROOT} to the repository")))
    }
}
