//! Bringing each block to the number of replicas that its dataset asks for.
//!
//! Blocks with the fewest replicas are copied first, and a datanode takes part in only a few copies
//! at a time. A surplus replica goes in three steps: the keepers check theirs, the log records
//! which one goes, and only then is that datanode told to delete it.
//!
//! A damaged replica does not count. It is replaced by a copy on another datanode, since its disk
//! may be failing, and where that cannot be done it is repaired in place from the others. A block
//! with no sound replica is [salvaged](super::salvage). The members of [stripes](super::stripes)
//! take the same steps, by other rules.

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
use crate::state::Action;

/// Decisions are proposed in batches of this many.
const DECISIONS_PER_COMMAND: usize = 4096;
const JOBS_PER_DATANODE: usize = 8;
/// A job that shows no result for this many times `dead_after` is given again.
const JOB_PATIENCE: u32 = 6;

#[derive(Default)]
pub(super) struct Repairs {
    jobs: HashMap<BlockId, Job>,
    /// The datanodes that took part in a job at the end of the last round.
    busy: HashSet<NodeId>,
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
pub(super) enum JobKind {
    ReceiveFrom(NodeId),
    Verify,
    Repair,
    Salvage,
}

impl JobKind {
    fn source(self) -> Option<NodeId> {
        match self {
            Self::ReceiveFrom(source) => Some(source),
            Self::Verify | Self::Repair | Self::Salvage => None,
        }
    }

    fn add_to(self, targets: &[NodeId], load: &mut HashMap<NodeId, usize>) {
        for &node in self.source().iter().chain(targets) {
            *load.entry(node).or_default() += 1;
        }
    }
}

/// What holds throughout one round of planning.
pub(super) struct Round<'a> {
    pub liveness: Liveness,
    /// By this measure, a datanode is live until it is given up.
    pub patience: Liveness,
    /// The jobs that each datanode takes part in.
    load: &'a HashMap<NodeId, usize>,
}

impl Round<'_> {
    /// Whether a datanode can take another job.
    fn is_free(&self, node: &Datanode) -> bool {
        !node.is_stopping && self.load.get(&node.peer.node) < Some(&JOBS_PER_DATANODE)
    }
}

/// A block's replicas.
pub(super) struct Holders<'a> {
    manager: &'a PileManager,
    round: &'a Round<'a>,
    pub block: BlockId,
    /// The datanode that the log has named to drop its replica.
    pub trim: Option<NodeId>,
    /// Those on live datanodes.
    pub sound: Vec<&'a Datanode>,
    pub damaged: Vec<&'a Datanode>,
    /// The sound ones, and those on silent datanodes that may yet come back.
    pub expected: Vec<&'a Datanode>,
    /// Those on live datanodes that are decommissioned. They are none of the above.
    leaving: Vec<&'a Datanode>,
    /// How many there are on the datanodes that are live or may yet come back, damaged or not.
    pub awaited: usize,
}

pub(super) enum Step {
    Settled,
    Wait,
    Start(JobKind, Vec<NodeId>, Vec<(NodeId, Order)>),
    /// Has the log name the datanode that is to drop a replica, or with `None` note that it has.
    Decide(Option<NodeId>),
    Delete(NodeId),
    /// Has the log end the stripe that goes by this block's id.
    Dissolve,
}

impl Step {
    /// The datanodes on which it starts work.
    pub fn targets(&self) -> &[NodeId] {
        if let Self::Start(_, targets, _) = self { targets } else { &[] }
    }
}

impl PileManager {
    /// Forgets the work in hand, which is now another leader's.
    pub fn step_down(&mut self) {
        self.repairs.jobs.clear();
        self.repairs.busy.clear();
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

    /// The datanodes that take part in a job. Each may be ready for the next at any moment.
    pub fn busy_datanodes(&self) -> &HashSet<NodeId> {
        &self.repairs.busy
    }

    pub(super) fn job_targets(&self, block: BlockId) -> &[NodeId] {
        self.repairs.jobs.get(&block).map_or(&[], |job| &job.targets)
    }

    /// Queues orders for the datanodes, and gives the decisions that must be replicated.
    pub fn plan_repairs(
        &mut self,
        liveness: Liveness,
        repair_after: Duration,
        random: &mut Rng,
    ) -> Vec<Action> {
        let patience = Liveness { dead_after: repair_after.max(liveness.dead_after), ..liveness };
        self.notice_silence(liveness, patience);
        let load = self.retire_jobs(liveness);
        let (mut trims, mut dissolved) = (Vec::new(), Vec::new());
        for (block, step) in self.next_steps(liveness, patience, load, random) {
            if !matches!(step, Step::Settled) {
                self.datanodes.unsettled.insert(block);
            }
            match step {
                Step::Wait => {}
                Step::Settled => {
                    self.datanodes.unsettled.remove(&block);
                    self.repairs.moves.remove(&block);
                    self.datanodes.salvages.forget(block);
                }
                Step::Decide(node) => trims.push((block, node)),
                Step::Dissolve => dissolved.push(block),
                Step::Delete(node) => self.order(node, Order::Delete(block)),
                Step::Start(kind, targets, orders) => {
                    if let JobKind::Salvage = kind {
                        let sources =
                            self.salvage_sources(block, liveness).map(|node| node.peer.node);
                        self.datanodes.salvages.start(block, sources.collect(), &targets);
                    }
                    orders.into_iter().for_each(|(node, order)| self.order(node, order));
                    self.repairs.jobs.insert(block, Job { started: liveness.now, kind, targets });
                }
            }
        }
        let parties = |job: &Job| job.kind.source().into_iter().chain(job.targets.clone());
        self.repairs.busy = self.repairs.jobs.values().flat_map(parties).collect();
        // A check vouches for one decision only.
        let decided = trims.iter().map(|trim| trim.0).chain(dissolved.iter().copied());
        for block in decided.flat_map(|block| self.with_stripe(block)).collect::<Vec<_>>() {
            let holders: Vec<_> =
                self.datanodes.holders(block).map(|node| node.peer.node).collect();
            for holder in holders {
                self.datanodes.get_mut(holder).map(|node| node.verified.remove(&block));
            }
        }
        let trims = trims.chunks(DECISIONS_PER_COMMAND).map(|part| Action::Trim(part.into()));
        let dissolved =
            dissolved.chunks(DECISIONS_PER_COMMAND).map(|part| Action::Dissolve(part.into()));
        trims.chain(dissolved).collect()
    }

    /// A step for each unsettled block and the rest of its stripe. Those in most danger choose first.
    fn next_steps(
        &self,
        liveness: Liveness,
        patience: Liveness,
        mut load: HashMap<NodeId, usize>,
        random: &mut Rng,
    ) -> Vec<(BlockId, Step)> {
        let mut blocks: Vec<_> = self.datanodes.unsettled.iter().copied().collect();
        blocks.sort_by_cached_key(|&block| (self.spare_holders(block, liveness), block));
        let racks = self.staying(patience).collect();
        let (mut steps, mut stripes_seen) = (Vec::new(), HashSet::new());
        for block in blocks {
            let (round, first) = (Round { liveness, patience, load: &load }, steps.len());
            match self.stripe(block) {
                None => steps.push((block, self.next_step(block, &round, random))),
                Some(row) if stripes_seen.insert(row.stripe.id()) => {
                    steps.extend(self.stripe_steps(row, &round, &racks, random));
                }
                Some(_) => {}
            }
            for (_, step) in &steps[first..] {
                if let Step::Start(kind, targets, _) = step {
                    kind.add_to(targets, &mut load);
                }
            }
        }
        steps
    }

    /// How many of a block's live holders, or of its stripe's members, could be done without.
    fn spare_holders(&self, block: BlockId, liveness: Liveness) -> isize {
        let holders = |block| self.datanodes.live_holders(block, liveness).count() as isize;
        self.stripe(block).map_or_else(
            || holders(block) - 1,
            |row| {
                row.stripe.blocks().map(|block| holders(block).min(1)).sum::<isize>()
                    - row.stripe.data().len() as isize
            },
        )
    }

    /// The datanodes that a salvage of the block draws on.
    fn salvage_sources(
        &self,
        block: BlockId,
        liveness: Liveness,
    ) -> impl Iterator<Item = &Datanode> {
        let blocks = self.with_stripe(block).into_iter();
        blocks.flat_map(move |block| self.datanodes.live_holders(block, liveness))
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
        let blocks = self.repairs.jobs.keys().copied();
        let rebuildable: HashSet<_> =
            blocks.filter(|&block| self.can_rebuild(block, liveness)).collect();
        self.repairs.jobs.retain(|&block, job| {
            let is_busy = |node: &Datanode| match job.kind {
                JobKind::ReceiveFrom(_) => !node.holds(block),
                JobKind::Verify => !node.verified.contains(&block) && !node.is_damaged(block),
                JobKind::Repair => node.is_damaged(block),
                // A rebuild that fell short is tried again, but only when the job's time is up.
                JobKind::Salvage => {
                    (self.datanodes.salvages.awaits(block, node.peer.node)
                        || rebuildable.contains(&block))
                        && (!node.holds(block) || node.is_damaged(block))
                }
            };
            let can_send = |node: &Datanode| node.holds(block) && !node.is_damaged(block);
            let is_running = liveness.now.saturating_duration_since(job.started)
                < JOB_PATIENCE * liveness.dead_after
                && job.kind.source().is_none_or(|source| live(&source).is_some_and(can_send))
                && job.targets.iter().filter_map(live).any(is_busy);
            if is_running {
                job.kind.add_to(&job.targets, &mut load);
            }
            is_running
        });
        load
    }

    pub(super) fn holders<'a>(&'a self, block: BlockId, round: &'a Round) -> Holders<'a> {
        let live = self.datanodes.live_holders(block, round.liveness);
        let staying = live.clone().filter(|node| !self.is_leaving(node));
        let (damaged, sound) = staying.partition(|node| node.is_damaged(block));
        let awaited =
            self.datanodes.live_holders(block, round.patience).filter(|n| !self.is_leaving(n));
        Holders {
            manager: self,
            round,
            block,
            trim: self.blocks.get(&block).and_then(|row| row.trim),
            sound,
            damaged,
            expected: awaited.clone().filter(|node| !node.is_damaged(block)).collect(),
            leaving: live.filter(|node| self.is_leaving(node)).collect(),
            awaited: awaited.count(),
        }
    }

    fn next_step(&self, block: BlockId, round: &Round, random: &mut Rng) -> Step {
        let row = self.blocks.get(&block).filter(|row| self.datasets.contains_key(&row.dataset));
        let Some(row) = row else { return Step::Settled };
        let (holders, allowed) = (self.holders(block, round), self.replicas_allowed(row.dataset));
        let wanted = holders.expected.len().clamp(*allowed.start(), *allowed.end());
        let can_go = |trimmed: NodeId| {
            holders.sound.iter().filter(|other| other.peer.node != trimmed).count() >= wanted
        };
        if let Some(step) = holders.unfinished_step(can_go) {
            step
        } else if holders.expected.len() < wanted {
            holders.replenish(wanted, holders.spare(), random)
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
    /// The step that a running job or a logged trim calls for, if any. `can_go` says whether the
    /// trimmed datanode's replica can be done without.
    pub fn unfinished_step(&self, can_go: impl FnOnce(NodeId) -> bool) -> Option<Step> {
        if self.manager.repairs.jobs.contains_key(&self.block) {
            return Some(Step::Wait);
        }
        // A trim is called off only for a datanode that is given up. Should that one return, it can
        // count as a keeper only after a check, whose order outranks any older one to delete.
        let trimmed = self.manager.datanodes.get(self.trim?);
        let Some(node) = trimmed.filter(|node| node.is_live(self.round.patience)) else {
            return Some(Step::Decide(None));
        };
        match node.is_live(self.round.liveness) && node.has_reported {
            true if !node.holds(self.block) => Some(Step::Decide(None)),
            true if can_go(node.peer.node) => Some(Step::Delete(node.peer.node)),
            _ => None,
        }
    }

    /// The datanodes that could be given a replica now.
    pub fn spare(&self) -> Vec<&'a Datanode> {
        let staying = self.manager.staying(self.round.liveness);
        staying.filter(|node| !node.holds(self.block) && self.round.is_free(node)).collect()
    }

    pub fn replenish(&self, wanted: usize, spare: Vec<&'a Datanode>, random: &mut Rng) -> Step {
        let block = self.block;
        let can_send = self.leaving.iter().filter(|node| !node.is_damaged(block));
        let sources: Vec<_> = self.sound.iter().chain(can_send).copied().collect();
        if sources.is_empty() {
            return self.salvage(wanted, spare, random);
        }
        let racks = self.expected.iter().map(|node| node.rack.as_str()).collect();
        let to = placement::choose(spare, racks, wanted - self.expected.len(), random);
        let mut any_free = |nodes: &[&Datanode]| {
            let free: Vec<_> = nodes.iter().filter(|node| self.round.is_free(node)).collect();
            random.choice(free).map(|node| node.peer.node)
        };
        if let Some(source) = any_free(&sources).filter(|_| !to.is_empty()) {
            let targets = to.iter().map(|peer| peer.node).collect();
            let orders = vec![(source, Order::Copy { block, to })];
            return Step::Start(JobKind::ReceiveFrom(source), targets, orders);
        }
        let Some(target) = any_free(&self.damaged) else { return Step::Wait };
        Step::Start(JobKind::Repair, vec![target], self.repair_orders(&[target]))
    }

    /// Has every damaged replica take in the sound parts of the others and of the stripe, and makes
    /// more such replicas until there are `wanted`.
    fn salvage(&self, wanted: usize, spare: Vec<&'a Datanode>, random: &mut Rng) -> Step {
        let Self { manager, round, block, .. } = *self;
        let can_rebuild = manager.can_try_to_rebuild(block, round.liveness);
        let has_replica = !self.damaged.is_empty() || !self.leaving.is_empty();
        let has_source = can_rebuild || (has_replica && manager.has_files(block));
        if !has_source || !self.damaged.iter().all(|node| round.is_free(node)) {
            return Step::Wait;
        }
        let racks = self.damaged.iter().map(|node| node.rack.as_str()).collect();
        let lacking = wanted.saturating_sub(self.awaited);
        // One rebuilt replica is enough to copy from. It goes to another disk than a damaged one,
        // unless that has been tried.
        let count = if can_rebuild { (self.damaged.len() <= 1).into() } else { lacking };
        let new = placement::choose(spare, racks, count, random);
        let sources = manager.salvage_sources(block, round.liveness);
        // The last try may have failed only because a member of the stripe was moving.
        let is_done = manager.datanodes.salvages.is_done(block, sources)
            && !manager.can_rebuild(block, round.liveness);
        if new.is_empty() && (self.damaged.is_empty() || is_done) {
            return Step::Wait;
        }
        let in_place = self.damaged.iter().filter(|_| !can_rebuild || new.is_empty());
        let peers = in_place.map(|node| &node.peer).chain(&new);
        let targets: Vec<_> = peers.map(|peer| peer.node).collect();
        let orders = self.repair_orders(&targets);
        Step::Start(JobKind::Salvage, targets, orders)
    }

    fn repair_orders(&self, targets: &[NodeId]) -> Vec<(NodeId, Order)> {
        let Self { manager, round, block, .. } = *self;
        let row = &manager.blocks[&block];
        let description = BlockDescription {
            dataset: row.dataset,
            dataset_name: manager.datasets[&row.dataset].name.clone(),
            piles: row.piles.clone(),
            data_bytes: row.data_bytes,
            stripe: manager.stripe_sources(block, round.liveness),
        };
        let order = |&target: &NodeId| {
            let all = self.sound.iter().chain(&self.damaged).chain(&self.leaving);
            let from = all.filter(|n| n.peer.node != target).map(|n| n.peer.clone()).collect();
            (target, Order::Repair { block, from, description: description.clone() })
        };
        targets.iter().map(order).collect()
    }

    /// Has those of `keepers` check their replicas that have not yet. There is no step once all have.
    pub fn verify(&self, keepers: &[&Datanode]) -> Option<Step> {
        let block = self.block;
        let unchecked = keepers.iter().filter(|node| !node.verified.contains(&block));
        if !unchecked.clone().all(|node| self.round.is_free(node)) {
            return Some(Step::Wait);
        }
        // The stripe rests on the very bytes that were coded, and two sound replicas can differ.
        let stripe = self.manager.stripe(block).filter(|row| !row.is_retiring);
        let shard = stripe.and_then(|row| Some(row.stripe.shards[row.stripe.member(block)?]));
        let targets: Vec<_> = unchecked.map(|node| node.peer.node).collect();
        let orders = targets.iter().map(|&node| (node, Order::Verify(block, shard))).collect();
        (!targets.is_empty()).then_some(Step::Start(JobKind::Verify, targets, orders))
    }

    fn reduce(&self, wanted: usize, moved_from: Option<NodeId>) -> Step {
        let moved_from = self.sound.iter().find(|node| Some(node.peer.node) == moved_from);
        let preferred = self.damaged.first().or(moved_from).copied();
        let surplus = preferred.or_else(|| placement::surplus(&self.sound));
        let Some(surplus) = surplus.map(|node| node.peer.node) else { return Step::Wait };
        let keepers: Vec<_> =
            self.sound.iter().copied().filter(|node| node.peer.node != surplus).collect();
        if keepers.len() < wanted {
            return Step::Wait;
        }
        self.verify(&keepers).unwrap_or(Step::Decide(Some(surplus)))
    }
}
