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
use std::time::Duration;

use args::{Accept, Change, Cli, Command, Commit, Global, Stacks, Write};
use clap::FromArgMatches;
use terminal::Terminal;
use view::View;

use crate::error::{Context, Result, error};
use crate::ops::migrate::Sources;
use crate::ops::{self, Job, Report};
use crate::store::{Options, Repo};
use crate::{config, env, notice};

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    let cli = match help::command()
        .try_get_matches()
        .and_then(|matches| Cli::from_arg_matches(&matches))
    {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return u8::from(error.use_stderr()).into();
        }
    };
    let terminal = Terminal::new(&cli.global);
    notice::observe(terminal.clone());
    let (report, view, code) =
        dispatch(cli.command, &cli.global, &terminal).unwrap_or_else(|error| {
            (
                Report {
                    errors: vec![error],
                    ..Report::default()
                },
                View::Messages,
                None,
            )
        });
    let printed = view::show(&report, view, &cli.global, &terminal);
    code.unwrap_or_else(|| report.exit_code())
        .max(u8::from(!printed))
        .into()
}

fn open(global: &Global, write: Option<Write>, without_vault: bool) -> Result<&'static Repo> {
    // Relative paths in variables, such as a key file's, then mean what they would after a `cd`.
    if let Some(dir) = &global.dir {
        std::env::set_current_dir(dir).context(format_args!("cannot enter {}", dir.display()))?;
    }
    let default = || {
        env::var("TG_LOCK_TIMEOUT").map_or(Ok(Duration::from_mins(5)), |text| {
            config::parse_duration(text).map_err(|error| error.within("TG_LOCK_TIMEOUT"))
        })
    };
    let lock_timeout = write.map_or(Ok(Duration::ZERO), |write| {
        write.lock_timeout.map_or_else(default, Ok)
    })?;
    // A command that only reads is a dry run, so that it can leave nothing behind.
    let options = Options {
        dry_run: write.is_none_or(|write| write.dry_run),
        lock_timeout,
        without_vault,
    };
    // It lives until the process ends, which frees it faster than dropping would.
    let repo: &'static Repo = Box::leak(Box::new(Repo::open(".".as_ref(), options)?));
    if write.is_some() {
        let _ = std::thread::Builder::new().spawn(|| repo.read_ahead());
    }
    Ok(repo)
}

fn dispatch(
    command: Command,
    global: &Global,
    terminal: &Terminal,
) -> Result<(Report, View, Option<u8>)> {
    let select = |repo, stacks: Stacks| {
        Ok(Job {
            workspace: stacks.workspace,
            ..Job::select(repo, &stacks.patterns)?
        })
    };
    let reader = |stacks| select(open(global, None, false)?, stacks);
    let writer = |Change {
                      stacks,
                      accept,
                      commit,
                      write,
                  }| {
        let job: Job<'_> = Job {
            accept: accept.verdict(),
            commit: commit.commit,
            ..select(open(global, Some(write), false)?, stacks)?
        };
        job.accept
            .map_or(Ok(()), |_| job.require_named("--accept"))
            .map(|()| job)
    };
    let (accept, commit) = (Accept::default(), Commit::default());
    let text = |text: String| (Report::default(), View::Text(text));
    let (mut report, view) = match command {
        Command::List(stacks) => (reader(stacks)?.list(), View::List),
        Command::Status(stacks) => (ops::status::status(&reader(stacks)?), View::Status),
        Command::Doctor(stacks) => (
            reader(stacks).map_or_else(ops::doctor::unusable, |job| ops::doctor::doctor(&job)),
            View::Checks,
        ),
        Command::Diff {
            stacks,
            from,
            to,
            show_values,
        } => (
            ops::diff::diff(
                &reader(stacks)?,
                from.as_deref(),
                to.as_deref(),
                show_values,
            )?,
            View::Diff,
        ),
        Command::Encrypt { remove, change } => (
            ops::encrypt::encrypt(writer(change)?, remove),
            View::Outcomes,
        ),
        Command::Decrypt {
            stacks,
            accept,
            write,
        } => (
            ops::decrypt::decrypt(writer(Change {
                stacks,
                accept,
                commit,
                write,
            })?),
            View::Outcomes,
        ),
        Command::Rekey {
            stacks,
            commit,
            write,
        } => (
            ops::encrypt::rekey(writer(Change {
                stacks,
                accept,
                commit,
                write,
            })?),
            View::Outcomes,
        ),
        Command::Merge {
            stacks,
            take,
            commit,
            write,
        } => (
            ops::merge::merge(
                &writer(Change {
                    stacks,
                    accept,
                    commit,
                    write,
                })?,
                &take.into_iter().collect(),
            )?,
            View::Outcomes,
        ),
        Command::Migrate {
            keep_source,
            discard_source,
            from,
            change,
        } => {
            let sources = [
                (keep_source, Sources::Keep),
                (discard_source, Sources::Discard),
            ]
            .into_iter()
            .find(|(set, _)| *set);
            (
                ops::migrate::migrate(
                    writer(change)?,
                    sources.map_or(Sources::Retire, |(_, sources)| sources),
                    from.as_deref(),
                )?,
                View::Outcomes,
            )
        }
        Command::Retire {
            orphan,
            workspace,
            commit,
            write,
        } => {
            let job = Job {
                workspace,
                commit: commit.commit,
                ..Job::new(open(global, Some(write), false)?, Vec::new())
            };
            (ops::retire::retire(job, &orphan)?, View::Outcomes)
        }
        Command::Verify { staged: true, .. } => (
            ops::staged::staged(open(global, None, false)?)?,
            View::Checks,
        ),
        Command::Verify {
            tier,
            against,
            record,
            change,
            ..
        } => {
            if change.accept.verdict().is_some() && !record {
                return Err(error!("--accept needs --record"));
            }
            (
                ops::verify::verify(
                    writer(change)?,
                    &ops::verify::Request {
                        tier,
                        against: against.as_deref(),
                        record,
                    },
                )?,
                View::Outcomes,
            )
        }
        Command::History {
            stacks,
            enable,
            disable,
            write,
        } if enable || disable => (
            ops::history::switch(
                writer(Change {
                    stacks,
                    accept,
                    commit,
                    write,
                })?,
                enable,
            ),
            View::Outcomes,
        ),
        Command::History {
            stacks: Stacks {
                patterns,
                workspace,
            },
            ..
        } => {
            let repo = open(global, None, false)?;
            match (Job::select(repo, &patterns), &patterns[..]) {
                (Err(no_match), [name]) => (
                    ops::history::of_gone(repo, name, workspace, no_match)?,
                    View::History,
                ),
                (job, _) => (
                    ops::history::history(&Job { workspace, ..job? }),
                    View::History,
                ),
            }
        }
        Command::Backup {
            stacks,
            to,
            accept,
            write,
        } => (
            ops::backup::backup(
                &writer(Change {
                    stacks,
                    accept,
                    commit,
                    write,
                })?,
                &to,
            )?,
            View::Outcomes,
        ),
        Command::Restore { from, change } => (
            ops::restore::restore(&writer(change)?, &from)?,
            View::Outcomes,
        ),
        Command::Unlock {
            stacks,
            yes,
            clear_serial,
            write,
        } => {
            let job = writer(Change {
                stacks,
                accept,
                commit,
                write,
            })?;
            (
                ops::unlock::unlock(&job, clear_serial, &|question| {
                    if yes {
                        Ok(true)
                    } else {
                        terminal.confirm(question)
                    }
                })?,
                View::Outcomes,
            )
        }
        Command::Bootstrap {
            stacks,
            env_file,
            write,
        } => {
            let (report, secrets) = ops::bootstrap::bootstrap(
                &writer(Change {
                    stacks,
                    accept,
                    commit,
                    write,
                })?,
                env_file.as_deref(),
            );
            secrets
                .iter()
                .for_each(|secret| terminal.mask(secret, global.json));
            (report, View::Outcomes)
        }
        Command::Init { dry_run } => (
            ops::init::init(open(
                global,
                Some(Write {
                    dry_run,
                    lock_timeout: None,
                }),
                false,
            )?)?,
            View::Outcomes,
        ),
        Command::Run {
            stacks,
            local_lock,
            commit,
            write,
            command,
        } => {
            let repo = open(global, Some(write), local_lock)?;
            let (report, code) = ops::run::run(
                repo,
                &stacks.patterns,
                &command,
                stacks.workspace,
                commit.commit,
            )?;
            return Ok((
                report,
                if write.dry_run {
                    View::Outcomes
                } else {
                    View::Messages
                },
                Some(code),
            ));
        }
        Command::Completions { shell } => text(help::completions(shell)),
        Command::Man => text(help::man()?),
        Command::Textconv { file } => {
            text(ops::textconv::summary(open(global, None, false)?, &file))
        }
    };
    report.dry_run &= matches!(view, View::Outcomes);
    Ok((report, view, None))
}
