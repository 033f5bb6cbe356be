//! Finding a pile in a replica, even if the replica's header or directory is damaged.

use std::{
    fs::File,
    num::NonZeroUsize,
    sync::{Arc, Weak},
};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    format::{Block, BlockHeader, Directory, FormatError, PlacedPile, Salvage},
    ids::{BlockId, PileId},
    wire::Refusal,
};

use super::{Store, bad_block};

const MAX_SALVAGED: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// A directory with more piles is kept, since reading it for each of them would take quadratic time.
const MANY_PILES: usize = 64;
/// They take 200 KB each at most.
const MAX_LONG: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// Something about each block, with the file that it was read from.
type ByBlock<T> = Mutex<LruCache<BlockId, (Weak<File>, T)>>;

pub(crate) struct Directories {
    store: Arc<Store>,
    /// Those with many piles.
    long: ByBlock<Arc<Directory>>,
    /// What was found in each damaged file. Finding it reads the whole file, so it is done once.
    salvaged: ByBlock<Salvage>,
}

impl Directories {
    pub fn new(store: Arc<Store>) -> Self {
        let (long, salvaged) = (LruCache::new(MAX_LONG).into(), LruCache::new(MAX_SALVAGED).into());
        Self { store, long, salvaged }
    }

    fn read(&self, file: &Arc<File>, block: BlockId) -> Result<Arc<Directory>, FormatError> {
        if let Some((of, directory)) = self.long.lock().get(&block)
            && of.as_ptr() == Arc::as_ptr(file)
        {
            return Ok(directory.clone());
        }
        let directory = Arc::new(Block(&**file).directory()?);
        if directory.piles.len() > MANY_PILES {
            self.long.lock().put(block, (Arc::downgrade(file), directory.clone()));
        }
        Ok(directory)
    }

    /// Where `pile` lies in `file`, which is the replica of `block`, and the block's header. Blocks.
    pub fn find(
        &self,
        file: &Arc<File>,
        block: BlockId,
        pile: PileId,
    ) -> Result<Option<(BlockHeader, PlacedPile)>, Refusal> {
        match self.read(file, block) {
            Ok(directory) => {
                return Ok(directory.pile(pile).map(|placed| (directory.header.clone(), *placed)));
            }
            Err(FormatError::Parity) => return Ok(None),
            Err(_) => {}
        }
        self.store.set_damaged(block, true);
        // Held while the file is read, so that readers who come together share the work.
        let mut salvaged = self.salvaged.lock();
        if salvaged.peek(&block).is_some_and(|(of, _)| of.as_ptr() != Arc::as_ptr(file)) {
            salvaged.pop(&block);
        }
        let read = || Salvage::of(&[&**file], block).map(|found| (Arc::downgrade(file), found));
        let (_, salvage) =
            salvaged.try_get_or_insert(block, read).map_err(|cause| bad_block(block)(&cause))?;
        match salvage.directory.pile(pile) {
            Some(placed) => Ok(Some((salvage.directory.header.clone(), *placed))),
            // It may be the pile whose id is lost. Only the namenode can tell, and it is about to.
            None if salvage.has_pile_without_id() && !self.store.is_salvaged(block) => {
                Err(Refusal::AwaitsRepair(block))
            }
            None => Err(bad_block(block)(&format!("pile {pile} is in a part that is lost"))),
        }
    }
}
