//! Which source and sample stand at each position of a weighted mix. No I/O.
//!
//! The sources are the leaves of a Huffman tree over their weights. Of the first `n` draws that reach
//! a branch, its left side gets its share of `n`, rounded. So a position is followed down the tree
//! with a multiplication at each level, and needs none of the positions before it.
//!
//! Each rounding is off by at most a half, of which a leaf gets its own share. The weights on the way
//! up from a leaf grow at least as Fibonacci's numbers do, so those shares add up to less than 3.4:
//! a source's count is always within 1.7 of its due, however many sources there are.
//!
//! When the weights change, a new tree starts from the counts so far and from what each source is
//! still owed. Without the latter, a light source would never come if they changed at each step.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashSet},
};

use serde::{Deserialize, Serialize};

use crate::{
    Error, Result,
    order::{Permutation, derive, derive_from_text},
};

const MAX_SOURCES: usize = 1 << 16;
/// Fractions have this many bits after the point, which leaves room to multiply by a position.
const POINT: u32 = 62;
const ONE: f64 = (1u64 << POINT) as f64;
/// Far more than rounding leaves owed. It only bounds what a saved state may claim.
const MAX_OWED: f64 = 1e9;

/// One source of a [`Mix`], and how far it had come when the weights were last set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MixSource {
    /// With the seed, it decides the source's shuffles.
    pub name: String,
    /// Its samples.
    pub len: usize,
    /// In any unit.
    pub weight: f64,
    /// The samples that it had given.
    pub drawn: u64,
    /// Its due, less those.
    pub owed: f64,
}

impl MixSource {
    /// A source that has given nothing yet.
    pub fn new(name: impl Into<String>, len: usize, weight: f64) -> Self {
        Self { name: name.into(), len, weight, drawn: 0, owed: 0.0 }
    }
}

/// A branch. Its sides are numbered as the sources are, and further branches from there on.
#[derive(Clone, Debug)]
struct Branch {
    sides: [usize; 2],
    left_share: i128,
    offset: i128,
}

impl Branch {
    /// How many of the first `draws` go left.
    fn left(&self, draws: u64) -> u64 {
        ((i128::from(draws) * self.left_share + self.offset) >> POINT).clamp(0, draws.into()) as u64
    }
}

/// An endless sequence of the samples of several sources, in proportion to their weights. Each
/// source goes through one shuffle after another, without replacement.
///
/// To save it, keep its [sources](Mix::sources) and the position reached.
///
/// ```
/// use phdfs_client::training::{Mix, MixSource};
///
/// let mix = Mix::new(vec![MixSource::new("web", 1000, 3.0), MixSource::new("code", 50, 1.0)])?;
/// assert_eq!(mix.counts(400), [300, 100]);
///
/// // From position 400 on they have equal weights, and positions count from there.
/// let mut sources = mix.sources_at(400);
/// sources[0].weight = 1.0;
/// assert_eq!(Mix::new(sources)?.counts(100), [350, 150]);
/// # Ok::<(), phdfs_client::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Mix {
    sources: Vec<MixSource>,
    /// For each source: the samples of those before it, and the key of its name.
    derived: Vec<(usize, u64)>,
    branches: Vec<Branch>,
    root: usize,
    total_weight: f64,
}

fn check(sources: &[MixSource]) -> Result<()> {
    let mut names = HashSet::new();
    for MixSource { name, len, weight, drawn, owed } in sources {
        let why = if !(weight.is_finite() && *weight >= 0.0) {
            format!("its weight is {weight}, and must be finite and not negative")
        } else if *len == 0 && *weight > 0.0 {
            "it has no samples, so its weight must be 0".into()
        } else if !names.insert(name) {
            "another has the same name".into()
        } else if !(-MAX_OWED..MAX_OWED).contains(owed) || *drawn >= 1 << POINT {
            "its counts are out of range".into()
        } else {
            continue;
        };
        return Err(Error::invalid(format!("source {name:?}"), why));
    }
    let total: f64 = sources.iter().map(|source| source.weight).sum();
    if sources.len() > MAX_SOURCES || !total.is_normal() {
        let why = format!("it needs 1 to {MAX_SOURCES} sources, whose weights have a positive sum");
        return Err(Error::invalid("mix", why));
    }
    Ok(())
}

impl Mix {
    /// The order of `sources` changes only their numbers. One of weight 0 keeps its place.
    pub fn new(sources: Vec<MixSource>) -> Result<Self> {
        check(&sources)?;
        // Each with its weight, whose bits sort as it does, the first name below it, and its number.
        let leaves = sources.iter().zip(0..).filter(|(source, _)| source.weight > 0.0);
        let mut lightest: BinaryHeap<_> = leaves
            .map(|(leaf, number)| Reverse((leaf.weight.to_bits(), &leaf.name, number)))
            .collect();
        let mut owed: Vec<_> = sources.iter().map(|source| source.owed).collect();
        let (mut branches, mut top) = (Vec::new(), (0.0, 0));
        while let Some(Reverse((left_bits, name, left))) = lightest.pop() {
            let left_weight = f64::from_bits(left_bits);
            top = (left_weight, left);
            let Some(Reverse((right_bits, other_name, right))) = lightest.pop() else { break };
            let (weight, all_owed) =
                (left_weight + f64::from_bits(right_bits), owed[left] + owed[right]);
            let share = left_weight / weight;
            let offset = ((owed[left] - share * all_owed + 0.5) * ONE) as i128;
            branches.push(Branch {
                sides: [left, right],
                left_share: (share * ONE) as i128,
                offset,
            });
            lightest.push(Reverse((weight.to_bits(), name.min(other_name), owed.len())));
            owed.push(all_owed);
        }
        let derived = sources.iter().scan(0, |end, source| {
            let start = std::mem::replace(end, *end + source.len);
            Some((start, derive_from_text(0, &source.name)))
        });
        Ok(Self { derived: derived.collect(), branches, total_weight: top.0, root: top.1, sources })
    }

    /// The sources as they were at position 0.
    pub fn sources(&self) -> &[MixSource] {
        &self.sources
    }

    /// The samples of all sources together.
    pub fn population(&self) -> usize {
        self.sources.iter().map(|source| source.len).sum()
    }

    fn branch(&self, number: usize) -> Option<&Branch> {
        self.branches.get(number.checked_sub(self.sources.len())?)
    }

    /// How many samples each source has given before `position`.
    pub fn counts(&self, position: u64) -> Vec<u64> {
        let mut draws = vec![0; self.sources.len() + self.branches.len()];
        draws[self.root] = position;
        for (number, branch) in self.branches.iter().enumerate().rev() {
            let (all, [left, right]) = (draws[self.sources.len() + number], branch.sides);
            (draws[left], draws[right]) = (branch.left(all), all - branch.left(all));
        }
        self.sources.iter().zip(draws).map(|(source, draws)| source.drawn + draws).collect()
    }

    /// The sources as they are at `position`, from which a mix with other weights or sources goes on.
    pub fn sources_at(&self, position: u64) -> Vec<MixSource> {
        let advance = |(source, drawn): (&MixSource, u64)| {
            let due = position as f64 * (source.weight / self.total_weight);
            let owed = source.owed + (due - (drawn - source.drawn) as f64);
            MixSource { drawn, owed, ..source.clone() }
        };
        self.sources.iter().zip(self.counts(position)).map(advance).collect()
    }

    /// The source at `position`, and its sample. With no `seed`, each source goes round in order.
    pub fn get(&self, seed: Option<u64>, position: u64) -> (usize, usize) {
        let (mut number, mut before) = (self.root, position);
        while let Some(branch) = self.branch(number) {
            let left = branch.left(before);
            (number, before) = match branch.left(before + 1) > left {
                true => (branch.sides[0], left),
                false => (branch.sides[1], before - left),
            };
        }
        let MixSource { len, drawn, .. } = self.sources[number];
        let (round, place) =
            ((drawn + before) / len as u64, ((drawn + before) % len as u64) as usize);
        let key = |seed| derive(derive(seed, self.derived[number].1), round);
        (number, seed.map_or(place, |seed| Permutation::new(len, key(seed)).get(place)))
    }

    /// The same sample, numbered as if the sources were laid end to end.
    pub fn get_joined(&self, seed: Option<u64>, position: u64) -> usize {
        let (source, sample) = self.get(seed, position);
        self.derived[source].0 + sample
    }
}

#[cfg(test)]
mod tests;
