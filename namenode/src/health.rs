//! Whether the cluster is whole: its blocks have their replicas, and its namespace knows its blocks.

use phdfs_common::{
    ids::BlockId,
    wire::{
        namenode::{BlockLocation, Check, ClusterStatus, Health, ListBlocks, Page},
        stripes::{MeasureRedundancy, Redundancy},
    },
};

use crate::{
    admission::Caller,
    service::Service,
    state::{self, Result},
};

const MAX_UNKNOWN_BLOCKS_LISTED: usize = 1000;
const BLOCKS_PER_PAGE: usize = 4096;

impl Service {
    pub async fn status(&self) -> Result<ClusterStatus> {
        let (strays, lacks_files) = self.find_strays(1).await?;
        let manager = self.piles.lock();
        let (blocks, piles) = manager.counts();
        Ok(ClusterStatus {
            cluster: self.cluster,
            leader: self.consensus.leader().unwrap_or_default(),
            namenodes: self.consensus.members(),
            datanodes: manager.status(self.liveness()),
            blocks,
            piles,
            is_restored: manager.lineage.is_restored,
            lacks_files,
            has_strays: !strays.is_empty(),
        })
    }

    /// Just after a start, datanodes may not have reported yet. So until they have had time to, a
    /// replica is not called missing, and an empty namespace is not called whole.
    pub async fn check(&self, Check { dataset }: Check) -> Result<Health> {
        self.consensus.catch_up().await?;
        let mut health = loop {
            let health = self.piles.lock().check(dataset.as_ref(), self.liveness())?;
            let is_empty = dataset.is_none() && health.blocks == 0;
            if (health.problems.is_empty() && !is_empty) || self.has_heard_all() {
                break health;
            }
            tokio::time::sleep(self.config.timing.heartbeat / 4).await;
        };
        if dataset.is_none() {
            (health.unknown_blocks, health.lacks_files) =
                self.find_strays(MAX_UNKNOWN_BLOCKS_LISTED).await?;
            let live = self.piles.lock().datanodes.live(self.liveness()).count();
            health.has_no_live_datanode = live == 0;
        }
        Ok(health)
    }

    /// It waits for the datanodes' reports as [`Self::check`] does.
    pub async fn redundancy(
        &self,
        caller: Caller,
        MeasureRedundancy(only): MeasureRedundancy,
    ) -> Result<Vec<Redundancy>> {
        self.consensus.catch_up().await?;
        let is_whole = |one: &Redundancy| {
            one.failures_tolerated >= Some(one.code.map_or(one.replication - 1, |code| code.parity))
        };
        let mut all = loop {
            let all = self.piles.lock().redundancy(only.as_ref(), self.liveness())?;
            if self.has_heard_all() || all.iter().all(is_whole) {
                break all;
            }
            tokio::time::sleep(self.config.timing.heartbeat / 4).await;
        };
        self.read(move |view| {
            caller.check(view)?;
            for one in std::mem::take(&mut all) {
                let dataset = state::find_dataset(view, &one.dataset)?;
                all.extend(dataset.is_some_and(|row| caller.sees(&row.record)).then_some(one));
            }
            Ok(all)
        })
        .await
    }

    pub async fn list_blocks(&self, call: ListBlocks) -> Result<Page<BlockLocation>> {
        self.consensus.catch_up().await?;
        let rows = self.piles.lock().list_blocks(&call, BLOCKS_PER_PAGE, self.liveness());
        Ok(Page { is_last: rows.len() < BLOCKS_PER_PAGE, rows })
    }

    /// What `/ready` answers, on the leader and on followers.
    pub async fn readiness(&self) -> Result<(), &'static str> {
        let reported = self.piles.lock().unknown_blocks();
        self.consensus.readiness().await?;
        match self.examine(reported, 1).await {
            Ok((_, false)) => Ok(()),
            Ok((_, true)) => Err("its namespace was lost or restored; run `phdfs admin recover`"),
            Err(_) => Err("it cannot read its namespace"),
        }
    }

    /// Up to `most` blocks that nothing accounts for, and [`Health::lacks_files`].
    async fn find_strays(&self, most: usize) -> Result<(Vec<BlockId>, bool)> {
        // Listed before catching up, so that the state knows of any that is still being written.
        let reported = self.piles.lock().unknown_blocks();
        self.consensus.catch_up().await?;
        self.examine(reported, most).await
    }

    async fn examine(&self, reported: Vec<BlockId>, most: usize) -> Result<(Vec<BlockId>, bool)> {
        self.read(move |view| {
            let strays = state::strays(view, reported, most)?;
            let lacks_files = state::lacks_files(view, &strays)?;
            Ok((strays, lacks_files))
        })
        .await
    }
}
