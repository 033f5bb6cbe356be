//! Files by path, for the fsspec filesystem.

use std::{collections::HashMap, path::PathBuf, time::UNIX_EPOCH};

use phdfs_client::{Entry, Metadata, WriteOptions};
use pyo3::{prelude::*, types::PyBytes};

use crate::process::{call, client, exception};

/// Path, whether it is a directory, size, mtime, mode, checksum and content hash.
type PlainEntry = (String, bool, u64, f64, u32, Option<u32>, Option<String>);

fn plain(entry: Entry) -> PlainEntry {
    let mtime = match entry.mtime.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_secs_f64(),
        Err(before) => -before.duration().as_secs_f64(),
    };
    let hash = entry.hash.map(|hash| hash.to_string());
    (entry.path, entry.is_dir, entry.size, mtime, entry.mode, entry.crc32c, hash)
}

/// Holds only its config's path, so it works on both sides of a fork.
#[pyclass(frozen, module = "phdfs._native")]
pub struct Store(PathBuf);

#[pymethods]
impl Store {
    #[new]
    fn new(config: PathBuf) -> Self {
        Self(config)
    }

    fn stats(&self, py: Python<'_>) -> PyResult<HashMap<&'static str, u64>> {
        let stats = client(py, &self.0)?.stats();
        Ok(HashMap::from([
            ("namenode_calls", stats.namenode_calls),
            ("datanode_requests", stats.datanode_requests),
            ("fetched_bytes", stats.fetched_bytes),
            ("node_cache_bytes", stats.node_cache_bytes),
        ]))
    }

    fn stat(&self, py: Python<'_>, path: &str) -> PyResult<PlainEntry> {
        call(py, client(py, &self.0)?.stat(path)).map(plain)
    }

    fn entries(&self, py: Python<'_>, path: &str, recursive: bool) -> PyResult<Vec<PlainEntry>> {
        let client = client(py, &self.0)?;
        let listing = match recursive {
            true => call(py, client.walk(path))?,
            false => call(py, client.list(path))?,
        };
        Ok(call(py, listing.collect())?.into_iter().map(plain).collect())
    }

    fn mkdir(&self, py: Python<'_>, path: &str, parents: bool) -> PyResult<()> {
        match (client(py, &self.0)?, parents) {
            (client, true) => call(py, client.create_dir_all(path)),
            (client, false) => call(py, client.create_dir(path)),
        }
    }

    fn remove(&self, py: Python<'_>, path: &str, recursive: bool) -> PyResult<()> {
        match (client(py, &self.0)?, recursive) {
            (client, true) => call(py, client.remove_all(path)),
            (client, false) => call(py, client.remove(path)),
        }
    }

    fn remove_dir(&self, py: Python<'_>, path: &str) -> PyResult<()> {
        call(py, client(py, &self.0)?.remove_dir(path))
    }

    fn rename(&self, py: Python<'_>, from: &str, to: &str) -> PyResult<()> {
        call(py, client(py, &self.0)?.rename(from, to))
    }

    fn read_range(
        &self,
        py: Python<'_>,
        path: &str,
        start: u64,
        end: u64,
    ) -> PyResult<Py<PyBytes>> {
        let bytes = call(py, client(py, &self.0)?.read_range(path, start..end))?;
        Ok(PyBytes::new(py, &bytes).unbind())
    }

    fn read_many(&self, py: Python<'_>, paths: Vec<String>) -> PyResult<Vec<Py<PyBytes>>> {
        let files = call(py, client(py, &self.0)?.read_many(paths))?;
        Ok(call(py, files.collect())?
            .iter()
            .map(|bytes| PyBytes::new(py, bytes).unbind())
            .collect())
    }

    /// Stores files, each given as its path below `dir` and an iterable of its parts.
    fn write(&self, dir: &str, files: Bound<'_, PyAny>, overwrite: bool) -> PyResult<()> {
        let (py, options) = (files.py(), WriteOptions::default().overwrite(overwrite));
        let mut writer = call(py, client(py, &self.0)?.writer(dir, options))?;
        for file in files.try_iter()? {
            let (path, parts): (String, Bound<'_, PyAny>) = file?.extract()?;
            let mut file = writer.create(&path, Metadata::default()).map_err(exception)?;
            for part in parts.try_iter()? {
                call(py, file.write(part?.cast::<PyBytes>()?.as_bytes()))?;
            }
            call(py, file.finish())?;
        }
        call(py, writer.finish())?.into_result().map(drop).map_err(exception)
    }
}
