//! One exchange: messages, each after its length as a little-endian `u32`, and raw bytes.

use bytes::Bytes;
use quinn::{RecvStream, SendStream};
use serde::{Serialize, de::DeserializeOwned};

use super::{TransportError, in_time};
use crate::{codec, limits::MAX_FRAME_BYTES, wire::Refusal};

/// Both directions of a QUIC stream. Every wait on it has a deadline.
pub struct Stream {
    send: SendStream,
    recv: RecvStream,
}

impl From<(SendStream, RecvStream)> for Stream {
    fn from((send, recv): (SendStream, RecvStream)) -> Self {
        Self { send, recv }
    }
}

impl Stream {
    /// Sends a message.
    pub async fn send<T: Serialize>(&mut self, message: &T) -> Result<(), TransportError> {
        let mut frame = Vec::with_capacity(256);
        frame.extend([0; 4]);
        codec::encode_into(message, &mut frame);
        let len = frame.len() - 4;
        if len > MAX_FRAME_BYTES {
            return Err(TransportError::FrameTooLarge(len));
        }
        frame[..4].copy_from_slice(&(len as u32).to_le_bytes());
        self.send_bytes(frame.into()).await
    }

    /// Sends raw bytes, without copying them.
    pub async fn send_bytes(&mut self, bytes: Bytes) -> Result<(), TransportError> {
        in_time(self.send.write_chunk(bytes)).await
    }

    /// Sends the last message of this direction.
    pub async fn send_last<T: Serialize>(&mut self, message: &T) -> Result<(), TransportError> {
        self.send(message).await?;
        self.send.finish().map_err(|_| TransportError::Cut)
    }

    /// Answers with a refusal, which reads the same whatever reply was expected.
    pub async fn refuse(&mut self, refusal: Refusal) -> Result<(), TransportError> {
        self.send_last(&Err::<(), _>(refusal)).await
    }

    /// Receives a message. Memory grows with the bytes that arrive, not with the length claimed.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, TransportError> {
        in_time(async {
            let mut prefix = [0; 4];
            self.recv.read_exact(&mut prefix).await?;
            let len = u32::from_le_bytes(prefix) as usize;
            if len > MAX_FRAME_BYTES {
                return Err(TransportError::FrameTooLarge(len));
            }
            let mut frame = Vec::new();
            while frame.len() < len {
                let chunk = self.recv.read_chunk(len - frame.len(), true).await?;
                frame.extend_from_slice(&chunk.ok_or(TransportError::Cut)?.bytes);
            }
            Ok(codec::decode(&frame)?)
        })
        .await
    }

    /// Receives a request, and tells the peer if it cannot be understood.
    pub async fn receive_request<T: DeserializeOwned>(&mut self) -> Result<T, TransportError> {
        match self.receive().await {
            Err(error @ (TransportError::FrameTooLarge(_) | TransportError::Decode(_))) => {
                self.refuse(Refusal::Malformed(error.to_string())).await?;
                Err(error)
            }
            other => other,
        }
    }

    /// Fills `buffer` with raw bytes.
    pub async fn receive_bytes(&mut self, buffer: &mut [u8]) -> Result<(), TransportError> {
        in_time(self.recv.read_exact(buffer)).await
    }

    /// Waits for the peer to end its direction. Dropping a stream before that costs a packet.
    pub async fn receive_end(&mut self) -> Result<(), TransportError> {
        in_time(self.recv.read_chunk(1, true)).await.map(drop)
    }
}
