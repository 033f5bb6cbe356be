//! Dividing a dataset among the nodes of a job. No I/O.
//!
//! Samples are dealt in key order, in rounds of one for each rank, so that any run of keys, such as
//! a class, is shared in proportion to the nodes' ranks. Each round has its own random order, or
//! classes that alternate would go to different nodes.
//!
//! A copy does not store who has what, but works it out when it is opened. So none of this may
//! ever change.

use std::{collections::BTreeMap, iter::repeat_n, ops::Range};

use serde::{Deserialize, Serialize};

use crate::{Epoch, Error, Fields, Result, manifest::Manifest, order::derive};

const MAX_RANKS: usize = 1 << 20;
/// Any number that is unlikely to be the seed of an epoch.
const DEALING_SEED: u64 = u64::from_le_bytes(*b"partitio");

/// One node's place in a job. Its share of a dataset is a fair sample, in proportion to its ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("the partition of node {node}, for ranks {:?} of {}", self.ranks(), rank_nodes.len())]
pub struct Partition {
    rank_nodes: Vec<usize>,
    node: usize,
    /// Without it, the share is one run of samples. That is what a label of 0.1.0 means.
    #[serde(default)]
    is_dealt: bool,
}

/// Each node's ranks and its run of `samples`, by node number.
pub(crate) fn shares(
    rank_nodes: &[usize],
    samples: usize,
) -> BTreeMap<usize, (Vec<usize>, Range<usize>)> {
    let mut nodes = BTreeMap::<_, (Vec<_>, _)>::new();
    for (rank, &node) in rank_nodes.iter().enumerate() {
        nodes.entry(node).or_default().0.push(rank);
    }
    let (edge, mut before) = (|ranks: usize| ranks * samples / rank_nodes.len(), 0);
    for (ranks, share) in nodes.values_mut() {
        *share = edge(before)..edge(before + ranks.len());
        before += ranks.len();
    }
    nodes
}

impl Partition {
    /// The partition of `node`, where `rank_nodes[rank]` is each rank's node.
    pub fn new(rank_nodes: impl Into<Vec<usize>>, node: usize) -> Result<Self> {
        let rank_nodes = rank_nodes.into();
        if !rank_nodes.contains(&node) {
            let why = "no rank runs on it; nodes are numbered from 0";
            return Err(Error::invalid(format!("node {node}"), why));
        }
        Ok(Self { rank_nodes, node, is_dealt: true })
    }

    /// The partition of `node` among `nodes` that each run the next `ranks_per_node` ranks.
    pub fn even(nodes: usize, ranks_per_node: usize, node: usize) -> Result<Self> {
        let ranks = nodes.saturating_mul(ranks_per_node);
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(Error::invalid("node layout", format!("it needs 1 to {MAX_RANKS} ranks")));
        }
        Self::new((0..ranks).map(|rank| rank / ranks_per_node).collect::<Vec<_>>(), node)
    }

    /// Each rank's node.
    pub fn rank_nodes(&self) -> &[usize] {
        &self.rank_nodes
    }

    /// This node.
    pub fn node(&self) -> usize {
        self.node
    }

    /// Whether its samples were dealt from all over the dataset. Those of a copy that phdfs 0.1.0
    /// staged are one run in key order.
    pub fn is_dealt(&self) -> bool {
        self.is_dealt
    }

    /// For each of `samples` in key order, the position of its node among the nodes.
    fn divide(&self, samples: usize) -> Vec<u32> {
        let (shares, ranks) = (shares(&self.rank_nodes, samples), self.rank_nodes.len());
        // Each node's position, as often as `count` says, given its ranks and its samples.
        let repeated = |count: &dyn Fn(usize, usize) -> usize| -> Vec<u32> {
            let counts = shares.values().map(|(ranks, share)| count(ranks.len(), share.len()));
            (0..).zip(counts).flat_map(|(position, count)| repeat_n(position, count)).collect()
        };
        if !self.is_dealt {
            return repeated(&|_, samples| samples);
        }
        let whole_rounds = samples / ranks;
        let mut owners = repeated(&|ranks, _| ranks).repeat(whole_rounds);
        owners.extend(repeated(&|ranks, samples| samples - ranks * whole_rounds));
        for (number, round) in (0..).zip(owners.chunks_mut(ranks)) {
            let key = derive(DEALING_SEED, number);
            for last in 1..round.len() {
                round.swap(last, (derive(key, last as u64) % (last as u64 + 1)) as usize);
            }
        }
        owners
    }

    /// The ranks on this node.
    pub fn ranks(&self) -> Vec<usize> {
        (0..self.rank_nodes.len()).filter(|&rank| self.rank_nodes[rank] == self.node).collect()
    }

    /// The epoch as this node's ranks see it, if they alone were the job.
    pub(crate) fn localize(&self, epoch: &Epoch) -> Result<Epoch> {
        let (ranks, Epoch { rank, world_size, seed, start, .. }) = (self.ranks(), *epoch);
        let own = ranks.binary_search(&rank).ok().filter(|_| world_size == self.rank_nodes.len());
        let own = own.ok_or_else(|| {
            let why = format!("this copy is {self}; stage it again for another node layout");
            Error::invalid(format!("rank {rank} of {world_size}"), why)
        })?;
        let in_last_round = ranks.partition_point(|&rank| rank < start % world_size);
        let start = start / world_size * ranks.len() + in_last_round;
        Ok(epoch.seed(derive(seed, self.node as u64)).rank(own, ranks.len()).start_at(start))
    }
}

/// Which node holds each file.
pub(crate) struct Owners {
    pub partition: Partition,
    /// Positions among the nodes. A file that is in no complete sample, such as a list of classes,
    /// is on every node.
    by_file: Vec<u32>,
    own: u32,
}

const EVERY_NODE: u32 = u32::MAX;

impl Owners {
    pub fn new(partition: Partition, manifest: &Manifest, fields: Option<&Fields>) -> Result<Self> {
        let table = fields.map(|f| f.samples(manifest.len(), |file| manifest.path(file)));
        let table = table.transpose()?;
        let samples: Option<Vec<_>> = fields.zip(table.as_ref()).map(|(fields, table)| {
            let all = table.iter().map(|(_, members)| members);
            all.filter(|members| fields.missing(members).is_none()).collect()
        });
        let count = samples.as_ref().map_or(manifest.len(), Vec::len);
        let nodes = shares(&partition.rank_nodes, count);
        if let Some((node, _)) = nodes.iter().find(|(_, (_, share))| share.is_empty()) {
            let why = format!("{count} samples leave node {node} with none");
            return Err(Error::invalid("node layout", why));
        }
        let Some(own) = nodes.keys().position(|&node| node == partition.node) else {
            return Err(Error::invalid(format!("node {}", partition.node), "no rank runs on it"));
        };
        let mut by_file = partition.divide(count);
        if let Some(samples) = samples {
            let by_sample = std::mem::replace(&mut by_file, vec![EVERY_NODE; manifest.len()]);
            for (members, position) in samples.into_iter().zip(by_sample) {
                members.iter().for_each(|member| by_file[member.file as usize] = position);
            }
        }
        Ok(Self { partition, by_file, own: own as u32 })
    }

    /// The same for a manifest that has only these of the files.
    pub fn narrow(self, files: &[usize]) -> Self {
        Self { by_file: files.iter().map(|&file| self.by_file[file]).collect(), ..self }
    }

    pub fn holds(&self, file: usize) -> bool {
        [self.own, EVERY_NODE].contains(&self.by_file[file])
    }

    /// This node's position among the nodes.
    pub fn own(&self) -> usize {
        self.own as usize
    }

    /// The position of the first node that holds all of `files`.
    pub fn of_sample(&self, files: impl Iterator<Item = usize>) -> Option<usize> {
        let mut nodes = files.map(|file| self.by_file[file]).filter(|&node| node != EVERY_NODE);
        let first = nodes.next().unwrap_or(0);
        nodes.all(|node| node == first).then_some(first as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_gets_its_share_of_every_class_whether_classes_are_runs_or_alternate() {
        let (rank_nodes, samples) = ([7, 2, 7, 7, 4], 10_003);
        let owners = Partition::new(rank_nodes, 2).unwrap().divide(samples);
        for (position, (ranks, share)) in (0..).zip(shares(&rank_nodes, samples).into_values()) {
            let own = || (0..samples).filter(|&sample| owners[sample] == position);
            assert_eq!(own().count(), share.len());
            for class in 0..5 {
                let (fair, in_run) = (400 * ranks.len(), own().filter(|at| at / 2000 == class));
                assert_eq!(in_run.count(), fair);
                assert!(own().filter(|at| at % 5 == class).count().abs_diff(fair) < 80);
            }
        }
    }

    #[test]
    fn the_dealing_that_copies_rely_on_stays_as_it_is() {
        let owners = Partition::new([0, 1, 1, 2], 0).unwrap().divide(14);
        assert_eq!(owners, [1, 2, 1, 0, 0, 2, 1, 1, 2, 1, 0, 1, 1, 2]);
    }
}
