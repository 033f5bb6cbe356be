//! A datanode's TCP port: accepting connections, and serving one request after another on each.
//!
//! By default the node's HTTP server has the same port number. Where their addresses overlap, one
//! socket serves both, and a connection's first byte says which it is for.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::Interest,
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, mpsc},
    time::sleep,
};

use super::{
    Connection, Exchange,
    connection::is_quiet,
    door::{self, Admitted, Door, Room},
};
use crate::{
    limits::max_open_files,
    transport::{
        Identity, Stream, TransportError, in_time, in_turn,
        lane::Lane,
        listener::{Handler, REFUSE_FOR, Server},
    },
};

/// The first byte of every TLS connection, and of no HTTP request.
const TLS_HANDSHAKE: u8 = 22;
const MAX_CONNECTIONS: usize = 131_072;
/// The most that have been accepted, and are neither let in nor turned away yet.
const MAX_UNGREETED: usize = 8192;
/// One of them may be silent this long while others wait. Any longer, and the kernel's queue would
/// overflow when a job starts.
const UNGREETED_GRACE: Duration = Duration::from_millis(50);
/// A new connection is given this long to get to its first request before it counts as idle.
const GRACE: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_IDLE: Duration = Duration::from_secs(60);
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(50);
const WAITING_FOR_HTTP: usize = 16;

pub(in crate::transport) struct Port {
    socket: Option<std::net::TcpListener>,
    pub address: SocketAddr,
    /// The HTTP server's address, if it shares the socket, and the way to it.
    http: Option<(IpAddr, mpsc::Sender<TcpStream>)>,
    ungreeted: Room,
    door: Door,
}

/// Whether a socket that is bound to `bound` gets connections to `address`.
fn covers(bound: IpAddr, address: IpAddr) -> bool {
    let address = address.to_canonical();
    bound == address || (bound.is_unspecified() && (bound.is_ipv6() || address.is_ipv4()))
}

impl Port {
    /// Also gives the connections for the HTTP server at `http`, if that has to share the socket.
    pub fn bind(
        own: SocketAddr,
        http: Option<SocketAddr>,
    ) -> io::Result<(Self, Option<mpsc::Receiver<TcpStream>>)> {
        let overlaps =
            |http: &SocketAddr| covers(own.ip(), http.ip()) || covers(http.ip(), own.ip());
        let http = http.filter(|http| http.port() == own.port() && overlaps(http));
        let wider = http.filter(|http| covers(http.ip(), own.ip())).unwrap_or(own);
        let socket = crate::socket::listen(wider, MAX_CONNECTIONS)?;
        crate::socket::defer_accept(&socket, HANDSHAKE_TIMEOUT)?;
        let address = SocketAddr::new(own.ip(), socket.local_addr()?.port());
        let (sender, receiver) = mpsc::channel(WAITING_FOR_HTTP);
        // The other descriptors are for blocks, and for the node's own connections.
        let descriptors = max_open_files() as usize;
        let port = Self {
            socket: Some(socket),
            address,
            http: http.map(|http| (http.ip(), sender)),
            ungreeted: Room::new(MAX_UNGREETED.min(descriptors / 10)),
            door: Door::new(MAX_CONNECTIONS.min(descriptors / 3)),
        };
        Ok((port, http.map(|_| receiver)))
    }

    /// Accepts connections on a lane that does nothing else, and deals them to the other `lanes` in
    /// turn, until the node stops.
    ///
    /// That lane also gives newcomers to a long line their tickets. If that had to wait for handshakes
    /// and reads, the kernel's queue would overflow when a job starts, and the node would seem dead.
    pub fn serve(mut self, accepting: &Lane, lanes: &[Lane], server: &Arc<Server<impl Handler>>) {
        let (socket, port, own) = (self.socket.take(), Arc::new(self), server.clone());
        let runtimes: Vec<_> = lanes.iter().map(|lane| lane.runtime.clone()).collect();
        let accept = async move {
            let socket = TcpListener::from_std(socket?).ok()?;
            for lane in runtimes.iter().cycle() {
                let Ok((stream, peer)) =
                    socket.accept().await.and_then(|(s, peer)| Ok((s.into_std()?, peer)))
                else {
                    sleep(ACCEPT_AGAIN_AFTER).await;
                    continue;
                };
                if port.is_newcomer(&stream) && port.door.is_shut_to_newcomers() {
                    let _ = port.door.turn_away(stream, None);
                    continue;
                }
                let permit = port.ungreeted.enter().await?;
                let (port, server) = (port.clone(), own.clone());
                let served = async move {
                    let served = port.connection(stream, permit, peer, &server);
                    server.stop.run_until_cancelled(served).await.unwrap_or(Ok(()))
                };
                own.spawn_connection(peer, served, lane);
            }
            Some(())
        };
        let accept = server.stop.clone().run_until_cancelled_owned(accept);
        server.tasks.spawn_on(accept, &accepting.runtime);
    }

    /// Whether a caller has started a handshake with this node, and has shown no ticket.
    fn is_newcomer(&self, stream: &std::net::TcpStream) -> bool {
        let mut first = [0];
        stream.peek(&mut first).is_ok_and(|_| first == [TLS_HANDSHAKE])
            && stream.local_addr().is_ok_and(|called| covers(self.address.ip(), called.ip()))
    }

    /// Lets a caller in, unless it is turned away or is for the HTTP server.
    async fn greet(
        &self,
        stream: std::net::TcpStream,
    ) -> Result<Option<(TcpStream, Admitted)>, TransportError> {
        let (mut stream, mut first) = (TcpStream::from_std(stream)?, [0]);
        let speaks = async { Ok(stream.peek(&mut first).await?) };
        match self.ungreeted.idle(UNGREETED_GRACE, HANDSHAKE_TIMEOUT, speaks).await {
            // Without a ticket, it would take the node for broken, and come again at once.
            Err(TransportError::NoRoom) if is_quiet(&stream) => {
                return Ok(self.door.turn_away(stream.into_std()?, None).map(|()| None)?);
            }
            Err(TransportError::NoRoom) => stream.peek(&mut first).await?,
            outcome => outcome?,
        };
        let called = stream.local_addr()?.ip();
        if ![TLS_HANDSHAKE, door::RETURNING].contains(&first[0])
            || !covers(self.address.ip(), called)
        {
            if let Some((_, http)) = self.http.as_ref().filter(|(at, _)| covers(*at, called)) {
                let _ = http.try_send(stream);
            }
            return Ok(None);
        }
        // One who has given up waiting would leave a gap in the line, or waste a handshake.
        if stream.ready(Interest::READABLE).await?.is_read_closed() {
            return Ok(None);
        }
        let ticket = async { Ok(door::take_ticket(&mut stream, first[0]).await?) };
        let ticket = self.ungreeted.idle(UNGREETED_GRACE, HANDSHAKE_TIMEOUT, ticket).await?;
        match self.door.admit(ticket).await {
            Some(admitted) => Ok(Some((stream, admitted))),
            None => Ok(self.door.turn_away(stream.into_std()?, ticket).map(|()| None)?),
        }
    }

    async fn connection(
        &self,
        stream: std::net::TcpStream,
        ungreeted: OwnedSemaphorePermit,
        peer: SocketAddr,
        server: &Server<impl Handler>,
    ) -> Result<(), TransportError> {
        let Some((stream, Admitted { place: _place, handshake_turn })) = self.greet(stream).await?
        else {
            return Ok(());
        };
        drop(ungreeted);
        // Boxed, as is each request, so that a connection which waits takes little memory.
        let handshake =
            Box::pin(in_turn(handshake_turn, Connection::accept(stream, &server.credentials)));
        let (connection, caller) =
            self.door.places.idle(GRACE, HANDSHAKE_TIMEOUT, handshake).await?;
        let caller = Arc::new(caller);
        if server.is_revoked(peer, &caller) {
            let refuse_all = async {
                loop {
                    connection.wait_for_request().await?;
                    server
                        .refuse_revoked(&caller, Exchange::served(connection.clone()).into())
                        .await;
                    if !connection.start_over() {
                        return Ok(());
                    }
                }
            };
            return self.door.places.idle(GRACE, REFUSE_FOR, Box::pin(refuse_all)).await;
        }
        // This also cuts off a request in flight. The peer connects again, and is then told why.
        tokio::select! {
            biased;
            () = server.credentials.revocations().wait_for(caller.key) => Ok(()),
            outcome = self.requests(&connection, peer, &caller, server) => outcome,
        }
    }

    async fn requests(
        &self,
        connection: &Arc<Connection>,
        peer: SocketAddr,
        caller: &Arc<Identity>,
        server: &Server<impl Handler>,
    ) -> Result<(), TransportError> {
        let share = server.quota.share();
        for id in 0.. {
            let grace = if id == 0 { GRACE } else { Duration::ZERO };
            self.door.places.idle(grace, MAX_IDLE, connection.wait_for_request()).await?;
            let stream =
                Stream::from(Exchange::served(connection.clone())).with_quota(Some(share.clone()));
            tokio::select! {
                biased;
                () = Box::pin(server.request(peer, caller, id, stream)) => {}
                gone = connection.keep_alive() => return Err(gone),
            }
            if !connection.has_sent_end() {
                break;
            }
            // A request that was refused may still be on its way.
            while in_time(connection.receive(&mut [0; 1024])).await? > 0 {}
            if !connection.start_over() || self.door.is_turn_over(id + 1) {
                break;
            }
        }
        Ok(())
    }
}
