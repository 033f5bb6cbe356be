//! Reading files by path.

use std::{
    collections::HashMap,
    ops::{Bound, Range, RangeBounds},
};

use bytes::Bytes;
use phdfs_common::{
    path::{InnerPath, StorePath, Tree},
    wire::{Content, FileRecord, Node, Piece, Refusal, namenode::Scope},
};

use crate::{
    Chunks, Client, ErrorKind, Files, Result,
    error::Detail,
    prefetch::{Fetcher, Locality, Step},
    source::Want,
};

/// How often a read starts over because its file was replaced between lookup and fetch.
const READ_ATTEMPTS: usize = 3;

fn expect_file(node: Option<Node>, path: &StorePath) -> Result<FileRecord> {
    match node {
        Some(Node::File(file)) => Ok(file),
        Some(Node::Dir(_)) => Err(Refusal::IsDirectory(path.to_string()).into()),
        None => Err(Refusal::NotFound(path.to_string()).into()),
    }
}

/// The part of `range` that a file of `size` has.
pub(crate) fn within(range: &impl RangeBounds<u64>, size: u64) -> Range<u64> {
    let edge = |bound: Bound<&u64>, is_end: bool| match bound {
        Bound::Unbounded => u64::from(is_end) * size,
        Bound::Included(&at) => at.saturating_add(is_end.into()).min(size),
        Bound::Excluded(&at) => at.saturating_add((!is_end).into()).min(size),
    };
    edge(range.start_bound(), false)..edge(range.end_bound(), true)
}

impl Fetcher {
    /// Reads the part of a file that lies within `range`, asking for all of it at once.
    pub(crate) async fn read_range(
        &self,
        pieces: impl IntoIterator<Item = Piece>,
        range: &impl RangeBounds<u64>,
    ) -> Result<Bytes> {
        let Range { start, end } = within(range, u64::MAX);
        let mut wants = Vec::new();
        let mut offset = 0;
        for piece in pieces {
            let inside = |edge: u64| edge.saturating_sub(offset).min(piece.len.into()) as u32;
            if inside(start) < inside(end) {
                wants.push(Want { range: inside(start)..inside(end), ..piece.into() });
            }
            offset += u64::from(piece.len);
        }
        if wants.len() > 1 {
            let mut files = self.run(Step::of_wants(0, wants), Locality::Any, None).into_files();
            return files.next().await.unwrap_or(Err(Detail::Cancelled.into()));
        }
        let fetched = self.counters.waiting(self.source.clone().fetch(wants)).await;
        fetched.into_iter().next().unwrap_or(Ok(Bytes::new()))
    }
}

impl Client {
    pub(crate) fn traced(&self, path: &str) -> Result<StorePath> {
        let path: StorePath = path.parse()?;
        self.0.fetcher.record(&path.tree, path.inner.as_str());
        Ok(path)
    }

    pub(crate) async fn file(&self, path: &StorePath) -> Result<FileRecord> {
        expect_file(Some(self.0.counters.waiting(self.node(path)).await?), path)
    }

    /// Looks up `paths`, for comparing contents. A file of format 1 has no hash on record, so it is
    /// read and hashed here, if `is_wanted` says so of its position and record. One that cannot be
    /// read stays without a hash, and so equals nothing.
    pub(crate) async fn look_up_with_hashes(
        &self,
        tree: &Tree,
        paths: &[InnerPath],
        is_wanted: impl Fn(usize, &FileRecord) -> bool,
    ) -> Result<Vec<Option<Node>>> {
        let mut nodes = self.0.namenodes.lookup(&Scope::Named(tree.clone()), paths).await?;
        let (mut unhashed, mut plan) = (Vec::new(), Vec::new());
        for (position, node) in nodes.iter_mut().enumerate() {
            if let Some(Node::File(file)) = node
                && file.hash().is_none()
                && is_wanted(position, file)
            {
                plan.extend(Step::of_file(position, file.size, file.pieces().to_vec()));
                unhashed.push((position, file));
            }
        }
        let mut chunks = self.0.fetcher.run(plan.into_iter(), Locality::Any, None);
        for (position, file) in unhashed {
            match chunks.hash_next_file().await {
                Ok(hash) => {
                    let (pieces, group) = (file.pieces().to_vec(), file.group());
                    file.content = Content::Piled { pieces, group, hash: Some(hash) };
                }
                Err(error) => {
                    let path = tree.path_of(paths[position].as_str());
                    tracing::warn!("{}; so it counts as different", error.reading(path));
                }
            }
        }
        Ok(nodes)
    }

    /// Reads a whole file.
    ///
    /// The client watches which files are read together, and fetches those it expects next. It
    /// never gives a file that has been replaced, unless
    /// [`max_staleness`](crate::Config::max_staleness) allows that.
    pub async fn read(&self, path: &str) -> Result<Bytes> {
        let path = self.traced(path)?;
        if let Some(bytes) = self.0.guesses.by_path(&path).await {
            return Ok(bytes);
        }
        let file = self.file(&path).await?;
        if let [piece] = file.pieces() {
            if let Some(bytes) = self.0.guesses.by_piece(&path.tree, piece, file.group()).await {
                return Ok(bytes);
            }
        } else {
            self.0.counters.misses.add(1);
        }
        self.read_from(&path, file, ..).await
    }

    /// Reads the part of a file that lies within `range`. Past the file's end there is nothing.
    pub async fn read_range(&self, path: &str, range: impl RangeBounds<u64>) -> Result<Bytes> {
        let path = self.traced(path)?;
        self.read_from(&path, self.file(&path).await?, range).await
    }

    async fn read_from(
        &self,
        path: &StorePath,
        mut file: FileRecord,
        range: impl RangeBounds<u64>,
    ) -> Result<Bytes> {
        let mut attempts = 1;
        loop {
            match self.0.fetcher.read_range(file.pieces().to_vec(), &range).await {
                Err(error) if error.kind() == ErrorKind::NotFound && attempts < READ_ATTEMPTS => {
                    attempts += 1;
                    file = self.file(path).await?;
                }
                outcome => return outcome.map_err(|error| error.reading(path)),
            }
        }
    }

    /// Reads many files, far faster than one at a time. If any is missing, nothing is read.
    ///
    /// ```no_run
    /// # async fn example(client: phdfs_client::Client) -> phdfs_client::Result<()> {
    /// let mut files = client.read_many(["/pets/cat/1.jpg", "/pets/dog/7.jpg"]).await?;
    /// while let Some(contents) = files.next().await {
    ///     println!("{} bytes", contents?.len());
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn read_many<P: AsRef<str>>(
        &self,
        paths: impl IntoIterator<Item = P>,
    ) -> Result<Files> {
        Ok(self.stream_many(paths).await?.into_files())
    }

    /// Reads a file of any size in chunks.
    pub async fn stream(&self, path: &str) -> Result<Chunks> {
        self.stream_many([path]).await
    }

    /// Reads files of any size in chunks. If any is missing, nothing is read.
    pub async fn stream_many<P: AsRef<str>>(
        &self,
        paths: impl IntoIterator<Item = P>,
    ) -> Result<Chunks> {
        let paths = paths.into_iter().map(|path| self.traced(path.as_ref()));
        let paths: Vec<StorePath> = paths.collect::<Result<_, _>>()?;
        let mut by_tree = HashMap::<&Tree, (Vec<usize>, Vec<InnerPath>)>::new();
        for (position, path) in paths.iter().enumerate() {
            let (positions, inner) = by_tree.entry(&path.tree).or_default();
            positions.push(position);
            inner.push(path.inner.clone());
        }
        let mut nodes = vec![None; paths.len()];
        for (tree, (positions, inner)) in by_tree {
            let found = self.0.namenodes.lookup(&Scope::Named(tree.clone()), &inner).await?;
            positions.into_iter().zip(found).for_each(|(at, node)| nodes[at] = node);
        }
        let files = nodes.into_iter().zip(&paths).map(|(node, path)| expect_file(node, path));
        let files: Vec<FileRecord> = files.collect::<Result<_>>()?;
        let plan = (files.into_iter().enumerate()).flat_map(|(position, file)| {
            Step::of_file(position, file.size, file.pieces().to_vec())
        });
        let path_of = Box::new(move |position: usize| paths[position].to_string());
        Ok(self.0.fetcher.run(plan, Locality::Any, Some(path_of)))
    }
}
