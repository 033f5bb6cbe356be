//! Turning what a source gives into the files' own bytes.
//!
//! Sources, and so the wire and every cache, have only stored bytes. This is the one step after
//! them.
//!
//! - A whole piece is fetched with the rest of its window.
//! - For a range, the piece's table of frames comes with the window unless it is cached, and then
//!   only the frames that hold the range. Ranges that share frames fetch and decompress them once.
//! - A dictionary is fetched when it is first needed, from the pile of a piece that needs it, and
//!   then serves all piles that have a copy of it.

use std::{collections::HashMap, num::NonZeroUsize, ops::Range, sync::Arc};

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;
use phdfs_common::stored::{Compression, FilePiece, Piece};
use smallvec::{SmallVec, smallvec};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::{PieceRequest, PileSource, REQUEST_BYTES};
use crate::{
    Error, Result,
    compression::{DecodingDictionary, FrameTable, decompress, whole_frames},
    error::Detail,
};

/// Each takes about 100 KiB.
const MAX_DICTIONARIES: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// Each takes about 400 bytes, so these are 6 MiB for 64 GiB of large files.
const MAX_TABLES: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();
/// The most dictionaries that one fetch holds beside the cache's, however many its files need.
const DICTIONARIES_AT_ONCE: usize = 32;
/// Less than this is decompressed in about the time it takes to wake another thread.
const MIN_BLOCKING_BYTES: usize = 128 << 10;

/// What decompressing needs beside the frames themselves, as far as it was used lately.
pub(crate) struct DecoderCache {
    dictionaries: Mutex<LruCache<u64, Arc<DecodingDictionary>>>,
    /// By piece and original size.
    tables: Mutex<LruCache<(Piece, u32), FrameTable>>,
}

impl Default for DecoderCache {
    fn default() -> Self {
        let dictionaries = Mutex::new(LruCache::sparse(MAX_DICTIONARIES));
        Self { dictionaries, tables: Mutex::new(LruCache::sparse(MAX_TABLES)) }
    }
}

/// Neighbouring frames of one piece, and the ranges that are wanted of them.
struct Run {
    stored: Piece,
    compression: Compression,
    /// In the piece's original bytes, as are the ranges.
    frames: Range<u32>,
    /// Each with its position among the outcomes.
    ranges: SmallVec<[(usize, Range<u32>); 1]>,
    expects_rest: bool,
}

impl Run {
    fn new(position: usize, want: &PieceRequest) -> Option<Self> {
        let compression = want.compression?;
        Some(Self {
            stored: want.piece,
            compression,
            frames: whole_frames(&want.range, compression.size),
            ranges: smallvec![(position, want.range.clone())],
            expects_rest: want.expects_rest,
        })
    }

    /// The runs that cover the compressed ones of `wants`, in order of pile, entry and frame.
    fn covering(wants: &[PieceRequest]) -> Vec<Self> {
        let runs = wants.iter().enumerate().filter_map(|(at, want)| Self::new(at, want));
        let mut runs: Vec<_> = runs.collect();
        runs.sort_unstable_by_key(|run| (run.stored.pile, run.stored.entry, run.frames.start));
        runs.dedup_by(|next, run| {
            let joins = run.has_piece_of(next) && next.frames.start <= run.frames.end;
            if joins {
                run.frames.end = run.frames.end.max(next.frames.end);
                run.ranges.append(&mut next.ranges);
            }
            joins
        });
        runs
    }

    fn has_piece_of(&self, other: &Self) -> bool {
        (self.stored, self.compression) == (other.stored, other.compression)
    }

    fn is_whole(&self) -> bool {
        self.frames == (0..self.compression.size)
    }

    fn dictionary_id(&self) -> Option<u64> {
        Some(self.compression.dictionary?.id)
    }

    /// A request for some of the piece's stored bytes.
    fn request(&self, range: Range<u32>) -> PieceRequest {
        PieceRequest { range, expects_rest: self.expects_rest, ..self.stored.into() }
    }

    /// Whether it is fetched with its window, whose cost must then be about its own.
    fn is_mostly_wanted(&self) -> bool {
        let wanted: usize = self.ranges.iter().map(|(_, range)| range.len()).sum();
        self.is_whole() && wanted * 2 >= self.frames.len()
    }

    /// The piece, or else its table.
    fn first_request(&self) -> PieceRequest {
        let table_bytes = FrameTable::bytes_for(self.compression.size).min(self.stored.len);
        self.request(0..if self.is_whole() { self.stored.len } else { table_bytes })
    }

    /// The table that `start` begins with.
    fn table(&self, start: &[u8]) -> Result<FrameTable> {
        FrameTable::decode(start, self.stored.len, self.compression.size)
    }

    fn table_key(&self) -> (Piece, u32) {
        (self.stored, self.compression.size)
    }

    /// Gives each of its ranges from the `original` bytes of its frames.
    fn deliver(&self, original: Result<Bytes>, outcomes: &mut [Result<Bytes>]) {
        for (position, Range { start, end }) in &self.ranges {
            let range = (start - self.frames.start) as usize..(end - self.frames.start) as usize;
            // A small slice would keep its frames alive, outside the reader's budget.
            outcomes[*position] = match &original {
                Ok(all) if range.len() * 2 > all.len() => Ok(all.slice(range)),
                Ok(all) => Ok(Bytes::copy_from_slice(&all[range])),
                Err(error) => Err(error.clone()),
            };
        }
    }
}

type Outcomes = Vec<Result<Bytes>>;
type Loaded = HashMap<u64, Result<Arc<DecodingDictionary>>>;

/// Any executor may await what it does.
pub(super) struct Decompressor {
    pub source: Arc<dyn PileSource>,
    pub cache: Arc<DecoderCache>,
    pub runtime: Handle,
}

impl Decompressor {
    /// Gives the original bytes of each want, in the order asked.
    pub async fn fetch(self, wants: Vec<PieceRequest>) -> Outcomes {
        let mut outcomes = vec![Ok(Bytes::new()); wants.len()];
        // The runs that the first fetch brings or locates, and those that are located.
        let (mut runs, mut partial) = (Vec::new(), Vec::new());
        for run in Run::covering(&wants) {
            match self.locate(&run).filter(|_| !run.is_mostly_wanted()) {
                Some(stored) => partial.push((run, stored)),
                None => runs.push(run),
            }
        }
        let plain = wants.into_iter().enumerate().filter(|(_, want)| want.compression.is_none());
        let (positions, mut requests): (Vec<_>, Vec<_>) = plain.unzip();
        let pieces = runs.chunk_by(Run::has_piece_of);
        let runs_per_piece: Vec<_> = pieces.clone().map(<[_]>::len).collect();
        requests.extend(pieces.map(|runs| runs[0].first_request()));
        let mut fetched = match requests.is_empty() {
            true => Vec::new().into_iter(),
            false => self.source.clone().fetch(requests).await.into_iter(),
        };
        positions.into_iter().zip(&mut fetched).for_each(|(at, bytes)| outcomes[at] = bytes);

        let mut whole = Vec::new();
        let firsts = runs_per_piece.into_iter().zip(fetched);
        let firsts = firsts.flat_map(|(runs, first)| std::iter::repeat_n(first, runs));
        for (run, first) in runs.into_iter().zip(firsts) {
            if run.is_whole() {
                whole.push((run, first));
                continue;
            }
            match first.and_then(|start| run.table(&start)) {
                Ok(table) => {
                    let stored = table.locate(&run.frames);
                    self.cache.tables.lock().put(run.table_key(), table);
                    partial.push((run, stored));
                }
                Err(error) => run.deliver(Err(error), &mut outcomes),
            }
        }
        let outcomes = self.expand(whole, outcomes).await;
        self.fetch_frames(partial, outcomes).await
    }

    /// Where a run's frames are stored, if that is known without a fetch.
    fn locate(&self, run: &Run) -> Option<Range<u32>> {
        match run.is_whole() {
            true => Some(0..run.stored.len),
            false => Some(self.cache.tables.lock().get(&run.table_key())?.locate(&run.frames)),
        }
    }

    /// Goes a request's worth at a time, since a window of small ranges can need frames of many
    /// times its own size.
    async fn fetch_frames(&self, runs: Vec<(Run, Range<u32>)>, mut outcomes: Outcomes) -> Outcomes {
        let mut runs = runs.into_iter().peekable();
        while runs.peek().is_some() {
            let (mut taken, mut requests, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some((run, stored)) = runs.next_if(|_| bytes < REQUEST_BYTES) {
                bytes += stored.len();
                requests.push(run.request(stored));
                taken.push(run);
            }
            let fetched = self.source.clone().fetch(requests).await;
            outcomes = self.expand(taken.into_iter().zip(fetched).collect(), outcomes).await;
        }
        outcomes
    }

    /// The original bytes of `want`, from all the `stored` bytes of its piece.
    pub async fn extract(self, want: &PieceRequest, stored: Bytes) -> Result<Bytes> {
        let slice = |range: &Range<u32>| stored.slice(range.start as usize..range.end as usize);
        let Some(run) = Run::new(0, want) else { return Ok(slice(&want.range)) };
        let frames = match run.is_whole() {
            true => stored.clone(),
            false => slice(&run.table(&stored)?.locate(&run.frames)),
        };
        self.expand(vec![(run, Ok(frames))], vec![Ok(Bytes::new())]).await.remove(0)
    }

    /// Decompresses each run from its stored frames, into its places among `outcomes`.
    async fn expand(
        &self,
        mut runs: Vec<(Run, Result<Bytes>)>,
        mut outcomes: Outcomes,
    ) -> Outcomes {
        runs.sort_by_key(|(run, _)| run.dictionary_id());
        while !runs.is_empty() {
            let groups = runs.chunk_by(|a, b| a.0.dictionary_id() == b.0.dictionary_id());
            let rest = runs.split_off(groups.take(DICTIONARIES_AT_ONCE).map(<[_]>::len).sum());
            let taken = std::mem::replace(&mut runs, rest);
            let (dictionaries, count) = (self.load_dictionaries(&taken).await, outcomes.len());
            let bytes: usize = taken.iter().map(|(run, _)| run.frames.len()).sum();
            let work = move || expand_with(taken, &dictionaries, outcomes);
            outcomes = match bytes < MIN_BLOCKING_BYTES {
                true => work(),
                false => (self.runtime.spawn_blocking(work).await)
                    .unwrap_or_else(|stop| vec![Err(stop.into()); count]),
            };
        }
        outcomes
    }

    /// The dictionaries of those `runs` that have their frames. They are in order of dictionary.
    /// Where one pile's copy cannot be read, the next pile's is tried.
    async fn load_dictionaries(&self, runs: &[(Run, Result<Bytes>)]) -> Loaded {
        let (mut loaded, mut copies) = (Loaded::new(), HashMap::<u64, Vec<Piece>>::new());
        for group in runs.chunk_by(|a, b| a.0.dictionary_id() == b.0.dictionary_id()) {
            let Some(id) = group[0].0.dictionary_id() else { continue };
            if let Some(known) = self.cache.dictionaries.lock().get(&id) {
                loaded.insert(id, Ok(known.clone()));
                continue;
            }
            let own = group.iter().filter(|(_, frames)| frames.is_ok()).filter_map(|(run, _)| {
                FilePiece { stored: run.stored, compression: Some(run.compression) }.dictionary()
            });
            copies.entry(id).or_insert(own.collect()).dedup();
        }
        loop {
            let next = copies.iter_mut().filter_map(|(id, left)| Some((*id, left.pop()?.into())));
            let (ids, requests): (Vec<u64>, Vec<PieceRequest>) = next.unzip();
            if ids.is_empty() {
                return loaded;
            }
            let source = self.source.clone();
            let fetch = self.runtime.spawn(async move { source.fetch(requests).await });
            let fetched = AbortOnDropHandle::new(fetch).await.unwrap_or_default();
            for (id, stored) in ids.into_iter().zip(fetched) {
                let dictionary = stored.and_then(|own| DecodingDictionary::load(&own, id));
                let dictionary = dictionary.map(Arc::new);
                if let Ok(dictionary) = &dictionary {
                    self.cache.dictionaries.lock().put(id, dictionary.clone());
                    copies.remove(&id);
                }
                loaded.insert(id, dictionary.map_err(|cause| Detail::Dictionary(cause).into()));
            }
        }
    }
}

fn expand_with(
    runs: Vec<(Run, Result<Bytes>)>,
    dictionaries: &Loaded,
    mut outcomes: Outcomes,
) -> Outcomes {
    let dictionary = |id| match dictionaries.get(&id) {
        Some(loaded) => loaded.as_deref().map_err(Error::clone),
        None => Err(Detail::Cancelled.into()),
    };
    for (run, frames) in runs {
        let original = frames.and_then(|frames| {
            let dictionary = run.dictionary_id().map(dictionary).transpose()?;
            decompress(&frames, &run.compression, &run.frames, dictionary)
        });
        run.deliver(original.map(Bytes::from), &mut outcomes);
    }
    outcomes
}
