//! What a reader knows of each datanode: whether to trust it, and how much it has been asked for.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use phdfs_common::{
    ids::{BlockId, NodeId, PileId},
    transport::{Dialer, Role},
    wire::{Peer, slots::SlotOf},
};
use tokio::sync::oneshot;

use super::turns::{Turn, Turns};

/// The requests in flight to one datanode, each on a connection. Small ones have turns of their own.
pub(super) const LARGE_IN_FLIGHT: usize = 4;
const SMALL_IN_FLIGHT: usize = 16;
/// A request this small does not queue behind prefetching.
pub(crate) const SMALL_REQUEST_BYTES: usize = 256 << 10;
/// A reader stays with the replica that all readers prefer, unless it has this much more waiting
/// for that one than for another, and a quarter more too.
const SPARE_BACKLOG_BYTES: usize = 4 << 20;
const PROBE_EVERY: Duration = Duration::from_secs(2);
/// A slow datanode answers probes, so it is simply left alone for this long.
const SHUN_SLOW_FOR: Duration = Duration::from_secs(10);
const MAX_PROBES: usize = 300;

pub(crate) struct Datanodes {
    dialer: Arc<Dialer>,
    /// The client has this many.
    lanes: usize,
    known: Mutex<HashMap<NodeId, Arc<Datanode>>>,
    /// When one last failed that had answered, or that had never failed.
    suspected_at: Mutex<Option<Instant>>,
}

type Upcoming = Vec<(BlockId, PileId)>;

pub(crate) struct Datanode {
    /// Each lane has its own. Shared, they would all end up on one whose thread is waiting for a core.
    large_turns: Vec<Arc<Turns>>,
    small_turns: Arc<Turns>,
    /// It failed to answer, and is the last choice until a probe reaches it.
    is_suspect: AtomicBool,
    /// It has served a read since it last failed.
    pub has_answered: AtomicBool,
    /// What requests that have been made, sent or not, still have to bring.
    backlog_bytes: AtomicUsize,
    /// Piles that it has not been told of yet, by slot. The next request takes them along.
    upcoming: Mutex<HashMap<Option<SlotOf>, Upcoming>>,
}

/// Counts towards a datanode's backlog until it is dropped.
pub(crate) struct Backlog {
    pub datanode: Arc<Datanode>,
    bytes: usize,
}

impl Backlog {
    pub fn new(datanode: Arc<Datanode>) -> Self {
        Self { datanode, bytes: 0 }
    }

    pub fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.datanode.backlog_bytes.fetch_add(bytes, Relaxed);
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.datanode.backlog_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Datanode {
    pub fn new(lanes: usize) -> Arc<Self> {
        let share = |_| Turns::new(LARGE_IN_FLIGHT / lanes);
        let (large_turns, small_turns) =
            ((0..lanes).map(share).collect(), Turns::new(SMALL_IN_FLIGHT));
        let (is_suspect, has_answered, backlog_bytes, upcoming) = Default::default();
        Arc::new(Self {
            large_turns,
            small_turns,
            is_suspect,
            has_answered,
            backlog_bytes,
            upcoming,
        })
    }

    /// The lane with the shortest line for a large request. Requests that come one at a time all get
    /// the same, and so share one connection.
    pub fn next_lane(&self, node: NodeId) -> usize {
        let count = self.large_turns.len();
        let lanes = (0..count).map(|nth| (usize::from(node.0 as u16) + nth) % count);
        lanes.min_by_key(|&lane| self.large_turns[lane].shortfall()).unwrap_or(0)
    }

    /// Waits until it may be sent another request of the fetch with this number: a large one on
    /// `lane`, or else a small one.
    pub fn turn(&self, lane: Option<usize>, fetch: u64) -> oneshot::Receiver<Turn> {
        lane.map_or(&self.small_turns, |lane| &self.large_turns[lane]).take(fetch)
    }

    /// Whether a small request may run in its caller's future. A caller may stop polling that, so
    /// half of the turns are kept for requests on tasks of their own, which always move.
    pub fn has_spare_turns(&self) -> bool {
        self.small_turns.free() > SMALL_IN_FLIGHT / 2
    }

    pub fn is_suspect(&self) -> bool {
        self.is_suspect.load(Relaxed)
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog_bytes.load(Relaxed)
    }

    pub fn is_much_busier_than(&self, other: &Self) -> bool {
        self.backlog_bytes() > other.backlog_bytes() / 4 * 5 + SPARE_BACKLOG_BYTES
    }

    pub fn add_upcoming(&self, slot: Option<SlotOf>, pile: (BlockId, PileId)) {
        self.upcoming.lock().entry(slot).or_default().push(pile);
    }

    pub fn take_upcoming(&self, slot: Option<SlotOf>) -> Upcoming {
        self.upcoming.lock().remove(&slot).unwrap_or_default()
    }
}

impl Datanodes {
    pub fn new(dialer: Arc<Dialer>, lanes: usize) -> Arc<Self> {
        Arc::new(Self { dialer, lanes, known: Mutex::default(), suspected_at: Mutex::default() })
    }

    /// How many have been read from.
    pub fn count(&self) -> usize {
        self.known.lock().len()
    }

    pub fn get(&self, node: NodeId) -> Arc<Datanode> {
        self.known.lock().entry(node).or_insert_with(|| Datanode::new(self.lanes)).clone()
    }

    pub fn failed(self: &Arc<Self>, peer: &Peer) {
        self.suspect(peer, PROBE_EVERY);
    }

    pub fn has_suspect_newer_than(&self, age: Duration) -> bool {
        self.suspected_at.lock().is_some_and(|at| at.elapsed() < age)
    }

    pub fn was_slow(self: &Arc<Self>, peer: &Peer) {
        self.suspect(peer, SHUN_SLOW_FOR);
    }

    fn suspect(self: &Arc<Self>, peer: &Peer, at_least: Duration) {
        let node = self.get(peer.node);
        let is_news = !node.is_suspect.swap(true, Relaxed);
        if node.has_answered.swap(false, Relaxed) || is_news {
            *self.suspected_at.lock() = Some(Instant::now());
        }
        if is_news {
            tokio::spawn(probe(Arc::downgrade(self), peer.clone(), at_least));
        }
    }
}

/// Finds out when a suspect is back, so that no reader has to wait to learn it.
async fn probe(all: Weak<Datanodes>, peer: Peer, first_pause: Duration) {
    for probe in 1..=MAX_PROBES {
        tokio::time::sleep(if probe == 1 { first_pause } else { PROBE_EVERY }).await;
        let Some(all) = all.upgrade() else { return };
        // Beside a request that is waiting its turn there, a probe would only add to the crowd.
        let is_back = all.get(peer.node).backlog_bytes() == 0
            && all.dialer.reach(Role::Datanode, &peer.address).await.is_ok();
        if is_back || probe == MAX_PROBES {
            all.get(peer.node).is_suspect.store(false, Relaxed);
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_that_is_held_up_takes_no_turns_from_the_others() {
        for lanes in [1, 2, 4] {
            let (datanode, node) = (Datanode::new(lanes), NodeId(7));
            let ask = || {
                let lane = datanode.next_lane(node);
                (lane, datanode.turn(Some(lane), 1).try_recv().ok())
            };
            let alone = ask().0;
            assert_eq!(ask().0, alone);
            let mut held: Vec<_> = (0..LARGE_IN_FLIGHT).map(|_| ask()).collect();
            assert!(held.iter().all(|(_, turn)| turn.is_some()), "{lanes} lanes");
            let freed = held.swap_remove(0).0;
            held.push(ask());
            assert!(held.last().is_some_and(|(lane, turn)| *lane == freed && turn.is_some()));
            assert!(ask().1.is_none());
        }
    }
}
