//! Requests between clients and nodes, under mutual TLS 1.3.
//!
//! Datanodes are called over TCP, where a byte costs a third of the processor time that it does over
//! QUIC on ordinary Ethernet. Namenodes are called over QUIC. A [`Stream`] looks the same on both.
//!
//! Every node and client holds a certificate from the cluster's own authority that states its
//! role. Both sides of a connection verify the other's, and nothing turns that off. The protocol
//! version is agreed during the handshake, by ALPN.

mod authority;
mod buffer_quota;
mod certificate;
mod credentials;
mod dialer;
mod grant;
mod lane;
mod listener;
mod meter;
mod quic;
mod remote_block;
mod revocations;
mod stream;
mod tcp;
mod upload;

use std::{io, time::Duration};

pub use authority::CertificateAuthority;
pub use certificate::read_validity;
pub use credentials::{Credentials, CredentialsError, Identity, Role, TlsFiles};
pub use dialer::{Dialer, unless_shed};
pub use lane::{Lane, cores};
pub use listener::{Handler, Listener};
pub use meter::{ByteCounts, Meter};
pub use remote_block::{RemoteBlock, read_raw};
pub use revocations::Revocations;
pub use stream::Stream;
pub use upload::Upload;

use crate::{codec::DecodeError, limits::MAX_FRAME_BYTES};

/// The one protocol version that this build speaks.
const PROTOCOL: u32 = 2;
/// A caller also offers all older versions and this many newer ones, only to learn the node's.
const NEWER_PROTOCOLS_OFFERED: u32 = 16;

/// A protocol version as ALPN names it.
fn protocol_name(version: u32) -> String {
    format!("phdfs/{version}")
}

/// The longest wait for one step of an exchange with a peer that still answers pings.
const STEP_TIMEOUT: Duration = Duration::from_secs(60);
/// A node from which nothing has come for this long is taken for dead, and its work goes elsewhere.
const SILENCE: Duration = Duration::from_secs(2);
const PING_EVERY: Duration = Duration::from_millis(400);
/// A datanode says this often that a request is still queued, and sends no keepalives for it.
pub const QUEUED_NOTICE_EVERY: Duration = Duration::from_secs(5);
/// What takes the place of the usual silence for such a request.
pub const QUEUED_SILENCE: Duration = QUEUED_NOTICE_EVERY.saturating_mul(3);
/// The longest wait for a datanode that answers, and says that others come first.
pub const MAX_QUEUE_WAIT: Duration = Duration::from_secs(600);
/// A turn for the processor ends after this long, since its holder is then waiting for something else.
const MAX_TURN: Duration = Duration::from_secs(1);

/// Why an exchange with a peer failed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum TransportError {
    #[error("{0}")]
    Socket(#[from] io::Error),
    #[error("no answer")]
    Silent,
    #[error("the connection was lost: {0}")]
    Lost(String),
    /// Nothing came of the reply. A request that is safe to repeat can be sent again at once.
    #[error("it closed the connection, which had been idle")]
    Shed,
    #[error("it has too many callers")]
    Crowded { wait: Duration, ticket: u64 },
    /// The datanode had said that others come first. That wait may have been long, and is no failure.
    #[error("{0}, after a wait for other callers")]
    AfterWait(Box<Self>),
    #[error(
        "the TLS handshake failed; both sides need unexpired certificates of the same cluster: {0}"
    )]
    Untrusted(String),
    #[error(
        "it speaks the protocol {theirs}, and this build of phdfs speaks {ours}; upgrade the older \
         side, so that all nodes and clients are of one release"
    )]
    OtherProtocol { theirs: String, ours: String },
    #[error("it made no progress in time")]
    Stalled,
    #[error("there is no room for a message of its size")]
    NoRoom,
    #[error("the stream ended early")]
    Cut,
    #[error("a message of {0} bytes is over the limit of {MAX_FRAME_BYTES}")]
    FrameTooLarge(usize),
    #[error("cannot read its message: {0}")]
    Decode(#[from] DecodeError),
}

impl TransportError {
    fn unknown_protocol() -> Self {
        Self::OtherProtocol { theirs: "of another release".into(), ours: protocol_name(PROTOCOL) }
    }

    fn after_wait_if(self, has_waited: bool) -> Self {
        if has_waited && self.is_transient() { Self::AfterWait(self.into()) } else { self }
    }

    /// Whether trying the same peer again could help.
    pub fn is_transient(&self) -> bool {
        use TransportError::{Crowded, Cut, Lost, NoRoom, Shed, Silent, Socket, Stalled};
        match self {
            // Such as an address with no port.
            Socket(cause) => cause.kind() != io::ErrorKind::InvalidInput,
            Self::AfterWait(_) => true,
            other => {
                matches!(other, Silent | Lost(_) | Shed | Crowded { .. } | Stalled | NoRoom | Cut)
            }
        }
    }
}

impl From<rustls::Error> for TransportError {
    fn from(error: rustls::Error) -> Self {
        use rustls::{AlertDescription::NoApplicationProtocol, Error::*};
        match error {
            AlertReceived(NoApplicationProtocol) | rustls::Error::NoApplicationProtocol => {
                Self::unknown_protocol()
            }
            DecryptError
            | InvalidMessage(_)
            | AlertReceived(rustls::AlertDescription::BadRecordMac) => {
                Self::Lost(error.to_string())
            }
            _ => Self::Untrusted(error.to_string()),
        }
    }
}

/// Does `work`, and holds `turn` until it is done or has had its time.
pub async fn in_turn<T>(turn: impl Send, work: impl Future<Output = T>) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(done) = tokio::time::timeout(MAX_TURN, &mut work).await {
        return done;
    }
    drop(turn);
    work.await
}

/// Gives `step` until [`STEP_TIMEOUT`].
async fn in_time<T, E: Into<TransportError>>(
    step: impl Future<Output = Result<T, E>>,
) -> Result<T, TransportError> {
    match tokio::time::timeout(STEP_TIMEOUT, step).await {
        Ok(result) => result.map_err(Into::into),
        Err(_) => Err(TransportError::Stalled),
    }
}
