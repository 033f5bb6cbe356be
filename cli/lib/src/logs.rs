//! Logs on stderr, as text or as one JSON object a line.

use std::{
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use clap::ValueEnum;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{EnvFilter, filter::Directive};

use crate::output::to_stderr;

/// Of the events that stand for notes and failures in a JSON log. No filter hides them.
pub const MESSAGES: &str = "phdfs::message";

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Whether everything on stderr has to be JSON.
pub fn is_json() -> bool {
    IS_JSON.load(Relaxed)
}

/// Is given one whole event at a time.
struct Log;

impl Write for Log {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        to_stderr(String::from_utf8_lossy(event).trim_end());
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Prints phdfs's own logs from `level` up, unless `PHDFS_LOG` chooses others.
pub fn start(level: LevelFilter, format: Format) {
    IS_JSON.store(format == Format::Json, Relaxed);
    let default = || EnvFilter::new(format!("error,phdfs={level}"));
    let filter = EnvFilter::try_from_env("PHDFS_LOG").unwrap_or_else(|_| default());
    // The S3 library logs whole requests, with the signatures of presigned URLs.
    let fixed = [&format!("{MESSAGES}=info"), "s3s=off"];
    let fixed = fixed.map(|text| text.parse::<Directive>().expect("it is a directive"));
    let filter = fixed.into_iter().fold(filter, EnvFilter::add_directive);
    let logs = tracing_subscriber::fmt().with_env_filter(filter);
    let logs = logs.with_ansi(false).with_writer(|| Log);
    match format {
        Format::Text => logs.with_target(false).init(),
        Format::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
}
