//! Reading whole the piles that a caller has said are next, however their entries are then asked for.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use phdfs_common::{
    ids::{BlockId, PileId},
    read_ahead::Loader,
};
use tokio::{
    sync::Semaphore,
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

use super::{PendingRead, Reach};

const THREADS: usize = 64;
/// The threads that read the piles which one request waits for.
const THREADS_PER_REQUEST: usize = 4;
/// A disk that takes longer is slower than the processor, so that huge pages gain nothing.
const MAX_WAIT: Duration = Duration::from_millis(50);

pub(super) struct Upcoming {
    threads: Arc<Semaphore>,
    loader: Loader,
}

impl Upcoming {
    pub fn new() -> Self {
        Self { threads: Semaphore::new(THREADS).into(), loader: Loader::default() }
    }
}

impl PendingRead {
    /// Starts on the request's upcoming piles. If it wants entries of some, it waits a little for
    /// those, since the entries would else come in small pages and keep the huge ones out.
    pub(super) async fn read_upcoming(self: &Arc<Self>) {
        let is_in_memory = |&(block, pile): &(BlockId, PileId)| {
            self.open(block, pile, Reach::Memory)
                .is_ok_and(|(file, index)| index.is_in_memory(&file))
        };
        let mut seen = HashSet::new();
        let upcoming = self.request.upcoming.iter().copied().filter(|&at| seen.insert(at));
        let on_disk: Vec<_> = upcoming.filter(|at| !is_in_memory(at)).collect();
        if on_disk.is_empty() {
            return;
        }
        let wanted: HashSet<_> = self.request.entries.iter().map(|entry| entry.pile).collect();
        let (own, later): (Vec<_>, _) =
            on_disk.into_iter().partition(|(_, pile)| wanted.contains(pile));
        if !later.is_empty() {
            self.read_ahead(later, Duration::ZERO);
        }
        let shares = own.chunks(own.len().div_ceil(THREADS_PER_REQUEST).max(1));
        let own = shares.filter_map(|share| self.read_ahead(share.to_vec(), MAX_WAIT));
        let _ = timeout(MAX_WAIT, join_all(own)).await;
    }

    /// Reads `piles` in turn, in the background. They are only a hint, which is dropped when too many
    /// others are waiting for the disk. `patience` is for those that another thread is reading.
    fn read_ahead(
        self: &Arc<Self>,
        piles: Vec<(BlockId, PileId)>,
        patience: Duration,
    ) -> Option<JoinHandle<()>> {
        let thread = self.reader.upcoming.threads.clone().try_acquire_owned().ok()?;
        let (read, deadline) = (self.clone(), Instant::now() + patience);
        Some(spawn_blocking(move || {
            let opened =
                piles.into_iter().flat_map(|(block, pile)| read.open(block, pile, Reach::Disk));
            for (file, index) in opened {
                index.read_ahead(&file, &read.reader.upcoming.loader, deadline);
            }
            drop(thread);
        }))
    }
}
