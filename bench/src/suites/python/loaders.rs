//! Undecoded samples into Python, beside bare TLS, and beside other loaders on an S3 server.

use std::fs;

use anyhow::Result;
use tempfile::TempDir;

use super::{DATASET, outcome, script, script_on, warm};
use crate::{
    Options,
    contestants::{
        disk,
        phdfs::{Phdfs, Task},
        s3::{BUCKET, Minio},
        tls::BareTls,
    },
    job::Measured,
    network::{Link, Network},
    process,
    report::{Bound::AtLeast, Report, Series},
    suites::{Cache, alternate},
    workload::Workload,
};

const LOADERS: [&str; 5] = ["phdfs", "phdfs, 2 workers", "LitData", "Streaming", "WebDataset"];
/// MinIO's data in the work directory, which is kept.
const SHARDS_DIR: &str = "shards";

/// How a peer's files are packed and read.
///
/// It gets only the first files, so that each worker has equally many whole shards. LitData is many
/// times slower when two workers share one.
struct Peer {
    loader: &'static str,
    shards: usize,
    files_each: usize,
    settings: &'static [&'static str],
}

const PEER_WORKERS: usize = 2;
/// In memory, so that they wait for no disk.
const PEERS_CACHE_DIR: &str = "/dev/shm";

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

/// What both workloads are measured on.
struct Stage<'a> {
    options: &'a Options,
    minio: Minio,
    tls: BareTls,
    disk_dir: TempDir,
    network: Network,
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let (work_dir, network) = (&options.work_dir, Network::enter(1)?);
    let minio = Minio::start(&work_dir.join(SHARDS_DIR), network.address(0))?;
    let (tls, disk_dir) =
        (BareTls::start(work_dir, network.address(0), false)?, TempDir::new_in(work_dir)?);
    let stage = Stage { options, minio, tls, disk_dir, network };
    compare(&stage, report, &Workload::small(work_dir)?, SMALL)?;
    compare(&stage, report, &Workload::large(work_dir)?, LARGE)
}

fn compare(stage: &Stage, report: &mut Report, files: &Workload, peers: Match) -> Result<()> {
    let Stage { options, minio, tls, disk_dir, network } = stage;
    let Match { litdata, streaming, webdataset, share_of_tls } = peers;
    let phdfs = Phdfs::start_at(&options.phdfs, &options.work_dir, &[network.address(0)], 0)?;
    phdfs.measure(DATASET, files.warm()?, Task::Put)?;

    let turn = |cache: Cache, loader: &str, source: &str, settings: &[String], run: u64| {
        let turn = || {
            let mut command = script_on(options, &phdfs, "loaders.py");
            command.envs(minio.access()).arg(loader).arg(files.dir()).arg(source).args(settings);
            outcome(command.arg(format!("--seed={run}")).args(["--scratch", PEERS_CACHE_DIR]))
        };
        network.over(Link::Mtu1500, || cache.turn(&options.work_dir, &turn))
    };
    let ours = |workers: usize, is_first: bool, run| {
        phdfs.warm(DATASET, files)?;
        let mut settings = vec![format!("--workers={workers}")];
        settings.extend(is_first.then(|| format!("--forget={}", phdfs.manifests_dir().display())));
        turn(Cache::Warm, "phdfs", DATASET, &settings, run)
    };
    let theirs = |peer: &Peer, run| {
        let prefix = peer.store(options, minio, files)?;
        let source = match peer.loader {
            "webdataset" => minio.url(&format!("{prefix}/{{0000..{:04}}}.tar", peer.shards - 1)),
            _ => format!("s3://{BUCKET}/{prefix}"),
        };
        warm(&minio.objects_dir().join(prefix))?;
        let files = peer.shards * peer.files_each;
        let mut settings = vec![format!("--workers={PEER_WORKERS}"), format!("--files={files}")];
        settings.extend(peer.settings.iter().map(ToString::to_string));
        turn(Cache::Warm, peer.loader, &source, &settings, run)
    };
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
            &|run| turn(Cache::Cold, "phdfs", DATASET, &["--shuffle=piles".into()], run),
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

impl Peer {
    /// Packs and uploads the files, unless an earlier run did. Gives their prefix in the bucket.
    fn store(&self, options: &Options, minio: &Minio, files: &Workload) -> Result<String> {
        let Self { loader, shards, files_each, .. } = self;
        let prefix = format!("{loader}-{shards}x{files_each}x{}", files.file_bytes);
        let done = options.work_dir.join(SHARDS_DIR).join(format!("{prefix}.done"));
        if !done.exists() {
            eprintln!("Writing {prefix}");
            let scratch = TempDir::new_in(&options.work_dir)?;
            let dir = scratch.path().join(&prefix);
            let mut pack = script(options, "shards.py");
            pack.envs(minio.access()).arg(loader).arg(files.dir()).arg(&dir);
            process::run(pack.args([shards.to_string(), files_each.to_string()]))?;
            let keys =
                dir.read_dir()?.map(|file| Ok(format!("{prefix}/{}", file?.file_name().display())));
            minio.upload(scratch.path(), keys.collect::<Result<Vec<_>>>()?)?;
            fs::write(done, "")?;
        }
        Ok(prefix)
    }
}
