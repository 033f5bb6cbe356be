//! Pauses between attempts.

use std::time::Duration;

use tokio::time::{Instant, sleep};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

/// Growing pauses, for a limited time that starts at the first failure.
pub(crate) struct Retry {
    patience: Duration,
    first_failure: Option<Instant>,
    pause: Duration,
}

impl Retry {
    pub fn new(patience: Duration) -> Self {
        Self { patience, first_failure: None, pause: FIRST_PAUSE }
    }

    /// Pauses and says that another attempt may follow, or says at once that the time is up.
    pub async fn again(&mut self) -> bool {
        if self.first_failure.get_or_insert_with(Instant::now).elapsed() >= self.patience {
            return false;
        }
        // Uneven, so that clients which failed together do not return together.
        sleep(self.pause.mul_f32(0.5 + fastrand::f32())).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        true
    }
}
