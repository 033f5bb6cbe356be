//! How a piece is compressed. Only clients act on this: to a datanode, an entry is just bytes.

use serde::{Deserialize, Serialize};

use super::Piece;

/// What the zstd frames of one piece decompress to, and what that takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compression {
    /// The length and checksum of the original bytes.
    pub size: u32,
    pub crc: u32,
    pub dictionary: Option<DictionaryEntry>,
}

/// The entry that holds a piece's dictionary. It is in the piece's own pile, so it is kept, copied
/// and repaired with the piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DictionaryEntry {
    /// 64 bits of the hash of its stored bytes, by which a reader knows its copies in other piles.
    pub id: u64,
    pub entry: u32,
    pub len: u32,
    pub crc: u32,
}

/// A piece, with all that it takes to get the file's own bytes from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilePiece {
    pub stored: Piece,
    pub compression: Option<Compression>,
}

impl FilePiece {
    /// A piece that is to be taken as it is stored.
    pub fn plain(stored: Piece) -> Self {
        Self { stored, compression: None }
    }

    /// How many of the file's bytes it has.
    pub fn size(&self) -> u32 {
        self.compression.map_or(self.stored.len, |original| original.size)
    }

    /// The checksum of those bytes.
    pub fn crc(&self) -> u32 {
        self.compression.map_or(self.stored.crc, |original| original.crc)
    }

    /// Where its dictionary is, if it needs one.
    pub fn dictionary(&self) -> Option<Piece> {
        let DictionaryEntry { entry, len, crc, .. } = self.compression?.dictionary?;
        Some(Piece { pile: self.stored.pile, entry, len, crc })
    }

    /// The entries that reading it takes: its dictionary if it has one, and then itself.
    pub fn entries(&self) -> impl Iterator<Item = Piece> + use<> {
        self.dictionary().into_iter().chain([self.stored])
    }
}
