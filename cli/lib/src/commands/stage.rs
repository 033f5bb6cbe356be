//! `stage` and `pack`.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use phdfs_client::staging::{self, Partition, SCHEME, StageOptions, Staged};

use super::{
    archive::Unpacking,
    packing::{self, Packing},
};
use crate::{context::Context, progress::with_bar};

/// Copy a dataset to this machine as a few large files, which open as file://DIR
///
/// Running it again finishes an interrupted run. All ranks of a node may run it at once: one
/// writes, and the others wait for it.
#[derive(Args)]
#[command(group = ArgGroup::new("layout").requires("node"))]
pub struct Stage {
    /// /dataset, /dataset@snapshot, a directory of either, or a whole copy as file://DIR
    dataset: String,
    /// Where the copy is made, which is created
    dir: PathBuf,
    /// An earlier version, which a pin or snapshot must still keep
    #[arg(long, value_name = "N")]
    version: Option<u64>,
    /// Declare one of a sample's files, in place of the dataset's fields; give it once for each
    #[arg(long = "field", value_name = "NAME=PATTERN")]
    fields: Vec<String>,
    /// Replace a complete copy of anything else, and verify one of the same files
    #[arg(long)]
    overwrite: bool,
    /// Check every byte of a copy that is already there, and fetch what is damaged
    #[arg(long)]
    verify: bool,
    /// Take only this node's partition; nodes are numbered from 0
    #[arg(long, value_name = "K", requires = "layout", help_heading = "Partition")]
    node: Option<usize>,
    /// The job's nodes
    #[arg(long, value_name = "N", group = "layout", help_heading = "Partition")]
    nodes: Option<usize>,
    /// The ranks on each of them [default: 1]
    #[arg(long, value_name = "R", requires = "nodes", conflicts_with = "rank_nodes")]
    #[arg(help_heading = "Partition")]
    ranks_per_node: Option<usize>,
    /// In place of --nodes: each rank's node, as in 0,0,0,1,1
    #[arg(long, value_name = "LIST", value_delimiter = ',', group = "layout")]
    #[arg(help_heading = "Partition")]
    rank_nodes: Vec<usize>,
}

impl Stage {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let mut options = StageOptions::default().overwrite(self.overwrite).verify(self.verify);
        options = self.version.into_iter().fold(options, StageOptions::version);
        options = packing::fields(&self.fields)?.into_iter().fold(options, StageOptions::fields);
        if let Some(node) = self.node {
            options = options.partition(match self.nodes {
                Some(nodes) => Partition::even(nodes, self.ranks_per_node.unwrap_or(1), node)?,
                None => Partition::new(self.rank_nodes, node)?,
            });
        }
        let (source, dir) = (&self.dataset, &self.dir);
        let client = if source.starts_with(SCHEME) { None } else { Some(cx.client().await?) };
        let stage = async |progress| match &client {
            Some(client) => client.stage(source, dir, options.progress(progress)).await,
            None => staging::stage(source, dir, options.progress(progress)).await,
        };
        let (staged, took) = with_bar("Staging", stage).await?;
        report(cx, "Staged", &staged, dir, took)
    }
}

/// Make what `stage` makes from a folder or from archives, with no cluster
///
/// Running it again does nothing if the sources have not changed. All ranks of a node may run it
/// at once.
#[derive(Args)]
#[command(mut_arg("replication", |arg| arg.hide(true)))]
#[command(mut_arg("overwrite", |arg| arg.help("Replace a copy that is already there")))]
pub struct Pack {
    /// One directory, or tar and zip archives, or - for an archive on stdin
    #[arg(required = true, value_name = "SRC")]
    sources: Vec<PathBuf>,
    /// Where the copy is made, which is created
    dir: PathBuf,
    #[command(flatten)]
    packing: Packing,
    #[command(flatten)]
    unpacking: Unpacking,
}

impl Pack {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let dir = &self.dir;
        ensure!(!dir.is_file(), "{dir:?} is a file; the last argument is the directory to make");
        let options = self.packing.options("/packed")?;
        let sources = self.unpacking.archives(&self.sources)?;
        let pack = |progress| staging::pack(sources, dir, options.progress(progress));
        let (staged, took) = with_bar("Packing", pack).await?;
        report(cx, "Packed", &staged, dir, took)
    }
}

fn report(cx: &Context, verb: &str, staged: &Staged, dir: &Path, took: Duration) -> Result<()> {
    cx.out.report(verb, &staged.report, took)?;
    let (version, dir) = (staged.version, std::path::absolute(dir)?);
    cx.out.text(format_args!("Version {version} opens as {SCHEME}{}", dir.display()))
}
