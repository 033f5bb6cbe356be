//! A hundred million tiny files, beside one million and ten.
//!
//! A *lot* is a million files with ImageNet's names, in folders of a thousand. Three clusters get 1,
//! 10 and 100 lots. The second lot is instead one directory whose names come in no order. A
//! *machine* is a new client with a directory of manifests.

use std::{fs, path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use phdfs_client::{Client, Dataset, Epoch, Samples, WriteOptions};
use phdfs_common::checksum::crc32c;
use tempfile::TempDir;

use crate::{
    Options,
    contestants::phdfs::Phdfs,
    process,
    report::{
        Bound::{AtLeast, AtMost},
        Report, Series,
    },
};

const DATASET: &str = "/tiny";
const NAMENODE: &str = "namenode-1";
const DATANODE: &str = "datanode-1";
const FLAT_LOT: usize = 1;
const FILES_PER_FOLDER: usize = 1000;
/// The clusters take turns, so that a slow minute on the machine falls on all.
const TIMED_LOTS: usize = 5;
const TURNS: u64 = 15;
const LOOKUPS_PER_TURN: usize = 4000;
const LOOKUPS_AT_ONCE: usize = 16;
const BATCH_FILES: usize = 256;
const MACHINES: usize = 64;
const CHANGED_ONE_IN: usize = 1000;
/// What a listing's first page holds.
const PAGE_ROWS: usize = 1024;
const MIB: f64 = (1 << 20) as f64;

/// How a cluster does at its size. Times are in seconds.
#[derive(Default)]
struct Reading {
    ingest: f64,
    lookups: f64,
    later_open: f64,
    namenode_mib: f64,
}

#[derive(Default)]
struct Run {
    sizes: [Reading; 3],
    /// At ten lots, with no manifest built.
    listed_first_batch: f64,
    /// The namenode's processor time for one machine and for many, with no manifest built.
    unbuilt_cpu: [f64; 2],
    /// The rest is at a hundred lots.
    built_cpu: f64,
    first_batch: f64,
    first_lot: f64,
    /// The seconds and bytes that it takes to build and fetch the manifest, at first and after a change.
    full: [f64; 2],
    changed: [f64; 2],
    first_page: f64,
    restart: f64,
}

struct Grown {
    phdfs: Phdfs,
    lot_files: usize,
    files: usize,
}

/// From 16 to 47 bytes, which the path decides.
fn contents(path: &str) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(crc32c(path.as_bytes()).into());
    let mut bytes = vec![0; random.usize(16..48)];
    random.fill(&mut bytes);
    bytes
}

async fn seconds<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    let start = Instant::now();
    work.await.map(|_| start.elapsed().as_secs_f64())
}

fn bytes_in(dir: &Path) -> Result<f64> {
    fs::read_dir(dir)?.map(|entry| Ok(entry?.metadata()?.len() as f64)).sum()
}

async fn take(samples: &mut Samples, count: usize) -> Result<()> {
    for _ in 0..count {
        let sample = samples.next().await.context("the epoch is short")??;
        ensure!(*sample.data() == contents(sample.key()), "{} differs", sample.key());
    }
    Ok(())
}

impl Grown {
    fn path(&self, file: usize) -> String {
        // An odd factor maps no two numbers to one.
        let scrambled = (file as u32).wrapping_mul(0x9E37_79B1);
        if file / self.lot_files == FLAT_LOT {
            return format!("val/ILSVRC2012_val_{scrambled:08x}.JPEG");
        }
        let class = 1_440_764 + file / FILES_PER_FOLDER * 137;
        let image = file % FILES_PER_FOLDER * 32 + (scrambled >> 27) as usize;
        format!("train/n{class:08}/n{class:08}_{image}.JPEG")
    }

    async fn client(&self) -> Result<Client> {
        Ok(Client::connect(self.phdfs.config()?).await?)
    }

    /// Gives the seconds that it took.
    async fn add_lot(&mut self) -> Result<f64> {
        let taken = seconds(async {
            let mut writer = self.client().await?.writer(DATASET, WriteOptions::default()).await?;
            for path in (self.files..self.files + self.lot_files).map(|file| self.path(file)) {
                writer.add(&path, contents(&path)).await?;
            }
            let stored = writer.finish().await?.into_result()?.files;
            ensure!(stored == self.lot_files as u64, "a lot had {stored} files");
            Ok(())
        });
        let taken = taken.await?;
        self.files += self.lot_files;
        eprintln!("  {} files are stored, the last lot in {taken:.1} s", self.files);
        Ok(taken)
    }

    async fn lookup_turn(&self, turn: u64) -> Result<f64> {
        let (client, mut random) = (self.client().await?, fastrand::Rng::with_seed(turn));
        let look_up = async |path: String| {
            let entry = client.stat(&format!("{DATASET}/{path}")).await?;
            ensure!(entry.crc32c == Some(crc32c(&contents(&path))), "{path} is another file");
            Ok(())
        };
        let paths = (0..LOOKUPS_PER_TURN).map(|_| self.path(random.usize(..self.files)));
        seconds(
            stream::iter(paths).map(look_up).buffer_unordered(LOOKUPS_AT_ONCE).try_collect::<()>(),
        )
        .await
    }

    fn machine(&self) -> Result<TempDir> {
        Ok(TempDir::new_in(self.phdfs.dir())?)
    }

    async fn open(&self, machine: &TempDir) -> Result<Dataset> {
        let client = Client::connect(self.phdfs.config()?.manifest_dir(machine.path())).await?;
        let dataset = client.open(DATASET).await?;
        ensure!(dataset.len() == self.files, "the dataset opened with {} files", dataset.len());
        Ok(dataset)
    }

    /// Gives the rest of the epoch.
    async fn first_batch(&self, machine: &TempDir) -> Result<Samples> {
        let mut samples = self.open(machine).await?.epoch(&Epoch::new(0))?;
        take(&mut samples, BATCH_FILES).await.map(|()| samples)
    }

    /// The seconds and bytes that it takes to get all of the present version's manifest.
    async fn fetch_manifest(&self, machine: &TempDir) -> Result<[f64; 2]> {
        let before = bytes_in(machine.path())?;
        let taken = seconds(async { Ok(self.open(machine).await?.load_manifest().await?) }).await?;
        Ok([taken, bytes_in(machine.path())? - before])
    }

    fn forget_built_manifests(&self) -> Result<()> {
        let kept = self.phdfs.dir().join(DATANODE).join("data/worker");
        Ok(if kept.exists() { fs::remove_dir_all(kept) } else { Ok(()) }?)
    }

    /// The namenode's processor time while so many new machines open the dataset together.
    async fn cpu_to_open(&self, machines: usize) -> Result<f64> {
        let machines = (0..machines).map(|_| self.machine()).collect::<Result<Vec<_>>>()?;
        let namenode = self.phdfs.pid(NAMENODE)?;
        let before = process::cpu_seconds(namenode)?;
        try_join_all(machines.iter().map(|machine| self.open(machine))).await?;
        Ok(process::cpu_seconds(namenode)? - before)
    }

    /// Replaces every file in some of the folders, and gives the path of one.
    async fn change(&self) -> Result<String> {
        let options = WriteOptions::default().overwrite(true);
        let mut writer = self.client().await?.writer(DATASET, options).await?;
        for first in (0..self.files).step_by(CHANGED_ONE_IN * FILES_PER_FOLDER) {
            // The flat lot is no folder.
            let first = if first / self.lot_files == FLAT_LOT { FILES_PER_FOLDER } else { first };
            for file in first..first + FILES_PER_FOLDER {
                writer.add(&self.path(file), "changed").await?;
            }
        }
        writer.finish().await?.into_result()?;
        Ok(self.path(0))
    }

    async fn first_page(&self) -> Result<()> {
        let mut listing = self.client().await?.list(&format!("{DATASET}/val")).await?;
        for _ in 0..PAGE_ROWS {
            listing.next().await.context("the listing is short")??;
        }
        Ok(())
    }

    /// Until a new client has read the newest file.
    async fn restart(&mut self) -> Result<()> {
        self.phdfs.kill(NAMENODE)?;
        self.phdfs.revive(NAMENODE)?;
        let path = self.path(self.files - 1);
        let read = self.client().await?.read_range(&format!("{DATASET}/{path}"), ..).await?;
        ensure!(read == contents(&path), "{path} differs");
        Ok(())
    }
}

/// Fills the clusters, and times the last lots of each.
async fn grow(clusters: &mut [Grown; 3], run: &mut Run) -> Result<()> {
    let [one, ten, hundred] = clusters;
    run.sizes[0].ingest = one.add_lot().await?;
    for (cluster, lots) in [(&mut *hundred, 100), (&mut *ten, 10)] {
        for _ in TIMED_LOTS..lots {
            cluster.add_lot().await?;
        }
    }
    for _ in 0..TIMED_LOTS {
        run.sizes[2].ingest += hundred.add_lot().await? / TIMED_LOTS as f64;
        run.sizes[1].ingest += ten.add_lot().await? / TIMED_LOTS as f64;
    }
    Ok(())
}

async fn compare(options: &Options, lot_files: usize) -> Result<Run> {
    let start = || {
        anyhow::Ok(Grown {
            phdfs: Phdfs::start(&options.phdfs, &options.work_dir)?,
            lot_files,
            files: 0,
        })
    };
    process::settle(&options.work_dir)?;
    let (mut clusters, mut run) = ([start()?, start()?, start()?], Run::default());
    // The tables of a datanode's piles take 16 bytes for each file.
    clusters[2].phdfs.reconfigure(DATANODE, "index_cache_size = \"2 GiB\"")?;
    grow(&mut clusters, &mut run).await?;

    let [one, ten, hundred] = &clusters;
    let machines = [one.machine()?, ten.machine()?, hundred.machine()?];
    ten.forget_built_manifests()?;
    run.listed_first_batch = seconds(ten.first_batch(&machines[1])).await?;
    hundred.forget_built_manifests()?;
    run.full = hundred.fetch_manifest(&machines[2]).await?;
    one.fetch_manifest(&machines[0]).await?;
    process::settle(&options.work_dir)?;

    let mut opens = [const { Vec::new() }; 3];
    for turn in 0..TURNS {
        for (size, cluster) in clusters.iter().enumerate() {
            run.sizes[size].lookups += cluster.lookup_turn(turn).await?;
            opens[size].push(seconds(cluster.open(&machines[size])).await?);
        }
    }
    for ((reading, cluster), opens) in run.sizes.iter_mut().zip(&clusters).zip(opens) {
        reading.later_open = Series::of(&opens, |open| *open).summary()[1];
        reading.namenode_mib = process::memory_mib(cluster.phdfs.pid(NAMENODE)?, "RssAnon")?;
    }
    for (at, count) in [1, MACHINES].into_iter().enumerate() {
        ten.forget_built_manifests()?;
        run.unbuilt_cpu[at] = ten.cpu_to_open(count).await?;
    }
    run.built_cpu = hundred.cpu_to_open(MACHINES).await?;

    let (new_machine, start) = (hundred.machine()?, Instant::now());
    let mut samples = hundred.first_batch(&new_machine).await?;
    run.first_batch = start.elapsed().as_secs_f64();
    take(&mut samples, lot_files - BATCH_FILES).await?;
    run.first_lot = start.elapsed().as_secs_f64();
    drop((samples, new_machine));
    process::settle(&options.work_dir)?;

    let changed = hundred.change().await?;
    run.changed = hundred.fetch_manifest(&machines[2]).await?;
    ensure!(hundred.open(&machines[2]).await?.read(&changed).await? == "changed", "it is stale");
    run.first_page = seconds(hundred.first_page()).await?;
    run.restart = seconds(clusters[2].restart()).await?;
    Ok(run)
}

pub fn run(options: &Options, lot_files: usize, report: &mut Report) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let runs = (0..options.runs).map(|_| runtime.block_on(compare(options, lot_files)));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    let of = |quantity: &dyn Fn(&Run) -> f64| Series::of(&runs, quantity);
    let (lot, lookups) = (lot_files as f64, TURNS as f64 * LOOKUPS_PER_TURN as f64);

    for (size, lots) in [1, 10, 100].into_iter().enumerate() {
        report.section(format!("{} tiny files", lots * lot_files));
        report.figure("ingest, files/s", &of(&|run| lot / run.sizes[size].ingest));
        report.figure("lookups/s", &of(&|run| lookups / run.sizes[size].lookups));
        report.figure("later open, ms", &of(&|run| run.sizes[size].later_open * 1e3));
        report.figure("namenode's anonymous memory, MiB", &of(&|run| run.sizes[size].namenode_mib));
    }
    let share = |part: fn(&Reading) -> f64| of(&|run| part(&run.sizes[1]) / part(&run.sizes[2]));
    report.target("ingest, share of that at a tenth", &share(|size| size.ingest), AtLeast(0.7));
    report.target("lookups, share of those at a tenth", &share(|size| size.lookups), AtLeast(0.7));
    let growth =
        of(&|run| (run.sizes[2].namenode_mib - run.sizes[1].namenode_mib) * MIB / (90.0 * lot));
    report.target("namenode's memory for each further file, bytes", &growth, AtMost(4.0));
    let later_open = of(&|run| run.sizes[2].later_open / run.sizes[0].later_open);
    report.target("later open, over that at a hundredth", &later_open, AtMost(2.0));

    report.target("manifest, bytes a file", &of(&|run| run.full[1] / (100.0 * lot)), AtMost(24.0));
    report.figure("building and fetching all of it, s", &of(&|run| run.full[0]));
    report.target(
        "the same after a change, as a share",
        &of(&|run| run.changed[0] / run.full[0]),
        AtMost(0.05),
    );
    report.target("its bytes, as a share", &of(&|run| run.changed[1] / run.full[1]), AtMost(0.05));
    let (first_batch, listed) = (of(&|run| run.first_batch), of(&|run| run.listed_first_batch));
    report.figure("a new machine's first batch, s", &first_batch);
    report.figure("the same at a tenth, with no manifest built, s", &listed);
    report.target("the one over the other", &first_batch.over(&listed), AtMost(1.0));
    report.figure("its first hundredth of a shuffled epoch, s", &of(&|run| run.first_lot));
    report.target(
        "first page of the large directory, ms",
        &of(&|run| run.first_page * 1e3),
        AtMost(100.0),
    );
    report.target("restart after kill -9, s", &of(&|run| run.restart), AtMost(10.0));

    report.section(format!(
        "The namenode's processor time when {MACHINES} new machines open together"
    ));
    report.figure("one, at ten lots with no manifest built, s", &of(&|run| run.unbuilt_cpu[0]));
    report.target(
        "all, over that",
        &of(&|run| run.unbuilt_cpu[1] / run.unbuilt_cpu[0]),
        AtMost(3.0),
    );
    report.figure("all, at a hundred lots with the manifest built, s", &of(&|run| run.built_cpu));
    Ok(())
}
