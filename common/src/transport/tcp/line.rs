//! When callers who have been turned away are to come back. No I/O, and the time is passed in.
//!
//! A newcomer goes to the end of the line. One who has come back in vain goes to a second line, and
//! puts off all newcomers by one place. Both lines send callers a little faster than they have been
//! getting in, so that few attempts are wasted.

use std::time::{Duration, Instant};

/// The line sends a core at most one caller in this time, so that handshakes leave most of it to
/// reads, and at least one in three times that.
const SPACING: Duration = Duration::from_millis(1);
const WIDEST: u32 = 3;
const MEASURE_EVERY: Duration = Duration::from_secs(1);
const HASTE: f64 = 0.9;
/// A shorter line is none.
const SHORTEST: Duration = Duration::from_millis(20);

pub(super) struct Line {
    end: Instant,
    second_end: Instant,
    spacing: Duration,
    least_spacing: Duration,
    /// The callers who have got in since a moment.
    admitted: (u32, Instant),
}

impl Line {
    pub fn new(cores: usize, now: Instant) -> Self {
        let spacing = SPACING / cores as u32;
        Self { end: now, second_end: now, spacing, least_spacing: spacing, admitted: (0, now) }
    }

    pub fn is_empty(&self, now: Instant) -> bool {
        self.end <= now + SHORTEST
    }

    pub fn note_admission(&mut self) {
        self.admitted.0 = self.admitted.0.saturating_add(1);
    }

    /// Gives a caller a place, and the time until it is due.
    pub fn join(&mut self, is_returning: bool, now: Instant) -> Duration {
        let (admitted, since) = self.admitted;
        if self.is_empty(now) {
            self.admitted = (0, now);
        } else if now >= since + MEASURE_EVERY {
            let spacing = ((now - since) / admitted.max(1)).mul_f64(HASTE);
            self.spacing = spacing.clamp(self.least_spacing, self.least_spacing * WIDEST);
            self.admitted = (0, now);
        }
        self.end = self.end.max(now) + self.spacing;
        if !is_returning {
            return self.end - now;
        }
        self.second_end = self.second_end.max(now + SHORTEST) + self.spacing;
        self.second_end - now
    }
}

#[cfg(test)]
mod tests {
    use std::{cmp::Reverse, collections::BinaryHeap};

    use super::*;

    /// Callers all come at once to a node that lets one in every 1.2 ms, and each comes again as soon
    /// as it has been served.
    #[test]
    fn no_caller_waits_much_longer_than_the_others_and_few_come_back_in_vain() {
        const CALLERS: usize = 10_000;
        let (start, interval) = (Instant::now(), Duration::from_micros(1200));
        let (mut line, mut free_at, round) =
            (Line::new(2, start), start, interval * CALLERS as u32);
        let mut due: BinaryHeap<_> = (0..CALLERS).map(|_| Reverse((start, start, false))).collect();
        let (mut admitted, mut in_vain, mut longest) = (0, 0, Duration::ZERO);
        while admitted < 10 * CALLERS {
            let Reverse((now, first_came, is_returning)) = due.pop().unwrap();
            if (is_returning || line.is_empty(now)) && free_at <= now + Duration::from_millis(300) {
                line.note_admission();
                free_at = free_at.max(now) + interval;
                (admitted, longest) = (admitted + 1, longest.max(free_at - first_came));
                due.push(Reverse((free_at, free_at, false)));
            } else {
                in_vain += usize::from(is_returning);
                due.push(Reverse((now + line.join(is_returning, now), first_came, true)));
            }
        }
        assert!(longest < 2 * round && in_vain < admitted / 2, "{longest:?}, {in_vain}");
        assert!(free_at - start < 13 * round, "the node is kept busy");
    }
}
