//! Reading a range of a file a part at a time, a little ahead of whoever takes it.

use std::{io, iter, ops::Range, sync::Arc};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use phdfs_client::{Result, StoredFile};
use phdfs_common::stored::FileRecord;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

/// One huge page. A larger part would have left the processor's cache before it is sent on.
pub(crate) const MAX_PART_BYTES: u64 = 2 << 20;
/// What one download holds: the part that is being read, and two that are on their way to the caller.
pub(crate) const MAX_HELD_BYTES: u64 = 3 * MAX_PART_BYTES;
/// A few downloads read this many parts at once, which takes 16 MiB more in all. Many keep the
/// datanodes busy with one each, and more would only push each other out of the processor's cache.
const PARTS_AHEAD: usize = 3;
static READING_AHEAD: Semaphore = Semaphore::const_new(4);

/// Each is up to twice as long as the one before, and none spans two pieces, which would take a
/// copy. They end at round offsets in their pieces, which have checksums that the writer made.
fn parts(
    file: Arc<FileRecord>,
    range: Range<u64>,
    mut bytes: u64,
) -> impl Iterator<Item = Range<u64>> {
    let (Range { mut start, end }, mut pieces, mut piece) = (range, 0, 0..0);
    iter::from_fn(move || {
        while piece.end <= start {
            piece = piece.end..piece.end + u64::from(file.piece(pieces)?.size());
            pieces += 1;
        }
        let round = piece.start + (start - piece.start + 1).next_multiple_of(bytes);
        let part = start..end.min(round).min(piece.end);
        (start, bytes) = (part.end, MAX_PART_BYTES.min(bytes * 2));
        Some(part).filter(|part| !part.is_empty())
    })
}

/// The bytes of `range`, which hold `permit` until they end. The first part, of at most
/// `first_bytes`, is read before this returns, while a failure can still be told in words.
pub(crate) async fn download(
    file: StoredFile,
    range: Range<u64>,
    first_bytes: u64,
    permit: impl Send + 'static,
) -> Result<impl Stream<Item = io::Result<Bytes>>> {
    let mut parts = parts(file.record(), range, first_bytes);
    let first = file.read_range(parts.next().unwrap_or_default()).await?;
    let ahead = READING_AHEAD.try_acquire();
    let at_once = if ahead.is_ok() { PARTS_AHEAD } else { 1 };
    let fetch = move |part| {
        let (file, _held_to_the_end) = (file.clone(), (&permit, &ahead));
        AbortOnDropHandle::new(tokio::spawn(async move { file.read_range(part).await }))
    };
    let rest = stream::iter(parts).map(fetch).buffered(at_once).map(|fetched| {
        fetched?.inspect_err(|error| tracing::warn!("{error}")).map_err(io::Error::other)
    });
    Ok(stream::iter([Ok(first)]).chain(rest))
}
