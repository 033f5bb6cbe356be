//! Ten million tiny files, beside one million.
//!
//! A *lot* is a million files in a thousand folders. One cluster gets one lot and another ten, of
//! which the second is instead one directory whose names come in no order.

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
/// The clusters take turns, so that a slow minute on the machine falls on both.
const LOOKUP_TURNS: u64 = 10;
const LOOKUPS_PER_TURN: usize = 4000;
const LOOKUPS_AT_ONCE: usize = 16;
/// What a listing's first page holds.
const PAGE_ROWS: usize = 1024;
const MIB: f64 = (1 << 20) as f64;

/// How a cluster does at its size.
#[derive(Default)]
struct Reading {
    lot_seconds: Vec<f64>,
    lookup_seconds: f64,
    first_open_seconds: f64,
    next_open_seconds: f64,
    namenode_mib: f64,
}

struct Run {
    small: Reading,
    large: Reading,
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

    async fn grow(&mut self, lots: usize) -> Result<Reading> {
        let mut reading = Reading::default();
        for _ in 0..lots {
            reading.lot_seconds.push(self.add_lot().await?);
        }
        let manifests = TempDir::new_in(self.phdfs.dir())?;
        reading.first_open_seconds = self.open(&manifests).await?;
        reading.next_open_seconds = self.open(&manifests).await?;
        Ok(reading)
    }

    async fn lookup_turn(&self, turn: u64, reading: &mut Reading) -> Result<()> {
        let (client, mut random) = (self.client().await?, fastrand::Rng::with_seed(turn));
        let files = (0..LOOKUPS_PER_TURN).map(|_| random.usize(..self.files));
        let lookups = stream::iter(files).map(|file| self.look_up(&client, file));
        let lookups = lookups.buffer_unordered(LOOKUPS_AT_ONCE).try_collect::<()>();
        reading.lookup_seconds += seconds(lookups).await?;
        reading.namenode_mib = process::memory_mib(self.phdfs.pid(NAMENODE)?, "RssAnon")?;
        Ok(())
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

async fn compare(options: &Options, lot_files: usize) -> Result<Run> {
    let start = || {
        let phdfs = Phdfs::start(&options.phdfs, &options.work_dir)?;
        anyhow::Ok(Grown { phdfs, lot_files, files: 0 })
    };
    process::settle(&options.work_dir)?;
    let (mut one, mut ten) = (start()?, start()?);
    let (mut small, mut large) = (one.grow(1).await?, ten.grow(LOTS).await?);
    for turn in 0..LOOKUP_TURNS {
        one.lookup_turn(turn, &mut small).await?;
        ten.lookup_turn(turn, &mut large).await?;
    }
    let first_page_seconds = seconds(ten.first_page()).await?;
    Ok(Run { small, large, first_page_seconds, restart_seconds: seconds(ten.restart()).await? })
}

/// `PHDFS_LOT_FILES` sets another size of lot, to try a change.
pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let lot_files = std::env::var("PHDFS_LOT_FILES").map_or(Ok(1_000_000), |text| text.parse())?;
    let runtime = tokio::runtime::Runtime::new()?;
    let runs = (0..options.runs).map(|_| runtime.block_on(compare(options, lot_files)));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    let of = |quantity: fn(&Run) -> f64| Series::of(&runs, quantity);
    let rate = |count: usize, seconds: fn(&Run) -> f64| {
        Series::of(&runs, |run| count as f64 / seconds(run))
    };
    let lookups = LOOKUP_TURNS as usize * LOOKUPS_PER_TURN;

    report.section(format!("{lot_files} files of {FILE_BYTES} bytes"));
    let small_ingest = rate(lot_files, |run| run.small.lot_seconds[0]);
    let small_lookups = rate(lookups, |run| run.small.lookup_seconds);
    report.figure("ingest, files/s", &small_ingest);
    report.figure("lookups/s", &small_lookups);
    report.figure("first open, s", &of(|run| run.small.first_open_seconds));
    report.figure("next open, s", &of(|run| run.small.next_open_seconds));
    report.figure("namenode's anonymous memory, MiB", &of(|run| run.small.namenode_mib));

    report.section(format!("{} files of {FILE_BYTES} bytes", LOTS * lot_files));
    let flat = rate(lot_files, |run| run.large.lot_seconds[FLAT_LOT]);
    report.figure("ingest into the large directory, files/s", &flat);
    let later_half = |run: &Run| -> f64 { run.large.lot_seconds[LOTS / 2..].iter().sum() };
    let ingest = rate(lot_files * LOTS / 2, later_half);
    report.figure("ingest of the later half, files/s", &ingest);
    report.target("times slower", &small_ingest.over(&ingest), AtMost(1.5));
    let lookups = rate(lookups, |run| run.large.lookup_seconds);
    report.figure("lookups/s", &lookups);
    report.target("times slower", &small_lookups.over(&lookups), AtMost(1.5));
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
