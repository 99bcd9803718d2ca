//! Everything that is written to the terminal goes through here: messages, the progress bar and questions.

use std::collections::HashSet;
use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Write};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use console::Style;
use indicatif::{ProgressBar, ProgressStyle};

use super::args::Global;
use crate::engine::terragrunt;
use crate::env::{self, Secret};
use crate::error::{Context, Result, error};
use crate::notice::{Level, Observer};
use crate::threads::lock;

/// Work that is over sooner shows no bar.
const BAR_DELAY: Duration = Duration::from_millis(150);

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Label {
    Error,
    Hint,
    Warning,
    Note,
    Debug,
}

#[derive(Clone)]
pub struct Terminal {
    level: Level,
    /// Whether stdout is for the JSON report alone.
    json: bool,
    /// Whether Terragrunt takes what is written for an engine's words.
    is_gate: bool,
    start: Instant,
    bar: Arc<Mutex<Option<ProgressBar>>>,
    /// A hundred stacks with one trouble say so once.
    said: Arc<Mutex<HashSet<String>>>,
}

impl Terminal {
    pub fn new(global: &Global) -> Self {
        if env::var("NO_COLOR").is_some() {
            console::set_colors_enabled(false);
            console::set_colors_enabled_stderr(false);
        }
        let level = match (global.verbose, global.quiet) {
            (true, _) => Level::Debug,
            (_, true) => Level::Warning,
            _ => Level::Note,
        };
        Self {
            level,
            json: global.json,
            is_gate: false,
            start: Instant::now(),
            bar: Arc::default(),
            said: Arc::default(),
        }
    }

    pub fn for_gate() -> Self {
        Self {
            is_gate: true,
            ..Self::new(&Global::default())
        }
    }

    pub fn line(&self, label: Label, message: impl Display) {
        let mut message = printable(&message.to_string());

        if self.is_gate {
            message = terragrunt::without_mock_words(&message);
        }
        let style = match label {
            Label::Error => Style::new().red().bold(),
            Label::Warning => Style::new().yellow().bold(),
            _ => Style::new().dim(),
        };
        let label = style.for_stderr().apply_to(format!("{label}:"));
        let speaker = if self.is_gate { "tgstate: " } else { "" };
        self.write(&format!("{speaker}{label} {message}"));
    }

    /// Writes a line to stderr.
    pub fn write(&self, line: &str) {
        let write = || drop(io::stderr().write_all(format!("{line}\n").as_bytes()));
        lock(&self.bar)
            .as_ref()
            .map_or_else(write, |bar| bar.suspend(write));
    }

    /// Writes results, and tells whether that went well. A reader that has left is no failure.
    pub fn print(&self, text: &str) -> bool {
        let mut stdout = io::stdout().lock();
        let written = stdout.write_all(text.as_bytes());
        match written.and_then(|()| stdout.flush()) {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                self.line(Label::Error, format!("cannot write the results: {cause}"));
                false
            }
            _ => true,
        }
    }
}

/// Names come from files and databases, and must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

impl Observer for Terminal {
    fn say(&self, level: Level, message: &dyn Display) {
        if level <= self.level
            && (level == Level::Debug || lock(&self.said).insert(message.to_string()))
        {
            let labels = [Label::Warning, Label::Note, Label::Debug];
            self.line(labels[level as usize], message);
        }
    }

    fn confirm(&self, question: &str) -> Result<bool> {
        if !io::stdin().is_terminal() {
            let error = error!("{question} There is no terminal to ask on");
            return Err(error.hint("add --yes to go ahead"));
        }
        // Holding the input makes it one question at a time.
        let (mut input, mut answer) = (io::stdin().lock(), String::new());
        if let Some(bar) = lock(&self.bar).take() {
            bar.finish_and_clear();
        }
        write!(io::stderr(), "{}\nGo ahead? [y/N] ", printable(question)).context("cannot ask")?;
        input.read_line(&mut answer).context("cannot ask")?;
        Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
    }

    /// GitHub's runner takes the line out of the log, from either stream.
    fn mask(&self, secret: &Secret) {
        let escaped = secret.expose().replace('%', "%25");
        let escaped = escaped.replace('\r', "%0D").replace('\n', "%0A");
        if self.json {
            return self.write(&format!("::add-mask::{escaped}"));
        }
        self.print(&format!("::add-mask::{escaped}\n"));
    }

    fn progress(&self, done: usize, total: usize) {
        let mut bar = lock(&self.bar);
        if done == total {
            bar.take().iter().for_each(ProgressBar::finish_and_clear);
        } else if self.level == Level::Note
            && self.start.elapsed() > BAR_DELAY
            && io::stderr().is_terminal()
        {
            let style = ProgressStyle::with_template("{bar:40} {pos}/{len} stacks");
            let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = bar.get_or_insert_with(|| ProgressBar::new(total as u64).with_style(style));
            bar.set_position(done as u64);
        }
    }
}
