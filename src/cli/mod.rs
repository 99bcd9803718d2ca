//! Arguments in, tables and an exit code out.
//!
//! Results go to stdout, and everything else to stderr. Messages are lower case with no full stop, and a hint has a
//! line of its own. The exit code is never 2, which CI reads as drift.

mod args;
mod help;
mod table;
mod terminal;
mod view;

use std::process::ExitCode;

use args::{Cli, Command};
use clap::FromArgMatches;
use terminal::Terminal;
use view::View;

use crate::commands::*;
use crate::error::{Context, Kind, Result};
use crate::notice;
use crate::repo::Report;

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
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
    let (report, view) = dispatch(&cli).unwrap_or_else(|error| {
        let mut report = Report::default();
        report.errors.push(error);
        (report, View::Messages)
    });
    let printed = view::show(&report, view, &cli.global, &terminal);
    exit_code(&report).max(u8::from(!printed)).into()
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
        Command::Man => text(help::man()?),
        Command::Textconv { file } => text(textconv::run(file)?),
    })
}

/// Of several failures an error counts first, then a refusal, then a lock.
fn exit_code(report: &Report) -> u8 {
    let codes = report.failures().map(|error| match error.kind {
        Kind::Failed | Kind::Corrupt | Kind::Unavailable | Kind::Changed => 1,
        Kind::Refused(_) => 3,
        Kind::Locked => 4,
    });
    match (report.command_code, codes.min()) {
        // 2 reads as drift, which must not hide a state that is not stored.
        (None | Some(0 | 2), Some(ours)) => ours,
        (theirs, _) => theirs.unwrap_or(0),
    }
}
