//! What a read's reply says of each entry: its checksums, or why it is not served. No I/O.

use std::iter;

use bytes::Bytes;
use phdfs_common::{
    checksum::{CHUNK_BYTES, crc32c},
    slot_store::Miss,
    wire::{
        Refusal,
        datanode::{PileRead, Read, ReadReply},
    },
};

use crate::store::index::PileIndex;

/// A reply to which each pile of the request is added once, in order.
#[derive(Default)]
pub(super) struct ReplyBuilder {
    sums: Vec<u32>,
    gaps: Vec<Gap>,
    /// The entries so far, and the bytes of those that were read.
    entries: u32,
    pub bytes: usize,
}

/// An entry that was not read.
struct Gap {
    position: u32,
    miss: Miss,
    cause: Refusal,
    is_whole: bool,
    /// Where it belongs among the bytes that were read.
    offset: usize,
    first_sum: usize,
}

impl ReplyBuilder {
    /// Notes that those of the wanted entries which `index` has were read, or why none was. Even a
    /// slot's pile may lack entries: one whose object had changed was left empty.
    pub fn add(&mut self, request: &Read, pile: &PileRead, index: Result<&PileIndex, Refusal>) {
        for wanted in &pile.entries {
            let (span, first_sum) = (wanted.span(), self.sums.len());
            let lacking = || match request.slot {
                Some(_) => Refusal::NotCached,
                None => {
                    Refusal::NoSuchEntry { block: pile.block, pile: pile.pile, entry: wanted.entry }
                }
            };
            match index.clone().and_then(|index| index.find(wanted).ok_or_else(lacking)) {
                Ok(found) => {
                    let sums = iter::once(&found.crc).chain(found.chunks);
                    self.sums.extend(sums.take(request.sum_count(wanted)));
                    self.bytes += span.len();
                }
                Err(cause) => {
                    let miss = Miss { pile: pile.pile, entry: wanted.entry, span };
                    let (position, is_whole) = (self.entries, wanted.chunks.is_none());
                    let offset = self.bytes;
                    self.gaps.push(Gap { position, miss, cause, is_whole, offset, first_sum });
                }
            }
            self.sums.resize(first_sum + request.sum_count(wanted), 0);
            self.entries += 1;
        }
    }

    /// The entries that were not read.
    pub fn misses(&self) -> impl ExactSizeIterator<Item = &Miss> {
        self.gaps.iter().map(|gap| &gap.miss)
    }

    /// Gives the reply and the bytes to follow it: those that were `read`, with what an outside
    /// source has `supplied` for each miss, if one was asked.
    pub fn finish(
        self,
        read: Bytes,
        supplied: Vec<Result<Bytes, Refusal>>,
    ) -> (ReadReply, Vec<Bytes>) {
        debug_assert_eq!(read.len(), self.bytes);
        let mut reply = ReadReply { failures: Vec::new(), sums: self.sums };
        let (mut parts, mut taken, mut supplied) = (Vec::new(), 0, supplied.into_iter());
        for gap in self.gaps {
            let refusal = match supplied.next() {
                Some(Ok(bytes)) if bytes.len() == gap.miss.span.len() => {
                    let sums = &mut reply.sums[gap.first_sum..];
                    let chunks = bytes.chunks(CHUNK_BYTES as usize).map(crc32c);
                    match gap.is_whole {
                        true => sums[0] = crc32c(&bytes),
                        false => sums[1..].iter_mut().zip(chunks).for_each(|(sum, crc)| *sum = crc),
                    }
                    parts.extend([read.slice(taken..gap.offset), bytes]);
                    taken = gap.offset;
                    continue;
                }
                Some(Err(refusal)) => refusal,
                _ => gap.cause,
            };
            match reply.failures.last_mut() {
                Some((run, last)) if run.end == gap.position && *last == refusal => run.end += 1,
                _ => reply.failures.push((gap.position..gap.position + 1, refusal)),
            }
        }
        parts.push(read.slice(taken..));
        parts.retain(|part| !part.is_empty());
        (reply, parts)
    }
}

#[cfg(test)]
mod tests {
    use phdfs_common::{
        ids::{DatasetId, PileId},
        stored::NO_BLOCK,
        wire::{datanode::EntryRead, slots::SlotOf},
    };

    use super::*;

    #[test]
    fn supplied_entries_go_between_the_cached_ones_and_the_others_take_no_bytes() {
        let slot = Some(SlotOf { dataset: DatasetId(1), is_outside: true });
        let (request, mut builder) = (Read { slot, piles: Vec::new() }, ReplyBuilder::default());
        for (entries, offset) in [(1, 0), (4, 2), (1, 4)] {
            let entries = (0..entries).map(|entry| EntryRead { entry, len: 1, chunks: None });
            let (block, pile, entries) = (NO_BLOCK, PileId(1), entries.collect());
            let pile = PileRead { block, pile, entries, expects_rest: false };
            builder.bytes = offset;
            builder.add(&request, &pile, Err(Refusal::NotCached));
        }
        let slow = || Err(Refusal::SlowSource);
        let supplies = vec![Ok("x".into()), slow(), slow(), Ok("y".into()), Ok("long".into())];
        let (reply, parts) = builder.finish("aabb".into(), supplies);
        assert_eq!(parts.concat(), b"xaaybb");
        assert_eq!(reply.failures, [(1..3, Refusal::SlowSource), (4..6, Refusal::NotCached)]);
        assert_eq!(reply.sums, [crc32c(b"x"), 0, 0, crc32c(b"y"), 0, 0]);
    }
}
