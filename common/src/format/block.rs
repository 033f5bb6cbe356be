//! A block: whole piles of one dataset, in a file that can be read with no cluster.
//!
//! ```text
//! block:      header | pile ... | directory | footer
//! header:     "PHDFSBLK", format u32, cluster u64, dataset u64, block u64,
//!             dataset name (u16, UTF-8), zeros up to byte 508, crc of the header u32
//! directory:  a copy of each pile's shape, in order
//! footer:     piles u32, "PHDFSEND", crc of the directory and footer u32
//! ```

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use bytes::{BufMut, Bytes};

use super::{EntryName, Fields, FormatError, PileShape, Table, put_text, seal};
use crate::{
    checksum::crc32c,
    ids::{BlockId, ClusterId, DatasetId, PileId},
    limits::{MAX_BLOCK_BYTES, MAX_BLOCK_PILES},
    path::{LOST_AND_FOUND, Label},
};

const MAGIC: [u8; 8] = *b"PHDFSBLK";
const END_MAGIC: [u8; 8] = *b"PHDFSEND";
pub(super) const HEADER_BYTES: usize = 512;
pub(super) const FOOTER_BYTES: usize = 16;
/// Where a read fails, it is tried again in parts that are 16 times smaller, down to this size.
const SECTOR_BYTES: usize = 4 << 10;

/// Whose block this is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct BlockHeader {
    /// [`BlockHeader::FORMAT`] in a new block. A repaired replica keeps the one that it had.
    pub format: u32,
    pub cluster: ClusterId,
    pub dataset: DatasetId,
    /// The dataset's name when the block was written.
    pub dataset_name: Label,
    pub block: BlockId,
}

impl BlockHeader {
    /// The format in which blocks of files are written. All from 1 up to this are read.
    pub const FORMAT: u32 = 2;
    /// The format of a [parity block](super::stripe).
    pub const PARITY_FORMAT: u32 = 3;

    /// The bytes that start the block.
    pub fn encode(&self) -> Bytes {
        let mut bytes = Vec::from(MAGIC);
        bytes.put_u32_le(self.format);
        for id in [self.cluster.0, self.dataset.0, self.block.0] {
            bytes.put_u64_le(id);
        }
        put_text(&mut bytes, self.dataset_name.as_str());
        bytes.resize(HEADER_BYTES - 4, 0);
        seal(&mut bytes);
        bytes.into()
    }

    fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        // The version comes before the checksum: another version may place the checksum elsewhere.
        let mut start = Fields { rest: bytes, part: "header" };
        if start.array().ok() != Some(MAGIC) {
            return Err(FormatError::NotABlock);
        }
        let format = start.u32()?;
        if !(1..=Self::PARITY_FORMAT).contains(&format) {
            return Err(FormatError::UnknownVersion(format));
        }
        let mut fields = Fields::sealed(bytes, "header")?;
        fields.array::<12>()?;
        Ok(Self {
            format,
            cluster: ClusterId(fields.u64()?),
            dataset: DatasetId(fields.u64()?),
            block: BlockId(fields.u64()?),
            dataset_name: fields.text()?,
        })
    }
}

/// The directory and footer of a block being written.
#[derive(Default)]
pub struct BlockTail(Vec<u8>);

impl BlockTail {
    /// Notes the next pile.
    pub fn push(&mut self, shape: &PileShape) {
        self.0.extend(shape.to_bytes());
    }

    /// The bytes that end the block.
    pub fn finish(self) -> Bytes {
        let mut bytes = self.0;
        bytes.put_u32_le((bytes.len() / PileShape::BYTES) as u32);
        bytes.extend(END_MAGIC);
        seal(&mut bytes);
        bytes.into()
    }
}

/// Bytes that can be read at any offset.
pub trait ReadAt {
    /// How many there are.
    fn size(&self) -> io::Result<u64>;
    /// Fills `buffer` from `offset`.
    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// Says that the next reads will go through `spans` in order. It is only a hint.
    fn announce(&self, _spans: &[Range<u64>]) {}
}

impl ReadAt for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }
}

impl ReadAt for [u8] {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        io::Read::read_exact(&mut self.get(offset as usize..).unwrap_or_default(), buffer)
    }
}

impl ReadAt for Vec<u8> {
    fn size(&self) -> io::Result<u64> {
        self[..].size()
    }

    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self[..].read_into(buffer, offset)
    }
}

/// The id by which the pile at `offset` goes if its own is lost.
pub(super) fn stand_in_id(block: BlockId, offset: u64) -> PileId {
    PileId(block.0 ^ offset)
}

/// A pile and where it starts in its block.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PlacedPile {
    pub offset: u64,
    pub shape: PileShape,
}

impl PlacedPile {
    /// Where its table lies in the block.
    pub fn table_span(&self) -> Range<u64> {
        let start = self.offset + u64::from(self.shape.data_len);
        start..start + self.shape.table_len() as u64
    }
}

/// A block's header and list of piles.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Directory {
    pub header: BlockHeader,
    pub piles: Vec<PlacedPile>,
}

impl Directory {
    /// The bytes of the directory and footer of a block with so many piles.
    pub fn bytes(piles: u32) -> usize {
        piles as usize * PileShape::BYTES + FOOTER_BYTES
    }

    /// Finds a pile by its id, or by the stand-in that a recovery gave it because the id was lost
    /// on the replicas that were up.
    pub fn pile(&self, id: PileId) -> Option<&PlacedPile> {
        let stand_in = |pile: &PlacedPile| stand_in_id(self.header.block, pile.offset);
        self.piles.iter().find(|pile| pile.shape.id == id || stand_in(pile) == id)
    }
}

/// Reads the parts of a block.
pub struct Block<'a, R: ?Sized>(pub &'a R);

impl<R: ReadAt + ?Sized> Block<'_, R> {
    fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, FormatError> {
        let mut bytes = vec![0; len];
        self.0.read_into(&mut bytes, offset)?;
        Ok(bytes)
    }

    /// Reads the last `len` bytes.
    pub(super) fn read_end(&self, len: usize) -> Result<Vec<u8>, FormatError> {
        let offset = self.0.size()?.checked_sub(len as u64);
        self.read(offset.ok_or(FormatError::Damaged("directory"))?, len)
    }

    /// Reads the header alone.
    pub fn header(&self) -> Result<BlockHeader, FormatError> {
        BlockHeader::decode(&self.read(0, HEADER_BYTES.min(self.0.size()? as usize))?)
    }

    /// What a header that fails its checks says, for the block that is known to be `block`.
    pub(super) fn damaged_header(&self, block: BlockId) -> Result<BlockHeader, FormatError> {
        let (bytes, _) = self.read_leniently(0..HEADER_BYTES as u64);
        let mut fields = Fields { rest: &bytes[MAGIC.len()..], part: "header" };
        let format = fields.u32()?;
        if Fields::sealed(&bytes, "header").is_ok() {
            return Err(FormatError::UnknownVersion(format));
        }
        let (cluster, dataset) = (ClusterId(fields.u64()?), DatasetId(fields.u64()?));
        fields.u64()?;
        let unnamed = |_| Label::try_from(LOST_AND_FOUND.to_owned());
        let dataset_name = fields.text().or_else(unnamed).map_err(|_| FormatError::NotABlock)?;
        let is_known = (1..=BlockHeader::FORMAT).contains(&format);
        let format = if is_known { format } else { BlockHeader::FORMAT };
        Ok(BlockHeader { format, cluster, dataset, dataset_name, block })
    }

    /// Reads a span, with zeros for what cannot be read, and says whether all of it could.
    pub fn read_leniently(&self, span: Range<u64>) -> (Vec<u8>, bool) {
        let end = span.end.min(MAX_BLOCK_BYTES);
        let mut bytes = vec![0; end.saturating_sub(span.start) as usize];
        let held = self.0.size().unwrap_or(0).saturating_sub(span.start).min(bytes.len() as u64);
        let is_read = self.read_parts(&mut bytes[..held as usize], span.start, SECTOR_BYTES << 8);
        (bytes, is_read && span.start + held >= span.end)
    }

    fn read_parts(&self, buffer: &mut [u8], offset: u64, part_bytes: usize) -> bool {
        let mut is_read = true;
        for (part, offset) in buffer.chunks_mut(part_bytes).zip((offset..).step_by(part_bytes)) {
            if self.0.read_into(part, offset).is_err() {
                part.fill(0);
                is_read &=
                    part_bytes > SECTOR_BYTES && self.read_parts(part, offset, part_bytes / 16);
            }
        }
        is_read
    }

    /// Reads the header and the directory, and checks that they account for every byte.
    pub fn directory(&self) -> Result<Directory, FormatError> {
        match self.header()? {
            BlockHeader { format: BlockHeader::PARITY_FORMAT, .. } => Err(FormatError::Parity),
            header => Ok(Directory { header, piles: self.piles()? }),
        }
    }

    /// Reads the directory alone.
    pub(super) fn piles(&self) -> Result<Vec<PlacedPile>, FormatError> {
        let size = self.0.size()?;
        let footer = self.read_end(FOOTER_BYTES)?;
        let mut footer = Fields { rest: &footer, part: "footer" };
        let (count, magic) = (footer.u32()?, footer.array()?);
        footer.ensure(magic == END_MAGIC && count <= MAX_BLOCK_PILES)?;

        let tail = self.read_end(Directory::bytes(count))?;
        let mut fields = Fields::sealed(&tail, "directory")?;
        let mut piles = Vec::with_capacity(count as usize);
        let mut offset = HEADER_BYTES as u64;
        for _ in 0..count {
            let shape = PileShape::decode(&fields.array::<{ PileShape::BYTES }>()?)?;
            piles.push(PlacedPile { offset, shape });
            offset += shape.pile_len() as u64;
        }
        fields.ensure(offset + tail.len() as u64 == size)?;
        Ok(piles)
    }

    /// Reads a pile's table.
    pub fn table(&self, pile: &PlacedPile) -> Result<Table, FormatError> {
        Table::decode(&self.read(pile.table_span().start, pile.shape.table_len())?, &pile.shape)
    }

    /// Reads a pile's names.
    pub fn names(&self, pile: &PlacedPile) -> Result<Vec<EntryName>, FormatError> {
        let shape = &pile.shape;
        let offset = pile.offset + u64::from(shape.data_len) + shape.table_len() as u64;
        EntryName::decode_all(&self.read(offset, shape.names_len as usize)?, shape)
    }

    /// Reads a pile's entries, each checked against its checksum.
    pub fn entries(
        &self,
        pile: &PlacedPile,
    ) -> Result<Vec<Result<Bytes, FormatError>>, FormatError> {
        let table = self.table(pile)?;
        let data = Bytes::from(self.read(pile.offset, pile.shape.data_len as usize)?);
        let checked = table.entries().iter().zip(0..).map(|(placed, entry)| {
            let bytes = data.slice(placed.offset as usize..(placed.offset + placed.len) as usize);
            let is_sound = crc32c(&bytes) == placed.crc;
            is_sound.then_some(bytes).ok_or(FormatError::BadEntry { pile: pile.shape.id, entry })
        });
        Ok(checked.collect())
    }

    /// Reads a whole pile, unchecked. [`PileShape::corruptions`] checks it.
    pub fn pile(&self, pile: &PlacedPile) -> Result<Vec<u8>, FormatError> {
        self.read(pile.offset, pile.shape.pile_len())
    }
}
