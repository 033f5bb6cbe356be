//! Fetching entries from datanodes.
//!
//! A fetch sorts what is wanted by pile and entry, picks a replica for each pile, and sends each
//! datanode requests of about a megabyte, a few at a time. Whatever fails, by error, timeout or
//! checksum, goes round again to a replica that has not failed it yet. When a pile has none left,
//! the namenode is asked where it is now, and the replicas get another turn until time is up.
//!
//! A large fetch runs on a *lane*, a thread with connections of its own. A small one stays on its
//! caller's runtime, where it wakes no other thread.
//!
//! A request that is unusually slow is *hedged*: its wants go to the other replicas too, and the
//! first whole answer counts.
//!
//! A stored dataset's slot is asked once, before any replica. The datanodes of an outside source's
//! slot take the place of replicas, since each can fetch what it lacks.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use phdfs_common::{
    buffers::BufferPool,
    ids::{DatasetId, NodeId, PileId},
    transport::{BulkDialers, Dialer, TransportError},
    wire::{Peer, access::Granted, namenode::BlockLocation, slots::SlotOf},
};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::{PieceRequest, PileSource, hedge::Pace, request::ReadRequest};
use crate::{
    Config, Error, ErrorKind, Result,
    cluster::{Datanodes, Grants, Locations, Locator, Namenodes, Place, distance, present},
    error::Detail,
    retry::Retry,
    stats::Counters,
};

/// A request this small does not queue behind prefetching.
const SMALL_REQUEST_BYTES: usize = 256 << 10;

pub(crate) struct ClusterSource {
    dialer: Arc<Dialer>,
    pub bulk: BulkDialers,
    locator: Locator,
    pub grants: Arc<Grants>,
    datanodes: Arc<Datanodes>,
    buffers: BufferPool,
    timeout: Duration,
    pace: Pace,
    counters: Arc<Counters>,
}

/// All that a client needs to fetch an open dataset's piles with no namenode.
#[derive(Serialize, Deserialize)]
pub(crate) struct Routes {
    locations: Vec<BlockLocation>,
    /// An admin needs none.
    grant: Option<Granted>,
}

/// One fetch's progress.
struct Fetch {
    wants: Vec<PieceRequest>,
    outcomes: Vec<Result<Bytes>>,
    /// The replicas that have failed each pile in this round, and how.
    failed: HashMap<PileId, Vec<(NodeId, ErrorKind)>>,
    is_hedge: bool,
    dialer: Arc<Dialer>,
}

impl Fetch {
    fn new(wants: Vec<PieceRequest>, is_hedge: bool, dialer: Arc<Dialer>) -> Self {
        let outcomes = vec![Ok(Bytes::new()); wants.len()];
        Self { wants, outcomes, failed: HashMap::new(), is_hedge, dialer }
    }

    fn pile(&self, position: usize) -> PileId {
        self.wants[position].piece.pile
    }

    fn piles(&self, sorted_positions: &[usize]) -> Vec<PileId> {
        let mut piles: Vec<_> = sorted_positions.iter().map(|&at| self.pile(at)).collect();
        piles.dedup();
        piles
    }

    fn sort(&self, positions: &mut [usize]) {
        positions.sort_by_cached_key(|&at| (self.pile(at), self.wants[at].piece.entry));
    }

    fn fail(&mut self, positions: &[usize], error: &Error) {
        positions.iter().for_each(|&at| self.outcomes[at] = Err(error.clone()));
    }

    /// Whether every replica answered for this want, and answered wrongly.
    fn is_hopeless(&self, position: usize) -> bool {
        let failures = self.failed.get(&self.pile(position));
        failures.is_some_and(|all| all.iter().all(|(_, kind)| *kind != ErrorKind::Unavailable))
    }
}

impl ClusterSource {
    pub fn new(
        dialer: Arc<Dialer>,
        namenodes: Arc<Namenodes>,
        config: &Config,
        counters: Arc<Counters>,
    ) -> Arc<Self> {
        Arc::new(Self {
            bulk: BulkDialers::like(&dialer),
            datanodes: Datanodes::new(dialer.clone()),
            dialer,
            grants: Grants::new(namenodes.clone()),
            locator: Locator::new(namenodes),
            buffers: BufferPool::new(config.memory_budget.as_u64() as usize / 3),
            timeout: config.timeout,
            pace: Pace::default(),
            counters,
        })
    }

    /// Learns where all of a dataset's piles are, so that reading it needs no namenode. It always
    /// asks, since a slot may have come or gone.
    pub async fn preload(&self, piles: &[PileId]) -> Result<Locations> {
        self.locator.preload(piles).await
    }

    /// What another client can [adopt](ClusterSource::adopt).
    pub fn routes(&self, dataset: DatasetId, locations: &Locations) -> Routes {
        Routes { locations: locations.to_vec(), grant: self.grants.held(dataset) }
    }

    /// Reads `dataset` by another client's `routes` from now on. They may be old, so a namenode is
    /// asked for the present ones, but nothing waits for its answer. It needs a tokio runtime.
    pub fn adopt(self: &Arc<Self>, dataset: DatasetId, routes: Routes) -> Locations {
        if let Some(grant) = routes.grant {
            self.grants.adopt(dataset, grant);
        }
        let locations = Arc::new(routes.locations);
        self.locator.adopt(&locations);
        let (source, adopted) = (self.clone(), locations.clone());
        tokio::spawn(async move { source.locator.update(&adopted).await });
        locations
    }

    async fn fetch_all(
        self: Arc<Self>,
        wants: Vec<PieceRequest>,
        dialer: Arc<Dialer>,
    ) -> Vec<Result<Bytes>> {
        let mut pending: Vec<_> =
            (0..wants.len()).filter(|&at| !wants[at].range.is_empty()).collect();
        let mut fetch = Fetch::new(wants, false, dialer);
        fetch.sort(&mut pending);
        let mut places = match self.locator.locate(&fetch.piles(&pending)).await {
            Ok(places) => places,
            Err(error) => return vec![Err(error); fetch.wants.len()],
        };
        // In the background, so that reading still needs no namenode.
        if let Some((&pile, place)) = places.iter().next()
            && self.locator.is_check_due(2 * self.timeout)
        {
            let (source, place) = (self.clone(), place.clone());
            tokio::spawn(async move { source.locator.check_slot(pile, &place).await });
        }
        pending = self.ask_copies(&mut fetch, pending, &places).await;
        let mut retry = Retry::new(self.timeout);
        let mut is_first_round = true;
        loop {
            let asked = pending.len();
            pending = self.round(&mut fetch, pending, &places).await;
            // A slow source answers a part at a time.
            if pending.len() < asked {
                retry = Retry::new(self.timeout);
            }
            if !is_first_round {
                pending.retain(|&at| !fetch.is_hopeless(at));
            }
            let Some(&first) = pending.first() else { return fetch.outcomes };
            let cause = fetch.outcomes[first].clone().err().unwrap_or(Detail::NoReplica.into());
            if !retry.again(&cause).await {
                return fetch.outcomes;
            }
            // Without a namenode the known places are still worth another try.
            if let Ok(fresh) = self.locator.refresh(&fetch.piles(&pending)).await {
                places = fresh;
            }
            fetch.failed.clear();
            is_first_round = false;
        }
    }

    /// Gives slots one turn, and returns the wants that are left for the replicas.
    async fn ask_copies(
        self: &Arc<Self>,
        fetch: &mut Fetch,
        pending: Vec<usize>,
        places: &HashMap<PileId, Arc<Place>>,
    ) -> Vec<usize> {
        // A datanode that is down is not worth a wait while there are replicas.
        let is_up = |copy: &Arc<Place>| {
            copy.replicas.iter().any(|peer| !self.datanodes.is_suspect(peer.node))
        };
        let copies = places
            .iter()
            .filter_map(|(&pile, place)| Some((pile, place.copy.clone().filter(is_up)?)));
        let copies: HashMap<_, _> = copies.collect();
        if copies.is_empty() {
            return pending;
        }
        let (asked, mut left): (Vec<_>, Vec<_>) =
            pending.into_iter().partition(|&at| copies.contains_key(&fetch.pile(at)));
        let requests = self.assign(fetch, &asked, &copies, &mut left);
        for (request, outcomes) in self.send_all(requests, fetch).await {
            for ((at, _), outcome) in request.wants.into_iter().zip(outcomes) {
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
    async fn round(
        self: &Arc<Self>,
        fetch: &mut Fetch,
        mut pending: Vec<usize>,
        places: &HashMap<PileId, Arc<Place>>,
    ) -> Vec<usize> {
        let mut unserved = Vec::new();
        while !pending.is_empty() {
            let requests = self.assign(fetch, &pending, places, &mut unserved);
            pending.clear();
            for (request, outcomes) in self.send_all(requests, fetch).await {
                for ((at, want), outcome) in request.wants.into_iter().zip(outcomes) {
                    if let Err(error) = &outcome {
                        let failure = (request.peer.node, error.kind());
                        let failures = fetch.failed.entry(want.piece.pile).or_default();
                        if !failures.contains(&failure) {
                            tracing::debug!("pile {}: {error}", want.piece.pile);
                            failures.push(failure);
                        }
                        pending.push(at);
                    }
                    fetch.outcomes[at] = outcome;
                }
            }
            fetch.sort(&mut pending);
        }
        fetch.sort(&mut unserved);
        unserved
    }

    fn assign(
        &self,
        fetch: &mut Fetch,
        pending: &[usize],
        places: &HashMap<PileId, Arc<Place>>,
        unserved: &mut Vec<usize>,
    ) -> Vec<ReadRequest> {
        let mut requests: Vec<ReadRequest> = Vec::new();
        let mut filling = HashMap::<(NodeId, Option<SlotOf>), usize>::new();
        let runs: Vec<_> = pending.chunk_by(|&a, &b| fetch.pile(a) == fetch.pile(b)).collect();
        for run in runs {
            let pile = fetch.pile(run[0]);
            let Some(place) = places.get(&pile) else {
                fetch.fail(run, &Detail::Freed.into());
                continue;
            };
            let Some(peer) = self.choose(pile, place, fetch.failed.get(&pile)) else {
                if place.replicas.is_empty() {
                    let none = place.slot.map_or(Detail::NoReplica, |_| Detail::NoWorker);
                    fetch.fail(run, &none.into());
                }
                unserved.extend(run);
                continue;
            };
            let open = filling.entry((peer.node, place.slot)).or_insert(usize::MAX);
            for &at in run {
                let want = &fetch.wants[at];
                if !requests.get(*open).is_some_and(|request| request.has_room_for(want)) {
                    *open = requests.len();
                    requests.push(ReadRequest::new(peer.clone(), place.slot));
                }
                requests[*open].push(place.block, at, want);
            }
        }
        requests
    }

    /// Every client prefers the same replica of a pile, so the datanodes' page caches add up
    /// where they would otherwise hold copies of each other.
    fn choose<'a>(
        &self,
        pile: PileId,
        place: &'a Place,
        failed: Option<&Vec<(NodeId, ErrorKind)>>,
    ) -> Option<&'a Peer> {
        let has_failed = |peer: &Peer| failed.into_iter().flatten().any(|f| f.0 == peer.node);
        place
            .replicas
            .iter()
            .filter(|peer| !has_failed(peer))
            .min_by_key(|peer| (self.datanodes.is_suspect(peer.node), distance(pile, peer.node)))
    }

    async fn send_all(
        self: &Arc<Self>,
        mut requests: Vec<ReadRequest>,
        fetch: &Fetch,
    ) -> Vec<(ReadRequest, Vec<Result<Bytes>>)> {
        let send = |request| self.clone().send(request, fetch.is_hedge, fetch.dialer.clone());
        if requests.len() == 1 {
            return vec![send(requests.remove(0)).await];
        }
        let mut tasks: JoinSet<_> = requests.into_iter().map(send).collect();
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
        self: Arc<Self>,
        request: ReadRequest,
        is_hedge: bool,
        dialer: Arc<Dialer>,
    ) -> (ReadRequest, Vec<Result<Bytes>>) {
        let node = request.peer.node;
        let was_suspect = self.datanodes.is_suspect(node);
        let mut _turn = None;
        if request.reply_bytes > SMALL_REQUEST_BYTES {
            _turn = self.datanodes.turn(node).await;
        }
        // Requests that queued for a datanode which has died since do not each wait for it.
        let answer = if !was_suspect && self.datanodes.is_suspect(node) {
            Err(TransportError::Silent)
        } else {
            self.counters.datanode_requests.add(1);
            let (sent_at, answer) = (Instant::now(), self.ask(&request, &dialer));
            let hedge = async {
                tokio::time::sleep(self.pace.hedge_after()).await;
                self.clone().hedge(request.peer.node, &request.wants, dialer.clone()).await
            };
            // Another datanode would only fetch from the source what this one has or is fetching.
            let is_stored = !request.read.is_outside();
            let answer = tokio::select! {
                biased;
                answer = tokio::time::timeout(self.timeout, answer) => Ok(answer),
                Some(outcomes) = hedge, if is_stored && !is_hedge => Err(outcomes),
            };
            match answer {
                Ok(Ok(Ok(outcomes))) => {
                    if is_stored {
                        self.pace.note(sent_at.elapsed());
                    }
                    Ok(outcomes)
                }
                Ok(failure) => failure.unwrap_or(Err(TransportError::Stalled)),
                Err(outcomes) => {
                    self.counters.hedged_requests.add(1);
                    self.datanodes.was_slow(&request.peer);
                    return (request, outcomes);
                }
            }
        };
        let outcomes = match answer {
            Ok(outcomes) => {
                self.counters.fetched_bytes.add(request.served_bytes(&outcomes) as u64);
                outcomes
            }
            Err(cause) => {
                self.datanodes.failed(&request.peer);
                let error = Detail::Datanode { address: request.peer.address.clone(), cause };
                vec![Err(error.into()); request.wants.len()]
            }
        };
        (request, outcomes)
    }

    /// Sends a request, and again with each grant that the datanode wants to see first.
    async fn ask(
        &self,
        request: &ReadRequest,
        dialer: &Dialer,
    ) -> Result<Vec<Result<Bytes>>, TransportError> {
        let mut shown = Vec::new();
        loop {
            let outcomes = request.send(dialer, &self.buffers).await?;
            let wanted = outcomes.first().and_then(|first| first.as_ref().err()?.wanted_grant());
            let Some(dataset) = wanted.filter(|dataset| !shown.contains(dataset)) else {
                return Ok(outcomes);
            };
            shown.push(dataset);
            let presented = async {
                present(dialer, &request.peer, self.grants.get(dataset).await?.into()).await
            };
            if let Err(error) = presented.await {
                return Ok(vec![Err(error); outcomes.len()]);
            }
        }
    }

    /// Fetches all of `wants` from replicas other than `slow`, if that can be done.
    fn hedge(
        self: Arc<Self>,
        slow: NodeId,
        wants: &[(usize, PieceRequest)],
        dialer: Arc<Dialer>,
    ) -> BoxFuture<'static, Option<Vec<Result<Bytes>>>> {
        let mut fetch =
            Fetch::new(wants.iter().map(|(_, want)| want.clone()).collect(), true, dialer);
        Box::pin(async move {
            let pending: Vec<_> = (0..fetch.wants.len()).collect();
            let piles = fetch.piles(&pending);
            let places = self.locator.locate(&piles).await.ok()?;
            let has_other = |pile| places.get(pile).is_some_and(|place| place.replicas.len() > 1);
            piles.iter().all(has_other).then_some(())?;
            let failure = |pile| (pile, vec![(slow, ErrorKind::Unavailable)]);
            fetch.failed.extend(piles.into_iter().map(failure));
            self.round(&mut fetch, pending, &places).await.is_empty().then_some(fetch.outcomes)
        })
    }
}

impl PileSource for ClusterSource {
    fn fetch(self: Arc<Self>, wants: Vec<PieceRequest>) -> BoxFuture<'static, Vec<Result<Bytes>>> {
        let bytes: usize = wants.iter().map(|want| want.range.len()).sum();
        // Where no thread can be started, the caller's runtime will do.
        let lane = (bytes > SMALL_REQUEST_BYTES).then(|| self.bulk.next().ok()).flatten();
        let Some((dialer, lane)) = lane else {
            let dialer = self.dialer.clone();
            return Box::pin(self.fetch_all(wants, dialer));
        };
        let count = wants.len();
        let fetch = AbortOnDropHandle::new(lane.spawn(self.fetch_all(wants, dialer)));
        Box::pin(async move { fetch.await.unwrap_or_else(|stop| vec![Err(stop.into()); count]) })
    }
}
