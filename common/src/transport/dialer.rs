//! The calling side. Connections are made when first needed.

use std::{collections::HashMap, io, net::SocketAddr, sync::Arc};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use super::{Credentials, Role, Stream, TransportError, in_time, quic::Link, tcp::Pool};
use crate::wire::Refusal;

/// Opens streams to nodes: over TCP to datanodes, and over QUIC to namenodes.
pub struct Dialer {
    credentials: Credentials,
    namenodes: ByAddress<Link>,
    datanodes: ByAddress<Pool>,
}

#[derive(Default)]
struct ByAddress<T>(Mutex<HashMap<String, Arc<T>>>);

impl<T: Default> ByAddress<T> {
    fn get(&self, address: &str) -> Arc<T> {
        let mut all = self.0.lock();
        all.get(address).cloned().unwrap_or_else(|| all.entry(address.into()).or_default().clone())
    }
}

impl Dialer {
    /// A dialer with no connections yet.
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, namenodes: ByAddress::default(), datanodes: ByAddress::default() }
    }

    /// One with the same certificate, and connections of its own.
    pub fn another(&self) -> Self {
        Self::new(self.credentials.clone())
    }

    /// Opens a stream to the node at `address`, which must prove that it has `role`.
    pub fn open<'a>(
        &'a self,
        role: Role,
        address: &'a str,
    ) -> BoxFuture<'a, Result<Stream, TransportError>> {
        Box::pin(async move {
            if role == Role::Datanode {
                return Ok(self
                    .datanodes
                    .get(address)
                    .open(address, &self.credentials)
                    .await?
                    .into());
            }
            let connection =
                self.namenodes.get(address).connection(address, &self.credentials).await?;
            Ok(in_time(connection.open_bi()).await?.into())
        })
    }

    /// Sends a request and receives its answer.
    pub async fn call<Q: Serialize, R: DeserializeOwned>(
        &self,
        role: Role,
        address: &str,
        request: &Q,
    ) -> Result<Result<R, Refusal>, TransportError> {
        unless_shed(|| async { self.open(role, address).await?.call(request).await }).await
    }

    /// Makes sure that the node at `address` answers.
    pub async fn reach(&self, role: Role, address: &str) -> Result<(), TransportError> {
        if role == Role::Datanode {
            // An idle connection shows nothing, and a new one's handshake does.
            return self.another().open(role, address).await.map(drop);
        }
        self.namenodes.get(address).connection(address, &self.credentials).await.map(drop)
    }
}

/// Runs an exchange again if its connection had been closed just as it was taken from the pool.
/// Each such attempt uses up an idle connection, so they end.
pub async fn unless_shed<T, F: Future<Output = Result<T, TransportError>>>(
    exchange: impl Fn() -> F,
) -> Result<T, TransportError> {
    loop {
        match exchange().await {
            Err(TransportError::Shed) => {}
            outcome => return outcome,
        }
    }
}

/// Tries each address that the host's name stands for.
pub(super) async fn connect_to_any<T, F: Future<Output = Result<T, TransportError>>>(
    address: &str,
    connect: impl Fn(SocketAddr) -> F,
) -> Result<T, TransportError> {
    let mut outcome = Err(io::Error::other("the name has no address").into());
    for peer in in_time(tokio::net::lookup_host(address)).await? {
        outcome = connect(peer).await;
        if matches!(outcome, Ok(_) | Err(TransportError::Crowded { .. })) {
            break;
        }
    }
    outcome
}
