//! Datanodes that are decommissioned.
//!
//! Such a datanode gets no new blocks and its replicas do not count, so repair copies them. It goes
//! on serving, and nothing on it is deleted for having been copied.

use phdfs_common::{
    ids::{BlockId, NodeId},
    wire::{Refusal, namenode::DatanodeStatus},
};

use super::{Liveness, PileManager, datanodes::Datanode};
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

    /// Refuses to let a datanode go if a dataset could then not have all its replicas.
    pub fn can_spare(&self, node: NodeId, liveness: Liveness) -> Result<()> {
        if self.lineage.is_restored {
            return Err(Refusal::AwaitsRecovery);
        }
        let left = self.staying(liveness).filter(|other| other.peer.node != node).count() as u64;
        let stored = self.datasets.iter().filter(|(id, _)| !self.views.contains(id));
        match stored
            .map(|(_, dataset)| dataset)
            .max_by_key(|(name, replication)| (replication, name))
        {
            Some(&(ref name, needed)) if left < needed.into() => {
                Err(Refusal::CannotSpare { dataset: format!("/{name}"), needed, left })
            }
            _ => Ok(()),
        }
    }

    fn lacks_replicas(&self, block: BlockId, liveness: Liveness) -> bool {
        // Where no replica is sound, one that has the sound parts of all is the best there can be.
        let live = self.datanodes.holders(block).filter(|node| node.is_live(liveness));
        let is_salvaged = self.datanodes.salvages.is_done(block, live);
        let counts = |node: &&Datanode| {
            let is_good = is_salvaged || !node.is_damaged(block);
            node.is_live(liveness) && is_good && !self.is_leaving(node)
        };
        // One replica will do for a deleted dataset, and for a block that awaits a recovery.
        let dataset = self.blocks.get(&block).and_then(|row| self.datasets.get(&row.dataset));
        let wanted = dataset.map_or(1, |&(_, replication)| replication.into());
        self.datanodes.holders(block).filter(counts).count() < wanted
    }

    pub fn status(&self, liveness: Liveness) -> Vec<DatanodeStatus> {
        let mut statuses = self.datanodes.status(liveness);
        for status in &mut statuses {
            let node = self.datanodes.get(status.peer.node).filter(|node| self.is_leaving(node));
            status.blocks_to_leave = node.map(|node| {
                let lacking = node
                    .blocks
                    .difference(&node.doomed)
                    .filter(|&&b| self.lacks_replicas(b, liveness));
                // Until its report is whole, it cannot be called done.
                lacking.count() as u64 + u64::from(!node.has_reported)
            });
        }
        statuses
    }
}
