//! Reading one file in several steps.

use std::{ops::RangeBounds, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use phdfs_common::{path::StorePath, stored::FileRecord};

use crate::{Client, ErrorKind, Result, fetch::within};

/// A file as it was when it was looked up. Its ranges never mix two versions of it.
///
/// It pins nothing, so reads can fail once the file is replaced or deleted.
#[derive(Clone)]
pub struct StoredFile {
    client: Client,
    path: Arc<StorePath>,
    record: Arc<Mutex<Arc<FileRecord>>>,
}

impl Client {
    /// Looks a file up, to read ranges of it with no further call to a namenode.
    pub async fn stored_file(&self, path: &str) -> Result<StoredFile> {
        let path = self.connection.traced(path)?;
        let record = self.connection.file(&path).await?;
        Ok(StoredFile::new(self.clone(), path, record))
    }
}

impl StoredFile {
    pub(super) fn new(client: Client, path: StorePath, record: FileRecord) -> Self {
        Self { client, path: Arc::new(path), record: Arc::new(Mutex::new(Arc::new(record))) }
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.record.lock().size
    }

    #[doc(hidden)]
    pub fn record(&self) -> Arc<FileRecord> {
        self.record.lock().clone()
    }

    /// Reads the part of the file that lies within `range`. Reading a small file whole fetches
    /// those that are likely to follow, as [`Client::read`] does.
    pub async fn read_range(&self, range: impl RangeBounds<u64>) -> Result<Bytes> {
        let (Self { client, path, .. }, record) = (self, self.record());
        let range = within(&range, record.size);
        if let [piece] = record.pieces()
            && range.start == 0
            && range.end >= record.size
            && let Some(bytes) = client.guesses.by_piece(&path.tree, piece, record.group()).await
        {
            return Ok(bytes);
        }
        let read = async |record: &FileRecord| {
            let pieces = record.file_pieces();
            let bytes = client.connection.fetcher.read_range(pieces, &range).await;
            bytes.map_err(|error| error.reading(path))
        };
        match read(&record).await {
            // Compaction may have moved the same file to other piles.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let moved = Arc::new(client.connection.file(path).await?);
                if !moved.has_same_contents(&record) {
                    return Err(error);
                }
                *self.record.lock() = moved.clone();
                read(&moved).await
            }
            outcome => outcome,
        }
    }
}
