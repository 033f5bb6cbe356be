//! The memory of piles that have been stored. Fresh memory costs more to fault in than to fill.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use phdfs_common::format::PileBuilder;

/// Each writer has its own, unless a gateway has its many short-lived ones share.
#[derive(Clone)]
pub struct SparePiles {
    piles: Arc<Mutex<Vec<Vec<u8>>>>,
    most: usize,
}

impl SparePiles {
    /// Keeps about `bytes` at most.
    pub fn new(bytes: usize) -> Self {
        Self { piles: Arc::default(), most: bytes.div_ceil(PileBuilder::CAPACITY) }
    }

    /// An empty buffer, which has no memory yet if none is spare.
    pub(super) fn take(&self) -> Vec<u8> {
        self.piles.lock().pop().unwrap_or_default()
    }

    pub(super) fn keep(&self, mut pile: Vec<u8>) {
        pile.clear();
        let mut piles = self.piles.lock();
        if piles.len() < self.most && pile.capacity() >= PileBuilder::CAPACITY {
            piles.push(pile);
        }
    }

    /// Keeps those of `piles` that nothing else holds.
    pub(super) fn keep_unshared(&self, piles: Vec<Bytes>) {
        piles
            .into_iter()
            .filter_map(|pile| pile.try_into_mut().ok())
            .for_each(|pile| self.keep(pile.into()));
    }

    /// Frees the memory, unless other writers share it.
    pub(super) fn release(&self) {
        if Arc::strong_count(&self.piles) == 1 {
            self.piles.lock().clear();
        }
    }
}
