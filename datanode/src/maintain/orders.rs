//! Doing what the leading namenode says, once it is clear that it may say so.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use phdfs_common::{
    format::ReadAt,
    ids::BlockId,
    stored::{Authority, Shard},
    transport::{Dialer, Upload},
    wire::{Peer, Refusal, heartbeat::Order},
};
use tokio::{sync::Semaphore, task::spawn_blocking};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{repair::repair, scrub::Scrubber};
use crate::store::{Store, bad_block};

/// Copies and checks that run at once, so that they leave the disks to readers.
const JOBS_AT_ONCE: usize = 2;
/// A rebuild waits for the other datanodes' disks at each slice. The namenode orders twice as many, so
/// that some are still running when it hears that others are done.
const REBUILDS_AT_ONCE: usize = 4;
/// Further jobs are dropped. The namenode orders again what it does not see done.
const MAX_WAITING_JOBS: usize = 256;
const COPY_PART_BYTES: u64 = 1 << 20;
/// A log position that nothing was deleted under is written down at most this often.
const SAVE_EVERY: Duration = Duration::from_secs(10);
const AUTHORITY: &str = "authority";
/// It is written to this many disks, so that it outlasts the loss of one.
const AUTHORITY_COPIES: usize = 2;

pub(crate) struct Orders {
    store: Arc<Store>,
    dialer: Arc<Dialer>,
    /// The newest authority seen, and when one was last written down.
    newest: Mutex<(Authority, Option<Instant>)>,
    scrubber: Arc<Scrubber>,
    queued: Arc<Semaphore>,
    running: Semaphore,
    rebuilding: Semaphore,
    jobs: TaskTracker,
    stop: CancellationToken,
}

/// Whether `offered` is of this cluster, and of a later lineage or not behind in term or log.
fn is_current(offered: &Authority, newest: &Authority) -> bool {
    let keeps_up = offered.term >= newest.term && offered.applied_index >= newest.applied_index;
    offered.cluster == newest.cluster
        && (offered.lineage > newest.lineage || (offered.lineage == newest.lineage && keeps_up))
}

impl Orders {
    /// Blocks.
    pub fn open(
        store: Arc<Store>,
        dialer: Arc<Dialer>,
        scrubber: Arc<Scrubber>,
        jobs: TaskTracker,
        stop: CancellationToken,
    ) -> Self {
        let none =
            Authority { cluster: store.identity.cluster, lineage: 0, term: 0, applied_index: 0 };
        let noted = store.disks.iter().filter(|disk| disk.is_up()).filter_map(|disk| {
            let unreadable = |error: &io::Error| tracing::warn!("cannot read {error}");
            disk.load::<Authority>(AUTHORITY).inspect_err(unreadable).ok()?
        });
        let newest = noted.max_by_key(|noted| (noted.lineage, noted.term, noted.applied_index));
        let newest = Mutex::new((newest.unwrap_or(none), None));
        let queued = Arc::new(Semaphore::new(MAX_WAITING_JOBS));
        let [running, rebuilding] = [JOBS_AT_ONCE, REBUILDS_AT_ONCE].map(Semaphore::new);
        Self { store, dialer, newest, scrubber, queued, running, rebuilding, jobs, stop }
    }

    /// Says whether `authority` is to be believed.
    pub async fn obey(self: &Arc<Self>, authority: Authority, orders: Vec<Order>) -> bool {
        let own = self.clone();
        self.jobs.spawn_blocking(move || own.start(authority, orders)).await.unwrap_or(false)
    }

    fn start(self: Arc<Self>, authority: Authority, orders: Vec<Order>) -> bool {
        // Held throughout, so that a newer leader's orders cannot overtake these deletions.
        let mut newest = self.newest.lock();
        if !is_current(&authority, &newest.0) {
            // A restored namenode is behind until it is reconciled, and may still add replicas.
            let only_adds =
                |order: &Order| matches!(order, Order::Copy { .. } | Order::Repair { .. });
            let (harmless, others): (Vec<_>, Vec<_>) = orders.into_iter().partition(only_adds);
            harmless.into_iter().for_each(|job| self.queue(job));
            if !others.is_empty() {
                tracing::warn!(
                    "ignoring orders from {authority:?}, which is behind {:?}",
                    newest.0
                );
            }
            return false;
        }
        let is_overdue = newest.1.is_none_or(|saved| saved.elapsed() >= SAVE_EVERY);
        if !orders.is_empty() || (is_overdue && authority != newest.0) {
            // On a full disk this fails, and deleting is then the only way to make room.
            for disk in self.store.writable_disks().take(AUTHORITY_COPIES) {
                if let Err(error) = disk.save(AUTHORITY, &authority) {
                    tracing::warn!("cannot note the namenode's log position: {error}");
                }
            }
            newest.1 = Some(Instant::now());
        }
        newest.0 = authority;
        for order in orders {
            match order {
                Order::Delete(block) => match self.store.move_to_trash(block) {
                    Ok(()) => tracing::info!("moved block {block} to the trash"),
                    Err(error) => tracing::warn!("cannot delete block {block}: {error}"),
                },
                job => self.queue(job),
            }
        }
        true
    }

    fn queue(self: &Arc<Self>, order: Order) {
        let Ok(permit) = self.queued.clone().try_acquire_owned() else { return };
        let own = self.clone();
        self.jobs.spawn(self.stop.clone().run_until_cancelled_owned(async move {
            let is_rebuild =
                matches!(&order, Order::Repair { description, .. } if description.stripe.is_some());
            let turns = if is_rebuild { &own.rebuilding } else { &own.running };
            let _permit = (permit, turns.acquire().await);
            let done = match order {
                Order::Copy { block, to } => own.copy(block, &to).await,
                Order::Verify(block, shard) => {
                    own.verify(block, shard).await.map(|()| own.store.announce_verified(block))
                }
                Order::Repair { block, from, description } => {
                    let (store, dialer) = (own.store.clone(), own.dialer.clone());
                    let repaired =
                        spawn_blocking(move || repair(&store, &dialer, block, &from, &description));
                    repaired.await.unwrap_or(Err(Refusal::Stopping))
                }
                Order::Delete(_) => Ok(()),
            };
            if let Err(refusal) = done {
                tracing::warn!("{refusal}");
            }
        }));
    }

    async fn verify(&self, block: BlockId, shard: Option<Shard>) -> Result<(), Refusal> {
        let mut is_sound = self.scrubber.inspect(block).await?.is_sound;
        if let Some(shard) = shard.filter(|_| is_sound) {
            let store = self.store.clone();
            let compare = move || {
                let is_same = shard.is_in(&*store.file(block)?);
                store.set_damaged(block, !is_same);
                Ok(is_same)
            };
            is_sound = spawn_blocking(compare).await.unwrap_or(Err(Refusal::Stopping))?;
        }
        is_sound.then_some(()).ok_or_else(|| bad_block(block)(&"it is damaged"))
    }

    /// A replica is checked before it is copied, so that damage does not spread.
    async fn copy(&self, block: BlockId, pipeline: &[Peer]) -> Result<(), Refusal> {
        self.verify(block, None).await?;
        let store = self.store.clone();
        let opened = spawn_blocking(move || {
            let file = store.file(block)?;
            Ok((file.size().map_err(|cause| bad_block(block)(&cause))?, file))
        });
        let (len, file) = opened.await.unwrap_or(Err(Refusal::Stopping))?;
        let mut upload = Upload::start(&self.dialer, block, pipeline).await;
        for offset in (0..len).step_by(COPY_PART_BYTES as usize) {
            let part = read_part(file.clone(), offset, COPY_PART_BYTES.min(len - offset)).await;
            upload.send(part.map_err(|cause| bad_block(block)(&cause))?).await;
        }
        upload.end().await;
        for (peer, cause) in upload.written().await.failed {
            tracing::warn!("cannot copy block {block} to {}: {cause}", peer.address);
        }
        Ok(())
    }
}

async fn read_part(file: Arc<File>, offset: u64, len: u64) -> io::Result<Bytes> {
    let mut part = vec![0; len as usize];
    spawn_blocking(move || file.read_exact_at(&mut part, offset).map(|()| part.into())).await?
}

#[cfg(test)]
mod tests {
    use phdfs_common::ids::ClusterId;

    use super::*;

    #[test]
    fn another_cluster_an_older_term_or_a_shorter_log_has_no_authority() {
        let newest = Authority { cluster: ClusterId(1), lineage: 1, term: 5, applied_index: 100 };
        assert!(is_current(&newest, &newest));
        assert!(is_current(
            &Authority { lineage: 2, term: 1, applied_index: 1, ..newest },
            &newest
        ));
        assert!(!is_current(
            &Authority { lineage: 0, term: 9, applied_index: 999, ..newest },
            &newest
        ));
        assert!(is_current(&Authority { term: 6, applied_index: 101, ..newest }, &newest));
        assert!(!is_current(&Authority { cluster: ClusterId(2), ..newest }, &newest));
        assert!(!is_current(&Authority { term: 4, applied_index: 200, ..newest }, &newest));
        assert!(!is_current(&Authority { term: 9, applied_index: 99, ..newest }, &newest));
    }
}
