//! Which datanodes get a replica, and which gives one up.

use phdfs_common::wire::Peer;

use super::datanodes::Datanode;

/// Picks up to `count` of `candidates` for a block whose other replicas are on `racks`.
///
/// Each comes from a rack that has the fewest replicas so far, with a chance in proportion to its
/// free space. So disks fill evenly, and writers that choose at the same moment do not all pick
/// the emptiest.
pub(super) fn choose<'a>(
    mut candidates: Vec<&'a Datanode>,
    mut racks: Vec<&'a str>,
    count: usize,
    random: &mut fastrand::Rng,
) -> Vec<Peer> {
    candidates.retain(|node| node.has_room());
    // The order of exponential waits, at rates that are the weights, is a weighted shuffle.
    let mut wait = |node: &Datanode| -(1.0 - random.f64()).ln() / node.free_bytes as f64;
    let mut shuffled: Vec<_> = candidates.into_iter().map(|node| (wait(node), node)).collect();
    shuffled.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut chosen = Vec::new();
    while chosen.len() < count {
        let crowding = |&at: &usize| racks.iter().filter(|&&r| r == shuffled[at].1.rack).count();
        let Some(best) = (0..shuffled.len()).min_by_key(crowding) else { break };
        let (_, node) = shuffled.remove(best);
        racks.push(&node.rack);
        chosen.push(node.peer.clone());
    }
    chosen
}

/// The holder to drop a surplus replica: one on the most crowded rack, and there the fullest.
pub(super) fn surplus<'a>(holders: &[&'a Datanode]) -> Option<&'a Datanode> {
    let crowding = |node: &Datanode| holders.iter().filter(|other| other.rack == node.rack).count();
    let rank =
        |node: &&Datanode| (crowding(node), std::cmp::Reverse(node.free_bytes), node.peer.node);
    holders.iter().copied().max_by_key(rank)
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use phdfs_common::{ids::NodeId, wire::heartbeat::Heartbeat};

    use super::{super::datanodes::Datanodes, *};

    /// How often in 3,000 blocks each of these racks and free gibibytes is picked.
    fn picks(nodes: &[(&str, u64)], count: usize) -> Vec<usize> {
        let mut datanodes = Datanodes::default();
        for (&(rack, free), id) in nodes.iter().zip(0..) {
            let heartbeat = Heartbeat {
                peer: Peer { node: NodeId(id), address: id.to_string() },
                rack: rack.into(),
                capacity_bytes: 1 << 40,
                free_bytes: free << 30,
                load: Default::default(),
                session: 0,
                sequence: 0,
                events: Vec::new(),
                is_complete: true,
            };
            assert!(datanodes.note("node", &heartbeat, Instant::now()));
        }
        let all: Vec<_> =
            (0..nodes.len() as u64).map(|id| datanodes.get(NodeId(id)).unwrap()).collect();
        let (mut picks, mut random) = (vec![0; nodes.len()], fastrand::Rng::with_seed(1));
        for _ in 0..3000 {
            for peer in choose(all.clone(), Vec::new(), count, &mut random) {
                picks[peer.node.0 as usize] += 1;
            }
        }
        picks
    }

    #[test]
    fn blocks_follow_free_space_and_never_go_to_a_full_node() {
        let picks = picks(&[("a", 100), ("a", 200), ("a", 0)], 1);
        assert!(picks[0].abs_diff(1000) < 100 && picks[1].abs_diff(2000) < 100, "{picks:?}");
        assert_eq!(picks[2], 0);
    }

    #[test]
    fn a_second_rack_is_used_however_little_room_it_has() {
        assert_eq!(picks(&[("a", 900), ("a", 900), ("b", 1)], 2)[2], 3000);
    }
}
