//! Looking at and changing the tree: everything that moves no file bytes.

use std::{collections::VecDeque, time::SystemTime};

use phdfs_common::{
    clock::Timestamp,
    content_hash::ContentHash,
    limits::MAX_REPLICATION,
    path::{InnerPath, Label, StorePath, names_dir},
    wire::{
        Attributes, DatasetRecord, Node, Refusal, Rows,
        change::{Change, Outcome},
        namenode::{Describe, ListDatasets, Scope, Walk},
    },
};

use crate::{Access, Client, Error, ErrorKind, Fields, Result, error::Detail};

/// A small first page shows the start of a huge directory at once.
const FIRST_PAGE_ROWS: u32 = 1024;
const PAGE_ROWS: u32 = 16_384;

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
    fn new(path: String, node: &Node) -> Self {
        let (attributes, size, crc32c, hash) = match node {
            Node::File(file) => (file.attributes, file.size, file.checksum(), file.hash()),
            Node::Dir(attributes) => (*attributes, 0, None, None),
        };
        let (mtime, mode) = (attributes.mtime.into(), attributes.mode);
        Self { path, is_dir: matches!(node, Node::Dir(_)), size, mtime, mode, crc32c, hash }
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
    /// The part of `used_bytes` that only snapshots and pins keep from being freed.
    pub held_bytes: u64,
    /// The versions that readers have pinned.
    pub pins: u64,
    /// The URL of the outside source that it is a view of, if it is one. Then it has no replicas.
    pub source: Option<String>,
    /// Its snapshots, by name.
    pub snapshots: Vec<Snapshot>,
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

/// The pages of one directory's listing.
pub(crate) struct Pages {
    next: Option<Walk>,
}

impl Pages {
    pub fn new(scope: Scope, dir: InnerPath, recursive: bool) -> Self {
        let first = Walk { scope, dir, recursive, after: String::new(), max_rows: FIRST_PAGE_ROWS };
        Self { next: Some(first) }
    }

    /// The next rows. Their paths are relative to the directory, and end in `/` for directories.
    pub async fn next(&mut self, client: &Client) -> Result<Option<Vec<(String, Node)>>> {
        let page = self.next_packed(client).await?;
        Ok(page.map(|page| page.decode()).transpose().map_err(|_| Detail::Unexpected)?)
    }

    /// The same, for a caller that decodes one page while it fetches the next.
    pub async fn next_packed(&mut self, client: &Client) -> Result<Option<Rows>> {
        let Some(walk) = &mut self.next else { return Ok(None) };
        let page = client.0.namenodes.call(walk.clone()).await?;
        match &page.resume_after {
            Some(last) => (walk.after, walk.max_rows) = (last.clone(), PAGE_ROWS),
            None => self.next = None,
        }
        Ok(Some(page))
    }
}

/// Entries in bytewise order of path, where a directory counts as ending in `/`.
///
/// They are fetched a page at a time, so changes made meanwhile may or may not show. List a
/// snapshot, or open the dataset, for one fixed version.
pub struct Listing {
    client: Client,
    ready: VecDeque<Entry>,
    /// The directory being paged through, and its path.
    dir: Option<(Pages, String)>,
    /// For the root: its datasets that are still to come.
    datasets: VecDeque<DatasetRecord>,
    is_root: bool,
    recursive: bool,
}

impl Listing {
    /// Starts after the entry at `path`, which is relative to the listed directory, ends in `/` for
    /// a directory, and need not exist. Call it before the first entry is taken.
    pub fn after(mut self, path: &str) -> Self {
        self.datasets.retain(|dataset| dataset.name.as_str() > path.trim_end_matches('/'));
        if let Some((Pages { next: Some(walk) }, _)) = &mut self.dir {
            walk.after = path.to_owned();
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
            match pages.next(&self.client).await {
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

/// The name in a path that must be a dataset's own.
pub(crate) fn dataset_name(path: &str) -> Result<Label> {
    let StorePath { tree, inner } = path.parse()?;
    if !inner.is_root() || tree.snapshot.is_some() {
        let why = format!("this works on a whole dataset, such as /{}", tree.dataset);
        return Err(Error::invalid(format!("dataset {path:?}"), why));
    }
    Ok(tree.dataset)
}

pub(crate) fn check_replication(replication: u8) -> Result<u8> {
    Refusal::check_range("replication", replication.into(), 1..=MAX_REPLICATION.into())?;
    Ok(replication)
}

impl Client {
    pub(crate) async fn node(&self, path: &StorePath) -> Result<Node> {
        let found = self.0.namenodes.find(&Scope::Named(path.tree.clone()), &path.inner).await?;
        Ok(found.ok_or_else(|| Refusal::NotFound(path.to_string()))?)
    }

    /// Describes a file or directory.
    pub async fn stat(&self, path: &str) -> Result<Entry> {
        let Some(path) = StorePath::parse_or_root(path)? else {
            let root = Node::Dir(Attributes { mtime: Timestamp(0), mode: 0o755 });
            return Ok(Entry::new("/".into(), &root));
        };
        Ok(Entry::new(path.to_string(), &self.node(&path).await?))
    }

    /// Lists what is in a directory. A file lists as itself, and `/` as the datasets.
    pub async fn list(&self, path: &str) -> Result<Listing> {
        self.listing(path, false).await
    }

    /// Lists everything below a directory.
    pub async fn walk(&self, path: &str) -> Result<Listing> {
        self.listing(path, true).await
    }

    async fn listing(&self, path: &str, recursive: bool) -> Result<Listing> {
        let path = StorePath::parse_or_root(path)?;
        let ((ready, datasets), is_root) = (Default::default(), path.is_none());
        let mut listing =
            Listing { client: self.clone(), ready, dir: None, datasets, is_root, recursive };
        let Some(path) = path else {
            loop {
                let after = listing.datasets.back().map(|dataset| dataset.name.clone());
                let page = self.0.namenodes.call(ListDatasets { after }).await?;
                listing.datasets.extend(page.rows);
                if page.is_last {
                    return Ok(listing);
                }
            }
        };
        match self.node(&path).await? {
            Node::Dir(_) => {
                let base = path.to_string();
                let pages = Pages::new(Scope::Named(path.tree), path.inner, recursive);
                listing.dir = Some((pages, base));
            }
            file => listing.ready.push_back(Entry::new(path.to_string(), &file)),
        }
        Ok(listing)
    }

    /// Counts what lies below a path.
    pub async fn usage(&self, path: &str) -> Result<Usage> {
        let mut usage = Usage::default();
        let mut entries = self.walk(path).await?;
        while let Some(entry) = entries.next().await.transpose()? {
            *(if entry.is_dir { &mut usage.dirs } else { &mut usage.files }) += 1;
            usage.bytes += entry.size;
        }
        Ok(usage)
    }

    /// Makes a directory, or at the top a dataset. Its parent must exist, and it must not.
    pub async fn create_dir(&self, path: &str) -> Result<()> {
        let change = Change::Mkdir { path: path.parse()?, parents: false };
        self.0.namenodes.submit(change).await.map(drop)
    }

    /// Makes a directory and its parents, where they are missing.
    pub async fn create_dir_all(&self, path: &str) -> Result<()> {
        let change = Change::Mkdir { path: path.parse()?, parents: true };
        self.0.namenodes.submit(change).await.map(drop)
    }

    /// Moves a file or directory within its dataset, or renames a dataset, in one step whatever
    /// its size. `to` must not exist.
    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        let (from, to): (StorePath, StorePath) = (from.parse()?, to.parse()?);
        let _outdate = self.0.guesses.outdate_on_drop(&to.tree.dataset);
        self.change(&from.tree.dataset.clone(), Change::Rename { from, to }).await.map(drop)
    }

    /// Deletes a file.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.delete(path, false).await
    }

    /// Removes a directory or a dataset, unless there is something in it.
    pub async fn remove_dir(&self, path: &str) -> Result<()> {
        let path: StorePath = path.parse()?;
        self.change(&path.tree.dataset.clone(), Change::RemoveDir { path }).await.map(drop)
    }

    /// Deletes a file, or a directory or dataset with everything in it, in one step. A path that
    /// ends in `/` deletes no file of that name.
    pub async fn remove_all(&self, path: &str) -> Result<()> {
        self.delete(path, true).await
    }

    async fn delete(&self, typed: &str, recursive: bool) -> Result<()> {
        let path: StorePath = typed.parse()?;
        if names_dir(typed) && matches!(self.node(&path).await, Ok(Node::File(_))) {
            return Err(Refusal::NotDirectory(path.to_string()).into());
        }
        self.change(&path.tree.dataset.clone(), Change::Delete { path, recursive }).await.map(drop)
    }

    /// Sets how many replicas a dataset's blocks have. The copying goes on in the background.
    pub async fn set_replication(&self, dataset: &str, replication: u8) -> Result<()> {
        let (dataset, replication) = (dataset_name(dataset)?, check_replication(replication)?);
        self.0.namenodes.submit(Change::SetReplication { dataset, replication }).await.map(drop)
    }

    /// Keeps the dataset as it is now, to be read as `/dataset@name`, and gives that version.
    pub async fn create_snapshot(&self, dataset: &str, name: &str) -> Result<u64> {
        let (dataset, name) = (dataset_name(dataset)?, name.to_owned().try_into()?);
        match self.0.namenodes.submit(Change::CreateSnapshot { dataset, name }).await? {
            Outcome::Version { version, .. } => Ok(version.number),
            _ => Err(Detail::Unexpected.into()),
        }
    }

    /// Deletes a snapshot. Readers that have it open are not disturbed.
    pub async fn delete_snapshot(&self, dataset: &str, name: &str) -> Result<()> {
        let (dataset, name) = (dataset_name(dataset)?, name.to_owned().try_into()?);
        self.change(&dataset.clone(), Change::DeleteSnapshot { dataset, name }).await.map(drop)
    }

    /// Ends the pins of versions that nobody is reading, so that their space can be freed.
    pub async fn drop_idle_pins(&self, dataset: &str) -> Result<()> {
        let change = Change::DropIdlePins { dataset: dataset_name(dataset)? };
        self.0.namenodes.submit(change).await.map(drop)
    }

    /// Describes a dataset.
    pub async fn dataset_info(&self, dataset: &str) -> Result<DatasetInfo> {
        let found = self.0.namenodes.call(Describe { dataset: dataset_name(dataset)? }).await?;
        let DatasetRecord { name, current, replication, space, access, .. } = found.record;
        let snapshots = found.snapshots.into_iter().map(|snapshot| Snapshot {
            name: snapshot.name.to_string(),
            version: snapshot.version,
            created: snapshot.created.into(),
        });
        Ok(DatasetInfo {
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
