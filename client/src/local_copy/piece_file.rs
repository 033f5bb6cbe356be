//! Pieces on a local disk: a data file with their bytes end to end, and its [`Index`].
//!
//! Both are mapped, and a read is a slice of the mapping, checked against the manifest's checksum.
//! Bytes that were sound are never overwritten, so a slice stays as it was checked.
//!
//! A piece of an outside source is listed before it is read, and has the checksum 0. In a piece
//! file it is followed by a *seal*: the CRC32C of its bytes, mixed with its pile and entry.

use std::{
    fs::File,
    io::{self, IoSlice},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use memmap2::Mmap;
use phdfs_common::{
    checksum::crc32c,
    read_ahead::{announce, is_cached},
    stored::Piece,
};
use rustix::io::pwritev;

use super::index::Index;
use crate::{fetch::PieceRequest, order::derive};

/// Of this many pieces, one is looked at to see whether they must come from disk.
const PIECES_PER_PROBE: usize = 32;
/// A piece this large is checked once for all its ranges. No two such pieces start in one stretch of
/// this size, so a bit for each stretch remembers that.
const STRETCH_BYTES: usize = 64 << 10;
const SEAL_BYTES: u64 = 4;

/// The bytes that a piece takes in a piece file.
pub(crate) fn stored_len(piece: &Piece) -> u64 {
    u64::from(piece.len) + if piece.crc == 0 && piece.len > 0 { SEAL_BYTES } else { 0 }
}

/// What follows the piece's `bytes` in a piece file, if anything.
fn seal(piece: &Piece, bytes: &[u8]) -> Option<Bytes> {
    let seal = || crc32c(bytes) ^ derive(piece.pile.0, piece.entry.into()) as u32;
    (stored_len(piece) > piece.len.into()).then(|| Bytes::copy_from_slice(&seal().to_le_bytes()))
}

/// All that a piece file holds for a piece: its `bytes`, and then its seal if it has one.
pub(crate) fn sealed(piece: &Piece, bytes: Bytes) -> impl Iterator<Item = Bytes> + use<> {
    let seal = seal(piece, &bytes);
    [bytes].into_iter().chain(seal)
}

#[derive(Clone)]
pub(crate) struct PieceFile {
    pub index: Arc<Index>,
    pub file: Arc<File>,
    data: Bytes,
    /// Which large pieces have passed their check in a partial read. Reading another part skips it.
    checked: Arc<[AtomicU64]>,
}

fn unchecked(data: &[u8]) -> Arc<[AtomicU64]> {
    (0..=data.len() / STRETCH_BYTES / 64).map(|_| AtomicU64::new(0)).collect()
}

fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: only bytes that failed their check are ever overwritten. A file is shortened only
    // under its exclusive lock, and a mapping keeps the shared one.
    Ok(Bytes::from_owner(unsafe { Mmap::map(file)? }))
}

impl PieceFile {
    pub fn new(index: Index, file: File) -> io::Result<Self> {
        let data = map(&file)?;
        Ok(Self { index: index.into(), file: file.into(), checked: unchecked(&data), data })
    }

    /// The bytes of data that are mapped.
    pub fn len(&self) -> u64 {
        self.data.len() as u64
    }

    /// Maps what has been added since, and says whether the data file still has a name.
    pub fn refresh(&mut self) -> io::Result<bool> {
        let status = rustix::fs::fstat(&self.file)?;
        if status.st_size as u64 != self.len() {
            self.data = map(&self.file)?;
            self.checked = unchecked(&self.data);
        }
        Ok(status.st_nlink > 0)
    }

    fn span(&self, piece: &Piece) -> Option<Range<usize>> {
        let start = self.index.offset(piece)? as usize;
        Some(start..start + stored_len(piece) as usize).filter(|span| span.end <= self.data.len())
    }

    /// Whether the piece is here and sound.
    pub fn has(&self, piece: &Piece) -> bool {
        piece.len == 0 || self.span(piece).is_some_and(|span| self.check(piece, span))
    }

    fn check(&self, piece: &Piece, span: Range<usize>) -> bool {
        let (bytes, rest) = self.data[span].split_at(piece.len as usize);
        seal(piece, bytes).map_or_else(|| crc32c(bytes) == piece.crc, |seal| seal == rest)
    }

    /// Each want's bytes, if its piece is here and sound. It blocks.
    pub fn read(&self, wants: &[PieceRequest]) -> Vec<Option<Bytes>> {
        let spans: Vec<_> = wants.iter().map(|want| self.span(&want.piece)).collect();
        let is_cold =
            |span: Range<usize>| !is_cached(&self.file, span.start as u64..span.end as u64);
        let touched = wants.iter().zip(&spans);
        let touched = touched.filter_map(|(want, span)| Some(self.touched(want, span.as_ref()?)));
        if touched.clone().step_by(PIECES_PER_PROBE).any(is_cold) {
            self.load(touched.collect());
        }
        let read = |(want, span): (&PieceRequest, Option<Range<usize>>)| {
            let Range { start, end } = want.range;
            if start >= end {
                return Some(Bytes::new());
            }
            let span = span.filter(|span| self.is_sound(want, span))?;
            Some(self.data.slice(span.start + start as usize..span.start + end as usize))
        };
        wants.iter().zip(spans).map(read).collect()
    }

    fn is_sound(&self, want: &PieceRequest, span: &Range<usize>) -> bool {
        let PieceRequest { piece, range, .. } = want;
        if range.len() == piece.len as usize || span.len() < STRETCH_BYTES {
            return self.check(piece, span.clone());
        }
        let (word, bit) = self.mark(span);
        if word.load(Relaxed) & bit == 0 && self.check(piece, span.clone()) {
            word.fetch_or(bit, Relaxed);
        }
        word.load(Relaxed) & bit != 0
    }

    fn mark(&self, span: &Range<usize>) -> (&AtomicU64, u64) {
        let stretch = span.start / STRETCH_BYTES;
        (&self.checked[stretch / 64], 1 << (stretch % 64))
    }

    /// The bytes that serving `want` will touch, if its piece lies at `span`.
    fn touched(&self, want: &PieceRequest, span: &Range<usize>) -> Range<usize> {
        let (word, bit) = self.mark(span);
        match span.len() >= STRETCH_BYTES && word.load(Relaxed) & bit != 0 {
            true => span.start + want.range.start as usize..span.start + want.range.end as usize,
            false => span.clone(),
        }
    }

    /// Has the disk start on all of `spans` at once. Page faults would read them one at a time,
    /// each with far more around it than a small file needs.
    fn load(&self, mut spans: Vec<Range<usize>>) {
        spans.sort_unstable_by_key(|span| span.start);
        for run in spans.chunk_by(|a, b| b.start <= a.end) {
            announce(&self.file, run[0].start as u64..run[run.len() - 1].end as u64);
        }
    }
}

/// Writes `parts` end to end from `offset` on, without joining them first.
pub(crate) fn write_at(file: &File, mut offset: u64, parts: &[Bytes]) -> io::Result<()> {
    let parts = parts.iter().filter(|part| !part.is_empty());
    let mut slices: Vec<_> = parts.map(|part| IoSlice::new(part)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let written = match rustix::io::retry_on_intr(|| pwritev(file, rest, offset))? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => written,
        };
        IoSlice::advance_slices(&mut rest, written);
        offset += written as u64;
    }
    Ok(())
}
