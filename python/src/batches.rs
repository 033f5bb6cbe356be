//! Fetching batches, and turning their samples into dicts.

use std::{
    collections::VecDeque,
    ffi::c_int,
    sync::Arc,
    time::{Duration, Instant},
};

use phdfs_client::{
    Bytes, Shuffle,
    training::{self, Item, Join, Request, Row},
};
use pyo3::{
    exceptions::{PyTimeoutError, PyValueError},
    ffi, intern,
    prelude::*,
    types::{PyBytes, PyDict, PyList, PyMemoryView, PyString},
};

use crate::{
    process::{Local, exception, wait},
    steps::Steps,
    table::Table,
};

/// Keeps fetched bytes alive for a `memoryview`.
#[pyclass(frozen, module = "phdfs._native")]
struct Buffer(Bytes);

#[pymethods]
impl Buffer {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = &this.get().0;
        let (start, len) = (bytes.as_ptr().cast_mut().cast(), bytes.len() as isize);
        // SAFETY: Python gives a valid `view`. The call marks it read-only and makes it own a
        // reference to this frozen object, so the bytes neither change nor go while it lives.
        let status = unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 1, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

/// How a table's samples look in Python.
pub struct Shape {
    items: Vec<(Item, Py<PyString>)>,
    pub views: bool,
}

impl Shape {
    pub fn new(py: Python<'_>, items: &[Item], views: bool) -> Self {
        let named = |item: &Item| (item.clone(), PyString::intern(py, &item.name).unbind());
        Self { items: items.iter().map(named).collect(), views }
    }

    pub fn has_lists(&self) -> bool {
        self.items.iter().any(|(item, _)| item.is_list)
    }

    pub fn contents<'py>(&self, py: Python<'py>, bytes: &Bytes) -> PyResult<Bound<'py, PyAny>> {
        if !self.views {
            return Ok(PyBytes::new(py, bytes).into_any());
        }
        Ok(PyMemoryView::from(Bound::new(py, Buffer(bytes.clone()))?.as_any())?.into_any())
    }

    fn sample(
        &self,
        py: Python<'_>,
        row: &Row,
        items: impl Iterator<Item = usize>,
    ) -> PyResult<Py<PyAny>> {
        let sample = PyDict::new(py);
        sample.set_item(intern!(py, "key"), row.key())?;
        for (item, name) in items.map(|item| &self.items[item]) {
            let mut files = row.item(&item.name).map(|bytes| self.contents(py, bytes));
            if item.is_list {
                sample.set_item(name, PyList::new(py, files.collect::<PyResult<Vec<_>>>()?)?)?;
            } else {
                sample.set_item(name, files.next().transpose()?)?;
            }
        }
        Ok(sample.into_any().unbind())
    }
}

/// A sample, and the function that picks among the paths of each of its lists.
type Wanted<'py> = (Bound<'py, Table>, usize, Option<Bound<'py, PyAny>>);

fn request(join: &Join, (table, sample, pick): &Wanted<'_>) -> PyResult<Request> {
    let mut request = join.request(table.get().check(*sample)?);
    let Some(pick) = pick else { return Ok(request) };
    for item in (0..join.items().len()).filter(|&item| join.items()[item].is_list) {
        let paths: Vec<_> = request.paths(item).collect();
        if !paths.is_empty() {
            let picked: Vec<String> = pick.call1((paths,))?.extract()?;
            request.pick(item, picked).map_err(exception)?;
        }
    }
    Ok(request)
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
            shapes.extend(run.iter().map(|wanted| {
                requests.push(request(&join, wanted)?);
                Ok(table.shape.clone())
            }));
        }
        self.queue.own()?.get_mut().push(requests);
        self.shapes.push_back(shapes);
        Ok(())
    }

    /// The same for samples of one table, with all their files.
    fn push_samples(&mut self, py: Python<'_>, table: &Table, samples: Vec<usize>) -> PyResult<()> {
        let join = table.live(py)?;
        let requests = samples.iter().map(|&sample| Ok(join.request(table.check(sample)?)));
        self.queue.own()?.get_mut().push(requests.collect::<PyResult<_>>()?);
        self.shapes.push_back(samples.iter().map(|_| Ok(table.shape.clone())).collect());
        Ok(())
    }

    /// A batch from `push_samples` as torch's default collation would give it: a list for each item.
    fn pop_columns<'py>(&mut self, py: Python<'py>, table: &Table) -> PyResult<Bound<'py, PyDict>> {
        let rows = self.next_rows(py)?.into_iter();
        self.shapes.pop_front();
        let (rows, columns) =
            (rows.collect::<Result<Vec<_>, _>>().map_err(exception)?, PyDict::new(py));
        columns.set_item(intern!(py, "key"), PyList::new(py, rows.iter().map(Row::key))?)?;
        for (item, name) in &table.shape.items {
            let contents = |row: &Row| {
                row.item(&item.name).next().map(|bytes| table.shape.contents(py, bytes)).transpose()
            };
            columns.set_item(name, rows.iter().map(contents).collect::<PyResult<Vec<_>>>()?)?;
        }
        Ok(columns)
    }

    fn pop(&mut self, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        let mut rows = self.next_rows(py)?.into_iter();
        let sample = |shape: PyResult<Arc<Shape>>| {
            let shape = shape?;
            let row = rows.next().expect("a row for each request").map_err(exception)?;
            shape.sample(py, &row, 0..shape.items.len())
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
        let sample = |row: &Row| self.shape.sample(py, row, batches.items().iter().copied());
        rows.map(|rows| rows.map_err(exception)?.iter().map(sample).collect()).transpose()
    }

    /// Stops taking batches, so that the other consumers need not wait for this one.
    fn close(&mut self) {
        self.batches = None;
    }
}
