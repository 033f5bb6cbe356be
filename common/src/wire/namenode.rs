//! Requests to a namenode, each paired with the type of its reply.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Peer, Rows,
    about::{About, NodeInfo},
    access::{AsUser, FindAccessKeys, GrantRead, Granted, ListUsers, WhoAmI},
    change::Outcome,
    heartbeat::{Heartbeat, HeartbeatReply},
    history::{
        Changes, Deleted, ListDeleted, ListUploads, Log, LogLine, Note, Unfinished, Uploads,
    },
    job::{Assignment, NextJob},
    manifest::{ChangedRanges, FindKeepers, Keepers},
    revocation::{ListRevocations, RevocationUpdate, SyncRevocations},
    slots::{
        Accelerators, Duties, FoundOrigins, KeepSlots, ListSlots, Origins, PileLoad, SlotPiles,
        SlotRoute,
    },
    stripes::{MeasureRedundancy, Redundancy, StripeRoute},
};
use crate::{
    ids::{BlockId, ClusterId, DatasetId, PileId, RequestId},
    path::{InnerPath, Label, Tree},
    stored::{
        AccessKeyRecord, Cause, Change, DatasetRecord, FilePiece, Node, Revocation, SnapshotRecord,
        UserRecord,
    },
};

/// A request whose reply has a known type.
pub trait Call: Into<Request> {
    type Reply: Serialize + DeserializeOwned + Send + Sync + 'static;
}

macro_rules! calls {
    ($($call:ident -> $reply:ty,)*) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub enum Request {
            $($call($call),)*
        }

        $(
            impl From<$call> for Request {
                fn from(call: $call) -> Self {
                    Self::$call(call)
                }
            }

            impl Call for $call {
                type Reply = $reply;
            }
        )*
    };
}

calls! {
    Submit -> Outcome,
    Lookup -> Vec<Option<Node>>,
    Walk -> Rows,
    Members -> PileMembers,
    Locate -> Vec<BlockLocation>,
    ListDatasets -> Page<DatasetRecord>,
    Describe -> Description,
    Status -> ClusterStatus,
    Check -> Health,
    Heartbeat -> HeartbeatReply,
    Consensus -> Bytes,
    Inspect -> Vec<BlockContents>,
    Backup -> Bytes,
    Strays -> Page<BlockLocation>,
    NextJob -> Assignment,
    Regroup -> bool,
    Rebalance -> u64,
    AsUser -> (),
    WhoAmI -> String,
    ListUsers -> Page<UserRecord>,
    GrantRead -> Granted,
    ListSlots -> Accelerators,
    KeepSlots -> Duties,
    SlotPiles -> Page<PileLoad>,
    Origins -> FoundOrigins,
    ListRevocations -> Vec<Revocation>,
    SyncRevocations -> RevocationUpdate,
    Log -> Page<LogLine>,
    Changes -> Option<Page<Note>>,
    ListDeleted -> Vec<Deleted>,
    ListUploads -> Uploads,
    FindAccessKeys -> Vec<AccessKeyRecord>,
    ListBlocks -> Page<BlockLocation>,
    FindKeepers -> Keepers,
    ChangedRanges -> Option<Vec<(String, String)>>,
    MeasureRedundancy -> Vec<Redundancy>,
    FindHolders -> Vec<BlockLocation>,
    About -> NodeInfo,
}

/// Part of a listing. To go on, ask for what comes after its last row.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page<T> {
    pub rows: Vec<T>,
    pub is_last: bool,
}

/// Asks for a change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Submit {
    pub id: RequestId,
    pub change: Change,
    /// Without one, the change is a command of its own.
    pub cause: Option<Cause>,
}

/// Which state of which dataset to read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    Named(Tree),
    /// A version that is pinned.
    Pinned {
        dataset: DatasetId,
        version: u64,
    },
    /// A version that is pinned or is still the current one, if it has this stamp.
    Stamped {
        dataset: DatasetId,
        version: u64,
        stamp: u64,
    },
    /// What the listing of an outside source has made of the dataset so far.
    Draft(DatasetId),
    /// What an operation has staged.
    Stage {
        dataset: DatasetId,
        operation: u64,
    },
}

/// Finds what each path names. To bound its size, the reply may cover only the first paths.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lookup {
    pub scope: Scope,
    pub paths: Vec<InnerPath>,
}

/// Lists a directory, in bytewise order of paths relative to it. Those of directories end in `/`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Walk {
    pub scope: Scope,
    pub dir: InnerPath,
    pub recursive: bool,
    /// Empty at the start.
    pub after: String,
    /// The last path that is wanted, unless all are.
    pub until: Option<String>,
    pub max_rows: u32,
    /// Asks for a [`ReadLease`] that covers the rows.
    pub wants_lease: bool,
}

/// Asks what else is in a pile: the current, whole files among some of its entries. With no
/// entries, it only renews the read lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Members {
    pub tree: Tree,
    pub pile: PileId,
    pub entries: Range<u32>,
    pub wants_lease: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PileMembers {
    /// Paths below the dataset, in entry order.
    pub files: Vec<(String, FilePiece)>,
    /// The number of entries in the whole pile.
    pub entries: u32,
    /// The pile that was written next, if it is still there.
    pub next: Option<PileId>,
    /// Covers `files`. There is none while the dataset is being changed.
    pub lease: Option<ReadLease>,
}

/// A promise that no path of a dataset stops naming the bytes that it names now.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReadLease {
    /// The lease also covers the paths that came with earlier leases of the same generation.
    pub generation: u64,
    /// From when the request was sent.
    pub lasts: Duration,
}

/// Finds the blocks of these piles. Piles that have been freed are left out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Locate {
    pub piles: Vec<PileId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockLocation {
    pub block: BlockId,
    /// All of the block's piles, asked for or not.
    pub piles: Vec<PileId>,
    pub replicas: Vec<Peer>,
    pub slot: Option<SlotRoute>,
    pub stripe: Option<StripeRoute>,
}

/// Describes the blocks of these piles, each once, in the order in which the piles reach them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inspect {
    pub piles: Vec<PileId>,
}

impl Inspect {
    /// Each may bring a block of the most piles, and the reply must fit in a frame.
    pub const MAX_PILES: usize = 256;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockContents {
    /// The file bytes that it was written with. They take space until all of it is freed.
    pub data_bytes: u64,
    /// Its piles that have not been freed, in order.
    pub piles: Vec<PileFacts>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PileFacts {
    pub id: PileId,
    pub entries: u32,
    /// The pile that was written next. It may be gone.
    pub next: PileId,
    /// Undo, or a snapshot, pin or backup, keeps files in it that are no longer live.
    pub is_held: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListDatasets {
    pub after: Option<Label>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Describe {
    pub dataset: Label,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub record: DatasetRecord,
    pub snapshots: Vec<SnapshotRecord>,
    pub pins: u64,
    /// The URL of its outside source.
    pub source: Option<String>,
    /// Its writers are to compress.
    pub compresses: bool,
    /// How long a change can be undone.
    pub undo: Duration,
    /// This version and all later ones can be opened.
    pub kept_from: u64,
    /// The first few.
    pub unfinished: Vec<Unfinished>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterStatus {
    pub cluster: ClusterId,
    pub leader: String,
    pub namenodes: Vec<NamenodeStatus>,
    pub datanodes: Vec<DatanodeStatus>,
    pub blocks: u64,
    pub piles: u64,
    /// It was restored from a backup, and deletes nothing until it is reconciled.
    pub is_restored: bool,
    /// See [`Health::lacks_files`].
    pub lacks_files: bool,
    /// Datanodes hold blocks that nothing accounts for.
    pub has_strays: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamenodeStatus {
    pub id: u64,
    pub address: String,
    /// Otherwise it is still copying the state, and counts for no majority.
    pub is_voter: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatanodeStatus {
    pub peer: Peer,
    pub name: String,
    pub rack: String,
    pub is_live: bool,
    pub blocks: u64,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    /// If it is being decommissioned, its blocks that still lack replicas elsewhere.
    pub blocks_to_leave: Option<u64>,
}

/// Takes the next step towards a change of the group. The reply says whether it is complete.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Regroup {
    Add { id: u64, address: String },
    Remove { id: u64 },
}

/// Starts a few more moves from full datanodes to empty ones. The reply is the bytes that are
/// still to move.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rebalance {
    /// How far a datanode may be from its share.
    pub tolerance_percent: u8,
}

/// Counts the replicas of a dataset's blocks, or of all blocks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub dataset: Option<Label>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    pub blocks: u64,
    /// Blocks with too few replicas, which can be copied or rebuilt.
    pub under_replicated: u64,
    /// Blocks with no replica on a live datanode, which no stripe can rebuild either.
    pub missing: u64,
    /// The worst of those blocks.
    pub problems: Vec<BlockProblem>,
    /// The namespace was lost or restored, and datanodes hold files that no finished recovery has
    /// put back in it. This and what follows are given only for the whole cluster.
    pub lacks_files: bool,
    /// The first few of the blocks that datanodes hold and nothing accounts for.
    pub unknown_blocks: Vec<BlockId>,
    /// So nothing can tell whether the namespace is whole.
    pub has_no_live_datanode: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockProblem {
    pub block: BlockId,
    pub dataset: Label,
    /// Those on live datanodes that are not known to be damaged.
    pub replicas: u8,
    pub damaged: u8,
    pub wanted: u8,
    /// Its stripe has enough other members to rebuild it.
    pub can_be_rebuilt: bool,
}

/// A message between namenodes. Only they know what is inside.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Consensus(pub Bytes);

/// Keeps every version there is for a time, and is answered again and again: with each part of a
/// backup, the last of which is empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backup {
    pub keep_ms: u64,
}

/// Lists the blocks of a dataset, or all blocks, in order of id. They come without their piles.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListBlocks {
    pub dataset: Option<Label>,
    pub after: Option<BlockId>,
}

/// Lists, in order of id and without their piles, the blocks that a recovery has to look at.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Strays {
    pub after: Option<BlockId>,
}

/// Finds the datanodes that have reported these blocks, whether or not the state knows them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FindHolders(pub Vec<BlockId>);
