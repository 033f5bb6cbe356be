//! Backups, and what to do when the namenodes' disks are gone.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use bytesize::ByteSize;
use clap::Subcommand;
use phdfs_client::{Progress, Recovered};
use serde_json::json;

use crate::{
    context::Context,
    output::{Excerpt, count},
    progress::Bar,
};

#[derive(Subcommand)]
pub enum Action {
    /// Save the whole namespace to a file, and keep the blocks that it names
    Backup {
        file: PathBuf,
        /// How long the blocks are kept, whatever is deleted meanwhile
        #[arg(long, default_value = "7days", value_parser = humantime::parse_duration)]
        keep: Duration,
    },
    /// Fill a stopped namenode's empty data directory from a backup
    Restore {
        file: PathBuf,
        /// The namenode's config.toml
        #[arg(long, value_name = "FILE")]
        namenode: PathBuf,
    },
    /// Take in the blocks that the namenode does not know, after a restore or with empty disks
    Recover,
}

impl Action {
    pub async fn run(self, cx: &Context) -> Result<()> {
        match self {
            Action::Backup { file, keep } => {
                let bytes = cx.client().await?.backup(&file, keep).await?;
                let (size, keep) = (ByteSize(bytes), humantime::format_duration(keep));
                let text = format_args!("Saved {size}; its blocks are kept for {keep}");
                cx.out.row(|| json!({ "bytes": bytes }), text)
            }
            Action::Restore { file, namenode } => {
                let config = phdfs_namenode::Config::load(&namenode).map_err(Excerpt::new)?;
                tokio::task::spawn_blocking(move || phdfs_namenode::restore(&config, &file))
                    .await??;
                cx.out.text("Restored. Start the cluster, then run `phdfs admin recover`.")
            }
            Action::Recover => {
                let progress = Progress::default();
                let bar = Bar::follow("Recovering", &progress);
                let Recovered { blocks, datasets, failures, .. } =
                    cx.client().await?.recover(progress).await?;
                drop(bar);
                failures.iter().for_each(|failure| cx.out.fail(failure));
                let json =
                    || json!({ "blocks": blocks, "datasets": datasets, "failed": failures.len() });
                cx.out.row(json, format_args!("Took in {}", count(blocks, "block")))?;
                datasets.iter().try_for_each(|dataset| cx.out.text(dataset))
            }
        }
    }
}
