//! The worker's part in slots: keeping its datanode's slot store as the leader's duties say.
//!
//! Each slot has a task that makes *passes*. A pass plans, drops what is not planned, lists the
//! source if that is due, and loads what is missing. It starts from what the slot store and the
//! namenode have, so one that is cut short by a failure, a restart or a new leader is simply made
//! again.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use parking_lot::Mutex;
use phdfs_client::{Error, Result, internal::Connection};
use phdfs_common::{
    ids::{DatasetId, PileId},
    slot_store::SlotStore,
    wire::{
        Refusal,
        slots::{Amount, Duty, KeepSlots, PileLoad, Problem, SlotPiles, SlotReport},
    },
};
use tokio::{
    sync::{Semaphore, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    listing,
    load::{self, Gaps},
    plan::Plan,
    supply::{MAX_FAILED_IN_A_ROW, Sources, is_denied},
};

/// For all of a datanode's slots together. Each takes up to twice its size in memory.
const PILES_AT_ONCE: usize = 8;
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A dataset that keeps changing is planned for at most this often.
const PASS_FOR: Duration = Duration::from_secs(5);

/// What the tasks of all slots share.
struct Keeper {
    slot_store: Arc<dyn SlotStore>,
    sources: Arc<Sources>,
    load_permits: Semaphore,
}

/// The handle of a [`SlotLoader`]'s task. Dropping it stops the task.
struct LoaderHandle {
    /// With the number of piles that the slot store has lost, since each loss calls for a pass too.
    duty: watch::Sender<(Duty, u64)>,
    report: Arc<Mutex<SlotReport>>,
    _task: AbortOnDropHandle<()>,
}

/// Keeps the slots of the datanode that has `slot_store`, until the future is dropped.
pub(crate) async fn keep(connection: Connection, slot_store: Arc<dyn SlotStore>) {
    let sources = Arc::new(Sources::new(connection));
    slot_store.supply_from(sources.clone());
    let keeper =
        Arc::new(Keeper { slot_store, sources, load_permits: Semaphore::new(PILES_AT_ONCE) });
    let mut loaders = HashMap::<DatasetId, LoaderHandle>::new();
    let mut cached = None;
    loop {
        let reports = loaders.iter().map(|(&id, slot)| (id, keeper.report(id, slot))).collect();
        let call = KeepSlots { node: keeper.slot_store.node(), reports };
        let Ok(duties) = keeper.sources.connection.namenodes.call(call).await else {
            sleep(SHORTEST_PAUSE).await;
            continue;
        };
        let datasets: HashSet<_> = duties.slots.iter().map(|duty| duty.dataset).collect();
        loaders.retain(|dataset, _| datasets.contains(dataset));
        if cached.replace(datasets.clone()).as_ref() != Some(&datasets)
            && let Err(error) =
                keeper.on_slot_store(move |slot_store| slot_store.keep_only(&datasets)).await
        {
            tracing::warn!("cannot drop the piles of a slot: {error}");
        }
        for duty in duties.slots {
            let latest = (duty.clone(), keeper.slot_store.traffic(duty.dataset).losses);
            let slot = loaders.entry(duty.dataset).or_insert_with(|| keeper.start(latest.clone()));
            slot.duty.send_if_modified(|old| std::mem::replace(old, latest) != *old);
        }
        sleep(Duration::from_millis(duties.next_in_ms).max(SHORTEST_PAUSE)).await;
    }
}

impl Keeper {
    fn start(self: &Arc<Self>, first: (Duty, u64)) -> LoaderHandle {
        let (duty, duties) = watch::channel(first);
        let (report, partial, listed) = Default::default();
        let loader = SlotLoader { keeper: self.clone(), duties, report, partial, listed };
        let report = loader.report.clone();
        LoaderHandle { duty, report, _task: AbortOnDropHandle::new(tokio::spawn(loader.run())) }
    }

    fn report(&self, dataset: DatasetId, slot: &LoaderHandle) -> SlotReport {
        let traffic = self.slot_store.traffic(dataset);
        let (hit_bytes, missed_bytes) = (traffic.hit_bytes, traffic.missed_bytes);
        SlotReport { hit_bytes, missed_bytes, ..slot.report.lock().clone() }
    }

    async fn on_slot_store(
        &self,
        work: impl FnOnce(&dyn SlotStore) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let slot_store = self.slot_store.clone();
        spawn_blocking(move || work(&*slot_store))
            .await?
            .map_err(|cause| Error::local("slots", cause))
    }

    /// Gives the pile's gaps, if it has any. While the object that caused its `earlier` ones is
    /// still denied, the others are not fetched again.
    async fn load(
        &self,
        duty: &Duty,
        pile: PileLoad,
        earlier: Option<Gaps>,
    ) -> Result<Option<Gaps>> {
        let _permit = self.load_permits.acquire().await;
        let denied = earlier.as_ref().and_then(|gaps| gaps.denied.clone());
        if let (Some(source), Some((origin, _))) = (&duty.source, denied) {
            let probe = self.sources.read(&source.url, &origin, 0..1).await;
            if probe.as_ref().is_err_and(is_denied) {
                return Ok(earlier);
            }
        }
        let sources = &self.sources;
        let (block, gaps) = match duty.source {
            Some(_) => load::from_source(sources, duty, pile).await?,
            None => (load::from_replica(&sources.connection, duty.dataset, pile.id).await?, None),
        };
        let at = (duty.dataset, pile.id);
        let is_whole = gaps.is_none();
        self.on_slot_store(move |slot_store| slot_store.put(at, &block, is_whole)).await?;
        Ok(gaps)
    }
}

/// One datanode's part of one slot.
struct SlotLoader {
    keeper: Arc<Keeper>,
    duties: watch::Receiver<(Duty, u64)>,
    report: Arc<Mutex<SlotReport>>,
    /// The piles in the slot store that lack entries.
    partial: HashMap<PileId, Gaps>,
    /// The last listing that this task published. The duty may not know of it yet.
    listed: u64,
}

impl SlotLoader {
    async fn run(mut self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let duty = self.duties.borrow_and_update().0.clone();
            if let Err(error) = self.pass(&duty).await {
                self.report_problem(&duty, &error);
                let _ = timeout(pause, self.duties.changed()).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
                continue;
            }
            self.report.lock().problem = None;
            pause = SHORTEST_PAUSE;
            if self.duties.changed().await.is_err() {
                return;
            }
        }
    }

    fn report_problem(&self, duty: &Duty, error: &Error) {
        let fault = match error.refusal() {
            Some(Refusal::Source { fault, .. }) => Some(*fault),
            _ => None,
        };
        let problem = Problem { fault, message: error.to_string() };
        let earlier = self.report.lock().problem.replace(problem);
        if earlier.is_none_or(|earlier| earlier.fault != fault) {
            tracing::warn!("the slot of /{} waits: {error}", duty.dataset_name);
        }
    }

    /// The pile's live files and bytes that its copy in the slot store can serve.
    fn served(&self, pile: &PileLoad) -> Amount {
        let present = self.partial.get(&pile.id).map_or(pile.live, |gaps| gaps.present);
        Amount {
            files: pile.live.files.min(present.files),
            bytes: pile.live.bytes.min(present.bytes),
        }
    }

    async fn pass(&mut self, duty: &Duty) -> Result<()> {
        let keeper = self.keeper.clone();
        let piles = all_piles(&keeper.sources.connection, duty.dataset).await?;
        let Plan { total, wanted, allowed } = Plan::new(&piles, duty, keeper.slot_store.node());
        let (dataset, cached) = (duty.dataset, keeper.slot_store.piles(duty.dataset));
        let surplus: Vec<_> = cached.difference(&allowed).copied().collect();
        let drop_surplus = move |slot_store: &dyn SlotStore| {
            surplus.iter().try_for_each(|&pile| slot_store.remove((dataset, pile)))
        };
        keeper.on_slot_store(drop_surplus).await?;
        self.partial.retain(|pile, _| cached.contains(pile) && allowed.contains(pile));

        let (mut planned, mut loaded) = (Amount::default(), Amount::default());
        // Each with what can be served of it now.
        let mut missing: Vec<(PileLoad, Amount, Option<Gaps>)> = Vec::new();
        for pile in wanted {
            let is_cached = cached.contains(&pile.id);
            let served = if is_cached { self.served(&pile) } else { Amount::default() };
            (planned, loaded) = (planned + pile.live, loaded + served);
            if !is_cached || served != pile.live {
                missing.push((pile, served, self.partial.get(&pile.id).cloned()));
            }
        }
        {
            let mut report = self.report.lock();
            let problem = report.problem.take().filter(|_| report.stamp == duty.stamp);
            let stamp = duty.stamp;
            *report =
                SlotReport { stamp, total, planned, loaded, problem, ..SlotReport::default() };
        }
        let mut failure: Option<Error> = None;
        if let Some(source) = duty.source.as_ref().filter(|source| source.is_lister)
            && let Some(number) = source.due
        {
            if self.listed >= number {
                return Ok(());
            }
            match listing::publish(&keeper.sources, duty, source, number).await {
                Ok(()) => {
                    self.listed = number;
                    return Ok(());
                }
                // The listing before may still be loaded.
                Err(error) => {
                    self.report_problem(duty, &error);
                    failure = Some(error);
                }
            }
        }

        // Piles that keep failing end the pass, and must not always come before the same others.
        fastrand::shuffle(&mut missing);
        let (began, keeper) = (Instant::now(), &keeper);
        let load = |(pile, served, gaps): (PileLoad, Amount, Option<Gaps>)| async move {
            (pile, served, keeper.load(duty, pile, gaps).await)
        };
        let mut loads =
            futures::stream::iter(missing).map(load).buffer_unordered(PILES_AT_ONCE).boxed();
        let mut failed_in_a_row: usize = 0;
        while let Some((pile, before, outcome)) = loads.next().await {
            failed_in_a_row = if outcome.is_ok() { 0 } else { failed_in_a_row + 1 };
            let error: Option<Error> = match outcome {
                Ok(gaps) => self.count_loaded(&pile, before, gaps).map(Error::from),
                Err(error) => Some(error),
            };
            failure = failure.or(error);
            if failure.is_none() {
                self.report.lock().problem = None;
            }
            let is_outdated =
                began.elapsed() > PASS_FOR && self.duties.has_changed().unwrap_or(true);
            if is_outdated || failed_in_a_row == MAX_FAILED_IN_A_ROW {
                return failure.map_or(Ok(()), Err);
            }
        }
        self.report.lock().is_settled = failure.is_none();
        failure.map_or(Ok(()), Err)
    }

    /// Adds a loaded pile to the report, which had counted `before` of it. Gives the denial that left
    /// live files out of it, if there was one.
    fn count_loaded(
        &mut self,
        pile: &PileLoad,
        before: Amount,
        gaps: Option<Gaps>,
    ) -> Option<Refusal> {
        let denied = gaps.as_ref().and_then(|gaps| gaps.denied.clone());
        match gaps {
            Some(gaps) => self.partial.insert(pile.id, gaps),
            None => self.partial.remove(&pile.id),
        };
        let served = self.served(pile);
        let mut report = self.report.lock();
        let sum = report.loaded + served;
        report.loaded = Amount { files: sum.files - before.files, bytes: sum.bytes - before.bytes };
        denied.filter(|_| served != pile.live).map(|(_, refusal)| refusal)
    }
}

/// A dataset's piles, in order of id.
pub(super) async fn all_piles(
    connection: &Connection,
    dataset: DatasetId,
) -> Result<Vec<PileLoad>> {
    let mut piles: Vec<PileLoad> = Vec::new();
    loop {
        let after = piles.last().map(|pile| pile.id);
        let page = connection.namenodes.call(SlotPiles { dataset, after }).await?;
        piles.extend(page.rows);
        if page.is_last {
            return Ok(piles);
        }
    }
}
