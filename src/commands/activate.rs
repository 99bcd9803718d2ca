//! `activate`: the lines that turn the gate on in a shell.

use clap::ValueEnum;

use crate::engine::Links;
use crate::error::Result;
use crate::notice::warning;
use crate::repo::marked_root;
use crate::sops::RULES_FILE;
use crate::{env, fs};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  eval \"$(tgstate activate)\"        bash or zsh, in a profile or an .envrc
  tgstate activate fish | source")]
pub struct Args {
    /// The shell to print for [default: the one that runs this]
    shell: Option<Shell>,
    /// Print only the folder to put first on PATH
    #[arg(long, conflicts_with = "shell")]
    path: bool,
}

#[derive(ValueEnum, Clone, Copy)]
enum Shell {
    #[value(alias = "sh")]
    Bash,
    Zsh,
    Fish,
}

pub fn run(args: &Args) -> Result<String> {
    let links = Links::of_user()?;
    let here = fs::resolve(".".as_ref());
    if marked_root(&here).is_none()
        && here
            .ancestors()
            .any(|dir| dir.join(RULES_FILE).exists() && dir.join(".git").exists())
    {
        warning!(
            "the gate does not look after this repository until it has a settings file; run `tgstate init`"
        );
    }
    let dir = links.dir.to_string_lossy();
    if args.path {
        return Ok(format!("{dir}\n"));
    }
    let Some(Shell::Fish) = args.shell.or_else(running_shell) else {
        return Ok(links.shell_line());
    };
    let dir = format!("'{}'", dir.replace('\\', "\\\\").replace('\'', "\\'"));
    Ok(format!(
        "test \"$PATH[1]\" = {dir}; or set -gx PATH {dir} $PATH\n"
    ))
}

/// The parent process, on a system that names it. Else the login shell.
fn running_shell() -> Option<Shell> {
    let parent = std::fs::read_to_string(format!(
        "/proc/{}/comm",
        std::os::unix::process::parent_id()
    ));
    let name = parent.as_deref().ok().or(env::var("SHELL"))?;
    Shell::from_str(fs::name(name.trim().as_ref()), false).ok()
}
