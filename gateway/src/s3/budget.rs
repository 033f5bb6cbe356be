//! The memory that transfers may hold, whatever their number and size.

use std::{sync::Arc, time::Duration};

use phdfs_client::internal::SparePiles;
use s3s::{S3Result, s3_error};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::shared::{download::MAX_HELD_BYTES, upload::BLOCK_BYTES};

/// Each kind has its own, so that large transfers never hold up small ones.
pub(super) struct Budgets {
    pub small_uploads: Budget,
    pub large_uploads: Budget,
    pub downloads: Budget,
    /// What large uploads have let go of.
    pub spare: SparePiles,
}

pub(super) struct Budget {
    whole: Arc<Semaphore>,
    /// The part of it that one access key may have, so that its slow callers stop nobody else.
    share: Arc<Semaphore>,
    bytes: usize,
    /// The most that one transfer holds at a time.
    bytes_each: u64,
    patience: Duration,
}

impl Budgets {
    pub fn new(patience: Duration) -> Self {
        let budget = |bytes, bytes_each| {
            let whole = Arc::new(Semaphore::new(bytes));
            Budget { share: whole.clone(), whole, bytes, bytes_each, patience }
        };
        Self {
            small_uploads: budget(128 << 20, u64::MAX),
            large_uploads: budget(512 << 20, 4 * BLOCK_BYTES as u64),
            downloads: budget(512 << 20, MAX_HELD_BYTES),
            spare: SparePiles::new(128 << 20),
        }
    }

    /// The same budgets, as one more access key may use them.
    pub fn share(&self) -> Self {
        let share = |budget: &Budget| {
            let share = Semaphore::new(budget.bytes / 4 * 3).into();
            Budget { whole: budget.whole.clone(), share, ..*budget }
        };
        Self {
            small_uploads: share(&self.small_uploads),
            large_uploads: share(&self.large_uploads),
            downloads: share(&self.downloads),
            spare: self.spare.clone(),
        }
    }
}

impl Budget {
    /// Waits for room for a transfer of `bytes`.
    pub async fn reserve(&self, bytes: u64) -> S3Result<Vec<OwnedSemaphorePermit>> {
        let take = |from: &Arc<Semaphore>| {
            from.clone().acquire_many_owned(bytes.min(self.bytes_each) as u32)
        };
        let room =
            async { Some(vec![take(&self.share).await.ok()?, take(&self.whole).await.ok()?]) };
        let room = tokio::time::timeout(self.patience, room).await.ok().flatten();
        room.ok_or_else(|| s3_error!(SlowDown, "the gateway has too many transfers in hand"))
    }
}
