//! An open dataset or join.

use std::{path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use phdfs_client::{Dataset, Epoch, Fields, Filter, OpenOptions, training::Join};
use pyo3::{exceptions::PyIndexError, prelude::*, types::PyBytes};

use crate::{
    batches::Shape,
    process::{Local, call, client, exception, runtime},
};

#[pyclass(frozen, module = "phdfs._native")]
pub struct Table {
    opened: Local<Join>,
    /// The same, through the clients of a forked child.
    forked: Mutex<Option<Local<Join>>>,
    /// One for each source. A staged copy has none.
    configs: Vec<Option<PathBuf>>,
    pub shape: Arc<Shape>,
}

impl Table {
    fn new(py: Python<'_>, join: Join, configs: Vec<Option<PathBuf>>, views: bool) -> Self {
        let shape = Arc::new(Shape::new(py, join.items(), views));
        Self { opened: Local::new(join), forked: Mutex::new(None), configs, shape }
    }

    /// The join as this process can read it.
    pub fn live(&self, py: Python<'_>) -> PyResult<Join> {
        if self.opened.is_own() {
            return Ok(self.names().clone());
        }
        // The nearest ancestor that has read it has the newest grants.
        let inherited = match self.forked.lock().as_ref() {
            Some(forked) if forked.is_own() => return Ok(forked.inherited().clone()),
            Some(forked) => forked.inherited().clone(),
            None => self.names().clone(),
        };
        let own = |(source, config): (&Dataset, &Option<PathBuf>)| match config {
            Some(config) => Ok(source.through(&client(py, config)?)),
            None => {
                let _entered = runtime(py)?.enter();
                Ok(source.on_current_runtime())
            }
        };
        let sources = inherited.sources().iter().zip(&self.configs).map(own);
        let join = self.names().with_sources(sources.collect::<PyResult<_>>()?);
        *self.forked.lock() = Some(Local::new(join.clone()));
        Ok(join)
    }

    fn names(&self) -> &Join {
        self.opened.inherited()
    }

    fn first(&self) -> &Dataset {
        &self.names().sources()[0]
    }

    /// A source that is one node's partition.
    pub fn partitioned(&self) -> Option<&Dataset> {
        self.names().sources().iter().find(|source| source.partition().is_some())
    }

    /// A table of what `change` makes of the first source.
    fn derive(
        &self,
        py: Python<'_>,
        change: impl FnOnce(&Dataset) -> phdfs_client::Result<Dataset>,
    ) -> PyResult<Self> {
        let changed = change(&self.live(py)?.sources()[0]).map_err(exception)?;
        Ok(Self::new(py, changed.into(), self.configs.clone(), self.shape.views))
    }

    pub fn check(&self, sample: usize) -> PyResult<usize> {
        let len = self.names().len();
        let past = || PyIndexError::new_err(format!("there is no sample {sample} among {len}"));
        (sample < len).then_some(sample).ok_or_else(past)
    }

    /// A number for each sample, as the bytes of an `array("Q")`.
    fn column(&self, py: Python<'_>, of: impl Fn(usize) -> u64 + Sync) -> Py<PyBytes> {
        let all =
            || (0..self.names().len()).flat_map(|at| of(at).to_ne_bytes()).collect::<Vec<_>>();
        PyBytes::new(py, &py.detach(all)).unbind()
    }
}

#[derive(FromPyObject)]
struct Spec {
    config: Option<PathBuf>,
    path: String,
    version: Option<u64>,
    fields: Option<Vec<String>>,
    include: Vec<String>,
    exclude: Vec<String>,
    /// Each ends in a NUL.
    keys: Option<String>,
    drop_incomplete: bool,
    handover: Option<Vec<u8>>,
}

impl Spec {
    fn options(&self) -> phdfs_client::Result<OpenOptions> {
        let mut options =
            OpenOptions::default().require_samples(true).drop_incomplete(self.drop_incomplete);
        if let Some(version) = self.version {
            options = options.version(version);
        }
        if let Some(handover) = &self.handover {
            options = options.handover(handover);
        }
        if let Some(keys) = &self.keys {
            options = options.keys(keys.split_terminator('\0'));
        }
        if !(self.include.is_empty() && self.exclude.is_empty()) {
            options = options.filter(Filter::new(&self.include, &self.exclude)?);
        }
        Ok(match self.fields.as_deref() {
            None => options,
            Some([]) => options.without_fields(),
            Some(fields) => options.fields(Fields::parse(fields)?),
        })
    }
}

#[pymethods]
impl Table {
    #[staticmethod]
    fn open(py: Python<'_>, spec: Spec, views: bool) -> PyResult<Self> {
        let options = spec.options().map_err(exception)?;
        let dataset = match &spec.config {
            Some(config) => call(py, client(py, config)?.open_with(&spec.path, options))?,
            None => call(py, Dataset::open_staged(&spec.path, options))?,
        };
        Ok(Self::new(py, dataset.into(), vec![spec.config], views))
    }

    #[staticmethod]
    fn join(
        py: Python<'_>,
        sources: Vec<(String, Py<Self>)>,
        drop_incomplete: bool,
        views: bool,
    ) -> PyResult<Self> {
        let (mut datasets, mut configs) = (Vec::new(), Vec::new());
        for (name, table) in sources {
            datasets.push((name, table.get().live(py)?.sources()[0].clone()));
            configs.push(table.get().configs[0].clone());
        }
        let join = py.detach(|| Join::new(datasets, drop_incomplete)).map_err(exception)?;
        Ok(Self::new(py, join, configs, views))
    }

    /// Which of `paths` the globs take.
    #[staticmethod]
    fn accepts(
        include: Vec<String>,
        exclude: Vec<String>,
        paths: Vec<String>,
    ) -> PyResult<Vec<bool>> {
        let filter = Filter::new(include, exclude).map_err(exception)?;
        Ok(paths.iter().map(|path| filter.accepts(path)).collect())
    }

    /// For each source, what lets another process open it with no namenode.
    fn handovers(&self, py: Python<'_>) -> PyResult<Vec<Option<Vec<u8>>>> {
        let join = self.live(py)?;
        Ok(py.detach(|| join.sources().iter().map(Dataset::handover).collect()))
    }

    fn subset(&self, py: Python<'_>, samples: Vec<usize>) -> PyResult<Self> {
        samples.iter().try_for_each(|&sample| self.check(sample).map(drop))?;
        self.derive(py, |dataset| Ok(dataset.subset(samples)))
    }

    fn of_all_nodes(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, |dataset| Ok(dataset.of_all_nodes()))
    }

    fn of_own_node(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, Dataset::of_own_node)
    }

    /// Each rank's node, this node, the samples of all nodes, and whether they were dealt.
    fn partition(&self) -> Option<(Vec<usize>, usize, usize, bool)> {
        let source = self.partitioned()?;
        let partition = source.partition()?;
        let total = source.of_all_nodes().len();
        Some((partition.rank_nodes().to_vec(), partition.node(), total, partition.is_dealt()))
    }

    fn __len__(&self) -> usize {
        self.names().len()
    }

    fn key(&self, sample: usize) -> PyResult<&str> {
        Ok(self.names().key(self.check(sample)?))
    }

    fn find(&self, key: &str) -> Option<usize> {
        self.first().find_sample(key)
    }

    fn size(&self, sample: usize) -> PyResult<u64> {
        Ok(self.names().sample_size(self.check(sample)?))
    }

    fn sizes(&self, py: Python<'_>) -> Py<PyBytes> {
        self.column(py, |sample| self.names().sample_size(sample))
    }

    fn piles(&self, py: Python<'_>) -> Py<PyBytes> {
        self.column(py, |sample| self.first().sample_pile(sample) as u64)
    }

    fn dirs(&self) -> Vec<&str> {
        self.first().dirs().map(|dir| dir.path).collect()
    }

    fn opened(&self) -> Vec<(String, u64)> {
        self.names().sources().iter().map(|source| (source.path(), source.version())).collect()
    }

    fn fingerprints(&self, py: Python<'_>) -> Vec<u64> {
        let sources = self.names().sources().iter();
        py.detach(|| sources.map(|source| source.of_all_nodes().fingerprint()).collect())
    }

    fn content_hashes(&self, py: Python<'_>) -> Vec<Option<String>> {
        let sources = self.names().sources().iter();
        py.detach(|| sources.map(|s| Some(s.of_all_nodes().content_hash()?.to_string())).collect())
    }

    fn has_lists(&self) -> bool {
        self.shape.has_lists()
    }

    fn has_fields(&self) -> bool {
        self.first().fields().is_some()
    }

    fn dropped_samples(&self) -> usize {
        self.names().dropped_samples()
    }

    fn missing_files(&self) -> u64 {
        self.first().missing_files()
    }

    fn memory_budget(&self) -> usize {
        self.first().memory_budget()
    }

    fn mix_warning(&self, shuffle: &str, batch_size: usize) -> PyResult<Option<String>> {
        let epoch = Epoch::new(0).shuffle(shuffle.parse().map_err(exception)?);
        Ok(self.first().alone().class_mix(&epoch, batch_size).map_err(exception)?.warning())
    }

    fn read_many(&self, py: Python<'_>, paths: Vec<String>) -> PyResult<Vec<Py<PyAny>>> {
        let files = self.live(py)?.sources()[0].read_many(paths).map_err(exception)?;
        let contents = call(py, files.collect())?;
        contents.iter().map(|bytes| Ok(self.shape.contents(py, bytes)?.unbind())).collect()
    }
}
