//! The command's process. It shares our terminal and process group, and gets each signal exactly once.
//!
//! A second signal makes an engine quit without saving. A Ctrl-C, or a kill of the whole group, has reached the
//! command already; a kill of our pid alone has not. An idle shell in the same group tells which: it dies of the first.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use crate::error::{Context, Result, error};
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
    pub fn supervise(&mut self, command: &mut Command) -> Result<u8> {
        let mut probe = SignalProbe::start();
        if SIGNAL.load(Ordering::Relaxed) != 0 {
            return Err(error!("interrupted before the command started"));
        }
        let failure = format!("cannot run {}", command.get_program().display());
        let mut child = command.spawn().context(failure)?;
        loop {
            if let Some(status) = child.try_wait().context("cannot wait for the command")? {
                let by_signal = status.signal().map(|signal| 128 + signal);
                return Ok(status.code().or(by_signal).unwrap_or(1) as u8);
            }
            for signal in self.0.wait().filter(|signal| *signal != SIGCHLD) {
                if !probe.saw(signal) {
                    let pid = Pid::from_raw(child.id().cast_signed());
                    let _ = kill(pid, Signal::try_from(signal).ok());
                }
            }
        }
    }
}
