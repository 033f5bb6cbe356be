//! `demo`.

use anyhow::{Context as _, Result};
use clap::{Args, value_parser};
use phdfs_cli::{
    Context, Interrupts,
    demo::{generate, measure},
    output::{count, note},
};

use crate::cluster::{LocalCluster, NodeCounts};

/// Start a temporary cluster, store a dataset, read epochs, and print what was measured
#[derive(Args)]
pub struct Demo {
    /// The number of files to make up, of 2 to 6 KiB each
    #[arg(long, value_name = "N", default_value_t = 50_000)]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    files: u32,
}

impl Demo {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let mut interrupts = Interrupts::catch()?;
        let dir = tempfile::Builder::new().prefix("phdfs-demo-").tempdir()?;
        let source = dir.path().join("source");
        let (files, mut outcome) = (self.files, None);

        note(format_args!("Making up {} in {:?}", count(files.into(), "file"), dir.path()));
        if interrupts.unless(generate(&source, files)).await.transpose()?.is_some() {
            note("Starting a namenode and 3 datanodes: 3 replicas, encrypted and checksummed");
            let mut cluster =
                LocalCluster::launch(&dir.path().join("cluster"), NodeCounts::default()).await?;
            let work = async { measure(&cx.out, &cluster.ready().await?, &source, files).await };
            outcome = interrupts.unless(work).await;
            cluster.stop().await;
        }
        dir.close().context("cannot remove the demo's directory")?;
        outcome.context("the demo was interrupted, and has cleaned up")??;
        note("Cleaned up. For a cluster that stays, run `phdfs dev --dir DIR`.");
        Ok(())
    }
}
