//! Bringing each block to the number of replicas that its dataset asks for.
//!
//! Blocks with the fewest replicas are copied first, and a datanode takes part in only a few copies
//! at a time. A surplus replica goes in three steps: the keepers check theirs, the log records
//! which one goes, and only then is that datanode told to delete it.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use phdfs_common::{
    ids::{BlockId, NodeId},
    wire::heartbeat::Order,
};

use super::{Liveness, PileManager, datanodes::Datanode, placement};

const JOBS_PER_DATANODE: usize = 8;
/// A job that shows no result for this long is given again, perhaps to another datanode.
const JOB_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Repairs {
    jobs: HashMap<BlockId, Job>,
    /// The datanodes whose silence has been acted on.
    given_up: HashSet<NodeId>,
}

struct Job {
    started: Instant,
    source: Option<NodeId>,
    /// They are to gain a replica or, without a source, to check theirs.
    targets: Vec<NodeId>,
}

/// Decisions for the log: the datanode that is to drop a replica, or `None` once it has.
pub(crate) type Trims = Vec<(BlockId, Option<NodeId>)>;

enum Step {
    Settled,
    Wait,
    Start(Job, Vec<(NodeId, Order)>),
    Decide(Option<NodeId>),
    Delete(NodeId),
}

impl PileManager {
    /// Forgets the work in hand, which is now another leader's.
    pub fn step_down(&mut self) {
        self.repairs.jobs.clear();
        self.datanodes.withdraw_orders(|_| true);
    }

    /// Queues orders for the datanodes, and gives the decisions that must be replicated.
    pub fn plan_repairs(
        &mut self,
        liveness: Liveness,
        repair_after: Duration,
        random: &mut fastrand::Rng,
    ) -> Trims {
        let patience = Liveness { dead_after: repair_after.max(liveness.dead_after), ..liveness };
        self.notice_silence(liveness, patience);
        let mut load = self.retire_jobs(liveness);
        let mut blocks: Vec<_> = self.datanodes.unsettled.iter().copied().collect();
        blocks.sort_by_cached_key(|&block| {
            self.datanodes.holders(block).filter(|node| node.is_live(liveness)).count()
        });
        let mut trims = Vec::new();
        for block in blocks {
            let is_free = |node: &Datanode| load.get(&node.peer.node) < Some(&JOBS_PER_DATANODE);
            match self.next_step(block, liveness, patience, is_free, random) {
                Step::Wait => {}
                Step::Settled => drop(self.datanodes.unsettled.remove(&block)),
                Step::Decide(node) => trims.push((block, node)),
                Step::Delete(node) => self.order(node, Order::Delete(block)),
                Step::Start(job, orders) => {
                    job.source
                        .iter()
                        .chain(&job.targets)
                        .for_each(|&n| *load.entry(n).or_default() += 1);
                    orders.into_iter().for_each(|(node, order)| self.order(node, order));
                    self.repairs.jobs.insert(block, job);
                }
            }
        }
        // A check vouches for one trim only.
        for &(block, _) in &trims {
            let holders: Vec<_> =
                self.datanodes.holders(block).map(|node| node.peer.node).collect();
            for holder in holders {
                self.datanodes.get_mut(holder).map(|node| node.verified.remove(&block));
            }
        }
        trims
    }

    fn order(&mut self, node: NodeId, order: Order) {
        if let Some(node) = self.datanodes.get_mut(node).filter(|n| !n.orders.contains(&order)) {
            node.orders.push(order);
        }
    }

    fn notice_silence(&mut self, liveness: Liveness, patience: Liveness) {
        // What was decided on older facts must not be waiting for a datanode that comes back.
        self.datanodes.withdraw_orders(|node| !node.is_live(liveness));
        let silent = self.datanodes.all().filter(|node| !node.is_live(patience));
        let silent: HashSet<_> = silent.map(|node| node.peer.node).collect();
        for &node in silent.symmetric_difference(&self.repairs.given_up) {
            self.datanodes.unsettle_blocks_of(node);
        }
        self.repairs.given_up = silent;
    }

    /// Drops the jobs that are done or hopeless, and counts the others by datanode.
    fn retire_jobs(&mut self, liveness: Liveness) -> HashMap<NodeId, usize> {
        let live = |node: &NodeId| self.datanodes.get(*node).filter(|node| node.is_live(liveness));
        let mut load = HashMap::new();
        self.repairs.jobs.retain(|&block, job| {
            let is_busy = |node: &Datanode| match job.source {
                Some(_) => !node.holds(block),
                None => !node.verified.contains(&block),
            };
            let is_running = liveness.now.saturating_duration_since(job.started) < JOB_TIMEOUT
                && job.source.is_none_or(|source| live(&source).is_some())
                && job.targets.iter().filter_map(live).any(is_busy);
            for &node in job.source.iter().chain(&job.targets).filter(|_| is_running) {
                *load.entry(node).or_default() += 1;
            }
            is_running
        });
        load
    }

    fn next_step(
        &self,
        block: BlockId,
        liveness: Liveness,
        patience: Liveness,
        is_free: impl Fn(&Datanode) -> bool,
        random: &mut fastrand::Rng,
    ) -> Step {
        let Some(row) = self.blocks.get(&block) else { return Step::Settled };
        let Some(&(_, wanted)) = self.datasets.get(&row.dataset) else { return Step::Settled };
        if self.repairs.jobs.contains_key(&block) {
            return Step::Wait;
        }
        let wanted = usize::from(wanted);
        let expected: Vec<_> =
            self.datanodes.holders(block).filter(|n| n.is_live(patience)).collect();
        let live: Vec<_> = expected.iter().copied().filter(|node| node.is_live(liveness)).collect();
        let start = |source, targets, orders| {
            Step::Start(Job { started: liveness.now, source, targets }, orders)
        };

        // A trim is never called off while its order may be on the way.
        let trimmed = row.trim.and_then(|node| self.datanodes.get(node));
        if let Some(node) = trimmed.filter(|node| node.is_live(liveness) && node.has_reported) {
            if !node.holds(block) {
                return Step::Decide(None);
            } else if live.len() > wanted {
                return Step::Delete(node.peer.node);
            }
        }
        if expected.len() < wanted {
            let source =
                random.choice(live.iter().filter(|node| is_free(node)).collect::<Vec<_>>());
            let spare = self.datanodes.live(liveness).filter(|n| !n.holds(block) && is_free(n));
            let racks = expected.iter().map(|node| node.rack.as_str()).collect();
            let to = placement::choose(spare.collect(), racks, wanted - expected.len(), random);
            let Some(source) = source.filter(|_| !to.is_empty()).map(|node| node.peer.node) else {
                return Step::Wait;
            };
            let targets = to.iter().map(|peer| peer.node).collect();
            return start(Some(source), targets, vec![(source, Order::Copy { block, to })]);
        }
        if expected.len() == wanted && row.trim.is_none() {
            return Step::Settled;
        }
        let can_trim = row.trim.is_none() && live.len() > wanted;
        let Some(surplus) = placement::surplus(&live).filter(|_| can_trim) else {
            return Step::Wait;
        };
        let keepers = live.iter().filter(|node| node.peer.node != surplus.peer.node);
        let unchecked: Vec<_> = keepers.filter(|node| !node.verified.contains(&block)).collect();
        if unchecked.is_empty() {
            return Step::Decide(Some(surplus.peer.node));
        } else if !unchecked.iter().all(|node| is_free(node)) {
            return Step::Wait;
        }
        let targets: Vec<_> = unchecked.iter().map(|node| node.peer.node).collect();
        start(
            None,
            targets.clone(),
            targets.into_iter().map(|n| (n, Order::Verify(block))).collect(),
        )
    }
}
