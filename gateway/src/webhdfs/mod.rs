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

use std::{net::SocketAddr, sync::Arc, time::Duration};

use access::Access;
use axum::{
    Json, Router,
    extract::{ConnectInfo, Request, State},
    http::header,
    response::{IntoResponse, Response},
};
use call::Call;
use exception::{Exception, Result};
use phdfs_client::Client;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::shared::upload::{Pace, Upload};

/// A job may hold its output open while it computes.
const PACE: Pace = Pace { bytes: 1, within: Duration::from_secs(60 * 60) };
/// Uploads and downloads, each of which holds a few megabytes.
const MAX_TRANSFERS: usize = 1024;
/// Uploads that are too large to share a block, each of which holds its own.
const MAX_LARGE_UPLOADS: usize = 64;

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

/// `loopback` is the gateway's address if it has no TLS.
pub(crate) fn router(client: Client, loopback: Option<SocketAddr>) -> Router {
    let shared = Shared {
        access: Access::new(client, loopback),
        transfers: Limit::new("transfers", MAX_TRANSFERS),
        large_uploads: Limit::new("large uploads", MAX_LARGE_UPLOADS),
    };
    Router::new().fallback(respond).with_state(Arc::new(shared))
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
    response
}

async fn dispatch(shared: &Shared, peer: SocketAddr, request: Request) -> Result<Response> {
    let (head, body) = request.into_parts();
    // Before anything can be refused or redirected, so that the caller gets to hear it.
    let body = Upload::new(body, PACE);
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
