//! The gate's links: tgstate under the names of the engines and of Terragrunt, in a folder that goes first on `PATH`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::checkout::Checkout;
use crate::env::{self, Engine};
use crate::error::{Context, Result, error};
use crate::fs;

/// The repository, for a call in a folder that does not lead back to it.
pub const ROOT: &str = "TGSTATE_ROOT";
/// The folder of the links that stand for an engine which the user has named, by this variable or in the HCL.
const NAMED: &str = "named";
const NAMED_ENGINE: &str = "TGSTATE_ENGINE";
/// How many links the call has passed through. A wrapper that looks an engine up on `PATH` would find us again.
const DEPTH: &str = "TGSTATE_DEPTH";
const DEPTH_LIMIT: u32 = 16;

/// What tgstate was called as.
#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Engine(Engine),
    NamedEngine(Engine),
    Terragrunt,
}

impl Link {
    pub fn of(program: &Path) -> Option<Self> {
        let engine = Engine::of(program);
        match fs::name(program) {
            "terragrunt" => Some(Self::Terragrunt),
            name if name != engine.program() => None,
            _ if fs::parent(program).ends_with(NAMED) => Some(Self::NamedEngine(engine)),
            _ => Some(Self::Engine(engine)),
        }
    }

    /// Whether the engine is the one that a unit's `terraform_binary` names, if it has that.
    pub fn is_up_to_unit(self) -> bool {
        matches!(self, Self::NamedEngine(_)) && env::var(NAMED_ENGINE).is_none()
    }

    /// The real program. `of_unit` is a unit's `terraform_binary`.
    pub fn command(self, of_unit: Option<&str>) -> Result<Command> {
        let name = match self {
            Self::Engine(engine) => engine.program(),
            Self::NamedEngine(engine) => env::var(NAMED_ENGINE)
                .or(of_unit)
                .unwrap_or(engine.program()),
            Self::Terragrunt => "terragrunt",
        };
        let depth: u32 = env::var(DEPTH)
            .and_then(|text| text.parse().ok())
            .unwrap_or(0);
        let Some(program) = env::real_program(name) else {
            let error = error!("cannot run {name}: it is not installed");
            return Err(error.hint("put it on PATH, after tgstate's links"));
        };
        if depth >= DEPTH_LIMIT {
            let error = error!("{} keeps leading back to tgstate", program.display());
            return Err(error.hint("have that wrapper run the real program by its path"));
        }
        let mut command = Command::new(program);
        command.env(DEPTH, (depth + 1).to_string());
        Ok(command)
    }
}

pub struct Links {
    pub dir: PathBuf,
}

impl Links {
    pub fn of_user() -> Result<Self> {
        let data = env::var("XDG_DATA_HOME")
            .map(PathBuf::from)
            .filter(|dir| dir.is_absolute());
        let data = data.or_else(|| env::in_home(".local/share"));
        let data = data.ok_or_else(|| {
            error!("there is no place for the gate's links").hint("set HOME or XDG_DATA_HOME")
        })?;
        Self::create(data.join("tgstate/gate"))
    }

    /// The steps of a pipeline may share nothing but the clone.
    pub fn of_clone(checkout: &Checkout) -> Result<Self> {
        let dir = checkout.make_clone_dir()?.join("gate");
        if std::env::join_paths([&dir]).is_err() {
            return Self::of_user();
        }
        Self::create(dir)
    }

    fn create(dir: PathBuf) -> Result<Self> {
        std::env::join_paths([&dir])
            .context(format_args!("{} cannot be on PATH", dir.display()))?;
        let own = std::env::current_exe().context("cannot find tgstate itself")?;
        // A package manager's own link outlasts an upgrade.
        let installed = which::which("tgstate")
            .ok()
            .filter(|path| fs::resolve(path) == own);
        let target = installed.filter(|path| path.is_absolute()).unwrap_or(own);
        fs::create_dirs(&dir.join(NAMED), 0o755)?;
        fs::link(&dir.join("terragrunt"), &target)?;
        for engine in [Engine::OpenTofu, Engine::Terraform] {
            fs::link(&dir.join(engine.program()), &target)?;
            fs::link(&dir.join(NAMED).join(engine.program()), &target)?;
        }
        Ok(Self { dir })
    }

    /// The folder that the running link lies in.
    pub fn around(link: &OsStr) -> Option<Self> {
        let link = which::which_all(link)
            .ok()?
            .find(|path| env::is_tgstate(path))?;
        let dir = fs::parent(&link).to_owned();
        dir.join(NAMED).is_dir().then_some(Self { dir })
    }

    /// Turns the gate on in bash, zsh and any POSIX shell. Running it twice is the same as once.
    pub fn shell_line(&self) -> String {
        let dir = format!("'{}'", self.dir.to_string_lossy().replace('\'', "'\\''"));
        format!("case \"$PATH\" in {dir}:*) ;; *) export PATH={dir}:\"$PATH\" ;; esac\n")
    }

    /// The link to run in the place of a program, or with `None` of whichever engine a unit names, and the variable that
    /// it then needs.
    pub fn standing_for(
        &self,
        program: Option<&Path>,
    ) -> (PathBuf, Option<(&'static str, PathBuf)>) {
        let engine = program.map_or(Engine::usual(), Engine::of);
        let named = match program {
            Some(program) if env::is_tgstate(program) && program.is_absolute() => {
                return (program.into(), None);
            }
            Some(program) if program == Path::new(engine.program()) => {
                return (self.dir.join(program), None);
            }
            // The engine starts in another folder.
            Some(program) if program.components().count() > 1 => {
                std::path::absolute(program).unwrap_or(program.into())
            }
            program => program.unwrap_or("".as_ref()).into(),
        };
        (
            self.dir.join(NAMED).join(engine.program()),
            Some((NAMED_ENGINE, named)),
        )
    }
}

/// The gate runs in other folders than the user's, so the files that variables name get their absolute paths.
pub fn pass_paths(command: &mut Command) {
    const NAMES: &str = "SOPS_AGE_KEY_FILE SOPS_AGE_SSH_PRIVATE_KEY_FILE SOPS_CONFIG VAULT_CACERT VAULT_CAPATH \
        VAULT_CLIENT_CERT VAULT_CLIENT_KEY VAULT_CONFIG_PATH PGPASSFILE PGSSLCERT PGSSLKEY PGSSLROOTCERT";
    for name in NAMES.split(' ') {
        let file = env::var(name)
            .map(Path::new)
            .filter(|file| file.is_relative() && file.exists());
        command.envs(
            file.and_then(|file| std::path::absolute(file).ok())
                .map(|file| (name, file)),
        );
    }
}
