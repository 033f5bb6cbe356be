//! Datanodes that are decommissioned.
//!
//! Such a datanode gets no new blocks and its replicas do not count, so repair copies them. It goes
//! on serving, and nothing on it is deleted for having been copied.

use phdfs_common::{
    ids::{BlockId, NodeId},
    wire::{Refusal, namenode::DatanodeStatus},
};

use super::{Liveness, PileManager, datanodes::Datanode, homes::Homes};
use crate::state::Result;

impl PileManager {
    pub(super) fn set_leaving(&mut self, node: NodeId, is_leaving: bool) {
        if is_leaving {
            self.leaving.insert(node);
        } else {
            self.leaving.remove(&node);
        }
        self.datanodes.unsettle_blocks_of(node);
    }

    pub(super) fn is_leaving(&self, node: &Datanode) -> bool {
        self.leaving.contains(&node.peer.node)
    }

    /// The datanodes that may be given blocks.
    pub(super) fn staying(&self, liveness: Liveness) -> impl Iterator<Item = &Datanode> {
        self.datanodes.live(liveness).filter(|node| !self.is_leaving(node))
    }

    /// Refuses to let a datanode go if a dataset could then not have all its replicas, or whole stripes.
    pub fn can_spare(&self, node: NodeId, liveness: Liveness) -> Result<()> {
        if self.lineage.is_restored {
            return Err(Refusal::AwaitsRecovery);
        }
        let left = self.staying(liveness).filter(|other| other.peer.node != node).count() as u64;
        let stored = self.datasets.iter().filter(|(_, d)| !d.is_deleted && !d.has_source);
        let width = |id| self.code(id).map_or(0, |code| code.width() as u8);
        match stored.map(|(&id, dataset)| (dataset.replication.max(width(id)), &dataset.name)).max()
        {
            Some((needed, name)) if left < needed.into() => {
                Err(Refusal::CannotSpare { dataset: format!("/{name}"), needed, left })
            }
            _ => Ok(()),
        }
    }

    fn lacks_replicas(&self, block: BlockId, liveness: Liveness) -> bool {
        let Some(row) = self.stripe(block) else { return self.lacks_copies(block, liveness) };
        let blocks = row.stripe.blocks();
        if row.is_retiring || blocks.clone().any(|block| self.is_lost(block, liveness)) {
            // Any member may be needed until those that can be saved have their replicas.
            let mut to_save = blocks.filter(|&one| {
                self.has_files(one) && (one == block || !self.is_lost(one, liveness))
            });
            return to_save.any(|block| self.lacks_copies(block, liveness));
        }
        let is_deleted = self.datasets.get(&row.dataset).is_none_or(|dataset| dataset.is_deleted);
        let wanted = if is_deleted { row.stripe.data() } else { &row.stripe.shards[..] }.len();
        Homes::on_any_racks(&self.candidates(row, liveness)).count() < wanted
    }

    fn lacks_copies(&self, block: BlockId, liveness: Liveness) -> bool {
        // Where no replica is sound, one that has the sound parts of all is the best there can be.
        let live = self.datanodes.live_holders(block, liveness);
        let is_salvaged = self.datanodes.salvages.is_done(block, live.clone());
        let good = live.filter(|node| is_salvaged || !node.is_damaged(block));
        // One replica will do for a deleted dataset, and for a block that awaits a recovery.
        let dataset = self.blocks.get(&block).and_then(|row| self.datasets.get(&row.dataset));
        let wanted = dataset.filter(|d| !d.is_deleted).map_or(1, |d| d.replication.into());
        good.filter(|node| !self.is_leaving(node)).count() < wanted
    }

    fn blocks_to_leave(&self, node: &Datanode, liveness: Liveness) -> u64 {
        let needed = node.blocks.difference(&node.doomed);
        let lacking = needed.filter(|&&block| self.lacks_replicas(block, liveness));
        // Until its report is whole, it cannot be called done.
        lacking.count() as u64 + u64::from(!node.has_reported)
    }

    pub fn status(&self, liveness: Liveness) -> Vec<DatanodeStatus> {
        let describe = |node: &Datanode| DatanodeStatus {
            peer: node.peer.clone(),
            name: node.name.clone(),
            rack: node.rack.clone(),
            is_live: node.is_live(liveness),
            blocks: node.blocks.len() as u64,
            capacity_bytes: node.capacity_bytes,
            free_bytes: node.free_bytes,
            blocks_to_leave: self.is_leaving(node).then(|| self.blocks_to_leave(node, liveness)),
        };
        let mut nodes: Vec<_> = self.datanodes.all().map(describe).collect();
        nodes.sort_by(|a, b| (a.name.len(), &a.name).cmp(&(b.name.len(), &b.name)));
        nodes
    }
}
