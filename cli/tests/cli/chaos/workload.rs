//! The clients: writers, a deleter and readers, which put all that they do and see in the ledger.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
    time::Instant,
};

use fastrand::Rng;
use phdfs_client::{Client, Epoch, Error, ErrorKind, OpenOptions, Result, Shuffle, WriteOptions};
use phdfs_common::wire::Refusal;

use super::{
    history::Histories,
    ledger::{Ledger, Seen, Text},
    s3::S3Client,
    site::PIN_LASTS,
};

pub const DATASET: &str = "/chaos";
/// Small, so that files span piles and blocks.
const PILE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Write,
    Delete,
    ReadByPath,
    ReadEpoch,
    History,
    S3,
    Protect,
}

#[derive(Default)]
pub struct Workload {
    ledger: Mutex<Ledger>,
    pub histories: Histories,
    pub s3: S3Client,
    /// How often each task succeeded, and how often the cluster was not available for it.
    pub tally: Mutex<BTreeMap<Task, [usize; 2]>>,
}

pub fn whole(path: &str) -> String {
    format!("{DATASET}/{path}")
}

/// Has the dataset encoded in one of two ways, or replicated. Each survives the loss of two datanodes.
async fn protect(client: &Client, random: &mut Rng) -> Result<bool> {
    let done = match random.u8(..5) {
        0 => client.set_replication(DATASET, super::REPLICATION as u8).await,
        1 => client.encode(DATASET, 2, 2).await,
        _ => client.encode(DATASET, 3, 2).await,
    };
    match done {
        Err(error) if matches!(error.refusal(), Some(Refusal::TooFewForCode { .. })) => Ok(false),
        done => done.map(|()| true),
    }
}

impl Workload {
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    /// Does a task once, and says whether that succeeded.
    pub async fn perform(&self, task: Task, client: &Client, random: &mut Rng) -> bool {
        let outcome = match task {
            Task::Write => self.write(client, random).await,
            Task::Delete => self.delete(client, random).await,
            Task::ReadByPath => self.read_by_path(client, random).await,
            Task::ReadEpoch => self.read_epoch(client, random).await,
            Task::History => self.histories.play(client, random).await,
            Task::Protect => protect(client, random).await,
            Task::S3 => Ok(self.change_through_s3(random).await.is_some()),
        };
        let is_done = match outcome {
            Err(error) if error.kind() != ErrorKind::Unavailable => {
                self.ledger().violations.push(format!("{task:?} failed with {error:?}"));
                false
            }
            other => other.unwrap_or(false),
        };
        self.tally.lock().unwrap().entry(task).or_default()[usize::from(!is_done)] += 1;
        is_done
    }

    /// Stores some new files, and one in place of an old one.
    async fn write(&self, client: &Client, random: &mut Rng) -> Result<bool> {
        let options = WriteOptions::default().pile_bytes(PILE_BYTES).block_bytes(4 * PILE_BYTES);
        let mut writer =
            client.writer(DATASET, options.overwrite(true).compress(random.bool())).await?;
        let (dir, files) = (random.u64(..), random.usize(1..8));
        let mut paths: Vec<_> = (0..files).map(|file| format!("{dir:x}/{file}")).collect();
        paths.extend(self.ledger().take_settled(random));
        for path in &paths {
            let most = if random.u8(..16) == 0 { 6 * PILE_BYTES } else { PILE_BYTES / 4 };
            let text = Text { seed: random.u64(..), len: random.usize(..most) };
            self.ledger().ask(path, Some(text));
            writer.add(path, text.bytes()).await?;
        }
        writer.finish().await?.into_result()?;
        paths.iter().for_each(|path| self.ledger().acknowledge(path));
        Ok(true)
    }

    /// If a retry were applied a second time, this would be told that the file does not exist.
    async fn delete(&self, client: &Client, random: &mut Rng) -> Result<bool> {
        let Some(path) = self.ledger().take_settled(random) else { return Ok(false) };
        self.ledger().ask(&path, None);
        client.remove(&whole(&path)).await?;
        self.ledger().acknowledge(&path);
        Ok(true)
    }

    /// A read may fail while faults last, if its error names the file.
    fn unreadable(&self, path: &str, error: &Error) -> Seen {
        if !error.to_string().contains(&whole(path)) {
            self.ledger().violations.push(format!("reading {path} failed with {error:?}"));
        }
        Seen::Unreadable
    }

    async fn read_by_path(&self, client: &Client, random: &mut Rng) -> Result<bool> {
        let Some(path) = self.ledger().any_path(random) else { return Ok(false) };
        let start = self.ledger().now();
        // Unlike `read`, this is never served from what was guessed a while ago.
        let seen = match client.read_range(&whole(&path), ..).await {
            Ok(bytes) => Seen::Bytes(bytes.into()),
            Err(error) if error.kind() == ErrorKind::NotFound => Seen::Absent,
            Err(error) if error.kind() == ErrorKind::Corrupt => self.unreadable(&path, &error),
            Err(error) => return Err(error),
        };
        let mut ledger = self.ledger();
        let during = start..ledger.now();
        ledger.judge(&path, &seen, &during);
        Ok(!matches!(seen, Seen::Unreadable))
    }

    /// Succeeds if every file could be read.
    async fn read_epoch(&self, client: &Client, random: &mut Rng) -> Result<bool> {
        let (start, asked) = (self.ledger().now(), Instant::now());
        let dataset = match client.open_with(DATASET, OpenOptions::default().brief(true)).await {
            // The pin ran out before the namenodes could be reached again.
            Err(error) if error.kind() == ErrorKind::NotFound && asked.elapsed() >= PIN_LASTS => {
                return Ok(false);
            }
            opened => opened?,
        };
        let opening = start..self.ledger().now();
        let shuffle = if random.bool() { Shuffle::Global } else { Shuffle::PILES };
        let epoch = Epoch::new(random.u64(..100)).shuffle(shuffle);
        let (mut samples, mut files) = (dataset.epoch(&epoch)?, BTreeMap::new());
        for expected in dataset.order(&epoch)?.iter() {
            let path = dataset.key(expected);
            let seen = match samples.next().await {
                Some(Ok(sample)) if sample.index() == expected => {
                    Seen::Bytes(sample.data().to_vec())
                }
                Some(Err(error)) => self.unreadable(path, &error),
                other => {
                    self.ledger().violations.push(format!("an epoch gave {other:?} for {path}"));
                    return Ok(false);
                }
            };
            files.insert(path.to_owned(), seen);
        }
        let is_whole = !files.values().any(|seen| matches!(seen, Seen::Unreadable));
        self.ledger().judge_all(files, &opening);
        Ok(is_whole)
    }
}
