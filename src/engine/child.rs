//! The command's process. It shares our terminal and process group, and gets each signal exactly once.
//!
//! A second signal makes an engine quit without saving. A Ctrl-C, or a kill of the whole group, has reached the
//! command already; a kill of our pid alone has not. An idle shell in the same group tells which: it dies of the first.
//! Terragrunt passes on a signal even if the whole group got it, so that repeat is swallowed.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use crate::error::{Context, Error, Result, error};
use crate::threads::SIGNAL;

const STOPPING: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

pub struct Signals(signal_hook::iterator::Signals);

struct SignalProbe(Option<Child>);

impl SignalProbe {
    fn start() -> Self {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", "ulimit -c 0; read line"]).env_clear();
        shell.stdout(Stdio::null()).stderr(Stdio::null());
        Self(shell.stdin(Stdio::piped()).spawn().ok())
    }

    fn saw(&mut self, signal: i32) -> bool {
        let Some(shell) = &mut self.0 else {
            return matches!(signal, SIGINT | SIGQUIT);
        };
        let died = (0..20).any(|_| {
            std::thread::sleep(Duration::from_millis(5));
            !matches!(shell.try_wait(), Ok(None))
        });
        if died {
            *self = Self::start();
        }
        died
    }
}

impl Drop for SignalProbe {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|shell| drop(shell.wait()));
    }
}

impl Signals {
    /// From here on no signal but SIGKILL ends this process before it has cleaned up.
    pub fn catch() -> Result<Self> {
        for signal in STOPPING {
            signal_hook::flag::register_usize(signal, SIGNAL.clone(), signal as usize)
                .context("cannot catch signals")?;
        }
        let signals = signal_hook::iterator::Signals::new(STOPPING.into_iter().chain([SIGCHLD]));
        signals.map(Self).context("cannot catch signals")
    }

    /// Runs the command to its end, and returns its exit code as a shell would.
    pub fn supervise(&mut self, mut command: Command) -> Result<u8> {
        let mut probe = SignalProbe::start();
        if SIGNAL.load(Ordering::Relaxed) != 0 {
            return Err(error!("interrupted before the command started"));
        }
        let mut child = command
            .spawn()
            .map_err(|cause| cannot_run(&command, &cause))?;
        drop(command);
        let mut repeat_is_due = false;
        loop {
            if let Some(status) = child.try_wait().context("cannot wait for the command")? {
                let by_signal = status.signal().map(|signal| 128 + signal);
                return Ok(status.code().or(by_signal).unwrap_or(1) as u8);
            }
            for signal in self.0.wait().filter(|signal| *signal != SIGCHLD) {
                if probe.saw(signal) {
                    repeat_is_due = true;
                } else if !std::mem::take(&mut repeat_is_due) {
                    let pid = Pid::from_raw(child.id().cast_signed());
                    let _ = kill(pid, Signal::try_from(signal).ok());
                }
            }
        }
    }
}

/// Becomes the command, and returns only if it cannot.
pub fn replace_process(mut command: Command) -> Error {
    let cause = command.exec();
    cannot_run(&command, &cause)
}

fn cannot_run(command: &Command, cause: &std::io::Error) -> Error {
    error!("cannot run {}: {cause}", command.get_program().display())
}
