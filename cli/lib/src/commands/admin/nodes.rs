//! Adding, removing and balancing nodes.

use anyhow::Result;
use bytesize::ByteSize;
use clap::Subcommand;
use phdfs_client::Progress;
use serde_json::json;

use crate::{context::Context, output::note, progress::with_bar};

#[derive(Subcommand)]
pub enum Action {
    /// Copy a datanode's blocks to the others, so that it can be stopped for good
    Decommission {
        /// Its name or address, as `phdfs status` shows them
        datanode: String,
        /// Return at once; `phdfs status` shows the progress
        #[arg(long)]
        no_wait: bool,
        /// Take the datanode back instead
        #[arg(long, conflicts_with = "no_wait")]
        cancel: bool,
    },
    /// Move replicas until the datanodes are equally full
    Rebalance {
        /// How far a datanode may stay from its share, in percent of that share
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u8).range(..=100))]
        tolerance: u8,
    },
    /// Change the group of namenodes
    #[command(subcommand)]
    Namenode(Regroup),
}

#[derive(Subcommand)]
pub enum Regroup {
    /// Add a namenode that is running, with an empty data directory and a new id
    Add {
        /// The `id` in its config
        id: u64,
        /// host:port
        address: String,
    },
    /// Remove a namenode, whether it is running or not
    Remove {
        /// As `phdfs status` shows it
        id: u64,
    },
}

impl Action {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        match self {
            Self::Decommission { datanode, cancel: true, .. } => {
                client.recommission(&datanode).await?;
                print(cx, &datanode, "in service")
            }
            Self::Decommission { datanode, no_wait, .. } => {
                client.decommission(&datanode).await?;
                if no_wait {
                    return print(cx, &datanode, "leaving");
                }
                let wait = |progress| client.wait_for_decommission(&datanode, progress);
                with_bar("Copying blocks", wait).await?;
                print(cx, &datanode, "decommissioned").map(|()| note("It can be stopped now"))
            }
            Self::Rebalance { tolerance } => {
                let rebalance = async |progress: Progress| {
                    client.rebalance(tolerance, progress.clone()).await.map(|()| progress.bytes().0)
                };
                let (bytes, _) = with_bar("Rebalancing", rebalance).await?;
                let text = format_args!("Balanced, after moving about {}", ByteSize(bytes));
                cx.out.row(|| json!({ "moved_bytes": bytes }), text)
            }
            Self::Namenode(change) => {
                match change {
                    Regroup::Add { id, address } => client.add_namenode(id, &address).await?,
                    Regroup::Remove { id } => client.remove_namenode(id).await?,
                }
                let members = client.status().await?.namenodes;
                let ids: Vec<_> = members.iter().filter(|m| m.is_voter).map(|m| m.id).collect();
                note("Note: bring `members` and `namenodes` in the other configs up to date");
                if ids.len() % 2 == 0 {
                    note("Note: an even number of namenodes survives no more than one fewer would");
                }
                cx.out
                    .row(|| json!({ "namenodes": ids }), format_args!("The namenodes are {ids:?}"))
            }
        }
    }
}

fn print(cx: &Context, name: &str, state: &str) -> Result<()> {
    cx.out.row(|| json!({ "name": name, "state": state }), format_args!("{name} is {state}"))
}
