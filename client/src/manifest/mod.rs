//! A version's files in bytewise order of path, in one file that is mapped into memory.
//!
//! ```text
//! manifest: header | files | file paths | directories | directory paths | pieces | piles | hashes
//! header:   "PHDFSMAN", format u32, (length u64, crc u32) of each section, crc of the header u32
//! file:     end of its path u64, size u64, mtime i64, crc u32, pile u32, entry u32, mode u16,
//!           flags u16. With the flag MANY_PIECES, "entry" is where its list of pieces starts.
//! piece:    pile u32, entry u32, length u32, crc u32
//! pile:     id u64. Files and pieces name a pile by its position here.
//! hash:     16 bytes for each file: its content hash, or zeros if that is not known
//! ```
//!
//! Format 1 lacks the last section. It is still written where no file has a hash, so that the
//! manifest of such a dataset stays that of the copies that were staged from it.
//!
//! Integers are little-endian. A directory is a file record that uses only path, mtime and mode.

mod build;

use std::{fs::File, hint::black_box, io, ops::Range, thread};

pub(crate) use build::Builder;
use bytes::Buf;
use memmap2::Mmap;
use phdfs_common::{
    checksum::{crc32c, crc32c_joined},
    clock::Timestamp,
    content_hash::ContentHash,
    ids::PileId,
    stored::{Attributes, Piece},
};

const MAGIC: &[u8; 8] = b"PHDFSMAN";
/// The sections of the latest format.
const SECTIONS: usize = 7;
const RECORD_BYTES: usize = 40;
const PIECE_BYTES: usize = 16;
const MANY_PIECES: u16 = 1;
/// A section is checked in parts of this size, each on a thread, and up to this many at once.
const CHECKED_PART_BYTES: usize = 32 << 20;
const MAX_CHECKING_THREADS: usize = 8;

#[derive(Clone, Copy)]
enum Section {
    Files,
    FilePaths,
    Dirs,
    DirPaths,
    Pieces,
    Piles,
    Hashes,
}

pub(crate) struct Manifest {
    map: Mmap,
    sections: [Range<usize>; SECTIONS],
}

/// A file's or directory's record.
#[derive(Clone, Copy)]
pub(crate) struct Record {
    pub size: u64,
    pub crc: u32,
    pub attributes: Attributes,
    /// The position of its first piece's pile in [`Manifest::piles`].
    pub pile: u32,
    entry: u32,
    flags: u16,
}

impl Manifest {
    /// Maps `file` and checks all of it.
    pub fn open(file: &File) -> io::Result<Self> {
        // SAFETY: a manifest is never written again once it has a name. Eviction unlinks it, which
        // leaves the mapping intact.
        let map = unsafe { Mmap::map(file)? };
        let damaged = || io::Error::other("it is damaged");
        let format = map.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk).ok_or_else(damaged)?;
        let count = match u32::from_le_bytes(*format) {
            1 => SECTIONS - 1,
            2 => SECTIONS,
            format => return Err(unknown_format(format.into())),
        };
        let sections = Self::check(&map, count).ok_or_else(damaged)?;
        Ok(Self { map, sections })
    }

    /// Where each of the `count` sections lies, if all are sound.
    fn check(bytes: &[u8], count: usize) -> Option<[Range<usize>; SECTIONS]> {
        let header_bytes = MAGIC.len() + 4 + count * 12 + 4;
        let (header, crc) = bytes.get(..header_bytes)?.split_last_chunk()?;
        let mut fields = &header[MAGIC.len() + 4..];
        (crc32c(header) == u32::from_le_bytes(*crc)).then_some(())?;
        let mut sections: [Range<usize>; SECTIONS] = Default::default();
        let mut start = header_bytes;
        for section in &mut sections[..count] {
            *section = start..start.checked_add(fields.get_u64_le() as usize)?;
            (checksum(bytes.get(section.clone())?, CHECKED_PART_BYTES)? == fields.get_u32_le())
                .then_some(())?;
            start = section.end;
        }
        Some(sections)
    }

    fn section(&self, section: Section) -> &[u8] {
        &self.map[self.sections[section as usize].clone()]
    }

    fn fields(&self, records: Section, number: usize) -> &[u8] {
        &self.section(records)[number * RECORD_BYTES..][..RECORD_BYTES]
    }

    fn path_in(&self, records: Section, paths: Section, number: usize) -> &str {
        let end = |number| self.fields(records, number).get_u64_le() as usize;
        let bytes = &self.section(paths)[number.checked_sub(1).map_or(0, end)..end(number)];
        str::from_utf8(bytes).expect("paths were written from strings, and have a checksum")
    }

    fn record(&self, records: Section, number: usize) -> Record {
        let mut fields = &self.fields(records, number)[8..];
        let (size, mtime) = (fields.get_u64_le(), Timestamp(fields.get_i64_le()));
        let (crc, pile, entry) = (fields.get_u32_le(), fields.get_u32_le(), fields.get_u32_le());
        let attributes = Attributes { mtime, mode: fields.get_u16_le().into() };
        Record { size, crc, attributes, pile, entry, flags: fields.get_u16_le() }
    }

    /// The whole file.
    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    /// The number of files.
    pub fn len(&self) -> usize {
        self.section(Section::Files).len() / RECORD_BYTES
    }

    /// A file's path below the dataset.
    pub fn path(&self, file: usize) -> &str {
        self.path_in(Section::Files, Section::FilePaths, file)
    }

    pub fn file(&self, file: usize) -> Record {
        self.record(Section::Files, file)
    }

    /// Brings the records of `files` into the processor's cache, and their paths too if wanted. In a
    /// shuffled order each is a miss, and only here do the misses overlap.
    pub fn preload(&self, files: impl Iterator<Item = usize> + Clone, with_paths: bool) {
        let (records, paths) = (self.section(Section::Files), self.section(Section::FilePaths));
        let byte = |bytes: &[u8], at: usize| bytes.get(at).copied().unwrap_or(0);
        let edges = |file: usize| {
            byte(records, (file * RECORD_BYTES).wrapping_sub(RECORD_BYTES))
                ^ byte(records, (file + 1) * RECORD_BYTES - 1)
        };
        black_box(files.clone().fold(0, |sum, file| sum ^ edges(file)));
        if with_paths {
            let end =
                |file| (self.fields(Section::Files, file).get_u64_le() as usize).wrapping_sub(1);
            black_box(files.fold(0, |sum, file| sum ^ byte(paths, end(file))));
        }
    }

    /// The hash of a file's contents, if it is known.
    pub fn hash(&self, file: usize) -> Option<ContentHash> {
        let (hashes, _) = self.section(Section::Hashes).as_chunks();
        ContentHash::from_stored(*hashes.get(file)?)
    }

    pub fn find(&self, path: &str) -> Option<usize> {
        search(self.len(), |file| self.path(file), path)
    }

    /// The directories with their paths below the dataset, each before those inside it.
    pub fn dirs(&self) -> impl DoubleEndedIterator<Item = (&str, Attributes)> {
        (0..self.section(Section::Dirs).len() / RECORD_BYTES).map(|dir| {
            let path = self.path_in(Section::Dirs, Section::DirPaths, dir);
            (path, self.record(Section::Dirs, dir).attributes)
        })
    }

    fn pile(&self, number: u32) -> PileId {
        PileId((&self.section(Section::Piles)[number as usize * 8..]).get_u64_le())
    }

    /// The piles, in the order in which the files first reach them.
    pub fn piles(&self) -> impl ExactSizeIterator<Item = PileId> {
        (0..(self.section(Section::Piles).len() / 8) as u32).map(|number| self.pile(number))
    }

    /// A file's only piece, unless it has several.
    pub fn only_piece(&self, file: usize) -> Option<Piece> {
        self.inline_piece(&self.file(file))
    }

    fn inline_piece(
        &self,
        &Record { size, crc, pile, entry, flags, .. }: &Record,
    ) -> Option<Piece> {
        let piece = || Piece { pile: self.pile(pile), entry, len: size as u32, crc };
        (flags & MANY_PIECES == 0).then(piece)
    }

    /// A file's pieces, in order. Nearly all files have one, and for them nothing is allocated.
    pub fn pieces(&self, file: &Record) -> impl Iterator<Item = Piece> + Send + use<> {
        let (only, mut many) = (self.inline_piece(file), Vec::new());
        if only.is_none() {
            let mut list = &self.section(Section::Pieces)[file.entry as usize * PIECE_BYTES..];
            let mut bytes = 0;
            while bytes < file.size {
                let (pile, entry) = (self.pile(list.get_u32_le()), list.get_u32_le());
                let piece = Piece { pile, entry, len: list.get_u32_le(), crc: list.get_u32_le() };
                bytes += u64::from(piece.len);
                many.push(piece);
            }
        }
        only.into_iter().chain(many)
    }

    /// The files in the order that reads each pile once, from start to end.
    pub fn in_pile_order(&self) -> Vec<u32> {
        let mut files: Vec<_> = (0..self.len() as u32).collect();
        files.sort_by_cached_key(|&file| {
            let record = self.file(file as usize);
            (record.pile, if record.flags & MANY_PIECES == 0 { record.entry } else { 0 })
        });
        files
    }
}

pub(crate) fn unknown_format(format: u64) -> io::Error {
    let why = format!("its format version {format} is unknown to this build of phdfs");
    io::Error::new(io::ErrorKind::InvalidData, why)
}

/// Every open checks the whole manifest, since its methods cannot fail later. One core cannot map
/// and read memory fast enough to hide that at ten million files.
fn checksum<'a>(bytes: &'a [u8], part_bytes: usize) -> Option<u32> {
    if bytes.len() <= part_bytes {
        return Some(crc32c(bytes));
    }
    let mut sums = Vec::new();
    for round in bytes.chunks(part_bytes * MAX_CHECKING_THREADS) {
        thread::scope(|scope| {
            let check = |part: &'a [u8]| scope.spawn(move || (crc32c(part), part.len() as u32));
            let threads: Vec<_> = round.chunks(part_bytes).map(check).collect();
            threads.into_iter().try_for_each(|thread| thread.join().ok().map(|sum| sums.push(sum)))
        })?;
    }
    Some(crc32c_joined(sums.into_iter()))
}

/// Finds `wanted` among `len` texts that are in bytewise order.
pub(crate) fn search<'a>(
    len: usize,
    text: impl Fn(usize) -> &'a str,
    wanted: &str,
) -> Option<usize> {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low.midpoint(high);
        if text(middle) < wanted { low = middle + 1 } else { high = middle }
    }
    (low < len && text(low) == wanted).then_some(low)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_in_parts_is_that_of_the_whole() {
        let mut bytes = [0; 200];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for len in [0, 10, 11, 80, 81, 200] {
            assert_eq!(checksum(&bytes[..len], 10), Some(crc32c(&bytes[..len])), "{len}");
        }
    }
}
