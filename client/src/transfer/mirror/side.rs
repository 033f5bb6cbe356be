//! One of two trees that are compared: a stored one, a local folder, or what lies at a URL.

use std::{path::PathBuf, sync::Arc, vec};

use phdfs_common::{
    content_hash::ContentHash,
    path::{InnerPath, Label, StorePath, split_name},
    stored::{Attributes, Change, FileRecord, Node, Version},
    wire::{
        Refusal,
        namenode::{Describe, Scope},
        slots::SourceFault,
    },
};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Error, ErrorKind, Filter, Report, Result,
    cluster::Pages,
    connection::{Connection, Pinned},
    external::{Address, Contents, Object, OnOutage, Source},
    local_files::{Scan, Walk, below},
    transfer::put_url::{Objects, apply},
    write::{Copies, FileList, Header, hash_all},
};

/// A file or directory.
#[derive(Clone)]
pub(super) struct Item {
    /// The path below a dataset that it has or is to have. A directory's ends in `/`, but the root's.
    pub key: String,
    pub size: u64,
    pub attributes: Attributes,
    pub kind: Kind,
}

#[derive(Clone)]
pub(super) enum Kind {
    Dir,
    /// Only the keys of objects imply it, so it has no attributes.
    ImpliedDir,
    Local,
    /// With its tag.
    Object(Box<str>),
    Stored(Box<FileRecord>),
}

fn dir_key(path: &str) -> String {
    if path.is_empty() { String::new() } else { format!("{path}/") }
}

impl Item {
    fn dir(path: &str, attributes: Option<Attributes>) -> Self {
        let kind = if attributes.is_some() { Kind::Dir } else { Kind::ImpliedDir };
        let attributes = attributes.unwrap_or(Attributes { mtime: Default::default(), mode: 0 });
        Self { key: dir_key(path), size: 0, attributes, kind }
    }

    fn stored(key: String, node: Node) -> Self {
        match node {
            Node::Dir(attributes) => Self { key, size: 0, attributes, kind: Kind::Dir },
            Node::File(file) => Self {
                key,
                size: file.size,
                attributes: file.attributes,
                kind: Kind::Stored(file.into()),
            },
        }
    }

    pub fn is_dir(&self) -> bool {
        matches!(self.kind, Kind::Dir | Kind::ImpliedDir)
    }

    pub fn path(&self) -> &str {
        self.key.trim_end_matches('/')
    }

    pub fn inner(&self) -> Result<InnerPath> {
        Ok(self.path().to_owned().try_into()?)
    }

    pub fn record(&self) -> Option<&FileRecord> {
        if let Kind::Stored(file) = &self.kind { Some(file) } else { None }
    }

    /// Whether `filter`, whose patterns start from `top`, takes it.
    pub fn is_taken(&self, filter: &Filter, top: &InnerPath) -> bool {
        match below(top, self.path()) {
            _ if filter.takes_all() => true,
            "" => self.is_dir() || filter.accepts(split_name(self.path()).1),
            path if self.is_dir() => filter.accepts_dir(path),
            path => filter.accepts(path),
        }
    }
}

/// Where the contents of a side's items are.
#[derive(Clone)]
pub(super) enum Place {
    Cluster,
    /// With the path that it has among the keys.
    Folder(PathBuf, InnerPath),
    Url(Arc<Source>, InnerPath),
}

impl Place {
    /// Reads `files`, numbered in their order.
    pub fn list<'a>(
        &self,
        connection: &Connection,
        files: impl Iterator<Item = &'a Item>,
    ) -> Result<Arc<dyn FileList>> {
        Ok(match self {
            Self::Cluster => {
                let stored = files.filter_map(|file| Some((file, file.record()?)));
                let copy = |(file, record): (&Item, &FileRecord)| {
                    Ok((Header::new(file.inner()?, file.attributes), record.clone()))
                };
                let files = stored.map(copy).collect::<Result<_>>()?;
                Arc::new(Copies { fetcher: connection.fetcher.clone(), files })
            }
            Self::Folder(root, top) => {
                let files =
                    files.map(|file| Ok((file.inner()?, file.size))).collect::<Result<_>>()?;
                Arc::new(Scan::of(root.clone(), top.clone(), files))
            }
            Self::Url(source, top) => {
                let object = |file: &Item| {
                    let tag = if let Kind::Object(tag) = &file.kind {
                        tag.to_string()
                    } else {
                        String::new()
                    };
                    let path = below(top, &file.key).to_owned().try_into()?;
                    Ok((
                        file.inner()?,
                        Object { path, size: file.size, tag, attributes: file.attributes },
                    ))
                };
                Objects::new(source.clone(), files.map(object).collect::<Result<_>>()?)
            }
        })
    }

    /// The files' hashes. Those with none on record are read.
    pub async fn hashes(
        &self,
        connection: &Connection,
        files: Vec<&Item>,
    ) -> Result<Vec<Option<ContentHash>>> {
        let known = |file: &Item| file.record()?.hash();
        let unknown: Vec<_> = files.iter().copied().filter(|file| known(file).is_none()).collect();
        let list = self.list(connection, unknown.iter().copied())?;
        let mut read = hash_all(list, unknown.len()).await?.into_iter();
        Ok(files.iter().map(|file| known(file).or_else(|| read.next()?)).collect())
    }
}

/// A dataset as it is now, or one version of it.
pub(super) struct Stored {
    pub scope: Scope,
    pub version: Version,
    /// Why it may lack files that the caller expects.
    pub caveat: Option<String>,
    _pin_renewal: Option<AbortOnDropHandle<()>>,
}

impl Stored {
    pub async fn present(connection: &Connection, name: &Label) -> Result<Option<Self>> {
        let version = match connection.namenodes.call(Describe { dataset: name.clone() }).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => found?.record.current,
        };
        Ok(Some(Self {
            scope: Scope::Named(name.clone().into()),
            version,
            caveat: None,
            _pin_renewal: None,
        }))
    }

    /// Pins the tree that has `path`. After `@`, a number that names no snapshot is a version's.
    pub async fn pin(
        connection: &Connection,
        path: &StorePath,
        version: Option<u64>,
        must_be_whole: bool,
    ) -> Result<Self> {
        let number = path.tree.snapshot.as_ref().and_then(|name| name.as_str().parse().ok());
        let Pinned { version, renew_every_ms, caveat } = match connection
            .pin(path, version, false, must_be_whole)
            .await
        {
            Err(error)
                if error.kind() == ErrorKind::NotFound && number.is_some() && version.is_none() =>
            {
                connection.pin(&in_present(path), number, false, false).await?
            }
            pinned => pinned?,
        };
        let (dataset, number) = (version.dataset, version.number);
        let renew = Change::RenewPin { dataset, version: number, resumable: false };
        let _pin_renewal = Some(connection.namenodes.keep_renewing(renew, renew_every_ms));
        Ok(Self {
            scope: Scope::Pinned { dataset, version: number },
            version,
            caveat,
            _pin_renewal,
        })
    }

    /// What is at `path`, which must exist.
    pub async fn node(&self, connection: &Connection, path: &StorePath) -> Result<Node> {
        let found = connection.namenodes.find(&self.scope, &path.inner).await?;
        Ok(found.ok_or_else(|| Refusal::NotFound(path.to_string()))?)
    }
}

/// The same path with no snapshot.
pub(super) fn in_present(path: &StorePath) -> StorePath {
    StorePath { tree: path.tree.dataset.clone().into(), inner: path.inner.clone() }
}

/// A tree's items in the order of their keys, the top first.
pub(super) struct Side {
    pub place: Place,
    ready: vec::IntoIter<Item>,
    /// The rest of a stored directory, and what its keys start with.
    pages: Option<(Pages, String)>,
    /// What a filter left out, and what could not be listed.
    pub report: Report,
}

impl Side {
    fn of(place: Place, mut items: Vec<Item>, report: Report) -> Self {
        items.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Self { place, ready: items.into_iter(), pages: None, report }
    }

    pub fn empty() -> Self {
        Self::of(Place::Cluster, Vec::new(), Report::default())
    }

    /// The `node` at `path` and all below it, as if that were at `top`.
    pub fn stored(scope: &Scope, path: &InnerPath, node: Option<Node>, top: &InnerPath) -> Self {
        let is_dir = matches!(node, Some(Node::Dir(_)));
        let key = if is_dir { dir_key(top.as_str()) } else { top.as_str().to_owned() };
        let pages = is_dir.then(|| (Pages::new(scope.clone(), path.clone(), true), key.clone()));
        let items = Vec::from_iter(node.map(|node| Item::stored(key, node)));
        Self { pages, ..Self::of(Place::Cluster, items, Report::default()) }
    }

    /// What is at `path`, if anything is.
    pub async fn at(
        connection: &Connection,
        tree: Option<&Stored>,
        path: &InnerPath,
    ) -> Result<Self> {
        let Some(Stored { scope, .. }) = tree else { return Ok(Self::empty()) };
        Ok(Self::stored(scope, path, connection.namenodes.find(scope, path).await?, path))
    }

    /// The local `root` and all below it, as if that were at `top`. It need not exist. In a
    /// target, a link is not followed, and is like no file.
    pub async fn folder(
        root: PathBuf,
        top: InnerPath,
        filter: Filter,
        is_target: bool,
    ) -> Result<Self> {
        let walk = move || {
            let scan = match root.try_exists() {
                Ok(false) => Scan::default(),
                _ => Walk::start(root.clone(), top.clone(), filter, Default::default())
                    .following_links(!is_target)
                    .next_round(usize::MAX),
            };
            let files = scan.files.into_iter().zip(scan.file_attributes);
            let files = files.map(|((path, size), attributes)| Item {
                key: path.into(),
                size,
                attributes,
                kind: Kind::Local,
            });
            let dirs = scan
                .dirs
                .iter()
                .map(|(path, attributes)| Item::dir(path.as_str(), Some(*attributes)));
            let report =
                Report { excluded: scan.excluded, failures: scan.failures, ..Report::default() };
            Self::of(Place::Folder(root, top), files.chain(dirs).collect(), report)
        };
        Ok(spawn_blocking(walk).await?)
    }

    /// Lists a URL. Finding nothing is an error, unless it `may_be_empty`.
    pub async fn list_url(
        address: &Address,
        may_be_empty: bool,
    ) -> Result<(Arc<Source>, Contents)> {
        let source = Source::connect(address.clone(), OnOutage::Wait).await?;
        let contents = match source.list().await {
            Err(Refusal::Source { fault: SourceFault::Missing, .. }) if may_be_empty => {
                Contents::default()
            }
            contents => contents?,
        };
        Ok((source.into(), contents))
    }

    /// What [`Self::list_url`] found, as if that were at `top`.
    pub fn url(
        (source, mut contents): (Arc<Source>, Contents),
        top: &InnerPath,
        filter: &Filter,
    ) -> Result<Self> {
        let mut items =
            Vec::from_iter((!contents.is_single()).then(|| Item::dir(top.as_str(), None)));
        let excluded = apply(filter, &mut contents, split_name(top.as_str()).1);
        for (dir, attributes) in contents.dirs {
            items.push(Item::dir(top.join(&dir)?.as_str(), attributes));
        }
        for Object { path, size, tag, attributes } in contents.objects {
            items.push(Item {
                key: top.join(path.as_str())?.into(),
                size,
                attributes,
                kind: Kind::Object(tag.into()),
            });
        }
        let failures = contents.left_out.iter().map(|why| Error::invalid("key", why)).collect();
        let report = Report { excluded, failures, ..Report::default() };
        Ok(Self::of(Place::Url(source, top.clone()), items, report))
    }

    /// Some items that have been listed before.
    pub fn again(place: Place, items: Vec<Item>) -> Self {
        Self::of(place, items, Report::default())
    }

    pub async fn next(&mut self, connection: &Connection) -> Result<Option<Item>> {
        loop {
            if let Some(item) = self.ready.next() {
                return Ok(Some(item));
            }
            let Some((pages, start)) = &mut self.pages else { return Ok(None) };
            let Some(rows) = pages.next(&connection.namenodes).await? else { return Ok(None) };
            let key = |path: String| if start.is_empty() { path } else { format!("{start}{path}") };
            let items = rows.into_iter().map(|(path, node)| Item::stored(key(path), node));
            self.ready = items.collect::<Vec<_>>().into_iter();
        }
    }
}
