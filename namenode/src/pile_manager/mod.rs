//! Layer 1 of the pile manager: pile to block to datanodes. No I/O, and the time is passed in.
//!
//! It is in memory, and grows with piles, never with files. Which piles are in which blocks mirrors
//! the replicated state. Which datanodes hold a block is soft state, rebuilt from their reports.

mod balance;
mod datanodes;
mod encoding;
mod health;
mod homes;
mod keepers;
mod leaving;
mod placement;
mod repair;
mod salvage;
#[cfg(test)]
mod simulation;
mod stripes;
mod throughput;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use datanodes::Datanodes;
use parking_lot::Mutex;
use phdfs_common::{
    ids::{BlockId, DatasetId, NodeId, PileId},
    path::Label,
    stored::{DatasetRecord, Space, Version},
    wire::{
        Peer, Refusal,
        change::min_replicas,
        heartbeat::Order,
        namenode::{BlockLocation, ListBlocks},
    },
};
pub(crate) use throughput::{HISTORY, Rate};

use crate::state::{
    Result, View, Writes, decode, keys,
    rows::{BlockRow, DatasetRow, Lineage, StripeRow},
};

/// Each table after those that it refers to.
const MIRRORED: [u8; 6] =
    [keys::LINEAGE[0], keys::LEAVING, keys::DATASETS, keys::BLOCKS, keys::STRIPES, keys::CODES];

pub(crate) type SharedPileManager = Arc<Mutex<PileManager>>;

/// The present, and how long a datanode may be silent before it counts as dead.
#[derive(Clone, Copy)]
pub(crate) struct Liveness {
    pub now: Instant,
    pub dead_after: Duration,
}

struct Dataset {
    name: Label,
    replication: u8,
    /// Its blocks are still repaired, since a reader or a backup may need them.
    is_deleted: bool,
    /// It is a view of an outside source, and so needs no replicas.
    has_source: bool,
    current: Version,
    space: Space,
    placement: keepers::Placement,
}

impl Dataset {
    /// No name chooses all datasets, with the deleted ones.
    fn is_chosen_by(&self, name: Option<&Label>) -> bool {
        name.is_none_or(|name| self.name == *name && !self.is_deleted)
    }
}

#[derive(Default)]
pub(crate) struct PileManager {
    block_of: HashMap<PileId, BlockId>,
    blocks: HashMap<BlockId, BlockRow>,
    datasets: HashMap<DatasetId, Dataset>,
    /// Each by its first parity block.
    stripes: HashMap<BlockId, StripeRow>,
    stripe_of: HashMap<BlockId, BlockId>,
    encodings: HashMap<DatasetId, encoding::Encoding>,
    /// The datanodes that are decommissioned. They serve and send, but their replicas do not count.
    leaving: HashSet<NodeId>,
    pub lineage: Lineage,
    pub datanodes: Datanodes,
    pub slot_reports: crate::slots::Reports,
    repairs: repair::Repairs,
}

impl PileManager {
    /// Replaces the mirror of the replicated state.
    pub fn load(&mut self, view: &dyn View) -> Result<()> {
        (self.block_of, self.blocks, self.datasets, self.leaving) = Default::default();
        (self.stripes, self.stripe_of, self.encodings) = Default::default();
        // They report again, which also finds the blocks that were doomed meanwhile.
        self.datanodes = Datanodes::default();
        for table in MIRRORED {
            view.scan(&[table], &[], &mut |key, value| {
                self.mirror(key, Some(value)).map(|()| true)
            })?;
        }
        Ok(())
    }

    /// Mirrors a command's writes.
    pub fn follow(&mut self, writes: &Writes) -> Result<()> {
        for table in MIRRORED.into_iter().chain([keys::DOOMED]) {
            for (key, value) in writes.range(vec![table]..vec![table + 1]) {
                self.mirror(key, value.as_deref())?;
            }
        }
        Ok(())
    }

    fn mirror(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let id = keys::number(key, 0);
        match (key[0], value) {
            (keys::DATASETS, Some(value)) => self.mirror_dataset(DatasetId(id), decode(value)?),
            (keys::DATASETS, None) => {
                self.datasets.remove(&DatasetId(id));
                self.encodings.remove(&DatasetId(id));
            }
            (keys::STRIPES, _) => self.mirror_stripe(BlockId(id), value.map(decode).transpose()?),
            (keys::CODES, _) if self.datasets.contains_key(&DatasetId(id)) => {
                self.mirror_code(DatasetId(id), value.map(decode).transpose()?)
            }
            (keys::BLOCKS, _) => self.mirror_block(BlockId(id), value.map(decode).transpose()?),
            (_, Some(value)) if key == keys::LINEAGE => self.lineage = decode(value)?,
            (keys::LEAVING, _) => self.set_leaving(NodeId(id), value.is_some()),
            (keys::DOOMED, Some(_)) => self.datanodes.doom(BlockId(id)),
            _ => {}
        }
        Ok(())
    }

    fn mirror_dataset(&mut self, id: DatasetId, row: DatasetRow) {
        let DatasetRow { record, is_deleted, source, .. } = row;
        let DatasetRecord { name, replication, current, space, .. } = record;
        let old = self.datasets.remove(&id).map(|old| (old.replication, old.placement));
        let (had, placement) = old.unwrap_or((replication, Default::default()));
        let has_source = source.is_some();
        let dataset =
            Dataset { name, replication, is_deleted, has_source, current, space, placement };
        self.datasets.insert(id, dataset);
        if had != replication {
            let blocks = self.blocks.iter().filter(|(_, block)| block.dataset == id);
            self.datanodes.unsettled.extend(blocks.map(|(id, _)| id));
        }
    }

    fn mirror_block(&mut self, id: BlockId, block: Option<BlockRow>) {
        let old = self.blocks.remove(&id);
        for pile in old.iter().flat_map(|old| &old.piles) {
            self.block_of.remove(pile);
        }
        if let Some(block) = block {
            let is_news = old.is_none_or(|old| old.piles.is_empty() != block.piles.is_empty());
            let dataset = block.dataset;
            self.block_of.extend(block.piles.iter().map(|&pile| (pile, id)));
            self.blocks.insert(id, block);
            self.datanodes.unsettled.insert(id);
            if is_news {
                self.note_news(id, dataset);
            }
        } else {
            old.into_iter().for_each(|old| self.forget_loose(id, old.dataset, old.data_bytes));
            self.datanodes.disown(id);
            self.datanodes.salvages.forget(id);
        }
    }

    /// Takes a writer's word for where it has just stored a block.
    pub fn note_replica(&mut self, block: BlockId, node: NodeId) {
        self.datanodes.add_replica(block, node);
    }

    /// The blocks that datanodes hold and that are not committed.
    pub fn unknown_blocks(&mut self) -> Vec<BlockId> {
        self.datanodes.unknown(|block| self.blocks.contains_key(&block))
    }

    pub fn has_block(&self, block: BlockId) -> bool {
        self.blocks.contains_key(&block)
    }

    /// The numbers of blocks and of piles.
    pub fn counts(&self) -> (u64, u64) {
        (self.blocks.len() as u64, self.block_of.len() as u64)
    }

    /// Silent datanodes are given only for a block that has no others, as a last hope.
    fn locate_block(&self, block: BlockId, piles: &[PileId], liveness: Liveness) -> BlockLocation {
        let holders = self.datanodes.holders(block);
        let has_live = holders.clone().any(|node| node.is_live(liveness));
        let usable = holders.filter(|node| !has_live || node.is_live(liveness));
        let replicas = usable.map(|node| node.peer.clone()).collect();
        BlockLocation {
            block,
            piles: piles.to_vec(),
            replicas,
            slot: None,
            stripe: self.route(block, liveness),
        }
    }

    pub fn locate(&self, piles: &[PileId], liveness: Liveness) -> Vec<BlockLocation> {
        let blocks: HashSet<_> = piles.iter().filter_map(|pile| self.block_of.get(pile)).collect();
        let locate = |block| self.locate_block(block, &self.blocks[&block].piles, liveness);
        blocks.into_iter().copied().map(locate).collect()
    }

    /// The first `most` blocks after `after`, of one dataset or of all, without their piles.
    pub fn list_blocks(
        &self,
        ListBlocks { dataset, after }: &ListBlocks,
        most: usize,
        liveness: Liveness,
    ) -> Vec<BlockLocation> {
        let is_chosen = |row: &BlockRow| {
            self.datasets.get(&row.dataset).is_some_and(|own| own.is_chosen_by(dataset.as_ref()))
        };
        let chosen =
            self.blocks.iter().filter(|&(&block, row)| Some(block) > *after && is_chosen(row));
        let mut blocks: Vec<_> = chosen.map(|(&block, _)| block).collect();
        if blocks.len() > most {
            blocks.select_nth_unstable(most);
            blocks.truncate(most);
        }
        blocks.sort_unstable();
        blocks.into_iter().map(|block| self.locate_block(block, &[], liveness)).collect()
    }

    /// Where a block is, whether or not the state knows it.
    pub fn locate_any(&self, block: BlockId) -> BlockLocation {
        let replicas = self.datanodes.holders(block).map(|node| node.peer.clone()).collect();
        BlockLocation { block, piles: Vec::new(), replicas, slot: None, stripe: None }
    }

    /// Those of `nodes` that are live.
    pub fn live_peers(&self, nodes: &[NodeId], liveness: Liveness) -> Vec<Peer> {
        let known = nodes.iter().filter_map(|&node| self.datanodes.get(node));
        known.filter(|node| node.is_live(liveness)).map(|node| node.peer.clone()).collect()
    }

    /// The orders for a datanode. A restored state knows too little to have anything deleted.
    pub fn take_orders(&mut self, node: NodeId) -> Vec<Order> {
        let mut orders = self.datanodes.take_orders(node);
        orders.retain(|order| !(self.lineage.is_restored && matches!(order, Order::Delete(_))));
        orders
    }

    /// The datanodes for a new block of `dataset`.
    pub fn pipeline(
        &self,
        dataset: DatasetId,
        avoid: &[NodeId],
        liveness: Liveness,
        random: &mut fastrand::Rng,
    ) -> Result<Vec<Peer>> {
        let dataset = self.datasets.get(&dataset).filter(|dataset| !dataset.is_deleted);
        let replication = dataset.ok_or(Refusal::DatasetGone)?.replication;
        let usable = self.staying(liveness).filter(|node| !avoid.contains(&node.peer.node));
        let chosen = placement::choose(usable.collect(), Vec::new(), replication.into(), random);
        let (needed, usable) = (min_replicas(replication), chosen.len() as u8);
        if usable >= needed {
            return Ok(chosen);
        }
        match self.staying(liveness).filter(|node| node.is_full()).count() as u64 {
            0 => Err(Refusal::TooFewDatanodes { needed, usable }),
            full => Err(Refusal::DatanodesFull { needed, usable, full }),
        }
    }
}
