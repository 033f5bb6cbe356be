//! The serving side.

use std::{
    io,
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use quinn::{Connection, Endpoint, EndpointConfig, Incoming, ServerConfig, TokioRuntime};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::{Instrument, field::Empty};

use super::{
    Credentials, Identity, Revocations, Role, Stream, TransportError,
    buffer_quota::{BufferQuota, ConnectionQuota},
    in_time,
    lane::{self, Lane, NodeLanes},
    socket::Socket,
    tuning,
};
use crate::wire::Refusal;

const MAX_CONNECTIONS: usize = 16_384;
/// How long a connection with a revoked certificate stays open, to tell its holder so.
const REFUSE_FOR: Duration = Duration::from_secs(5);

type OnRefusal = dyn Fn(&Identity, &Refusal) + Send + Sync;

/// Keeps the holders of revoked certificates from a node's request handler.
#[derive(Clone)]
struct RevocationGuard {
    revocations: Revocations,
    on_refusal: Arc<OnRefusal>,
}

impl RevocationGuard {
    async fn refuse_all(&self, connection: &Connection, peer: &Identity) {
        let refusal = Refusal::Revoked(peer.name.clone());
        while let Ok(halves) = connection.accept_bi().await {
            (self.on_refusal)(peer, &refusal);
            let mut stream = Stream::from(halves);
            // The request is read and dropped, since a caller listens only once it has sent it.
            let _ = stream.refuse(refusal.clone()).await;
            stream.discard_rest().await;
        }
    }
}

/// A bound address that accepts connections from the cluster's members, on a lane for each core.
pub struct Listener {
    endpoints: Vec<Endpoint>,
    lanes: NodeLanes,
    config: ServerConfig,
    guard: RevocationGuard,
}

impl Listener {
    /// Binds `address`.
    pub fn bind(address: SocketAddr, credentials: &Credentials) -> io::Result<Self> {
        // Keys that outlast the process let a restarted node reset its old connections at once,
        // where their peers would otherwise wait for a timeout.
        let secret = hmac::Key::new(hmac::HMAC_SHA256, credentials.key.secret_der());
        let reset_key = hmac::sign(&secret, b"stateless reset");
        let reset_key = hmac::Key::new(hmac::HMAC_SHA256, reset_key.as_ref());
        let id_key = hmac::sign(&secret, b"connection ids");
        let id_key = id_key.as_ref()[..8].iter().fold(0, |key, &byte| key << 8 | u64::from(byte));
        let mut settings = tuning::endpoint(EndpointConfig::new(Arc::new(reset_key)));
        settings.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));

        let config = ServerConfig::with_crypto(credentials.server.clone());
        let (mut endpoints, mut lanes) = (Vec::new(), Vec::new());
        for socket in tuning::bind_many(address, lane::cores())? {
            let lane = Lane::start()?;
            let on_lane = lane.runtime.enter();
            endpoints.push(Endpoint::new_with_abstract_socket(
                settings.clone(),
                Some(config.clone()),
                Socket::new(socket)?,
                Arc::new(TokioRuntime),
            )?);
            drop(on_lane);
            lanes.push(lane);
        }
        let revocations = credentials.revocations().clone();
        let guard = RevocationGuard { revocations, on_refusal: Arc::new(|_, _| {}) };
        Ok(Self { endpoints, lanes: NodeLanes(lanes), config, guard })
    }

    /// Has `note` called for each request that is refused because its certificate is revoked.
    pub fn on_revoked(&mut self, note: impl Fn(&Identity, &Refusal) + Send + Sync + 'static) {
        self.guard.on_refusal = Arc::new(note);
    }

    /// The bound address, with the port that the system chose for port 0.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.endpoints[0].local_addr()
    }

    /// Runs `handler` on every stream until `stop`, then closes all connections and waits for the
    /// handlers to end.
    pub async fn serve<H, F>(self, stop: CancellationToken, handler: H)
    where
        H: Fn(Arc<Identity>, Stream) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Result<(), TransportError>> + Send + 'static,
    {
        let (tasks, quota) = (TaskTracker::new(), BufferQuota::new());
        let most = MAX_CONNECTIONS / self.lanes.0.len();
        for (endpoint, lane) in self.endpoints.into_iter().zip(&self.lanes.0) {
            let (config, quota, stop) = (self.config.clone(), quota.clone(), stop.clone());
            let (spawner, guard, handler) = (tasks.clone(), self.guard.clone(), handler.clone());
            let accept = async move {
                while let Some(Some(incoming)) = stop.run_until_cancelled(endpoint.accept()).await {
                    if endpoint.open_connections() >= most {
                        incoming.refuse();
                        continue;
                    }
                    let (peer, tasks) = (incoming.remote_address(), spawner.clone());
                    let served = connection(
                        incoming,
                        config.clone(),
                        quota.share(),
                        guard.clone(),
                        tasks,
                        handler.clone(),
                    );
                    spawner.spawn(async move {
                        if let Err(error) = served.await
                            && !error.is_transient()
                        {
                            tracing::warn!("refused {peer}: {error}");
                        }
                    });
                }
                endpoint.close(0u32.into(), b"the node is shutting down");
                endpoint.wait_idle().await;
            };
            tasks.spawn_on(accept, &lane.runtime);
        }
        tasks.close();
        tasks.wait().await;
        // A restart needs the port.
        self.lanes.stop().await;
    }
}

async fn connection<H, F>(
    incoming: Incoming,
    mut config: ServerConfig,
    share: ConnectionQuota,
    guard: RevocationGuard,
    tasks: TaskTracker,
    handler: H,
) -> Result<(), TransportError>
where
    H: Fn(Arc<Identity>, Stream) -> F,
    F: Future<Output = Result<(), TransportError>> + Send + 'static,
{
    let peer = incoming.remote_address();
    config.transport_config(tuning::connection(peer));
    let connection = in_time(incoming.accept_with(Arc::new(config))?).await?;
    let identity = Arc::new(Identity::of_peer(&connection)?);
    if guard.revocations.contains(identity.key) {
        tracing::warn!("refused {peer}: the certificate of {} is revoked", identity.name);
        let _ = timeout(REFUSE_FOR, guard.refuse_all(&connection, &identity)).await;
        return Ok(());
    }
    // Consensus never waits for clients.
    let share = (identity.role != Role::Namenode).then_some(share);
    let mut revoked = pin!(guard.revocations.wait_for(identity.key));
    loop {
        let halves = tokio::select! {
            biased;
            () = &mut revoked => break,
            halves = connection.accept_bi() => halves?,
        };
        // The handler fills in `kind`, once it has read the request.
        let (caller, id) = (&identity.name, halves.0.id().index());
        let span = tracing::debug_span!("request", %peer, caller, id, kind = Empty);
        let exchange = handler(identity.clone(), Stream::served(halves, share.clone()));
        let served = async move {
            let started = Instant::now();
            match exchange.await {
                Ok(()) => tracing::trace!(micros = started.elapsed().as_micros(), "served"),
                Err(error) => tracing::debug!("it failed: {error}"),
            }
        };
        tasks.spawn(served.instrument(span));
    }
    // This also cuts off the requests in flight. The peer connects again, and is then told why.
    connection.close(0u32.into(), b"the certificate has been revoked");
    Ok(())
}
