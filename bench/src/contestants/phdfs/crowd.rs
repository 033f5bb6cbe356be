//! Many ranks and their workers in one process, each with a real client and its own connections.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use phdfs_client::{Client, Dataset};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use crate::job::Measured;

const BATCH_FILES: usize = 32;
const OPENED_AT_ONCE: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct Crowd {
    pub cluster_dir: PathBuf,
    pub dataset: String,
    pub ranks: usize,
    pub workers_per_rank: usize,
    /// Each process leaves a file here when its workers are ready, and all start once all have.
    pub meeting_dir: PathBuf,
    pub processes: usize,
    /// A worker asks for one batch after another until this has passed.
    pub lasts: Duration,
}

impl Crowd {
    /// The contents of a file, which is named by its number.
    pub fn contents(file: usize) -> [u8; 4096] {
        let mut bytes = [0; 4096];
        bytes.as_chunks_mut().0.fill(file.to_le_bytes());
        bytes
    }

    pub fn perform(self) -> Result<Measured> {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(self.run())
    }

    /// Opens the dataset, and hands it to workers as a fork does.
    async fn rank(&self) -> Result<Vec<Dataset>> {
        let config = super::config(&self.cluster_dir)?;
        let opened = Client::connect(config.clone()).await?.open(&self.dataset).await?;
        let mut datasets = vec![opened];
        for _ in 0..self.workers_per_rank {
            datasets.push(datasets[0].through(&Client::connect(config.clone()).await?));
        }
        Ok(datasets)
    }

    async fn run(self) -> Result<Measured> {
        let ranks =
            stream::iter(0..self.ranks).map(|_| self.rank()).buffer_unordered(OPENED_AT_ONCE);
        let ranks: Vec<_> = ranks.try_collect().await?;
        fs::write(self.meeting_dir.join(std::process::id().to_string()), "")?;
        let met = Instant::now();
        while fs::read_dir(&self.meeting_dir)?.count() < self.processes {
            ensure!(met.elapsed() < Duration::from_secs(300), "another process did not get ready");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let start = Instant::now();
        let workers = ranks.iter().flat_map(|rank| &rank[1..]);
        let workers: JoinSet<_> =
            workers.map(|dataset| work(dataset.clone(), start + self.lasts)).collect();
        let mut all = Measured { fewest_files: u64::MAX, ..Measured::default() };
        for one in workers.join_all().await {
            let one = one?;
            (all.files, all.failures) = (all.files + one.files, all.failures + one.failures);
            all.fewest_files = all.fewest_files.min(one.files);
            all.longest_wait_seconds = all.longest_wait_seconds.max(one.longest_wait_seconds);
        }
        all.namenode_calls = ranks.iter().flatten().map(|one| one.stats().namenode_calls).sum();
        Ok(Measured { seconds: start.elapsed().as_secs_f64(), ..all })
    }
}

/// Counts the files that come before `until`, and waits for the batch that is then under way.
async fn work(dataset: Dataset, until: Instant) -> Result<Measured> {
    let mut done = Measured::default();
    while Instant::now() < until {
        let batch: Vec<_> = (0..BATCH_FILES).map(|_| fastrand::usize(..dataset.len())).collect();
        let (asked, mut samples) = (Instant::now(), dataset.read_samples(batch));
        while let Some(sample) = samples.next().await {
            let sample = match sample {
                Ok(sample) => sample,
                Err(error) => {
                    if done.failures == 0 {
                        let left = until.saturating_duration_since(Instant::now());
                        eprintln!("after {:.0?}, with {left:.0?} left: {error}", asked.elapsed());
                    }
                    done.failures += 1;
                    continue;
                }
            };
            ensure!(
                **sample.data() == Crowd::contents(sample.key().parse()?),
                "{sample:?} differs"
            );
            done.files += u64::from(Instant::now() < until);
        }
        done.longest_wait_seconds = done.longest_wait_seconds.max(asked.elapsed().as_secs_f64());
    }
    Ok(done)
}
