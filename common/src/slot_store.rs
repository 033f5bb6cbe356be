//! How a datanode and the worker beside it share the work of slots, within one process.
//!
//! The datanode keeps cached piles on its disks and serves them. The worker decides which, brings
//! them, and is the only one to reach an outside source.

use std::{collections::HashSet, io, ops::Range, pin::Pin, sync::Arc};

use bytes::Bytes;

use crate::{
    ids::{DatasetId, NodeId, PileId},
    wire::Refusal,
};

/// The cached piles of one datanode. Methods that give an `io::Result` block.
pub trait SlotStore: Send + Sync {
    /// The datanode.
    fn node(&self) -> NodeId;
    /// Makes room for the piles of these datasets, and drops those of all others.
    fn keep_only(&self, datasets: &HashSet<DatasetId>) -> io::Result<()>;
    /// The piles that it has of a dataset.
    fn piles(&self, dataset: DatasetId) -> HashSet<PileId>;
    /// Adds a pile, given as the parts of a block that holds it alone. One that is not whole is
    /// dropped at the next start.
    fn put(&self, at: (DatasetId, PileId), block: &[Bytes], is_whole: bool) -> io::Result<()>;
    /// Drops a pile.
    fn remove(&self, at: (DatasetId, PileId)) -> io::Result<()>;
    /// What readers have asked of a dataset's slot.
    fn traffic(&self, dataset: DatasetId) -> Traffic;
    /// Names who fetches what readers want from an outside source and the slot store lacks.
    fn supply_from(&self, supplier: Arc<dyn Supplier>);
}

/// Counted since the datanode or the slot was started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// The bytes that were served from the slot store.
    pub hit_bytes: u64,
    /// The bytes that were asked for and not there.
    pub missed_bytes: u64,
    /// The piles that were dropped because they were damaged.
    pub losses: u64,
}

/// Some bytes of an entry.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Miss {
    pub pile: PileId,
    pub entry: u32,
    pub span: Range<u32>,
}

/// The bytes of each [`Miss`], or why they cannot be had, in the order asked.
pub type Supplies = Pin<Box<dyn Future<Output = Vec<Result<Bytes, Refusal>>> + Send>>;

/// Reads outside sources.
pub trait Supplier: Send + Sync {
    /// Answers within a few seconds, with what it could get.
    fn fetch(self: Arc<Self>, dataset: DatasetId, misses: Vec<Miss>) -> Supplies;
}
