//! One `git cat-file` process, shared by all threads.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command};
use std::sync::Mutex;

use crate::error::{Context, Result, error};
use crate::fs;
use crate::threads::lock;

const FAILURE: &str = "cannot read from git";

pub struct Blobs(Mutex<(Child, BufReader<ChildStdout>)>);

impl Blobs {
    pub fn start(mut git: Command) -> Result<Self> {
        let started = git.args(["cat-file", "--batch"]).spawn();
        let mut child = started.context("cannot run git")?;
        let output = child.stdout.take().ok_or_else(|| error!("{FAILURE}"))?;
        Ok(Self(Mutex::new((child, BufReader::new(output)))))
    }

    pub fn read(&self, blob: &str) -> Result<Option<Vec<u8>>> {
        let (child, output) = &mut *lock(&self.0);
        let (request, mut header) = (format!("{blob}\n"), String::new());
        if let Some(input) = &mut child.stdin {
            input.write_all(request.as_bytes()).context(FAILURE)?;
        }
        output.read_line(&mut header).context(FAILURE)?;
        let size = header.trim().rsplit(' ').next().unwrap_or_default();
        let Ok(size) = size.parse::<u64>() else {
            return Ok(None);
        };
        let mut content = output.take(size + 1);
        if let Err(too_large) = fs::check_size(size, fs::STATE_LIMIT) {
            std::io::copy(&mut content, &mut std::io::sink()).context(FAILURE)?;
            return Err(too_large);
        }
        let mut bytes = Vec::with_capacity(size as usize + 1);
        content.read_to_end(&mut bytes).context(FAILURE)?;
        bytes.pop();
        Ok(Some(bytes))
    }
}

impl Drop for Blobs {
    fn drop(&mut self) {
        let _ = lock(&self.0).0.wait();
    }
}
