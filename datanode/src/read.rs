//! Serving entries, from replicas and from slots alike.
//!
//! A request's entries are read straight into one reply buffer. The datanode checks no file bytes:
//! the client does that, end to end, against checksums that the writer made.
//!
//! A request is first tried from memory alone, on the thread that will encrypt the reply. From the
//! first pile that needs the disk, the rest goes to a thread that may block. That one tells the
//! kernel of all its reads before it waits for any, so the disk works on them together.

mod replica;
mod slot;
mod spans;

use std::{fs::File, ops::Range, sync::Arc};

use bytes::Bytes;
use phdfs_common::{
    buffers::{Buffer, BufferPool},
    limits::{MAX_READ_BYTES, MAX_REQUEST_ITEMS},
    read_ahead::announce,
    transport::Stream,
    wire::{Refusal, datanode::PileRead},
};
use spans::{is_near, read_spans};
use tokio::task::spawn_blocking;

use crate::{
    directories::Directories,
    index::{IndexCache, PileIndex},
    scrub::Scrubber,
    shelf::DiskShelf,
    store::{Store, bad_block},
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
    shelf: Arc<DiskShelf>,
    scrubber: Arc<Scrubber>,
    pub directories: Directories,
    indexes: IndexCache,
    buffers: BufferPool,
}

/// The file that a pile is in, and its index there.
type OpenPile = (Arc<File>, Arc<PileIndex>);

/// Where a kind of request finds its piles, and what its reply says of them. Each pile is noted
/// once, in order, with the `offset` that the reply's bytes have reached before it.
trait Source: Send + 'static {
    fn open(&self, reader: &Reader, pile: &PileRead, reach: Reach) -> Result<OpenPile, Refusal>;

    /// Notes that those of the wanted entries which `index` has were read.
    fn note_read(&mut self, pile: &PileRead, index: &PileIndex, offset: usize);

    /// Notes that none was, and gives the number of zeros that are to stand in their place.
    fn note_failure(
        &mut self,
        reader: &Reader,
        pile: &PileRead,
        refusal: Refusal,
        offset: usize,
    ) -> usize;
}

/// Where the wanted entries of one pile lie.
struct Located {
    file: Arc<File>,
    index: Arc<PileIndex>,
    spans: Vec<Range<u64>>,
}

/// A reply, as far as it has come.
struct Draft<S> {
    reader: Arc<Reader>,
    source: S,
    buffer: Buffer,
    piles: usize,
    bytes: usize,
    scratch: Vec<u8>,
}

fn wanted_bytes(pile: &PileRead) -> usize {
    pile.entries.iter().map(|entry| entry.span().len()).sum()
}

impl Reader {
    pub fn new(
        store: Arc<Store>,
        shelf: Arc<DiskShelf>,
        scrubber: Arc<Scrubber>,
        index_cache_bytes: usize,
    ) -> Self {
        Self {
            directories: Directories::new(store.clone()),
            store,
            shelf,
            scrubber,
            indexes: IndexCache::new(index_cache_bytes),
            buffers: BufferPool::new(MAX_IDLE_BUFFER_BYTES),
        }
    }

    /// Gives `source` back with every pile noted, and the bytes, for which `stream` reserves room.
    async fn read<S: Source>(
        self: Arc<Self>,
        source: S,
        piles: Vec<PileRead>,
        stream: &mut Stream,
    ) -> Result<(S, Bytes), Refusal> {
        let entries = piles.iter().map(|pile| pile.entries.len().max(1)).sum();
        let bytes = piles.iter().map(wanted_bytes).sum();
        Refusal::check_range("a read's entries", entries, 0..=MAX_REQUEST_ITEMS)?;
        Refusal::check_range("a read's bytes", bytes, 0..=MAX_READ_BYTES)?;
        stream.reserve(bytes).await?;

        let (buffer, scratch) = (self.buffers.take(bytes), Vec::new());
        let mut draft = Draft { reader: self, source, buffer, piles: 0, bytes: 0, scratch };
        if bytes <= MAX_UNBLOCKED_BYTES && entries <= MAX_UNBLOCKED_ENTRIES {
            draft.fill_from_memory(&piles);
        }
        if draft.piles < piles.len() {
            let filled = spawn_blocking(move || draft.fill_from_disk(&piles));
            draft = filled.await.map_err(|_| Refusal::Stopping)?;
        }
        Ok((draft.source, draft.buffer.freeze().slice(..draft.bytes)))
    }
}

impl<S: Source> Draft<S> {
    /// Stops at any trouble, so that only a read of the disk can report damage.
    fn fill_from_memory(&mut self, piles: &[PileRead]) {
        for pile in piles {
            let located = self.locate(pile, Reach::Memory);
            match located.and_then(|located| self.add(pile, located, Reach::Memory)) {
                Ok(()) => {}
                // What a slot holds is known without asking the disk.
                Err(Refusal::NotCached) => self.add_failure(pile, Refusal::NotCached),
                Err(_) => return,
            }
        }
    }

    fn fill_from_disk(mut self, piles: &[PileRead]) -> Self {
        for piles in piles[self.piles..].chunks(PILES_AT_ONCE) {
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
        let (file, index) = self.source.open(&self.reader, pile, reach)?;
        let mut spans = Vec::with_capacity(pile.entries.len());
        spans.extend(pile.entries.iter().filter_map(|wanted| Some(index.find(wanted)?.span)));
        Ok(Located { file, index, spans })
    }

    fn add(&mut self, pile: &PileRead, located: Located, reach: Reach) -> Result<(), Refusal> {
        let len = located.spans.iter().map(|span| (span.end - span.start) as usize).sum();
        let part = &mut self.buffer[self.bytes..][..len];
        read_spans(&located.file, &located.spans, part, &mut self.scratch, reach)
            .map_err(|cause| bad_block(pile.block)(&cause))?;
        self.source.note_read(pile, &located.index, self.bytes);
        (self.piles, self.bytes) = (self.piles + 1, self.bytes + len);
        Ok(())
    }

    fn add_failure(&mut self, pile: &PileRead, refusal: Refusal) {
        let len = self.source.note_failure(&self.reader, pile, refusal, self.bytes);
        // The buffer still holds what it carried for another reader.
        self.buffer[self.bytes..][..len].fill(0);
        (self.piles, self.bytes) = (self.piles + 1, self.bytes + len);
    }
}

/// Has the kernel read a whole pile in order, however its entries are then asked for.
fn read_ahead(file: &File, index: &PileIndex) {
    if index.is_read_ahead_due() {
        announce(file, index.data_span());
    }
}
