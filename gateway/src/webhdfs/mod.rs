//! The WebHDFS REST API, as Hadoop specifies it.
//!
//! HDFS sends a reader or writer on from its namenode to a datanode. The gateway plays both parts:
//! it checks the request, then redirects to the same URL with `data=true`. It keeps nothing between
//! requests that matters, so several gateways can serve one cluster.

mod access;
mod append;
mod blocks;
mod call;
mod change;
mod create;
mod delegation;
mod exception;
mod open;
mod status;

use std::{
    io,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use access::Access;
use axum::{
    Json, Router,
    extract::{ConnectInfo, Request, State},
    http::{HeaderValue, header},
    response::{IntoResponse, Response},
};
use axum_server::{
    Handle,
    accept::{TcpConfigAcceptor, TcpKeepaliveConfig, TcpSocketConfig},
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use call::Call;
use exception::{Exception, Result};
use phdfs_client::Client;
use phdfs_common::config::read_small_file;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Uploads and downloads, each of which holds a few megabytes.
const MAX_TRANSFERS: usize = 1024;
/// Uploads that are too large to share a block, each of which holds its own.
const MAX_LARGE_UPLOADS: usize = 64;
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// A job may hold its input open while it computes. Hadoop's client then opens it again by itself.
const STALL_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// A gateway that could not start or go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum GatewayError {
    /// Other machines could use the gateway without saying who they are.
    #[error("{0} is not a loopback address, so the gateway needs a TLS certificate and key there")]
    NeedsTls(SocketAddr),
    /// The certificate or its key cannot be used.
    #[error("cannot use the certificate {0:?} with the key {1:?}: {2}")]
    Tls(PathBuf, PathBuf, io::Error),
    /// The socket failed.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
}

/// A WebHDFS server that is listening.
pub struct Gateway {
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<RustlsConfig>,
    shared: Arc<Shared>,
}

struct Shared {
    access: Access,
    transfers: Limit,
    large_uploads: Limit,
}

/// A bound on work in progress. Waiting for room could deadlock a job that holds several files
/// open, so work past the bound is refused.
struct Limit {
    what: &'static str,
    most: usize,
    permits: Arc<Semaphore>,
}

impl Limit {
    fn new(what: &'static str, most: usize) -> Self {
        Self { what, most, permits: Arc::new(Semaphore::new(most)) }
    }

    fn enter(&self) -> Result<OwnedSemaphorePermit> {
        let Self { what, most, permits } = self;
        let is_full =
            |_| Exception::Retriable(format!("the gateway is at its limit of {most} {what}"));
        permits.clone().try_acquire_owned().map_err(is_full)
    }
}

impl Gateway {
    /// Listens on a loopback address. Requests from this process's own account have the rights of
    /// `client`. Any other must carry a user's token, which works only if `client` is an admin's.
    pub fn bind(client: Client, address: SocketAddr) -> Result<Self, GatewayError> {
        if !address.ip().to_canonical().is_loopback() {
            return Err(GatewayError::NeedsTls(address));
        }
        Self::listen(client, address, None)
    }

    /// Listens with TLS, on any address. Every request must carry a user's token, and has only that
    /// user's rights. `client` must be an admin's, and the files are PEM.
    pub async fn bind_tls(
        client: Client,
        address: SocketAddr,
        certificate: &Path,
        key: &Path,
    ) -> Result<Self, GatewayError> {
        let read = |path| read_small_file(path).map(String::into_bytes);
        let tls = async { RustlsConfig::from_pem(read(certificate)?, read(key)?).await }.await;
        let tls = tls.map_err(|cause| GatewayError::Tls(certificate.into(), key.into(), cause))?;
        // Over HTTP/2, an answer that comes before the upload's end is a stream error to curl.
        let mut tls = (*tls.get_inner()).clone();
        tls.alpn_protocols = vec![b"http/1.1".to_vec()];
        let tls = RustlsConfig::from_config(Arc::new(tls));
        Self::listen(client, address, Some(tls))
    }

    fn listen(
        client: Client,
        address: SocketAddr,
        tls: Option<RustlsConfig>,
    ) -> Result<Self, GatewayError> {
        let failed = |cause| GatewayError::Listen(address, cause);
        let listener = TcpListener::bind(address).map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let shared = Arc::new(Shared {
            access: Access::new(client, tls.is_none().then_some(address)),
            transfers: Limit::new("transfers", MAX_TRANSFERS),
            large_uploads: Limit::new("large uploads", MAX_LARGE_UPLOADS),
        });
        Self { address, listener, tls, shared }.stall_timeout(STALL_TIMEOUT)
    }

    /// Sets how long a caller may take none of a response before it is cut off, which frees its
    /// place among the transfers. The default is 10 minutes.
    pub fn stall_timeout(self, timeout: Duration) -> Result<Self, GatewayError> {
        // Each connection inherits this from the listener.
        let millis = timeout.as_millis().clamp(1, i32::MAX as u128) as u32;
        match rustix::net::sockopt::set_tcp_user_timeout(&self.listener, millis) {
            Ok(()) => Ok(self),
            Err(cause) => Err(GatewayError::Listen(self.address, cause.into())),
        }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `stop` is ready, then gives the requests in progress 30 seconds to finish.
    pub async fn serve(self, stop: impl Future<Output = ()>) -> Result<(), GatewayError> {
        let Self { listener, address, tls, shared } = self;
        let router = Router::new().fallback(respond).with_state(shared);
        let service = router.into_make_service_with_connect_info::<SocketAddr>();
        let keepalive = TcpKeepaliveConfig::new().time(KEEPALIVE_AFTER);
        let tcp = TcpConfigAcceptor::new(TcpSocketConfig::new().nodelay(true).keepalive(keepalive));
        let handle = Handle::new();
        let mut serving = pin!(async {
            let server = axum_server::from_tcp(listener)?.handle(handle.clone());
            let server = server.first_request_timeout(FIRST_REQUEST_TIMEOUT);
            match tls {
                Some(tls) => {
                    server.acceptor(RustlsAcceptor::new(tls).acceptor(tcp)).serve(service).await
                }
                None => server.acceptor(tcp).serve(service).await,
            }
        });
        let outcome = tokio::select! {
            outcome = &mut serving => outcome,
            () = stop => {
                handle.graceful_shutdown(Some(DRAIN_TIMEOUT));
                serving.await
            }
        };
        outcome.map_err(|cause| GatewayError::Listen(address, cause))
    }
}

async fn respond(
    State(shared): State<Arc<Shared>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
) -> Response {
    let is_hadoop = request.headers().contains_key("x-hadoop-accept-ez");
    let mut response = dispatch(&shared, peer, request).await.into_response();
    if is_hadoop {
        // Its client needs no type, and the 3.5.0 build in Spark lacks the class that parses one.
        response.headers_mut().remove(header::CONTENT_TYPE);
    }
    // Users' bytes must never run as a page or script of this origin.
    let nosniff = HeaderValue::from_static("nosniff");
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, nosniff);
    response
}

async fn dispatch(shared: &Shared, peer: SocketAddr, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    let call = Call::parse(head.uri, head.headers, shared.access.scheme())?;
    let user = shared.access.admit(&call, peer).await?;
    let op = call.required("op")?.to_ascii_uppercase();
    let json = |value: Value| Json(value).into_response();
    Ok(match (head.method.as_str(), op.as_str()) {
        ("GET", "OPEN") => open::open(shared, &user, &call).await?,
        ("GET", "GETFILESTATUS") => json(status::file_status(&user, &call).await?),
        ("GET", "LISTSTATUS") => status::list(user, call).await?,
        ("GET", "LISTSTATUS_BATCH") => json(status::list_batch(&user, &call).await?),
        ("GET", "GETCONTENTSUMMARY") => json(status::content_summary(&user, &call).await?),
        ("GET", "GETFILEBLOCKLOCATIONS") => json(blocks::block_locations(&user, &call).await?),
        ("GET", "GET_BLOCK_LOCATIONS") => json(blocks::located_blocks(&user, &call).await?),
        ("GET", "GETSERVERDEFAULTS") => json(status::server_defaults()),
        ("GET", "GETHOMEDIRECTORY") => json(json!({ "Path": user.home(&call) })),
        ("GET", "GETDELEGATIONTOKEN") => json(json!({ "Token": user.delegation(&call) })),
        ("PUT", "CREATE") => create::create(shared, &user, &call, body).await?,
        ("POST", "APPEND") => append::append(shared, &user, &call, body).await?,
        ("PUT", "MKDIRS") => change::mkdirs(&user.client, &call).await?,
        ("PUT", "RENAME") => change::rename(&user.client, &call).await?,
        ("DELETE", "DELETE") => change::delete(&user.client, &call).await?,
        (method, _) => {
            return Err(Exception::Unsupported(format!("phdfs does not support {method} {op}")));
        }
    })
}
