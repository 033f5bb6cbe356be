//! Keeping track of the blocks that have no sound replica.
//!
//! Most files in such a block are still sound somewhere. To *salvage* it, each holder takes in the
//! sound parts of all the others, and further datanodes build such a replica until the block has its
//! replication. The replicas still count as damaged, and none is ever trimmed. It is done again only
//! when there is news: another holder, or a check that may have found more damage.

use std::collections::HashMap;

use phdfs_common::{
    ids::{BlockId, NodeId},
    wire::heartbeat::BlockEvent,
};

use super::datanodes::Datanode;

#[derive(Default)]
pub(super) struct Salvages(HashMap<BlockId, Salvage>);

struct Salvage {
    /// The datanodes whose replicas were drawn on, or made.
    members: Vec<NodeId>,
    /// Those that have their order, and have not finished.
    pending: Vec<NodeId>,
}

impl Salvages {
    pub fn start(&mut self, block: BlockId, sources: Vec<NodeId>, targets: &[NodeId]) {
        let members = [&sources, targets].concat();
        self.0.insert(block, Salvage { members, pending: targets.to_vec() });
    }

    pub fn forget(&mut self, block: BlockId) {
        self.0.remove(&block);
    }

    pub fn note(&mut self, block: BlockId, node: NodeId, event: BlockEvent) {
        let Some(Salvage { pending, .. }) = self.0.get_mut(&block) else { return };
        match event {
            BlockEvent::Salvaged => pending.retain(|other| *other != node),
            // This is how a datanode announces the replica that it was told to build.
            BlockEvent::Added | BlockEvent::Damaged if pending.contains(&node) => {}
            BlockEvent::Added | BlockEvent::Damaged | BlockEvent::Repaired => self.forget(block),
            BlockEvent::Removed | BlockEvent::Verified => {}
        }
    }

    pub fn awaits(&self, block: BlockId, node: NodeId) -> bool {
        self.0.get(&block).is_some_and(|salvage| salvage.pending.contains(&node))
    }

    /// Whether a salvage has finished that drew on all of `holders`.
    pub fn is_done<'a>(
        &self,
        block: BlockId,
        mut holders: impl Iterator<Item = &'a Datanode>,
    ) -> bool {
        self.0.get(&block).is_some_and(|Salvage { members, pending }| {
            pending.is_empty() && holders.all(|node| members.contains(&node.peer.node))
        })
    }
}
