//! Limiting the work that a caller can cause by reporting damage where there is none.
//!
//! A report costs the caller a few bytes, and the datanode a read of a whole block from its disk.
//! True reports end by themselves, since a replica that is known to be damaged is not checked again.
//! So only false ones are counted, and each caller has its own count, so that none silences another.

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;

/// Honest readers raise a few, when they report damage that has just been repaired.
const MAX_PER_WINDOW: u32 = 64;
const WINDOW: Duration = Duration::from_secs(60 * 60);
const MAX_CALLERS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// For each caller's name: when its window began, and its false alarms since.
pub(crate) struct FalseAlarms(Mutex<LruCache<String, (Instant, u32)>>);

impl Default for FalseAlarms {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(MAX_CALLERS)))
    }
}

impl FalseAlarms {
    pub fn is_believed(&self, caller: &str) -> bool {
        let has_too_many =
            |&(began, count): &(Instant, u32)| count >= MAX_PER_WINDOW && began.elapsed() < WINDOW;
        !self.0.lock().get(caller).is_some_and(has_too_many)
    }

    pub fn count(&self, caller: &str) {
        let mut callers = self.0.lock();
        let (began, count) = callers.get_or_insert_mut(caller.to_owned(), || (Instant::now(), 0));
        if began.elapsed() >= WINDOW {
            (*began, *count) = (Instant::now(), 0);
        }
        *count += 1;
        if *count == MAX_PER_WINDOW {
            tracing::warn!(
                "{caller} has reported damage {count} times where there was none, so its reports \
                 are ignored for up to an hour"
            );
        }
    }
}
