//! The serving side, whichever protocol a node listens on.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{net::TcpStream, runtime::Handle, sync::mpsc};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, field::Empty};

use super::{
    Credentials, Identity, Stream, TransportError,
    buffer_quota::BufferQuota,
    lane::{NodeLanes, cores},
    quic, tcp,
};
use crate::wire::Refusal;

/// How long a connection with a revoked certificate stays open, to tell its holder so.
pub(super) const REFUSE_FOR: Duration = Duration::from_secs(5);

type OnRefusal = dyn Fn(&Identity, &Refusal) + Send + Sync;

/// Reads one request of a caller from a stream, and writes the reply.
pub trait Handler: Fn(Arc<Identity>, Stream) -> Self::Served + Send + Sync + 'static {
    /// The exchange.
    type Served: Future<Output = Result<(), TransportError>> + Send + 'static;
}

impl<H, F> Handler for H
where
    H: Fn(Arc<Identity>, Stream) -> F + Send + Sync + 'static,
    F: Future<Output = Result<(), TransportError>> + Send + 'static,
{
    type Served = F;
}

enum Port {
    Quic(Box<quic::Port>),
    Tcp(Box<tcp::Port>),
}

/// A bound address that accepts connections from the cluster's members, on a lane for each core.
pub struct Listener {
    port: Port,
    lanes: NodeLanes,
    credentials: Credentials,
    on_revoked: Box<OnRefusal>,
}

impl Listener {
    fn new(port: Port, lanes: NodeLanes, credentials: &Credentials) -> Self {
        Self { port, lanes, credentials: credentials.clone(), on_revoked: Box::new(|_, _| {}) }
    }

    /// Binds a namenode's `address`.
    pub fn quic(address: SocketAddr, credentials: &Credentials) -> io::Result<Self> {
        let lanes = NodeLanes::start(cores())?;
        let port = quic::Port::bind(address, credentials, &lanes.0)?;
        Ok(Self::new(Port::Quic(port.into()), lanes, credentials))
    }

    /// Binds a datanode's `address`. If that of its `http` server overlaps with it, this also gives
    /// the connections that are for that server.
    pub fn tcp(
        address: SocketAddr,
        http: Option<SocketAddr>,
        credentials: &Credentials,
    ) -> io::Result<(Self, Option<mpsc::Receiver<TcpStream>>)> {
        let (port, for_http) = tcp::Port::bind(address, http)?;
        let lanes = NodeLanes::start(1 + cores())?;
        Ok((Self::new(Port::Tcp(port.into()), lanes, credentials), for_http))
    }

    /// Has `note` called for each request that is refused because its certificate is revoked.
    pub fn on_revoked(&mut self, note: impl Fn(&Identity, &Refusal) + Send + Sync + 'static) {
        self.on_revoked = Box::new(note);
    }

    /// The bound address, with the port that the system chose for port 0.
    pub fn address(&self) -> SocketAddr {
        match &self.port {
            Port::Quic(port) => port.address,
            Port::Tcp(port) => port.address,
        }
    }

    /// Runs `handler` on every request until `stop`, then closes all connections and waits for the
    /// handlers to end.
    pub async fn serve(self, stop: CancellationToken, handler: impl Handler) {
        let Self { port, lanes, credentials, on_revoked } = self;
        let (tasks, quota) = (TaskTracker::new(), BufferQuota::new());
        let server = Arc::new(Server { handler, credentials, on_revoked, quota, tasks, stop });
        match port {
            Port::Quic(port) => port.serve(&lanes.0, &server),
            Port::Tcp(port) => port.serve(&lanes.0[0], &lanes.0[1..], &server),
        }
        server.tasks.close();
        server.tasks.wait().await;
        // A restart needs the port.
        let _ = tokio::task::spawn_blocking(move || drop(lanes)).await;
    }
}

/// What all of a node's connections share.
pub(super) struct Server<H> {
    handler: H,
    pub credentials: Credentials,
    on_revoked: Box<OnRefusal>,
    pub quota: Arc<BufferQuota>,
    pub tasks: TaskTracker,
    pub stop: CancellationToken,
}

impl<H: Handler> Server<H> {
    pub fn spawn_connection(
        &self,
        peer: SocketAddr,
        served: impl Future<Output = Result<(), TransportError>> + Send + 'static,
        lane: &Handle,
    ) {
        let logged = async move {
            if let Err(error) = served.await
                && !error.is_transient()
            {
                tracing::warn!("refused {peer}: {error}");
            }
        };
        self.tasks.spawn_on(logged, lane);
    }

    pub fn is_revoked(&self, peer: SocketAddr, caller: &Identity) -> bool {
        let is_revoked = self.credentials.revocations().contains(caller.key);
        if is_revoked {
            tracing::warn!("refused {peer}: the certificate of {} is revoked", caller.name);
        }
        is_revoked
    }

    pub async fn refuse_revoked(&self, caller: &Identity, mut stream: Stream) {
        let refusal = Refusal::Revoked(caller.name.clone());
        (self.on_revoked)(caller, &refusal);
        let _ = stream.refuse(refusal).await;
        // The request is read and dropped, since a caller listens only once it has sent it.
        stream.discard_rest().await;
    }

    pub fn request(
        &self,
        peer: SocketAddr,
        caller: &Arc<Identity>,
        id: u64,
        stream: Stream,
    ) -> impl Future<Output = ()> + use<H> {
        // `kind` is filled in once the request has been read.
        let span = tracing::debug_span!("request", %peer, caller = caller.name, id, kind = Empty);
        let exchange = (self.handler)(caller.clone(), stream);
        let served = async move {
            let started = Instant::now();
            match exchange.await {
                Ok(()) => tracing::trace!(micros = started.elapsed().as_micros(), "served"),
                Err(error) => tracing::debug!("it failed: {error}"),
            }
        };
        served.instrument(span)
    }
}
