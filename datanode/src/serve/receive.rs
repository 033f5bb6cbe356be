//! Taking a block from the pipeline.
//!
//! Each part is passed downstream and written to a draft as it arrives. Only when the writer's
//! length and checksum match, and the draft reads as the block it claims to be, is it synced and
//! given its name. Only then is the writer answered.

use std::sync::Arc;

use bytes::Bytes;
use phdfs_common::{
    buffers::{BufferPool, HUGE_PAGE_BYTES},
    format::{Block, BlockHeader},
    ids::{BlockId, DatasetId},
    limits::{MAX_BLOCK_BYTES, MAX_READ_BYTES, MAX_REPLICATION, max_open_files},
    stored::Stripe,
    transport::{Dialer, Identity, Role, Stream, TransportError, Upload},
    wire::{
        Peer, Refusal,
        datanode::{WriteStep, Written},
    },
};
use tokio::{
    sync::{Semaphore, mpsc},
    task::spawn_blocking,
};

use crate::store::{Store, bad_block};

/// A block is taken off the network and written in slices of this size, however it was cut into
/// parts. One arrives while the last is written.
const SLICE_BYTES: usize = HUGE_PAGE_BYTES;
/// Each holds a blocking thread, and reads need those too. More are refused, not queued: pipelines
/// that wait for each other in a ring would never move.
const MAX_UPLOADS: u64 = 128;
/// An upload has a draft and a connection downstream, and most descriptors are for other uses.
const DESCRIPTORS_PER_UPLOAD: u64 = 16;
const MAX_IDLE_BUFFER_BYTES: usize = 32 << 20;

pub(crate) struct Receiver {
    store: Arc<Store>,
    dialer: Arc<Dialer>,
    buffers: BufferPool,
    uploads: Semaphore,
}

enum ToDisk {
    Bytes(Bytes),
    /// Without this, the end of the channel means that the writer gave up.
    Complete,
}

impl Receiver {
    pub fn new(store: Arc<Store>, dialer: Arc<Dialer>) -> Self {
        let uploads = (max_open_files() / DESCRIPTORS_PER_UPLOAD).clamp(1, MAX_UPLOADS);
        Self {
            store,
            dialer,
            buffers: BufferPool::new(MAX_IDLE_BUFFER_BYTES),
            uploads: Semaphore::new(uploads as usize),
        }
    }

    pub async fn serve(
        &self,
        caller: &Identity,
        block: BlockId,
        downstream: Vec<Peer>,
        dataset: Option<DatasetId>,
        mut stream: Stream,
    ) -> Result<(), TransportError> {
        stream.acknowledge()?;
        // What a datanode passes on has been let in once already.
        if caller.role != Role::Datanode
            && let Err(refusal) = stream.reserve_or_refuse(SLICE_BYTES).await
        {
            return stream.refuse(refusal).await;
        }
        let answer = match self.receive(block, &downstream, dataset, &mut stream).await {
            Err(TransportError::Stalled) => Err(Refusal::TooSlow),
            answer => answer?,
        };
        if let Err(refusal) = &answer {
            tracing::warn!("did not store block {block}: {refusal}");
        }
        stream.send_last(&answer).await
    }

    async fn receive(
        &self,
        block: BlockId,
        downstream: &[Peer],
        mut dataset: Option<DatasetId>,
        stream: &mut Stream,
    ) -> Result<Result<Written, Refusal>, TransportError> {
        let most = usize::from(MAX_REPLICATION);
        if let Err(refusal) = Refusal::check_range("a pipeline", downstream.len() + 1, 1..=most) {
            return Ok(Err(refusal));
        }
        let Ok(_place) = self.uploads.try_acquire() else {
            stream.evict_stalled();
            return Ok(Err(Refusal::Busy));
        };
        let (to_disk, parts) = mpsc::channel(1);
        let store = self.store.clone();
        let storing = spawn_blocking(move || write_to_disk(&store, block, parts));
        let mut upload = Upload::start(&self.dialer, block, downstream).await;
        let (mut received, mut part_left) = (0, 0);
        // A closed channel means that the disk failed, and `storing` says how.
        while let Ok(turn) = to_disk.reserve().await {
            let (mut slice, mut filled, mut end) = (self.buffers.take(SLICE_BYTES), 0, None);
            while filled < SLICE_BYTES && end.is_none() {
                if part_left > 0 {
                    let len = part_left.min(SLICE_BYTES - filled);
                    stream.receive_bytes(&mut slice[filled..filled + len]).await?;
                    (filled, part_left) = (filled + len, part_left - len);
                    continue;
                }
                match stream.receive().await? {
                    WriteStep::Bytes(len) => part_left = len as usize,
                    step => end = Some(step),
                }
                received += part_left;
                let checked = Refusal::check_range("a part's bytes", part_left, 0..=MAX_READ_BYTES)
                    .and(Refusal::check_range(
                        "a block's bytes",
                        received,
                        0..=MAX_BLOCK_BYTES as usize,
                    ));
                if let Err(refusal) = checked {
                    return Ok(Err(refusal));
                }
            }
            let slice = slice.freeze().slice(..filled);
            // Before any of it goes on, since the datanodes downstream see no grant.
            // A user's parity block could name other datasets' blocks, and so open them.
            if let Some(granted) = dataset.take()
                && !Block(&slice[..]).header().is_ok_and(|header| {
                    header.dataset == granted && header.format != BlockHeader::PARITY_FORMAT
                })
            {
                return Ok(Err(bad_block(block)(
                    &"its header is not that of a block of files of the granted dataset",
                )));
            }
            upload.send(slice.clone()).await;
            turn.send(ToDisk::Bytes(slice));
            match end {
                None => {}
                Some(end) if end == upload.end_step() => {
                    let _ = to_disk.send(ToDisk::Complete).await;
                    upload.end().await;
                    break;
                }
                Some(_) => return Ok(Err(bad_block(block)(&"it did not arrive as it was sent"))),
            }
        }
        if let Err(refusal) = storing.await.unwrap_or(Err(Refusal::Stopping)) {
            return Ok(Err(refusal));
        }
        let mut written = upload.written().await;
        written.stored.push(self.store.identity.node);
        Ok(Ok(written))
    }
}

fn write_to_disk(
    store: &Store,
    block: BlockId,
    mut parts: mpsc::Receiver<ToDisk>,
) -> Result<(), Refusal> {
    let bad = bad_block(block);
    let mut draft = store.draft(block)?;
    while let ToDisk::Bytes(bytes) = parts.blocking_recv().ok_or(Refusal::Stopping)? {
        draft.append(&bytes)?;
    }
    let header = match Stripe::of_block(&draft.file) {
        Ok(Some(_)) => Block(&draft.file).header(),
        Ok(None) => Block(&draft.file).directory().map(|directory| directory.header),
        Err(cause) => Err(cause),
    };
    let header = header.map_err(|cause| bad(&cause))?;
    if (header.cluster, header.block) != (store.identity.cluster, block) {
        return Err(bad(&"its header names another cluster or block"));
    }
    store.publish(draft, true)
}
