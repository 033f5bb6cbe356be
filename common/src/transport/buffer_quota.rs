//! The memory that a node sets aside for large requests and replies.
//!
//! One connection can hold only a part of it, so many requests on it queue behind each other. When
//! all of it is held and someone waits, the holders whose peers have stalled are dropped. A slow
//! peer is thus left in peace for as long as it is in nobody's way.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

use super::STEP_TIMEOUT;

const NODE_BYTES: usize = 512 << 20;
const CONNECTION_BYTES: usize = 64 << 20;
/// Less than this needs no reservation, so small requests never wait for large ones. The number of
/// a connection's streams bounds them.
pub(super) const UNRESERVED_BYTES: usize = 64 << 10;
const STALLED_AFTER: Duration = Duration::from_secs(4);
const EVICT_EVERY: Duration = Duration::from_millis(200);

pub(super) struct BufferQuota {
    free: Arc<Semaphore>,
    wanted: Notify,
}

impl BufferQuota {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { free: Arc::new(Semaphore::new(NODE_BYTES)), wanted: Notify::new() })
    }

    /// A new connection's part.
    pub fn share(self: &Arc<Self>) -> ConnectionQuota {
        ConnectionQuota { quota: self.clone(), free: Arc::new(Semaphore::new(CONNECTION_BYTES)) }
    }
}

#[derive(Clone)]
pub(super) struct ConnectionQuota {
    quota: Arc<BufferQuota>,
    free: Arc<Semaphore>,
}

pub(super) struct Reservation {
    quota: Arc<BufferQuota>,
    _held: [OwnedSemaphorePermit; 2],
}

impl ConnectionQuota {
    /// Waits for room, but not for ever.
    pub async fn reserve(&self, bytes: u32) -> Option<Reservation> {
        let reserve = async {
            let own = self.free.clone().acquire_many_owned(bytes).await.ok()?;
            let mut common = pin!(self.quota.free.clone().acquire_many_owned(bytes));
            loop {
                match timeout(EVICT_EVERY, &mut common).await {
                    Ok(common) => {
                        let _held = [own, common.ok()?];
                        return Some(Reservation { quota: self.quota.clone(), _held });
                    }
                    Err(_) => self.evict_stalled(),
                }
            }
        };
        timeout(STEP_TIMEOUT, reserve).await.ok()?
    }

    /// Whether the connection's own part has room.
    pub fn has_room(&self, bytes: u32) -> bool {
        self.free.available_permits() >= bytes as usize
    }

    pub fn evict_stalled(&self) {
        self.quota.wanted.notify_waiters();
    }
}

impl Reservation {
    /// Ends once the peer has stalled for [`STALLED_AFTER`] and another request waits for memory.
    pub async fn evicted(&self) {
        sleep(STALLED_AFTER).await;
        self.quota.wanted.notified().await;
    }
}
