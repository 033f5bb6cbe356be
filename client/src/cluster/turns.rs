//! A limit on the requests in flight, under which those of the oldest fetch go first.
//!
//! With a plain queue, a request that is tried again would wait behind all that was prefetched
//! since, while its reader needs it before any of that.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot;

pub(crate) struct Turns(Mutex<State>);

struct State {
    free: usize,
    /// By the number of their fetch, and then in the order they came.
    waiting: BTreeMap<(u64, u64), oneshot::Sender<Turn>>,
    arrivals: u64,
}

/// Passes to the next in line when it is dropped.
pub(crate) struct Turn(Option<Arc<Turns>>);

impl Turns {
    pub fn new(free: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { free, waiting: BTreeMap::new(), arrivals: 0 })))
    }

    pub fn free(&self) -> usize {
        self.0.lock().free
    }

    /// The requests that wait, less the turns that are free.
    pub fn shortfall(&self) -> isize {
        let state = self.0.lock();
        state.waiting.len() as isize - state.free as isize
    }

    /// Takes a place in the line at once, so the order does not depend on who first waits.
    pub fn take(self: &Arc<Self>, fetch: u64) -> oneshot::Receiver<Turn> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.0.lock();
        if state.free > 0 {
            state.free -= 1;
            drop(state);
            let _ = sender.send(Turn(Some(self.clone())));
        } else {
            state.arrivals += 1;
            let place = (fetch, state.arrivals);
            state.waiting.insert(place, sender);
        }
        receiver
    }

    /// Whoever is next in line for a turn that has ended. If nobody is, it becomes free.
    fn next(&self) -> Option<oneshot::Sender<Turn>> {
        let mut state = self.0.lock();
        let next = state.waiting.pop_first().map(|(_, next)| next);
        state.free += usize::from(next.is_none());
        next
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Those that have stopped waiting give it back.
        while let Some(turns) = self.0.take()
            && let Some(next) = turns.next()
            && let Err(mut unused) = next.send(Turn(Some(turns)))
        {
            self.0 = unused.0.take();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_fetch_overtakes_and_a_cancelled_one_loses_no_turn() {
        let turns = Turns::new(1);
        let [first, mut later, cancelled, mut retried] = [5, 7, 1, 2].map(|n| turns.take(n));
        drop(cancelled);
        assert!(retried.try_recv().is_err());
        // It was given its turn, and never took it.
        drop(first);
        let turn = retried.try_recv();
        assert!(turn.is_ok() && later.try_recv().is_err());
        drop(turn);
        assert!(later.try_recv().is_ok());
        assert_eq!(turns.free(), 1);
    }
}
