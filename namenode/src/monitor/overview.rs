//! The facts behind the metrics and the status page.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use phdfs_common::{
    ids::{BlockId, ClusterId},
    wire::{
        namenode::{DatanodeStatus, Health},
        slot_states::{self, Accelerator},
        stripes::Redundancy,
    },
};

use crate::{consensus::GroupStatus, pile_manager::Rate, service::Service};

/// Counting replicas holds up the pile manager, so a count serves for this many times as long as it
/// took. A small cluster is always shown as it is, and no number of callers slows a large one.
const REUSE_FACTOR: u32 = 50;
/// A leader that has lost its majority still shows the rest.
const LEADER_TIMEOUT: Duration = Duration::from_secs(1);

/// What is in the namenode's memory.
pub(super) struct Overview {
    pub cluster: ClusterId,
    pub group: GroupStatus,
    pub datanodes: Vec<DatanodeOverview>,
    pub piles: u64,
    pub health: Arc<Health>,
    /// In order of name.
    pub datasets: Arc<[Redundancy]>,
    /// Until then, a block may only seem to be missing.
    pub has_heard_all: bool,
    pub is_restored: bool,
    /// Only the leader repairs.
    pub in_repair: HashSet<BlockId>,
    pub rate: Rate,
    pub history: Vec<(Duration, Rate)>,
}

impl Overview {
    /// One that was stopped after it was decommissioned is not missed.
    pub fn dead_datanodes(&self) -> u64 {
        let nodes = self.datanodes.iter().map(|node| &node.status);
        nodes.filter(|node| !node.is_live && node.blocks_to_leave != Some(0)).count() as u64
    }
}

pub(super) struct DatanodeOverview {
    pub status: DatanodeStatus,
    pub is_stopping: bool,
    pub rate: Rate,
}

/// Keeps the last count of replicas, with the time at which it runs out.
#[derive(Default)]
pub(super) struct HealthCache(Mutex<Option<(Instant, Counts)>>);

type Counts = (Arc<Health>, Arc<[Redundancy]>);

impl HealthCache {
    /// It blocks.
    pub fn overview(&self, service: &Service) -> Overview {
        let ((health, datasets), group) = (self.health(service), service.consensus.group_status());
        let (manager, liveness) = (service.piles.lock(), service.liveness());
        let throughput = &manager.datanodes.throughput;
        let describe = |status: DatanodeStatus| DatanodeOverview {
            is_stopping: manager.datanodes.is_stopping(status.peer.node),
            rate: throughput.of(status.peer.node, liveness.now),
            status,
        };
        Overview {
            cluster: service.cluster,
            group,
            datanodes: manager.status(liveness).into_iter().map(describe).collect(),
            piles: manager.counts().1,
            health,
            datasets,
            has_heard_all: service.has_heard_all(),
            is_restored: manager.lineage.is_restored,
            in_repair: manager.blocks_in_repair(),
            rate: throughput.total(liveness.now),
            history: throughput.history(liveness.now),
        }
    }

    fn health(&self, service: &Service) -> Counts {
        let mut last = self.0.lock();
        if let Some((until, health)) = &*last
            && Instant::now() < *until
        {
            return health.clone();
        }
        let (manager, liveness) = (service.piles.lock(), service.liveness());
        // It fails only for a dataset that is named and not there.
        let health = manager.check(None, liveness).unwrap_or_default();
        let health: Counts =
            (health.into(), manager.redundancy(None, liveness).unwrap_or_default().into());
        *last = Some((Instant::now() + REUSE_FACTOR * liveness.now.elapsed(), health.clone()));
        health
    }
}

/// The accelerators, if this namenode leads: workers report on their slots to no other.
pub(super) async fn accelerators(service: &Service) -> Option<Vec<Accelerator>> {
    let all = tokio::time::timeout(LEADER_TIMEOUT, service.list_slots()).await.ok()?.ok()?;
    Some(slot_states::describe(&all))
}
