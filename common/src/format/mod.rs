//! Piles, blocks and backups as they lie on disk. All integers are little-endian.
//! `docs/reference/formats.md` specifies the first two in full.
//!
//! Every index has a checksum, and every count is checked against a limit before anything is
//! allocated for it, so damaged bytes give a [`FormatError`] and nothing worse.

mod backup;
mod block;
mod pile;
mod salvage;
pub mod stripe;

use std::io;

pub use backup::{BackupReader, BackupWriter};
pub use block::{Block, BlockHeader, BlockTail, Directory, PlacedPile, ReadAt};
pub use pile::{
    Corruption, CorruptionKind, EntryKind, EntryName, PileBuilder, PileShape, Table, TableEntry,
};
pub use salvage::Salvage;

use serde::de::DeserializeOwned;

use crate::{checksum::crc32c, codec, ids::PileId};

/// Why a block, pile or backup could not be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum FormatError {
    #[error("it is not a phdfs block")]
    NotABlock,
    #[error("it is not a phdfs backup")]
    NotABackup,
    #[error("its format version {0} is unknown to this build of phdfs")]
    UnknownVersion(u32),
    #[error("its {0} is damaged or cut short")]
    Damaged(&'static str),
    /// Only some of it could be read. The text says which, and why.
    #[error("{0}")]
    Partial(String),
    #[error("it has no replica")]
    NoReplica,
    #[error("it is a parity block, which holds no files")]
    Parity,
    #[error(
        "it takes {needed} sound blocks of its stripe to rebuild it, and only {found} are at hand"
    )]
    TooFewShards { found: usize, needed: usize },
    #[error("entry {entry} of pile {pile} does not match its checksum")]
    BadEntry { pile: PileId, entry: u32 },
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// Takes fields off the front of one named part of a file.
struct Fields<'a> {
    rest: &'a [u8],
    part: &'static str,
}

impl<'a> Fields<'a> {
    /// The fields of `bytes`, if they match `crc`.
    fn checked(bytes: &'a [u8], crc: u32, part: &'static str) -> Result<Self, FormatError> {
        let fields = Self { rest: bytes, part };
        fields.ensure(crc32c(bytes) == crc)?;
        Ok(fields)
    }

    /// The fields of bytes that [`seal`] ended with their checksum.
    fn sealed(bytes: &'a [u8], part: &'static str) -> Result<Self, FormatError> {
        let (body, crc) = bytes.split_last_chunk().ok_or(FormatError::Damaged(part))?;
        Self::checked(body, u32::from_le_bytes(*crc), part)
    }

    fn ensure(&self, holds: bool) -> Result<(), FormatError> {
        if holds { Ok(()) } else { Err(FormatError::Damaged(self.part)) }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], FormatError> {
        let (field, rest) = self.rest.split_first_chunk().ok_or(FormatError::Damaged(self.part))?;
        self.rest = rest;
        Ok(*field)
    }

    fn u32(&mut self) -> Result<u32, FormatError> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, FormatError> {
        self.array().map(u64::from_le_bytes)
    }

    /// A 32-bit length and an encoded `T` of that many bytes, unless there are none.
    fn record<T: DeserializeOwned>(&mut self) -> Result<Option<T>, FormatError> {
        let len = self.u32()? as usize;
        let decode = |bytes| codec::decode(bytes).ok();
        let record = (len > 0).then(|| self.rest.split_off(..len).and_then(decode));
        record.map(|record| record.ok_or(FormatError::Damaged(self.part))).transpose()
    }

    /// A 16-bit length and that much UTF-8, validated as a `T`.
    fn text<T: TryFrom<String>>(&mut self) -> Result<T, FormatError> {
        let len = self.array().map(u16::from_le_bytes)?;
        let bytes = self.rest.split_off(..usize::from(len));
        let text = bytes.and_then(|bytes| str::from_utf8(bytes).ok());
        text.and_then(|text| text.to_owned().try_into().ok()).ok_or(FormatError::Damaged(self.part))
    }
}

fn put_text(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u16).to_le_bytes());
    bytes.extend(text.as_bytes());
}

/// Appends the checksum of `bytes` to them.
fn seal(bytes: &mut Vec<u8>) {
    bytes.extend(crc32c(bytes).to_le_bytes());
}
