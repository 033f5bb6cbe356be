//! `repile` and `compact`.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use indicatif::HumanCount;
use phdfs_client::{CompactOptions, Lesson, RepileOptions, Repiled};
use serde_json::{Value, json};

use super::packing::{Arrangement, Compression};
use crate::{
    context::Context,
    output::{Output, count, nonzero_counts, note, throughput},
    progress::with_bar,
};

/// Pack a dataset into new piles: by another layout, by how it has been read, or to compress it
///
/// With only --compress or --no-compress, files keep their order.
///
/// Paths, contents and metadata stay as they are. Readers and writers may go on, and stopping it
/// at any point loses nothing. The old piles take space until no snapshot or pin reaches them.
#[derive(Args)]
pub struct Repile {
    /// /dataset or /dataset/dir
    path: String,
    /// Put together the files that were read together; `trace` in a client's config records them
    ///
    /// The layout then decides only for the files that the traces say nothing about.
    #[arg(long = "trace", value_name = "FILE", num_args = 1..)]
    traces: Vec<PathBuf>,
    #[command(flatten)]
    arrangement: Arrangement,
    #[command(flatten)]
    compression: Compression,
    /// Show what would be moved, and with --trace the predicted gain, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Repile {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let layout = self.arrangement.layout(&self.path)?;
        let keeps_order =
            self.compression.is_chosen() && layout.is_none() && self.traces.is_empty();
        let options = RepileOptions::default().layout(layout.unwrap_or_default());
        let options = options.keep_order(keeps_order).dry_run(self.dry_run);
        let options = options.write(self.compression.apply(Default::default()));
        let options = self.traces.into_iter().fold(options, RepileOptions::trace);
        let client = cx.client().await?;
        let repile = |progress| client.repile(&self.path, options.progress(progress));
        let (repiled, took) = with_bar("Repiling", repile).await?;

        let more = repiled.lesson.map_or(Ok(json!({})), |lesson| explain(&cx.out, lesson))?;
        report(&cx.out, &repiled, self.dry_run, took, more)
    }
}

fn explain(out: &Output, lesson: Lesson) -> Result<Value> {
    let Lesson { reads, other_lines, groups, grouped_files, sequenced_files, .. } = lesson;
    let (before, after) = (lesson.requests_before, lesson.requests_after);
    out.text(format_args!(
        "In {}: {} of {} in all",
        count(reads, "read"),
        count(groups, "group"),
        count(grouped_files, "file"),
    ))?;
    out.text(format_args!(
        "Predicted datanode requests for those reads: {} before, {} after (a gain of {:.1}×)",
        HumanCount(before),
        HumanCount(after),
        before.max(1) as f64 / after.max(1) as f64,
    ))?;
    if other_lines > 0 {
        note(format_args!("Passed over {} naming no file to repile", count(other_lines, "line")));
    }
    if sequenced_files > grouped_files / 10 {
        note(format_args!(
            "{} showed no group, and will follow the order they were read in. That gains only if \
             the order comes again; a trace of two passes or more shows whether it does",
            count(sequenced_files, "file"),
        ));
    }
    Ok(json!(lesson))
}

/// Empty a dataset's blocks that are mostly dead, and merge those that are tiny
///
/// Files that were together stay together. Readers and writers may go on, and stopping it at any
/// point loses nothing. An emptied block is freed once no snapshot or pin reaches it.
#[derive(Args)]
pub struct Compact {
    /// /dataset
    dataset: String,
    /// Also end the pins that nobody is reading. A job can then no longer resume on their versions
    #[arg(long)]
    drop_idle_pins: bool,
    /// First give up the earlier versions that only undo keeps, and what interrupted syncs have sent
    #[arg(long)]
    purge: bool,
    /// Show what would be moved, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Compact {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let options = CompactOptions::default().drop_idle_pins(self.drop_idle_pins);
        let options = options.dry_run(self.dry_run);
        let client = cx.client().await?;
        if self.purge && !self.dry_run {
            client.purge_undo(&self.dataset).await?;
            if let bytes @ 1.. = super::du::staged_bytes(&client.dataset_info(&self.dataset).await?)
            {
                let why = "by commands that may still be running; try again in two minutes";
                crate::output::note(format_args!("phdfs: {} stay, sent {why}", ByteSize(bytes)));
            }
        }
        let compact = |progress| client.compact(&self.dataset, options.progress(progress));
        let (repiled, took) = with_bar("Compacting", compact).await?;

        let (blocks, dead_bytes) = (repiled.emptied.blocks, repiled.emptied.dead_bytes);
        let (found, dead) = (count(blocks, "block"), ByteSize(dead_bytes));
        cx.out.text(format_args!("Found {found} to empty, with {dead} dead"))?;
        let more = json!({ "blocks": blocks, "dead_bytes": dead_bytes });
        report(&cx.out, &repiled, self.dry_run, took, more)
    }
}

/// Names each failure, then sums up. `row` holds what the command adds to the JSON.
fn report(
    out: &Output,
    repiled: &Repiled,
    is_dry_run: bool,
    took: Duration,
    mut row: Value,
) -> Result<()> {
    let Repiled { files, bytes, changed, ref failures, .. } = *repiled;
    failures.iter().for_each(|failure| out.fail(failure));
    let failed = failures.len() as u64;
    let moved = match is_dry_run {
        true => format!("Would move {} ({})", count(files, "file"), ByteSize(bytes)),
        false => format!("Moved {}", throughput(files, bytes, took)),
    };
    let others =
        nonzero_counts(&[(changed, "changed meanwhile and left alone"), (failed, "failed")]);
    for (key, number) in
        [("files", files), ("bytes", bytes), ("changed", changed), ("failed", failed)]
    {
        row[key] = number.into();
    }
    (row["dry_run"], row["seconds"]) = (is_dry_run.into(), took.as_secs_f64().into());
    out.row(|| row, moved + &others)
}
