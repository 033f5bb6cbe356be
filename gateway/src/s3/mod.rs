//! The S3 API. A bucket is a dataset, and a key is a path in it.
//!
//! The `s3s` crate parses requests, checks their signatures and writes the XML. [`screen`] first
//! refuses what it would let through or silently ignore. [`operations`] lists what is served.
//!
//! A gateway keeps nothing that matters. Every read looks its key up at the namenode, which also
//! checks the access key and the user's rights, and multipart uploads are kept there. So several
//! gateways can serve one cluster, and any of them can be killed.

mod access;
mod bucket;
mod buckets;
mod budget;
mod checksum;
mod copy;
mod delete;
mod error;
mod list;
mod listing;
mod lookups;
mod multipart;
mod object;
mod operations;
mod payload;
mod read;
mod screen;
mod uploads;
mod write;

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use budget::Budgets;
use phdfs_client::internal::KeyHolders;
use s3s::{
    config::{S3Config, StaticConfigProvider},
    service::{S3Service, S3ServiceBuilder},
};

/// Room for the longest list of parts or of keys to delete.
const MAX_XML_BYTES: usize = 8 << 20;

#[derive(Clone)]
struct Front {
    service: S3Service,
    stall_timeout: Duration,
}

pub(crate) fn router(holders: Arc<KeyHolders>, domain: String, stall_timeout: Duration) -> Router {
    let callers = access::Callers::new(holders, Budgets::new(stall_timeout));
    let mut config = S3Config::default();
    config.xml_max_body_size = MAX_XML_BYTES;
    let mut service = S3ServiceBuilder::new(operations::Operations(callers.clone()));
    service.set_config(Arc::new(StaticConfigProvider::new(config.into())));
    service.set_auth(callers);
    service.set_host(bucket::Domain(domain));
    service.set_validation(bucket::AnyDatasetName);
    Router::new().fallback(respond).with_state(Front { service: service.build(), stall_timeout })
}

async fn respond(State(front): State<Front>, request: Request) -> Response {
    let request = payload::receive(request, front.stall_timeout);
    let response = match screen::screen(&request) {
        Ok(()) => front.service.call(request).await.ok().and_then(error::explain),
        Err(refusal) => refusal.to_http_response().ok(),
    };
    let Some(mut response) = response else {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    };
    if response.status().is_success() && response.headers().contains_key(header::CONTENT_RANGE) {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    }
    response.map(Body::new)
}
