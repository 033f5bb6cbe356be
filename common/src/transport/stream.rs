//! One exchange: messages, each after its length as a little-endian `u32`, and raw bytes.

use std::{fmt::Debug, sync::Arc};

use bytes::Bytes;
use quinn::{ReadExactError, RecvStream, SendStream};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Meter, TransportError,
    buffer_quota::{ConnectionQuota, Reservation, UNRESERVED_BYTES},
    in_time,
    tcp::Exchange,
};
use crate::{codec, limits::MAX_FRAME_BYTES, wire::Refusal};

/// The first part of a message that is read at once. Each further part is as large as all before it.
const FIRST_PART_BYTES: usize = 64 << 10;
/// A longer message is sent as it is, and not joined with what follows.
const MAX_QUEUED_BYTES: usize = 32 << 10;

enum Channel {
    Quic(SendStream, RecvStream),
    Tcp(Exchange),
}

impl Channel {
    async fn send(
        &mut self,
        head: Vec<u8>,
        body: Bytes,
        is_last: bool,
    ) -> Result<(), TransportError> {
        match self {
            Self::Tcp(exchange) => {
                let sent = exchange.connection.send(&head, &body, is_last).await;
                sent.map_err(|error| exchange.failed(error))
            }
            Self::Quic(send, _) => {
                send.write_all_chunks(&mut [head.into(), body]).await?;
                if is_last { send.finish().map_err(|_| TransportError::Cut) } else { Ok(()) }
            }
        }
    }

    /// Fills `buffer`, unless the peer ends its direction first. Gives the bytes filled.
    async fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, TransportError> {
        match self {
            Self::Tcp(exchange) => {
                exchange.connection.receive(buffer).await.map_err(|error| exchange.failed(error))
            }
            Self::Quic(_, recv) => match recv.read_exact(buffer).await {
                Ok(()) => Ok(buffer.len()),
                Err(ReadExactError::FinishedEarly(filled)) => Ok(filled),
                Err(ReadExactError::ReadError(cause)) => Err(cause.into()),
            },
        }
    }

    async fn receive_all(&mut self, buffer: &mut [u8]) -> Result<(), TransportError> {
        (self.receive(buffer).await? == buffer.len()).then_some(()).ok_or(TransportError::Cut)
    }
}

/// Both directions of one request. Every wait on it has a deadline, and dropping it cancels it.
pub struct Stream {
    channel: Channel,
    /// Messages that go out with whatever is sent next.
    queued: Vec<u8>,
    /// Present on the serving side, unless the caller is a namenode.
    share: Option<ConnectionQuota>,
    reservation: Option<Reservation>,
    meter: Option<Arc<Meter>>,
}

impl From<(SendStream, RecvStream)> for Stream {
    fn from((send, recv): (SendStream, RecvStream)) -> Self {
        Self::new(Channel::Quic(send, recv))
    }
}

impl From<Exchange> for Stream {
    fn from(exchange: Exchange) -> Self {
        Self::new(Channel::Tcp(exchange))
    }
}

fn frame<T: Serialize>(message: &T) -> Result<Vec<u8>, TransportError> {
    let mut frame = Vec::with_capacity(256);
    frame.extend([0; 4]);
    codec::encode_into(message, &mut frame);
    let len = frame.len() - 4;
    if len > MAX_FRAME_BYTES {
        return Err(TransportError::FrameTooLarge(len));
    }
    frame[..4].copy_from_slice(&(len as u32).to_le_bytes());
    Ok(frame)
}

/// Waits for the peer, for less long if that keeps others from the memory reserved.
async fn step<T, E: Into<TransportError>>(
    reservation: &Option<Reservation>,
    step: impl Future<Output = Result<T, E>>,
) -> Result<T, TransportError> {
    let Some(reservation) = reservation else { return in_time(step).await };
    tokio::select! {
        biased;
        result = in_time(step) => result,
        () = reservation.evicted() => Err(TransportError::Stalled),
    }
}

impl Stream {
    fn new(channel: Channel) -> Self {
        Self { channel, queued: Vec::new(), share: None, reservation: None, meter: None }
    }

    pub(super) fn with_quota(self, share: Option<ConnectionQuota>) -> Self {
        Self { share, ..self }
    }

    /// Waits until the node has `bytes` of memory for this exchange, in place of any that it had.
    pub async fn reserve(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.reservation = None;
        if let Some(share) = self.share.as_ref().filter(|_| bytes > UNRESERVED_BYTES) {
            self.reservation = Some(share.reserve(bytes as u32).await.ok_or(Refusal::Busy)?);
        }
        Ok(())
    }

    /// Like [`Stream::reserve`], for an exchange that takes memory even while it waits. It is
    /// refused if its own connection holds too much already.
    pub async fn reserve_or_refuse(&mut self, bytes: usize) -> Result<(), Refusal> {
        match &self.share {
            Some(share) if !share.has_room(bytes as u32) => Err(Refusal::Busy),
            _ => self.reserve(bytes).await,
        }
    }

    /// Drops the node's exchanges that hold memory for a peer that has stalled.
    pub fn evict_stalled(&self) {
        self.share.iter().for_each(ConnectionQuota::evict_stalled);
    }

    /// Says that the request waits behind others at a datanode, or no longer does. Both sides do so.
    /// Meanwhile there are no keepalives, since those of thousands of requests would take the time
    /// that serving them needs.
    pub fn set_queued(&self, is_queued: bool) {
        if let Channel::Tcp(exchange) = &self.channel {
            exchange.connection.set_queued(is_queued);
        }
    }

    /// Shows the caller at once that its request has come. See [`Stream::acknowledged`].
    pub fn acknowledge(&self) -> Result<(), TransportError> {
        match &self.channel {
            Channel::Tcp(exchange) => exchange.connection.send_keepalive(),
            Channel::Quic(..) => Ok(()),
        }
    }

    /// Waits until the exchange can no longer fail with [`TransportError::Shed`]. It is for a caller
    /// who is about to send what it could not send again.
    pub async fn acknowledged(&self) -> Result<(), TransportError> {
        let Channel::Tcp(exchange) = &self.channel else { return Ok(()) };
        exchange.connection.wait_for_sign_of_life().await.map_err(|error| exchange.failed(error))
    }

    /// Has `meter` watch the stream from here on.
    pub fn attach(&mut self, meter: Arc<Meter>) {
        self.meter = Some(meter);
    }

    /// Ends when this direction has ended and no longer needs this process. The kernel finishes
    /// sending for TCP, but not for QUIC.
    pub fn delivered(&self) -> impl Future<Output = ()> + use<> {
        let stopped =
            if let Channel::Quic(send, _) = &self.channel { Some(send.stopped()) } else { None };
        async {
            if let Some(stopped) = stopped {
                let _ = tokio::time::timeout(super::STEP_TIMEOUT, stopped).await;
            }
        }
    }

    /// Has a message go out with whatever is sent next, which saves a packet.
    pub async fn queue<T: Serialize>(&mut self, message: &T) -> Result<(), TransportError> {
        let frame = frame(message)?;
        if self.queued.len() + frame.len() > MAX_QUEUED_BYTES {
            return self.send_bytes(frame.into()).await;
        }
        self.queued.extend(frame);
        Ok(())
    }

    /// Sends a message.
    pub async fn send<T: Serialize>(&mut self, message: &T) -> Result<(), TransportError> {
        self.send_bytes(frame(message)?.into()).await
    }

    /// Sends raw bytes.
    pub async fn send_bytes(&mut self, bytes: Bytes) -> Result<(), TransportError> {
        self.send_part(bytes, false).await
    }

    /// Sends raw bytes, and ends this direction if they are its last.
    pub async fn send_part(&mut self, bytes: Bytes, is_last: bool) -> Result<(), TransportError> {
        let queued = std::mem::take(&mut self.queued);
        self.meter.iter().for_each(|meter| meter.note_sent(queued.len() + bytes.len()));
        step(&self.reservation, self.channel.send(queued, bytes, is_last)).await
    }

    /// Sends the last message of this direction.
    pub async fn send_last<T: Serialize>(&mut self, message: &T) -> Result<(), TransportError> {
        self.send_part(frame(message)?.into(), true).await
    }

    /// Sends the last message of a request, and receives the answer.
    pub async fn call<Q: Serialize, R: DeserializeOwned>(
        self,
        request: &Q,
    ) -> Result<Result<R, Refusal>, TransportError> {
        Ok(codec::decode(&self.call_undecoded(request).await?)?)
    }

    /// The same, for a caller who decodes the answer.
    pub async fn call_undecoded<Q: Serialize>(
        mut self,
        request: &Q,
    ) -> Result<Vec<u8>, TransportError> {
        self.send_last(request).await?;
        let answer = self.receive_frame().await?;
        self.receive_end().await?;
        Ok(answer)
    }

    /// Sends a reply that may be large, unless the caller has left too many of them untaken.
    pub async fn answer<T: Serialize>(
        mut self,
        reply: Result<T, Refusal>,
    ) -> Result<(), TransportError> {
        let frame = frame(&{ reply })?;
        self.reservation = None;
        if frame.len() > UNRESERVED_BYTES
            && let Err(refusal) = self.reserve_or_refuse(frame.len()).await
        {
            drop(frame);
            return self.refuse(refusal).await;
        }
        self.send_part(frame.into(), true).await
    }

    /// Answers with a refusal, which reads the same whatever reply was expected.
    pub async fn refuse(&mut self, refusal: Refusal) -> Result<(), TransportError> {
        self.send_last(&Err::<(), _>(refusal)).await
    }

    /// Receives a message. Memory grows with the bytes that arrive, not with the length claimed.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, TransportError> {
        Ok(codec::decode(&self.receive_frame().await?)?)
    }

    async fn receive_frame(&mut self) -> Result<Vec<u8>, TransportError> {
        let mut prefix = [0; 4];
        self.receive_bytes(&mut prefix).await?;
        let len = u32::from_le_bytes(prefix) as usize;
        if len > MAX_FRAME_BYTES {
            return Err(TransportError::FrameTooLarge(len));
        } else if len > UNRESERVED_BYTES {
            self.reserve(len).await.map_err(|_| TransportError::NoRoom)?;
        }
        step(&self.reservation, async {
            let mut frame = Vec::new();
            while frame.len() < len {
                let start = frame.len();
                frame.resize(len.min(FIRST_PART_BYTES.max(2 * start)), 0);
                self.channel.receive_all(&mut frame[start..]).await?;
            }
            self.meter.iter().for_each(|meter| meter.note_received(len));
            Ok::<_, TransportError>(frame)
        })
        .await
    }

    /// Receives a request, or tells the peer why it could not.
    pub async fn receive_request<T: DeserializeOwned + Debug>(
        &mut self,
    ) -> Result<T, TransportError> {
        let error = match self.receive().await {
            Ok(request) => {
                let kind = super::meter::kind_of(&request);
                tracing::Span::current().record("kind", &kind);
                if let Some(meter) = &self.meter {
                    meter.note_request(kind);
                }
                return Ok(request);
            }
            Err(error) => error,
        };
        let refusal = match &error {
            TransportError::FrameTooLarge(_) | TransportError::Decode(_) => {
                Refusal::Malformed(error.to_string())
            }
            TransportError::Stalled => Refusal::TooSlow,
            TransportError::NoRoom => Refusal::Busy,
            _ => return Err(error),
        };
        self.refuse(refusal).await?;
        Err(error)
    }

    /// Fills `buffer` with raw bytes.
    pub async fn receive_bytes(&mut self, buffer: &mut [u8]) -> Result<(), TransportError> {
        step(&self.reservation, self.channel.receive_all(buffer)).await?;
        self.meter.iter().for_each(|meter| meter.note_received(buffer.len()));
        Ok(())
    }

    /// Drops all that the peer sends, until it ends its direction or falls silent.
    pub(super) async fn discard_rest(&mut self) {
        while let Ok(1..) = in_time(self.channel.receive(&mut [0; 1024])).await {}
    }

    /// Waits for the peer to end its direction. Dropping a stream before that cancels it.
    pub async fn receive_end(&mut self) -> Result<(), TransportError> {
        step(&self.reservation, self.channel.receive(&mut [0])).await.map(drop)
    }
}
