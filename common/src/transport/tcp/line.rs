//! When callers who have been turned away are to come back. No I/O, and the time is passed in.
//!
//! Each gets a numbered ticket, and keeps it until it is let in. Tickets are called in order, a
//! little faster than callers have been getting in. While one who has been called cannot get in,
//! no more are called. So a wrong guess at the pace costs an extra visit, and nobody's place.
//! If hardly anyone comes when called, the holders' job has ended, and all their tickets are skipped.

use std::time::{Duration, Instant};

pub(super) type Ticket = u64;
/// It is ahead of every other.
pub(super) const FIRST_TICKET: Ticket = 0;

/// One who has been called may wait this long at the door, which evens out the line's pace.
const PATIENCE: Duration = Duration::from_millis(300);
/// The line sends a core at most one caller in this time, and at least one in `WIDEST` times that.
const SPACING: Duration = Duration::from_millis(1);
const WIDEST: u32 = 4;
const MEASURE_EVERY: Duration = Duration::from_secs(1);
/// The spacing aims at this share of the measured one. It widens slowly, since whoever is sent away
/// for too long cannot be called back.
const HASTE: f64 = 0.9;
const WIDEN_BY: f64 = 1.1;
/// Nobody is sent away for less, so a newcomer may pass a line that is shorter.
const SHORTEST: Duration = Duration::from_millis(20);
/// With more tickets called than this for each visit, the line has been abandoned.
const MAX_CALLS_PER_VISIT: u64 = 8;

pub(super) struct Line {
    /// The next ticket to give out.
    issued: Ticket,
    /// The next ticket to call, and when.
    next: (Ticket, Instant),
    spacing: Duration,
    least_spacing: Duration,
    tally: Tally,
}

/// What has happened since the pace was last set.
struct Tally {
    since: Instant,
    first_called: Ticket,
    visits: u64,
    admitted: u32,
}

impl Tally {
    fn new(first_called: Ticket, since: Instant) -> Self {
        Self { since, first_called, visits: 0, admitted: 0 }
    }
}

impl Line {
    pub fn new(cores: usize, now: Instant) -> Self {
        let spacing = SPACING / cores as u32;
        let (next, tally) = ((FIRST_TICKET, now), Tally::new(FIRST_TICKET, now));
        Self { issued: FIRST_TICKET, next, spacing, least_spacing: spacing, tally }
    }

    /// The tickets that have not been called.
    pub fn len(&mut self, now: Instant) -> usize {
        self.advance(now);
        (self.issued - self.next.0) as usize
    }

    /// How long a visitor may wait at the door. Zero lets it take only a turn that is free, and
    /// `None` turns it away even then.
    pub fn visit(&mut self, ticket: Option<Ticket>, now: Instant) -> Option<Duration> {
        self.advance(now);
        self.tally.visits += 1;
        match ticket.filter(|&ticket| ticket < self.issued) {
            Some(ticket) => Some(PATIENCE * u32::from(self.due_in(ticket, now) <= PATIENCE)),
            None => (self.due_in(self.issued, now) <= SHORTEST).then_some(Duration::ZERO),
        }
    }

    pub fn note_admission(&mut self) {
        self.tally.admitted = self.tally.admitted.saturating_add(1);
    }

    /// Gives a caller who did not get in its ticket, and the time until it should come back.
    pub fn turn_away(&mut self, ticket: Option<Ticket>, now: Instant) -> (Ticket, Duration) {
        self.advance(now);
        let Some(ticket) = ticket.filter(|&ticket| ticket < self.issued) else {
            self.issued += 1;
            return (self.issued - 1, self.due_in(self.issued, now).max(SHORTEST));
        };
        if ticket < self.next.0 {
            self.next.1 = self.next.1.max(now + PATIENCE);
        }
        (ticket, self.due_in(ticket, now).max(SHORTEST))
    }

    fn due_in(&self, ticket: Ticket, now: Instant) -> Duration {
        let Some(ahead) = ticket.checked_sub(self.next.0) else { return Duration::ZERO };
        (self.next.1 + self.spacing.mul_f64(ahead as f64)).saturating_duration_since(now)
    }

    /// Calls the tickets that are due, and keeps the pace up to date.
    fn advance(&mut self, now: Instant) {
        let (next, at) = self.next;
        let due = now.saturating_duration_since(at).div_duration_f64(self.spacing) as u64;
        self.next = match next + due < self.issued {
            true => (next + due, at + self.spacing.mul_f64(due as f64)),
            false => (self.issued, at.max(now)),
        };
        let Tally { since, first_called, visits, admitted } = self.tally;
        if now >= since + MEASURE_EVERY {
            if self.next.0 - first_called > visits * MAX_CALLS_PER_VISIT {
                self.next = (self.issued, now);
            }
            let widest = match self.next.0 < self.issued {
                true => self.spacing.mul_f64(WIDEN_BY).min(self.least_spacing * WIDEST),
                false => self.least_spacing,
            };
            let measured = (now - since) / admitted.max(1);
            self.spacing = measured.mul_f64(HASTE).clamp(self.least_spacing, widest);
            self.tally = Tally::new(self.next.0, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{cmp::Reverse, collections::BinaryHeap};

    use super::*;

    const CALLERS: u32 = 20_000;

    /// Callers all come at once to a node that takes `micros` for each in the first rounds, and then
    /// `later_micros`. Each comes again as soon as it has been served. Gives the longest wait and the
    /// node's idle time, both in rounds at the slower pace, and the visits in vain for each turn.
    fn crowd(micros: u64, later_micros: u64) -> (f64, f64, f64) {
        let start = Instant::now();
        let (mut line, mut free_at) = (Line::new(2, start), start);
        let mut due: BinaryHeap<_> = (0..CALLERS).map(|_| Reverse((start, start, None))).collect();
        let (mut admitted, mut in_vain) = (0, 0);
        let (mut longest, mut idle) = (Duration::ZERO, Duration::ZERO);
        while admitted < 6 * CALLERS {
            let Reverse((now, first_came, ticket)) = due.pop().unwrap();
            let takes = if admitted < 3 * CALLERS { micros } else { later_micros };
            let takes = Duration::from_micros(takes);
            // 256 can be shaking hands at once.
            let wait = free_at.saturating_duration_since(now + 256 * takes);
            let patience = line.visit(ticket, now);
            if patience.is_some_and(|patience| wait <= patience) {
                line.note_admission();
                idle += now.saturating_duration_since(free_at);
                free_at = free_at.max(now) + takes;
                (admitted, longest) = (admitted + 1, longest.max(free_at - first_came));
                due.push(Reverse((free_at, free_at, None)));
            } else {
                in_vain += u32::from(ticket.is_some());
                let (ticket, wait) = line.turn_away(ticket, now);
                due.push(Reverse((
                    now + wait + patience.unwrap_or_default(),
                    first_came,
                    Some(ticket),
                )));
            }
        }
        let round = Duration::from_micros(micros.max(later_micros)) * CALLERS;
        let in_rounds = |time: Duration| time.div_duration_f64(round);
        (in_rounds(longest), in_rounds(idle), f64::from(in_vain) / f64::from(admitted))
    }

    #[test]
    fn no_caller_waits_much_more_than_a_round_whatever_the_nodes_pace_and_few_visit_in_vain() {
        for (micros, later) in [(600, 600), (1200, 1200), (2500, 2500), (600, 3000), (3000, 600)] {
            let (longest, idle, in_vain) = crowd(micros, later);
            assert!(
                longest < 1.2 && idle < 0.5 && in_vain < 5.0,
                "{micros}, then {later}: {longest}, {idle}, {in_vain}"
            );
        }
    }

    #[test]
    fn the_tickets_of_a_job_that_has_gone_keep_nobody_waiting() {
        let now = Instant::now();
        let mut line = Line::new(1, now);
        for _ in 0..CALLERS {
            line.visit(None, now);
            line.turn_away(None, now);
        }
        assert_eq!(line.visit(None, now + MEASURE_EVERY), None);
        let later = now + 2 * MEASURE_EVERY;
        assert_eq!((line.visit(None, later), line.len(later)), (Some(Duration::ZERO), 0));
    }

    #[test]
    fn a_ticket_that_was_never_given_out_goes_to_the_end_of_the_line() {
        let now = Instant::now();
        let mut line = Line::new(1, now);
        (0..1000).for_each(|_| _ = line.turn_away(None, now));
        assert_eq!(line.visit(Some(Ticket::MAX), now), None);
        let (ticket, wait) = line.turn_away(Some(Ticket::MAX), now);
        assert_eq!((ticket, wait.as_secs(), line.len(now)), (1000, 1, 1001));
    }
}
