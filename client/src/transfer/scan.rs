//! Walking a local tree, through symlinks. Everything here blocks.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use phdfs_common::{
    limits::MAX_FILE_BYTES,
    path::InnerPath,
    wire::{Attributes, Refusal},
};

use super::{Progress, local::attributes};
use crate::Error;

/// What was found below `source`, with the paths it will have below the dataset.
pub(super) struct Scan {
    source: PathBuf,
    /// The path that `source` itself will have.
    target: InnerPath,
    /// Each with its size.
    pub files: Vec<(InnerPath, u64)>,
    /// Each before those inside it.
    pub dirs: Vec<(InnerPath, Attributes)>,
    pub failures: Vec<Error>,
}

/// A directory that is still to be read, and the device and inode of each one down to it.
type Pending = (InnerPath, Attributes, Vec<(u64, u64)>);

impl Scan {
    /// Walks `source`, a directory or a file.
    pub fn new(source: PathBuf, target: InnerPath, progress: &Progress) -> Self {
        let (files, dirs, failures) = Default::default();
        let mut scan = Self { source, target: target.clone(), files, dirs, failures };
        let mut pending = Vec::new();
        let root = fs::metadata(&scan.source);
        if let Err(cause) =
            root.and_then(|root| scan.note(target, &root, &[], &mut pending, progress))
        {
            scan.failures.push(Error::local(&scan.source, cause));
        }
        while let Some(dir) = pending.pop() {
            let path = scan.local_path(&dir.0);
            if let Err(cause) = scan.read_dir(&path, dir, &mut pending, progress) {
                scan.failures.push(Error::local(path, cause));
            }
        }
        scan
    }

    /// Where the file or directory that will be at `path` is now.
    pub fn local_path(&self, path: &InnerPath) -> PathBuf {
        match path.as_str()[self.target.as_str().len()..].trim_start_matches('/') {
            "" => self.source.clone(),
            below => self.source.join(below),
        }
    }

    fn read_dir(
        &mut self,
        local: &Path,
        (dir, attributes, ancestors): Pending,
        pending: &mut Vec<Pending>,
        progress: &Progress,
    ) -> io::Result<()> {
        let entries = fs::read_dir(local)?;
        self.dirs.push((dir.clone(), attributes));
        for entry in entries {
            let entry = entry?;
            let noted = (|| {
                let name = entry.file_name().into_string();
                let name = name.map_err(|_| io::Error::other("its name is not UTF-8"))?;
                let path = dir.join(&name).map_err(io::Error::other)?;
                self.note(path, &follow(&entry)?, &ancestors, pending, progress)
            })();
            if let Err(cause) = noted {
                self.failures.push(Error::local(entry.path(), cause));
            }
        }
        Ok(())
    }

    fn note(
        &mut self,
        path: InnerPath,
        metadata: &fs::Metadata,
        ancestors: &[(u64, u64)],
        pending: &mut Vec<Pending>,
        progress: &Progress,
    ) -> io::Result<()> {
        if metadata.is_file() {
            Refusal::check_range(
                "a file's size",
                metadata.len() as usize,
                0..=MAX_FILE_BYTES as usize,
            )
            .map_err(io::Error::other)?;
            progress.found(1, metadata.len());
            self.files.push((path, metadata.len()));
        } else if metadata.is_dir() {
            let identity = (metadata.dev(), metadata.ino());
            if ancestors.contains(&identity) {
                return Err(io::Error::other(
                    "it is a link loop, back to a directory that holds it",
                ));
            }
            pending.push((path, attributes(metadata), [ancestors, &[identity]].concat()));
        } else {
            return Err(io::Error::other("it is a device, pipe or socket, not a regular file"));
        }
        Ok(())
    }
}

fn follow(entry: &fs::DirEntry) -> io::Result<fs::Metadata> {
    if !entry.file_type()?.is_symlink() {
        return entry.metadata();
    }
    fs::metadata(entry.path()).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => io::Error::other("it is a dangling link"),
        _ => io::Error::other(format!("the link cannot be followed: {cause}")),
    })
}
