//! Keeping manifests for the cluster's readers.
//!
//! A keeper is a client that hands on what is in its own cache of manifests. What that lacks, it
//! gets from the keepers before it, and the first of them has the namenode list it. Since it never
//! asks a later one, no two wait for each other, whatever each has heard from the namenode.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture, Shared},
};
use parking_lot::Mutex;
use phdfs_client::{
    Error, Result,
    internal::{Connection, ManifestCache, ManifestSource},
};
use phdfs_common::{
    ids::NodeId,
    wire::{
        Refusal,
        manifest::{
            FindKeepers, Keepers, ManifestId, ManifestItems, ManifestKeeper, ManifestPart,
            ReadManifest,
        },
    },
};
use tokio::{sync::Semaphore, task::spawn_blocking, time::timeout};
use tokio_util::sync::CancellationToken;

/// After this long, a reader is told to ask again.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
const MAX_FETCHES: usize = 4096;
/// Each keeps a core of the namenode busy.
const BUILDS_AT_ONCE: usize = 4;

/// A part that is on its way to this datanode, and that many readers may wait for.
type Fetch = Shared<BoxFuture<'static, Result<Vec<Bytes>, Refusal>>>;

pub(crate) struct Keeper {
    connection: Connection,
    node: NodeId,
    fetches: Mutex<HashMap<ReadManifest, Fetch>>,
    /// For small datasets, and for large ones.
    builds: [Semaphore; 2],
    stop: CancellationToken,
}

fn refusal(error: Error) -> Refusal {
    error.refusal().cloned().unwrap_or_else(|| {
        tracing::warn!("cannot keep a manifest: {error}");
        Refusal::NotCached
    })
}

impl Keeper {
    pub fn new(connection: Connection, node: NodeId, stop: CancellationToken) -> Self {
        Self {
            connection,
            node,
            fetches: Mutex::default(),
            builds: [(); 2].map(|()| Semaphore::new(BUILDS_AT_ONCE)),
            stop,
        }
    }

    /// Starts to fetch a part, or joins those who wait for it. It goes on when they have all left.
    fn fetch(self: &Arc<Self>, request: ReadManifest) -> Fetch {
        let mut fetches = self.fetches.lock();
        if let Some(fetch) = fetches.get(&request) {
            return fetch.clone();
        } else if fetches.len() >= MAX_FETCHES {
            return async { Err(Refusal::Busy) }.boxed().shared();
        }
        let (own, key) = (self.clone(), request.clone());
        let task = tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            let items = own.fetch_now(request.clone()).await;
            own.fetches.lock().remove(&request);
            items
        }));
        let fetch = task.map(|ended| ended.ok().flatten().unwrap_or(Err(Refusal::Stopping)));
        fetches.entry(key).or_insert(fetch.boxed().shared()).clone()
    }

    async fn fetch_now(
        self: &Arc<Self>,
        ReadManifest { id, mut part }: ReadManifest,
    ) -> Result<Vec<Bytes>, Refusal> {
        let is_root = part == ManifestPart::Root;
        let local = ManifestSource::new(&self.connection, id.clone(), &[]);
        if !is_root && local.held_part(&ManifestPart::Root).await.is_none() {
            self.fetch(ReadManifest { id: id.clone(), part: ManifestPart::Root }).await?;
        }
        let keepers =
            self.connection.namenodes.call(FindKeepers(id.dataset)).await.map_err(refusal)?;
        // A table that went by the reader's word could later pass for a newer one.
        if let ManifestPart::Places(placement) = &mut part {
            *placement = keepers.placement;
        }
        let before = keepers.nodes.iter().take_while(|peer| peer.node != self.node).count();
        let source =
            ManifestSource::new(&self.connection, id, &keepers.nodes[..before.min(Keepers::WHOLE)]);
        // Not while it waits for another keeper, which for another dataset may be waiting for this one.
        let turn =
            (is_root && before == 0).then(|| self.builds[usize::from(keepers.is_large)].acquire());
        let _turn = OptionFuture::from(turn).await;
        let items = source.fetch_part(&part).await.map_err(refusal)?;
        // Readers then outlast the loss of this datanode while no namenode is up.
        if is_root && let (0, Some(second)) = (before, keepers.nodes.get(1).cloned()) {
            tokio::spawn(async move { source.ask(&second, &ManifestPart::Copy).await });
        }
        Ok(items)
    }
}

impl ManifestKeeper for Keeper {
    fn read(self: Arc<Self>, request: ReadManifest) -> ManifestItems {
        Box::pin(async move {
            let local = ManifestSource::new(&self.connection, request.id.clone(), &[]);
            match local.held_part(&request.part).await {
                Some(items) => Ok(Some(items)),
                None => timeout(ANSWER_WITHIN, self.fetch(request)).await.ok().transpose(),
            }
        })
    }
}

/// Has a dataset's keepers get ready for the readers of a version.
pub(crate) async fn build(connection: &Connection, id: ManifestId) -> Result<()> {
    let keepers = connection.namenodes.call(FindKeepers(id.dataset)).await?;
    let source = ManifestSource::new(connection, id, &keepers.nodes);
    source.ask_any(0, ManifestPart::Places(keepers.placement)).await;
    Ok(())
}

/// Removes the manifests of versions that are no longer read, and of datasets that are gone.
pub(crate) async fn collect(connection: &Connection, cache: &ManifestCache) -> Result<()> {
    let own = cache.clone();
    for dataset in spawn_blocking(move || own.drop_outdated()).await? {
        match connection.namenodes.call(FindKeepers(dataset)).await {
            Err(error) if error.refusal() == Some(&Refusal::DatasetGone) => {
                let own = cache.clone();
                spawn_blocking(move || own.drop_dataset(dataset)).await?;
            }
            other => drop(other?),
        }
    }
    Ok(())
}
