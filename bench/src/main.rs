//! Measures phdfs beside its peers and the machine's limits. `docs/reference/performance.md` has the method.
//!
//! A *suite* starts the servers that it needs and lets the *contestants* take turns at *jobs*, each
//! in a process of its own. Every target is a ratio between turns of the same run.

mod chart;
mod contestants;
mod job;
mod machine;
mod network;
mod process;
mod report;
mod suites;
mod workload;

use std::{fs, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::{
    job::Job,
    network::Link,
    report::Report,
    suites::{Cache, Files, Suite},
};

/// Measures phdfs beside its peers. Exits with 3 if it ran to the end and a target was missed.
#[derive(Parser)]
struct Options {
    /// The suites to run [default: all]
    suites: Vec<Suite>,
    /// How many times each measurement is made
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// One run of each measurement. With no suite named: epochs of 4 and 110 KiB, warm
    #[arg(long, conflicts_with = "runs")]
    quick: bool,
    /// The workloads of the epochs suite
    #[arg(long, value_delimiter = ',', default_value = "small,large,images")]
    files: Vec<Files>,
    /// Its links
    #[arg(long, value_delimiter = ',', default_value = "mtu1500")]
    links: Vec<Link>,
    /// Its page cache
    #[arg(long, value_delimiter = ',', default_value = "warm,cold")]
    caches: Vec<Cache>,
    /// A release build of phdfs
    #[arg(long)]
    phdfs: PathBuf,
    /// SeaweedFS's binary
    #[arg(long)]
    weed: PathBuf,
    /// An interpreter that can import phdfs and its Python peers
    #[arg(long)]
    python: PathBuf,
    /// The archive that the import and compression suites store
    #[arg(long, default_value = "/usr/src/linux-source-6.1.tar.xz")]
    archive: PathBuf,
    /// Holds the input files, which are kept, and the servers' data. Its disk is the one measured
    #[arg(long)]
    work_dir: PathBuf,
    /// Where the results are written, as JSON and charts
    #[arg(long, default_value = "bench/results")]
    results_dir: PathBuf,
}

fn main() -> Result<ExitCode> {
    if let Some(job) = Job::of_this_process()? {
        println!("{}", serde_json::to_string(&job.perform()?)?);
        return Ok(ExitCode::SUCCESS);
    }
    let mut options = Options::parse();
    fs::create_dir_all(&options.work_dir)?;
    for path in [&mut options.phdfs, &mut options.weed, &mut options.work_dir] {
        *path = path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?;
    }
    if options.quick {
        options.runs = 1;
        if options.suites.is_empty() {
            options.suites = vec![Suite::Epochs];
            options.files.truncate(2);
            options.caches.truncate(1);
        }
    }
    if options.suites.is_empty() {
        options.suites = Suite::value_variants().to_vec();
    }

    let mut report = Report::start()?;
    for suite in &options.suites {
        let outcome = suite.run(&options, &mut report);
        // Also after each suite, so that a failure loses nothing.
        report.save(&options.results_dir)?;
        outcome?;
    }
    eprintln!("Wrote {}", report.save(&options.results_dir)?.display());
    Ok(ExitCode::from(if report.meets_all_targets() { 0 } else { 3 }))
}
