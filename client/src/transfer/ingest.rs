//! Storing files that may already be there: the part that every source of files shares.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::TryStreamExt;
use phdfs_common::{
    content_hash::{ContentHash, ContentHasher},
    ids::BlockId,
    path::{InnerPath, StorePath, Tree},
    wire::{
        Attributes, Content, FileRecord, Node, Refusal, Schema,
        change::Change,
        namenode::{Check, Scope},
    },
};

use super::read_ahead::{Batch, FileList, Parts, Turn, Whole, concerns_one_file, read_ahead};
use crate::{
    Error, Fields, Layout, Progress, Report, Result, WriteOptions, Writer, connection::Connection,
    layout::Placed,
};

/// A writer that first asks what is stored, a batch at a time, so that running a transfer again
/// sends only what is missing. The commit checks again, so a race costs only a needless upload.
pub(super) struct Ingest {
    connection: Connection,
    tree: Tree,
    pub writer: Writer,
    overwrite: bool,
    /// The target did not exist, so there is nothing to ask about.
    is_fresh: bool,
    lost: LostBlocks,
    pub report: Report,
    pub progress: Progress,
}

/// A dataset's blocks that have no sound replica. A record that points into one is no proof that
/// the bytes are there, and people delete their source once it is "already there".
#[derive(Default)]
struct LostBlocks {
    listed: HashSet<BlockId>,
    /// There are more than the namenode lists, so any block may be one.
    is_partial: bool,
    /// The files met so far that lie in them.
    files: AtomicU64,
}

impl LostBlocks {
    async fn find(connection: &Connection, tree: &Tree) -> Result<Self> {
        let health =
            connection.namenodes.call(Check { dataset: Some(tree.dataset.clone()) }).await?;
        let is_cut = health.missing + health.under_replicated > health.problems.len() as u64;
        let is_partial = is_cut && health.problems.iter().all(|block| block.replicas == 0);
        let lost = health.problems.into_iter().filter(|block| block.replicas == 0);
        Ok(Self { listed: lost.map(|lost| lost.block).collect(), is_partial, files: 0.into() })
    }

    /// Takes the hash from each file that lies in a lost block, so that it equals nothing.
    async fn discredit(&self, connection: &Connection, nodes: &mut [Option<Node>]) -> Result<()> {
        if self.listed.is_empty() {
            return Ok(());
        }
        let files = nodes.iter_mut().filter_map(|node| match node {
            Some(Node::File(file)) => Some(file),
            _ => None,
        });
        let files: Vec<_> = files.collect();
        let piles: HashSet<_> = files.iter().flat_map(|f| f.pieces()).map(|p| p.pile).collect();
        let mut blocks = connection.namenodes.locate(&Vec::from_iter(piles)).await?;
        blocks.retain(|found| self.is_partial || self.listed.contains(&found.block));
        let lost: HashSet<_> = blocks.into_iter().flat_map(|found| found.piles).collect();
        for file in files {
            if let Content::Piled { pieces, hash, .. } = &mut file.content
                && pieces.iter().any(|piece| lost.contains(&piece.pile))
            {
                *hash = None;
                self.files.fetch_add(1, Relaxed);
            }
        }
        Ok(())
    }
}

impl Ingest {
    /// Starts writing to the dataset of `target`, which is created if it is missing.
    pub async fn start(
        connection: &Connection,
        target: &StorePath,
        options: WriteOptions,
        progress: Progress,
    ) -> Result<Self> {
        let (tree, overwrite) = (target.tree.clone(), options.overwrite);
        let writer = Writer::start(connection, &tree.to_string(), options).await?;
        let is_fresh = writer.created_dataset
            || connection
                .namenodes
                .find(&Scope::Named(tree.clone()), &target.inner)
                .await?
                .is_none();
        let lost =
            if is_fresh { Default::default() } else { LostBlocks::find(connection, &tree).await? };
        let (connection, report) = (connection.clone(), Report::default());
        Ok(Self { connection, tree, writer, overwrite, is_fresh, lost, report, progress })
    }

    /// The dataset's fields once `own`, which start from the directory `root`, are added to them.
    pub fn fields(&self, root: &InnerPath, own: Option<&Fields>) -> Result<Option<Fields>> {
        let known = self.writer.dataset().current.schema.fields.clone();
        match own {
            Some(own) => own.declared_in(root.as_str(), known).map(Some),
            None => Fields::from_records(known),
        }
    }

    /// Has the dataset remember a layout that was asked for, and those of `fields` that were
    /// `declared_in` a directory. The others may have changed since they were read.
    pub async fn remember(
        &self,
        fields: Option<&Fields>,
        declared_in: Option<&str>,
        layout: Option<&Layout>,
    ) -> Result<()> {
        let current = &self.writer.dataset().current;
        let mut fields = fields.map(Fields::records).unwrap_or_default();
        fields.retain(|field| Some(field.root.as_str()) == declared_in);
        let layout = layout.map(Layout::record).or(current.schema.layout);
        let schema = Schema { fields, layout: layout.or(Some(Layout::default().record())) };
        let mut updated = current.schema.clone();
        updated.update(&schema);
        if updated != current.schema {
            let change = Change::SetSchema { dataset: current.dataset, schema };
            self.connection.namenodes.submit(change).await?;
        }
        Ok(())
    }

    /// What is stored at each path. A file comes with its hash wherever `needs_hash` says so of
    /// its position and record.
    pub async fn stored(
        &self,
        paths: &[InnerPath],
        needs_hash: impl Fn(usize, &FileRecord) -> bool,
    ) -> Result<Vec<Option<Node>>> {
        if self.is_fresh {
            return Ok(vec![None; paths.len()]);
        }
        let mut nodes = self.connection.look_up_with_hashes(&self.tree, paths, needs_hash).await?;
        self.lost.discredit(&self.connection, &mut nodes).await?;
        Ok(nodes)
    }

    /// Whether it takes the contents to tell if a source's file is to replace `stored`.
    fn compares_contents(&self, stored: &FileRecord, size: u64, attributes: Attributes) -> bool {
        stored.size == size && (!self.overwrite || stored.attributes == attributes)
    }

    /// Decides whether a file is to be sent, and accounts for it if not. The file's `hash` is needed
    /// only if [`Ingest::compares_contents`].
    fn admit(
        &mut self,
        path: &InnerPath,
        attributes: Attributes,
        stored: Option<&Node>,
        hash: Option<ContentHash>,
    ) -> bool {
        let refusal = match stored {
            None => return true,
            Some(Node::Dir(_)) => Refusal::IsDirectory,
            Some(Node::File(file)) if self.overwrite && file.attributes != attributes => {
                return true;
            }
            Some(Node::File(file)) if hash.is_some() && file.hash() == hash => {
                self.report.already_there += 1;
                return false;
            }
            Some(Node::File(_)) if self.overwrite => return true,
            Some(Node::File(_)) => Refusal::Differs,
        };
        self.fail(refusal(self.tree.path_of(path.as_str())).into());
        false
    }

    pub fn fail(&mut self, error: Error) {
        self.report.failures.push(error);
    }

    /// Stores the files of `list` in the order of `placed`. One that cannot be read is reported.
    pub async fn store(&mut self, list: Arc<dyn FileList>, placed: Vec<Placed>) -> Result<()> {
        let mut batches = read_ahead(list.clone(), placed);
        while let Some(batch) = batches.try_next().await? {
            match batch {
                Batch::Small(files) => self.store_small(&*list, files).await?,
                Batch::Large(turn) => {
                    let (size, mut sent) = (list.describe(turn.file).1, 0);
                    let outcome = self.store_large(&list, turn, &mut sent).await;
                    self.note(outcome)?;
                    self.progress.done(1, size.saturating_sub(sent));
                }
            }
        }
        Ok(())
    }

    /// Reports an error that concerns one file, and passes any other on.
    fn note<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if concerns_one_file(&error) => {
                self.fail(error);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    async fn store_small(
        &mut self,
        list: &dyn FileList,
        batch: Vec<(Turn, Result<Whole>)>,
    ) -> Result<()> {
        let (mut paths, mut files) = (Vec::new(), Vec::new());
        let (count, mut bytes) = (batch.len() as u64, 0);
        for (Turn { file, hints }, read) in batch {
            let (path, size) = list.describe(file);
            bytes += size;
            if let Some(whole) = self.note(read)? {
                paths.push(path.clone());
                files.push((hints, whole));
            }
        }
        let stored = self.stored(&paths, |at, stored| {
            let Whole { contents, attributes, .. } = &files[at].1;
            self.compares_contents(stored, contents.len() as u64, *attributes)
        });
        let stored = stored.await?;
        for ((path, (hints, whole)), stored) in paths.into_iter().zip(files).zip(stored) {
            let Whole { attributes, contents, hash } = whole;
            if self.admit(&path, attributes, stored.as_ref(), Some(hash)) {
                hints.apply(&mut self.writer);
                let file = self.writer.incoming(path, attributes);
                self.writer.add_incoming(file, &contents, Some(hash)).await?;
            }
        }
        self.progress.done(count, bytes);
        Ok(())
    }

    /// The file is read twice if only its hash can tell whether it is needed.
    async fn store_large(
        &mut self,
        list: &Arc<dyn FileList>,
        turn: Turn,
        sent: &mut u64,
    ) -> Result<()> {
        let (path, _) = list.describe(turn.file);
        let Parts { size, attributes, mut parts } = list.clone().open(turn.file).await?;
        let compares = |stored: &FileRecord| self.compares_contents(stored, size, attributes);
        let stored = self.stored(std::slice::from_ref(path), |_, stored| compares(stored));
        let (stored, mut hash) = (stored.await?.pop().flatten(), None);
        if matches!(&stored, Some(Node::File(stored)) if compares(stored)) {
            let mut parts = list.clone().open(turn.file).await?.parts;
            let mut hasher = ContentHasher::default();
            while let Some(part) = parts.try_next().await? {
                hasher.update(&part);
            }
            hash = Some(hasher.finish());
        }
        if !self.admit(path, attributes, stored.as_ref(), hash) {
            return Ok(());
        }
        turn.hints.apply(&mut self.writer);
        let file = self.writer.incoming(path.clone(), attributes);
        let mut file = self.writer.create_incoming(file);
        while let Some(part) = parts.try_next().await? {
            file.write(&part).await?;
            self.progress.done(0, part.len() as u64);
            *sent += part.len() as u64;
        }
        file.finish().await
    }

    pub async fn finish(self) -> Result<Report> {
        let mut report = self.report;
        report.merge(self.writer.finish().await?);
        if let lost @ 1.. = self.lost.files.into_inner()
            && !self.overwrite
        {
            report.warnings.push(format!(
                "{lost} of the files count as different because they lie in blocks of {} that have \
                 no sound replica; --overwrite stores them again",
                self.tree
            ));
        }
        Ok(report)
    }
}
