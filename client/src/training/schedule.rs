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
    fn getitem(&mut self, rank: usize, size: f64) -> Result<Drawn>;

    /// Removes a uniformly random sample.
    fn rand(&mut self, rank: usize) -> Result<Drawn>;

    /// The samples that `rank` draws from.
    fn share(&self, rank: usize) -> Result<Range<usize>>;

    /// How many samples `rank` can still draw.
    fn remaining(&self, rank: usize) -> Result<usize>;

    /// Restores all samples, and reseeds for the epoch after `epoch`.
    fn on_epoch_end(&mut self, epoch: u64);

    /// Frees all samples for good.
    fn on_train_end(&mut self);
}

/// Only this crate implements [`Scheduler`], so it can gain methods.
mod sealed {
    pub trait Sealed {}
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

/// One run of samples, and what remains of it.
struct SampleRun {
    samples: Range<usize>,
    seed: u64,
    /// Absent once training has ended.
    pool: Option<(Sizes, Pool)>,
}

impl SampleRun {
    fn new(sizes: Sizes, samples: Range<usize>, seed: u64) -> Self {
        let seed = derive(seed, samples.start as u64);
        let pool = Pool::new(&sizes, samples.clone(), derive(seed, 0));
        Self { samples, seed, pool: Some((sizes, pool)) }
    }

    fn restore(&mut self, ended_epoch: u64) {
        if let Some((sizes, pool)) = &mut self.pool {
            let key = derive(self.seed, ended_epoch.wrapping_add(1));
            *pool = Pool::new(sizes, self.samples.clone(), key);
        }
    }
}

/// Every node has all the data, so all ranks draw from one pool and the rank is ignored.
pub struct ShardedDataset {
    shares: [SampleRun; 1],
}

impl ShardedDataset {
    /// Starts at epoch 0.
    pub fn new(sizes: Sizes, seed: u64) -> Self {
        let all = 0..sizes.as_slice().len();
        Self { shares: [SampleRun::new(sizes, all, seed)] }
    }

    fn share_of(&self, _rank: usize) -> Result<usize> {
        Ok(0)
    }
}

/// Each node holds a share of the data, and its ranks draw only from that.
///
/// Shares are runs of sample numbers, in order of node number and in proportion to the nodes'
/// ranks. They are the same in every epoch, so a node needs only its own on its disks.
pub struct PartitionedDataset {
    shares: Vec<SampleRun>,
    share_of_rank: Vec<usize>,
}

impl PartitionedDataset {
    /// Starts at epoch 0. `groups[rank]` is the rank's node.
    pub fn new(sizes: Sizes, groups: &[usize], seed: u64) -> Result<Self> {
        if groups.is_empty() {
            return Err(Error::invalid("groups", "give the node of each rank"));
        }
        let (mut shares, mut share_of_rank) = (Vec::new(), vec![0; groups.len()]);
        for (ranks, samples) in local_copy::shares(groups, sizes.as_slice().len()).into_values() {
            ranks.iter().for_each(|&rank| share_of_rank[rank] = shares.len());
            shares.push(SampleRun::new(sizes.clone(), samples, seed));
        }
        Ok(Self { shares, share_of_rank })
    }

    fn share_of(&self, rank: usize) -> Result<usize> {
        self.share_of_rank.get(rank).copied().ok_or_else(|| {
            let why = format!("`groups` names {} ranks", self.share_of_rank.len());
            Error::invalid(format!("rank {rank}"), why)
        })
    }
}

macro_rules! schedule_by_share {
    ($($dataset:ty),*) => {$(
        impl sealed::Sealed for $dataset {}

        impl Scheduler for $dataset {
            fn getitem(&mut self, rank: usize, size: f64) -> Result<Drawn> {
                if size.is_nan() {
                    return Err(Error::invalid("size", "it is not a number"));
                }
                let share = self.share_of(rank)?;
                Ok(self.shares[share].pool.as_mut().and_then(|(_, pool)| pool.nearest(size)))
            }

            fn rand(&mut self, rank: usize) -> Result<Drawn> {
                let share = self.share_of(rank)?;
                Ok(self.shares[share].pool.as_mut().and_then(|(_, pool)| pool.random()))
            }

            fn share(&self, rank: usize) -> Result<Range<usize>> {
                Ok(self.shares[self.share_of(rank)?].samples.clone())
            }

            fn remaining(&self, rank: usize) -> Result<usize> {
                let pool = &self.shares[self.share_of(rank)?].pool;
                Ok(pool.as_ref().map_or(0, |(_, pool)| pool.len()))
            }

            fn on_epoch_end(&mut self, epoch: u64) {
                self.shares.iter_mut().for_each(|share| share.restore(epoch));
            }

            fn on_train_end(&mut self) {
                self.shares.iter_mut().for_each(|share| share.pool = None);
            }
        }
    )*};
}

schedule_by_share!(ShardedDataset, PartitionedDataset);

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
