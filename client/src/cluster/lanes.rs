//! Connections for bulk transfers, each on a lane.
//!
//! They decrypt and check while the reader's own threads are busy with what has arrived.

use std::{io, sync::Arc};

use parking_lot::Mutex;
use phdfs_common::transport::{Dialer, Lane, cores};
use tokio::runtime::Handle;

use super::datanodes::LARGE_IN_FLIGHT;

/// The dialer comes first, so that it hangs up while its lane still runs.
type Started = (Arc<Dialer>, Lane);

/// Dialers on threads of their own, which are started when first needed.
pub(crate) struct Lanes {
    model: Arc<Dialer>,
    lanes: Vec<Mutex<Option<Started>>>,
}

impl Lanes {
    pub fn count(&self) -> usize {
        self.lanes.len()
    }

    /// The runtimes of those that have been started.
    pub fn runtimes(&self) -> Vec<Handle> {
        self.lanes.iter().filter_map(|slot| Some(slot.lock().as_ref()?.1.runtime.clone())).collect()
    }

    /// Dialers with the certificate of `model`.
    pub fn like(model: Arc<Dialer>) -> Self {
        // Each gets an equal share of a datanode's turns.
        let count =
            (1..=cores()).rfind(|&count| LARGE_IN_FLIGHT.is_multiple_of(count)).unwrap_or(1);
        let lanes = (0..count).map(|_| Mutex::default()).collect();
        Self { model, lanes }
    }

    /// A lane's dialer, and the runtime that must run whatever uses it.
    pub fn get(&self, number: usize) -> io::Result<(Arc<Dialer>, Handle)> {
        let mut slot = self.lanes[number].lock();
        let (dialer, lane) = match &mut *slot {
            Some(started) => started,
            none => none.insert((self.model.another().into(), Lane::start()?)),
        };
        Ok((dialer.clone(), lane.runtime.clone()))
    }
}
