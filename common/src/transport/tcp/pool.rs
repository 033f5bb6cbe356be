//! A caller's connections to one datanode.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use super::Connection;
use crate::{
    stored::Fingerprint,
    transport::{Credentials, SILENCE, TransportError, dialer::connect_to_any, in_time},
};

const MAX_EXCHANGES: usize = 256;
/// Half of the time after which the datanode closes it, so that the two never race.
const MAX_IDLE: Duration = Duration::from_secs(30);

pub(in crate::transport) struct Pool {
    /// The most recently used is last. Each has the datanode's key.
    idle: Mutex<Vec<(Instant, Fingerprint, Arc<Connection>)>>,
    turns: Arc<Semaphore>,
}

/// A connection for one request. On the caller's side it goes back to its pool if that ends well.
pub(in crate::transport) struct Exchange {
    pub connection: Arc<Connection>,
    home: Option<(Arc<Pool>, Fingerprint, OwnedSemaphorePermit)>,
}

impl Default for Pool {
    fn default() -> Self {
        Self { idle: Mutex::default(), turns: Arc::new(Semaphore::new(MAX_EXCHANGES)) }
    }
}

impl Pool {
    pub async fn open(
        self: Arc<Self>,
        address: &str,
        credentials: &Credentials,
    ) -> Result<Exchange, TransportError> {
        let turn =
            async { self.turns.clone().acquire_owned().await.map_err(|_| TransportError::Cut) };
        let turn = in_time(turn).await?;
        let connect = |peer: SocketAddr| async move {
            let socket = timeout(SILENCE, TcpStream::connect(peer)).await;
            in_time(Connection::connect(socket.map_err(|_| TransportError::Silent)??, credentials))
                .await
        };
        let (key, connection) = match self.take_idle(credentials) {
            Some(idle) => idle,
            None => {
                let (connection, peer) = Box::pin(connect_to_any(address, connect)).await?;
                credentials.check_not_revoked(&peer)?;
                (peer.key, connection)
            }
        };
        Ok(Exchange { connection, home: Some((self, key, turn)) })
    }

    fn take_idle(&self, credentials: &Credentials) -> Option<(Fingerprint, Arc<Connection>)> {
        let mut idle = self.idle.lock();
        let expired = idle.partition_point(|(since, ..)| since.elapsed() > MAX_IDLE);
        idle.drain(..expired);
        let mut newest_first =
            std::iter::from_fn(|| idle.pop()).map(|(_, key, connection)| (key, connection));
        newest_first.find(|(key, connection)| {
            !credentials.revocations().contains(*key) && connection.is_open()
        })
    }

    /// Closes the idle connections, which may be as dead as one that has just failed.
    pub fn clear(&self) {
        self.idle.lock().clear();
    }
}

impl Exchange {
    pub fn served(connection: Arc<Connection>) -> Self {
        Self { connection, home: None }
    }

    pub fn note_failure(&self, error: &TransportError) {
        if let (Some((pool, ..)), TransportError::Silent | TransportError::Lost(_)) =
            (&self.home, error)
        {
            pool.clear();
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let Some((pool, key, _turn)) = self.home.take()
            && self.connection.start_over()
        {
            pool.idle.lock().push((Instant::now(), key, self.connection.clone()));
        }
    }
}
