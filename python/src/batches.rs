//! Fetching batches.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use phdfs_client::{
    Shuffle,
    training::{self, Join, Request, Row},
};
use pyo3::{
    exceptions::{PyIndexError, PyTimeoutError, PyValueError},
    prelude::*,
    types::{PyDict, PyString},
};

use crate::{
    process::{Local, exception, wait},
    shape::{ROWS_PREFETCHED, Shape},
    steps::Steps,
    table::{Table, load_samples},
};

/// A sample, and the function that picks among the paths of each of its lists.
type Wanted<'py> = (Bound<'py, Table>, usize, Option<Bound<'py, PyAny>>);

fn request(join: &Join, (table, sample, pick): &Wanted<'_>) -> PyResult<Request> {
    let mut request = join.request(table.get().check(*sample)?);
    let Some(pick) = pick else { return Ok(request) };
    for item in (0..join.items().len()).filter(|&item| join.items()[item].is_list) {
        let paths: Vec<_> = request.copy_paths(item).collect();
        if !paths.is_empty() {
            let picked: Vec<String> = pick.call1((paths,))?.extract()?;
            request.pick(item, picked).map_err(exception)?;
        }
    }
    Ok(request)
}

/// Tables laid end to end, as this process reads them.
#[pyclass(frozen, module = "phdfs._native")]
pub struct Concat {
    parts: Local<Vec<(Join, Arc<Shape>)>>,
    /// The samples before each, and then those of all.
    starts: Vec<usize>,
}

#[pymethods]
impl Concat {
    /// With a `label`, each sample has an item of that name: its table's name among `names`.
    #[new]
    fn new(
        py: Python<'_>,
        tables: Vec<Bound<'_, Table>>,
        label: Option<Bound<'_, PyString>>,
        names: Vec<Bound<'_, PyString>>,
    ) -> PyResult<Self> {
        let (mut parts, mut starts) = (Vec::new(), vec![0]);
        for (at, table) in tables.iter().map(Bound::get).enumerate() {
            let (join, mut shape) = (table.live(py)?, Shape::clone(&table.shape));
            let label = label.clone().zip(names.get(at).cloned());
            shape.label = label.map(|label| Arc::new([label.0.unbind(), label.1.unbind()]));
            starts.push(starts[at] + join.len());
            parts.push((join, Arc::new(shape)));
        }
        Ok(Self { parts: Local::new(parts), starts })
    }
}

/// What goes wrong with a sample is given in its place, when its batch's turn has come.
#[pyclass(module = "phdfs._native")]
pub struct Lookahead {
    /// The lock only makes it `Sync`.
    queue: Local<parking_lot::Mutex<training::Lookahead>>,
    shapes: VecDeque<Vec<PyResult<Arc<Shape>>>>,
    /// The seconds that the last batch was waited for.
    #[pyo3(get)]
    waited: f64,
}

impl Lookahead {
    fn next_rows(&mut self, py: Python<'_>) -> PyResult<Vec<phdfs_client::Result<Row>>> {
        let began = Instant::now();
        let rows = wait(py, self.queue.own()?.get_mut().next())?;
        self.waited = began.elapsed().as_secs_f64();
        Ok(rows.unwrap_or_default())
    }
}

#[pymethods]
impl Lookahead {
    #[new]
    #[pyo3(signature = (budget_bytes, is_by_piles = false))]
    fn new(budget_bytes: usize, is_by_piles: bool) -> Self {
        let shuffle = if is_by_piles { Shuffle::PILES } else { Shuffle::Global };
        let queue = Local::new(training::Lookahead::for_shuffle(budget_bytes, shuffle).into());
        Self { queue, shapes: VecDeque::new(), waited: 0.0 }
    }

    fn push(&mut self, py: Python<'_>, batch: Vec<Wanted<'_>>) -> PyResult<()> {
        let (mut requests, mut shapes) = (Vec::new(), Vec::new());
        for run in batch.chunk_by(|a, b| a.0.is(&b.0)) {
            let table = run[0].0.get();
            let join = table.live(py)?;
            load_samples(
                py,
                &join,
                run.iter().map(|wanted| wanted.1).filter(|&at| at < join.len()),
            )?;
            shapes.extend(run.iter().map(|wanted| {
                requests.push(request(&join, wanted)?);
                Ok(table.shape.clone())
            }));
        }
        self.queue.own()?.get_mut().push(requests);
        self.shapes.push_back(shapes);
        Ok(())
    }

    /// The same for whole samples, each given by its number in `tables` as a `u64`.
    fn push_samples(&mut self, py: Python<'_>, tables: &Concat, samples: &[u8]) -> PyResult<()> {
        let samples = samples.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word) as usize);
        for ((join, _), &start) in tables.parts.inherited().iter().zip(&tables.starts) {
            let own = samples.clone().filter_map(|sample| sample.checked_sub(start));
            load_samples(py, join, own.filter(|&sample| sample < join.len()))?;
        }
        let mut requests = Vec::with_capacity(samples.len());
        let mut shapes = Vec::with_capacity(samples.len());
        for sample in samples {
            let part = tables.starts.partition_point(|&start| start <= sample) - 1;
            let found = tables.parts.inherited().get(part);
            let (join, shape) = found.ok_or_else(|| PyIndexError::new_err(sample))?;
            requests.push(join.request(sample - tables.starts[part]));
            shapes.push(Ok(shape.clone()));
        }
        self.queue.own()?.get_mut().push(requests);
        self.shapes.push_back(shapes);
        Ok(())
    }

    /// A batch from `push_samples` of tables that have the same items: see [`Shape::columns`].
    fn pop_columns<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let rows = self.next_rows(py)?.into_iter();
        let shapes: Vec<_> = self.shapes.pop_front().into_iter().flatten().flatten().collect();
        let rows = rows.collect::<Result<Vec<_>, _>>().map_err(exception)?;
        let labels = shapes.iter().filter_map(|shape| Some(&shape.label.as_deref()?[1]));
        shapes.first().map_or(Ok(PyDict::new(py)), |shape| shape.columns(py, &rows, labels))
    }

    fn pop(&mut self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        let mut rows = self.next_rows(py)?.into_iter();
        let sample = |shape: PyResult<Arc<Shape>>| {
            let shape = shape?;
            rows.as_slice().get(ROWS_PREFETCHED).into_iter().flatten().for_each(Row::prefetch);
            let row = rows.next().expect("a row for each request").map_err(exception)?;
            shape.whole_sample(py, &row).map(Bound::unbind)
        };
        let samples = self.shapes.pop_front().into_iter().flatten().map(sample);
        Ok(samples.map(|sample| sample.unwrap_or_else(|e| e.into_value(py).into_any())).collect())
    }
}

#[pyclass(module = "phdfs._native")]
pub struct Consumer {
    /// Absent once closed.
    batches: Option<Local<training::Consumer>>,
    shape: Arc<Shape>,
    timeout: Duration,
}

#[pymethods]
impl Consumer {
    #[staticmethod]
    fn _start(
        table: Bound<'_, Table>,
        steps: &Steps,
        depth: usize,
        wants: Vec<Vec<String>>,
        timeout: f64,
    ) -> PyResult<Vec<Self>> {
        let timeout = Duration::try_from_secs_f64(timeout)
            .map_err(|cause| PyValueError::new_err(format!("invalid timeout: {cause}")))?;
        table.get().loaded(table.py())?;
        let batches = steps.0.clone().map(|batch| batch.samples);
        let consumers = table.get().live(table.py())?.consumers(batches, depth, wants);
        let wrap = |consumer| Self {
            batches: Some(Local::new(consumer)),
            shape: table.get().shape.clone(),
            timeout,
        };
        Ok(consumers.map_err(exception)?.into_iter().map(wrap).collect())
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Vec<Py<PyAny>>>> {
        let Some(batches) = &mut self.batches else { return Ok(None) };
        let (batches, timeout) = (batches.own()?, self.timeout);
        let Ok(rows) = wait(py, async { tokio::time::timeout(timeout, batches.next()).await })?
        else {
            let hint = "another consumer may be `depth` batches behind: read it or close it";
            return Err(PyTimeoutError::new_err(format!("no batch came in {timeout:?}; {hint}")));
        };
        let items = || batches.items().iter().copied();
        let sample = |row: &Row| self.shape.sample(py, row, items()).map(Bound::unbind);
        rows.map(|rows| rows.map_err(exception)?.iter().map(sample).collect()).transpose()
    }

    /// Stops taking batches, so that the other consumers need not wait for this one.
    fn close(&mut self) {
        self.batches = None;
    }
}
