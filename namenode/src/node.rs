//! Starting and stopping a namenode.

use std::{collections::BTreeSet, io, net::SocketAddr, path::PathBuf, sync::Arc, time::Instant};

use futures::future::BoxFuture;
use phdfs_common::{
    limits::MAX_REPLICATION,
    monitor::{AuditLog, HttpServer, Monitor},
    transport::{Credentials, CredentialsError, Listener, Role},
    wire::Refusal,
};
use tokio::task::spawn_blocking;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::{
    Config, chores, consensus::Consensus, database::Database, monitor,
    pile_manager::SharedPileManager, service::Service,
};

const MIN_CACHE_BYTES: u64 = 8 << 20;

/// Why a namenode could not be started or restored.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StartError {
    #[error("{0}")]
    Credentials(#[from] CredentialsError),
    #[error("cannot use the data directory {}: {cause}", dir.display())]
    Data { dir: PathBuf, cause: String },
    #[error("cannot restore from {}: {cause}", path.display())]
    Backup { path: PathBuf, cause: String },
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("the config is not valid: {0}")]
    Config(&'static str),
    #[error("the start was interrupted")]
    Interrupted,
}

/// A running namenode. Dropping it stops it too, without waiting.
pub struct Namenode {
    address: SocketAddr,
    service: Arc<Service>,
    monitor: Arc<Monitor>,
    tasks: TaskTracker,
    stop: DropGuard,
}

fn check(config: &Config) -> Result<(), &'static str> {
    let ids: BTreeSet<_> = config.members.iter().map(|member| member.id).collect();
    let timing = &config.timing;
    if !ids.contains(&config.id) || ids.len() < config.members.len() {
        Err("`members` must hold this namenode's `id`, and no id twice")
    } else if !(1..=MAX_REPLICATION).contains(&config.default_replication) {
        Err("`default_replication` must be between 1 and 16")
    } else if config.cache_size.as_u64() < MIN_CACHE_BYTES {
        Err("`cache_size` must be at least 8 MiB")
    } else if timing.heartbeat.is_zero()
        || timing.dead_after.min(timing.lease).min(timing.pin_idle_after).min(timing.grant)
            < 2 * timing.heartbeat
    {
        Err(
            "`dead_after`, `lease`, `pin_idle_after` and `grant` must each span two heartbeats, which cannot be 0",
        )
    } else {
        Ok(())
    }
}

fn unusable(config: &Config) -> impl Fn(Refusal) -> StartError {
    |refusal| match refusal {
        Refusal::Storage(cause) => StartError::Data { dir: config.data_dir.clone(), cause },
        _ => StartError::Interrupted,
    }
}

impl Namenode {
    /// Opens the data directory, joins the group, and serves until stopped.
    pub fn start(config: Config) -> BoxFuture<'static, Result<Self, StartError>> {
        Box::pin(async move {
            check(&config).map_err(StartError::Config)?;
            let (tasks, stop) = (TaskTracker::new(), CancellationToken::new());
            let (own, running) = (config.clone(), tasks.token());
            let opened = spawn_blocking(move || {
                let credentials = Credentials::load_as(Role::Namenode, &own.tls)?;
                let database = Database::open(&own.data_dir, own.cache_size.as_u64() as usize);
                let database = database.map_err(unusable(&own))?;
                let origin = database.claim(credentials.identity().cluster, own.id, 0);
                let origin = origin.map_err(unusable(&own))?;
                Ok((
                    credentials,
                    origin,
                    Arc::new(Database { _running: Some(running), ..database }),
                ))
            });
            let (credentials, origin, database) =
                opened.await.unwrap_or(Err(StartError::Interrupted))?;
            let mut listener = Listener::quic(config.listen, &credentials)
                .map_err(|cause| StartError::Listen { address: config.listen, cause })?;
            let address = listener.address();
            let http = HttpServer::bind(config.http_listen, address)
                .map_err(|(address, cause)| StartError::Listen { address, cause })?;

            let monitor = Monitor::new(credentials.identity(), &config.tls);
            let cluster = credentials.identity().cluster;
            let piles = SharedPileManager::default();
            let consensus =
                Consensus::start(&config, origin, database.clone(), piles.clone(), &credentials);
            let consensus = consensus.await.map_err(unusable(&config))?;
            let service = Arc::new(Service {
                audit: AuditLog::new(&config.data_dir),
                credentials,
                http: http.bound_to(),
                config,
                cluster,
                started: Instant::now(),
                database,
                piles,
                consensus,
                jobs: Default::default(),
                datanode_lists: Default::default(),
                lookup_backoff: Default::default(),
                read_leases: Default::default(),
                runtime: tokio::runtime::Handle::current(),
            });

            let (chores, own) = (
                stop.clone().run_until_cancelled_owned(chores::run(service.clone())),
                service.clone(),
            );
            tasks.spawn(async move {
                chores.await;
                own.consensus.stop().await;
            });
            let (own, audits) = (service.clone(), tasks.clone());
            listener.on_revoked(move |caller, refusal| {
                let (own, caller, refusal) = (own.clone(), caller.clone(), refusal.clone());
                audits.spawn(async move {
                    own.audit.refusal((&caller).into(), &refusal).await;
                });
            });
            let own = service.clone();
            let handler = move |caller, stream| own.clone().serve(caller, stream);
            tasks.spawn(monitor.clone().serve(listener, stop.clone(), handler));
            tasks
                .spawn(http.serve(monitor::routes(service.clone(), monitor.clone()), stop.clone()));
            tracing::info!("the namenode is listening on {address}");
            Ok(Self { address, service, monitor, tasks, stop: stop.drop_guard() })
        })
    }

    /// The bound address.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits until the namenode cannot go on, as when its disk fails, and says why.
    pub async fn failed(&self) -> String {
        self.service.consensus.failure().await
    }

    /// Gets ready to stop with no harm to clients: hands over the lead, refuses new requests, and
    /// finishes the others.
    pub async fn drain(&self) {
        self.monitor.begin_stopping();
        self.service.consensus.hand_over().await;
        self.monitor.drain().await;
    }

    /// Closes its connections and lets go of its data directory.
    pub async fn stop(self) {
        drop((self.stop, self.service));
        self.tasks.close();
        self.tasks.wait().await;
    }
}
