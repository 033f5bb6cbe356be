//! Deciding which blocks make the next stripes, and which stripes to retire.
//!
//! A dataset with a code has its *loose* blocks, those in no stripe, grouped in order of size, so
//! that little parity is spent on padding. What is left over makes one short stripe.
//!
//! A stripe is never changed. One that has another code than its dataset, or a block with no files
//! left, or that could be merged with other short ones, is retired: its blocks get replicas, and are
//! loose again. Only a few are retired at a time, so that this needs little room.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use fastrand::Rng;
use phdfs_common::{
    ids::{BlockId, DatasetId},
    stored::Code,
    wire::{Refusal, stripes::StripePlan},
};

use super::{
    Liveness, PileManager,
    homes::{Homes, Racks},
    placement,
};
use crate::state::{Result, rows::StripeRow};

/// For each datanode: the most stripes that are being made, and the most that are being retired.
const STRIPES_PER_DATANODE: usize = 2;

/// What is left to do for a dataset that has a code or stripes.
#[derive(Default)]
pub(super) struct Encoding {
    pub code: Option<Code>,
    /// By size. There are none without a code.
    loose: BTreeSet<(u64, BlockId)>,
    /// Blocks that have just been written or emptied, and until when they are left alone. That time is
    /// set in the next round.
    settling: HashMap<BlockId, Option<Instant>>,
    /// Blocks that a worker has just been given, so that a job which fails is not tried again at once.
    retry_at: HashMap<BlockId, Instant>,
    /// The code has been set, and the blocks of that time are not all encoded. Those left over do not
    /// wait for later ones to fill their stripe.
    is_urgent: bool,
    /// The stripes that are to be retired or are retiring.
    outdated: BTreeSet<BlockId>,
    /// The others that lack data blocks, each with the number that it has.
    short: HashMap<BlockId, usize>,
}

impl Encoding {
    /// The short stripes, if their blocks would fit in fewer.
    fn mergeable(&self) -> impl Iterator<Item = BlockId> {
        let blocks: usize = self.short.values().sum();
        let would_save =
            self.code.is_some_and(|code| blocks.div_ceil(code.data.into()) < self.short.len());
        self.short.keys().copied().filter(move |_| would_save)
    }

    fn is_settling(&self, row: &StripeRow) -> bool {
        !row.is_retiring && row.stripe.blocks().any(|block| self.settling.contains_key(&block))
    }

    /// Whether the block is due to be encoded or, if it is in a stripe, regrouped.
    pub fn awaits(&self, block: BlockId, stripe: Option<&StripeRow>) -> bool {
        let Some(row) = stripe else {
            return self.code.is_some() && !self.settling.contains_key(&block);
        };
        let id = row.stripe.id();
        let is_mergeable = self.short.contains_key(&id) && self.mergeable().next().is_some();
        (self.outdated.contains(&id) || is_mergeable) && !self.is_settling(row)
    }

    fn advance(&mut self, now: Instant, settle: Duration) {
        self.settling.retain(|_, until| now < *until.get_or_insert(now + settle));
        self.retry_at.retain(|_, at| now < *at);
        self.is_urgent &= !self.outdated.is_empty()
            || self.mergeable().next().is_some()
            || self.loose.iter().any(|(_, block)| !self.settling.contains_key(block));
    }
}

/// What [`PileManager::plan_encoding`] decides.
#[derive(Default)]
pub(crate) struct EncodingPlan {
    pub new: Vec<StripePlan>,
    pub to_retire: Vec<BlockId>,
}

impl PileManager {
    /// Setting a code, even the same again, makes all present blocks due at once.
    pub(super) fn mirror_code(&mut self, dataset: DatasetId, code: Option<Code>) {
        self.encodings.insert(dataset, Encoding { code, is_urgent: true, ..Encoding::default() });
        let blocks = self.blocks.iter().filter(|(_, row)| row.dataset == dataset);
        for block in blocks.map(|(&block, _)| block).collect::<Vec<_>>() {
            self.datanodes.unsettled.extend(self.stripe(block).is_none().then_some(block));
            match self.stripes.get(&block).cloned() {
                Some(row) => self.review_stripe(&row),
                None => self.review_block(block),
            }
        }
    }

    /// Notes that a block was written, or that its last pile was freed while it is in a stripe.
    pub(super) fn note_news(&mut self, block: BlockId, dataset: DatasetId) {
        if let Some(row) = self.stripe(block).cloned() {
            self.review_stripe(&row);
        }
        self.review_block(block);
        if let Some(encoding) = self.encodings.get_mut(&dataset).filter(|own| own.code.is_some()) {
            encoding.settling.insert(block, None);
        }
    }

    pub(super) fn forget_loose(&mut self, block: BlockId, dataset: DatasetId, bytes: u64) {
        self.encodings.get_mut(&dataset).map(|encoding| encoding.loose.remove(&(bytes, block)));
    }

    fn review_block(&mut self, block: BlockId) {
        let Some(row) = self.blocks.get(&block) else { return };
        let Some(encoding) = self.encodings.get_mut(&row.dataset) else { return };
        if encoding.code.is_some() && !self.stripe_of.contains_key(&block) && !row.piles.is_empty()
        {
            encoding.loose.insert((row.data_bytes, block));
        } else if encoding.loose.remove(&(row.data_bytes, block)) || row.piles.is_empty() {
            encoding.settling.remove(&block);
        }
    }

    /// Notes what is to become of a stripe that has come, changed or gone.
    pub(super) fn review_stripe(&mut self, StripeRow { dataset, stripe, is_retiring }: &StripeRow) {
        let (id, data) = (stripe.id(), stripe.data());
        let is_full_of_files = data.iter().all(|shard| self.has_files(shard.block));
        let encoding = self.encodings.entry(*dataset).or_default();
        encoding.outdated.remove(&id);
        encoding.short.remove(&id);
        if self.stripes.contains_key(&id) {
            if *is_retiring || !is_full_of_files || encoding.code != Some(stripe.code) {
                encoding.outdated.insert(id);
            } else if data.len() < stripe.code.data.into() {
                encoding.short.insert(id, data.len());
            }
        }
        let emptied =
            |block| data.iter().any(|shard| shard.block == block) && !self.has_files(block);
        let blocks: Vec<_> = stripe.blocks().filter(|&block| !emptied(block)).collect();
        blocks.into_iter().for_each(|block| self.review_block(block));
    }

    pub(super) fn code(&self, dataset: DatasetId) -> Option<Code> {
        self.encodings.get(&dataset)?.code
    }

    /// The replicas of a block in no stripe. One that is between stripes has enough to be as safe as
    /// it was, even if its dataset asks for fewer.
    pub(super) fn replicas_allowed(&self, dataset: DatasetId) -> RangeInclusive<usize> {
        let replication = self.datasets.get(&dataset).map_or(1, |dataset| dataset.replication);
        let as_safe = self.code(dataset).map_or(0, |code| code.parity + 1);
        replication.into()..=replication.max(as_safe).into()
    }

    pub fn check_code(&self, code: Code, liveness: Liveness) -> Result<()> {
        match self.staying(liveness).count() {
            usable if usable < code.width() => {
                Err(Refusal::TooFewForCode { code, usable: usable as u64 })
            }
            _ => Ok(()),
        }
    }

    /// `under_way` are the stripes that workers have been asked for. A block is left alone for
    /// `settle` after it was written or emptied.
    pub fn plan_encoding(
        &mut self,
        liveness: Liveness,
        settle: Duration,
        under_way: &[StripePlan],
        random: &mut Rng,
    ) -> EncodingPlan {
        self.encodings.values_mut().for_each(|encoding| encoding.advance(liveness.now, settle));
        let busy: HashSet<_> =
            under_way.iter().flat_map(|plan| &plan.data).map(|at| at.0).collect();
        let (racks, mut plan) = (self.staying(liveness).collect(), EncodingPlan::default());
        let most = STRIPES_PER_DATANODE * self.staying(liveness).count();
        for (&id, encoding) in &self.encodings {
            if self.datasets.get(&id).is_none_or(|dataset| dataset.is_deleted) {
                continue;
            }
            let retiring = self.plan_retirements(encoding, most, liveness, &mut plan.to_retire);
            let Some(code) = encoding.code else { continue };
            let is_settling = |block: &BlockId| encoding.settling.contains_key(block);
            let is_due = |block: &BlockId| {
                !busy.contains(block)
                    && !encoding.retry_at.contains_key(block)
                    && !is_settling(block)
            };
            let loose = encoding.loose.iter().rev().map(|&(_, block)| block);
            let room =
                most.saturating_sub(under_way.len() + plan.new.len()) * usize::from(code.data);
            let is_readable = |&block: &BlockId| !self.lasting(block, liveness).is_empty();
            let due: Vec<_> = loose.clone().filter(is_due).filter(is_readable).take(room).collect();
            let is_last = || {
                retiring == 0
                    && loose
                        .clone()
                        .all(|block| is_due(&block) || (encoding.is_urgent && is_settling(&block)))
            };
            for data in due.chunks(code.data.into()) {
                if data.len() == usize::from(code.data) || is_last() {
                    plan.new.extend(self.plan_stripe(id, code, data, &racks, liveness, random));
                }
            }
        }
        for new in &plan.new {
            let again_at = new.data.iter().map(|at| (at.0, liveness.now + liveness.dead_after));
            self.encodings.entry(new.dataset).or_default().retry_at.extend(again_at);
        }
        plan
    }

    /// Adds stripes to `chosen`, and counts those of the dataset whose blocks will soon be loose.
    fn plan_retirements(
        &self,
        encoding: &Encoding,
        most: usize,
        liveness: Liveness,
        chosen: &mut Vec<BlockId>,
    ) -> usize {
        let data = encoding.code.map_or(1, |code| code.data.into());
        let backlog = encoding.loose.len().saturating_sub(encoding.settling.len()) / data;
        let is_stuck = |row: &StripeRow| {
            row.stripe.blocks().any(|block| self.has_files(block) && self.is_lost(block, liveness))
        };
        let mut count = 0;
        for id in encoding.outdated.iter().copied().chain(encoding.mergeable()) {
            let Some(row) = self.stripes.get(&id) else { continue };
            if encoding.is_settling(row) {
                continue;
            }
            count += usize::from(!is_stuck(row));
            if count + backlog > most {
                break;
            }
            chosen.extend((!row.is_retiring).then_some(id));
        }
        count
    }

    fn plan_stripe(
        &self,
        dataset: DatasetId,
        code: Code,
        data: &[BlockId],
        racks: &Racks,
        liveness: Liveness,
        random: &mut Rng,
    ) -> Option<StripePlan> {
        let mut holders: Vec<_> = data.iter().map(|&block| self.lasting(block, liveness)).collect();
        holders.resize(data.len() + usize::from(code.parity), Vec::new());
        let homes = Homes::spread(&holders, racks);
        let spare = self.staying(liveness).filter(|node| homes.has_place_for(node, &[]));
        let used = homes.nodes.iter().flatten().map(|node| node.rack.as_str()).collect();
        // The data blocks that have no home need a place too.
        let lacking = holders.len() - homes.count();
        let mut parity = placement::choose(spare.collect(), used, lacking, random);
        (parity.len() == lacking).then(|| parity.truncate(code.parity.into()))?;
        let source = |member: usize| homes.nodes[member].unwrap_or(holders[member][0]).peer.clone();
        let data =
            data.iter().enumerate().map(|(member, &block)| (block, source(member))).collect();
        let dataset_name = self.datasets.get(&dataset)?.name.clone();
        Some(StripePlan { dataset, dataset_name, code, data, parity })
    }
}
