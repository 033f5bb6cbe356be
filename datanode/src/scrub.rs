//! Finding damaged and vanished replicas.
//!
//! A replica is read in full when its turn in the background comes, when a read of it fails, when
//! it is about to be copied, and when asked. One that is damaged is reported, and goes on serving
//! its sound entries until the namenode has it mended or replaced.

use std::{
    collections::HashSet,
    fs::File,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use phdfs_common::{
    format::{Block, FlawKind},
    ids::BlockId,
    wire::{Refusal, datanode::Inspection},
};
use rustix::fs::{Advice, fadvise};
use tokio::{sync::Semaphore, task::spawn_blocking, time::sleep};

use crate::store::Store;

/// So that inspections leave the disks to readers.
const INSPECTIONS_AT_ONCE: usize = 2;
/// Further suspicions are dropped. The next read that fails raises them again.
const MAX_SUSPECTS: usize = 1024;
const SHORTEST_ROUND: Duration = Duration::from_millis(200);
const LONGEST_ROUND: Duration = Duration::from_secs(1);
/// Listing the disks takes at most one part in this many of the time.
const LISTING_SHARE: u32 = 200;

pub(crate) struct Scrubber {
    store: Arc<Store>,
    turns: Semaphore,
    suspects: Mutex<HashSet<BlockId>>,
}

/// Reads every byte of a replica from the disk itself. Blocks.
fn examine(file: &File, block: BlockId) -> Inspection {
    let _ = fadvise(file, 0, None, Advice::DontNeed);
    let directory = Block(file).directory().ok().filter(|found| found.header.block == block);
    let mut inspection = Inspection { is_sound: directory.is_some(), piles: Vec::new() };
    for pile in directory.into_iter().flat_map(|directory| directory.piles) {
        let flaws = Block(file).pile(&pile).map(|bytes| pile.shape.flaws(&bytes));
        inspection.is_sound &= flaws.as_ref().is_ok_and(Vec::is_empty);
        let Ok(flaws) = flaws else { continue };
        if flaws.iter().all(|flaw| flaw.kind != FlawKind::Table) {
            let entries = flaws.iter().filter_map(|flaw| match flaw.kind {
                FlawKind::Entry(entry) => Some(entry),
                _ => None,
            });
            inspection.piles.push((pile.shape.id, entries.collect()));
        }
    }
    inspection
}

impl Scrubber {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, turns: Semaphore::new(INSPECTIONS_AT_ONCE), suspects: Mutex::default() }
    }

    /// Checks a replica now, and tells the namenodes if that changes what they know.
    pub async fn inspect(&self, block: BlockId) -> Result<Inspection, Refusal> {
        let _turn = self.turns.acquire().await;
        let store = self.store.clone();
        let inspected = spawn_blocking(move || {
            let inspection = examine(&*store.reopen(block)?, block);
            store.set_damaged(block, !inspection.is_sound);
            Ok(inspection)
        });
        inspected.await.unwrap_or(Err(Refusal::Stopping))
    }

    /// Has a replica checked soon, unless it is already known to be damaged.
    pub fn suspect(&self, block: BlockId) {
        let mut suspects = self.suspects.lock();
        if suspects.len() < MAX_SUSPECTS && !self.store.is_damaged(block) {
            suspects.insert(block);
        }
    }

    /// Checks suspects as they come and every replica once in `interval`, and notices files that
    /// have gone from the disks or come back.
    pub async fn run(self: Arc<Self>, interval: Duration) {
        // From a random place, so that a datanode that restarts often still gets round.
        let mut last = BlockId::random();
        let (mut scrubbed_at, mut list_at) = (Instant::now(), Instant::now());
        loop {
            let turn = interval / self.store.len().clamp(1, u32::MAX as usize) as u32;
            sleep(turn.clamp(SHORTEST_ROUND, LONGEST_ROUND)).await;
            if list_at <= Instant::now() {
                let (store, start) = (self.store.clone(), Instant::now());
                let _ = spawn_blocking(move || store.reconcile()).await;
                list_at =
                    Instant::now() + (start.elapsed() * LISTING_SHARE).min(60 * LONGEST_ROUND);
            }
            let mut due = std::mem::take(&mut *self.suspects.lock());
            if scrubbed_at.elapsed() >= turn
                && let Some(next) = self.store.block_after(last)
            {
                (last, scrubbed_at) = (next, Instant::now());
                due.insert(next);
            }
            for block in due {
                if let Err(refusal) = self.inspect(block).await {
                    tracing::debug!("did not scrub: {refusal}");
                }
            }
        }
    }
}
