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
    stored::Attributes,
    wire::Refusal,
};

use rustix::fs::{Mode, OFlags};

use super::attributes;
use crate::{Error, Filter, Progress, paths::natural_order};

/// What a round of a [`Walk`] has found, with the paths it will have below the dataset.
#[derive(Default)]
pub(crate) struct Scan {
    source: PathBuf,
    /// The path that `source` itself will have.
    target: InnerPath,
    /// Each with its size.
    pub files: Vec<(InnerPath, u64)>,
    /// Those of `files`, as the walk found them.
    pub file_attributes: Vec<Attributes>,
    /// Each before those inside it.
    pub dirs: Vec<(InnerPath, Attributes)>,
    pub excluded: u64,
    pub failures: Vec<Error>,
}

impl Scan {
    /// Walks all of `source` in one round, with paths that start from it.
    pub fn whole(source: PathBuf, filter: Filter, progress: Progress) -> Self {
        Walk::start(source, InnerPath::default(), filter, progress).next_round(usize::MAX)
    }

    /// Some files that an earlier walk has found.
    pub fn of(source: PathBuf, target: InnerPath, files: Vec<(InnerPath, u64)>) -> Self {
        Self { source, target, files, ..Self::default() }
    }

    /// Where the file or directory that will be at `path` is now.
    pub fn local_path(&self, path: &InnerPath) -> PathBuf {
        join_below(&self.source, &self.target, path.as_str())
    }

    /// The folder in which that file has the same name. A source that is itself a file has none.
    pub fn open_parent(&self, path: &InnerPath) -> Option<fs::File> {
        let (local, flags) = (self.local_path(path), OFlags::PATH | OFlags::CLOEXEC);
        let parent = local.parent().filter(|_| *path != self.target)?;
        rustix::fs::open(parent, flags, Mode::empty()).ok().map(Into::into)
    }
}

struct UnreadDir {
    dir: InnerPath,
    attributes: Attributes,
    /// The device and inode of each directory down to it.
    ancestors: Vec<(u64, u64)>,
}

/// Reads directories in the natural order of their paths, which is the order they are packed in.
pub(crate) struct Walk {
    filter: Filter,
    progress: Progress,
    follows_links: bool,
    /// In reverse natural order, so the last is read next.
    pending: Vec<UnreadDir>,
    found: Scan,
}

impl Walk {
    /// A walk of `source`, a directory or a file, that will have the path `target`.
    pub fn start(source: PathBuf, target: InnerPath, filter: Filter, progress: Progress) -> Self {
        let found = Scan { source, target, ..Scan::default() };
        let mut walk = Self { filter, progress, follows_links: true, pending: Vec::new(), found };
        if let Err(cause) = walk.note_source() {
            walk.found.failures.push(Error::local(&walk.found.source, cause));
        }
        walk
    }

    /// If it does not, a link below the source counts as a file of a size that no file has.
    pub fn following_links(self, follows_links: bool) -> Self {
        Self { follows_links, ..self }
    }

    pub fn is_finished(&self) -> bool {
        self.pending.is_empty()
    }

    /// Reads whole directories until it has found more than `files` files and directories. With a
    /// filter that includes only some, it reads all, to know which directories lead to those.
    pub fn next_round(&mut self, files: usize) -> Scan {
        let most = if self.filter.has_includes() { usize::MAX } else { files };
        while self.found.files.len() + self.found.dirs.len() <= most
            && let Some(next) = self.pending.pop()
        {
            let (path, first_child) = (self.found.local_path(&next.dir), self.pending.len());
            if let Err(cause) = self.read_dir(&path, next) {
                self.found.failures.push(Error::local(path, cause));
            }
            // Sorted first, each child belongs at or near the end, so inserting it is cheap.
            let order =
                |a: &UnreadDir, b: &UnreadDir| natural_order(b.dir.as_str(), a.dir.as_str());
            let mut children = self.pending.split_off(first_child);
            children.sort_by(order);
            for child in children {
                let at = self.pending.partition_point(|other| order(other, &child).is_lt());
                self.pending.insert(at, child);
            }
        }
        if self.filter.has_includes() {
            self.drop_unwanted_dirs();
        }
        let (source, target) = (self.found.source.clone(), self.found.target.clone());
        std::mem::replace(&mut self.found, Scan { source, target, ..Scan::default() })
    }

    fn note_source(&mut self) -> io::Result<()> {
        let metadata = fs::metadata(&self.found.source)?;
        let name = self.found.source.file_name().unwrap_or_default().to_string_lossy();
        if !metadata.is_dir() && !self.filter.accepts(&name) {
            self.found.excluded += 1;
            return Ok(());
        }
        self.note(self.found.target.clone(), &metadata, &[])
    }

    fn read_dir(&mut self, local: &Path, unread: UnreadDir) -> io::Result<()> {
        let UnreadDir { dir, attributes, ancestors } = unread;
        let entries = fs::read_dir(local)?;
        self.found.dirs.push((dir.clone(), attributes));
        let parent = below(&self.found.target, dir.as_str());
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name();
            let metadata = if self.follows_links { follow(&entry) } else { entry.metadata() };
            let relative = Path::new(parent).join(&name);
            let is_excluded = match &metadata {
                Ok(dir) if dir.is_dir() => self.filter.excludes_dir(&relative.to_string_lossy()),
                _ => !self.filter.accepts(&relative.to_string_lossy()),
            };
            if is_excluded {
                self.found.excluded += 1;
                continue;
            }
            let name = name.to_str().ok_or_else(|| io::Error::other("its name is not UTF-8"));
            let path = name.and_then(|name| dir.join(name).map_err(io::Error::other));
            let noted = path.and_then(|path| self.note(path, &metadata?, &ancestors));
            if let Err(cause) = noted {
                self.found.failures.push(Error::local(entry.path(), cause));
            }
        }
        Ok(())
    }

    fn note(
        &mut self,
        path: InnerPath,
        metadata: &fs::Metadata,
        ancestors: &[(u64, u64)],
    ) -> io::Result<()> {
        if metadata.is_file() {
            let sizes = 0..=MAX_FILE_BYTES as usize;
            Refusal::check_range("a file's size", metadata.len() as usize, sizes)
                .map_err(io::Error::other)?;
            self.progress.found(1, metadata.len());
            self.found.files.push((path, metadata.len()));
            self.found.file_attributes.push(attributes(metadata));
        } else if metadata.is_symlink() {
            self.found.files.push((path, u64::MAX));
            self.found.file_attributes.push(attributes(metadata));
        } else if metadata.is_dir() {
            let identity = (metadata.dev(), metadata.ino());
            if ancestors.contains(&identity) {
                return Err(io::Error::other(
                    "it is a link loop, back to a directory that holds it",
                ));
            }
            let (attributes, ancestors) = (attributes(metadata), [ancestors, &[identity]].concat());
            self.pending.push(UnreadDir { dir: path, attributes, ancestors });
        } else {
            return Err(io::Error::other("it is a device, pipe or socket, not a regular file"));
        }
        Ok(())
    }

    /// Keeps the directories that were asked for, and those on the way to something that was.
    fn drop_unwanted_dirs(&mut self) {
        let parents = self.found.files.iter().map(|(path, _)| split_name(path.as_str()).0);
        let mut needed: HashSet<&str> = parents.chain([self.found.target.as_str()]).collect();
        let found = std::mem::take(&mut self.found.dirs);
        for dir in found.iter().rev() {
            let path = dir.0.as_str();
            if needed.contains(path) || self.filter.accepts_dir(below(&self.found.target, path)) {
                needed.insert(split_name(path).0);
                self.found.dirs.push(dir.clone());
            }
        }
        self.found.dirs.reverse();
    }
}

/// The rest of `path`, which is `top` or lies below it.
pub(crate) fn below<'a>(top: &InnerPath, path: &'a str) -> &'a str {
    path[top.as_str().len()..].trim_start_matches('/')
}

/// The local path of the stored `path`, where the stored `top` corresponds to the local `root`.
pub(crate) fn join_below(root: &Path, top: &InnerPath, path: &str) -> PathBuf {
    match below(top, path) {
        "" => root.to_owned(),
        rest => root.join(rest),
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
