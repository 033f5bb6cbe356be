//! Finding the datasets that are worth compacting. It reads piles and blocks, never files.
//!
//! The leader scans once in `compact_after`. A dataset is examined when it has changed and
//! then been still for a whole interval, so that a compaction does not chase a writer, and now and
//! then in any case.

use std::collections::HashMap;

use phdfs_common::{
    ids::DatasetId,
    limits::{BLOCK_DATA_BYTES, BLOCK_ENTRIES, TINY_BLOCKS_PER_BLOCK},
    path::Label,
};

use crate::state::{
    Result, View, decode, keys,
    rows::{BlockRow, DatasetRow, History, Hold, PileRow},
};

/// Fewer tiny blocks than these cost readers little, and are not worth a new version.
const TINY_BLOCKS_TO_MERGE: u64 = 16;
/// The most scans that a dataset which keeps changing waits for its examination.
const MAX_SCANS_WHILE_CHANGING: u32 = 6;
/// The scans after which an unchanged dataset is examined again, in case a compaction failed.
const SCANS_BEFORE_RETRY: u32 = 36;

/// A dataset's version, its number of holds, and the first version that undo keeps. Space can be won
/// only after one has changed.
type Revision = (u64, usize, Option<u64>);

#[derive(Clone, Copy, Default)]
struct Watch {
    seen: Option<Revision>,
    examined: Option<Revision>,
    scans_since: u32,
}

impl Watch {
    fn is_due(&mut self, revision: Revision) -> bool {
        self.scans_since += 1;
        let is_still = self.seen.replace(revision) == Some(revision);
        let is_due = match self.examined == Some(revision) {
            true => self.scans_since >= SCANS_BEFORE_RETRY,
            false => is_still || self.scans_since >= MAX_SCANS_WHILE_CHANGING,
        };
        if is_due {
            (self.examined, self.scans_since) = (Some(revision), 0);
        }
        is_due
    }
}

#[derive(Default)]
pub(crate) struct WasteScanner(HashMap<DatasetId, Watch>);

impl WasteScanner {
    /// Gives the datasets to compact.
    pub fn scan(&mut self, view: &dyn View) -> Result<Vec<Label>> {
        let earlier = std::mem::take(&mut self.0);
        let mut due = HashMap::new();
        for dataset in view.values::<DatasetRow>(&[keys::DATASETS])? {
            let kept_from = History::of(view, &dataset)?.kept_from();
            let DatasetRow { record, is_deleted, .. } = dataset;
            let id = record.current.dataset;
            if is_deleted {
                continue;
            }
            let holds = view.values::<Hold>(&keys::key(keys::HOLDS, &[id.0]))?.len();
            let watch = self.0.entry(id).or_insert(earlier.get(&id).copied().unwrap_or_default());
            if watch.is_due((record.current.number, holds, kept_from)) {
                due.insert(id, (record.name, Waste::default()));
            }
        }
        if !due.is_empty() {
            view.scan(&[keys::BLOCKS], &[], &mut |_, value| {
                let block: BlockRow = decode(value)?;
                if let Some((_, waste)) = due.get_mut(&block.dataset) {
                    waste.add(view, &block)?;
                }
                Ok(true)
            })?;
        }
        due.retain(|_, (_, waste)| waste.dead > 0 || waste.tiny >= TINY_BLOCKS_TO_MERGE);
        Ok(due.into_values().map(|(name, _)| name).collect())
    }
}

/// Blocks that a compaction would empty.
#[derive(Default)]
struct Waste {
    dead: u64,
    tiny: u64,
}

impl Waste {
    fn add(&mut self, view: &dyn View, block: &BlockRow) -> Result<()> {
        let (mut files, mut starts, mut live_bytes, mut is_held) = (0, 0, 0, false);
        for &pile in &block.piles {
            let pile: PileRow = view.require(&keys::pile(pile))?;
            files += u64::from(pile.live_refs);
            starts += u64::from(pile.live_files);
            live_bytes += u64::from(pile.live_bytes);
            is_held |= pile.history_refs > 0;
        }
        // Copying out of a block that a snapshot or pin keeps would only take more space.
        if files > 0 && !is_held {
            self.dead += u64::from(live_bytes * 2 < block.data_bytes);
            self.tiny += u64::from(
                // A block in which no file starts goes with the large file that it is a part of.
                starts > 0
                    && live_bytes * TINY_BLOCKS_PER_BLOCK < BLOCK_DATA_BYTES
                    && files * TINY_BLOCKS_PER_BLOCK < BLOCK_ENTRIES as u64,
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn examinations(versions: impl Iterator<Item = u64>) -> Vec<usize> {
        let mut watch = Watch::default();
        versions
            .enumerate()
            .filter(|&(_, v)| watch.is_due((v, 0, None)))
            .map(|(look, _)| look)
            .collect()
    }

    #[test]
    fn a_dataset_is_examined_once_it_rests_and_now_and_then_if_it_never_does() {
        assert_eq!(examinations([1, 2, 2, 2, 3, 3].into_iter()), [2, 5]);
        assert_eq!(examinations(0..13), [5, 11]);
        assert_eq!(examinations(std::iter::repeat_n(1, 40)), [1, 37]);
    }
}
