//! Answering requests.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
use phdfs_common::{
    clock::Timestamp,
    ids::{BlockId, ClusterId, RequestId, random_u64},
    limits::MAX_REQUEST_ITEMS,
    transport::{Identity, Role, Stream, TransportError},
    wire::{
        Refusal,
        change::{Change, Outcome},
        heartbeat::{Authority, BlockEvent, GroupNews, Heartbeat, HeartbeatReply},
        job::{Assignment, NextJob},
        namenode::{
            BlockLocation, Call, Check, ClusterStatus, Health, Locate, Page, Rebalance, Regroup,
            Request, Strays, Submit,
        },
        slots::{KeepSlots, ListSlots},
    },
};
use tokio::task::spawn_blocking;

use crate::{
    Config, backup,
    consensus::{self, Consensus},
    database::Database,
    jobs::Jobs,
    pile_manager::{Liveness, SharedPileManager},
    state::{self, Action, Command, Policy, Result, View, keys, listing, queries, slots},
};

pub(crate) struct Service {
    pub config: Config,
    pub cluster: ClusterId,
    pub started: Instant,
    pub database: Arc<Database>,
    pub piles: SharedPileManager,
    pub consensus: Consensus,
    pub jobs: Mutex<Jobs>,
}

/// Sends a reply, which must be of the type that `C`'s caller expects.
async fn reply<C: Call>(mut stream: Stream, answer: Result<C::Reply>) -> Result<(), TransportError>
where
    C::Reply: Sync,
{
    stream.send_last(&answer).await
}

impl Service {
    pub async fn serve(
        self: Arc<Self>,
        caller: Arc<Identity>,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        use phdfs_common::wire::namenode::{Consensus, Status};
        let request = stream.receive_request().await?;
        let roles: &[Role] = match request {
            Request::Consensus(_) => &[Role::Namenode],
            Request::Heartbeat(_)
            | Request::NextJob(_)
            | Request::KeepSlots(_)
            | Request::SlotPiles(_)
            | Request::Origins(_)
            | Request::Submit(Submit { change: Change::Listing(_), .. }) => &[Role::Datanode],
            Request::Submit(Submit { change: Change::Slots(_), .. })
            | Request::Backup(_)
            | Request::Strays(_)
            | Request::Status(_)
            | Request::Regroup(_)
            | Request::Rebalance(_) => &[Role::Admin],
            // A worker is a client with its datanode's certificate.
            _ => &[Role::Admin, Role::Datanode],
        };
        if !roles.contains(&caller.role) {
            return stream.refuse(Refusal::Forbidden { role: caller.role.as_str().into() }).await;
        }
        if caller.role != Role::Namenode {
            stream.receive_end().await?;
        }
        match request {
            Request::Submit(call) => {
                reply::<Submit>(stream, self.submit(&caller, call).await).await
            }
            Request::Lookup(call) => self.query(stream, call, queries::lookup).await,
            Request::Walk(call) => self.query(stream, call, queries::walk).await,
            Request::Members(call) => self.query(stream, call, queries::members).await,
            Request::ListDatasets(call) => self.query(stream, call, queries::list_datasets).await,
            Request::Describe(call) => self.query(stream, call, queries::describe).await,
            Request::Inspect(call) => self.query(stream, call, queries::inspect).await,
            Request::Locate(call) => reply::<Locate>(stream, self.locate(call).await).await,
            Request::Backup(call) => backup::serve(&self, &caller.name, call, stream).await,
            Request::Strays(call) => reply::<Strays>(stream, self.strays(call).await).await,
            Request::Status(_) => reply::<Status>(stream, self.status().await).await,
            Request::Check(call) => reply::<Check>(stream, self.check(call).await).await,
            Request::NextJob(call) => reply::<NextJob>(stream, self.next_job(&caller, call)).await,
            Request::Regroup(call) => {
                reply::<Regroup>(stream, self.consensus.regroup(call).await).await
            }
            Request::Rebalance(call) => {
                reply::<Rebalance>(stream, self.rebalance(call).await).await
            }
            Request::ListSlots(_) => reply::<ListSlots>(stream, self.list_slots().await).await,
            Request::KeepSlots(call) => {
                reply::<KeepSlots>(stream, self.keep_slots(call).await).await
            }
            Request::SlotPiles(call) => self.query(stream, call, slots::piles).await,
            Request::Origins(call) => self.query(stream, call, listing::origins).await,
            Request::Heartbeat(call) => {
                reply::<Heartbeat>(stream, self.heartbeat(&caller, call).await).await
            }
            Request::Consensus(Consensus(message)) => {
                let answer = consensus::serve_peer(&self.consensus, &message, &mut stream).await?;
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

    async fn hear_all(&self) {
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
        Command {
            caller: caller.into(),
            id,
            now: Timestamp::now(),
            fresh: random_u64(),
            policy,
            action,
        }
    }

    /// Looks at this member's state, which may be behind.
    pub async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&dyn View) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = self.database.clone();
        spawn_blocking(move || look(&database.view())).await.unwrap_or(Err(Refusal::Stopping))
    }

    async fn query<C: Call<Reply: Sync> + Send + 'static>(
        &self,
        stream: Stream,
        call: C,
        answer: fn(&dyn View, C) -> Result<C::Reply>,
    ) -> Result<(), TransportError> {
        let answer = async {
            self.consensus.catch_up().await?;
            self.read(move |view| answer(view, call)).await
        };
        reply::<C>(stream, answer.await).await
    }

    async fn submit(&self, caller: &Identity, Submit { id, change }: Submit) -> Result<Outcome> {
        let mut pipeline = Vec::new();
        if let Change::Allocate { dataset, avoid, .. } = &change {
            self.consensus.catch_up().await?;
            let random = &mut fastrand::Rng::new();
            pipeline = self.piles.lock().pipeline(*dataset, avoid, self.liveness(), random)?;
        }
        if let Change::SetLeaving { node, is_leaving: true } = change {
            self.consensus.catch_up().await?;
            self.piles.lock().can_spare(node, self.liveness())?;
        }
        let command = self.command(&caller.name, id, Action::Client(change));
        let mut outcome = self.consensus.propose(command).await?;
        if let Outcome::Allocated(allocated) = &mut outcome {
            allocated.pipeline = pipeline;
        }
        Ok(outcome)
    }

    async fn locate(&self, Locate { piles }: Locate) -> Result<Vec<BlockLocation>> {
        Refusal::check_range("the piles to locate", piles.len(), 0..=MAX_REQUEST_ITEMS)?;
        self.consensus.catch_up().await?;
        let blocks = self.piles.lock().locate(&piles, self.liveness());
        self.add_routes(piles, blocks).await
    }

    async fn strays(&self, Strays { after }: Strays) -> Result<Page<BlockLocation>> {
        const PER_PAGE: usize = 4096;
        self.hear_all().await;
        // Taken first, so that the state is sure to know of any that a writer is still at.
        let reported = self.piles.lock().datanodes.reported_blocks(after);
        self.consensus.catch_up().await?;
        let strays = self.read(|view| state::strays(view, reported, PER_PAGE)).await?;
        let piles = self.piles.lock();
        let rows = strays.iter().map(|&block| piles.sightings(block)).collect();
        Ok(Page { rows, is_last: strays.len() < PER_PAGE })
    }

    async fn status(&self) -> Result<ClusterStatus> {
        self.consensus.catch_up().await?;
        let manager = self.piles.lock();
        let (blocks, piles) = manager.counts();
        Ok(ClusterStatus {
            cluster: self.cluster,
            leader: self.consensus.leader().unwrap_or_default(),
            namenodes: self.consensus.members(),
            datanodes: manager.status(self.liveness()),
            blocks,
            piles,
            is_restored: manager.lineage.is_restored,
        })
    }

    /// Just after a start, replicas that have not been reported yet are not called missing.
    async fn check(&self, Check { dataset }: Check) -> Result<Health> {
        self.consensus.catch_up().await?;
        loop {
            let health = self.piles.lock().check(dataset.as_ref(), self.liveness())?;
            if health.problems.is_empty() || self.has_heard_all() {
                return Ok(health);
            }
            tokio::time::sleep(self.config.timing.heartbeat / 4).await;
        }
    }

    async fn rebalance(&self, Rebalance { tolerance_percent }: Rebalance) -> Result<u64> {
        Refusal::check_range("the tolerance", tolerance_percent.into(), 0..=100)?;
        self.hear_all().await;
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
            let added = heartbeat.events.iter().filter(|(_, event)| *event == BlockEvent::Added);
            added.map(|(block, _)| *block).filter(|&block| !piles.has_block(block)).collect()
        };
        if !unknown.is_empty() {
            // Being unknown is never a reason to delete a block. Only the log's word is.
            let piles = self.piles.clone();
            self.read(move |view| {
                for block in unknown {
                    if view.get_raw(&keys::doomed(block))?.is_some() {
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
        Ok(HeartbeatReply::Noted {
            next_in_ms: self.config.timing.heartbeat.as_millis() as u64,
            authority: Authority { cluster: self.cluster, lineage, term, applied_index },
            orders: orders.unwrap_or_default(),
            group: GroupNews {
                from: self.config.id,
                members: leadership.map(|_| self.consensus.members()),
            },
        })
    }
}
