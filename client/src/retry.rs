//! Pauses between attempts.

use std::{
    fmt::Display,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::Duration,
};

use phdfs_common::{clock::Timestamp, ids::random_u64, transport::MAX_QUEUE_WAIT};
use tokio::time::{Instant, sleep};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
/// A shorter wait, such as for an election, is not worth a word.
pub(crate) const ANNOUNCE_AFTER: Duration = Duration::from_millis(700);
const ANNOUNCE_EVERY: Duration = Duration::from_secs(30);

/// Tells the user why nothing seems to happen. Many requests fail together, so a process says it
/// only now and then.
pub(crate) fn announce_wait(cause: impl Display, patience: Duration) {
    static NEXT_AT: AtomicI64 = AtomicI64::new(0);
    let now = Timestamp::now();
    let take_turn = |next_at| (next_at <= now.0).then_some(now.after(ANNOUNCE_EVERY).0);
    if NEXT_AT.fetch_update(Relaxed, Relaxed, take_turn).is_ok() {
        tracing::warn!("{cause}; trying again for up to {patience:.0?}");
    }
}

/// Growing pauses, for a limited time that starts at the first failure.
pub(crate) struct Retry {
    patience: Duration,
    started: Instant,
    first_failure: Option<Instant>,
    pause: Duration,
}

impl Retry {
    pub fn new(patience: Duration) -> Self {
        Self { patience, started: Instant::now(), first_failure: None, pause: FIRST_PAUSE }
    }

    /// Starts the limited time anew, since the last failure was only a wait for a busy node.
    pub fn forgive(&mut self) {
        if self.started.elapsed() < MAX_QUEUE_WAIT {
            self.first_failure = None;
        }
    }

    /// Pauses and says that another attempt may follow, or says at once that the time is up.
    /// `cause` is why the last attempt failed.
    pub async fn again(&mut self, cause: &(dyn Display + Sync)) -> bool {
        if self.first_failure.get_or_insert_with(Instant::now).elapsed() >= self.patience {
            return false;
        }
        if self.started.elapsed() >= ANNOUNCE_AFTER {
            announce_wait(cause, self.patience);
        }
        // Uneven, so that clients which failed together do not return together, even forked ones.
        sleep(self.pause.mul_f32(0.5 + fastrand::Rng::with_seed(random_u64()).f32())).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        true
    }
}
