//! Describing the tree: its entries, listings and datasets.

mod access;
mod history;

use std::{
    collections::VecDeque,
    time::{Duration, SystemTime},
};

pub use access::{Access, Right};
pub use history::{DeletedDataset, LogEntry, Unfinished};
pub(crate) use history::{deleted_datasets, log};
use phdfs_common::{
    content_hash::ContentHash,
    path::{InnerPath, StorePath},
    stored::{DatasetRecord, Node},
    wire::namenode::{Describe, ListDatasets, Scope},
};

use crate::{
    ErrorKind, Fields, Result, cluster::Pages, connection::Connection, paths::dataset_name,
};

/// A file or directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The whole path.
    pub path: String,
    /// Whether it is a directory.
    pub is_dir: bool,
    /// In bytes, and 0 for a directory.
    pub size: u64,
    /// The bytes that it takes on one replica, which are fewer than `size` if it is compressed.
    pub stored_size: u64,
    /// When its source was last changed. Storing files in a directory does not alter this.
    pub mtime: SystemTime,
    /// Its source's Unix permission bits.
    pub mode: u32,
    /// The CRC32C of a file's contents, unless they lie in an outside source.
    pub crc32c: Option<u32>,
    /// The hash of a file's contents, unless they lie in an outside source or were stored by 0.1.0.
    pub hash: Option<ContentHash>,
}

impl Entry {
    pub(crate) fn new(path: String, node: &Node) -> Self {
        let (attributes, size, crc32c, hash) = match node {
            Node::File(file) => (file.attributes, file.size, file.checksum(), file.hash()),
            Node::Dir(attributes) => (*attributes, 0, None, None),
        };
        let (mtime, mode) = (attributes.mtime.into(), attributes.mode);
        let stored_size = if let Node::File(file) = node { file.stored_size() } else { 0 };
        Self {
            path,
            is_dir: matches!(node, Node::Dir(_)),
            size,
            stored_size,
            mtime,
            mode,
            crc32c,
            hash,
        }
    }
}

/// What lies below a path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The number of files.
    pub files: u64,
    /// The number of directories, the path itself aside.
    pub dirs: u64,
    /// The sum of the files' sizes.
    pub bytes: u64,
    /// The sum of their [stored sizes](Entry::stored_size).
    pub stored_bytes: u64,
}

/// A dataset's settings, and the space that it takes on one replica.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DatasetInfo {
    /// `/name`.
    pub path: String,
    /// Grows with every change.
    pub version: u64,
    /// The replicas that each block should have.
    pub replication: u8,
    /// Whether what is written to it is [compressed](crate::WriteOptions::compress).
    pub compresses: bool,
    /// The fields that make up its samples, if it has any.
    pub fields: Option<Fields>,
    /// Who may use it, and its quota.
    pub access: Access,
    /// Its files. Those of a removed directory count for a moment longer.
    pub files: u64,
    /// Its piles.
    pub piles: u64,
    /// The file bytes in its piles, including those of files deleted since.
    pub used_bytes: u64,
    /// The part of `used_bytes` that only undo, snapshots and pins keep from being freed.
    pub held_bytes: u64,
    /// The versions that readers have pinned.
    pub pins: u64,
    /// The URL of the outside source that it is a view of, if it is one. Then it has no replicas.
    pub source: Option<String>,
    /// Its snapshots, by name.
    pub snapshots: Vec<Snapshot>,
    /// How long a change can be undone.
    pub undo: Duration,
    /// This version and all later ones can be opened and restored.
    pub kept_from: u64,
    /// The first 64 of the writes that have not ended.
    pub unfinished: Vec<Unfinished>,
}

impl DatasetInfo {
    pub(crate) async fn fetch(connection: &Connection, dataset: &str) -> Result<Self> {
        let found = connection.namenodes.call(Describe { dataset: dataset_name(dataset)? }).await?;
        let DatasetRecord { name, current, replication, space, access, .. } = found.record;
        let snapshots = found.snapshots.into_iter().map(|snapshot| Snapshot {
            name: snapshot.name.to_string(),
            version: snapshot.version,
            created: snapshot.created.into(),
        });
        let unfinished = found.unfinished.into_iter().map(|one| Unfinished {
            user: one.author.user,
            summary: one.author.summary,
            last_active: one.last_active.into(),
            staged_bytes: one.staged_bytes,
        });
        Ok(Self {
            undo: found.undo,
            compresses: found.compresses,
            kept_from: found.kept_from,
            unfinished: unfinished.collect(),
            path: format!("/{name}"),
            version: current.number,
            replication,
            fields: Fields::from_records(current.schema.fields)?,
            access: Access::new(access),
            files: space.files,
            piles: space.piles,
            used_bytes: space.pile_bytes,
            held_bytes: space.held_bytes,
            pins: found.pins,
            source: found.source,
            snapshots: snapshots.collect(),
        })
    }
}

/// A version of a dataset, kept by name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Read it as `/dataset@name`.
    pub name: String,
    /// The version that it keeps.
    pub version: u64,
    /// When it was made.
    pub created: SystemTime,
}

/// Entries in bytewise order of path, where a directory counts as ending in `/`.
///
/// They are fetched a page at a time, so changes made meanwhile may or may not show. List a
/// snapshot, or open the dataset, for one fixed version.
pub struct Listing {
    connection: Connection,
    ready: VecDeque<Entry>,
    /// The directory being paged through, and its path.
    dir: Option<(Pages, String)>,
    /// For the root: its datasets that are still to come.
    datasets: VecDeque<DatasetRecord>,
    is_root: bool,
    recursive: bool,
}

impl Listing {
    pub(crate) async fn start(
        connection: &Connection,
        path: &str,
        recursive: bool,
    ) -> Result<Self> {
        let path = StorePath::parse_or_root(path)?;
        let ((ready, datasets), is_root) = (Default::default(), path.is_none());
        let mut listing =
            Self { connection: connection.clone(), ready, dir: None, datasets, is_root, recursive };
        let Some(path) = path else {
            loop {
                let after = listing.datasets.back().map(|dataset| dataset.name.clone());
                let page = connection.namenodes.call(ListDatasets { after }).await?;
                listing.datasets.extend(page.rows);
                if page.is_last {
                    return Ok(listing);
                }
            }
        };
        match connection.node(&path).await? {
            Node::Dir(_) => {
                let base = path.to_string();
                let pages = Pages::new(Scope::Named(path.tree), path.inner, recursive);
                listing.dir = Some((pages, base));
            }
            file => listing.ready.push_back(Entry::new(path.to_string(), &file)),
        }
        Ok(listing)
    }

    /// Starts after the entry at `path`, which is relative to the listed directory, ends in `/` for
    /// a directory, and need not exist. Call it before the first entry is taken.
    pub fn after(mut self, path: &str) -> Self {
        self.datasets.retain(|dataset| dataset.name.as_str() > path.trim_end_matches('/'));
        if let Some((pages, _)) = &mut self.dir {
            pages.skip_to(path);
        }
        self
    }

    /// The next entry. An error ends the listing.
    pub async fn next(&mut self) -> Option<Result<Entry>> {
        loop {
            if let Some(entry) = self.ready.pop_front() {
                return Some(Ok(entry));
            }
            let Some((pages, base)) = &mut self.dir else {
                let dataset = self.datasets.pop_front()?;
                let path = format!("/{}", dataset.name);
                let scope = Scope::Named(dataset.name.into());
                let pages = Pages::new(scope, InnerPath::default(), true);
                self.dir = self.recursive.then(|| (pages, path.clone()));
                return Some(Ok(Entry::new(path, &Node::Dir(dataset.attributes))));
            };
            match pages.next(&self.connection.namenodes).await {
                Ok(Some(rows)) => self.ready.extend(rows.iter().map(|(path, node)| {
                    Entry::new(format!("{base}/{}", path.trim_end_matches('/')), node)
                })),
                Ok(None) => self.dir = None,
                // The dataset has been removed or renamed since the root was listed.
                Err(error) if self.is_root && error.kind() == ErrorKind::NotFound => {
                    self.dir = None
                }
                Err(error) => {
                    (self.dir, self.datasets) = Default::default();
                    return Some(Err(error));
                }
            }
        }
    }

    /// All remaining entries.
    pub async fn collect(mut self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        while let Some(entry) = self.next().await {
            entries.push(entry?);
        }
        Ok(entries)
    }
}
