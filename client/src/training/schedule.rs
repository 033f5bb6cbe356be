//! Drawing samples by size, for callers that build their own steps.

use std::ops::Range;

use super::pool::{Pool, Sizes};
use crate::{Error, Result, local_copy, order::derive};

/// A sample's number and size, or `None` when the rank has none left to draw.
pub type Drawn = Option<(usize, f64)>;

/// Hands out each sample once an epoch. The same calls give the same samples in every process.
///
/// ```
/// use phdfs_client::training::{Sizes, scheduler};
///
/// let mut samples = scheduler(Sizes::new([10.0, 20.0, 40.0])?, &[0, 0], 7, false)?;
/// assert_eq!(samples.getitem(0, 30.0)?, Some((2, 40.0)));
/// assert_eq!(samples.getitem(1, 30.0)?, Some((1, 20.0)));
/// # Ok::<(), phdfs_client::Error>(())
/// ```
pub trait Scheduler: Send + Sync + sealed::Sealed {
    /// Removes the remaining sample nearest to `size`, in O(log n). At equal distance the larger
    /// wins, and equal sizes come in seeded order.
    fn getitem(&mut self, rank: usize, size: f64) -> Result<Drawn> {
        if size.is_nan() {
            return Err(Error::invalid("size", "it is not a number"));
        }
        Ok(self.shares_mut().pool_mut(rank)?.and_then(|pool| pool.nearest(size)))
    }

    /// Removes a uniformly random sample.
    fn rand(&mut self, rank: usize) -> Result<Drawn> {
        Ok(self.shares_mut().pool_mut(rank)?.and_then(Pool::random))
    }

    /// The samples that `rank` draws from.
    fn share(&self, rank: usize) -> Result<Range<usize>> {
        let shares = self.shares();
        Ok(shares.ranges[shares.index_of(rank)?].clone())
    }

    /// How many samples `rank` can still draw.
    fn remaining(&self, rank: usize) -> Result<usize> {
        let shares = self.shares();
        Ok(shares.pools.get(shares.index_of(rank)?).map_or(0, Pool::len))
    }

    /// Restores all samples, and reseeds for the epoch after `epoch`.
    fn on_epoch_end(&mut self, epoch: u64) {
        self.shares_mut().refill(epoch.wrapping_add(1));
    }

    /// Frees all samples for good.
    fn on_train_end(&mut self) {
        let shares = self.shares_mut();
        (shares.sizes, shares.pools) = (None, Vec::new());
    }
}

/// Only this crate implements [`Scheduler`], so it can gain methods.
mod sealed {
    pub trait Sealed {
        fn shares(&self) -> &super::Shares;
        fn shares_mut(&mut self) -> &mut super::Shares;
    }
}

/// A [`PartitionedDataset`] if `partition` is set, and otherwise a [`ShardedDataset`].
pub fn scheduler(
    sizes: Sizes,
    groups: &[usize],
    seed: u64,
    partition: bool,
) -> Result<Box<dyn Scheduler>> {
    Ok(match partition {
        true => Box::new(PartitionedDataset::new(sizes, groups, seed)?),
        false => Box::new(ShardedDataset::new(sizes, seed)),
    })
}

/// The samples, cut into runs that each have their own pool.
#[derive(Debug)]
pub struct Shares {
    ranges: Vec<Range<usize>>,
    /// Each rank's share. Empty if all ranks have the only one.
    of_rank: Vec<usize>,
    seed: u64,
    /// These two are dropped when training ends.
    sizes: Option<Sizes>,
    pools: Vec<Pool>,
}

impl Shares {
    fn new(sizes: Sizes, ranges: Vec<Range<usize>>, of_rank: Vec<usize>, seed: u64) -> Self {
        let mut shares = Self { ranges, of_rank, seed, sizes: Some(sizes), pools: Vec::new() };
        shares.refill(0);
        shares
    }

    fn refill(&mut self, epoch: u64) {
        let Some(sizes) = &self.sizes else { return };
        self.pools.clear();
        for samples in &self.ranges {
            let key = derive(derive(self.seed, samples.start as u64), epoch);
            self.pools.push(Pool::new(sizes, samples.clone(), key));
        }
    }

    fn index_of(&self, rank: usize) -> Result<usize> {
        self.of_rank.get(rank).copied().or(self.of_rank.is_empty().then_some(0)).ok_or_else(|| {
            let why = format!("`groups` names {} ranks", self.of_rank.len());
            Error::invalid(format!("rank {rank}"), why)
        })
    }

    fn pool_mut(&mut self, rank: usize) -> Result<Option<&mut Pool>> {
        self.index_of(rank).map(|share| self.pools.get_mut(share))
    }
}

/// Every node has all the data, so all ranks draw from one pool and the rank is ignored.
pub struct ShardedDataset(Shares);

impl ShardedDataset {
    /// Starts at epoch 0.
    pub fn new(sizes: Sizes, seed: u64) -> Self {
        let all = 0..sizes.as_slice().len();
        Self(Shares::new(sizes, vec![all], Vec::new(), seed))
    }
}

/// Each node holds a share of the data, and its ranks draw only from that.
///
/// Shares are runs of sample numbers, in order of node number and in proportion to the nodes'
/// ranks. They are the same in every epoch, so a node needs only its own on its disks.
pub struct PartitionedDataset(Shares);

impl PartitionedDataset {
    /// Starts at epoch 0. `groups[rank]` is the rank's node.
    pub fn new(sizes: Sizes, groups: &[usize], seed: u64) -> Result<Self> {
        if groups.is_empty() {
            return Err(Error::invalid("groups", "give the node of each rank"));
        }
        let (mut ranges, mut of_rank) = (Vec::new(), vec![0; groups.len()]);
        for (ranks, samples) in local_copy::shares(groups, sizes.as_slice().len()).into_values() {
            ranks.iter().for_each(|&rank| of_rank[rank] = ranges.len());
            ranges.push(samples);
        }
        Ok(Self(Shares::new(sizes, ranges, of_rank, seed)))
    }
}

impl Scheduler for ShardedDataset {}

impl sealed::Sealed for ShardedDataset {
    fn shares(&self) -> &Shares {
        &self.0
    }

    fn shares_mut(&mut self) -> &mut Shares {
        &mut self.0
    }
}

impl Scheduler for PartitionedDataset {}

impl sealed::Sealed for PartitionedDataset {
    fn shares(&self) -> &Shares {
        &self.0
    }

    fn shares_mut(&mut self) -> &mut Shares {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(samples: &mut dyn Scheduler, rank: usize) -> Vec<usize> {
        std::iter::from_fn(|| Some(samples.getitem(rank, 1.0).unwrap()?.0)).collect()
    }

    #[test]
    fn nodes_hold_shares_in_proportion_to_their_ranks_and_leave_nothing_out() {
        let mut samples =
            scheduler(Sizes::new([1.0; 103]).unwrap(), &[7, 2, 7, 7], 0, true).unwrap();
        let (mut small, mut large) = (drain(&mut *samples, 1), drain(&mut *samples, 3));
        small.sort_unstable();
        large.sort_unstable();
        assert!(small.into_iter().eq(0..25) && large.into_iter().eq(25..103));
        assert_eq!((samples.rand(0).unwrap(), samples.share(2).unwrap()), (None, 25..103));
        assert_eq!(
            samples.rand(4).unwrap_err().to_string(),
            "invalid rank 4: `groups` names 4 ranks"
        );
    }

    #[test]
    fn each_epoch_restores_the_samples_in_a_new_order_until_training_ends() {
        let new = |seed| ShardedDataset::new(Sizes::new([1.0; 50]).unwrap(), seed);
        let mut samples = new(3);
        let first = drain(&mut samples, 99);
        assert_eq!(first, drain(&mut new(3), 0));
        assert_ne!(first, drain(&mut new(4), 0));

        samples.on_epoch_end(0);
        assert_eq!(samples.remaining(0).unwrap(), 50);
        assert_ne!(first, drain(&mut samples, 0));

        samples.on_epoch_end(1);
        samples.on_train_end();
        samples.on_epoch_end(2);
        assert_eq!(samples.rand(0).unwrap(), None);
    }
}
