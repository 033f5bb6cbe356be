//! Stalls when a datanode or the leader is killed. Every timing is the default.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use phdfs_client::{Client, Epoch, PutOptions, WriteOptions};

use crate::{
    Options,
    contestants::phdfs::Phdfs,
    report::{Bound::AtMost, Report, Series},
    workload::Workload,
};

const DATASET: &str = "/files";
const NAMENODES: [&str; 3] = ["namenode-1", "namenode-2", "namenode-3"];
const DATANODES: usize = 4;
/// Small, so that what was fetched ahead hides next to nothing of a stall.
const MEMORY_BUDGET: u64 = 8 << 20;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);

struct Stage {
    phdfs: Phdfs,
    workload: Workload,
}

/// In seconds.
struct Run {
    undisturbed: f64,
    datanode_killed: f64,
    leader_killed: f64,
    namenodes_restarted: f64,
    write_after_leader: f64,
    write_after_datanode: f64,
}

impl Stage {
    async fn client(&self) -> Result<Client> {
        Ok(Client::connect(self.phdfs.config()?.memory_budget(MEMORY_BUDGET)).await?)
    }

    async fn leader(&self) -> Result<&'static str> {
        let status = self.client().await?.status().await?;
        let position = status.namenodes.iter().position(|node| node.address == status.leader);
        Ok(NAMENODES[position.context("the leader is no member")?])
    }

    /// Starts the nodes, and waits until every datanode answers and is known to the leader.
    async fn recover(&mut self, nodes: &[&str]) -> Result<()> {
        nodes.iter().try_for_each(|node| self.phdfs.revive(node))?;
        let start = Instant::now();
        while !self.client().await?.verify(DATASET, Default::default()).await?.is_sound() {
            ensure!(start.elapsed() < RECOVERY_TIMEOUT, "the cluster did not recover");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Ok(())
    }

    /// The longest wait for a sample, in an epoch that has `victims` killed a third of the way in.
    /// With `restart` they are started again at two thirds, and otherwise after it.
    async fn longest_wait(&mut self, victims: &[&str], restart: bool) -> Result<f64> {
        let (dataset, epoch) = (self.client().await?.open(DATASET).await?, Epoch::new(0));
        let (checker, order) = (self.workload.checker()?, dataset.order(&epoch)?);
        let (mut samples, mut longest) = (dataset.epoch(&epoch)?, Duration::ZERO);
        for (step, expected) in order.iter().enumerate() {
            if step == order.len() / 3 {
                victims.iter().try_for_each(|node| self.phdfs.kill(node))?;
            } else if restart && step == order.len() * 2 / 3 {
                victims.iter().try_for_each(|node| self.phdfs.revive(node))?;
            }
            let asked = Instant::now();
            let sample = samples.next().await.context("the epoch ended early")??;
            longest = longest.max(asked.elapsed());
            ensure!(sample.index() == expected, "the order changed at step {step}");
            checker.check(Workload::number(sample.key())?, sample.data())?;
        }
        checker.expect_each(1)?;
        self.recover(if restart { &[] } else { victims }).await?;
        Ok(longest.as_secs_f64())
    }

    /// From the kill until a client that was already writing has stored one more file. Its dataset
    /// is on every datanode, so that a dead one is sure to be in the pipeline.
    async fn next_write(&mut self, victim: &str) -> Result<f64> {
        let client = self.client().await?;
        client.create_dir_all("/written").await?;
        client.set_replication("/written", DATANODES as u8).await?;
        client.write("/written/file", "before").await?;
        let killed = Instant::now();
        self.phdfs.kill(victim)?;
        client.write("/written/file", "after").await?;
        let taken = killed.elapsed();
        ensure!(client.read("/written/file").await? == "after", "the write was lost");
        self.recover(&[victim]).await?;
        Ok(taken.as_secs_f64())
    }

    async fn play(mut self) -> Result<Run> {
        let client = Client::connect(self.phdfs.config()?).await?;
        // Small blocks, so that every datanode holds many.
        let options = PutOptions::default().write(WriteOptions::default().block_bytes(8 << 20));
        client.put(self.workload.tree(), DATASET, options).await?.into_result().map(drop)?;
        Ok(Run {
            undisturbed: self.longest_wait(&[], false).await?,
            write_after_leader: self.next_write(self.leader().await?).await?,
            datanode_killed: self.longest_wait(&["datanode-1"], false).await?,
            leader_killed: self.longest_wait(&[self.leader().await?], false).await?,
            namenodes_restarted: self.longest_wait(&NAMENODES, true).await?,
            write_after_datanode: self.next_write("datanode-2").await?,
        })
    }
}

pub fn run(options: &Options, report: &mut Report) -> Result<()> {
    let workload = Workload::prepare(&options.work_dir, 20, 96, 110 << 10)?;
    let runtime = tokio::runtime::Runtime::new()?;
    let run = |_| {
        let (binary, dir) = (&options.phdfs, &options.work_dir);
        let phdfs = Phdfs::start_with(binary, dir, NAMENODES.len(), DATANODES)?;
        runtime.block_on(Stage { phdfs, workload: workload.clone() }.play())
    };
    let runs = (0..options.runs).map(run).collect::<Result<Vec<_>>>()?;
    let of = |quantity: fn(&Run) -> f64| Series::of(&runs, quantity);

    report.section("The longest wait for a sample in an epoch, s");
    report.figure("undisturbed", &of(|run| run.undisturbed));
    report.target("a datanode is killed", &of(|run| run.datanode_killed), AtMost(3.0));
    report.target("the leader is killed", &of(|run| run.leader_killed), AtMost(3.0));
    report.target("all namenodes restart", &of(|run| run.namenodes_restarted), AtMost(3.0));
    report.section("From a kill to the next acknowledged write, s");
    report.target("the leader", &of(|run| run.write_after_leader), AtMost(5.0));
    report.figure("a datanode in the pipeline", &of(|run| run.write_after_datanode));
    Ok(())
}
