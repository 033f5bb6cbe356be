//! `gateway`.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context as _, Result};
use clap::Args;
use phdfs_gateway::Gateway as Server;
use serde_json::json;

use crate::{context::Context, signals::Interrupts};

/// Serve the cluster over WebHDFS, for Hadoop, Spark and HTTP clients, until Ctrl-C
#[derive(Args)]
pub struct Gateway {
    /// Without TLS it must be loopback, and other accounts than this one need a user's token
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:9870")]
    listen: SocketAddr,
    /// Serve TLS with this PEM certificate chain, and ask every request for a user's token
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
}

impl Gateway {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let mut interrupts = Interrupts::catch()?;
        let (client, address) = (cx.client().await?, self.listen);
        let (scheme, gateway) = match self.tls_certificate.zip(self.tls_key) {
            Some((chain, key)) => {
                client.users().await.context("a gateway with TLS needs an admin's config")?;
                ("swebhdfs", Server::bind_tls(client, address, &chain, &key).await?)
            }
            None => ("webhdfs", Server::bind(client, address)?),
        };
        let url = format!("{scheme}://{}", gateway.address());
        cx.out.row(|| json!({ "url": url }), format_args!("Serving {url}"))?;
        cx.out.flush()?;
        Ok(gateway.serve(interrupts.next()).await?)
    }
}
