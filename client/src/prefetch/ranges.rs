//! Reading ahead within a file that is read a range at a time.
//!
//! The kernel sends a mount's reads from several threads, so those of one pass arrive slightly out
//! of order. A *run* is therefore any reads that each lie near the one before. What is fetched
//! ahead grows with the bytes that the run has read, so scattered reads fetch only themselves.

use std::{collections::BTreeMap, num::NonZeroUsize, ops::Range};

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::{limits::MAX_PILE_DATA_BYTES, stored::FilePiece};

use super::prefetched;
use crate::{Dataset, fetch::Fetched};

const NEAR_BYTES: u64 = 512 << 10;
/// A run this long has whole pieces fetched for it.
const MIN_RUN_BYTES: u64 = 256 << 10;
const MAX_AHEAD_BYTES: u64 = 2 * MAX_PILE_DATA_BYTES as u64;
/// What one run can hold: the pieces ahead, and those near the reader.
const RUN_COST_BYTES: usize = 4 * MAX_PILE_DATA_BYTES as usize;
const MAX_RUNS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

pub(super) struct Ranges {
    /// By file.
    runs: Mutex<LruCache<usize, Run>>,
    /// The runs that may hold pieces at once.
    max_fetching: usize,
}

#[derive(Default)]
struct Run {
    end: u64,
    bytes: u64,
    /// The file's pieces, each with its offset, once they are needed.
    pieces: Vec<(u64, FilePiece)>,
    /// By their numbers among `pieces`.
    fetched: BTreeMap<usize, Fetched>,
}

impl Ranges {
    pub fn new(max_bytes: usize) -> Self {
        Self { runs: Mutex::new(LruCache::new(MAX_RUNS)), max_fetching: max_bytes / RUN_COST_BYTES }
    }

    /// The bytes in `range`, which is not empty, if their pieces were worth fetching whole.
    pub async fn read(&self, dataset: &Dataset, file: usize, range: Range<u64>) -> Option<Bytes> {
        let mut parts = Vec::new();
        for ((offset, piece), fetched) in self.follow(dataset, file, &range)? {
            let inside = |edge: u64| edge.saturating_sub(offset).min(piece.size().into()) as u32;
            let own = inside(range.start)..inside(range.end);
            let Some(part) = prefetched(dataset.fetcher(), fetched, 0, piece, own).await else {
                self.runs.lock().pop(&file);
                return None;
            };
            parts.push(part);
        }
        if parts.len() == 1 { parts.pop() } else { Some(parts.concat().into()) }
    }

    /// Notes a read, and gives the fetches that cover it, each with its offset and piece.
    fn follow(
        &self,
        dataset: &Dataset,
        file: usize,
        range: &Range<u64>,
    ) -> Option<Vec<((u64, FilePiece), Fetched)>> {
        let (record, len) = (dataset.manifest().file(file), range.end - range.start);
        if len == record.size || len > MAX_PILE_DATA_BYTES.into() {
            return None;
        }
        let mut runs = self.runs.lock();
        let run = runs.get_or_insert_mut(file, Run::default);
        let is_near = run.end.abs_diff(range.start) <= NEAR_BYTES;
        let read_before = if is_near { run.bytes } else { 0 };
        (run.end, run.bytes) = (range.end, read_before + len);
        let is_fetching = read_before >= MIN_RUN_BYTES && self.max_fetching > 0;
        if is_fetching && run.pieces.is_empty() {
            let placed = dataset.manifest().pieces(file).scan(0, |end, piece| {
                Some((std::mem::replace(end, *end + u64::from(piece.size())), piece))
            });
            run.pieces = placed.collect();
        }
        let piece_at =
            |at: u64| run.pieces.partition_point(|(offset, _)| *offset <= at).checked_sub(1);
        let (first, last) = (piece_at(range.start)?, piece_at(range.end - 1)?);
        if is_fetching {
            let ahead = piece_at(range.end + (read_before * 2).min(MAX_AHEAD_BYTES))?;
            let behind = piece_at(range.start.saturating_sub(NEAR_BYTES))?;
            run.fetched.retain(|number, _| (behind..=ahead + 1).contains(number));
            for number in first..=ahead {
                let fetch = || dataset.fetcher().share([run.pieces[number].1.stored]);
                run.fetched.entry(number).or_insert_with(fetch);
            }
        }
        let part = |number: usize| Some((run.pieces[number], run.fetched.get(&number)?.clone()));
        let parts = (first..=last).map(part).collect();
        // An evicted run must read `MIN_RUN_BYTES` again, which bounds what thrashing wastes.
        let fetching = runs.iter_mut().filter(|(_, run)| !run.fetched.is_empty());
        fetching.skip(self.max_fetching).for_each(|(_, run)| *run = Run::default());
        parts
    }
}
