//! Storing a local tree.

use std::path::{Path, PathBuf};

use derive_setters::Setters;
use phdfs_common::{path::StorePath, wire::namenode::Describe};
use tokio::task::spawn_blocking;

use super::{
    folder::{on_file, store_scan},
    plan::{Plan, plan, resolve_target, upload},
};
use crate::{
    ErrorKind, Fields, Filter, Layout, Progress, Report, Result, WriteOptions,
    connection::Connection,
    layout::arrange,
    local_copy::StagedCopy,
    local_files::{Walk, resolve},
};

/// A round of a put takes a file for every this many bytes of the memory budget. Its list then
/// needs under a tenth of that.
const BUDGET_BYTES_PER_FILE: usize = 2048;
/// Nothing is sent until the first round is walked, so it is short. A round that is 4 times as long
/// can still be walked while the one before it is stored.
const FIRST_ROUND_FILES: usize = 8192;
const ROUND_GROWTH: usize = 4;

/// How to store a tree or an archive.
#[derive(Clone, Debug, Default, Setters)]
#[setters(strip_option)]
pub struct PutOptions {
    /// Sets replication, overwriting and the size of piles.
    pub(super) write: WriteOptions,
    #[setters(skip)]
    pub(super) layout: Layout,
    #[setters(skip)]
    pub(super) is_layout_chosen: bool,
    /// Declares samples, by patterns that start from the target. The dataset remembers them.
    pub(super) fields: Option<Fields>,
    /// Stores only some files, by patterns that start from the source.
    pub(super) filter: Filter,
    /// Keeps `progress` up to date.
    pub(super) progress: Progress,
}

impl PutOptions {
    /// Sets which files share a pile. The dataset remembers the last layout that was set.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, is_layout_chosen: true, ..self }
    }
}

/// Stores a local folder or file.
///
/// Where the layout needs no more than a directory to be known at once, the walk goes in rounds of
/// whole directories, so that memory does not grow with the number of files.
pub(crate) async fn put(
    connection: &Connection,
    source: impl AsRef<Path>,
    target: &str,
    options: PutOptions,
) -> Result<Report> {
    let source = resolve(source.as_ref())?;
    let own = source.clone();
    spawn_blocking(move || StagedCopy::refuse_as_folder(&own)).await??;
    let is_dir = on_file(source.clone(), |source| Ok(source.metadata()?.is_dir())).await?;
    let target = resolve_target(connection, &source, is_dir, target).await?;
    let upload = upload(connection, "put", vec![source.clone()], &options, &target, is_dir).await?;
    upload.run(Box::pin(put_resolved(&upload.connection, source, is_dir, target, options))).await
}

async fn put_resolved(
    connection: &Connection,
    source: PathBuf,
    is_dir: bool,
    target: StorePath,
    options: PutOptions,
) -> Result<Report> {
    let most_files = connection.fetcher.budget_bytes / BUDGET_BYTES_PER_FILE;
    let mut round_files = match goes_by_directory(connection, &target, &options).await? {
        true => FIRST_ROUND_FILES.min(most_files),
        false => usize::MAX,
    };
    let PutOptions { filter, progress, .. } = options.clone();
    let top = target.inner.clone();
    let first_round = spawn_blocking(move || {
        let mut walk = Walk::start(source, top, filter, progress);
        (walk.next_round(round_files), walk)
    });
    let (mut scan, mut walk) = first_round.await?;
    let Plan { mut ingest, files, mut placed } =
        plan(connection, std::mem::take(&mut scan.files), is_dir, &target, options).await?;
    scan.files = files;
    while !walk.is_finished() {
        round_files = round_files.saturating_mul(ROUND_GROWTH).min(most_files);
        // The next round is walked while this one is stored.
        let next_round = spawn_blocking(move || {
            let scan = walk.next_round(round_files);
            let path = |file: usize| scan.files[file].0.as_str();
            arrange(scan.files.len(), path, None, &Layout::Dir).map(|placed| (walk, scan, placed))
        });
        store_scan(&mut ingest, scan, placed).await?;
        (walk, scan, placed) = next_round.await??;
    }
    store_scan(&mut ingest, scan, placed).await?;
    ingest.finish().await
}

/// Whether each directory can be packed without knowing the others. A sample may span directories.
async fn goes_by_directory(
    connection: &Connection,
    target: &StorePath,
    options: &PutOptions,
) -> Result<bool> {
    if !matches!(options.layout, Layout::Dir) || options.fields.is_some() {
        return Ok(false);
    }
    match connection.namenodes.call(Describe { dataset: target.tree.dataset.clone() }).await {
        Ok(found) => Ok(found.record.current.schema.fields.is_empty()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
        Err(error) => Err(error),
    }
}
