//! `put` and `get`.

use std::{ffi::OsString, path::Path};

use anyhow::{Result, ensure};
use clap::{Args, ValueHint};
use phdfs_client::GetOptions;
use phdfs_common::local_path::split_url;

use super::packing::Packing;
use crate::{context::Context, progress::with_bar, wildcards};

/// Store a directory's contents, or one file
///
/// Symlinks are followed. Running it again finishes an interrupted run, and skips what is already
/// stored. A file that cannot be stored is named, and does not stop the others.
#[derive(Args)]
pub struct Put {
    /// Directories or files on this machine, or s3://, hdfs:// or file:// URLs of them
    #[arg(required = true, value_name = "SOURCE", value_hint = ValueHint::AnyPath)]
    sources: Vec<OsString>,
    /// /dataset or /dataset/dir, which is created; each of several sources keeps its name in it
    target: String,
    /// Changes nothing, since a directory is always stored whole
    #[arg(short, long, short_alias = 'R')]
    recursive: bool,
    #[command(flatten)]
    packing: Packing,
}

impl Put {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let (target, options) = (&self.target, self.packing.options(&self.target)?);
        // A forgotten target would otherwise make a dataset of the last source's path.
        let is_local = self.sources.len() > 1 && Path::new(target).is_file();
        ensure!(
            !is_local,
            "{target:?} is a file on this machine; the last argument is the target, such as /dataset"
        );
        let client = cx.client().await?;
        let put = async |progress| match &self.sources[..] {
            [source] => match source.to_str().filter(|source| split_url(source).is_some()) {
                Some(url) => client.put_url(url, target, options.progress(progress)).await,
                None => client.put(source, target, options.progress(progress)).await,
            },
            sources => client.put_all(sources, target, options.progress(progress)).await,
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
    /// /dataset, /dataset@snapshot, or paths in either, which may have quoted wildcards
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<String>,
    /// A local path or an s3:// URL, which is created; each of several sources keeps its name in it
    #[arg(value_hint = ValueHint::AnyPath)]
    dest: OsString,
    /// Replace local files that have other contents
    #[arg(long)]
    overwrite: bool,
    /// Changes nothing, since a directory is always copied whole
    #[arg(short, long, short_alias = 'R')]
    recursive: bool,
}

impl Get {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let (client, options) =
            (cx.client().await?, GetOptions::default().overwrite(self.overwrite));
        let sources = wildcards::paths(&client, &self.sources).await?;
        let get = async |progress| match &sources[..] {
            [source] if sources == self.sources => {
                client.get(source, &self.dest, options.progress(progress)).await
            }
            sources => client.get_all(sources, &self.dest, options.progress(progress)).await,
        };
        let (report, took) = with_bar("Copying", get).await?;
        cx.out.report("Copied", &report, took)
    }
}
