//! `fsck` and `status`.

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use phdfs_client::{BlockProblem, ClusterStatus, DatanodeStatus, Health};
use serde_json::{Value, json};

use crate::{context::Context, output::count};

/// Count the replicas of every block; the status is 0 only when none is lacking
#[derive(Args)]
pub struct Fsck {
    /// /dataset, or / for all
    #[arg(default_value = "/")]
    dataset: String,
}

impl Fsck {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let health = cx.client().await?.check(&self.dataset).await?;
        let Health { blocks, under_replicated, missing, problems, .. } = &health;
        // First, so that a closed pipe cannot turn the verdict into a success.
        if !health.is_healthy() {
            let path = &self.dataset;
            cx.out.fail(format_args!("{path} lacks replicas; `phdfs status` shows the datanodes"));
        }
        cx.out.json(|| {
            json!({
                "healthy": health.is_healthy(),
                "blocks": blocks,
                "under_replicated": under_replicated,
                "missing": missing,
                "problems": problems.iter().map(problem_as_json).collect::<Value>(),
            })
        })?;
        for BlockProblem { block, dataset, replicas, wanted, .. } in problems {
            cx.out
                .text(format_args!("block {block}: {replicas} of {wanted} replicas, {dataset}"))?;
        }
        if let unlisted @ 1.. = (under_replicated + missing).saturating_sub(problems.len() as u64) {
            cx.out.text(format_args!("and {unlisted} more"))?;
        }
        let verdict = if health.is_healthy() { "Healthy" } else { "Not healthy" };
        let blocks = count(*blocks, "block");
        cx.out.text(format_args!(
            "{verdict}: {blocks}, {under_replicated} under-replicated, {missing} missing"
        ))
    }
}

fn problem_as_json(BlockProblem { block, dataset, replicas, wanted, .. }: &BlockProblem) -> Value {
    json!({ "block": block, "dataset": dataset, "replicas": replicas, "wanted": wanted })
}

/// Show the cluster's nodes and their free space
#[derive(Args)]
pub struct Status {}

impl Status {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let ClusterStatus { cluster, leader, namenodes, datanodes, blocks, piles, .. } =
            cx.client().await?.status().await?;
        let json = || {
            json!({
                "cluster": cluster,
                "leader": leader,
                "namenodes": namenodes,
                "datanodes": datanodes.iter().map(datanode_as_json).collect::<Value>(),
                "blocks": blocks,
                "piles": piles,
            })
        };
        let (blocks, piles) = (count(blocks, "block"), count(piles, "pile"));
        cx.out.row(json, format_args!("Cluster {cluster}: {piles} in {blocks}"))?;
        for address in &namenodes {
            let role = if *address == leader { " (leader)" } else { "" };
            cx.out.text(format_args!("Namenode {address}{role}"))?;
        }
        cx.out.text("")?;
        let titles = ["DATANODE", "ADDRESS", "RACK", "STATE", "BLOCKS", "FREE", "CAPACITY"];
        let mut rows = vec![titles.map(String::from)];
        rows.extend(datanodes.iter().map(datanode_as_cells));
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        let widths: Vec<usize> = (0..titles.len()).filter_map(width).collect();
        rows.iter().try_for_each(|row| {
            let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
            cx.out.text(cells.collect::<String>().trim_end())
        })
    }
}

fn datanode_as_cells(node: &DatanodeStatus) -> [String; 7] {
    [
        node.name.clone(),
        node.address.clone(),
        node.rack.clone(),
        if node.is_live { "live" } else { "dead" }.into(),
        node.blocks.to_string(),
        ByteSize(node.free_bytes).to_string(),
        ByteSize(node.capacity_bytes).to_string(),
    ]
}

fn datanode_as_json(node: &DatanodeStatus) -> Value {
    json!({
        "name": node.name,
        "address": node.address,
        "rack": node.rack,
        "live": node.is_live,
        "blocks": node.blocks,
        "free_bytes": node.free_bytes,
        "capacity_bytes": node.capacity_bytes,
    })
}
