//! Bringing each block to the number of replicas that its dataset asks for.
//!
//! Blocks with the fewest replicas are copied first, and a datanode takes part in only a few copies
//! at a time. A surplus replica goes in three steps: the keepers check theirs, the log records
//! which one goes, and only then is that datanode told to delete it.
//!
//! A damaged replica does not count. It is replaced by a copy on another datanode, since its disk
//! may be failing, and where that cannot be done it is repaired in place from the others. A block
//! with no sound replica is [salvaged](super::salvage).

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use fastrand::Rng;
use phdfs_common::{
    ids::{BlockId, NodeId},
    wire::heartbeat::{BlockDescription, Order},
};

use super::{Liveness, PileManager, balance::Move, datanodes::Datanode, placement};

const JOBS_PER_DATANODE: usize = 8;
/// A job that shows no result for this many times `dead_after` is given again.
const JOB_PATIENCE: u32 = 6;

#[derive(Default)]
pub(super) struct Repairs {
    jobs: HashMap<BlockId, Job>,
    /// The datanodes whose silence has been acted on.
    given_up: HashSet<NodeId>,
    /// The blocks that a rebalance has had copied, until they are settled again.
    pub moves: HashMap<BlockId, Move>,
}

struct Job {
    started: Instant,
    kind: JobKind,
    targets: Vec<NodeId>,
}

/// What a job's targets do with the block.
#[derive(Clone, Copy)]
enum JobKind {
    ReceiveFrom(NodeId),
    Verify,
    Repair,
    Salvage,
}

impl Job {
    fn source(&self) -> Option<NodeId> {
        match self.kind {
            JobKind::ReceiveFrom(source) => Some(source),
            JobKind::Verify | JobKind::Repair | JobKind::Salvage => None,
        }
    }

    fn add_to(&self, load: &mut HashMap<NodeId, usize>) {
        for &node in self.source().iter().chain(&self.targets) {
            *load.entry(node).or_default() += 1;
        }
    }
}

/// A block's replicas.
struct Holders<'a> {
    block: BlockId,
    /// Those on live datanodes.
    sound: Vec<&'a Datanode>,
    damaged: Vec<&'a Datanode>,
    /// The sound ones, and those on silent datanodes that may yet come back.
    expected: Vec<&'a Datanode>,
    /// Those on live datanodes that are decommissioned. They are none of the above.
    leaving: Vec<&'a Datanode>,
    /// How many there are on the datanodes that are live or may yet come back, damaged or not.
    awaited: usize,
    /// Each of the damaged ones has the sound parts of all.
    is_salvaged: bool,
    /// What the namenode knows of the block, for a datanode that is to repair it.
    describe: &'a dyn Fn() -> BlockDescription,
    /// Whether a datanode can take another job.
    is_free: &'a dyn Fn(&Datanode) -> bool,
}

/// Decisions for the log: the datanode that is to drop a replica, or `None` once it has.
pub(crate) type Trims = Vec<(BlockId, Option<NodeId>)>;

enum Step {
    Settled,
    Wait,
    Start(JobKind, Vec<NodeId>, Vec<(NodeId, Order)>),
    Decide(Option<NodeId>),
    Delete(NodeId),
}

impl PileManager {
    /// Forgets the work in hand, which is now another leader's.
    pub fn step_down(&mut self) {
        self.repairs.jobs.clear();
        self.repairs.moves.clear();
        self.datanodes.salvages = Default::default();
        self.datanodes.withdraw_orders(|_| true);
        // A check justifies a trim only by the leader that ordered it.
        self.datanodes.forget_checks();
    }

    pub(super) fn start_move(&mut self, block: BlockId, step: Move, liveness: Liveness) {
        let to = self.datanodes.get(step.to).map(|node| node.peer.clone()).into_iter().collect();
        self.order(step.from, Order::Copy { block, to });
        let (kind, targets) = (JobKind::ReceiveFrom(step.from), vec![step.to]);
        self.repairs.jobs.insert(block, Job { started: liveness.now, kind, targets });
        self.repairs.moves.insert(block, step);
        self.datanodes.unsettled.insert(block);
    }

    pub fn blocks_in_repair(&self) -> HashSet<BlockId> {
        self.repairs.jobs.keys().copied().collect()
    }

    /// Queues orders for the datanodes, and gives the decisions that must be replicated.
    pub fn plan_repairs(
        &mut self,
        liveness: Liveness,
        repair_after: Duration,
        random: &mut Rng,
    ) -> Trims {
        // By this measure, a datanode is live until it is given up.
        let patience = Liveness { dead_after: repair_after.max(liveness.dead_after), ..liveness };
        self.notice_silence(liveness, patience);
        let mut load = self.retire_jobs(liveness);
        let mut blocks: Vec<_> = self.datanodes.unsettled.iter().copied().collect();
        blocks.sort_by_cached_key(|&block| {
            (self.datanodes.live_holders(block, liveness).count(), block)
        });
        let mut trims = Vec::new();
        for block in blocks {
            let is_free = |node: &Datanode| {
                !node.is_stopping && load.get(&node.peer.node) < Some(&JOBS_PER_DATANODE)
            };
            match self.next_step(block, liveness, patience, &is_free, random) {
                Step::Wait => {}
                Step::Settled => {
                    self.datanodes.unsettled.remove(&block);
                    self.repairs.moves.remove(&block);
                    self.datanodes.salvages.forget(block);
                }
                Step::Decide(node) => trims.push((block, node)),
                Step::Delete(node) => self.order(node, Order::Delete(block)),
                Step::Start(kind, targets, orders) => {
                    if let JobKind::Salvage = kind {
                        let live = self.datanodes.live_holders(block, liveness);
                        let sources = live.map(|node| node.peer.node).collect();
                        self.datanodes.salvages.start(block, sources, &targets);
                    }
                    let job = Job { started: liveness.now, kind, targets };
                    job.add_to(&mut load);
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
        let live = |node: &NodeId| {
            self.datanodes.get(*node).filter(|node| node.is_live(liveness) && !node.is_stopping)
        };
        let mut load = HashMap::new();
        self.repairs.jobs.retain(|&block, job| {
            let is_busy = |node: &Datanode| match job.kind {
                JobKind::ReceiveFrom(_) => !node.holds(block),
                JobKind::Verify => !node.verified.contains(&block) && !node.is_damaged(block),
                JobKind::Repair => node.is_damaged(block),
                JobKind::Salvage => self.datanodes.salvages.awaits(block, node.peer.node),
            };
            let can_send = |node: &Datanode| node.holds(block) && !node.is_damaged(block);
            let is_running = liveness.now.saturating_duration_since(job.started)
                < JOB_PATIENCE * liveness.dead_after
                && job.source().is_none_or(|source| live(&source).is_some_and(can_send))
                && job.targets.iter().filter_map(live).any(is_busy);
            if is_running {
                job.add_to(&mut load);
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
        is_free: &dyn Fn(&Datanode) -> bool,
        random: &mut Rng,
    ) -> Step {
        let Some(row) = self.blocks.get(&block) else { return Step::Settled };
        let Some(dataset) = self.datasets.get(&row.dataset) else { return Step::Settled };
        let wanted = usize::from(dataset.replication);
        if self.repairs.jobs.contains_key(&block) {
            return Step::Wait;
        }
        let live = self.datanodes.live_holders(block, liveness);
        let staying = live.clone().filter(|node| !self.is_leaving(node));
        let (damaged, sound) = staying.partition(|node| node.is_damaged(block));
        let awaited = self.datanodes.live_holders(block, patience).filter(|n| !self.is_leaving(n));
        let describe = &|| BlockDescription {
            dataset: row.dataset,
            dataset_name: dataset.name.clone(),
            piles: row.piles.clone(),
            data_bytes: row.data_bytes,
        };
        let holders = Holders {
            block,
            sound,
            damaged,
            expected: awaited.clone().filter(|node| !node.is_damaged(block)).collect(),
            leaving: live.clone().filter(|node| self.is_leaving(node)).collect(),
            awaited: awaited.count(),
            is_salvaged: self.datanodes.salvages.is_done(block, live),
            describe,
            is_free,
        };

        // A trim is called off only for a datanode that is given up. Should that one return, it can
        // count as a keeper only after a check, whose order outranks any older one to delete.
        let trimmed = row.trim.and_then(|node| self.datanodes.get(node));
        if row.trim.is_some() && !trimmed.is_some_and(|node| node.is_live(patience)) {
            return Step::Decide(None);
        }
        if let Some(node) = trimmed.filter(|node| node.is_live(liveness) && node.has_reported) {
            let others = holders.sound.iter().filter(|other| other.peer != node.peer);
            if !node.holds(block) {
                return Step::Decide(None);
            } else if others.count() >= wanted {
                return Step::Delete(node.peer.node);
            }
        }
        if holders.expected.len() < wanted {
            let spare = self.staying(liveness).filter(|n| !n.holds(block) && is_free(n));
            holders.replenish(wanted, spare.collect(), random)
        } else if row.trim.is_some() {
            // The trim waits for enough sound replicas. Repair damaged ones in place, and add none.
            holders.replenish(holders.expected.len(), Vec::new(), random)
        } else if holders.awaited == wanted {
            Step::Settled
        } else {
            let moved_from = self.repairs.moves.get(&block).map(|step| step.from);
            holders.reduce(wanted, moved_from)
        }
    }
}

impl<'a> Holders<'a> {
    fn replenish(&self, wanted: usize, spare: Vec<&'a Datanode>, random: &mut Rng) -> Step {
        let Self { block, is_free, .. } = *self;
        let can_send = self.leaving.iter().filter(|node| !node.is_damaged(block));
        let sources: Vec<_> = self.sound.iter().chain(can_send).copied().collect();
        if sources.is_empty() {
            return self.salvage(wanted, spare, random);
        }
        let racks = self.expected.iter().map(|node| node.rack.as_str()).collect();
        let to = placement::choose(spare, racks, wanted - self.expected.len(), random);
        let mut any_free = |nodes: &[&Datanode]| {
            let free: Vec<_> = nodes.iter().filter(|node| is_free(node)).collect();
            random.choice(free).map(|node| node.peer.node)
        };
        if let Some(source) = any_free(&sources).filter(|_| !to.is_empty()) {
            let targets = to.iter().map(|peer| peer.node).collect();
            let orders = vec![(source, Order::Copy { block, to })];
            return Step::Start(JobKind::ReceiveFrom(source), targets, orders);
        }
        let Some(target) = any_free(&self.damaged) else { return Step::Wait };
        Step::Start(JobKind::Repair, vec![target], vec![self.repair_order(target)])
    }

    /// Has every damaged replica take in the sound parts of the others, and makes more such
    /// replicas until there are `wanted`.
    fn salvage(&self, wanted: usize, spare: Vec<&'a Datanode>, random: &mut Rng) -> Step {
        let has_source = !self.damaged.is_empty() || !self.leaving.is_empty();
        if !has_source || !self.damaged.iter().all(|node| (self.is_free)(node)) {
            return Step::Wait;
        }
        let racks = self.damaged.iter().map(|node| node.rack.as_str()).collect();
        let new = placement::choose(spare, racks, wanted.saturating_sub(self.awaited), random);
        if new.is_empty() && (self.is_salvaged || self.damaged.is_empty()) {
            return Step::Wait;
        }
        let peers = self.damaged.iter().map(|node| &node.peer).chain(&new);
        let targets: Vec<_> = peers.map(|peer| peer.node).collect();
        let orders = targets.iter().map(|&node| self.repair_order(node)).collect();
        Step::Start(JobKind::Salvage, targets, orders)
    }

    fn repair_order(&self, target: NodeId) -> (NodeId, Order) {
        let all = self.sound.iter().chain(&self.damaged).chain(&self.leaving);
        let from = all.filter(|n| n.peer.node != target).map(|n| n.peer.clone()).collect();
        (target, Order::Repair { block: self.block, from, description: (self.describe)() })
    }

    fn reduce(&self, wanted: usize, moved_from: Option<NodeId>) -> Step {
        let Self { block, is_free, .. } = *self;
        let moved_from = self.sound.iter().find(|node| Some(node.peer.node) == moved_from);
        let preferred = self.damaged.first().or(moved_from).copied();
        let surplus = preferred.or_else(|| placement::surplus(&self.sound));
        let Some(surplus) = surplus.map(|node| node.peer.node) else { return Step::Wait };
        let keepers = self.sound.iter().filter(|node| node.peer.node != surplus);
        let unchecked: Vec<_> = keepers.clone().filter(|n| !n.verified.contains(&block)).collect();
        if keepers.count() < wanted || !unchecked.iter().all(|node| is_free(node)) {
            return Step::Wait;
        } else if unchecked.is_empty() {
            return Step::Decide(Some(surplus));
        }
        let targets: Vec<_> = unchecked.iter().map(|node| node.peer.node).collect();
        let orders = targets.iter().map(|&node| (node, Order::Verify(block))).collect();
        Step::Start(JobKind::Verify, targets, orders)
    }
}
