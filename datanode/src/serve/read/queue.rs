//! Making reads wait their turn when there are more than the processor can serve at once.
//!
//! Served all together, thousands of reads would each move so slowly that their callers would take
//! the datanode for dead, and send them again. Those that wait are served in the order they came,
//! and their callers are told that they have not been forgotten.

use std::{pin::pin, time::Duration};

use phdfs_common::{
    transport::{MAX_QUEUE_WAIT, QUEUED_NOTICE_EVERY, Stream, TransportError, cores},
    wire::{Refusal, datanode::ReadReply},
};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, timeout},
};

use super::PART_BYTES;

const READS_PER_CORE: usize = 64;
/// Just before the first keepalive would be sent.
const FIRST_NOTICE_AFTER: Duration = Duration::from_millis(300);

/// Reads of one part have a queue of their own, so they never wait behind long ones.
pub(super) struct Queue([Semaphore; 2]);

impl Queue {
    pub fn new() -> Self {
        Self([(); 2].map(|()| Semaphore::new(READS_PER_CORE * cores())))
    }

    /// Waits for the turn of a read of so many bytes. There is none if that takes too long.
    pub async fn turn(
        &self,
        bytes: usize,
        stream: &mut Stream,
    ) -> Result<Option<SemaphorePermit<'_>>, TransportError> {
        let mut turn = pin!(self.0[usize::from(bytes > PART_BYTES)].acquire());
        let (deadline, mut pause) = (Instant::now() + MAX_QUEUE_WAIT, FIRST_NOTICE_AFTER);
        while Instant::now() < deadline {
            if let Ok(turn) = timeout(pause, &mut turn).await {
                stream.set_queued(false);
                // A short read would be done before the next was looked at. The others would then
                // wait for the thread and not here, where their callers are told of it.
                tokio::task::yield_now().await;
                return Ok(turn.ok());
            }
            stream.set_queued(true);
            stream.send(&Ok::<_, Refusal>(ReadReply::default())).await?;
            pause = QUEUED_NOTICE_EVERY;
        }
        Ok(None)
    }
}
