//! An open dataset or join.

use std::{borrow::Cow, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use phdfs_client::{
    Dataset, Epoch, Fields, Filter, OpenOptions, Split,
    training::{Join, WindowOptions},
};
use pyo3::{exceptions::PyIndexError, prelude::*, types::PyBytes};

use crate::{
    process::{Local, call, client, exception, runtime},
    shape::{Contents, Shape},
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
    fn new(
        py: Python<'_>,
        join: Join,
        configs: Vec<Option<PathBuf>>,
        contents: Arc<Contents>,
    ) -> Self {
        let shape = Arc::new(Shape::new(py, join.items(), contents));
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

    /// The join, once all of its manifests are at hand. Fetching them may fail, or take a while.
    pub fn loaded(&self, py: Python<'_>) -> PyResult<&Join> {
        if !self.names().sources().iter().all(Dataset::is_loaded) {
            self.live(py)?
                .sources()
                .iter()
                .try_for_each(|source| call(py, source.load_manifest()))?;
        }
        Ok(self.names())
    }

    /// The same for what one sample needs.
    fn loaded_for(&self, py: Python<'_>, sample: usize) -> PyResult<&Join> {
        if self.names().load_samples([self.check(sample)?].into_iter()).is_some() {
            load_samples(py, &self.live(py)?, [sample].into_iter())?;
        }
        Ok(self.names())
    }

    /// The same for looking up keys.
    fn loaded_for_keys(&self, py: Python<'_>, keys: &[impl AsRef<str> + Sync]) -> PyResult<&Join> {
        if !self.first().is_loaded() {
            call(py, self.live(py)?.sources()[0].load_paths(keys))?;
        }
        Ok(self.names())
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
        Ok(Self::new(py, changed.into(), self.configs.clone(), self.shape.contents.clone()))
    }

    pub fn check(&self, sample: usize) -> PyResult<usize> {
        let len = self.names().len();
        let past = || PyIndexError::new_err(format!("there is no sample {sample} among {len}"));
        (sample < len).then_some(sample).ok_or_else(past)
    }

    /// A number for each sample, as the bytes of an `array("Q")`.
    fn column(&self, py: Python<'_>, of: impl Fn(usize) -> u64 + Sync) -> PyResult<Py<PyBytes>> {
        let len = self.loaded(py)?.len();
        let all = || (0..len).flat_map(|at| of(at).to_ne_bytes()).collect::<Vec<_>>();
        Ok(PyBytes::new(py, &py.detach(all)).unbind())
    }
}

/// Waits for the pages of the manifest that `samples` need.
pub fn load_samples(
    py: Python<'_>,
    join: &Join,
    samples: impl Iterator<Item = usize>,
) -> PyResult<()> {
    join.load_samples(samples).map_or(Ok(()), |loading| call(py, loading))
}

fn files(views: bool) -> Arc<Contents> {
    Arc::new(if views { Contents::Views } else { Contents::Bytes })
}

/// The bytes of an `array("q")`.
fn packed(py: Python<'_>, numbers: impl IntoIterator<Item = i64>) -> Py<PyBytes> {
    PyBytes::new(py, &numbers.into_iter().flat_map(i64::to_ne_bytes).collect::<Vec<_>>()).unbind()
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
        Ok(Self::new(py, dataset.into(), vec![spec.config], files(views)))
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
            table.get().loaded(py)?;
            datasets.push((name, table.get().live(py)?.sources()[0].clone()));
            configs.push(table.get().configs[0].clone());
        }
        let join = py.detach(|| Join::new(datasets, drop_incomplete)).map_err(exception)?;
        Ok(Self::new(py, join, configs, files(views)))
    }

    /// The rows in this table's files.
    fn rows(&self, py: Python<'_>, columns: Option<Vec<String>>) -> PyResult<Self> {
        self.loaded(py)?;
        let rows = call(py, Join::rows(&self.live(py)?.sources()[0], columns))?;
        Ok(Self::new(py, rows, self.configs.clone(), Contents::Values.into()))
    }

    /// The windows over this table's files. `cut` is their length, stride, dtype and header's bytes.
    fn windows(
        &self,
        py: Python<'_>,
        cut: (usize, usize, String, u64),
        any_name: bool,
        make_array: Py<PyAny>,
    ) -> PyResult<Self> {
        self.loaded(py)?;
        let options = WindowOptions::new(cut.0, &cut.2).stride(cut.1).header_bytes(cut.3);
        let windows =
            call(py, Join::windows(&self.live(py)?.sources()[0], options.any_name(any_name)))?;
        Ok(Self::new(py, windows, self.configs.clone(), Contents::Arrays(make_array).into()))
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

    /// Takes the bytes of an `array("I")`.
    fn subset(&self, py: Python<'_>, samples: &[u8]) -> PyResult<Self> {
        let mut samples =
            samples.as_chunks().0.iter().map(|bytes| u32::from_ne_bytes(*bytes) as usize);
        let subset = samples.clone();
        samples.try_for_each(|sample| self.check(sample).map(drop))?;
        self.derive(py, |dataset| Ok(dataset.subset(subset)))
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

    fn key(&self, py: Python<'_>, sample: usize) -> PyResult<Cow<'_, str>> {
        Ok(self.loaded_for(py, sample)?.full_key(sample))
    }

    fn find(&self, py: Python<'_>, key: &str) -> PyResult<Option<usize>> {
        Ok(self.loaded_for_keys(py, &[key])?.find_sample(key))
    }

    /// The sample of each key, or -1.
    fn find_all(&self, py: Python<'_>, keys: Vec<String>) -> PyResult<Py<PyBytes>> {
        let join = self.loaded_for_keys(py, &keys)?;
        Ok(packed(
            py,
            keys.iter().map(|key| join.find_sample(key).map_or(-1, |sample| sample as i64)),
        ))
    }

    /// The samples on each side of a split. With `among`, an `array("q")` of samples, their positions
    /// in that.
    fn split(
        &self,
        py: Python<'_>,
        shares: Vec<f64>,
        seed: u64,
        depth: u64,
        among: Option<&[u8]>,
    ) -> PyResult<Vec<Py<PyBytes>>> {
        let split = Split::new(&shares, seed).map_err(exception)?.nested(depth);
        let (among, mut sides) =
            (among.map(|all| all.as_chunks().0), vec![Vec::new(); split.sides()]);
        for at in 0..among.map_or(self.loaded(py)?.len(), <[_]>::len) {
            let sample = among.map_or(at, |among| u64::from_ne_bytes(among[at]) as usize);
            sides[split.side(&self.key(py, sample)?)].push(at as i64);
        }
        Ok(sides.into_iter().map(|side| packed(py, side)).collect())
    }

    fn item_names(&self) -> Vec<&str> {
        self.shape.names()
    }

    fn size(&self, py: Python<'_>, sample: usize) -> PyResult<u64> {
        Ok(self.loaded_for(py, sample)?.sample_size(sample))
    }

    fn sizes(&self, py: Python<'_>) -> PyResult<Py<PyBytes>> {
        self.column(py, |sample| self.names().sample_size(sample))
    }

    fn piles(&self, py: Python<'_>) -> PyResult<Py<PyBytes>> {
        self.column(py, |sample| self.names().sample_pile(sample) as u64)
    }

    fn dirs(&self, py: Python<'_>) -> PyResult<Vec<&str>> {
        Ok(self.loaded(py)?.sources()[0].dirs().map(|dir| dir.path).collect())
    }

    fn opened(&self) -> Vec<(String, u64)> {
        self.names().sources().iter().map(|source| (source.path(), source.version())).collect()
    }

    fn fingerprints(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        let join = self.loaded(py)?;
        Ok(py.detach(|| join.fingerprints()))
    }

    fn quick_fingerprints(&self, py: Python<'_>) -> Vec<u64> {
        py.detach(|| self.names().quick_fingerprints())
    }

    fn content_hashes(&self, py: Python<'_>) -> PyResult<Vec<Option<String>>> {
        let sources = self.loaded(py)?.sources().iter();
        Ok(py.detach(|| {
            sources.map(|s| Some(s.of_all_nodes().content_hash()?.to_string())).collect()
        }))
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

    fn mix_warning(
        &self,
        py: Python<'_>,
        shuffle: &str,
        batch_size: usize,
    ) -> PyResult<Option<String>> {
        if matches!(*self.shape.contents, Contents::Values | Contents::Arrays(_)) {
            return Ok(None);
        }
        let epoch = Epoch::new(0).shuffle(shuffle.parse().map_err(exception)?);
        Ok(self.loaded(py)?.sources()[0]
            .alone()
            .class_mix(&epoch, batch_size)
            .map_err(exception)?
            .warning())
    }

    fn read_many(&self, py: Python<'_>, paths: Vec<String>) -> PyResult<Vec<Py<PyAny>>> {
        self.loaded_for_keys(py, &paths)?;
        let files = self.live(py)?.sources()[0].read_many(paths).map_err(exception)?;
        let contents = call(py, files.collect())?;
        contents.iter().map(|bytes| Ok(self.shape.contents(py, bytes)?.unbind())).collect()
    }
}
