//! Giving each member of a stripe a *home*: a datanode that holds it, and is home to no other.
//!
//! Homes are worked out from the replicas whenever they are needed, and are never stored. Taking as
//! many as possible, with at most so many on one rack, is a matching problem on a few dozen edges.

use std::collections::HashMap;

use phdfs_common::ids::NodeId;

use super::datanodes::Datanode;

pub(super) struct Homes<'a> {
    /// By member.
    pub nodes: Vec<Option<&'a Datanode>>,
    per_rack: usize,
}

impl<'a> Homes<'a> {
    /// `holders` has each member's candidates, the preferred one first.
    pub fn on_any_racks(holders: &[Vec<&'a Datanode>]) -> Self {
        Self::new(holders, holders.len())
    }

    /// The same with as few members on one rack as `cluster` allows. Members whose replicas do not
    /// fit that are left without a home.
    pub fn spread(holders: &[Vec<&'a Datanode>], cluster: &Racks<'a>) -> Self {
        let width = holders.len();
        let is_possible = |&most: &usize| {
            cluster.0.values().map(|rack| rack.len().min(most)).sum::<usize>() >= width
        };
        let mut tries = (1..width).filter(is_possible).map(|most| Self::new(holders, most));
        tries
            .find(|homes| homes.can_be_completed(cluster))
            .unwrap_or_else(|| Self::on_any_racks(holders))
    }

    fn new(holders: &[Vec<&'a Datanode>], per_rack: usize) -> Self {
        let mut homes = Self { nodes: vec![None; holders.len()], per_rack };
        for member in 0..holders.len() {
            homes.place(member, holders, &mut Vec::new());
        }
        homes
    }

    /// Finds a home for a member, moving others to other replicas of theirs if that makes room.
    fn place(
        &mut self,
        member: usize,
        holders: &[Vec<&'a Datanode>],
        tried: &mut Vec<NodeId>,
    ) -> bool {
        for &node in &holders[member] {
            if tried.contains(&node.peer.node) {
                continue;
            }
            tried.push(node.peer.node);
            let in_the_way: Vec<_> = match self.is_home(node) {
                true => self.members(|home| home.peer.node == node.peer.node).collect(),
                false if self.on_rack(&node.rack) == self.per_rack => {
                    self.members(|home| home.rack == node.rack).collect()
                }
                false => Vec::new(),
            };
            self.nodes[member] = Some(node);
            if in_the_way.is_empty() {
                return true;
            }
            for other in in_the_way {
                let home = self.nodes[other].take();
                if self.place(other, holders, tried) {
                    return true;
                }
                self.nodes[other] = home;
            }
            self.nodes[member] = None;
        }
        false
    }

    fn members(&self, is_chosen: impl Fn(&Datanode) -> bool) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(move |&member| self.nodes[member].is_some_and(&is_chosen))
    }

    /// The members that have a home.
    pub fn count(&self) -> usize {
        self.members(|_| true).count()
    }

    fn is_home(&self, node: &Datanode) -> bool {
        self.members(|home| home.peer.node == node.peer.node).next().is_some()
    }

    fn on_rack(&self, rack: &str) -> usize {
        self.members(|home| home.rack == rack).count()
    }

    /// Whether `node` could be the home of one more member, once those `coming` are homes too.
    pub fn has_place_for(&self, node: &Datanode, coming: &[&Datanode]) -> bool {
        let neighbours = coming.iter().filter(|other| other.rack == node.rack);
        !self.is_home(node)
            && coming.iter().all(|other| other.peer.node != node.peer.node)
            && self.on_rack(&node.rack) + neighbours.count() < self.per_rack
    }

    fn can_be_completed(&self, cluster: &Racks) -> bool {
        let places = cluster.0.iter().map(|(rack, nodes)| {
            let spare = nodes.iter().filter(|node| node.has_room() && !self.is_home(node));
            spare.take(self.per_rack - self.on_rack(rack)).count()
        });
        let lacking = self.nodes.len() - self.count();
        lacking == 0 || places.sum::<usize>() >= lacking
    }
}

/// The datanodes that may be homes, by rack.
pub(super) struct Racks<'a>(HashMap<&'a str, Vec<&'a Datanode>>);

impl<'a> FromIterator<&'a Datanode> for Racks<'a> {
    fn from_iter<I: IntoIterator<Item = &'a Datanode>>(nodes: I) -> Self {
        let mut racks = HashMap::<_, Vec<_>>::new();
        nodes.into_iter().for_each(|node| racks.entry(node.rack.as_str()).or_default().push(node));
        Self(racks)
    }
}
