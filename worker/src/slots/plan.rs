//! Which piles a slot holds, and where. No I/O.
//!
//! Every worker takes the dataset's piles in order of id, which is random, for as long as they fit
//! in the slot, and keeps those whose home it is. So they agree without talking, the slot never
//! holds more than its capacity, and nothing that readers do changes what it holds. Under shuffled
//! epochs no other choice hits more often, and a cache that evicts hits far less often.

use std::collections::HashSet;

use phdfs_client::internal::distance;
use phdfs_common::{
    ids::{NodeId, PileId},
    wire::slots::{Amount, Duty, PileLoad},
};

/// One datanode's part of a slot.
#[derive(Default)]
pub(super) struct Plan {
    /// The whole dataset.
    pub total: Amount,
    pub wanted: Vec<PileLoad>,
    /// Those that are wanted, and those that may stay if they are there.
    pub allowed: HashSet<PileId>,
}

impl Plan {
    /// `piles` are in order of id. Those that only old versions reach get the room that is left.
    pub fn new(piles: &[PileLoad], duty: &Duty, node: NodeId) -> Self {
        let (live, old): (Vec<_>, Vec<_>) =
            piles.iter().partition(|pile| pile.live != Amount::default());
        let mut plan = Self::default();
        let mut room = duty.capacity_bytes;
        for &pile in live.into_iter().chain(old) {
            plan.total = plan.total + pile.live;
            let Some(left) = room.checked_sub(pile.data_bytes.into()) else { continue };
            room = left;
            if duty.nodes.iter().min_by_key(|&&other| distance(pile.id, other)) == Some(&node) {
                plan.allowed.insert(pile.id);
                // A source no longer has what only old versions reach.
                if pile.live != Amount::default() || duty.source.is_none() {
                    plan.wanted.push(pile);
                }
            }
        }
        plan
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::ids::DatasetId;

    use super::*;

    #[test]
    fn readers_and_workers_of_every_version_agree_on_a_piles_home() {
        assert_eq!(distance(PileId(0x0123_4567_89ab_cdef), NodeId(42)), 0x47853c74d157dbad);
    }

    #[test]
    fn the_nodes_fill_the_slot_between_them_and_a_new_node_takes_only_its_share() {
        let live = Amount { files: 1, bytes: 10 };
        let piles: Vec<_> = (0..1000)
            .map(|id| PileLoad { id: PileId(id), entries: 1, data_bytes: 10, live })
            .collect();
        let shares = |nodes: u64| {
            let duty = Duty {
                dataset: DatasetId(0),
                dataset_name: "ds".to_owned().try_into().unwrap(),
                stamp: 0,
                capacity_bytes: 4005,
                nodes: (0..nodes).map(|node| NodeId(node << 32)).collect(),
                source: None,
            };
            duty.nodes
                .iter()
                .map(|&node| Plan::new(&piles, &duty, node).allowed)
                .collect::<Vec<_>>()
        };
        let (three, four) = (shares(3), shares(4));
        for shares in [&three, &four] {
            assert_eq!(shares.iter().map(HashSet::len).sum::<usize>(), 400);
            assert_eq!(shares.iter().flatten().collect::<HashSet<_>>().len(), 400);
        }
        assert!(three.iter().zip(&four).all(|(before, after)| after.is_subset(before)));
        assert!((70..130).contains(&four[3].len()));
    }
}
