//! Serving entries, from replicas and from slots alike.
//!
//! A reply is sent in parts that fit the core's cache, each as soon as it is read. The datanode
//! checks no whole entry: the client does that, end to end, against checksums that the writer made.
//!
//! A part is first tried from memory alone, on the thread that will encrypt it. From the first pile
//! that needs the disk, the rest goes to a thread that may block. That one tells the kernel of all
//! the request's remaining reads before it waits for any, so the disk works on them together.
//!
//! What a slot lacks is fetched from its outside source, if it has one, and never cached. The
//! worker plans what a slot holds, so a small one keeps the same piles from one epoch to the next.

mod long;
mod part;
mod queue;
mod rebuild;
mod reply;
pub(super) mod spans;
mod upcoming;

use std::{
    fs::File,
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
};

use long::LongEntry;
use part::Part;
use phdfs_common::{
    buffers::BufferPool,
    format::Block,
    ids::{BlockId, DatasetId, PileId},
    limits::{MAX_READ_BYTES, MAX_REQUEST_ITEMS},
    transport::{Stream, TransportError, in_turn},
    wire::{Refusal, datanode::Read, slots::SlotOf},
};
pub(crate) use rebuild::{Addresses, Decoder};
use tokio::task::spawn_blocking;

use crate::{
    maintain::scrub::Scrubber,
    serve::gate::Barred,
    store::{
        Store, bad_block,
        directories::Directories,
        index::{IndexCache, PileIndex},
        slots::DiskSlotStore,
    },
};

const MAX_IDLE_BUFFER_BYTES: usize = 64 << 20;
/// A part of a reply has no more than these, or one entry.
const PART_BYTES: usize = 256 << 10;
const PART_ENTRIES: usize = 1024;
/// A part that is rebuilt costs a request to several datanodes, so a usual read is one part.
const REBUILT_PART_BYTES: usize = 3 << 19;
/// Copying more than this would hold up the thread's other tasks.
const MAX_UNBLOCKED_BYTES: usize = 1 << 20;
/// The most upcoming piles of one request that are read ahead.
const MAX_UPCOMING: usize = 1024;

/// Where a read may look.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    /// It fails where it would have to wait for the disk.
    Memory,
    Disk,
}

pub(crate) struct Reader {
    store: Arc<Store>,
    slot_store: Arc<DiskSlotStore>,
    scrubber: Arc<Scrubber>,
    pub directories: Directories,
    indexes: IndexCache,
    pub(super) buffers: BufferPool,
    decoder: Decoder,
    stripes: rebuild::Stripes,
    upcoming: upcoming::Upcoming,
    queue: queue::Queue,
}

/// The file that a pile is in, and its index there.
type OpenPile = (Arc<File>, Arc<PileIndex>);

/// A read that is being served.
struct PendingRead {
    reader: Arc<Reader>,
    request: Read,
    barred: Barred,
    is_announced: AtomicBool,
}

/// Refuses a read that is too large, and drops its surplus hints, before any work is done on it.
pub(super) fn apply_limits(read: &mut Read) -> Result<(), Refusal> {
    read.upcoming.truncate(MAX_UPCOMING);
    read.upcoming.shrink_to_fit();
    let bytes = read.entries.iter().map(|entry| entry.span().len()).sum();
    Refusal::check_range("a read's rebuilt blocks", read.rebuilds.len(), 0..=read.entries.len())?;
    if read.slot.is_some() && !read.rebuilds.is_empty() {
        return Err(Refusal::Malformed("a slot has no stripes".into()));
    }
    Refusal::check_range("a read's entries", read.entries.len(), 0..=MAX_REQUEST_ITEMS)?;
    Refusal::check_range("a read's bytes", bytes, 0..=MAX_READ_BYTES)
}

impl Reader {
    pub fn new(
        store: Arc<Store>,
        slot_store: Arc<DiskSlotStore>,
        scrubber: Arc<Scrubber>,
        decoder: Decoder,
        index_cache_bytes: usize,
    ) -> Self {
        Self {
            directories: Directories::new(store.clone()),
            store,
            slot_store,
            scrubber,
            decoder,
            stripes: rebuild::Stripes::default(),
            indexes: IndexCache::new(index_cache_bytes),
            buffers: BufferPool::new(MAX_IDLE_BUFFER_BYTES),
            upcoming: upcoming::Upcoming::new(),
            queue: queue::Queue::new(),
        }
    }

    /// Answers a read. Its `barred` blocks are refused.
    pub async fn serve(
        self: Arc<Self>,
        request: Read,
        barred: Barred,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        stream.receive_end().await?;
        let bytes = request.entries.iter().map(|entry| entry.span().len()).sum();
        match self.queue.turn(bytes, &mut stream).await? {
            Some(turn) => in_turn(turn, self.clone().send(request, barred, stream)).await,
            None => stream.refuse(Refusal::Busy).await,
        }
    }

    async fn send(
        self: Arc<Self>,
        request: Read,
        barred: Barred,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        let request_bytes = size_of_val(&request.entries[..]);
        let read =
            Arc::new(PendingRead { reader: self, request, barred, is_announced: false.into() });
        read.read_upcoming().await;
        let mut start = 0;
        loop {
            let (end, bytes) = read.next_part(start);
            if let Err(refusal) = stream.reserve(request_bytes + bytes).await {
                return stream.refuse(refusal).await;
            }
            let is_last = end == read.request.entries.len();
            let is_local = read.request.rebuilds.is_empty();
            match if is_local { LongEntry::open(&read, start).await } else { None } {
                Some(entry) => entry.send(&mut stream, is_last).await?,
                None => read.send_part(start..end, bytes, &mut stream, is_last).await?,
            }
            if is_last {
                return Ok(());
            }
            start = end;
        }
    }

    fn open_in_replica(
        &self,
        block: BlockId,
        pile: PileId,
        reach: Reach,
    ) -> Result<OpenPile, Refusal> {
        let found = match reach {
            Reach::Memory => self.store.file_if_open(block).zip(self.indexes.cached(block, pile)),
            Reach::Disk => {
                let file = self.store.file(block)?;
                let find = || Ok(self.directories.find(&file, block, pile)?.map(|found| found.1));
                self.indexes.get(&file, block, pile, find)?.map(|index| (file, index))
            }
        };
        found.ok_or(Refusal::NoSuchEntry { block, pile, entry: 0 })
    }

    fn open_in_slot(
        &self,
        dataset: DatasetId,
        block: BlockId,
        pile: PileId,
        reach: Reach,
    ) -> Result<OpenPile, Refusal> {
        let (at, bad) = ((dataset, pile), bad_block(block));
        let cached = self.slot_store.find(at).ok_or(Refusal::NotCached)?;
        let found = match reach {
            Reach::Memory => {
                self.slot_store.file_if_open(cached).zip(self.indexes.cached(cached.id, pile))
            }
            Reach::Disk => {
                let file = self.slot_store.file(at, cached).map_err(|cause| bad(&cause))?;
                let find = || {
                    let directory = Block(&*file).directory().map_err(|cause| bad(&cause))?;
                    Ok(directory.pile(pile).copied())
                };
                self.indexes.get(&file, cached.id, pile, find)?.map(|index| (file, index))
            }
        };
        found.ok_or_else(|| bad(&"its copy lacks the pile"))
    }
}

impl PendingRead {
    /// Where the part that has the entries from `start` on ends, and its bytes.
    fn next_part(&self, start: usize) -> (usize, usize) {
        // An outside source is asked for all that is missing at once.
        let (most_entries, most_bytes) = match self.request.is_outside() {
            true => (usize::MAX, usize::MAX),
            false if self.request.rebuilds.is_empty() => (PART_ENTRIES, PART_BYTES),
            false => (PART_ENTRIES, REBUILT_PART_BYTES),
        };
        let (mut end, mut bytes) = (start, 0);
        for entry in self.request.entries[start..].iter().take(most_entries) {
            if bytes + entry.span().len() > most_bytes && end > start {
                break;
            }
            (end, bytes) = (end + 1, bytes + entry.span().len());
        }
        (end, bytes)
    }

    async fn send_part(
        self: &Arc<Self>,
        entries: Range<usize>,
        bytes: usize,
        stream: &mut Stream,
        is_last: bool,
    ) -> Result<(), TransportError> {
        let (reply, mut bytes) = if self.request.rebuilds.is_empty() {
            let mut part = Part::new(self.clone(), entries, self.reader.buffers.take(bytes));
            if bytes > MAX_UNBLOCKED_BYTES || !part.fill_from_memory() {
                part = spawn_blocking(|| part.fill_from_disk())
                    .await
                    .map_err(|_| TransportError::Cut)?;
            }
            part.finish().await
        } else {
            self.reader.rebuild(&self.request, &self.request.entries[entries], &self.barred).await
        };
        let last = bytes.pop().unwrap_or_default();
        stream.queue(&Ok::<_, Refusal>(reply)).await?;
        for bytes in bytes {
            stream.send_bytes(bytes).await?;
        }
        stream.send_part(last, is_last).await
    }

    fn open(&self, block: BlockId, pile: PileId, reach: Reach) -> Result<OpenPile, Refusal> {
        match (self.request.slot, self.barred.get(&block)) {
            (_, Some(refusal)) => Err(refusal.clone()),
            (Some(SlotOf { dataset, .. }), _) => {
                self.reader.open_in_slot(dataset, block, pile, reach)
            }
            (None, _) => self.reader.open_in_replica(block, pile, reach),
        }
    }
}
