//! The values in the key space. See [`phdfs_common::codec`] for what may change in them.

use std::{ops::Range, time::Duration};

use phdfs_common::{
    clock::Timestamp,
    ids::{BlockId, DatasetId, LeaseId, NodeId, PileId},
    path::InnerPath,
    stored::{
        Attributes, Author, DatasetRecord, FileRecord, Headers, LeftOut, Node, Operation,
        SchemaEdit, Stripe, Version,
    },
};
use serde::{Deserialize, Serialize};

/// Unique within a dataset, and kept through renames.
pub type DirId = u64;
pub const ROOT_DIR: DirId = 0;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatasetRow {
    pub record: DatasetRecord,
    pub last_dir: DirId,
    /// It has lost its name, and is left for undo, and for readers that still have it open.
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
    /// Those that have not been freed. Only a member of a stripe can have none.
    pub piles: Vec<PileId>,
    /// The file bytes that it was written with, in freed piles too. For parity, the most of any data block.
    pub data_bytes: u64,
    /// The one datanode that may be told to drop a surplus replica.
    pub trim: Option<NodeId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StripeRow {
    /// That of its first block's row. After a recovery, it may not be the one that `stripe` names.
    pub dataset: DatasetId,
    pub stripe: Stripe,
    /// Its data blocks are getting replicas, so that it can be dissolved.
    pub is_retiring: bool,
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
    /// As `Prune`, for the rows that ended by the version `until`.
    PruneUpTo { dataset: DatasetId, until: u64 },
    /// Drop the dataset's rows of `table` whose second number is at most `last`.
    Forget { table: u8, dataset: DatasetId, last: u64 },
    /// Go on with the dataset's draft.
    Publish { dataset: DatasetId },
}

/// What is kept of a dataset's past. One that has not changed since 0.1.0 has none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// The dataset's own setting.
    pub own_undo: Option<Duration>,
    /// That or the cluster's, as of the last change.
    pub undo: Duration,
    /// The runs of changes that can be undone, oldest first.
    pub periods: Vec<Period>,
    /// When it was deleted, if that can be undone.
    pub deleted: Option<Timestamp>,
    /// The changed paths of all versions after this one are known.
    pub changes_from: u64,
    /// How many notes of changed paths, and how many lines of the log, there have been.
    pub notes: u64,
    pub lines: u64,
    /// How many versions have only moved files to other piles.
    pub moves: u64,
    /// The latest version that purged files.
    pub last_purge: u64,
    /// The last few commands, each with its line.
    pub recent: Vec<(u64, u64)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Period {
    /// The version that its first change replaced.
    pub from: u64,
    pub first: Timestamp,
    pub last: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum VersionKind {
    /// Undo does not keep what it removed.
    Purge,
    /// It may have moved files to other piles.
    Move,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OperationRow {
    pub operation: Operation,
    pub author: Author,
    pub last_active: Timestamp,
    /// The version at which it began, and [`History::moves`] then.
    pub base: u64,
    pub base_moves: u64,
    /// How many versions it has made that changed files.
    pub versions: u64,
    /// Those of the blocks that it has committed. Even empty files count for one.
    pub bytes: u64,
    /// How many of its staged files will replace one.
    pub replacements: u64,
    /// The dataset is there only for it and others like it.
    pub made_dataset: bool,
    pub stage: Option<DirId>,
    /// For a multipart upload: when it began, and the headers that its file is to have.
    pub upload: Option<(Timestamp, Headers)>,
}

/// A stage that is being made the next version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Draft {
    pub author: Author,
    pub stage: DirId,
    /// The lists of removals that are still to be applied.
    pub removals: Range<u32>,
    pub schema: Option<SchemaEdit>,
    /// The directories that are being merged, the innermost last.
    pub merges: Vec<Merge>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Merge {
    pub staged: DirId,
    pub live: DirId,
    pub path: InnerPath,
    /// The first key in `staged` that is still to be looked at.
    pub resume_at: Vec<u8>,
}

/// Which life of the namespace this is.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Lineage {
    pub number: u64,
    /// It was restored from a backup, and no admin has reconciled it with the datanodes yet.
    pub is_restored: bool,
}
