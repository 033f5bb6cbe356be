//! A dataset's log, and the datasets that were deleted.

use std::time::SystemTime;

use phdfs_common::wire::history::{ListDeleted, Log, LogLine};

use crate::{Result, connection::Connection, paths::dataset_name};

/// One command that changed a dataset.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogEntry {
    /// The version after it.
    pub version: u64,
    /// The version before it, which undoes it.
    pub previous: u64,
    /// When it made its last change.
    pub time: SystemTime,
    /// The name in its certificate or token.
    pub user: String,
    /// The command.
    pub summary: String,
    /// Whether `version` can still be opened and restored.
    pub is_kept: bool,
    /// Otherwise it lacks any files that have been purged since.
    pub is_whole: bool,
}

pub(crate) async fn log(
    connection: &Connection,
    dataset: &str,
    most: usize,
) -> Result<Vec<LogEntry>> {
    let (mut call, mut entries) =
        (Log { dataset: dataset_name(dataset)?, before: None }, Vec::new());
    loop {
        let page = connection.namenodes.call(call.clone()).await?;
        for LogLine { number, record, is_kept, is_whole } in page.rows {
            call.before = Some(number);
            let (version, previous, time) = (record.version, record.before, record.time.into());
            let (user, summary) = (record.author.user, record.author.summary);
            entries.push(LogEntry { version, previous, time, user, summary, is_kept, is_whole });
        }
        if page.is_last || entries.len() >= most {
            entries.truncate(most);
            return Ok(entries);
        }
    }
}

/// A dataset that was deleted, and can be brought back.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeletedDataset {
    /// `/name`.
    pub path: String,
    /// When it was deleted.
    pub deleted: SystemTime,
    /// When it will be freed.
    pub kept_until: SystemTime,
    /// Its files.
    pub files: u64,
    /// The file bytes in its piles, on one replica.
    pub used_bytes: u64,
    /// The replicas that each block should have.
    pub replication: u8,
    /// What `used_bytes` take with all their replicas or, if it has an erasure code, in full stripes.
    pub disk_bytes: u64,
}

pub(crate) async fn deleted_datasets(connection: &Connection) -> Result<Vec<DeletedDataset>> {
    let found = connection.namenodes.call(ListDeleted).await?.into_iter();
    let described = found.map(|one| DeletedDataset {
        path: format!("/{}", one.record.name),
        deleted: one.at.into(),
        kept_until: one.kept_until.into(),
        files: one.record.space.files,
        used_bytes: one.record.space.pile_bytes,
        replication: one.record.replication,
        disk_bytes: match (one.record.space.pile_bytes, one.code) {
            (bytes, Some(code)) => bytes * code.width() as u64 / u64::from(code.data),
            (bytes, None) => bytes * u64::from(one.record.replication),
        },
    });
    Ok(described.collect())
}

/// A write of many files that is running or was interrupted.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// Who began it.
    pub user: String,
    /// The command.
    pub summary: String,
    /// When it last stored something.
    pub last_active: SystemTime,
    /// What it has sent, on one replica, that does not show yet.
    pub staged_bytes: u64,
}
