//! Serving parts of a replica as they lie on disk, indexes and all: for stripes, repair, recovery and slots.

use std::{fs::File, ops::Range, sync::Arc};

use bytes::Bytes;
use phdfs_common::{
    buffers::{Buffer, HUGE_PAGE_BYTES},
    format::{Block, BlockTail, ReadAt},
    ids::{BlockId, PileId},
    limits::{MAX_BLOCK_BYTES, MAX_PILE_DATA_BYTES, MAX_READ_BYTES, MAX_REQUEST_ITEMS},
    read_ahead::SMALL_PAGE_BYTES,
    transport::{Role, Stream, TransportError},
    wire::{Refusal, datanode::RawRead},
};
use tokio::task::spawn_blocking;

use super::read::{
    Reach, Reader,
    spans::{announce_spans, read_spans},
};
use crate::store::{Store, bad_block};

/// Less than this of one block is not a slice of all of it, or too little to matter to the cache.
const MIN_DIRECT_BYTES: usize = 1 << 20;

/// The size of each replica or why it cannot be read, and the bytes of all spans.
pub(crate) type Answer = (Vec<Result<u64, Refusal>>, Buffer);

/// Answers a `ReadRaw` request.
pub(crate) async fn serve_raw(
    store: Arc<Store>,
    reader: &Reader,
    caller: Role,
    reads: Vec<RawRead>,
    mut stream: Stream,
) -> Result<(), TransportError> {
    let len = reads.iter().map(RawRead::bytes).fold(0, usize::saturating_add);
    let answer = async {
        Refusal::check_range("a read's replicas", reads.len(), 0..=MAX_REQUEST_ITEMS)?;
        Refusal::check_range("a read's bytes", len, 0..=MAX_READ_BYTES)?;
        let is_ordered = reads
            .iter()
            .flat_map(|read| &read.spans)
            .all(|span| span.start <= span.end && span.end <= MAX_BLOCK_BYTES);
        is_ordered
            .then_some(())
            .ok_or(Refusal::Malformed("a span is not within a block".into()))?;
        // A datanode has let in the read that it needs these for. Two that waited for each other's
        // memory would never move.
        if caller != Role::Datanode {
            stream.reserve(len).await?;
        }
        // Whole huge pages are aligned as the disk needs.
        let room =
            if len >= MIN_DIRECT_BYTES { len.next_multiple_of(HUGE_PAGE_BYTES) } else { len };
        read(store, reads, reader.buffers.take(room)).await
    };
    match answer.await {
        Ok((sizes, bytes)) => {
            stream.queue(&Ok::<_, Refusal>(sizes)).await?;
            stream.send_part(bytes.freeze().slice(..len), true).await
        }
        Err(refusal) => stream.refuse(refusal).await,
    }
}

/// Fills `buffer` with the spans of `reads`. The disk is told of all that it has to read at once.
pub(crate) async fn read(
    store: Arc<Store>,
    reads: Vec<RawRead>,
    mut buffer: Buffer,
) -> Result<Answer, Refusal> {
    let fill = move || {
        let (mut rest, mut scratch, mut sizes, mut on_disk) =
            (&mut buffer[..], Vec::new(), Vec::new(), Vec::new());
        for read @ RawRead { block, spans } in &reads {
            let output = rest.split_off_mut(..read.bytes()).unwrap_or_default();
            match store.file(*block) {
                Ok(file) => {
                    if !read_past_cache(&store, *block, &file, spans, output)
                        && read_spans(&file, spans, output, &mut scratch, Reach::Memory).is_err()
                    {
                        announce_spans(&file, spans);
                        on_disk.push((sizes.len(), file.clone(), output));
                    }
                    sizes.push(file.size().map_err(|cause| bad_block(*block)(&cause)));
                }
                Err(refusal) => {
                    output.fill(0);
                    sizes.push(Err(refusal));
                }
            }
        }
        for (at, file, output) in on_disk {
            if let Err(cause) =
                read_spans(&file, &reads[at].spans, output, &mut scratch, Reach::Disk)
            {
                output.fill(0);
                sizes[at] = Err(bad_block(reads[at].block)(&cause));
            }
        }
        (sizes, buffer)
    };
    spawn_blocking(fill).await.map_err(|_| Refusal::Stopping)
}

/// Reads spans past the page cache if they are a slice of a block that is being rebuilt or read whole,
/// and says whether it did. In the cache, such a block would only push out what jobs are reading.
fn read_past_cache(
    store: &Store,
    block: BlockId,
    file: &File,
    spans: &[Range<u64>],
    output: &mut [u8],
) -> bool {
    if output.len() < MIN_DIRECT_BYTES
        || spans.iter().any(|span| span.start % SMALL_PAGE_BYTES != 0)
    {
        return false;
    }
    // Only whole pages can be read that way, and a block may end within one.
    let mut spans = spans.to_vec();
    let Some(Range { end, .. }) = spans.last_mut() else { return false };
    let (pages, rest) = output.split_at_mut(output.len() - (*end % SMALL_PAGE_BYTES) as usize);
    *end -= rest.len() as u64;
    file.read_into(rest, *end).is_ok()
        && store.open_direct(block).is_some_and(|direct| {
            read_spans(&direct, &spans, pages, &mut Vec::new(), Reach::Disk).is_ok()
        })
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
