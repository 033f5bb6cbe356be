//! Moving files to new piles while the dataset is in use.
//!
//! A job pins the current version, decides an order for some of its files, reads them in that
//! order through the prefetcher, and stores them with an ordinary writer. Each file takes its own
//! place by compare-and-swap on its old pile and entry, and only once every replica of its new
//! block is on disk. So:
//!
//! - A file that was overwritten, renamed or deleted meanwhile stays as its user left it.
//! - At every moment each file is wholly in its old place or wholly in its new one, and a kill
//!   leaves nothing to clean up but blocks that the lease's end collects.
//! - Nothing is deleted here. The namenode frees a pile when no version reaches it any more.

mod compact;
mod inventory;
mod learn;
mod lesson;
mod predict;
mod relocate;

use std::path::PathBuf;

pub(crate) use compact::compact;
pub use compact::{CompactOptions, Emptied};
use derive_setters::Setters;
use inventory::Inventory;
pub use lesson::Lesson;
use phdfs_common::{
    path::StorePath,
    stored::{Change, DatasetRecord, LayoutRecord, Schema},
    wire::{Refusal, namenode::Describe},
};
use tokio::task::spawn_blocking;

use crate::{
    Checked, Error, Layout, Progress, Report, Result, WriteOptions, connection::Connection,
    dataset::blocks_of,
};

/// How to repile. By default each directory is put together.
#[derive(Clone, Debug, Default, Setters)]
pub struct RepileOptions {
    /// Sets which files share a pile.
    layout: Layout,
    /// Leaves the files in the order and the groups that they are in, as for changing only their
    /// [compression](WriteOptions::compress). It takes the place of a layout and of traces.
    #[setters(rename = "keep_order")]
    keeps_order: bool,
    #[setters(skip)]
    traces: Vec<PathBuf>,
    /// Sets compression and the size of the new piles and blocks. The other settings in `write`
    /// play no part.
    write: WriteOptions,
    /// Only reports what would be done.
    #[setters(rename = "dry_run")]
    is_dry_run: bool,
    /// Keeps `progress` up to date.
    progress: Progress,
}

impl RepileOptions {
    /// Learns from a [trace](crate::Config::trace) which files are read together, and puts them
    /// together. Give it once for each trace. Files that the traces say nothing about follow the
    /// [layout](Self::layout).
    pub fn trace(mut self, file: impl Into<PathBuf>) -> Self {
        self.traces.push(file.into());
        self
    }
}

/// What a repiling or compaction did, or in a dry run would do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use = "files that failed are named only here"]
pub struct Repiled {
    /// The files that were moved.
    pub files: u64,
    /// The bytes in them.
    pub bytes: u64,
    /// The files that were left alone because someone changed, renamed or deleted them meanwhile.
    pub changed: u64,
    /// The files that could not be moved, and are still where they were. Each error names one.
    pub failures: Vec<Error>,
    /// What the traces showed, if there were any.
    pub lesson: Option<Lesson>,
    /// What a compaction chose.
    pub emptied: Emptied,
}

impl Repiled {
    /// Makes any failure an error.
    pub fn into_result(mut self) -> Result<Checked<Self>> {
        let failures = std::mem::take(&mut self.failures);
        Report { failures, ..Report::default() }.into_result().map(|_| Checked(self))
    }
}

/// Packs a dataset, or a directory of one, into new piles.
pub(crate) async fn repile(
    connection: &Connection,
    path: &str,
    options: RepileOptions,
) -> Result<Repiled> {
    let RepileOptions { write, is_dry_run, progress, keeps_order, .. } = options.clone();
    let path: StorePath = path.parse()?;
    write.check()?;
    if keeps_order && !options.traces.is_empty() {
        return Err(Error::invalid("repiling", "it cannot both keep the order and follow traces"));
    }
    let inventory = Inventory::take(connection, &path).await?;
    let (record, blocks) = match options.traces[..] {
        [] => (options.layout.record(), Vec::new()),
        _ => (LayoutRecord::Learned, blocks_of(connection, &inventory.dataset).await?),
    };
    let cache_bytes = connection.config.guess_cache_size.as_u64() as usize;
    let planned = spawn_blocking(move || {
        lesson::plan(&inventory, &options, &blocks, cache_bytes).map(|plan| (inventory, plan))
    });
    let (inventory, (placed, lesson)) = planned.await??;
    if is_dry_run {
        return Ok(Repiled { lesson, ..inventory.forecast(&placed) });
    }
    let dataset = inventory.record.clone();
    let repiled = inventory.relocate(connection, placed, &write, &progress).await?;
    if !keeps_order {
        remember_layout(connection, &dataset, record).await?;
    }
    Ok(Repiled { lesson, ..repiled })
}

async fn remember_layout(
    connection: &Connection,
    dataset: &DatasetRecord,
    layout: LayoutRecord,
) -> Result<()> {
    let describe = Describe { dataset: dataset.name.clone() };
    let current = connection.namenodes.call(describe).await?.record.current;
    if current.dataset != dataset.current.dataset {
        return Err(Refusal::DatasetGone.into());
    }
    if current.schema.layout != Some(layout) {
        let schema = Schema { fields: Vec::new(), layout: Some(layout) };
        connection.namenodes.submit(Change::SetSchema { dataset: current.dataset, schema }).await?;
    }
    Ok(())
}
