//! `fsck` and `status`.

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use phdfs_client::{
    BlockProblem, DatanodeStatus, Health, NamenodeStatus, Redundancy, Replica, Verification,
};
use serde_json::json;

use crate::{
    context::Context,
    output::{count, note},
    progress::with_bar,
};

/// Count the replicas of every block; the status is 0 only when none is lacking or unknown
#[derive(Args)]
pub struct Fsck {
    /// /dataset, or / for all
    #[arg(default_value = "/")]
    dataset: String,
    /// Read every replica now, and name the files that are at risk or lost
    #[arg(long)]
    verify: bool,
}

impl Fsck {
    pub async fn run(self, cx: &Context) -> Result<()> {
        if self.verify {
            return verify(cx, &self.dataset).await;
        }
        let health = cx.client().await?.check(&self.dataset).await?;
        let Health { blocks, under_replicated, missing, problems, .. } = &health;
        // First, so that a closed pipe cannot turn the verdict into a success.
        report_namespace_faults(cx, &health);
        if under_replicated + missing > 0 {
            let path = &self.dataset;
            cx.out.fail(format_args!("{path} lacks replicas; `phdfs status` shows the datanodes"));
        }
        cx.out.json(|| {
            json!({
                "healthy": health.is_healthy(),
                "blocks": blocks,
                "under_replicated": under_replicated,
                "missing": missing,
                "lacks_files": health.lacks_files,
                "unknown_blocks": health.unknown_blocks,
                "problems": problems,
            })
        })?;
        for BlockProblem {
            block, dataset, replicas, damaged, replication, can_be_rebuilt, ..
        } in problems
        {
            let damaged =
                if *damaged > 0 { format!(" ({damaged} damaged)") } else { String::new() };
            let stripe = if *can_be_rebuilt { ", covered by its stripe" } else { "" };
            let replicas = format!("{replicas} of {replication} replicas{damaged}{stripe}");
            cx.out.text(format_args!("block {block}: {replicas}, {dataset}"))?;
        }
        if let unlisted @ 1.. = (under_replicated + missing).saturating_sub(problems.len() as u64) {
            cx.out.text(format_args!("and {unlisted} more"))?;
        }
        for block in health.unknown_blocks.iter().filter(|_| !health.lacks_files) {
            cx.out.text(format_args!("block {block}: unknown to the namenodes"))?;
        }
        let verdict = if health.is_healthy() { "Healthy" } else { "Not healthy" };
        let blocks = count(*blocks, "block");
        cx.out.text(format_args!(
            "{verdict}: {blocks}, {under_replicated} under-replicated, {missing} missing"
        ))
    }
}

/// Fails the command if the namespace may lack files, which no count of its own blocks shows.
fn report_namespace_faults(cx: &Context, health: &Health) {
    if health.lacks_files {
        cx.out.fail("the namespace was lost or restored, and lacks files that the datanodes hold; run `phdfs admin recover`");
    } else if !health.unknown_blocks.is_empty() {
        cx.out.fail("datanodes hold blocks that the namenodes do not know; `phdfs admin recover` takes them in");
    } else if health.has_no_live_datanode {
        cx.out.fail("no datanode is up; `phdfs status` shows those that have been");
    }
}

async fn verify(cx: &Context, dataset: &str) -> Result<()> {
    let client = cx.client().await?;
    let (found, _) = with_bar("Verifying", |progress| client.verify(dataset, progress)).await?;
    let health = client.check(dataset).await?;
    report_namespace_faults(cx, &health);
    let is_healthy = found.is_sound() && health.is_namespace_whole();
    let Verification { replicas, damaged_replicas, at_risk, lost, .. } = &found;
    if !found.is_sound() {
        cx.out.fail(format_args!("{dataset} has replicas that are damaged or lacking"));
    }
    let mut row = json!(found);
    row["healthy"] = is_healthy.into();
    cx.out.json(|| row)?;
    for Replica { block, datanode, .. } in damaged_replicas {
        cx.out.text(format_args!("damaged or unreadable: block {block} on {datanode}"))?;
    }
    at_risk.iter().try_for_each(|path| cx.out.text(format_args!("at risk: {path}")))?;
    lost.iter().try_for_each(|path| cx.out.text(format_args!("lost: {path}")))?;
    if !lost.is_empty() {
        note("Note: store the lost files again or remove them, then `phdfs repile` their dataset.");
    }
    let verdict = if is_healthy { "Healthy" } else { "Not healthy" };
    let (read, bad) = (count(*replicas, "replica"), damaged_replicas.len());
    let (at_risk, lost) = (count(at_risk.len() as u64, "file"), lost.len());
    cx.out.text(format_args!("{verdict}: {read} read, {bad} bad; {at_risk} at risk, {lost} lost"))
}

/// Show the cluster's nodes, their free space, and how many failures each dataset can take
#[derive(Args)]
pub struct Status {}

impl Status {
    pub async fn run(self, cx: &Context) -> Result<()> {
        let client = cx.client().await?;
        let (status, datasets) = tokio::try_join!(client.status(), client.redundancy("/"))?;
        let mut row = json!(status);
        row["datasets"] = json!(datasets);
        let (blocks, piles) = (count(status.blocks, "block"), count(status.piles, "pile"));
        let summary = format_args!("Cluster {}: {piles} in {blocks}", status.cluster);
        cx.out.row(|| row, summary)?;
        if status.awaits_recovery {
            cx.out.text(
                "The namespace was restored from a backup or lost: run `phdfs admin recover`",
            )?;
        } else if status.has_unknown_blocks {
            cx.out.text("Datanodes hold unknown blocks: `phdfs admin recover` takes them in")?;
        }
        for NamenodeStatus { id, address, is_voter, .. } in &status.namenodes {
            let role = match (*address == status.leader, is_voter) {
                (true, _) => " (leader)",
                (_, false) => " (joining)",
                _ => "",
            };
            cx.out.text(format_args!("Namenode {id} at {address}{role}"))?;
        }
        let titles = ["DATANODE", "ADDRESS", "RACK", "STATE", "BLOCKS", "FREE", "CAPACITY"];
        print_table(cx, titles, status.datanodes.iter().map(datanode_as_cells))?;
        if datasets.is_empty() {
            return Ok(());
        }
        let titles = ["DATASET", "PROTECTION", "DATA", "ON DISK", "CAN LOSE"];
        print_table(cx, titles, datasets.iter().map(dataset_as_cells))
    }
}

fn print_table<const N: usize>(
    cx: &Context,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<()> {
    let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..N).filter_map(width).collect();
    cx.out.text("")?;
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        cx.out.text(cells.collect::<String>().trim_end())
    })
}

fn dataset_as_cells(dataset: &Redundancy) -> [String; 5] {
    [
        dataset.path.clone(),
        match (&dataset.code, dataset.blocks_to_encode) {
            (None, _) => count(dataset.replication.into(), "replica").to_string(),
            (Some(code), 0) => code.clone(),
            (Some(code), left) => format!("{code}, {} to do", count(left, "block")),
        },
        ByteSize(dataset.data_bytes).to_string(),
        ByteSize(dataset.disk_bytes).to_string(),
        super::redundancy::tolerance(dataset),
    ]
}

fn datanode_as_cells(node: &DatanodeStatus) -> [String; 7] {
    let life = if node.is_live { "live" } else { "dead" };
    [
        node.name.clone(),
        node.address.clone(),
        node.rack.clone(),
        match node.blocks_to_copy {
            None => life.into(),
            Some(0) => format!("{life}, decommissioned"),
            Some(left) => format!("{life}, {} to copy", count(left, "block")),
        },
        node.blocks.to_string(),
        ByteSize(node.free_bytes).to_string(),
        ByteSize(node.capacity_bytes).to_string(),
    ]
}
