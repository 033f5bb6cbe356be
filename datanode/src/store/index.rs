//! The cache of pile tables. A block never changes, so nothing in it is ever stale.

use std::{
    fs::File,
    ops::Range,
    slice,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    buffers::prefetch,
    checksum::crc32c,
    format::{Block, PlacedPile, Table, TableEntry},
    ids::{BlockId, PileId},
    read_ahead::{Loader, is_cached},
    wire::{Refusal, datanode::EntryRead},
};

use super::bad_block;

/// What the cache itself spends on a table.
const OVERHEAD_BYTES: usize = 184;
const READ_AHEAD_EVERY: Duration = Duration::from_millis(500);

/// A pile's table, and where the pile starts in its block.
pub(crate) struct PileIndex {
    offset: u64,
    table: Table,
    is_on_disk: AtomicBool,
    read_ahead_at: Mutex<Option<Instant>>,
    /// Spares it one eviction. Keeping the exact order of use would cost each read more cache misses.
    was_used: AtomicBool,
}

impl PileIndex {
    /// Finds an entry, if the pile has it as it is described.
    pub fn find(&self, wanted: &EntryRead) -> Option<&TableEntry> {
        self.table.entries().get(wanted.entry as usize).filter(|entry| entry.len == wanted.len)
    }

    /// Where an entry lies in the block.
    pub fn span(&self, entry: &TableEntry) -> Range<u64> {
        let start = self.offset + u64::from(entry.offset);
        start..start + u64::from(entry.len)
    }

    /// Where the chunks that hold a part of an entry lie in the block, and their checksums.
    pub fn chunks<'a>(
        &'a self,
        entry: &'a TableEntry,
        part: Range<u32>,
    ) -> (Range<u64>, &'a [u32]) {
        let size = entry.chunk_bytes();
        let chunks = part.start / size..part.end.div_ceil(size);
        let edge = |chunk: u32| self.span(entry).start + u64::from(entry.len.min(chunk * size));
        let sums = self.table.chunk_sums(entry).get(chunks.start as usize..chunks.end as usize);
        (edge(chunks.start)..edge(chunks.end), sums.unwrap_or_default())
    }

    /// Where the bytes lie that must be read for `wanted`: the entry, or the chunks around its range.
    pub fn span_to_read(&self, entry: &TableEntry, wanted: &EntryRead) -> Range<u64> {
        if wanted.range.is_some() { self.chunks(entry, wanted.span()).0 } else { self.span(entry) }
    }

    /// Takes a part of an entry out of the `chunks` around it, if those match their checksums.
    pub fn check_range<'a>(
        &self,
        entry: &TableEntry,
        part: Range<u32>,
        chunks: &'a [u8],
    ) -> Option<&'a [u8]> {
        let (size, sums) = (entry.chunk_bytes(), self.chunks(entry, part.clone()).1);
        let is_sound = chunks.chunks(size as usize).map(crc32c).eq(sums.iter().copied());
        chunks.get((part.start % size) as usize..)?.get(..part.len()).filter(|_| is_sound)
    }

    /// The writer's checksum of a part of an entry that is made of whole chunks.
    pub fn sum(&self, entry: &TableEntry, part: Range<u32>) -> u32 {
        self.table.joined_sums(entry, part)
    }

    /// Where the pile's file bytes lie in the block.
    pub fn data_span(&self) -> Range<u64> {
        let len = self.table.entries().last().map_or(0, |last| last.offset + last.len);
        self.offset..self.offset + u64::from(len)
    }

    /// Whether the pile seems to be in the page cache. Once it is not, that holds until it has been
    /// [read ahead](Self::read_ahead), since asking brings in the one page that is asked about.
    pub fn is_in_memory(&self, file: &File) -> bool {
        if !self.is_on_disk.load(Relaxed) && !is_cached(file, self.data_span()) {
            self.is_on_disk.store(true, Relaxed);
        }
        !self.is_on_disk.load(Relaxed)
    }

    /// Has the kernel read the whole pile. If another thread is doing so, it waits until `deadline`.
    pub fn read_ahead(&self, file: &File, loader: &Loader, deadline: Instant) {
        let Some(mut last) = self.read_ahead_at.try_lock_until(deadline) else { return };
        if last.is_none_or(|last| last.elapsed() > READ_AHEAD_EVERY) {
            self.is_on_disk.store(true, Relaxed);
            loader.load(file, self.data_span());
            *last = Some(Instant::now());
        }
        self.is_on_disk.store(false, Relaxed);
    }

    fn cost(&self) -> usize {
        self.table.bytes() + OVERHEAD_BYTES
    }
}

pub(crate) struct IndexCache {
    max_bytes: usize,
    cached: Mutex<Cached>,
}

struct Cached {
    tables: LruCache<(BlockId, PileId), Arc<PileIndex>>,
    bytes: usize,
}

impl IndexCache {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, cached: Mutex::new(Cached { tables: LruCache::unbounded(), bytes: 0 }) }
    }

    pub fn cached(&self, block: BlockId, pile: PileId) -> Option<Arc<PileIndex>> {
        let index = self.cached.lock().tables.peek(&(block, pile)).cloned()?;
        index.was_used.store(true, Relaxed);
        Some(index)
    }

    /// Makes finding `entries` cheap for the next moment. Each takes several cache misses, which the
    /// processor cannot overlap when a system call lies between one entry and the next.
    pub fn preload(&self, entries: &[EntryRead]) {
        let cached = self.cached.lock();
        let find = |wanted: &EntryRead| {
            let index = cached.tables.peek(&(wanted.block, wanted.pile))?;
            prefetch(slice::from_ref(&**index));
            Some((index, wanted.entry as usize))
        };
        for (index, entry) in entries.iter().filter_map(find).collect::<Vec<_>>() {
            prefetch(index.table.entries().get(entry..=entry).unwrap_or_default());
        }
    }

    /// A pile's index, read from `file` if need be, or `None` if `find` finds no such pile there.
    pub fn get(
        &self,
        file: &File,
        block: BlockId,
        pile: PileId,
        find: impl FnOnce() -> Result<Option<PlacedPile>, Refusal>,
    ) -> Result<Option<Arc<PileIndex>>, Refusal> {
        if let Some(index) = self.cached(block, pile) {
            return Ok(Some(index));
        }
        let Some(placed) = find()? else { return Ok(None) };
        let table = Block(file).table(&placed).map_err(|cause| bad_block(block)(&cause))?;
        Ok(Some(self.add((block, pile), &placed, table)))
    }

    pub fn add(&self, at: (BlockId, PileId), placed: &PlacedPile, table: Table) -> Arc<PileIndex> {
        let (is_on_disk, read_ahead_at, was_used) = (false.into(), Mutex::default(), true.into());
        let index = Arc::new(PileIndex {
            offset: placed.offset,
            table,
            is_on_disk,
            read_ahead_at,
            was_used,
        });
        let mut cached = self.cached.lock();
        if cached.tables.put(at, index.clone()).is_none() {
            cached.bytes += index.cost();
        }
        while cached.bytes > self.max_bytes
            && let Some((at, oldest)) = cached.tables.pop_lru()
        {
            match oldest.was_used.swap(false, Relaxed) {
                true => _ = cached.tables.put(at, oldest),
                false => cached.bytes -= oldest.cost(),
            }
        }
        index
    }
}
