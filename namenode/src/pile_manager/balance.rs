//! Moving replicas from datanodes that hold more than their share to those that hold less.
//!
//! A share is in proportion to capacity. A move is a copy, which leaves a surplus that repair trims
//! with all its usual care, so a move that is cut short loses nothing. Each move narrows the gap
//! between its two datanodes, and none leaves a block on fewer racks.

use std::collections::HashMap;

use phdfs_common::{
    ids::{BlockId, NodeId},
    limits::MAX_BLOCK_BYTES,
};

use super::{Liveness, PileManager, datanodes::Datanode};

/// Fewer than repair allows itself, so that a repair need not wait for a rebalance.
const MOVES_PER_DATANODE: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Move {
    pub from: NodeId,
    pub to: NodeId,
}

/// A datanode as it will be once the moves under way are done.
struct Usage<'a> {
    node: &'a Datanode,
    /// The bytes by which it is over its share.
    excess: i64,
    tolerance: i64,
    moves: usize,
}

impl PileManager {
    /// Even a block of empty files weighs something.
    fn weight(&self, block: BlockId) -> i64 {
        self.blocks.get(&block).map_or(0, |row| row.data_bytes as i64 + 1)
    }

    /// Starts a few moves, and gives the bytes that are still to move: 0 when none is under way.
    pub fn rebalance(&mut self, tolerance_percent: u8, liveness: Liveness) -> u64 {
        let (mut usages, mut started) = (self.usages(tolerance_percent, liveness), HashMap::new());
        while let Some((block, from, to)) = self.next_move(&usages, &started, liveness) {
            for (at, sign) in [(from, -1), (to, 1)] {
                usages[at].excess += sign * self.weight(block);
                usages[at].moves += 1;
            }
            let (from, to) = (usages[from].node.peer.node, usages[to].node.peer.node);
            started.insert(block, Move { from, to });
        }
        let to_come: i64 = usages.iter().map(|usage| usage.excess.max(0)).sum();
        started.into_iter().for_each(|(block, step)| self.start_move(block, step, liveness));
        let under_way: i64 = self.repairs.moves.keys().map(|&block| self.weight(block)).sum();
        if under_way == 0 { 0 } else { (under_way + to_come) as u64 }
    }

    fn usages(&self, tolerance_percent: u8, liveness: Liveness) -> Vec<Usage<'_>> {
        let weigh = |node| {
            let mut usage = Usage { node, excess: 0, tolerance: 0, moves: 0 };
            usage.excess = node.blocks.iter().map(|&block| self.weight(block)).sum();
            for (&block, step) in &self.repairs.moves {
                let (gives, takes) = (step.from == node.peer.node, step.to == node.peer.node);
                usage.moves += usize::from(gives || takes);
                let held = node.holds(block);
                usage.excess +=
                    (i64::from(takes && !held) - i64::from(gives && held)) * self.weight(block);
            }
            usage
        };
        let mut usages: Vec<_> =
            self.staying(liveness).filter(|node| node.has_reported).map(weigh).collect();
        let stored: i64 = usages.iter().map(|usage| usage.excess).sum();
        let capacity: f64 = usages.iter().map(|usage| usage.node.capacity_bytes as f64).sum();
        for usage in &mut usages {
            let share = (stored as f64 * usage.node.capacity_bytes as f64 / capacity) as i64;
            usage.excess -= share;
            usage.tolerance = share / 100 * i64::from(tolerance_percent);
        }
        usages
    }

    /// A block, and the positions of the datanodes that it is to leave and to reach.
    fn next_move(
        &self,
        usages: &[Usage],
        started: &HashMap<BlockId, Move>,
        liveness: Liveness,
    ) -> Option<(BlockId, usize, usize)> {
        let mut idle: Vec<_> =
            (0..usages.len()).filter(|&at| usages[at].moves < MOVES_PER_DATANODE).collect();
        idle.sort_by_key(|&at| usages[at].excess);
        let pairs = idle.iter().rev().flat_map(|&from| idle.iter().map(move |&to| (from, to)));
        let mut pairs = pairs.filter(|&(from, to)| {
            let (from, to) = (&usages[from], &usages[to]);
            from.excess - to.excess > to.tolerance
                && to.node.free_bytes >= MAX_BLOCK_BYTES
                && (from.excess > from.tolerance || -to.excess > to.tolerance)
        });
        pairs.find_map(|(from_at, to_at)| {
            let (from, to) = (&usages[from_at], &usages[to_at]);
            let block = from.node.blocks.iter().find(|&&block| {
                (1..from.excess - to.excess).contains(&self.weight(block))
                    && self.can_move(block, from.node, to.node, started, liveness)
            })?;
            Some((*block, from_at, to_at))
        })
    }

    fn can_move(
        &self,
        block: BlockId,
        from: &Datanode,
        to: &Datanode,
        started: &HashMap<BlockId, Move>,
        liveness: Liveness,
    ) -> bool {
        // The members of a stripe are to each other as the replicas of a block are.
        let blocks = self.with_stripe(block);
        let holders = blocks.iter().flat_map(|&block| self.datanodes.holders(block));
        let holders = holders.filter(|node| !self.is_leaving(node));
        let on_rack = |rack: &str| holders.clone().filter(|node| node.rack == rack).count();
        let keeps_racks = from.rack == to.rack || on_rack(&to.rack) < on_rack(&from.rack);
        let is_settled = |&block: &BlockId| {
            let Some(row) = self.blocks.get(&block) else { return false };
            let wanted = match self.stripe(block) {
                Some(row) => (!row.is_retiring).then_some(1),
                None => self.datasets.get(&row.dataset).map(|own| own.replication.into()),
            };
            let staying = self.datanodes.holders(block).filter(|node| !self.is_leaving(node));
            row.trim.is_none()
                && !to.holds(block)
                && !self.repairs.moves.contains_key(&block)
                && !started.contains_key(&block)
                && wanted == Some(staying.clone().count())
                && staying.clone().all(|node| node.is_live(liveness) && !node.is_damaged(block))
        };
        keeps_racks && blocks.iter().all(is_settled)
    }
}
