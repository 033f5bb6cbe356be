//! Small files that arrive together share piles, a block and a commit.
//!
//! This is group commit. Each dataset has a queue, with one batch in progress, and the files that
//! arrive meanwhile make up the next. So nobody waits for a timer, and batches grow with the load.
//! A file is acknowledged only when its batch is committed.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use parking_lot::Mutex;
use phdfs_client::{Client, ErrorKind, Metadata, WriteOptions, Writer};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::path::{split, split_dataset};

/// Where a file goes, and how.
pub(crate) struct Target {
    pub path: String,
    pub overwrite: bool,
    pub metadata: Metadata,
}

pub(crate) struct SmallFile {
    pub target: Target,
    pub contents: Vec<u8>,
    /// Counts the contents against the gateway's limit, even if their request is gone.
    pub _permit: OwnedSemaphorePermit,
}

pub(crate) enum Verdict {
    Stored,
    /// It was left as it is, with the same contents.
    AlreadyThere,
    /// The batch was refused for its size, and the file may fit by itself.
    BatchOverQuota,
    /// The gateway is stopping, and the file may or may not be stored.
    Unknown,
}

type Outcome = phdfs_client::Result<Verdict>;

struct QueuedFile {
    file: Arc<SmallFile>,
    done: oneshot::Sender<Outcome>,
}

/// A dataset, and whether files are overwritten.
type QueueKey = (String, bool);

pub(crate) struct Batches {
    client: Client,
    /// A queue is here while its task runs.
    queues: Mutex<HashMap<QueueKey, Vec<QueuedFile>>>,
}

impl Batches {
    pub fn new(client: Client) -> Self {
        Self { client, queues: Mutex::default() }
    }

    pub async fn store(self: &Arc<Self>, file: Arc<SmallFile>) -> Outcome {
        let (done, outcome) = oneshot::channel();
        let Target { path, overwrite, .. } = &file.target;
        let queued = QueuedFile { file: file.clone(), done };
        match self.queues.lock().entry((split_dataset(path).0.into(), *overwrite)) {
            Entry::Occupied(queue) => queue.into_mut().push(queued),
            Entry::Vacant(queue) => {
                tokio::spawn(self.clone().drain(queue.key().clone()));
                queue.insert(vec![queued]);
            }
        }
        outcome.await.unwrap_or(Ok(Verdict::Unknown))
    }

    async fn drain(self: Arc<Self>, key: QueueKey) {
        loop {
            let writer = self.client.writer(&key.0, WriteOptions::default().overwrite(key.1)).await;
            let mut batch =
                self.queues.lock().get_mut(&key).map(std::mem::take).unwrap_or_default();
            batch.sort_by(|a, b| a.file.target.path.cmp(&b.file.target.path));
            let outcomes = match writer {
                Ok(writer) => write(writer, &batch).await,
                Err(error) => batch.iter().map(|_| Err(error.clone())).collect(),
            };
            for (queued, outcome) in batch.into_iter().zip(outcomes) {
                let _ = queued.done.send(outcome);
            }
            let mut queues = self.queues.lock();
            if queues.get(&key).is_none_or(Vec::is_empty) {
                queues.remove(&key);
                return;
            }
        }
    }
}

/// Gives the outcome of each file of the batch.
async fn write(mut writer: Writer, batch: &[QueuedFile]) -> Vec<Outcome> {
    writer.track_each_file();
    let (mut last_dir, mut added) = ("", Vec::new());
    for QueuedFile { file, .. } in batch {
        let Target { path, metadata, .. } = &file.target;
        let (dir, _) = split(path);
        if std::mem::replace(&mut last_dir, dir) != dir {
            writer.start_group();
        }
        // A bad path fails only its own file. After any other failure, nothing more is committed.
        added.push(writer.add_with(split_dataset(path).1, *metadata, &file.contents).await);
    }
    let mut committed = writer.finish_each().await;
    let outcome = |added: phdfs_client::Result<()>| match added.map(|()| committed.next()) {
        Ok(Some(Ok(true))) => Ok(Verdict::Stored),
        Ok(Some(Ok(false))) => Ok(Verdict::AlreadyThere),
        Ok(None) => unreachable!("every file that was added has an outcome"),
        Ok(Some(Err(error))) | Err(error) => match error.kind() {
            ErrorKind::QuotaExceeded => Ok(Verdict::BatchOverQuota),
            _ => Err(error),
        },
    };
    added.into_iter().map(outcome).collect()
}
