//! The HTTP server that WebHDFS and S3 are served on.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use axum::{
    body::HttpBody,
    extract::Request,
    http::{HeaderValue, header},
    middleware::{self, Next},
    response::Response,
};
use axum_server::{
    Handle,
    accept::{TcpConfigAcceptor, TcpKeepaliveConfig, TcpSocketConfig},
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use futures::future::BoxFuture;
use hyper_util::rt::TokioTimer;
use phdfs_client::{Client, internal::KeyHolders};
use phdfs_common::config::read_small_file;

use crate::{s3, webhdfs};

/// The connections that may wait to be accepted.
const BACKLOG: usize = 1024;
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// A job may hold its input open while it computes. Hadoop's client then opens it again by itself.
const WEBHDFS_STALL_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// Amazon allows 20 seconds, so S3 clients are used to trying again.
const S3_STALL_TIMEOUT: Duration = Duration::from_secs(2 * 60);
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
    /// The gateway could not check its users' keys.
    #[error("an S3 gateway needs an admin's config, to check its users' keys")]
    NeedsAdmin,
    /// The socket failed.
    #[error("cannot listen on {0}: {1}")]
    Listen(SocketAddr, io::Error),
}

/// A WebHDFS or S3 server that is listening.
pub struct Gateway {
    client: Client,
    listener: TcpListener,
    address: SocketAddr,
    tls: Option<RustlsConfig>,
    protocol: Protocol,
    stall_timeout: Option<Duration>,
}

enum Protocol {
    WebHdfs,
    S3 { holders: Arc<KeyHolders>, domain: String },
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
        let listener = phdfs_common::socket::listen(address, BACKLOG).map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        Ok(Self {
            client,
            listener,
            address,
            tls,
            protocol: Protocol::WebHdfs,
            stall_timeout: None,
        })
    }

    /// Serves S3 in place of WebHDFS. Every request must then be signed with an access key, and the
    /// client must be an admin's. A bucket may be named in the path, or as the host `BUCKET.domain`.
    pub fn s3(self, domain: &str) -> Result<Self, GatewayError> {
        let holders = KeyHolders::new(&self.client).ok_or(GatewayError::NeedsAdmin)?.into();
        Ok(Self { protocol: Protocol::S3 { holders, domain: domain.to_ascii_lowercase() }, ..self })
    }

    /// Sets how long a caller may stall before it is cut off, which frees what it holds. The
    /// default is 10 minutes for WebHDFS, and 2 for S3.
    pub fn stall_timeout(self, timeout: Duration) -> Result<Self, GatewayError> {
        // Each connection inherits this from the listener.
        let millis = timeout.as_millis().clamp(1, i32::MAX as u128) as u32;
        match rustix::net::sockopt::set_tcp_user_timeout(&self.listener, millis) {
            Ok(()) => Ok(Self { stall_timeout: Some(timeout), ..self }),
            Err(cause) => Err(GatewayError::Listen(self.address, cause.into())),
        }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What its clients are to be given.
    pub fn url(&self) -> String {
        let scheme = match (&self.protocol, self.tls.is_some()) {
            (Protocol::WebHdfs, false) => "webhdfs",
            (Protocol::WebHdfs, true) => "swebhdfs",
            (Protocol::S3 { .. }, false) => "http",
            (Protocol::S3 { .. }, true) => "https",
        };
        format!("{scheme}://{}", self.address)
    }

    /// Serves until `stop` is ready, then gives the requests in progress 30 seconds to finish.
    pub async fn serve(
        self,
        stop: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), GatewayError> {
        self.boxed(Box::pin(stop)).await
    }

    /// Has the HTTP server compiled once, here, and not in each crate that starts one.
    #[inline(never)]
    fn boxed(self, stop: BoxFuture<'static, ()>) -> BoxFuture<'static, Result<(), GatewayError>> {
        Box::pin(self.run(stop))
    }

    async fn run(self, stop: BoxFuture<'static, ()>) -> Result<(), GatewayError> {
        let patience = self.stall_timeout.unwrap_or(match self.protocol {
            Protocol::WebHdfs => WEBHDFS_STALL_TIMEOUT,
            Protocol::S3 { .. } => S3_STALL_TIMEOUT,
        });
        let Self { client, listener, address, tls, protocol, .. } = self.stall_timeout(patience)?;
        let router = match protocol {
            Protocol::WebHdfs => webhdfs::router(client, tls.is_none().then_some(address)),
            Protocol::S3 { holders, domain } => s3::router(holders, domain, patience),
        };
        let router = router.layer(middleware::from_fn(add_common_headers));
        let service = router.into_make_service_with_connect_info::<SocketAddr>();
        let keepalive = TcpKeepaliveConfig::new().time(KEEPALIVE_AFTER);
        let tcp = TcpConfigAcceptor::new(TcpSocketConfig::new().nodelay(true).keepalive(keepalive));
        let handle = Handle::new();
        let mut serving = pin!(async {
            let server = axum_server::from_tcp(listener)?.handle(handle.clone());
            let mut server = server.first_request_timeout(FIRST_REQUEST_TIMEOUT).http1_only();
            server.http_builder().http1().timer(TokioTimer::new()).header_read_timeout(patience);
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

async fn add_common_headers(request: Request, next: Next) -> Response {
    let has_body = !request.body().is_end_stream();
    let mut response = next.run(request).await;
    if has_body && !response.status().is_success() {
        // A caller that waits for `100 Continue` never sends the body that is still expected here.
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    // Users' bytes must never run as a page or script of this origin.
    let nosniff = HeaderValue::from_static("nosniff");
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, nosniff);
    response
}
