//! RocksDB: the state in one column family and the replicated log in another. Everything blocks.
//!
//! They share one write-ahead log, so after a power cut both have lost only their newest writes.
//! That is why the state needs no fsync of its own: what it loses is applied again from the log.

use std::{fmt::Display, fs::File, path::Path};

use parking_lot::Mutex;
use phdfs_common::{codec, durable, ids::ClusterId, wire::Refusal};
use rocksdb::{
    BlockBasedOptions, Cache, ColumnFamily, DB, DBCompressionType, Options, ReadOptions, ReadTier,
    SnapshotWithThreadMode, WriteBatch, WriteBufferManager,
};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::{
    recent_changes::RecentChanges,
    state::{Result, View, Visit, Writes, decode, storage},
    wal,
};

pub(crate) const DATABASE_DIR: &str = "rocksdb";
const LOG: &str = "log";
/// A table file is compacted if this share of its rows are deletions.
const MOSTLY_DELETED: f64 = 0.5;
/// The version of the key space. Values carry their own.
pub(crate) const KEY_SPACE_FORMAT: u32 = 1;

pub(crate) struct Database {
    pub db: DB,
    pub synced: wal::SyncMark,
    pub recent_changes: Mutex<RecentChanges>,
    /// After the database, so that it is let go of last.
    pub _lock: File,
    /// Last, so that whoever waits for the namenode to stop finds its directory unlocked.
    pub _running: Option<TaskTrackerToken>,
}

/// Refuses damage in what RocksDB is about to replay, and drops what a crash left half written.
fn check_logs(dir: &Path) -> Result<()> {
    for path in wal::files(dir).map_err(storage)? {
        let unusable = |cause| storage(format!("{path:?}: {cause}"));
        match wal::first_bad_record(&path).map_err(unusable)? {
            None => {}
            Some(wal::BadRecord { offset, is_damage: true }) => {
                return Err(damaged(format_args!("{path:?} has a bad record at byte {offset}")));
            }
            Some(wal::BadRecord { offset, is_damage: false }) => {
                tracing::warn!("dropping the unfinished write at byte {offset} of {path:?}");
                wal::truncate(&path, offset).map_err(unusable)?;
            }
        }
    }
    Ok(())
}

fn damaged(cause: impl Display) -> Refusal {
    storage(format!(
        "its database is damaged, and a start would lose changes that were acknowledged: {cause}. \
         If most namenodes are sound, remove this one with `phdfs admin namenode remove`, and add \
         it again with an empty data directory and a new id. Otherwise save what can be read with \
         `phdfs admin backup FILE --namenode-config CONFIG`, then run `phdfs admin restore` and \
         `phdfs admin recover`, as docs/recipes/recovery.md describes"
    ))
}

impl Database {
    pub fn open(dir: &Path, cache_bytes: usize) -> Result<Self> {
        let lock = durable::lock_dir(dir).map_err(storage)?;
        durable::create_private_dir(&dir.join(DATABASE_DIR)).map_err(storage)?;
        check_logs(&dir.join(DATABASE_DIR))?;
        let cache = Cache::new_lru_cache(cache_bytes);
        let mut tables = BlockBasedOptions::default();
        tables.set_block_cache(&cache);
        // Every new file asks whether its name is taken, and nearly always it is not.
        tables.set_bloom_filter(10.0, false);
        // Indexes and filters grow with the files, so they are cached in parts, like the rest.
        tables.set_cache_index_and_filter_blocks(true);
        tables.set_index_type(rocksdb::BlockBasedIndexType::TwoLevelIndexSearch);
        tables.set_partition_filters(true);
        tables.set_pin_top_level_index_and_filter(true);

        let mut options = Options::default();
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        options.set_block_based_table_factory(&tables);
        options.set_compression_type(DBCompressionType::Lz4);
        options.set_write_buffer_size(cache_bytes / 8);
        options.set_memtable_prefix_bloom_ratio(0.02);
        options.set_memtable_whole_key_filtering(true);
        let buffers =
            WriteBufferManager::new_write_buffer_manager_with_cache(cache_bytes / 2, false, cache);
        options.set_write_buffer_manager(&buffers);
        options.set_max_total_wal_size(cache_bytes as u64);
        // Deleted rows would otherwise take their space until new ones happen to be merged with them.
        options.add_compact_on_deletion_collector_factory(0, 0, MOSTLY_DELETED);
        options.set_keep_log_file_num(4);
        options.set_max_log_file_size(16 << 20);

        // An entry is seldom read again, and soon purged.
        let mut for_log = options.clone();
        for_log.set_compression_type(DBCompressionType::None);

        let families = [("default", options.clone()), (LOG, for_log)];
        let db =
            DB::open_cf_with_opts(&options, dir.join(DATABASE_DIR), families).map_err(|error| {
                match error.kind() {
                    rocksdb::ErrorKind::Corruption => damaged(error),
                    _ => storage(error),
                }
            })?;
        durable::sync_parent(&dir.join(DATABASE_DIR)).map_err(storage)?;
        let synced = wal::SyncMark::open(&dir.join(DATABASE_DIR)).map_err(storage)?;
        let (found, expected) = (db.latest_sequence_number(), synced.get());
        if found < expected {
            return Err(damaged(format_args!("its log ends at write {found} of {expected}")));
        }
        Ok(Self { db, synced, recent_changes: Mutex::default(), _lock: lock, _running: None })
    }

    /// Marks a new database as this member's, or checks that it is. Gives its origin: the backup
    /// that its log starts from, or 0. `origin` is that of a new one.
    pub fn claim(&self, cluster: ClusterId, member: u64, origin: u64) -> Result<u64> {
        let Some(stored) = self.load::<(u32, ClusterId, u64, u64)>("identity")? else {
            self.save("identity", &(KEY_SPACE_FORMAT, cluster, member, origin))?;
            return Ok(origin);
        };
        match stored {
            (KEY_SPACE_FORMAT, owner, id, origin) if (owner, id) == (cluster, member) => Ok(origin),
            (KEY_SPACE_FORMAT, owner, id, _) => Err(storage(format!(
                "it belongs to namenode {id} of cluster {owner}, not to namenode {member} of {cluster}"
            ))),
            (format, ..) => Err(storage(format!(
                "its format version {format} is unknown to this build of phdfs"
            ))),
        }
    }

    /// Reads one of the member's own records, which lie beside the log and are not replicated.
    pub fn load<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.db.get_cf(self.log(), key).map_err(storage)?.map(|value| decode(&value)).transpose()
    }

    /// Writes such a record, and syncs it.
    pub fn save(&self, key: &str, record: &impl Serialize) -> Result<()> {
        self.db.put_cf(self.log(), key, codec::encode(record)).map_err(storage)?;
        self.sync()
    }

    pub fn log(&self) -> &ColumnFamily {
        self.db.cf_handle(LOG).expect("the family is opened with the database")
    }

    /// The state as it is now, whatever is applied later.
    pub fn view(&self) -> StateView<'_> {
        StateView(self.db.snapshot(), ReadTier::All)
    }

    /// The same, but it never blocks: what is not in memory is a storage error.
    pub fn cached_view(&self) -> StateView<'_> {
        StateView(self.db.snapshot(), ReadTier::BlockCache)
    }

    /// Changes the state, whole or not at all.
    pub fn write(&self, writes: &Writes) -> Result<()> {
        let mut batch = WriteBatch::default();
        for (key, value) in writes {
            match value {
                Some(value) => batch.put(key, value),
                None => batch.delete(key),
            }
        }
        self.db.write(batch).map_err(storage)
    }

    /// Starts to write out what is only in memory. Deletions free no space until they are in a file.
    pub fn start_flush(&self) -> Result<()> {
        let mut options = rocksdb::FlushOptions::default();
        options.set_wait(false);
        self.db.flush_opt(&options).map_err(storage)
    }

    /// Makes every write so far survive a power cut.
    pub fn sync(&self) -> Result<()> {
        let number = self.db.latest_sequence_number();
        self.db.flush_wal(true).map_err(storage)?;
        self.synced.set(number).map_err(storage)
    }
}

pub(crate) struct StateView<'a>(SnapshotWithThreadMode<'a, DB>, ReadTier);

impl StateView<'_> {
    fn options(&self) -> ReadOptions {
        let mut options = ReadOptions::default();
        options.set_read_tier(self.1);
        options
    }
}

impl View for StateView<'_> {
    fn get_raw(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.0.get_opt(key, self.options()).map_err(storage)
    }

    fn scan(&self, prefix: &[u8], from: &[u8], visit: &mut Visit) -> Result<()> {
        let mut options = self.options();
        // The bound also keeps the iterator from wading through deleted rows beyond it.
        options.set_iterate_range(rocksdb::PrefixRange(prefix));
        let mut rows = self.0.raw_iterator_opt(options);
        rows.seek(from.max(prefix));
        while let Some((key, value)) = rows.item() {
            if !visit(key, value)? {
                break;
            }
            rows.next();
        }
        rows.status().map_err(storage)
    }
}
