//! A node's HTTP server. Its callers prove nothing, so each gets one request, and a deadline.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use axum::{Extension, Router, extract::ConnectInfo};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

/// The node needs its descriptors for blocks.
const MAX_CONNECTIONS: usize = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(50);

/// Where the server's connections come from.
pub enum HttpServer {
    /// A socket of its own.
    Bound(TcpListener),
    /// The datanode's [listener](crate::transport::Listener::tcp), whose port it shares.
    Shared(mpsc::Receiver<TcpStream>, SocketAddr),
    /// Nowhere, since the default port was taken.
    Absent,
}

impl HttpServer {
    /// `chosen`, or else loopback at the port number of the node's `own` address.
    pub fn address(chosen: Option<SocketAddr>, own: SocketAddr) -> SocketAddr {
        let host = if own.ip().is_loopback() { own.ip() } else { Ipv4Addr::LOCALHOST.into() };
        chosen.unwrap_or((host, own.port()).into())
    }

    /// Where it is served, if anywhere.
    pub fn bound_to(&self) -> Option<SocketAddr> {
        match self {
            Self::Bound(listener) => listener.local_addr().ok(),
            Self::Shared(_, address) => Some(*address),
            Self::Absent => None,
        }
    }

    /// Binds that [address](Self::address). One that nobody asked for does not keep a node from
    /// starting.
    pub fn bind(
        chosen: Option<SocketAddr>,
        own: SocketAddr,
    ) -> Result<Self, (SocketAddr, io::Error)> {
        let address = Self::address(chosen, own);
        match crate::socket::listen(address, MAX_CONNECTIONS).and_then(TcpListener::from_std) {
            Ok(listener) => Ok(Self::Bound(listener)),
            Err(cause) if chosen.is_some() => Err((address, cause)),
            Err(cause) => {
                tracing::warn!("cannot serve HTTP at {address}: {cause}; set `http_listen`");
                Ok(Self::Absent)
            }
        }
    }

    async fn accept(&mut self) -> Option<TcpStream> {
        loop {
            match self {
                Self::Bound(listener) => match listener.accept().await {
                    Ok((stream, _)) => return Some(stream),
                    Err(_) => tokio::time::sleep(ACCEPT_AGAIN_AFTER).await,
                },
                Self::Shared(connections, _) => return connections.recv().await,
                Self::Absent => return None,
            }
        }
    }

    /// Answers with `routes` until `stop`.
    pub async fn serve(mut self, routes: Router, stop: CancellationToken) {
        if let Some(address) = self.bound_to() {
            tracing::info!("HTTP is served at http://{address}/");
        }
        let (mut http, mut connections) = (http1::Builder::new(), JoinSet::new());
        http.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT);
        while let Some(Some(stream)) = stop.run_until_cancelled(self.accept()).await {
            while connections.try_join_next().is_some() {}
            if let (Ok(peer), ..MAX_CONNECTIONS) = (stream.peer_addr(), connections.len()) {
                let routes = routes.clone().layer(Extension(ConnectInfo(peer)));
                connections.spawn(
                    http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)),
                );
            }
        }
        connections.shutdown().await;
    }
}
