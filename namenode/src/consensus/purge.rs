//! Dropping old log entries, but none that a member still needs in order to catch up.
//!
//! A member that is sent the whole state goes on from the log position of that state. If the log
//! were purged past that position during the transfer, as openraft's own policy would, the member
//! would need the whole state again, and under steady writes would never finish. So the leader keeps
//! all that a member lacks for as long as that member is in touch.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{Consensus, standing::answers};

/// Always kept. A commit is a megabyte or so, which makes this a modest log.
pub(super) const LOG_ENTRIES_KEPT: u64 = 256;
/// The most that are kept for a member that is in touch and yet gets no further.
const MAX_LOG_ENTRIES_KEPT: u64 = 1 << 22;
const PURGE_EVERY: Duration = Duration::from_millis(100);
/// Time for a broken transfer to start again, or for the member's first heartbeat after a whole one.
const TRANSFER_GRACE: Duration = Duration::from_secs(10);

/// When the state was last on its way to each member. One that installs it answers no heartbeats.
#[derive(Default)]
pub(super) struct Transfers(Mutex<HashMap<u64, Instant>>);

impl Transfers {
    /// Counts `member` as in touch while `transfer` runs, and for a little longer.
    pub async fn track<T>(&self, member: u64, transfer: impl Future<Output = T>) -> T {
        let mut transfer = std::pin::pin!(transfer);
        loop {
            self.0.lock().insert(member, Instant::now());
            if let Ok(outcome) = tokio::time::timeout(TRANSFER_GRACE / 10, &mut transfer).await {
                return outcome;
            }
        }
    }

    fn is_recent(&self, member: u64) -> bool {
        self.0.lock().get(&member).is_some_and(|at| at.elapsed() < TRANSFER_GRACE)
    }
}

/// The last index that may be purged, when the state has all up to `in_state` and the members that
/// are in touch have all up to `matched`.
fn purge_limit(in_state: u64, matched: impl Iterator<Item = u64>) -> u64 {
    let unneeded = matched.fold(in_state.saturating_sub(LOG_ENTRIES_KEPT), u64::min);
    unneeded.max(in_state.saturating_sub(MAX_LOG_ENTRIES_KEPT))
}

impl Consensus {
    /// Keeps this member's log short, until consensus stops.
    pub async fn purge_log(&self) {
        loop {
            sleep(PURGE_EVERY).await;
            let metrics = self.metrics();
            let in_touch = metrics.replication.iter().flatten().filter(|&(&member, _)| {
                answers(&metrics, member) || self.network.transfers.is_recent(member)
            });
            let matched = in_touch.map(|(_, matched)| matched.map_or(0, |id| id.index()));
            let limit = purge_limit(metrics.snapshot.map_or(0, |id| id.index()), matched);
            if limit > metrics.purged.map_or(0, |id| id.index())
                && self.raft.trigger().purge_log(limit).await.is_err()
            {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_is_kept_for_the_slowest_member_in_touch_but_not_without_bound() {
        assert_eq!(purge_limit(1000, [].into_iter()), 1000 - LOG_ENTRIES_KEPT);
        assert_eq!(purge_limit(1000, [1000, 40].into_iter()), 40);
        assert_eq!(purge_limit(MAX_LOG_ENTRIES_KEPT + 1000, [40].into_iter()), 1000);
    }
}
