//! The leader's part in slots: telling workers what to keep, and readers where to ask.
//!
//! It never learns which piles are cached. Workers and readers each work out a pile's datanode from
//! its id, so a new leader has nothing to rebuild but the progress that workers report.

use std::collections::{HashMap, HashSet};

use phdfs_common::{
    ids::{DatasetId, NodeId, PileId},
    stored::NO_BLOCK,
    wire::{
        namenode::BlockLocation,
        slots::{Accelerators, Duties, KeepSlots, SlotReport, SlotRoute},
    },
};

use crate::{
    pile_manager::{Liveness, SharedPileManager},
    service::Service,
    state::{Result, View, keys, rows::PileRow, slots},
};

/// The latest from each worker.
pub(crate) type Reports = HashMap<NodeId, HashMap<DatasetId, SlotReport>>;

/// Where readers ask for a dataset's piles, if it has a slot or an outside source.
pub(crate) fn slot_route(
    view: &dyn View,
    manager: &SharedPileManager,
    dataset: DatasetId,
    liveness: Liveness,
) -> Result<Option<SlotRoute>> {
    let route = slots::route(view, dataset)?;
    Ok(route.map(|(slot, nodes)| SlotRoute {
        slot,
        nodes: manager.lock().live_peers(&nodes, liveness),
    }))
}

impl Service {
    pub async fn keep_slots(&self, KeepSlots { node, reports }: KeepSlots) -> Result<Duties> {
        self.consensus.catch_up().await?;
        self.piles.lock().slot_reports.insert(node, reports.into_iter().collect());
        let all = self.read(slots::statuses).await?.into_iter();
        let own = all.filter(|slot| !slot.record.is_stopped && slot.duty.nodes.contains(&node));
        let mut slots: Vec<_> = own.map(|slot| slot.duty).collect();
        for duty in &mut slots {
            if let Some(source) = duty.source.as_mut().filter(|source| source.due.is_some()) {
                let live = self.piles.lock().live_peers(&duty.nodes, self.liveness());
                source.is_lister = live.first().is_some_and(|first| first.node == node);
            }
        }
        Ok(Duties { next_in_ms: self.config.timing.heartbeat.as_millis() as u64, slots })
    }

    pub async fn list_slots(&self) -> Result<Accelerators> {
        self.consensus.catch_up().await?;
        let state = self.read(|view| Ok((slots::accelerators(view)?, slots::statuses(view)?)));
        let (accelerators, mut slots) = state.await?;
        let (manager, liveness) = (self.piles.lock(), self.liveness());
        let live: HashSet<_> = manager.datanodes.live(liveness).map(|n| n.peer.node).collect();
        for slot in slots.iter_mut().filter(|slot| !slot.record.is_stopped) {
            for node in slot.duty.nodes.iter().filter(|node| live.contains(node)) {
                let reports = manager.slot_reports.get(node);
                let report = reports.and_then(|reports| reports.get(&slot.duty.dataset));
                slot.reports.extend(report.map(|report| (*node, report.clone())));
            }
        }
        // Just after a start, a datanode that has not reported yet is not called down.
        let is_down = |node: &NodeId| !live.contains(node) && self.has_heard_all();
        let members = accelerators.iter().flat_map(|accelerator| &accelerator.nodes);
        let down = members.map(|(node, _)| *node).filter(is_down).collect();
        Ok(Accelerators { accelerators, slots, down })
    }

    /// Adds to `blocks` the ways through slots, and the piles of `asked` that no block holds.
    pub async fn add_routes(
        &self,
        asked: Vec<PileId>,
        mut blocks: Vec<BlockLocation>,
    ) -> Result<Vec<BlockLocation>> {
        let (manager, liveness) = (self.piles.clone(), self.liveness());
        self.read(move |view| {
            let pile = |id: PileId| view.get::<PileRow>(&keys::pile(id));
            let stored: HashSet<_> = blocks.iter().flat_map(|block| &block.piles).collect();
            let mut outside = HashMap::<DatasetId, Vec<PileId>>::new();
            for &id in asked.iter().filter(|id| !stored.contains(id)) {
                if let Some(row) = pile(id)?.filter(|row| row.block == NO_BLOCK) {
                    outside.entry(row.dataset).or_default().push(id);
                }
            }
            let mut routes = HashMap::new();
            let mut route = |dataset| -> Result<Option<SlotRoute>> {
                if let Some(known) = routes.get(&dataset) {
                    return Ok(Option::clone(known));
                }
                let found = slot_route(view, &manager, dataset, liveness)?;
                Ok(routes.entry(dataset).or_insert(found).clone())
            };
            for block in &mut blocks {
                if let Some(row) = block.piles.first().map(|&id| pile(id)).transpose()?.flatten() {
                    block.slot = route(row.dataset)?;
                }
            }
            for (dataset, piles) in outside {
                let (replicas, slot) = (Vec::new(), route(dataset)?);
                blocks.push(BlockLocation { block: NO_BLOCK, piles, replicas, slot, stripe: None });
            }
            Ok(blocks)
        })
        .await
    }
}
