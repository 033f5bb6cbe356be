//! Guessing what a reader with no plan will want next.
//!
//! [`guess`] has the rules, and [`held`] what was fetched by them. [`cache`] applies them to reads
//! by path, and [`reader`] to an open dataset.

mod cache;
mod directories;
mod guess;
mod held;
mod ranges;
mod reader;

use std::ops::Range;

use bytes::Bytes;
pub(crate) use cache::GuessCache;
pub(crate) use held::{Found, Held, HeldFile};
use phdfs_common::stored::FilePiece;
pub use reader::Reader;

use crate::fetch::{Fetched, Fetcher};

/// A `range` of the `piece` at `position` of a prefetch, once that has arrived, unless it failed.
async fn prefetched(
    fetcher: &Fetcher,
    fetched: Fetched,
    position: usize,
    piece: FilePiece,
    range: Range<u32>,
) -> Option<Bytes> {
    let stored = match fetched.peek() {
        Some(files) => files.get(position)?.clone(),
        None => fetcher.counters.waiting(fetched).await.get(position)?.clone(),
    };
    fetcher.extract(piece, stored.ok()?, range).await.ok()
}
