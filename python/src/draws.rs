//! Mixes, and weights for each sample.

use std::sync::Arc;

use phdfs_client::training::{self, MixSource};
use pyo3::prelude::*;

use crate::process::exception;

#[pyclass(frozen, module = "phdfs._native")]
pub struct Mix(pub Arc<training::Mix>);

#[pymethods]
impl Mix {
    /// Takes each source's name, length, weight, and the samples that it has given and is owed.
    #[new]
    fn new(sources: Vec<(String, usize, f64, u64, f64)>) -> PyResult<Self> {
        let sources = sources.into_iter().map(|(name, len, weight, drawn, owed)| {
            let mut source = MixSource::new(name, len, weight);
            (source.drawn, source.owed) = (drawn, owed);
            source
        });
        Ok(Self(training::Mix::new(sources.collect()).map_err(exception)?.into()))
    }

    /// What each source has given and is owed at `position`.
    fn counts_at(&self, position: u64) -> Vec<(u64, f64)> {
        self.0.sources_at(position).iter().map(|source| (source.drawn, source.owed)).collect()
    }

    fn get(&self, seed: u64, position: u64) -> usize {
        self.0.get_joined(Some(seed), position)
    }
}

#[pyclass(frozen, module = "phdfs._native")]
pub struct Weights(pub training::Weights);

#[pymethods]
impl Weights {
    /// Takes the bytes of an `array("d")`.
    #[new]
    fn new(weights: &[u8]) -> PyResult<Self> {
        let weights = weights.as_chunks().0.iter().map(|bytes| f64::from_ne_bytes(*bytes));
        training::Weights::new(weights.collect()).map(Self).map_err(exception)
    }

    fn digest(&self) -> u64 {
        self.0.digest()
    }

    /// One draw among all samples.
    fn draw(&self, key: u64) -> usize {
        self.0.draw(0, 1, key)
    }
}
