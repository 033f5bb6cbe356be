//! Writing files.
//!
//! A [`Writer`] packs files into piles and piles into blocks, in memory. A full block is sent down
//! a pipeline of datanodes while the next one fills, and kept until it is on disk, so that it can be
//! sent to other datanodes if those fail. Then one command commits all its files. Commits go in
//! order, and none follows a failed one.
//!
//! Where the dataset asks for it, files pass through a [`compressor`] before they are packed.
//!
//! Whatever stores many files hands them to the [`ingest`] loop, which compares them with what is
//! stored and feeds a writer. The writer's [`destination`] is a cluster or a local directory.

mod compressor;
mod destination;
mod file_list;
mod gateway;
mod ingest;
mod ledger;
mod lost_blocks;
mod outline;
mod packer;
mod session;
mod spare;

use std::{collections::VecDeque, sync::Arc, time::SystemTime};

use bytes::Bytes;
use compressor::Compressor;
use derive_setters::Setters;
use destination::{CommitTurn, Destination, Receipt};
pub(crate) use file_list::{
    Copies, FileList, Header, PART_BYTES, Parts, PiledFiles, Whole, hash_all,
};
pub use gateway::GatewayFile;
pub(crate) use ingest::Ingest;
pub use outline::outline;
pub(crate) use packer::Hints;
use packer::{Data, Incoming, Item, Packer};
use phdfs_common::{
    clock::Timestamp,
    content_hash::{ContentHash, ContentHasher},
    format::PileBuilder,
    limits::{BLOCK_DATA_BYTES, MAX_FILE_BYTES, MAX_PILE_DATA_BYTES, MAX_REPLICATION},
    path::{InnerPath, StorePath},
    stored::{Attributes, Change, Condition, DatasetRecord, OperationKind},
    wire::{Refusal, change::Outcome},
};
use session::Session;
pub use spare::SparePiles;
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Error, Report, Result,
    connection::{Connection, Operation},
    error::Detail,
    local_copy::Draft,
};

const MIN_PILE_BYTES: usize = 4 << 10;
/// Two overlap one block's transfer with another's fsync. More gain nothing.
const MAX_BLOCKS_IN_FLIGHT: usize = 2;
/// One more may wait for its commit, for which it keeps its list of files but not their bytes.
const MAX_UNCOMMITTED_BLOCKS: usize = MAX_BLOCKS_IN_FLIGHT + 1;

/// How to write.
#[derive(Clone, Debug, Setters)]
#[setters(strip_option)]
pub struct WriteOptions {
    /// The replication of a dataset that the write creates. One that exists must already have it.
    pub(crate) replication: Option<u8>,
    /// Replaces files that are stored with other contents, where they would be refused.
    pub(crate) overwrite: bool,
    /// Compresses files with zstd, or stops that. The dataset remembers it for later writes, and by
    /// default a write does as the dataset says. Files that are stored already stay as they are.
    pub(crate) compress: Option<bool>,
    /// The most file bytes in a pile, from 4 KiB to the default of 4 MiB.
    pub(crate) pile_bytes: usize,
    /// The most file bytes in a block, from one pile to the default of 64 MiB.
    block_bytes: usize,
    #[setters(skip)]
    pub(crate) needs_all_replicas: bool,
}

impl Default for WriteOptions {
    fn default() -> Self {
        Self {
            replication: None,
            overwrite: false,
            compress: None,
            pile_bytes: MAX_PILE_DATA_BYTES as usize,
            block_bytes: BLOCK_DATA_BYTES as usize,
            needs_all_replicas: false,
        }
    }
}

impl WriteOptions {
    /// One block fills while the others are in flight, and all must fit in the client's budget.
    pub(crate) fn block_bytes_for(&self, connection: &Connection) -> usize {
        self.block_bytes.min(connection.fetcher.budget_bytes / (MAX_BLOCKS_IN_FLIGHT + 1))
    }

    pub(crate) fn compresses(&self) -> bool {
        self.compress == Some(true)
    }

    /// Settles whether to compress, for a dataset whose setting is `present`. If these options
    /// differ from that, the dataset is told.
    pub(crate) async fn settle_compression(
        &mut self,
        connection: &Connection,
        dataset: &DatasetRecord,
        present: bool,
    ) -> Result<()> {
        let (dataset, is_on) = (dataset.current.dataset, *self.compress.get_or_insert(present));
        if is_on != present {
            connection.namenodes.submit(Change::SetCompression { dataset, is_on }).await?;
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { pile_bytes: pile, block_bytes: block, .. } = *self;
        let pile_sizes = MIN_PILE_BYTES..=MAX_PILE_DATA_BYTES as usize;
        Refusal::check_range("a pile's bytes", pile, pile_sizes)?;
        Refusal::check_range("a block's bytes", block, pile..=BLOCK_DATA_BYTES as usize)?;
        self.replication.map(check_replication).transpose().map(drop)
    }
}

/// What is kept of a file or directory beside its contents. By default: the time of writing, and
/// the mode 644 or 755.
#[derive(Clone, Copy, Debug, Default, Setters)]
#[setters(strip_option)]
pub struct Metadata {
    /// Sets the time of the last change.
    mtime: Option<SystemTime>,
    /// Sets the Unix permission bits.
    mode: Option<u32>,
}

impl Metadata {
    #[doc(hidden)]
    pub fn or_default(self, mode: u32) -> Attributes {
        let mtime = self.mtime.map_or_else(Timestamp::now, Timestamp::from);
        Attributes { mtime, mode: self.mode.unwrap_or(mode) & 0o777 }
    }
}

/// Stores many files at the cost of a few requests for each block.
///
/// Files appear a block at a time, each one whole. Only [`Writer::flush`] and [`Writer::finish`]
/// promise that they are stored: a writer that is dropped loses what it still holds.
///
/// ```no_run
/// # async fn example(client: phdfs_client::Client) -> phdfs_client::Result<()> {
/// let mut writer = client.writer("/pets/train", Default::default()).await?;
/// writer.add("cat/1.jpg", b"...").await?;
/// writer.add("cat/2.jpg", b"...").await?;
/// writer.finish().await?.into_result()?;
/// # Ok(()) }
/// ```
pub struct Writer {
    destination: Arc<Destination>,
    dir: InnerPath,
    condition: Condition,
    compressor: Option<Compressor>,
    packer: Packer,
    last_written: Timestamp,
    in_flight: VecDeque<oneshot::Receiver<Vec<Bytes>>>,
    uncommitted: VecDeque<AbortOnDropHandle<Result<Receipt>>>,
    last_turn: Option<oneshot::Receiver<()>>,
    report: Report,
    /// What became of each file that has been committed, if that is being tracked.
    outcomes: Option<Vec<Result<bool>>>,
    failure: Option<Error>,
    created_dataset: bool,
    /// Present if its files are to appear together.
    staged_for: Option<Operation>,
}

impl Writer {
    /// A writer below the directory `dir`, and its dataset, which is created if it is missing.
    pub(crate) async fn start(
        connection: &Connection,
        dir: &str,
        mut options: WriteOptions,
    ) -> Result<(Self, DatasetRecord)> {
        let StorePath { tree, inner } = dir.parse()?;
        options.check()?;
        if tree.snapshot.is_some() {
            return Err(Refusal::ReadOnly(tree.to_string()).into());
        }
        let connection = &connection.for_command(format!("write {}", tree.path_of(inner.as_str())));
        let ensure = Change::EnsureDataset { name: tree.dataset, replication: options.replication };
        let Outcome::Dataset { record, is_new, compresses } =
            connection.namenodes.submit(ensure).await?
        else {
            return Err(Detail::Unexpected.into());
        };
        options.settle_compression(connection, &record, compresses).await?;
        let writer = Self::to_dataset(connection, record.clone(), &options);
        Ok((Self { dir: inner, created_dataset: is_new, ..writer }, record))
    }

    /// A writer whose files all appear when it finishes.
    pub(crate) async fn start_atomic(
        connection: &Connection,
        dir: &str,
        options: WriteOptions,
    ) -> Result<Self> {
        let kind = OperationKind::Staged { may_displace: false };
        let operation =
            Operation::new(connection, &format!("write {dir}"), None, &dir.parse()?, kind);
        let (writer, _) = Self::start(&operation.connection, dir, options).await?;
        Ok(Self { staged_for: Some(operation), created_dataset: false, ..writer })
    }

    /// A writer to a dataset that is known to exist. It compresses only if `options` say so.
    pub(crate) fn to_dataset(
        connection: &Connection,
        dataset: DatasetRecord,
        options: &WriteOptions,
    ) -> Self {
        let session = Session::new(connection.clone(), dataset, options.needs_all_replicas);
        let block_bytes = options.block_bytes_for(connection);
        Self::new(Destination::Cluster(session.into()), block_bytes, options)
    }

    /// A writer to a local directory, which gains nothing from large blocks.
    pub(crate) fn to_draft(draft: Arc<Draft>, options: &WriteOptions) -> Self {
        Self::new(Destination::Local(draft), MAX_PILE_DATA_BYTES as usize, options)
    }

    fn new(destination: Destination, block_bytes: usize, options: &WriteOptions) -> Self {
        Self {
            destination: destination.into(),
            dir: InnerPath::default(),
            condition: if options.overwrite { Condition::Overwrite } else { Condition::Absent },
            compressor: options
                .compresses()
                .then(|| Compressor::new(options.pile_bytes, block_bytes)),
            packer: Packer::new(options.pile_bytes, block_bytes as u64),
            last_written: Timestamp(0),
            in_flight: VecDeque::new(),
            uncommitted: VecDeque::new(),
            last_turn: None,
            report: Report::default(),
            outcomes: None,
            failure: None,
            created_dataset: false,
            staged_for: None,
        }
    }

    /// A file at `path`, below the dataset, with the next place in write order.
    fn incoming(&mut self, path: InnerPath, attributes: Attributes) -> Incoming {
        self.last_written = Timestamp::now().max(Timestamp(self.last_written.0 + 1));
        let (written, condition) = (self.last_written, self.condition);
        Incoming { path, attributes, written, condition, object: None }
    }

    fn describe(&mut self, path: &str, metadata: Metadata) -> Result<Incoming> {
        let path = self.dir.join(path)?;
        if path == self.dir {
            return Err(Error::invalid("path", "a file needs a name"));
        }
        Ok(self.incoming(path, metadata.or_default(0o644)))
    }

    /// Adds a file at `path`, below the writer's directory. Missing directories are made.
    pub async fn add(&mut self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        self.add_with(path, Metadata::default(), contents).await
    }

    /// Adds a file with its metadata.
    pub async fn add_with(
        &mut self,
        path: &str,
        metadata: Metadata,
        contents: impl AsRef<[u8]>,
    ) -> Result<()> {
        let file = self.describe(path, metadata)?;
        self.add_incoming(file, contents.as_ref(), None).await
    }

    /// Adds a whole file. A caller that has the `hash` of its contents saves the writer that work.
    async fn add_incoming(
        &mut self,
        file: Incoming,
        contents: &[u8],
        hash: Option<ContentHash>,
    ) -> Result<()> {
        if contents.len() > self.packer.pile_bytes {
            let mut writer = self.create_incoming(file);
            writer.write(contents).await?;
            return writer.finish().await;
        }
        let hash = hash.or_else(|| Some(ContentHash::of(contents)));
        self.pack(Item::File(file, Data::plain(contents), hash));
        self.send_full(false).await
    }

    fn pack(&mut self, item: Item) {
        match &mut self.compressor {
            Some(compressor) => compressor.push(item),
            None => self.packer.add(item),
        }
    }

    /// Packs the batches that the compressor must give up: with `is_flush`, all.
    async fn pack_compressed(&mut self, is_flush: bool) -> Result<()> {
        let Some(compressor) = &mut self.compressor else { return Ok(()) };
        while let Some(batch) = compressor.next(is_flush).await {
            let batch = batch.inspect_err(|error| self.failure = Some(error.clone()))?;
            batch.into_iter().for_each(|item| self.packer.add(item));
        }
        Ok(())
    }

    /// Starts a file of any size, to be written a part at a time.
    pub fn create(&mut self, path: &str, metadata: Metadata) -> Result<FileWriter<'_>> {
        let file = self.describe(path, metadata)?;
        Ok(self.create_incoming(file))
    }

    fn create_incoming(&mut self, file: Incoming) -> FileWriter<'_> {
        FileWriter {
            writer: self,
            file,
            packed_bytes: 0,
            hasher: Default::default(),
            is_hashed: true,
            held: Vec::new(),
        }
    }

    /// Adds a directory, which may stay empty, or sets the metadata of one that exists.
    pub async fn add_dir(&mut self, path: &str, metadata: Metadata) -> Result<()> {
        self.add_inner_dir(self.dir.join(path)?, metadata.or_default(0o755)).await
    }

    pub(crate) async fn add_inner_dir(&mut self, path: InnerPath, dir: Attributes) -> Result<()> {
        self.pack(Item::Dir(path, dir));
        self.send_full(false).await
    }

    /// Says that the files added from here to the next call are likely to be read together, so
    /// that a reader of one may be sent the others.
    pub fn start_group(&mut self) {
        self.pack(Item::StartGroup);
    }

    /// Puts the next `files` files, of `bytes` in all, in one pile if a pile can hold them.
    pub fn keep_together(&mut self, files: usize, bytes: u64) {
        self.pack(Item::KeepTogether { files, bytes });
    }

    async fn send_full(&mut self, is_end: bool) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.pack_compressed(false).await?;
        let blocks = self.packer.take_full();
        let count = blocks.len();
        // Started before any wait, so that cancelling the wait loses no block.
        for (number, block) in blocks.into_iter().enumerate() {
            let (done, next_turn) = oneshot::channel();
            let after = self.last_turn.replace(next_turn);
            let turn = CommitTurn { after, done, is_last: is_end && number + 1 == count };
            let (destination, (on_stored, stored)) = (self.destination.clone(), oneshot::channel());
            let task = tokio::spawn(async move { destination.write(block, on_stored, turn).await });
            self.in_flight.push_back(stored);
            self.uncommitted.push_back(AbortOnDropHandle::new(task));
        }
        self.wait_until(MAX_BLOCKS_IN_FLIGHT, MAX_UNCOMMITTED_BLOCKS).await
    }

    async fn wait_until(&mut self, in_flight: usize, mut uncommitted: usize) -> Result<()> {
        while self.in_flight.len() > in_flight {
            let stored = (&mut self.in_flight[0]).await;
            self.in_flight.pop_front();
            match stored {
                Ok(piles) => self.packer.spare.keep_unshared(piles),
                // Its task says why.
                Err(_) => uncommitted = 0,
            }
        }
        while self.uncommitted.len() > uncommitted {
            let outcome = (&mut self.uncommitted[0]).await;
            self.uncommitted.pop_front();
            match outcome.map_err(Error::from).flatten() {
                Ok(Receipt { report, outcomes }) => {
                    self.report.merge(report);
                    if let Some(tracked) = &mut self.outcomes {
                        tracked.extend(outcomes);
                    }
                }
                Err(error) => {
                    self.in_flight.clear();
                    self.uncommitted.clear();
                    self.failure = Some(error.clone());
                    if let Some(session) = self.destination.session()
                        && self.created_dataset
                    {
                        session.remove_new_dataset(&error).await;
                    }
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    /// Stores everything added so far, and reports on it since the last flush. Each flush closes a
    /// block, and many small blocks are slow to read.
    pub async fn flush(&mut self) -> Result<Report> {
        self.drain(false).await
    }

    /// Stores everything added so far and ends the write. Files that were refused are in the
    /// report, and do not make this an error, unless the writer is atomic.
    pub async fn finish(mut self) -> Result<Report> {
        let report = self.drain(true).await;
        self.destination.end().await;
        let Some(operation) = &self.staged_for else { return report };
        let publish = async {
            let report = report?.into_result()?.0;
            operation.publish(&[], None).await.map(|()| report)
        };
        let published = publish.await;
        if published.is_err() {
            operation.give_up(false).await;
        }
        published
    }

    /// Drops what has not appeared yet, and frees its space without the wait that follows a drop.
    pub async fn abort(mut self) -> Result<()> {
        self.uncommitted.clear();
        self.destination.end().await;
        match &self.staged_for {
            Some(operation) => operation.end().await,
            None => Ok(()),
        }
    }

    async fn drain(&mut self, is_end: bool) -> Result<Report> {
        self.pack_compressed(true).await?;
        self.packer.close_block();
        self.send_full(is_end).await?;
        self.wait_until(0, 0).await?;
        self.packer.spare.release();
        // An atomic writer must still know of a failure when it finishes.
        Ok(if self.staged_for.is_some() {
            self.report.clone()
        } else {
            std::mem::take(&mut self.report)
        })
    }
}

/// A file being written in parts. If it is dropped unfinished, the file does not appear.
pub struct FileWriter<'a> {
    writer: &'a mut Writer,
    file: Incoming,
    packed_bytes: usize,
    hasher: ContentHasher,
    is_hashed: bool,
    /// The next piece. It is packed only once more bytes show that it is not the last.
    held: Vec<u8>,
}

impl FileWriter<'_> {
    /// Appends `bytes`.
    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        let pile_bytes = self.writer.packer.pile_bytes;
        // The limit is on the number of pieces, so smaller piles lower it.
        let most = MAX_FILE_BYTES as usize / MAX_PILE_DATA_BYTES as usize * pile_bytes;
        let size = self.packed_bytes + self.held.len() + bytes.len();
        if size > most {
            let what = format!("the size of {}", self.file.path.as_str());
            Refusal::check_range(&what, size, 0..=most)?;
        }
        while !bytes.is_empty() {
            if self.held.len() == pile_bytes {
                let data = Data::plain(std::mem::take(&mut self.held));
                let (file, is_first) = (self.file.clone(), self.packed_bytes == 0);
                self.writer.pack(Item::Piece { file, data, is_first });
                self.packed_bytes += pile_bytes;
                self.writer.send_full(false).await?;
            }
            if self.held.is_empty() {
                self.held = self.writer.packer.spare.take();
                self.held.reserve_exact(PileBuilder::CAPACITY);
            }
            let (part, rest) = bytes.split_at(bytes.len().min(pile_bytes - self.held.len()));
            self.held.extend_from_slice(part);
            if self.is_hashed {
                self.hasher.update(part);
            }
            bytes = rest;
        }
        Ok(())
    }

    /// Ends the file. It appears when the [`Writer`] commits its last piece.
    pub async fn finish(self) -> Result<()> {
        let Self { writer, file, packed_bytes, hasher, is_hashed, held } = self;
        let hash = is_hashed.then(|| hasher.finish());
        if packed_bytes == 0 {
            writer.pack(Item::File(file, Data::plain(&held), hash));
            writer.packer.spare.keep(held);
        } else {
            writer.pack(Item::LastPiece(file, Data::plain(held), hash));
        }
        writer.send_full(false).await
    }
}

pub(crate) fn check_replication(replication: u8) -> Result<u8> {
    Refusal::check_range("replication", replication.into(), 1..=MAX_REPLICATION.into())?;
    Ok(replication)
}
