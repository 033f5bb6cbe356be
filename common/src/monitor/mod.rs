//! What both kinds of node show of themselves, and how they wind down.
//!
//! A [`Monitor`] stands between a node's listener and its request handler. It counts and times each
//! request, and knows which are in flight, so it is also what a drain waits on. Over HTTP it
//! answers `/health`, `/ready` and `/metrics`, with the help of the node's [`Probe`].

mod audit;
mod http;
mod sheet;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

pub use audit::{Actor, AuditLog};
use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
pub use http::HttpServer;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::counter::ConstCounter,
    metrics::histogram::{Histogram, exponential_buckets},
};
pub use sheet::Sheet;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    transport::{
        ByteCounts, Handler, Identity, Listener, Meter, Role, Stream, TlsFiles, TransportError,
        read_validity,
    },
    wire::Refusal,
};

/// How long a drain waits for the requests in flight.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// The part of the answers that depends on the kind of node.
pub trait Probe: Send + Sync + 'static {
    /// Whether the node is a working part of its cluster, or what it lacks for that.
    fn readiness(&self) -> impl Future<Output = Result<(), &'static str>> + Send;

    /// Adds the node's own metrics. It may block.
    fn measure(&self, sheet: &mut Sheet);
}

/// A node's requests.
pub struct Monitor {
    identity: Identity,
    certificate: PathBuf,
    started: SystemTime,
    bytes: Arc<ByteCounts>,
    tallies: Mutex<HashMap<String, Tally>>,
    /// Closed once new requests are refused.
    in_flight: TaskTracker,
    stopping: CancellationToken,
}

/// The requests of one kind.
#[derive(Clone)]
struct Tally {
    seconds: Histogram,
    broken: u64,
}

impl Monitor {
    /// For the node that holds this certificate.
    pub fn new(identity: &Identity, tls: &TlsFiles) -> Arc<Self> {
        let (bytes, tallies, in_flight, stopping) = Default::default();
        let (identity, started) = (identity.clone(), SystemTime::now());
        let certificate = tls.certificate.clone();
        Arc::new(Self { identity, certificate, started, bytes, tallies, in_flight, stopping })
    }

    /// The name in the node's certificate.
    pub fn name(&self) -> &str {
        &self.identity.name
    }

    /// What the node has sent and received in serving requests.
    pub fn bytes(&self) -> &ByteCounts {
        &self.bytes
    }

    /// Has `listener` run `handler` on every stream until `stop`, as [`Listener::serve`] does.
    pub async fn serve(
        self: Arc<Self>,
        listener: Listener,
        stop: CancellationToken,
        handler: impl Handler + Clone,
    ) {
        let watched = move |caller, stream| self.clone().exchange(caller, stream, handler.clone());
        listener.serve(stop, watched).await;
    }

    async fn exchange(
        self: Arc<Self>,
        caller: Arc<Identity>,
        mut stream: Stream,
        handler: impl Handler,
    ) -> Result<(), TransportError> {
        // A namenode votes and follows the log to the last, so its peers never count as in flight.
        let in_flight = (caller.role != Role::Namenode).then(|| self.in_flight.token());
        if in_flight.is_some() && self.in_flight.is_closed() {
            drop(in_flight);
            return stream.refuse(Refusal::Stopping).await;
        }
        let (meter, began) = (Meter::new(self.bytes.clone()), Instant::now());
        stream.attach(meter.clone());
        let delivered = stream.delivered();
        let outcome = handler(caller, stream).await;
        self.tally(meter.kind().unwrap_or("Unknown"), began.elapsed(), outcome.is_err());
        if in_flight.is_some() && outcome.is_ok() {
            // The end of a reply may still be in this process, and would be lost with it.
            delivered.await;
        }
        outcome
    }

    fn tally(&self, kind: &str, took: Duration, is_broken: bool) {
        let mut tallies = self.tallies.lock();
        let tally = match tallies.get_mut(kind) {
            Some(tally) => tally,
            None => tallies.entry(kind.to_owned()).or_insert(Tally {
                // From 64 µs to 17 s.
                seconds: Histogram::new(exponential_buckets(64e-6, 4.0, 10)),
                broken: 0,
            }),
        };
        tally.seconds.observe(took.as_secs_f64());
        tally.broken += u64::from(is_broken);
    }

    /// Makes the node unready for good. It goes on serving.
    pub fn begin_stopping(&self) {
        self.stopping.cancel();
    }

    /// Cancelled by [`Self::begin_stopping`].
    pub fn stopping(&self) -> &CancellationToken {
        &self.stopping
    }

    /// Refuses new requests, and waits until the callers of the others have their replies.
    pub async fn drain(&self) {
        self.begin_stopping();
        self.in_flight.close();
        tracing::info!(requests = self.in_flight.len(), "draining");
        if tokio::time::timeout(DRAIN_TIMEOUT, self.in_flight.wait()).await.is_err() {
            let requests = self.in_flight.len();
            tracing::warn!(requests, "cutting off what is still in flight after {DRAIN_TIMEOUT:?}");
        }
    }

    /// What `/ready` answers.
    pub async fn readiness(&self, probe: &impl Probe) -> Result<(), &'static str> {
        if self.stopping.is_cancelled() { Err("it is stopping") } else { probe.readiness().await }
    }

    /// `/health`, `/ready` and `/metrics`.
    pub fn routes(self: &Arc<Self>, probe: Arc<impl Probe>) -> Router {
        let (monitor, own) = (self.clone(), probe.clone());
        let ready = async move || match monitor.readiness(&*own).await {
            Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {why}\n")),
        };
        let monitor = self.clone();
        let metrics = async move || {
            let mut sheet = monitor.measure(monitor.readiness(&*probe).await.is_ok());
            let text = tokio::task::spawn_blocking(move || {
                let expiry = expiry(&monitor.certificate).unwrap_or(0);
                sheet.gauge("certificate_expiry_time_seconds", "When its certificate ends", expiry);
                probe.measure(&mut sheet);
                sheet.into_text()
            });
            match text.await {
                Ok(Ok(text)) => {
                    ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response()
                }
                _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
            }
        };
        Router::new()
            .route("/health", get("alive\n"))
            .route("/ready", get(ready))
            .route("/metrics", get(metrics))
            .fallback((StatusCode::NOT_FOUND, "Try /health, /ready or /metrics.\n"))
    }

    fn measure(&self, is_ready: bool) -> Sheet {
        let Identity { cluster, role, name, .. } = &self.identity;
        let started = self.started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let mut sheet = Sheet::default();
        let about = [
            ("cluster", cluster.to_string()),
            ("role", role.as_str().into()),
            ("name", name.clone()),
            ("version", env!("CARGO_PKG_VERSION").into()),
        ];
        sheet.info("node", "Who the node is", about.into());
        sheet.gauge("start_time_seconds", "When the node started", started.as_secs());
        sheet.gauge("ready", "1 if /ready succeeds", is_ready.into());
        sheet.counter("sent_bytes", "The bytes of replies", self.bytes.sent());
        sheet.counter("received_bytes", "The bytes of requests and blocks", self.bytes.received());
        sheet.gauge("requests_in_flight", "What a drain waits for", self.in_flight.len() as u64);
        let tallies = self.tallies.lock().clone();
        let broken =
            tallies.iter().map(|(kind, tally)| (kind.clone(), ConstCounter::new(tally.broken)));
        sheet.family("broken_requests", "Requests that were cut off", "kind", broken);
        let seconds = tallies.into_iter().map(|(kind, tally)| (kind, tally.seconds));
        sheet.family("request_seconds", "The time to serve a request", "kind", seconds);
        sheet
    }
}

/// Read from the file, which a renewal replaces while the node runs.
fn expiry(certificate: &Path) -> Option<u64> {
    (read_validity(certificate).ok()?.end.0 / 1_000_000_000).try_into().ok()
}
