//! Finding a pile in a replica, even if the replica's header or directory is damaged.

use std::{
    fs::File,
    num::NonZeroUsize,
    sync::{Arc, Weak},
};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{
    format::{Block, BlockHeader, FormatError, PlacedPile, Salvage},
    ids::{BlockId, PileId},
    wire::Refusal,
};

use super::{Store, bad_block};

const MAX_SALVAGED: NonZeroUsize = NonZeroUsize::new(64).unwrap();

pub(crate) struct Directories {
    store: Arc<Store>,
    /// What was found in each damaged file. Finding it reads the whole file, so it is done once.
    salvaged: Mutex<LruCache<BlockId, (Weak<File>, Salvage)>>,
}

impl Directories {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, salvaged: Mutex::new(LruCache::new(MAX_SALVAGED)) }
    }

    /// Where `pile` lies in `file`, which is the replica of `block`, and the block's header. Blocks.
    pub fn find(
        &self,
        file: &Arc<File>,
        block: BlockId,
        pile: PileId,
    ) -> Result<Option<(BlockHeader, PlacedPile)>, Refusal> {
        match Block(&**file).directory() {
            Ok(directory) => {
                return Ok(directory.pile(pile).copied().map(|placed| (directory.header, placed)));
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
