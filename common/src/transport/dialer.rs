//! The calling side: one connection to each peer, made when first needed.

use std::{
    collections::HashMap,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;
use quinn::{
    ClientConfig, Connection, Endpoint, EndpointConfig, TokioRuntime, crypto::rustls::HandshakeData,
};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Credentials, Identity, Role, Stream, TransportError, in_time, protocol_name, socket::Socket,
    tuning,
};
use crate::wire::Refusal;

/// Opens streams to nodes.
pub struct Dialer {
    credentials: Credentials,
    links: Mutex<HashMap<String, Arc<Link>>>,
}

/// Held while connecting, so that callers share one attempt.
type Link = tokio::sync::Mutex<LinkState>;

#[derive(Default)]
struct LinkState {
    open: Option<(Identity, Connection)>,
    silent_at: Option<Instant>,
}

impl Dialer {
    /// A dialer with no connections yet.
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, links: Mutex::default() }
    }

    pub(super) fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// Opens a stream to the node at `address`, which must prove that it has `role`.
    pub async fn open(&self, role: Role, address: &str) -> Result<Stream, TransportError> {
        let connection = self.connection(role, address).await?;
        Ok(in_time(connection.open_bi()).await?.into())
    }

    /// Sends a request and receives its answer.
    pub async fn call<Q: Serialize, R: DeserializeOwned>(
        &self,
        role: Role,
        address: &str,
        request: &Q,
    ) -> Result<Result<R, Refusal>, TransportError> {
        self.open(role, address).await?.call(request).await
    }

    /// Makes sure that there is a connection to `address`.
    pub async fn reach(&self, role: Role, address: &str) -> Result<(), TransportError> {
        self.connection(role, address).await.map(drop)
    }

    async fn connection(&self, role: Role, address: &str) -> Result<Connection, TransportError> {
        let asked_at = Instant::now();
        let known = self.links.lock().get(address).cloned();
        let link =
            known.unwrap_or_else(|| self.links.lock().entry(address.into()).or_default().clone());
        let mut link = link.lock().await;
        if let Some((peer, connection)) = &link.open
            && peer.role == role
            && !self.credentials.revocations().contains(peer.key)
            && connection.close_reason().is_none()
        {
            return Ok(connection.clone());
        }
        // Those who queued behind an attempt that timed out do not each wait that long again.
        if link.silent_at.is_some_and(|silent_at| silent_at > asked_at) {
            return Err(TransportError::Silent);
        }
        let connected = self.connect(role, address).await;
        link.open = None;
        link.silent_at = matches!(connected, Err(TransportError::Silent)).then(Instant::now);
        let connection = connected?;
        let peer = Identity::of_peer(&connection)?;
        if self.credentials.revocations().contains(peer.key) {
            return Err(TransportError::Untrusted(format!("that of {} is revoked", peer.name)));
        }
        link.open = Some((peer, connection.clone()));
        Ok(connection)
    }

    async fn connect(&self, role: Role, address: &str) -> Result<Connection, TransportError> {
        let mut outcome = Err(io::Error::other("the name has no address").into());
        for peer in in_time(tokio::net::lookup_host(address)).await? {
            outcome = self.connect_to(role, peer).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Each connection has its own socket and receiving task, so connections spread over cores.
    async fn connect_to(&self, role: Role, peer: SocketAddr) -> Result<Connection, TransportError> {
        let local = match peer {
            _ if peer.ip().is_loopback() && peer.is_ipv4() => Ipv4Addr::LOCALHOST.into(),
            _ if peer.ip().is_loopback() => Ipv6Addr::LOCALHOST.into(),
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = tuning::bind(SocketAddr::new(local, 0))?;
        let settings = tuning::endpoint(EndpointConfig::default());
        let endpoint = Endpoint::new_with_abstract_socket(
            settings,
            None,
            Socket::new(socket)?,
            Arc::new(TokioRuntime),
        )?;
        let mut config = ClientConfig::new(self.credentials.client.clone());
        config.transport_config(tuning::connection(peer));
        let connecting = endpoint.connect_with(config, peer, &role.server_name());
        let connection = in_time(connecting.map_err(io::Error::other)?).await?;
        self.check_protocol(&connection).map(|()| connection)
    }

    /// The node has chosen its own version from all that were offered.
    fn check_protocol(&self, connection: &Connection) -> Result<(), TransportError> {
        let handshake = connection.handshake_data().and_then(|data| data.downcast().ok());
        let chosen = handshake.and_then(|data: Box<HandshakeData>| data.protocol);
        let theirs = String::from_utf8_lossy(&chosen.unwrap_or_default()).into_owned();
        let ours = protocol_name(self.credentials.protocol);
        if theirs == ours { Ok(()) } else { Err(TransportError::OtherProtocol { theirs, ours }) }
    }
}
