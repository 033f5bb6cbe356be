//! `put` and `get`.

use std::{ffi::OsString, path::PathBuf, time::Instant};

use anyhow::Result;
use clap::{Args, ValueHint};
use phdfs_client::{GetOptions, Progress};
use phdfs_common::local_path::split_url;

use super::packing::Packing;
use crate::{context::Context, progress::Bar};

/// Store a directory's contents, or one file
///
/// Symlinks are followed. Running it again finishes an interrupted run, and skips what is already
/// stored. A file that cannot be stored is named, and does not stop the others.
#[derive(Args)]
pub struct Put {
    /// A directory or file on this machine, or an s3://, hdfs:// or file:// URL of one
    #[arg(value_hint = ValueHint::AnyPath)]
    source: OsString,
    /// /dataset or /dataset/dir, which is created
    target: String,
    #[command(flatten)]
    packing: Packing,
}

impl Put {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let (progress, start) = (Progress::default(), Instant::now());
        let options = self.packing.options(&self.target)?.progress(progress.clone());
        let client = cx.client().await?;
        let bar = Bar::follow("Storing", &progress);
        let report = match self.source.to_str().filter(|source| split_url(source).is_some()) {
            Some(url) => client.put_url(url, &self.target, options).await?,
            None => client.put(&self.source, &self.target, options).await?,
        };
        drop(bar);
        cx.out.report("Stored", &report, start.elapsed())
    }
}

/// Copy a stored directory's contents, or one file, to this machine
///
/// All files come from one version of the dataset. Running it again skips what is already there.
#[derive(Args)]
pub struct Get {
    /// /dataset, /dataset@snapshot, or a path in either
    source: String,
    /// Where it lands, which is created
    dest: PathBuf,
    /// Replace local files that have other contents
    #[arg(long)]
    overwrite: bool,
}

impl Get {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let (progress, start) = (Progress::default(), Instant::now());
        let options = GetOptions::default().overwrite(self.overwrite).progress(progress.clone());
        let client = cx.client().await?;
        let bar = Bar::follow("Copying", &progress);
        let report = client.get(&self.source, &self.dest, options).await?;
        drop(bar);
        cx.out.report("Copied", &report, start.elapsed())
    }
}
