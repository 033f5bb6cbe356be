//! Counting the changes that this client makes, so that it never trusts a path from before one.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use phdfs_common::{checksum::crc32c, path::Label};

/// Datasets share this many counters. Sharing one costs only a needless lookup.
const COUNTERS: usize = 64;

pub(crate) struct OwnChanges([AtomicU64; COUNTERS]);

/// Counts a change when it is dropped.
pub(crate) struct ChangeGuard<'a>(&'a AtomicU64);

impl OwnChanges {
    pub fn new() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }

    fn counter(&self, dataset: &Label) -> &AtomicU64 {
        &self.0[crc32c(dataset.as_str().as_bytes()) as usize % COUNTERS]
    }

    pub fn count(&self, dataset: &Label) -> u64 {
        self.counter(dataset).load(SeqCst)
    }

    pub fn count_on_drop(&self, dataset: &Label) -> ChangeGuard<'_> {
        ChangeGuard(self.counter(dataset))
    }
}

impl Drop for ChangeGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}
