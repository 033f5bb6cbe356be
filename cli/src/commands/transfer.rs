//! `put` and `get`.

use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;
use clap::{Args, ValueHint};
use phdfs_client::GetOptions;
use phdfs_common::local_path::split_url;

use super::packing::Packing;
use crate::{context::Context, progress::with_bar};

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
        let (target, options) = (&self.target, self.packing.options(&self.target)?);
        let client = cx.client().await?;
        let url = self.source.to_str().filter(|source| split_url(source).is_some());
        let put = async |progress| match url {
            Some(url) => client.put_url(url, target, options.progress(progress)).await,
            None => client.put(&self.source, target, options.progress(progress)).await,
        };
        let (report, took) = with_bar("Storing", put).await?;
        cx.out.report("Stored", &report, took)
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
        let (client, options) =
            (cx.client().await?, GetOptions::default().overwrite(self.overwrite));
        let get = |progress| client.get(&self.source, &self.dest, options.progress(progress));
        let (report, took) = with_bar("Copying", get).await?;
        cx.out.report("Copied", &report, took)
    }
}
