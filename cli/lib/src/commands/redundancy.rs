//! `setrep` and `encode`: how a dataset is protected.

use anyhow::{Result, ensure};
use clap::Args;
use phdfs_client::Redundancy;
use phdfs_common::stored::Code;

use crate::{
    context::Context,
    output::{count, note},
    progress::with_bar,
};

/// Set how many replicas a dataset's blocks have, and end its erasure coding
#[derive(Args)]
pub struct Setrep {
    /// The number of replicas
    #[arg(value_name = "N")]
    replication: u8,
    /// Whole datasets
    #[arg(required = true)]
    datasets: Vec<String>,
    /// Wait until every block has them
    #[arg(short, long)]
    wait: bool,
}

impl Setrep {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        let mut changed = Vec::new();
        for dataset in &self.datasets {
            let set = client.set_replication(dataset, self.replication).await;
            changed.extend(cx.out.attempt(set)?.map(|()| dataset));
        }
        let live = client.status().await?.datanodes.iter().filter(|node| node.is_live).count();
        if live < self.replication.into() && !changed.is_empty() {
            let (wanted, live) = (self.replication, count(live as u64, "live datanode"));
            let shortage = format!("replication is now {wanted}, but the cluster has only {live}");
            ensure!(!self.wait, "{shortage}, so waiting would not end");
            note(format_args!("warning: {shortage}"));
        }
        for dataset in changed.into_iter().filter(|_| self.wait) {
            with_bar("Copying blocks", |progress| client.wait_for_replicas(dataset, progress))
                .await?;
        }
        Ok(())
    }
}

/// Erasure code a dataset, so that it is as safe on far less disk
///
/// With 4+2, every four blocks get two of parity and lose their replicas. The dataset then takes 1.5
/// times its size, and survives the loss of any two datanodes. What is written later is replicated
/// first, and encoded once it has settled. `phdfs setrep` turns it back.
#[derive(Args)]
pub struct Encode {
    /// A whole dataset
    dataset: String,
    /// Data blocks (2 to 16) and parity blocks (1 to 4) in a stripe. Each needs a datanode of its own
    #[arg(value_name = "DATA+PARITY")]
    code: Code,
    /// Wait until every block is encoded, and its replicas are gone
    #[arg(short, long)]
    wait: bool,
}

impl Encode {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let (client, dataset) = (cx.client().await?, &self.dataset);
        client.encode(dataset, self.code.data, self.code.parity).await?;
        if self.wait {
            with_bar("Encoding blocks", |progress| client.wait_for_encoding(dataset, progress))
                .await?;
        }
        Ok(())
    }
}

/// What a dataset can lose, in words.
pub fn tolerance(dataset: &Redundancy) -> String {
    match dataset.failures_tolerated {
        Some(failures) => count(failures.into(), "datanode").to_string(),
        None => "nothing: see `phdfs fsck`".into(),
    }
}
