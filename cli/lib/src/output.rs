//! Everything that is printed: results on stdout, as text or JSON, and messages on stderr.
//!
//! A name may hold any character but `/` and NUL. On a terminal, and in every message, control
//! characters are written as escapes, so a name cannot move the cursor or pose as another line.
//! Results that go to a pipe or a file are exact.

use std::{
    borrow::Cow,
    cell::{Cell, RefCell},
    fmt::{self, Display},
    io::{self, BufWriter, IsTerminal, StdoutLock, Write},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use bytesize::ByteSize;
use indicatif::HumanCount;
use phdfs_client::{Difference, ErrorKind, Report};
use serde_json::{Value, json};

use crate::{logs, progress};

/// Stdout, and whether anything has failed so far.
pub struct Output {
    stdout: RefCell<BufWriter<StdoutLock<'static>>>,
    is_json: bool,
    is_terminal: bool,
    has_failed: Cell<bool>,
}

impl Output {
    pub(crate) fn new(is_json: bool) -> Self {
        let stdout = io::stdout().lock();
        let is_terminal = stdout.is_terminal();
        let stdout = RefCell::new(BufWriter::with_capacity(64 << 10, stdout));
        Self { stdout, is_json, is_terminal, has_failed: Cell::new(false) }
    }

    /// Prints one result, in the form that was asked for.
    pub fn row(&self, json: impl FnOnce() -> Value, text: impl Display) -> Result<()> {
        self.json(json)?;
        self.text(text)
    }

    /// Prints an object, if JSON was asked for.
    pub fn json(&self, object: impl FnOnce() -> Value) -> Result<()> {
        if self.is_json { self.line(object()) } else { Ok(()) }
    }

    /// Prints one line, unless JSON was asked for.
    pub fn text(&self, line: impl Display) -> Result<()> {
        if self.is_json { Ok(()) } else { self.line(line) }
    }

    fn line(&self, line: impl Display) -> Result<()> {
        let mut stdout = self.stdout.borrow_mut();
        let written = if self.is_terminal {
            let line = line.to_string();
            progress::hidden(|| {
                writeln!(stdout, "{}", without_controls(&line, self.is_json))?;
                stdout.flush()
            })
        } else {
            writeln!(stdout, "{line}")
        };
        written.map_err(unwritable)
    }

    /// Prints a file's contents as they are.
    pub fn bytes(&self, bytes: &[u8]) -> Result<()> {
        self.stdout.borrow_mut().write_all(bytes).map_err(unwritable)
    }

    /// Sends on what has been printed, for a command that goes on running.
    pub fn flush(&self) -> Result<()> {
        self.stdout.borrow_mut().flush().map_err(unwritable)
    }

    /// Prints a failure, and makes the status non-zero. The command goes on.
    pub fn fail(&self, error: impl Display) {
        self.has_failed.set(true);
        if logs::is_json() {
            return tracing::error!(target: logs::MESSAGES, "{error}");
        }
        note(format_args!("phdfs: {error}"));
    }

    /// Takes the outcome for one of several paths. A failure is printed and the command goes on,
    /// unless the cluster is unavailable, when every other path would only wait for it again.
    pub fn attempt<T>(&self, outcome: phdfs_client::Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::Unavailable => Err(error.into()),
            outcome => Ok(outcome.map_err(|error| self.fail(error)).ok()),
        }
    }

    /// Names each failure of a transfer, then sums it up. `verb` is like "Stored".
    pub fn report(&self, verb: &str, report: &Report, took: Duration) -> Result<()> {
        let Report { files, bytes, already_there, excluded, litter, failures, .. } = report;
        failures.iter().for_each(|failure| self.fail(failure));
        report.warnings.iter().for_each(|why| note(format_args!("phdfs: warning: {why}")));
        let (failed, seconds) = (failures.len() as u64, took.as_secs_f64());
        let others = nonzero_counts(&[
            (report.rows, "rows read"),
            (*already_there, "already there"),
            (report.deleted, "deleted"),
            (*excluded, "excluded"),
            (*litter, "left out as macOS litter"),
            (failed, "failed"),
        ]);
        let json = || {
            json!({
                "files": files, "bytes": bytes, "already_there": already_there, "failed": failed,
                "excluded": excluded, "litter": litter, "rows": report.rows, "deleted": report.deleted,
                "planned": report.planned.iter().map(difference).collect::<Value>(),
                "seconds": seconds,
            })
        };
        self.row(json, format_args!("{verb} {}{others}", throughput(*files, *bytes, took)))
    }

    /// Prints the error that ended the command, if any, and gives its status.
    pub(crate) fn finish(self, outcome: Result<()>) -> u8 {
        let flushed = self.flush();
        match outcome.and(flushed) {
            Err(error) if error.is::<Excerpt>() && !logs::is_json() => {
                self.has_failed.set(true);
                format!("phdfs: {error:#}").lines().for_each(note);
            }
            Err(error) if !error.is::<ClosedPipe>() => self.fail(format_args!("{error:#}")),
            _ => {}
        }
        self.has_failed.get().into()
    }
}

/// The reader of stdout has seen enough, as in `phdfs ls -R / | head`. That is no failure.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
struct ClosedPipe;

/// An error of several lines, because it quotes a config or a log.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Excerpt(String);

impl Excerpt {
    /// Keeps the lines of `error`.
    pub fn new(error: impl Display) -> Self {
        Self(error.to_string())
    }
}

fn unwritable(cause: io::Error) -> anyhow::Error {
    match cause.kind() {
        io::ErrorKind::BrokenPipe => ClosedPipe.into(),
        _ => anyhow::Error::new(cause).context("cannot write to stdout"),
    }
}

/// Prints one line on stderr.
pub fn note(message: impl Display) {
    if logs::is_json() {
        return tracing::info!(target: logs::MESSAGES, "{message}");
    }
    to_stderr(&message.to_string());
}

pub(crate) fn to_stderr(line: &str) {
    let line = format!("{}\n", without_controls(line, logs::is_json()));
    // With stderr closed, there is nowhere left to complain.
    let _ = progress::hidden(|| io::stderr().write_all(line.as_bytes()));
}

fn without_controls(text: &str, is_json: bool) -> Cow<'_, str> {
    // The two ranges reverse the direction of the text that follows them.
    let is_control =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_control) {
        return text.into();
    }
    let escaped = |c: char| match is_control(c) {
        true if is_json => format!("\\u{:04x}", u32::from(c)),
        true => c.escape_default().to_string(),
        false => c.to_string(),
    };
    text.chars().map(escaped).collect()
}

pub(crate) fn difference(Difference { path, change, .. }: &Difference) -> Value {
    json!({ "path": path, "change": change.to_string() })
}

/// "1 file", "70,000 files".
pub fn count(number: u64, noun: &str) -> impl Display {
    let plural = match number {
        1 => "",
        _ if noun.ends_with("ch") => "es",
        _ => "s",
    };
    fmt::from_fn(move |f| write!(f, "{} {noun}{plural}", HumanCount(number)))
}

/// "; 3 excluded; 1 failed".
pub fn nonzero_counts(counts: &[(u64, &str)]) -> String {
    let nonzero = counts.iter().filter(|(number, _)| *number > 0);
    nonzero.map(|(number, what)| format!("; {} {what}", HumanCount(*number))).collect()
}

/// "70,000 files (35.2 MiB) in 1.20 s: 58,333 files/s, 29.3 MiB/s".
pub fn throughput(files: u64, bytes: u64, took: Duration) -> String {
    let seconds = took.as_secs_f64();
    let amount = format!("{} ({}) in {seconds:.2} s", count(files, "file"), ByteSize(bytes));
    let rate = |amount: u64| (amount as f64 / seconds).round() as u64;
    match rate(files) {
        _ if files == 0 => amount,
        0..10 => format!("{amount}: {}/s", ByteSize(rate(bytes))),
        files => format!("{amount}: {} files/s, {}/s", HumanCount(files), ByteSize(rate(bytes))),
    }
}

/// RFC 3339, in UTC. Times before 1970 show as its start.
pub fn time(time: SystemTime) -> impl Display {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH))
}
