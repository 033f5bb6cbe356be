//! What a reader knows of each datanode: whether to trust it, and how much it has been asked for.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use phdfs_common::{
    ids::NodeId,
    transport::{Dialer, Role},
    wire::Peer,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Large requests in flight to one datanode. They start in the order they were made, so a
/// prefetcher's first window finishes first.
const REQUESTS_IN_FLIGHT: usize = 6;
const PROBE_EVERY: Duration = Duration::from_secs(2);
/// A slow datanode answers probes, so it is simply left alone for this long.
const SHUN_SLOW_FOR: Duration = Duration::from_secs(10);
const MAX_PROBES: usize = 300;

pub(crate) struct Datanodes {
    dialer: Arc<Dialer>,
    known: Mutex<HashMap<NodeId, Datanode>>,
}

struct Datanode {
    turns: Arc<Semaphore>,
    /// It failed to answer, and is the last choice until a probe reaches it.
    is_suspect: bool,
}

impl Default for Datanode {
    fn default() -> Self {
        Self { turns: Arc::new(Semaphore::new(REQUESTS_IN_FLIGHT)), is_suspect: false }
    }
}

impl Datanodes {
    pub fn new(dialer: Arc<Dialer>) -> Arc<Self> {
        Arc::new(Self { dialer, known: Mutex::default() })
    }

    /// Waits until `node` may be sent another large request.
    pub async fn turn(&self, node: NodeId) -> Option<OwnedSemaphorePermit> {
        let turns = self.known.lock().entry(node).or_default().turns.clone();
        turns.acquire_owned().await.ok()
    }

    pub fn is_suspect(&self, node: NodeId) -> bool {
        self.known.lock().get(&node).is_some_and(|node| node.is_suspect)
    }

    pub fn failed(self: &Arc<Self>, peer: &Peer) {
        self.suspect(peer, PROBE_EVERY);
    }

    pub fn was_slow(self: &Arc<Self>, peer: &Peer) {
        self.suspect(peer, SHUN_SLOW_FOR);
    }

    fn set_suspect(&self, node: NodeId, is_suspect: bool) -> bool {
        std::mem::replace(&mut self.known.lock().entry(node).or_default().is_suspect, is_suspect)
    }

    fn suspect(self: &Arc<Self>, peer: &Peer, at_least: Duration) {
        if !self.set_suspect(peer.node, true) {
            tokio::spawn(probe(Arc::downgrade(self), peer.clone(), at_least));
        }
    }
}

/// Finds out when a suspect is back, so that no reader has to wait to learn it.
async fn probe(all: Weak<Datanodes>, peer: Peer, first_pause: Duration) {
    for probe in 1..=MAX_PROBES {
        tokio::time::sleep(if probe == 1 { first_pause } else { PROBE_EVERY }).await;
        let Some(all) = all.upgrade() else { return };
        if all.dialer.reach(Role::Datanode, &peer.address).await.is_ok() || probe == MAX_PROBES {
            all.set_suspect(peer.node, false);
            return;
        }
    }
}
