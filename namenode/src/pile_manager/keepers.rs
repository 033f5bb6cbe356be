//! Choosing the datanodes that keep a dataset's manifests, and telling readers when its piles have
//! moved.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

use phdfs_common::{
    ids::DatasetId,
    stored::Version,
    wire::{
        heartbeat::{BlockEvent, Heartbeat},
        manifest::Keepers,
    },
};

use super::{Liveness, PileManager};

/// A dataset with fewer files and piles than this costs the namenode only a call or two to list.
const MIN_KEPT_ROWS: u64 = 4096;
const FILES_PER_KEEPER: u64 = 2_000_000;
const MAX_KEEPERS: usize = 64;
/// While replicas keep moving, a new placement is announced once in this time for each pile. That
/// is about twenty times what locating one costs.
const SETTLE_PER_PILE: Duration = Duration::from_micros(20);

#[derive(Default)]
pub(super) struct Placement {
    /// How often a replica or a stripe has come or gone.
    moves: u64,
    announced: Option<(u64, Instant)>,
}

/// The same on all namenodes of one release.
pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl PileManager {
    pub fn note_moves(&mut self, heartbeat: &Heartbeat) {
        for (block, event) in &heartbeat.events {
            if matches!(event, BlockEvent::Added | BlockEvent::Removed)
                && let Some(row) = self.blocks.get(block)
            {
                self.note_move(row.dataset);
            }
        }
    }

    pub(super) fn note_move(&mut self, dataset: DatasetId) {
        if let Some(dataset) = self.datasets.get_mut(&dataset) {
            dataset.placement.moves += 1;
        }
    }

    /// All but the dataset's slot. When a datanode comes or goes, the others keep their order.
    pub fn keepers(&mut self, id: DatasetId, liveness: Liveness) -> Option<Keepers> {
        let dataset = self.datasets.get_mut(&id)?;
        let (space, placement) = (dataset.space, &mut dataset.placement);
        let mut live: Vec<_> = self.datanodes.live(liveness).collect();
        let settle = SETTLE_PER_PILE.saturating_mul(space.piles.try_into().unwrap_or(u32::MAX));
        placement.announced.take_if(|(_, at)| *at + settle <= liveness.now);
        let (placement, _) = *placement.announced.get_or_insert_with(|| {
            // A datanode starts another session with each namenode, and after either restarts.
            let sessions: Vec<_> = live.iter().map(|node| node.session).collect();
            (digest((placement.moves, sessions)), liveness.now)
        });
        live.retain(|node| !node.is_stopping && space.files + space.piles >= MIN_KEPT_ROWS);
        live.sort_by_cached_key(|node| digest((id, node.peer.node)));
        live.truncate(
            ((space.files / FILES_PER_KEEPER) as usize).clamp(Keepers::WHOLE, MAX_KEEPERS),
        );
        let nodes = live.into_iter().map(|node| node.peer.clone()).collect();
        Some(Keepers { nodes, is_large: space.files >= FILES_PER_KEEPER, placement, slot: None })
    }

    /// The current version of each dataset that has at least so many files, with their number.
    pub fn versions_of_at_least(&self, files: u64) -> Vec<(Version, u64)> {
        let large = self.datasets.values().filter(|d| !d.is_deleted && d.space.files >= files);
        large.map(|dataset| (dataset.current.clone(), dataset.space.files)).collect()
    }
}
