//! Walking a local tree, through symlinks. Everything here blocks.

use std::{
    collections::HashSet,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use phdfs_common::{
    limits::MAX_FILE_BYTES,
    path::{InnerPath, split_name},
    wire::{Attributes, Refusal},
};

use super::attributes;
use crate::{Error, Filter, Progress};

/// What was found below `source`, with the paths it will have below the dataset.
pub(crate) struct Scan {
    source: PathBuf,
    /// The path that `source` itself will have.
    target: InnerPath,
    filter: Filter,
    progress: Progress,
    /// Each with its size.
    pub files: Vec<(InnerPath, u64)>,
    /// Each before those inside it.
    pub dirs: Vec<(InnerPath, Attributes)>,
    pub excluded: u64,
    pub failures: Vec<Error>,
}

/// A directory that is still to be read, and the device and inode of each one down to it.
type Pending = (InnerPath, Attributes, Vec<(u64, u64)>);

impl Scan {
    /// Walks `source`, a directory or a file.
    pub fn new(source: PathBuf, target: InnerPath, filter: Filter, progress: Progress) -> Self {
        let (files, dirs, excluded, failures) = Default::default();
        let mut scan = Self { source, target, filter, progress, files, dirs, excluded, failures };
        let mut pending = Vec::new();
        if let Err(cause) = scan.note_source(&mut pending) {
            scan.failures.push(Error::local(&scan.source, cause));
        }
        while let Some(dir) = pending.pop() {
            let path = scan.local_path(&dir.0);
            if let Err(cause) = scan.read_dir(&path, dir, &mut pending) {
                scan.failures.push(Error::local(path, cause));
            }
        }
        if scan.filter.has_includes() {
            scan.drop_unwanted_dirs();
        }
        scan
    }

    /// Where the file or directory that will be at `path` is now.
    pub fn local_path(&self, path: &InnerPath) -> PathBuf {
        match below(&self.target, path.as_str()) {
            "" => self.source.clone(),
            below => self.source.join(below),
        }
    }

    fn note_source(&mut self, pending: &mut Vec<Pending>) -> io::Result<()> {
        let metadata = fs::metadata(&self.source)?;
        let name = self.source.file_name().unwrap_or_default().to_string_lossy();
        if !metadata.is_dir() && !self.filter.accepts(&name) {
            self.excluded += 1;
            return Ok(());
        }
        self.note(self.target.clone(), &metadata, &[], pending)
    }

    fn read_dir(
        &mut self,
        local: &Path,
        (dir, attributes, ancestors): Pending,
        pending: &mut Vec<Pending>,
    ) -> io::Result<()> {
        let entries = fs::read_dir(local)?;
        self.dirs.push((dir.clone(), attributes));
        let parent = below(&self.target, dir.as_str());
        for entry in entries {
            let entry = entry?;
            let (name, metadata) = (entry.file_name(), follow(&entry));
            let relative = Path::new(parent).join(&name);
            let is_excluded = match &metadata {
                Ok(dir) if dir.is_dir() => self.filter.excludes_dir(&relative.to_string_lossy()),
                _ => !self.filter.accepts(&relative.to_string_lossy()),
            };
            if is_excluded {
                self.excluded += 1;
                continue;
            }
            let noted = (|| {
                let name =
                    name.to_str().ok_or_else(|| io::Error::other("its name is not UTF-8"))?;
                let path = dir.join(name).map_err(io::Error::other)?;
                self.note(path, &metadata?, &ancestors, pending)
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
    ) -> io::Result<()> {
        if metadata.is_file() {
            check_size(metadata.len())?;
            self.progress.found(1, metadata.len());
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

    /// Keeps the directories that were asked for, and those on the way to something that was.
    fn drop_unwanted_dirs(&mut self) {
        let parents = self.files.iter().map(|(path, _)| split_name(path.as_str()).0);
        let mut needed: HashSet<&str> = parents.chain([self.target.as_str()]).collect();
        let found = std::mem::take(&mut self.dirs);
        for dir in found.iter().rev() {
            let path = dir.0.as_str();
            if needed.contains(path) || self.filter.accepts_dir(below(&self.target, path)) {
                needed.insert(split_name(path).0);
                self.dirs.push(dir.clone());
            }
        }
        self.dirs.reverse();
    }
}

/// The rest of `path`, which is `top` or lies below it.
pub(crate) fn below<'a>(top: &InnerPath, path: &'a str) -> &'a str {
    path[top.as_str().len()..].trim_start_matches('/')
}

fn check_size(size: u64) -> io::Result<()> {
    Refusal::check_range("a file's size", size as usize, 0..=MAX_FILE_BYTES as usize)
        .map_err(io::Error::other)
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
