//! What a datanode tells each namenode, and what the leader tells it to do.

use serde::{Deserialize, Serialize};

use super::{Peer, namenode::NamenodeStatus, stripes::StripeSources};
use crate::{
    ids::{BlockId, DatasetId, PileId},
    path::Label,
    stored::{Authority, Shard},
};

/// A sign of life that carries the block report.
///
/// A session starts with every block as `added`, over as many heartbeats as that takes, and goes
/// on with changes. A namenode that misses one asks for a new session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    pub peer: Peer,
    pub rack: String,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    pub load: Load,
    pub session: u64,
    /// Counts from 0 within the session.
    pub sequence: u64,
    pub events: Vec<(BlockId, BlockEvent)>,
    /// No events are left waiting.
    pub is_complete: bool,
}

/// What a datanode has served since it started, and whether it wants more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub is_stopping: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BlockEvent {
    Added,
    Removed,
    /// An [`Order::Verify`] found every byte sound.
    Verified,
    /// It stays so until it is `Repaired` or `Removed`.
    Damaged,
    Repaired,
    /// An [`Order::Repair`] took all that is sound from the other replicas, and damage remains.
    Salvaged,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HeartbeatReply {
    StartNewSession,
    Noted {
        next_in_ms: u64,
        authority: Authority,
        orders: Vec<Order>,
        group: GroupNews,
        /// All datanodes, if they have changed since the last reply.
        datanodes: Option<Vec<Peer>>,
    },
}

/// Lets a datanode find the namenodes that its config does not name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupNews {
    /// The id of the namenode that answers.
    pub from: u64,
    /// Only the leader gives them.
    pub members: Option<Vec<NamenodeStatus>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Move the block to the trash.
    Delete(BlockId),
    /// Check the block and send it down this pipeline.
    Copy { block: BlockId, to: Vec<Peer> },
    /// Read the whole block and check it. A member of a stripe must also be the shard that was coded.
    Verify(BlockId, Option<Shard>),
    /// Rebuild the damaged replica, or make a new one, with what is sound in those of `from`,
    /// and in its stripe.
    Repair { block: BlockId, from: Vec<Peer>, description: BlockDescription },
}

/// What the namenode knows of a block: enough to replace a header or directory that no replica has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockDescription {
    pub dataset: DatasetId,
    pub dataset_name: Label,
    /// The piles that have not been freed, in the order in which they lie in the block.
    pub piles: Vec<PileId>,
    /// The file bytes in all its piles, including the freed ones.
    pub data_bytes: u64,
    pub stripe: Option<Box<StripeSources>>,
}
