//! Small files that arrive together share piles, a block and a commit.
//!
//! This is group commit, with a [queue](super::queues) for each dataset. A file is acknowledged only
//! when its batch is committed.

use std::sync::Arc;

use phdfs_client::{Client, ErrorKind, WriteOptions, Writer, internal::GatewayFile};
use phdfs_common::{
    ids::PileId,
    path::{Label, split_name},
    wire::namenode::Describe,
};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::queues::Queues;

/// Up to this size, a file is gathered in memory and shares a block with others.
pub(crate) const MAX_SMALL_FILE_BYTES: usize = 1 << 20;

pub(crate) struct SmallFile {
    pub header: GatewayFile,
    pub contents: Vec<u8>,
    /// Counts the contents against the gateway's limit, even if their request is gone.
    pub _permits: Vec<OwnedSemaphorePermit>,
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

/// What a write to a dataset that is missing does.
#[derive(Clone, Copy)]
pub(crate) enum IfMissing {
    Create,
    Fail,
}

pub(crate) struct Batches {
    client: Client,
    if_missing: IfMissing,
    queues: Queues<Label, QueuedFile>,
}

impl Batches {
    pub fn new(client: Client, if_missing: IfMissing) -> Arc<Self> {
        Arc::new(Self { client, if_missing, queues: Queues::new() })
    }

    pub async fn store(self: &Arc<Self>, dataset: &Label, file: Arc<SmallFile>) -> Outcome {
        let (done, outcome) = oneshot::channel();
        if self.queues.push(dataset, QueuedFile { file, done }) {
            tokio::spawn(self.clone().drain(dataset.clone()));
        }
        outcome.await.unwrap_or(Ok(Verdict::Unknown))
    }

    /// A writer for `batch`, which takes in the files that arrive while that is being started.
    async fn start(
        &self,
        dataset: &Label,
        batch: &mut Vec<QueuedFile>,
    ) -> phdfs_client::Result<Writer> {
        let options = WriteOptions::default();
        if let IfMissing::Create = self.if_missing {
            let writer = self.client.writer(&format!("/{dataset}"), options).await?;
            batch.extend(self.queues.latecomers(dataset));
            return Ok(writer);
        }
        let describe = Describe { dataset: dataset.clone() };
        let found = self.client.connection().namenodes.call(describe).await?;
        batch.extend(self.queues.latecomers(dataset));
        let mut summary = format!("S3 put /{dataset}/{}", batch[0].file.header.path.as_str());
        if batch.len() > 1 {
            summary += &format!(" and {} more", batch.len() - 1);
        }
        Ok(self
            .client
            .as_command(&summary)
            .writer_to(found.record, &options.compress(found.compresses)))
    }

    async fn drain(self: Arc<Self>, dataset: Label) {
        let mut next_pile = PileId::random();
        while let Some(mut batch) = self.queues.next_batch(&dataset) {
            let outcomes = match self.start(&dataset, &mut batch).await {
                Ok(writer) => {
                    batch.sort_by(|a, b| a.file.header.path.cmp(&b.file.header.path));
                    write(writer, &batch, &mut next_pile).await
                }
                Err(error) => batch.iter().map(|_| Err(error.clone())).collect(),
            };
            for (queued, outcome) in batch.into_iter().zip(outcomes) {
                let _ = queued.done.send(outcome);
            }
        }
    }
}

/// Gives the outcome of each file of the batch.
async fn write(mut writer: Writer, batch: &[QueuedFile], next_pile: &mut PileId) -> Vec<Outcome> {
    writer.follow(*next_pile);
    writer.track_each_file();
    let (mut last_dir, mut added) = ("", Vec::new());
    for QueuedFile { file, .. } in batch {
        let (dir, _) = split_name(file.header.path.as_str());
        if std::mem::replace(&mut last_dir, dir) != dir {
            writer.start_group();
        }
        // After a failure, nothing more is committed.
        added.push(writer.add_for_gateway(file.header.clone(), &file.contents).await);
    }
    let (mut committed, next) = writer.finish_each().await;
    *next_pile = next;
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
