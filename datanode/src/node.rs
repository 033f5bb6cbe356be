//! Starting and stopping a datanode.

use std::{
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use phdfs_common::{
    monitor::HttpServer,
    slot_store::SlotStore,
    transport::{Credentials, CredentialsError, Dialer, Listener, Role},
    wire::{Peer, manifest::ManifestKeeper},
};
use tokio::task::spawn_blocking;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::{
    Config,
    maintain::{
        heartbeat::Reporter, namenodes, orders::Orders, revocations::RevocationFile,
        scrub::Scrubber,
    },
    monitor::DatanodeProbe,
    serve::{
        Service,
        gate::Gate,
        read::{Addresses, Decoder, Reader},
        receive::Receiver,
    },
    store::{Store, slots::DiskSlotStore},
};

/// Why a datanode could not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StartError {
    #[error("{0}")]
    Credentials(#[from] CredentialsError),
    #[error("cannot use the disk {}: {cause}", dir.display())]
    Disk { dir: PathBuf, cause: io::Error },
    #[error("no disk can be used: {}", .0.join("; "))]
    NoDisk(Vec<String>),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("the config is not valid: {0}")]
    Config(&'static str),
    #[error("the start was interrupted")]
    Interrupted,
}

/// A running datanode. Dropping it stops it too, without waiting.
pub struct Datanode {
    address: SocketAddr,
    probe: Arc<DatanodeProbe>,
    slot_store: Arc<DiskSlotStore>,
    worker_dir: PathBuf,
    keeper: Arc<OnceLock<Weak<dyn ManifestKeeper>>>,
    tasks: TaskTracker,
    stop: DropGuard,
}

impl Datanode {
    /// Opens the disks, and serves until stopped. The namenodes need not be up yet.
    pub async fn start(config: Config) -> Result<Self, StartError> {
        spawn_blocking(move || Self::open(config)).await.unwrap_or(Err(StartError::Interrupted))
    }

    fn open(config: Config) -> Result<Self, StartError> {
        if config.disks.is_empty() || config.namenodes.is_empty() {
            return Err(StartError::Config("`disks` and `namenodes` each need an entry"));
        }
        if config.advertise.is_none() && config.listen.ip().is_unspecified() {
            return Err(StartError::Config(
                "`advertise` is needed when listening on all addresses",
            ));
        }
        let credentials = Credentials::load_as(Role::Datanode, &config.tls)?;
        let (tasks, stop) = (TaskTracker::new(), CancellationToken::new());
        let store = Arc::new(Store::open(&config, credentials.identity(), tasks.token())?);
        let slot_store = Arc::new(DiskSlotStore::open(&store));
        let worker_dir = store.first_disk().dir().join("worker");
        let revocations =
            RevocationFile::open(store.first_disk().dir().join("revocations"), &credentials);
        let http_address = |own| HttpServer::address(config.http_listen, own);
        let (listener, for_http) =
            Listener::tcp(config.listen, Some(http_address(config.listen)), &credentials)
                .map_err(|cause| StartError::Listen { address: config.listen, cause })?;
        let address = listener.address();
        let http = match for_http {
            Some(connections) => {
                HttpServer::Shared(connections, (http_address(address).ip(), address.port()).into())
            }
            None => HttpServer::bind(config.http_listen, address)
                .map_err(|(address, cause)| StartError::Listen { address, cause })?,
        };
        let probe = DatanodeProbe::new(credentials.identity(), &config.tls, &store);
        let dialer = Arc::new(Dialer::new(credentials.clone()));
        let scrubber = Arc::new(Scrubber::new(store.clone()));
        let orders = Orders::open(
            store.clone(),
            dialer.clone(),
            scrubber.clone(),
            tasks.clone(),
            stop.clone(),
        );

        let advertised = config.advertise.unwrap_or_else(|| address.to_string());
        let addresses = Addresses::default();
        let reporter = Reporter {
            addresses: addresses.clone(),
            peer: Peer { node: store.identity.node, address: advertised },
            rack: config.rack,
            store: store.clone(),
            dialer: dialer.clone(),
            orders: Arc::new(orders),
            revocations,
            probe: probe.clone(),
        };
        let reporting = namenodes::report_to_all(reporter, config.namenodes);
        tasks.spawn(stop.clone().run_until_cancelled_owned(reporting));
        tasks.spawn(empty_trash(store.clone(), config.trash_retention, stop.clone()));
        tasks.spawn(
            stop.clone().run_until_cancelled_owned(scrubber.clone().run(config.scrub_interval)),
        );
        let index_cache_bytes = config.index_cache_size.as_u64() as usize;
        let reader = Arc::new(Reader::new(
            store.clone(),
            slot_store.clone(),
            scrubber.clone(),
            Decoder::new(store.clone(), dialer.clone(), addresses),
            index_cache_bytes,
        ));
        let receiver = Receiver::new(store.clone(), dialer);
        let gate = Gate::new(store.clone(), credentials.clone());
        let keeper = Arc::<OnceLock<_>>::default();
        let service = Arc::new(Service {
            keeper: keeper.clone(),
            credentials,
            http: http.bound_to(),
            gate,
            store,
            slot_store: slot_store.clone(),
            reader,
            receiver,
            scrubber,
        });
        let handler = move |caller, stream| service.clone().serve(caller, stream);
        tasks.spawn(probe.monitor.clone().serve(listener, stop.clone(), handler));
        tasks.spawn(http.serve(probe.monitor.routes(probe.clone()), stop.clone()));
        tracing::info!("the datanode is listening on {address}");
        Ok(Self { address, probe, slot_store, worker_dir, keeper, tasks, stop: stop.drop_guard() })
    }

    /// The bound address.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where its worker keeps manifests.
    pub fn worker_dir(&self) -> &Path {
        &self.worker_dir
    }

    /// What its worker fills.
    pub fn slot_store(&self) -> Arc<dyn SlotStore> {
        self.slot_store.clone()
    }

    /// Has its worker's `keeper` answer requests for manifests, for as long as that lives.
    pub fn serve_manifests(&self, keeper: &Arc<dyn ManifestKeeper>) {
        self.keeper.get_or_init(|| Arc::downgrade(keeper));
    }

    /// Gets ready to stop with no harm to clients: has new blocks sent elsewhere, refuses new
    /// requests, and finishes the others.
    pub async fn drain(&self) {
        self.probe.drain().await;
    }

    /// Closes its connections and lets go of its disks. Clients move on to other replicas.
    pub async fn stop(self) {
        drop(self.stop);
        self.tasks.close();
        self.tasks.wait().await;
    }
}

async fn empty_trash(store: Arc<Store>, retention: Duration, stop: CancellationToken) {
    let pause = (retention / 4).clamp(Duration::from_millis(100), Duration::from_secs(5));
    while stop.run_until_cancelled(tokio::time::sleep(pause)).await.is_some() {
        let store = store.clone();
        let _ = spawn_blocking(move || store.empty_trash(retention)).await;
    }
}
