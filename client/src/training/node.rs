//! Steps for a node that holds only its own partition.
//!
//! Its ranks are planned for as a job of their own, over as many samples a rank as every other
//! node's. So all nodes take the same steps, and a position of the job's, which counts the samples
//! of all ranks, converts to the node's by a ratio.

use super::Tail;
use crate::{Dataset, Epoch, Error, Result, local_copy::Partition};

pub(super) struct Node {
    partition: Partition,
    ranks: usize,
    /// The ranks of the nodes before this one.
    ranks_before: usize,
    /// The samples that a rank gets: in full on the node that has the fewest, and at most on any.
    fewest: usize,
    most: usize,
}

impl Node {
    pub fn of(dataset: &Dataset, samples: usize) -> Result<Option<Self>> {
        let Some(partition) = dataset.partition().cloned() else { return Ok(None) };
        let refusal = |why| Error::invalid(format!("use of {partition}"), why);
        let nodes = dataset.node_sizes().filter(|_| dataset.len() == samples).ok_or_else(|| {
            refusal(
                "other nodes cannot count a subset of it, so their steps would differ; choose \
                 samples by keys or a filter when opening it",
            )
        })?;
        if nodes.iter().any(|&(_, samples)| samples == 0) {
            return Err(refusal("a node holds none of the chosen samples; stage only those"));
        }
        let fewest = nodes.iter().map(|(ranks, samples)| samples / ranks).min().unwrap_or(0);
        let most = nodes.iter().map(|(ranks, samples)| samples.div_ceil(*ranks)).max().unwrap_or(0);
        let ranks_before =
            partition.rank_nodes().iter().filter(|&&at| at < partition.node()).count();
        Ok(Some(Self { ranks: partition.ranks().len(), ranks_before, partition, fewest, most }))
    }

    pub fn padded_samples(&self) -> usize {
        self.most * self.ranks
    }

    pub fn samples_to_take(&self, tail: Tail, is_nearest: bool) -> Result<usize> {
        let refusal = |what, why| Err(Error::invalid(format!("{what} for a partition"), why));
        match tail {
            _ if is_nearest => refusal("balance", "`nearest` draws from all nodes; use `regroup`"),
            Tail::Exact => {
                refusal("tail", "`exact` gives nodes unequal steps; use `even`, `pad` or `drop`")
            }
            Tail::Pad | Tail::Even => Ok(self.padded_samples()),
            Tail::Drop => Ok(self.fewest * self.ranks),
        }
    }

    /// The job's epoch and position as the node's ranks see them.
    pub fn localize(&self, epoch: &Epoch, position: usize) -> Result<(Epoch, usize)> {
        let own = self.partition.localize(&epoch.start_at(position))?;
        if !position.is_multiple_of(epoch.world_size) {
            let why = "it was reached with another node layout";
            return Err(Error::invalid(format!("position {position}"), why));
        }
        Ok((own, own.start))
    }

    /// The job's samples consumed when the node's ranks have consumed `samples`, equally many each.
    pub fn consumed_in_job(&self, samples: usize) -> usize {
        samples / self.ranks * self.partition.rank_nodes().len()
    }

    /// A number for the node's sample at `position` that no other sample of the job has.
    pub fn position_in_job(&self, position: usize) -> usize {
        self.consumed_in_job(position) + self.ranks_before + position % self.ranks
    }
}
