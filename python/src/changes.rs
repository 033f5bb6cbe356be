//! Writing many files in one step, and a dataset's history.

use std::{
    collections::HashMap,
    path::PathBuf,
    time::{SystemTime, UNIX_EPOCH},
};

use phdfs_client::{CopyOptions, Fields, Filter, PutOptions, Report, SyncOptions, WriteOptions};
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    pybacked::{PyBackedBytes, PyBackedStr},
};

use crate::process::{Local, call, client, exception};

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// The counts of a report that has no failures, and its warnings.
type Counts = (HashMap<&'static str, u64>, Vec<String>);

fn counts(report: Report) -> PyResult<Counts> {
    let report = report.into_result().map_err(exception)?;
    let Report { files, bytes, already_there, deleted, excluded, .. } = *report;
    let counts = [
        ("files", files),
        ("bytes", bytes),
        ("already_there", already_there),
        ("deleted", deleted),
        ("excluded", excluded),
    ];
    Ok((counts.into(), report.warnings.clone()))
}

/// Holds only its config's path, so it works on both sides of a fork.
#[pyclass(frozen, module = "phdfs._native")]
pub struct History(PathBuf);

#[pymethods]
impl History {
    #[new]
    fn new(config: PathBuf) -> Self {
        Self(config)
    }

    /// `flags` are delete, checksum and dry run, and `patterns` are include, exclude and fields.
    fn sync(
        &self,
        py: Python<'_>,
        source: &str,
        target: &str,
        flags: [bool; 3],
        patterns: [Vec<String>; 3],
    ) -> PyResult<Counts> {
        let ([delete, checksum, dry_run], [include, exclude, fields]) = (flags, patterns);
        let put = PutOptions::default().filter(Filter::new(include, exclude).map_err(exception)?);
        let fields =
            (!fields.is_empty()).then(|| Fields::parse(fields)).transpose().map_err(exception)?;
        let options = SyncOptions::default().delete(delete).checksum(checksum).dry_run(dry_run);
        let options = options.put(fields.into_iter().fold(put, PutOptions::fields));
        counts(call(py, client(py, &self.0)?.sync(source, target, options))?)
    }

    fn diff(
        &self,
        py: Python<'_>,
        earlier: &str,
        later: &str,
        checksum: bool,
    ) -> PyResult<Vec<(String, String)>> {
        let found = call(py, client(py, &self.0)?.diff(earlier, later, checksum))?;
        Ok(found.into_iter().map(|one| (one.path, one.change.to_string())).collect())
    }

    fn copy(
        &self,
        py: Python<'_>,
        pairs: Vec<(String, String)>,
        keys: Option<Vec<String>>,
    ) -> PyResult<Counts> {
        let options = keys.into_iter().fold(CopyOptions::default(), CopyOptions::keys);
        counts(call(py, client(py, &self.0)?.copy(pairs, options))?)
    }

    fn restore(&self, py: Python<'_>, path: &str, version: Option<u64>) -> PyResult<Counts> {
        counts(call(py, client(py, &self.0)?.restore(path, version))?)
    }

    fn undelete(&self, py: Python<'_>, path: &str) -> PyResult<Counts> {
        counts(call(py, client(py, &self.0)?.undelete(path))?)
    }

    fn log(&self, py: Python<'_>, dataset: &str) -> PyResult<Vec<(u64, f64, String, String)>> {
        let entries = call(py, client(py, &self.0)?.log(dataset, usize::MAX))?;
        Ok(entries
            .into_iter()
            .map(|one| (one.version, seconds(one.time), one.user, one.summary))
            .collect())
    }

    fn create_snapshot(&self, py: Python<'_>, dataset: &str, name: &str) -> PyResult<u64> {
        call(py, client(py, &self.0)?.create_snapshot(dataset, name))
    }

    fn delete_snapshot(&self, py: Python<'_>, dataset: &str, name: &str) -> PyResult<()> {
        call(py, client(py, &self.0)?.delete_snapshot(dataset, name))
    }

    fn snapshots(&self, py: Python<'_>, dataset: &str) -> PyResult<Vec<(String, u64)>> {
        let snapshots = call(py, client(py, &self.0)?.dataset_info(dataset))?.snapshots;
        Ok(snapshots.into_iter().map(|one| (one.name, one.version)).collect())
    }
}

#[pyclass(module = "phdfs._native")]
pub struct Writer(Local<parking_lot::Mutex<Option<phdfs_client::Writer>>>);

impl Writer {
    fn take(&mut self) -> PyResult<phdfs_client::Writer> {
        let closed =
            || PyValueError::new_err("the writer is closed, or was made by another process");
        self.0.own().ok().and_then(|writer| writer.get_mut().take()).ok_or_else(closed)
    }
}

#[pymethods]
impl Writer {
    #[new]
    fn new(
        py: Python<'_>,
        config: PathBuf,
        dir: &str,
        overwrite: bool,
        replication: Option<u8>,
        compress: Option<bool>,
    ) -> PyResult<Self> {
        let options = replication
            .into_iter()
            .fold(WriteOptions::default().overwrite(overwrite), WriteOptions::replication);
        let options = compress.into_iter().fold(options, WriteOptions::compress);
        let writer = call(py, client(py, &config)?.atomic_writer(dir, options))?;
        Ok(Self(Local::new(Some(writer).into())))
    }

    /// After an error the writer is closed, so that it cannot publish a part of its files.
    fn add(&mut self, py: Python<'_>, files: Vec<(PyBackedStr, PyBackedBytes)>) -> PyResult<()> {
        let mut writer = self.take()?;
        let add = async {
            for (name, data) in &files {
                writer.add(name, data).await?;
            }
            Ok(())
        };
        match call(py, add) {
            Ok(()) => self.0 = Local::new(Some(writer).into()),
            Err(error) => {
                let _ = call(py, writer.abort());
                return Err(error);
            }
        }
        Ok(())
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<Counts> {
        counts(call(py, self.take()?.finish())?)
    }

    fn abort(&mut self, py: Python<'_>) -> PyResult<()> {
        self.take().map_or(Ok(()), |writer| call(py, writer.abort()))
    }
}
