//! The node cache: a piece file for each dataset, filled with what passes by until the cache is
//! full.
//!
//! An epoch reads everything once, so any policy that replaces pieces would throw out each just
//! before it is wanted again. This one keeps what came first, and a cache of a quarter of the
//! dataset serves a quarter of every later epoch. Room is made only by cutting down the piece files
//! that no process has open, the least recently opened first.
//!
//! A process holds a shared lock on the data of each piece file that it uses, and the directory's
//! lock while it adds or removes anything. The kernel drops both when it dies. Nothing is synced or
//! repaired after a crash: a piece that fails its checksum is a miss.

use std::{
    collections::{BTreeSet, HashSet},
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use phdfs_common::{durable, stored::Piece};
use tokio::task::spawn_blocking;

use super::{
    index::{BYTES_PER_PIECE, Index},
    piece_file::{PieceFile, sealed, stored_len, write_at},
};
use crate::{
    Error, Result,
    config::CacheConfig,
    fetch::{Fetcher, PieceRequest, PileSource},
    manifest::Manifest,
    order::derive,
    stats::Counters,
};

const INDEX: &str = "phdfs-index";
const DATA: &str = "phdfs-data";
/// A cache that is full or failing is tried again after this long.
const PAUSE: Duration = Duration::from_secs(2);
const MAX_LOCK_WAIT: Duration = Duration::from_secs(5);
const TRY_LOCK_EVERY: Duration = Duration::from_millis(1);
/// Cutting a piece file rewrites its index, so each cut takes at least this share of the cache.
const CUTS_PER_CACHE: u64 = 16;

/// The cache's directory, while no other process changes it. Everything here blocks.
struct LockedCache<'a> {
    dir: &'a Path,
    max_bytes: u64,
    lock: File,
}

impl Drop for LockedCache<'_> {
    fn drop(&mut self) {
        // Closing would not be enough while a forked child has the file too.
        let _ = self.lock.unlock();
    }
}

impl<'a> LockedCache<'a> {
    fn new(CacheConfig { dir, size }: &'a CacheConfig) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let (lock, start) = (File::open(dir)?, Instant::now());
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { dir, max_bytes: size.as_u64(), lock }),
                Err(TryLockError::Error(cause)) => return Err(cause),
                Err(_) if start.elapsed() > MAX_LOCK_WAIT => {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                Err(_) => thread::sleep(TRY_LOCK_EVERY),
            }
        }
    }

    fn path(&self, piece_file: u64, part: &str) -> PathBuf {
        self.dir.join(format!("{piece_file:016x}.{part}"))
    }

    /// Only its owner may read a file, as other users may have no right to the dataset.
    fn open(&self, piece_file: u64, part: &str, is_new: bool) -> io::Result<File> {
        let mut options = durable::private_file();
        options.custom_flags(rustix::fs::OFlags::NOFOLLOW.bits() as i32);
        options.read(true).write(true).create_new(is_new).open(self.path(piece_file, part))
    }

    fn remove(&self, piece_file: u64) -> io::Result<()> {
        [INDEX, DATA].into_iter().try_for_each(|part| {
            match fs::remove_file(self.path(piece_file, part)) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
                _ => Ok(()),
            }
        })
    }

    /// When a piece file was last opened or added to, and its bytes.
    fn status(&self, piece_file: u64) -> (Option<SystemTime>, u64) {
        let [index, data] =
            [INDEX, DATA].map(|part| self.path(piece_file, part).symlink_metadata().ok());
        let bytes = index.iter().chain(&data).map(fs::Metadata::len).sum();
        (data.and_then(|data| data.modified().ok()), bytes)
    }

    /// Frees `bytes` or more of a piece file, unless it is in use or another user's.
    fn cut(&self, piece_file: u64, bytes: u64) -> io::Result<()> {
        let data = match self.open(piece_file, DATA, false) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                return self.remove(piece_file);
            }
            data => data?,
        };
        data.try_lock()?;
        let index = self.open(piece_file, INDEX, false).and_then(|file| Index::open(&file, true));
        let before = data.metadata()?;
        let cut = match (index, before.len().saturating_sub(bytes)) {
            (Ok(index), end @ 1..) => {
                index.forget_from(end);
                data.set_len(end).and_then(|()| data.set_modified(before.modified()?))
            }
            _ => self.remove(piece_file),
        };
        data.unlock().and(cut)
    }

    /// Tries to make room for `wanted` bytes, and gives the room that there is.
    fn make_room(&self, wanted: u64) -> io::Result<u64> {
        let mut names = BTreeSet::new();
        for entry in fs::read_dir(self.dir)? {
            let path = entry?.path();
            let stem = path.file_stem().and_then(|stem| stem.to_str());
            let piece_file = stem.and_then(|hex| u64::from_str_radix(hex, 16).ok());
            names.extend(
                piece_file.filter(|&s| path == self.path(s, INDEX) || path == self.path(s, DATA)),
            );
        }
        let mut piece_files: Vec<_> =
            names.into_iter().map(|name| (self.status(name), name)).collect();
        piece_files.sort_unstable();
        let mut used: u64 = piece_files.iter().map(|((_, bytes), _)| bytes).sum();
        for ((_, bytes), piece_file) in piece_files {
            let excess = (used + wanted).saturating_sub(self.max_bytes);
            if excess > 0
                && self.cut(piece_file, excess.max(self.max_bytes / CUTS_PER_CACHE)).is_ok()
            {
                used = used - bytes + self.status(piece_file).1;
            }
        }
        Ok(self.max_bytes.saturating_sub(used))
    }

    /// Opens a dataset's piece file, or starts one if there is room.
    fn piece_file(&self, spec: PieceFileSpec) -> io::Result<Option<PieceFile>> {
        let PieceFileSpec { name, pieces, bytes } = spec;
        // Room for as many pieces as will fit at their mean size, and for more where that is cheap.
        let likely = self.max_bytes / (bytes / pieces.max(1) + BYTES_PER_PIECE);
        let pieces = pieces.min(likely.max(self.max_bytes / 128 / BYTES_PER_PIECE) + 1);
        if let Ok(data) = self.open(name, DATA, false) {
            data.set_modified(SystemTime::now())?;
        }
        // The cache may have been given another size since it was last used.
        self.make_room(0)?;
        let index = self.open(name, INDEX, false).and_then(|file| Index::open(&file, true));
        let index_bytes = Index::bytes_for(pieces);
        if let (Ok(mut index), Ok(data)) = (index, self.open(name, DATA, false)) {
            if index.capacity() < pieces
                && data.try_lock().is_ok()
                && self.make_room(index_bytes)? >= index_bytes
            {
                fs::remove_file(self.path(name, INDEX))?;
                let larger = Index::create(&self.open(name, INDEX, true)?, pieces)?;
                larger.adopt(&index);
                index = larger;
            }
            data.try_lock_shared()?;
            return PieceFile::new(index, data).map(Some);
        }
        self.remove(name)?;
        if index_bytes > self.max_bytes || self.make_room(index_bytes)? < index_bytes {
            return Ok(None);
        }
        let data = self.open(name, DATA, true)?;
        data.try_lock_shared()?;
        let index = Index::create(&self.open(name, INDEX, true)?, pieces);
        PieceFile::new(index.inspect_err(|_| drop(self.remove(name)))?, data).map(Some)
    }

    /// Adds those of `pieces` that fit, and says whether all did.
    fn admit(&self, piece_file: &PieceFile, mut pieces: Vec<(Piece, Bytes)>) -> io::Result<bool> {
        let mut met = HashSet::new();
        pieces.retain(|(piece, _)| met.insert((piece.pile, piece.entry)) && !piece_file.has(piece));
        // A damaged piece has its slot already.
        let (offered, mut slots) = (pieces.len(), piece_file.index.room());
        let take = |left: &mut u64, amount| left.checked_sub(amount).map(|rest| *left = rest);
        pieces
            .retain(|(p, _)| piece_file.index.offset(p).is_some() || take(&mut slots, 1).is_some());
        let sizes = pieces.iter().map(|(piece, _)| stored_len(piece));
        let mut room = self.make_room(sizes.filter(|&size| size < self.max_bytes).sum())?;
        pieces.retain(|(piece, _)| take(&mut room, stored_len(piece)).is_some());

        let parts: Vec<_> = pieces.iter().flat_map(|(p, bytes)| sealed(p, bytes.clone())).collect();
        let mut offset = piece_file.len();
        write_at(&piece_file.file, offset, &parts)?;
        for (piece, _) in &pieces {
            piece_file.index.insert(piece, offset)?;
            offset += stored_len(piece);
        }
        Ok(pieces.len() == offered)
    }
}

/// The name of a dataset's piece file, and how much it would hold if all were cached.
#[derive(Clone, Copy)]
struct PieceFileSpec {
    /// A digest of the user and the piles, so versions that have the same piles share a piece file.
    name: u64,
    pieces: u64,
    bytes: u64,
}

/// One dataset's piece file, in front of the source that has all of it.
pub(crate) struct CachedSource {
    config: CacheConfig,
    spec: PieceFileSpec,
    behind: Arc<dyn PileSource>,
    counters: Arc<Counters>,
    piece_file: Mutex<Option<PieceFile>>,
    /// Until when nothing is admitted. It is held by the one thread that is admitting.
    paused_until: Mutex<Instant>,
}

impl CachedSource {
    /// Opens the piece file at once, so that it is kept while the dataset is open. It blocks.
    pub fn open(config: CacheConfig, manifest: &Manifest, behind: &Fetcher) -> Result<Arc<Self>> {
        let user = rustix::process::geteuid().as_raw().into();
        let name = manifest.piles().iter().fold(user, |digest, pile| derive(digest, pile.0));
        let bytes = (0..manifest.len()).map(|file| manifest.stored_size(file)).sum();
        // Each piece but a file's last has a pile to itself, and other piles may have a dictionary.
        let pieces = (manifest.len() + manifest.piles().len()) as u64;
        let source = Self::new(config, PieceFileSpec { name, pieces, bytes }, behind);
        match LockedCache::new(&source.config).and_then(|cache| cache.piece_file(source.spec)) {
            Ok(piece_file) => *source.piece_file.lock() = piece_file,
            Err(cause) if is_transient(&cause) => source.warn(&cause),
            Err(cause) => {
                let hint = format!("the node cache cannot be kept there: {cause}");
                return Err(Error::local(&source.config.dir, io::Error::new(cause.kind(), hint)));
            }
        }
        Ok(source)
    }

    fn new(config: CacheConfig, spec: PieceFileSpec, behind: &Fetcher) -> Arc<Self> {
        let (counters, behind) = (behind.counters.clone(), behind.source.clone());
        let (piece_file, paused_until) = (Mutex::default(), Mutex::new(Instant::now()));
        Arc::new(Self { config, spec, behind, counters, piece_file, paused_until })
    }

    /// The same cache for a forked child, which must take none of its parent's locks.
    pub fn in_front_of(&self, behind: &Fetcher) -> Arc<Self> {
        Self::new(self.config.clone(), self.spec, behind)
    }

    fn warn(&self, cause: &io::Error) {
        tracing::warn!("the node cache in {:?} takes nothing for now: {cause}", self.config.dir);
    }

    /// The piece file with all that has been added to it, unless there is none or it was deleted.
    fn piece_file(&self) -> Option<PieceFile> {
        let mut piece_file = self.piece_file.lock();
        piece_file.take_if(|piece_file| !piece_file.refresh().unwrap_or(false));
        piece_file.clone()
    }

    fn read(&self, wants: &[PieceRequest]) -> Vec<Option<Bytes>> {
        let piece_file = self.piece_file().or_else(|| {
            self.admit(Vec::new());
            self.piece_file()
        });
        let found =
            piece_file.map_or_else(|| vec![None; wants.len()], |piece_file| piece_file.read(wants));
        self.counters.node_cache_bytes.add(found.iter().flatten().map(|b| b.len() as u64).sum());
        found
    }

    fn admit(&self, pieces: Vec<(Piece, Bytes)>) {
        let mut paused_until = self.paused_until.lock();
        if Instant::now() < *paused_until {
            return;
        }
        let has_room = LockedCache::new(&self.config).and_then(|cache| {
            if self.piece_file().is_none() {
                *self.piece_file.lock() = cache.piece_file(self.spec)?;
            }
            self.piece_file().map_or(Ok(false), |piece_file| cache.admit(&piece_file, pieces))
        });
        *paused_until = match has_room {
            Ok(true) => return,
            Ok(false) => Instant::now() + PAUSE,
            Err(cause) => {
                self.warn(&cause);
                Instant::now() + PAUSE * 30
            }
        };
    }

    async fn fetch_all(self: Arc<Self>, wants: Vec<PieceRequest>) -> Result<Vec<Result<Bytes>>> {
        let own = self.clone();
        let (found, wants) = spawn_blocking(move || (own.read(&wants), wants)).await?;
        let missing = wants.into_iter().zip(&found).filter(|(_, found)| found.is_none());
        let missing: Vec<_> = missing.map(|(want, _)| want).collect();
        if missing.is_empty() {
            return Ok(found.into_iter().flatten().map(Ok).collect());
        }
        let fetched = self.behind.clone().fetch(missing.clone()).await;
        if self.paused_until.try_lock().is_none_or(|until| *until <= Instant::now()) {
            let pieces = missing.iter().zip(&fetched).filter_map(|(want, bytes)| {
                let whole = bytes.as_ref().ok().filter(|b| b.len() == want.piece.len as usize)?;
                Some((want.piece, whole.clone()))
            });
            let pieces: Vec<_> = pieces.collect();
            // Waiting for the disk keeps what is held within the reader's budget.
            spawn_blocking(move || self.admit(pieces)).await?;
        }
        let mut fetched = fetched.into_iter();
        Ok(found.into_iter().filter_map(|found| found.map(Ok).or_else(|| fetched.next())).collect())
    }
}

/// Whether an error may go away by itself. Any other shows a bad config, and fails the job.
fn is_transient(cause: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(cause.kind(), StorageFull | QuotaExceeded | TimedOut | WouldBlock)
}

impl PileSource for CachedSource {
    fn fetch(self: Arc<Self>, wants: Vec<PieceRequest>) -> BoxFuture<'static, Vec<Result<Bytes>>> {
        let count = wants.len();
        Box::pin(async move {
            self.fetch_all(wants).await.unwrap_or_else(|error| vec![Err(error); count])
        })
    }
}
