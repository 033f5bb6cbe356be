//! An open dataset: one pinned version and its manifest.

mod catalog;
mod class_mix;
mod extent;
mod handover;
mod loading;
mod manifests;
mod open;
mod partition;
mod ranges;
mod routes;
mod samples;
mod selection;
mod staged;
mod survey;

use std::{borrow::Cow, num::NonZero, ops::RangeBounds, sync::Arc, time::SystemTime};

use bytes::Bytes;
use catalog::Catalog;
pub use class_mix::ClassMix;
use handover::Opened;
pub use manifests::{Cache as ManifestCache, ManifestSource};
pub use open::OpenOptions;
use partition::NodeSamples;
use phdfs_common::{
    checksum::crc32c,
    content_hash::{ContentHash, ContentHasher},
    path::InnerPath,
    stored::{Node, Version},
    wire::{Refusal, namenode::Scope},
};
use routes::Routes;
pub use samples::{Sample, Samples};
pub use survey::{SizeClass, Survey};
pub(crate) use survey::{blocks_of, survey};
use tokio::runtime::Handle;

use crate::{
    Chunks, Epoch, Field, Fields, Files, Order, Result, Stats,
    error::Detail,
    fetch::{Fetcher, Locality, Planned, Step},
    local_copy::{CachedSource, Owners},
    manifest::Manifest,
    order::{PileSamples, derive},
};

const HASHED_AT_ONCE: usize = 1 << 16;

/// A dataset, or a directory of one, as it was when it was opened. Nothing that is written,
/// deleted or repiled afterwards shows, and reading it makes no call to a namenode.
///
/// *Files* are numbered in bytewise order of their paths, and *samples* in bytewise order of their
/// keys or in the order of a key list. Without fields, filter or key list the two are the same.
/// Paths and keys start below the dataset, also when only a directory was opened. A directory's
/// samples are whole: those of their files that lie outside it are among the dataset's files too.
/// Methods panic on a number that is out of range, as slices do.
///
/// With millions of files, the pages of its manifest are fetched when they are first needed. Reads
/// wait for them as for any bytes. A method that is not `async`, such as [`Dataset::key`], blocks
/// meanwhile, and panics if no node can give them: [`Dataset::load_manifest`] rules that out.
#[derive(Clone, derive_more::Debug)]
#[debug("Dataset({}, version {}, {} samples)", self.path(), self.version(), self.len())]
pub struct Dataset {
    catalog: Arc<Catalog>,
    fetcher: Fetcher,
    origin: Origin,
    /// Present when these are one node's samples.
    share: Option<Arc<NodeSamples>>,
    /// The splits that it has come from.
    splits: u64,
}

#[derive(Clone)]
enum Origin {
    Cluster {
        opened: Arc<Opened>,
        routes: Arc<Routes>,
        cache: Option<Arc<CachedSource>>,
    },
    Staged {
        /// Present if it is a partition.
        owners: Option<Arc<Owners>>,
        missing_files: u64,
    },
}

/// A file of an open dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo<'a> {
    /// Below the dataset.
    pub path: &'a str,
    /// In bytes.
    pub size: u64,
    /// When its source was last changed.
    pub mtime: SystemTime,
    /// Its source's Unix permission bits.
    pub mode: u32,
    /// The CRC32C of its contents, unless that is not known, as for an outside source.
    pub crc32c: Option<u32>,
}

/// A directory of an open dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DirInfo<'a> {
    /// Below the dataset.
    pub path: &'a str,
    /// When its source was last changed.
    pub mtime: SystemTime,
    /// Its source's Unix permission bits.
    pub mode: u32,
}

impl Dataset {
    /// The path that was opened.
    pub fn path(&self) -> String {
        self.catalog.path.to_string()
    }

    /// The version that was opened. [`OpenOptions::version`] opens it again.
    pub fn version(&self) -> u64 {
        self.catalog.version.number
    }

    /// The fields of its samples, if it has any.
    pub fn fields(&self) -> Option<&Fields> {
        self.catalog.samples.as_deref().map(|(fields, _)| fields)
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.catalog.selection.as_ref().map_or(self.catalog.row_count(), |chosen| chosen.rows.len())
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The samples that [`OpenOptions::drop_incomplete`] left out.
    pub fn dropped_samples(&self) -> usize {
        self.catalog.dropped_samples
    }

    /// A sample's key: what `{}` stands for in its fields, or without fields its file's path.
    pub fn key(&self, sample: usize) -> &str {
        self.catalog.key_of_row(self.catalog.row(sample))
    }

    /// The same. [`Dataset::key`] keeps the paths around each one that it gives in memory, which
    /// adds up over millions of files, and this keeps nothing.
    pub fn key_text(&self, sample: usize) -> Cow<'_, str> {
        self.catalog.key_text(sample)
    }

    /// The first sample with this key.
    pub fn find_sample(&self, key: &str) -> Option<usize> {
        let row = self.catalog.find_row(key)?;
        self.catalog.selection.as_ref().map_or(Some(row), |selection| selection.sample_of(row))
    }

    /// The numbers of a sample's files, each with its field.
    pub fn sample_files(
        &self,
        sample: usize,
    ) -> impl ExactSizeIterator<Item = (Option<&Field>, usize)> {
        self.catalog.sample_files(sample)
    }

    /// The bytes in all of a sample's files.
    pub fn sample_size(&self, sample: usize) -> u64 {
        self.sample_files(sample).map(|(_, file)| self.catalog.manifest.size(file)).sum()
    }

    /// The number of files, including those that belong to no sample.
    pub fn file_count(&self) -> usize {
        self.catalog.manifest.len()
    }

    /// Describes a file.
    pub fn file(&self, file: usize) -> FileInfo<'_> {
        let record = self.catalog.manifest.file(file);
        FileInfo {
            path: self.catalog.manifest.path(file),
            size: record.size,
            mtime: record.attributes.mtime.into(),
            mode: record.attributes.mode,
            crc32c: (record.crc != 0 || record.size == 0).then_some(record.crc),
        }
    }

    /// The number of the file at `path`, below the dataset.
    pub fn find_file(&self, path: &str) -> Result<usize> {
        let manifest = &self.catalog.manifest;
        if let Some(file) = manifest.find(path) {
            return Ok(file);
        }
        let path = InnerPath::try_from(path.to_owned())?;
        let missing = || {
            let (opened, whole) =
                (&self.catalog.path, self.catalog.path.tree.path_of(path.as_str()));
            match path.starts_with(&opened.inner) {
                true => Refusal::NotFound(whole).into(),
                false => Detail::NotOpened { path: whole, opened: opened.to_string() }.into(),
            }
        };
        manifest.find(path.as_str()).ok_or_else(missing)
    }

    /// The fields of the version that was opened, whatever it was opened with.
    pub(crate) fn remembered_fields(&self) -> Result<Option<Fields>> {
        Fields::from_records(self.catalog.version.schema.fields.clone())
    }

    fn traced(&self, path: &str) -> Result<usize> {
        let file = self.find_file(path)?;
        if self.fetcher.trace.is_some() {
            self.fetcher.record(&self.catalog.path.tree, &self.manifest().copy_path(file));
        }
        Ok(file)
    }

    /// Describes its directories, depth first and starting with the one that was opened.
    pub fn dirs(&self) -> impl Iterator<Item = DirInfo<'_>> {
        let dirs = self.catalog.manifest.dirs();
        dirs.map(|(path, own)| DirInfo { path, mtime: own.mtime.into(), mode: own.mode })
    }

    /// A number for the pile in which a sample starts.
    pub fn sample_pile(&self, sample: usize) -> usize {
        let first_file = self.sample_files(sample).next().map_or(0, |(_, file)| file);
        self.catalog.manifest.pile_number(first_file) as usize
    }

    /// A digest of the samples in order: their paths, sizes and checksums. Datasets that give the
    /// same samples have the same one, whatever their versions and layouts. Checksums miss some
    /// changes of contents, which [`Dataset::content_hash`] shows.
    pub fn fingerprint(&self) -> u64 {
        let text = |text: &str| u64::from(crc32c(text.as_bytes()));
        (0..self.len()).fold(0, |digest, sample| {
            let key = text(&self.key_text(sample));
            self.sample_files(sample).fold(derive(digest, key), |digest, (field, file)| {
                let path = field.map_or(key, |_| text(&self.manifest().copy_path(file)));
                let record = self.manifest().file(file);
                derive(derive(digest, path << 32 | u64::from(record.crc)), record.size)
            })
        })
    }

    /// Like [`Dataset::fingerprint`], for comparing datasets that were opened in the same way. If
    /// each file is a sample, it takes no time and no page of the manifest.
    #[doc(hidden)]
    pub fn quick_fingerprint(&self) -> u64 {
        let is_plain = self.catalog.samples.is_none() && self.catalog.selection.is_none();
        if is_plain { self.manifest().root().contents() } else { self.fingerprint() }
    }

    /// A hash of the contents of the samples in order, made from 32 bits of each file's content hash.
    /// There is none if some lie in an outside source or were stored by 0.1.0.
    pub fn content_hash(&self) -> Option<ContentHash> {
        let (mut hasher, mut tags) = (ContentHasher::default(), Vec::new());
        for (_, file) in (0..self.len()).flat_map(|sample| self.sample_files(sample)) {
            tags.extend(NonZero::new(self.manifest().file(file).tag)?.get().to_le_bytes());
            if tags.len() >= HASHED_AT_ONCE {
                hasher.update(tags.drain(..).as_slice());
            }
        }
        hasher.update(&tags);
        Some(hasher.finish())
    }

    /// The content hash of each of `files`, if the namenode has one.
    pub(crate) async fn hashes(&self, files: &[usize]) -> Vec<Option<ContentHash>> {
        let mut hashes = Vec::with_capacity(files.len());
        for files in files.chunks(HASHED_AT_ONCE) {
            let look_up = async {
                let Origin::Cluster { routes, .. } = &self.origin else { return None };
                let paths =
                    files.iter().map(|&file| self.manifest().copy_path(file).try_into().ok());
                let paths: Vec<_> = paths.collect::<Option<_>>()?;
                let scope = Scope::Pinned {
                    dataset: self.catalog.version.dataset,
                    version: self.version(),
                };
                routes.connection.namenodes.lookup(&scope, &paths).await.ok()
            };
            let hash = |node| if let Some(Node::File(file)) = node { file.hash() } else { None };
            hashes.extend(
                look_up.await.unwrap_or_else(|| vec![None; files.len()]).into_iter().map(hash),
            );
        }
        hashes
    }

    /// The bytes that one epoch may hold, by the client's config.
    #[doc(hidden)]
    pub fn memory_budget(&self) -> usize {
        self.fetcher.budget_bytes
    }

    /// The same dataset, with its reads run by the caller's tokio runtime. A forked process reads a
    /// staged copy, which has no client, this way.
    ///
    /// # Panics
    /// Outside a runtime.
    #[doc(hidden)]
    pub fn on_current_runtime(&self) -> Self {
        // A forked child could find the locks of its parent's cache taken.
        let (runtime, decoder_cache) = (Handle::current(), Arc::default());
        Self { fetcher: Fetcher { runtime, decoder_cache, ..self.fetcher.clone() }, ..self.clone() }
    }

    /// What its client has done so far. A staged copy has statistics of its own.
    pub fn stats(&self) -> Stats {
        self.fetcher.counters.read()
    }

    /// The same dataset, with plans that hold at most `bytes`.
    pub(crate) fn with_budget(&self, bytes: usize) -> Self {
        let budget_bytes = self.fetcher.budget_bytes.min(bytes);
        Self { fetcher: Fetcher { budget_bytes, ..self.fetcher.clone() }, ..self.clone() }
    }

    pub(crate) fn version_record(&self) -> &Version {
        &self.catalog.version
    }

    pub(crate) fn fetcher(&self) -> &Fetcher {
        &self.fetcher
    }

    /// The steps of a plan that read one file.
    pub(crate) fn steps(&self, file: usize) -> impl Iterator<Item = Step> + use<> {
        self.catalog.steps(file)
    }

    /// Makes looking up `samples`, and perhaps their keys, cheap for the next moment.
    pub(crate) fn preload(&self, samples: impl Iterator<Item = usize>, with_keys: bool) {
        self.catalog.preload(samples, with_keys);
    }

    pub(crate) fn whole_path(&self, file: usize) -> String {
        self.catalog.whole_path(file)
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.catalog.manifest
    }

    /// The samples that [`Dataset::epoch`] gives, by number, without reading them.
    ///
    /// A [partition](Dataset::partition) shares its own samples among its own ranks, and refuses
    /// any other rank or world size.
    pub fn order(&self, epoch: &Epoch) -> Result<Order> {
        let epoch = &self.partition().map_or(Ok(*epoch), |partition| partition.localize(epoch))?;
        Order::new(self.len(), epoch, || self.samples_by_pile())
    }

    pub(crate) fn samples_by_pile(&self) -> Arc<PileSamples> {
        let by_pile = || {
            let piles = self.catalog.manifest.piles().len().max(1);
            Arc::new(PileSamples::new(self.len(), piles, |sample| self.sample_pile(sample)))
        };
        self.catalog.by_pile.get_or_init(by_pile).clone()
    }

    /// Reads one rank's share of an epoch.
    pub fn epoch(&self, epoch: &Epoch) -> Result<Samples> {
        Ok(Samples::new(self, self.order(epoch)?.iter(), epoch.shuffle.into()))
    }

    /// Reads the same files as [`Dataset::epoch`] in chunks, so that they may be of any size.
    pub fn stream_epoch(&self, epoch: &Epoch) -> Result<Chunks> {
        let files = self.catalog.clone().files(self.order(epoch)?.iter());
        Ok(self.run(self.plan_of(files), epoch.shuffle.into()))
    }

    /// Reads samples by number, in the order given, as far ahead as the memory budget allows.
    pub fn read_samples<I>(&self, samples: I) -> Samples
    where
        I: IntoIterator<Item = usize, IntoIter: Send + 'static>,
    {
        Samples::new(self, samples.into_iter(), Locality::Any)
    }

    pub(crate) fn run(
        &self,
        plan: impl Iterator<Item: Into<Planned> + 'static> + Send + 'static,
        locality: Locality,
    ) -> Chunks {
        let catalog = self.catalog.clone();
        self.fetcher.run(plan, locality, Some(Box::new(move |file| catalog.whole_path(file))))
    }

    /// Reads files of any size by number, in chunks.
    pub fn stream_files<I>(&self, files: I) -> Chunks
    where
        I: IntoIterator<Item = usize, IntoIter: Send + 'static>,
    {
        self.run(self.plan_of(files.into_iter()), Locality::Any)
    }

    /// Reads whole files by number.
    pub fn read_files<I>(&self, files: I) -> Files
    where
        I: IntoIterator<Item = usize, IntoIter: Send + 'static>,
    {
        self.stream_files(files).into_files()
    }

    /// Reads whole files by their paths below the dataset. If any is missing, nothing is read.
    pub fn read_many<P: AsRef<str>>(&self, paths: impl IntoIterator<Item = P>) -> Result<Files> {
        let files = paths.into_iter().map(|path| self.traced(path.as_ref()));
        Ok(self.read_files(files.collect::<Result<Vec<_>>>()?))
    }

    /// Reads the file at `path`, below the dataset.
    pub async fn read(&self, path: &str) -> Result<Bytes> {
        self.read_range(path, ..).await
    }

    /// Reads the part of a file that lies within `range`.
    pub async fn read_range(&self, path: &str, range: impl RangeBounds<u64>) -> Result<Bytes> {
        self.load_paths(&[path]).await?;
        let file = self.traced(path)?;
        let pieces = self.catalog.manifest.pieces(file);
        let bytes = self.fetcher.read_range(pieces, &range).await;
        bytes.map_err(|error| error.reading(self.catalog.whole_path(file)))
    }
}
