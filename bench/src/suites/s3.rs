//! The S3 gateway, beside MinIO and SeaweedFS's S3.

use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::{Cache, alternate};
use crate::{
    Options,
    contestants::{
        phdfs::Phdfs,
        s3::Minio,
        s3_client::{Endpoint, KEYS_PER_PREFIX, Task, filler_prefix},
        seaweedfs::Seaweedfs,
    },
    job::Measured,
    network::Network,
    process::{self, Server},
    report::{Bound::AtLeast, Report, Series},
    workload::Workload,
};

const NAMES: [&str; 3] = ["phdfs", "MinIO", "SeaweedFS"];
const LISTED_KEYS: usize = 1_000_000;

/// The three servers, on the loopback of a network namespace of their own.
struct Servers<'a> {
    options: &'a Options,
    gateway: (Server, Endpoint),
    phdfs: Phdfs,
    minio: Minio,
    seaweedfs: (Seaweedfs, Endpoint),
    _minio_dir: TempDir,
    _network: Network,
}

impl<'a> Servers<'a> {
    fn start(options: &'a Options) -> Result<Self> {
        let (_network, _minio_dir) = (Network::enter(0)?, TempDir::new_in(&options.work_dir)?);
        let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
        Ok(Self {
            options,
            gateway: phdfs.s3_gateway()?,
            phdfs,
            minio: Minio::start(_minio_dir.path(), [127, 0, 0, 1].into())?,
            seaweedfs: Seaweedfs::start_with_s3(&options.weed, &options.work_dir)?,
            _minio_dir,
            _network,
        })
    }

    /// One turn of the contestant `nth`. phdfs reads through a new gateway, which has nothing cached.
    fn turn(&self, nth: usize, prefix: &str, task: Task) -> Result<Measured> {
        let is_read = !matches!(task, Task::Put(_) | Task::PutLarge);
        let new_gateway = (nth == 0 && is_read).then(|| self.phdfs.s3_gateway()).transpose()?;
        let endpoint = match nth {
            0 => new_gateway.as_ref().unwrap_or(&self.gateway).1.clone(),
            1 => self.minio.endpoint(),
            _ => self.seaweedfs.1.clone(),
        };
        let turn = || endpoint.measure(prefix, task.clone());
        match task {
            // Otherwise chance would decide how much of it each server has in memory.
            Task::GetLarge => Cache::Cold.turn(&self.options.work_dir, &turn),
            _ => turn(),
        }
    }

    /// Reports the rate of each, as a section of its own. What is read has just been written.
    fn compare(
        &self,
        report: &mut Report,
        title: &str,
        unit: &str,
        task: impl Fn(u64) -> (String, Task),
    ) -> Result<[Series; 3]> {
        report.section(format!("S3, {title}"));
        let turn = |nth, run| {
            let (prefix, task) = task(run);
            self.turn(nth, &prefix, task)
        };
        let runs = alternate(
            self.options,
            [&|run| turn(0, run), &|run| turn(1, run), &|run| turn(2, run)],
        )?;
        let rate = if unit == "MB/s" {
            Measured::megabytes_per_second
        } else {
            Measured::files_per_second
        };
        let rates = runs.each_ref().map(|runs| Series::of(runs, rate));
        report.bars("s3", unit, NAMES.into_iter().zip(rates.clone()));
        for (name, runs) in NAMES.into_iter().zip(&runs) {
            report
                .figure(&format!("{name}, CPU seconds"), &Series::of(runs, |run| run.cpu_seconds));
            let from_disk = Series::of(runs, |run| run.disk_bytes as f64 / 1e6);
            report.figure(&format!("{name}, MB read from disk"), &from_disk);
        }
        Ok(rates)
    }
}

fn target_over_both(report: &mut Report, [own, minio, seaweedfs]: [Series; 3], times: f64) {
    report.target(
        "times the faster peer",
        &own.over(&minio).min(&own.over(&seaweedfs)),
        AtLeast(times),
    );
}

pub fn objects(options: &Options, report: &mut Report) -> Result<()> {
    let workload = Workload::prepare(&options.work_dir, 20, 1000, 4096)?;
    let servers = Servers::start(options)?;
    let of_run = |run: u64, task| (format!("run{run}"), task);
    let mut compare = |title, unit, task: &dyn Fn(u64) -> Task, times| {
        let rates = servers.compare(report, title, unit, |run| of_run(run, task(run)))?;
        match task(0) {
            // SeaweedFS acknowledges a write before it is on disk.
            Task::Put(_) => report.target("times MinIO", &rates[0].over(&rates[1]), AtLeast(times)),
            _ => target_over_both(report, rates, times),
        }
        anyhow::Ok(())
    };
    compare("4 KiB PUTs", "objects/s", &|_| Task::Put(workload.clone()), 2.0)?;
    compare(
        "4 KiB GETs in listing order",
        "objects/s",
        &|_| Task::Get(workload.clone(), None),
        2.0,
    )?;
    compare(
        "4 KiB GETs at random",
        "objects/s",
        &|run| Task::Get(workload.clone(), Some(run)),
        1.0,
    )?;
    compare("1 GiB up in 64 parts", "MB/s", &|_| Task::PutLarge, 0.8)?;
    compare("1 GiB down in 64 ranges", "MB/s", &|_| Task::GetLarge, 0.8)
}

pub fn listing(options: &Options, report: &mut Report) -> Result<()> {
    let servers = Servers::start(options)?;
    for (nth, keys) in [LISTED_KEYS, KEYS_PER_PREFIX, LISTED_KEYS].into_iter().enumerate() {
        servers.turn(nth, "keys", Task::Fill(keys))?;
    }
    // MinIO would take 20 minutes to store them all. It keeps a key's name only as a directory's.
    let dir = |prefix| servers.minio.objects_dir().join("keys").join(filler_prefix(prefix));
    for prefix in 1..LISTED_KEYS / KEYS_PER_PREFIX {
        process::run(
            Command::new("cp").args(["--archive", "--link"]).arg(dir(0)).arg(dir(prefix)),
        )?;
    }
    let list = |_| ("keys".to_owned(), Task::List(LISTED_KEYS));
    let rates = servers.compare(report, "listing a million keys", "keys/s", list)?;
    target_over_both(report, rates, 3.0);
    Ok(())
}
