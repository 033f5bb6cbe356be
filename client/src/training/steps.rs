//! Cutting an epoch into steps: a pure function, so ranks agree without talking to each other.
//!
//! A step is the next `world_size × batch_size` positions of the epoch's order, dealt to the ranks
//! in turn. What has been consumed is therefore a prefix of the order, and one number resumes it on
//! any number of ranks. [`Balance::Nearest`] has no order to take a prefix of, so its [`Cursor`]
//! also says how the earlier steps were drawn, and resuming draws them again.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    Join, Mix, Weights,
    balance::{self, Assigned},
    node::Node,
    pool::{Pool, Sizes},
};
use crate::{
    Dataset, Epoch, Error, Order, Result, Shuffle,
    order::{PileSamples, derive},
};

/// Planning a step takes memory for each rank and for each of the step's samples.
const MAX_WORLD_SIZE: usize = 1 << 20;
const MAX_STEP_SAMPLES: usize = 1 << 24;

/// What becomes of the samples that do not fill a last step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tail {
    /// The order's first samples come again, until all ranks have equally many.
    #[default]
    Pad,
    /// They are left out.
    Drop,
    /// Nothing is repeated or left out. If fewer samples than ranks are left, the step before
    /// gives up some. Only where it cannot do some ranks take one step less.
    Exact,
    /// As [`Tail::Exact`], but all ranks take the same steps, so that none is missing from a
    /// collective. With a batch size of 1, the samples left over join the last step, where some
    /// ranks then have two. A rank for which no sample is left gets an empty batch.
    Even,
}

/// How to give ranks equal work when samples differ in cost.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Balance {
    /// Each step keeps its samples and only deals them differently, so gradients are unchanged.
    Regroup,
    /// Steps are built from nearest-size draws.
    Nearest {
        /// The size that each rank gets through in the same time. Empty if ranks are alike.
        speeds: Vec<f64>,
    },
}

/// How far all ranks together have come in an epoch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cursor {
    /// The samples consumed.
    pub position: usize,
    /// Under [`Balance::Nearest`], how they were drawn.
    pub phases: Vec<Phase>,
}

impl Cursor {
    /// Makes one again from the fields that a checkpoint kept.
    pub fn new(position: usize, phases: Vec<Phase>) -> Self {
        Self { position, phases }
    }
}

/// Consecutive steps that were drawn with the same settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Phase {
    /// The position at which they end.
    pub end: usize,
    /// Samples for each rank in a step.
    pub batch_size: usize,
    /// One for each rank.
    pub speeds: Vec<f64>,
}

impl Phase {
    /// Makes one again from the fields that a checkpoint kept.
    pub fn new(end: usize, batch_size: usize, speeds: Vec<f64>) -> Self {
        Self { end, batch_size, speeds }
    }
}

/// One rank's samples for one step.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Batch {
    /// Their numbers.
    pub samples: Vec<usize>,
    /// Their positions in the epoch. Padding has those from the number of samples on.
    pub positions: Vec<usize>,
}

/// A seed for what is random about the sample at `position`, whichever rank or worker has it.
pub fn sample_seed(seed: u64, epoch: u64, position: u64) -> u64 {
    derive(derive(!seed, epoch), position)
}

/// The settings that stay the same from one epoch to the next.
#[derive(Clone)]
pub struct Planner {
    samples: usize,
    batch_size: usize,
    tail: Tail,
    is_padding_last: bool,
    piles: Option<Arc<PileSamples>>,
    balance: Option<(Balance, Sizes)>,
    node: Option<Arc<Node>>,
    draws: Option<Draws>,
}

/// What decides an epoch's samples, where it does not take each once.
#[derive(Clone)]
enum Draws {
    Weighted(Weights),
    /// With its position at the first step.
    Mixed(Arc<Mix>, u64),
}

impl Planner {
    /// For `samples` samples, of which each rank takes `batch_size` a step.
    pub fn new(samples: usize, batch_size: usize) -> Self {
        let (tail, is_padding_last, piles, balance, node, draws) = Default::default();
        Self { samples, batch_size, tail, is_padding_last, piles, balance, node, draws }
    }

    /// Makes an epoch's samples so many draws by `weights`.
    pub fn weights(self, weights: Weights) -> Self {
        Self { draws: Some(Draws::Weighted(weights)), ..self }
    }

    /// Takes the samples from `mix`, with its sources laid end to end. The first step starts at its
    /// `position`, whichever the epoch is and wherever that is resumed.
    pub fn mix(self, mix: impl Into<Arc<Mix>>, position: u64) -> Self {
        Self { draws: Some(Draws::Mixed(mix.into(), position)), ..self }
    }

    /// Sets the tail.
    pub fn tail(self, tail: Tail) -> Self {
        Self { tail, ..self }
    }

    /// Deals padded and unshuffled steps in runs, as Accelerate does. Joining the ranks' batches
    /// then leaves the padding at the end, and unshuffled samples in order.
    #[doc(hidden)]
    pub fn padding_last(self, is_padding_last: bool) -> Self {
        Self { is_padding_last, ..self }
    }

    /// Gives each sample's [pile](crate::Dataset::sample_pile), which [`Shuffle::Piles`] needs.
    pub fn piles(self, pile_of: impl Fn(usize) -> usize) -> Self {
        let piles = (0..self.samples).map(&pile_of).max().map_or(0, |last| last + 1);
        Self { piles: Some(PileSamples::new(self.samples, piles, pile_of).into()), ..self }
    }

    /// The same where the samples are those of `join`. Its dataset keeps them for later epochs.
    #[doc(hidden)]
    pub fn piles_of(self, join: &Join) -> Self {
        match join.slices().is_none() && join.sources()[0].len() == self.samples {
            true => Self { piles: Some(join.sources()[0].samples_by_pile()), ..self },
            false => self.piles(|sample| join.sample_pile(sample)),
        }
    }

    /// Evens out the sums of `sizes` over the ranks of each step.
    pub fn balance(self, balance: Balance, sizes: Sizes) -> Self {
        Self { balance: Some((balance, sizes)), ..self }
    }

    /// Plans for `dataset` as a [partition](Dataset::partition), if it is one. Each rank then takes
    /// its node's samples, and as many as every other rank of the job: [`Tail::Pad`] repeats some
    /// on the nodes that have fewer, and [`Tail::Drop`] leaves some out on those that have more.
    /// [`Tail::Even`] takes the steps of [`Tail::Pad`] without the repeats.
    pub fn partition(self, dataset: &Dataset) -> Result<Self> {
        Ok(Self { node: Node::of(dataset, self.samples)?.map(Arc::new), ..self })
    }

    /// One rank's batches.
    pub fn steps(&self, epoch: &Epoch) -> Result<Steps> {
        self.resume(epoch, Cursor { position: epoch.start, phases: Vec::new() })
    }

    /// One rank's batches from `cursor` on. The world size, batch size and speeds may differ from
    /// those that led there.
    pub fn resume(&self, epoch: &Epoch, mut cursor: Cursor) -> Result<Steps> {
        let (mut epoch, mut end) = (*epoch, self.samples);
        if let Some(node) = &self.node {
            end = node.samples_to_take(self.tail, self.is_nearest())?;
            (epoch, cursor.position) = node.localize(&epoch, cursor.position)?;
        }
        let epoch = &epoch;
        let Epoch { rank, world_size, shuffle, .. } = *epoch;
        let step_samples = self.check(epoch, &cursor)?;
        let piles = || self.piles.clone().unwrap_or_else(|| PileSamples::new(0, 0, |_| 0).into());
        let order = Order::new(self.samples, &epoch.rank(0, 1).start_at(0), piles)?;

        let left = end.saturating_sub(cursor.position);
        let total = match self.tail {
            Tail::Pad => left.next_multiple_of(world_size),
            Tail::Drop => left - left % step_samples,
            Tail::Exact | Tail::Even => left,
        };
        let mut count = total.div_ceil(step_samples);
        if self.tail == Tail::Even && self.batch_size == 1 && total > world_size {
            count = total / world_size;
        }
        let mut last_samples = total - count.saturating_sub(1) * step_samples;
        if count > 1 && self.batch_size > 1 {
            last_samples = last_samples.max(world_size);
        }
        let mut speeds = vec![1.0; world_size];
        if let Some((Balance::Nearest { speeds: given }, _)) = &self.balance {
            if shuffle != Shuffle::Global {
                let why = "nearest-size steps are random, so they need the shuffle `global`";
                return Err(Error::invalid(format!("shuffle `{shuffle}`"), why));
            }
            if !given.is_empty() {
                speeds = check_speeds(given, world_size)?.to_vec();
            }
        }
        Ok(Steps {
            planner: self.clone(),
            key: derive(epoch.seed, epoch.number),
            seed: epoch.seed,
            is_shuffled: shuffle != Shuffle::None,
            last: cursor.position + total - last_samples..cursor.position + total,
            pool: None,
            step: 0,
            order,
            rank,
            speeds,
            start: cursor,
            count,
        })
    }

    /// Gives the samples in a full step.
    fn check(&self, epoch: &Epoch, cursor: &Cursor) -> Result<usize> {
        let Epoch { rank, world_size, shuffle, .. } = *epoch;
        if world_size > MAX_WORLD_SIZE {
            let why = format!("a job can have at most {MAX_WORLD_SIZE} ranks");
            return Err(Error::invalid(format!("world size {world_size}"), why));
        }
        if rank >= world_size {
            let why = format!("it must be below the world size, which is {world_size}");
            return Err(Error::invalid(format!("rank {rank}"), why));
        }
        if self.draws.is_some()
            && (shuffle.keeps_piles_together() || self.is_nearest() || self.node.is_some())
        {
            let why = "they do not go with `piles` order, nearest-size balance or a partition";
            return Err(Error::invalid("use of a mix, weights or steps", why));
        }
        if shuffle.keeps_piles_together() && self.piles.is_none() {
            return Err(Error::invalid("shuffle", "`piles` needs each sample's pile"));
        }
        let population = match &self.draws {
            None => self.samples,
            Some(Draws::Weighted(weights)) => weights.population(),
            Some(Draws::Mixed(mix, _)) => mix.population(),
        };
        let sizes = self.balance.as_ref().map_or(population, |(_, sizes)| sizes.as_slice().len());
        if sizes != population {
            let why = format!("there are {sizes} for {population} samples");
            return Err(Error::invalid("sizes", why));
        }
        let mut drawn = 0;
        for Phase { end, batch_size, speeds } in &cursor.phases {
            check_speeds(speeds, speeds.len().max(1))?;
            self.step_samples(*batch_size, speeds.len())?;
            drawn = if *end >= drawn { *end } else { usize::MAX };
        }
        let expected = if self.is_nearest() { cursor.position } else { 0 };
        if cursor.position > self.last_position() || drawn != expected {
            let why = "it was reached with other samples, more steps, or another kind of balance";
            return Err(Error::invalid(format!("position {}", cursor.position), why));
        }
        self.step_samples(self.batch_size, world_size)
    }

    /// A batch size beyond the number of samples is allowed: it asks for all of them in one step.
    fn step_samples(&self, batch_size: usize, world_size: usize) -> Result<usize> {
        let fits = |&step: &usize| step > 0 && step.min(self.samples) <= MAX_STEP_SAMPLES;
        batch_size.checked_mul(world_size).filter(fits).ok_or_else(|| {
            let why = format!("a step of all ranks must hold 1 to {MAX_STEP_SAMPLES} samples");
            Error::invalid(format!("batch size {batch_size}"), why)
        })
    }

    fn last_position(&self) -> usize {
        self.node.as_ref().map_or(self.samples, |node| node.padded_samples())
    }

    /// The samples that the whole job has consumed at an edge between steps.
    fn in_job(&self, edge: usize) -> usize {
        self.node.as_ref().map_or(edge, |node| node.consumed_in_job(edge))
    }

    fn is_nearest(&self) -> bool {
        matches!(self.balance, Some((Balance::Nearest { .. }, _)))
    }
}

fn check_speeds(speeds: &[f64], ranks: usize) -> Result<&[f64]> {
    if speeds.len() != ranks || !speeds.iter().all(|speed| speed.is_finite() && *speed > 0.0) {
        let why = format!("give a positive number for each of the {ranks} ranks");
        let what = match speeds.len() {
            ..=16 => format!("speeds {speeds:?}"),
            count => format!("list of {count} speeds"),
        };
        return Err(Error::invalid(what, why));
    }
    Ok(speeds)
}

/// One rank's batches, each worked out when it is asked for.
#[derive(Clone)]
pub struct Steps {
    planner: Planner,
    order: Order,
    seed: u64,
    /// That of the seed and the epoch.
    key: u64,
    is_shuffled: bool,
    rank: usize,
    speeds: Vec<f64>,
    start: Cursor,
    count: usize,
    /// The positions of the last step.
    last: Range<usize>,
    pool: Option<Pool>,
    step: usize,
}

impl Steps {
    /// The steps that the job takes in all, which under [`Tail::Exact`] may be one more than this
    /// rank does.
    pub fn global_len(&self) -> usize {
        self.count
    }

    /// The samples in the last step, padding aside. A partition's padding counts.
    pub fn last_samples(&self) -> usize {
        let end = self.last.end.min(self.planner.last_position());
        self.planner.in_job(end) - self.planner.in_job(self.last.start)
    }

    fn edge(&self, step: usize) -> usize {
        match self.count.saturating_sub(step) {
            0 => self.last.end,
            1 => self.last.start,
            _ => self.start.position + step * self.planner.batch_size * self.speeds.len(),
        }
    }

    /// Where the job stands when it has taken `steps` of these. All ranks get the same answer.
    pub fn cursor_after(&self, steps: usize) -> Cursor {
        let position = self.edge(steps).min(self.planner.last_position());
        let mut phases = self.start.phases.clone();
        if self.planner.is_nearest() && position > self.start.position {
            let (batch_size, speeds) = (self.planner.batch_size, self.speeds.clone());
            phases.push(Phase { end: position, batch_size, speeds });
        }
        Cursor { position: self.planner.in_job(position), phases }
    }

    /// The pool without what the earlier phases drew.
    fn replay(&self, sizes: &Sizes) -> Pool {
        let (mut pool, mut start) = (Pool::new(sizes, 0..self.planner.samples, self.key), 0);
        for Phase { end, batch_size, speeds } in &self.start.phases {
            while start < *end {
                let step = start..start.saturating_add(batch_size * speeds.len()).min(*end);
                start = step.end;
                balance::draw(&mut pool, step, speeds);
            }
        }
        pool
    }

    fn assign(&self, positions: Vec<usize>) -> Vec<Assigned> {
        let count = self.planner.samples;
        let ordered = || self.order.get_all(positions.iter().map(|position| position % count));
        let samples = match &self.planner.draws {
            None => ordered(),
            Some(Draws::Weighted(weights)) => {
                ordered().into_iter().map(|draw| weights.draw(draw, count, !self.key)).collect()
            }
            Some(Draws::Mixed(mix, first)) => {
                let in_mix = positions.iter().map(|at| first + (at - self.start.position) as u64);
                in_mix.map(|at| mix.get_joined(self.is_shuffled.then_some(self.seed), at)).collect()
            }
        };
        let sizes = self.planner.balance.as_ref().map(|(_, sizes)| sizes.as_slice());
        let slot = |(sample, position): (usize, usize)| Assigned {
            sample,
            position,
            size: sizes.map_or(0.0, |sizes| sizes[sample]),
        };
        samples.into_iter().zip(positions).map(slot).collect()
    }

    fn deal(&mut self, mut positions: Range<usize>) -> Vec<Assigned> {
        let (samples, world) = (self.planner.samples, self.speeds.len());
        let Range { start, end } = positions;
        let mut batches = vec![Vec::new(); world];
        if let Some((Balance::Nearest { .. }, sizes)) = &self.planner.balance {
            let mut pool = self.pool.take().unwrap_or_else(|| self.replay(sizes));
            positions.start = end.min(samples);
            batches = balance::draw(&mut pool, start..positions.start, &self.speeds);
            self.pool = Some(pool);
        }
        let sizes = self.planner.balance.as_ref().map(|(_, sizes)| sizes.as_slice());
        let is_padded = self.planner.tail == Tail::Pad && end > samples;
        let is_in_order = !self.is_shuffled && sizes.is_none() && self.planner.node.is_none();
        // The sources of a mix come in a pattern. Dealt in turn, a rank might never get some of them.
        let is_mixed = sizes.is_none()
            && matches!(&self.planner.draws, Some(Draws::Mixed(mix, _)) if mix.sources().len() > 1);
        let is_in_runs = is_mixed || (self.planner.is_padding_last && (is_padded || is_in_order));
        let own_run = is_in_runs.then(|| {
            let (each, extra) = ((end - start) / world, (end - start) % world);
            let turn = if is_mixed && extra == 0 { derive(self.key, start as u64) } else { 0 };
            let run = (self.rank + turn as usize % world) % world;
            let edge = |run: usize| run * each + run.min(extra);
            edge(run)..edge(run + 1)
        });
        if sizes.is_none() {
            return self.assign(match own_run {
                Some(run) => (start + run.start..start + run.end).collect(),
                None => positions.skip(self.rank).step_by(world).collect(),
            });
        }
        for slot in self.assign(positions.collect()) {
            batches[(slot.position - start) % world].push(slot);
        }
        if let Some(run) = own_run {
            let mut slots = batches.concat();
            slots.sort_by_key(|slot| slot.position);
            return slots[run].to_vec();
        }
        if !self.planner.is_nearest() {
            balance::regroup(&mut batches);
        }
        balance::even_out(&mut batches, &self.speeds);
        let mut batch = batches.swap_remove(self.rank);
        batch.sort_by_key(|slot| slot.position);
        batch
    }
}

impl Iterator for Steps {
    type Item = Batch;

    fn next(&mut self) -> Option<Batch> {
        if self.len() == 0 {
            return None;
        }
        self.step += 1;
        let mut slots = self.deal(self.edge(self.step - 1)..self.edge(self.step));
        if self.planner.tail == Tail::Even {
            // A node whose partition is smaller than another's is planned with padding.
            slots.retain(|slot| slot.position < self.planner.samples);
        }
        let in_job = |at| self.planner.node.as_ref().map_or(at, |node| node.position_in_job(at));
        let (samples, positions) = slots.iter().map(|s| (s.sample, in_job(s.position))).unzip();
        Some(Batch { samples, positions })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let skips_last = self.planner.tail != Tail::Even && self.last.len() <= self.rank;
        let own = self.count.saturating_sub(usize::from(skips_last));
        (own - self.step, Some(own - self.step))
    }
}

impl ExactSizeIterator for Steps {}

#[cfg(test)]
mod tests;
