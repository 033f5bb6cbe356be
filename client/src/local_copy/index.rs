//! Where each piece lies in a piece file's data: a hash table in a file that processes map and
//! share.
//!
//! ```text
//! index: "PHDFSIDX", format, slots in use, 0 | slot ...
//! slot:  pile id, then entry << 48 | offset + 1, which is 0 in a free slot
//! ```
//!
//! All are little-endian words of 64 bits. A piece's slot is the first, from its hash on, that
//! names it or is free. There is one writer at a time, and readers take no lock. The index needs no
//! checksum and no ordering of writes, because an offset is only believed once the bytes there
//! match the checksum in the manifest.

use std::{
    fs::File,
    io::{self, Read},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use memmap2::{MmapOptions, MmapRaw};
use phdfs_common::stored::Piece;

use crate::{manifest::unknown_format, order::derive};

const MAGIC: u64 = u64::from_le_bytes(*b"PHDFSIDX");
const FORMAT: u64 = 1;
const HEADER_BYTES: u64 = 32;
const SLOT_BYTES: u64 = 16;
const OFFSET_BITS: u32 = 48;
const OFFSET_MASK: u64 = (1 << OFFSET_BITS) - 1;
/// A third of the slots stay free, which keeps searches short.
pub(crate) const BYTES_PER_PIECE: u64 = SLOT_BYTES * 3 / 2;

#[repr(transparent)]
struct Word(AtomicU64);

impl Word {
    fn get(&self) -> u64 {
        u64::from_le(self.0.load(Relaxed))
    }

    fn set(&self, value: u64) {
        self.0.store(value.to_le(), Relaxed);
    }
}

pub(crate) struct Index(MmapRaw);

impl Index {
    /// The size of an index that has room for `pieces`.
    pub fn bytes_for(pieces: u64) -> u64 {
        HEADER_BYTES + ((pieces * 3).div_ceil(2) + 1) * SLOT_BYTES
    }

    /// Makes an empty file into an index with room for `pieces`.
    pub fn create(mut file: &File, pieces: u64) -> io::Result<Self> {
        // Really written, since a full disk would otherwise show as SIGBUS in a later store.
        io::copy(&mut io::repeat(0).take(Self::bytes_for(pieces)), &mut file)?;
        let index = Self(MmapRaw::map_raw(file)?);
        index.words()[1].set(FORMAT);
        index.words()[0].set(MAGIC);
        Ok(index)
    }

    /// Only an index that `is_writable` may be changed.
    pub fn open(file: &File, is_writable: bool) -> io::Result<Self> {
        let index = Self(match is_writable {
            true => MmapRaw::map_raw(file)?,
            false => MmapOptions::new().map_raw_read_only(file)?,
        });
        match index.words() {
            [magic, format, _, _, _, _, ..] if (magic.get(), format.get()) == (MAGIC, FORMAT) => {
                Ok(index)
            }
            [magic, format, ..] if magic.get() == MAGIC && format.get() != FORMAT => {
                Err(unknown_format(format.get()))
            }
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it is damaged")),
        }
    }

    fn words(&self) -> &[Word] {
        // SAFETY: the mapping starts on a page, lives as long as `self`, and is never shortened.
        // Every process reaches it through relaxed atomics, which may load read-only memory.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }

    fn used(&self) -> &Word {
        &self.words()[2]
    }

    fn slots(&self) -> &[[Word; 2]] {
        self.words()[HEADER_BYTES as usize / 8..].as_chunks().0
    }

    /// The pieces that it can hold in all.
    pub fn capacity(&self) -> u64 {
        (self.slots().len() as u64 - 1) * 2 / 3
    }

    /// The pieces that it can still take.
    pub fn room(&self) -> u64 {
        self.capacity().saturating_sub(self.used().get())
    }

    /// The slot that names this entry, or else the free one that would.
    fn slot(&self, pile: u64, entry: u64) -> Option<&[Word; 2]> {
        let slots = self.slots();
        let first = (u128::from(derive(pile, entry)) * slots.len() as u128) >> 64;
        let (before, from) = slots.split_at(first as usize);
        from.iter().chain(before).find(|[its_pile, place]| {
            let place = place.get();
            place == 0 || (place >> OFFSET_BITS == entry && its_pile.get() == pile)
        })
    }

    pub fn offset(&self, piece: &Piece) -> Option<u64> {
        let [_, place] = self.slot(piece.pile.0, piece.entry.into())?;
        (place.get() & OFFSET_MASK).checked_sub(1)
    }

    /// Notes where a piece is, in place of where it was.
    pub fn insert(&self, piece: &Piece, offset: u64) -> io::Result<()> {
        let entry = u16::try_from(piece.entry).ok().filter(|_| offset < OFFSET_MASK);
        let slot = entry.and_then(|entry| self.slot(piece.pile.0, entry.into()));
        let [pile, place] = slot.ok_or_else(|| io::Error::other("its index has no room"))?;
        self.used().set(self.used().get().saturating_add((place.get() == 0).into()));
        pile.set(piece.pile.0);
        place.set(u64::from(piece.entry) << OFFSET_BITS | (offset + 1));
        Ok(())
    }

    /// Copies all the pieces of a smaller index into this one, which is empty.
    pub fn adopt(&self, other: &Self) {
        let filled = other.slots().iter().filter(|[_, place]| place.get() != 0);
        self.used()
            .set(filled.filter(|[pile, place]| self.put(pile.get(), place.get())).count() as u64);
    }

    fn put(&self, pile: u64, place: u64) -> bool {
        let Some([its_pile, its_place]) = self.slot(pile, place >> OFFSET_BITS) else {
            return false;
        };
        its_pile.set(pile);
        its_place.set(place);
        true
    }

    /// Drops the pieces that start at or after `end`. Nobody else may be reading.
    pub fn forget_from(&self, end: u64) {
        let slots = self.slots();
        // From a free slot on, each piece is put back no further from its hash than it was.
        let free = slots.iter().position(|[_, place]| place.get() == 0).unwrap_or(0);
        let mut used = 0;
        for [pile, place] in slots[free..].iter().chain(&slots[..free]) {
            let (pile, was) = (pile.get(), place.get());
            place.set(0);
            used += u64::from((1..=end).contains(&(was & OFFSET_MASK)) && self.put(pile, was));
        }
        self.used().set(used);
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::ids::PileId;

    use super::*;

    #[test]
    fn a_full_index_finds_every_piece_also_after_others_are_forgotten() {
        let piece = |n: u64| Piece { pile: PileId(n / 7), entry: n as u32 % 7, len: 1, crc: 0 };
        for pieces in [0, 1, 2, 3, 100, 5001] {
            let file = tempfile::tempfile().unwrap();
            let index = Index::create(&file, pieces).unwrap();
            (0..pieces).for_each(|n| index.insert(&piece(n), n).unwrap());
            let reader = Index::open(&file, false).unwrap();
            for kept in [pieces, pieces / 2, 0] {
                index.forget_from(kept);
                assert_eq!(reader.room(), pieces - kept);
                for n in 0..pieces + 9 {
                    assert_eq!(reader.offset(&piece(n)), (n < kept).then_some(n));
                }
            }
        }
    }
}
