//! The memory that transfers may hold, whatever their number and size.

use std::{sync::Arc, time::Duration};

use phdfs_client::internal::SparePiles;
use s3s::{S3Result, s3_error};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::shared::upload::BLOCK_BYTES;

/// Each kind has its own, so that large transfers never hold up small ones.
pub(super) struct Budgets {
    pub small_uploads: Budget,
    pub large_uploads: Budget,
    pub downloads: Budget,
    /// What large uploads have let go of.
    pub spare: SparePiles,
}

pub(super) struct Budget {
    bytes: Arc<Semaphore>,
    /// The most that one transfer holds at a time.
    bytes_each: u64,
    patience: Duration,
}

impl Budgets {
    pub fn new(patience: Duration) -> Self {
        let budget = |bytes, bytes_each| Budget {
            bytes: Semaphore::new(bytes).into(),
            bytes_each,
            patience,
        };
        Self {
            small_uploads: budget(128 << 20, u64::MAX),
            large_uploads: budget(512 << 20, 4 * BLOCK_BYTES as u64),
            downloads: budget(512 << 20, 16 << 20),
            spare: SparePiles::new(128 << 20),
        }
    }
}

impl Budget {
    /// Waits for room for a transfer of `bytes`.
    pub async fn reserve(&self, bytes: u64) -> S3Result<OwnedSemaphorePermit> {
        let room = self.bytes.clone().acquire_many_owned(bytes.min(self.bytes_each) as u32);
        let room = tokio::time::timeout(self.patience, room).await.ok().and_then(Result::ok);
        room.ok_or_else(|| s3_error!(SlowDown, "the gateway has too many transfers in hand"))
    }
}
