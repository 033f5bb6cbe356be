//! Dividing a dataset among the nodes of a job. No I/O.

use std::{collections::BTreeMap, fmt, ops::Range};

use serde::{Deserialize, Serialize};

use crate::{Epoch, Error, Fields, Result, manifest::Manifest, order::derive};

const MAX_RANKS: usize = 1 << 20;

/// One node's place in a job. Its share of a dataset is that of
/// [`PartitionedDataset`](crate::training::PartitionedDataset).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    rank_nodes: Vec<usize>,
    node: usize,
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
        Ok(Self { rank_nodes, node })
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

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (node, ranks, all) = (self.node, self.ranks(), self.rank_nodes.len());
        write!(f, "the partition of node {node}, for ranks {ranks:?} of {all}")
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
            let all = (0..table.len()).map(|row| table.get(row).1);
            all.filter(|members| fields.missing(members).is_none()).collect()
        });
        let count = samples.as_ref().map_or(manifest.len(), Vec::len);
        let (mut by_file, mut own) = (vec![EVERY_NODE; manifest.len()], EVERY_NODE);
        for (position, (node, (_, share))) in (0..).zip(shares(&partition.rank_nodes, count)) {
            if share.is_empty() {
                let why = format!("{count} samples leave node {node} with none");
                return Err(Error::invalid("node layout", why));
            }
            own = if node == partition.node { position } else { own };
            match &samples {
                Some(samples) => (samples[share].iter().copied().flatten())
                    .for_each(|member| by_file[member.file as usize] = position),
                None => by_file[share].fill(position),
            }
        }
        if own == EVERY_NODE {
            return Err(Error::invalid(format!("node {}", partition.node), "no rank runs on it"));
        }
        Ok(Self { partition, by_file, own })
    }

    /// The same for a manifest that has only this run of the files.
    pub fn narrow(self, files: Range<usize>) -> Self {
        Self { by_file: self.by_file[files].to_vec(), ..self }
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
