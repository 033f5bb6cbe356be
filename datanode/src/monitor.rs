//! A datanode's readiness and metrics, and what its heartbeats say of its load.

use std::{
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use phdfs_common::{
    monitor::{Monitor, Probe, Sheet},
    stored::Authority,
    transport::{Identity, TlsFiles},
    wire::heartbeat::Load,
};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::store::Store;

/// A datanode stays ready through an election.
const READY_FOR: Duration = Duration::from_secs(5);
/// How long a drain waits for the leader to hear of it.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);
/// Time for the writers who have just been sent here to arrive.
const NOTICE_PERIOD: Duration = Duration::from_millis(100);

pub(crate) struct DatanodeProbe {
    pub monitor: Arc<Monitor>,
    /// Weak, because a stop waits until the disks are let go.
    store: Weak<Store>,
    ready_until: Mutex<Option<Instant>>,
    /// The leader knows that this datanode is stopping.
    has_given_notice: CancellationToken,
}

impl DatanodeProbe {
    pub fn new(identity: &Identity, tls: &TlsFiles, store: &Arc<Store>) -> Arc<Self> {
        let (ready_until, has_given_notice) = Default::default();
        let store = Arc::downgrade(store);
        let monitor = Monitor::new(identity, tls);
        Arc::new(Self { monitor, store, ready_until, has_given_notice })
    }

    pub fn load(&self) -> Load {
        let (bytes, is_stopping) = (self.monitor.bytes(), self.monitor.stopping().is_cancelled());
        Load { sent_bytes: bytes.sent(), received_bytes: bytes.uploaded(), is_stopping }
    }

    /// Takes a namenode's reply to a heartbeat that had `load` and left no block unreported.
    pub fn note_reported(&self, load: Load, authority: Authority, next_in: Duration) {
        // Only the leader states its term.
        if authority.term > 0 {
            *self.ready_until.lock() = Some(Instant::now() + next_in + READY_FOR);
            if load.is_stopping {
                self.has_given_notice.cancel();
            }
        }
    }

    pub async fn drain(&self) {
        self.monitor.begin_stopping();
        if timeout(NOTICE_TIMEOUT, self.has_given_notice.cancelled()).await.is_ok() {
            sleep(NOTICE_PERIOD).await;
        }
        self.monitor.drain().await;
    }
}

impl Probe for DatanodeProbe {
    async fn readiness(&self) -> Result<(), &'static str> {
        let until = *self.ready_until.lock();
        let until = until.ok_or("no leading namenode has had its list of blocks yet")?;
        if until <= Instant::now() {
            return Err("it has lost touch with the leading namenode");
        }
        let store = self.store.clone();
        let space = tokio::task::spawn_blocking(move || store.upgrade().map(|store| store.space()));
        match space.await {
            Ok(Some((capacity_bytes, _))) if capacity_bytes > 0 => Ok(()),
            _ => Err("none of its disks is there and writable"),
        }
    }

    fn measure(&self, sheet: &mut Sheet) {
        let Some(store) = self.store.upgrade() else { return };
        sheet.gauge("replicas", "The blocks on this datanode", store.len() as u64);
        sheet.counter("scrubs", "Replicas read in full to check them", store.scrubs.load(Relaxed));
        let disks = store.disks.iter();
        let disks: Vec<_> =
            disks.map(|disk| (disk.dir().to_string_lossy(), disk.space())).collect();
        let answering = disks.iter().map(|(dir, space)| (dir.clone(), space.is_ok().into()));
        sheet.gauges("disk_up", "1 if the disk is there and writable", "disk", answering);
        let spaces = disks.iter().filter_map(|(dir, space)| Some((dir, space.as_ref().ok()?)));
        let capacity = spaces.clone().map(|(dir, space)| (dir.clone(), space.capacity));
        sheet.gauges("disk_capacity_bytes", "The size of the disk's filesystem", "disk", capacity);
        let free = spaces.map(|(dir, space)| (dir.clone(), space.free));
        sheet.gauges("disk_free_bytes", "The space that is left on it", "disk", free);
    }
}
