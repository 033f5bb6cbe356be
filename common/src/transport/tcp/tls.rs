//! Driving rustls's unbuffered API, which decrypts where the bytes lie and leaves the reading to us.
//! Its stream API reads 4 KiB at a time, and copies each byte twice more.

use rustls::{
    CommonState,
    client::UnbufferedClientConnection,
    server::UnbufferedServerConnection,
    unbuffered::{ConnectionState, EncodeError, UnbufferedStatus},
};

use crate::transport::TransportError;

pub(super) enum Session {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

/// Where the results of [`Session::process`] go.
pub(super) struct Outputs<'a> {
    /// Takes what the peer has sent, decrypted.
    pub received: &'a mut dyn FnMut(&[u8]),
    /// Takes the records that TLS itself needs to send: the handshake's, alerts and key updates.
    pub unsent: &'a mut Vec<u8>,
    /// Bytes to encrypt, and the room for their records, of which the used part is split off.
    pub to_encrypt: &'a [&'a [u8]],
    pub room: &'a mut [u8],
}

impl Session {
    pub fn state(&self) -> &CommonState {
        match self {
            Self::Client(session) => session,
            Self::Server(session) => session,
        }
    }

    /// Works through the whole records in `input`. Gives how many of its bytes are done with.
    pub fn process(
        &mut self,
        input: &mut [u8],
        outputs: &mut Outputs,
    ) -> Result<usize, TransportError> {
        let mut used = 0;
        loop {
            let rest = &mut input[used..];
            let (discard, is_done) = self.step(rest, outputs).inspect_err(|_| {
                // The alert that tells the peer why. Any further step would meet the same input again.
                while self.state().wants_write() && self.step(rest, outputs).is_ok() {}
            })?;
            used += discard;
            if is_done {
                return Ok(used);
            }
        }
    }

    fn step(
        &mut self,
        input: &mut [u8],
        outputs: &mut Outputs,
    ) -> Result<(usize, bool), TransportError> {
        match self {
            Self::Client(session) => outputs.take(session.process_tls_records(input)),
            Self::Server(session) => outputs.take(session.process_tls_records(input)),
        }
    }
}

impl Outputs<'_> {
    /// Gives the bytes of input to discard, and whether rustls has nothing more to do.
    fn take<Data>(
        &mut self,
        status: UnbufferedStatus<'_, '_, Data>,
    ) -> Result<(usize, bool), TransportError> {
        let UnbufferedStatus { mut discard, state } = status;
        let lost = |cause: &dyn std::fmt::Display| TransportError::Lost(cause.to_string());
        match state? {
            ConnectionState::ReadTraffic(mut traffic) => {
                while let Some(record) = traffic.next_record().transpose()? {
                    discard += record.discard;
                    (self.received)(record.payload);
                }
            }
            ConnectionState::EncodeTlsData(mut record) => {
                let start = self.unsent.len();
                if let Err(EncodeError::InsufficientSize(needed)) = record.encode(&mut []) {
                    self.unsent.resize(start + needed.required_size, 0);
                    record.encode(&mut self.unsent[start..]).map_err(|cause| lost(&cause))?;
                }
            }
            ConnectionState::TransmitTlsData(records) => records.done(),
            ConnectionState::WriteTraffic(mut traffic) => {
                for bytes in std::mem::take(&mut self.to_encrypt).iter().filter(|b| !b.is_empty()) {
                    let len = traffic.encrypt(bytes, self.room).map_err(|cause| lost(&cause))?;
                    self.room = &mut std::mem::take(&mut self.room)[len..];
                }
                return Ok((discard, true));
            }
            ConnectionState::BlockedHandshake => return Ok((discard, true)),
            _ => return Err(lost(&"the peer closed it")),
        }
        Ok((discard, false))
    }
}
