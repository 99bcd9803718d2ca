//! Arguments in, tables and an exit code out.
//!
//! Results go to stdout, and everything else to stderr. Messages are lower case with no full stop, and a hint has a
//! line of its own. The exit code is never 2, which CI reads as drift.

mod args;
mod help;
mod table;
mod terminal;
mod view;

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;

use args::{Cli, Command, Global};
use clap::FromArgMatches;
use terminal::Terminal;
use view::View;

use crate::commands::gate::Ending;
use crate::commands::*;
use crate::engine::Link;
use crate::error::{Context, Result};
use crate::notice;
use crate::repo::Report;
use crate::stack::locate;

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let mut words = std::env::args_os();
    let (name, words): (_, Vec<_>) = (words.next().unwrap_or_default(), words.collect());
    if let Some(text) = words
        .first()
        .and_then(|verb| locate::stand_in(verb.to_str()?))
    {
        return u8::from(!Terminal::for_gate().print(text)).into();
    }
    if let Some(link) = Link::of(name.as_ref()) {
        return as_link(link, &name, &words).into();
    }
    let matches = help::command().try_get_matches();
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return u8::from(error.use_stderr()).into();
        }
    };
    let terminal = Terminal::new(&cli.global);
    notice::observe(terminal.clone());
    let (report, view) =
        dispatch(&cli).unwrap_or_else(|error| (Report::failure(error), View::Messages));
    let printed = view::show(&report, view, &cli.global, &terminal);
    report.exit_code().max(u8::from(!printed)).into()
}

fn as_link(link: Link, name: &OsStr, words: &[OsString]) -> u8 {
    let terminal = Terminal::for_gate();
    notice::observe(terminal.clone());
    let ending = gate::run(link, name, words);
    let (Ending::Report(report) | Ending::Unreadable(report)) = &ending;
    view::show(report, View::Messages, &Global::default(), &terminal);
    if let Ending::Unreadable(_) = ending {
        return u8::from(!terminal.print("tgstate has refused to read these outputs\n"));
    }
    report.exit_code()
}

fn dispatch(cli: &Cli) -> Result<(Report, View)> {
    // Relative paths in variables, such as a key file's, then mean what they would after a `cd`.
    if let Some(dir) = &cli.global.dir {
        std::env::set_current_dir(dir).context(format_args!("cannot enter {}", dir.display()))?;
    }
    let text = |text| (Report::default(), View::Text(text));
    Ok(match &cli.command {
        Command::Run(args) => match run::run(args)? {
            report if report.dry_run => (report, View::Outcomes),
            report => (report, View::Messages),
        },
        Command::Activate(args) => text(activate::run(args)?),
        Command::Guard(args) => (guard::run(args)?, View::Messages),
        Command::Status(stacks) => (status::run(stacks)?, View::Status),
        Command::List(stacks) => (list::run(stacks)?, View::List),
        Command::Diff(args) => (diff::run(args)?, View::Diff),
        Command::Encrypt(args) => (encrypt::run(args)?, View::Outcomes),
        Command::Decrypt(args) => (decrypt::run(args)?, View::Outcomes),
        Command::Merge(args) => (merge::run(args)?, View::Outcomes),
        Command::Rekey(args) => (rekey::run(args)?, View::Outcomes),
        Command::Migrate(args) => (migrate::run(args)?, View::Outcomes),
        Command::Retire(args) => (retire::run(args)?, View::Outcomes),
        Command::Bootstrap(args) => (bootstrap::run(args)?, View::Outcomes),
        Command::Verify(args) => (verify::run(args)?, View::Outcomes),
        Command::History(args) if args.switches() => (history::switch(args)?, View::Outcomes),
        Command::History(args) => (history::run(args)?, View::History),
        Command::Backup(args) => (backup::run(args)?, View::Outcomes),
        Command::Restore(args) => (restore::run(args)?, View::Outcomes),
        Command::Unlock(args) => (unlock::run(args)?, View::Outcomes),
        Command::Init(args) => (init::run(args)?, View::Outcomes),
        Command::Doctor(stacks) => (doctor::run(stacks)?, View::Outcomes),
        Command::Completions { shell } => text(help::completions(*shell)),
        Command::MergeDriver(args) => (merge_driver::run(args)?, View::Messages),
        Command::Man => text(help::man()?),
        Command::Textconv { file } => text(textconv::run(file)?),
    })
}
