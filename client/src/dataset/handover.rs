//! Taking an open dataset to another process, such as a loader's worker, with no namenode.
//!
//! Opening learns three things from a namenode: the pinned version, the dataset's keepers, and a
//! user's grant. A forked child finds these in the dataset that it inherits, and any other process
//! is sent them. The manifest and the piles' locations are in the machine's cache.

use std::time::Duration;

use phdfs_common::{
    clock::Timestamp,
    ids::ClusterId,
    path::StorePath,
    stored::Version,
    wire::{access::Granted, manifest::Keepers},
};
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use super::{Dataset, Origin, Routes};
use crate::{connection::Connection, manifest::Manifest};

/// An older handover was saved and not sent, and its pin may have ended. It is ignored.
const USABLE_FOR: Duration = Duration::from_secs(3600);

/// What opening a dataset learnt from the cluster.
pub(super) struct Opened {
    pub _pin_renewal: AbortOnDropHandle<()>,
    pub renew_every_ms: u64,
    /// The manifest as it is in the cache, which may list more than the dataset has.
    pub loaded: Manifest,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Handover {
    made: Timestamp,
    reader: (ClusterId, String),
    path: String,
    pub version: Version,
    pub renew_every_ms: u64,
    pub keepers: Keepers,
    /// An admin needs none.
    pub grant: Option<Granted>,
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
        let Origin::Cluster { opened, routes, .. } = &self.origin else { return None };
        let (connection, source, located) = (&routes.connection, routes.source(), routes.located());
        if let Err(cause) =
            source.cache().restore(&source.id, opened.loaded.stored(), &located.table)
        {
            tracing::warn!("new processes may need a namenode: {}", source.cache().failed(cause));
        }
        let handover = Handover {
            made: Timestamp::now(),
            reader: (connection.cluster, connection.user.to_string()),
            path: self.path(),
            version: self.catalog.version.clone(),
            renew_every_ms: opened.renew_every_ms,
            keepers: located.keepers.clone(),
            grant: connection.source.grants.held(source.id.dataset),
        };
        Some(serde_json::to_vec(&handover).expect("plain data always encodes into memory"))
    }

    /// The same dataset, read through another connection of the same cluster and user.
    pub(crate) fn through_connection(&self, connection: &Connection) -> Self {
        let _entered = connection.fetcher.runtime.enter();
        let mut own = Self { fetcher: connection.fetcher.clone(), ..self.clone() };
        let Origin::Cluster { opened, routes, cache } = &mut own.origin else {
            return self.on_current_runtime();
        };
        let dataset = self.catalog.version.dataset;
        if let Some(grant) = routes.connection.source.grants.held(dataset) {
            connection.source.grants.adopt(dataset, grant);
        }
        *routes =
            Routes::start(connection, &routes.source(), &opened.loaded, routes.located(), true);
        if let Some(cache) = cache {
            *cache = cache.in_front_of(&own.fetcher);
            own.fetcher.source = cache.clone();
        }
        own
    }
}
