//! Reading and writing single files on this machine. Everything here blocks.

mod scan;

use std::{
    collections::{HashMap, hash_map::Entry},
    fs::{self, File, Permissions, TryLockError},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use phdfs_common::{
    clock::Timestamp,
    content_hash::{ContentHash, ContentHasher},
    local_path,
    stored::Attributes,
};
use rustix::{
    buffer::spare_capacity,
    fs::{CWD, Mode, OFlags, openat},
    io::retry_on_intr,
};
pub(crate) use scan::{Scan, Walk, below, join_below};
use tempfile::NamedTempFile;

use crate::{Error, Result};

const DRAFT_PREFIX: &str = ".phdfs-draft-";
const DRAFT_ATTEMPTS: usize = 8;

/// The path that a caller means by `typed`. See [`local_path`].
pub(crate) fn resolve(typed: &Path) -> Result<PathBuf> {
    local_path::resolve(typed).map_err(|why| Error::invalid(format!("path {typed:?}"), why))
}

/// Makes what is written below some directories durable, with one `syncfs` for each filesystem.
/// An `fsync` of each small file would take far longer than the writing.
#[derive(Default)]
pub(crate) struct Filesystems {
    /// A directory of each, by device.
    open: HashMap<u64, (PathBuf, File)>,
}

impl Filesystems {
    /// Creates `dir` and its parents. Call it before writing there: `syncfs` reports only the write
    /// errors that happen after its descriptor was opened.
    pub fn create_dir_all(&mut self, dir: &Path) -> io::Result<()> {
        fs::create_dir_all(dir)?;
        if let Entry::Vacant(new) = self.open.entry(dir.metadata()?.dev()) {
            new.insert((dir.to_owned(), File::open(dir)?));
        }
        Ok(())
    }

    /// Returns once all that was written is on disk.
    pub fn sync(self) -> Result<()> {
        self.open.into_values().try_for_each(|(path, dir)| {
            rustix::fs::syncfs(dir).map_err(|cause| Error::local(path, cause.into()))
        })
    }
}

/// The directory that holds `path`.
pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub(crate) fn attributes(metadata: &fs::Metadata) -> Attributes {
    let nanos =
        metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec());
    Attributes { mtime: Timestamp(nanos), mode: metadata.mode() & 0o777 }
}

/// Gives an open file or directory its stored mtime and mode.
pub(crate) fn restore_attributes(file: &File, attributes: Attributes) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(attributes.mode & 0o777))?;
    file.set_modified(attributes.mtime.into())
}

/// A file under a temporary name, so that an interrupted run leaves no half file in its place.
/// It is locked, which tells it from one whose writer was killed.
pub(crate) struct TempFile {
    file: NamedTempFile,
    path: PathBuf,
}

impl TempFile {
    /// Starts the file that will be at `path`.
    pub fn new(path: PathBuf) -> io::Result<Self> {
        for _ in 0..DRAFT_ATTEMPTS {
            let file = NamedTempFile::with_prefix_in(DRAFT_PREFIX, parent(&path))?;
            // Before it is locked, another run may remove it as abandoned. On a filesystem without
            // locks that cannot happen, so other errors of the lock are ignored.
            let is_taken = matches!(file.as_file().try_lock(), Err(TryLockError::WouldBlock));
            if !is_taken && file.as_file().metadata()?.nlink() > 0 {
                return Ok(Self { file, path });
            }
        }
        Err(io::Error::other("another process keeps removing its temporary file"))
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.as_file().write_all(bytes)
    }

    /// Gives the file its name, which must be free unless `overwrite` is set.
    pub fn publish(self, attributes: Attributes, overwrite: bool) -> io::Result<()> {
        let Self { file, path } = self;
        restore_attributes(file.as_file(), attributes)?;
        if overwrite { file.persist(path) } else { file.persist_noclobber(path) }?;
        Ok(())
    }

    /// Removes from `dir` the drafts of runs that were killed, as far as it can.
    pub fn remove_abandoned(dir: &Path) {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(DRAFT_PREFIX.as_bytes())
                && entry.file_type().is_ok_and(|kind| kind.is_file())
                && let Ok(draft) = File::open(entry.path())
                && draft.try_lock_shared().is_ok()
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

/// A file being read, which fails at its end if it has changed since it was opened.
pub(crate) struct LocalFile {
    file: File,
    opened: fs::Metadata,
    unread: u64,
}

impl LocalFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::open_in(CWD, path)
    }

    /// Opens a `path` that starts from `dir`.
    pub fn open_in(dir: impl AsFd, path: &Path) -> io::Result<Self> {
        // What was a file when the tree was walked may be a pipe by now, which would never open.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = File::from(retry_on_intr(|| openat(&dir, path, flags, Mode::empty()))?);
        let opened = file.metadata()?;
        if !opened.is_file() {
            return Err(changed());
        }
        Ok(Self { file, unread: opened.len(), opened })
    }

    pub fn size(&self) -> u64 {
        self.opened.len()
    }

    pub fn attributes(&self) -> Attributes {
        attributes(&self.opened)
    }

    pub fn is_finished(&self) -> bool {
        self.unread == 0
    }

    /// The next bytes, up to `most`.
    pub fn read(&mut self, most: usize) -> io::Result<Vec<u8>> {
        let len = self.unread.min(most as u64) as usize;
        // Asking for one byte too many at the end finds a file that is longer than it claims.
        let mut bytes = Vec::with_capacity(len + usize::from(len as u64 == self.unread));
        self.append(&mut bytes, len).map(|()| bytes)
    }

    /// Adds the rest of the file to `bytes`.
    pub fn read_rest(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        bytes.reserve(self.unread as usize + 1);
        self.append(bytes, self.unread as usize)
    }

    /// Reads into all the spare room of `bytes`, and expects `len` bytes to come.
    fn append(&mut self, bytes: &mut Vec<u8>, len: usize) -> io::Result<()> {
        let end = bytes.len() + len;
        self.unread -= len as u64;
        // One system call as a rule, where `read_to_end` would make several.
        while retry_on_intr(|| rustix::io::read(&self.file, spare_capacity(bytes)))? > 0
            && bytes.len() < end
        {}
        let stamp =
            |m: &fs::Metadata| (m.len(), m.mtime(), m.mtime_nsec(), m.ctime(), m.ctime_nsec());
        let has_changed = bytes.len() != end
            || (self.is_finished() && stamp(&self.file.metadata()?) != stamp(&self.opened));
        if has_changed { Err(changed()) } else { Ok(()) }
    }

    /// The hash of the file at `path`.
    pub fn hash(path: &Path) -> io::Result<ContentHash> {
        let (mut source, mut hasher) = (Self::open(path)?, ContentHasher::default());
        while !source.is_finished() {
            hasher.update(&source.read(1 << 20)?);
        }
        Ok(hasher.finish())
    }
}

fn changed() -> io::Error {
    io::Error::other("it changed while it was being read")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_draft_whose_writer_is_gone_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let [live, dead] =
            ["live", "dead"].map(|name| TempFile::new(dir.path().join(name)).unwrap());
        drop(dead.file.keep().unwrap());
        TempFile::remove_abandoned(dir.path());
        live.publish(Attributes { mtime: Timestamp(0), mode: 0o644 }, false).unwrap();
        assert!(dir.path().read_dir().unwrap().map(|file| file.unwrap().file_name()).eq(["live"]));
    }

    #[test]
    fn a_file_that_grows_shrinks_or_is_rewritten_while_read_is_an_error() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        for new_contents in ["abcdefgh", "abc", "ABCDEF"] {
            let old = Attributes { mtime: Timestamp(0), mode: 0o644 };
            let mut draft = TempFile::new(path.clone()).unwrap();
            draft.write(b"abcdef").unwrap();
            draft.publish(old, true).unwrap();
            let mut source = LocalFile::open(&path).unwrap();
            assert_eq!(source.read(2).unwrap(), b"ab");
            fs::write(&path, new_contents).unwrap();
            assert_eq!(source.read(100).unwrap_err().to_string(), changed().to_string());
        }
    }
}
