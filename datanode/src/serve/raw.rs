//! Serving parts of a replica as they lie on disk, indexes and all: for repair, recovery and slots.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use phdfs_common::{
    format::{Block, BlockTail, ReadAt},
    ids::{BlockId, PileId},
    limits::{MAX_PILE_DATA_BYTES, MAX_READ_BYTES},
    transport::{Stream, TransportError},
    wire::Refusal,
};
use tokio::task::spawn_blocking;

use super::read::Reader;
use crate::store::{Store, bad_block};

/// Answers a `ReadRaw` request.
pub(crate) async fn serve_raw(
    store: Arc<Store>,
    block: BlockId,
    span: Range<u64>,
    mut stream: Stream,
) -> Result<(), TransportError> {
    let len = (span.end - span.start) as usize;
    if let Err(refusal) = stream.reserve(len.min(MAX_READ_BYTES)).await {
        return stream.refuse(refusal).await;
    }
    let read = spawn_blocking(move || {
        Refusal::check_range("a read's bytes", len, 0..=MAX_READ_BYTES)?;
        let (file, mut bytes) = (store.file(block)?, vec![0; len]);
        let size = file.read_into(&mut bytes, span.start).and_then(|()| file.size());
        Ok((size.map_err(|cause| bad_block(block)(&cause))?, bytes))
    });
    match read.await.unwrap_or(Err(Refusal::Stopping)) {
        Ok((size, bytes)) => {
            stream.queue(&Ok::<_, Refusal>(size)).await?;
            stream.send_part(bytes.into(), true).await
        }
        Err(refusal) => stream.refuse(refusal).await,
    }
}

/// Sends one pile of a replica as a block of its own: its length, and then its bytes.
pub(crate) async fn serve_copy(
    store: Arc<Store>,
    reader: Arc<Reader>,
    block: BlockId,
    pile: PileId,
    mut stream: Stream,
) -> Result<(), TransportError> {
    if let Err(refusal) = stream.reserve(MAX_PILE_DATA_BYTES as usize).await {
        return stream.refuse(refusal).await;
    }
    let copy = move || {
        let file = store.file(block)?;
        let found = reader.directories.find(&file, block, pile)?;
        let (header, placed) = found.ok_or(Refusal::NoSuchEntry { block, pile, entry: 0 })?;
        let mut tail = BlockTail::default();
        tail.push(&placed.shape);
        let bytes = Block(&*file).pile(&placed).map_err(|cause| bad_block(block)(&cause))?;
        Ok([header.encode(), bytes.into(), tail.finish()])
    };
    let parts = match spawn_blocking(copy).await.unwrap_or(Err(Refusal::Stopping)) {
        Ok(parts) => parts,
        Err(refusal) => return stream.refuse(refusal).await,
    };
    stream.queue(&Ok::<_, Refusal>(parts.iter().map(Bytes::len).sum::<usize>() as u32)).await?;
    for part in parts {
        stream.send_bytes(part).await?;
    }
    stream.send_part(Bytes::new(), true).await
}
