//! `dev`.

use std::{future::pending, net::SocketAddr, path::PathBuf};

use anyhow::Result;
use clap::Args;
use phdfs_cli::{
    Context, DEFAULT_S3_DOMAIN, Interrupts,
    output::{count, note},
};
use phdfs_client::{AccessKey, Client};
use phdfs_common::stored::ADMIN;
use phdfs_gateway::Gateway;
use serde_json::json;

use crate::cluster::{LocalCluster, NodeCounts};

/// Run a cluster on this machine until Ctrl-C
///
/// DIR/client.toml appears once it is ready. Each node is a process, with its config.toml, pid,
/// log and data in a directory of its own. A node that is killed stays down.
#[derive(Args)]
pub struct Dev {
    /// Where the cluster is kept. One that is already there is reopened
    #[arg(long)]
    dir: PathBuf,
    #[command(flatten)]
    nodes: NodeCounts,
    /// Also serve S3 at this loopback address, and print keys with all rights
    #[arg(long, value_name = "IP:PORT", num_args = 0..=1, default_missing_value = "127.0.0.1:9000")]
    s3_listen: Option<SocketAddr>,
}

impl Dev {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let mut interrupts = Interrupts::catch()?;
        let mut cluster = LocalCluster::launch(&self.dir, self.nodes).await?;
        let outcome = interrupts.unless(watch(cx, &mut cluster, self.s3_listen)).await;
        interrupts.unless(cluster.stop()).await;
        outcome.unwrap_or(Ok(()))
    }
}

/// Gives the URL, and a key that stays the same when the cluster is reopened.
async fn serve_s3(client: Client, address: SocketAddr) -> Result<(String, AccessKey)> {
    let gateway = Gateway::bind(client.clone(), address)?.s3(DEFAULT_S3_DOMAIN)?;
    let key = match client.access_keys(ADMIN).await?.into_iter().next() {
        Some(key) => key,
        None => client.add_access_key(ADMIN).await?,
    };
    let url = gateway.url();
    tokio::spawn(async { gateway.serve(pending()).await.inspect_err(|error| note(error)) });
    Ok((url, key))
}

/// Ends only if the cluster cannot start.
async fn watch(cx: &Context, cluster: &mut LocalCluster, s3: Option<SocketAddr>) -> Result<()> {
    let client = cluster.ready().await?;
    let LocalCluster { namenodes, datanodes, .. } = *cluster;
    let config = cluster.folder.client_config().display().to_string();
    if let Ok(status) = client.status().await {
        note(format_args!("The status page is at http://{}/", status.leader));
    }
    let s3 = match s3 {
        Some(address) => Some(serve_s3(client.clone(), address).await?),
        None => None,
    };
    drop(client);
    note(format_args!(
        "{} and {} are running. Ctrl-C stops them. In another shell:",
        count(namenodes as u64, "namenode"),
        count(datanodes as u64, "datanode"),
    ));
    let mut json = json!({ "config": config, "namenodes": namenodes, "datanodes": datanodes });
    let mut export = format!("export PHDFS_CONFIG='{}'", config.replace('\'', r"'\''"));
    if let Some((url, AccessKey { id, secret, .. })) = s3 {
        export += &format!(
            "\nexport AWS_ENDPOINT_URL={url} AWS_ACCESS_KEY_ID={id} AWS_SECRET_ACCESS_KEY={secret}"
        );
        (json["s3_url"], json["access_key"], json["secret_key"]) =
            (url.into(), id.into(), secret.into());
    }
    // The cluster is of use also when nobody reads this.
    let _ = cx.out.row(|| json, export).and_then(|()| cx.out.flush());
    loop {
        let (node, status) = cluster.next_exit().await;
        let (log, config) = (cluster.folder.node_log(node), cluster.folder.node_config(node));
        note(format_args!(
            "{node} has exited ({status}), and stays down. Its log is {log:?}. To start it again: \
             phdfs {} --config {config:?}",
            node.role.as_str(),
        ));
    }
}
