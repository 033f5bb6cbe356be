//! Accelerators, slots, and datasets whose files lie in an outside source.
//!
//! The listing of a source gives each object entries in piles that no block holds. The namenode
//! keeps each such entry's [`Origin`], so any worker can make the pile, or fetch one entry of it.

use std::ops::Add;

use serde::{Deserialize, Serialize};

use super::{
    Attributes, Peer, Schema,
    change::{NewFile, NewPile},
};
use crate::{
    ids::{BlockId, DatasetId, NodeId, PileId},
    path::{InnerPath, Label},
};

/// Stands for the block of a pile that is in an outside source.
pub const NO_BLOCK: BlockId = BlockId(0);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AcceleratorRecord {
    pub name: Label,
    pub capacity_bytes: u64,
    /// Each with its name, for when it is down.
    pub nodes: Vec<(NodeId, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlotRecord {
    pub name: Label,
    pub accelerator: Label,
    pub capacity_bytes: u64,
    pub mount: Option<String>,
    pub is_stopped: bool,
}

/// What an admin can change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SlotChange {
    CreateAccelerator(AcceleratorRecord),
    ResizeAccelerator {
        name: Label,
        capacity_bytes: Option<u64>,
        nodes: Option<Vec<(NodeId, String)>>,
    },
    DeleteAccelerator(Label),
    CreateSlot(NewSlot),
    /// Starts the slot if it is stopped, and has its source listed again.
    Reload(Label),
    Stop(Label),
    DeleteSlot(Label),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewSlot {
    pub name: Label,
    pub accelerator: Label,
    /// By default, all that the accelerator has left.
    pub capacity_bytes: Option<u64>,
    pub mount: Option<String>,
    pub dataset: Label,
    /// The dataset is created with its slot, or neither is.
    pub creates: Option<NewDataset>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewDataset {
    pub replication: Option<u8>,
    /// The URL of an outside source.
    pub source: Option<String>,
    pub schema: Schema,
}

/// One step of a worker that turns what it found in a source into the dataset's next version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub dataset: DatasetId,
    /// Random. Only the lister that began last may go on.
    pub lister: u64,
    /// Which request for a listing this answers. They count from 1.
    pub number: u64,
    pub step: ListingStep,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ListingStep {
    Begin,
    /// Takes files and directories out of the draft.
    Remove(Vec<InnerPath>),
    /// Puts directories and files in the draft. The files fill the piles exactly, in order.
    Add {
        dirs: Vec<(InnerPath, Attributes)>,
        piles: Vec<NewPile>,
        files: Vec<NewFile>,
    },
    Publish(LeftOut),
}

/// What a source holds that cannot be a file of a dataset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LeftOut {
    pub count: u64,
    /// The first few, each with the reason.
    pub examples: Vec<String>,
}

/// The part of an object that an entry stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The same below the source as below the dataset.
    pub path: InnerPath,
    /// The object's size and tag when it was listed. It is the same object while it has both.
    pub size: u64,
    pub tag: String,
    pub attributes: Attributes,
    pub offset: u64,
    pub len: u32,
}

/// Asks what some entries stand for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origins {
    pub dataset: DatasetId,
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
