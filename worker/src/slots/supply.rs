//! A worker's connections to outside sources, and fetching what readers want and the slot store
//! lacks.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures::StreamExt;
use parking_lot::Mutex;
use phdfs_client::{
    Result,
    internal::{Connection, Object, OnOutage, Source},
};
use phdfs_common::{
    ids::{DatasetId, PileId},
    slot_store::{Miss, Supplier, Supplies},
    stored::Origin,
    transport::{Lane, cores},
    wire::{
        Refusal,
        slots::{Origins, SourceFault},
    },
};
use tokio::{
    runtime,
    sync::{OnceCell, Semaphore},
};
use tokio_util::task::AbortOnDropHandle;

/// The requests that one worker has open at sources: for loading, and for readers who wait.
pub(super) const LOADS_AT_ONCE: usize = 32;
const DEMANDS_AT_ONCE: usize = 128;
/// So many objects or piles are taken to mean that the source itself is failing.
pub(super) const MAX_FAILED_IN_A_ROW: usize = 16;
/// Well within a reader's usual timeout. It asks again for what it did not get.
const ANSWER_WITHIN: Duration = Duration::from_secs(8);
/// A connection that fails is made anew, with credentials that may be newer, but not more often.
const RECONNECT_AFTER: Duration = Duration::from_secs(1);
/// Rotated keys are picked up in time even if nothing fails.
const CONNECTION_LIFE: Duration = Duration::from_secs(900);

type CachedSource = Arc<OnceCell<Result<Arc<Source>, Refusal>>>;

pub(super) struct Sources {
    pub connection: Connection,
    pub loads: Semaphore,
    demands: Arc<Semaphore>,
    /// The threads that fetch what readers miss. Each is started when it is first needed.
    lanes: Mutex<VecDeque<Lane>>,
    /// By URL, each with when it was made. Each runtime has its own, since a request on another's
    /// socket would wake two threads twice.
    connected: Mutex<HashMap<(String, runtime::Id), (Instant, CachedSource)>>,
}

impl Sources {
    pub fn new(connection: Connection) -> Self {
        let (loads, demands) =
            (Semaphore::new(LOADS_AT_ONCE), Semaphore::new(DEMANDS_AT_ONCE).into());
        Self { connection, loads, demands, lanes: Mutex::default(), connected: Mutex::default() }
    }

    /// Where no thread can be started, the caller's runtime will do.
    fn next_lane(&self) -> runtime::Handle {
        let (mut lanes, demands) = (self.lanes.lock(), self.demands.clone());
        let is_busy = move || demands.available_permits() < DEMANDS_AT_ONCE / 2;
        let next = match lanes.len() < cores().div_ceil(2) {
            true => Lane::start_batching(is_busy).ok(),
            false => lanes.pop_front(),
        };
        let runtime = next.as_ref().map(|lane| lane.runtime.clone());
        lanes.extend(next);
        runtime.unwrap_or_else(runtime::Handle::current)
    }

    /// Does `work` with the source at `url`.
    pub async fn with<T, F: Future<Output = Result<T, Refusal>>>(
        &self,
        url: &str,
        work: impl FnOnce(Arc<Source>) -> F,
    ) -> Result<T, Refusal> {
        let cached = {
            let mut connected = self.connected.lock();
            connected.retain(|_, (made, _)| made.elapsed() < CONNECTION_LIFE);
            let new = || (Instant::now(), CachedSource::default());
            connected
                .entry((url.to_owned(), runtime::Handle::current().id()))
                .or_insert_with(new)
                .1
                .clone()
        };
        let connect = || async {
            let address = url.parse().map_err(|error| Refusal::Malformed(format!("{error}")))?;
            Source::connect(address, OnOutage::Fail).await.map(Arc::new)
        };
        let outcome = match cached.get_or_init(connect).await.clone() {
            Ok(source) => work(source).await,
            Err(refusal) => Err(refusal),
        };
        if outcome.as_ref().is_err_and(|refusal| !is_changed(refusal)) {
            let mut connected = self.connected.lock();
            connected.retain(|(own, _), (made, _)| own != url || made.elapsed() < RECONNECT_AFTER);
        }
        outcome
    }

    /// Reads a span of the entry that stands for `origin`.
    pub async fn read(
        &self,
        url: &str,
        origin: &Origin,
        span: Range<u32>,
    ) -> Result<Bytes, Refusal> {
        let Origin { path, size, tag, attributes, offset, len } = origin.clone();
        let edge = |at: u32| offset + u64::from(at.min(len));
        let (object, span) =
            (Object { path, size, tag, attributes }, edge(span.start)..edge(span.end));
        self.with(url, |source| async move { source.read(&object, span).await }).await
    }

    /// The source's URL, and what each entry stands for.
    pub async fn origins(
        &self,
        dataset: DatasetId,
        entries: &[(PileId, u32)],
    ) -> Result<(String, Vec<Option<Origin>>)> {
        let (mut url, mut origins) = (String::new(), Vec::with_capacity(entries.len()));
        for entries in entries.chunks(Origins::MAX_ENTRIES) {
            let call = Origins { dataset, entries: entries.into() };
            let found = self.connection.namenodes.call(call).await?;
            url = found.url;
            origins.extend(found.origins);
        }
        Ok((url, origins))
    }

    /// Fills in `outcomes` as they come. It gives up on the rest once the source itself fails.
    async fn supply(
        &self,
        dataset: DatasetId,
        misses: Vec<Miss>,
        outcomes: &mut [Option<Result<Bytes, Refusal>>],
    ) -> Result<(), Refusal> {
        let entries: Vec<_> = misses.iter().map(|miss| (miss.pile, miss.entry)).collect();
        let found = self.origins(dataset, &entries).await;
        let no_leader = Refusal::NotLeader { leader: None };
        let (url, origins) =
            found.map_err(|error| error.refusal().cloned().unwrap_or(no_leader))?;
        let url = &url;
        let fetch = |(at, (miss, origin)): (usize, (Miss, Option<Origin>))| async move {
            let Some(origin) = origin else {
                return (at, Err(Refusal::NotFound("the listed file".into())));
            };
            let _permit = self.demands.acquire().await;
            (at, self.read(url, &origin, miss.span).await)
        };
        let wanted = futures::stream::iter(misses.into_iter().zip(origins).enumerate());
        let mut fetched = wanted.map(fetch).buffer_unordered(DEMANDS_AT_ONCE).boxed();
        let mut failed_in_a_row: usize = 0;
        while let Some((at, outcome)) = fetched.next().await {
            match &outcome {
                Err(refusal @ Refusal::Source { fault: SourceFault::Unreachable, .. }) => {
                    failed_in_a_row += 1;
                    if failed_in_a_row == MAX_FAILED_IN_A_ROW {
                        return Err(refusal.clone());
                    }
                }
                _ => failed_in_a_row = 0,
            }
            outcomes[at] = Some(outcome);
        }
        Ok(())
    }
}

fn is_changed(refusal: &Refusal) -> bool {
    matches!(refusal, Refusal::Source { fault: SourceFault::Changed, .. })
}

pub(super) fn is_denied(refusal: &Refusal) -> bool {
    matches!(refusal, Refusal::Source { fault: SourceFault::Denied, .. })
}

impl Supplier for Sources {
    fn fetch(self: Arc<Self>, dataset: DatasetId, misses: Vec<Miss>) -> Supplies {
        let (count, lane) = (misses.len(), self.next_lane());
        let supplies = AbortOnDropHandle::new(lane.spawn(async move {
            let mut outcomes = vec![None; count];
            let supply = self.supply(dataset, misses, &mut outcomes);
            let ended = tokio::time::timeout(ANSWER_WITHIN, supply).await;
            let rest = ended.ok().and_then(Result::err).unwrap_or(Refusal::SlowSource);
            outcomes
                .into_iter()
                .map(|outcome| outcome.unwrap_or_else(|| Err(rest.clone())))
                .collect()
        }));
        Box::pin(
            async move { supplies.await.unwrap_or_else(|_| vec![Err(Refusal::Stopping); count]) },
        )
    }
}
