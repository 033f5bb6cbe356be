//! The cache of pile tables. A block never changes, so nothing in it is ever stale.

use std::{
    fs::File,
    sync::Arc,
    time::{Duration, Instant},
};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    format::{Block, FormatError, Table},
    ids::{BlockId, PileId},
};

/// What the cache itself spends on a table.
const OVERHEAD_BYTES: usize = 176;
const READ_AHEAD_EVERY: Duration = Duration::from_millis(500);

/// A pile's table, and where the pile starts in its block.
pub(crate) struct PileIndex {
    pub offset: u64,
    pub table: Table,
    read_ahead_at: Mutex<Option<Instant>>,
}

impl PileIndex {
    /// Says yes to only the first of the requests that find the pile on its way from the disk.
    pub fn is_read_ahead_due(&self) -> bool {
        let mut last = self.read_ahead_at.lock();
        let is_due = last.is_none_or(|last| last.elapsed() > READ_AHEAD_EVERY);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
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
        self.cached.lock().tables.get(&(block, pile)).cloned()
    }

    /// A pile's index, read from `file` if need be, or `None` if the block has no such pile.
    pub fn get(
        &self,
        file: &File,
        block: BlockId,
        pile: PileId,
    ) -> Result<Option<Arc<PileIndex>>, FormatError> {
        if let Some(index) = self.cached(block, pile) {
            return Ok(Some(index));
        }
        let directory = Block(file).directory()?;
        let Some(placed) = directory.pile(pile) else { return Ok(None) };
        let index = Arc::new(PileIndex {
            offset: placed.offset,
            table: Block(file).table(placed)?,
            read_ahead_at: Mutex::default(),
        });

        let mut cached = self.cached.lock();
        if cached.tables.put((block, pile), index.clone()).is_none() {
            cached.bytes += index.cost();
        }
        while cached.bytes > self.max_bytes {
            cached.bytes -= cached.tables.pop_lru().map_or(0, |(_, oldest)| oldest.cost());
        }
        Ok(Some(index))
    }
}
