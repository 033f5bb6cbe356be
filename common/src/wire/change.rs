//! The namenode's answers to changes.

use serde::{Deserialize, Serialize};

use super::{Peer, Refusal, access::Grant};
use crate::{
    ids::{BlockId, DatasetId},
    stored::{DatasetRecord, Version},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Dataset {
        record: DatasetRecord,
        is_new: bool,
        /// Its writers are to compress.
        compresses: bool,
    },
    Version {
        version: Version,
        renew_every_ms: u64,
        /// Why this may not be what the caller expects.
        caveat: Option<String>,
    },
    Allocated(Allocated),
    Committed(Committed),
    Publishing {
        dataset: DatasetId,
        version: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocated {
    pub block: BlockId,
    pub replication: u8,
    pub pipeline: Vec<Peer>,
    /// For a user, to present to the first datanode.
    pub grant: Option<Box<Grant>>,
    pub renew_every_ms: u64,
}

/// The exceptions of a commit, by position in its lists. Everything else was stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Committed {
    pub already_stored: Vec<u32>,
    pub refused_files: Vec<(u32, Refusal)>,
    pub refused_dirs: Vec<(u32, Refusal)>,
    /// See [`Condition::Newer`](crate::stored::Condition::Newer).
    pub set_aside: u32,
}

/// The replicas that must be on disk before a block's files appear.
pub fn min_replicas(replication: u8) -> u8 {
    replication.min(2)
}
