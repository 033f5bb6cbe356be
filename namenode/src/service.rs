//! Answering requests.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use parking_lot::Mutex;
use phdfs_common::{
    clock::Timestamp,
    ids::{BlockId, ClusterId, RequestId, random_u64},
    limits::MAX_REQUEST_ITEMS,
    monitor::AuditLog,
    stored::Authority,
    transport::{Credentials, Identity, Role, Stream, TransportError},
    wire::{
        Refusal, Rows,
        about::{About, NodeInfo},
        access::AsUser,
        heartbeat::{BlockEvent, GroupNews, Heartbeat, HeartbeatReply},
        job::{Assignment, NextJob},
        manifest::{FindKeepers, Keepers},
        namenode::{
            BlockLocation, Call, Check, FindHolders, ListBlocks, Locate, Lookup, Members, Page,
            PileMembers, Rebalance, Regroup, Request, Scope, Strays, Submit, Walk,
        },
        revocation::SyncRevocations,
        slots::{KeepSlots, ListSlots},
        stripes::MeasureRedundancy,
    },
};
use tokio::{runtime::Handle, task::spawn_blocking};
use tracing::Instrument;

use crate::{
    Config,
    admission::Caller,
    audit, backup,
    cache_miss_backoff::CacheMissBackoff,
    consensus::{self, Consensus},
    database::Database,
    jobs::Jobs,
    pile_manager::{Liveness, SharedPileManager},
    read_leases::ReadLeases,
    recent_changes::changed_ranges,
    revocations::DatanodeLists,
    slots::slot_route,
    state::{
        self, Action, Command, Policy, Result, View, journal, keys, listing, objects, queries,
        slots, undo, users,
    },
};

pub(crate) struct Service {
    pub config: Config,
    pub cluster: ClusterId,
    pub credentials: Credentials,
    /// Where health and metrics are served.
    pub http: Option<SocketAddr>,
    pub audit: AuditLog,
    pub started: Instant,
    pub database: Arc<Database>,
    pub lookup_backoff: CacheMissBackoff,
    pub read_leases: Mutex<ReadLeases>,
    pub piles: SharedPileManager,
    pub consensus: Consensus,
    pub jobs: Mutex<Jobs>,
    pub datanode_lists: Mutex<DatanodeLists>,
    pub runtime: Handle,
}

/// Sends a reply, which must be of the type that `C`'s caller expects.
async fn reply<C: Call>(stream: Stream, answer: Result<C::Reply>) -> Result<(), TransportError> {
    stream.answer(answer).await
}

impl Service {
    pub async fn serve(
        self: Arc<Self>,
        identity: Arc<Identity>,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        let (proof, request) = match stream.receive_request().await? {
            Request::AsUser(AsUser(proof)) => (Some(proof), stream.receive_request().await?),
            request => (None, request),
        };
        let caller = match self.admit(identity, proof, &request).await {
            Ok(caller) => caller,
            Err(refusal) => return stream.refuse(refusal).await,
        };
        if caller.role() != Role::Namenode {
            stream.receive_end().await?;
        }
        match request {
            Request::Lookup(call) if call.paths.len() == 1 => {
                let look = move |view: &dyn View| {
                    caller.check(view).and_then(|()| queries::lookup(view, call.clone()))
                };
                let found = async {
                    self.consensus.catch_up_rows().await?;
                    match self.lookup_backoff.attempt(|| self.read_cached(&look)) {
                        Some(found) => found,
                        None => self.read(look).await,
                    }
                };
                reply::<Lookup>(stream, found.await).await
            }
            // These may wait for layer 1, and this thread may carry the group's heartbeats.
            request => {
                let runtime = self.runtime.clone();
                let answered =
                    runtime.spawn(self.answer(caller, request, stream).in_current_span());
                answered.await.unwrap_or(Err(TransportError::Cut))
            }
        }
    }

    async fn answer(
        self: Arc<Self>,
        caller: Caller,
        request: Request,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        use phdfs_common::wire::namenode::{Consensus, Status};
        match request {
            Request::Submit(call) => {
                let action = audit::action(&call.change);
                let outcome = self.submit(&caller, call).await;
                reply::<Submit>(stream, self.record(&caller, action, outcome).await).await
            }
            Request::Lookup(call) => self.query(caller, stream, call, queries::lookup).await,
            Request::Walk(call) => reply::<Walk>(stream, self.walk(caller, call).await).await,
            Request::Members(call) => {
                reply::<Members>(stream, self.members(caller, call).await).await
            }
            Request::ListDatasets(call) => {
                let own = caller.clone();
                self.query(caller, stream, call, move |view, call| own.list_datasets(view, call))
                    .await
            }
            Request::Describe(call) => {
                let undo = self.config.timing.undo;
                self.query(caller, stream, call, move |view, call| {
                    queries::describe(view, call, undo)
                })
                .await
            }
            Request::Log(call) => self.query(caller, stream, call, journal::log).await,
            Request::Changes(call) => self.query(caller, stream, call, journal::changes).await,
            Request::ListDeleted(call) => {
                let own = caller.clone();
                let list = move |view: &dyn View, _| {
                    Ok(undo::deleted(view)?
                        .into_iter()
                        .filter(|one| own.sees(&one.record))
                        .collect())
                };
                self.query(caller, stream, call, list).await
            }
            Request::FindKeepers(call) => {
                let (manager, liveness) = (self.piles.clone(), self.liveness());
                let find = move |view: &dyn View, FindKeepers(dataset)| {
                    view.get_raw(&keys::dataset(dataset))?.ok_or(Refusal::DatasetGone)?;
                    let slot = slot_route(view, &manager, dataset, liveness)?;
                    let keepers = manager.lock().keepers(dataset, liveness).unwrap_or_default();
                    Ok(Keepers { slot, ..keepers })
                };
                self.query(caller, stream, call, find).await
            }
            Request::ChangedRanges(call) => {
                let database = self.database.clone();
                let find = move |view: &dyn View, call| {
                    changed_ranges(view, &database.recent_changes, call)
                };
                self.query(caller, stream, call, find).await
            }
            Request::Inspect(call) => self.query(caller, stream, call, queries::inspect).await,
            Request::Locate(call) => reply::<Locate>(stream, self.locate(call).await).await,
            Request::Backup(call) => backup::serve(&self, &caller, call, stream).await,
            Request::Strays(call) => reply::<Strays>(stream, self.strays(call).await).await,
            Request::FindHolders(call) => {
                reply::<FindHolders>(stream, self.find_holders(call)).await
            }
            Request::MeasureRedundancy(call) => {
                reply::<MeasureRedundancy>(stream, self.redundancy(caller, call).await).await
            }
            Request::ListBlocks(call) => {
                reply::<ListBlocks>(stream, self.list_blocks(call).await).await
            }
            Request::About(_) => {
                reply::<About>(stream, Ok(NodeInfo::gather(&self.credentials, self.http))).await
            }
            Request::Status(_) => reply::<Status>(stream, self.status().await).await,
            Request::Check(call) => reply::<Check>(stream, self.check(call).await).await,
            Request::NextJob(call) => {
                reply::<NextJob>(stream, self.next_job(&caller.identity, call)).await
            }
            Request::Regroup(call) => {
                let action = audit::regrouping(&call);
                let outcome = self.consensus.regroup(call).await;
                let action = (outcome != Ok(false)).then_some(action);
                reply::<Regroup>(stream, self.record(&caller, action, outcome).await).await
            }
            Request::Rebalance(call) => {
                let left = self.rebalance(call).await;
                let action = (left == Ok(0)).then(|| "rebalance".into());
                reply::<Rebalance>(stream, self.record(&caller, action, left).await).await
            }
            Request::ListSlots(_) => reply::<ListSlots>(stream, self.slots_for(caller).await).await,
            Request::KeepSlots(call) => {
                reply::<KeepSlots>(stream, self.keep_slots(call).await).await
            }
            Request::SlotPiles(call) => self.query(caller, stream, call, slots::piles).await,
            Request::Origins(call) => self.query(caller, stream, call, listing::origins).await,
            Request::ListUsers(call) => self.query(caller, stream, call, users::list).await,
            Request::ListUploads(call) => {
                self.query(caller, stream, call, objects::list_uploads).await
            }
            Request::FindAccessKeys(call) => {
                let revoked = self.credentials.revocations().clone();
                let find = move |view: &dyn View, call| users::access_keys(view, &revoked, call);
                self.query(caller, stream, call, find).await
            }
            Request::ListRevocations(call) => {
                let revoked = self.credentials.revocations().clone();
                self.query(caller, stream, call, move |_, _| Ok(revoked.to_vec())).await
            }
            Request::SyncRevocations(call) => {
                let update = self.sync_revocations(&caller.identity, call);
                reply::<SyncRevocations>(stream, update).await
            }
            Request::WhoAmI(call) => {
                let name = caller.name().to_owned();
                self.query(caller, stream, call, |_, _| Ok(name)).await
            }
            Request::GrantRead(call) => {
                let (own, holder) = (self.clone(), caller.identity.key);
                let grant = move |view: &dyn View, call| own.grant_read(view, holder, call);
                self.query(caller, stream, call, grant).await
            }
            Request::AsUser(_) => stream.refuse(Refusal::Malformed("two users".into())).await,
            Request::Heartbeat(call) => {
                reply::<Heartbeat>(stream, self.heartbeat(&caller.identity, call).await).await
            }
            Request::Consensus(Consensus(message)) => {
                let answer = consensus::serve_peer(&self.consensus, &message, &mut stream).await;
                reply::<Consensus>(stream, answer).await
            }
        }
    }

    pub fn liveness(&self) -> Liveness {
        Liveness { now: Instant::now(), dead_after: self.config.timing.dead_after }
    }

    /// Whether every datanode that is up has had time to report.
    pub fn has_heard_all(&self) -> bool {
        self.started.elapsed() >= self.config.timing.dead_after
    }

    /// Waits until [`Self::has_heard_all`].
    pub async fn wait_for_reports(&self) {
        let patience = self.config.timing.dead_after;
        tokio::time::sleep(patience.saturating_sub(self.started.elapsed())).await;
    }

    pub fn command(&self, caller: &str, id: RequestId, action: Action) -> Command {
        let timing = &self.config.timing;
        let policy = Policy {
            default_replication: self.config.default_replication,
            lease: timing.lease,
            pin_idle_after: timing.pin_idle_after,
            pin_retention: timing.pin_retention,
        };
        let (now, fresh) = (Timestamp::now(), random_u64());
        Command { caller: caller.into(), id, now, fresh, policy, action }
    }

    /// Looks at this member's state, which may be behind.
    pub async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&dyn View) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = self.database.clone();
        spawn_blocking(move || look(&database.view())).await.unwrap_or(Err(Refusal::Stopping))
    }

    /// The same for a few rows. If they are cached, that takes less than waking another thread.
    pub async fn read_small<T: Send + 'static>(
        &self,
        look: impl Fn(&dyn View) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        match self.read_cached(&look) {
            Some(answer) => answer,
            None => self.read(look).await,
        }
    }

    /// Never blocks, and gives nothing if a row is not in memory.
    fn read_cached<T>(&self, look: &impl Fn(&dyn View) -> Result<T>) -> Option<Result<T>> {
        Some(look(&self.database.cached_view()))
            .filter(|answer| !matches!(answer, Err(Refusal::Storage(_))))
    }

    async fn query<C: Call + Send + 'static>(
        &self,
        caller: Caller,
        stream: Stream,
        call: C,
        answer: impl FnOnce(&dyn View, C) -> Result<C::Reply> + Send + 'static,
    ) -> Result<(), TransportError> {
        let answer = async {
            self.consensus.catch_up().await?;
            self.read(move |view| caller.check(view).and_then(|()| answer(view, call))).await
        };
        reply::<C>(stream, answer.await).await
    }

    async fn walk(&self, caller: Caller, call: Walk) -> Result<Rows> {
        self.consensus.catch_up().await?;
        let lease = match &call.scope {
            Scope::Named(tree) if call.wants_lease => self.grant_read_lease(&tree.dataset).await?,
            _ => None,
        };
        let walk =
            move |view: &dyn View| caller.check(view).and_then(|()| queries::walk(view, call));
        let mut rows = self.read(walk).await?;
        rows.lease = lease;
        Ok(rows)
    }

    async fn members(&self, caller: Caller, call: Members) -> Result<PileMembers> {
        self.consensus.catch_up().await?;
        let lease = match call.wants_lease {
            true => self.grant_read_lease(&call.tree.dataset).await?,
            false => None,
        };
        let found =
            self.read(move |view| caller.check(view).and_then(|()| queries::members(view, call)));
        Ok(PileMembers { lease, ..found.await? })
    }

    async fn locate(&self, Locate { piles }: Locate) -> Result<Vec<BlockLocation>> {
        Refusal::check_range("the piles to locate", piles.len(), 0..=MAX_REQUEST_ITEMS)?;
        self.consensus.catch_up().await?;
        let blocks = self.piles.lock().locate(&piles, self.liveness());
        self.add_routes(piles, blocks).await
    }

    async fn strays(&self, Strays { after }: Strays) -> Result<Page<BlockLocation>> {
        const PER_PAGE: usize = 4096;
        self.wait_for_reports().await;
        // Listed before catching up, so that the state knows of any that is still being written.
        let reported = self.piles.lock().datanodes.reported_blocks(after);
        self.consensus.catch_up().await?;
        let strays = self.read(|view| state::strays(view, reported, PER_PAGE)).await?;
        let piles = self.piles.lock();
        let rows = strays.iter().map(|&block| piles.locate_any(block)).collect();
        Ok(Page { rows, is_last: strays.len() < PER_PAGE })
    }

    fn find_holders(&self, FindHolders(blocks): FindHolders) -> Result<Vec<BlockLocation>> {
        Refusal::check_range("the blocks to find", blocks.len(), 0..=MAX_REQUEST_ITEMS)?;
        let piles = self.piles.lock();
        Ok(blocks.into_iter().map(|block| piles.locate_any(block)).collect())
    }

    async fn rebalance(&self, Rebalance { tolerance_percent }: Rebalance) -> Result<u64> {
        Refusal::check_range("the tolerance", tolerance_percent.into(), 0..=100)?;
        self.wait_for_reports().await;
        self.consensus.catch_up().await?;
        let (piles, liveness) = (self.piles.clone(), self.liveness());
        self.read(move |_| Ok(piles.lock().rebalance(tolerance_percent, liveness))).await
    }

    fn next_job(&self, worker: &Identity, NextJob { running }: NextJob) -> Result<Assignment> {
        self.consensus.leadership().ok_or_else(|| self.consensus.not_leader())?;
        let job = self.jobs.lock().next(&worker.name, running, self.liveness());
        Ok(Assignment { job, next_in_ms: self.config.timing.heartbeat.as_millis() as u64 })
    }

    async fn heartbeat(&self, caller: &Identity, heartbeat: Heartbeat) -> Result<HeartbeatReply> {
        let unknown: Vec<BlockId> = {
            let mut piles = self.piles.lock();
            if !piles.datanodes.note(&caller.name, &heartbeat, Instant::now()) {
                return Ok(HeartbeatReply::StartNewSession);
            }
            piles.note_moves(&heartbeat);
            let added = heartbeat.events.iter().filter(|(_, event)| *event == BlockEvent::Added);
            added.map(|(block, _)| *block).filter(|&block| !piles.has_block(block)).collect()
        };
        if !unknown.is_empty() {
            // Being unknown is never a reason to delete a block. Only the log's word is.
            let piles = self.piles.clone();
            self.read(move |view| {
                for block in unknown {
                    if view.contains(&keys::doomed(block))? {
                        piles.lock().datanodes.doom(block);
                    }
                }
                Ok(())
            })
            .await?;
        }
        let leadership = self.consensus.leadership();
        let orders = leadership.map(|_| self.piles.lock().take_orders(heartbeat.peer.node));
        let (term, applied_index) = leadership.unwrap_or_default();
        let lineage = leadership.map_or(0, |_| self.piles.lock().lineage.number);
        let timing = &self.config.timing;
        let is_busy = self.piles.lock().busy_datanodes().contains(&heartbeat.peer.node);
        let next_in = if is_busy { timing.hurried_heartbeat() } else { timing.heartbeat };
        Ok(HeartbeatReply::Noted {
            next_in_ms: next_in.as_millis() as u64,
            authority: Authority { cluster: self.cluster, lineage, term, applied_index },
            orders: orders.unwrap_or_default(),
            datanodes: self.piles.lock().datanodes.news_of_peers(&heartbeat),
            group: GroupNews {
                from: self.config.id,
                members: leadership.map(|_| self.consensus.members()),
            },
        })
    }
}
