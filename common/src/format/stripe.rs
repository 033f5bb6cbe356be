//! Parity blocks, and rebuilding any block of a stripe from the others.
//!
//! ```text
//! parity block:  header | parity bytes | stripe | footer
//! footer:        the stripe's bytes u32, "PHDFSPAR", crc of the stripe and footer u32
//! ```
//!
//! The code is Reed-Solomon over GF(2⁸). It works byte by byte on the blocks' files as they are: the
//! bytes at one offset of all members make one codeword, and a data block counts as zeros past its
//! end. So any range of a member is a weighted sum of the same range of as many others as the stripe
//! has data blocks.
//!
//! Headers are not coded, since a repair may write one anew. The stripe says what they hold.

use std::{collections::HashMap, io, ops::Range, sync::LazyLock};

use bytes::BufMut;
use parking_lot::Mutex;
use rustfs_erasure_codec::galois_8::{ReedSolomon, mul_slice, mul_slice_xor};

use super::{
    Block, BlockHeader, Fields, FormatError, ReadAt,
    block::{FOOTER_BYTES, HEADER_BYTES},
    seal,
};
use crate::{
    buffers::{BufferPool, HUGE_PAGE_BYTES},
    checksum::{Crc32c, crc32c},
    codec,
    ids::{BlockId, ClusterId},
    stored::{Shard, Stripe},
};

const END_MAGIC: [u8; 8] = *b"PHDFSPAR";
const MAX_STRIPE_BYTES: u32 = 4096;
/// Whole blocks are read and written in slices of this size.
const SLICE_BYTES: usize = HUGE_PAGE_BYTES;
/// Each may be read whole, by a caller who looks for what is sound in it.
const MAX_WHOLE_CHOICES: usize = 40;
const MAX_REMEMBERED_WEIGHTS: usize = 4096;

static BUFFERS: LazyLock<BufferPool> = LazyLock::new(|| BufferPool::new(8 * SLICE_BYTES));

/// A member of a stripe, and a replica of it.
pub type Source<'a> = (usize, &'a dyn ReadAt);

/// The weights by which `sources` add up to `member`, in a stripe that has as many data blocks as
/// there are sources.
pub fn weights(member: usize, sources: &[usize]) -> Vec<u8> {
    type Known = HashMap<(usize, Vec<usize>), Vec<u8>>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    let mut known = KNOWN.lock();
    if known.len() == MAX_REMEMBERED_WEIGHTS {
        known.clear();
    }
    let solve = || {
        // The code is linear, so decoding the rows of an identity matrix gives the weights. A parity
        // block's weights do not depend on how many others there are.
        let data = sources.len();
        let mut shards = vec![None; sources.iter().fold(member.max(data), |a, &b| a.max(b)) + 1];
        for (row, &source) in sources.iter().enumerate() {
            shards[source] = Some((0..data).map(|column| u8::from(column == row)).collect());
        }
        ReedSolomon::new(data, shards.len() - data).ok()?.reconstruct(&mut shards).ok()?;
        shards.swap_remove(member)
    };
    let solve = || solve().expect("the sources are distinct members of a valid stripe");
    known.entry((member, sources.to_vec())).or_insert_with(solve).clone()
}

/// Adds `input` times `weight` to the start of `sum`, or with `is_first` makes `sum` that.
pub fn add_weighted(sum: &mut [u8], input: &[u8], weight: u8, is_first: bool) {
    let (start, rest) = sum.split_at_mut(input.len());
    if is_first {
        mul_slice(weight, input, start);
        rest.fill(0);
    } else {
        mul_slice_xor(weight, input, start);
    }
}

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

    /// The part of `span` in which the member has bytes. The rest counts as zeros.
    pub fn clip(&self, span: &Range<u64>) -> Range<u64> {
        span.start.min(self.end.into())..span.end.min(self.end.into())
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
        for start in (0..len).step_by(SLICE_BYTES) {
            let slice = &mut buffer[..SLICE_BYTES.min((len - start) as usize)];
            if file.read_into(slice, start).is_err() {
                return Ok(false);
            }
            let coded = self.clip(&(start.max(HEADER_BYTES as u64)..start + slice.len() as u64));
            let coded = coded.start.saturating_sub(start) as usize
                ..coded.end.saturating_sub(start) as usize;
            crc.update(&slice[coded]);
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

    /// A member as each of the first few [`choices`] of `sources` gives it. Nothing that is read is checked.
    pub fn decode<'a>(
        &'a self,
        cluster: ClusterId,
        member: usize,
        sources: &[Source<'a>],
    ) -> impl Iterator<Item = Decoded<'a>> {
        let tail = if member < self.data().len() { Vec::new() } else { self.tail() };
        choices(sources, self.data().len()).take(MAX_WHOLE_CHOICES).map(move |chosen| {
            let members: Vec<_> = chosen.iter().map(|source| source.0).collect();
            let weighted = chosen.into_iter().zip(weights(member, &members));
            Decoded {
                header: self.header(cluster, member),
                end: self.shards[member].end.into(),
                tail: tail.clone(),
                terms: weighted
                    .map(|((at, file), weight)| (self.shards[at], file, weight))
                    .collect(),
            }
        })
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
            let decoded = self.decode(cluster, member, &sources).next();
            let decoded = decoded.ok_or(FormatError::TooFewShards { found, needed })?;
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
    terms: Vec<(Shard, &'a dyn ReadAt, u8)>,
}

impl ReadAt for Decoded<'_> {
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
        let span = offset + coded_start as u64..offset + coded_end as u64;
        let mut input = BUFFERS.take(coded.len());
        for (number, (shard, file, weight)) in self.terms.iter().enumerate() {
            let held = shard.clip(&span);
            let input = &mut input[..held.end.saturating_sub(held.start) as usize];
            if !input.is_empty() {
                file.read_into(input, held.start)?;
            }
            add_weighted(coded, input, *weight, number == 0);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
