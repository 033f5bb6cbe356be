//! Thousands of ranks, whose workers all read from one datanode as fast as they can.

use std::time::Duration;

use anyhow::Result;
use phdfs_client::WriteOptions;
use tempfile::TempDir;

use crate::{
    Options,
    contestants::phdfs::{Crowd, Phdfs},
    job::{Job, Measured},
    network::Network,
    process,
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
};

const DATASET: &str = "/files";
const FILES: usize = 65_536;
const RANKS: usize = 4096;
const WORKERS_PER_RANK: usize = 8;
/// Each has an address of its own, since one has too few ports for all, and perhaps descriptors.
const PROCESSES: usize = 4;
const SHOWN_FAILURES: usize = 20;
const LASTS: Duration = Duration::from_secs(90);

struct Run {
    processes: Vec<Measured>,
    datanode_mib: f64,
    namenode_seconds: f64,
}

fn crowd(options: &Options) -> Result<Run> {
    let network = Network::enter(1)?;
    let phdfs = Phdfs::start_at(&options.phdfs, &options.work_dir, &[network.address(0)], 0)?;
    phdfs.with_client(async |client| {
        let mut writer = client.writer(DATASET, WriteOptions::default()).await?;
        for file in 0..FILES {
            writer.add(&format!("{file:05}"), Crowd::contents(file)).await?;
        }
        writer.finish().await?.into_result()?;
        let dataset = client.open(DATASET).await?;
        Ok(dataset.read_files(0..FILES).collect().await.map(drop)?)
    })?;
    let (meeting_dir, namenode) = (TempDir::new_in(phdfs.dir())?, phdfs.pid("namenode-1")?);
    let job = Job::Crowd(Crowd {
        cluster_dir: phdfs.dir().to_owned(),
        dataset: DATASET.into(),
        ranks: RANKS / PROCESSES,
        workers_per_rank: WORKERS_PER_RANK,
        meeting_dir: meeting_dir.path().to_owned(),
        processes: PROCESSES,
        lasts: LASTS,
    });
    // Each rank's QUIC endpoint has 3 MB of buffers that it hardly touches, unless glibc hands it
    // used memory and clears that.
    let measure = |machine| {
        network.enter_new_machine(machine as u8)?;
        let output = process::run(job.command()?.env("MALLOC_MMAP_THRESHOLD_", "1048576"))?;
        let failures = String::from_utf8_lossy(&output.stderr);
        failures.lines().take(SHOWN_FAILURES).for_each(|failure| eprintln!("{failure}"));
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    let before = process::cpu_seconds(namenode)?;
    let processes = process::on_threads(1..=PROCESSES, measure)?;
    let datanode_mib = process::memory_mib(phdfs.pid("datanode-1")?, "VmHWM")?;
    Ok(Run { processes, datanode_mib, namenode_seconds: process::cpu_seconds(namenode)? - before })
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let runs = (0..options.runs).map(|_| crowd(options)).collect::<Result<Vec<_>>>()?;
    let over_all = |join: fn(f64, f64) -> f64, of: fn(&Measured) -> f64| {
        Series::of(&runs, |run| run.processes.iter().map(of).reduce(join).unwrap_or_default())
    };
    let sum = |a, b| a + b;
    report.section(format!("{RANKS} ranks of {WORKERS_PER_RANK} workers on one datanode"));
    report.figure("files/s", &over_all(sum, |one| one.files as f64 / LASTS.as_secs_f64()));
    report.target("files that failed", &over_all(sum, |one| one.failures as f64), AtMost(0.0));
    let mean = over_all(sum, |one| one.files as f64 / (RANKS * WORKERS_PER_RANK) as f64);
    let slowest = over_all(f64::min, |one| one.fewest_files as f64).over(&mean);
    report.target("slowest worker over the mean", &slowest, AtLeast(0.25));
    report
        .figure("longest wait for a batch, s", &over_all(f64::max, |one| one.longest_wait_seconds));
    report.target(
        "datanode's peak memory, MiB",
        &Series::of(&runs, |run| run.datanode_mib),
        AtMost(4096.0),
    );
    report.figure(
        "calls to the namenode for each rank",
        &over_all(sum, |one| one.namenode_calls as f64 / RANKS as f64),
    );
    report.figure("namenode's processor time, s", &Series::of(&runs, |run| run.namenode_seconds));
    Ok(())
}
