//! A pile: correlated files and their index.
//!
//! ```text
//! pile:    file bytes ... | table | names | shape
//! table:   for each entry: offset u32, length u32, crc u32, first chunk sum u32
//!          then the chunk sums: a u32 for each 64 KiB of each entry longer than that, or for
//!          each 4 KiB where the top bit of its first chunk sum's number is set
//! names:   for each entry: file id u64, write order i64, mtime i64, mode u32, group u32,
//!          piece offset u64, file size u64 (all ones except in the last piece),
//!          content hash (16 bytes, zeros except in the last piece), path (u16, UTF-8),
//!          S3 metadata (u32, and that many bytes of its record; only in the last piece),
//!          its kind: plain, compressed or a dictionary (see `kind.rs`)
//! shape:   "PIL2", pile id u64, file bytes u32, entries u32, chunk sums u32, table crc u32,
//!          names bytes u32, names crc u32, crc of the shape u32
//! ```
//!
//! Reads need only the table. The names serve recovery and extraction; a rename outdates them.
//!
//! A pile of format 1 has "PIL1" in its shape, no content hash, S3 metadata or kind in its names,
//! and no 4 KiB chunks.

mod kind;
mod rebuild;

use std::{ops::Range, sync::Arc};

use bytes::{BufMut, Bytes};
pub use kind::EntryKind;
pub(super) use rebuild::RebuiltPile;

use super::{Fields, FormatError, put_text, seal};
use crate::{
    checksum::{crc32c, crc32c_joined},
    clock::Timestamp,
    codec,
    content_hash::ContentHash,
    ids::{FileId, PileId},
    limits::{MAX_PATH_BYTES, MAX_PILE_DATA_BYTES, MAX_PILE_ENTRIES, MAX_PILE_NAMES_BYTES},
    path::InnerPath,
    stored::{Attributes, ObjectMetadata, Piece},
};

const MAGIC: [u8; 4] = *b"PIL2";
const MAGIC_V1: [u8; 4] = *b"PIL1";
const TABLE_ENTRY_BYTES: usize = 16;
const NAME_FIXED_BYTES: usize = 71;
const NOT_LAST_PIECE: u64 = u64::MAX;
/// An entry larger than this has a checksum for each chunk too, so a range read stays cheap.
const CHUNK_BYTES: u32 = 64 << 10;
/// Rows and token windows are small ranges of large entries, so those have smaller chunks. For all
/// entries, that would make the tables of a set of photos five times as large.
const FINE_CHUNK_BYTES: u32 = 4 << 10;
const MIN_FINE_ENTRY_BYTES: usize = 1 << 20;
const HAS_FINE_CHUNKS: u32 = 1 << 31;
const MAX_CHUNK_SUMS: u32 = 2 * MAX_PILE_DATA_BYTES / FINE_CHUNK_BYTES;

/// The sizes and checksums of a pile's sections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PileShape {
    /// The pile.
    pub id: PileId,
    /// Its file bytes.
    pub data_len: u32,
    /// Its number of entries.
    pub entries: u32,
    chunk_sums: u32,
    table_crc: u32,
    pub(super) names_len: u32,
    names_crc: u32,
    magic: [u8; 4],
}

impl PileShape {
    pub(super) const BYTES: usize = 40;

    pub(super) fn table_len(&self) -> usize {
        self.entries as usize * TABLE_ENTRY_BYTES + self.chunk_sums as usize * 4
    }

    /// The length of the whole pile.
    pub fn pile_len(&self) -> usize {
        self.data_len as usize + self.table_len() + self.names_len as usize + Self::BYTES
    }

    /// The parts of a whole pile that fail their checksums. If the table is damaged, the entries
    /// cannot be checked and are not listed.
    pub fn corruptions(&self, pile: &[u8]) -> Vec<Corruption> {
        let table = self.data_len as usize..self.data_len as usize + self.table_len();
        let names = table.end..table.end + self.names_len as usize;
        let shape = names.end..self.pile_len();
        let mut corruptions = Vec::new();
        let mut check = |kind, bytes: Range<usize>, is_sound: &dyn Fn(&[u8]) -> bool| {
            if !pile.get(bytes.clone()).is_some_and(is_sound) {
                corruptions.push(Corruption { kind, bytes });
            }
        };
        let decoded = pile.get(table.clone()).and_then(|bytes| Table::decode(bytes, self).ok());
        for (entry, number) in decoded.iter().flat_map(Table::entries).zip(0..) {
            let bytes = entry.offset as usize..(entry.offset + entry.len) as usize;
            check(CorruptionKind::Entry(number), bytes, &|bytes| crc32c(bytes) == entry.crc);
        }
        check(CorruptionKind::Table, table, &|_| decoded.is_some());
        check(CorruptionKind::Names, names, &|bytes| crc32c(bytes) == self.names_crc);
        check(CorruptionKind::Shape, shape, &|bytes| {
            Self::decode(bytes).is_ok_and(|own| own == *self)
        });
        corruptions
    }

    /// The bytes that end the pile.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Self::BYTES);
        bytes.extend(self.magic);
        bytes.put_u64_le(self.id.0);
        let Self { data_len, entries, chunk_sums, table_crc, names_len, names_crc, .. } = *self;
        for field in [data_len, entries, chunk_sums, table_crc, names_len, names_crc] {
            bytes.put_u32_le(field);
        }
        seal(&mut bytes);
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        let mut fields = Fields::sealed(bytes, "pile shape")?;
        let magic = fields.array()?;
        let shape = Self {
            id: PileId(fields.u64()?),
            data_len: fields.u32()?,
            entries: fields.u32()?,
            chunk_sums: fields.u32()?,
            table_crc: fields.u32()?,
            names_len: fields.u32()?,
            names_crc: fields.u32()?,
            magic,
        };
        fields.ensure(
            [MAGIC, MAGIC_V1].contains(&magic)
                && shape.data_len <= MAX_PILE_DATA_BYTES
                && shape.entries <= MAX_PILE_ENTRIES
                && shape.chunk_sums <= MAX_CHUNK_SUMS
                && shape.names_len <= MAX_PILE_NAMES_BYTES,
        )?;
        Ok(shape)
    }
}

/// A damaged part of a pile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Corruption {
    /// Which part.
    pub kind: CorruptionKind,
    /// From the start of the pile.
    pub bytes: Range<usize>,
}

/// A part of a pile that has a checksum of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum CorruptionKind {
    Entry(u32),
    Table,
    Names,
    Shape,
}

/// Where an entry's bytes lie in its pile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableEntry {
    /// From the start of the pile.
    pub offset: u32,
    /// The length.
    pub len: u32,
    /// The checksum of the whole entry.
    pub crc: u32,
    /// The number of its first chunk sum, and [`HAS_FINE_CHUNKS`].
    sums: u32,
}

impl TableEntry {
    fn decode(fields: &mut Fields) -> Result<Self, FormatError> {
        let mut next = || fields.u32();
        Ok(Self { offset: next()?, len: next()?, crc: next()?, sums: next()? })
    }

    fn first_sum(&self) -> u32 {
        self.sums & !HAS_FINE_CHUNKS
    }

    /// The bytes that each of its chunk sums covers.
    pub fn chunk_bytes(&self) -> u32 {
        if self.sums & HAS_FINE_CHUNKS == 0 { CHUNK_BYTES } else { FINE_CHUNK_BYTES }
    }

    /// Whether `part` starts and ends where chunks do.
    pub fn is_aligned(&self, part: &Range<u32>) -> bool {
        let is_edge = |at: u32| at.is_multiple_of(self.chunk_bytes()) || at == self.len;
        is_edge(part.start) && is_edge(part.end)
    }

    fn stored_sums(&self) -> usize {
        let chunk = self.chunk_bytes();
        if self.len > chunk { self.len.div_ceil(chunk) as usize } else { 0 }
    }
}

/// A pile's table, checked so that every entry lies within the pile.
#[derive(Debug, Default)]
pub struct Table {
    entries: Vec<TableEntry>,
    chunk_sums: Vec<u32>,
}

impl Table {
    pub(super) fn decode(bytes: &[u8], shape: &PileShape) -> Result<Self, FormatError> {
        let mut fields = Fields::checked(bytes, shape.table_crc, "pile table")?;
        let mut entries = Vec::with_capacity(shape.entries as usize);
        for _ in 0..shape.entries {
            let entry = TableEntry::decode(&mut fields)?;
            fields.ensure(
                u64::from(entry.offset) + u64::from(entry.len) <= u64::from(shape.data_len)
                    && entry.first_sum() as usize + entry.stored_sums()
                        <= shape.chunk_sums as usize,
            )?;
            entries.push(entry);
        }
        let chunk_sums = (0..shape.chunk_sums).map(|_| fields.u32()).collect::<Result<_, _>>()?;
        Ok(Self { entries, chunk_sums })
    }

    /// The entries, by number.
    pub fn entries(&self) -> &[TableEntry] {
        &self.entries
    }

    /// The checksum of each chunk of one of this table's entries.
    pub fn chunk_sums<'a>(&'a self, entry: &'a TableEntry) -> &'a [u32] {
        match entry.stored_sums() {
            0 => std::slice::from_ref(&entry.crc),
            count => &self.chunk_sums[entry.first_sum() as usize..][..count],
        }
    }

    /// The checksum of a `part` of an entry that is [made of whole chunks](TableEntry::is_aligned).
    pub fn joined_sums(&self, entry: &TableEntry, part: Range<u32>) -> u32 {
        debug_assert!(entry.is_aligned(&part));
        let size = entry.chunk_bytes();
        let lens = part.clone().step_by(size as usize).map(|start| size.min(part.end - start));
        let sums = self.chunk_sums(entry).iter().skip((part.start / size) as usize);
        crc32c_joined(sums.copied().zip(lens))
    }

    /// The memory that the table takes, which is also its length on disk.
    pub fn bytes(&self) -> usize {
        self.entries.len() * TABLE_ENTRY_BYTES + self.chunk_sums.len() * 4
    }
}

/// What an entry was when it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryName {
    /// The path below the dataset.
    pub path: InnerPath,
    /// The same in all pieces of one file.
    pub file: FileId,
    /// Of two files with one path, the one with the later time replaced the other.
    pub written: Timestamp,
    /// The file's mtime and mode.
    pub attributes: Attributes,
    /// The number of the first entry of this entry's group in the pile.
    pub group: u32,
    /// Where this piece lies in the file.
    pub piece_offset: u64,
    /// The file's size, which a streaming writer knows only at the last piece.
    pub file_size: Option<u64>,
    /// The hash of the whole file, which likewise only the last piece has.
    pub hash: Option<ContentHash>,
    /// What S3 keeps of the file, again in the last piece.
    pub object: Option<Arc<ObjectMetadata>>,
    /// What its bytes are. The offset, size and hash above are those of the original file.
    pub kind: EntryKind,
}

impl EntryName {
    pub(super) fn decode_all(bytes: &[u8], shape: &PileShape) -> Result<Vec<Self>, FormatError> {
        let mut fields = Fields::checked(bytes, shape.names_crc, "list of names")?;
        (0..shape.entries).map(|_| Self::decode(&mut fields, shape.magic)).collect()
    }

    fn decode(fields: &mut Fields, magic: [u8; 4]) -> Result<Self, FormatError> {
        Ok(Self {
            file: FileId(fields.u64()?),
            written: Timestamp(fields.u64()? as i64),
            attributes: Attributes { mtime: Timestamp(fields.u64()? as i64), mode: fields.u32()? },
            group: fields.u32()?,
            piece_offset: fields.u64()?,
            file_size: Some(fields.u64()?).filter(|&size| size != NOT_LAST_PIECE),
            hash: match magic {
                MAGIC_V1 => None,
                _ => ContentHash::from_stored(fields.array()?),
            },
            path: fields.text()?,
            object: if magic == MAGIC_V1 { None } else { fields.record()? },
            kind: if magic == MAGIC_V1 { EntryKind::Plain } else { EntryKind::decode(fields)? },
        })
    }

    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.put_u64_le(self.file.0);
        bytes.put_i64_le(self.written.0);
        bytes.put_i64_le(self.attributes.mtime.0);
        bytes.put_u32_le(self.attributes.mode);
        bytes.put_u32_le(self.group);
        bytes.put_u64_le(self.piece_offset);
        bytes.put_u64_le(self.file_size.unwrap_or(NOT_LAST_PIECE));
        bytes.extend(ContentHash::to_stored(self.hash));
        put_text(bytes, self.path.as_str());
        let object = self.object.as_ref().map(codec::encode).unwrap_or_default();
        bytes.put_u32_le(object.len() as u32);
        bytes.extend(object);
        self.kind.encode(bytes);
    }
}

/// A pile being filled.
pub struct PileBuilder {
    id: PileId,
    data: Vec<u8>,
    table: Table,
    names: Vec<u8>,
}

impl PileBuilder {
    /// The memory of a full pile with a usual index. All is taken at once, since untouched pages
    /// cost nothing.
    pub const CAPACITY: usize = MAX_PILE_DATA_BYTES as usize + (256 << 10);

    /// An empty pile.
    pub fn new(id: PileId) -> Self {
        Self::reusing(id, Vec::new())
    }

    /// An empty pile that will fill the memory of `spare`.
    pub fn reusing(id: PileId, mut spare: Vec<u8>) -> Self {
        spare.clear();
        Self { id, data: spare, table: Table::default(), names: Vec::new() }
    }

    /// Whether a pile's index has room for `entries` whose paths and S3 metadata have `path_bytes`.
    pub fn can_index(entries: usize, path_bytes: usize) -> bool {
        entries <= MAX_PILE_ENTRIES as usize
            && entries * NAME_FIXED_BYTES + path_bytes <= MAX_PILE_NAMES_BYTES as usize
    }

    /// Adds an entry.
    ///
    /// # Panics
    /// If the pile has no room for it.
    pub fn push(&mut self, name: &EntryName, data: &[u8]) -> Piece {
        let offset = self.data.len();
        if self.data.capacity() < offset + data.len() {
            self.data.reserve_exact(Self::CAPACITY - offset);
        }
        self.data.extend_from_slice(data);
        self.index(name, offset)
    }

    /// The same for the first entry, with no copy: the pile takes the memory of `data`.
    pub fn push_first(&mut self, name: &EntryName, data: Vec<u8>) -> Piece {
        assert!(self.table.entries.is_empty());
        self.data = data;
        self.index(name, 0)
    }

    /// Makes an entry of the bytes from `offset` on.
    fn index(&mut self, name: &EntryName, offset: usize) -> Piece {
        const _: () = assert!(MAX_PATH_BYTES <= u16::MAX as usize);
        let (number, data) = (self.table.entries.len(), &self.data[offset..]);
        name.encode(&mut self.names);
        assert!(Self::can_index(number + 1, self.names.len() - (number + 1) * NAME_FIXED_BYTES));
        assert!(self.data.len() <= MAX_PILE_DATA_BYTES as usize);
        let flag = if data.len() >= MIN_FINE_ENTRY_BYTES { HAS_FINE_CHUNKS } else { 0 };
        let mut entry = TableEntry {
            offset: offset as u32,
            len: data.len() as u32,
            crc: 0,
            sums: self.table.chunk_sums.len() as u32 | flag,
        };
        entry.crc = if entry.stored_sums() > 0 {
            self.table.chunk_sums.extend(data.chunks(entry.chunk_bytes() as usize).map(crc32c));
            self.table.joined_sums(&entry, 0..entry.len)
        } else {
            crc32c(data)
        };
        self.table.entries.push(entry);
        Piece { pile: self.id, entry: number as u32, len: entry.len, crc: entry.crc }
    }

    /// The pile's shape and all its bytes.
    pub fn finish(self) -> (PileShape, Bytes) {
        let Self { id, data: mut bytes, table, names } = self;
        let data_len = bytes.len();
        bytes.reserve_exact(table.bytes() + names.len() + PileShape::BYTES);
        for entry in &table.entries {
            for field in [entry.offset, entry.len, entry.crc, entry.sums] {
                bytes.put_u32_le(field);
            }
        }
        table.chunk_sums.iter().for_each(|&sum| bytes.put_u32_le(sum));
        let shape = PileShape {
            id,
            data_len: data_len as u32,
            entries: table.entries.len() as u32,
            chunk_sums: table.chunk_sums.len() as u32,
            table_crc: crc32c(&bytes[data_len..]),
            names_len: names.len() as u32,
            names_crc: crc32c(&names),
            magic: MAGIC,
        };
        bytes.extend(names);
        bytes.extend(shape.to_bytes());
        if bytes.len() < bytes.capacity() / 2 {
            bytes.shrink_to_fit();
        }
        (shape, bytes.into())
    }
}
