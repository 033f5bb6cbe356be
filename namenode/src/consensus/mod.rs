//! The namenodes as an openraft group. One namenode is a group of one.

mod log;
mod machine;
mod members;
mod network;
mod purge;
mod registry;
mod snapshot;
mod standing;

use std::{
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

pub(crate) use network::serve_peer;
use openraft::{
    BasicNode, RaftMetrics, ReadPolicy, SnapshotPolicy, async_runtime::WatchReceiver,
    errors::RaftError,
};
use phdfs_common::{
    codec,
    transport::{Credentials, Dialer},
    wire::{Refusal, change::Outcome},
};
pub(crate) use snapshot::{SPOOL_NAME, each_part, install_spooled};
pub(crate) use standing::{GroupStatus, MemberRole};
use tokio::{
    sync::{Mutex, RwLock},
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Config,
    database::Database,
    pile_manager::SharedPileManager,
    state::{Command, Result, storage},
};

openraft::declare_raft_types!(
    /// A member's address in the log counts only where the config gives none.
    pub(crate) Types: D = Command, R = Result<Outcome>, Node = BasicNode
);

type Raft = openraft::Raft<Types, machine::Machine>;

/// A request that has waited this long for the group has the leader check that it has a majority.
const MAJORITY_CHECK_EVERY: Duration = Duration::from_secs(1);
/// The longest wait for a group that has its majority. It is less than a client waits for a reply.
const GROUP_TIMEOUT: Duration = Duration::from_secs(50);
const NO_TERM: u64 = u64::MAX;

pub(crate) struct Consensus {
    raft: Raft,
    network: network::Network,
    spool_dir: Box<Path>,
    /// Held exclusively by a backup, to keep other proposals out.
    proposing: RwLock<()>,
    regrouping: Mutex<()>,
    /// The last term in which this member caught up while it was alone.
    caught_up_term: AtomicU64,
    /// Cancelled when the other members say that this one has lost its disk.
    rejected: CancellationToken,
}

/// Runs blocking work on the database for openraft, which wants I/O errors.
async fn on_database<T: Send + 'static>(
    database: &Arc<Database>,
    work: impl FnOnce(&Database) -> Result<T> + Send + 'static,
) -> io::Result<T> {
    let database = database.clone();
    tokio::task::spawn_blocking(move || work(&database)).await?.map_err(io::Error::other)
}

impl Consensus {
    pub async fn start(
        config: &Config,
        origin: u64,
        database: Arc<Database>,
        piles: SharedPileManager,
        credentials: &Credentials,
    ) -> Result<Self> {
        let settings = openraft::Config {
            cluster_name: "phdfs".into(),
            heartbeat_interval: 200,
            election_timeout_min: 600,
            election_timeout_max: 1000,
            install_snapshot_timeout: 24 * 3600 * 1000,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(purge::LOG_ENTRIES_KEPT),
            // The log is purged only by `purge_log`.
            max_in_snapshot_log_to_keep: u64::MAX,
            enable_pre_vote: Some(true),
            // The commit index is not saved, so only a new term's first entry makes reads safe.
            enable_leader_restore: Some(false),
            ..Default::default()
        };
        let settings = Arc::new(settings.validate().map_err(storage)?);
        let configured = config.members.iter().map(|member| (member.id, member.address.clone()));
        let registry = registry::MemberRegistry::open(database.clone(), config.id, origin).await?;
        let network = network::Network {
            dialer: Arc::new(Dialer::new(credentials.clone())),
            registry: Arc::new(registry),
            configured: Arc::new(configured.collect()),
            transfers: Arc::default(),
        };
        let revoked = credentials.revocations().clone();
        let machine =
            machine::Machine::open(database.clone(), piles, revoked, &config.data_dir).await;
        let log = log::Log::new(database);
        let raft = Raft::new(config.id, settings, network.clone(), log, machine.map_err(storage)?);
        let consensus = Self {
            raft: raft.await.map_err(storage)?,
            network,
            spool_dir: config.data_dir.clone().into(),
            proposing: RwLock::default(),
            regrouping: Mutex::default(),
            caught_up_term: AtomicU64::new(NO_TERM),
            rejected: CancellationToken::new(),
        };
        // A group of one has nobody to wait for.
        if consensus.stage().await? == members::Stage::Fresh([config.id].into()) {
            consensus.initialize().await?;
        } else if matches!(&consensus.members()[..], [only] if only.id == config.id) {
            consensus.raft.trigger().elect(false).await.map_err(storage)?;
        }
        Ok(consensus)
    }

    /// The leader's address, as far as this member knows.
    pub fn leader(&self) -> Option<String> {
        let leader = self.raft.metrics().borrow_watched().current_leader?;
        self.members().into_iter().find(|member| member.id == leader).map(|member| member.address)
    }

    pub fn not_leader(&self) -> Refusal {
        // One that has been removed hears from no leader, but can point the way to the group.
        let members = self.members();
        let is_removed = members.iter().all(|member| member.id != self.network.registry.id);
        let any_member = || fastrand::choice(members).map(|member| member.address);
        Refusal::NotLeader { leader: if is_removed { any_member() } else { self.leader() } }
    }

    /// The term and applied index, if this member believes that it leads.
    pub fn leadership(&self) -> Option<(u64, u64)> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let applied = metrics.last_applied.as_ref().map_or(0, |id| id.index());
        metrics.state.is_leader().then_some((metrics.current_term, applied))
    }

    pub fn last_log_index(&self) -> u64 {
        self.raft.metrics().borrow_watched().last_log_index.unwrap_or(0)
    }

    /// Gives the command's outcome once a majority has it on disk.
    pub async fn propose(&self, command: Command) -> Result<Outcome> {
        let _shared = self.proposing.read().await;
        self.write(command).await
    }

    /// Gives the parts of the state just as `command` leaves it.
    pub async fn propose_and_dump(
        &self,
        command: Command,
        database: Arc<Database>,
    ) -> Result<snapshot::Parts> {
        let _alone = self.proposing.write().await;
        self.write(command).await?;
        Ok(snapshot::dump(database).await.map_err(storage)?.1)
    }

    async fn write(&self, command: Command) -> Result<Outcome> {
        let bytes = codec::encoded_len(&command);
        Refusal::check_range("a change's bytes", bytes, 0..=log::MAX_COMMAND_BYTES)?;
        match self.with_deadline(self.raft.client_write(command)).await? {
            Ok(applied) => applied.data,
            Err(RaftError::APIError(_)) => Err(self.not_leader()),
            Err(RaftError::Fatal(_)) => Err(Refusal::Stopping),
        }
    }

    /// Stops waiting for `work` once the majority is lost. openraft refuses new proposals then, but
    /// holds those that it has taken for as long as the outage lasts. They may still apply later.
    async fn with_deadline<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let majority_is_lost = async {
            sleep(MAJORITY_CHECK_EVERY).await;
            while self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.is_ok() {
                sleep(MAJORITY_CHECK_EVERY).await;
            }
        };
        tokio::select! {
            biased;
            outcome = tokio::time::timeout(GROUP_TIMEOUT, work) => outcome.or(Err(Refusal::Busy)),
            () = majority_is_lost => Err(Refusal::NotLeader { leader: None }),
        }
    }

    /// Returns once this member is sure that it leads, and has applied all that was acknowledged.
    pub async fn catch_up(&self) -> Result<()> {
        match self.with_deadline(self.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await? {
            Ok(_) => Ok(()),
            Err(RaftError::APIError(_)) => Err(self.not_leader()),
            Err(RaftError::Fatal(_)) => Err(Refusal::Stopping),
        }
    }

    /// The same for a reader of the database alone. Layer 1 changes a moment after the rows do.
    ///
    /// Nobody can depose a group's only member, which applies a command before it answers. So it
    /// has to catch up only once in a term, with what earlier terms left.
    pub async fn catch_up_rows(&self) -> Result<()> {
        let lone_term = self.term_if_alone();
        if lone_term != Some(self.caught_up_term.load(Ordering::Acquire)) {
            self.catch_up().await?;
            self.caught_up_term.store(lone_term.unwrap_or(NO_TERM), Ordering::Release);
        }
        Ok(())
    }

    /// The term, if this member leads a group that has no other, not even one that is joining.
    fn term_if_alone(&self) -> Option<u64> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let ids = metrics.membership_config.nodes().map(|(id, _)| *id);
        (metrics.running_state.is_ok() && metrics.state.is_leader() && ids.eq([metrics.id]))
            .then_some(metrics.current_term)
    }

    /// Waits until the member cannot go on, and says why.
    pub async fn failure(&self) -> String {
        let wait = self.raft.wait(None);
        let has_failed = |now: &RaftMetrics<Types>| now.running_state.is_err();
        match self.rejected.run_until_cancelled(wait.metrics(has_failed, "failure")).await {
            None => registry::Rejection::LostDisk(self.network.registry.id).to_string(),
            Some(Ok(RaftMetrics { running_state: Err(fatal), .. })) => {
                // The first of openraft's calls to notice waits for its core to end. If the node's own
                // stopping cancelled that call, the others would panic.
                self.stop().await;
                fatal.to_string()
            }
            Some(_) => "consensus has stopped".into(),
        }
    }

    pub async fn stop(&self) {
        if let Err(error) = self.raft.shutdown().await {
            tracing::warn!("consensus did not stop cleanly: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use openraft::{
        StorageError,
        testing::log::{StoreBuilder, Suite},
    };
    use tempfile::TempDir;

    use super::{log::Log, machine::Machine, *};

    struct OnDisk;

    impl StoreBuilder<Types, Log, Machine, TempDir> for OnDisk {
        async fn build(&self) -> std::result::Result<(TempDir, Log, Machine), StorageError<Types>> {
            let dir = TempDir::new().unwrap();
            let database = Arc::new(Database::open(dir.path(), 8 << 20).unwrap());
            let machine =
                Machine::open(database.clone(), Default::default(), Default::default(), dir.path())
                    .await;
            Ok((dir, Log::new(database), machine.unwrap()))
        }
    }

    #[tokio::test]
    async fn a_dump_that_was_cut_off_by_a_crash_is_removed_at_the_start() {
        let dir = TempDir::new().unwrap();
        let database = Arc::new(Database::open(dir.path(), 8 << 20).unwrap());
        let files = || dir.path().read_dir().unwrap().count();
        let before = files();
        std::mem::forget(snapshot::new_spool(dir.path()).unwrap());
        assert_eq!(files(), before + 1);
        Machine::open(database, Default::default(), Default::default(), dir.path()).await.unwrap();
        assert_eq!(files(), before);
    }

    #[tokio::test]
    async fn the_storage_passes_the_suite_of_openraft() {
        Suite::test_all(OnDisk).await.unwrap();
    }
}
