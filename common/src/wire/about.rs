//! What a node says of itself, for `phdfs doctor`.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{clock::Timestamp, limits::max_open_files, transport::Credentials};

/// Asks one namenode, whether or not its group has a leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct About;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeInfo {
    /// That of its certificate.
    pub name: String,
    pub version: String,
    /// By its own clock.
    pub now: Timestamp,
    /// That of the certificate that it shows to new callers.
    pub certificate_expiry: Timestamp,
    pub max_open_files: u64,
    /// The address that health and metrics are bound to, unless the default one was taken.
    pub http: Option<SocketAddr>,
}

impl NodeInfo {
    /// Describes this process.
    pub fn gather(credentials: &Credentials, http: Option<SocketAddr>) -> Self {
        Self {
            name: credentials.identity().name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            now: Timestamp::now(),
            certificate_expiry: credentials.expiry(),
            max_open_files: max_open_files(),
            http,
        }
    }
}
