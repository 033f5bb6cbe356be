//! Files that are kept open between reads.

use std::{fs::File, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{ids::BlockId, limits::max_open_files};

pub(crate) type OpenFiles = Mutex<LruCache<BlockId, Arc<File>>>;

/// Keeps up to `most`, and no more than a quarter of the process's descriptors.
pub(crate) fn open_files(most: u64) -> OpenFiles {
    let capacity = NonZeroUsize::new((max_open_files() / 4).min(most) as usize);
    Mutex::new(LruCache::sparse(capacity.unwrap_or(NonZeroUsize::MIN)))
}
