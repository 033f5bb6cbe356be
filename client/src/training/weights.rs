//! Drawing samples by a weight for each. No I/O.
//!
//! The samples are laid end to end, each as long as its weight, and the line is cut into as many
//! equal parts as there are draws. Each part gives the sample at a random point of it, and the parts
//! come in shuffled order. Unlike independent draws, that brings each sample within 2 of its due in
//! every epoch, and equal weights give a plain shuffle.

use std::sync::Arc;

use crate::{
    Error, Result,
    order::{derive, fraction},
};

/// A weight for each sample, in any unit.
#[derive(Clone, Debug)]
pub struct Weights {
    /// Where each sample ends on the line. The largest weight counts as 1.
    ends: Arc<[f64]>,
}

impl Weights {
    /// Checks that each is finite and not negative, and that one is positive.
    pub fn new(mut weights: Vec<f64>) -> Result<Self> {
        if let Some(at) = weights.iter().position(|one| !(one.is_finite() && *one >= 0.0)) {
            let what = format!("weight {} of sample {at}", weights[at]);
            return Err(Error::invalid(what, "it must be finite and not negative"));
        }
        let (largest, mut end) = (weights.iter().copied().fold(0.0, f64::max), 0.0);
        if largest == 0.0 {
            return Err(Error::invalid("weights", "at least one must be positive"));
        }
        for weight in &mut weights {
            end += *weight / largest;
            *weight = end;
        }
        Ok(Self { ends: weights.into() })
    }

    /// The number of samples.
    pub fn population(&self) -> usize {
        self.ends.len()
    }

    /// Differs for other weights.
    pub fn digest(&self) -> u64 {
        self.ends.iter().fold(0, |digest, end| derive(digest, end.to_bits()))
    }

    /// The sample that `key` picks from the part with this number, of so many `parts`.
    pub fn draw(&self, part: usize, parts: usize, key: u64) -> usize {
        let total = self.ends[self.ends.len() - 1];
        let edge = |part: usize| part as f64 * (total / parts as f64);
        let (start, end) = (edge(part), edge(part + 1).min(total));
        let point = start + (end - start) * fraction(derive(key, part as u64));
        self.ends.partition_point(|&own| own <= point.min(end.next_down()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Epoch, training::Planner};

    fn counts(weights: &[f64], draws: usize, epoch: Epoch) -> Vec<f64> {
        let planner = Planner::new(draws, 7).weights(Weights::new(weights.to_vec()).unwrap());
        let mut counts = vec![0.0; weights.len()];
        planner
            .steps(&epoch)
            .unwrap()
            .flat_map(|batch| batch.samples)
            .for_each(|at| counts[at] += 1.0);
        counts
    }

    #[test]
    fn each_sample_comes_within_two_of_its_due_and_on_average_exactly() {
        for seed in 0..30 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut weights: Vec<_> =
                (0..20).map(|_| (random.f64() - 0.3).max(0.0).powi(2)).collect();
            weights[random.usize(..20)] = 1.0;
            let (draws, total) = (random.usize(1..60), weights.iter().sum::<f64>());
            let epochs: Vec<_> =
                (0..100).map(|n| counts(&weights, draws, Epoch::new(n).seed(seed))).collect();
            for (sample, weight) in weights.iter().enumerate() {
                let errors =
                    epochs.iter().map(|counts| counts[sample] - draws as f64 * weight / total);
                assert!(
                    errors
                        .clone()
                        .all(|error| error.abs() < 2.0 && (*weight > 0.0 || error == 0.0))
                );
                assert!((errors.sum::<f64>() / 100.0).abs() < 0.3, "seed {seed}");
            }
        }
    }

    #[test]
    fn equal_weights_give_each_sample_once() {
        assert_eq!(counts(&[0.1; 1000], 1000, Epoch::new(3)), [1.0; 1000]);
    }
}
