//! A writer's dealings with the cluster: its lease, and storing and committing one block.

use std::{
    collections::{HashMap, HashSet},
    sync::Once,
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use phdfs_common::{
    format::BlockHeader,
    ids::{BlockId, LeaseId, NodeId},
    limits::MAX_BLOCK_BYTES,
    path::{InnerPath, StorePath},
    stored::{Change, Commit, DatasetRecord, FileRecord, Node, StoredBlock},
    transport::Upload,
    wire::{
        Refusal,
        change::{Allocated, Committed, Outcome, min_replicas},
        namenode::Status,
    },
};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    destination::{CommitTurn, OnStored, Sent},
    packer::PackedBlock,
};
use crate::{
    Error, ErrorKind, Result, cluster::present, connection::Connection, error::Detail, retry::Retry,
};

/// How long a datanode that failed this writer is left out of its pipelines.
const AVOID_FOR: Duration = Duration::from_secs(30);

pub(super) struct Session {
    pub connection: Connection,
    pub dataset: DatasetRecord,
    /// Commit nothing until every replica is on disk, as a relocation must.
    needs_all_replicas: bool,
    lease: LeaseId,
    /// Present while the lease is held.
    renewal: tokio::sync::Mutex<Option<AbortOnDropHandle<()>>>,
    avoided: Mutex<HashMap<NodeId, Instant>>,
    warned: Once,
}

fn lacks_datanodes(error: &Error) -> bool {
    matches!(error.refusal(), Some(Refusal::TooFewDatanodes { .. } | Refusal::DatanodesFull { .. }))
}

impl Session {
    pub fn new(connection: Connection, dataset: DatasetRecord, needs_all_replicas: bool) -> Self {
        let (renewal, avoided) = Default::default();
        Self {
            connection,
            dataset,
            needs_all_replicas,
            lease: LeaseId::random(),
            renewal,
            avoided,
            warned: Once::new(),
        }
    }

    /// Stores a block, and commits it once the one before it has been.
    pub async fn write(
        &self,
        block: PackedBlock,
        sent: &[Sent],
        on_stored: OnStored,
        turn: CommitTurn,
    ) -> Result<Committed> {
        let PackedBlock { piles, mut bytes, tail, files, dirs, .. } = block;
        let mut stored = None;
        if !piles.is_empty() {
            bytes.push(tail.finish());
            let (id, replicas) = self.store(&bytes).await?;
            let (lease, ends_lease) = (self.lease, turn.is_last);
            stored = Some(StoredBlock { id, lease, ends_lease, piles, replicas });
        }
        let _ = on_stored.send(bytes);
        let ends_lease = turn.is_last && stored.is_some();
        let commit = Commit { dataset: self.dataset.current.dataset, block: stored, dirs, files };
        let commit = self.connection.change(&self.dataset.name, Change::Commit(commit));
        let Outcome::Committed(mut committed) = turn.take(commit).await? else {
            return Err(Detail::Unexpected.into());
        };
        if ends_lease {
            self.renewal.lock().await.take();
        }
        self.recheck_conflicts(sent, &mut committed).await?;
        Ok(committed)
    }

    /// The namenode cannot compare a file with a stored one that has no hash, and refuses it as
    /// different. This reads such stored files, and counts those that match as already stored.
    async fn recheck_conflicts(&self, sent: &[Sent], committed: &mut Committed) -> Result<()> {
        let (mut positions, mut paths) = (Vec::new(), Vec::new());
        for (position, refusal) in &committed.refused_files {
            if let Refusal::Differs(path) = refusal {
                let &(size, hash) = sent.get(*position as usize).ok_or(Detail::Unexpected)?;
                positions.push((*position, size, hash));
                paths.push(path.parse::<StorePath>()?.inner);
            }
        }
        let tree = self.dataset.name.clone().into();
        let is_comparable = |at: usize, stored: &FileRecord| stored.size == positions[at].1;
        // The commit has happened, so a failure here only leaves the refusals as they are.
        let stored = self.connection.look_up_with_hashes(&tree, &paths, is_comparable).await;
        let mut same = HashSet::new();
        for (&(position, _, hash), stored) in positions.iter().zip(stored.unwrap_or_default()) {
            if matches!(stored, Some(Node::File(file)) if file.hash() == hash) {
                same.insert(position);
            }
        }
        committed.refused_files.retain(|(position, _)| !same.contains(position));
        committed.already_stored.extend(same);
        Ok(())
    }

    /// Removes a new dataset that is still empty, if `error` says that its replication cannot be
    /// had. It would refuse the next attempt with a lower one. After any other error it stays, since
    /// other writers may be filling it.
    pub async fn remove_new_dataset(&self, error: &Error) {
        if lacks_datanodes(error) {
            let name = &self.dataset.name;
            let path = StorePath { tree: name.clone().into(), inner: InnerPath::default() };
            let _ = self.connection.change(name, Change::RemoveDir { path }).await;
        }
    }

    /// Gets the block onto enough datanodes. Each attempt has a new block id, so that the replicas
    /// of a failed one can never be taken for the real thing.
    async fn store(&self, bytes: &[Bytes]) -> Result<(BlockId, Vec<NodeId>)> {
        let mut retry = Retry::new(self.connection.config.timeout);
        let mut failure = None;
        loop {
            let error = match self.allocate().await {
                Ok(allocated) => match self.upload(&allocated, bytes).await {
                    Ok(replicas) => return Ok((allocated.block, replicas)),
                    Err(error) => {
                        if error.is_after_wait() {
                            retry.forgive();
                        }
                        failure.insert(error).clone()
                    }
                },
                Err(error) if lacks_datanodes(&error) => {
                    self.avoided.lock().clear();
                    // What the datanodes said tells more than that there are too few of them.
                    failure.clone().unwrap_or(error)
                }
                Err(error) => return Err(error),
            };
            if !retry.again(&error).await {
                return Err(error);
            }
        }
    }

    async fn allocate(&self) -> Result<Allocated> {
        let mut renewal = self.renewal.lock().await;
        self.avoided.lock().retain(|_, since| since.elapsed() < AVOID_FOR);
        let change = Change::Allocate {
            dataset: self.dataset.current.dataset,
            lease: self.lease,
            starts_lease: renewal.is_none(),
            avoid: self.avoided.lock().keys().copied().collect(),
        };
        let namenodes = &self.connection.namenodes;
        let Outcome::Allocated(allocated) = namenodes.submit(change).await? else {
            return Err(Detail::Unexpected.into());
        };
        let renew = Change::RenewLease(self.lease);
        renewal.get_or_insert_with(|| namenodes.keep_renewing(renew, allocated.renew_every_ms));
        Ok(allocated)
    }

    async fn upload(&self, allocated: &Allocated, bytes: &[Bytes]) -> Result<Vec<NodeId>> {
        let Allocated { block, replication, ref pipeline, .. } = *allocated;
        let needed = if self.needs_all_replicas { replication } else { min_replicas(replication) };
        if pipeline.len() < needed.into() {
            let usable = pipeline.len() as u8;
            return Err(match self.full_datanodes().await.len() as u64 {
                0 => Refusal::TooFewDatanodes { needed, usable }.into(),
                full => Refusal::DatanodesFull { needed, usable, full }.into(),
            });
        }
        let header = BlockHeader {
            format: BlockHeader::FORMAT,
            cluster: self.connection.cluster,
            dataset: self.dataset.current.dataset,
            dataset_name: self.dataset.name.clone(),
            block,
        };
        if let Some(grant) = allocated.grant.clone() {
            // If the datanode is down, the upload fails too, and the next attempt avoids it.
            match present(&self.connection.dialer, &pipeline[0], grant).await {
                Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error),
                _ => {}
            }
        }
        let mut upload = Upload::start(&self.connection.dialer, block, pipeline).await;
        upload.send(header.encode()).await;
        for part in bytes {
            upload.send(part.clone()).await;
        }
        upload.end().await;
        let written = upload.written().await;

        let failed = written.failed.iter();
        self.avoided.lock().extend(failed.clone().map(|(peer, _)| (peer.node, Instant::now())));
        let causes: Vec<_> =
            failed.map(|(peer, cause)| format!("{}: {cause}", peer.address)).collect();
        let (stored, causes) = (written.stored.len(), causes.join("; "));
        if stored < needed.into() {
            return Err(Detail::Unreplicated {
                stored,
                needed,
                causes,
                was_busy: written.was_busy,
            }
            .into());
        }
        if stored < replication.into() && !self.warned.is_completed() {
            let causes = match causes.is_empty() {
                true => match &self.full_datanodes().await[..] {
                    [] if !self.avoided.lock().is_empty() => {
                        "a datanode was busy, or failed, at an earlier attempt".to_owned()
                    }
                    [] => "too few datanodes are live and have a working disk".to_owned(),
                    full => format!("the disks of {} are full", full.join(", ")),
                },
                false => causes,
            };
            self.warned.call_once(|| {
                let dataset = &self.dataset.name;
                tracing::warn!("new blocks of /{dataset} have {stored} of {replication} replicas for now: {causes}");
            });
        }
        Ok(written.stored)
    }

    /// The names of the datanodes that would take blocks if they had room. It only serves to word a
    /// message, so there are none if the namenode does not tell.
    async fn full_datanodes(&self) -> Vec<String> {
        let status = self.connection.namenodes.call(Status).await;
        let datanodes = status.into_iter().flat_map(|status| status.datanodes);
        let in_use = datanodes.filter(|node| node.is_live && node.blocks_to_leave.is_none());
        let full =
            in_use.filter(|node| node.capacity_bytes > 0 && node.free_bytes < MAX_BLOCK_BYTES);
        full.map(|node| node.name).collect()
    }

    /// Ends the lease, unless the last commit did.
    pub async fn end(&self) {
        if self.renewal.lock().await.take().is_some() {
            // If this fails the lease runs out by itself, and what was committed is safe.
            let _ = self.connection.namenodes.submit(Change::EndLease(self.lease)).await;
        }
    }
}
