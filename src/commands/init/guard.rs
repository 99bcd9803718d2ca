//! The hook that `init` adds to the root Terragrunt file.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::notice::note;
use crate::repo::{Outcome, Repo, Report};
use crate::{fs, hcl};

const NAME: &str = "tgstate_guard";
const HOOK: &str = r#"# Stops a call outside tgstate's gate if it would see a missing or old state. To do without it,
# set TGSTATE_GUARD=off for one command, or delete this block and use `tgstate init --no-guard`.
before_hook "tgstate_guard" {
  commands = get_env("TGSTATE_GUARD", "") == "off" ? [] : [
    "apply", "console", "destroy", "import", "output", "plan", "refresh", "show", "state", "taint", "untaint", "workspace",
  ]
  execute = concat(["tgstate", "guard", "--unit", get_terragrunt_dir(), "--"], get_terraform_cli_args())
}"#;

pub fn add(repo: &Repo, report: &mut Report) -> Result<()> {
    for file in root_files(repo) {
        let (name, unreadable) = (
            repo.checkout.show(&file),
            format!("cannot read {}", file.display()),
        );
        // Its line ends and its byte order mark stay.
        let text = String::from_utf8(std::fs::read(&file).context(&unreadable)?).ok();
        if text.as_ref().is_some_and(|text| text.contains(NAME)) {
            report.note(&name, Outcome::Kept, "");
            continue;
        }
        let Some(edited) = text.and_then(|text| hcl::add_to_terraform_block(&text, HOOK)) else {
            note!("add this to the `terraform` block of {name}:\n{HOOK}");
            report.note(
                &name,
                Outcome::Warning,
                "it is not valid HCL in UTF-8, so the guard was not added",
            );
            continue;
        };
        note!("the `terraform` block of {name} gets:\n{HOOK}");
        report.note(
            &name,
            Outcome::Extended,
            "the guard, a hook that stops harmful calls outside the gate",
        );
        if !repo.dry_run {
            fs::write(
                &file,
                &edited,
                file.metadata().context(&unreadable)?.permissions().mode() & 0o777,
            )?;
        }
    }
    Ok(())
}

/// The files that units include under a root's usual name, or else all that they include.
fn root_files(repo: &Repo) -> Vec<PathBuf> {
    let (root, names) = (&repo.checkout.root, ["root.hcl", "terragrunt.hcl"]);
    let mut files = Vec::from_iter(repo.finder.included().iter().cloned());
    files.extend(names.map(|name| root.join(name)));
    files.retain(|file| {
        file.starts_with(root) && file.is_file() && fs::name(file).ends_with(".hcl")
    });
    let is_root = |file: &Path| names.contains(&fs::name(file));
    if files.iter().any(|file| is_root(file)) {
        files.retain(|file| is_root(file));
    }
    files.sort();
    files.dedup();
    files
}
