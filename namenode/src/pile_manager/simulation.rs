//! Repair and trimming in virtual time: three real pile managers on one log, and model datanodes.
//!
//! Leaders change, deposed ones go on giving orders, members lag and restart, and heartbeats and
//! their replies are late or lost. Through all that no order may delete a replica that is needed.
//! Once the faults stop, every block must come to exactly the replicas that it should have.

mod datanode;
mod stripes;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use fastrand::Rng;
use phdfs_common::{
    clock::Timestamp,
    ids::*,
    path::Label,
    stored::*,
    wire::{change::*, heartbeat::*},
};

use self::datanode::{Datanode, Replica};
use super::{Liveness, PileManager};
use crate::state::{self, Action, Command, Policy, Writes};

const MEMBERS: usize = 3;
const DATANODES: usize = 4;
const TICK: Duration = Duration::from_millis(100);
const DEAD_AFTER: Duration = Duration::from_secs(5);
const REPAIR_AFTER: Duration = Duration::from_secs(8);
const STORMY_TICKS: usize = 400;
const MOST_CALM_TICKS: usize = 3000;

type Memory = BTreeMap<Vec<u8>, Vec<u8>>;

struct Member {
    piles: PileManager,
    applied: usize,
    started: Instant,
    /// The term in which it believes that it leads.
    leads: Option<u64>,
}

struct World {
    random: Rng,
    now: Instant,
    state: Memory,
    log: Vec<Writes>,
    term: u64,
    /// Decisions that the leader has proposed and that are not committed yet.
    proposed: Vec<Action>,
    members: Vec<Member>,
    datanodes: Vec<Datanode>,
    /// The pairs of datanode and member between which hardly anything moves.
    stalled: BTreeSet<(usize, usize)>,
    /// The dataset never asks for fewer replicas than this.
    floor: usize,
    replication: usize,
    /// Each block, with how many of its replicas the disks have lost or damaged.
    harms: BTreeMap<BlockId, usize>,
    /// The lease that keeps each block's pile.
    leases: BTreeMap<BlockId, LeaseId>,
    has_stripes: bool,
    encodes: Vec<stripes::Encode>,
    /// With stripes, a disk that fails harms all that it has.
    disks_harmed: usize,
    trace: Vec<String>,
}

fn name() -> Label {
    "ds".to_owned().try_into().unwrap()
}

impl World {
    fn new(seed: u64, datanodes: usize, has_stripes: bool) -> Self {
        let (mut random, now) = (Rng::with_seed(seed), Instant::now());
        let member =
            |_| Member { piles: Default::default(), applied: 0, started: now, leads: None };
        let mut world = Self {
            floor: random.usize(1..DATANODES),
            random,
            now,
            state: Memory::new(),
            log: Vec::new(),
            term: 0,
            proposed: Vec::new(),
            members: (0..MEMBERS).map(member).collect(),
            datanodes: (0..datanodes).map(Datanode::new).collect(),
            stalled: BTreeSet::new(),
            replication: DATANODES,
            leases: BTreeMap::new(),
            has_stripes,
            encodes: Vec::new(),
            disks_harmed: 0,
            harms: BTreeMap::new(),
            trace: vec![format!("seed {seed}")],
        };
        (0..3).for_each(|_| world.store_block());
        world.elect();
        world
    }

    fn note(&mut self, event: String) {
        self.trace.push(event);
    }

    fn commit(&mut self, action: Action) -> Outcome {
        self.try_commit(action).unwrap()
    }

    fn try_commit(&mut self, action: Action) -> state::Result<Outcome> {
        let (long, fresh) = (Duration::from_secs(60), self.random.u64(..));
        let policy = Policy {
            default_replication: 1,
            lease: long,
            pin_idle_after: long,
            pin_retention: long,
        };
        let (caller, id, now) = (String::new(), RequestId(fresh), Timestamp(0));
        let command = Command { caller, id, now, fresh, policy, action };
        let (outcome, writes) = state::execute(&self.state, &command)?;
        for (key, value) in &writes {
            match value {
                Some(value) => self.state.insert(key.clone(), value.clone()),
                None => self.state.remove(key),
            };
        }
        self.log.push(writes);
        Ok(outcome)
    }

    fn store_block(&mut self) {
        let ensure =
            Change::EnsureDataset { name: name(), replication: Some(self.replication as u8) };
        let Outcome::Dataset { record, .. } = self.commit(Action::Client(ensure)) else { panic!() };
        let (dataset, lease) = (record.current.dataset, LeaseId(self.random.u64(1..)));
        let allocate = Change::Allocate { dataset, lease, starts_lease: true, avoid: Vec::new() };
        let Outcome::Allocated(new) = self.commit(Action::Client(allocate)) else { panic!() };
        let pile = PileId(new.block.0);
        let piles = vec![NewPile {
            id: pile,
            data_len: self.random.u32(1..100),
            entries: 1,
            next: pile,
            is_awaited: true,
        }];
        let holders = self.random.choose_multiple(0..self.datanodes.len(), self.replication);
        let replicas = holders.iter().map(|&node| self.datanodes[node].id).collect();
        let block = Some(StoredBlock { id: new.block, lease, ends_lease: false, piles, replicas });
        let commit = Commit { dataset, block, dirs: Vec::new(), files: Vec::new() };
        self.commit(Action::Client(Change::Commit(commit)));
        holders.iter().for_each(|&node| self.datanodes[node].receive(new.block));
        self.leases.insert(new.block, lease);
        self.harms.insert(new.block, 0);
    }

    fn apply(&mut self, member: usize, up_to: usize) {
        let member = &mut self.members[member];
        for writes in &self.log[member.applied..up_to] {
            member.piles.follow(writes).unwrap();
        }
        member.applied = up_to;
    }

    /// What the last leader proposed is committed now or never. It is not told of its fall.
    fn elect(&mut self) {
        self.settle_proposal(0.5);
        let member = self.random.usize(..MEMBERS);
        self.term += 1;
        self.note(format!("member {member} leads term {}", self.term));
        self.members[member].piles.step_down();
        self.members[member].leads = Some(self.term);
    }

    fn settle_proposal(&mut self, chance: f64) {
        for action in std::mem::take(&mut self.proposed) {
            if self.random.f64() >= chance {
                return;
            }
            self.note(format!("committed {action:?}"));
            self.commit(action);
            if self.has_stripes {
                self.assert_safe();
            }
        }
    }

    /// One round of a member's chores. Only the true leader gets past its check with the majority.
    fn plan(&mut self, number: usize) {
        if self.members[number].leads != Some(self.term) {
            return self.apply(number, (self.members[number].applied + 1).min(self.log.len()));
        }
        self.settle_proposal(1.0);
        self.apply(number, self.log.len());
        let member = &mut self.members[number];
        if self.now >= member.started + DEAD_AFTER {
            let liveness = Liveness { now: self.now, dead_after: DEAD_AFTER };
            self.proposed =
                member.piles.plan_repairs(liveness, REPAIR_AFTER, &mut self.random.fork());
            self.plan_encoding(number, liveness);
        }
    }

    fn count(&self, block: BlockId, state: Replica) -> usize {
        self.datanodes.iter().filter(|node| node.replicas.get(&block) == Some(&state)).count()
    }

    /// Moves the next heartbeat or reply between a datanode and a member.
    fn exchange(&mut self, node: usize, number: usize) {
        let Some(reply) = self.datanodes[node].take_reply(number) else {
            let (heartbeat, member) =
                (self.datanodes[node].heartbeat(number), &mut self.members[number]);
            let mut reply = HeartbeatReply::StartNewSession;
            if member.piles.datanodes.note("node", &heartbeat, self.now) {
                for (block, _) in
                    heartbeat.events.iter().filter(|event| event.1 == BlockEvent::Added)
                {
                    let key = state::keys::doomed(*block);
                    if self.log[..member.applied].iter().any(|writes| writes.contains_key(&key)) {
                        member.piles.datanodes.doom(*block);
                    }
                }
                let leadership = member.leads.map(|term| (term, member.applied as u64));
                let (term, applied_index) = leadership.unwrap_or_default();
                let orders = leadership.map(|_| member.piles.take_orders(heartbeat.peer.node));
                let authority =
                    Authority { cluster: ClusterId(0), lineage: 0, term, applied_index };
                reply = HeartbeatReply::Noted {
                    next_in_ms: 0,
                    group: GroupNews { from: number as u64, members: None },
                    authority,
                    datanodes: None,
                    orders: orders.unwrap_or_default(),
                };
            }
            return self.datanodes[node].expect_reply(number, Some(reply));
        };
        for block in self.datanodes[node].obey(reply) {
            self.note(format!("member {number} has datanode {node} delete {block}"));
            if self.has_stripes {
                self.assert_safe();
                continue;
            }
            // What the disks have taken meanwhile is not the namenodes' doing.
            let left = self.count(block, Replica::Sound) + self.harms[&block];
            assert!(left >= self.floor, "{left} of {} replicas are left of {block}", self.floor);
        }
    }

    /// Has a datanode do one of the jobs that it was given, in any order.
    fn work(&mut self, node: usize) {
        match self.datanodes[node].next_job(&mut self.random) {
            Some(Order::Verify(block, _)) => self.datanodes[node].verify(block),
            Some(Order::Copy { block, to }) if self.datanodes[node].inspect(block) => {
                self.note(format!("datanode {node} copies {block} to {to:?}"));
                to.iter().for_each(|peer| self.datanodes[peer.node.0 as usize].receive(block));
            }
            Some(Order::Repair { block, from, description }) => {
                let mut sources = from.iter().map(|peer| &self.datanodes[peer.node.0 as usize]);
                let is_sound = sources.any(|s| s.replicas.get(&block) == Some(&Replica::Sound));
                let is_sound = is_sound || self.can_rebuild(&description);
                self.note(format!("datanode {node} repairs {block}: {is_sound}"));
                self.datanodes[node].repair(block, is_sound);
            }
            _ => {}
        }
    }

    fn tick(&mut self) {
        self.now += TICK;
        let datanodes = self.datanodes.len();
        for _ in 0..2 * datanodes {
            let (node, member) = (self.random.usize(..datanodes), self.random.usize(..MEMBERS));
            if !self.stalled.contains(&(node, member)) || self.random.u8(..30) == 0 {
                self.exchange(node, member);
            }
        }
        (0..datanodes).for_each(|node| self.work(node));
        self.encode();
        let member = self.random.usize(..MEMBERS);
        self.plan(member);
    }

    fn set_replication(&mut self, replication: usize) {
        self.note(format!("replication {replication}"));
        self.replication = replication;
        let (dataset, replication) = (name(), replication as u8);
        self.commit(Action::Client(Change::SetReplication { dataset, replication }));
    }

    fn disturb(&mut self) {
        let (node, block) =
            (self.random.usize(..DATANODES), *self.random.choice(self.harms.keys()).unwrap());
        match self.random.u8(..120) {
            0..4 => {
                let any = self.random.usize(self.floor..=DATANODES);
                self.set_replication(if self.replication == self.floor { any } else { self.floor });
            }
            4 if self.harms[&block] + 1 < self.floor => {
                self.note(format!("the disk of datanode {node} harms {block}"));
                let is_harmed = self.datanodes[node].harm(block, self.random.bool());
                *self.harms.get_mut(&block).unwrap() += usize::from(is_harmed);
            }
            _ => self.disturb_nodes(),
        }
    }

    fn disturb_nodes(&mut self) {
        let (node, member) =
            (self.random.usize(..self.datanodes.len()), self.random.usize(..MEMBERS));
        let block = *self.random.choice(self.harms.keys()).unwrap();
        // So that two leaders seldom pick the same replica to go.
        self.datanodes[node].free_bytes = self.random.u64(1..10) << 30;
        match self.random.u8(..120) {
            0..4 => self.elect(),
            4..8 if self.members[member].leads != Some(self.term) => {
                self.members[member].leads = None;
                self.members[member].piles.step_down();
            }
            8..16 => drop(self.stalled.insert((node, member))),
            16 => self.stalled.extend((0..MEMBERS).map(|member| (node, member))),
            17..37 => drop(self.stalled.remove(&(node, member))),
            37..49 => self.datanodes[node].expect_reply(member, None),
            53 => self.datanodes[node].restart(),
            54 if self.random.bool() => {
                self.note(format!("member {member} restarts"));
                self.members[member].piles = PileManager::default();
                self.members[member].piles.load(&self.state).unwrap();
                let Member { applied, started, leads, .. } = &mut self.members[member];
                (*applied, *started, *leads) = (self.log.len(), self.now, None);
            }
            56..60 => drop(self.datanodes[node].inspect(block)),
            60 => self.set_leaving(node, true),
            61..66 => self.set_leaving(node, false),
            _ => {}
        }
    }

    fn set_leaving(&mut self, node: usize, is_leaving: bool) {
        self.note(format!("datanode {node} is leaving: {is_leaving}"));
        let node = self.datanodes[node].id;
        self.commit(Action::Client(Change::SetLeaving { node, is_leaving }));
    }

    fn is_settled(&self) -> bool {
        self.harms.keys().all(|&block| {
            let held = self.datanodes.iter().filter(|node| node.replicas.contains_key(&block));
            [held.count(), self.count(block, Replica::Sound)] == [self.replication; 2]
        })
    }

    /// Stops the faults, and goes on until the blocks are as they should be.
    fn calm_down(&mut self, is_done: impl Fn(&Self) -> bool) {
        self.note("the faults stop".into());
        self.stalled.clear();
        (0..self.datanodes.len()).for_each(|node| self.set_leaving(node, false));
        self.elect();
        for node in &mut self.datanodes {
            let blocks: Vec<_> = node.replicas.keys().copied().collect();
            blocks.into_iter().for_each(|block| _ = node.inspect(block));
        }
        let mut ticks = 0..MOST_CALM_TICKS;
        while !is_done(self) {
            assert!(ticks.next().is_some(), "the blocks never came to be as they should");
            self.tick();
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.trace.join("\n"));
            self.datanodes.iter().for_each(|node| println!("{} has {:?}", node.id, node.replicas));
            println!("That was {}.", self.trace[0]);
        }
    }
}

/// `PHDFS_SEEDS=10000` runs more, and `PHDFS_FIRST_SEED` others.
fn seeds(usual: u64) -> impl Iterator<Item = u64> {
    let setting = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    (setting("PHDFS_FIRST_SEED", 0)..).take(setting("PHDFS_SEEDS", usual) as usize)
}

#[test]
fn no_order_deletes_a_needed_replica_and_every_block_comes_to_its_replication() {
    for seed in seeds(200) {
        let mut world = World::new(seed, DATANODES, false);
        for _ in 0..STORMY_TICKS {
            world.disturb();
            world.tick();
        }
        // Datanodes must get back to the usual pace of heartbeats. Deposed members are never told
        // of their fall here, and so keep the jobs that they had.
        world.calm_down(|world| {
            let mut leader = world.members.iter().filter(|one| one.leads == Some(world.term));
            world.is_settled() && leader.all(|leader| leader.piles.busy_datanodes().is_empty())
        });
    }
}
