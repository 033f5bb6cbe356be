//! Starting and stopping a datanode.

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use phdfs_common::{
    transport::{
        Credentials, CredentialsError, Dialer, Identity, Listener, Role, Stream, TransportError,
    },
    wire::{Peer, datanode::Request},
};
use tokio::task::spawn_blocking;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::{
    Config, heartbeat::Reporter, orders::Orders, read::Reader, receive::Receiver, store::Store,
};

/// Why a datanode could not start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StartError {
    #[error("{0}")]
    Credentials(#[from] CredentialsError),
    #[error("cannot use the disk {}: {cause}", dir.display())]
    Disk { dir: PathBuf, cause: io::Error },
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
        let store = Arc::new(Store::open(&config, credentials.identity().cluster)?);
        let (address, listener) = Listener::bind(config.listen, &credentials)
            .and_then(|listener| Ok((listener.local_addr()?, listener)))
            .map_err(|cause| StartError::Listen { address: config.listen, cause })?;
        let dialer = Arc::new(Dialer::new(credentials));
        let (tasks, stop) = (TaskTracker::new(), CancellationToken::new());
        let orders = Orders::open(store.clone(), dialer.clone(), tasks.clone(), stop.clone())
            .map_err(|cause| StartError::Disk { dir: config.disks[0].clone(), cause })?;
        let orders = Arc::new(orders);

        let advertised = config.advertise.unwrap_or_else(|| address.to_string());
        for namenode in config.namenodes {
            let reporter = Reporter {
                namenode,
                peer: Peer { node: store.identity.node, address: advertised.clone() },
                rack: config.rack.clone(),
                store: store.clone(),
                dialer: dialer.clone(),
                orders: orders.clone(),
            };
            tasks.spawn(stop.clone().run_until_cancelled_owned(reporter.run()));
        }
        tasks.spawn(empty_trash(store.clone(), config.trash_retention, stop.clone()));
        let reader =
            Arc::new(Reader::new(store.clone(), config.index_cache_size.as_u64() as usize));
        let receiver = Arc::new(Receiver::new(store, dialer));
        let handler = move |caller, stream| serve(reader.clone(), receiver.clone(), caller, stream);
        tasks.spawn(listener.serve(stop.clone(), handler));
        tracing::info!("the datanode is listening on {address}");
        Ok(Self { address, tasks, stop: stop.drop_guard() })
    }

    /// The bound address.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes its connections and lets go of its disks. Clients move on to other replicas.
    pub async fn stop(self) {
        drop(self.stop);
        self.tasks.close();
        self.tasks.wait().await;
    }
}

async fn serve(
    reader: Arc<Reader>,
    receiver: Arc<Receiver>,
    _caller: Arc<Identity>,
    mut stream: Stream,
) -> Result<(), TransportError> {
    match stream.receive_request().await? {
        Request::Read(piles) => reader.serve(piles, stream).await,
        Request::Write { block, downstream } => receiver.serve(block, downstream, stream).await,
    }
}

async fn empty_trash(store: Arc<Store>, retention: Duration, stop: CancellationToken) {
    let pause = (retention / 4).clamp(Duration::from_millis(100), Duration::from_secs(60));
    while stop.run_until_cancelled(tokio::time::sleep(pause)).await.is_some() {
        let store = store.clone();
        let emptied = spawn_blocking(move || {
            for disk in &store.disks {
                if let Err(error) = disk.empty_trash(retention) {
                    tracing::warn!("cannot empty the trash in {:?}: {error}", disk.dir());
                }
            }
        });
        let _ = emptied.await;
    }
}
