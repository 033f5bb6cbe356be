//! Taking an open dataset to another process, such as a loader's worker, with no namenode.
//!
//! Opening learns three things from a namenode: the pinned version, where its piles are, and a
//! user's grant. A forked child finds these in the dataset that it inherits, and any other process
//! is sent them. The manifest is not sent, since the machine's processes share a cache of those.

use std::{path::PathBuf, sync::Arc, time::Duration};

use phdfs_common::{clock::Timestamp, ids::ClusterId, path::StorePath, stored::Version};
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use super::{Dataset, Origin, manifests};
use crate::{connection::Connection, fetch::Routes, manifest::Manifest};

/// An older handover was saved and not sent, and its pin may have ended. It is ignored.
const USABLE_FOR: Duration = Duration::from_secs(3600);

/// What opening a dataset learnt from the cluster.
pub(super) struct Opened {
    pub _pin_renewal: AbortOnDropHandle<()>,
    pub renew_every_ms: u64,
    /// The manifest as it was loaded, and its place in the cache.
    pub cached: (Arc<Manifest>, PathBuf),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    made: Timestamp,
    reader: (ClusterId, String),
    path: String,
    pub version: Version,
    pub renew_every_ms: u64,
    pub routes: Routes,
}

impl Handover {
    /// Decodes `bytes`, if they are a recent handover of `version` of `path` to this client's user.
    pub fn accept(
        bytes: &[u8],
        connection: &Connection,
        path: &StorePath,
        version: u64,
    ) -> Option<Self> {
        serde_json::from_slice::<Self>(bytes).ok().filter(|handover| {
            handover.reader == (connection.cluster, connection.user.to_string())
                && (handover.path == path.to_string() && handover.version.number == version)
                && Timestamp::now() < handover.made.after(USABLE_FOR)
        })
    }
}

impl Dataset {
    /// What [`OpenOptions::handover`](super::OpenOptions::handover) takes. A staged copy needs
    /// none. It blocks while it puts the manifest back in the cache, if that has evicted it.
    #[doc(hidden)]
    pub fn handover(&self) -> Option<Vec<u8>> {
        let Origin::Cluster { connection, opened, locations, .. } = &self.origin else {
            return None;
        };
        let (manifest, path) = &opened.cached;
        if let Err(cause) = manifests::restore(manifest, path) {
            tracing::warn!("new processes will need a namenode, as {path:?} is lost: {cause}");
        }
        let handover = Handover {
            made: Timestamp::now(),
            reader: (connection.cluster, connection.user.to_string()),
            path: self.path(),
            version: self.catalog.version.clone(),
            renew_every_ms: opened.renew_every_ms,
            routes: connection.source.routes(self.catalog.version.dataset, locations),
        };
        Some(serde_json::to_vec(&handover).expect("plain data always encodes into memory"))
    }

    /// The same dataset, read through another connection of the same cluster and user.
    pub(crate) fn through_connection(&self, connection: &Connection) -> Self {
        let _entered = connection.fetcher.runtime.enter();
        let mut own = Self { fetcher: connection.fetcher.clone(), ..self.clone() };
        let Origin::Cluster { connection: reader, locations, cache, .. } = &mut own.origin else {
            return self.on_current_runtime();
        };
        let dataset = self.catalog.version.dataset;
        *locations = connection.source.adopt(dataset, reader.source.routes(dataset, locations));
        *reader = connection.clone();
        if let Some(cache) = cache {
            *cache = cache.in_front_of(&own.fetcher);
            own.fetcher.source = cache.clone();
        }
        own
    }
}
