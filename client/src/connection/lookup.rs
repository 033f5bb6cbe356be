//! Finding files by path.

use std::collections::HashMap;

use phdfs_common::{
    path::{InnerPath, StorePath, Tree},
    stored::{Change, FileRecord, HistoryChange, Node, Version},
    wire::{Refusal, change::Outcome, namenode::Scope},
};

use super::Connection;
use crate::{
    Chunks, Result,
    error::Detail,
    fetch::{Locality, Step},
};

pub(crate) struct Pinned {
    pub version: Version,
    pub renew_every_ms: u64,
    /// Why it may lack files that the caller expects.
    pub caveat: Option<String>,
}

fn expect_file(node: Option<Node>, path: &StorePath) -> Result<FileRecord> {
    match node {
        Some(Node::File(file)) => Ok(file),
        Some(Node::Dir(_)) => Err(Refusal::IsDirectory(path.to_string()).into()),
        None => Err(Refusal::NotFound(path.to_string()).into()),
    }
}

impl Connection {
    pub(crate) async fn node(&self, path: &StorePath) -> Result<Node> {
        let found = self.namenodes.find(&Scope::Named(path.tree.clone()), &path.inner).await?;
        Ok(found.ok_or_else(|| Refusal::NotFound(path.to_string()))?)
    }

    /// Pins a version of the tree that has `path`. If no version is named and it `must_be_whole`, no
    /// upload to the path is half done in it.
    pub(crate) async fn pin(
        &self,
        path: &StorePath,
        version: Option<u64>,
        resumable: bool,
        must_be_whole: bool,
    ) -> Result<Pinned> {
        let change = match version.is_none() && must_be_whole {
            true => Change::History(HistoryChange::Open { path: path.clone(), resumable }),
            false => Change::Pin { tree: path.tree.clone(), version, resumable },
        };
        let Outcome::Version { version, renew_every_ms, caveat } =
            self.namenodes.submit(change).await?
        else {
            return Err(Detail::Unexpected.into());
        };
        if let Some(caveat) = &caveat {
            tracing::warn!("{path} is read as of version {}: {caveat}", version.number);
        }
        Ok(Pinned { version, renew_every_ms, caveat })
    }

    pub(crate) fn traced(&self, path: &str) -> Result<StorePath> {
        let path: StorePath = path.parse()?;
        self.fetcher.record(&path.tree, path.inner.as_str());
        Ok(path)
    }

    pub(crate) async fn file(&self, path: &StorePath) -> Result<FileRecord> {
        expect_file(Some(self.counters.waiting(self.node(path)).await?), path)
    }

    /// Looks up `paths`, for comparing contents. A file with no hash on record is
    /// read and hashed here, if `is_wanted` says so of its position and record. One that cannot be
    /// read stays without a hash, and so equals nothing.
    pub(crate) async fn look_up_with_hashes(
        &self,
        tree: &Tree,
        paths: &[InnerPath],
        is_wanted: impl Fn(usize, &FileRecord) -> bool,
    ) -> Result<Vec<Option<Node>>> {
        let mut nodes = self.namenodes.lookup(&Scope::Named(tree.clone()), paths).await?;
        let (mut unhashed, mut plan) = (Vec::new(), Vec::new());
        for (position, node) in nodes.iter_mut().enumerate() {
            if let Some(Node::File(file)) = node
                && file.hash().is_none()
                && is_wanted(position, file)
            {
                plan.extend(Step::of_file(position, file.size, Vec::from_iter(file.file_pieces())));
                unhashed.push((position, file));
            }
        }
        let mut chunks = self.fetcher.run(plan.into_iter(), Locality::Any, None);
        for (position, file) in unhashed {
            match chunks.hash_next_file().await {
                Ok(hash) => file.content = file.content_with(Some(hash), None),
                Err(error) => {
                    let path = tree.path_of(paths[position].as_str());
                    tracing::warn!("{}; so it counts as different", error.reading(path));
                }
            }
        }
        Ok(nodes)
    }

    /// Reads files of any size in chunks. If any is missing, nothing is read.
    pub(crate) async fn stream_many<P: AsRef<str>>(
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
            let found = self.namenodes.lookup(&Scope::Named(tree.clone()), &inner).await?;
            positions.into_iter().zip(found).for_each(|(at, node)| nodes[at] = node);
        }
        let files = nodes.into_iter().zip(&paths).map(|(node, path)| expect_file(node, path));
        let files: Vec<FileRecord> = files.collect::<Result<_>>()?;
        let plan = (files.into_iter().enumerate()).flat_map(|(position, file)| {
            Step::of_file(position, file.size, Vec::from_iter(file.file_pieces()))
        });
        let path_of = Box::new(move |position: usize| paths[position].to_string());
        Ok(self.fetcher.run(plan, Locality::Any, Some(path_of)))
    }
}
