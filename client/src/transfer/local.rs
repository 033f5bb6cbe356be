//! Reading and writing single files on this machine. Everything here blocks.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::Path,
};

use phdfs_common::{checksum::Crc32c, clock::Timestamp, wire::Attributes};
use rustix::fs::OFlags;

pub(super) fn attributes(metadata: &fs::Metadata) -> Attributes {
    let nanos =
        metadata.mtime().saturating_mul(1_000_000_000).saturating_add(metadata.mtime_nsec());
    Attributes { mtime: Timestamp(nanos), mode: metadata.mode() & 0o777 }
}

/// Gives an open file or directory its stored mtime and mode.
pub(crate) fn restore_attributes(file: &File, attributes: Attributes) -> io::Result<()> {
    file.set_permissions(Permissions::from_mode(attributes.mode & 0o777))?;
    file.set_modified(attributes.mtime.into())
}

/// Writes a file that must not exist yet, and leaves none behind if that fails.
pub(crate) fn write_new(path: &Path, contents: &[u8], attributes: Attributes) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    (file.write_all(contents).and_then(|()| restore_attributes(&file, attributes)))
        .inspect_err(|_| drop(fs::remove_file(path)))
}

/// A file being read, which fails at its end if it has changed since it was opened.
pub(super) struct Source {
    file: File,
    opened: fs::Metadata,
    unread: u64,
}

impl Source {
    pub fn open(path: &Path) -> io::Result<Self> {
        // What was a file when the tree was walked may be a pipe by now, which would never open.
        let nonblocking = OFlags::NONBLOCK.bits() as i32;
        let file = File::options().read(true).custom_flags(nonblocking).open(path)?;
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
        self.unread -= len as u64;
        // Asking for one byte too many at the end finds a file that is longer than it claims.
        let mut bytes = Vec::with_capacity(len + 1);
        let limit = len as u64 + u64::from(self.is_finished());
        (&self.file).take(limit).read_to_end(&mut bytes)?;
        let stamp =
            |m: &fs::Metadata| (m.len(), m.mtime(), m.mtime_nsec(), m.ctime(), m.ctime_nsec());
        let has_changed = bytes.len() != len
            || (self.is_finished() && stamp(&self.file.metadata()?) != stamp(&self.opened));
        if has_changed { Err(changed()) } else { Ok(bytes) }
    }

    /// The checksum of the rest of the file.
    pub fn crc(mut self) -> io::Result<u32> {
        let mut crc = Crc32c::default();
        while !self.is_finished() {
            crc.update(&self.read(1 << 20)?);
        }
        Ok(crc.value())
    }
}

fn changed() -> io::Error {
    io::Error::other("it changed while it was being read")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_grows_shrinks_or_is_rewritten_while_read_is_an_error() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        for new_contents in ["abcdefgh", "abc", "ABCDEF"] {
            let old = Attributes { mtime: Timestamp(0), mode: 0o644 };
            let _ = fs::remove_file(&path);
            write_new(&path, b"abcdef", old).unwrap();
            let mut source = Source::open(&path).unwrap();
            assert_eq!(source.read(2).unwrap(), b"ab");
            fs::write(&path, new_contents).unwrap();
            assert_eq!(source.read(100).unwrap_err().to_string(), changed().to_string());
        }
    }
}
