//! Parity blocks, and rebuilding any block of a stripe from the others.
//!
//! ```text
//! parity block:  header | parity bytes | stripe | footer
//! footer:        the stripe's bytes u32, "PHDFSPAR", crc of the stripe and footer u32
//! ```
//!
//! The [code](Coder) works byte by byte on the blocks' files as they are, so any span of a member is a
//! weighted sum of spans of others.
//!
//! Headers are not coded, since a repair may write one anew. The stripe says what they hold.

mod coder;

use std::{io, ops::Range, sync::LazyLock};

use bytes::BufMut;
pub use coder::{Coder, Share, ZIGZAG_PARITY};
use coder::{FIRST_SEGMENT, MAX_SEGMENT_BYTES};

use super::{
    Block, BlockHeader, Fields, FormatError, ReadAt,
    block::{FOOTER_BYTES, HEADER_BYTES},
    seal,
};
use crate::{
    buffers::BufferPool,
    checksum::{Crc32c, crc32c},
    codec,
    ids::{BlockId, ClusterId},
    stored::{Shard, Stripe},
};

const END_MAGIC: [u8; 8] = *b"PHDFSPAR";
const MAX_STRIPE_BYTES: u32 = 4096;
/// Whole blocks are read and written in slices of this size, which are whole segments.
const SLICE_BYTES: usize = MAX_SEGMENT_BYTES as usize;
/// A source is decoded in pieces that stay in the core's cache.
const PIECE_BYTES: usize = 256 << 10;
/// Each may be read whole, by a caller who looks for what is sound in it.
const MAX_WHOLE_CHOICES: usize = 40;

static BUFFERS: LazyLock<BufferPool> = LazyLock::new(|| BufferPool::new(8 * SLICE_BYTES));

/// A member of a stripe, and a replica of it.
pub type Source<'a> = (usize, &'a dyn ReadAt);

/// Ways to choose `count` of `sources`, starting with the first ones. Within as many choices as there
/// are sources, each is left out if any can be. All other combinations follow, as there may be
/// several damaged sources.
pub fn choices<T: Copy>(sources: &[T], count: usize) -> impl Iterator<Item = Vec<T>> {
    let len = sources.len();
    let turns = if len > count { len } else { (len == count).into() };
    let turned =
        (0..turns).map(move |start| (start..start + count).map(|at| 1u32 << (at % len)).sum());
    let sets = (0..u32::from(len > count + 1) << len)
        .filter(move |set| set.count_ones() as usize == count);
    let choice =
        move |set: u32| (0..len).filter(|at| set >> at & 1 == 1).map(|at| sources[at]).collect();
    turned.chain(sets).map(choice)
}

impl Shard {
    /// Checks every byte of a data block that is meant to be `block`, and describes it.
    pub fn of_data(block: BlockId, file: &[u8]) -> Result<Self, FormatError> {
        let directory = Block(file).directory()?;
        let is_sound = directory.header.block == block
            && (directory.piles.iter())
                .all(|pile| pile.shape.corruptions(&file[pile.offset as usize..]).is_empty());
        let (format, piles) = (directory.header.format, directory.piles.len() as u32);
        let (end, crc) = (file.len() as u32, crc32c(&file[HEADER_BYTES..]));
        is_sound
            .then_some(Self { block, format, piles, end, crc })
            .ok_or(FormatError::Damaged("data"))
    }

    /// Describes the bytes of a parity block up to the end of its parity. Its header is ignored.
    pub fn of_parity(block: BlockId, file: &[u8]) -> Self {
        let (end, crc) = (file.len() as u32, crc32c(&file[HEADER_BYTES..]));
        Self { block, format: BlockHeader::PARITY_FORMAT, piles: 0, end, crc }
    }

    /// Whether `file` has these coded bytes. It reads all of them.
    pub fn is_in(&self, file: &dyn ReadAt) -> bool {
        let copied = self.copy(file, self.end.into(), &mut io::sink());
        copied.is_ok_and(|is_sound| is_sound)
    }

    /// Copies the first `len` bytes of `file`, and says whether they could be read and have these
    /// coded bytes. It fails only if `output` does.
    fn copy(&self, file: &dyn ReadAt, len: u64, output: &mut dyn io::Write) -> io::Result<bool> {
        let (mut buffer, mut crc) = (BUFFERS.take(SLICE_BYTES), Crc32c::default());
        let ends = (FIRST_SEGMENT..len).step_by(SLICE_BYTES).chain([len]);
        let starts = [0].into_iter().chain(ends.clone());
        let mut slices = starts.zip(ends).map(|(start, end)| start..end).peekable();
        while let Some(Range { start, end }) = slices.next() {
            let slice = &mut buffer[..(end - start) as usize];
            if file.read_into(slice, start).is_err() {
                return Ok(false);
            }
            // Its disks work on the next slice while this one is written.
            if let Some(next) = slices.peek() {
                file.announce(std::slice::from_ref(next));
            }
            let coded = [HEADER_BYTES as u64, self.end.into()];
            let [from, to] = coded.map(|offset| (offset.clamp(start, end) - start) as usize);
            crc.update(&slice[from.min(to)..to]);
            output.write_all(slice)?;
        }
        Ok(crc.value() == self.crc)
    }
}

impl Stripe {
    /// The stripe that a parity block belongs to. A data block has none.
    pub fn of_block(file: &dyn ReadAt) -> Result<Option<Self>, FormatError> {
        let header = Block(file).header()?;
        if header.format != BlockHeader::PARITY_FORMAT {
            return Ok(None);
        }
        let footer = Block(file).read_end(FOOTER_BYTES)?;
        let mut footer = Fields { rest: &footer, part: "stripe" };
        let (len, magic) = (footer.u32()?, footer.array()?);
        footer.ensure(magic == END_MAGIC && len <= MAX_STRIPE_BYTES)?;
        let tail = Block(file).read_end(len as usize + FOOTER_BYTES)?;
        let encoded = &Fields::sealed(&tail, "stripe")?.rest[..len as usize];
        let (stripe, size) = (codec::decode::<Self>(encoded).ok(), file.size()?);
        let is_own = |shard: &Shard| {
            shard.block == header.block && u64::from(shard.end) + tail.len() as u64 == size
        };
        let stripe =
            stripe.filter(|stripe| stripe.is_valid() && stripe.parity().iter().any(is_own));
        stripe.map(Some).ok_or(FormatError::Damaged("stripe"))
    }

    /// The bytes that start a member's file.
    pub fn header(&self, cluster: ClusterId, member: usize) -> bytes::Bytes {
        let Shard { format, block, .. } = self.shards[member];
        let (dataset, dataset_name) = (self.dataset, self.dataset_name.clone());
        BlockHeader { format, cluster, dataset, dataset_name, block }.encode()
    }

    /// The bytes that end each of its parity blocks.
    pub fn tail(&self) -> Vec<u8> {
        let mut bytes = codec::encode(self);
        bytes.put_u32_le(bytes.len() as u32);
        bytes.extend(END_MAGIC);
        seal(&mut bytes);
        bytes
    }

    /// Its code.
    pub fn coder(&self) -> Coder {
        Coder::new(self.data().iter().map(|shard| shard.end.into()).collect())
    }

    /// A member as each of the first few [`choices`] of `sources` gives it. Nothing that is read is checked.
    pub fn decode<'a>(
        &'a self,
        cluster: ClusterId,
        member: usize,
        sources: &[Source<'a>],
    ) -> impl Iterator<Item = Decoded<'a>> {
        let chosen = choices(sources, self.data().len()).take(MAX_WHOLE_CHOICES);
        chosen.map(move |chosen| self.decode_from(cluster, member, chosen))
    }

    fn decode_from<'a>(
        &self,
        cluster: ClusterId,
        member: usize,
        chosen: Vec<Source<'a>>,
    ) -> Decoded<'a> {
        let (sources, files) = chosen.into_iter().unzip();
        Decoded {
            header: self.header(cluster, member),
            end: self.shards[member].end.into(),
            tail: if member < self.data().len() { Vec::new() } else { self.tail() },
            coder: self.coder(),
            member,
            sources,
            files,
        }
    }

    /// Writes a member's whole file, checked, to an output. If a source turns out to be damaged or
    /// unreadable, it starts again with another output, for as long as enough sources are left.
    pub fn rebuild<'a, W: io::Write>(
        &'a self,
        cluster: ClusterId,
        member: usize,
        mut sources: Vec<Source<'a>>,
        new_output: impl Fn() -> io::Result<W>,
    ) -> Result<W, FormatError> {
        loop {
            let (found, needed) = (sources.len(), self.data().len());
            let at_hand = |helper| sources.iter().copied().find(|source| source.0 == helper);
            let helpers = self.coder().helpers(member);
            let chosen = helpers.and_then(|helpers| helpers.into_iter().map(at_hand).collect());
            let chosen = chosen.or_else(|| choices(&sources, needed).next());
            let chosen = chosen.ok_or(FormatError::TooFewShards { found, needed })?;
            let decoded = self.decode_from(cluster, member, chosen);
            let mut output = new_output()?;
            if self.shards[member].copy(&decoded, decoded.size()?, &mut output)? {
                return Ok(output);
            }
            sources.retain(|&(member, file)| self.shards[member].is_in(file));
            if sources.len() == found {
                return Err(FormatError::Damaged("stripe"));
            }
        }
    }
}

/// The file of a stripe's member, computed from other members as it is read.
pub struct Decoded<'a> {
    header: bytes::Bytes,
    /// Where the coded bytes end, and `tail` starts.
    end: u64,
    tail: Vec<u8>,
    coder: Coder,
    member: usize,
    sources: Vec<usize>,
    /// One for each source.
    files: Vec<&'a dyn ReadAt>,
}

impl Decoded<'_> {
    /// Each source's share in the coded bytes of `span`, which is announced to it.
    fn ask_for(&self, span: Range<u64>) -> Vec<Share> {
        let coded = span.start.max(HEADER_BYTES as u64)..span.end.min(self.end);
        let shares = self.coder.shares(self.member, coded, &self.sources);
        shares.iter().zip(&self.files).for_each(|(share, file)| file.announce(&share.spans));
        shares
    }
}

impl ReadAt for Decoded<'_> {
    fn announce(&self, spans: &[Range<u64>]) {
        if let Some(next) = spans.first() {
            self.ask_for(next.clone());
        }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.end + self.tail.len() as u64)
    }

    fn read_into(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let before = |end: u64| (end.saturating_sub(offset) as usize).min(buffer.len());
        let (coded_start, coded_end) = (before(HEADER_BYTES as u64), before(self.end));
        let (rest, tail) = buffer.split_at_mut(coded_end);
        let (header, coded) = rest.split_at_mut(coded_start.min(coded_end));
        self.header[..].read_into(header, offset)?;
        self.tail.read_into(tail, offset.saturating_sub(self.end))?;
        let shares = self.ask_for(offset + coded_start as u64..offset + coded_end as u64);
        coded.fill(0);
        let mut input = BUFFERS.take(coded.len().min(PIECE_BYTES));
        for (share, file) in shares.iter().zip(&self.files) {
            for span in &share.spans {
                for start in span.clone().step_by(input.len()) {
                    let len = input.len().min((span.end - start) as usize);
                    file.read_into(&mut input[..len], start)?;
                    share.add_to(coded, &input[..len], start);
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
