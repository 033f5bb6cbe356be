//! Learning which files are read together, when their paths give no hint.

use std::{
    io::{BufWriter, Write},
    iter,
};

use anyhow::Result;
use fastrand::Rng;
use tempfile::NamedTempFile;

use super::alternate;
use crate::{
    Options,
    contestants::phdfs::{Phdfs, Task},
    job::Measured,
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
    workload::Workload,
};

const GROUP_FILES: usize = 50;
const STRAY_SHARE: f64 = 0.1;
/// Each file is read about five times.
const TRAINING_READS: usize = 1_500_000;
const TEST_READS: usize = 15_000;
const LONG_TRACE_READS: usize = 10_000_000;
/// The runs, whose numbers seed their own reads, never come this far.
const GROUPS_SEED: u64 = 1000;
const TRAINING_SEED: u64 = 1001;

/// Endless reads of one random group after another, each in a random order, with strays between.
fn habits(files: usize, seed: u64) -> impl Iterator<Item = usize> {
    let mut grouped: Vec<_> = (0..files).collect();
    Rng::with_seed(GROUPS_SEED).shuffle(&mut grouped);
    let mut random = Rng::with_seed(seed);
    let mut group = Vec::new();
    iter::from_fn(move || {
        if random.f64() < STRAY_SHARE {
            return Some(random.usize(..files));
        }
        if group.is_empty() {
            let first = random.usize(..files / GROUP_FILES) * GROUP_FILES;
            group.extend(&grouped[first..first + GROUP_FILES]);
            random.shuffle(&mut group);
        }
        group.pop()
    })
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let workload = &Workload::small(&options.work_dir)?;
    let files = workload.files();
    let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
    let repile = |dataset: &str, reads: &mut dyn Iterator<Item = usize>| {
        let mut trace = BufWriter::new(NamedTempFile::new_in(&options.work_dir)?);
        for file in reads {
            writeln!(trace, "{dataset}/{}", workload.path(file))?;
        }
        trace.flush()?;
        phdfs.measure(dataset, workload, Task::Repile { trace: trace.get_ref().path().into() })
    };
    let read = |dataset, run, cache_bytes| {
        let readers = vec![habits(files, run).take(TEST_READS).collect()];
        phdfs.measure(dataset, workload, Task::ReadByPath { readers, cache_bytes })
    };

    report.section(format!("Hidden groups of {GROUP_FILES}, {TEST_READS} reads of a new trace"));
    phdfs.measure("/before", workload, Task::Put)?;
    phdfs.measure("/after", workload, Task::Put)?;
    repile("/after", &mut habits(files, TRAINING_SEED).take(TRAINING_READS))?;
    phdfs.warm("/before", workload)?;
    phdfs.warm("/after", workload)?;
    let [off, before, after] = alternate(
        options,
        [&|run| read("/before", run, Some(0)), &|run| read("/before", run, None), &|run| {
            read("/after", run, None)
        }],
    )?;
    let requests = |runs| Series::of(runs, |run: &Measured| run.datanode_requests as f64);
    for (name, runs) in [("prefetch off", &off), ("before repile", &before), ("after", &after)] {
        report.figure(&format!("{name}, datanode requests"), &requests(runs));
        report.figure(&format!("{name}, files/s"), &Series::of(runs, Measured::files_per_second));
    }
    report.target(
        "requests, before over after",
        &requests(&before).over(&requests(&after)),
        AtLeast(5.0),
    );
    report.figure(
        "after, bytes fetched over asked for",
        &Series::of(&after, Measured::fetched_share),
    );

    report.section(format!("repile of {files} files from {LONG_TRACE_READS} reads, once"));
    let mut random = Rng::with_seed(TRAINING_SEED);
    let traces: [(_, &mut dyn Iterator<Item = usize>); 2] = [
        ("groups", &mut habits(files, TRAINING_SEED)),
        // No pair of files comes twice, which is the worst case for whatever counts pairs.
        ("random reads", &mut iter::repeat_with(|| random.usize(..files))),
    ];
    for (name, reads) in traces {
        let once = [repile("/before", &mut reads.take(LONG_TRACE_READS))?];
        report.figure(&format!("{name}, s"), &Series::of(&once, |run| run.seconds));
        let memory = Series::of(&once, |run| run.peak_memory_mib);
        report.target(&format!("{name}, peak memory, MiB"), &memory, AtMost(2048.0));
    }
    Ok(())
}
