//! An engine dies at its next message once the reader of its output has gone, and what it has not saved is lost.
//!
//! So the output of one that writes goes through a process of its own, which goes on reading whoever else is killed.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// Dropping them waits for the last of the output. The command must be dropped first.
#[derive(Default)]
pub struct Relays(Vec<Child>);

impl Relays {
    /// A terminal or a file needs none.
    pub fn before(command: &mut Command) -> Self {
        let mut relays = Self::default();
        let (out, err) = (
            pipe(std::io::stdout().as_fd()),
            pipe(std::io::stderr().as_fd()),
        );
        let is_shared = out
            .as_ref()
            .zip(err.as_ref())
            .is_some_and(|(out, err)| out.1 == err.1);
        if let Some(input) = out.and_then(|(pipe, _)| relays.start(pipe)) {
            // One relay keeps the order of the two.
            if let (true, Ok(copy)) = (is_shared, input.try_clone()) {
                command.stdout(input).stderr(copy);
                return relays;
            }
            command.stdout(input);
        }
        if let Some(input) = err.and_then(|(pipe, _)| relays.start(pipe)) {
            command.stderr(input);
        }
        relays
    }

    fn start(&mut self, to: File) -> Option<OwnedFd> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", "command -p cat || while read -r line; do :; done"]);
        shell.env_clear().process_group(0);
        let mut relay = shell
            .stdin(Stdio::piped())
            .stdout(to)
            .stderr(Stdio::null())
            .spawn()
            .ok()?;
        let input = relay.stdin.take().map(OwnedFd::from);
        self.0.push(relay);
        input
    }
}

impl Drop for Relays {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|relay| drop(relay.wait()));
    }
}

/// A copy of a stream that is a pipe or a socket, with its inode.
fn pipe(stream: BorrowedFd<'_>) -> Option<(File, u64)> {
    let file = File::from(stream.try_clone_to_owned().ok()?);
    let meta = file.metadata().ok()?;
    let kind = meta.file_type();
    (kind.is_fifo() || kind.is_socket()).then_some((file, meta.ino()))
}
