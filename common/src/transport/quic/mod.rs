//! QUIC, which carries all requests to namenodes. Each is a stream of the caller's one connection.

mod link;
mod port;
mod tuning;

pub(super) use link::Link;
pub(super) use port::Port;
use rustls::pki_types::CertificateDer;

use super::{Identity, TransportError};

fn identity_of(connection: &quinn::Connection) -> Result<Identity, TransportError> {
    let chain = connection
        .peer_identity()
        .and_then(|chain| chain.downcast::<Vec<CertificateDer<'static>>>().ok());
    Identity::of_peer(chain.as_deref().map(Vec::as_slice))
}

impl From<quinn::ConnectionError> for TransportError {
    fn from(error: quinn::ConnectionError) -> Self {
        use quinn::ConnectionError::{ConnectionClosed, TimedOut, TransportError};
        // QUIC reports TLS alert N as code 0x100 + N.
        const NO_APPLICATION_PROTOCOL: u64 = 0x100 + 120;
        let code = match &error {
            TimedOut => return Self::Silent,
            TransportError(failure) => failure.code.into(),
            ConnectionClosed(close) => close.error_code.into(),
            _ => 0,
        };
        match code {
            NO_APPLICATION_PROTOCOL => Self::unknown_protocol(),
            0x100..0x200 => Self::Untrusted(error.to_string()),
            _ => Self::Lost(error.to_string()),
        }
    }
}

impl From<quinn::WriteError> for TransportError {
    fn from(error: quinn::WriteError) -> Self {
        match error {
            quinn::WriteError::ConnectionLost(cause) => cause.into(),
            _ => Self::Cut,
        }
    }
}

impl From<quinn::ReadError> for TransportError {
    fn from(error: quinn::ReadError) -> Self {
        match error {
            quinn::ReadError::ConnectionLost(cause) => cause.into(),
            _ => Self::Cut,
        }
    }
}
