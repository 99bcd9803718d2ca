//! Help with the commands in groups, shell completions and the man page.

use std::fmt::Write;

use clap::{Arg, Command, CommandFactory};

use super::args::{Cli, GROUPS};
use crate::error::{Context, Result};

pub fn command() -> Command {
    let command = Cli::command();
    let styles = command.get_styles();
    let (header, literal) = (styles.get_header(), styles.get_literal());
    let mut groups = String::new();
    for (title, names) in GROUPS {
        let _ = writeln!(groups, "{header}{title}:{header:#}");
        for subcommand in names.iter().flat_map(|name| command.find_subcommand(name)) {
            let about = subcommand.get_about().unwrap_or_default();
            let name = subcommand.get_name();
            let _ = writeln!(groups, "  {literal}{name:<13}{literal:#}{about}");
        }
        groups.push('\n');
    }
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{groups}{header}Options:{header:#}\n{{options}}{{after-help}}"
    );
    command.help_template(template)
}

pub fn completions(shell: clap_complete::Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tgstate", &mut script);
    String::from_utf8_lossy(&script).into()
}

/// One page, with a section for each command.
pub fn man() -> Result<String> {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    let render = || {
        let (mut page, man) = (Vec::new(), clap_mangen::Man::new(root.clone()));
        man.render_title(&mut page)?;
        man.render_name_section(&mut page)?;
        man.render_synopsis_section(&mut page)?;
        man.render_options_section(&mut page)?;
        let names = GROUPS.iter().flat_map(|(_, names)| *names);
        for command in names.filter_map(|name| root.find_subcommand(name)) {
            let is_common = |arg: &Arg| arg.is_global_set() || arg.get_id() == "help";
            let hide = |arg: Arg| arg.clone().hide(is_common(&arg));
            let own = command.clone().mut_args(hide);
            let (mut section, man) = (Vec::new(), clap_mangen::Man::new(own));
            man.render_description_section(&mut section)?;
            man.render_options_section(&mut section)?;
            let title = format!(".SH \"TGSTATE {}\"", command.get_name().to_uppercase());
            let section = String::from_utf8_lossy(&section).replace(".SH DESCRIPTION", &title);
            page.extend(section.replace(".SH OPTIONS\n", "").bytes());
        }
        man.render_extra_section(&mut page)?;
        std::io::Result::Ok(String::from_utf8_lossy(&page).replace(".SH EXTRA", ".SH NOTES\n.nf"))
    };
    render().context("cannot render the man page")
}
