//! Planning an epoch's steps.

use phdfs_client::{
    Epoch, Shuffle,
    training::{self, Balance, Cursor, Phase, Sizes, Tail},
};
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    sync::PyOnceLock,
    types::{PyBytes, PyType},
};

use crate::{
    draws::{Mix, Weights},
    process::exception,
    table::Table,
};

/// A position, and each phase's end, batch size and speeds.
pub type PlainCursor = (usize, Vec<(usize, usize, Vec<f64>)>);

pub fn from_plain((position, phases): PlainCursor) -> Cursor {
    Cursor::new(
        position,
        phases.into_iter().map(|(end, size, speeds)| Phase::new(end, size, speeds)).collect(),
    )
}

pub fn to_plain(Cursor { position, phases, .. }: Cursor) -> PlainCursor {
    (position, phases.into_iter().map(|s| (s.end, s.batch_size, s.speeds)).collect())
}

#[pyfunction]
pub fn sample_seed(seed: u64, epoch: u64, position: u64) -> u64 {
    training::sample_seed(seed, epoch, position)
}

#[pyfunction]
pub fn keeps_piles_together(shuffle: &str) -> PyResult<bool> {
    Ok(shuffle.parse::<Shuffle>().map_err(exception)?.keeps_piles_together())
}

/// Checks an order's name, and gives its usual spelling.
#[pyfunction]
pub fn shuffle_name(name: &str) -> PyResult<String> {
    Ok(name.parse::<Shuffle>().map_err(exception)?.to_string())
}

#[pyclass(frozen, module = "phdfs._native")]
pub struct Planner(training::Planner);

#[pymethods]
impl Planner {
    #[new]
    fn new(samples: usize, batch_size: usize, tail: &str, padding_last: bool) -> PyResult<Self> {
        let tail = match tail {
            "pad" => Tail::Pad,
            "drop" => Tail::Drop,
            "exact" => Tail::Exact,
            "even" => Tail::Even,
            _ => {
                let message = format!("invalid tail {tail:?}: use pad, drop or exact, or even");
                return Err(PyValueError::new_err(message));
            }
        };
        Ok(Self(training::Planner::new(samples, batch_size).tail(tail).padding_last(padding_last)))
    }

    /// `piles` has a `u64` for each sample.
    fn with_piles(&self, piles: &[u8]) -> Self {
        let piles = piles.as_chunks().0;
        Self(self.0.clone().piles(|sample| u64::from_ne_bytes(piles[sample]) as usize))
    }

    fn with_piles_of(&self, py: Python<'_>, table: &Table) -> PyResult<Self> {
        let join = table.loaded(py)?;
        Ok(Self(py.detach(|| self.0.clone().piles_of(join))))
    }

    fn with_mix(&self, mix: &Mix, position: u64) -> Self {
        Self(self.0.clone().mix(mix.0.clone(), position))
    }

    fn with_weights(&self, weights: &Weights) -> Self {
        Self(self.0.clone().weights(weights.0.clone()))
    }

    fn with_partition(&self, table: &Table) -> PyResult<Self> {
        let planner = self.0.clone();
        let Some(dataset) = table.partitioned() else { return Ok(Self(planner)) };
        planner.partition(dataset).map(Self).map_err(exception)
    }

    fn with_balance(&self, sizes: Vec<f64>, nearest: bool, speeds: Vec<f64>) -> PyResult<Self> {
        let balance = if nearest { Balance::Nearest { speeds } } else { Balance::Regroup };
        Ok(Self(self.0.clone().balance(balance, Sizes::new(sizes).map_err(exception)?)))
    }

    fn steps(
        &self,
        shuffle: &str,
        seed: u64,
        epoch: u64,
        ranks: (usize, usize),
        cursor: PlainCursor,
    ) -> PyResult<Steps> {
        let shuffle = shuffle.parse().map_err(exception)?;
        let epoch = Epoch::new(epoch).seed(seed).shuffle(shuffle).rank(ranks.0, ranks.1);
        self.0.resume(&epoch, from_plain(cursor)).map(Steps).map_err(exception)
    }
}

/// An `array("Q")`, which is made and sent to a worker without an object for each number.
type Array<'py> = Bound<'py, PyAny>;

fn to_array<'py>(py: Python<'py>, numbers: &[usize]) -> PyResult<Array<'py>> {
    static ARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let words: Vec<_> = numbers.iter().map(|&number| (number as u64).to_ne_bytes()).collect();
    ARRAY.import(py, "array", "array")?.call1(("Q", PyBytes::new(py, words.as_flattened())))
}

#[pyclass(module = "phdfs._native")]
pub struct Steps(pub training::Steps);

#[pymethods]
impl Steps {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// A batch's samples and their positions.
    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<(Array<'py>, Array<'py>)>> {
        let Some(batch) = self.0.next() else { return Ok(None) };
        Ok(Some((to_array(py, &batch.samples)?, to_array(py, &batch.positions)?)))
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn global_len(&self) -> usize {
        self.0.global_len()
    }

    fn last_samples(&self) -> usize {
        self.0.last_samples()
    }

    fn cursor_after(&self, steps: usize) -> PlainCursor {
        to_plain(self.0.cursor_after(steps))
    }
}
