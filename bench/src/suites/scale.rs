//! Ten million tiny files, beside one million.
//!
//! One dataset grows by a *lot* of a million files at a time, and is measured after the first lot
//! and the last. A lot is a thousand folders, but for the second, which is one directory whose
//! names come in no order.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use phdfs_client::{Client, WriteOptions};
use phdfs_common::checksum::crc32c;
use tempfile::TempDir;

use crate::{
    Options,
    contestants::phdfs::Phdfs,
    process,
    report::{Bound::AtMost, Report, Series},
};

const DATASET: &str = "/tiny";
const NAMENODE: &str = "namenode-1";
const LOTS: usize = 10;
const FLAT_LOT: usize = 1;
const FILES_PER_FOLDER: usize = 1000;
const FILE_BYTES: usize = 32;
const LOOKUPS: usize = 30_000;
const LOOKUPS_AT_ONCE: usize = 16;
/// What a listing's first page holds.
const PAGE_ROWS: usize = 1024;
const MIB: f64 = (1 << 20) as f64;

/// How the cluster does at one size.
struct Reading {
    /// Files a second, in the newest lot.
    ingest: f64,
    lookups: f64,
    first_open_seconds: f64,
    next_open_seconds: f64,
    namenode_mib: f64,
}

struct Run {
    small: Reading,
    large: Reading,
    whole_ingest: f64,
    first_page_seconds: f64,
    restart_seconds: f64,
}

struct Grown {
    phdfs: Phdfs,
    lot_files: usize,
    files: usize,
}

fn contents(file: usize) -> [u8; FILE_BYTES] {
    let mut bytes = [0; FILE_BYTES];
    fastrand::Rng::with_seed(file as u64).fill(&mut bytes);
    bytes
}

async fn seconds<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    let start = Instant::now();
    work.await.map(|_| start.elapsed().as_secs_f64())
}

impl Grown {
    fn path(&self, file: usize) -> String {
        match file / self.lot_files {
            // An odd factor maps no two numbers to one.
            FLAT_LOT => format!("flat/{:08x}.jpg", (file as u32).wrapping_mul(0x9E37_79B1)),
            _ => format!("class{:05}/{file:08}.jpg", file / FILES_PER_FOLDER),
        }
    }

    async fn client(&self) -> Result<Client> {
        Ok(Client::connect(self.phdfs.config()?).await?)
    }

    /// Gives the seconds that it took.
    async fn add_lot(&mut self) -> Result<f64> {
        let taken = seconds(async {
            let mut writer = self.client().await?.writer(DATASET, WriteOptions::default()).await?;
            for file in self.files..self.files + self.lot_files {
                writer.add(&self.path(file), contents(file)).await?;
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

    async fn look_up(&self, client: &Client, file: usize) -> Result<()> {
        let entry = client.stat(&format!("{DATASET}/{}", self.path(file))).await?;
        ensure!(entry.crc32c == Some(crc32c(&contents(file))), "{} is another file", entry.path);
        Ok(())
    }

    /// With a new client each time, so that the two opens share only the manifest on disk.
    async fn open(&self, manifests: &TempDir) -> Result<f64> {
        let start = Instant::now();
        let client = Client::connect(self.phdfs.config()?.manifest_dir(manifests.path())).await?;
        let dataset = client.open(DATASET).await?;
        let taken = start.elapsed().as_secs_f64();
        ensure!(dataset.len() == self.files, "the dataset opened with {} files", dataset.len());
        for file in (0..self.files).step_by(self.files / 100 + 1) {
            ensure!(dataset.read(&self.path(file)).await? == contents(file)[..], "{file} differs");
        }
        Ok(taken)
    }

    async fn measure(&self, lot_seconds: f64) -> Result<Reading> {
        let manifests = TempDir::new_in(self.phdfs.dir())?;
        let first_open_seconds = self.open(&manifests).await?;
        let next_open_seconds = self.open(&manifests).await?;
        let (client, mut random) = (self.client().await?, fastrand::Rng::with_seed(0));
        let lookups = (0..LOOKUPS).map(|_| self.look_up(&client, random.usize(..self.files)));
        let lookups = stream::iter(lookups).buffer_unordered(LOOKUPS_AT_ONCE).try_collect::<()>();
        Ok(Reading {
            ingest: self.lot_files as f64 / lot_seconds,
            lookups: LOOKUPS as f64 / seconds(lookups).await?,
            first_open_seconds,
            next_open_seconds,
            namenode_mib: process::memory_mib(self.phdfs.pid(NAMENODE)?, "RssAnon")?,
        })
    }

    async fn first_page(&self) -> Result<()> {
        let mut listing = self.client().await?.list(&format!("{DATASET}/flat")).await?;
        for _ in 0..PAGE_ROWS {
            listing.next().await.context("the listing is short")??;
        }
        Ok(())
    }

    /// Until a new client has read the newest file.
    async fn restart(&mut self) -> Result<()> {
        self.phdfs.kill(NAMENODE)?;
        self.phdfs.revive(NAMENODE)?;
        let path = format!("{DATASET}/{}", self.path(self.files - 1));
        let read = self.client().await?.read_range(&path, ..).await?;
        ensure!(read == contents(self.files - 1)[..], "{path} differs");
        Ok(())
    }
}

async fn grow(phdfs: Phdfs, lot_files: usize) -> Result<Run> {
    let mut grown = Grown { phdfs, lot_files, files: 0 };
    let mut lots = vec![grown.add_lot().await?];
    let small = grown.measure(lots[0]).await?;
    for _ in 1..LOTS {
        lots.push(grown.add_lot().await?);
    }
    Ok(Run {
        small,
        large: grown.measure(lots[LOTS - 1]).await?,
        whole_ingest: grown.files as f64 / lots.iter().sum::<f64>(),
        first_page_seconds: seconds(grown.first_page()).await?,
        restart_seconds: seconds(grown.restart()).await?,
    })
}

/// `PHDFS_LOT_FILES` sets another size of lot, to try a change.
pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let lot_files = std::env::var("PHDFS_LOT_FILES").map_or(Ok(1_000_000), |text| text.parse())?;
    let runtime = tokio::runtime::Runtime::new()?;
    let run = |_| {
        process::settle(&options.work_dir)?;
        runtime.block_on(grow(Phdfs::start(&options.phdfs, &options.work_dir)?, lot_files))
    };
    let runs = (0..options.runs).map(run).collect::<Result<Vec<_>>>()?;
    let of = |quantity: fn(&Run) -> f64| Series::of(&runs, quantity);

    report.section(format!("{lot_files} files of {FILE_BYTES} bytes"));
    report.figure("ingest, files/s", &of(|run| run.small.ingest));
    report.figure("lookups/s", &of(|run| run.small.lookups));
    report.figure("first open, s", &of(|run| run.small.first_open_seconds));
    report.figure("next open, s", &of(|run| run.small.next_open_seconds));
    report.figure("namenode's anonymous memory, MiB", &of(|run| run.small.namenode_mib));

    report.section(format!("{} files of {FILE_BYTES} bytes", LOTS * lot_files));
    report.figure("ingest of all, files/s", &of(|run| run.whole_ingest));
    report.target("times slower", &of(|run| run.small.ingest / run.whole_ingest), AtMost(1.5));
    report.figure("ingest of the last tenth, files/s", &of(|run| run.large.ingest));
    report.target("times slower", &of(|run| run.small.ingest / run.large.ingest), AtMost(1.5));
    report.figure("lookups/s", &of(|run| run.large.lookups));
    report.target("times slower", &of(|run| run.small.lookups / run.large.lookups), AtMost(1.5));
    report.target("first open, s", &of(|run| run.large.first_open_seconds), AtMost(15.0));
    report.target("next open, s", &of(|run| run.large.next_open_seconds), AtMost(0.2));
    report.figure("namenode's anonymous memory, MiB", &of(|run| run.large.namenode_mib));
    let added = ((LOTS - 1) * lot_files) as f64;
    let growth = |run: &Run| (run.large.namenode_mib - run.small.namenode_mib) * MIB / added;
    report.target("its growth, bytes a file", &Series::of(&runs, growth), AtMost(4.0));
    let first_page = of(|run| run.first_page_seconds * 1e3);
    report.target("first page of the large directory, ms", &first_page, AtMost(100.0));
    report.target("restart after kill -9, s", &of(|run| run.restart_seconds), AtMost(10.0));
    Ok(())
}
