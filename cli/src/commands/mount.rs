//! `mount`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use phdfs_client::OpenOptions;
use phdfs_gateway::MountOptions;
use serde_json::json;

use crate::{context::Context, signals::Interrupts};

/// Show a dataset as a read-only local directory, until Ctrl-C
#[derive(Args)]
#[command(after_help = "Examples:
  phdfs mount /imagenet /mnt/imagenet
  phdfs mount /imagenet@v1/train ./train
  phdfs mount file:///scratch/imagenet ./imagenet")]
pub struct Mount {
    /// A dataset, a snapshot, a staged copy as file://DIR, or a directory of one
    path: String,
    /// Where to show it: a directory that is empty or missing
    dir: PathBuf,
    /// Let every user of this machine read the files
    #[arg(long)]
    allow_other: bool,
}

impl Mount {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let Self { path, dir, allow_other } = self;
        let dataset = cx.open(&path, OpenOptions::default().without_fields()).await?;
        let version = dataset.version();
        // From here on there is something to undo.
        let mut interrupts = Interrupts::catch()?;
        let options = MountOptions::default().allow_other(allow_other);
        let mount = phdfs_gateway::Mount::new(dataset, &dir, options).await?;
        let dir = dir.to_string_lossy();
        let json = || json!({ "path": path, "version": version, "dir": dir });
        cx.out.row(json, format_args!("Mounted {path} at {dir}"))?;
        cx.out.flush()?;
        Ok(mount.serve(interrupts.next()).await?)
    }
}
