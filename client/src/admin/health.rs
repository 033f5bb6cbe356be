//! The state of the cluster and of its blocks.
//!
//! The types that serialize are printed as they are by `phdfs status --json` and `fsck --json`.

use phdfs_common::wire::namenode::{Check, Status};
use serde::Serialize;

use crate::{Result, connection::Connection, paths::dataset_name};

/// The cluster as its leading namenode sees it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The cluster's id.
    pub cluster: String,
    /// The leader's address.
    pub leader: String,
    /// All namenodes, by id.
    pub namenodes: Vec<NamenodeStatus>,
    /// The datanodes heard from since the leader started, by name.
    pub datanodes: Vec<DatanodeStatus>,
    /// The blocks of all datasets.
    pub blocks: u64,
    /// The piles in them.
    pub piles: u64,
    /// The namespace was restored from a backup or lost, and
    /// [`Client::recover`](crate::Client::recover) has not finished.
    pub awaits_recovery: bool,
    /// Datanodes hold blocks that the namenodes do not know, for
    /// [`Client::recover`](crate::Client::recover) to take in.
    pub has_unknown_blocks: bool,
}

/// A namenode.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NamenodeStatus {
    /// The `id` in its config.
    pub id: u64,
    /// Where it is reached.
    pub address: String,
    /// Whether it counts for a majority. A new one does not until it has copied the namespace.
    #[serde(rename = "voter")]
    pub is_voter: bool,
}

/// A datanode.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DatanodeStatus {
    /// The name in its certificate.
    pub name: String,
    /// Where it is reached.
    pub address: String,
    /// The rack in its config.
    pub rack: String,
    /// Whether its heartbeats arrive.
    #[serde(rename = "live")]
    pub is_live: bool,
    /// The replicas that it holds.
    pub blocks: u64,
    /// The size of its disks.
    pub capacity_bytes: u64,
    /// The room for more blocks on them.
    pub free_bytes: u64,
    /// If it is decommissioned, its blocks that still lack replicas elsewhere. At 0 it can go.
    pub blocks_to_copy: Option<u64>,
}

/// How many blocks lack replicas, and for `/` whether the namespace accounts for all blocks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Health {
    /// The blocks that were checked.
    pub blocks: u64,
    /// Those with too few replicas, which can be copied or rebuilt.
    pub under_replicated: u64,
    /// Those with no replica on a live datanode, which no stripe can rebuild either.
    pub missing: u64,
    /// The worst of them, up to 1,000.
    pub problems: Vec<BlockProblem>,
    /// The namespace was lost or restored, and lacks files that
    /// [`Client::recover`](crate::Client::recover) can put back.
    pub lacks_files: bool,
    /// Up to 1,000 of the blocks that datanodes hold and the namenodes do not know.
    pub unknown_blocks: Vec<String>,
    /// No datanode is up, so nothing can tell whether the namespace is whole.
    pub has_no_live_datanode: bool,
}

impl Health {
    /// Whether every block has all its replicas, and the namespace is whole.
    pub fn is_healthy(&self) -> bool {
        self.under_replicated == 0 && self.missing == 0 && self.is_namespace_whole()
    }

    /// Whether datanodes are up, and hold nothing that the namespace lacks.
    pub fn is_namespace_whole(&self) -> bool {
        !self.lacks_files && self.unknown_blocks.is_empty() && !self.has_no_live_datanode
    }
}

/// A block that lacks replicas.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BlockProblem {
    /// The block's id, which is also its file's name.
    pub block: String,
    /// The path of its dataset.
    pub dataset: String,
    /// The replicas on live datanodes that are not known to be damaged.
    pub replicas: u8,
    /// Those that are. They still serve what is sound in them.
    pub damaged: u8,
    /// The replicas that it should have.
    pub replication: u8,
    /// Whether its stripe can rebuild it, and so serves its files meanwhile.
    pub can_be_rebuilt: bool,
}

/// Describes the cluster.
pub(crate) async fn status(connection: &Connection) -> Result<ClusterStatus> {
    let status = connection.namenodes.call(Status).await?;
    let datanodes = status.datanodes.into_iter().map(|node| DatanodeStatus {
        name: node.name,
        address: node.peer.address,
        rack: node.rack,
        is_live: node.is_live,
        blocks: node.blocks,
        capacity_bytes: node.capacity_bytes,
        free_bytes: node.free_bytes,
        blocks_to_copy: node.blocks_to_leave,
    });
    let namenodes = status.namenodes.into_iter().map(|node| NamenodeStatus {
        id: node.id,
        address: node.address,
        is_voter: node.is_voter,
    });
    Ok(ClusterStatus {
        cluster: status.cluster.to_string(),
        leader: status.leader,
        namenodes: namenodes.collect(),
        datanodes: datanodes.collect(),
        blocks: status.blocks,
        piles: status.piles,
        awaits_recovery: status.is_restored || status.lacks_files,
        has_unknown_blocks: status.has_strays,
    })
}

/// Counts the replicas of one dataset's blocks, or for `/` of all blocks.
pub(crate) async fn check(connection: &Connection, dataset: &str) -> Result<Health> {
    let dataset = (dataset != "/").then(|| dataset_name(dataset)).transpose()?;
    let health = connection.namenodes.call(Check { dataset }).await?;
    let problems = health.problems.into_iter().map(|problem| BlockProblem {
        block: problem.block.to_string(),
        dataset: format!("/{}", problem.dataset),
        replicas: problem.replicas,
        damaged: problem.damaged,
        replication: problem.wanted,
        can_be_rebuilt: problem.can_be_rebuilt,
    });
    Ok(Health {
        blocks: health.blocks,
        under_replicated: health.under_replicated,
        missing: health.missing,
        problems: problems.collect(),
        lacks_files: health.lacks_files,
        unknown_blocks: health.unknown_blocks.iter().map(ToString::to_string).collect(),
        has_no_live_datanode: health.has_no_live_datanode,
    })
}
