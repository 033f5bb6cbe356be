//! The same world with erasure coding: model workers that make stripes and are killed, datasets whose
//! code changes, and blocks that are written, compacted and deleted meanwhile.
//!
//! After each deletion and each decision, every block of files must still outlast the loss of any
//! datanodes up to the dataset's promise, less what the disks have taken. Once the faults stop, the
//! disks must hold whole, well spread stripes, and nothing else.

use phdfs_common::wire::{Peer, stripes::StripePlan};

use super::*;
use crate::state::{keys, rows::StripeRow};

const DATANODES: usize = 6;
const ENCODE_AFTER: Duration = Duration::from_secs(2);

/// A worker's job, and how far it has come.
pub struct Encode {
    plan: StripePlan,
    /// Its lease and the stripe, once it has read the data blocks.
    allocated: Option<(LeaseId, Stripe)>,
    uploaded: usize,
}

impl World {
    fn rows<T: serde::de::DeserializeOwned>(&self, table: u8) -> Vec<T> {
        (&self.state as &dyn state::View).values(&[table]).unwrap()
    }

    fn is_sound(&self, block: BlockId, node: NodeId) -> bool {
        self.datanodes[node.0 as usize].replicas.get(&block) == Some(&Replica::Sound)
    }

    /// The datanodes with a sound replica, a bit for each.
    fn holders(&self, block: BlockId) -> u32 {
        let sound = self.datanodes.iter().filter(|node| self.is_sound(block, node.id));
        sound.map(|node| 1 << node.id.0).sum()
    }

    pub(super) fn can_rebuild(&self, description: &BlockDescription) -> bool {
        description.stripe.as_ref().is_some_and(|from| {
            let block = |member: u8| from.stripe.shards[usize::from(member)].block;
            let sound =
                from.sources.iter().filter(|(at, peer)| self.is_sound(block(*at), peer.node));
            sound.count() >= from.stripe.data().len()
        })
    }

    pub(super) fn assert_safe(&self) {
        let stripes = self.rows::<StripeRow>(keys::STRIPES);
        let failures = (self.floor - 1).saturating_sub(self.disks_harmed);
        for &block in self.harms.keys() {
            let stripe = stripes.iter().map(|row| &row.stripe).find(|s| s.member(block).is_some());
            let members: Vec<_> =
                stripe.iter().flat_map(|s| s.blocks()).map(|b| self.holders(b)).collect();
            let own = self.holders(block);
            for lost in (0u32..1 << DATANODES).filter(|lost| lost.count_ones() as usize == failures)
            {
                let left = members.iter().filter(|&holders| holders & !lost != 0).count();
                let survives = own & !lost != 0 || stripe.is_some_and(|s| left >= s.data().len());
                assert!(
                    survives,
                    "{block} would not outlast datanodes {lost:06b}: {own:06b}, {members:?}"
                );
            }
        }
    }

    pub(super) fn plan_encoding(&mut self, member: usize, liveness: Liveness) {
        // A new leader does not know at once what the workers are doing.
        let known = self.encodes.iter().filter(|_| self.random.u8(..20) > 0);
        let under_way: Vec<_> = known.map(|job| job.plan.clone()).collect();
        let piles = &mut self.members[member].piles;
        let plan = piles.plan_encoding(liveness, ENCODE_AFTER, &under_way, &mut self.random.fork());
        self.encodes.extend(plan.new.into_iter().map(|plan| Encode {
            plan,
            allocated: None,
            uploaded: 0,
        }));
        self.proposed
            .extend((!plan.to_retire.is_empty()).then_some(Action::Retire(plan.to_retire)));
    }

    /// Has a worker take the next step of its job.
    pub(super) fn encode(&mut self) {
        let Some(at) = self.random.choice(0..self.encodes.len()) else { return };
        let mut job = self.encodes.swap_remove(at);
        let plan = &job.plan;
        match job.allocated.clone() {
            None => {
                let read = |(block, peer): &(_, Peer)| {
                    self.datanodes[peer.node.0 as usize].inspect(*block)
                };
                let (dataset, lease) = (plan.dataset, LeaseId(self.random.u64(1..)));
                let allocate = Action::Client(Change::Stripe(StripeChange::Allocate {
                    dataset,
                    code: plan.code,
                    lease,
                }));
                let Some(Ok(Outcome::Allocated(new))) =
                    plan.data.iter().all(read).then(|| self.try_commit(allocate))
                else {
                    return;
                };
                let parity = (new.block.0..).take(plan.parity.len()).map(BlockId);
                let shard = |block| Shard { block, format: 2, piles: 1, end: 600, crc: 0 };
                let shards = plan.data.iter().map(|at| at.0).chain(parity).map(shard).collect();
                job.allocated = Some((
                    lease,
                    Stripe { dataset, dataset_name: name(), code: plan.code, shards },
                ));
            }
            Some((_, stripe)) if job.uploaded < plan.parity.len() => {
                self.datanodes[plan.parity[job.uploaded].node.0 as usize]
                    .receive(stripe.parity()[job.uploaded].block);
                job.uploaded += 1;
            }
            Some((lease, stripe)) => {
                let holders = plan.parity.iter().map(|peer| peer.node).collect();
                let blocks: Vec<_> = stripe.blocks().collect();
                let commit = Change::Stripe(StripeChange::Commit { lease, stripe, holders });
                let outcome = self.try_commit(Action::Client(commit));
                self.note(format!("stripe {blocks:?}: {outcome:?}"));
                return self.end_lease(lease);
            }
        }
        self.encodes.push(job);
    }

    fn end_lease(&mut self, lease: LeaseId) {
        self.commit(Action::Client(Change::EndLease(lease)));
        while state::has_chores(&self.state).unwrap() {
            self.commit(Action::Sweep);
        }
    }

    fn free_block(&mut self, block: BlockId) {
        self.note(format!("{block} loses its files"));
        self.harms.remove(&block);
        self.end_lease(self.leases[&block]);
    }

    fn set_code(&mut self) {
        let parity = self.random.u8(self.floor as u8 - 1..=2);
        let code = Code { data: self.random.u8(2..=DATANODES as u8 - parity), parity };
        self.note(format!("code {code}"));
        self.commit(Action::Client(Change::Stripe(StripeChange::SetCode {
            dataset: name(),
            code,
        })));
    }

    fn disturb_stripes(&mut self) {
        let (node, block) =
            (self.random.usize(..DATANODES), *self.random.choice(self.harms.keys()).unwrap());
        match self.random.u16(..600) {
            0..3 => self.set_code(),
            3 => self.set_replication(3),
            4..8 => self.store_block(),
            8..12 if self.harms.len() > 2 => self.free_block(block),
            12..16 => {
                self.store_block();
                self.free_block(block);
            }
            16..40 => {
                let killed = self
                    .random
                    .choice(0..self.encodes.len())
                    .map(|at| self.encodes.swap_remove(at));
                if let Some((lease, _)) = killed.and_then(|job| job.allocated) {
                    self.end_lease(lease);
                }
            }
            40 if self.disks_harmed + 1 < self.floor => {
                self.note(format!("the disk of datanode {node} fails"));
                for block in Vec::from_iter(self.datanodes[node].replicas.keys().copied()) {
                    self.datanodes[node].harm(block, self.random.bool());
                }
                self.disks_harmed += 1;
            }
            41..50 => {
                let liveness = Liveness { now: self.now, dead_after: DEAD_AFTER };
                let leader = self.members.iter_mut().find(|member| member.leads == Some(self.term));
                leader.map(|leader| leader.piles.rebalance(0, liveness));
            }
            _ => self.disturb_nodes(),
        }
    }

    fn has_only_whole_stripes(&self) -> bool {
        let Some(code) = self.rows::<Code>(keys::CODES).pop() else {
            let replicas: usize = self.datanodes.iter().map(|node| node.replicas.len()).sum();
            return self.is_settled() && replicas == self.harms.len() * self.replication;
        };
        let stripes: Vec<_> =
            self.rows::<StripeRow>(keys::STRIPES).into_iter().map(|row| row.stripe).collect();
        let data: BTreeSet<_> =
            stripes.iter().flat_map(Stripe::data).map(|shard| shard.block).collect();
        let is_whole = |stripe: &Stripe| {
            let homes = stripe.blocks().fold(0, |all, block| all | self.holders(block));
            stripe.code == code && homes.count_ones() as usize == stripe.shards.len()
        };
        let replicas: usize = self.datanodes.iter().map(|node| node.replicas.len()).sum();
        data.iter().eq(self.harms.keys())
            && stripes.iter().all(is_whole)
            && stripes.len() == data.len().div_ceil(code.data.into())
            && replicas == stripes.iter().map(|stripe| stripe.shards.len()).sum::<usize>()
    }

    /// Even datanodes are on one rack, and odd ones on the other.
    fn is_spread_over_racks(&self) -> bool {
        self.rows::<StripeRow>(keys::STRIPES).iter().all(|StripeRow { stripe, .. }| {
            let homes = stripe.blocks().fold(0, |all, block| all | self.holders(block));
            (homes & 0b010101).count_ones().abs_diff((homes & 0b101010).count_ones()) <= 1
        })
    }
}

#[test]
fn stripes_keep_every_block_safe_and_come_to_be_whole() {
    // The first has a rebuild fall short while one of its sources is moved.
    for seed in [2386].into_iter().chain(seeds(60)) {
        let mut world = World::new(seed, DATANODES, true);
        (world.floor, world.replication) = (world.random.usize(2..=3), 3);
        world.set_replication(3);
        (0..5).for_each(|_| world.store_block());
        world.set_code();
        for _ in 0..2 * STORMY_TICKS {
            world.disturb_stripes();
            world.tick();
        }
        world.calm_down(|world| world.has_only_whole_stripes() && world.is_spread_over_racks());
        world.assert_safe();
    }
}
