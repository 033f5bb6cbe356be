//! The read engine, which fetches ahead of a reader.
//!
//! A *plan* is a list of byte ranges in the order they will be wanted. It is either known from the
//! start, as an epoch is, or announced a batch at a time, as by a loader's sampler. The engine cuts
//! it into *windows*, and keeps as many windows in flight as its memory budget holds. Within a
//! window the order is free, so the source sorts it by pile and asks for many entries at once. When
//! a window has arrived its ranges are handed out in plan order, as slices of the replies' buffers,
//! and its share of the budget goes to the next window.
//!
//! - No byte is fetched twice, and none that the plan does not name.
//! - The first windows are small, so the first file does not wait for many megabytes.
//! - What is announced waits to fill a window while the reader has more than that to get through.
//! - The budget covers what has not been handed out. A reader that keeps a file keeps the
//!   buffer of a megabyte or two around it alive, and should copy small files that it keeps for long.
//! - A range that cannot be read is an error in its place, and the plan goes on after it.

use std::{collections::VecDeque, iter, sync::Arc, vec};

use bytes::Bytes;
use futures::future::join_all;
use phdfs_common::buffers::prefetch;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Fetcher, PieceRequest, REQUEST_BYTES,
    plan::{Cluster, Locality, Part, Planned, Step},
};
use crate::{Error, Result};

const WINDOWS_PER_BUDGET: usize = 16;
const CLUSTERED_WINDOWS_PER_BUDGET: usize = 3;
/// A window has two requests for each datanode if the budget allows, and at least this many.
const MIN_WINDOW_REQUESTS: usize = 4;
/// A whole plan starts with this many windows, and gains as many with each that is handed out.
/// Started all at once, they would reach the datanodes in any order.
const SLOW_START_WINDOWS: usize = 3;
/// The size of the first window, and of all if the budget is small.
const FIRST_WINDOW_BYTES: usize = 512 << 10;
/// Only pieces smaller than this gain enough from lying side by side in a request to be worth a
/// larger window, which falls out of the processor's cache before it is handed over.
pub(super) const SMALL_PIECE_BYTES: usize = 32 << 10;

/// The steps of a plan that is known from the start, made as they are needed.
pub(super) type LazySteps = Box<dyn Iterator<Item = Planned> + Send>;

/// Takes a step, with the fetcher that has it.
pub(crate) type AddStep<'a> = &'a mut dyn FnMut(&Fetcher, Step);

pub(super) struct Engine {
    /// Where the steps are fetched from. Only a join or a concatenation has more than one.
    fetchers: Vec<Fetcher>,
    budget_bytes: usize,
    locality: Locality,
    /// What follows `waiting`, all from the first fetcher. Absent where steps are announced.
    lazy_steps: Option<iter::Fuse<LazySteps>>,
    /// What `lazy_steps` is waiting for.
    stall: Option<AbortOnDropHandle<()>>,
    /// The steps that are in no window yet, each with the number of its fetcher.
    waiting: VecDeque<(Step, usize)>,
    waiting_bytes: usize,
    next_window_bytes: usize,
    in_flight: VecDeque<Window>,
    max_in_flight: usize,
    /// The rest of the window that is being handed out, and its cost.
    arrived: (vec::IntoIter<Part>, vec::IntoIter<Result<Bytes>>),
    arrived_bytes: usize,
    /// The cost of that window and of those in flight.
    spent_bytes: usize,
}

struct Window {
    parts: Vec<Part>,
    /// By position among the parts.
    failures: Vec<(usize, Error)>,
    cost: usize,
    fetch: AbortOnDropHandle<Vec<Result<Bytes>>>,
}

impl Engine {
    /// An engine whose steps will be [announced](Engine::announce).
    pub fn new(budget_bytes: usize, locality: Locality) -> Self {
        Self {
            fetchers: Vec::new(),
            budget_bytes,
            locality,
            lazy_steps: None,
            stall: None,
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            next_window_bytes: FIRST_WINDOW_BYTES,
            in_flight: VecDeque::new(),
            max_in_flight: usize::MAX,
            arrived: Default::default(),
            arrived_bytes: 0,
            spent_bytes: 0,
        }
    }

    /// An engine for a whole plan. It fetches nothing until it is first asked.
    pub fn of_plan(fetcher: &Fetcher, steps: LazySteps, locality: Locality) -> Self {
        let (fetchers, lazy_steps) = (vec![fetcher.clone()], Some(steps.fuse()));
        Self {
            fetchers,
            lazy_steps,
            max_in_flight: SLOW_START_WINDOWS,
            ..Self::new(fetcher.budget_bytes, locality)
        }
    }

    /// Adds the steps that `batch` hands over to the plan. Their reader will hold all of them at once,
    /// so the budget grows to that if it is smaller.
    pub fn announce(&mut self, batch: impl FnOnce(AddStep)) {
        debug_assert!(self.lazy_steps.is_none());
        let before = self.waiting_bytes;
        batch(&mut |fetcher, step| {
            let known = self.fetchers.iter().position(|f| Arc::ptr_eq(&f.source, &fetcher.source));
            let number = known.unwrap_or_else(|| {
                self.fetchers.push(fetcher.clone());
                self.fetchers.len() - 1
            });
            self.waiting_bytes += step.cost();
            self.waiting.push_back((step, number));
        });
        self.budget_bytes = self.budget_bytes.max(self.waiting_bytes - before);
        self.start_windows();
    }

    /// The next range of the plan. Dropping the future before it is ready loses nothing.
    pub async fn next(&mut self) -> Option<(Part, Result<Bytes>)> {
        loop {
            if let Some(next) = self.arrived.0.next().zip(self.arrived.1.next()) {
                // Small pieces are handed out in another order than they lie in. Announced ones are not
                // looked at until their whole batch has been.
                if let Some(Ok(soon)) = self.arrived.1.as_slice().first()
                    && self.lazy_steps.is_some()
                {
                    prefetch(soon);
                }
                return Some(next);
            }
            self.spent_bytes -= std::mem::take(&mut self.arrived_bytes);
            self.start_windows();
            let Some(Window { fetch, .. }) = self.in_flight.front_mut() else {
                let _ = self.fetchers.first()?.counters.waiting(self.stall.as_mut()?).await;
                self.stall = None;
                continue;
            };
            let fetched = self.fetchers[0].counters.waiting(fetch).await;
            let Window { parts, failures, cost, .. } = self.in_flight.pop_front()?;
            let mut outcomes =
                fetched.unwrap_or_else(|stop| vec![Err(Error::from(stop)); parts.len()]);
            debug_assert_eq!(parts.len(), outcomes.len());
            failures.into_iter().for_each(|(at, error)| outcomes[at] = Err(error));
            (self.arrived, self.arrived_bytes) = ((parts.into_iter(), outcomes.into_iter()), cost);
            self.max_in_flight = self.max_in_flight.saturating_add(SLOW_START_WINDOWS);
            // What waited behind that window is fetched while the reader is busy with it.
            self.start_windows();
        }
    }

    fn usual_window_bytes(&self) -> usize {
        let breadth =
            self.fetchers.iter().map(|fetcher| fetcher.source.breadth()).max().unwrap_or(1);
        let wanted = REQUEST_BYTES * MIN_WINDOW_REQUESTS.max(2 * breadth);
        (self.budget_bytes / WINDOWS_PER_BUDGET)
            .min(wanted)
            .max(FIRST_WINDOW_BYTES.min(self.budget_bytes / 2))
    }

    fn max_window_bytes(&self) -> usize {
        match self.locality {
            Locality::Any => self.usual_window_bytes(),
            Locality::Clustered => {
                self.usual_window_bytes().max(self.budget_bytes / CLUSTERED_WINDOWS_PER_BUDGET)
            }
        }
    }

    fn next_lazy_step(&mut self) -> Option<Step> {
        self.stall.take_if(|stall| stall.is_finished());
        match self.lazy_steps.as_mut().filter(|_| self.stall.is_none())?.next()? {
            Planned::Step(step) => return Some(step),
            Planned::Wait(wait) => {
                self.stall = Some(AbortOnDropHandle::new(self.fetchers[0].runtime.spawn(wait)))
            }
        }
        None
    }

    fn start_windows(&mut self) {
        while self.in_flight.len() < self.max_in_flight {
            // However small the budget, one step at a time is fetched.
            let limit = self.next_window_bytes.min(self.max_window_bytes()).max(1);
            while self.waiting_bytes < limit
                && let Some(step) = self.next_lazy_step()
            {
                self.waiting_bytes += step.cost();
                self.waiting.push_back((step, 0));
            }
            let Some((first, _)) = self.waiting.front() else { return };
            let most = limit.min(self.waiting_bytes).max(first.cost());
            let may_grow =
                (self.lazy_steps.is_none() || self.stall.is_some()) && self.waiting_bytes < limit;
            let should_wait = self.spent_bytes + most > self.budget_bytes
                || (may_grow && self.waiting_bytes < self.spent_bytes - self.arrived_bytes);
            if should_wait && !self.in_flight.is_empty() {
                return;
            }
            self.start_window(most);
            self.next_window_bytes = limit.saturating_mul(4).max(FIRST_WINDOW_BYTES);
        }
    }

    /// Starts to fetch the next steps, up to `most` bytes of the budget.
    fn start_window(&mut self, most: usize) {
        let mut wants = vec![Vec::new(); self.fetchers.len()];
        let (mut parts, mut failures, mut numbers, mut cost) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        let (usual, expects_rest) =
            (self.usual_window_bytes(), self.locality == Locality::Clustered);
        let mut cluster = Cluster::default();
        while let Some((step, number)) = self.waiting.pop_front_if(|(step, _)| {
            let is_enough = cost > usual && cost >= parts.len() * SMALL_PIECE_BYTES;
            // A window that ends with its piles asks for whole runs of their entries.
            let is_boundary = expects_rest && cluster.is_left_by(step) && cost > most / 4;
            cost + step.cost() <= most && !is_enough && !is_boundary
        }) {
            cost += step.cost();
            failures.extend(step.failure.map(|error| (parts.len(), error)));
            parts.push(step.part);
            numbers.push(number);
            wants[number].push(PieceRequest { expects_rest, ..step.want });
        }
        debug_assert!(!parts.is_empty());
        (self.waiting_bytes, self.spent_bytes) =
            (self.waiting_bytes - cost, self.spent_bytes + cost);
        let fetch = self.fetch(wants, numbers);
        self.in_flight.push_back(Window { parts, failures, cost, fetch });
    }

    /// Fetches each fetcher's `wants`. `numbers` says from which fetcher each result in turn is.
    fn fetch(
        &self,
        mut wants: Vec<Vec<PieceRequest>>,
        numbers: Vec<usize>,
    ) -> AbortOnDropHandle<Vec<Result<Bytes>>> {
        if let ([fetcher], [wants]) = (&self.fetchers[..], &mut wants[..]) {
            return fetcher.spawn(std::mem::take(wants));
        }
        let fetches = self.fetchers.iter().zip(wants).map(|(fetcher, wants)| {
            let fetch = (!wants.is_empty()).then(|| fetcher.fetch(wants));
            async move { if let Some(fetch) = fetch { fetch.await } else { Vec::new() } }
        });
        let fetches = join_all(fetches);
        AbortOnDropHandle::new(self.fetchers[0].runtime.spawn(async move {
            let mut fetched: Vec<_> = fetches.await.into_iter().map(Vec::into_iter).collect();
            numbers.into_iter().filter_map(|number| fetched[number].next()).collect()
        }))
    }
}
