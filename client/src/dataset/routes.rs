//! Keeping up with where an open dataset's piles and manifest are.
//!
//! Reading never waits for this, and goes on by the old routes while no namenode answers.

use std::sync::Arc;

use phdfs_common::wire::manifest::{FindKeepers, Keepers};
use tokio_util::task::AbortOnDropHandle;

use super::manifests::ManifestSource;
use crate::{
    Result,
    cluster::{Located, Locations},
    connection::Connection,
    manifest::Manifest,
};

/// The process that opened a dataset asks after so many timeouts, while it is reading.
const TIMEOUTS_BETWEEN_CHECKS: u32 = 2;
/// Any other asks this many times less often. A job has thousands, and most live for one epoch.
const RARER_CHECKS: u32 = 20;

/// One process's routes to a dataset.
pub(super) struct Routes {
    pub connection: Connection,
    pub locations: Locations,
    source: ManifestSource,
    _checking: AbortOnDropHandle<()>,
}

impl Routes {
    /// Has `connection` read by these routes from now on. It needs a tokio runtime.
    pub fn start(
        connection: &Connection,
        source: &ManifestSource,
        manifest: &Manifest,
        located: Arc<Located>,
        is_handed: bool,
    ) -> Arc<Self> {
        let source = source.through(connection, &located.keepers.nodes);
        let locations = connection.source.locator.add(located);
        let check = Check {
            connection: connection.clone(),
            source: source.clone(),
            manifest: manifest.clone(),
            has_doubted: false,
        };
        let checking = tokio::spawn(check.repeat(locations.clone(), is_handed));
        Arc::new(Self {
            connection: connection.clone(),
            locations,
            source,
            _checking: AbortOnDropHandle::new(checking),
        })
    }

    pub fn located(&self) -> Arc<Located> {
        self.locations.read().clone()
    }

    pub fn source(&self) -> ManifestSource {
        self.source.through(&self.connection, &self.located().keepers.nodes)
    }
}

struct Check {
    connection: Connection,
    source: ManifestSource,
    manifest: Manifest,
    /// The last table had more blocks with no replica than the one in use.
    has_doubted: bool,
}

impl Check {
    async fn repeat(mut self, locations: Locations, is_handed: bool) {
        let every = self.connection.config.timeout * TIMEOUTS_BETWEEN_CHECKS;
        let (mut skipped, mut fetched) = (0, 0);
        loop {
            // Uneven, since a job's processes all start together.
            tokio::time::sleep(every.mul_f32(0.5 + fastrand::f32())).await;
            let before =
                std::mem::replace(&mut fetched, self.connection.counters.read().datanode_requests);
            skipped += 1;
            if (is_handed || fetched == before) && skipped < RARER_CHECKS {
                continue;
            }
            skipped = 0;
            // Boxed, so that the task is small while it sleeps.
            if let Err(error) = Box::pin(self.once(&locations)).await {
                tracing::debug!("the routes stay as they are: {error}");
            }
        }
    }

    async fn once(&mut self, locations: &Locations) -> Result<()> {
        let keepers: Keepers =
            self.connection.namenodes.call(FindKeepers(self.source.id.dataset)).await?;
        if keepers == locations.read().keepers {
            return Ok(());
        }
        let source = self.source.through(&self.connection, &keepers.nodes);
        let table = source.places(&self.manifest, keepers.placement).await?;
        // A namenode that has just started may not have heard of every replica yet.
        self.has_doubted =
            !self.has_doubted && table.unplaced() > locations.read().table.unplaced();
        if !self.has_doubted {
            self.connection.source.locator.replace(locations, Located::new(keepers, table));
        }
        Ok(())
    }
}
