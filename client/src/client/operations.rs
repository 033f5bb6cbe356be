//! Changing the shape of a running cluster. Each call can be interrupted and made again.

use std::time::Duration;

use phdfs_common::{
    stored::{BadCode, Change, Code, StripeChange},
    wire::{
        Refusal,
        namenode::{DatanodeStatus, Rebalance, Regroup, Status},
    },
};
use tokio::time::{Instant, sleep};

use crate::{Client, Error, Progress, Redundancy, Result, error::Detail, paths::dataset_name};

const POLL_EVERY: Duration = Duration::from_millis(200);
/// Work that shows no progress for this many of the config's timeouts is reported as stuck.
const STUCK_AFTER_TIMEOUTS: u32 = 20;

/// What the remaining work is counted in.
#[derive(PartialEq)]
enum Unit {
    Blocks,
    Bytes,
}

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
        self.submit(Change::SetLeaving { node, is_leaving }).await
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
        let id = self.datanode(datanode).await?.peer.node;
        let blocks_left = |before: u64| async move {
            let all = self.connection.namenodes.call(Status).await?.datanodes;
            // A leader that has just started may not have heard from it yet.
            let node = all.iter().find(|node| node.peer.node == id);
            let left = node.map_or(Some(before.max(1)), |node| node.blocks_to_leave);
            let why = "it is not decommissioned";
            left.ok_or_else(|| Error::invalid(format!("datanode {datanode:?}"), why))
        };
        let what = format!("the decommission of {datanode}");
        self.wait_until_done(what, Unit::Blocks, progress, blocks_left).await
    }

    /// Waits until every block of a dataset has all its replicas, as after
    /// [`Client::set_replication`]. `progress` counts blocks as files.
    pub async fn wait_for_replicas(&self, dataset: &str, progress: Progress) -> Result<()> {
        let blocks_left = |_| async move {
            self.check(dataset).await.map(|health| health.under_replicated + health.missing)
        };
        let what = format!("the copying of {dataset}");
        self.wait_until_done(what, Unit::Blocks, progress, blocks_left).await
    }

    /// Has a dataset erasure coded: its blocks are grouped `data` at a time, each group gets `parity`
    /// more, and their replicas are dropped. It then survives the loss of any `parity` datanodes, and
    /// needs `data + parity` of them. The work goes on in the background, also for what is written
    /// later, and [`Client::set_replication`] turns it back.
    pub async fn encode(&self, dataset: &str, data: u8, parity: u8) -> Result<()> {
        let (dataset, code) = (dataset_name(dataset)?, Code { data, parity });
        if !code.is_valid() {
            return Err(Error::invalid(format!("code {code}"), BadCode));
        }
        self.submit(Change::Stripe(StripeChange::SetCode { dataset, code })).await
    }

    /// Waits until every block that a dataset had at [`Client::encode`] is in a stripe, and has one
    /// replica. `progress` counts blocks as files.
    pub async fn wait_for_encoding(&self, dataset: &str, progress: Progress) -> Result<()> {
        let blocks_left = |_| async move {
            Ok(self.redundancy(dataset).await?.iter().map(|one| one.blocks_to_encode).sum())
        };
        let what = format!("the encoding of {dataset}");
        self.wait_until_done(what, Unit::Blocks, progress, blocks_left).await
    }

    /// The space that a dataset takes on the disks, and the failures that it can take. `/` gives all
    /// that the caller may read, by name. Views of outside sources are left out.
    pub async fn redundancy(&self, dataset: &str) -> Result<Vec<Redundancy>> {
        crate::admin::redundancy(&self.connection, dataset).await
    }

    /// Moves replicas until each datanode holds, within `tolerance_percent`, a share of the bytes
    /// that is in proportion to its capacity, or until racks and block sizes allow no better.
    pub async fn rebalance(&self, tolerance_percent: u8, progress: Progress) -> Result<()> {
        let bytes_left = |_| self.connection.namenodes.call(Rebalance { tolerance_percent });
        self.wait_until_done("the rebalance".into(), Unit::Bytes, progress, bytes_left).await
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

    /// Follows work that the cluster does by itself, until it is done or stuck. `poll` gives how
    /// much is left, and is told its previous answer.
    async fn wait_until_done<F: Future<Output = Result<u64>>>(
        &self,
        what: String,
        unit: Unit,
        progress: Progress,
        poll: impl Fn(u64) -> F,
    ) -> Result<()> {
        let stuck_after = self.connection.config.timeout.saturating_mul(STUCK_AFTER_TIMEOUTS);
        let (mut before, mut least, mut least_since) = (0, u64::MAX, Instant::now());
        loop {
            let left = poll(before).await?;
            let (found, done) = (left.saturating_sub(before), before.saturating_sub(left));
            if unit == Unit::Blocks {
                progress.found(found, 0);
                progress.done(done, 0);
            } else {
                progress.found(0, found);
                progress.done(0, done);
            }
            if left == 0 {
                return Ok(());
            } else if left < least {
                (least, least_since) = (left, Instant::now());
            } else if least_since.elapsed() > stuck_after {
                return Err(Detail::Stuck(what).into());
            }
            before = left;
            sleep(POLL_EVERY).await;
        }
    }
}
