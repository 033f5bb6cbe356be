//! Whether a lookup is worth trying from the cache alone.
//!
//! On a cache miss the lookup is repeated on the blocking pool. In a namespace much larger than the
//! cache nearly all miss, which costs a fifth of their speed, so the fast path is then skipped.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// After this many misses in a row, only one lookup in `PROBE_EVERY` tries.
const MAX_MISSES: u32 = 4;
const PROBE_EVERY: u32 = 32;

#[derive(Default)]
pub(crate) struct CacheMissBackoff {
    lookups_since_hit: AtomicU32,
}

impl CacheMissBackoff {
    /// Gives what `from_cache` found, if it was worth calling.
    pub fn attempt<T>(&self, from_cache: impl FnOnce() -> Option<T>) -> Option<T> {
        let since_hit = self.lookups_since_hit.fetch_add(1, Relaxed);
        if since_hit >= MAX_MISSES && !since_hit.is_multiple_of(PROBE_EVERY) {
            return None;
        }
        from_cache().inspect(|_| self.lookups_since_hit.store(0, Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 lookups try the cache.
    fn tries(backoff: &CacheMissBackoff, is_cached: fn(u32) -> bool) -> u32 {
        let mut tries = 0;
        for lookup in 0..1000 {
            backoff.attempt(|| {
                tries += 1;
                is_cached(lookup).then_some(())
            });
        }
        tries
    }

    #[test]
    fn scattered_misses_stop_no_tries() {
        assert_eq!(tries(&CacheMissBackoff::default(), |lookup| lookup % 3 != 0), 1000);
    }

    #[test]
    fn a_cache_that_always_misses_is_only_probed_until_it_hits_again() {
        let backoff = CacheMissBackoff::default();
        assert_eq!(tries(&backoff, |_| false), MAX_MISSES + 1000 / PROBE_EVERY);
        assert!(tries(&backoff, |_| true) > 1000 - PROBE_EVERY);
    }
}
