//! Letting callers in when there are more of them than the node has room or time for.
//!
//! A caller needs a *place*, of which there are as many as the node's descriptors allow, and a turn
//! for its handshake, so that a job's start does not stall those who are reading. A connection that
//! is doing nothing gives up its place. If there is still none, the caller is told when to come
//! back, which costs far less than a handshake and holds no descriptor. These times form a [`Line`].
//!
//! The notice is not encrypted. All it can do is delay a caller, as dropping its packets would.

use std::{
    io,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::TcpStream,
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

use super::{connection::ready_within, line::Line};
use crate::transport::{TransportError, cores};

/// The first byte of a caller who has come back. Its handshake follows.
pub(super) const RETURNING: u8 = 1;
/// The first byte of a notice. The hundredths of a second to wait follow, as a big-endian `u16`.
const COME_BACK: u8 = 2;
const HANDSHAKES_PER_CORE: usize = 128;
/// One who has come back waits this long for a turn, which evens out the line's pace.
const TURN_PATIENCE: Duration = Duration::from_millis(300);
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
    handshakes: Arc<Semaphore>,
    line: Mutex<Line>,
}

pub(super) struct Admitted {
    pub place: OwnedSemaphorePermit,
    pub handshake_turn: OwnedSemaphorePermit,
}

impl Door {
    pub fn new(places: usize) -> Self {
        Self {
            places: Room::new(places),
            handshakes: Arc::new(Semaphore::new(HANDSHAKES_PER_CORE * cores())),
            line: Mutex::new(Line::new(cores(), Instant::now())),
        }
    }

    pub async fn admit(&self, is_returning: bool) -> Option<Admitted> {
        if !is_returning && !self.line.lock().is_empty(Instant::now()) {
            return None;
        }
        let turn = timeout(
            TURN_PATIENCE * u32::from(is_returning),
            self.handshakes.clone().acquire_owned(),
        );
        let handshake_turn = turn.await.ok()?.ok()?;
        let place = timeout(PLACE_PATIENCE, self.places.enter()).await.ok()??;
        self.line.lock().note_admission();
        Some(Admitted { place, handshake_turn })
    }

    /// Tells a caller when to come back.
    pub async fn turn_away(&self, mut socket: TcpStream, is_returning: bool) -> io::Result<()> {
        let wait = self.line.lock().join(is_returning, Instant::now());
        let [high, low] = u16::try_from(wait.as_millis() / 10).unwrap_or(u16::MAX).to_be_bytes();
        // A socket that is closed with bytes unread is reset, which may discard the notice.
        let _ = socket.try_read(&mut [0; 2048]);
        socket.write_all(&[COME_BACK, high, low]).await
    }
}

/// For a caller who has sent the start of its handshake: when to come back, if it is not let in.
pub(super) async fn notice(
    socket: &TcpStream,
    patience: Duration,
) -> Result<Option<Duration>, TransportError> {
    let mut first = [0; 3];
    ready_within(socket, Interest::READABLE, patience).await?;
    let len = socket.peek(&mut first).await?;
    Ok(match (len, first) {
        (3, [COME_BACK, high, low]) => {
            Some(Duration::from_millis(10) * u16::from_be_bytes([high, low]).into())
        }
        _ => None,
    })
}

/// Takes the byte by which a caller says that it has come back, if `first` is that.
pub(super) async fn take_returning(socket: &mut TcpStream, first: u8) -> io::Result<bool> {
    if first == RETURNING {
        socket.read_u8().await?;
    }
    Ok(first == RETURNING)
}
