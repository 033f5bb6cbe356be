//! Letting callers in when there are more of them than the node has room or time for.
//!
//! A caller needs a *place*, of which there are as many as the node's descriptors allow, and a turn
//! for its handshake, so that a job's start does not stall those who are reading. A connection that
//! is doing nothing gives up its place. If there is still none, the caller gets a ticket for the
//! [`Line`] and a time to come back, which costs far less than a handshake and holds no descriptor.
//! While there are more callers than places, those inside leave when their turn is over, and line up again.
//!
//! The notice is not encrypted. All it can do is delay a caller, as dropping its packets would.

use std::{
    io::{self, Read, Write},
    net,
    pin::pin,
    sync::{Arc, Once},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, Interest},
    net::TcpStream,
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

use super::{
    connection::ready_within,
    line::{Line, Ticket},
};
use crate::transport::{TransportError, cores};

/// The first byte of a caller who has come back. Its ticket follows, and then its handshake.
pub(super) const RETURNING: u8 = 1;
/// The first byte of a notice. The hundredths of a second to wait follow, as a `u16`, and a ticket.
/// Both are big-endian.
const COME_BACK: u8 = 2;
const HANDSHAKES_PER_CORE: usize = 128;
const SHED_EVERY: Duration = Duration::from_millis(25);
const PLACE_PATIENCE: Duration = Duration::from_millis(250);

/// A number of permits, whose holders give them up if they are idle when one is wanted.
pub(super) struct Room {
    free: Arc<Semaphore>,
    wanted: Notify,
}

impl Room {
    pub fn new(permits: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(permits.max(1))), wanted: Notify::new() }
    }

    /// Waits for a permit, and meanwhile asks one idle holder after another for its own.
    pub async fn enter(&self) -> Option<OwnedSemaphorePermit> {
        let mut entering = pin!(self.free.clone().acquire_owned());
        loop {
            if self.free.available_permits() == 0 {
                self.wanted.notify_one();
            }
            if let Ok(permit) = timeout(SHED_EVERY, &mut entering).await {
                return permit.ok();
            }
        }
    }

    /// Waits for a peer, for up to `limit`. After `grace`, it stops if the permit is wanted. The
    /// holder that has been idle longest goes first.
    pub async fn idle<T>(
        &self,
        grace: Duration,
        limit: Duration,
        wait: impl Future<Output = Result<T, TransportError>>,
    ) -> Result<T, TransportError> {
        let shed = async {
            if !grace.is_zero() {
                sleep(grace).await;
            }
            self.wanted.notified().await;
        };
        tokio::select! {
            biased;
            outcome = timeout(limit, wait) => outcome.unwrap_or(Err(TransportError::Stalled)),
            () = shed => Err(TransportError::NoRoom),
        }
    }
}

pub(super) struct Door {
    pub places: Room,
    place_count: usize,
    handshakes: Arc<Semaphore>,
    line: Mutex<Line>,
    warned: Once,
}

pub(super) struct Admitted {
    pub place: OwnedSemaphorePermit,
    pub handshake_turn: OwnedSemaphorePermit,
}

impl Door {
    pub fn new(places: usize) -> Self {
        Self {
            places: Room::new(places),
            place_count: places,
            handshakes: Arc::new(Semaphore::new(HANDSHAKES_PER_CORE * cores())),
            line: Mutex::new(Line::new(cores(), Instant::now())),
            warned: Once::new(),
        }
    }

    pub async fn admit(&self, ticket: Option<Ticket>) -> Option<Admitted> {
        let patience = self.line.lock().visit(ticket, Instant::now())?;
        let turn = timeout(patience, self.handshakes.clone().acquire_owned());
        let handshake_turn = turn.await.ok()?.ok()?;
        let place = timeout(PLACE_PATIENCE, self.places.enter()).await.ok()??;
        self.line.lock().note_admission();
        Some(Admitted { place, handshake_turn })
    }

    /// Whether a caller with no ticket would be turned away whatever is free.
    pub fn is_shut_to_newcomers(&self) -> bool {
        self.line.lock().visit(None, Instant::now()).is_none()
    }

    /// Tells a caller when to come back. A new socket always has room for that.
    pub fn turn_away(&self, mut socket: net::TcpStream, ticket: Option<Ticket>) -> io::Result<()> {
        let (ticket, wait) = self.line.lock().turn_away(ticket, Instant::now());
        let wait = u16::try_from(wait.as_millis() / 10).unwrap_or(u16::MAX);
        // A socket that is closed with bytes unread is reset, which may discard the notice.
        let _ = socket.read(&mut [0; 2048]);
        socket.write_all(&[&[COME_BACK][..], &wait.to_be_bytes(), &ticket.to_be_bytes()].concat())
    }

    /// Whether a caller who has made so many requests should leave. The more callers have no place,
    /// the shorter a turn is, down to one request. Those inside would otherwise take the processor
    /// from the line, and chance would decide who gets one request for a long wait and who gets many.
    pub fn is_turn_over(&self, requests: u64) -> bool {
        let waiting = self.line.lock().len(Instant::now());
        let placeless = waiting.saturating_sub(self.places.free.available_permits());
        let Some(turn) = self.place_count.checked_div(placeless) else { return false };
        self.warned.call_once(|| {
            let places = self.place_count;
            tracing::warn!("callers take turns, since there are descriptors for only {places} of them; raise the limit on open files");
        });
        requests >= turn as u64
    }
}

/// What a caller sends before its handshake.
pub(super) fn preface(ticket: Option<Ticket>) -> Vec<u8> {
    ticket.map_or(Vec::new(), |ticket| [&[RETURNING][..], &ticket.to_be_bytes()].concat())
}

/// Takes a caller's [`preface`], if it has one. `first` is its first byte, which is still unread.
pub(super) async fn take_ticket(socket: &mut TcpStream, first: u8) -> io::Result<Option<Ticket>> {
    if first != RETURNING {
        return Ok(None);
    }
    socket.read_u8().await?;
    socket.read_u64().await.map(Some)
}

/// For a caller who has sent the start of its handshake: fails if it is told to come back.
pub(super) async fn check_let_in(
    socket: &TcpStream,
    patience: Duration,
) -> Result<(), TransportError> {
    let mut first = [0; 11];
    ready_within(socket, Interest::READABLE, patience).await?;
    match (socket.peek(&mut first).await?, first) {
        (11, [COME_BACK, high, low, ticket @ ..]) => Err(TransportError::Crowded {
            wait: Duration::from_millis(10) * u16::from_be_bytes([high, low]).into(),
            ticket: u64::from_be_bytes(ticket),
        }),
        _ => Ok(()),
    }
}
