//! Serving entries, from replicas and from slots alike.
//!
//! A request's entries are read straight into one reply buffer. The datanode checks no file bytes:
//! the client does that, end to end, against checksums that the writer made.
//!
//! A request is first tried from memory alone, on the thread that will encrypt the reply. From the
//! first pile that needs the disk, the rest goes to a thread that may block. That one tells the
//! kernel of all its reads before it waits for any, so the disk works on them together.
//!
//! What a slot lacks is fetched from its outside source, if it has one, and never cached. The
//! worker plans what a slot holds, so a small one keeps the same piles from one epoch to the next.

mod reply;
mod spans;

use std::{fs::File, ops::Range, sync::Arc};

use phdfs_common::{
    buffers::{Buffer, BufferPool},
    format::Block,
    ids::DatasetId,
    limits::{MAX_READ_BYTES, MAX_REQUEST_ITEMS},
    read_ahead::announce,
    transport::{Stream, TransportError},
    wire::{
        Refusal,
        datanode::{PileRead, Read},
    },
};
use reply::ReplyBuilder;
use spans::{is_near, read_spans};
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
/// Copying more bytes or entries than these would hold up the thread's other tasks.
const MAX_UNBLOCKED_BYTES: usize = 1 << 20;
const MAX_UNBLOCKED_ENTRIES: usize = 1024;
/// Each may hold a file open.
const PILES_AT_ONCE: usize = 64;

/// Where a read may look.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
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
    buffers: BufferPool,
}

/// The file that a pile is in, and its index there.
type OpenPile = (Arc<File>, Arc<PileIndex>);

/// Where the wanted entries of one pile lie.
struct Located {
    file: Arc<File>,
    index: Arc<PileIndex>,
    spans: Vec<Range<u64>>,
}

/// A read that is being served.
struct PendingRead {
    reader: Arc<Reader>,
    request: Arc<Read>,
    barred: Barred,
    buffer: Buffer,
    reply: ReplyBuilder,
    /// The piles that are in the reply.
    piles_done: usize,
    scratch: Vec<u8>,
}

impl Reader {
    pub fn new(
        store: Arc<Store>,
        slot_store: Arc<DiskSlotStore>,
        scrubber: Arc<Scrubber>,
        index_cache_bytes: usize,
    ) -> Self {
        Self {
            directories: Directories::new(store.clone()),
            store,
            slot_store,
            scrubber,
            indexes: IndexCache::new(index_cache_bytes),
            buffers: BufferPool::new(MAX_IDLE_BUFFER_BYTES),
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
        let PendingRead { request, buffer, reply, .. } =
            match self.clone().read(request, barred, &mut stream).await {
                Ok(read) => read,
                Err(refusal) => return stream.refuse(refusal).await,
            };
        let mut supplied = Vec::new();
        if let Some(slot) = request.slot {
            self.slot_store.count(slot.dataset, |traffic| {
                traffic.hit_bytes += reply.bytes as u64;
                traffic.missed_bytes += reply.misses().map(|m| m.span.len() as u64).sum::<u64>();
            });
            if slot.is_outside
                && reply.misses().len() > 0
                && let Some(supplier) = self.slot_store.supplier()
            {
                supplied = supplier.fetch(slot.dataset, reply.misses().cloned().collect()).await;
            }
        }
        // Past this the buffer still holds what it carried for another reader.
        let read = buffer.freeze().slice(..reply.bytes);
        let (reply, parts) = reply.finish(read, supplied);
        stream.send(&Ok::<_, Refusal>(reply)).await?;
        for part in parts {
            stream.send_bytes(part).await?;
        }
        Ok(())
    }

    /// Reads all that can be read, into memory that `stream` reserves.
    async fn read(
        self: Arc<Self>,
        request: Read,
        barred: Barred,
        stream: &mut Stream,
    ) -> Result<PendingRead, Refusal> {
        let entries = request.piles.iter().map(|pile| pile.entries.len().max(1)).sum();
        let bytes = request.entries().map(|(_, entry)| entry.span().len()).sum();
        Refusal::check_range("a read's entries", entries, 0..=MAX_REQUEST_ITEMS)?;
        Refusal::check_range("a read's bytes", bytes, 0..=MAX_READ_BYTES)?;
        stream.reserve(bytes).await?;

        let (buffer, request) = (self.buffers.take(bytes), Arc::new(request));
        let (reply, scratch) = Default::default();
        let mut read =
            PendingRead { reader: self, request, barred, buffer, reply, piles_done: 0, scratch };
        if bytes <= MAX_UNBLOCKED_BYTES && entries <= MAX_UNBLOCKED_ENTRIES {
            read.fill_from_memory();
        }
        if read.piles_done < read.request.piles.len() {
            read = spawn_blocking(|| read.fill_from_disk()).await.map_err(|_| Refusal::Stopping)?;
        }
        Ok(read)
    }

    fn open_in_replica(&self, read: &PileRead, reach: Reach) -> Result<OpenPile, Refusal> {
        let PileRead { block, pile, .. } = *read;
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
        read: &PileRead,
        reach: Reach,
    ) -> Result<OpenPile, Refusal> {
        let (at, bad) = ((dataset, read.pile), bad_block(read.block));
        let cached = self.slot_store.find(at).ok_or(Refusal::NotCached)?;
        let found = match reach {
            Reach::Memory => {
                self.slot_store.file_if_open(cached).zip(self.indexes.cached(cached.id, read.pile))
            }
            Reach::Disk => {
                let file = self.slot_store.file(at, cached).map_err(|cause| bad(&cause))?;
                let find = || {
                    let directory = Block(&*file).directory().map_err(|cause| bad(&cause))?;
                    Ok(directory.pile(read.pile).copied())
                };
                self.indexes.get(&file, cached.id, read.pile, find)?.map(|index| (file, index))
            }
        };
        found.ok_or_else(|| bad(&"its copy lacks the pile"))
    }
}

impl PendingRead {
    /// Stops at any trouble, so that only a read of the disk can report damage.
    fn fill_from_memory(&mut self) {
        for pile in &self.request.clone().piles {
            let located = self.locate(pile, Reach::Memory);
            match located.and_then(|located| self.add(pile, located, Reach::Memory)) {
                Ok(()) => {}
                // What a slot holds is known without asking the disk.
                Err(Refusal::NotCached) => self.add_failure(pile, Refusal::NotCached),
                Err(_) => return,
            }
        }
    }

    fn fill_from_disk(mut self) -> Self {
        let request = self.request.clone();
        for piles in request.piles[self.piles_done..].chunks(PILES_AT_ONCE) {
            let locate = |pile: &PileRead| {
                let located = self.locate(pile, Reach::Disk)?;
                if pile.expects_rest {
                    read_ahead(&located.file, &located.index);
                } else if piles.len() > 1 || located.spans.len() > 1 {
                    for run in located.spans.chunk_by(is_near) {
                        announce(&located.file, run[0].start..run[run.len() - 1].end);
                    }
                }
                Ok(located)
            };
            let located: Vec<_> = piles.iter().map(locate).collect();
            for (pile, located) in piles.iter().zip(located) {
                if let Err(refusal) = located.and_then(|at| self.add(pile, at, Reach::Disk)) {
                    self.add_failure(pile, refusal);
                }
            }
        }
        self
    }

    fn locate(&self, pile: &PileRead, reach: Reach) -> Result<Located, Refusal> {
        let (file, index) = match (self.request.slot, self.barred.get(&pile.block)) {
            (_, Some(refusal)) => return Err(refusal.clone()),
            (Some(slot), _) => self.reader.open_in_slot(slot.dataset, pile, reach)?,
            (None, _) => self.reader.open_in_replica(pile, reach)?,
        };
        let mut spans = Vec::with_capacity(pile.entries.len());
        spans.extend(pile.entries.iter().filter_map(|wanted| Some(index.find(wanted)?.span)));
        Ok(Located { file, index, spans })
    }

    fn add(&mut self, pile: &PileRead, located: Located, reach: Reach) -> Result<(), Refusal> {
        let len = located.spans.iter().map(|span| (span.end - span.start) as usize).sum();
        let part = &mut self.buffer[self.reply.bytes..][..len];
        read_spans(&located.file, &located.spans, part, &mut self.scratch, reach)
            .map_err(|cause| bad_block(pile.block)(&cause))?;
        self.reply.add(&self.request, pile, Ok(&located.index));
        self.piles_done += 1;
        Ok(())
    }

    fn add_failure(&mut self, pile: &PileRead, refusal: Refusal) {
        // Asking for what was never there is no sign of damage, and anyone can do it.
        if matches!(refusal, Refusal::BadBlock { .. }) {
            match self.request.slot {
                Some(slot) => _ = self.reader.slot_store.check((slot.dataset, pile.pile)),
                None => self.reader.scrubber.suspect(pile.block, None),
            }
        }
        self.reply.add(&self.request, pile, Err(refusal));
        self.piles_done += 1;
    }
}

/// Has the kernel read a whole pile in order, however its entries are then asked for.
fn read_ahead(file: &File, index: &PileIndex) {
    if index.is_read_ahead_due() {
        announce(file, index.data_span());
    }
}
