//! A caller's connections to one datanode.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU8, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    Connection,
    line::{FIRST_TICKET, Ticket},
};
use crate::{
    stored::Fingerprint,
    transport::{
        Credentials, Identity, MAX_QUEUE_WAIT, Role, SILENCE, TransportError,
        dialer::connect_to_any, in_time,
    },
};

const MAX_EXCHANGES: usize = 256;
/// How long a datanode whose machine has taken the connection may take to answer, if it seems to be
/// swamped. Callers who gave up as soon as usual would keep it so.
const LONG_SILENCE: Duration = Duration::from_secs(8);
/// Up to this many unanswered attempts count as waiting, if the datanode was last known to be crowded.
/// Its kernel drops connections for which the queue has no room.
const EXCUSED_SILENCES: u8 = 8;
/// Half of the time after which the datanode closes it, so that the two never race.
const MAX_IDLE: Duration = Duration::from_secs(30);
/// The same for all but the one that was used last. They served a burst.
const MAX_SPARE_IDLE: Duration = Duration::from_secs(2);

pub(in crate::transport) struct Pool {
    idle: Mutex<Idle>,
    turns: Arc<Semaphore>,
    /// The last attempt to connect got no answer.
    was_silent: AtomicBool,
    /// What is left of `EXCUSED_SILENCES`.
    excuses: AtomicU8,
    /// The place in the datanode's line of an attempt that failed, which the next one takes over.
    ticket: Mutex<Option<Ticket>>,
}

#[derive(Default)]
struct Idle {
    /// The most recently used is last. Each has the datanode's key.
    connections: Vec<(Instant, Fingerprint, Arc<Connection>)>,
    /// Runs while there may be any.
    closer: Option<JoinHandle<()>>,
}

/// Closes a pool's connections as they grow old, until it has none.
async fn close_idle(pool: Weak<Pool>) {
    loop {
        sleep(MAX_SPARE_IDLE).await;
        let Some(pool) = pool.upgrade() else { return };
        let Idle { connections, closer } = &mut *pool.idle.lock();
        let newest = connections.pop().filter(|(since, ..)| since.elapsed() < MAX_IDLE);
        connections.retain(|(since, ..)| since.elapsed() < MAX_SPARE_IDLE);
        connections.extend(newest);
        if connections.is_empty() {
            return *closer = None;
        }
    }
}

/// A connection for one request. On the caller's side it goes back to its pool if that ends well.
pub(in crate::transport) struct Exchange {
    pub connection: Arc<Connection>,
    home: Option<(Arc<Pool>, Fingerprint, OwnedSemaphorePermit)>,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            idle: Mutex::default(),
            turns: Arc::new(Semaphore::new(MAX_EXCHANGES)),
            was_silent: false.into(),
            excuses: 0.into(),
            ticket: Mutex::default(),
        }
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
        let (key, connection) = match self.take_idle(credentials) {
            Some(idle) => idle,
            None => {
                let (connection, peer) = Box::pin(self.connect(address, credentials)).await?;
                credentials.check_not_revoked(&peer)?;
                (peer.key, connection)
            }
        };
        Ok(Exchange { connection, home: Some((self, key, turn)) })
    }

    /// Makes a new connection, and waits in line for it if the datanode has too many callers.
    async fn connect(
        &self,
        address: &str,
        credentials: &Credentials,
    ) -> Result<(Arc<Connection>, Identity), TransportError> {
        let (started, mut has_waited) = (Instant::now(), false);
        let mut ticket = self.ticket.lock().take();
        // A datanode calls for a writer who has had its turn already, or to restore a replica.
        let privilege = (credentials.identity().role == Role::Datanode).then_some(FIRST_TICKET);
        loop {
            let is_swamped = has_waited || self.was_silent.load(Relaxed);
            let patience = if is_swamped { LONG_SILENCE } else { SILENCE };
            let connect = |peer: SocketAddr| async move {
                let socket = timeout(SILENCE, crate::socket::connect(peer)).await;
                let socket = socket.map_err(|_| TransportError::Silent)??;
                in_time(Connection::connect(socket, credentials, ticket, patience)).await
            };
            let outcome = connect_to_any(address, connect).await;
            let is_silent = matches!(outcome, Err(TransportError::Silent));
            self.was_silent.store(is_silent, Relaxed);
            match outcome {
                Ok((connection, peer)) => {
                    connection.set_waited(has_waited);
                    self.excuses.store(if has_waited { EXCUSED_SILENCES } else { 0 }, Relaxed);
                    return Ok((connection, peer));
                }
                Err(TransportError::Crowded { wait, ticket: given })
                    if started.elapsed() < MAX_QUEUE_WAIT =>
                {
                    self.excuses.store(EXCUSED_SILENCES, Relaxed);
                    // A node that did not wait to see the ticket has given out a later one.
                    let earlier = privilege.or(ticket).filter(|&held| held < given);
                    sleep(earlier.map_or(wait, |_| wait.min(SILENCE))).await;
                    (ticket, has_waited) = (earlier.or(Some(given)), true);
                }
                Err(cause) => {
                    let mut kept = self.ticket.lock();
                    *kept = ticket.or(*kept);
                    let use_one = |left: u8| left.checked_sub(1).filter(|_| is_silent);
                    let is_excused = self.excuses.fetch_update(Relaxed, Relaxed, use_one).is_ok();
                    return Err(cause.after_wait_if(has_waited || is_excused));
                }
            }
        }
    }

    fn take_idle(&self, credentials: &Credentials) -> Option<(Fingerprint, Arc<Connection>)> {
        let idle = &mut self.idle.lock().connections;
        let mut newest_first =
            std::iter::from_fn(|| idle.pop()).map(|(_, key, connection)| (key, connection));
        newest_first.find(|(key, connection)| {
            !credentials.revocations().contains(*key) && connection.is_open()
        })
    }

    fn give_back(self: Arc<Self>, key: Fingerprint, connection: Arc<Connection>) {
        let mut idle = self.idle.lock();
        idle.connections.push((Instant::now(), key, connection));
        if idle.closer.as_ref().is_none_or(JoinHandle::is_finished) {
            let closer = close_idle(Arc::downgrade(&self));
            idle.closer = Handle::try_current().ok().map(|runtime| runtime.spawn(closer));
        }
    }
}

impl Exchange {
    pub fn served(connection: Arc<Connection>) -> Self {
        Self { connection, home: None }
    }

    /// Takes note of a failure, and gives what to report.
    pub fn failed(&self, error: TransportError) -> TransportError {
        match (&self.home, error) {
            (Some(_), TransportError::Lost(_)) if self.connection.was_idle() => {
                TransportError::Shed
            }
            (Some((pool, ..)), error @ (TransportError::Silent | TransportError::Lost(_))) => {
                // The idle connections may be as dead as this one.
                pool.idle.lock().connections.clear();
                error.after_wait_if(self.connection.has_waited())
            }
            (_, error) => error,
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let Some((pool, key, _turn)) = self.home.take()
            && self.connection.start_over()
        {
            pool.give_back(key, self.connection.clone());
        }
    }
}
