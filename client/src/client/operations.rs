//! Changing the shape of a running cluster. Each call can be interrupted and made again.

use std::time::Duration;

use phdfs_common::{
    ids::NodeId,
    stored::Change,
    wire::{
        Refusal,
        namenode::{DatanodeStatus, Rebalance, Regroup, Status},
    },
};
use tokio::time::{Instant, sleep};

use crate::{Client, Error, Progress, Result, error::Detail};

const POLL_EVERY: Duration = Duration::from_millis(200);
/// Work that shows no progress for this many of the config's timeouts is reported as stuck.
const STUCK_AFTER_TIMEOUTS: u32 = 20;

impl Client {
    /// Has the blocks of a datanode, given by name or address, copied to others. It gets no new
    /// ones, and goes on serving. [`Client::wait_for_decommission`] says when it can be stopped.
    pub async fn decommission(&self, datanode: &str) -> Result<()> {
        self.set_leaving(datanode, true).await
    }

    /// Takes a decommissioned datanode back.
    pub async fn recommission(&self, datanode: &str) -> Result<()> {
        self.set_leaving(datanode, false).await
    }

    async fn set_leaving(&self, datanode: &str, is_leaving: bool) -> Result<()> {
        let node = self.datanode(datanode).await?.peer.node;
        self.connection.namenodes.submit(Change::SetLeaving { node, is_leaving }).await.map(drop)
    }

    async fn datanode(&self, name: &str) -> Result<DatanodeStatus> {
        let all = self.connection.namenodes.call(Status).await?.datanodes.into_iter();
        let mut named = all.filter(|node| node.name == name || node.peer.address == name);
        match (named.next(), named.next()) {
            (Some(node), None) => Ok(node),
            (None, _) => Err(Refusal::NotFound(format!("datanode {name:?}")).into()),
            _ => Err(Error::invalid(
                format!("datanode {name:?}"),
                "several have that name; give an address",
            )),
        }
    }

    /// Waits until every block of a decommissioned datanode has all its replicas elsewhere.
    /// `progress` counts blocks as files.
    pub async fn wait_for_decommission(&self, datanode: &str, progress: Progress) -> Result<()> {
        let id: NodeId = self.datanode(datanode).await?.peer.node;
        let mut countdown = self.countdown(format!("the decommission of {datanode}"));
        loop {
            let all = self.connection.namenodes.call(Status).await?.datanodes;
            // A leader that has just started may not have heard from it yet.
            let node = all.iter().find(|node| node.peer.node == id);
            let left = node.map_or(Some(countdown.left.max(1)), |node| node.blocks_to_leave);
            let why = "it is not decommissioned";
            let left = left.ok_or_else(|| Error::invalid(format!("datanode {datanode:?}"), why))?;
            countdown.count_blocks(left, &progress);
            if countdown.is_over(left).await? {
                return Ok(());
            }
        }
    }

    /// Waits until every block of a dataset has all its replicas, as after
    /// [`Client::set_replication`]. `progress` counts blocks as files.
    pub async fn wait_for_replicas(&self, dataset: &str, progress: Progress) -> Result<()> {
        let mut countdown = self.countdown(format!("the copying of {dataset}"));
        loop {
            let health = self.check(dataset).await?;
            let left = health.under_replicated + health.missing;
            countdown.count_blocks(left, &progress);
            if countdown.is_over(left).await? {
                return Ok(());
            }
        }
    }

    /// Moves replicas until each datanode holds, within `tolerance_percent`, a share of the bytes
    /// that is in proportion to its capacity, or until racks and block sizes allow no better.
    pub async fn rebalance(&self, tolerance_percent: u8, progress: Progress) -> Result<()> {
        let mut countdown = self.countdown("the rebalance".into());
        loop {
            let left = self.connection.namenodes.call(Rebalance { tolerance_percent }).await?;
            progress.found(0, left.saturating_sub(countdown.left));
            progress.done(0, countdown.left.saturating_sub(left));
            if countdown.is_over(left).await? {
                return Ok(());
            }
        }
    }

    /// Adds a namenode, which must be running with an empty data directory and an id that the
    /// cluster has never had. Returns once it has copied the namespace and has a vote.
    pub async fn add_namenode(&self, id: u64, address: &str) -> Result<()> {
        self.regroup(Regroup::Add { id, address: address.to_owned() }).await
    }

    /// Removes a namenode, whether it is running or not.
    pub async fn remove_namenode(&self, id: u64) -> Result<()> {
        if !self.status().await?.namenodes.iter().any(|member| member.id == id) {
            return Err(Refusal::NotFound(format!("namenode {id}")).into());
        }
        self.regroup(Regroup::Remove { id }).await
    }

    /// A large namespace takes long to copy, so this waits for as long as the leader sees no fault.
    async fn regroup(&self, change: Regroup) -> Result<()> {
        while !self.connection.namenodes.call(change.clone()).await? {
            sleep(POLL_EVERY).await;
        }
        Ok(())
    }

    fn countdown(&self, what: String) -> Countdown {
        let patience = self.connection.config.timeout.saturating_mul(STUCK_AFTER_TIMEOUTS);
        Countdown { what, patience, left: 0, least: (u64::MAX, Instant::now()) }
    }
}

/// Follows work that the cluster does by itself.
struct Countdown {
    what: String,
    patience: Duration,
    left: u64,
    /// The least that was ever left, and since when.
    least: (u64, Instant),
}

impl Countdown {
    fn count_blocks(&self, left: u64, progress: &Progress) {
        progress.found(left.saturating_sub(self.left), 0);
        progress.done(self.left.saturating_sub(left), 0);
    }

    /// Pauses, unless the work is done or stuck.
    async fn is_over(&mut self, left: u64) -> Result<bool> {
        self.left = left;
        if left < self.least.0 {
            self.least = (left, Instant::now());
        } else if self.least.1.elapsed() > self.patience {
            return Err(Detail::Stuck(self.what.clone()).into());
        }
        if left > 0 {
            sleep(POLL_EVERY).await;
        }
        Ok(left == 0)
    }
}
