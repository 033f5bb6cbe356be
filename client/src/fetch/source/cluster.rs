//! Fetching entries from datanodes.
//!
//! A fetch sorts what is wanted by pile and entry, picks a replica for each pile, and sends each
//! datanode requests of a megabyte or two, a few at a time. Whatever fails, by error, timeout or
//! checksum, goes round again to a replica that has not failed it yet. When a pile has none left,
//! the namenode is asked where it is now, and the replicas get another turn until time is up.
//!
//! A large request runs on a *lane*, a thread with connections of its own. A small one stays on its
//! caller's runtime, where it wakes no other thread.
//!
//! A request that is unusually slow is *hedged*: its wants go to the other replicas too, and the
//! first whole answer counts.
//!
//! A block in a stripe has one replica. If that fails, a holder of the stripe's parity rebuilds what
//! is wanted. A slow request is not hedged that way, which would add to the load that slows it.
//!
//! A stored dataset's slot is asked once, before any replica. The datanodes of an outside source's
//! slot take the place of replicas, since each can fetch what it lacks.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use phdfs_common::{
    buffers::BufferPool,
    ids::NodeId,
    transport::{Dialer, MAX_QUEUE_WAIT, TransportError, unless_shed},
};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::{PieceRequest, PileSource, hedge::Pace, request::ReadRequest, routing::Fetch};
use crate::{
    Config, Error, ErrorKind, Result,
    cluster::{Datanodes, Grants, Lanes, Locator, Namenodes, SMALL_REQUEST_BYTES, present},
    error::Detail,
    retry::Retry,
    stats::Counters,
};

/// How long a retry waits to hear where its piles are now.
const NAMENODE_PATIENCE: Duration = Duration::from_millis(500);
/// The number that every hedge has as a fetch, which puts it before all others.
const HEDGE: u64 = 0;

pub(crate) struct ClusterSource {
    dialer: Arc<Dialer>,
    pub lanes: Lanes,
    pub locator: Locator,
    pub grants: Arc<Grants>,
    pub datanodes: Arc<Datanodes>,
    buffers: BufferPool,
    timeout: Duration,
    pace: Pace,
    next_fetch: AtomicU64,
    counters: Arc<Counters>,
}

/// A request's outcomes, each with the position of its want.
type Answer = (NodeId, Vec<(usize, u32)>, Vec<Result<Bytes>>);

impl ClusterSource {
    pub fn new(
        dialer: Arc<Dialer>,
        namenodes: Arc<Namenodes>,
        config: &Config,
        counters: Arc<Counters>,
    ) -> Arc<Self> {
        let lanes = Lanes::like(dialer.clone());
        Arc::new(Self {
            datanodes: Datanodes::new(dialer.clone(), lanes.count()),
            lanes,
            dialer,
            grants: Grants::new(namenodes.clone()),
            locator: Locator::new(namenodes),
            buffers: BufferPool::new(config.memory_budget.as_u64() as usize / 3),
            timeout: config.timeout,
            pace: Pace::default(),
            next_fetch: AtomicU64::new(HEDGE + 1),
            counters,
        })
    }

    async fn fetch_all(self: Arc<Self>, mut fetch: Fetch) -> Vec<Result<Bytes>> {
        let mut pending = fetch.pending();
        match self.locator.locate(&fetch.piles(&pending)).await {
            Ok(places) => fetch.set_places(&pending, places),
            Err(error) => return vec![Err(error); fetch.outcomes.len()],
        }
        // In the background, so that reading still needs no namenode.
        if let Some((pile, Some(place))) =
            pending.first().map(|&at| (fetch.pile(at), &fetch.places[at]))
            && !place.is_in_table
            && self.locator.is_check_due(2 * self.timeout)
        {
            let (source, place) = (self.clone(), place.clone());
            tokio::spawn(async move { source.locator.check_slot(pile, &place).await });
        }
        if fetch.places.iter().flatten().any(|place| place.copy.is_some()) {
            pending = self.ask_copies(&mut fetch, pending).await;
        }
        let (mut retry, began) = (Retry::new(self.timeout), Instant::now());
        let (mut has_asked_namenode, mut refreshing) = (false, None);
        loop {
            let asked = pending.len();
            pending = self.round(&mut fetch, pending).await;
            let has_waited =
                std::mem::take(&mut fetch.has_waited) && began.elapsed() < MAX_QUEUE_WAIT;
            // A slow source answers a part at a time, and a crowded datanode keeps callers waiting.
            if pending.len() < asked || has_waited {
                retry = Retry::new(self.timeout);
            }
            if has_asked_namenode {
                pending.retain(|&at| !fetch.is_hopeless(at));
            }
            let Some(&first) = pending.first() else { return fetch.outcomes };
            let cause = fetch.outcomes[first].clone().err().unwrap_or(Detail::NoReplica.into());
            if !retry.again(&cause).await {
                return fetch.outcomes;
            }
            // A datanode that has just fallen silent may only be swamped by a job that is starting,
            // whose processes would then all swamp the namenode too.
            if has_waited
                || (cause.is_silence() && self.datanodes.has_suspect_newer_than(self.timeout / 3))
            {
                fetch.failed.clear();
                continue;
            }
            let (asked, answer) = refreshing.get_or_insert_with(|| {
                let (source, piles) = (self.clone(), fetch.piles(&pending));
                let refresh = async move { source.locator.refresh(&piles).await };
                (pending.clone(), AbortOnDropHandle::new(tokio::spawn(refresh)))
            });
            // Without a namenode the known places are still worth another try.
            if let Ok(answer) = tokio::time::timeout(NAMENODE_PATIENCE, answer).await {
                if let Ok(Ok(fresh)) = answer {
                    fetch.set_places(asked, fresh);
                }
                (has_asked_namenode, refreshing) = (true, None);
            }
            fetch.failed.clear();
        }
    }

    /// Gives slots one turn, and returns the wants that are left for the replicas.
    async fn ask_copies(self: &Arc<Self>, fetch: &mut Fetch, pending: Vec<usize>) -> Vec<usize> {
        let mut left = Vec::new();
        let requests = fetch.assign(&pending, true, &self.datanodes, &mut left);
        for (_, wants, outcomes) in self.send_all(requests, fetch.number).await {
            for ((at, _), outcome) in wants.into_iter().zip(outcomes) {
                match outcome {
                    Ok(bytes) => fetch.outcomes[at] = Ok(bytes),
                    Err(_) => left.push(at),
                }
            }
        }
        fetch.sort(&mut left);
        left
    }

    /// Gives each replica at most one turn, and returns the wants that none could serve.
    async fn round(self: &Arc<Self>, fetch: &mut Fetch, mut pending: Vec<usize>) -> Vec<usize> {
        let mut unserved = Vec::new();
        while !pending.is_empty() {
            let requests = fetch.assign(&pending, false, &self.datanodes, &mut unserved);
            pending.clear();
            for (node, wants, outcomes) in self.send_all(requests, fetch.number).await {
                for ((at, _), outcome) in wants.into_iter().zip(outcomes) {
                    if let Err(error) = &outcome {
                        fetch.has_waited |= error.is_after_wait();
                        let (pile, failure) = (fetch.pile(at), (node, error.kind()));
                        let failures = fetch.failed.entry(pile).or_default();
                        if !failures.contains(&failure) {
                            tracing::debug!("pile {pile}: {error}");
                            failures.push(failure);
                        }
                        pending.push(at);
                    }
                    // That a stripe lacks members says more than that one of them does not answer.
                    if outcome.is_ok()
                        || !fetch.outcomes[at].as_ref().is_err_and(Error::is_of_stripe)
                    {
                        fetch.outcomes[at] = outcome;
                    }
                }
            }
            fetch.sort(&mut pending);
        }
        fetch.sort(&mut unserved);
        unserved
    }

    async fn send_all(self: &Arc<Self>, mut requests: Vec<ReadRequest>, fetch: u64) -> Vec<Answer> {
        let send = |mut request: ReadRequest, lane, dialer: Arc<Dialer>| {
            let (source, datanode) = (self.clone(), request.backlog.datanode.clone());
            let (was_suspect, turn) = (datanode.is_suspect(), datanode.turn(lane, fetch));
            async move {
                let _turn = turn.await;
                // Requests that queued for a datanode which has died since do not each wait for it.
                let outcomes = if !was_suspect && datanode.is_suspect() {
                    source.fail(&request, TransportError::Silent)
                } else {
                    request.read.upcoming.extend(datanode.take_upcoming(request.read.slot));
                    source.send(&request, &dialer, fetch == HEDGE).await
                };
                (request.peer.node, request.wants, outcomes)
            }
        };
        let is_large = |request: &ReadRequest| request.reply_bytes > SMALL_REQUEST_BYTES;
        if let [only] = &requests[..]
            && !is_large(only)
            && only.backlog.datanode.has_spare_turns()
        {
            return vec![send(requests.remove(0), None, self.dialer.clone()).await];
        }
        let mut tasks = JoinSet::new();
        for request in requests {
            let lane =
                is_large(&request).then(|| request.backlog.datanode.next_lane(request.peer.node));
            match lane.map(|lane| self.lanes.get(lane)) {
                Some(Ok((dialer, runtime))) => {
                    tasks.spawn_on(send(request, lane, dialer), &runtime)
                }
                // Where no thread can be started, the caller's runtime will do.
                _ => tasks.spawn(send(request, lane, self.dialer.clone())),
            };
        }
        let mut answers = Vec::with_capacity(tasks.len());
        while let Some(answer) = tasks.join_next().await {
            match answer.map_err(Error::from) {
                Ok(answer) => answers.push(answer),
                // The runtime is stopping, and is about to drop this task too.
                Err(_) => std::future::pending().await,
            }
        }
        answers
    }

    async fn send(
        self: &Arc<Self>,
        request: &ReadRequest,
        dialer: &Dialer,
        is_hedge: bool,
    ) -> Vec<Result<Bytes>> {
        self.counters.datanode_requests.add(1);
        let (sent_at, answer) = (Instant::now(), self.ask(request, dialer));
        let hedge = async {
            tokio::time::sleep(self.pace.hedge_after()).await;
            self.clone().hedge(request).await
        };
        // Another datanode would only fetch from the source what this one has or is fetching.
        let is_stored = !request.read.is_outside();
        let answer = tokio::select! {
            biased;
            answer = answer => answer,
            Some(outcomes) = hedge, if is_stored && !is_hedge => {
                self.counters.hedged_requests.add(1);
                self.datanodes.was_slow(&request.peer);
                return outcomes;
            }
        };
        match answer {
            Ok(outcomes) => {
                request.backlog.datanode.has_answered.store(true, Relaxed);
                if is_stored {
                    self.pace.note(sent_at.elapsed());
                }
                let bytes = outcomes.iter().flatten().map(|bytes| bytes.len() as u64);
                self.counters.fetched_bytes.add(bytes.sum());
                outcomes
            }
            Err(cause) => self.fail(request, cause),
        }
    }

    /// The outcomes of a request that its datanode did not answer.
    fn fail(&self, request: &ReadRequest, cause: TransportError) -> Vec<Result<Bytes>> {
        self.datanodes.failed(&request.peer);
        let error = Detail::Datanode { address: request.peer.address.clone(), cause };
        vec![Err(error.into()); request.wants.len()]
    }

    /// Sends a request, and again with each grant that the datanode wants to see first.
    async fn ask(
        &self,
        request: &ReadRequest,
        dialer: &Dialer,
    ) -> Result<Vec<Result<Bytes>>, TransportError> {
        let mut shown = Vec::new();
        loop {
            let outcomes =
                unless_shed(|| request.send(dialer, &self.buffers, self.timeout)).await?;
            let wanted = outcomes.first().and_then(|first| first.as_ref().err()?.wanted_grant());
            let Some(dataset) = wanted.filter(|dataset| !shown.contains(dataset)) else {
                return Ok(outcomes);
            };
            shown.push(dataset);
            let grant = tokio::time::timeout(self.timeout, self.grants.get(dataset)).await;
            let grant = grant.map_err(|_| TransportError::Stalled)?;
            let presented = async { present(dialer, &request.peer, grant?.into()).await };
            if let Err(error) = presented.await {
                return Ok(vec![Err(error); outcomes.len()]);
            }
        }
    }

    /// Fetches all that a `slow` request is for from other replicas, if that can be done.
    fn hedge(
        self: Arc<Self>,
        slow: &ReadRequest,
    ) -> BoxFuture<'static, Option<Vec<Result<Bytes>>>> {
        let (mut fetch, slow) = (Fetch::new(HEDGE, slow.pieces().collect()), slow.peer.node);
        Box::pin(async move {
            let pending = fetch.pending();
            let piles = fetch.piles(&pending);
            let places = self.locator.locate(&piles).await.ok()?;
            places
                .iter()
                .all(|place| place.as_ref().is_some_and(|place| place.replicas.len() > 1))
                .then_some(())?;
            fetch.set_places(&pending, places);
            fetch
                .failed
                .extend(piles.into_iter().map(|pile| (pile, vec![(slow, ErrorKind::Unavailable)])));
            let unserved = self.round(&mut fetch, pending).await;
            unserved.is_empty().then_some(fetch.outcomes)
        })
    }
}

impl PileSource for ClusterSource {
    fn fetch(self: Arc<Self>, wants: Vec<PieceRequest>) -> BoxFuture<'static, Vec<Result<Bytes>>> {
        let fetch = Fetch::new(self.next_fetch.fetch_add(1, Relaxed), wants);
        Box::pin(self.fetch_all(fetch))
    }

    fn breadth(&self) -> usize {
        self.datanodes.count()
    }
}
