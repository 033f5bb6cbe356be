//! Drawing samples by size.

use phdfs_client::training::{self, Drawn, Sizes};
use pyo3::prelude::*;

use crate::process::exception;

#[pyclass(module = "phdfs._native")]
pub struct Scheduler(Box<dyn training::Scheduler>);

#[pymethods]
impl Scheduler {
    #[new]
    fn new(sizes: Vec<f64>, groups: Vec<usize>, seed: u64, partition: bool) -> PyResult<Self> {
        let sizes = Sizes::new(sizes).map_err(exception)?;
        training::scheduler(sizes, &groups, seed, partition).map(Self).map_err(exception)
    }

    fn getitem(&mut self, rank: usize, size: f64) -> PyResult<Drawn> {
        self.0.getitem(rank, size).map_err(exception)
    }

    fn rand(&mut self, rank: usize) -> PyResult<Drawn> {
        self.0.rand(rank).map_err(exception)
    }

    fn share(&self, rank: usize) -> PyResult<(usize, usize)> {
        self.0.share(rank).map(|share| (share.start, share.end)).map_err(exception)
    }

    fn remaining(&self, rank: usize) -> PyResult<usize> {
        self.0.remaining(rank).map_err(exception)
    }

    fn on_epoch_end(&mut self, epoch: u64) {
        self.0.on_epoch_end(epoch);
    }

    fn on_train_end(&mut self) {
        self.0.on_train_end();
    }
}
