//! Ingest and shuffled epochs, beside SeaweedFS and the machine's limits.

use anyhow::Result;
use tempfile::TempDir;

use super::alternate;
use crate::{
    Options,
    contestants::{
        disk,
        phdfs::{Phdfs, Task},
        quinn::Quinn,
        seaweedfs::Seaweedfs,
    },
    job::Measured,
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
    workload::Workload,
};

/// The default budget, and the allowance on top of it.
const MAX_MEMORY_MIB: f64 = 256.0 + 100.0;

/// The terms of the match with SeaweedFS.
pub struct Match {
    /// It ingests too slowly for the whole workload. Fewer files can only favour it.
    pub peer_classes: usize,
    /// The times that phdfs is to be faster at each job.
    pub ingest: f64,
    pub piles: f64,
    pub global: f64,
}

pub fn run(options: &Options, report: &mut Report, own: &Workload, terms: Match) -> Result<()> {
    let theirs = &own.first_classes(terms.peer_classes);
    let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
    let seaweedfs = Seaweedfs::start(&options.weed, &options.work_dir)?;
    let (quinn, disk_dir) = (Quinn::start(&options.work_dir)?, TempDir::new_in(&options.work_dir)?);
    let size = format!("{} KiB", own.file_bytes >> 10);
    let dataset = |run: u64| format!("/run{run}");

    report.section(format!(
        "Ingest, {size}: {} files ({} for SeaweedFS)",
        own.files(),
        theirs.files()
    ));
    let [put, peer, disk] = alternate(
        options,
        [
            &|run| phdfs.measure(&dataset(run), own.warm()?, Task::Put),
            &|run| seaweedfs.ingest(&dataset(run), theirs.warm()?),
            &|_| disk::write(disk_dir.path()),
        ],
    )?;
    report.figure("SeaweedFS, files/s", &Series::of(&peer, Measured::files_per_second));
    report.figure("disk, MB/s", &Series::of(&disk, Measured::megabytes_per_second));
    compare(report, &put, (&peer, terms.ingest), ("share of the disk", &disk, 0.7));

    // Each run reads what it ingested, so that every ingest is checked.
    report.section(format!("Reads, {size}"));
    let [open] = alternate(options, [&|run| phdfs.measure(&dataset(run), own, Task::Open)])?;
    let epoch = |shuffle: &str, number, is_slow| {
        phdfs.measure(
            &dataset(number),
            own,
            Task::Epoch { shuffle: shuffle.into(), number, is_slow },
        )
    };
    let [piles, global, peer, bare] = alternate(
        options,
        [
            &|run| warm(|| epoch("piles", run, false)),
            &|run| warm(|| epoch("global", run, false)),
            &|run| warm(|| seaweedfs.read(&dataset(run), theirs, run)),
            &|_| quinn.transfer(),
        ],
    )?;
    report.figure("SeaweedFS, files/s", &Series::of(&peer, Measured::files_per_second));
    report.figure("bare quinn, MB/s", &Series::of(&bare, Measured::megabytes_per_second));
    report.figure("phdfs, first open, ms", &Series::of(&open, |open| open.seconds * 1e3));
    for (order, runs, times) in [("piles", piles, terms.piles), ("global", global, terms.global)] {
        report.section(format!("Epoch, {size}, {order} order"));
        compare(report, &runs, (&peer, times), ("share of bare quinn", &bare, 0.8));
        let fetched = Series::of(&runs, Measured::fetched_share);
        report.target("bytes fetched over delivered", &fetched, AtMost(1.05));
        let slow = Series::from_iter([epoch(order, 0, true)?.peak_memory_mib]);
        report.target("peak memory, slow reader, once, MiB", &slow, AtMost(MAX_MEMORY_MIB));
    }
    Ok(())
}

/// The second of two turns, so that the server's caches are full.
fn warm(turn: impl Fn() -> Result<Measured>) -> Result<Measured> {
    turn().and_then(|_| turn())
}

/// Holds phdfs to a multiple of its peer, or else to a share of a limit.
fn compare(
    report: &mut Report,
    own: &[Measured],
    (peer, times): (&[Measured], f64),
    (limit_name, limit, share): (&str, &[Measured], f64),
) {
    let files = |runs| Series::of(runs, Measured::files_per_second);
    let megabytes = |runs| Series::of(runs, Measured::megabytes_per_second);
    report.figure("phdfs, files/s", &files(own));
    report.figure("phdfs, MB/s", &megabytes(own));
    report.any_target(&[
        ("times SeaweedFS", &files(own).over(&files(peer)), AtLeast(times)),
        (limit_name, &megabytes(own).over(&megabytes(limit)), AtLeast(share)),
    ]);
    let memory = Series::of(own, |run| run.peak_memory_mib);
    report.target("client's peak memory, MiB", &memory, AtMost(MAX_MEMORY_MIB));
    report.figure("namenode calls", &Series::of(own, |run| run.namenode_calls as f64));
}
