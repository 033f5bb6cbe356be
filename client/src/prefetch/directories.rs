//! The directories that are read by path, so that a read in one needs no call to the namenode. No I/O.
//!
//! A directory is listed once a second of its files has had to be looked up. Its listing is used
//! only under the read lease that it came with, and never to say that a file is absent.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use lru::LruCache;
use phdfs_common::stored::{Compression, FilePiece, Node, Piece};

use crate::manifest::search;

/// Of a larger directory, only the first files are known.
pub(super) const MAX_ROWS: u32 = 4096;
const LOOKUPS_BEFORE_LISTING: u32 = 2;
/// What a directory takes beside its path and its files.
const OVERHEAD_BYTES: usize = 200;
/// When the cache is full, a directory that was read more recently than this keeps its place. So a
/// reader of more than fits does not list again and again what it cannot keep.
const KEEP_FOR: Duration = Duration::from_secs(30);

/// The files of one directory that are a single piece, in order of name.
#[derive(Default)]
pub(super) struct Listing {
    names: String,
    /// Where each name ends, its piece, and its group.
    files: Vec<(u32, Piece, Range<u32>)>,
    /// That of each file, up to the last that is compressed.
    compression: Vec<Option<Compression>>,
}

impl Listing {
    pub fn new(rows: Vec<(String, Node)>) -> Self {
        let mut listing = Self { files: Vec::with_capacity(rows.len()), ..Self::default() };
        for (name, node) in rows {
            if let Node::File(file) = node
                && let Some(piece) = file.only_piece()
            {
                listing.names += &name;
                if piece.compression.is_some() {
                    listing.compression.resize(listing.files.len(), None);
                    listing.compression.push(piece.compression);
                }
                listing.files.push((listing.names.len() as u32, piece.stored, file.group()));
            }
        }
        listing
    }

    fn find(&self, name: &str) -> Option<(FilePiece, Range<u32>)> {
        let end = |file: usize| self.files[file].0 as usize;
        let name_of = |file: usize| &self.names[file.checked_sub(1).map_or(0, end)..end(file)];
        let file = search(self.files.len(), name_of, name)?;
        let ((_, stored, group), compression) = (&self.files[file], self.compression.get(file));
        let piece = FilePiece { stored: *stored, compression: compression.copied().flatten() };
        Some((piece, group.clone()))
    }

    fn bytes(&self) -> usize {
        self.names.capacity()
            + self.files.capacity() * size_of::<(u32, Piece, Range<u32>)>()
            + self.compression.capacity() * size_of::<Option<Compression>>()
    }
}

struct Directory {
    listing: Listing,
    /// That of the lease which covers the listing.
    generation: Option<u64>,
    lookups: u32,
    used_at: Instant,
}

pub(super) struct Directories {
    /// By whole path.
    known: LruCache<String, Directory>,
    bytes: usize,
    max_bytes: usize,
}

impl Directories {
    pub fn new(max_bytes: usize) -> Self {
        Self { known: LruCache::unbounded(), bytes: 0, max_bytes }
    }

    /// A file's piece and group, and the generation of the lease that they may be used under.
    pub fn find(
        &mut self,
        dir: &str,
        name: &str,
        now: Instant,
    ) -> Option<(u64, (FilePiece, Range<u32>))> {
        let known = self.known.get_mut(dir)?;
        known.used_at = now;
        known.generation.zip(known.listing.find(name))
    }

    /// Notes that a file in `dir` had to be looked up, and says whether to list `dir` now. Each
    /// time that this was not enough, it waits for twice as many lookups.
    pub fn note_lookup(&mut self, dir: &str, now: Instant) -> bool {
        while self.bytes >= self.max_bytes {
            match self.known.peek_lru() {
                Some((_, oldest)) if now > oldest.used_at + KEEP_FOR => {
                    let freed = self.known.pop_lru();
                    self.bytes -= freed.map_or(0, |(dir, known)| {
                        OVERHEAD_BYTES + dir.len() + known.listing.bytes()
                    });
                }
                _ => return false,
            }
        }
        let known = self.known.get_or_insert_mut_ref(dir, || {
            self.bytes += OVERHEAD_BYTES + dir.len();
            Directory { listing: Listing::default(), generation: None, lookups: 0, used_at: now }
        });
        known.lookups = known.lookups.saturating_add(1);
        known.lookups >= LOOKUPS_BEFORE_LISTING && known.lookups.is_power_of_two()
    }

    pub fn set_listing(&mut self, dir: &str, listing: Listing, generation: Option<u64>) {
        if let Some(known) = self.known.peek_mut(dir) {
            self.bytes = self.bytes + listing.bytes() - known.listing.bytes();
            (known.listing, known.generation) = (listing, generation);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_takes_a_new_directory_only_in_place_of_an_idle_one() {
        let (mut dirs, now) = (Directories::new(2 * OVERHEAD_BYTES), Instant::now());
        let mut lists = |dir, now| [(); 8].map(|()| dirs.note_lookup(dir, now));
        assert_eq!(lists("/a", now), [false, true, false, true, false, false, false, true]);
        assert_eq!([lists("/b", now), lists("/c", now)], [[false; 8]; 2]);
        assert!(lists("/c", now + 2 * KEEP_FOR)[1]);
    }
}
