//! What a client process does in its turn.

use std::{
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use phdfs_client::{Client, Dataset, Epoch, PutOptions, RepileOptions, WriteOptions};
use serde::{Deserialize, Serialize};
use tokio::runtime::Builder;

use crate::{
    job::Measured,
    machine::Clock,
    process,
    report::Series,
    workload::{Checker, Workload},
};

/// After this many bytes, a slow reader pauses for this long.
const SLOW_READER_STEP: (usize, Duration) = (8 << 20, Duration::from_millis(15));

/// What a client does with a dataset. Its time includes making connections.
#[derive(Serialize, Deserialize)]
pub enum Task {
    Put,
    Open,
    Repile {
        trace: PathBuf,
    },
    /// Timed from when the dataset is open.
    Epoch {
        shuffle: String,
        number: u64,
        /// The reader dawdles, so that the prefetcher fills its budget.
        is_slow: bool,
    },
    /// An epoch in `piles` order with a budget of one file, so that nothing is fetched ahead.
    EpochWithoutPrefetch {
        number: u64,
    },
    /// Epochs in `global` order from `start`, of which what arrives between two moments counts.
    Compete {
        seed: u64,
        start: SystemTime,
        from: SystemTime,
        until: SystemTime,
    },
    /// Each reader reads its list of files one `read(path)` at a time, all on one client.
    ReadByPath {
        readers: Vec<Vec<usize>>,
        cache_bytes: Option<u64>,
    },
    /// Times each read: `Dataset::read` if the dataset is to be open, and otherwise `Client::read`.
    ReadOneByOne {
        files: Vec<usize>,
        is_open: bool,
        /// The reader waits on one thread while others do the work, as with the blocking client.
        is_threaded: bool,
    },
}

impl Task {
    pub fn epoch(shuffle: &str, number: u64) -> Self {
        Self::Epoch { shuffle: shuffle.into(), number, is_slow: false }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub(super) cluster_dir: PathBuf,
    pub(super) dataset: String,
    pub(super) workload: Workload,
    pub(super) task: Task,
}

struct Turn<'a> {
    client: Client,
    dataset: &'a str,
    workload: &'a Workload,
    checker: Checker,
}

impl Job {
    pub fn perform(self) -> Result<Measured> {
        let mut runtime = match self.task {
            Task::ReadOneByOne { is_threaded: false, .. } => Builder::new_current_thread(),
            _ => Builder::new_multi_thread(),
        };
        runtime.enable_all().build()?.block_on(self.run())
    }

    async fn run(self) -> Result<Measured> {
        let Self { cluster_dir, dataset, workload, task } = &self;
        let config = super::config(cluster_dir)?;
        let config = match *task {
            Task::ReadByPath { cache_bytes: Some(bytes), .. } => config.guess_cache_size(bytes),
            Task::EpochWithoutPrefetch { .. } => config.memory_budget(workload.file_bytes as u64),
            _ => config,
        };
        let (checker, clock) = (workload.checker()?, Clock::start()?);
        let turn = Turn { client: Client::connect(config).await?, dataset, workload, checker };
        let (client, open) = (&turn.client, turn.client.open(dataset));
        match task {
            Task::Put => {
                let options = PutOptions::default().write(WriteOptions::default().replication(1));
                let report = client.put(workload.tree(), dataset, options).await?.into_result()?;
                ensure!(report.bytes == workload.bytes(), "put stored {} bytes", report.bytes);
                turn.finish(clock.stop(workload.files(), report.bytes)?)
            }
            Task::Repile { trace } => {
                let repiled = client.repile(dataset, RepileOptions::default().trace(trace));
                turn.finish(clock.stop(repiled.await?.into_result()?.files as usize, 0)?)
            }
            Task::Open => turn.finish(clock.stop(open.await?.len(), 0)?),
            Task::Epoch { shuffle, number, is_slow } => {
                let epoch = Epoch::new(*number).shuffle(shuffle.parse()?);
                let (dataset, open_seconds) = (open.await?, clock.seconds());
                Ok(Measured { open_seconds, ..turn.epoch(&dataset, &epoch, *is_slow).await? })
            }
            Task::EpochWithoutPrefetch { number } => {
                let epoch = Epoch::new(*number).shuffle("piles".parse()?);
                turn.epoch(&open.await?, &epoch, false).await
            }
            Task::Compete { seed, start, from, until } => {
                let (dataset, wait) = (open.await?, start.duration_since(SystemTime::now()));
                tokio::time::sleep(wait.context("a reader was not ready in time")?).await;
                turn.compete(&dataset, *seed, *from, *until).await
            }
            Task::ReadByPath { readers, .. } => turn.by_path(readers, clock).await,
            Task::ReadOneByOne { files, is_open, .. } => {
                turn.one_by_one(files, if *is_open { Some(open.await?) } else { None }).await
            }
        }
    }
}

impl Turn<'_> {
    /// Called while the dataset is open, so that its manifest still counts as mapped.
    fn finish(&self, timed: Measured) -> Result<Measured> {
        let stats = self.client.stats();
        Ok(Measured {
            peak_memory_mib: process::peak_memory_mib()?,
            namenode_calls: stats.namenode_calls,
            datanode_requests: stats.datanode_requests,
            fetched_bytes: stats.fetched_bytes,
            hits: stats.hits,
            ..timed
        })
    }

    /// Checks each sample, and goes on for as long as `proceed` says so, given its size.
    async fn read(
        &self,
        dataset: &Dataset,
        epoch: &Epoch,
        mut proceed: impl FnMut(usize) -> bool,
    ) -> Result<()> {
        let mut samples = dataset.epoch(epoch)?;
        while let Some(sample) = samples.next().await.transpose()? {
            self.checker.check(Workload::number(sample.key())?, sample.data())?;
            if !proceed(sample.data().len()) {
                break;
            }
        }
        Ok(())
    }

    async fn epoch(&self, dataset: &Dataset, epoch: &Epoch, is_slow: bool) -> Result<Measured> {
        let (clock, mut since_pause) = (Clock::start()?, 0);
        let dawdle = |bytes| {
            since_pause += bytes;
            if is_slow && since_pause >= SLOW_READER_STEP.0 {
                since_pause = 0;
                // This is the main thread, and the client's tasks run on others.
                std::thread::sleep(SLOW_READER_STEP.1);
            }
            true
        };
        self.read(dataset, epoch, dawdle).await?;
        let timed = clock.stop(self.workload.files(), self.workload.bytes())?;
        self.checker.expect_each(1)?;
        self.finish(timed)
    }

    async fn compete(
        &self,
        dataset: &Dataset,
        seed: u64,
        from: SystemTime,
        until: SystemTime,
    ) -> Result<Measured> {
        let seconds = until.duration_since(from)?.as_secs_f64();
        let mut counted = Measured { seconds, ..Measured::default() };
        for number in (0..).take_while(|_| SystemTime::now() < until) {
            let count = |len| {
                let now = SystemTime::now();
                if (from..until).contains(&now) {
                    (counted.files, counted.bytes) =
                        (counted.files + 1, counted.bytes + len as u64);
                }
                now < until
            };
            self.read(dataset, &Epoch::new(number).seed(seed), count).await?;
        }
        self.finish(counted)
    }

    async fn by_path(&self, readers: &[Vec<usize>], clock: Clock) -> Result<Measured> {
        let read = async |files: &Vec<usize>| {
            let mut bytes = 0;
            for &file in files {
                let path = format!("{}/{}", self.dataset, self.workload.path(file));
                let contents = self.client.read(&path).await?;
                self.checker.check(file, &contents)?;
                bytes += contents.len() as u64;
                if readers.len() > 1 {
                    // A hit never waits, so the readers would otherwise hardly interleave.
                    tokio::task::yield_now().await;
                }
            }
            anyhow::Ok(bytes)
        };
        let bytes = try_join_all(readers.iter().map(read)).await?.into_iter().sum();
        self.finish(clock.stop(readers.iter().map(Vec::len).sum(), bytes)?)
    }

    async fn one_by_one(&self, files: &[usize], open: Option<Dataset>) -> Result<Measured> {
        let (clock, mut bytes, mut micros) = (Clock::start()?, 0, Vec::new());
        for &file in files {
            let inner = self.workload.path(file);
            let path = format!("{}/{inner}", self.dataset);
            let start = Instant::now();
            let contents = match &open {
                Some(dataset) => dataset.read(&inner).await?,
                None => self.client.read(&path).await?,
            };
            micros.push(start.elapsed().as_secs_f64() * 1e6);
            self.checker.check(file, &contents)?;
            bytes += contents.len() as u64;
        }
        let [_, median_micros, _] = Series::from_iter(micros).summary();
        self.finish(Measured { median_micros, ..clock.stop(files.len(), bytes)? })
    }
}
