//! What a read's reply says of each entry: its checksums, or why it is not served. No I/O.

use bytes::Bytes;
use phdfs_common::{
    checksum::crc32c,
    slot_store::Miss,
    wire::{
        Refusal,
        datanode::{EntryRead, Read, ReadReply},
    },
};

/// One part of a reply, to which each of its entries is added once, in order.
#[derive(Default)]
pub(super) struct ReplyBuilder {
    sums: Vec<u32>,
    gaps: Vec<Gap>,
    /// The entries so far, and the bytes of those that were read.
    pub entries: u32,
    pub bytes: usize,
}

/// An entry that was not read.
struct Gap {
    position: u32,
    miss: Miss,
    cause: Refusal,
    /// Where it belongs among the bytes that were read.
    offset: usize,
    /// Where the checksum of the wanted bytes belongs.
    own_sum: usize,
}

impl ReplyBuilder {
    /// Notes that an entry was read, with the checksums of all of it and of the wanted range, or why
    /// it was not.
    pub fn add(&mut self, request: &Read, wanted: &EntryRead, outcome: Result<[u32; 2], Refusal>) {
        let (span, first_sum) = (wanted.span(), self.sums.len());
        self.sums.extend(&outcome.as_ref().unwrap_or(&[0; 2])[..request.sum_count(wanted)]);
        match outcome {
            Ok(_) => self.bytes += span.len(),
            Err(cause) => {
                let miss = Miss { pile: wanted.pile, entry: wanted.entry, span };
                let (position, offset) = (self.entries, self.bytes);
                let own_sum = first_sum + usize::from(wanted.range.is_some());
                self.gaps.push(Gap { position, miss, cause, offset, own_sum });
            }
        }
        self.entries += 1;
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
        let mut reply = ReadReply { entries: self.entries, failures: Vec::new(), sums: self.sums };
        let (mut parts, mut taken, mut supplied) = (Vec::new(), 0, supplied.into_iter());
        for gap in self.gaps {
            let refusal = match supplied.next() {
                Some(Ok(bytes)) if bytes.len() == gap.miss.span.len() => {
                    reply.sums[gap.own_sum] = crc32c(&bytes);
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
        let request = Read { slot, ..Read::default() };
        let mut builder = ReplyBuilder::default();
        for (entry, offset) in (0..).zip([0, 2, 2, 2, 2, 4]) {
            let wanted = EntryRead { block: NO_BLOCK, pile: PileId(1), entry, len: 1, range: None };
            builder.bytes = offset;
            builder.add(&request, &wanted, Err(Refusal::NotCached));
        }
        let slow = || Err(Refusal::SlowSource);
        let supplies = vec![Ok("x".into()), slow(), slow(), Ok("y".into()), Ok("long".into())];
        let (reply, parts) = builder.finish("aabb".into(), supplies);
        assert_eq!(parts.concat(), b"xaaybb");
        assert_eq!(reply.failures, [(1..3, Refusal::SlowSource), (4..6, Refusal::NotCached)]);
        assert_eq!(reply.sums, [crc32c(b"x"), 0, 0, crc32c(b"y"), 0, 0]);
    }
}
