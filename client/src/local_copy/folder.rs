//! The directory of a staged copy.
//!
//! ```text
//! phdfs.json      the label: what this is a copy of, and whether it is complete
//! phdfs.manifest  the dataset's manifest, whole also in a partition
//! phdfs.index     with the next, the piece file
//! phdfs.data
//! phdfs.lock      held by the one process that writes
//! phdfs.draft     a table or the label, until it is renamed
//! phdfs.packing   the same for the data of a pack
//! ```
//!
//! Only their owner may read these, since other users may have no right to the dataset.
//!
//! Nothing else in the directory is touched. The label says "complete" only once the rest is on
//! disk, and stops saying so before the copy is replaced. Files are replaced by unlinking them, so
//! a reader keeps the copy that it opened. Its shared lock on the data only tells a writer that
//! unlinking will free no space.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use bytesize::ByteSize;
use futures::future::BoxFuture;
use phdfs_common::{
    config, durable,
    path::{InnerPath, StorePath},
    stored::{Piece, Version},
};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{Partition, Staged, index::Index, piece_file::PieceFile};
use crate::{
    Error, Result,
    error::Detail,
    fetch::{PieceRequest, PileSource},
    local_files::resolve,
    manifest::Manifest,
};

const FORMAT: u64 = 1;
const LABEL: &str = "phdfs.json";
const MANIFEST: &str = "phdfs.manifest";
const INDEX: &str = "phdfs.index";
const DATA: &str = "phdfs.data";
const LOCK: &str = "phdfs.lock";
const DRAFT: &str = "phdfs.draft";
const DATA_DRAFT: &str = "phdfs.packing";

const TRY_LOCK_EVERY: Duration = Duration::from_millis(50);
/// How long a writer may write nothing before those who wait for it give up.
const MAX_STALL: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Label {
    format: u64,
    pub is_complete: bool,
    /// The store path that was staged, or one made up for what was packed.
    pub path: String,
    pub version: Version,
    pub partition: Option<Partition>,
    /// Those that are in this piece file.
    pub files: u64,
    pub data_bytes: u64,
    manifest_digest: u64,
    /// Of what was packed, if that can be told without reading it.
    pub source_digest: Option<u64>,
    /// The files that could not be packed.
    pub failures: u64,
}

impl Label {
    pub fn new(path: String, version: Version, manifest: &Manifest, data_bytes: u64) -> Self {
        Self {
            format: FORMAT,
            is_complete: false,
            path,
            version,
            partition: None,
            files: manifest.len() as u64,
            data_bytes,
            manifest_digest: manifest.root().layout(),
            source_digest: None,
            failures: 0,
        }
    }

    fn read(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(LABEL);
        let text = match config::read_small_file(&path) {
            Err(cause) if is_absent(&cause) => return Ok(None),
            Err(cause) if cause.raw_os_error().is_none() => return Err(damaged(&path, cause)),
            text => text.map_err(|cause| Error::local(&path, cause))?,
        };
        let damaged = |cause| damaged(&path, cause);
        let label: serde_json::Value = serde_json::from_str(&text).map_err(damaged)?;
        if let Some(other) = label["format"].as_u64().filter(|&format| format != FORMAT) {
            let why = format!("it has format {other}, and this build of phdfs reads {FORMAT}");
            return Err(Error::invalid(format!("staged copy {dir:?}"), why));
        }
        serde_json::from_value(label).map(Some).map_err(damaged)
    }

    /// Whether the two are of one directory and partition, in whatever version or snapshot.
    pub fn has_same_subject(&self, other: &Self) -> bool {
        let subject = |label: &Self| {
            let path = label.path.parse::<StorePath>().ok();
            (path.map(|path| (path.tree.dataset, path.inner)), label.partition.clone())
        };
        subject(self) == subject(other)
    }

    /// Whether the two have the same manifest and piece file. Fields matter only for a partition.
    pub fn has_same_contents(&self, other: &Self) -> bool {
        let has_same_fields = self.version.schema.fields == other.version.schema.fields;
        (self.manifest_digest, self.data_bytes) == (other.manifest_digest, other.data_bytes)
            && self.has_same_subject(other)
            && (has_same_fields || self.partition.is_none())
    }

    /// What to tell those who use a copy that lacks files.
    pub fn shortfall(&self) -> Option<String> {
        let Self { failures, files, .. } = self;
        (*failures > 0).then(|| {
            format!("it has {files} files, and lacks {failures} that `phdfs pack` could not read")
        })
    }

    /// The outcome for a caller that found this copy already made.
    pub fn found(&self) -> Staged {
        let report = crate::Report { already_there: self.files, ..Default::default() };
        Staged { version: self.version.number, report }
    }
}

fn is_absent(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

fn damaged(path: &Path, why: impl ToString) -> Error {
    Detail::Staged { path: path.to_owned(), why: why.to_string() }.into()
}

/// A complete copy, open for reading. Everything here blocks.
pub(crate) struct StagedCopy {
    pub label: Label,
    pub manifest: Manifest,
    pub source: Arc<dyn PileSource>,
}

impl StagedCopy {
    /// Opens the copy that `path` names or lies in, and gives the rest of `path`.
    pub fn find(path: &Path) -> Result<(Self, InnerPath)> {
        let path =
            std::path::absolute(resolve(path)?).map_err(|cause| Error::local(path, cause))?;
        // A directory that really exists is not one of a copy's own.
        let dir = path.ancestors().find(|dir| dir.exists()).unwrap_or(&path);
        let label = Label::read(dir)?.ok_or_else(|| Detail::NotStaged(path.clone()))?;
        let below = path.strip_prefix(dir).unwrap_or(&path).to_string_lossy().into_owned();
        Ok((Self::open(dir, label)?, below.try_into()?))
    }

    /// Fails if `dir` is a copy, whose own four files nobody means to store or pack.
    pub fn refuse_as_folder(dir: &Path) -> Result<()> {
        if !(dir.join(LABEL).is_file() && dir.join(DATA).is_file()) {
            return Ok(());
        }
        let why = "it is a staged copy, and not a folder of files; `phdfs mount file://DIR` shows \
                   its files as a folder, and `phdfs stage file://DIR` copies it";
        Err(Error::invalid(format!("source {dir:?}"), why))
    }

    fn open(dir: &Path, label: Label) -> Result<Self> {
        if !label.is_complete {
            let why = "it is not complete; run `phdfs stage` again to finish it or wait for it";
            return Err(Error::invalid(format!("staged copy {dir:?}"), why));
        }
        fn part<T>(path: PathBuf, open: impl FnOnce(File) -> io::Result<T>) -> Result<T> {
            File::open(&path).and_then(open).map_err(|cause| match cause.raw_os_error() {
                Some(_) if !is_absent(&cause) => Error::local(path, cause),
                _ => damaged(&path, cause),
            })
        }
        let (manifest, digest) = part(dir.join(MANIFEST), |file| Manifest::open(&file))?;
        let index = part(dir.join(INDEX), |file| Index::open(&file, false))?;
        let piece_file = part(dir.join(DATA), |file| {
            // Not every filesystem has locks, and reading needs none.
            let _ = file.try_lock_shared();
            PieceFile::new(index, file)
        })?;
        if Label::read(dir)?.as_ref() != Some(&label) {
            let why = "it was replaced while it was being opened";
            return Err(Error::invalid(format!("staged copy {dir:?}"), why));
        }
        if digest != label.manifest_digest {
            return Err(damaged(&dir.join(MANIFEST), "it belongs to another copy"));
        }
        if piece_file.len() != label.data_bytes {
            let why = format!("it has {} of its {} bytes", piece_file.len(), label.data_bytes);
            return Err(damaged(&dir.join(DATA), why));
        }
        let (path, partition) = (dir.join(DATA), label.partition.clone());
        Ok(Self { label, manifest, source: Arc::new(StagedSource { piece_file, path, partition }) })
    }
}

struct StagedSource {
    piece_file: PieceFile,
    path: PathBuf,
    partition: Option<Partition>,
}

impl StagedSource {
    fn failure(&self, piece: &Piece) -> Error {
        match self.partition.as_ref().filter(|_| self.piece_file.index.offset(piece).is_none()) {
            Some(partition) => Detail::OtherNode(partition.to_string()).into(),
            None => damaged(&self.path, "the bytes there do not match their checksum"),
        }
    }
}

impl PileSource for StagedSource {
    fn fetch(self: Arc<Self>, wants: Vec<PieceRequest>) -> BoxFuture<'static, Vec<Result<Bytes>>> {
        let count = wants.len();
        let read = move || {
            let found = self.piece_file.read(&wants).into_iter().zip(&wants);
            found.map(|(bytes, want)| bytes.ok_or_else(|| self.failure(&want.piece))).collect()
        };
        Box::pin(async move {
            spawn_blocking(read).await.unwrap_or_else(|stop| vec![Err(stop.into()); count])
        })
    }
}

/// The right to write a copy's directory. All but [`Folder::claim`] blocks.
pub(crate) struct Folder {
    pub dir: PathBuf,
    /// Another process wrote the label while this one waited for it.
    pub is_label_fresh: bool,
    lock: File,
}

impl Folder {
    /// Creates the directory, and waits until no other process is writing it.
    pub async fn claim(dir: &Path) -> Result<Self> {
        let own = dir.to_owned();
        let lock = spawn_blocking(move || {
            durable::create_dir_all(&own)?;
            durable::private_file().append(true).create(true).open(own.join(LOCK))
        });
        let lock = lock.await?.map_err(|cause| Error::local(dir, cause))?;
        let status = async |name| tokio::fs::metadata(dir.join(name)).await.ok();
        let label = async || status(LABEL).await.map(|l| (l.ino(), l.ctime(), l.ctime_nsec()));
        let (label_before, mut seen, mut since) = (label().await, None, Instant::now());
        loop {
            match lock.try_lock() {
                Ok(()) => {
                    let is_label_fresh = label().await != label_before;
                    return Ok(Self { dir: dir.to_owned(), is_label_fresh, lock });
                }
                Err(TryLockError::Error(cause)) => {
                    let why = format!(
                        "it cannot be locked ({cause}); write the copy on another filesystem, and move it here"
                    );
                    return Err(Error::local(dir.join(LOCK), io::Error::new(cause.kind(), why)));
                }
                Err(TryLockError::WouldBlock) => tokio::time::sleep(TRY_LOCK_EVERY).await,
            }
            if seen.is_none() {
                tracing::warn!("waiting for another phdfs process that is writing {dir:?}");
            }
            let sizes =
                Some([status(DATA).await, status(DATA_DRAFT).await].map(|f| Some(f?.len())));
            if std::mem::replace(&mut seen, sizes) != sizes {
                since = Instant::now();
            } else if since.elapsed() > MAX_STALL {
                let why = "another phdfs process holds it, and has written nothing for an hour";
                return Err(Error::local(dir.join(LOCK), io::Error::other(why)));
            }
        }
    }

    /// The label, if there is a copy. What has no readable one is an error, unless it is to be
    /// overwritten.
    pub fn label(&self, overwrite: bool) -> Result<Option<Label>> {
        match Label::read(&self.dir) {
            Err(_) if overwrite => Ok(None),
            Ok(None) if !overwrite && self.dir.join(DATA).exists() => {
                let what = format!("a {DATA} with no {LABEL}");
                Err(Detail::Occupied { dir: self.dir.clone(), what }.into())
            }
            label => label,
        }
    }

    /// The copy, if it opens. Its data is not read.
    pub fn copy(&self, label: &Label) -> Option<StagedCopy> {
        StagedCopy::open(&self.dir, label.clone()).ok()
    }

    /// `new` with the digest of `found`, if the two differ only in the format of their manifests.
    pub fn as_named_in(&self, found: &Label, new: &Label) -> Option<Label> {
        let renamed = Label { manifest_digest: found.manifest_digest, ..new.clone() };
        (renamed != *new && found.has_same_contents(&renamed)).then_some(())?;
        let (manifest, digest) = Manifest::open(&File::open(self.dir.join(MANIFEST)).ok()?).ok()?;
        let digests = (digest, manifest.root().layout());
        (digests == (found.manifest_digest, new.manifest_digest)).then_some(renamed)
    }

    /// The error for a copy of something else.
    pub fn occupied(&self, by: &Label) -> Error {
        let mut what = match by.version.stamp {
            0 => "other packed files".to_owned(),
            _ => format!("version {} of {}", by.version.number, by.path),
        };
        if let Some(partition) = &by.partition {
            what += &format!(" ({partition})");
        }
        Detail::Occupied { dir: self.dir.clone(), what }.into()
    }

    pub fn failed(&self, cause: io::Error) -> Error {
        Error::local(&self.dir, cause)
    }

    /// Whether removing the data would free its space.
    pub fn is_unread(&self) -> bool {
        File::options().append(true).open(self.dir.join(DATA)).is_ok_and(|d| d.try_lock().is_ok())
    }

    /// Fails unless the disk can take `bytes`. With `reuses_data`, the data's space counts as free.
    pub fn check_space(&self, bytes: u64, reuses_data: bool) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.dir).map_err(|cause| self.failed(cause.into()))?;
        let taken = |name| fs::metadata(self.dir.join(name)).map_or(0, |file| file.blocks() * 512);
        let ours = taken(DATA_DRAFT) + if reuses_data { taken(DATA) } else { 0 };
        let (needed, free) = (bytes.saturating_sub(ours), disk.f_bavail * disk.f_frsize);
        // Some filesystems have no size to tell.
        if needed > free && disk.f_blocks > 0 {
            let (needed, free) = (ByteSize(needed), ByteSize(free));
            let why = format!("the copy needs {needed}, and its disk has {free} of free space");
            return Err(self.failed(io::Error::new(io::ErrorKind::StorageFull, why)));
        }
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.dir.join(name)) {
            Err(cause) if !is_absent(&cause) => Err(cause),
            _ => Ok(()),
        }
    }

    /// Removes the copy that is there, in favour of the one that `label` describes.
    pub fn start_over(&self, label: &Label) -> io::Result<()> {
        self.write_label(&Label { is_complete: false, ..label.clone() })?;
        [MANIFEST, INDEX, DATA].into_iter().try_for_each(|name| self.remove(name))
    }

    fn create(&self, name: &str) -> io::Result<File> {
        self.remove(name)?;
        durable::private_file().read(true).write(true).create_new(true).open(self.dir.join(name))
    }

    /// A new, empty file for [`Folder::publish_data`].
    pub fn draft_data(&self) -> io::Result<File> {
        self.create(DATA_DRAFT)
    }

    fn publish(&self, draft: &File, name: &str) -> io::Result<()> {
        durable::publish(draft, &self.dir.join(DRAFT), &self.dir.join(name))
    }

    fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let mut draft = self.create(DRAFT)?;
        draft.write_all(contents)?;
        self.publish(&draft, name)
    }

    pub fn write_label(&self, label: &Label) -> io::Result<()> {
        self.write(LABEL, &serde_json::to_vec(label)?)
    }

    pub fn publish_data(&self, draft: &File) -> io::Result<()> {
        durable::publish(draft, &self.dir.join(DATA_DRAFT), &self.dir.join(DATA))
    }

    /// Writes the manifest if there is a new one, and the index of `count` pieces at their offsets.
    pub(crate) fn write_tables(
        &self,
        manifest: Option<&Manifest>,
        count: u64,
        pieces: impl Iterator<Item = (Piece, u64)>,
    ) -> io::Result<Index> {
        if let Some(manifest) = manifest {
            let mut draft = self.create(DRAFT)?;
            manifest.stored().write_whole(&mut draft)?;
            self.publish(&draft, MANIFEST)?;
        }
        let draft = self.create(DRAFT)?;
        let index = Index::create(&draft, count)?;
        let mut filled = pieces.filter(|(piece, _)| piece.len > 0);
        filled.try_for_each(|(piece, offset)| index.insert(&piece, offset))?;
        self.publish(&draft, INDEX)?;
        Ok(index)
    }

    /// The data file as it is, or a new one.
    pub(crate) fn open_data(&self) -> io::Result<File> {
        let path = self.dir.join(DATA);
        durable::private_file().read(true).write(true).create(true).truncate(false).open(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = [DRAFT, DATA_DRAFT].map(|name| self.remove(name));
        // Closing would not be enough while a forked child has the file too.
        let _ = self.lock.unlock();
    }
}
