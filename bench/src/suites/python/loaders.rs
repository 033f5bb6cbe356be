//! Undecoded samples into Python, beside WebDataset and LitData on a local S3 server.

use std::fs;

use anyhow::Result;
use tempfile::TempDir;

use super::{DATASET, outcome, script, script_on, warm};
use crate::{
    Options,
    contestants::{
        phdfs::{Phdfs, Task},
        s3::{BUCKET, Minio},
    },
    job::Measured,
    process,
    report::{Bound::AtLeast, Report, Series},
    suites::{Cache, alternate},
    workload::Workload,
};

const LOADERS: [&str; 4] = ["phdfs", "phdfs, 2 workers", "LitData", "WebDataset"];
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
/// In memory, so that it waits for no disk.
const LITDATA_CACHE_DIR: &str = "/dev/shm";

struct Match {
    litdata: Peer,
    webdataset: Peer,
    target: f64,
}

const SMALL: Match = Match {
    litdata: Peer { loader: "litdata", shards: 16, files_each: 16_384, settings: &[] },
    webdataset: Peer { loader: "webdataset", shards: 4, files_each: 16_384, settings: &[] },
    target: 3.0,
};
const LARGE: Match = Match {
    litdata: Peer {
        loader: "litdata",
        shards: 36,
        files_each: 256,
        settings: &["--batch-decode=0"],
    },
    webdataset: Peer { loader: "webdataset", shards: 18, files_each: 512, settings: &[] },
    target: 1.5,
};

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let work_dir = &options.work_dir;
    let minio = Minio::start(&work_dir.join(SHARDS_DIR))?;
    compare(options, report, &minio, &Workload::small(work_dir)?, SMALL)?;
    compare(options, report, &minio, &Workload::large(work_dir)?, LARGE)
}

fn compare(
    options: &Options,
    report: &mut Report,
    minio: &Minio,
    files: &Workload,
    Match { litdata, webdataset, target }: Match,
) -> Result<()> {
    let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
    phdfs.measure(DATASET, files.warm()?, Task::Put)?;
    let chunks = litdata.store(options, minio, files)?;
    let shards = webdataset.store(options, minio, files)?;

    let turn = |loader: &str, source: &str, settings: &[String], run: u64| {
        Cache::Warm.turn(&options.work_dir, &|| {
            phdfs.forget_manifests()?;
            let mut command = script_on(options, &phdfs, "loaders.py");
            command.envs(minio.access()).arg(loader).arg(files.dir()).arg(source).args(settings);
            outcome(command.arg(format!("--seed={run}")).args(["--scratch", LITDATA_CACHE_DIR]))
        })
    };
    let ours = |workers: usize, run| {
        phdfs.warm(DATASET, files)?;
        turn("phdfs", DATASET, &[format!("--workers={workers}")], run)
    };
    let theirs = |peer: &Peer, prefix: &str, source: String, run| {
        warm(&minio.objects_dir().join(prefix))?;
        let files = peer.shards * peer.files_each;
        let mut settings = vec![format!("--workers={PEER_WORKERS}"), format!("--files={files}")];
        settings.extend(peer.settings.iter().map(ToString::to_string));
        turn(peer.loader, &source, &settings, run)
    };
    let shard_urls = minio.url(&format!("{shards}/{{0000..{:04}}}.tar", webdataset.shards - 1));

    report.section(format!("First epoch into Python, {}", files.name));
    let runs = alternate(
        options,
        [
            &|run| ours(0, run),
            &|run| ours(PEER_WORKERS, run),
            &|run| theirs(&litdata, &chunks, format!("s3://{BUCKET}/{chunks}"), run),
            &|run| theirs(&webdataset, &shards, shard_urls.clone(), run),
        ],
    )?;
    let rates = runs.each_ref().map(|runs| Series::of(runs, Measured::files_per_second));
    report.bars("loaders", "samples/s", LOADERS.iter().zip(rates.clone()));
    for (name, runs) in LOADERS.iter().zip(&runs) {
        let cpu = Series::of(runs, Measured::cpu_seconds_per_gigabyte);
        report.figure(&format!("{name}, CPU s/GB"), &cpu);
    }
    let [alone, with_workers, litdata, webdataset] = rates;
    let over_better = |own: &Series| own.over(&litdata).min(&own.over(&webdataset));
    report.target("over the better peer", &over_better(&alone), AtLeast(target));
    report.figure("with workers, over the better peer", &over_better(&with_workers));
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
