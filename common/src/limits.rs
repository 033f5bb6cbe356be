//! The limits that clients and nodes both enforce. `docs/reference/semantics.md` lists them for users.

use std::time::Duration;

/// The longest path, in bytes of UTF-8.
pub const MAX_PATH_BYTES: usize = 4096;
/// The longest name of a file, directory, dataset or snapshot, in bytes of UTF-8.
pub const MAX_NAME_BYTES: usize = 255;
/// The largest file. Its list of pieces must fit in one message.
pub const MAX_FILE_BYTES: u64 = 1 << 40;
/// The most replicas a dataset can ask for.
pub const MAX_REPLICATION: u8 = 16;
/// The most data blocks in a stripe.
pub const MAX_DATA_SHARDS: u8 = 16;
/// The most parity blocks in a stripe.
pub const MAX_PARITY_SHARDS: u8 = 4;
/// The most snapshots of one dataset.
pub const MAX_SNAPSHOTS: usize = 1024;
/// The most readers and writers that one dataset names.
pub const MAX_RIGHTS: usize = 512;
/// The most bytes of field patterns that a dataset remembers.
pub const MAX_SCHEMA_BYTES: usize = 16 << 10;
/// The most that [`ObjectMetadata::max_bytes`](crate::stored::ObjectMetadata::max_bytes) may be.
pub const MAX_OBJECT_METADATA_BYTES: usize = 256 << 10;
/// The most multipart uploads and other unfinished writes in one dataset.
pub const MAX_UPLOADS: usize = 10_000;

/// The most file bytes in a pile, and so in an entry.
pub const MAX_PILE_DATA_BYTES: u32 = 4 << 20;
/// The largest zstd dictionary, as it is stored and as it is used.
pub const MAX_DICTIONARY_BYTES: u32 = 128 << 10;
/// The most entries in a pile.
pub const MAX_PILE_ENTRIES: u32 = 8192;
/// The most bytes in a pile's names section.
pub const MAX_PILE_NAMES_BYTES: u32 = 2 << 20;
/// The file bytes at which a block closes.
pub const BLOCK_DATA_BYTES: u64 = 64 << 20;
/// The number of entries at which a block closes, so that its commit stays small.
pub const BLOCK_ENTRIES: usize = 16_384;
/// A block is tiny, and worth merging with others, if this many like it would fit in one.
pub const TINY_BLOCKS_PER_BLOCK: u64 = 8;
/// The most piles in a block.
pub const MAX_BLOCK_PILES: u32 = 4096;
/// The largest block file that a datanode accepts.
pub const MAX_BLOCK_BYTES: u64 = 128 << 20;

/// The largest encoded message.
pub const MAX_FRAME_BYTES: usize = 32 << 20;
/// The most paths, piles or entries that one request can name.
pub const MAX_REQUEST_ITEMS: usize = 65_536;
/// The most file bytes that one read request can ask for.
pub const MAX_READ_BYTES: usize = 8 << 20;

/// The largest config, certificate or key file.
pub(crate) const MAX_CONFIG_BYTES: u64 = 1 << 20;
/// The longest duration of any setting: 100 years.
pub const MAX_DURATION: Duration = Duration::from_hours(36_525 * 24);

/// The descriptors that this process may have open.
pub fn max_open_files() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
}
