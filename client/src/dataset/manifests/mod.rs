//! Bringing a manifest to this machine, and the table of where its piles are.
//!
//! Each part comes from the first of these that has it: the machine's [`cache`], the dataset's
//! [`keepers`], and a [`listing`] by the namenode. A keeper gets its own in the same way, from those
//! before it. So a version is listed once for the cluster, and fetched once for each machine, and
//! whatever is lost is made again.

mod cache;
mod keepers;
mod listing;

use std::{collections::BTreeMap, io, sync::Arc, thread};

use bytes::Bytes;
pub use cache::Cache;
use futures::{StreamExt, TryStreamExt, future::BoxFuture, stream};
use phdfs_common::{
    checksum::crc32c,
    stored::Node,
    wire::{
        Peer, Refusal,
        manifest::{ManifestId, ManifestPart, ReadManifest},
    },
};
use tokio::{runtime, task::spawn_blocking};

use crate::{
    Config, Error, Result,
    cluster::PlaceTable,
    connection::Connection,
    error::Detail,
    manifest::{Builder, Manifest, OnFault, Root, Stored},
};

/// A manifest is fetched whole when it is opened if it is this many times smaller than the memory
/// budget, and so takes less time than an epoch's first windows do.
const EAGER_PER_BUDGET: u64 = 8;
/// Each keeper is asked first for runs of so many pages in turn.
const PAGES_PER_STRIPE: usize = 64;
/// About 4 MiB.
const PAGES_PER_REQUEST: usize = 64;
const _: () = assert!(PAGES_PER_REQUEST <= ReadManifest::MAX_ITEMS);
const REQUESTS_AT_ONCE: usize = 4;
/// A process holds the machine's lock while it fetches this many.
const PAGES_PER_TURN: usize = 1024;
/// A fault costs a new connection, and mostly comes from going through the files in order.
const PAGES_PER_FAULT: usize = 64;

/// Where one manifest comes from.
#[derive(Clone)]
pub struct ManifestSource {
    connection: Connection,
    cache: Cache,
    pub(super) id: ManifestId,
    keepers: Arc<[Peer]>,
    /// Otherwise it is for one command, and what has to be listed is not left in the cache.
    is_kept: bool,
}

/// Fetches on a thread and connection of its own, so it works on any thread and after a fork.
fn on_fault(config: Arc<Config>, id: ManifestId, keepers: Arc<[Peer]>) -> OnFault {
    Box::new(move |manifest, first| {
        let fetch = async {
            let connection = Connection::new(Config::clone(&config)).await?;
            let pages = first..manifest.root().pages().min(first + PAGES_PER_FAULT);
            ManifestSource::new(&connection, id.clone(), &keepers).load_pages(manifest, pages).await
        };
        let run = || match runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime.block_on(fetch),
            Err(cause) => Err(Error::local(&config.manifest_dir, cause)),
        };
        thread::scope(|scope| scope.spawn(run).join()).unwrap_or(Err(Detail::Cancelled.into()))
    })
}

impl ManifestSource {
    /// One that asks these `keepers`, and else the namenode.
    pub fn new(connection: &Connection, id: ManifestId, keepers: &[Peer]) -> Self {
        let cache = Cache::new(&connection.config);
        Self { connection: connection.clone(), cache, id, keepers: keepers.into(), is_kept: true }
    }

    /// One that leaves nothing in the cache, and troubles no keeper.
    pub(super) fn brief(connection: &Connection, id: ManifestId) -> Self {
        Self { is_kept: false, ..Self::new(connection, id, &[]) }
    }

    /// The same through another connection, from these keepers.
    pub(super) fn through(&self, connection: &Connection, keepers: &[Peer]) -> Self {
        let keepers = if self.is_kept { keepers } else { &[] };
        Self { is_kept: self.is_kept, ..Self::new(connection, self.id.clone(), keepers) }
    }

    pub(super) fn cache(&self) -> &Cache {
        &self.cache
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let own = self.clone();
        spawn_blocking(move || work(&own)).await?.map_err(|cause| self.cache.failed(cause))
    }

    async fn lock(&self) -> Option<cache::Lock> {
        if self.is_kept {
            self.cache.lock(&self.id, self.connection.config.timeout).await
        } else {
            None
        }
    }

    fn builder(&self, base: Option<&cache::Base>) -> io::Result<Builder> {
        match self.is_kept {
            true => self.cache.builder(self.id.dataset, base),
            false => self.cache.create_dir().and_then(|()| Builder::scratch(&self.cache.dir)),
        }
    }

    fn with_faults(&self, stored: Stored) -> Manifest {
        let on_fault =
            on_fault(self.connection.config.clone(), self.id.clone(), self.keepers.clone());
        Manifest::new(stored, Some(on_fault))
    }

    async fn cached(&self) -> Option<Manifest> {
        self.on_disk(|own| own.cache.open(&own.id))
            .await
            .ok()
            .map(|stored| self.with_faults(stored))
    }

    /// The manifest, of which only the root need be on this machine yet.
    fn root(&self) -> BoxFuture<'_, Result<Manifest>> {
        Box::pin(async move {
            if let Some(manifest) = self.cached().await {
                return Ok(manifest);
            }
            let lock = self.lock().await;
            if let Some(manifest) = self.cached().await {
                return Ok(manifest);
            }
            let fetched = self.ask_any(0, ManifestPart::Root).await;
            let root = fetched.and_then(|mut items| Root::decode(items.pop()?));
            // A keeper's build outlasts the patience for the lock, and then all hear of its end together.
            let _lock = if lock.is_some() { lock } else { self.lock().await };
            if let Some(manifest) = self.cached().await {
                return Ok(manifest);
            }
            let mut bases = self
                .on_disk(|own| Ok(if own.is_kept { own.cache.bases(&own.id) } else { Vec::new() }))
                .await?;
            // One page is as soon listed as compared.
            bases.retain(|base| base.stored.head.root.pages() > 1);
            let stored = match root {
                Some(root) => self.on_disk(move |own| own.adopt(&root, bases)).await?,
                None => self.build(bases).await?,
            };
            let publish = |own: &Self| {
                own.is_kept.then(|| own.cache.publish(&own.id, &stored)).transpose().map(|_| stored)
            };
            Ok(self.with_faults(self.on_disk(publish).await?))
        })
    }

    /// Gives each page of a keeper's `root` a place, which it has already if a base has the page.
    fn adopt(&self, root: &Root, bases: Vec<cache::Base>) -> io::Result<Stored> {
        let mut builder = self.builder(bases.first())?;
        root.top.map(|top| builder.push("", &Node::Dir(top))).transpose()?;
        builder.add_pages((0..root.pages()).map(|page| (root.info(page), None)).collect())?;
        builder.finish()
    }

    /// The manifest. If it is large, pages are left to be fetched when they are wanted.
    pub(super) async fn manifest(&self) -> Result<Manifest> {
        let manifest = self.root().await?;
        if manifest.bytes() <= self.connection.config.memory_budget.as_u64() / EAGER_PER_BUDGET
            || !self.is_kept
        {
            self.load_all(&manifest).await?;
        }
        Ok(manifest)
    }

    pub(super) fn load_all<'a>(&'a self, manifest: &'a Manifest) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move { self.load_pages(manifest, 0..manifest.root().pages()).await })
    }

    /// Makes sure that using these pages causes no fault.
    pub(super) async fn load_pages(
        &self,
        manifest: &Manifest,
        pages: impl IntoIterator<Item = usize>,
    ) -> Result<()> {
        let missing = async |pages: Vec<usize>| {
            let manifest = manifest.clone();
            Ok::<_, Error>(spawn_blocking(move || manifest.missing(pages)).await?)
        };
        let unchecked = manifest.unchecked(pages);
        if unchecked.is_empty() {
            return Ok(());
        }
        for turn in missing(unchecked).await?.chunks(PAGES_PER_TURN) {
            let _lock = self.lock().await;
            let mut by_keeper = BTreeMap::<_, Vec<_>>::new();
            for page in missing(turn.to_vec()).await? {
                by_keeper
                    .entry(page / PAGES_PER_STRIPE % self.keepers.len().max(1))
                    .or_default()
                    .push(page);
            }
            let mut requests = Vec::new();
            for (&keeper, pages) in &by_keeper {
                requests.extend(
                    pages
                        .chunks(PAGES_PER_REQUEST)
                        .map(|pages| self.fetch(manifest, keeper, pages)),
                );
            }
            // Machines that start together then do not all ask the same keeper first.
            fastrand::shuffle(&mut requests);
            stream::iter(requests).buffer_unordered(REQUESTS_AT_ONCE).try_collect::<()>().await?;
        }
        Ok(())
    }

    async fn fetch(&self, manifest: &Manifest, keeper: usize, pages: &[usize]) -> Result<()> {
        let root = manifest.root();
        let wanted = pages.iter().map(|&page| (page as u32, root.info(page).digest)).collect();
        let mut fetched =
            self.ask_any(keeper, ManifestPart::Pages(wanted)).await.into_iter().flatten();
        let (mut sound, mut tops) = (Vec::new(), None);
        for &page in pages {
            let info = root.info(page);
            let bytes = match fetched
                .next()
                .filter(|bytes| (bytes.len(), crc32c(bytes)) == (info.len, info.crc))
            {
                Some(bytes) => bytes,
                None => {
                    let tops = match &mut tops {
                        Some(known) => known,
                        none => none.insert(self.tops().await?),
                    };
                    self.rebuild_page(tops, root, page).await?
                }
            };
            sound.push((page, bytes));
        }
        let manifest = manifest.clone();
        let put = move |_: &Self| {
            sound.iter().try_for_each(|(page, bytes)| manifest.stored().put(*page, bytes))?;
            let is_there = manifest.missing(sound.iter().map(|(page, _)| *page)).is_empty();
            is_there
                .then_some(())
                .ok_or_else(|| io::Error::other("the disk gave back other bytes than were written"))
        };
        self.on_disk(put).await
    }

    /// The table that this machine has, if it is of `placement` or none is asked for.
    pub(super) async fn cached_places(&self, placement: Option<u64>) -> Option<PlaceTable> {
        let table = self.on_disk(|own| Ok(own.cache.places(&own.id))).await.ok()??;
        placement.is_none_or(|placement| table.placement() == placement).then_some(table)
    }

    /// Where the manifest's piles are, as of `placement` or later.
    pub(super) async fn places(&self, manifest: &Manifest, placement: u64) -> Result<PlaceTable> {
        if let Some(table) = self.cached_places(Some(placement)).await {
            return Ok(table);
        }
        let lock = self.lock().await;
        if let Some(table) = self.cached_places(Some(placement)).await {
            return Ok(table);
        }
        let fetched = self.ask_any(0, ManifestPart::Places(placement)).await;
        let table = match fetched.and_then(|mut items| PlaceTable::decode(items.pop()?)) {
            Some(table) => table,
            None => {
                // Fetching pages takes the lock itself.
                let _lock = lock.filter(|_| manifest.is_loaded());
                self.load_all(manifest).await?;
                let own = manifest.clone();
                let piles = spawn_blocking(move || own.piles().to_vec()).await?;
                let locations = self.connection.namenodes.locate(&piles).await?;
                spawn_blocking(move || PlaceTable::new(placement, &locations)).await?
            }
        };
        // A cache that is not ours to write can do without it.
        let keep = |own: &Self| {
            let is_saved = own.is_kept && own.cache.save_places(&own.id, &table).is_ok();
            Ok(is_saved.then(|| own.cache.places(&own.id)).flatten().unwrap_or(table))
        };
        self.on_disk(keep).await
    }

    /// For a keeper: a part, if all of it is on this machine.
    pub async fn held_part(&self, part: &ManifestPart) -> Option<Vec<Bytes>> {
        let pages = match part {
            ManifestPart::Root => return Some(vec![self.cached().await?.root().bytes.clone()]),
            ManifestPart::Places(at) => {
                return Some(vec![self.cached_places(Some(*at)).await?.bytes]);
            }
            ManifestPart::Copy => return None,
            ManifestPart::Pages(pages) => pages.clone(),
        };
        let read = move |own: &Self| {
            let stored = own.cache.open(&own.id)?;
            let numbers = numbers_in(&stored.head.root, &pages);
            Ok(numbers
                .and_then(|numbers| numbers.into_iter().map(|page| stored.page(page)).collect()))
        };
        self.on_disk(read).await.ok()?
    }

    /// For a keeper: brings a part to this machine, and gives it.
    pub fn fetch_part<'a>(&'a self, part: &'a ManifestPart) -> BoxFuture<'a, Result<Vec<Bytes>>> {
        Box::pin(async move {
            let manifest = self.root().await?;
            Ok(match part {
                ManifestPart::Root => vec![manifest.root().bytes.clone()],
                ManifestPart::Places(placement) => {
                    vec![self.places(&manifest, *placement).await?.bytes]
                }
                ManifestPart::Copy => self.load_all(&manifest).await.map(|()| Vec::new())?,
                ManifestPart::Pages(pages) => {
                    self.load_pages(
                        &manifest,
                        numbers_in(manifest.root(), pages).ok_or(Refusal::NotCached)?,
                    )
                    .await?;
                    self.held_part(part).await.ok_or(Refusal::NotCached)?
                }
            })
        })
    }
}

/// The numbers of `pages`, if they are those of `root`. A manifest that was lost and built again may
/// end its pages elsewhere.
fn numbers_in(root: &Root, pages: &[(u32, u64)]) -> Option<Vec<usize>> {
    let number = |&(page, digest): &(u32, u64)| {
        Some(page as usize).filter(|&page| page < root.pages() && root.info(page).digest == digest)
    };
    pages.iter().map(number).collect()
}
