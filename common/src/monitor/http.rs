//! A node's HTTP server. Its callers prove nothing, so each gets one request, and a deadline.

use std::{
    future::{Ready, ready},
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use axum::Router;
use axum_server::{Handle, Server, accept::Accept};
use socket2::Type;
use tokio_util::sync::CancellationToken;

/// The node needs its descriptors for blocks.
const MAX_CONNECTIONS: usize = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A bound TCP socket, or none if the default port was taken.
pub struct HttpServer(Option<Server<SocketAddr>>);

#[derive(Clone)]
struct Limit(Handle<SocketAddr>);

impl<I, S> Accept<I, S> for Limit {
    type Stream = I;
    type Service = S;
    type Future = Ready<io::Result<(I, S)>>;

    fn accept(&self, stream: I, service: S) -> Self::Future {
        let has_room = self.0.connection_count() <= MAX_CONNECTIONS;
        ready(has_room.then_some((stream, service)).ok_or(io::ErrorKind::ResourceBusy.into()))
    }
}

fn listen(address: SocketAddr) -> io::Result<Server<SocketAddr>> {
    let socket = crate::socket::bind(address, Type::STREAM)?;
    socket.listen(MAX_CONNECTIONS as i32)?;
    let listener = std::net::TcpListener::from(socket);
    tracing::info!("HTTP is served at http://{}/", listener.local_addr()?);
    axum_server::from_tcp(listener)
}

impl HttpServer {
    /// Binds `chosen`, or else loopback at the port number that the node has for UDP, at `own`.
    /// An address that nobody asked for does not keep a node from starting.
    pub fn bind(
        chosen: Option<SocketAddr>,
        own: SocketAddr,
    ) -> Result<Self, (SocketAddr, io::Error)> {
        let host = if own.ip().is_loopback() { own.ip() } else { Ipv4Addr::LOCALHOST.into() };
        let address = chosen.unwrap_or((host, own.port()).into());
        match listen(address) {
            Ok(server) => Ok(Self(Some(server))),
            Err(cause) if chosen.is_some() => Err((address, cause)),
            Err(cause) => {
                tracing::warn!("cannot serve HTTP at {address}: {cause}; set `http_listen`");
                Ok(Self(None))
            }
        }
    }

    /// Answers with `routes` until `stop`.
    pub async fn serve(self, routes: Router, stop: CancellationToken) {
        let Some(server) = self.0 else { return };
        let handle = Handle::new();
        let mut server = server
            .handle(handle.clone())
            .acceptor(Limit(handle.clone()))
            .http1_only()
            .first_request_timeout(REQUEST_TIMEOUT);
        server.http_builder().http1().keep_alive(false);
        let serving = server.serve(routes.into_make_service_with_connect_info::<SocketAddr>());
        if let Some(Err(error)) = stop.run_until_cancelled(serving).await {
            tracing::warn!("HTTP is no longer served: {error}");
        }
        handle.shutdown();
    }
}
