//! The one ingest loop, through which folders, URLs, archives, `pack` and repiling all store files.
//!
//! It asks what is stored, a batch at a time, so that running a transfer again sends only what is
//! missing. The commit checks again, so a race costs only a needless upload.

use std::sync::Arc;

use futures::{TryStreamExt, future::BoxFuture};
use phdfs_common::{
    path::{InnerPath, StorePath},
    stored::{Attributes, Condition, DatasetRecord, FileRecord, Node},
    wire::{Refusal, namenode::Scope},
};

use super::{
    Copies, FileList, Header, Hints, Parts, Whole, WriteOptions, Writer,
    file_list::{Batch, read_ahead},
    ledger::{Ledger, Occupant, Summary},
    lost_blocks::LostBlocks,
    packer::Incoming,
};
use crate::{Error, Progress, Report, Result, connection::Connection, layout::Placed};

pub(crate) struct Ingest {
    writer: Writer,
    /// Nothing is stored at the target that could be compared with.
    is_fresh: bool,
    lost: LostBlocks,
    pub ledger: Ledger,
    pub report: Report,
    pub progress: Progress,
}

impl Ingest {
    /// An ingest that compares its files only with each other.
    pub fn new(writer: Writer, progress: Progress) -> Self {
        let ledger = Ledger::new(writer.condition == Condition::Overwrite);
        let (lost, report) = Default::default();
        Self { writer, is_fresh: true, lost, ledger, report, progress }
    }

    /// Starts writing to the dataset of `target`, which is created if it is missing.
    pub async fn start(
        connection: &Connection,
        target: &StorePath,
        options: WriteOptions,
        progress: Progress,
    ) -> Result<(Self, DatasetRecord)> {
        let (writer, dataset) =
            Writer::start(connection, &target.tree.to_string(), options).await?;
        let (mut ingest, scope) = (Self::new(writer, progress), Scope::Named(target.tree.clone()));
        if !ingest.writer.created_dataset
            && connection.namenodes.find(&scope, &target.inner).await?.is_some()
        {
            (ingest.is_fresh, ingest.lost) =
                (false, LostBlocks::find(connection, &target.tree).await?);
        }
        Ok((ingest, dataset))
    }

    pub fn fail(&mut self, error: Error) {
        self.report.failures.push(error);
    }

    pub async fn add_dir(&mut self, path: InnerPath, attributes: Attributes) -> Result<()> {
        self.writer.add_inner_dir(path, attributes).await
    }

    /// What is stored at the path of each file, which comes with its size.
    fn stored<'a>(
        &'a self,
        files: &'a [(&'a Header, u64)],
    ) -> BoxFuture<'a, Result<Vec<Option<Summary>>>> {
        Box::pin(async move {
            let destination = &self.writer.destination;
            let Some(session) = destination.session().filter(|_| !self.is_fresh) else {
                return Ok(vec![None; files.len()]);
            };
            let paths: Vec<_> = files.iter().map(|(header, _)| header.path.clone()).collect();
            let needs_hash = |at: usize, stored: &FileRecord| {
                self.ledger.needs_hash(&stored.into(), files[at].1, files[at].0.attributes)
            };
            let mut nodes = destination.look_up(&paths, needs_hash).await?;
            self.lost.clear_hashes(&session.connection, &mut nodes).await?;
            Ok(nodes.into_iter().map(|node| Some((&into_file(node)?).into())).collect())
        })
    }

    /// Stores the files of `list` in the order of `placed`. One that cannot be read is reported.
    pub async fn store(&mut self, list: Arc<dyn FileList>, placed: Vec<Placed>) -> Result<()> {
        let mut batches = read_ahead(list.clone(), placed);
        while let Some(batch) = batches.try_next().await? {
            let (mut small, mut unread) = (Vec::new(), Vec::new());
            match batch {
                Batch::Small(files) => {
                    for ((file, hints), read) in files {
                        match read {
                            Ok(whole) => small.push((hints, whole)),
                            Err(error) => unread.push(self.skip(error, list.size(file))),
                        }
                    }
                }
                Batch::Large((file, hints)) => {
                    let open = || list.clone().open(file);
                    unread.extend(match tokio::try_join!(open(), open()) {
                        Ok((parts, again)) => self.store_large(hints, parts, Some(again)).await?,
                        Err(error) => Some(self.skip(error, list.size(file))),
                    });
                }
            }
            for error in unread {
                if list.is_fatal(&error) {
                    return Err(error);
                }
                self.fail(error);
            }
            self.store_small(small).await?;
        }
        Ok(())
    }

    /// Counts a file that cannot be read as dealt with, and passes its `error` on.
    fn skip(&self, error: Error, unread_bytes: u64) -> Error {
        self.progress.done(1, unread_bytes);
        error
    }

    pub async fn store_small(&mut self, files: Vec<(Hints, Whole)>) -> Result<()> {
        let sizes = files.iter().map(|(_, file)| (&file.header, file.contents.len() as u64));
        let stored = self.stored(&sizes.collect::<Vec<_>>()).await?;
        for ((hints, Whole { header, contents, hash }), stored) in files.into_iter().zip(stored) {
            let (size, attributes) = (contents.len() as u64, header.attributes);
            let summary = Summary { size, hash: Some(hash), attributes };
            let occupant = self.ledger.occupant(header.archive, &header.path, stored);
            let is_sent = occupant.needs(&summary);
            hints.items().for_each(|item| self.writer.pack(item));
            if is_sent {
                let file = self.incoming(&header, occupant);
                self.writer.add_incoming(file, &contents, Some(hash)).await?;
            }
            self.record(header, occupant, summary, is_sent);
            self.progress.done(1, size);
        }
        Ok(())
    }

    /// Stores a file in parts. If it cannot be read, this gives the cause.
    ///
    /// Only its hash may tell whether it is stored already, so a second reader, `again`, is hashed
    /// first. Without one, the file is sent if its path is free or may be overwritten.
    pub async fn store_large(
        &mut self,
        hints: Hints,
        Parts { header, size, mut parts }: Parts<'_>,
        again: Option<Parts<'_>>,
    ) -> Result<Option<Error>> {
        let mut summary = Summary { size, hash: None, attributes: header.attributes };
        let stored = self.stored(&[(&header, size)]).await?.pop().flatten();
        let occupant = self.ledger.occupant(header.archive, &header.path, stored);
        if let Some(again) = again {
            if occupant.could_match(size, header.attributes) {
                match again.hash().await {
                    Ok(hash) => summary.hash = Some(hash),
                    Err(error) => return Ok(Some(self.skip(error, size))),
                }
            }
            if !occupant.needs(&summary) {
                self.record(header, occupant, summary, false);
                self.progress.done(1, size);
                return Ok(None);
            }
        }
        hints.items().for_each(|item| self.writer.pack(item));
        let (file, mut unread) = (self.incoming(&header, occupant), size);
        let mut file = self.writer.create_incoming(file);
        loop {
            let part = match parts.try_next().await {
                Ok(Some(part)) => part,
                Ok(None) => break,
                Err(error) => return Ok(Some(self.skip(error, unread))),
            };
            match occupant.is_open() {
                true => file.write(&part).await?,
                false => file.hasher.update(&part),
            }
            unread = unread.saturating_sub(part.len() as u64);
            self.progress.done(0, part.len() as u64);
        }
        summary.hash = Some(file.hasher.finish());
        if occupant.is_open() {
            file.finish().await?;
        }
        self.record(header, occupant, summary, occupant.is_open());
        self.progress.done(1, unread);
        Ok(None)
    }

    fn incoming(&mut self, header: &Header, occupant: Occupant) -> Incoming {
        let file = self.writer.incoming(header.path.clone(), header.attributes);
        let (written, condition) = match header.moved_from {
            Some((written, at)) => {
                (written, Condition::Replaces { pile: at.pile, entry: at.entry })
            }
            None if occupant.may_replace => (file.written, Condition::Overwrite),
            None => (file.written, Condition::Absent),
        };
        Incoming { written, condition, object: header.object.clone(), ..file }
    }

    fn record(&mut self, header: Header, occupant: Occupant, file: Summary, is_sent: bool) {
        let was_there = self.ledger.record(header.path, occupant, file, is_sent);
        self.report.already_there += u64::from(was_there);
    }

    /// Commits what has been sent so far.
    pub async fn flush(&mut self) -> Result<()> {
        let flushed = self.writer.flush().await?;
        self.report.merge(flushed);
        Ok(())
    }

    /// The files that have been committed at `paths`, with their hashes.
    pub async fn committed(&self, paths: &[InnerPath]) -> Result<Vec<Option<FileRecord>>> {
        let nodes = self.writer.destination.look_up(paths, |_, _| true).await?;
        Ok(nodes.into_iter().map(into_file).collect())
    }

    /// Stores copies of committed files, in the order of `placed`.
    pub async fn copy(
        &mut self,
        files: Vec<(Header, FileRecord)>,
        placed: Vec<Placed>,
    ) -> Result<()> {
        let fetcher = self.writer.destination.fetcher();
        self.store(Arc::new(Copies { fetcher, files }), placed).await
    }

    /// The error for a file that was left out because another is at its path.
    pub fn conflict(&self, path: &InnerPath) -> Error {
        Refusal::Differs(self.writer.destination.path_of(path)).into()
    }

    pub async fn finish(mut self) -> Result<Report> {
        for (_, path) in self.ledger.take_conflicts() {
            self.fail(self.conflict(&path));
        }
        if let lost @ 1.. = self.lost.files.into_inner()
            && let Some(session) = self.writer.destination.session()
            && self.writer.condition != Condition::Overwrite
        {
            self.report.warnings.push(format!(
                "{lost} of the files count as different because they lie in blocks of /{} that have \
                 no sound replica; --overwrite stores them again",
                session.dataset.name
            ));
        }
        self.report.merge(self.writer.finish().await?);
        Ok(self.report)
    }
}

fn into_file(node: Option<Node>) -> Option<FileRecord> {
    if let Node::File(file) = node? { Some(file) } else { None }
}
