//! Finding damaged and vanished replicas.
//!
//! A replica is read in full when its turn in the background comes, when a read of it fails, when
//! it is about to be copied, and when asked. One that is damaged is reported, and goes on serving
//! its sound entries until the namenode has it repaired or replaced.
//!
//! A reader's report of damage is checked too, unless that reader has raised too many false alarms.

use std::{
    collections::HashMap,
    fs::File,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use phdfs_common::{
    format::{Block, CorruptionKind, Salvage},
    ids::BlockId,
    stored::Stripe,
    wire::{Refusal, datanode::Inspection},
};
use rustix::fs::{Advice, fadvise};
use tokio::{sync::Semaphore, task::spawn_blocking, time::sleep};

use super::false_alarms::FalseAlarms;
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
    running: Semaphore,
    /// Each with the caller who reported it, unless the datanode has its own reason.
    suspects: Mutex<HashMap<BlockId, Option<String>>>,
    pub false_alarms: FalseAlarms,
}

/// Reads every byte of a replica from the disk itself. Blocks.
fn examine(file: &File, block: BlockId) -> Inspection {
    let _ = fadvise(file, 0, None, Advice::DontNeed);
    if let Ok(Some(stripe)) = Stripe::of_block(file) {
        let is_sound = stripe.member(block).is_some_and(|member| stripe.shards[member].is_in(file));
        return Inspection { is_sound, piles: Vec::new() };
    }
    let salvage = Salvage::of(&[file], block).ok();
    let Some(salvage) = salvage.filter(|found| found.directory.header.block == block) else {
        return Inspection::default();
    };
    let mut inspection = Inspection { is_sound: salvage.damage.is_none(), piles: Vec::new() };
    for pile in salvage.directory.piles {
        let span = pile.offset..pile.offset + pile.shape.pile_len() as u64;
        let (bytes, is_readable) = Block(file).read_leniently(span);
        let corruptions = pile.shape.corruptions(&bytes);
        inspection.is_sound &= is_readable && corruptions.is_empty();
        if corruptions.iter().all(|corruption| corruption.kind != CorruptionKind::Table) {
            let entries = corruptions.iter().filter_map(|corruption| match corruption.kind {
                CorruptionKind::Entry(entry) => Some(entry),
                _ => None,
            });
            inspection.piles.push((pile.shape.id, entries.collect()));
        }
    }
    inspection
}

impl Scrubber {
    pub fn new(store: Arc<Store>) -> Self {
        let (suspects, false_alarms) = Default::default();
        Self { store, running: Semaphore::new(INSPECTIONS_AT_ONCE), suspects, false_alarms }
    }

    /// Checks a replica now, and tells the namenodes if that changes what they know.
    pub async fn inspect(&self, block: BlockId) -> Result<Inspection, Refusal> {
        let _permit = self.running.acquire().await;
        let store = self.store.clone();
        let inspected = spawn_blocking(move || {
            let inspection = examine(&*store.reopen(block)?, block);
            store.scrubs.fetch_add(1, Relaxed);
            match store.is_damaged(block) && !inspection.is_sound {
                true => store.announce_damaged(block),
                false => store.set_damaged(block, !inspection.is_sound),
            }
            Ok(inspection)
        });
        inspected.await.unwrap_or(Err(Refusal::Stopping))
    }

    /// Has a replica checked soon, unless it is already known to be damaged. `reporter` is the
    /// caller who says that it is, or `None` if the datanode has its own reason.
    pub fn suspect(&self, block: BlockId, reporter: Option<&str>) {
        let mut suspects = self.suspects.lock();
        if suspects.len() < MAX_SUSPECTS && self.is_worth_a_check(block, reporter) {
            suspects.entry(block).or_insert_with(|| reporter.map(str::to_owned));
        }
    }

    fn is_worth_a_check(&self, block: BlockId, reporter: Option<&str>) -> bool {
        !self.store.is_damaged(block)
            && reporter.is_none_or(|reporter| self.false_alarms.is_believed(reporter))
    }

    async fn scrub(&self, block: BlockId, reporter: Option<&str>) {
        match (self.inspect(block).await, reporter) {
            (Ok(found), Some(reporter)) if found.is_sound => self.false_alarms.count(reporter),
            (Ok(_), _) => {}
            (Err(refusal), _) => tracing::debug!("did not scrub: {refusal}"),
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
            let suspects = std::mem::take(&mut *self.suspects.lock());
            for (block, reporter) in suspects {
                if self.is_worth_a_check(block, reporter.as_deref()) {
                    self.scrub(block, reporter.as_deref()).await;
                }
            }
            if scrubbed_at.elapsed() >= turn
                && let Some(next) = self.store.block_after(last)
            {
                (last, scrubbed_at) = (next, Instant::now());
                self.scrub(next, None).await;
            }
        }
    }
}
