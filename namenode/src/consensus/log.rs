//! The replicated log and the vote.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
};

use openraft::{
    LogState, RaftLogReader,
    entry::RaftEntry,
    storage::{IOFlushed, RaftLogStorage},
    type_config::alias::{EntryOf, LogIdOf, VoteOf},
};
use phdfs_common::{codec, limits::MAX_FRAME_BYTES};
use rocksdb::{ReadOptions, WriteBatch};
use tokio::sync::mpsc;

use super::{Types, on_database};
use crate::{
    database::Database,
    state::{decode, keys, storage},
};

const ENTRIES: u8 = b'E';
const VOTE: &str = "vote";
const PURGED: &str = "purged";
/// One append to a follower ends at the entry that takes it past this size.
const APPEND_BYTES: usize = 4 << 20;
/// A larger one could make an append that fits in no message, and the log would never pass it.
pub(super) const MAX_COMMAND_BYTES: usize = MAX_FRAME_BYTES - APPEND_BYTES - (1 << 20);
const MAX_UNSYNCED_APPENDS: usize = 1024;

#[derive(Clone)]
pub(crate) struct Log {
    database: Arc<Database>,
    unsynced: mpsc::Sender<IOFlushed<Types>>,
}

fn entry_key(index: u64) -> Vec<u8> {
    keys::key(ENTRIES, &[index])
}

fn entries_in(database: &Database, indexes: Range<u64>) -> rocksdb::DBRawIterator<'_> {
    let mut options = ReadOptions::default();
    options.set_iterate_range(entry_key(indexes.start)..entry_key(indexes.end.max(indexes.start)));
    options.fill_cache(false);
    database.db.raw_iterator_cf_opt(database.log(), options)
}

/// One fsync covers all the appends that came while the one before it ran, and consensus goes on
/// answering meanwhile.
async fn sync_appends(database: Arc<Database>, mut unsynced: mpsc::Receiver<IOFlushed<Types>>) {
    let mut waiting = Vec::new();
    while unsynced.recv_many(&mut waiting, MAX_UNSYNCED_APPENDS).await > 0 {
        let synced =
            on_database(&database, Database::sync).await.map_err(|error| error.to_string());
        waiting
            .drain(..)
            .for_each(|done| done.io_completed(synced.clone().map_err(io::Error::other)));
    }
}

impl Log {
    pub fn new(database: Arc<Database>) -> Self {
        let (unsynced, receiver) = mpsc::channel(MAX_UNSYNCED_APPENDS);
        tokio::spawn(sync_appends(database.clone(), receiver));
        Self { database, unsynced }
    }

    async fn read(
        &self,
        indexes: Range<u64>,
        most_bytes: usize,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        on_database(&self.database, move |database| {
            let (mut entries, mut bytes) = (Vec::new(), 0);
            let mut rows = entries_in(database, indexes);
            rows.seek_to_first();
            while let Some(value) = rows.value().filter(|_| bytes < most_bytes) {
                bytes += value.len();
                entries.push(decode(value)?);
                rows.next();
            }
            rows.status().map(|()| entries).map_err(storage)
        })
        .await
    }

    async fn write(
        &self,
        fill: impl FnOnce(&mut WriteBatch, &rocksdb::ColumnFamily) + Send + 'static,
    ) -> io::Result<()> {
        on_database(&self.database, |database| {
            let mut batch = WriteBatch::default();
            fill(&mut batch, database.log());
            database.db.write(batch).map_err(storage)
        })
        .await
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        let start = match range.start_bound() {
            Bound::Included(&first) => first,
            Bound::Excluded(&before) => before + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, usize::MAX).await
    }

    async fn limited_get_log_entries(
        &mut self,
        start: u64,
        end: u64,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        self.read(start..end, APPEND_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        on_database(&self.database, |database| database.load(VOTE)).await
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        on_database(&self.database, |database| {
            let last_purged_log_id: Option<LogIdOf<Types>> = database.load(PURGED)?;
            let mut rows = entries_in(database, 0..u64::MAX);
            rows.seek_to_last();
            rows.status().map_err(storage)?;
            let last = rows.value().map(decode::<EntryOf<Types>>).transpose()?;
            let last_log_id = last.map(|entry| entry.log_id()).or(last_purged_log_id);
            Ok(LogState { last_purged_log_id, last_log_id })
        })
        .await
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        let vote = *vote;
        on_database(&self.database, move |database| database.save(VOTE, &vote)).await
    }

    async fn append<I>(&mut self, entries: I, synced: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
        I::IntoIter: Send,
    {
        let entries: Vec<_> = entries.into_iter().collect();
        self.write(move |batch, log| {
            for entry in entries {
                batch.put_cf(log, entry_key(entry.index()), codec::encode(&entry));
            }
        })
        .await?;
        self.unsynced.send(synced).await.map_err(|_| io::Error::other("the log has stopped"))
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let first = entry_key(last.map_or(0, |last| last.index() + 1));
        self.write(|batch, log| batch.delete_range_cf(log, first, entry_key(u64::MAX))).await
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.write(move |batch, log| {
            batch.put_cf(log, PURGED, codec::encode(&last));
            batch.delete_range_cf(log, entry_key(0), entry_key(last.index() + 1));
        })
        .await
    }
}
