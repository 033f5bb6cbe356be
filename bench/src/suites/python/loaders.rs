//! Undecoded samples into Python, beside bare TLS, and beside other loaders on an S3 server.

use anyhow::Result;
use tempfile::TempDir;

use super::{
    DATASET,
    turns::{PEER_WORKERS, Peer, Stage},
};
use crate::{
    Options,
    contestants::{disk, phdfs::Task, tls::BareTls},
    job::Measured,
    network::Link,
    report::{Bound::AtLeast, Report, Series},
    suites::{Cache, alternate},
    workload::Workload,
};

const LOADERS: [&str; 5] = ["phdfs", "phdfs, 2 workers", "LitData", "Streaming", "WebDataset"];

struct Match {
    litdata: Peer,
    streaming: Peer,
    webdataset: Peer,
    share_of_tls: f64,
}

const SMALL: Match = Match {
    litdata: Peer { loader: "litdata", shards: 16, files_each: 16_384, settings: &[] },
    webdataset: Peer { loader: "webdataset", shards: 4, files_each: 16_384, settings: &[] },
    streaming: Peer { loader: "streaming", shards: 4, files_each: 16_384, settings: &[] },
    share_of_tls: 0.6,
};
const LARGE: Match = Match {
    litdata: Peer {
        loader: "litdata",
        shards: 36,
        files_each: 256,
        settings: &["--batch-decode=0"],
    },
    webdataset: Peer { loader: "webdataset", shards: 18, files_each: 512, settings: &[] },
    streaming: Peer { loader: "streaming", shards: 18, files_each: 512, settings: &[] },
    share_of_tls: 0.7,
};

/// What both workloads are measured against.
struct Limits {
    tls: BareTls,
    disk_dir: TempDir,
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (work_dir, stage) = (&options.work_dir, Stage::start(options)?);
    let tls = BareTls::start(work_dir, stage.network.address(0), false)?;
    let limits = Limits { tls, disk_dir: TempDir::new_in(work_dir)? };
    compare(&stage, &limits, report, &Workload::small(work_dir)?, SMALL)?;
    compare(&stage, &limits, report, &Workload::large(work_dir)?, LARGE)
}

fn compare(
    stage: &Stage,
    Limits { tls, disk_dir }: &Limits,
    report: &mut Report,
    files: &Workload,
    Match { litdata, streaming, webdataset, share_of_tls }: Match,
) -> Result<()> {
    let (options, network, turns) = (stage.options, &stage.network, stage.turns(files)?);
    turns.phdfs.measure(DATASET, files.warm()?, Task::Put)?;
    let ours = |workers: usize, is_first: bool, run| {
        turns.phdfs.warm(DATASET, files)?;
        let mut settings = vec![format!("--workers={workers}")];
        settings.extend(is_first.then(|| turns.forgetting()));
        turns.take(Cache::Warm, ("phdfs", DATASET), &settings, run)
    };
    let theirs = |peer: &Peer, run| turns.take_peers(peer, run);
    let bare = |run| network.over(Link::Mtu1500, || tls.read(files, run));
    let megabytes = |runs: &[Measured]| Series::of(runs, Measured::megabytes_per_second);

    report.section(format!("First epoch into Python, {}", files.name));
    let [runs @ .., later, limit] = alternate(
        options,
        [
            &|run| ours(0, true, run),
            &|run| ours(PEER_WORKERS, true, run),
            &|run| theirs(&litdata, run),
            &|run| theirs(&streaming, run),
            &|run| theirs(&webdataset, run),
            &|run| ours(0, false, run),
            &bare,
        ],
    )?;
    let rates = runs.each_ref().map(|runs| Series::of(runs, Measured::files_per_second));
    report.bars("loaders", "samples/s", LOADERS.iter().zip(rates.clone()));
    for (name, runs) in LOADERS.iter().zip(&runs) {
        let cpu = Series::of(runs, Measured::cpu_seconds_per_gigabyte);
        report.figure(&format!("{name}, CPU s/GB"), &cpu);
    }
    let [alone, with_workers, litdata, streaming, webdataset] = rates;
    let over_best =
        |own: &Series| own.over(&litdata).min(&own.over(&streaming)).min(&own.over(&webdataset));
    report.figure("no workers, over the best peer", &over_best(&alone));
    report.target("2 workers, over the best peer", &over_best(&with_workers), AtLeast(2.0));
    report.figure("bare TLS, MB/s", &megabytes(&limit));
    report.figure("no workers, share of bare TLS", &megabytes(&runs[0]).over(&megabytes(&limit)));
    let share = megabytes(&later).over(&megabytes(&limit));
    report.target("the same with a cached manifest", &share, AtLeast(share_of_tls));
    if !options.caches.contains(&Cache::Cold) {
        return Ok(());
    }

    report.section(format!("Cold epoch into Python, {}, piles order", files.name));
    if disk_dir.path().read_dir()?.next().is_none() {
        disk::write(disk_dir.path())?;
    }
    let [own, limit, disk] = alternate(
        options,
        [
            &|run| turns.take(Cache::Cold, ("phdfs", DATASET), &["--shuffle=piles".into()], run),
            &bare,
            &|_| Cache::Cold.turn(&options.work_dir, &|| disk::read(disk_dir.path())),
        ],
    )?
    .map(|runs| megabytes(&runs));
    [("phdfs", &own), ("bare TLS", &limit), ("the disk", &disk)]
        .iter()
        .for_each(|(name, rate)| report.figure(&format!("{name}, MB/s"), rate));
    report.target("share of the lower limit", &own.over(&limit.min(&disk)), AtLeast(0.8));
    Ok(())
}
