//! What the datanodes have reported, and the orders that wait for them.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Instant,
};

use phdfs_common::{
    ids::{BlockId, NodeId},
    limits::MAX_BLOCK_BYTES,
    wire::{
        Peer,
        heartbeat::{BlockEvent, Heartbeat, Order},
    },
};

use super::{Liveness, salvage::Salvages, throughput::Throughput};

const DELETES_PER_HEARTBEAT: usize = 1024;

pub(crate) struct Datanode {
    pub peer: Peer,
    pub name: String,
    pub rack: String,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    /// It serves its blocks to the last, but gets no new ones.
    pub is_stopping: bool,
    pub heard_at: Instant,
    pub(super) session: u64,
    sequence: u64,
    /// Its first report has arrived whole, so a block that it has not named is not there.
    pub has_reported: bool,
    pub blocks: HashSet<BlockId>,
    /// Its replicas that still serve what is sound in them, but do not count.
    damaged: HashSet<BlockId>,
    /// Its replicas that are doomed. They are named in each reply until it reports them gone.
    pub doomed: HashSet<BlockId>,
    /// Its replicas that it has checked since it was last asked to.
    pub verified: HashSet<BlockId>,
    /// Those that this namenode has asked it to check. Any other check is ignored: it may be old,
    /// and another leader may have had the replica deleted since.
    asked: HashSet<BlockId>,
    pub orders: Vec<Order>,
    /// The [`Datanodes::sessions`] as of which it was told of its peers, and in answer to which heartbeat.
    told: Option<(u64, u64)>,
}

impl Datanode {
    pub fn is_live(&self, liveness: Liveness) -> bool {
        liveness.now.saturating_duration_since(self.heard_at) < liveness.dead_after
    }

    /// Whether it has working disks, and no room for a block on any.
    pub fn is_full(&self) -> bool {
        self.capacity_bytes > 0 && self.free_bytes < MAX_BLOCK_BYTES
    }

    /// Whether it can be given a block.
    pub fn has_room(&self) -> bool {
        self.free_bytes >= MAX_BLOCK_BYTES && !self.is_stopping
    }

    pub fn is_damaged(&self, block: BlockId) -> bool {
        self.damaged.contains(&block)
    }

    pub fn holds(&self, block: BlockId) -> bool {
        self.blocks.contains(&block)
    }
}

#[derive(Default)]
pub(crate) struct Datanodes {
    nodes: BTreeMap<NodeId, Datanode>,
    /// Includes blocks that the state does not know. Those are left alone.
    holders: HashMap<BlockId, Vec<NodeId>>,
    /// The blocks whose number of replicas may be wrong.
    pub(super) unsettled: HashSet<BlockId>,
    /// Every reported block that the state does not know is among these.
    unexamined: HashSet<BlockId>,
    /// How many have started.
    sessions: u64,
    pub(super) salvages: Salvages,
    pub throughput: Throughput,
}

impl Datanodes {
    pub fn is_stopping(&self, node: NodeId) -> bool {
        self.get(node).is_some_and(|node| node.is_stopping)
    }

    pub(super) fn get(&self, node: NodeId) -> Option<&Datanode> {
        self.nodes.get(&node)
    }

    pub(super) fn get_mut(&mut self, node: NodeId) -> Option<&mut Datanode> {
        self.nodes.get_mut(&node)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Datanode> {
        self.nodes.values()
    }

    pub fn live(&self, liveness: Liveness) -> impl Iterator<Item = &Datanode> {
        self.all().filter(move |node| node.is_live(liveness))
    }

    pub(super) fn holders(&self, block: BlockId) -> impl Iterator<Item = &Datanode> + Clone {
        self.holders.get(&block).into_iter().flatten().filter_map(|node| self.nodes.get(node))
    }

    pub(super) fn live_holders(
        &self,
        block: BlockId,
        liveness: Liveness,
    ) -> impl Iterator<Item = &Datanode> + Clone {
        self.holders(block).filter(move |node| node.is_live(liveness))
    }

    /// The reported blocks that are not known. Each that is known is asked about only once.
    pub(super) fn unknown(&mut self, is_known: impl Fn(BlockId) -> bool) -> Vec<BlockId> {
        self.unexamined.retain(|&block| !is_known(block));
        self.unexamined.shrink_to_fit();
        self.unexamined.iter().copied().collect()
    }

    /// Notes that the state has dropped a block.
    pub(super) fn disown(&mut self, block: BlockId) {
        self.unexamined.extend(self.holders.contains_key(&block).then_some(block));
    }

    /// Every block that a datanode has reported, in order, from the one after `after`.
    pub fn reported_blocks(&self, after: Option<BlockId>) -> Vec<BlockId> {
        let mut blocks: Vec<_> =
            self.holders.keys().copied().filter(|&b| Some(b) > after).collect();
        blocks.sort_unstable();
        blocks
    }

    pub(super) fn unsettle_blocks_of(&mut self, node: NodeId) {
        self.unsettled.extend(self.nodes.get(&node).into_iter().flat_map(|node| &node.blocks));
    }

    pub(super) fn add_replica(&mut self, block: BlockId, id: NodeId) {
        if self.nodes.get_mut(&id).is_some_and(|node| node.blocks.insert(block)) {
            self.holders.entry(block).or_default().push(id);
            self.unexamined.insert(block);
            self.unsettled.insert(block);
        }
    }

    fn set_damaged(&mut self, block: BlockId, id: NodeId, is_damaged: bool) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.verified.remove(&block);
        if is_damaged {
            node.damaged.insert(block);
        } else {
            node.damaged.remove(&block);
        }
        self.unsettled.insert(block);
    }

    fn remove_replica(&mut self, block: BlockId, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            let Datanode { blocks, damaged, doomed, verified, asked, .. } = node;
            for set in [blocks, damaged, doomed, verified, asked] {
                set.remove(&block);
            }
        }
        let holders = self.holders.entry(block).or_default();
        holders.retain(|holder| *holder != id);
        if holders.is_empty() {
            self.holders.remove(&block);
            self.unexamined.remove(&block);
        }
        self.unsettled.insert(block);
    }

    /// Has every known replica of a block that the replicated state has doomed deleted.
    pub fn doom(&mut self, block: BlockId) {
        for holder in self.holders.get(&block).into_iter().flatten() {
            self.nodes.get_mut(holder).map(|node| node.doomed.insert(block));
        }
    }

    /// Takes in a heartbeat, unless it does not follow on from the last.
    pub fn note(&mut self, name: &str, heartbeat: &Heartbeat, now: Instant) -> bool {
        let id = heartbeat.peer.node;
        let known = self.nodes.get(&id).filter(|node| node.session == heartbeat.session);
        // A repeated heartbeat predates the last reply's orders, so its checks do not answer them.
        let is_repeat = known.is_some_and(|node| node.sequence == heartbeat.sequence);
        match known.map(|node| heartbeat.sequence.checked_sub(node.sequence)) {
            // The same heartbeat again changes nothing.
            Some(Some(0 | 1)) => {}
            None if heartbeat.sequence == 0 => self.start_session(name, heartbeat, now),
            _ => return false,
        }
        for &(block, event) in &heartbeat.events {
            self.salvages.note(block, id, event);
            match event {
                BlockEvent::Added => self.add_replica(block, id),
                BlockEvent::Removed => self.remove_replica(block, id),
                BlockEvent::Damaged => self.set_damaged(block, id, true),
                BlockEvent::Repaired => self.set_damaged(block, id, false),
                BlockEvent::Salvaged => {}
                BlockEvent::Verified if is_repeat => {}
                BlockEvent::Verified => {
                    if let Some(node) = self.get_mut(id) {
                        node.verified.extend(node.asked.take(&block));
                    }
                }
            }
        }
        if let Some(node) = self.nodes.get_mut(&id) {
            (node.sequence, node.heard_at) = (heartbeat.sequence, now);
            (node.capacity_bytes, node.free_bytes) =
                (heartbeat.capacity_bytes, heartbeat.free_bytes);
            node.has_reported |= heartbeat.is_complete;
            node.is_stopping = heartbeat.load.is_stopping;
        }
        self.throughput.note(id, heartbeat.load, now);
        true
    }

    fn start_session(&mut self, name: &str, heartbeat: &Heartbeat, now: Instant) {
        // A datanode that was given empty disks has a new id, and its old self is gone for good.
        let Heartbeat { peer, rack, session, .. } = heartbeat;
        let is_replaced = |old: &Datanode| {
            old.peer.node == peer.node || (old.peer.address == peer.address && old.name == name)
        };
        let replaced: Vec<_> = self.all().filter(|n| is_replaced(n)).map(|n| n.peer.node).collect();
        for id in replaced {
            for block in self.nodes.remove(&id).into_iter().flat_map(|old| old.blocks) {
                self.remove_replica(block, id);
            }
        }
        tracing::info!("datanode {name} is reporting from {}", peer.address);
        let (blocks, damaged, doomed, verified, asked, orders) = Default::default();
        let node = Datanode {
            peer: peer.clone(),
            name: name.to_owned(),
            rack: rack.clone(),
            capacity_bytes: 0,
            free_bytes: 0,
            is_stopping: false,
            heard_at: now,
            session: *session,
            sequence: 0,
            has_reported: false,
            blocks,
            damaged,
            doomed,
            verified,
            asked,
            orders,
            told: None,
        };
        self.sessions += 1;
        self.nodes.insert(peer.node, node);
    }

    /// All datanodes, for the reply to a heartbeat whose sender may not know them. A heartbeat that
    /// is repeated has not had its reply.
    pub fn news_of_peers(&mut self, heartbeat: &Heartbeat) -> Option<Vec<Peer>> {
        let told = &mut self.nodes.get_mut(&heartbeat.peer.node)?.told;
        if told.is_some_and(|(sessions, at)| sessions == self.sessions && at != heartbeat.sequence)
        {
            return None;
        }
        *told = Some((self.sessions, heartbeat.sequence));
        Some(self.all().map(|node| node.peer.clone()).collect())
    }

    pub(super) fn take_orders(&mut self, id: NodeId) -> Vec<Order> {
        let Some(node) = self.nodes.get_mut(&id) else { return Vec::new() };
        for order in &node.orders {
            if let Order::Verify(block, _) = order {
                node.asked.insert(*block);
            }
        }
        let deletes = node.doomed.iter().take(DELETES_PER_HEARTBEAT).copied().map(Order::Delete);
        node.orders.drain(..).chain(deletes).collect()
    }

    pub(super) fn forget_checks(&mut self) {
        for node in self.nodes.values_mut() {
            (node.verified, node.asked) = Default::default();
        }
    }

    pub(super) fn withdraw_orders(&mut self, is_withdrawn: impl Fn(&Datanode) -> bool) {
        self.nodes.values_mut().filter(|node| is_withdrawn(node)).for_each(|n| n.orders.clear());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heartbeat(node: NodeId, sequence: u64, events: Vec<(BlockId, BlockEvent)>) -> Heartbeat {
        Heartbeat {
            peer: Peer { node, address: String::new() },
            rack: String::new(),
            capacity_bytes: 0,
            free_bytes: 0,
            load: Default::default(),
            session: 0,
            sequence,
            events,
            is_complete: true,
        }
    }

    #[test]
    fn unknown_blocks_are_found_without_looking_at_the_known_ones_again() {
        let (mut datanodes, node) = (Datanodes::default(), NodeId(1));
        let [known, unknown] = [1, 2].map(BlockId);
        let added = [known, unknown].map(|block| (block, BlockEvent::Added));
        datanodes.note("node", &heartbeat(node, 0, added.into()), Instant::now());
        assert_eq!(datanodes.unknown(|block| block == known), [unknown]);
        assert_eq!(datanodes.unknown(|_| false), [unknown]);

        datanodes.disown(known);
        let removed = vec![(unknown, BlockEvent::Removed)];
        datanodes.note("node", &heartbeat(node, 1, removed), Instant::now());
        assert_eq!(datanodes.unknown(|_| false), [known]);
    }

    #[test]
    fn a_check_counts_only_if_its_news_was_written_after_the_order_for_it() {
        let (mut datanodes, node, block) = (Datanodes::default(), NodeId(1), BlockId(1));
        let counts = |datanodes: &mut Datanodes, sequence| {
            let events = vec![(block, BlockEvent::Added), (block, BlockEvent::Verified)];
            let heartbeat = heartbeat(node, sequence, events);
            assert!(datanodes.note("node", &heartbeat, Instant::now()));
            datanodes.get(node).unwrap().verified.contains(&block)
        };
        assert!(!counts(&mut datanodes, 0));
        datanodes.get_mut(node).unwrap().orders.push(Order::Verify(block, None));
        datanodes.take_orders(node);
        assert!(!counts(&mut datanodes, 0));
        assert!(counts(&mut datanodes, 1));
    }
}
