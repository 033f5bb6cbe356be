//! `dev`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::{
    cluster::{LocalCluster, NodeCounts},
    context::Context,
    output::{count, note},
    signals::Interrupts,
};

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
}

impl Dev {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let mut interrupts = Interrupts::catch()?;
        let mut cluster = LocalCluster::launch(&self.dir, self.nodes).await?;
        let outcome = interrupts.unless(watch(cx, &mut cluster)).await;
        interrupts.unless(cluster.stop()).await;
        outcome.unwrap_or(Ok(()))
    }
}

/// Ends only if the cluster cannot start.
async fn watch(cx: &Context, cluster: &mut LocalCluster) -> Result<()> {
    let client = cluster.ready().await?;
    let LocalCluster { namenodes, datanodes, .. } = *cluster;
    let config = cluster.folder.client_config().display().to_string();
    if let Ok(status) = client.status().await {
        note(format_args!("The status page is at http://{}/", status.leader));
    }
    drop(client);
    note(format_args!(
        "{} and {} are running. Ctrl-C stops them. In another shell:",
        count(namenodes as u64, "namenode"),
        count(datanodes as u64, "datanode"),
    ));
    let json = || json!({ "config": config, "namenodes": namenodes, "datanodes": datanodes });
    let export = format!("export PHDFS_CONFIG='{}'", config.replace('\'', r"'\''"));
    // The cluster is of use also when nobody reads this.
    let _ = cx.out.row(json, export).and_then(|()| cx.out.flush());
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
