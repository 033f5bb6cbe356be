//! What a namenode shows over HTTP: its readiness, the cluster's metrics, and the status page.
//!
//! Every namenode hears from every datanode and follows the log, so each can show the whole cluster
//! from its own memory, also when there is no leader to ask.

mod chart;
mod overview;
mod page;

use std::{net::SocketAddr, sync::Arc};

use axum::{
    Router,
    extract::{ConnectInfo, State},
    http::{HeaderMap, StatusCode, header, uri::Authority},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use overview::HealthCache;
use phdfs_common::{
    monitor::{Monitor, Probe, Sheet},
    wire::namenode::{DatanodeStatus, ListDatasets},
};

use crate::{service::Service, state::queries};

/// Should a name ever escape as markup, it can run no script and fetch nothing.
const CONTENT_POLICY: &str = "default-src 'none'; style-src 'self'; script-src 'self'; \
                              connect-src 'self'; img-src data:; frame-ancestors 'none'";

struct NamenodeProbe {
    service: Arc<Service>,
    monitor: Arc<Monitor>,
    health_cache: HealthCache,
}

pub(crate) fn routes(service: Arc<Service>, monitor: Arc<Monitor>) -> Router {
    let probe = Arc::new(NamenodeProbe { service, monitor, health_cache: HealthCache::default() });
    let asset = |kind, text: &'static str| get(([(header::CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(status_page))
        .route("/page.css", asset("text/css", include_str!("page.css")))
        .route("/page.js", asset("text/javascript", include_str!("page.js")))
        .with_state(probe.clone())
        .merge(probe.monitor.routes(probe.clone()))
}

/// The host must be a loopback one too, or any web site could read the page through a browser on
/// this machine, by making its own name resolve to 127.0.0.1.
fn is_local(caller: SocketAddr, headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_loopback = |host: &str| match host.trim_matches(['[', ']']).parse::<std::net::IpAddr>() {
        Ok(address) => address.is_loopback(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    };
    caller.ip().to_canonical().is_loopback() && host.is_some_and(|host| is_loopback(host.host()))
}

async fn status_page(
    State(probe): State<Arc<NamenodeProbe>>,
    ConnectInfo(caller): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
) -> Response {
    if !probe.service.config.public_status_page && !is_local(caller, &headers) {
        let why = "The status page is shown only at localhost, unless the namenode's config has \
                   `public_status_page = true`.\n";
        return (StatusCode::FORBIDDEN, why).into_response();
    }
    let (readiness, own) = (probe.monitor.readiness(&*probe).await, probe.clone());
    let accelerators = overview::accelerators(&probe.service).await;
    let page = probe.service.read(move |view| {
        let overview = own.health_cache.overview(&own.service);
        let datasets = queries::list_datasets(view, ListDatasets { after: None })?;
        let (name, accelerators) = (own.monitor.name(), accelerators.as_deref());
        Ok(page::render(name, readiness, &overview, &datasets, accelerators).into_string())
    });
    let headers =
        [(header::CONTENT_SECURITY_POLICY, CONTENT_POLICY), (header::CACHE_CONTROL, "no-store")];
    match page.await {
        Ok(page) => (headers, Html(page)).into_response(),
        Err(refusal) => (StatusCode::SERVICE_UNAVAILABLE, refusal.to_string()).into_response(),
    }
}

impl Probe for NamenodeProbe {
    async fn readiness(&self) -> Result<(), &'static str> {
        self.service.readiness().await
    }

    /// Metrics may be open to a network that the page is not, so they name no dataset.
    fn measure(&self, sheet: &mut Sheet) {
        let overview = self.health_cache.overview(&self.service);
        let (group, health) = (&overview.group, &overview.health);
        sheet.gauge("leader", "1 if this namenode leads", group.is_leader.into());
        sheet.gauge("term", "Grows with each election", group.term);
        sheet.gauge("applied_index", "The last command that it has applied", group.applied_index);
        let silent = group.silent_members();
        sheet.gauge("silent_namenodes", "Those that do not answer this leader", silent);

        let nodes = overview.datanodes.iter().map(|node| &node.status);
        let live: Vec<_> = nodes.filter(|node| node.is_live).collect();
        let states = [("live", live.len() as u64), ("dead", overview.dead_datanodes())];
        sheet.gauges("datanodes", "Those heard from since the start", "state", states);
        let sum = |bytes: fn(&DatanodeStatus) -> u64| live.iter().map(|node| bytes(node)).sum();
        sheet.gauge("capacity_bytes", "The size of live datanodes", sum(|n| n.capacity_bytes));
        sheet.gauge("free_bytes", "Their room for blocks", sum(|n| n.free_bytes));

        sheet.gauge("piles", "The piles of all datasets", overview.piles);
        sheet.gauge("blocks", "The blocks of all datasets", health.blocks);
        sheet.gauge("under_replicated_blocks", "With too few replicas", health.under_replicated);
        sheet.gauge(
            "missing_blocks",
            "With no live replica, and no stripe that can rebuild them",
            health.missing,
        );
        let datasets = overview.datasets.iter();
        let data_bytes = datasets.clone().map(|one| one.data_bytes).sum();
        sheet.gauge("data_bytes", "The file bytes of all datasets, counted once", data_bytes);
        let disk_bytes = datasets.clone().map(|one| one.disk_bytes).sum();
        sheet.gauge("disk_bytes", "The same in all replicas and parity blocks", disk_bytes);
        let weakest = datasets.clone().map(|one| one.failures_tolerated).min();
        if let Some(weakest) = weakest {
            let help = "The datanodes that every dataset could still lose";
            sheet.gauge("failures_tolerated", help, weakest.unwrap_or(0).into());
        }
        let to_encode = datasets.map(|one| one.blocks_to_encode).sum();
        sheet.gauge("blocks_to_encode", "Not yet as their dataset's code asks", to_encode);
        let in_repair = overview.in_repair.len() as u64;
        sheet.gauge("repairing_blocks", "Being copied, mended or checked", in_repair);
    }
}
