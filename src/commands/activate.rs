//! `activate`: the lines that turn the gate on in a shell.

use clap::ValueEnum;

use crate::engine::Links;
use crate::error::Result;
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
