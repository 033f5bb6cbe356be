//! The directory of manifests that a user's processes share. Everything here blocks, but for
//! [`Cache::lock`].
//!
//! ```text
//! DATASET-VERSION-STAMP-TOPS.manifest   a manifest's head
//! DATASET-VERSION-STAMP-TOPS.places     where its piles were when last asked
//! DATASET-VERSION-STAMP-TOPS.lock       held by the process that is fetching some of it
//! DATASET-PACK.pages                    a pack
//! DATASET-DIGEST.ranges                 the indexes of files of rows
//! ```
//!
//! A manifest is named for everything that decides its contents, so it is never out of date. What
//! is damaged, gone or of another format is fetched again.

use std::{
    cmp::Reverse,
    collections::HashMap,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, FileExt},
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use phdfs_common::{
    durable::private_file,
    ids::{DatasetId, random_u64},
    path::InnerPath,
    wire::manifest::ManifestId,
};
use tempfile::NamedTempFile;

use crate::{
    Config, Error,
    cluster::PlaceTable,
    manifest::{Builder, Head, Stored, damaged, map},
    order::derive_from_text,
};

const EXTENSIONS: [&str; 6] = ["manifest", "places", "lock", "pages", "ranges", "draft"];
const MAX_FILES: usize = 1024;
/// What was used this shortly before the latest use is in use with that, and is not evicted.
const TOGETHER: Duration = Duration::from_secs(10);
const OUTDATED_AFTER: Duration = Duration::from_hours(24);
const TRY_LOCK_EVERY: Duration = Duration::from_millis(5);

/// See the module.
#[derive(Clone)]
pub struct Cache {
    pub(crate) dir: PathBuf,
    max_bytes: u64,
}

/// An earlier manifest of the same dataset, whose pages a new one may share.
#[derive(Clone)]
pub(super) struct Base {
    pub version: (u64, u64),
    /// Otherwise it lists the whole dataset.
    pub has_same_tops: bool,
    pub stored: Arc<Stored>,
}

pub(super) struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not be enough while a forked child has the file too.
        let _ = self.0.unlock();
    }
}

fn digest(tops: &[InnerPath]) -> u64 {
    tops.iter().fold(0, |digest, top| derive_from_text(digest, top.as_str()))
}

fn stem(ManifestId { dataset, version, stamp, tops }: &ManifestId) -> String {
    format!("{dataset}-{version:x}-{stamp:016x}-{:016x}", digest(tops))
}

fn pack_file(dataset: DatasetId, pack: u64) -> String {
    format!("{dataset}-{pack:016x}.pages")
}

/// A file of the cache.
struct Entry {
    used: SystemTime,
    len: u64,
    path: PathBuf,
    /// Those in its name.
    numbers: Vec<u64>,
}

impl Cache {
    /// That of `config`.
    pub fn new(config: &Config) -> Self {
        Self { dir: config.manifest_dir.clone(), max_bytes: config.manifest_cache_size.as_u64() }
    }

    pub(crate) fn failed(&self, cause: io::Error) -> Error {
        let hint =
            format!("cannot keep a manifest there ({cause}); set `manifest_dir` in the config");
        Error::local(&self.dir, io::Error::new(cause.kind(), hint))
    }

    pub(crate) fn create_dir(&self) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)
    }

    /// Opens a file and marks it as used, which a cache that is not ours to write can do without.
    pub(crate) fn reopen(&self, name: &str) -> io::Result<File> {
        let path = self.dir.join(name);
        let file =
            File::options().read(true).write(true).open(&path).or_else(|_| File::open(&path))?;
        let _ = file.set_modified(SystemTime::now());
        Ok(file)
    }

    pub(crate) fn draft(&self) -> io::Result<NamedTempFile> {
        self.create_dir()?;
        NamedTempFile::with_suffix_in(".draft", &self.dir)
    }

    fn save(&self, name: &str, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let mut draft = self.draft()?;
        write(draft.as_file_mut())?;
        Ok(draft.persist(self.dir.join(name)).map(drop)?)
    }

    fn open_head(&self, dataset: DatasetId, file: &File) -> io::Result<Stored> {
        let head = Head::take(&mut map(file)?)?;
        let pack = self.reopen(&pack_file(dataset, head.pack_name))?;
        let stored = Stored::new(head, pack)?;
        // A hole that cannot be filled would fail its reader in mid-epoch.
        let is_whole = || (0..stored.head.root.pages()).all(|page| stored.page(page).is_some());
        (stored.writable_pack().is_some() || is_whole()).then_some(stored).ok_or_else(damaged)
    }

    pub(super) fn open(&self, id: &ManifestId) -> io::Result<Stored> {
        self.open_head(id.dataset, &self.reopen(&format!("{}.manifest", stem(id)))?)
    }

    /// The latest manifest of the same paths, and that of the whole dataset.
    pub(super) fn bases(&self, id: &ManifestId) -> Vec<Base> {
        let (own, mut wanted) =
            (digest(&id.tops), vec![digest(&id.tops), digest(&[InnerPath::default()])]);
        let mut entries = self.entries();
        entries.retain(|entry| entry.path.extension().is_some_and(|own| own == "manifest"));
        entries.sort_by_key(|entry| Reverse(entry.numbers.get(1).copied()));
        let mut bases = Vec::new();
        for Entry { path, numbers, .. } in entries {
            if let [dataset, version, stamp, tops] = numbers[..]
                && (dataset == id.dataset.0 && wanted.contains(&tops))
                && let Ok(stored) =
                    File::open(path).and_then(|file| self.open_head(id.dataset, &file))
            {
                wanted.retain(|other| *other != tops);
                bases.push(Base {
                    version: (version, stamp),
                    has_same_tops: tops == own,
                    stored: stored.into(),
                });
            }
        }
        bases
    }

    fn new_pack(&self, dataset: DatasetId) -> io::Result<(u64, File)> {
        self.create_dir()?;
        let name = random_u64().max(1);
        let path = self.dir.join(pack_file(dataset, name));
        Ok((name, private_file().read(true).write(true).create_new(true).open(path)?))
    }

    pub(super) fn builder(&self, dataset: DatasetId, base: Option<&Base>) -> io::Result<Builder> {
        Builder::new(base.map(|base| base.stored.clone()), || self.new_pack(dataset))
    }

    fn save_head(&self, id: &ManifestId, head: &Head) -> io::Result<()> {
        self.save(&format!("{}.manifest", stem(id)), |file| head.write(file))
    }

    pub(super) fn publish(&self, id: &ManifestId, stored: &Stored) -> io::Result<()> {
        self.save_head(id, &stored.head)?;
        stored.pack_file.as_ref().inspect(|pack| drop(pack.set_modified(SystemTime::now())));
        self.evict();
        Ok(())
    }

    pub(super) fn places(&self, id: &ManifestId) -> Option<PlaceTable> {
        PlaceTable::decode(map(&self.reopen(&format!("{}.places", stem(id))).ok()?).ok()?)
    }

    pub(super) fn save_places(&self, id: &ManifestId, table: &PlaceTable) -> io::Result<()> {
        self.save(&format!("{}.places", stem(id)), |file| file.write_all(&table.bytes))
    }

    /// Puts back a manifest that is in use, if it is no longer there. It evicts nothing, so a job
    /// may have more in use than the cache would keep.
    pub(crate) fn restore(
        &self,
        id: &ManifestId,
        stored: &Stored,
        table: &PlaceTable,
    ) -> io::Result<()> {
        if self.open(id).is_err() {
            let (name, pack) = self.new_pack(id.dataset)?;
            let head = stored.head.compacted(name);
            pack.set_len(head.pack_len)?;
            for page in 0..head.root.pages() {
                stored
                    .page(page)
                    .map(|bytes| pack.write_all_at(&bytes, head.offset(page)))
                    .transpose()?;
            }
            self.save_head(id, &head)?;
        }
        self.places(id).map_or_else(|| self.save_places(id, table), |_| Ok(()))
    }

    /// Waits until no other process is fetching some of a manifest. That only saves work, so there
    /// is no lock if it cannot be had within `patience`.
    pub(super) async fn lock(&self, id: &ManifestId, patience: Duration) -> Option<Lock> {
        let (own, path) = (self.clone(), self.dir.join(format!("{}.lock", stem(id))));
        let open = move || {
            own.create_dir().and_then(|()| private_file().append(true).create(true).open(path))
        };
        let (file, deadline) =
            (tokio::task::spawn_blocking(open).await.ok()?.ok()?, Instant::now() + patience);
        loop {
            match file.try_lock() {
                Ok(()) => return Some(Lock(file)),
                Err(fs::TryLockError::WouldBlock) if Instant::now() < deadline => {
                    tokio::time::sleep(TRY_LOCK_EVERY).await;
                }
                Err(_) => return None,
            }
        }
    }

    /// The most recently used first. Another process may be removing the same files.
    fn entries(&self) -> Vec<Entry> {
        let entry = |found: fs::DirEntry| {
            let (path, metadata) = (found.path(), found.metadata().ok()?);
            let (stem, extension) = (path.file_stem()?.to_str()?, path.extension()?.to_str()?);
            let numbers = stem.split('-').map_while(|hex| u64::from_str_radix(hex, 16).ok());
            let numbers: Vec<_> = numbers.collect();
            let is_ours =
                EXTENSIONS.contains(&extension) && (numbers.len() > 1 || stem.starts_with(".tmp"));
            is_ours.then_some(Entry {
                used: metadata.modified().ok()?,
                len: metadata.len(),
                numbers,
                path,
            })
        };
        let mut entries: Vec<_> =
            fs::read_dir(&self.dir).into_iter().flatten().flatten().filter_map(entry).collect();
        entries.sort_by_key(|entry| Reverse(entry.used));
        entries
    }

    /// Removes what was used longest ago, down to the limits.
    pub(crate) fn evict(&self) {
        let (entries, mut bytes) = (self.entries(), 0);
        for (newer, entry) in entries.iter().enumerate() {
            bytes += entry.len;
            if (bytes > self.max_bytes || newer >= MAX_FILES)
                && entry.used + TOGETHER < entries[0].used
            {
                let _ = fs::remove_file(&entry.path);
            }
        }
    }

    /// Removes what was last used a day before something else of its dataset, and gives the datasets.
    pub fn drop_outdated(&self) -> Vec<DatasetId> {
        let mut latest = HashMap::new();
        for Entry { used, path, numbers, .. } in self.entries() {
            if let Some(&dataset) = numbers.first()
                && used + OUTDATED_AFTER < *latest.entry(DatasetId(dataset)).or_insert(used)
            {
                let _ = fs::remove_file(path);
            }
        }
        latest.into_keys().collect()
    }

    /// Removes all that is of `dataset`.
    pub fn drop_dataset(&self, dataset: DatasetId) {
        let own =
            self.entries().into_iter().filter(|entry| entry.numbers.first() == Some(&dataset.0));
        own.for_each(|entry| drop(fs::remove_file(entry.path)));
    }
}
