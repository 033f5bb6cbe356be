//! `mount`.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::Args;
use phdfs_client::OpenOptions;
use phdfs_gateway::MountOptions;
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::{context::Context, signals::Interrupts};

/// Show a dataset as a read-only local directory, until Ctrl-C
#[derive(Args)]
pub struct Mount {
    /// A dataset, a snapshot, a staged copy as file://DIR, or a directory of one
    #[arg(required_unless_present = "slot", requires = "dir")]
    path: Option<String>,
    /// Where to show it: a directory that is empty or missing
    dir: Option<PathBuf>,
    /// Show this slot's dataset at the slot's mount target
    #[arg(long, value_name = "NAME", conflicts_with = "path")]
    slot: Option<String>,
    /// Let every user of this machine read the files
    #[arg(long)]
    allow_other: bool,
}

impl Mount {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let Self { path, dir, slot, allow_other } = self;
        let (path, dir) = match slot {
            Some(name) => {
                let slot = cx.client().await?.slot(&name).await?;
                let dir = slot.mount.with_context(|| {
                    let dataset = &slot.dataset;
                    format!("the slot {name} has no mount target; use `phdfs mount {dataset} DIR`")
                })?;
                (slot.dataset, dir)
            }
            None => path.zip(dir).context("name a path and a directory")?,
        };
        let dataset = cx.open(&path, OpenOptions::default().without_fields()).await?;
        dataset.load_manifest().await?;
        let version = dataset.version();
        // From here on there is something to undo.
        let (mut interrupts, hangups) = (Interrupts::catch()?, catch_hangups()?);
        let options = MountOptions::default().allow_other(allow_other);
        let mount = phdfs_gateway::Mount::new(dataset, &dir, options).await?;
        let dir = dir.to_string_lossy();
        let json = || json!({ "path": path, "version": version, "dir": dir });
        cx.out.row(json, format_args!("Mounted {path} at {dir}"))?;
        cx.out.flush()?;
        let stop = async {
            if let Some(mut hangups) = hangups {
                interrupts.unless(hangups.recv()).await;
            } else {
                interrupts.next().await;
            }
        };
        Ok(mount.serve(stop).await?)
    }
}

/// The closing of the terminal would leave a dead mount behind. Under `nohup` it stays ignored.
fn catch_hangups() -> Result<Option<Signal>> {
    let status = std::fs::read_to_string("/proc/self/status").context("cannot read /proc")?;
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap_or("0");
    let is_ignored = u64::from_str_radix(ignored.trim(), 16)? & 1 == 1;
    Ok((!is_ignored).then(|| signal(SignalKind::hangup())).transpose()?)
}
