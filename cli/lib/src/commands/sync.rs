//! `sync` and `diff`.

use anyhow::Result;
use clap::{Args, ValueHint};
use phdfs_client::{Difference, SyncOptions};

use super::packing::Packing;
use crate::{context::Context, output::difference, progress::with_bar};

fn line(Difference { path, change, .. }: &Difference) -> String {
    format!("{:<8} {path}", change.to_string())
}

/// Make a dataset like a folder or a bucket, or a folder like a dataset
///
/// Files with the same size and mtime are skipped unread. A dataset changes in one step, so readers
/// see all of a sync or nothing of it. Running it again after an interruption sends only the rest.
/// Where a path could be stored or local, start it with phdfs:// or file://.
#[derive(Args)]
pub struct Sync {
    /// A local path, a stored one, or an s3:// or hdfs:// URL
    #[arg(value_hint = ValueHint::AnyPath)]
    source: String,
    /// A stored path or a local one, which is created, and gets the source's contents
    #[arg(value_hint = ValueHint::AnyPath)]
    dest: String,
    /// Also delete what the source does not have, unless it is excluded or anything fails
    #[arg(long)]
    delete: bool,
    /// Compare contents, whatever the mtimes
    #[arg(short, long)]
    checksum: bool,
    /// Only list what would change
    #[arg(short = 'n', long, alias = "dryrun")]
    dry_run: bool,
    #[command(flatten)]
    packing: Packing,
}

impl Sync {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let (client, put) = (cx.client().await?, self.packing.options(&self.dest)?);
        let options = SyncOptions::default()
            .delete(self.delete)
            .checksum(self.checksum)
            .dry_run(self.dry_run);
        let sync =
            |progress| client.sync(&self.source, &self.dest, options.put(put.progress(progress)));
        let (report, took) = with_bar("Syncing", sync).await?;
        report.planned.iter().try_for_each(|one| cx.out.text(line(one)))?;
        cx.out.report(if self.dry_run { "Would copy" } else { "Copied" }, &report, took)
    }
}

/// List the files that are added, removed or changed from one tree to another
///
/// A tree is a stored path, a local one, or an s3:// or hdfs:// URL. /dataset@NAME is a snapshot,
/// and /dataset@7 is version 7. Where a path could be stored or local, start it with phdfs:// or
/// file://.
#[derive(Args)]
pub struct Diff {
    /// The earlier tree
    #[arg(value_hint = ValueHint::AnyPath)]
    a: String,
    /// The later tree
    #[arg(value_hint = ValueHint::AnyPath)]
    b: String,
    /// Read local files even if they have the stored size and mtime
    #[arg(short, long)]
    checksum: bool,
}

impl Diff {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let found = cx.client().await?.diff(&self.a, &self.b, self.checksum).await?;
        found.iter().try_for_each(|one| cx.out.row(|| difference(one), line(one)))
    }
}
