//! What workers, admins and readers ask about slots and outside sources.

use std::ops::Add;

use serde::{Deserialize, Serialize};

use super::Peer;
use crate::{
    ids::{DatasetId, NodeId, PileId},
    path::Label,
    stored::{AcceleratorRecord, LeftOut, Origin, Schema, SlotRecord},
};

/// Asks what some entries stand for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origins {
    pub dataset: DatasetId,
    /// They cost least in order.
    pub entries: Vec<(PileId, u32)>,
}

impl Origins {
    /// Keeps a reply of the longest paths within one frame.
    pub const MAX_ENTRIES: usize = 4096;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FoundOrigins {
    pub url: String,
    /// In the order asked. An entry whose pile has been freed has none.
    pub origins: Vec<Option<Origin>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub files: u64,
    pub bytes: u64,
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { files: self.files + other.files, bytes: self.bytes + other.bytes }
    }
}

/// Lists a dataset's piles in order of id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotPiles {
    pub dataset: DatasetId,
    pub after: Option<PileId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PileLoad {
    pub id: PileId,
    pub entries: u32,
    pub data_bytes: u32,
    /// What the present version has in it. A file counts with its first piece.
    pub live: Amount,
}

/// A worker says how its slots are doing, and is told which it is to keep.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeepSlots {
    pub node: NodeId,
    pub reports: Vec<(DatasetId, SlotReport)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Duties {
    pub next_in_ms: u64,
    pub slots: Vec<Duty>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Duty {
    pub dataset: DatasetId,
    pub dataset_name: Label,
    /// Changes with anything that may change what the slot is to hold.
    pub stamp: u32,
    pub capacity_bytes: u64,
    /// All of the accelerator's, live or not.
    pub nodes: Vec<NodeId>,
    pub source: Option<SourceDuty>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceDuty {
    pub url: String,
    pub schema: Schema,
    /// The number of the listing that is due, if one is.
    pub due: Option<u64>,
    /// This worker is the one to make it.
    pub is_lister: bool,
}

/// One datanode's part of a slot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlotReport {
    /// That of the duty it has last looked at.
    pub stamp: u32,
    /// The whole dataset.
    pub total: Amount,
    /// What this datanode is to hold, and what it does.
    pub planned: Amount,
    pub loaded: Amount,
    /// It has nothing more to load.
    pub is_settled: bool,
    /// Why it cannot go on for now.
    pub problem: Option<Problem>,
    pub hit_bytes: u64,
    pub missed_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    /// Absent if it is not the source's.
    pub fault: Option<SourceFault>,
    pub message: String,
}

/// Asks for every accelerator and slot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListSlots;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Accelerators {
    pub accelerators: Vec<AcceleratorRecord>,
    pub slots: Vec<SlotStatus>,
    /// The accelerators' datanodes that are not live.
    pub down: Vec<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotStatus {
    pub record: SlotRecord,
    pub duty: Duty,
    pub left_out: LeftOut,
    /// The latest from each live datanode that has sent one.
    pub reports: Vec<(NodeId, SlotReport)>,
}

/// Where to ask for the piles of a dataset that has a slot or an outside source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotRoute {
    pub slot: SlotOf,
    pub nodes: Vec<Peer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SlotOf {
    pub dataset: DatasetId,
    /// What the slot lacks is fetched from the source. Otherwise the reader turns to a replica.
    pub is_outside: bool,
}

/// What is wrong with an outside source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SourceFault {
    Unreachable,
    Denied,
    /// There is nothing at the URL.
    Missing,
    /// An object is not the one that was listed.
    Changed,
}

impl SourceFault {
    pub(super) fn describe(self, url: &str, cause: &str) -> String {
        match self {
            Self::Unreachable => format!("cannot reach {url}: {cause}"),
            Self::Denied => format!("access to {url} is denied: {cause}"),
            Self::Missing => format!("cannot use {url}: {cause}"),
            Self::Changed => format!("{url} has been changed or removed since it was listed"),
        }
    }
}
