//! The samples that have not been drawn yet, by size.
//!
//! They are sorted once, and a Fenwick tree counts those that remain. So finding the nearest one,
//! finding the `k`th and removing either take O(log n), and a pool takes 8 bytes a sample.

use std::{ops::Range, sync::Arc};

use crate::{Error, Result, order::derive};

/// What each sample costs to train on, in any unit: bytes, frames, seconds or tokens.
#[derive(Clone, Debug)]
pub struct Sizes(Arc<[f64]>);

impl Sizes {
    /// Checks that each is finite and not negative.
    pub fn new(sizes: impl IntoIterator<Item = f64>) -> Result<Self> {
        // Adding zero turns -0 into 0, which would otherwise sort apart.
        let sizes: Arc<[f64]> = sizes.into_iter().map(|size| size + 0.0).collect();
        if let Some(at) = sizes.iter().position(|size| !(size.is_finite() && *size >= 0.0)) {
            let what = format!("size {} of sample {at}", sizes[at]);
            return Err(Error::invalid(what, "it must be finite and not negative"));
        }
        if u32::try_from(sizes.len()).is_err() {
            return Err(Error::invalid("sizes", "there must be fewer than 2^32"));
        }
        Ok(Self(sizes))
    }

    /// The sizes, by sample.
    pub fn as_slice(&self) -> &[f64] {
        &self.0
    }
}

#[derive(Clone, Debug)]
pub(super) struct Pool {
    sizes: Sizes,
    /// By size, and among equals in seeded order.
    sorted: Vec<u32>,
    /// Entry `i - 1` counts what remains of the `i & -i` places that end at `i`.
    counts: Vec<u32>,
    remaining: usize,
    key: u64,
}

fn lowest_bit(number: usize) -> usize {
    number & number.wrapping_neg()
}

impl Pool {
    pub fn new(sizes: &Sizes, samples: Range<usize>, key: u64) -> Self {
        let mut sorted: Vec<_> = samples.map(|sample| sample as u32).collect();
        // Floats that are not negative sort as their bits do.
        sorted.sort_by_cached_key(|&s| (sizes.0[s as usize].to_bits(), derive(!key, s.into())));
        let counts = (1..=sorted.len()).map(|end| lowest_bit(end) as u32).collect();
        Self { sizes: sizes.clone(), remaining: sorted.len(), sorted, counts, key }
    }

    pub fn len(&self) -> usize {
        self.remaining
    }

    fn size_at(&self, place: usize) -> f64 {
        self.sizes.0[self.sorted[place] as usize]
    }

    /// How many of the remaining samples are smaller than `size`.
    fn count_below(&self, size: f64) -> usize {
        let mut end = self.sorted.partition_point(|&sample| self.sizes.0[sample as usize] < size);
        let mut count = 0;
        while end > 0 {
            count += self.counts[end - 1] as usize;
            end -= lowest_bit(end);
        }
        count
    }

    /// The place of the remaining sample that has `before` others before it.
    fn place_of(&self, mut before: usize) -> usize {
        let mut place = 0;
        for bit in (0..=self.counts.len().ilog2()).rev() {
            let skipped = self.counts.get(place + (1 << bit) - 1).map(|&count| count as usize);
            if let Some(skipped) = skipped.filter(|&skipped| skipped <= before) {
                (place, before) = (place + (1 << bit), before - skipped);
            }
        }
        place
    }

    fn remove(&mut self, place: usize) -> (usize, f64) {
        let mut end = place + 1;
        while let Some(count) = self.counts.get_mut(end - 1) {
            *count -= 1;
            end += lowest_bit(end);
        }
        self.remaining -= 1;
        (self.sorted[place] as usize, self.size_at(place))
    }

    /// Removes the sample nearest to `size`. At equal distance the larger wins.
    pub fn nearest(&mut self, size: f64) -> Option<(usize, f64)> {
        let below = self.count_below(size);
        let larger = (below < self.remaining).then(|| self.place_of(below));
        let smaller = below.checked_sub(1).map(|last| self.size_at(self.place_of(last)));
        let is_nearer = |smaller: &f64| {
            larger.is_none_or(|larger| size - smaller < self.size_at(larger) - size)
        };
        let place = match smaller.filter(is_nearer) {
            Some(smaller) => self.place_of(self.count_below(smaller)),
            None => larger?,
        };
        Some(self.remove(place))
    }

    /// Removes a uniformly random sample.
    pub fn random(&mut self) -> Option<(usize, f64)> {
        let remaining = self.remaining as u64;
        let before = (u128::from(derive(self.key, remaining)) * u128::from(remaining)) >> 64;
        (remaining > 0).then(|| self.remove(self.place_of(before as usize)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_what_a_linear_search_would() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in (0..70).chain([256, 300]) {
            let sizes = Sizes::new((0..len).map(|_| f64::from(random.u8(..20)))).unwrap();
            let mut pool = Pool::new(&sizes, 0..len, random.u64(..));
            let mut left: Vec<_> =
                pool.sorted.iter().map(|&s| (s as usize, sizes.0[s as usize])).collect();
            while !left.is_empty() {
                let wanted = f64::from(random.i8(-4..48)) / 2.0;
                let rank = |size: f64| ((size - wanted).abs(), -size);
                let best = left.iter().min_by(|a, b| rank(a.1).partial_cmp(&rank(b.1)).unwrap());
                let drawn = match random.bool() {
                    true => pool.nearest(wanted).inspect(|drawn| assert_eq!(Some(drawn), best)),
                    false => pool.random(),
                };
                left.remove(left.iter().position(|&sample| Some(sample) == drawn).unwrap());
            }
            assert_eq!((pool.nearest(1.0), pool.random(), pool.len()), (None, None, 0));
        }
    }

    #[test]
    fn random_draws_are_uniform_over_samples_and_not_over_sizes() {
        let sizes = Sizes::new([1.0, 1.0, 1.0, 900.0]).unwrap();
        let mut counts = std::collections::HashMap::new();
        for key in 0..2400 {
            let mut pool = Pool::new(&sizes, 0..4, key);
            *counts.entry([(); 4].map(|()| pool.random().unwrap().0)).or_insert(0.0) += 1.0;
        }
        let chi_squared: f64 = counts.values().map(|n: &f64| (n - 100.0).powi(2) / 100.0).sum();
        // 23 degrees of freedom: 49.7 is exceeded once in a thousand.
        assert!(counts.len() == 24 && chi_squared < 49.7, "{chi_squared}");
    }
}
