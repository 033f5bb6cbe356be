//! Backups, and what to do when the namenodes' disks are gone.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Subcommand;
use phdfs_client::Recovered;
use phdfs_common::limits::MAX_DURATION;
use serde_json::json;
use tokio::task::block_in_place;

use crate::{
    context::Context,
    output::{count, note},
    progress::with_bar,
};

#[derive(Subcommand)]
pub enum Action {
    /// Save the whole namespace to a file, and keep the blocks that it names
    Backup {
        file: PathBuf,
        /// How long the blocks are kept, whatever is deleted meanwhile
        #[arg(long, default_value = "7days", value_parser = humantime::parse_duration)]
        keep: Duration,
        /// Read the disk of the stopped namenode with this config instead, for when no majority is left
        #[arg(long, value_name = "FILE", conflicts_with = "keep")]
        namenode_config: Option<PathBuf>,
    },
    /// Fill a stopped namenode's empty data directory from a backup
    Restore {
        file: PathBuf,
        /// The namenode's config.toml
        #[arg(long, value_name = "FILE")]
        namenode_config: PathBuf,
    },
    /// Take in the blocks that the namenode does not know, after a restore or with empty disks
    Recover {
        /// Finish even though datanodes are down, or blocks are missing or unreadable
        #[arg(long)]
        force: bool,
    },
}

impl Action {
    pub async fn run(self, cx: &Context) -> Result<()> {
        match self {
            Action::Backup { file, namenode_config: Some(namenode), .. } => {
                block_in_place(|| (cx.salvage)(&namenode, &file))?;
                cx.out.text("Saved. Restore every namenode from it.")
            }
            Action::Backup { file, keep, namenode_config: None } => {
                ensure!(keep <= MAX_DURATION, "--keep must be at most 100 years");
                let bytes = cx.client().await?.backup(&file, keep).await?;
                let (size, keep) = (ByteSize(bytes), humantime::format_duration(keep));
                let text = format_args!("Saved {size}; its blocks are kept for {keep}");
                cx.out.row(|| json!({ "bytes": bytes }), text)
            }
            Action::Restore { file, namenode_config: namenode } => {
                block_in_place(|| (cx.restore)(&namenode, &file))?;
                cx.out.text("Restored. Start the cluster, then run `phdfs admin recover`.")
            }
            Action::Recover { force } => recover(cx, force).await,
        }
    }
}

async fn recover(cx: &Context, is_forced: bool) -> Result<()> {
    let client = cx.client().await?;
    let recover = async |progress| match is_forced {
        true => client.recover_anyway(progress).await,
        false => client.recover(progress).await,
    };
    let (Recovered { blocks, datasets, failures, earlier_writes, unfinished, .. }, _) =
        with_bar("Recovering", recover).await?;
    if let Some(why) = &unfinished {
        cx.out.fail(format_args!(
            "not finished, since {why}; run this again when every datanode is up, or use --force"
        ));
    }
    if earlier_writes > 0 {
        let files = count(earlier_writes, "earlier write");
        note(format_args!("Note: {files} of reused paths went to lost+found/earlier/"));
    }
    failures.iter().for_each(|failure| cx.out.fail(failure));
    let row = json!({
        "blocks": blocks, "datasets": datasets, "failed": failures.len(),
        "earlier_writes": earlier_writes, "finished": unfinished.is_none(),
    });
    cx.out.row(|| row, format_args!("Took in {}", count(blocks, "block")))?;
    for dataset in &datasets {
        let replication = client.dataset_info(dataset).await?.replication;
        cx.out.text(format_args!("{dataset}, with replication {replication}"))?;
    }
    Ok(())
}
