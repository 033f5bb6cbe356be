//! What the bytes of an entry are. It ends the entry's record in the names.
//!
//! ```text
//! plain:       0 u8
//! compressed:  1 u8, original length u32, original crc u32, dictionary's entry u32 (or all ones)
//! dictionary:  2 u8
//! ```

use bytes::BufMut;

use super::{EntryName, Table};
use crate::{
    content_hash::ContentHash,
    format::{Fields, FormatError},
    ids::PileId,
    limits::MAX_PILE_DATA_BYTES,
    stored::{Compression, DictionaryEntry, FilePiece, Piece},
};

const NO_DICTIONARY: u32 = u32::MAX;

/// What the bytes of an entry are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    /// A file's own bytes.
    Plain,
    /// A file's bytes as zstd frames.
    Compressed {
        /// The length of the original bytes.
        size: u32,
        /// Their checksum.
        crc: u32,
        /// The number of the entry that has its dictionary, in the same pile.
        dictionary: Option<u32>,
    },
    /// A dictionary, which is no file. Its name has no path, and has the hash of the entry's bytes.
    Dictionary,
}

impl EntryKind {
    /// What a compressed entry's name takes beyond any other's.
    pub const COMPRESSED_NAME_BYTES: usize = 12;

    pub(super) fn decode(fields: &mut Fields) -> Result<Self, FormatError> {
        match fields.array()? {
            [0] => Ok(Self::Plain),
            [1] => {
                let (size, crc, dictionary) = (fields.u32()?, fields.u32()?, fields.u32()?);
                fields.ensure((1..=MAX_PILE_DATA_BYTES).contains(&size))?;
                let dictionary = Some(dictionary).filter(|&entry| entry != NO_DICTIONARY);
                Ok(Self::Compressed { size, crc, dictionary })
            }
            [2] => Ok(Self::Dictionary),
            _ => Err(FormatError::Damaged(fields.part)),
        }
    }

    pub(super) fn encode(self, bytes: &mut Vec<u8>) {
        match self {
            Self::Plain => bytes.put_u8(0),
            Self::Compressed { size, crc, dictionary } => {
                bytes.put_u8(1);
                for field in [size, crc, dictionary.unwrap_or(NO_DICTIONARY)] {
                    bytes.put_u32_le(field);
                }
            }
            Self::Dictionary => bytes.put_u8(2),
        }
    }

    /// How many of its file's bytes an entry of `len` bytes has.
    pub fn size(self, len: u32) -> u32 {
        if let Self::Compressed { size, .. } = self { size } else { len }
    }
}

impl Table {
    /// Each entry of `pile` that belongs to a file, with its name. Dictionaries are left out.
    pub fn file_pieces(&self, pile: PileId, names: Vec<EntryName>) -> Vec<(EntryName, FilePiece)> {
        let ids: Vec<_> = names.iter().map(|name| name.hash.map(ContentHash::short)).collect();
        // A dictionary that is not there stays in the record, and fails the read.
        let dictionary_at = |entry: u32| {
            let id = ids.get(entry as usize).copied().flatten().unwrap_or(0);
            let (len, crc) = self.entries.get(entry as usize).map_or((0, 0), |e| (e.len, e.crc));
            DictionaryEntry { id, entry, len, crc }
        };
        let entries = names.into_iter().zip(&self.entries).zip(0..);
        let pieces = entries.filter_map(|((name, placed), entry)| {
            let compression = match name.kind {
                EntryKind::Plain => None,
                EntryKind::Compressed { size, crc, dictionary } => {
                    Some(Compression { size, crc, dictionary: dictionary.map(dictionary_at) })
                }
                EntryKind::Dictionary => return None,
            };
            let stored = Piece { pile, entry, len: placed.len, crc: placed.crc };
            Some((name, FilePiece { stored, compression }))
        });
        pieces.collect()
    }
}
