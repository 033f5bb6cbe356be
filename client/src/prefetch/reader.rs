//! Guessing for one who reads an open dataset a file at a time.
//!
//! The rules are those of reads by path, but the manifest says what else is in a pile, so no
//! namenode is asked and nothing goes stale. They are applied in two *orders*. One has the files
//! as they lie in their piles, which finds a sample or a group. The other has them in order of
//! path, cut into runs as large as piles, which follows `tar` or `cp -r` through any layout.

use std::{
    ops::{Range, RangeBounds},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::Mutex;
use phdfs_common::{
    ids::PileId,
    limits::{MAX_PILE_DATA_BYTES, MAX_PILE_ENTRIES},
    path::split_name,
    stored::Piece,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Found, Held, HeldFile, guess::PrefetchRequest, held::HeldAt, prefetched, ranges::Ranges,
};
use crate::{
    Dataset, Fields, Result,
    fetch::{Fetched, within},
    manifest::Manifest,
};

const BY_PATH: usize = 0;
const BY_PILE: usize = 1;

/// Reads a dataset's files in an order that is not known beforehand, and fetches those it expects
/// next. Clones share what has been fetched, which is bounded by the config's `guess_cache_size`.
#[derive(Clone)]
pub struct Reader(Arc<Shared>);

struct Shared {
    dataset: Dataset,
    /// Absent when nothing is to be guessed.
    guesses: Option<Guesses>,
}

struct Guesses {
    orders: [FileOrder; 2],
    fields: Option<Fields>,
    /// For each order. A held file is known by its number.
    held: Mutex<[Held<u32, Fetched>; 2]>,
    ranges: Ranges,
}

/// All files in some order, cut into runs that stand for piles.
struct FileOrder {
    files: Vec<u32>,
    /// Each file's position in `files`.
    positions: Vec<u32>,
    /// Where each run starts, and then where the last ends.
    edges: Vec<u32>,
}

impl FileOrder {
    fn new(files: Vec<u32>, mut starts_run: impl FnMut(usize) -> bool) -> Self {
        let (mut positions, mut edges) = (vec![0; files.len()], Vec::new());
        for (position, &file) in (0..).zip(&files) {
            positions[file as usize] = position;
            if starts_run(file as usize) || position == 0 {
                edges.push(position);
            }
        }
        edges.push(files.len() as u32);
        Self { files, positions, edges }
    }

    fn by_path(manifest: &Manifest) -> Self {
        let (mut files, mut bytes) = (0, 0);
        Self::new((0..manifest.len() as u32).collect(), |file| {
            let size = manifest.size(file);
            let is_full = files == MAX_PILE_ENTRIES || bytes + size > MAX_PILE_DATA_BYTES.into();
            (files, bytes) = if is_full { (1, size) } else { (files + 1, bytes + size) };
            is_full
        })
    }

    fn by_pile(manifest: &Manifest) -> Self {
        let mut last = 0;
        Self::new(manifest.in_pile_order(), |file| {
            let pile = manifest.pile_number(file);
            std::mem::replace(&mut last, pile) != pile
        })
    }

    /// A file of `len` bytes as an entry of its run.
    fn entry(&self, file: usize, len: u32) -> Piece {
        let position = self.positions[file];
        let run = self.edges.partition_point(|&edge| edge <= position) - 1;
        Piece { pile: PileId(run as u64), entry: position - self.edges[run], len, crc: 0 }
    }

    fn run(&self, PileId(run): PileId) -> Option<&[u32]> {
        let &[start, end] = self.edges.get(run as usize..)?.first_chunk()?;
        Some(&self.files[start as usize..end as usize])
    }
}

impl Dataset {
    /// A reader for files that are asked for one at a time. Making one blocks, and takes time and
    /// 16 bytes for each file, so make one and clone it.
    pub fn reader(&self) -> Reader {
        let (manifest, bytes) = (self.manifest(), self.fetcher().guess_bytes);
        let counters = &self.fetcher().counters;
        let guesses = (bytes > 0).then(|| Guesses {
            orders: [FileOrder::by_path(manifest), FileOrder::by_pile(manifest)],
            fields: self.fields().cloned().or_else(|| self.remembered_fields().ok()?),
            held: Mutex::new([(); 2].map(|()| Held::new(bytes / 3, counters.clone()))),
            ranges: Ranges::new(bytes / 3),
        });
        Reader(Arc::new(Shared { dataset: self.clone(), guesses }))
    }
}

impl Reader {
    /// Reads the part of a file that lies within `range`. Any executor may await it, and it is
    /// ready at once if the bytes have arrived.
    pub async fn read_range(&self, file: usize, range: impl RangeBounds<u64>) -> Result<Bytes> {
        let Shared { dataset, guesses } = &*self.0;
        let range = within(&range, dataset.manifest().size(file));
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        if let Some(guesses) = guesses
            && let Some(bytes) = guesses.read(dataset, file, range.clone()).await
        {
            return Ok(bytes);
        }
        let (manifest, fetcher) = (dataset.manifest(), dataset.fetcher().clone());
        let pieces = manifest.pieces(file);
        let fetch = async move { fetcher.read_range(pieces, &range).await };
        let bytes = AbortOnDropHandle::new(dataset.fetcher().runtime.spawn(fetch)).await?;
        bytes.map_err(|error| error.reading(dataset.whole_path(file)))
    }
}

impl Guesses {
    /// The bytes, unless no guess covers them or the one that did has failed.
    async fn read(&self, dataset: &Dataset, file: usize, range: Range<u64>) -> Option<Bytes> {
        let piece = dataset.manifest().only_piece(file);
        let taken =
            piece.and_then(|own| self.take(dataset, file, own.stored.len, range.start == 0));
        let Some(((order, HeldAt(id, position), fetched), piece)) = taken.zip(piece) else {
            return self.ranges.read(dataset, file, range).await;
        };
        let range = range.start as u32..range.end as u32;
        let bytes = prefetched(dataset.fetcher(), fetched, position, piece, range).await;
        if bytes.is_none() {
            self.held.lock()[order].evict(id);
        }
        bytes
    }

    /// Notes a read, makes the guesses that it suggests, and gives the one that has the file. Only
    /// a read from the file's start is evidence.
    fn take(
        &self,
        dataset: &Dataset,
        file: usize,
        len: u32,
        is_start: bool,
    ) -> Option<(usize, HeldAt, Fetched)> {
        let counters = &dataset.fetcher().counters;
        let entries = self.orders.each_ref().map(|order| order.entry(file, len));
        let held = &mut *self.held.lock();
        let find = |held: &[Held<_, _>; 2]| {
            [BY_PATH, BY_PILE].into_iter().find_map(|at| Some((at, held[at].find(&entries[at])?)))
        };
        if find(held).is_some() {
            counters.hits.add(is_start.into());
        } else if is_start {
            counters.misses.add(1);
            let [by_path, by_pile] = &entries;
            if let Some(request) = held[BY_PATH].missed(by_path, by_path.entry..by_path.entry + 1) {
                self.start(dataset, held, BY_PATH, &request);
            } else if let Some(request) =
                held[BY_PILE].missed(by_pile, self.group(dataset, by_pile))
            {
                self.start(dataset, held, BY_PILE, &request);
            }
        }
        let (order, held_at) = find(held)?;
        let fetched = held[order].guess(held_at.0)?.fetch.clone();
        if let Some(request) = held[order].take(held_at) {
            self.start(dataset, held, order, &request);
        }
        Some((order, held_at, fetched))
    }

    /// The entries around `own` in its pile that are of the same sample, or else directory.
    fn group(&self, dataset: &Dataset, own: &Piece) -> Range<u32> {
        let group_of = |&file: &u32| {
            let path = dataset.manifest().path(file as usize);
            let sample = self.fields.as_ref().and_then(|fields| fields.key(path));
            sample.unwrap_or((split_name(path).0, ""))
        };
        let run = self.orders[BY_PILE].run(own.pile).unwrap_or_default();
        let (before, from) = run.split_at(own.entry as usize);
        let group = group_of(&from[0]);
        let start = before.partition_point(|file| group_of(file) != group);
        let len = from.partition_point(|file| group_of(file) == group);
        start as u32..own.entry + len.max(1) as u32
    }

    fn start(
        &self,
        dataset: &Dataset,
        held: &mut [Held<u32, Fetched>; 2],
        at: usize,
        request: &PrefetchRequest,
    ) {
        let (manifest, order, other) = (dataset.manifest(), &self.orders[at], 1 - at);
        let run = order.run(request.pile).unwrap_or_default();
        let requested =
            (0..).zip(run).skip(request.entries.start as usize).take(request.entries.len());
        let files = requested.filter_map(|(entry, &file)| {
            let len =
                manifest.only_piece(file as usize).filter(|piece| piece.size() > 0)?.stored.len;
            let is_new = held[other].find(&self.orders[other].entry(file as usize, len)).is_none();
            is_new.then_some((file, Piece { pile: request.pile, entry, len, crc: 0 }))
        });
        let next = Some(PileId(request.pile.0 + 1)).filter(|&next| order.run(next).is_some());
        let found = Found { files: files.collect(), entries: run.len() as u32, next };
        let fetch = |files: &[HeldFile<u32>]| {
            let pieces = files.iter().filter_map(|file| manifest.only_piece(file.name as usize));
            dataset.fetcher().share(pieces.map(|piece| piece.stored))
        };
        held[at].admit(request, found, |_| 0, fetch);
    }
}
