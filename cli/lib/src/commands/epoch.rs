//! `epoch`.

use std::{
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use phdfs_client::{ClassMix, Dataset, OpenOptions, Order, Shuffle};
use phdfs_common::path::StorePath;
use serde_json::json;

use crate::{
    context::Context,
    output::{Output, count, note, throughput},
    progress::{Bar, Counts},
};

/// Read and verify one rank's share of a shuffled epoch, as a training job would
#[derive(Args)]
pub struct Epoch {
    /// /dataset, /dataset@snapshot, a directory of either, or a staged copy as file://DIR
    dataset: String,
    /// The seed of the order
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// The epoch's number
    #[arg(long, value_name = "E", default_value_t = 0)]
    epoch: u64,
    /// global, piles, piles:N for a window of N piles, or none
    #[arg(long, value_name = "ORDER", default_value = "global")]
    shuffle: Shuffle,
    /// The samples in a batch. It does not change the order
    #[arg(long, value_name = "B")]
    batch_size: Option<NonZeroUsize>,
    /// Whose share to read, from 0
    #[arg(long, value_name = "R", default_value_t = 0, requires = "world_size")]
    rank: usize,
    /// The number of ranks that share the epoch, with no padding [default: 1]
    #[arg(long, value_name = "W")]
    world_size: Option<usize>,
    /// Leave out the samples that lack a required field
    #[arg(long)]
    drop_incomplete: bool,
    /// Print the files' paths in order, and read nothing
    #[arg(long)]
    list: bool,
}

impl Epoch {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let start = Instant::now();
        let options = OpenOptions::default().drop_incomplete(self.drop_incomplete);
        let mut dataset = cx.open(&self.dataset, options.uncached(self.list)).await?;
        if let Some(partition) = dataset.partition().filter(|_| self.world_size.is_none()) {
            note(format_args!("This is all of {partition}"));
            dataset = dataset.alone();
        }
        if let dropped @ 1.. = dataset.dropped_samples() {
            note(format_args!("Left out {}", count(dropped as u64, "incomplete sample")));
        }
        let epoch = phdfs_client::Epoch::new(self.epoch).seed(self.seed).shuffle(self.shuffle);
        let epoch = epoch.rank(self.rank, self.world_size.unwrap_or(1));
        if self.list || self.shuffle.keeps_piles_together() {
            dataset.load_manifest().await?;
        }
        let order = dataset.order(&epoch)?;
        if self.shuffle.keeps_piles_together() {
            let batch_size = self.batch_size.map_or(ClassMix::USUAL_BATCH_SIZE, NonZeroUsize::get);
            if let Some(warning) = dataset.class_mix(&epoch, batch_size)?.warning() {
                note(format_args!("phdfs: warning: {warning}"));
            }
        }
        if self.list {
            return list(&cx.out, &dataset, &order);
        }
        let opening = start.elapsed();
        let EpochTotals { files, bytes, failed, took } = read(&cx.out, &dataset, &epoch).await?;

        let (stats, samples) = (dataset.stats(), order.len());
        let batches = self.batch_size.map(|size| samples.div_ceil(size.get()) as u64);
        let json = || {
            json!({
                "files": files,
                "bytes": bytes,
                "fetched_bytes": stats.fetched_bytes,
                "node_cache_bytes": stats.node_cache_bytes,
                "seconds": took.as_secs_f64(),
                "open_seconds": opening.as_secs_f64(),
                "samples": samples,
                "batches": batches,
                "failed": failed,
                "version": dataset.version(),
                "datanode_requests": stats.datanode_requests,
                "namenode_calls": stats.namenode_calls,
            })
        };
        cx.out.row(json, format_args!("Read {}", throughput(files, bytes, took)))?;
        cx.out.text(format_args!(
            "{}{} of version {}; fetched {} in {}{}",
            count(samples as u64, "sample"),
            batches.map(|batches| format!(" in {}", count(batches, "batch"))).unwrap_or_default(),
            dataset.version(),
            ByteSize(stats.fetched_bytes),
            count(stats.datanode_requests, "request"),
            match stats.node_cache_bytes {
                0 => String::new(),
                bytes => format!(", and found {} in the node cache", ByteSize(bytes)),
            },
        ))
    }
}

fn files_in(dataset: &Dataset, order: &Order) -> impl Iterator<Item = usize> {
    order.iter().flat_map(|sample| dataset.sample_files(sample).map(|(_, file)| file))
}

fn list(out: &Output, dataset: &Dataset, order: &Order) -> Result<()> {
    let tree = dataset.path().parse::<StorePath>()?.tree;
    files_in(dataset, order).map(|file| dataset.file(file)).try_for_each(|file| {
        let path = tree.path_of(file.path);
        out.row(|| json!({ "path": path, "type": "file", "size": file.size }), &path)
    })
}

/// What reading an epoch came to.
pub struct EpochTotals {
    pub files: u64,
    pub bytes: u64,
    pub failed: u64,
    pub took: Duration,
}

/// Reads an epoch in chunks, so that its files may be larger than memory, and names each failure.
pub async fn read(
    out: &Output,
    dataset: &Dataset,
    epoch: &phdfs_client::Epoch,
) -> Result<EpochTotals> {
    let start = Instant::now();
    let done = Arc::<[AtomicU64; 2]>::default();
    let _bar = show_progress(dataset.clone(), dataset.order(epoch)?, done.clone());
    let (mut files, mut bytes, mut failed) = (0, 0, 0);
    let mut chunks = dataset.stream_epoch(epoch)?;
    while let Some(chunk) = chunks.next().await {
        match out.attempt(chunk)? {
            Some(chunk) => {
                files += u64::from(chunk.bytes_after == 0);
                bytes += chunk.data.len() as u64;
            }
            None => failed += 1,
        }
        done[0].store(files + failed, Relaxed);
        done[1].store(bytes, Relaxed);
    }
    Ok(EpochTotals { files, bytes, failed, took: start.elapsed() })
}

fn show_progress(dataset: Dataset, order: Order, done: Arc<[AtomicU64; 2]>) -> Bar {
    let mut totals = None;
    Bar::polling("Reading", move || {
        let (files, bytes) = *totals.get_or_insert_with(|| {
            let sizes = files_in(&dataset, &order).map(|file| dataset.file(file).size);
            sizes.fold((0, 0), |(files, bytes), size| (files + 1, bytes + size))
        });
        Counts { files: (done[0].load(Relaxed), files), bytes: (done[1].load(Relaxed), bytes) }
    })
}
