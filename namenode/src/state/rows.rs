//! The values in the key space. See [`phdfs_common::codec`] for what may change in them.

use phdfs_common::{
    clock::Timestamp,
    ids::{BlockId, DatasetId, LeaseId, NodeId, PileId},
    stored::{Attributes, DatasetRecord, FileRecord, LeftOut, Node, Version},
};
use serde::{Deserialize, Serialize};

/// Unique within a dataset, and kept through renames.
pub type DirId = u64;
pub const ROOT_DIR: DirId = 0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatasetRow {
    pub record: DatasetRecord,
    pub last_dir: DirId,
    /// It has lost its name, and is left for readers that still have it open.
    pub is_deleted: bool,
    pub source: Option<SourceRow>,
}

impl DatasetRow {
    /// Its live rows are ahead of its current version. See [`super::listing`].
    pub fn has_draft(&self) -> bool {
        self.source.as_ref().is_some_and(|source| source.has_draft)
    }
}

/// The outside source that a dataset is a view of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SourceRow {
    pub url: String,
    /// The datanodes that fetch from it: those of its slot, or of the last one that it had.
    pub workers: Vec<NodeId>,
    pub listings_asked: u64,
    pub listings_done: u64,
    pub lister: u64,
    pub has_draft: bool,
    pub left_out: LeftOut,
}

/// A file or directory over a span of versions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub since: u64,
    /// Absent while it is live.
    pub until: Option<u64>,
    pub body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Body {
    File(FileRecord),
    Dir(DirId, Attributes),
}

impl Row {
    pub fn is_in(&self, version: u64) -> bool {
        self.since <= version && self.until.is_none_or(|until| version < until)
    }
}

impl From<Body> for Node {
    fn from(body: Body) -> Self {
        match body {
            Body::File(file) => Self::File(file),
            Body::Dir(_, attributes) => Self::Dir(attributes),
        }
    }
}

/// Why a version is kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    pub version: Version,
    pub snapshots: u32,
    pub pin: Option<Pin>,
    /// Until when a backup needs it.
    pub backup: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub idle_at: Timestamp,
    pub ends_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PileRow {
    pub dataset: DatasetId,
    pub block: BlockId,
    pub data_len: u32,
    pub entries: u32,
    pub next: PileId,
    /// The pieces of live rows that are in this pile, and the leases that claim it.
    pub live_refs: u32,
    /// The bytes of those pieces.
    pub live_bytes: u32,
    /// The live files that start in this pile.
    pub live_files: u32,
    /// The pieces of history rows that are in this pile.
    pub history_refs: u32,
}

/// Where the file of one entry was last linked. It is a hint, to be checked against the tree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub entry: u32,
    pub parent: DirId,
    pub name: String,
}

/// A committed block.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BlockRow {
    pub dataset: DatasetId,
    /// Those that have not been freed.
    pub piles: Vec<PileId>,
    /// The file bytes that it was written with, in freed piles too.
    pub data_bytes: u64,
    /// The one datanode that may be told to drop a surplus replica.
    pub trim: Option<NodeId>,
}

/// What a lease keeps from being collected.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Claim {
    /// Allocated, and not committed.
    Block { dataset: DatasetId, min_replicas: u8 },
    /// Committed, with a piece of a file that is not finished.
    Pile { dataset: DatasetId },
    /// Made by the recovery that is under way, and so open to its guesses.
    Dataset,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chore {
    pub task: Task,
    /// The first key that is still to be looked at.
    pub resume_at: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Task {
    /// Retire the rows in a directory that was removed in the version `until`.
    Empty { dataset: DatasetId, dir: DirId, until: u64 },
    /// Drop the history rows that no hold sees any more.
    Prune { dataset: DatasetId },
    /// Let go of an ended lease's claims.
    Release { lease: LeaseId },
}

/// Which life of the namespace this is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Lineage {
    pub number: u64,
    /// It was restored from a backup, and no admin has reconciled it with the datanodes yet.
    pub is_restored: bool,
}
