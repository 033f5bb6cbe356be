//! A caller's connection to one namenode, made when first needed.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use quinn::{
    ClientConfig, Connection, ConnectionId, EndpointConfig,
    crypto::rustls::{HandshakeData, QuicClientConfig},
};
use tokio_util::task::AbortOnDropHandle;

use super::{identity_of, tuning};
use crate::{
    ids::random_u64,
    stored::Fingerprint,
    transport::{Credentials, Role, TransportError, dialer::connect_to_any, in_time},
};

/// Locked while connecting, so that callers share one attempt.
#[derive(Default)]
pub(in crate::transport) struct Link(tokio::sync::Mutex<State>);

/// A namenode would otherwise exchange pings with every process of every job.
const MAX_IDLE: Duration = Duration::from_secs(5);
/// The same for a caller that has not been back for more. Most calls of a job are lone renewals,
/// whose connection thus ends before its first ping.
const FIRST_MAX_IDLE: Duration = Duration::from_millis(300);

/// Lets go of a link's connection once no stream has been opened on it for `max_idle`. Streams that
/// are still open keep it until they end.
async fn close_when_idle(link: Weak<Link>, max_idle: Duration) {
    let mut wait = max_idle;
    loop {
        tokio::time::sleep(wait).await;
        let Some(link) = link.upgrade() else { return };
        let mut link = link.0.lock().await;
        wait = link.used_at.map_or(Duration::ZERO, |at| max_idle.saturating_sub(at.elapsed()));
        if wait.is_zero() {
            return link.open = None;
        }
    }
}

#[derive(Default)]
struct State {
    open: Option<(Fingerprint, Connection)>,
    silent_at: Option<Instant>,
    used_at: Option<Instant>,
    closer: Option<AbortOnDropHandle<()>>,
}

impl Link {
    pub async fn connection(
        self: Arc<Self>,
        address: &str,
        credentials: &Credentials,
    ) -> Result<Connection, TransportError> {
        let asked_at = Instant::now();
        let mut link = self.0.lock().await;
        let is_frequent = link.used_at.replace(asked_at).is_some_and(|at| at.elapsed() < MAX_IDLE);
        if let Some((key, connection)) = &link.open
            && !credentials.revocations().contains(*key)
            && connection.close_reason().is_none()
        {
            return Ok(connection.clone());
        }
        // Those who queued behind an attempt that timed out do not each wait that long again.
        if link.silent_at.is_some_and(|silent_at| silent_at > asked_at) {
            return Err(TransportError::Silent);
        }
        let connected = Box::pin(connect_to_any(address, |peer| connect(peer, credentials))).await;
        link.open = None;
        link.silent_at = matches!(connected, Err(TransportError::Silent)).then(Instant::now);
        let connection = connected?;
        let peer = identity_of(&connection)?;
        credentials.check_not_revoked(&peer)?;
        link.open = Some((peer.key, connection.clone()));
        let max_idle = if is_frequent { MAX_IDLE } else { FIRST_MAX_IDLE };
        let closer = tokio::spawn(close_when_idle(Arc::downgrade(&self), max_idle));
        link.closer = Some(AbortOnDropHandle::new(closer));
        Ok(connection)
    }
}

/// Each connection has its own socket and receiving task, so connections spread over cores.
async fn connect(
    peer: SocketAddr,
    credentials: &Credentials,
) -> Result<Connection, TransportError> {
    let local = match peer {
        _ if peer.ip().is_loopback() && peer.is_ipv4() => Ipv4Addr::LOCALHOST.into(),
        _ if peer.ip().is_loopback() => Ipv6Addr::LOCALHOST.into(),
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = tuning::bind(SocketAddr::new(local, 0))?;
    let endpoint = quinn::Endpoint::new(
        EndpointConfig::default(),
        None,
        socket,
        Arc::new(quinn::TokioRuntime),
    )?;
    let tls = QuicClientConfig::try_from(credentials.client.clone()).map_err(io::Error::other)?;
    let mut config = ClientConfig::new(Arc::new(tls));
    config.transport_config(tuning::connection());
    // quinn's own generator is copied by a fork. The namenode would take siblings for one caller.
    config.initial_dst_cid_provider(Arc::new(|| ConnectionId::new(&random_u64().to_le_bytes())));
    let connecting = endpoint.connect_with(config, peer, &Role::Namenode.server_name());
    let connection = in_time(connecting.map_err(io::Error::other)?).await?;
    let handshake = connection.handshake_data().and_then(|data| data.downcast().ok());
    let chosen = handshake.and_then(|data: Box<HandshakeData>| data.protocol);
    credentials.check_protocol(chosen.as_deref()).map(|()| connection)
}
