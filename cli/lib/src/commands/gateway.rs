//! `gateway`.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context as _, Result};
use clap::Args;
use futures::{FutureExt, future::try_join_all};
use phdfs_client::Client;
use phdfs_gateway::Gateway as Server;
use serde_json::json;

use crate::{context::Context, signals::Interrupts};

/// The host name under which S3 clients may ask for a bucket, unless the gateway is given another.
pub const DEFAULT_S3_DOMAIN: &str = "localhost";

/// Serve the cluster over S3 or WebHDFS, for data tools, Hadoop and HTTP clients, until Ctrl-C
#[derive(Args)]
pub struct Gateway {
    /// Serve WebHDFS here [default: 127.0.0.1:9870, unless S3 is served]. Without TLS it must be
    /// loopback, and other accounts than this one need a user's token
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Serve S3 here, to the keys of `admin user key`. Without TLS it must be loopback
    #[arg(long, value_name = "IP:PORT")]
    s3_listen: Option<SocketAddr>,
    /// The gateway's host name, for S3 clients that ask for a bucket as BUCKET.NAME
    #[arg(long, value_name = "NAME", default_value = DEFAULT_S3_DOMAIN, requires = "s3_listen")]
    s3_domain: String,
    /// Serve TLS with this PEM certificate chain. Every WebHDFS request then needs a user's token
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
}

impl Gateway {
    async fn bind(&self, client: &Client, address: SocketAddr) -> Result<Server> {
        let Some((chain, key)) = self.tls_certificate.as_ref().zip(self.tls_key.as_ref()) else {
            return Ok(Server::bind(client.clone(), address)?);
        };
        client.users().await.context("a gateway with TLS needs an admin's config")?;
        Ok(Server::bind_tls(client.clone(), address, chain, key).await?)
    }

    pub async fn run(self, cx: &Context) -> Result<()> {
        let mut interrupts = Interrupts::catch()?;
        let (client, mut servers) = (cx.client().await?, Vec::new());
        let default = self.s3_listen.is_none().then(|| ([127, 0, 0, 1], 9870).into());
        if let Some(address) = self.listen.or(default) {
            servers.push(self.bind(&client, address).await?);
        }
        if let Some(address) = self.s3_listen {
            servers.push(self.bind(&client, address).await?.s3(&self.s3_domain)?);
        }
        let urls: Vec<_> = servers.iter().map(Server::url).collect();
        let json = || json!({ "url": urls[0], "s3_url": self.s3_listen.and(urls.last()) });
        cx.out.row(json, format_args!("Serving {}", urls.join(" and ")))?;
        cx.out.flush()?;
        let stop = async move { interrupts.next().await }.shared();
        try_join_all(servers.into_iter().map(|server| server.serve(stop.clone()))).await?;
        Ok(())
    }
}
