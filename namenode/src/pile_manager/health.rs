//! Counting what is there against what should be: for each block, and for each dataset as a whole.

use std::collections::HashMap;

use phdfs_common::{
    ids::{BlockId, DatasetId},
    path::Label,
    wire::{
        Refusal,
        namenode::{BlockProblem, Health},
        stripes::Redundancy,
    },
};

use super::{Dataset, Liveness, PileManager, datanodes::Datanode, homes::Homes};
use crate::state::{Result, rows::StripeRow};

const MAX_PROBLEMS_LISTED: usize = 1000;

impl PileManager {
    fn check_exists(&self, only: Option<&Label>) -> Result<()> {
        match only.filter(|_| !self.datasets.values().any(|dataset| dataset.is_chosen_by(only))) {
            Some(name) => Err(Refusal::NotFound(format!("/{name}"))),
            None => Ok(()),
        }
    }

    /// The sound replicas that a block should have. A stripe that has outlived its dataset's code
    /// does not stand in for them.
    fn replicas_wanted(&self, block: BlockId, id: DatasetId, dataset: &Dataset) -> u8 {
        match self.stripe_of.contains_key(&block) && self.code(id).is_some() {
            true => 1,
            false => dataset.replication * u8::from(self.has_files(block)),
        }
    }

    pub(super) fn sound_holders(
        &self,
        block: BlockId,
        liveness: Liveness,
    ) -> impl Iterator<Item = &Datanode> {
        self.datanodes.live_holders(block, liveness).filter(move |node| !node.is_damaged(block))
    }

    pub fn check(&self, only: Option<&Label>, liveness: Liveness) -> Result<Health> {
        self.check_exists(only)?;
        let (mut health, mut lacking) = (Health::default(), Vec::new());
        for (&block, row) in &self.blocks {
            let dataset = self.datasets.get(&row.dataset).filter(|own| own.is_chosen_by(only));
            let Some(dataset) = dataset else { continue };
            health.blocks += 1;
            let wanted = self.replicas_wanted(block, row.dataset, dataset);
            let replicas = self.sound_holders(block, liveness).count() as u8;
            if replicas < wanted {
                let damaged = self.datanodes.live_holders(block, liveness).count() as u8 - replicas;
                let can_be_rebuilt = self.can_rebuild(block, liveness);
                let is_missing = replicas + damaged == 0
                    && self.has_files(block)
                    && !self.can_try_to_rebuild(block, liveness);
                *(if is_missing { &mut health.missing } else { &mut health.under_replicated }) += 1;
                lacking.push((replicas, can_be_rebuilt, damaged, block, &dataset.name, wanted));
            }
        }
        lacking.sort_unstable();
        lacking.truncate(MAX_PROBLEMS_LISTED);
        for (replicas, can_be_rebuilt, damaged, block, name, wanted) in lacking {
            let dataset = name.clone();
            health.problems.push(BlockProblem {
                block,
                dataset,
                replicas,
                damaged,
                wanted,
                can_be_rebuilt,
            });
        }
        Ok(health)
    }

    /// Of the datasets that have blocks or could have, in order of name.
    pub fn redundancy(&self, only: Option<&Label>, liveness: Liveness) -> Result<Vec<Redundancy>> {
        self.check_exists(only)?;
        let chosen = self
            .datasets
            .iter()
            .filter(|(_, own)| own.is_chosen_by(only) && !own.is_deleted && !own.has_source);
        let start = |(&id, dataset): (&DatasetId, &Dataset)| {
            let (replication, code) = (dataset.replication, self.code(id));
            let (dataset, failures_tolerated) = (dataset.name.clone(), Some(u8::MAX));
            (
                id,
                Redundancy {
                    dataset,
                    replication,
                    code,
                    data_bytes: 0,
                    disk_bytes: 0,
                    failures_tolerated,
                    blocks_to_encode: 0,
                },
            )
        };
        let mut all: HashMap<_, _> = chosen.map(start).collect();
        for (&block, row) in &self.blocks {
            let Some(total) = all.get_mut(&row.dataset) else { continue };
            let stripe = self.stripe(block);
            let is_parity =
                stripe.is_some_and(|row| row.stripe.member(block) >= Some(row.stripe.data().len()));
            total.data_bytes += if is_parity { 0 } else { row.data_bytes };
            let holders = self.datanodes.live_holders(block, liveness);
            let replicas = holders.filter(|node| !self.is_leaving(node)).count() as u64;
            total.disk_bytes += row.data_bytes * replicas;
            let tolerated = match self.stripes.get(&block) {
                Some(row) => self.tolerated_by(row, liveness),
                None if stripe.is_some() => Some(u8::MAX),
                None => self.spare_replicas(block, liveness),
            };
            total.failures_tolerated = total.failures_tolerated.min(tolerated);
            let encoding = self.encodings.get(&row.dataset);
            let is_loose = encoding.is_some_and(|own| own.awaits(block, stripe));
            let is_astray = stripe.is_some() && replicas != 1;
            total.blocks_to_encode += u64::from(is_loose || is_astray);
        }
        let mut all = Vec::from_iter(all.into_values());
        for total in all.iter_mut().filter(|total| total.failures_tolerated == Some(u8::MAX)) {
            total.failures_tolerated =
                Some(total.code.map_or(total.replication - 1, |code| code.parity));
        }
        all.sort_by(|a, b| a.dataset.cmp(&b.dataset));
        Ok(all)
    }

    fn spare_replicas(&self, block: BlockId, liveness: Liveness) -> Option<u8> {
        (self.sound_holders(block, liveness).count() as u8).checked_sub(1)
    }

    /// What its parity guarantees, or what the replicas that its data blocks still have do.
    fn tolerated_by(&self, StripeRow { stripe, .. }: &StripeRow, liveness: Liveness) -> Option<u8> {
        let holders = stripe.blocks().map(|block| self.sound_holders(block, liveness).collect());
        let (holders, needed): (Vec<Vec<_>>, _) = (holders.collect(), stripe.data().len());
        let can_decode = holders.iter().filter(|nodes| !nodes.is_empty()).count() >= needed;
        let by_parity =
            can_decode.then(|| Homes::on_any_racks(&holders).count().saturating_sub(needed) as u8);
        let with_files = stripe.blocks().filter(|&block| self.has_files(block));
        by_parity.max(with_files.map(|block| self.spare_replicas(block, liveness)).min().flatten())
    }
}
