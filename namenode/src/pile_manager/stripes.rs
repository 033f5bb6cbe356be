//! Keeping each stripe whole: one replica of each member, at a [home](super::homes) of its own.
//!
//! A member with no home is copied to a spare datanode or, with no sound replica, rebuilt there. Any
//! replica away from home is surplus, and is trimmed like any other. But the keepers are the homes
//! of *all* members, so nothing goes until the whole stripe is on distinct datanodes, and checked.
//! A replica that the log has named for a trim never counts, since the order may be on its way.
//!
//! A retiring stripe's data blocks get their replicas back. Once those are checked, it is dissolved.

use fastrand::Rng;
use phdfs_common::{
    ids::{BlockId, NodeId},
    stored::{Shard, Stripe},
    wire::{
        Peer, Refusal,
        stripes::{StripeRoute, StripeSources},
    },
};

use super::{
    Liveness, PileManager,
    datanodes::Datanode,
    homes::{Homes, Racks},
    keepers::digest,
    repair::{Holders, Round, Step},
};
use crate::state::rows::StripeRow;

impl PileManager {
    pub(super) fn mirror_stripe(&mut self, id: BlockId, row: Option<StripeRow>) {
        let old = self.stripes.remove(&id);
        let Some(either) = row.clone().or(old) else { return };
        for block in either.stripe.blocks() {
            // In a recovery, one command may move a block from one stripe to another.
            if row.is_some() {
                self.stripe_of.insert(block, id);
            } else if self.stripe_of.get(&block) == Some(&id) {
                self.stripe_of.remove(&block);
            }
            self.datanodes.unsettled.insert(block);
        }
        self.stripes.extend(row.map(|row| (id, row)));
        self.note_move(either.dataset);
        self.review_stripe(&either);
    }

    pub(super) fn stripe(&self, block: BlockId) -> Option<&StripeRow> {
        self.stripes.get(self.stripe_of.get(&block)?)
    }

    /// The members of a block's stripe, or the block alone.
    pub(super) fn with_stripe(&self, block: BlockId) -> Vec<BlockId> {
        self.stripe(block).map_or(vec![block], |row| row.stripe.blocks().collect())
    }

    pub(super) fn has_files(&self, block: BlockId) -> bool {
        self.blocks.get(&block).is_some_and(|row| !row.piles.is_empty())
    }

    /// The replica to read of each member that has one.
    fn best_holders(
        &self,
        row: &StripeRow,
        liveness: Liveness,
    ) -> impl Iterator<Item = Option<&Datanode>> {
        row.stripe.blocks().map(move |block| {
            let rank = |node: &&Datanode| (!node.is_live(liveness), node.is_damaged(block));
            self.datanodes.holders(block).min_by_key(rank)
        })
    }

    /// A silent holder is given too: a reader may keep the route until after it is back.
    pub(super) fn route(&self, block: BlockId, liveness: Liveness) -> Option<StripeRoute> {
        let row = self.stripe(block)?;
        let holders = self.best_holders(row, liveness).map(|node| Some(node?.peer.clone()));
        let parity = row.stripe.parity().iter().map(|shard| shard.block).collect();
        Some(StripeRoute { holders: holders.collect(), parity })
    }

    /// The live holders of the other members of a block's stripe, the sound ones first.
    fn sources(&self, row: &StripeRow, block: BlockId, liveness: Liveness) -> Vec<(u8, &Peer)> {
        let members = (0..).zip(row.stripe.blocks()).zip(self.best_holders(row, liveness));
        let mut others: Vec<_> = members
            .filter(|&((_, other), _)| other != block)
            .filter_map(|((member, other), node)| {
                let node = node.filter(|node| node.is_live(liveness))?;
                Some((node.is_damaged(other), member, &node.peer))
            })
            .collect();
        others.sort_by_key(|&(is_damaged, ..)| is_damaged);
        others.into_iter().map(|(_, member, peer)| (member, peer)).collect()
    }

    /// Whether enough other members of its stripe are sound.
    pub(super) fn can_rebuild(&self, block: BlockId, liveness: Liveness) -> bool {
        self.stripe(block).is_some_and(|row| {
            let is_sound = |&other: &BlockId| {
                other != block && self.sound_holders(other, liveness).next().is_some()
            };
            row.stripe.blocks().filter(is_sound).count() >= row.stripe.data().len()
        })
    }

    /// The same with damaged members too. They give whatever they are sound in, and so only serve
    /// for a block whose files can be checked one by one.
    pub(super) fn can_try_to_rebuild(&self, block: BlockId, liveness: Liveness) -> bool {
        let is_enough =
            |row: &StripeRow| self.sources(row, block, liveness).len() >= row.stripe.data().len();
        self.can_rebuild(block, liveness)
            || (self.has_files(block) && self.stripe(block).is_some_and(is_enough))
    }

    /// Refuses to have a stray stripe's parity deleted while one of its data blocks may need it.
    pub fn can_do_without(&self, stripe: &Stripe, liveness: Liveness) -> Result<(), Refusal> {
        let is_unsafe = |shard: &&Shard| {
            !self.has_block(shard.block)
                || self.sound_holders(shard.block, liveness).next().is_none()
        };
        let Some(Shard { block, .. }) = stripe.data().iter().find(is_unsafe) else { return Ok(()) };
        let cause = "it has no sound replica, and its stripe could not be taken in; the parity is left for `phdfs block extract`";
        Err(Refusal::BadBlock { block: *block, cause: cause.into() })
    }

    pub(super) fn stripe_sources(
        &self,
        block: BlockId,
        liveness: Liveness,
    ) -> Option<Box<StripeSources>> {
        let row = self.stripe(block)?;
        let sources = self.sources(row, block, liveness).into_iter();
        let sources = sources.map(|(member, peer)| (member, peer.clone())).collect();
        Some(StripeSources { stripe: row.stripe.clone(), sources }.into())
    }

    /// The sound replicas that are to stay, on the datanodes that are live by this measure. The order
    /// does not change from one round to the next, or the checks of homes would never be complete.
    pub(super) fn lasting(&self, block: BlockId, liveness: Liveness) -> Vec<&Datanode> {
        let trim = self.blocks.get(&block).and_then(|row| row.trim);
        let moved_from = self.repairs.moves.get(&block).map(|step| step.from);
        let is_lasting = |node: &&Datanode| {
            !node.is_damaged(block) && !self.is_leaving(node) && Some(node.peer.node) != trim
        };
        let mut nodes: Vec<_> =
            self.datanodes.live_holders(block, liveness).filter(is_lasting).collect();
        nodes.sort_by_key(|node| {
            (Some(node.peer.node) == moved_from, digest((block, node.peer.node)))
        });
        nodes
    }

    pub(super) fn candidates(&self, row: &StripeRow, liveness: Liveness) -> Vec<Vec<&Datanode>> {
        row.stripe.blocks().map(|block| self.lasting(block, liveness)).collect()
    }

    /// The next step for each member of a stripe.
    pub(super) fn stripe_steps(
        &self,
        row: &StripeRow,
        round: &Round,
        racks: &Racks,
        random: &mut Rng,
    ) -> Vec<(BlockId, Step)> {
        let members: Vec<_> = row.stripe.blocks().map(|block| self.holders(block, round)).collect();
        let steps = match row.is_retiring {
            true => self.steps_to_dissolve(row, &members, round, random),
            false if row.stripe.blocks().any(|block| self.is_lost(block, round.patience)) => {
                self.steps_to_save_the_rest(&members, random)
            }
            false => {
                let homes = Homes::spread(&self.candidates(row, round.patience), racks);
                self.steps_to_homes(&members, &homes, round, random)
            }
        };
        row.stripe.blocks().zip(steps).collect()
    }

    fn steps_to_homes(
        &self,
        members: &[Holders],
        homes: &Homes,
        round: &Round,
        random: &mut Rng,
    ) -> Vec<Step> {
        let is_up =
            |home: &Option<&Datanode>| home.is_some_and(|node| node.is_live(round.liveness));
        let is_whole = homes.nodes.iter().all(is_up);
        let has_surplus = members.iter().any(|member| member.awaited > 1);
        let may_trim = is_whole && members.iter().all(|member| member.trim.is_none());
        let is_checked = (members.iter().zip(&homes.nodes))
            .all(|(member, home)| home.is_some_and(|node| node.verified.contains(&member.block)));
        let datanodes = |nodes: &[NodeId]| {
            Vec::from_iter(nodes.iter().filter_map(|&id| self.datanodes.get(id)))
        };
        let homeless = members.iter().zip(&homes.nodes).filter(|(_, home)| home.is_none());
        let mut coming: Vec<_> =
            homeless.flat_map(|(member, _)| datanodes(self.job_targets(member.block))).collect();
        let step = |(member, home): (&Holders, &Option<&Datanode>)| {
            if let Some(step) = member.unfinished_step(|_| is_whole) {
                return step;
            }
            let Some(home) = home else {
                let mut spare = member.spare();
                spare.retain(|node| homes.has_place_for(node, &coming));
                let step = member.replenish(member.expected.len() + 1, spare, random);
                coming.extend(datanodes(step.targets()));
                return step;
            };
            let mut away =
                member.damaged.iter().chain(&member.sound).filter(|node| node.peer != home.peer);
            match away.next() {
                _ if !has_surplus && member.trim.is_none() => Step::Settled,
                _ if !may_trim => Step::Wait,
                Some(surplus) if is_checked => Step::Decide(Some(surplus.peer.node)),
                // A surplus on a silent datanode is not worth a check yet.
                _ if members.iter().all(|one| one.sound.len() + one.damaged.len() == 1) => {
                    Step::Wait
                }
                _ => member.verify(&[home]).unwrap_or(Step::Wait),
            }
        };
        members.iter().zip(&homes.nodes).map(step).collect()
    }

    /// Whether it has no replica that is sound, and cannot be given one.
    pub(super) fn is_lost(&self, block: BlockId, liveness: Liveness) -> bool {
        self.sound_holders(block, liveness).next().is_none() && !self.can_rebuild(block, liveness)
    }

    /// The replicas that a member is to have when its stripe no longer protects it.
    fn replicas_alone(&self, block: BlockId) -> usize {
        self.blocks.get(&block).map_or(1, |row| *self.replicas_allowed(row.dataset).end())
    }

    /// A stripe that has lost too many members protects nothing, so the others get replicas. Those are
    /// trimmed again if it ever comes to be whole.
    fn steps_to_save_the_rest(&self, members: &[Holders], random: &mut Rng) -> Vec<Step> {
        let step = |member: &Holders| {
            let wanted =
                if self.has_files(member.block) { self.replicas_alone(member.block) } else { 1 };
            member.unfinished_step(|_| false).unwrap_or_else(|| {
                match member.expected.len() < wanted {
                    true => member.replenish(wanted, member.spare(), random),
                    false => Step::Wait,
                }
            })
        };
        members.iter().map(step).collect()
    }

    fn steps_to_dissolve(
        &self,
        row: &StripeRow,
        members: &[Holders],
        round: &Round,
        random: &mut Rng,
    ) -> Vec<Step> {
        let mut is_ready = true;
        let step = |member: &Holders| {
            let wanted = self.replicas_alone(member.block);
            let keepers = self.lasting(member.block, round.liveness);
            let pending = || {
                let expected = self.lasting(member.block, round.patience).len();
                if expected < wanted {
                    let uncounted = member.expected.len() - expected;
                    Some(member.replenish(wanted + uncounted, member.spare(), random))
                } else if keepers.len() < wanted || member.trim.is_some() {
                    Some(Step::Wait)
                } else {
                    member.verify(&keepers[..wanted])
                }
            };
            let step = self
                .has_files(member.block)
                .then(|| member.unfinished_step(|_| keepers.len() >= wanted).or_else(pending));
            is_ready &= step.as_ref().is_none_or(Option::is_none);
            step.flatten().unwrap_or(Step::Wait)
        };
        let mut steps: Vec<_> = members.iter().map(step).collect();
        if is_ready {
            steps[row.stripe.data().len()] = Step::Dissolve;
        }
        steps
    }
}
