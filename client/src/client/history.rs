//! Changing a dataset safely: in one step, on record, and with a way back.

use std::time::Duration;

use phdfs_common::stored::{Change, HistoryChange};

use crate::{
    Client, CopyOptions, DeletedDataset, Difference, LogEntry, Report, Result, SyncOptions,
    namespace, paths::dataset_name, transfer,
};

impl Client {
    /// A client whose changes to a dataset all have one line in its log, with this summary.
    pub fn as_command(&self, summary: &str) -> Self {
        Self { connection: self.connection.for_command(summary), guesses: self.guesses.clone() }
    }

    /// Makes `target` like `source`. Each is a stored path or a local one, and the source may be an
    /// `s3://` or `hdfs://` URL. Where an absolute path could be either, start it with `phdfs://` or
    /// `file://`.
    ///
    /// Files with the same size and mtime are skipped unread. A stored target changes in one step,
    /// and running this again after an interruption sends only what has not been sent.
    pub async fn sync(&self, source: &str, target: &str, options: SyncOptions) -> Result<Report> {
        transfer::sync(&self.connection, source, target, options).await
    }

    /// The files in which `later` differs from `earlier`, in order of path. They are named as for
    /// [`Client::sync`], and `/dataset@7` is version 7 unless a snapshot has that name.
    ///
    /// Between versions of a dataset it costs what has changed. A local file with the stored size
    /// and mtime is read only with `checksum`.
    pub async fn diff(
        &self,
        earlier: &str,
        later: &str,
        checksum: bool,
    ) -> Result<Vec<Difference>> {
        transfer::diff(&self.connection, earlier, later, checksum).await
    }

    /// Copies each stored file or directory to the path that it is paired with, over any files there.
    ///
    /// All copies to one dataset appear in one step. Within a dataset no bytes are copied. Between
    /// datasets the files keep their fields, and stay packed as they were.
    pub async fn copy(
        &self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
        options: CopyOptions,
    ) -> Result<Report> {
        let mut paths = Vec::new();
        for (from, to) in pairs {
            paths.push((from.as_ref().parse()?, to.as_ref().parse()?));
        }
        transfer::copy(&self.connection, paths, options).await
    }

    /// Makes a dataset, or a path in it, what it was in the snapshot that `path` names or in
    /// `version`. That is one new version, and copies no bytes.
    pub async fn restore(&self, path: &str, version: Option<u64>) -> Result<Report> {
        transfer::restore(&self.connection, path, version).await
    }

    /// Brings back the dataset at `path`, or what the last command to delete at or below it took.
    /// It replaces nothing. Doing it again brings back what the command before that took.
    pub async fn undelete(&self, path: &str) -> Result<Report> {
        transfer::undelete(&self.connection, path).await
    }

    /// The latest `most` commands that have changed a dataset, the newest first.
    pub async fn log(&self, dataset: &str, most: usize) -> Result<Vec<LogEntry>> {
        namespace::log(&self.connection, dataset, most).await
    }

    /// The deleted datasets that can be brought back, the earliest first.
    pub async fn deleted_datasets(&self) -> Result<Vec<DeletedDataset>> {
        namespace::deleted_datasets(&self.connection).await
    }

    /// Sets how long a dataset's changes can be undone. With no time, the cluster's applies.
    pub async fn set_undo(&self, dataset: &str, undo: Option<Duration>) -> Result<()> {
        self.submit(Change::History(HistoryChange::SetUndo {
            dataset: dataset_name(dataset)?,
            undo,
        }))
        .await
    }

    /// Gives up the earlier versions that only undo keeps, and what interrupted syncs have sent.
    pub async fn purge_undo(&self, dataset: &str) -> Result<()> {
        self.submit(Change::History(HistoryChange::PurgeUndo(dataset_name(dataset)?))).await
    }

    /// Takes what an interrupted `put` or `import` has stored as complete, so that it can be opened.
    pub async fn accept(&self, dataset: &str) -> Result<()> {
        self.submit(Change::History(HistoryChange::Accept(dataset_name(dataset)?))).await
    }

    /// Forgets the fields that were declared at or below `path`, so that each file is a sample.
    pub async fn clear_fields(&self, path: &str) -> Result<()> {
        transfer::clear_fields(&self.connection, path).await
    }
}
