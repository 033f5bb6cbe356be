//! Connections for bulk transfers, each on a lane.
//!
//! They are apart from a dialer's own, so a small request never queues behind megabytes, and
//! passes to no other thread on its way.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::{
    Credentials, Dialer,
    lane::{self, Lane},
};

const MAX_LANES: usize = 4;

/// The dialer comes first, so that it hangs up while its lane still runs.
type Started = (Arc<Dialer>, Lane);

/// Dialers on threads of their own, which are started when first needed.
pub struct BulkDialers {
    credentials: Credentials,
    lanes: Vec<Mutex<Option<Started>>>,
    turn: AtomicUsize,
}

impl BulkDialers {
    /// How many there are on this machine. Half of the cores are left to whoever takes the bytes.
    pub fn count() -> usize {
        (lane::cores() / 2).clamp(1, MAX_LANES)
    }

    /// The runtimes of those that have been started.
    pub fn runtimes(&self) -> Vec<Handle> {
        self.lanes.iter().filter_map(|slot| Some(slot.lock().as_ref()?.1.runtime.clone())).collect()
    }

    /// Dialers with the certificate of `model`.
    pub fn like(model: &Dialer) -> Self {
        let lanes = (0..Self::count()).map(|_| Mutex::default()).collect();
        Self { credentials: model.credentials().clone(), lanes, turn: AtomicUsize::new(0) }
    }

    /// The next dialer in turn, and the runtime that must run whatever uses it.
    pub fn next(&self) -> io::Result<(Arc<Dialer>, Handle)> {
        let mut slot = self.lanes[self.turn.fetch_add(1, Relaxed) % self.lanes.len()].lock();
        let (dialer, lane) = match &mut *slot {
            Some(started) => started,
            none => none.insert((Dialer::new(self.credentials.clone()).into(), Lane::start()?)),
        };
        Ok((dialer.clone(), lane.runtime.clone()))
    }
}
