use serde::{Deserialize, Serialize};

use super::slots::SourceFault;
use crate::{
    ids::{BlockId, DatasetId, PileId},
    path::PathError,
    stored::Code,
};

const DEAD_BYTES: &str = "; deleted files count until `phdfs compact --purge`, a sync needs room for the files that it replaces too, and `phdfs du` shows what undo, snapshots and pins keep";

/// Why a node did not do what it was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error("{0} does not exist")]
    NotFound(String),
    #[error("{0} already exists")]
    Exists(String),
    #[error("{0} is already stored with other contents; overwrite it or choose another path")]
    Differs(String),
    #[error("{0} is a directory")]
    IsDirectory(String),
    #[error("{0} is a file, not a directory")]
    NotDirectory(String),
    #[error("{0} is a snapshot, which cannot be changed")]
    ReadOnly(String),
    #[error("{0} has snapshots; delete them first")]
    HasSnapshots(String),
    #[error("cannot move {from} to {to}, which is inside it")]
    IntoItself { from: String, to: String },
    #[error("cannot move {from} to {to}: a move stays within one dataset, so copy it instead")]
    AcrossDatasets { from: String, to: String },
    #[error("{dataset} has replication {has}, not {asked}; change it with `phdfs setrep`")]
    OtherReplication { dataset: String, has: u8, asked: u8 },
    #[error("{0} was changed or removed while it was being moved to another pile")]
    Moved(String),
    #[error("the dataset was deleted")]
    DatasetGone,
    #[error("the dataset has no version {0}, or no longer; a snapshot keeps a version for good")]
    VersionGone(u64),
    #[error("the writer's lease ran out, and its unfinished blocks were dropped; write again")]
    LeaseEnded,
    #[error("{0}")]
    BadPath(PathError),
    #[error("{what} must be between {min} and {max}, not {got}")]
    OutOfRange { what: String, min: u64, max: u64, got: u64 },
    #[error("the request is malformed: {0}")]
    Malformed(String),
    #[error("a certificate with the role {role} may not make this request")]
    Forbidden { role: String },
    #[error("no leading namenode was found; more than half of the namenodes must be up")]
    NotLeader { leader: Option<String> },
    #[error("the write needs {needed} datanodes with free space, and {usable} can be used")]
    TooFewDatanodes { needed: u8, usable: u8 },
    #[error("no disk has room for another block")]
    DisksFull,
    #[error("block {0} is not on this datanode")]
    NoSuchBlock(BlockId),
    #[error("block {block} has no entry {entry} of pile {pile} as it was described")]
    NoSuchEntry { block: BlockId, pile: PileId, entry: u32 },
    #[error("cannot use block {block}: {cause}")]
    BadBlock { block: BlockId, cause: String },
    #[error("the namenode's storage failed: {0}")]
    Storage(String),
    #[error("the node is shutting down")]
    Stopping,
    #[error("it has too much work in hand")]
    Busy,
    #[error("the request was dropped, because its sender stalled")]
    TooSlow,
    #[error(
        "without it only {left} live datanodes are left, and {dataset} needs {needed}; add one, or use `phdfs setrep` or `phdfs encode`"
    )]
    CannotSpare { dataset: String, needed: u8, left: u64 },
    #[error("cannot change the group of namenodes: {0}")]
    Regroup(String),
    #[error("{0} is not empty")]
    NotEmpty(String),
    #[error("the namenodes were restored or emptied; run `phdfs admin recover` first")]
    AwaitsRecovery,
    #[error(
        "{0:?} cannot be a user's name: use up to 64 of a-z, 0-9, `.`, `_` and `-`, with a letter or digit first, and not `admin`, `none` or a node's name"
    )]
    BadUserName(String),
    #[error("the user {user} may not {what}")]
    Denied { user: String, what: String },
    #[error("this certificate of {0} is revoked or unknown; ask an admin for a new one")]
    Revoked(String),
    #[error("the token is not valid, or has been revoked")]
    BadToken,
    #[error("no grant for the dataset {0} has been presented")]
    NeedsGrant(DatasetId),
    #[error("the grant is not valid: {0}")]
    BadGrant(String),
    #[error("{dataset} would have {would_have} {unit}, and its quota is {quota}{}", if unit == "bytes" { DEAD_BYTES } else { "" })]
    OverQuota { dataset: String, unit: String, would_have: u64, quota: u64 },
    #[error(
        "{dataset} is a read-only view of {url}, and keeps no bytes of its own; to update it, change \
         the source and run `phdfs slot reload`, or use `phdfs put` for a copy that can be changed \
         and given snapshots"
    )]
    Outside { dataset: String, url: String },
    #[error("the source of {0} has not been listed yet; `phdfs slot list` shows how that is going")]
    NotListed(String),
    #[error("another worker has taken over the listing")]
    Superseded,
    #[error("{}", .fault.describe(.url, .cause))]
    Source { fault: SourceFault, url: String, cause: String },
    #[error("its source has not answered in time")]
    SlowSource,
    #[error("its slot does not hold the entry")]
    NotCached,
    #[error("the accelerator {accelerator} still has the slot {slot}; delete that first")]
    HasSlots { accelerator: String, slot: String },
    #[error(
        "slots take all of the accelerator {0}; resize it, or delete one and give each a capacity"
    )]
    AllAllotted(String),
    #[error(
        "the slots of the accelerator {accelerator} would add up to {slot_bytes} bytes, \
         which is more than its capacity of {capacity_bytes}"
    )]
    Overbooked { accelerator: String, capacity_bytes: u64, slot_bytes: u64 },
    #[error(
        "the disks of {full} datanodes are full, which leaves {usable} of the {needed} that the \
         write needs; free space with `phdfs rm --purge` or `phdfs compact --purge`, or add disks \
         or datanodes"
    )]
    DatanodesFull { needed: u8, usable: u8, full: u64 },
    #[error(
        "the index of block {0} is damaged, and is waiting for the namenode to have it repaired"
    )]
    AwaitsRepair(BlockId),
    #[error("another command is publishing its changes to {0}")]
    Publishing(String),
    #[error("the same command was started again, or what it had staged was dropped")]
    OperationEnded,
    #[error(
        "{path} is incomplete, because {summary:?} by {user} is running or was interrupted; wait \
         for it, run it again, or take what is stored with `phdfs accept /{dataset}`"
    )]
    Incomplete { path: String, dataset: String, user: String, summary: String },
    #[error("the access key {0} is unknown, or has been revoked")]
    BadAccessKey(String),
    #[error(
        "the code {code} needs {} datanodes, one for each block of a stripe, and {usable} can be \
         used; add datanodes or choose a smaller code",
        code.width()
    )]
    TooFewForCode { code: Code, usable: u64 },
    #[error(
        "it takes {needed} other blocks of its stripe to rebuild block {block}, and only {found} \
         can be read"
    )]
    TooFewShards { block: BlockId, found: u8, needed: u8 },
}

impl Refusal {
    /// Refuses a `got` outside `range`.
    pub fn check_range(
        what: &str,
        got: usize,
        range: std::ops::RangeInclusive<usize>,
    ) -> Result<(), Self> {
        if range.contains(&got) {
            return Ok(());
        }
        let (min, max) = (*range.start() as u64, *range.end() as u64);
        Err(Self::OutOfRange { what: what.to_owned(), min, max, got: got as u64 })
    }
}
