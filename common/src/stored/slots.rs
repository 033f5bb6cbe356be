//! Accelerators, slots, and datasets whose files lie in an outside source.
//!
//! The listing of a source gives each object entries in piles that no block holds. The namenode
//! keeps each such entry's [`Origin`], so any worker can make the pile, or fetch one entry of it.

use serde::{Deserialize, Serialize};

use super::{Attributes, NewFile, NewPile, Schema};
use crate::{
    ids::{BlockId, DatasetId, NodeId},
    path::{InnerPath, Label, PathError},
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

/// The part of an object that an entry stands for. With `&str` for both types, decoding copies nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin<Path = InnerPath, Tag = String> {
    /// The same below the source as below the dataset.
    pub path: Path,
    /// The object's size and tag when it was listed. It is the same object while it has both.
    pub size: u64,
    pub tag: Tag,
    pub attributes: Attributes,
    pub offset: u64,
    pub len: u32,
}

impl Origin<&str, &str> {
    pub fn owned(&self) -> Result<Origin, PathError> {
        let Self { path, size, tag, attributes, offset, len } = *self;
        let (path, tag) = (path.to_owned().try_into()?, tag.to_owned());
        Ok(Origin { path, size, tag, attributes, offset, len })
    }
}
