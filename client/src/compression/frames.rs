//! The bytes of a compressed piece.
//!
//! ```text
//! up to 64 KiB:  one zstd frame, which may need a dictionary
//! longer:        table | a zstd frame for each 64 KiB, with zstd's own checksum
//! table:         0x184D2A50 u32, 4 × frames u32, where each frame ends in the piece u32 ...
//! ```
//!
//! The table lets a range be read without the rest of the piece. To zstd it is a skippable frame,
//! so a whole piece is an ordinary zstd stream.

use std::{cell::RefCell, ops::Range};

use bytes::{Buf, BufMut};
use phdfs_common::{checksum::crc32c, limits::MAX_PILE_DATA_BYTES, stored::Compression};
use zstd::zstd_safe::{CCtx, CParameter, DCtx, DDict, compress_bound, get_error_name};

use super::{DecodingDictionary, Dictionary, LEVEL};
use crate::{Error, Result, error::Detail};

/// The original bytes in a frame, and so the least that reading a range decompresses.
pub(crate) const FRAME_BYTES: u32 = 64 << 10;
const TABLE_MAGIC: u32 = 0x184D_2A50;
/// A piece must shrink by one part in this many. A smaller gain is not worth every reader's time.
pub(crate) const MIN_SAVING_PARTS: usize = 5;

pub(super) fn undecodable(why: impl Into<String>) -> Error {
    Detail::Undecodable(why.into()).into()
}

/// Compresses one piece after another.
#[derive(Default)]
pub(crate) struct Encoder {
    context: CCtx<'static>,
    frame: Vec<u8>,
}

impl Encoder {
    /// The stored form of `data`, unless it is best stored as it is. Only what fits in one frame
    /// can have a dictionary.
    pub fn compress(&mut self, data: &[u8], dictionary: Option<&Dictionary>) -> Option<Vec<u8>> {
        let stored = match data.len() <= FRAME_BYTES as usize {
            true => self.one_frame(data, dictionary)?.to_vec(),
            false => self.many_frames(data)?,
        };
        (stored.len() <= data.len() - data.len().div_ceil(MIN_SAVING_PARTS)).then_some(stored)
    }

    pub(super) fn one_frame(&mut self, data: &[u8], with: Option<&Dictionary>) -> Option<&[u8]> {
        let Self { context, frame } = self;
        frame.clear();
        frame.reserve(compress_bound(data.len()));
        let written = match with {
            Some(dictionary) => context.compress_using_cdict(frame, data, &dictionary.prepared),
            None => context.compress(frame, data, LEVEL),
        };
        written.ok().map(|_| &frame[..])
    }

    fn many_frames(&mut self, data: &[u8]) -> Option<Vec<u8>> {
        let Self { context, frame } = self;
        context.set_parameter(CParameter::CompressionLevel(LEVEL)).ok()?;
        // The piece's own checksum cannot check a range.
        context.set_parameter(CParameter::ChecksumFlag(true)).ok()?;
        frame.reserve(compress_bound(FRAME_BYTES as usize));
        let table_bytes = FrameTable::bytes_for(data.len() as u32);
        let (mut table, mut stored) = (Vec::new(), vec![0; table_bytes as usize]);
        table.put_u32_le(TABLE_MAGIC);
        table.put_u32_le(table_bytes - 8);
        for part in data.chunks(FRAME_BYTES as usize) {
            context.compress2(frame, part).ok()?;
            stored.extend_from_slice(frame);
            table.put_u32_le(stored.len() as u32);
        }
        stored[..table.len()].copy_from_slice(&table);
        Some(stored)
    }
}

/// Widens a range of a piece's `size` original bytes to the frames that hold it.
pub(crate) fn whole_frames(range: &Range<u32>, size: u32) -> Range<u32> {
    let end = range.end.div_ceil(FRAME_BYTES).saturating_mul(FRAME_BYTES);
    range.start - range.start % FRAME_BYTES..end.min(size)
}

/// Where each frame of a piece starts, and then where the last ends.
pub(crate) struct FrameTable(Vec<u32>);

impl FrameTable {
    /// The length of the table of a piece of `size` original bytes, which is more than one frame.
    pub fn bytes_for(size: u32) -> u32 {
        8 + 4 * size.div_ceil(FRAME_BYTES)
    }

    /// Reads the table that `bytes` start with, of a piece of `len` stored and `size` original
    /// bytes.
    pub fn decode(bytes: &[u8], len: u32, size: u32) -> Result<Self> {
        let table_bytes = Self::bytes_for(size);
        let decode = || {
            let mut fields = bytes.get(..table_bytes as usize)?;
            let head = [fields.get_u32_le(), fields.get_u32_le()];
            let ends = std::iter::from_fn(|| fields.try_get_u32_le().ok());
            let edges: Vec<_> = [table_bytes].into_iter().chain(ends).collect();
            let fits = edges.is_sorted_by(|a, b| a < b) && edges.last() == Some(&len);
            (head == [TABLE_MAGIC, table_bytes - 8] && fits).then_some(Self(edges))
        };
        decode().ok_or_else(|| undecodable("their table of frames does not fit them"))
    }

    /// The stored bytes of some [whole frames](whole_frames).
    pub fn locate(&self, frames: &Range<u32>) -> Range<u32> {
        let edge = |at: u32| self.0[at.div_ceil(FRAME_BYTES) as usize];
        edge(frames.start)..edge(frames.end)
    }
}

/// Decompresses `stored`, which are the [whole frames](whole_frames) `frames` of a piece. It never
/// takes more memory than their stated length, whatever they themselves claim.
pub(crate) fn decompress(
    stored: &[u8],
    piece: &Compression,
    frames: &Range<u32>,
    dictionary: Option<&DecodingDictionary>,
) -> Result<Vec<u8>> {
    if piece.size > MAX_PILE_DATA_BYTES {
        return Err(undecodable(format!("no piece has the {} bytes that are stated", piece.size)));
    }
    let size = frames.len();
    let original = decompress_at_most(stored, size, dictionary.map(|own| &own.0))?;
    if original.len() != size {
        return Err(undecodable(format!(
            "they hold {} of the stated {size} bytes",
            original.len()
        )));
    }
    if size == piece.size as usize && crc32c(&original) != piece.crc {
        return Err(undecodable("the result does not match the original's checksum"));
    }
    Ok(original)
}

pub(super) fn decompress_at_most(
    stored: &[u8],
    most: usize,
    dictionary: Option<&DDict>,
) -> Result<Vec<u8>> {
    thread_local!(static CONTEXT: RefCell<DCtx<'static>> = RefCell::default());
    // zstd fills the capacity and no more. In one call it needs no window of its own.
    let mut original = Vec::with_capacity(most);
    let outcome = CONTEXT.with_borrow_mut(|context| match dictionary {
        Some(dictionary) => context.decompress_using_ddict(&mut original, stored, dictionary),
        None => context.decompress(&mut original, stored),
    });
    outcome.map(|_| original).map_err(|code| {
        undecodable(format!("for at most {most} bytes, zstd says: {}", get_error_name(code)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(len: usize) -> Vec<u8> {
        (0..).flat_map(|line| format!("line {line}\n").into_bytes()).take(len).collect()
    }

    fn stated(data: &[u8]) -> Compression {
        Compression { size: data.len() as u32, crc: crc32c(data), dictionary: None }
    }

    #[test]
    fn any_range_comes_from_its_own_frames() {
        for len in [65_537, 131_072, 300_000] {
            let (data, size) = (text(len), len as u32);
            let stored = Encoder::default().compress(&data, None).unwrap();
            assert_eq!(zstd::decode_all(&stored[..]).unwrap(), data);
            let table = FrameTable::decode(&stored, stored.len() as u32, size).unwrap();
            for range in [0..1, 65_535..65_537, 65_536..size, size - 1..size, 0..size] {
                let frames = whole_frames(&range, size);
                let Range { start, end } = table.locate(&frames);
                let own = &stored[start as usize..end as usize];
                let original = decompress(own, &stated(&data), &frames, None).unwrap();
                assert_eq!(original, data[frames.start as usize..frames.end as usize]);
            }
        }
    }

    #[test]
    fn what_does_not_shrink_is_left() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in [0, 1, 100, 65_536, 200_000] {
            let noise: Vec<_> = (0..len).map(|_| random.u8(..)).collect();
            assert_eq!(Encoder::default().compress(&noise, None), None);
        }
    }

    #[test]
    fn frames_of_another_length_than_is_stated_are_refused() {
        let failure = |stored: &[u8], size: u32| {
            let piece = Compression { size, crc: 0, dictionary: None };
            decompress(stored, &piece, &(0..size), None).unwrap_err().to_string()
        };
        // One says how much it holds, and one does not.
        let zeros = vec![0; 64 << 20];
        for bomb in [zstd::bulk::compress(&zeros, 1), zstd::encode_all(&zeros[..], 1)] {
            let bomb = bomb.unwrap();
            assert!(failure(&bomb, 1000).contains("for at most 1000 bytes"));
            assert!(failure(&bomb, 64 << 20).contains("no piece has"));
        }
        let short = zstd::bulk::compress(&text(999), 1).unwrap();
        assert!(failure(&short, 1000).contains("999 of the stated 1000"));
        assert!(failure(&short, 999).contains("the original's checksum"));
    }

    #[test]
    fn damage_never_gives_other_bytes() {
        let (data, size) = (text(70_000), 70_000);
        let stored = Encoder::default().compress(&data, None).unwrap();
        let len = stored.len() as u32;
        for at in (0..20).chain((20..stored.len()).step_by(37)) {
            let mut damaged = stored.clone();
            damaged[at] ^= 0x10;
            for frames in [0..65_536, 65_536..size] {
                let read = FrameTable::decode(&damaged, len, size).and_then(|table| {
                    let Range { start, end } = table.locate(&frames);
                    let own = &damaged[start as usize..end as usize];
                    decompress(own, &stated(&data), &frames, None)
                });
                let wanted = &data[frames.start as usize..frames.end as usize];
                assert!(read.ok().is_none_or(|read| read == wanted), "byte {at}");
            }
            assert!(decompress(&stored[..at], &stated(&data), &(0..size), None).is_err());
        }
    }
}
