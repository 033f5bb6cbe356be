//! A datanode's TCP port: accepting connections, and serving one request after another on each.
//!
//! By default the node's HTTP server has the same port number. Where their addresses overlap, one
//! socket serves both, and a connection's first byte says which it is for.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use rustix::process::{Resource, getrlimit};
use socket2::Type;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Notify, Semaphore, mpsc},
    time::{sleep, timeout},
};

use super::{Connection, Exchange};
use crate::transport::{
    Identity, Stream, TransportError, in_time,
    lane::Lane,
    listener::{Handler, MAX_CONNECTIONS, REFUSE_FOR, Server},
};

/// The first byte of every TLS connection, and of no HTTP request.
const TLS_HANDSHAKE: u8 = 22;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_IDLE: Duration = Duration::from_secs(60);
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(50);
const WAITING_FOR_HTTP: usize = 16;

pub(in crate::transport) struct Port {
    socket: Option<std::net::TcpListener>,
    pub address: SocketAddr,
    /// The HTTP server's address, if it shares the socket, and the way to it.
    http: Option<(IpAddr, mpsc::Sender<TcpStream>)>,
    /// Asks a connection that is doing nothing to make room for a new one.
    shed: Notify,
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
        let socket = crate::socket::bind(wider, Type::STREAM)?;
        socket.listen(MAX_CONNECTIONS as i32)?;
        socket.set_nonblocking(true)?;
        let socket = std::net::TcpListener::from(socket);
        let address = SocketAddr::new(own.ip(), socket.local_addr()?.port());
        let (sender, receiver) = mpsc::channel(WAITING_FOR_HTTP);
        let port = Self {
            socket: Some(socket),
            address,
            http: http.map(|http| (http.ip(), sender)),
            shed: Notify::new(),
        };
        Ok((port, http.map(|_| receiver)))
    }

    /// Deals connections to the lanes in turn, until the node stops.
    pub fn serve(mut self, lanes: &[Lane], server: &Arc<Server<impl Handler>>) {
        let (socket, port, own) = (self.socket.take(), Arc::new(self), server.clone());
        let runtimes: Vec<_> = lanes.iter().map(|lane| lane.runtime.clone()).collect();
        let accept = async move {
            let socket = TcpListener::from_std(socket?).ok()?;
            // The other descriptors are for blocks, and for the node's own connections.
            let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            let room = Arc::new(Semaphore::new(MAX_CONNECTIONS.min(descriptors as usize / 3)));
            for lane in runtimes.iter().cycle() {
                let Ok((stream, peer)) =
                    socket.accept().await.and_then(|(s, peer)| Ok((s.into_std()?, peer)))
                else {
                    sleep(ACCEPT_AGAIN_AFTER).await;
                    continue;
                };
                if room.available_permits() == 0 {
                    port.shed.notify_one();
                }
                let (place, port, server) =
                    (room.clone().acquire_owned().await, port.clone(), own.clone());
                let served = async move {
                    let _place = place;
                    let served =
                        server.stop.run_until_cancelled(port.connection(stream, peer, &server));
                    served.await.unwrap_or(Ok(()))
                };
                own.spawn_connection(peer, served, lane);
            }
            Some(())
        };
        server
            .tasks
            .spawn_on(server.stop.clone().run_until_cancelled_owned(accept), &lanes[0].runtime);
    }

    /// Waits for a peer that has no request in progress, unless its place is wanted.
    async fn idle<T>(
        &self,
        limit: Duration,
        wait: impl Future<Output = Result<T, TransportError>>,
    ) -> Result<T, TransportError> {
        tokio::select! {
            biased;
            outcome = timeout(limit, wait) => outcome.unwrap_or(Err(TransportError::Stalled)),
            () = self.shed.notified() => Err(TransportError::NoRoom),
        }
    }

    async fn connection(
        &self,
        stream: std::net::TcpStream,
        peer: SocketAddr,
        server: &Server<impl Handler>,
    ) -> Result<(), TransportError> {
        let greet = async {
            let (stream, mut first) = (TcpStream::from_std(stream)?, [0]);
            stream.peek(&mut first).await?;
            let called = stream.local_addr()?.ip();
            if first == [TLS_HANDSHAKE] && covers(self.address.ip(), called) {
                return Connection::accept(stream, &server.credentials).await.map(Some);
            }
            if let Some((_, http)) = self.http.as_ref().filter(|(at, _)| covers(*at, called)) {
                let _ = http.try_send(stream);
            }
            Ok(None)
        };
        let Some((connection, caller)) = self.idle(HANDSHAKE_TIMEOUT, greet).await? else {
            return Ok(());
        };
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
            return self.idle(REFUSE_FOR, refuse_all).await;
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
            self.idle(MAX_IDLE, connection.wait_for_request()).await?;
            let stream =
                Stream::from(Exchange::served(connection.clone())).with_quota(Some(share.clone()));
            tokio::select! {
                biased;
                () = pin!(server.request(peer, caller, id, stream)) => {}
                gone = connection.keep_alive() => return Err(gone),
            }
            if !connection.has_sent_end() {
                break;
            }
            // A request that was refused may still be on its way.
            while in_time(connection.receive(&mut [0; 1024])).await? > 0 {}
            if !connection.start_over() {
                break;
            }
        }
        Ok(())
    }
}
