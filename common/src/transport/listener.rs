//! The serving side.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use quinn::{
    AsyncUdpSocket, Endpoint, EndpointConfig, Incoming, Runtime, ServerConfig, TokioRuntime,
};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use rustls::pki_types::CertificateDer;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Credentials, Identity, Role, Stream, TransportError, in_time,
    room::{Room, Share},
    tuning,
};

const MAX_CONNECTIONS: usize = 16_384;
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

/// A bound socket that accepts connections from the cluster's members.
pub struct Listener {
    endpoint: Endpoint,
    config: ServerConfig,
    socket: Weak<dyn AsyncUdpSocket>,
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
        let owned = TokioRuntime.wrap_udp_socket(tuning::bind(address)?)?;
        let (socket, serving) = (Arc::downgrade(&owned), Some(config.clone()));
        let endpoint =
            Endpoint::new_with_abstract_socket(settings, serving, owned, Arc::new(TokioRuntime))?;
        Ok(Self { endpoint, config, socket })
    }

    /// The bound address, with the port that the system chose for port 0.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.endpoint.local_addr()
    }

    /// Runs `handler` on every stream until `stop`, then closes all connections and waits for the
    /// handlers to end.
    pub async fn serve<H, F>(self, stop: CancellationToken, handler: H)
    where
        H: Fn(Arc<Identity>, Stream) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Result<(), TransportError>> + Send + 'static,
    {
        let (tasks, room) = (TaskTracker::new(), Room::new());
        while let Some(Some(incoming)) = stop.run_until_cancelled(self.endpoint.accept()).await {
            if self.endpoint.open_connections() >= MAX_CONNECTIONS {
                incoming.refuse();
                continue;
            }
            let peer = incoming.remote_address();
            let config = self.config.clone();
            let served = connection(incoming, config, room.share(), tasks.clone(), handler.clone());
            tasks.spawn(async move {
                if let Err(error) = served.await
                    && !error.is_transient()
                {
                    tracing::warn!("refused {peer}: {error}");
                }
            });
        }
        self.endpoint.close(0u32.into(), b"the node is shutting down");
        tasks.close();
        tasks.wait().await;
        self.endpoint.wait_idle().await;
        // quinn's own tasks let go of the port a moment later, and a restart needs it.
        drop(self.endpoint);
        let released = async {
            while self.socket.strong_count() > 0 {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        let _ = tokio::time::timeout(RELEASE_TIMEOUT, released).await;
    }
}

async fn connection<H, F>(
    incoming: Incoming,
    mut config: ServerConfig,
    share: Share,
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
    let identity = connection
        .peer_identity()
        .and_then(|chain| chain.downcast::<Vec<CertificateDer<'static>>>().ok())
        .and_then(|chain| Identity::of(chain.first()?))
        .map(Arc::new)
        .ok_or_else(|| TransportError::Untrusted("its certificate has no known role".into()))?;
    // Consensus never waits for clients.
    let share = (identity.role != Role::Namenode).then_some(share);
    loop {
        let stream = Stream::served(connection.accept_bi().await?, share.clone());
        let exchange = handler(identity.clone(), stream);
        tasks.spawn(async move {
            if let Err(error) = exchange.await {
                tracing::debug!("a request from {peer} failed: {error}");
            }
        });
    }
}
