//! One connection: its handshake, and sending and receiving frames.
//!
//! Bytes are encrypted and decrypted in one buffer for each thread, which stays in the core's cache.
//! So a connection that waits holds only what is left over of a record.

use std::{cell::RefCell, io, net::Shutdown, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustls::{client::UnbufferedClientConnection, server::UnbufferedServerConnection};
use socket2::SockRef;
use tokio::{io::Interest, net::TcpStream, task::coop::consume_budget, time::timeout};

use super::{
    door,
    line::Ticket,
    tls::{Outputs, Session},
};
use crate::transport::{
    Credentials, Identity, PING_EVERY, QUEUED_SILENCE, Role, SILENCE, TransportError,
};

const END: u32 = 0;
const KEEPALIVE: u32 = u32::MAX;
/// The most that is sent or received in one system call.
const SLICE_BYTES: usize = 256 << 10;
/// The largest TLS record, rounded up.
const RECORD_BYTES: usize = 17 << 10;
/// Room for a slice and the records' own bytes, or for a slice after the longest handshake message.
const SCRATCH_BYTES: usize = SLICE_BYTES + (128 << 10);
/// A node drops a caller whose machine has taken none of a reply for this long.
const CALLER_SILENCE: Duration = Duration::from_secs(10);

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; SCRATCH_BYTES]);
}

type Result<T> = std::result::Result<T, TransportError>;

pub(in crate::transport) struct Connection {
    socket: TcpStream,
    /// A node's keepalives are sent beside its handler, on the same task.
    state: Mutex<State>,
    is_caller: bool,
    process: u32,
}

struct State {
    session: Session,
    /// What has come of a record that is not whole yet.
    partial: Vec<u8>,
    /// What was decrypted before it was asked for, with its frames' lengths still in it.
    early: Vec<u8>,
    frames: Frames,
    /// Records that the socket has not taken yet, from `sent` on.
    unsent: Vec<u8>,
    sent: usize,
    has_sent_end: bool,
    /// See [`Stream::set_queued`](crate::transport::Stream::set_queued).
    is_queued: bool,
    /// The present exchange has waited, in the node's line or in its queue.
    has_waited: bool,
    /// It has carried an exchange, and nothing has come since.
    was_idle: bool,
}

/// Where the peer's direction stands.
#[derive(Default)]
struct Frames {
    length: Vec<u8>,
    /// Of the present frame.
    bytes_left: usize,
    has_ended: bool,
}

impl Frames {
    /// Moves frames' bytes from the start of `input` to that of `output`, and cuts both down to the
    /// rest. Even with no room it goes on to the next byte of data, or to the end.
    fn unpack(&mut self, input: &mut &[u8], output: &mut &mut [u8]) {
        while !self.has_ended && !input.is_empty() {
            if self.bytes_left == 0 {
                self.length.extend(input.split_off_first());
                if let Ok(length) = self.length[..].try_into().map(u32::from_le_bytes) {
                    self.length.clear();
                    self.has_ended = length == END;
                    self.bytes_left = if length == KEEPALIVE { 0 } else { length as usize };
                }
                continue;
            }
            let len = self.bytes_left.min(input.len()).min(output.len());
            if len == 0 {
                return;
            }
            let (filled, rest) = std::mem::take(output).split_at_mut(len);
            filled.copy_from_slice(&input[..len]);
            (*input, *output, self.bytes_left) = (&input[len..], rest, self.bytes_left - len);
        }
    }
}

/// Waits for the socket, for as long as the peer may be silent. The kernel has the last word: a busy
/// runtime may get to the timer before it gets to what has arrived.
pub(super) async fn ready_within(
    socket: &TcpStream,
    interest: Interest,
    silence: Duration,
) -> Result<()> {
    loop {
        if let Ok(ready) = timeout(silence, socket.ready(interest)).await {
            return Ok(ready.map(drop)?);
        }
        let mut events = PollFlags::empty();
        events.set(PollFlags::IN, interest.is_readable());
        events.set(PollFlags::OUT, interest.is_writable());
        if poll(&mut [PollFd::new(socket, events)], Some(&Timespec::default())) == Ok(0) {
            return Err(TransportError::Silent);
        }
    }
}

/// Whether the peer has neither sent anything nor closed. It asks the kernel, since the runtime may
/// not have looked for a while.
pub(super) fn is_quiet(socket: &TcpStream) -> bool {
    let peeked = SockRef::from(socket).peek(&mut [std::mem::MaybeUninit::uninit()]);
    peeked.is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock)
}

fn unless_blocked(outcome: io::Result<usize>) -> Result<Option<usize>> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some).map_err(|cause| TransportError::Lost(cause.to_string())),
    }
}

impl State {
    fn take_early(&mut self, output: &mut &mut [u8]) {
        let mut early = &self.early[..];
        self.frames.unpack(&mut early, output);
        self.early.drain(..self.early.len() - early.len());
    }

    /// Decrypts the whole records in `input`, into `output` as far as that has room.
    fn decrypt(&mut self, input: &mut [u8], output: &mut &mut [u8]) -> Result<()> {
        let Self { session, early, frames, unsent, .. } = self;
        let received = &mut |mut bytes: &[u8]| {
            if early.is_empty() {
                frames.unpack(&mut bytes, output);
            }
            early.extend_from_slice(bytes);
        };
        let mut outputs = Outputs { received, unsent, to_encrypt: &[], room: &mut [] };
        let used = session.process(input, &mut outputs)?;
        self.partial.clear();
        self.partial.extend_from_slice(&input[used..]);
        Ok(())
    }

    /// Reads once, without waiting, and says whether anything came.
    fn receive(&mut self, socket: &TcpStream, output: &mut &mut [u8]) -> Result<bool> {
        SCRATCH.with_borrow_mut(|scratch| {
            // Not much more than is wanted, since the rest has to be copied once more.
            let start = self.partial.len();
            let end = (start + output.len().min(SLICE_BYTES) + RECORD_BYTES).min(SCRATCH_BYTES);
            match unless_blocked(socket.try_read(&mut scratch[start..end]))? {
                None => Ok(false),
                Some(0) => Err(TransportError::Lost("the peer closed it".into())),
                Some(len) => {
                    self.was_idle = false;
                    scratch[..start].copy_from_slice(&self.partial);
                    self.decrypt(&mut scratch[..start + len], output).map(|()| true)
                }
            }
        })
    }

    /// Writes what the socket takes without waiting, and says whether that was all.
    fn flush(&mut self, socket: &TcpStream) -> Result<bool> {
        while self.sent < self.unsent.len() {
            let Some(len) = unless_blocked(socket.try_write(&self.unsent[self.sent..]))? else {
                return Ok(false);
            };
            self.sent += len;
        }
        (self.unsent, self.sent) = (Vec::new(), 0);
        Ok(true)
    }

    /// Encrypts `parts`, which are about a slice at most, and starts to write them.
    fn send(&mut self, socket: &TcpStream, parts: &[&[u8]]) -> Result<()> {
        SCRATCH.with_borrow_mut(|scratch| {
            let Self { session, partial, unsent, .. } = self;
            let mut outputs =
                Outputs { received: &mut |_| {}, unsent, to_encrypt: parts, room: scratch };
            let used = session.process(partial, &mut outputs)?;
            debug_assert!(used == 0 && outputs.to_encrypt.is_empty());
            let len = SCRATCH_BYTES - outputs.room.len();
            let written = match unsent.is_empty() {
                true => unless_blocked(socket.try_write(&scratch[..len]))?.unwrap_or(0),
                false => 0,
            };
            unsent.extend_from_slice(&scratch[written..len]);
            Ok(())
        })
    }
}

impl Connection {
    /// Shakes hands with the datanode at the other end of `socket`, whose first answer may take `patience`.
    pub async fn connect(
        socket: TcpStream,
        credentials: &Credentials,
        ticket: Option<Ticket>,
        patience: Duration,
    ) -> Result<(Arc<Self>, Identity)> {
        let name = Role::Datanode.server_name().try_into().map_err(io::Error::other)?;
        let session = UnbufferedClientConnection::new(credentials.client.clone(), name)?;
        let connection = Self::new(socket, Session::Client(session), door::preface(ticket))?;
        connection.flush().await?;
        door::check_let_in(&connection.socket, patience).await?;
        let (connection, peer) = connection.shake_hands().await?;
        credentials.check_protocol(connection.state.lock().session.state().alpn_protocol())?;
        Ok((connection, peer))
    }

    /// Shakes hands with a caller.
    pub async fn accept(
        socket: TcpStream,
        credentials: &Credentials,
    ) -> Result<(Arc<Self>, Identity)> {
        SockRef::from(&socket).set_tcp_user_timeout(Some(CALLER_SILENCE))?;
        let session = UnbufferedServerConnection::new(credentials.server.clone())?;
        Self::new(socket, Session::Server(session), Vec::new())?.shake_hands().await
    }

    /// `unsent` goes out before the handshake.
    fn new(socket: TcpStream, session: Session, unsent: Vec<u8>) -> Result<Self> {
        socket.set_nodelay(true)?;
        let (is_caller, process) = (matches!(session, Session::Client(_)), std::process::id());
        let (partial, early, frames, sent) = Default::default();
        let (has_sent_end, is_queued, has_waited, was_idle) = Default::default();
        let mut state = State {
            session,
            partial,
            early,
            frames,
            unsent,
            sent,
            has_sent_end,
            is_queued,
            has_waited,
            was_idle,
        };
        state.decrypt(&mut [], &mut &mut [][..])?;
        Ok(Self { socket, state: Mutex::new(state), is_caller, process })
    }

    async fn shake_hands(self) -> Result<(Arc<Self>, Identity)> {
        loop {
            self.flush().await?;
            if !self.state.lock().session.state().is_handshaking() {
                let peer =
                    Identity::of_peer(self.state.lock().session.state().peer_certificates())?;
                return Ok((self.into(), peer));
            }
            self.receive_some(&mut &mut [][..]).await?;
        }
    }

    pub fn set_queued(&self, is_queued: bool) {
        let mut state = self.state.lock();
        state.is_queued = is_queued;
        state.has_waited |= is_queued;
    }

    pub fn set_waited(&self, has_waited: bool) {
        self.state.lock().has_waited = has_waited;
    }

    pub fn has_waited(&self) -> bool {
        self.state.lock().has_waited
    }

    pub fn was_idle(&self) -> bool {
        self.state.lock().was_idle
    }

    async fn ready(&self, interest: Interest) -> Result<()> {
        if !self.is_caller {
            return Ok(self.socket.ready(interest).await.map(drop)?);
        }
        let silence = if self.state.lock().is_queued { QUEUED_SILENCE } else { SILENCE };
        ready_within(&self.socket, interest, silence).await
    }

    /// Waits until something has come, which may be nothing for `output`.
    async fn receive_some(&self, output: &mut &mut [u8]) -> Result<()> {
        while !self.try_receive(output)? {
            self.ready(Interest::READABLE).await?;
        }
        consume_budget().await;
        Ok(())
    }

    fn try_receive(&self, output: &mut &mut [u8]) -> Result<bool> {
        let mut state = self.state.lock();
        state.receive(&self.socket, output).inspect_err(|_| _ = state.flush(&self.socket))
    }

    /// Fills `buffer`, unless the peer ends its direction first. Gives the bytes filled.
    pub async fn receive(&self, mut buffer: &mut [u8]) -> Result<usize> {
        let wanted = buffer.len();
        self.state.lock().take_early(&mut buffer);
        while !buffer.is_empty() && !self.state.lock().frames.has_ended {
            self.receive_some(&mut buffer).await?;
        }
        Ok(wanted - buffer.len())
    }

    /// Whether the peer has sent data that has not been taken, or has ended its direction.
    fn has_spoken(&self) -> bool {
        let mut state = self.state.lock();
        state.take_early(&mut &mut [][..]);
        state.frames.bytes_left > 0 || state.frames.has_ended
    }

    /// Waits for the start of the next request.
    pub async fn wait_for_request(&self) -> Result<()> {
        while !self.has_spoken() {
            self.receive_some(&mut &mut [][..]).await?;
        }
        Ok(())
    }

    /// A caller listens while it sends: for keepalives, and for a node that answers early.
    async fn flush(&self) -> Result<()> {
        loop {
            let flushed = self.state.lock().flush(&self.socket);
            if matches!(flushed, Ok(true)) {
                return Ok(());
            } else if !self.is_caller {
                flushed?;
                self.ready(Interest::WRITABLE).await?;
                continue;
            }
            self.check_unanswered().and(flushed)?;
            self.ready(Interest::READABLE | Interest::WRITABLE).await?;
        }
    }

    fn check_unanswered(&self) -> Result<()> {
        while !self.has_spoken() {
            if !self.try_receive(&mut &mut [][..])? {
                return Ok(());
            }
        }
        Err(TransportError::Cut)
    }

    /// Sends `head` and then `body`, and perhaps ends this direction. If the peer has answered
    /// already, a caller gets [`TransportError::Cut`], and can then receive that answer.
    pub async fn send(&self, head: &[u8], mut body: &[u8], is_last: bool) -> Result<()> {
        debug_assert!(head.len() <= SLICE_BYTES / 4);
        let mut start = Vec::with_capacity(8 + head.len() + body.len().min(RECORD_BYTES));
        loop {
            let is_first = start.capacity() > 0;
            let (head, slice) =
                (if is_first { head } else { &[] }, &body[..body.len().min(SLICE_BYTES)]);
            body = &body[slice.len()..];
            if let len @ 1.. = head.len() + slice.len() {
                start.extend((len as u32).to_le_bytes().iter().chain(head));
            }
            let ends = is_last && body.is_empty();
            let mut parts = [&[][..], slice, if ends { &const { END.to_le_bytes() } } else { &[] }];
            // Each part is a record at least, so small ones are joined.
            if slice.len() < RECORD_BYTES / 2 {
                parts.iter_mut().for_each(|part| start.extend_from_slice(std::mem::take(part)));
            }
            parts[0] = &start;
            self.flush().await?;
            if self.is_caller && !ends {
                self.check_unanswered()?;
            }
            let sent = {
                let mut state = self.state.lock();
                state.has_sent_end = ends;
                state.send(&self.socket, &parts)
            };
            // A node that refuses this caller says why in an alert, and closes the connection.
            sent.map_err(|cause| self.check_unanswered().err().unwrap_or(cause))?;
            if body.is_empty() {
                return self.flush().await;
            }
            start = Vec::new();
            consume_budget().await;
        }
    }

    /// Tells the caller again and again that its request is being worked on. It ends only if the
    /// caller has gone.
    pub async fn keep_alive(&self) -> TransportError {
        loop {
            tokio::time::sleep(PING_EVERY).await;
            if let Err(error) = self.send_keepalive() {
                return error;
            }
        }
    }

    pub fn send_keepalive(&self) -> Result<()> {
        let mut state = self.state.lock();
        match state.flush(&self.socket)? && !state.has_sent_end && !state.is_queued {
            true => state.send(&self.socket, &[&KEEPALIVE.to_le_bytes()]),
            false => Ok(()),
        }
    }

    /// Waits until anything comes, if the connection has been idle and so may have been closed.
    pub async fn wait_for_sign_of_life(&self) -> Result<()> {
        while self.was_idle() {
            self.receive_some(&mut &mut [][..]).await?;
        }
        Ok(())
    }

    pub fn has_sent_end(&self) -> bool {
        self.state.lock().has_sent_end
    }

    /// Gets ready for another exchange, if both directions of this one have ended.
    pub fn start_over(&self) -> bool {
        let mut state = self.state.lock();
        state.take_early(&mut &mut [][..]);
        let is_over = state.has_sent_end && state.frames.has_ended && state.unsent.is_empty();
        if is_over {
            (state.has_sent_end, state.frames.has_ended) = (false, false);
            (state.is_queued, state.has_waited, state.was_idle) = (false, false, true);
            state.early.shrink_to_fit();
            state.partial.shrink_to_fit();
        }
        is_over
    }

    /// Whether an idle connection is still open.
    pub fn is_open(&self) -> bool {
        is_quiet(&self.socket)
    }
}

impl Drop for Connection {
    /// A forked child holds the socket too, so closing it would not tell the peer.
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let _ = SockRef::from(&self.socket).shutdown(Shutdown::Both);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn frames_give_their_bytes_however_they_are_cut_and_leave_the_next_exchange_alone(
            frames in vec(vec(any::<u8>(), 0..40), 0..8),
            steps in vec((1..9usize, 0..9usize), 1..9),
        ) {
            let length = |frame: &[u8]| if frame.is_empty() { KEEPALIVE } else { frame.len() as u32 };
            let mut wire: Vec<_> = frames.iter().flat_map(|f| [&length(f).to_le_bytes(), &f[..]].concat()).collect();
            wire.extend([0, 0, 0, 0, 7]);
            let (mut state, mut rest, mut received) = (Frames::default(), &wire[..], Vec::new());
            for &(arrived, room) in steps.iter().chain([&(9, 9)]).cycle() {
                let (arrived, mut buffer) = (&rest[..arrived.min(rest.len())], vec![0; room]);
                let (mut input, mut output) = (arrived, &mut buffer[..]);
                state.unpack(&mut input, &mut output);
                let filled = room - output.len();
                received.extend_from_slice(&buffer[..filled]);
                rest = &rest[arrived.len() - input.len()..];
                if state.has_ended {
                    break;
                }
            }
            prop_assert_eq!((received, rest), (frames.concat(), &[7][..]));
        }
    }
}
