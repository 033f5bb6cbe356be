//! Small files that arrive together share piles, a block and a commit.
//!
//! This is group commit. Each dataset has a *lane* with one batch in progress, and the files that
//! arrive meanwhile make up the next. So nobody waits for a timer, and batches grow with the load.
//! A file is acknowledged only when its batch is committed.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use phdfs_client::{Client, ErrorKind, WriteOptions, Writer};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{
    create::Target,
    exception::{Exception, Result},
    path::{split, split_dataset},
    status::find,
};

pub(super) struct SmallFile {
    pub target: Target,
    pub contents: Vec<u8>,
    /// Counts the contents against the gateway's limit, even if their request is gone.
    pub _permit: OwnedSemaphorePermit,
}

pub(super) enum Verdict {
    Stored,
    /// Storing the file alone will tell why.
    Refused,
}

/// Whether the batch stored every one of its files.
type Outcome = phdfs_client::Result<bool>;

struct Waiting {
    file: Arc<SmallFile>,
    mtime: SystemTime,
    done: oneshot::Sender<Outcome>,
}

/// A dataset, and whether files are overwritten.
type Lane = (String, bool);

pub(super) struct Batches {
    client: Client,
    /// A lane is here while its task runs.
    lanes: Mutex<HashMap<Lane, Vec<Waiting>>>,
    last_mtime: Mutex<SystemTime>,
}

impl Batches {
    pub fn new(client: Client) -> Self {
        Self { client, lanes: Mutex::default(), last_mtime: Mutex::new(SystemTime::UNIX_EPOCH) }
    }

    pub async fn store(self: &Arc<Self>, file: Arc<SmallFile>) -> Result<Verdict> {
        let ((done, outcome), mtime) = (oneshot::channel(), self.unique_mtime());
        let Target { path, overwrite, .. } = &file.target;
        let waiting = Waiting { file: file.clone(), mtime, done };
        match self.lanes.lock().entry((split_dataset(path).0.into(), *overwrite)) {
            Entry::Occupied(lane) => lane.into_mut().push(waiting),
            Entry::Vacant(lane) => {
                tokio::spawn(self.clone().drain(lane.key().clone()));
                lane.insert(vec![waiting]);
            }
        }
        let stopping = |_| Exception::Retriable("the gateway is stopping".into());
        // A batch's report counts the files that it stored. If some are missing, the mtime tells
        // whether the one at this path is this request's.
        let is_stored = outcome.await.map_err(stopping)??
            || find(&self.client, path).await?.is_some_and(|entry| entry.mtime == mtime);
        Ok(if is_stored { Verdict::Stored } else { Verdict::Refused })
    }

    fn unique_mtime(&self) -> SystemTime {
        let mut last = self.last_mtime.lock();
        *last = SystemTime::now().max(*last + Duration::from_nanos(1));
        *last
    }

    async fn drain(self: Arc<Self>, lane: Lane) {
        loop {
            let writer =
                self.client.writer(&lane.0, WriteOptions::default().overwrite(lane.1)).await;
            let mut batch =
                self.lanes.lock().get_mut(&lane).map(std::mem::take).unwrap_or_default();
            batch.sort_by(|a, b| a.file.target.path.cmp(&b.file.target.path));
            let outcome = async { write(writer?, &batch).await }.await;
            for waiting in batch {
                let _ = waiting.done.send(outcome.clone());
            }
            let mut lanes = self.lanes.lock();
            if lanes.get(&lane).is_none_or(Vec::is_empty) {
                lanes.remove(&lane);
                return;
            }
        }
    }
}

async fn write(mut writer: Writer, batch: &[Waiting]) -> Outcome {
    let mut last_dir = "";
    for Waiting { file, mtime, .. } in batch {
        let Target { path, metadata, .. } = &file.target;
        let (dir, _) = split(path);
        if std::mem::replace(&mut last_dir, dir) != dir {
            writer.start_group();
        }
        // A bad path fails only its own file. Any other failure comes again from `finish`.
        let _ =
            writer.add_with(split_dataset(path).1, metadata.mtime(*mtime), &file.contents).await;
    }
    match writer.finish().await {
        // Some of the files may fit by themselves.
        Err(error) if error.kind() == ErrorKind::QuotaExceeded => Ok(false),
        outcome => Ok(outcome?.files == batch.len() as u64),
    }
}
