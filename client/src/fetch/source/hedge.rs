//! When a request has taken so long that another replica should be asked as well.
//!
//! The measure is how long replies usually take, so a cluster that is slow all over, by cold disks
//! or a full link, is not given twice the load.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

const SHORTEST_DELAY: Duration = Duration::from_millis(500);
const TIMES_USUAL: u32 = 8;
/// Each reply moves the usual time by this fraction of its difference from it.
const SMOOTHING: u64 = 16;

#[derive(Default)]
pub(super) struct Pace {
    usual_micros: AtomicU64,
}

impl Pace {
    /// Updates that race may be lost, which an average can bear.
    pub fn note(&self, took: Duration) {
        let usual = self.usual_micros.load(Relaxed);
        let usual = (usual * (SMOOTHING - 1) + took.as_micros() as u64) / SMOOTHING;
        self.usual_micros.store(usual, Relaxed);
    }

    pub fn hedge_after(&self) -> Duration {
        (Duration::from_micros(self.usual_micros.load(Relaxed)) * TIMES_USUAL).max(SHORTEST_DELAY)
    }
}
