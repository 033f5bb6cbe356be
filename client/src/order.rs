//! The order of an epoch: a pure function of the samples, seed, epoch number and shuffle.
//!
//! `docs/reference/epochs.md` specifies it, and golden tests hold it. It must never change, so it rests on
//! no library. Any position can be computed without those before it.

use std::{fmt, str::FromStr, sync::Arc};

use phdfs_common::content_hash::ContentHash;

use crate::{Error, Result};

const DEFAULT_WINDOW_PILES: u32 = 16;
const FEISTEL_ROUNDS: usize = 12;
/// A Feistel network on very few bits cannot reach all permutations evenly.
const FEISTEL_MIN_BITS: u32 = 8;
/// A round must wait for the one before, so the processor can do this many walks side by side.
const WALKS_AT_ONCE: usize = 8;
const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

/// How an epoch's samples are ordered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Shuffle {
    /// A uniform permutation, whatever the layout.
    #[default]
    Global,
    /// The piles are shuffled, then the samples within each window of this many piles. It reads
    /// disks sequentially, and mixes well only if each pile does.
    Piles {
        /// Piles in a window.
        window: u32,
    },
    /// Bytewise order of keys.
    None,
}

impl Shuffle {
    /// [`Shuffle::Piles`] with the default window of 16 piles.
    pub const PILES: Self = Self::Piles { window: DEFAULT_WINDOW_PILES };

    /// Whether it takes a few piles at a time. Such an order needs each sample's pile, and has the
    /// datanodes read piles whole.
    pub fn keeps_piles_together(self) -> bool {
        matches!(self, Self::Piles { .. })
    }
}

/// Reads `global`, `none`, `piles`, or `piles:N` for a window of N piles.
impl FromStr for Shuffle {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let window = name.strip_prefix("piles:").and_then(|window| window.parse().ok());
        match (name, window) {
            ("global", _) => Ok(Self::Global),
            ("none", _) => Ok(Self::None),
            ("piles", _) => Ok(Self::PILES),
            (_, Some(window @ 1..)) => Ok(Self::Piles { window }),
            _ => Err(Error::invalid(
                format!("shuffle {name:?}"),
                "use global, piles, none, or piles:N for a window of N piles",
            )),
        }
    }
}

impl fmt::Display for Shuffle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Global => f.write_str("global"),
            Self::None => f.write_str("none"),
            Self::PILES => f.write_str("piles"),
            Self::Piles { window } => write!(f, "piles:{window}"),
        }
    }
}

/// Which epoch to read, and which share of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch {
    pub(crate) number: u64,
    pub(crate) seed: u64,
    pub(crate) shuffle: Shuffle,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    pub(crate) start: usize,
}

impl Epoch {
    /// All of epoch `number`, with seed 0, in [`Shuffle::Global`] order.
    pub fn new(number: u64) -> Self {
        Self { number, seed: 0, shuffle: Shuffle::Global, rank: 0, world_size: 1, start: 0 }
    }

    /// Sets the seed.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets the order.
    pub fn shuffle(self, shuffle: Shuffle) -> Self {
        Self { shuffle, ..self }
    }

    /// Takes only positions `rank`, `rank + world_size`, and so on, with no padding.
    pub fn rank(self, rank: usize, world_size: usize) -> Self {
        Self { rank, world_size, ..self }
    }

    /// Leaves out the samples that all ranks together have already consumed. The rest is shared
    /// out afresh, so the world size may differ from the one that consumed them.
    pub fn start_at(self, position: usize) -> Self {
        Self { start: position, ..self }
    }
}

/// The finaliser of SplitMix64: a bijection that spreads every bit over all others.
pub(crate) fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

/// A key that depends on `key` and `value`.
pub(crate) fn derive(key: u64, value: u64) -> u64 {
    mix(mix(key.wrapping_add(GOLDEN_GAMMA)) ^ value)
}

/// A key that depends on `key` and `text`.
pub(crate) fn derive_from_text(key: u64, text: &str) -> u64 {
    let hash = ContentHash::to_stored(Some(ContentHash::of(text.as_bytes())));
    derive(key, u128::from_le_bytes(hash) as u64)
}

/// A number from 0 up to but not including 1.
pub(crate) fn fraction(key: u64) -> f64 {
    (key >> 11) as f64 / (1u64 << 53) as f64
}

/// Divides samples by their keys alone, so that each stays on its side when others come or go.
#[derive(Clone, Debug)]
pub struct Split {
    /// Where each side but the last ends, between 0 and 1.
    ends: Vec<f64>,
    seed: u64,
}

impl Split {
    /// A sample goes to each side with a chance in proportion to its number among `shares`.
    pub fn new(shares: &[f64], seed: u64) -> Result<Self> {
        let total: f64 = shares.iter().sum();
        if shares.len() < 2 || !total.is_normal() || shares.iter().any(|share| *share < 0.0) {
            let why = "give two or more numbers that are not negative, such as 0.9 and 0.1";
            return Err(Error::invalid("shares", why));
        }
        let ends = shares[..shares.len() - 1].iter().scan(0.0, |end, share| {
            *end += share;
            Some(*end / total)
        });
        Ok(Self { ends: ends.collect(), seed })
    }

    /// The same for samples that have come from `depth` splits. With the seed of one of those, they
    /// would all fall on the same side again.
    pub fn nested(&self, depth: u64) -> Self {
        let seed = if depth == 0 { self.seed } else { derive(self.seed, depth) };
        Self { ends: self.ends.clone(), seed }
    }

    /// How many sides there are.
    pub fn sides(&self) -> usize {
        self.ends.len() + 1
    }

    /// The side of the sample with this key.
    pub fn side(&self, key: &str) -> usize {
        let point = fraction(derive_from_text(self.seed, key));
        self.ends.partition_point(|end| *end <= point)
    }
}

/// A keyed permutation of `0..len` that takes no memory: a Feistel network over the next power of
/// two, applied again until the result is in range.
#[derive(Clone)]
pub(crate) struct Permutation {
    len: u64,
    bits: u32,
    keys: [u64; FEISTEL_ROUNDS],
}

impl Permutation {
    pub fn new(len: usize, key: u64) -> Self {
        let len = len as u64;
        let bits = (u64::BITS - len.leading_zeros()).max(FEISTEL_MIN_BITS);
        Self { len, bits, keys: std::array::from_fn(|round| derive(key, round as u64)) }
    }

    /// Sends each of `values` through the network once.
    fn walk<const N: usize>(&self, values: [u64; N]) -> [u64; N] {
        let low_bits = self.bits / 2;
        let (low_mask, high_mask) = ((1 << low_bits) - 1, (1 << (self.bits - low_bits)) - 1);
        let mut halves = values.map(|value| (value >> low_bits, value & low_mask));
        for keys in self.keys.chunks_exact(2) {
            halves.iter_mut().for_each(|(high, low)| *high ^= mix(*low ^ keys[0]) & high_mask);
            halves.iter_mut().for_each(|(high, low)| *low ^= mix(*high ^ keys[1]) & low_mask);
        }
        halves.map(|(high, low)| high << low_bits | low)
    }

    pub fn get(&self, position: usize) -> usize {
        assert!((position as u64) < self.len, "position {position} is past the end");
        let mut value = position as u64;
        loop {
            [value] = self.walk([value]);
            if value < self.len {
                return value as usize;
            }
        }
    }

    /// Replaces each of `positions` with what [`Permutation::get`] gives for it.
    fn get_all(&self, positions: &mut [usize]) {
        assert!(positions.iter().all(|&at| (at as u64) < self.len), "a position is past the end");
        let mut pending: Vec<_> = (0..positions.len()).collect();
        while !pending.is_empty() {
            for chunk in pending.chunks(WALKS_AT_ONCE) {
                let value = |nth| chunk.get(nth).map_or(0, |&at| positions[at] as u64);
                let walked = self.walk::<WALKS_AT_ONCE>(std::array::from_fn(value));
                chunk.iter().zip(walked).for_each(|(&at, value)| positions[at] = value as usize);
            }
            pending.retain(|&at| positions[at] as u64 >= self.len);
        }
    }
}

/// The samples of each pile. Piles are numbered in order of their first sample.
pub(crate) struct PileSamples(Vec<Vec<u32>>);

impl PileSamples {
    /// `pile_of` gives each sample's pile, as any number below `piles`.
    pub fn new(samples: usize, piles: usize, pile_of: impl Fn(usize) -> usize) -> Self {
        let mut by_pile = vec![Vec::new(); piles];
        for sample in 0..samples {
            by_pile[pile_of(sample)].push(sample as u32);
        }
        by_pile.retain(|samples| !samples.is_empty());
        by_pile.iter_mut().for_each(Vec::shrink_to_fit);
        by_pile.sort_unstable_by_key(|samples| samples[0]);
        Self(by_pile)
    }
}

struct Windows {
    piles: Arc<PileSamples>,
    /// The shuffled piles, each with the position at which it would start if they were laid end
    /// to end.
    sequence: Vec<(usize, usize)>,
    /// Each window's first position and its permutation.
    windows: Vec<(usize, Permutation)>,
}

impl Windows {
    fn new(piles: Arc<PileSamples>, window: usize, key: u64) -> Self {
        let count = piles.0.len();
        let shuffled = Permutation::new(count, key);
        let mut end = 0;
        let sequence: Vec<_> = (0..count)
            .map(|slot| {
                let (start, pile) = (end, shuffled.get(slot));
                end += piles.0[pile].len();
                (start, pile)
            })
            .collect();
        // Windows of even size, so that the last is not a lone pile.
        let windows = count.div_ceil(window);
        let edge = |number: usize| sequence.get(number * count / windows).map_or(end, |s| s.0);
        let windows = (0..windows).map(|number| {
            let key = derive(!key, number as u64);
            (edge(number), Permutation::new(edge(number + 1) - edge(number), key))
        });
        Self { windows: windows.collect(), sequence, piles }
    }

    /// Replaces each of `positions` with the sample there.
    fn get_all(&self, mut positions: &mut [usize]) {
        while let Some(&first) = positions.first() {
            let number = self.windows.partition_point(|(start, _)| *start <= first) - 1;
            let (start, permutation) = &self.windows[number];
            let window = *start..start + permutation.len as usize;
            let before = |edge: usize| self.sequence.partition_point(|pile| pile.0 < edge);
            let piles = &self.sequence[before(window.start)..before(window.end)];
            let run;
            (run, positions) = positions
                .split_at_mut(positions.iter().take_while(|at| window.contains(at)).count());
            run.iter_mut().for_each(|at| *at -= start);
            permutation.get_all(run);
            for at in run {
                let laid = start + *at;
                let (start, pile) = piles[piles.partition_point(|pile| pile.0 <= laid) - 1];
                *at = self.piles.0[pile][laid - start] as usize;
            }
        }
    }
}

#[derive(Clone)]
enum Arrangement {
    Sorted,
    Global(Permutation),
    Piles(Arc<Windows>),
}

/// One rank's share of an epoch, as sample numbers.
#[derive(Clone)]
pub struct Order {
    arrangement: Arrangement,
    first: usize,
    stride: usize,
    len: usize,
}

impl Order {
    pub(crate) fn new(
        samples: usize,
        epoch: &Epoch,
        piles: impl FnOnce() -> Arc<PileSamples>,
    ) -> Result<Self> {
        let Epoch { number, seed, shuffle, rank, world_size, start } = *epoch;
        if rank >= world_size {
            let why = format!("it must be below the world size, which is {world_size}");
            return Err(Error::invalid(format!("rank {rank}"), why));
        }
        let key = derive(seed, number);
        let arrangement = match shuffle {
            Shuffle::None => Arrangement::Sorted,
            Shuffle::Global => Arrangement::Global(Permutation::new(samples, key)),
            Shuffle::Piles { window: 0 } => {
                return Err(Error::invalid("shuffle", "a window needs at least one pile"));
            }
            Shuffle::Piles { window } => {
                Arrangement::Piles(Windows::new(piles(), window as usize, key).into())
            }
        };
        let first = start.saturating_add(rank);
        let len = samples.saturating_sub(first).div_ceil(world_size);
        Ok(Self { arrangement, first, stride: world_size, len })
    }

    /// The number of samples in this share.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether this share has no samples.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The sample that comes `step`th.
    ///
    /// # Panics
    /// If `step` is not below [`Order::len`].
    pub fn get(&self, step: usize) -> usize {
        self.get_all(std::iter::once(step))[0]
    }

    /// The samples that come at `steps`, at less cost than asking for each.
    pub(crate) fn get_all(&self, steps: impl Iterator<Item = usize>) -> Vec<usize> {
        let position = |step| {
            assert!(step < self.len, "step {step} is past the end of the epoch");
            self.first + step * self.stride
        };
        let mut all: Vec<_> = steps.map(position).collect();
        match &self.arrangement {
            Arrangement::Sorted => {}
            Arrangement::Global(permutation) => permutation.get_all(&mut all),
            Arrangement::Piles(windows) => windows.get_all(&mut all),
        }
        all
    }

    /// The samples in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = usize> + Clone + Send + use<> {
        const RUN: usize = 256;
        let (order, mut run, mut samples) = (self.clone(), 0..0, Vec::new());
        (0..self.len).map(move |step| {
            if !run.contains(&step) {
                run = step..order.len.min(step + RUN);
                samples = order.get_all(run.clone());
            }
            samples[step - run.start]
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sample `s` lies in pile `s / per_pile`.
    fn order(samples: usize, per_pile: usize, epoch: Epoch) -> Vec<usize> {
        let piles = || PileSamples::new(samples, samples, |sample| sample / per_pile).into();
        let order = Order::new(samples, &epoch, piles).unwrap();
        assert!(order.iter().eq((0..order.len()).map(|step| order.get(step))));
        order.iter().collect()
    }

    /// The values come from a separate implementation of `docs/reference/epochs.md`.
    #[test]
    fn the_order_is_the_specified_one() {
        let epoch = Epoch::new(1).seed(7);
        assert_eq!(order(12, 3, epoch), [7, 3, 4, 2, 1, 10, 8, 9, 5, 0, 11, 6]);
        assert_eq!(
            order(12, 3, epoch.shuffle(Shuffle::Piles { window: 2 })),
            [9, 11, 1, 10, 2, 0, 4, 5, 8, 6, 7, 3]
        );
        let large = Order::new(1_281_167, &epoch, || unreachable!()).unwrap();
        assert!(large.iter().take(4).eq([73_442, 168_267, 888_371, 414_179]));
    }

    #[test]
    fn a_permutation_gives_the_same_for_one_position_as_for_many() {
        for len in (0..20).chain([255, 256, 257, 1000]) {
            let (permutation, mut all) = (Permutation::new(len, 7), Vec::from_iter(0..len));
            permutation.get_all(&mut all);
            assert!(all.into_iter().eq((0..len).map(|position| permutation.get(position))));
        }
    }

    #[test]
    fn ranks_share_every_sample_once_from_any_start() {
        let mut random = fastrand::Rng::with_seed(1);
        for samples in (0..40).chain([255, 256, 257, 1000]) {
            for shuffle in [Shuffle::Global, Shuffle::None, Shuffle::Piles { window: 3 }] {
                let epoch = Epoch::new(random.u64(..)).shuffle(shuffle);
                let whole = order(samples, 7, epoch);
                let mut sorted = whole.clone();
                sorted.sort_unstable();
                assert!(sorted.into_iter().eq(0..samples));

                let (world, start) = (random.usize(1..6), random.usize(..=samples));
                for rank in 0..world {
                    let share = order(samples, 7, epoch.rank(rank, world).start_at(start));
                    assert!(share.iter().eq(whole.iter().skip(start + rank).step_by(world)));
                }
            }
        }
    }

    #[test]
    fn all_orders_of_five_samples_are_equally_likely() {
        let mut counts = std::collections::HashMap::new();
        for seed in 0..12_000 {
            *counts.entry(order(5, 1, Epoch::new(0).seed(seed))).or_insert(0.0) += 1.0;
        }
        let chi_squared: f64 = counts.values().map(|n: &f64| (n - 100.0).powi(2) / 100.0).sum();
        assert_eq!(counts.len(), 120);
        // 119 degrees of freedom: 172 is exceeded once in a thousand.
        assert!(chi_squared < 172.0, "{chi_squared}");
    }

    #[test]
    fn piles_order_finishes_one_window_before_the_next() {
        let order = order(1200, 10, Epoch::new(1).shuffle(Shuffle::Piles { window: 4 }));
        for window in order.chunks(40) {
            let piles: std::collections::HashSet<_> = window.iter().map(|s| s / 10).collect();
            assert_eq!(piles.len(), 4);
            assert!(!window.is_sorted_by_key(|sample| sample % 10));
        }
    }
}
