//! The changes to the namespace that the replicated log holds.

use serde::{Deserialize, Serialize};

use super::{
    AccessChange, Attributes, FileRecord, HistoryChange, Listing, ObjectChange, Revocation, Schema,
    SlotChange, UserChange,
};
use crate::{
    clock::Timestamp,
    ids::{BlockId, ClusterId, DatasetId, LeaseId, NodeId, PileId},
    path::{InnerPath, Label, StorePath, Tree},
};

/// A change. Unless it says otherwise, its outcome is `Outcome::Done`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Creates the dataset if it is missing. Gives `Outcome::Dataset`.
    EnsureDataset {
        name: Label,
        replication: Option<u8>,
    },
    /// With `parents`, makes missing parents and accepts a directory that exists.
    Mkdir {
        path: StorePath,
        parents: bool,
    },
    /// `to` must not exist, and its parent must.
    Rename {
        from: StorePath,
        to: StorePath,
    },
    Delete {
        path: StorePath,
        recursive: bool,
    },
    SetReplication {
        dataset: Label,
        replication: u8,
    },
    /// See [`Schema::update`].
    SetSchema {
        dataset: DatasetId,
        schema: Schema,
    },
    /// Gives `Outcome::Version`.
    CreateSnapshot {
        dataset: Label,
        name: Label,
    },
    DeleteSnapshot {
        dataset: Label,
        name: Label,
    },
    /// Pins a version. A pin that is not `resumable` ends once idle. Gives `Outcome::Version`.
    Pin {
        tree: Tree,
        version: Option<u64>,
        resumable: bool,
    },
    /// Says that the version is still being read. It works on a dataset that has been deleted.
    RenewPin {
        dataset: DatasetId,
        version: u64,
        resumable: bool,
    },
    /// Ends the pins that nobody is reading.
    DropIdlePins {
        dataset: Label,
    },
    /// Names a new block and the datanodes to write it to. Gives `Outcome::Allocated`.
    Allocate {
        dataset: DatasetId,
        lease: LeaseId,
        starts_lease: bool,
        avoid: Vec<NodeId>,
    },
    /// Gives `Outcome::Committed`.
    Commit(Commit),
    RenewLease(LeaseId),
    EndLease(LeaseId),
    /// Gives, as `Outcome::Dataset`, the dataset that is to take in blocks with this header.
    RecoverDataset {
        id: DatasetId,
        name: Label,
    },
    /// Gives `Outcome::Committed`.
    Adopt(Adoption),
    /// Ends a recovery, and lets blocks be deleted again.
    Reconcile,
    /// Decommissions a datanode, whose replicas then no longer count, or takes it back.
    SetLeaving {
        node: NodeId,
        is_leaving: bool,
    },
    /// Deletes a directory or dataset that is empty.
    RemoveDir {
        path: StorePath,
    },
    User(UserChange),
    SetAccess {
        dataset: Label,
        change: AccessChange,
    },
    Slots(SlotChange),
    Listing(Listing),
    /// Revokes keys, and the users who hold them. Doing so twice is harmless.
    Revoke(Vec<Revocation>),
    History(HistoryChange),
    Object(ObjectChange),
    Stripe(super::StripeChange),
    /// Says whether writers to the dataset are to compress. It changes no file.
    SetCompression {
        dataset: DatasetId,
        is_on: bool,
    },
}

/// Makes a block's files appear.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub dataset: DatasetId,
    /// Absent when there are only directories to make.
    pub block: Option<StoredBlock>,
    /// Made before the files.
    pub dirs: Vec<(InnerPath, Attributes)>,
    /// The files whose last piece is in the block, in write order.
    pub files: Vec<NewFile>,
}

/// Takes in a block that the namenode does not know. Doing so twice is harmless.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adoption {
    pub dataset: DatasetId,
    pub block: BlockId,
    pub piles: Vec<NewPile>,
    pub replicas: u8,
    pub files: Vec<NewFile>,
}

/// A block that is on disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredBlock {
    pub id: BlockId,
    pub lease: LeaseId,
    /// Saves the last commit of a writer a separate [`Change::EndLease`].
    pub ends_lease: bool,
    pub piles: Vec<NewPile>,
    pub replicas: Vec<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewPile {
    pub id: PileId,
    pub data_len: u32,
    pub entries: u32,
    /// The pile that the writer filled after this one. It may never be committed.
    pub next: PileId,
    /// It holds a piece of a file that ends in a later block, so the lease must keep it.
    pub is_awaited: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewFile {
    pub path: InnerPath,
    pub record: FileRecord,
    pub condition: Condition,
}

/// When a file may take its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Condition {
    /// If the path is free. A file with the same contents there is left, and is no failure.
    Absent,
    /// In place of any file.
    Overwrite,
    /// Only in place of the file that starts at this entry: the compare-and-swap of a relocation.
    Replaces { pile: PileId, entry: u32 },
    /// For a recovery: the later write has the path, and an earlier one that differs is set aside.
    Newer,
    /// Only in place of the file with this place in write order, whichever piles it has moved to.
    Unchanged { written: Timestamp },
}

/// Who gives the orders. A datanode never obeys one that is behind one it has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authority {
    pub cluster: ClusterId,
    /// Grows when an admin reconciles a namenode whose log has started over.
    pub lineage: u64,
    pub term: u64,
    pub applied_index: u64,
}
