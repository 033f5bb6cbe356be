//! `gateway`.

use std::net::SocketAddr;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::{context::Context, signals::Interrupts};

/// Serve the cluster over WebHDFS, for Hadoop, Spark and HTTP clients, until Ctrl-C
#[derive(Args)]
#[command(after_help = "Example:
  phdfs gateway &
  hadoop fs -ls webhdfs://localhost:9870/imagenet")]
pub struct Gateway {
    /// Every program on this machine can use a loopback address, with the rights of the config
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9870")]
    listen: SocketAddr,
}

impl Gateway {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let mut interrupts = Interrupts::catch()?;
        let gateway = phdfs_gateway::Gateway::bind(cx.client().await?, self.listen)?;
        let url = format!("webhdfs://{}", gateway.address());
        cx.out.row(|| json!({ "url": url }), format_args!("Serving {url}"))?;
        cx.out.flush()?;
        Ok(gateway.serve(interrupts.next()).await?)
    }
}
