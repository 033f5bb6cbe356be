//! Reading a range of a file a part at a time, a little ahead of whoever takes it.

use std::{io, iter, ops::Range};

use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use phdfs_client::{Result, StoredFile};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::task::AbortOnDropHandle;

/// Hadoop's client always asks for the rest of the file, and hangs up when it seeks. So a download
/// starts with a small part, and is never more than a few parts ahead of its reader.
pub(crate) const FIRST_PART_BYTES: u64 = 512 << 10;
const MAX_PART_BYTES: u64 = 2 << 20;
const PARTS_AHEAD: usize = 3;

fn parts(Range { mut start, end }: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let mut bytes = FIRST_PART_BYTES;
    iter::from_fn(move || {
        let part = start..end.min(start + bytes);
        (start, bytes) = (part.end, MAX_PART_BYTES.min(bytes * 2));
        Some(part).filter(|part| !part.is_empty())
    })
}

/// The bytes of `range`, which hold `permit` until they end. The first part is read before this
/// returns, while a failure can still be told in words.
pub(crate) async fn download(
    file: StoredFile,
    range: Range<u64>,
    permit: OwnedSemaphorePermit,
) -> Result<impl Stream<Item = io::Result<Bytes>>> {
    let mut parts = parts(range);
    let first = file.read_range(parts.next().unwrap_or_default()).await?;
    let fetch = move |part| {
        let (file, _held_to_the_end) = (file.clone(), &permit);
        AbortOnDropHandle::new(tokio::spawn(async move { file.read_range(part).await }))
    };
    let rest = stream::iter(parts).map(fetch).buffered(PARTS_AHEAD).map(|fetched| {
        fetched?.inspect_err(|error| tracing::warn!("{error}")).map_err(io::Error::other)
    });
    Ok(stream::iter([Ok(first)]).chain(rest))
}
